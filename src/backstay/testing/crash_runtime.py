"""A runtime that can be cut off as abruptly as by `kill -9`, while the test's process and its state live on.

At the cut, its event loop freezes and its store accepts nothing more, so no result, `finally` block or clean-up of
it takes effect. It is unfrozen only to be disposed of, once the test has made its checks.
"""

import asyncio
import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import inspect
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import msgspec

from backstay.core.agent import Agent
from backstay.core.caller import RunInfo, ToolContext
from backstay.core.results import collect_async, collected
from backstay.core.signature import Function, is_async
from backstay.core.tool import Tool
from backstay.journal.store import Connection, Store
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.runtime.options import RuntimeOptions

T = TypeVar("T")
_CONTEXT = "crash_test context"
# Seconds for a runtime to close, however short the run's timeout is. Its store's folder is removed next.
_CLOSE_SECONDS = 30


class RuntimeCrashed(Exception):
    """The runtime has been cut off."""


class CrashPoint(NamedTuple):
    """A place to cut: before or after a runtime's nth durable commit, or before or after one call's function.

    If `side` is "raised", the runtime is not cut off, and the function raises instead of returning.
    """

    side: str
    commit: int = 0
    tool: str = ""
    run: str = ""
    call: str = ""


@dataclass
class Execution:
    """One execution of a tool's function. It has `returned` unless it raised or was cut off."""

    run: str
    call: str
    tool: Tool
    returned: bool = False
    ended: threading.Event = field(default_factory=threading.Event)


