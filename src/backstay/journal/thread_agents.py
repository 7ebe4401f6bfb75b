"""The index of the threads that a handoff has left with another agent than the one that their runs are started with."""

from backstay.journal import fork_origins, runs
from backstay.journal.entries import Handover
from backstay.journal.records import Records
from backstay.journal.store import Connection

_KEPT_BY = Records("thread_agent", str)


def note(db: Connection, thread: str, handover: Handover | None) -> None:
    """Record who keeps the thread now."""
    if handover:
        _KEPT_BY.put(db, "", thread, handover.agent, thread=thread)
    else:
        _KEPT_BY.remove(db, "", thread)


def find(db: Connection, thread: str) -> str | None:
    """Return the name of the agent that has the thread, or None if it has had no run and is no fork."""
    if kept_by := _KEPT_BY.get(db, "", thread):
        return kept_by
    if latest := runs.newest(db, limit=1, thread=thread):
        return latest[0].agent
    return origin.agent if (origin := fork_origins.find(db, thread)) else None
