"""One app's settings, and what it keeps between requests: request rates, and open streams and uploads."""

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
    """The server's limits: the bytes of a `body` and an `upload`, and each caller's `rate` and open `streams`.

    `rate` counts requests a minute.
    """

    body: int = 2**20
    upload: int = 20 * 2**20
    rate: int = 3000
    streams: int = 2000

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            check_amount(f"Limits({name}=)", value or 0, whole=True, positive=True)


class AppState:
    """`runtime` is always the async one, and `blocking_runtime` the `Runtime` around it, if any."""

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
        self.authenticate = authenticate
        self.hosts = hosts
        self.limits = limits
        self._context = context
        self._open = collections.Counter[Hashable]()
        self._waiting: set[asyncio.Task[Any]] = set()
        self._stopping = False
        self._used_until: dict[Hashable, float] = {}
        self._pruned_at = time.monotonic()

    async def on_runtime_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await a function on the runtime's event loop, which for a `Runtime` is not the server's."""
        if self.blocking_runtime:
            return await asyncio.wrap_future(self.blocking_runtime.submit(work))
        return await work()

    async def context_for(self, caller: Caller, agent: str, given: Any) -> Any:
        """Return a run's context. Tools trust it, so a client's reaches it only through the host's function."""
        if self._context:
            return await call_host(self._context, caller, agent, given)
        if given is not None:
            raise InvalidInput("This server takes no context from clients. Leave it out, or give create_app context=.")
        return None

    def count_request(self, who: Hashable) -> None:
        """Count a request towards the rate limit, or refuse it.

        Each request uses up its share of a minute, and nobody may get more than a minute ahead of the clock.
        """
        now = time.monotonic()
        if now - self._pruned_at > _MINUTE:
            self._used_until = {key: until for key, until in self._used_until.items() if until > now}
            self._pruned_at = now
        until = max(now, self._used_until.get(who, now)) + _MINUTE / self.limits.rate
        if (early := until - now - _MINUTE) > 1e-6:
            message = f"The limit is {self.limits.rate:,} requests a minute. Try again in {math.ceil(early)} s."
            raise Refusal(429, "TooManyRequests", message, {"Retry-After": str(math.ceil(early))})
        self._used_until[who] = until

    @contextlib.contextmanager
    def hold_slot(self, caller: Caller, what: str, most: int) -> Iterator[None]:
        """Count one of the things of which a caller may have only `most` open at once, or refuse it."""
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
        """Start a task that may wait for long, and that `stop` cancels."""
        self._waiting.add(task := asyncio.create_task(work))
        task.add_done_callback(self._waiting.discard)
        if self._stopping:
            task.cancel()
        return task

    def stop(self) -> None:
        """Cancel the tasks of `until_stopped`, including any that start later."""
        self._stopping = True
        for task in self._waiting:
            task.cancel()


async def call_host(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of the host, and return its result. A plain function may block, so it gets a thread."""
    is_async = inspect.iscoroutinefunction(function)
    result = function(*arguments) if is_async else await run_in_threadpool(function, *arguments)
    return await result if inspect.isawaitable(result) else result