class CrashableRuntime:
    """A runtime on its own event loop, which is cut off at the first point for which `should_crash` is true."""

    def __init__(
        self,
        store: Path,
        agent: Agent,
        should_crash: Callable[[CrashPoint], bool] = lambda _: False,
        *,
        on_entry: Callable[[Execution], object] = lambda _: None,
        timeout: float = 30,
        **settings: Any,
    ) -> None:
        self._copies: dict[Agent, Agent] = {}
        self.agent = self._instrumented(agent)
        self.point: CrashPoint | None = None
        self._should_crash = should_crash
        self._on_entry = on_entry
        self._timeout = timeout
        self._runtime = AsyncRuntime(store, agents=[self.agent], **settings)
        options = self._runtime.options
        resources = {key: self._tracking_generators(provider) for key, provider in options.resources.items()}
        given = {each.name: getattr(options, each.name) for each in dataclasses.fields(RuntimeOptions) if each.init}
        given["resources"] = resources
        self._runtime.configure(_CrashableOptions(**given, runtime=self))
        self._generators: list[Generator[Any, Any, Any]] = []
        self._stores: list[Store] = []
        self._writing: list[Execution] = []
        self._lock = threading.Lock()
        self._unfrozen = threading.Event()
        self._frozen: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._loop = asyncio.new_event_loop()
        self._ended = asyncio.Event()
        self._thread = threading.Thread(target=self._serve, name="backstay-crash-test", daemon=True)
        self._thread.start()

    def call(self, work: Callable[[AsyncRuntime], Awaitable[T]]) -> T:
        """Run `work` on the runtime and return its result.

        If the cut comes first, raise `RuntimeCrashed` once the runtime can do nothing more.
        """

        async def run() -> T:
            return await work(self._runtime)

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        if not concurrent.futures.wait([future, self._frozen], self._timeout, "FIRST_COMPLETED").done:
            raise TimeoutError(
                f"It neither ended nor waited within {self._timeout:g} s. If it is only slow, raise timeout=."
            )
        if future.done():
            return future.result()
        self.kill()
        raise RuntimeCrashed

    def kill(self) -> None:
        """Cut the runtime off now, unless it already is, and let the next runtime see that it is dead."""
        with self._lock:
            self.point = self.point or CrashPoint("now")
        self._loop.call_soon_threadsafe(self._freeze)
        self._frozen.result(self._timeout)
        # Nothing can stop a function on a thread, so the cut counts from when the writes under way have ended.
        for execution in self._writing:
            execution.ended.wait(self._timeout)
        while self._stores:
            store = self._stores.pop()
            store.close()
            store.resign()

    def dispose(self) -> None:
        """Unfreeze the runtime, close it, and clean up the resources that it left open."""
        self._unfrozen.set()
        self._loop.call_soon_threadsafe(self._ended.set)
        self._thread.join(max(self._timeout, _CLOSE_SECONDS))
        # A closing runtime leaves a resource that a tool still has. The garbage collector would clean it up at some
        # moment of a later trial, in a world that has been reset.
        deadline = time.monotonic() + self._timeout
        for generator in reversed(self._generators):
            while generator.gi_frame and time.monotonic() < deadline:
                with contextlib.suppress(Exception):  # it is running on its own thread, or its clean-up failed
                    generator.close()
                time.sleep(0.001)

    def _tracking_generators(self, provider: Callable[[RunInfo], Any]) -> Callable[[RunInfo], Any]:
        """Wrap a resource provider so that `dispose` can close the generators that it makes."""

        @functools.wraps(provider, updated=())
        def provide(run: RunInfo) -> Any:
            made = provider(run)
            inner = getattr(made, "gen", made) if isinstance(made, contextlib.ContextDecorator) else made
            if inspect.isgenerator(inner):
                self._generators.append(inner)
            return made

        return provider if is_async(provider) else provide

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._ended.wait())
            runner.run(self._runtime.close(grace=0))

    def _checkpoint(self, point: CrashPoint | None = None, then: Callable[[], object] = tuple) -> None:
        """Call `then` and return, unless the cut is at this point or has already happened."""
        with self._lock:
            if point and not self.point and self._should_crash(point):
                if point.side == "raised":
                    raise ConnectionResetError("The reply was lost.")
                self.point = point
            if not self.point:
                then()
                return
        self._halt()

    def _halt(self) -> NoReturn:
        if threading.current_thread() is self._thread:
            self._freeze()
        elif not self._unfrozen.is_set():
            self._loop.call_soon_threadsafe(self._freeze)
            self._unfrozen.wait()
        raise asyncio.CancelledError

    def _freeze(self) -> None:
        if not self._frozen.done():
            self._frozen.set_result(None)
        self._unfrozen.wait()

    def _instrumented(self, agent: Agent) -> Agent:
        """Return a copy of the agent and its subagents whose tools have a crash point on each side of their
        function.
        """
        if agent in self._copies:  # An agent that two handoffs reach must stay one agent.
            return self._copies[agent]
        self._copies[agent] = copy.copy(agent)
        agent = self._copies[agent]
        agent.handoffs = tuple(each if isinstance(each, str) else self._instrumented(each) for each in agent.handoffs)
        agent.tools = tuple(map(copy.copy, agent.tools))
        agent.tools_by_name = {tool.name: tool for tool in agent.tools}
        for tool in agent.tools:
            if tool.subagent:
                tool.subagent = self._instrumented(tool.subagent)
            else:
                call = functools.partial(self._execute, tool, tool.function)
                tool.function = msgspec.structs.replace(tool.function, call=call, context=_CONTEXT)
        return agent

    def _execute(self, tool: Tool, function: Function, /, **keywords: Any) -> Any:
        context: ToolContext = keywords.pop(_CONTEXT)
        execution = Execution(context.run_id, context.call_id, tool)
        point = functools.partial(CrashPoint, tool=tool.name, run=context.run_id, call=context.call_id)

        def enter() -> None:
            self._on_entry(execution)
            if tool.effect != "read":
                self._writing.append(execution)

        def leave(value: Any) -> Any:
            value = collected(value)  # a generator has its effect only as it is read
            execution.returned = True
            execution.ended.set()
            self._checkpoint(point("after"))
            if tool.effect != "read":
                self._checkpoint(point("raised"))
            return value

        async def finish(awaitable: Awaitable[Any]) -> Any:
            return leave(await awaitable)

        self._checkpoint(point("before"), enter)
        if function.context:
            keywords[function.context] = context
        try:
            value = function.call(**keywords)
            if isinstance(value, AsyncIterator):
                value = collect_async(value)
            return finish(value) if inspect.isawaitable(value) else leave(value)
        finally:
            execution.ended.set()


class _CrashableStore:
    """The real store, with a point on each side of every durable commit."""

    def __init__(self, inner: Store, runtime: CrashableRuntime) -> None:
        self._inner, self._runtime, self._commits = inner, runtime, 0
        self.name, self.owner, self.is_alive = inner.name, inner.owner, inner.is_alive
        self.shrink, self.check, self.close, self.resign = inner.shrink, inner.check, inner.close, inner.resign
        self.open, self.is_alone, self.is_dead = inner.open, inner.is_alone, inner.is_dead
        self.files, self.watch = inner.files, inner.watch
        runtime._stores.append(inner)

    async def read(self, work: Callable[[Connection], T]) -> T:
        self._runtime._checkpoint()
        return await self._inner.read(work)

    async def write(
        self, work: Callable[[Connection], T], *, durable: bool = True, locks: Collection[str] | None = None
    ) -> T:
        if durable:
            self._commits += 1
        number = self._commits
        self._runtime._checkpoint(CrashPoint("before", number) if durable else None)
        # This kind of cut cannot lose what the OS has been given, so waiting for the disk would only slow tests down.
        result = await self._inner.write(work, durable=False)
        self._runtime._checkpoint(CrashPoint("after", number) if durable else None)
        return result


@dataclass(frozen=True, kw_only=True)
class _CrashableOptions(RuntimeOptions):
    runtime: CrashableRuntime

    def open_store(self) -> Store:
        return _CrashableStore(super().open_store(), self.runtime)
