"""The event loop on which a `Runtime` calls its `AsyncRuntime`."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from backstay.core.errors import RuntimeUnavailable
from backstay.engine.loop_thread import LoopThread, start_loop
from backstay.engine.opener import inherited

R = TypeVar("R")


class BackgroundLoop:
    """An event loop on a thread of its own, started on first use in each process."""

    def __init__(self, at_exit: Callable[[], object]) -> None:
        self._at_exit = at_exit
        self._lock = threading.Lock()
        self._running: LoopThread | None = None
        self._pending: set[concurrent.futures.Future[Any]] = set()
        self.closed = False
        _backgrounds.add(self)

    @property
    def started(self) -> bool:
        """Whether the loop is running in this process."""
        return self._running is not None

    def forget_parent(self) -> None:
        """After a fork, drop the parent's loop, and the lock that one of the parent's threads may have held."""
        inherited.append((self._running, self._pending))
        self._lock = threading.Lock()
        self._running = None
        self._pending = set()

    def submit(self, work: Callable[[], Awaitable[R]]) -> concurrent.futures.Future[R]:
        """Start an async function on the loop, and return a future for its result.

        It sees the caller's context variables, since the loop's callback and its task each copy them.
        """

        async def run() -> R:
            return await work()

        with self._lock:
            if self.closed:
                raise RuntimeUnavailable("This runtime is closed. Make a new one; unfinished runs go on there.")
            if self._running is None:
                self._running = start_loop()
                atexit.register(self._at_exit)
            if threading.current_thread() is self._running.thread:
                raise RuntimeUnavailable(
                    "A Runtime was called from its own event loop, where it would wait for itself. "
                    "Make this tool or callback a plain function, or use AsyncRuntime."
                )
            future = asyncio.run_coroutine_threadsafe(run(), self._running.loop)
            self._pending.add(future)
            future.add_done_callback(self._pending.discard)
            return future

    def call(self, work: Callable[[], Awaitable[R]]) -> R:
        """Run an async function on the loop, wait for it, and return its result."""
        future = self.submit(work)
        try:
            while not future.done():  # a Ctrl-C that comes just before a wait begins is seen only once it ends
                with contextlib.suppress(TimeoutError):
                    future.exception(0.5)
            return future.result()
        except concurrent.futures.CancelledError:
            raise RuntimeUnavailable("This runtime was closed meanwhile. Unfinished runs go on in the next.") from None
        finally:
            future.cancel()  # after Ctrl-C, stop waiting; the run itself goes on

    def stop(self) -> None:
        """End the loop, cancel what is still pending, and refuse further work."""
        with self._lock:
            running = self._running
            self._running = None
            self.closed = True
        atexit.unregister(self._at_exit)
        if running:
            running.stop()
        for future in self._pending.copy():
            future.cancel()


def _after_fork() -> None:
    for background in _backgrounds:
        background.forget_parent()


_backgrounds: weakref.WeakSet[BackgroundLoop] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
