"""An event loop on a thread of its own, which nothing that a tool does can end."""

import asyncio
import concurrent.futures
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from backstay.core.log import log

P = ParamSpec("P")
R = TypeVar("R")
_STOP_SECONDS = 5


class LoopThread:
    """A running loop. One that is `shared` serves several runtimes, and lasts as long as the process."""

    def __init__(self, *, shared: bool = False) -> None:
        self.pid = os.getpid()
        self.loop = asyncio.new_event_loop()
        self.loop.set_default_executor(_LastingExecutor(thread_name_prefix="asyncio"))
        self._shared = shared
        self._stopping = False
        self.thread = threading.Thread(target=self._serve, name="backstay-loop", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        """Cancel what is left on the loop, and end its thread."""
        if not self._shared:
            self.loop.call_soon_threadsafe(self._stop_serving)
            self.thread.join(_STOP_SECONDS)

    def _stop_serving(self) -> None:
        self._stopping = True
        self.loop.stop()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            while not self._stopping:
                try:
                    self.loop.run_forever()
                except (SystemExit, KeyboardInterrupt) as error:
                    # Signals go to the main thread, so a callback raised this.
                    log.error("A callback on the runtime's event loop raised %r, which is ignored.", error)


def start_loop() -> LoopThread:
    """Return a loop for one runtime. Under gevent all threads are one OS thread, where asyncio allows only one loop."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        with _sharing_lock(os.getpid()):
            return _shared_loop(os.getpid())
    return LoopThread()


@functools.cache
def _sharing_lock(pid: int) -> threading.Lock:
    return threading.Lock()


@functools.cache
def _shared_loop(pid: int) -> LoopThread:
    return LoopThread(shared=True)


class _LastingExecutor(concurrent.futures.ThreadPoolExecutor):
    """A pool that still runs functions at exit.

    Python shuts every pool down before `atexit` closes the runtime, when tools still have their grace period.
    """

    def submit(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[R]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError as error:
            if "cannot schedule" not in str(error):  # after any other error, the pool may yet run the function
                raise
        future: concurrent.futures.Future[R] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return future
