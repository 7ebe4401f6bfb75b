"""Groups of methods such as `rt.memory`. Their blocking forms are derived from the async ones, with their types."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from backstay.core.caller import NOBODY, Caller, caller_of
from backstay.core.errors import NotAllowed
from backstay.engine.opener import EngineOpener

P = ParamSpec("P")
R = TypeVar("R")


class Service:
    """`viewer` is the caller that `as_caller` was given, or None for the host."""

    def __init__(self, opening: EngineOpener, viewer: Caller | None) -> None:
        self._opening, self._viewer = opening, viewer

    def _tenant(self, given: str | None) -> str:
        """The host may name any tenant, and a caller only their own."""
        if self._viewer and given not in (None, self._viewer.tenant):
            raise NotAllowed(f"{self._viewer.id} cannot act in another tenant. Leave tenant= out.")
        return Caller("", tenant=self._viewer.tenant if self._viewer else given).tenant or ""


class BlockingService:
    def __init__(self, asynchronous: Service, call: Callable[[Callable[[], Awaitable[Any]]], Any]) -> None:
        self._async, self._call = asynchronous, call


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[BlockingService, P], R]:
    @functools.wraps(method)
    def call(self: BlockingService, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._call(lambda: method(self._async, *args, **kwargs))
        return result

    return call


def acting(viewer: Caller | None, caller: Caller | str | None) -> Caller:
    """Through `as_caller` nobody can act as another, or with other roles."""
    given = None if caller is None else caller_of(caller)
    if viewer and given and given != viewer and caller != viewer.id:
        raise NotAllowed(f"This view acts as {viewer.id}, and cannot act as {given.id}. Leave the caller out.")
    return viewer or given or NOBODY
