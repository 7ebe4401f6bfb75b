"""Opens a runtime's engine when it is first needed."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any, Generic

from typing_extensions import TypeVar

from backstay.core.errors import RuntimeUnavailable
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.engine.settings import Settings

S = TypeVar("S", bound=Settings, default=Settings, covariant=True)


class EngineOpener(Generic[S]):
    """Opens an engine on first use, and a new one after a fork or once its event loop has ended."""

    def __init__(self, settings: S, features: Sequence[Feature]) -> None:
        self.settings = settings
        self._features = [feature.register for feature in features if feature.register]
        self._engine: Engine | None = None
        self._closed = False

    async def engine(self) -> Engine:
        """Return the engine once it is open."""
        if self._closed:
            raise RuntimeUnavailable("This runtime is closed. Make a new one; unfinished runs go on there.")
        engine = self._current()
        if engine is None:
            engine = self._engine = Engine(self.settings, self._features)
        elif engine.loop is not asyncio.get_running_loop():
            raise RuntimeUnavailable(
                "This AsyncRuntime is open on another event loop. Use Runtime, or make one for each loop."
            )
        await asyncio.shield(engine.opened)
        return engine

    async def close(self, grace: float) -> None:
        """Close the engine, if there is one, and refuse to open another."""
        if engine := self._current():
            await engine.close(grace)
        self._closed = True

    def configure(self: "EngineOpener[Any]", settings: Settings) -> None:
        """Replace the settings. An open engine would keep its own, so that is refused."""
        if self._current():
            raise RuntimeUnavailable("This runtime is open, so its options are fixed. Make another with from_options.")
        self.settings = settings

    async def wait_closed(self) -> None:
        """Wait until the engine has ended, and raise the error that ended it, if any."""
        if not self._closed:
            engine = await self.engine()
            await asyncio.shield(engine.main_task)

    def _current(self) -> Engine | None:
        """Return the engine if it can still be used in this process, otherwise None."""
        engine = self._engine
        if engine and engine.pid != os.getpid():
            inherited.append(engine)
            self._engine = engine = None
        if engine and engine.loop.is_closed() and not engine.main_task.done():
            inherited.append(engine)
            engine.abandon()
            self._engine = engine = None
        if engine is None or engine.main_task.done():
            return None
        failed_to_open = engine.opened.done() and (engine.opened.cancelled() or engine.opened.exception())
        return None if failed_to_open else engine


# Engines whose loop is gone, or is the parent process's. They are never freed: their finalisers would act on that loop.
inherited: list[object] = []
