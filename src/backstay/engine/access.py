"""Checks roles, and finds runs and threads by id.

A `viewer` is the caller that `as_caller` was given, or None for the host. What a viewer may not see is reported as
not found.
"""

from typing import Literal, TypeAlias, get_args

from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotAllowed, NotFound
from backstay.core.messages import storable
from backstay.core.names import SEPARATOR
from backstay.journal import runs, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord

Role: TypeAlias = Literal["viewer", "member", "approver", "admin"]
"""The built-in roles of a caller. Each includes the rights of those before it."""
ROLES: tuple[Role, ...] = get_args(Role)


def role_of(caller: Caller) -> Role | None:
    """Return the highest role that a caller has, or None. Each role includes those before it in `ROLES`."""
    return next((role for role in reversed(ROLES) if role in caller.roles), None)


def has_role(viewer: Caller | None, role: Role) -> bool:
    """Return whether a caller has this role or a higher one.

    A caller with none of the built-in roles counts as a member. None stands for the host, which has every role.
    """
    return viewer is None or ROLES.index(role_of(viewer) or "member") >= ROLES.index(role)


def require_role(viewer: Caller | None, role: Role, action: str) -> None:
    """Raise `NotAllowed` unless the caller has the role. `action` completes the message "ann may not ...".

    Call it before any id is looked up, so that the refusal says nothing about the id.
    """
    if viewer and not has_role(viewer, role):
        raise NotAllowed(f"{viewer.id} may not {action}: that takes the role {role!r}. Ask someone who has it.")


def require_host(viewer: Caller | None, action: str) -> None:
    """Raise `NotAllowed` for every caller."""
    if viewer:
        raise NotAllowed(f"{viewer.id} may not {action}: only the host may. Use the runtime itself.")


def may_see(viewer: Caller | None, owner: Caller) -> bool:
    """Return whether the viewer is the host, the owner, or an admin of the owner's tenant."""
    return viewer is None or viewer.is_same(owner) or (viewer.tenant == owner.tenant and has_role(viewer, "admin"))


def require_own(viewer: Caller | None, owner: Caller, action: str) -> None:
    """Raise `NotAllowed` unless the viewer is the host or the owner.

    An admin may read another caller's conversation but not add to it, as the run would act with its owner's roles.
    """
    if viewer and not viewer.is_same(owner):
        raise NotAllowed(f"Only its own caller may {action}. Start a thread of your own.")


def find_run(db: Connection, run: str, viewer: Caller | None) -> RunRecord:
    """Return a run's record, or raise `NotFound`. The id may also be that of a request which steered the run."""
    run = full_id(run, viewer)
    record = runs.find(db, run)
    if record is None and (request := runs.requested(db, run)):
        record = runs.find(db, request[0])
    if record is None or not may_see(viewer, record.caller):
        raise NotFound(f"There is no run {run!r}. Check the id and the store; `backstay runs` lists the runs.")
    return record


def find_thread(db: Connection, thread: str, viewer: Caller | None) -> ThreadRecord:
    """Return a thread's record, or raise `NotFound`."""
    record = threads.find(db, thread := full_id(thread, viewer))
    if record is None or not may_see(viewer, owner_of(record)):
        raise no_thread(thread)
    return record


def owner_of(thread: ThreadRecord) -> Caller:
    """Return the caller that a thread belongs to, without their roles."""
    return Caller(thread.caller, tenant=thread.tenant or None)


def no_thread(thread: str) -> NotFound:
    """Return the error for a thread that is missing or that the viewer may not see."""
    return NotFound(f"There is no thread {thread!r} for this caller. Check the id, the caller and the store.")


def full_id(given: str, viewer: Caller | None) -> str:
    """Return an id as it is stored, with the viewer's tenant as its prefix."""
    if not isinstance(given, str):
        raise InvalidInput(f"An id is a string, not {given!r:.80}.")
    prefix = viewer.tenant + SEPARATOR if viewer and viewer.tenant else ""
    return storable(prefix + given.removeprefix(prefix))[:1000]
