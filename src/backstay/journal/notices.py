"""The outbox for `on_wait` and `on_end`. A notice is committed with its cause, and removed once it is delivered."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from backstay.journal import clock, runs
from backstay.journal.entries import Notify
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection

_NEVER = 1e18


class Notice(NamedTuple):
    """One pending call of `on_wait` or `on_end`. `owner` is the lease of the process that is delivering it."""

    key: int
    kind: Notify
    run: RunRecord
    owner: str | None
    tries: int


def add(db: Connection, kind: Notify, run: RunRecord) -> None:
    """Add a notice about a run, as the run is now."""
    values = (kind, run.agent, run.thread, msgspec.json.encode(run), run.updated)
    db.execute("INSERT INTO notices (kind, agent, thread, record, due) VALUES (?, ?, ?, ?, ?)", values)


def due(db: Connection, now: float) -> Iterator[Notice]:
    """Yield the notices that should be delivered now, oldest first.

    Those that lie implausibly far ahead are due too, since the date has been corrected after they were stored. Those
    that a backup holds are never due.
    """
    query = """SELECT key, kind, record, owner, tries FROM notices
               WHERE (tries = 0 OR due <= ? OR due > ?) AND due < ? ORDER BY key"""
    for key, kind, record, owner, tries in db.execute(query, (now, now + clock.LONGEST_STEP, _NEVER)):
        with contextlib.suppress(msgspec.ValidationError):  # A newer Backstay wrote it, and will deliver it.
            yield Notice(key, kind, runs.decode(record), owner, tries)


def take(db: Connection, key: int, owner: str) -> None:
    """Give a notice's lease to this owner."""
    db.execute("UPDATE notices SET owner = ? WHERE key = ?", (owner, key))


def postpone(db: Connection, key: int, until: float) -> None:
    """Clear a notice's lease, count one more try, and make it due at this time."""
    db.execute("UPDATE notices SET owner = NULL, due = ?, tries = tries + 1 WHERE key = ?", (until, key))


def remove(db: Connection, key: int) -> None:
    """Remove a notice that has been delivered or dropped."""
    db.execute("DELETE FROM notices WHERE key = ?", (key,))


def hold_all(db: Connection) -> set[str]:
    """Put off every notice until it is released. Return the ids of their runs."""
    db.execute("UPDATE notices SET owner = NULL, due = ?", (_NEVER,))
    return {runs.decode(record).id for (record,) in db.execute("SELECT record FROM notices")}


def held(db: Connection, run: RunRecord) -> list[int]:
    """Return the keys of a run's notices that `hold_all` has put off."""
    rows = db.execute("SELECT key, record FROM notices WHERE thread = ? AND due >= ?", (run.thread, _NEVER))
    return [key for key, record in rows if runs.decode(record).id == run.id]
