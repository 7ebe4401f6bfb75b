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


def mark_retrieved(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging a finished future's error if nobody awaits it."""
    if not future.cancelled():
        future.exception()


class BackgroundTasks:
    """The tasks that an engine waits for, and then cancels, when it closes."""

    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        # The writes that tools are making on other threads. This process must not look dead while there are any.
        self.tool_writes: set[concurrent.futures.Future[Any]] = set()
        # Set it to bring the engine's next heartbeat forward.
        self.wakeup = asyncio.Event()

    def spawn(self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None) -> asyncio.Task[T]:
        """Start a task and return it. If it fails, the error is logged."""
        task = asyncio.create_task(work, context=context)
        self.running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def shielded(self, work: Coroutine[Any, Any, T]) -> T:
        """Return the result of `work`, and finish it even if the caller is cancelled.

        What it commits, it must also act on.
        """
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        task.add_done_callback(mark_retrieved)  # An error is for the caller, if that is still waiting.
        return await asyncio.shield(task)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self.running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RuntimeUnavailable):
            log.error("A background task failed: %s", describe(error))
