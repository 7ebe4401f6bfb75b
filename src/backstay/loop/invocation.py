"""Runs a user's function, sync or async, so that it can be waited for, stopped, or left to finish."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import queue
import threading
import time
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from backstay.core.results import collect_async
from backstay.loop import activity
from backstay.loop.exits import contain_exits, raise_if_from_signal
from backstay.loop.failures import UnknownOutcome, had_no_effect


class WorkerThread:
    """An OS thread that runs functions in turn. It is a daemon, so a tool that hangs cannot keep the process alive."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[concurrent.futures.Future[Any], Callable[[], Any]] | None]
        self._work = queue.SimpleQueue()
        # The latest function that was told to stop while it ran here.
        self.stuck: Invocation | None = None
        _start_thread(self._serve)

    def submit(self, work: Callable[[], Any]) -> concurrent.futures.Future[Any]:
        """Queue a function, which must not raise, and return the future of its value."""
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._work.put((future, work))
        return future

    def close(self) -> None:
        """End the thread once it has run all that is queued."""
        self._work.put(None)

    def _serve(self) -> None:
        while item := self._work.get():
            _fulfil(*item)


def _start_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="backstay-tool", daemon=True).start()


def _fulfil(future: concurrent.futures.Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        future.set_result(work())


class Invocation:
    """One call of a user's function, which starts at once. `task` ends when it has, with `value` or `error` set.

    A sync function runs on `worker`, or else on a thread of its own. `then` converts the value on that thread, where a
    lazy value still works. What the function does to the world is noted in `observed`.
    """

    def __init__(
        self,
        call: Callable[[], Any],
        *,
        is_async: bool,
        worker: WorkerThread | None = None,
        then: Callable[[Any], Any] | None = None,
        observed: activity.Activity | None = None,
    ) -> None:
        self.observed = observed
        if observed:
            observed.begin()
        self.began: float | None = None
        self.value: Any = None
        self.error: BaseException | None = None
        self.in_thread: concurrent.futures.Future[Any] | None = None
        self._call = call
        self._worker = worker
        self._stopped = False
        self._then = then
        if not is_async:
            work = functools.partial(contextvars.copy_context().run, self._enter)
            if worker:
                self.in_thread = worker.submit(work)
            else:
                self.in_thread = concurrent.futures.Future()
                _start_thread(_fulfil, self.in_thread, work)
        self.task = asyncio.create_task(self._follow())
        if observed:
            self.task.add_done_callback(lambda _: observed.end())

    @property
    def running(self) -> bool:
        """Whether the function is still running, as a task or in a thread."""
        return not self.task.done() or bool(self.in_thread and self.in_thread.running())

    @property
    def cut_off(self) -> bool:
        """Whether the function, which must have ended, neither returned nor raised."""
        return self.task.cancelled() or self.task.exception() is not None

    @property
    def had_no_effect(self) -> bool:
        """Whether it raised, and certainly left the world as it was."""
        return self.error is not None and had_no_effect(self.error, self.observed or activity.Activity(), self._call)

    def _enter(self) -> None:
        self.began = time.monotonic()
        if self.observed:
            activity.current.set(self.observed)
        try:
            self._accept(self._call())
        except BaseException as error:  # Even `SystemExit` is only this function's failure.
            raise_if_from_signal(error)
            self.error = error

    def _accept(self, value: Any) -> None:
        """Keep the value, converted, or else something to await for it."""
        if self._then is None or inspect.isawaitable(value):
            self.value = value
        elif isinstance(value, AsyncIterable) and not isinstance(value, Iterable):
            self.value = collect_async(value)
        else:
            self.value = self._then(value)

    async def _follow(self) -> None:
        if self.in_thread is None:
            contain_exits()
            self._enter()
        elif self.in_thread.cancelled() or not self.in_thread.done():
            await asyncio.wrap_future(self.in_thread)
        if self.in_thread and inspect.isawaitable(self.value):  # A plain function wraps an async one.
            contain_exits()
            activity.current.set(self.observed or activity.current.get())
        while inspect.isawaitable(self.value):
            awaitable, self.value = self.value, None
            if self._stopped:
                if close := getattr(awaitable, "close", None):
                    close()  # Python warns of a coroutine that is neither awaited nor closed.
                raise asyncio.CancelledError
            try:
                self._accept(await awaitable)
            except asyncio.CancelledError:
                raise
            except BaseException as error:
                raise_if_from_signal(error)  # In that case the function was cut off, and did not fail.
                self.error = error
            if self._then is None:
                break

    async def finish(self, timeout: float | None = None) -> bool:
        """Wait for the function, and return whether it ended in time.

        Time in the worker's queue does not count, unless the worker is stuck.
        """
        if timeout is None and (self.in_thread is None or self.in_thread.done()):
            await asyncio.sleep(0)  # This is cheaper than a wait, and enough for a function that never suspends.
        waiting_since = time.monotonic()
        while not self.task.done():
            left = None if timeout is None else (self.began or waiting_since) + timeout - time.monotonic()
            if left is not None and left <= 0:
                if self.began or (self._worker and self._worker.stuck and not self._worker.stuck.task.done()):
                    return False
                waiting_since = time.monotonic()
                left = timeout
            await asyncio.wait([self.task], timeout=left)
        return True

    def stop(self) -> None:
        """Cancel the function, unless it is running in a thread, where nothing can stop it."""
        self._stopped = True
        if self.in_thread is None or self.in_thread.cancel() or self.in_thread.done():
            if not (self.in_thread and self.in_thread.done() and not inspect.isawaitable(self.value)):
                self.task.cancel()
        elif self._worker:
            self._worker.stuck = self

    async def result(self) -> Any:
        """Wait for the function, and return its value or raise its error. Cancelling this stops the function."""
        try:
            await self.finish()
        except asyncio.CancelledError:
            self.stop()
            raise
        if self.cut_off:
            raise RuntimeError("It was cancelled.")
        if isinstance(self.error, Exception):
            raise self.error
        if self.error:
            raise RuntimeError(f"It raised {self.error!r}.") from self.error
        return self.value


def describe(error: BaseException) -> str:
    """Return an error's type and message as one text. It never raises."""
    if isinstance(error, UnknownOutcome):
        return str(error)
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(dict.fromkeys(map(describe, error.exceptions)))
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        return type(error).__name__
