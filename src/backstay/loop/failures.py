"""What an exception says about whether the function that raised it had its effect.

The answer is "unknown" unless something proves otherwise: a `ToolError`, by which the function says so, or a
connection that could not be made by a function that was seen to do nothing else.
"""

import asyncio
import contextlib
import errno
import gc
import io
import logging
import re
import socket
import types
from collections.abc import Iterator

from backstay.core.errors import ToolError
from backstay.loop.activity import Activity, current

_UNREACHABLE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EADDRNOTAVAIL)
_CONNECT_TIMEOUT = re.compile("Connect(ion)?Timeout")
_GAVE_UP = re.compile("Timeout|Deadline|Cancelled|UnknownOutcome")
_BROKEN_OFF = re.compile("Connection|Disconnect|Incomplete|Network|Payload|Protocol|SSL")
_GATEWAY_STATUSES = (502, 504, 524)
# These mark a database's driver, connection, engine or model class, and a runtime. All of them write from C code.
_UNOBSERVABLE = ("paramstyle", "commit", "cursor", "raw_connection", "save_base", "as_caller")
_MAX_CAUSES = 100
_SEARCH_DEPTH = 6
_SEARCH_SIZE = 50_000


class NotStarted(ToolError):
    """A built-in tool's call was turned away before anything ran."""


class UnknownOutcome(Exception):
    """A built-in tool cannot tell whether it had its effect."""


@contextlib.contextmanager
def watching_outside_effects() -> Iterator[None]:
    """Surround the work of a transaction. If it raises after acting elsewhere, a rollback does not take it all back."""
    inner = Activity(with_helper_threads=False)
    inner.begin()
    token = current.set(inner)
    try:
        yield
    except Exception as error:
        if inner.signs - {"connected"} and not isinstance(error, ToolError):
            # A database's own message may quote columns that the model is not allowed to see.
            problem = type(error).__name__ if hasattr(error, "statement") else f"{type(error).__name__}: {error}"
            raise UnknownOutcome(f"{problem}. Its rows were rolled back, but it had acted elsewhere") from error
        raise
    finally:
        current.reset(token)
        inner.end()


def had_no_effect(error: BaseException, activity: Activity, function: object) -> bool:
    """Return whether it is certain that `function`, which raised `error`, left the world as it was."""
    if isinstance(error, ToolError):
        return True
    if activity.tasks or activity.signs - {"connected"}:
        return False
    if isinstance(error, BaseExceptionGroup) and error.split(ToolError)[1] is None:
        return not _reaches_unobservable(function)
    return "connected" in activity.signs and _never_connected(error, seen=set()) and not _reaches_unobservable(function)


def may_still_arrive(error: BaseException, activity: Activity) -> bool:
    """Return whether a request may be under way yet, so that finding no trace of it proves nothing."""
    if activity.tasks:
        return True
    for each in _chain(error):
        names = " ".join(kind.__name__ for kind in type(each).__mro__)
        if _GAVE_UP.search(names) or _status_of(each) in _GATEWAY_STATUSES:
            return True
        if "sent" in activity.signs and _BROKEN_OFF.search(names):
            return True
    return False


def _causes(error: BaseException) -> list[BaseException]:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return [each for each in (*members, error.__cause__, error.__context__) if each is not None]


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            pending += _causes(each)
            yield each


def _never_connected(error: BaseException, seen: set[int], *, timed_out: bool = False) -> bool:
    """Return whether every first cause of the error is a failure to connect."""
    if id(error) in seen:
        return True
    if len(seen) >= _MAX_CAUSES:
        return False
    seen.add(id(error))
    timed_out = timed_out or bool(_CONNECT_TIMEOUT.match(type(error).__name__))
    if causes := _causes(error):
        return all(_never_connected(cause, seen, timed_out=timed_out) for cause in causes)
    if timed_out and isinstance(error, TimeoutError | asyncio.CancelledError):
        return True
    return isinstance(error, socket.gaierror) or (isinstance(error, OSError) and error.errno in _UNREACHABLE)


def _status_of(error: BaseException) -> object:
    with contextlib.suppress(Exception):  # These may be properties that raise when there was no response.
        for holder in (getattr(error, "response", None), error):
            for name in ("status_code", "status"):
                if isinstance(status := getattr(holder, name, None), int):
                    return status
    return None


def _reaches_unobservable(function: object) -> bool:
    """Return whether the function refers to a database or an open file, where a write gives no sign."""
    level, seen = [function], set[int]()
    for _ in range(_SEARCH_DEPTH):
        following: list[object] = []
        for value in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if len(seen) > _SEARCH_SIZE or _is_unobservable(value):
                return True
            following += _references(value)
        level = following
    return False


def _is_unobservable(value: object) -> bool:
    kind = type(value)
    if issubclass(kind, io.FileIO):
        return isinstance(value, io.FileIO) and not value.closed and value.writable() and value.fileno() > 2
    holders: tuple[object, ...] = kind.__mro__
    if issubclass(kind, type | types.ModuleType):
        holders = getattr(value, "__mro__", (value,)) if issubclass(kind, type) else (value,)
    return any(name in vars(holder) for holder in holders for name in _UNOBSERVABLE)


def _references(value: object) -> list[object]:
    """Return what a function names or an object holds. Logs and Backstay's own objects are not a tool's effects."""
    kind = type(value)
    if type(value) is types.FunctionType:
        names = _names_in(value.__code__)
        named = [value.__globals__[name] for name in names if name in value.__globals__]
        named += gc.get_referents(*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
        modules = [vars(each) for each in named if type(each) is types.ModuleType]
        return named + [module[name] for module in modules for name in names if name in module]
    if issubclass(kind, type | types.ModuleType | types.FrameType | logging.Logger | asyncio.AbstractEventLoop):
        return []
    return [] if str(kind.__module__).startswith("backstay.") else gc.get_referents(value)


def _names_in(code: types.CodeType) -> set[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*map(_names_in, inner))
