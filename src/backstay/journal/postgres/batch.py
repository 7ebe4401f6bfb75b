"""The writes that share one transaction.

A batch of steps takes two round trips, however many there are. The first takes the locks and reads the threads. The
second carries all that they write, with their charges, the checks of their limits and the commit.
"""

import psycopg

from backstay.journal import threads
from backstay.journal.ledger import Cap
from backstay.journal.postgres import accounts, jobs, locks
from backstay.journal.postgres.address import PostgresAddress
from backstay.journal.postgres.locks import HeldLocks, LockNeeded
from backstay.journal.postgres.session import LeftForCommit, PostgresConnection
from backstay.journal.store_tasks import StoreTask
from backstay.journal.threads import ThreadRecord

# A write that keeps finding more to lock runs alone, rather than begin again for each thing.
_MOST_RESTARTS = 4
# The kinds of record that every claim asks for, under the id of its run or its thread.
_CLAIMS_READ = ["hold", "home"]
_RECORDS = "SELECT kind, id, value FROM records WHERE kind = ANY(?) AND id = ANY(?) AND tenant = ''"


class Postponed(Exception):
    """Stands in place of the outcome of a write that must run again. With `apart`, it needs its own transaction."""

    def __init__(self, *, apart: bool = False) -> None:
        self.apart = apart


def batches_of(tasks: list[StoreTask]) -> list[list[StoreTask]]:
    """Divide writes into those that may share a transaction."""
    apart = [task for task in tasks if isinstance(task.error, Postponed) and task.error.apart]
    rest = [task for task in tasks if task not in apart]
    together = ([task for task in rest if task.locks is None], [task for task in rest if task.locks is not None])
    return [*filter(None, together), *([task] for task in apart)]


class WriteBatch:
    """One attempt at some writes, in a transaction that has begun. Either all of them name locks, or none does."""

    def __init__(self, db: PostgresConnection, address: PostgresAddress, tasks: list[StoreTask]) -> None:
        self._db = db
        self._address = address
        self._tasks = tasks
        # For each name, the lock that it stands for.
        self._trees: dict[str, str] = {}
        self._kept: dict[StoreTask, LeftForCommit] = {}
        self._caps: list[Cap] = []

    def lock(self, owner: str) -> None:
        """Wait for the locks, and read what they name."""
        db, address = self._db, self._address
        db.queue(locks.EXCLUSIVE if self._tasks[0].locks is None else locks.SHARED, (address.lock,))
        db.queue(locks.OPENING, (address.opening_locks, owner))
        if not (names := list({name for task in self._tasks for name in task.locks or ()})):
            db.flush()
            return
        db.queue(locks.NAMED, (address.named_locks, address.named_locks, names))
        db.queue(*threads.select_all(names))
        db.queue(_RECORDS, (_CLAIMS_READ, names))
        db.queue(jobs.OF_THREADS, (names,))
        *_, locked, found, records, their_jobs = db.flush_queries()
        self._trees = {name: tree for name, tree, _ in locked}
        db.prefetched = {
            "threads": dict.fromkeys(names) | {record.id: record for record in map(ThreadRecord._make, found)},
            "records": {(kind, name, ""): None for kind in _CLAIMS_READ for name in names}
            | {(kind, id, ""): (value,) for kind, id, value in records},
            "jobs": dict.fromkeys(names, ()) | {id: (job,) for id, job in their_jobs},
        }

    def run(self) -> bool:
        """Run each write, undo those that fail, and return whether what is left may be committed."""
        db = self._db
        db.appended = False
        for number, task in enumerate(self._tasks):
            if self._kept:
                db.queue("SAVEPOINT task")
            if self._attempt(task):
                if db.changed or db.deferred.checks:
                    self._kept[task] = db.deferred
                continue
            if db.changed:
                db.prefetched = {}
            if self._kept:
                db.queue("ROLLBACK TO task")
            elif db.changed:  # There is nothing to keep, so the others can simply begin again.
                for later in self._tasks[number + 1 :]:
                    later.error = Postponed()
                return False
        return True

    @property
    def has_changes(self) -> bool:
        """Whether any write that succeeded has changed a table."""
        return bool(self._kept)

    def finish(self) -> None:
        """Queue what the writes have left for the commit. The accounts come last, to be locked for the least time."""
        changes: dict[int, bool] = {}
        turns: jobs.Turns = {}
        for deferred in self._kept.values():
            turns |= deferred.turns
            for key, is_scheduled in deferred.threads.items():
                changes[key] = is_scheduled or changes.get(key, False)
        jobs.follow(self._db, changes, turns)
        jobs.save_turns(self._db, turns)
        self._caps = accounts.settle(self._db, list(self._kept.values()), self._address.account_locks)

    def was_refused(self, error: psycopg.Error) -> bool:
        """Return whether a cap refused the commit. If so, give each write its outcome.

        The balance included all the writes, so it tells the truth only about one that was alone.
        """
        if (found := accounts.refusal(error, self._caps)) is None:
            return False
        cap, balance = found
        for task in self._tasks:
            checks = [check for check in self._kept.get(task, LeftForCommit()).checks if check.cap == cap]
            if len(self._tasks) == 1:
                task.error = checks[0].refusal(cap, balance)
            else:
                task.error = Postponed(apart=bool(checks))
        return True

    def _attempt(self, task: StoreTask) -> bool:
        db, names = self._db, task.locks or frozenset()
        db.changed, db.deferred = False, LeftForCommit()
        db.held = None if task.locks is None else HeldLocks({*names, *(self._trees[name] for name in names)})
        try:
            return task.attempt(db, psycopg.Error)
        except LockNeeded as needed:
            task.restarts += 1
            task.locks = None if needed.name is None or task.restarts > _MOST_RESTARTS else names | {needed.name}
            task.error = Postponed()
            return False
        finally:
            db.held = None
