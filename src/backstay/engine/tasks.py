"""The background tasks of one engine. Closing the engine waits for them."""

import asyncio
import concurrent.futures
import contextvars
from collections.abc import Coroutine
from typing import Any, TypeVar

from backstay.core.errors import RuntimeUnavailable
from backstay.core.log import log
from backstay.loop.invocation import describe

T = TypeVar("T")


class BackgroundTasks:
    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        # The writes that tools are making on other threads. This process must not look dead while there are any.
        self.tool_writes: set[concurrent.futures.Future[Any]] = set()
        # Set it to bring the engine's next heartbeat forward.
        self.wakeup = asyncio.Event()

    def spawn(self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None) -> asyncio.Task[T]:
        task = asyncio.create_task(work, context=context)
        self.running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def shielded(self, work: Coroutine[Any, Any, T]) -> T:
        """Finish `work` even if the caller is cancelled: what it commits, it must also act on."""
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # the caller's, if it is still there
        return await asyncio.shield(task)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self.running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RuntimeUnavailable):
            log.error("A background task failed: %s", describe(error))
