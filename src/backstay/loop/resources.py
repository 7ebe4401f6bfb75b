"""The resources of one stretch of a run: made on first use, and cleaned up when the run ends or waits.

Sync providers, their clean-up and the sync functions that use their values all run on one thread, because a value
such as a `sqlite3` connection works only on the thread that made it.
"""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable, Hashable, Mapping
from typing import Any, TypeAlias

from backstay.core.caller import RunInfo, ToolContext
from backstay.core.errors import DefinitionError
from backstay.core.log import log
from backstay.core.results import collected
from backstay.core.signature import Function, is_async
from backstay.loop.activity import Activity
from backstay.loop.exits import contain_exits, raise_if_from_signal
from backstay.loop.failures import UnknownOutcome
from backstay.loop.invocation import Invocation, WorkerThread, describe

Providers: TypeAlias = Mapping[Any, Callable[[RunInfo], Any]]
CLEAN_UP_SECONDS = 10


class _Holding:
    """A provider's value, and the task that holds it: an async generator must end in the task that it began in."""

    def __init__(self, provider: Callable[[RunInfo], Any], run: RunInfo, lane: WorkerThread | None) -> None:
        self.lane = lane
        self.value: Any = None
        self.error: Exception | None = None
        self.ready, self.unwanted = asyncio.Event(), asyncio.Event()
        self._context = contextvars.copy_context()
        self.task = asyncio.create_task(self._hold(provider, run))

    async def _hold(self, provider: Callable[[RunInfo], Any], run: RunInfo) -> None:
        contain_exits()
        try:
            made = await self._on_lane(provider, run) if self.lane else provider(run)
            made = await made if inspect.iscoroutine(made) else made
            if type(made).__module__ == "contextlib":  # @contextmanager over a generator
                made = getattr(made, "gen", made)
            yields = inspect.isgenerator(made) or inspect.isasyncgen(made)
            self.value = await self._advance(made) if yields else made
            if self.value is _Holding:
                raise RuntimeError("The provider ended without yielding a value.")
        except Exception as error:
            self.error = error
            return
        except (SystemExit, KeyboardInterrupt) as error:
            self.error = RuntimeError(f"The provider raised {error!r}.")
            raise_if_from_signal(error)
            return
        finally:
            self.ready.set()
        await self.unwanted.wait()
        try:
            if yields:
                await self._advance(made)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            raise_if_from_signal(error)
            log.error("Cleaning up a resource of run %s failed: %s", run.id, describe(error))

    async def _advance(self, generator: Any) -> Any:
        if inspect.isasyncgen(generator):
            return await anext(generator, _Holding)
        return await self._on_lane(next, generator, _Holding)

    async def _on_lane(self, *call: Any) -> Any:
        (value,) = await Invocation(lambda: [self._context.run(*call)], is_async=False, lane=self.lane).result()
        return value


class Resources:
    """`admit` sees a value each time before it is handed out, and may refuse it by raising."""

    def __init__(
        self,
        providers: Providers,
        run: RunInfo,
        spawn: Callable[[Any], asyncio.Task[None]],
        admit: Callable[[Any], Awaitable[None]] | None = None,
    ) -> None:
        self._providers, self._run, self._spawn, self._admit = providers, run, spawn, admit
        self._held: dict[Hashable, _Holding] = {}
        self._lane: WorkerThread | None = None
        self._users: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None

    async def get(self, key: Hashable) -> Any:
        """Raises what its provider raised. The next use tries that provider again."""
        if key not in self._held:
            if (provider := self._providers.get(key)) is None:
                raise DefinitionError(f"This runtime has no provider of {key}. Give it one, in resources=.")
            threaded = not (is_async(provider) or inspect.isasyncgenfunction(inspect.unwrap(provider)))
            self._lane = self._lane or (WorkerThread() if threaded else None)
            self._held[key] = _Holding(provider, self._run, self._lane if threaded else None)
        holding = self._held[key]
        await holding.ready.wait()
        if holding.error:
            self._held.pop(key, None)
            raise holding.error
        if self._admit:
            await self._admit(holding.value)
        return holding.value

    async def provide(self, function: Function) -> dict[str, Any]:
        return {name: await self.get(key) for name, key in function.needs.items()}

    def invoke(
        self,
        function: Function,
        arguments: dict[str, Any],
        context: ToolContext,
        then: Callable[[Any], Any] | None = None,
        observed: Activity | None = None,
    ) -> Invocation:
        """Start a function whose resources have been provided."""
        used = {name: self._held[key] for name, key in function.needs.items()}
        keywords = function.keywords(arguments, context, {name: each.value for name, each in used.items()})
        lane = next((each.lane for each in used.values() if each.lane), None)
        invocation = Invocation(
            functools.partial(function.call, **keywords),
            is_async=function.is_async,
            lane=lane,
            then=then,
            observed=observed,
        )
        if used:
            self._users.add(invocation.task)
            invocation.task.add_done_callback(self._users.discard)
        return invocation

    def is_held_up(self, function: Function) -> bool:
        """Whether it would have to queue behind a function that timed out and is still running."""
        stuck = self._lane and self._lane.stuck and self._lane.stuck.running
        return bool(
            stuck
            and not function.is_async
            and any(key not in self._held or self._held[key].lane for key in function.needs.values())
        )

    async def call(self, function: Function, arguments: dict[str, Any], context: ToolContext) -> Any:
        await self.provide(function)
        return await self.invoke(function, arguments, context).result()

    async def attempt(self, function: Function, arguments: dict[str, Any], context: ToolContext) -> None:
        """Run a function for its effect. If it raises and may have had that effect, raise `UnknownOutcome`."""
        await self.provide(function)
        invocation = self.invoke(function, arguments, context, then=collected, observed=Activity())
        try:
            await invocation.result()
        except Exception as error:
            if invocation.had_no_effect:
                raise
            raise UnknownOutcome(describe(error)) from error

    async def close(self) -> None:
        """What is still being made, or is in use by a function that could not be stopped, is cleaned up later."""
        if self._held or self._lane:
            held, lane, self._held, self._lane = list(self._held.values()), self._lane, {}, None
            users = {task for task in self._users if not task.done()}
            task = self._spawn(_release(held, lane, users))
            self._closing = None if users or not all(each.ready.is_set() for each in held) else task
        if self._closing:
            closing, _ = await asyncio.wait([self._closing], timeout=CLEAN_UP_SECONDS)
            if not closing:
                self._closing = None
                log.warning("Run %s goes on without waiting for its resources to be cleaned up.", self._run.id)


async def _release(held: list[_Holding], lane: WorkerThread | None, users: set[asyncio.Task[None]]) -> None:
    try:
        if users:
            await asyncio.wait(users)
        for holding in reversed(held):
            holding.unwanted.set()
            await holding.task
    finally:
        for holding in held:
            holding.task.cancel()
        if lane:
            lane.close()
