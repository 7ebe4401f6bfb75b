"""The versions of a turn: a run, and the first run of each fork that was made just before it."""

from dataclasses import dataclass

from backstay.journal import fork_origins, runs
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection

MAX_VERSIONS = 50


@dataclass(frozen=True)
class TurnVersion:
    """One of the runs that answer at the same point of a conversation, each in a thread of its own."""

    run: str
    thread: str


def original_of(db: Connection, run: RunRecord) -> str:
    """Return the id of the first version of a run's turn."""
    origin = fork_origins.find(db, run.thread)
    first = runs.first_of(db, run.thread) if origin else None
    return origin.original if origin and first and first.id == run.id else run.id


def versions_of(db: Connection, run: RunRecord) -> tuple[TurnVersion, ...]:
    """Return the versions of a run's turn that still exist, oldest first, or none if the run is the only one."""
    original = original_of(db, run)
    forks = fork_origins.of_turn(db, original, MAX_VERSIONS)
    if not forks:
        return ()
    found = [runs.find(db, original), *(runs.first_of(db, fork.thread) for fork in forks)]
    versions = tuple(TurnVersion(each.id, each.thread) for each in found if each)
    return versions if len(versions) > 1 else ()
