"""The undos, redos and rewinds that a run has been through."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias

import msgspec

from backstay.core.caller import Caller
from backstay.core.names import CHILD
from backstay.engine.access import find_thread
from backstay.engine.views import moment
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.undo import action_log
from backstay.undo.action_log import ActionLog
from backstay.undo.entries import ReversalEnded, ReversalIntent, UndoRequested

UndoStatus: TypeAlias = Literal["undone", "partly_undone", "redone", "rewound"]


@dataclass(frozen=True)
class UndoRecord:
    """One undo, redo or rewind. `targets` are the places of this run that it changed."""

    kind: Literal["undo", "redo", "rewind"]
    by: Caller | None
    at: datetime
    targets: tuple[str, ...]


class _Job(msgspec.Struct):
    """A request, with the changes that it reversed. A rewind that stopped part of the way counts as an undo."""

    requested: UndoRequested
    at: float
    reversed: list[tuple[str, int]]
    has_rewound: bool = False


class UndoHistory:
    """Reads the history of runs. Each thread's undos are read once, and a run's actions only if it has had one."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._jobs: dict[str, list[_Job]] = {}

    def of(self, run: RunRecord) -> tuple[UndoStatus | None, tuple[UndoRecord, ...]]:
        """Return how a run was left, and what it has been through, oldest first."""
        root = action_log.root_run(self._db, run)
        if root.thread not in self._jobs:
            self._jobs[root.thread] = _jobs_of(self._db, root.thread)
        jobs = [job for job in self._jobs[root.thread] if root.id in job.requested.runs]
        if not jobs:
            return None, ()
        log = action_log.read(self._db, [root])
        log.actions = {id: action for id, action in log.actions.items() if id.startswith(run.id + CHILD)}
        records = tuple(record for job in jobs if (record := _record(job, log)))
        if not records:
            return None, ()
        if root.id in log.rewound:
            return "rewound", records
        undone = [state.undone for action in log.actions.values() for state in action.changes]
        if not any(undone):
            return "redone", records
        return "undone" if all(undone) else "partly_undone", records


def _jobs_of(db: Connection, thread: str) -> list[_Job]:
    jobs: list[_Job] = []
    indexes: tuple[int, ...] = ()
    for entry in threads.read(db, find_thread(db, thread, None), of_run=""):
        match body := entry.body:
            case UndoRequested():
                jobs.append(_Job(body, entry.at, []))
            case ReversalIntent():
                indexes = body.indexes
            case ReversalEnded() if not body.lost:
                blocked = dict(body.blocked)
                jobs[-1].reversed += [(body.action, index) for index in indexes if index not in blocked]
            case e.Rewound() if jobs:
                jobs[-1].has_rewound = True
    return jobs


def _record(job: _Job, log: ActionLog) -> UndoRecord | None:
    """Return what a job did to the actions of this log, or None if it did nothing."""
    changes = [log.actions[action].changes[index] for action, index in job.reversed if action in log.actions]
    targets = tuple(dict.fromkeys(state.original.target for state in changes))
    by, at = job.requested.by, moment(job.at)
    if job.has_rewound:
        return UndoRecord("rewind", by, at, targets)
    return UndoRecord("redo" if job.requested.redo else "undo", by, at, targets) if targets else None
