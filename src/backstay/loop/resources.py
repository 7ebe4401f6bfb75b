"""The resources of a run. They are made on first use, and cleaned up when the run ends or waits.

Sync providers, their clean-up and the sync functions that use their values all run on one thread, because a value
such as a `sqlite3` connection works only on the thread that made it.
"""

import asyncio
import contextlib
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
_EXHAUSTED = object()


class _HeldResource:
    """A provider's value, and the task that holds it: an async generator must end in the task that it began in."""

    def __init__(self, provider: Callable[[RunInfo], Any], run: RunInfo, worker: WorkerThread | None) -> None:
        self.worker = worker
        self.value: Any = None
        self.error: Exception | None = None
        self.ready = asyncio.Event()
        self.unwanted = asyncio.Event()
        self._context = contextvars.copy_context()
        self.task = asyncio.create_task(self._hold(provider, run))

    async def _hold(self, provider: Callable[[RunInfo], Any], run: RunInfo) -> None:
        contain_exits()
        try:
            made = await self._in_worker(provider, run) if self.worker else provider(run)
            if inspect.iscoroutine(made):
                made = await made
            if type(made).__module__ == contextlib.__name__:  # The provider is decorated with `@contextmanager`.
                made = getattr(made, "gen", made)
            yields = inspect.isgenerator(made) or inspect.isasyncgen(made)
            self.value = await self._advance(made) if yields else made
            if self.value is _EXHAUSTED:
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
            return await anext(generator, _EXHAUSTED)
        return await self._in_worker(next, generator, _EXHAUSTED)

    async def _in_worker(self, *call: Any) -> Any:
        (value,) = await Invocation(lambda: [self._context.run(*call)], is_async=False, worker=self.worker).result()
        return value


class Resources:
    """Makes and holds a run's resources. `admit` sees a value before each use, and may refuse it by raising."""

    def __init__(
        self,
        providers: Providers,
        run: RunInfo,
        spawn: Callable[[Any], asyncio.Task[None]],
        admit: Callable[[Any], Awaitable[None]] | None = None,
    ) -> None:
        self._providers = providers
        self._run = run
        self._spawn = spawn
        self._admit = admit
        self._held: dict[Hashable, _HeldResource] = {}
        self._worker: WorkerThread | None = None
        self._users: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None

    async def get(self, key: Hashable) -> Any:
        """Return a resource. If its provider raises, so does this, and the next use tries the provider again."""
        if key not in self._held:
            if (provider := self._providers.get(key)) is None:
                raise DefinitionError(f"This runtime has no provider of {key}. Give it one, in resources=.")
            threaded = not (is_async(provider) or inspect.isasyncgenfunction(inspect.unwrap(provider)))
            if threaded and self._worker is None:
                self._worker = WorkerThread()
            self._held[key] = _HeldResource(provider, self._run, self._worker if threaded else None)
        resource = self._held[key]
        await resource.ready.wait()
        if resource.error:
            self._held.pop(key, None)
            raise resource.error
        if self._admit:
            await self._admit(resource.value)
        return resource.value

    async def provide(self, function: Function) -> dict[str, Any]:
        """Return the resources that a function needs, by the names of its parameters."""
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
        worker = next((each.worker for each in used.values() if each.worker), None)
        invocation = Invocation(
            functools.partial(function.call, **keywords),
            is_async=function.is_async,
            worker=worker,
            then=then,
            observed=observed,
        )
        if used:
            self._users.add(invocation.task)
            invocation.task.add_done_callback(self._users.discard)
        return invocation

    def is_held_up(self, function: Function) -> bool:
        """Return whether the function would have to queue behind one that timed out and is still running."""
        stuck = self._worker and self._worker.stuck and self._worker.stuck.running
        return bool(
            stuck
            and not function.is_async
            and any(key not in self._held or self._held[key].worker for key in function.needs.values())
        )

    async def call(self, function: Function, arguments: dict[str, Any], context: ToolContext) -> Any:
        """Provide a function's resources, run it, and return its value."""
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
        """Clean up the resources, and wait a limited time for that.

        One that is still being made, or is in use by a function that could not be stopped, is cleaned up later.
        """
        if self._held or self._worker:
            held, self._held = list(self._held.values()), {}
            worker, self._worker = self._worker, None
            users = {task for task in self._users if not task.done()}
            task = self._spawn(_release(held, worker, users))
            self._closing = None if users or not all(each.ready.is_set() for each in held) else task
        if self._closing:
            done, _ = await asyncio.wait([self._closing], timeout=CLEAN_UP_SECONDS)
            if not done:
                self._closing = None
                log.warning("Run %s goes on without waiting for its resources to be cleaned up.", self._run.id)


async def _release(held: list[_HeldResource], worker: WorkerThread | None, users: set[asyncio.Task[None]]) -> None:
    try:
        if users:
            await asyncio.wait(users)
        for resource in reversed(held):
            resource.unwanted.set()
            await resource.task
    finally:
        for resource in held:
            resource.task.cancel()
        if worker:
            worker.close()
