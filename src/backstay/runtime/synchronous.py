"""`Runtime`: an `AsyncRuntime` on a background loop. Its methods are derived from the async ones, with their types."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import copy
import functools
import os
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from backstay.core.caller import Caller
from backstay.core.errors import RuntimeUnavailable
from backstay.engine.opener import inherited
from backstay.memory.service import MemoryService
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.runtime.loop_thread import LoopThread, start_loop
from backstay.users.service import UserService

if TYPE_CHECKING:
    from backstay.agents.service import AgentService
    from backstay.learning.service import LearningService
    from backstay.learning.skill_service import SkillService
    from backstay.schedules.service import ScheduleService

P = ParamSpec("P")
R = TypeVar("R")


class _Background:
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
        return self._running is not None

    def forget_parent(self) -> None:
        """After a fork, drop the parent's loop, and the lock that one of the parent's threads may have held."""
        inherited.append((self._running, self._pending))
        self._lock, self._running, self._pending = threading.Lock(), None, set()

    def submit(self, work: Callable[[], Awaitable[R]]) -> concurrent.futures.Future[R]:
        """Context variables cross over, since the loop's callback and its task each copy the caller's."""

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
        with self._lock:
            running, self.closed, self._running = self._running, True, None
        atexit.unregister(self._at_exit)
        if running:
            running.stop()
        for future in self._pending.copy():
            future.cancel()


def _after_fork() -> None:
    for background in _backgrounds:
        background.forget_parent()


_backgrounds: weakref.WeakSet[_Background] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)


def _takes_arguments_of(_: Callable[P, object]) -> Callable[[Any], Callable[Concatenate["Runtime", P], None]]:
    return functools.wraps(AsyncRuntime.__init__)


def _blocking(
    method: Callable[Concatenate[AsyncRuntime, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate["Runtime", P], R]:
    @functools.wraps(method)
    def call(self: "Runtime", /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._background.call(lambda: method(self._async, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[AsyncRuntime, P], AsyncIterator[R]],
) -> Callable[Concatenate["Runtime", P], Iterator[R]]:
    @functools.wraps(method)
    def iterate(self: "Runtime", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        items = method(self._async, *args, **kwargs)  # if it is dropped early, its loop closes it
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield self._background.call(items.__anext__)

    return iterate


class Runtime:
    """`AsyncRuntime` for scripts, Django and notebooks: the same arguments and methods, without `await`."""

    @_takes_arguments_of(AsyncRuntime)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._async = AsyncRuntime(*args, **kwargs)
        self._background = _Background(self.close)

    def __enter__(self) -> Self:
        try:
            self.open()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, grace: float | None = 10) -> None:
        """Start nothing new, and give running tools this many seconds. Unfinished runs go on at the next opening."""
        if self._async._viewer is None:
            if self._background.started:
                self._background.call(lambda: self._async.close(grace))
            self._background.stop()

    def as_caller(self, caller: Caller | str) -> Self:
        """The same runtime, limited to what this caller may see and do. Closing it does nothing."""
        view = copy.copy(self)
        view._async = self._async.as_caller(caller)
        return view

    @property
    def memory(self) -> MemoryService:
        """Add, search, list and forget what is remembered."""
        return MemoryService(self._async.memory, self._background.call)

    @property
    def learning(self) -> "LearningService":
        """Propose, review and roll back changes to skills."""
        from backstay.learning.service import LearningService

        return LearningService(self._async.learning, self._background.call)

    @property
    def skills(self) -> "SkillService":
        """List skills, and write those that are kept in the store."""
        from backstay.learning.skill_service import SkillService

        return SkillService(self._async.skills, self._background.call)

    @property
    def agents(self) -> "AgentService":
        """List agents, and make and edit those that are kept in the store."""
        from backstay.agents.service import AgentService

        return AgentService(self._async.agents, self._background.call)

    @property
    def schedules(self) -> "ScheduleService":
        """Start agents at set times."""
        from backstay.schedules.service import ScheduleService

        return ScheduleService(self._async.schedules, self._background.call)

    @property
    def users(self) -> UserService:
        """Add and revoke the people who may use the server."""
        return UserService(self._async.users, self._background.call)

    open = _blocking(AsyncRuntime.open)
    run = _blocking(AsyncRuntime.run)
    start = _blocking(AsyncRuntime.start)
    wait = _blocking(AsyncRuntime.wait)
    get = _blocking(AsyncRuntime.get)
    events = _iterating(AsyncRuntime.events)
    map = _blocking(AsyncRuntime.map)
    send = _blocking(AsyncRuntime.send)
    cancel = _blocking(AsyncRuntime.cancel)
    resume = _blocking(AsyncRuntime.resume)
    approvals = _blocking(AsyncRuntime.approvals)
    approve = _blocking(AsyncRuntime.approve)
    deny = _blocking(AsyncRuntime.deny)
    answer = _blocking(AsyncRuntime.answer)
    grants = _blocking(AsyncRuntime.grants)
    revoke = _blocking(AsyncRuntime.revoke)
    feedback = _blocking(AsyncRuntime.feedback)
    actions = _blocking(AsyncRuntime.actions)
    undo = _blocking(AsyncRuntime.undo)
    redo = _blocking(AsyncRuntime.redo)
    rewind = _blocking(AsyncRuntime.rewind)
    fork = _blocking(AsyncRuntime.fork)
    checkout = _blocking(AsyncRuntime.checkout)
    gc = _blocking(AsyncRuntime.gc)
    runs = _blocking(AsyncRuntime.runs)
    threads = _blocking(AsyncRuntime.threads)
    messages = _blocking(AsyncRuntime.messages)
    prompt = _blocking(AsyncRuntime.prompt)
    usage = _blocking(AsyncRuntime.usage)
    status = _blocking(AsyncRuntime.status)
    create_thread = _blocking(AsyncRuntime.create_thread)
    rename = _blocking(AsyncRuntime.rename)
    compact = _blocking(AsyncRuntime.compact)
    export = _blocking(AsyncRuntime.export)
    delete = _blocking(AsyncRuntime.delete)
