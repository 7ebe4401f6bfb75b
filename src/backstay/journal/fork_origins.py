"""Where each fork came from: what its next run should be started with, and which turn that run is a version of."""

from typing import Any

from backstay.core.messages import Value
from backstay.journal.records import Records
from backstay.journal.store import Connection


class ForkOrigin(Value, frozen=True):
    """The fork `thread` was made before a run that had this agent, model and skill.

    `original` is the first version of that run's turn. It is the run itself, unless that was the first of a fork.
    """

    thread: str
    original: str
    agent: str
    model: list[dict[str, Any]] | None = None
    skill: str | None = None


_ORIGINS = Records("fork_origin", ForkOrigin)


def note(db: Connection, origin: ForkOrigin) -> None:
    """Record a new fork's origin. It outlives the thread that was forked."""
    _ORIGINS.put(db, "", origin.thread, origin, parent=origin.original, thread=origin.thread)


def find(db: Connection, thread: str) -> ForkOrigin | None:
    """Return the origin of a thread, or None if it is no fork."""
    return _ORIGINS.get(db, "", thread)


def of_turn(db: Connection, original: str, limit: int) -> list[ForkOrigin]:
    """Return the latest forks that were made before any version of a turn, oldest first."""
    return _ORIGINS.newest(db, "", parent=original, limit=limit)[::-1]
