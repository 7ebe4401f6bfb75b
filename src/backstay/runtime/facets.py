"""Groups of methods such as `rt.memory`. Their blocking forms are derived from the async ones, with their types."""

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from backstay.core.caller import Caller
from backstay.core.errors import NotAllowed
from backstay.runtime.engine import Opening

P = ParamSpec("P")
R = TypeVar("R")
ADMIN = "admin"


class Facet:
    """`viewer` is the caller that `as_caller` was given, or None for the host."""

    def __init__(self, opening: Opening, viewer: Caller | None) -> None:
        self._opening, self._viewer = opening, viewer

    def _admin_only(self, what: str) -> None:
        if self._viewer and ADMIN not in self._viewer.roles:
            raise NotAllowed(f"{what} takes the role {ADMIN!r}, which {self._viewer.id} lacks. Ask an admin.")


class Blocking:
    def __init__(self, asynchronous: Facet, call: Callable[[Callable[[], Awaitable[Any]]], Any]) -> None:
        self._async, self._call = asynchronous, call


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> Callable[Concatenate[Blocking, P], R]:
    @functools.wraps(method)
    def call(self: Blocking, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self._call(lambda: method(self._async, *args, **kwargs))
        return result

    return call
