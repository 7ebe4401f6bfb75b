"""Waiting for work that must not outlive the task that asked for it."""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    """Each call has its own thread: a command may hold it for an hour, and bubblewrap dies with it."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="backstay-sandbox", daemon=True).start()
    return asyncio.wrap_future(future)


async def to_the_end(work: Awaitable[T], on_cancel: Callable[[], object] = lambda: None) -> T:
    """Hold back a cancellation, however often it is repeated, until the work has ended."""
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
        task.exception()  # marks it as seen
    raise cancelled


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    return await to_the_end(in_thread(function, *arguments))


async def stoppable(function: Callable[[threading.Event], T]) -> T:
    """Like `off_loop`, for a function that watches an event to learn of a cancellation."""
    stop = threading.Event()
    return await to_the_end(in_thread(function, stop), stop.set)
