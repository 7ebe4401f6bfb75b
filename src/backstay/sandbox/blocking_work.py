"""Runs blocking work in threads, so that it never outlives the task that asked for it."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Start a function in a new thread, and return its future.

    There is no pool, because a command may hold its thread for an hour, and bubblewrap dies with the thread that
    started it.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="backstay-sandbox", daemon=True).start()
    return asyncio.wrap_future(future)


async def uninterrupted(work: Awaitable[T], on_cancel: Callable[[], object] = lambda: None) -> T:
    """Await the work, and delay any cancellation until the work has ended."""
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    if cancelled is None:
        return task.result()
    if not task.cancelled():
        task.exception()  # This keeps asyncio from logging the exception as never retrieved.
    raise cancelled


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    """Run a function in a thread and return its result. A cancellation waits for the function to end."""
    return await uninterrupted(in_thread(function, *arguments))


async def stoppable(function: Callable[[threading.Event], T]) -> T:
    """Run a function as `off_loop` does, and pass it an event that is set on cancellation."""
    stop = threading.Event()
    return await uninterrupted(in_thread(function, stop), stop.set)
