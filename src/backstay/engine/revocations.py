"""What follows from revoking a user, or one of their roles. Each function runs within one transaction."""

from backstay.core.caller import NOBODY, Caller
from backstay.core.errors import NotAllowed
from backstay.core.messages import Value
from backstay.engine import transitions
from backstay.engine.transitions import JournalWrite
from backstay.journal import approvals, runs, threads
from backstay.journal import entries as e
from backstay.journal.approvals import ApprovalRecord
from backstay.journal.records import Records
from backstay.journal.store import Connection


class Revocation(Value, frozen=True):
    """The roles that a user has lost. With `whole`, the user was revoked and has not been added again."""

    roles: tuple[str, ...] = ()
    whole: bool = False


_REVOKED = Records("revocation", Revocation)


def revoke_user(change: JournalWrite, user: Caller) -> None:
    """Cancel the user's unfinished runs, end their grants, and refuse further ones."""
    lost = {*_find(change.db, user).roles, *user.roles}
    _REVOKED.put(change.db, user.tenant or "", user.id, Revocation(tuple(sorted(lost)), whole=True))
    _cancel_runs(change, user, "Its user was revoked.")
    _end_grants(change, user)


def set_roles(change: JournalWrite, old: Caller | None, user: Caller) -> None:
    """Admit a user with these roles. End their unfinished runs and grants that hold one which they have lost."""
    lost = {*_find(change.db, user).roles, *(old.roles if old else ())} - set(user.roles)
    if lost:
        _REVOKED.put(change.db, user.tenant or "", user.id, Revocation(tuple(sorted(lost))))
        _cancel_runs(change, user, "Its user has lost a role that it ran with.")
        _end_grants(change, user)
    else:
        _REVOKED.remove(change.db, user.tenant or "", user.id)


def forget(db: Connection, user: Caller) -> None:
    """Remove the record of a revocation, which has the user's id. Whoever comes with that id is then new."""
    _REVOKED.remove(db, user.tenant or "", user.id)


def refusal(db: Connection, caller: Caller) -> str | None:
    """Return why nothing may run for this caller with these roles, or None if it may."""
    if not caller.id:
        return None
    revocation = _find(db, caller)
    if revocation.whole:
        return f"The user {caller.id} was revoked, so nothing runs for them. To allow it, add them again."
    if held := [role for role in caller.roles if role in revocation.roles]:
        return f"The user {caller.id} has lost the role {held[0]!r}, so nothing runs with it. Start a run without it."
    return None


def check(db: Connection, caller: Caller) -> None:
    """Raise `NotAllowed` if nothing may run for this caller with these roles."""
    if why := refusal(db, caller):
        raise NotAllowed(why)


def end_grant(change: JournalWrite, record: ApprovalRecord, by: Caller) -> None:
    """End a grant. Each busy thread gets the entry, so that a call which was checked under it cannot commit."""
    for thread in (change.thread(record.root), *threads.below(change.db, record.root)):
        if thread.run or thread.id == record.thread:
            change.add(thread.id, "", [e.GrantRevoked(record.id, by)])


def _end_grants(change: JournalWrite, user: Caller) -> None:
    for record in approvals.grants(change.db, root=None):
        decision = approvals.decision(change.db, record)
        giver = decision[0].by if decision else None
        if giver and giver.is_same(user) and refusal(change.db, giver):
            end_grant(change, record, by=NOBODY)


def _find(db: Connection, user: Caller) -> Revocation:
    return _REVOKED.get(db, user.tenant or "", user.id) or Revocation()


def _cancel_runs(change: JournalWrite, user: Caller, message: str) -> None:
    for listed in runs.unfinished_of(change.db, user):
        record = runs.find(change.db, listed.id)  # cancelling an earlier one may have ended it
        if record and refusal(change.db, record.caller):
            transitions.halt(change, record, e.Halted("cancelled", "revoked", message))
