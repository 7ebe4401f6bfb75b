"""Reports the health of this process's open stores to OpenTelemetry, whenever its SDK collects."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Mapping

from backstay.core.errors import BackstayError
from backstay.engine.engine import Engine
from backstay.operations import metrics
from backstay.operations.health import Health, health_of

# The SDK asks for each metric in turn, and one reading serves them all.
_FRESH_SECONDS = 1
_PATIENCE = 5
_reporters: list["HealthReporter"] = []


class HealthReporter:
    """Reads one engine's health for the SDK, which collects on a thread of its own."""

    def __init__(self, engine: Engine) -> None:
        self.store_name = engine.store.name
        self._engine = engine
        self._health: Health | None = None
        self._read_at = -float("inf")
        _register_once()
        _reporters.append(self)

    def health(self) -> Health | None:
        """Return a fresh reading, or None if the store does not answer.

        If the SDK is flushed on the engine's own loop, that cannot be waited for, so it gets the last reading.
        """
        loop = self._engine.loop
        if time.monotonic() - self._read_at < _FRESH_SECONDS or _is_running_here(loop):
            return self._health
        self._health = None
        if loop.is_running():
            reading = asyncio.run_coroutine_threadsafe(health_of(self._engine.store, None), loop)
            with contextlib.suppress(BackstayError, TimeoutError):
                self._health = reading.result(_PATIENCE)
        self._read_at = time.monotonic()
        return self._health

    async def close(self) -> None:
        """Stop reporting."""
        _reporters.remove(self)


def _is_running_here(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


@functools.cache
def _register_once() -> None:
    metrics.observe(_latest)


def _latest() -> Mapping[str, Health]:
    one_for_each_store = {reporter.store_name: reporter for reporter in list(_reporters)}
    return {name: health for name, reporter in one_for_each_store.items() if (health := reporter.health())}
