"""One app's settings, and what it keeps between requests: who has asked how often, and what is still open."""

import asyncio
import collections
import contextlib
import dataclasses
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from backstay import AsyncRuntime, Caller, DefinitionError, InvalidInput, Runtime
from backstay.inputs import check_amount
from backstay.server.errors import Refusal

T = TypeVar("T")
Authenticate: TypeAlias = Callable[[Request], Awaitable[Caller | str | None] | Caller | str | None]
Context: TypeAlias = Callable[[Caller, str, Any], Any]
_MINUTE = 60


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The bytes of a `body` and of an `upload`, and each caller's requests a minute and open `streams`."""

    body: int = 2**20
    upload: int = 20 * 2**20
    rate: int = 3000
    streams: int = 2000

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            check_amount(f"Limits({name}=)", value or 0, whole=True, positive=True)


class Site:
    def __init__(
        self,
        runtime: Runtime | AsyncRuntime,
        authenticate: Authenticate | None,
        context: Context | None,
        hosts: Sequence[str] | None,
        limits: Limits,
    ) -> None:
        if not isinstance(runtime, Runtime | AsyncRuntime):
            raise DefinitionError(f"create_app takes a Runtime or an AsyncRuntime, not {runtime!r:.80}.")
        self.runtime = runtime.asynchronous if isinstance(runtime, Runtime) else runtime
        self.blocking_runtime = runtime if isinstance(runtime, Runtime) else None
        self.authenticate, self._context, self.hosts, self.limits = authenticate, context, hosts, limits
        self._open = collections.Counter[Hashable]()
        self._waiting: set[asyncio.Task[Any]] = set()
        self._stopping = False
        self._paid_until: dict[Hashable, float] = {}
        self._swept = time.monotonic()

    async def on_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        """On the runtime's event loop, which for a `Runtime` is not the server's."""
        if self.blocking_runtime:
            return await asyncio.wrap_future(self.blocking_runtime.submit(work))
        return await work()

    async def context_for(self, caller: Caller, agent: str, given: Any) -> Any:
        """Tools trust a run's context, so a client's reaches it only through the host's function."""
        if self._context:
            return await called(self._context, caller, agent, given)
        if given is not None:
            raise InvalidInput("This server takes no context from clients. Leave it out, or give create_app context=.")
        return None

    def charge(self, who: Hashable) -> None:
        """Each request costs its share of a minute, and nobody may be more than a minute in debt."""
        now = time.monotonic()
        if now - self._swept > _MINUTE:
            self._paid_until, self._swept = {k: until for k, until in self._paid_until.items() if until > now}, now
        until = max(now, self._paid_until.get(who, now)) + _MINUTE / self.limits.rate
        if (early := until - now - _MINUTE) > 1e-6:
            message = f"The limit is {self.limits.rate:,} requests a minute. Try again in {math.ceil(early)} s."
            raise Refusal(429, "TooManyRequests", message, {"Retry-After": str(math.ceil(early))})
        self._paid_until[who] = until

    @contextlib.contextmanager
    def holding(self, caller: Caller, what: str, most: int) -> Iterator[None]:
        """Counts one of the things of which a caller may have only so many at once."""
        if self._open[key := (caller.tenant, caller.id, what)] >= most:
            message = f"{caller.id} has {most:,} {what} open, which is the limit. Let one end first."
            raise Refusal(429, "TooManyRequests", message, {"Retry-After": "1"})
        self._open[key] += 1
        try:
            yield
        finally:
            self._open[key] -= 1
            if not self._open[key]:
                del self._open[key]

    def until_stopped(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """A task that may wait for long, and that `stop` cancels."""
        self._waiting.add(task := asyncio.create_task(work))
        task.add_done_callback(self._waiting.discard)
        if self._stopping:
            task.cancel()
        return task

    def stop(self) -> None:
        self._stopping = True
        for task in self._waiting:
            task.cancel()


async def called(function: Callable[..., Any], *arguments: Any) -> Any:
    """A host's plain function may block, so it gets a thread."""
    is_async = inspect.iscoroutinefunction(function)
    result = function(*arguments) if is_async else await run_in_threadpool(function, *arguments)
    return await result if inspect.isawaitable(result) else result
