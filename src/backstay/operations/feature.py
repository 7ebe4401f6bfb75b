"""Operations as a feature: it keeps the tracebacks of tools, folds the running totals, and reports metrics."""

import functools

import msgspec

from backstay import tracing
from backstay.engine.engine import Engine, every
from backstay.engine.feature import Feature
from backstay.loop.protocols import RunSetup
from backstay.operations import tool_errors

_FOLD_EVERY = 60


def register(engine: Engine) -> None:
    def add_error_hook(setup: RunSetup) -> RunSetup:
        hook = functools.partial(tool_errors.keep, engine, setup.run)
        return msgspec.structs.replace(setup, error_hooks=(*setup.error_hooks, hook))

    async def fold_counts() -> None:
        from backstay.operations import health

        await health.fold_counts(engine.store)

    async def report_once_there_is_an_sdk() -> None:
        if tracing.has_sdk():
            from backstay.operations.telemetry import HealthReporter

            engine.extensions.keep(HealthReporter, lambda: HealthReporter(engine))

    engine.extensions.setup_hooks.append(add_error_hook)
    engine.extensions.scans.append(every(_FOLD_EVERY, fold_counts))
    engine.extensions.scans.append(report_once_there_is_an_sdk)


FEATURE = Feature(register)
