"""Derives blocking methods from async ones, with their types. `Runtime` and every service are made this way."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

P = ParamSpec("P")
R = TypeVar("R")


class LoopCaller(Protocol):
    """An event loop on another thread."""

    def call(self, work: Callable[[], Awaitable[R]]) -> R:
        """Run an async function on the loop, wait for it, and return its result."""


class BlockingService:
    """Holds an async object, and the loop on which the `blocking` methods of a subclass call it."""

    def __init__(self, asynchronous: Any, background: LoopCaller) -> None:
        self._async = asynchronous
        self._background = background


@overload
def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[BlockingService, P], R]: ...
@overload
def blocking(
    method: Callable[Concatenate[Any, P], AsyncIterator[R]],
) -> Callable[Concatenate[BlockingService, P], Iterator[R]]: ...
def blocking(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return the blocking form of a coroutine method or an async generator method."""

    def call(self: BlockingService, /, *args: Any, **kwargs: Any) -> Any:
        return self._background.call(lambda: method(self._async, *args, **kwargs))

    def iterate(self: BlockingService, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        items = method(self._async, *args, **kwargs)  # If it is dropped early, its event loop closes it.
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield self._background.call(items.__anext__)

    return functools.wraps(method)(iterate if inspect.isasyncgenfunction(inspect.unwrap(method)) else call)


def blocking_form(service: object, background: LoopCaller) -> BlockingService:
    """Return a blocking form of a service for which no blocking class was written."""
    kind: type = type(service)
    return _blocking_class(kind)(service, background)


@functools.cache
def _blocking_class(service: type) -> type[BlockingService]:
    """Return a class with the blocking form of each public async method of a service, and its other public members."""
    members: dict[str, object] = {"__doc__": service.__doc__}
    for name in dir(service):
        if name.startswith("_"):
            continue
        member = inspect.getattr_static(service, name)
        function = inspect.unwrap(member) if inspect.isfunction(member) else None
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            members[name] = blocking(member)
        else:
            members[name] = _forwarded(name)
    return type(f"Blocking{service.__name__}", (BlockingService,), members)


def _forwarded(name: str) -> property:
    return property(lambda self: getattr(self._async, name))
