"""Roles, and finding things by id. A `viewer` is the caller that `as_caller` was given, or None for the host.

What a viewer may not see looks missing.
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
ROLES: tuple[Role, ...] = get_args(Role)


def role_of(caller: Caller) -> Role | None:
    """The highest that they hold. Each includes those before it."""
    return next((role for role in reversed(ROLES) if role in caller.roles), None)


def holds(viewer: Caller | None, role: Role) -> bool:
    """A caller with none of the roles acts on what is theirs, as a member does."""
    return viewer is None or ROLES.index(role_of(viewer) or "member") >= ROLES.index(role)


def require(viewer: Caller | None, role: Role, what: str) -> None:
    """Call it before any id is looked up, so that the refusal says nothing about the id."""
    if viewer and not holds(viewer, role):
        raise NotAllowed(f"{viewer.id} may not {what}: that takes the role {role!r}. Ask someone who has it.")


def require_host(viewer: Caller | None, what: str) -> None:
    if viewer:
        raise NotAllowed(f"{what} acts on this machine's files, so no caller may ask for it. Use the runtime itself.")


def may_see(viewer: Caller | None, owner: Caller) -> bool:
    return viewer is None or viewer.is_same(owner) or (viewer.tenant == owner.tenant and holds(viewer, "admin"))


def require_own(viewer: Caller | None, owner: Caller, what: str) -> None:
    """An admin sees another's conversation, but does not speak in it: the run would act with its owner's roles."""
    if viewer and not viewer.is_same(owner):
        raise NotAllowed(f"Only its own caller may {what}. Start a thread of your own.")


def find_run(db: Connection, run: str, viewer: Caller | None) -> RunRecord:
    """The id may also be that of a request which steered a run."""
    run = full_id(run, viewer)
    record = runs.find(db, run)
    if record is None and (request := runs.requested(db, run)):
        record = runs.find(db, request[0])
    if record is None or not may_see(viewer, record.caller):
        raise NotFound(f"There is no run {run!r}. Check the id and the store; `backstay runs` lists the runs.")
    return record


def find_thread(db: Connection, thread: str, viewer: Caller | None) -> ThreadRecord:
    record = threads.find(db, thread := full_id(thread, viewer))
    if record is None or not may_see(viewer, owner_of(record)):
        raise no_thread(thread)
    return record


def owner_of(thread: ThreadRecord) -> Caller:
    return Caller(thread.caller, tenant=thread.tenant or None)


def no_thread(thread: str) -> NotFound:
    return NotFound(f"There is no thread {thread!r} for this caller. Check the id, the caller and the store.")


def full_id(given: str, viewer: Caller | None) -> str:
    if not isinstance(given, str):
        raise InvalidInput(f"An id is a string, not {given!r:.80}.")
    prefix = viewer.tenant + SEPARATOR if viewer and viewer.tenant else ""
    return storable(prefix + given.removeprefix(prefix))[:1000]
