"""`Service`: a group of public methods such as `rt.memory`, each of which declares who may call it."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, Literal, Self, TypeVar, cast

from backstay.core.caller import NOBODY, Caller, caller_of
from backstay.core.errors import DefinitionError, NotAllowed
from backstay.engine.access import ROLES, Role, require_host, require_role
from backstay.engine.engine import Engine
from backstay.engine.opener import EngineOpener
from backstay.journal.store import Connection

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


def access(role: Role | Literal["host"], action: str = "") -> Callable[[Method], Method]:
    """Declare the lowest role that may call a method through `as_caller`. The host may always call it.

    The role is checked before the method starts, so a refusal says nothing about its arguments. The method itself
    must still keep to what its viewer may see, as `find_run` and `find_thread` do. For a property, put this
    decorator below `@property`.

    Args:
        role: "viewer" admits every caller, and "host" none.
        action: Completes the refusal "ann may not ...". By default it names the method.
    """
    if role != "host" and role not in ROLES:
        raise DefinitionError(f"access takes 'host' or one of the roles {', '.join(ROLES)}, not {role!r:.40}.")

    def declare(method: Method) -> Method:
        described = action or f"use {method.__name__}"

        def check(service: "Service") -> None:
            if role == "host":
                require_host(service._viewer, described)
            else:
                require_role(service._viewer, role, described)

        # Every caller has at least the lowest role, so there is nothing to check for it.
        declared = method if role == ROLES[0] else _checked(method, check)
        vars(declared)["required_role"] = role
        return cast(Method, declared)

    return declare


def _checked(method: Callable[..., Any], check: Callable[["Service"], None]) -> Callable[..., Any]:
    """Return a method that calls `check` first. A coroutine does so when it is awaited, and any other at once."""

    async def coroutine(self: Service, /, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return await method(self, *args, **kwargs)

    def function(self: Service, /, *args: Any, **kwargs: Any) -> Any:
        check(self)
        return method(self, *args, **kwargs)

    return functools.wraps(method)(coroutine if inspect.iscoroutinefunction(method) else function)


class Service:
    """The base of `AsyncRuntime` and of each feature's methods, which `rt.service(TheClass)` reaches.

    Access is denied by default: a public method or property without `@access` refuses every `as_caller` view.
    In a subclass, `self._viewer` is the caller that `as_caller` was given, or None for the host.
    """

    def __init__(self, opener: EngineOpener, viewer: Caller | None) -> None:
        self._opener = opener
        self._viewer = viewer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in dir(cls):
            member = inspect.getattr_static(cls, name)
            if not name.startswith("_") and _lacks_declaration(member):
                setattr(cls, name, _host_only(name, member))

    def _view_for(self, caller: Caller) -> Self:
        """Return a copy that acts for this caller. A view cannot make one for another caller."""
        view = copy.copy(self)
        view._viewer = acting(self._viewer, caller)
        return view

    async def _engine(self) -> Engine:
        """Return the engine, which is opened on first use."""
        return await self._opener.engine()

    async def _read(self, work: Callable[[Connection], T]) -> T:
        """Call a function in a read transaction, and return its result."""
        engine = await self._opener.engine()
        return await engine.store.read(work)

    async def _write(self, work: Callable[[Connection], T], *, locks: Collection[str] | None = None) -> T:
        """Call a function in a write transaction, and return its result. Entries go through `engine.writer`."""
        engine = await self._opener.engine()
        return await engine.store.write(work, locks=locks)

    def _in_own_tenant(self, given: Caller | str) -> Caller:
        """Return the caller that is meant, without roles. Through a view, that is one of the viewer's tenant."""
        caller = caller_of(given)
        return Caller(caller.id, tenant=self._tenant(caller.tenant) or None)

    def _tenant(self, given: str | None) -> str:
        """Return the tenant to act in, or "" for none. The host may name any, and a caller only their own."""
        if self._viewer and given not in (None, self._viewer.tenant):
            raise NotAllowed(f"{self._viewer.id} cannot act in another tenant. Leave tenant= out.")
        return Caller("", tenant=self._viewer.tenant if self._viewer else given).tenant or ""


def _lacks_declaration(member: object) -> bool:
    """Return whether a class member can reach an instance, and has no `@access`."""
    if isinstance(member, staticmethod | classmethod) or not hasattr(member, "__get__"):
        return False
    return not hasattr(member.fget if isinstance(member, property) else member, "required_role")


def _host_only(name: str, member: Any) -> object:
    """Return a class member that refuses every caller."""
    declare: Callable[[Any], Any] = access("host", f"use {name}")
    if inspect.isfunction(member):
        return declare(member)
    if isinstance(member, property):
        return property(
            declare(member.fget) if member.fget else None,
            declare(member.fset) if member.fset else None,
            declare(member.fdel) if member.fdel else None,
            member.__doc__,
        )
    return property(declare(lambda self: member.__get__(self, type(self))), doc=member.__doc__)


def acting(viewer: Caller | None, caller: Caller | str | None) -> Caller:
    """Return who a method acts for. Through `as_caller`, nobody can act as another caller or with other roles."""
    given = None if caller is None else caller_of(caller)
    if viewer and given and given != viewer and caller != viewer.id:
        raise NotAllowed(f"This view acts as {viewer.id}, and cannot act as {given.id}. Leave the caller out.")
    return viewer or given or NOBODY


def acting_or_none(viewer: Caller | None, caller: Caller | str | None) -> Caller | None:
    """Return who a method acts for, or None if the host names no caller."""
    who = acting(viewer, caller)
    return who if who.id else None
