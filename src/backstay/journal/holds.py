"""Holds, which say why a run or a job is left where it is. They are stored, so that every process can tell why."""

from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

from msgspec.structs import replace

from backstay.journal import notices, runs, threads
from backstay.journal.records import Records
from backstay.journal.runs import RunRecord
from backstay.journal.store import LISTED, Connection

# restored: nothing may drive it until a person resumes it. policy_missing: a runtime with no policy turned it down.
# code_changed: a runtime turned it down because a workflow's function no longer does what the journal holds.
Reason: TypeAlias = Literal["restored", "policy_missing", "code_changed"]

MESSAGES: dict[str, str] = {
    "restored": (
        "This store is a backup, and the run may have gone on after that was made. "
        "Check what it did, then resume or cancel it."
    ),
    "policy_missing": (
        "It was accepted under a policy, and a runtime that has none has left it. It goes on in a runtime with "
        "policy=. To let it go on without one, resume it with rebind=True, or --rebind on the command line."
    ),
    "code_changed": (
        "It goes on in a runtime that has the earlier code, or that guards the change with flow.patched(). "
        "Otherwise cancel it."
    ),
}
JOB_MESSAGE = (
    "This store is a backup, and an undo on this thread may have gone on after that was made. "
    "Check what it did. Then resume a run of the thread to finish the undo, or cancel one to drop the rest of it."
)
NOTICE_MESSAGE = (
    "This store is a backup, and on_end may have been called for the run after that was made. "
    "Resume the run to have it called, or cancel the run to drop the call."
)


_HOLDS: Records[Reason] = Records("hold", str)  # type: ignore[arg-type]
_DETAILS: Records[str] = Records("hold_detail", str)


# A hook pauses a feature's records in a backup, and gives each the state "restored". The key is their kind.
BackupHooks: TypeAlias = Mapping[str, Callable[[Connection], None]]
_backup_hooks: dict[str, Callable[[Connection], None]] = {}


def register_backup_hooks(hooks: BackupHooks) -> None:
    """Add a feature's hooks. It happens when Backstay is imported, since a backup is made without an engine."""
    _backup_hooks.update(hooks)


def find(db: Connection, id: str) -> Reason | None:
    """Return the hold on the run or the job with this id, or None."""
    return _HOLDS.get(db, "", id)


def put(db: Connection, id: str, thread: str, reason: Reason, detail: str = "") -> None:
    """Put a hold on a run or a job. It is deleted with the thread."""
    _HOLDS.put(db, "", id, reason, state=reason, thread=thread)
    if detail:
        _DETAILS.put(db, "", id, detail, thread=thread)


def message(db: Connection, id: str, reason: Reason) -> str:
    """Return why a run is held, and what to do about it."""
    detail = _DETAILS.get(db, "", id) if reason == "code_changed" else None
    return f"{detail} {MESSAGES[reason]}" if detail else MESSAGES[reason]


def remove(db: Connection, id: str) -> bool:
    """Remove the hold on a run or a job, and return whether there was one."""
    _DETAILS.remove(db, "", id)
    return _HOLDS.remove(db, "", id)


def held_job(db: Connection, thread: str) -> str | None:
    """Return the id of the thread's unfinished job if that is held, otherwise None."""
    record = threads.find(db, thread)
    if record and record.run and find(db, record.run) and runs.status(db, record.run) is None:
        return record.run
    return None


def count_restored(db: Connection) -> int:
    """Return how many runs, jobs and features' records wait for a person because the store is a backup."""
    query = """SELECT count(*) FROM records JOIN threads ON threads.id = records.thread
               WHERE kind = 'hold' AND state = 'restored' AND threads.run IS NOT NULL"""
    (held,) = db.execute(query).fetchone()
    for kind in _backup_hooks:
        held += db.execute("SELECT count(*) FROM records WHERE kind = ? AND state = 'restored'", (kind,)).fetchone()[0]
    return int(held)


def hold_backup(db: Connection) -> None:
    """Hold all that a copy of a store would do by itself, since the original may have done it by the time it is used.

    The runs of an evaluation are left alone, because they touch nothing.
    """
    query = f"SELECT record FROM runs WHERE parent IS NULL AND {LISTED} AND status NOT IN ('completed', 'cancelled')"
    for (row,) in list(db.execute(query)):
        _hold_run(db, runs.decode(row))  # This includes stopped and failed ones, which `map` would resume.
    for run in notices.hold_all(db):
        if record := runs.find(db, run):
            _hold_run(db, record)
    jobs = "SELECT id, run FROM threads WHERE run IS NOT NULL AND run NOT IN (SELECT id FROM runs)"
    for thread, job in list(db.execute(jobs)):
        put(db, job, thread, "restored")
        for record in runs.newest(db, limit=2**31, thread=thread):
            runs.put(db, replace(record, restored=True))
    for hook in _backup_hooks.values():
        hook(db)


def _hold_run(db: Connection, record: RunRecord) -> None:
    put(db, record.id, record.thread, "restored")
    if record.status not in runs.UNFINISHED:
        runs.put(db, replace(record, restored=True))
