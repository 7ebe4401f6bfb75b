"""Tracing as a feature: it records the span that a run was started in, and observes the run."""

import msgspec

from backstay import tracing
from backstay.core.agent import Agent
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.journal import entries as e
from backstay.loop.protocols import RunSetup


def register(engine: Engine) -> None:
    content: bool = engine.settings.feature_options["capture_content"]

    def add_observer(setup: RunSetup) -> RunSetup:
        observer = tracing.observer_for(setup.run, setup.endpoints, content=content)
        return msgspec.structs.replace(setup, observer=observer) if observer else setup

    engine.extensions.submit_hooks.append(_add_parent_span)
    engine.extensions.setup_hooks.append(add_observer)


async def _add_parent_span(agent: Agent, request: e.Submitted) -> e.Submitted:
    span = tracing.current()
    return msgspec.structs.replace(request, trace=span) if span else request


FEATURE = Feature(register)
