"""The SQLite store: one thread writes, a few read, and work that is ready together shares a transaction."""

import asyncio
import contextlib
import os
import queue
import random
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from backstay.core.errors import RuntimeUnavailable, StoreDamaged, StoreError, StoreFull, StoreTooNew
from backstay.journal import clock, clock_floor, location, runs, threads
from backstay.journal.overwrites import close_unused_descriptors, descriptors_lock
from backstay.journal.owners import OwnerLock
from backstay.journal.schema import APPLICATION_ID, MIGRATIONS, in_use_by_older
from backstay.journal.store import Connection
from backstay.journal.store_files import StoreFiles
from backstay.journal.store_tasks import CLOSED, StoreTask, deliver

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
LOCK_PATIENCE = 60.0
_BATCH = 256
_READERS = 3
_READERS_PATIENCE_MS = 10_000


class SqliteConnection(sqlite3.Connection):
    """A `Connection` to SQLite. Give it to `sqlite3.connect` as the `factory`."""

    prefetched: dict[str, dict[Any, Any]] = {}  # noqa: RUF012 (It stays empty.)

    def lock(self, name: str | None, *, table: str | None = None) -> None:
        """Do nothing, since SQLite's writes never overlap."""

    def lock_thread(self, thread: str) -> None:
        """Do nothing, since SQLite's writes never overlap."""

    def defer_to_commit(self, change: Any) -> bool:
        """Return False, since a write that runs alone gains nothing by waiting."""
        return False

    def note_thread(self, key: int, *, is_scheduled: bool) -> None:
        """Do nothing, since the threads themselves are SQLite's queue."""

    def note_new_entries(self) -> None:
        """Do nothing, since only a power cut loses an unsynced commit, and that ends every reader too."""


class SqliteStore:
    """A `Store` in one SQLite file, which the processes of one machine may share."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().resolve()
        self._lock = OwnerLock(location.owners_folder(self._path))
        self._store_files = StoreFiles(self._path, self._lock)
        self._writer = _Pool(self._path, self._store_files, "BEGIN IMMEDIATE", batch=_BATCH, size=1)
        self._reader = _Pool(self._path, self._store_files, "BEGIN", batch=1, size=_READERS)
        self.name = str(self._path)
        self.files = location.contents_folder(self._path)
        self.owner = self._lock.id
        self.is_alive = self._lock.is_alive
        self.is_alone = self._lock.is_alone
        self.is_dead = self._lock.is_dead

    async def open(self) -> None:
        await self._writer.submit(self._prepare, bare=True)
        await self.write(self._migrate)
        await self._writer.submit(self._become_owner, bare=True)
        await self._writer.submit(self._begin_watching, bare=True)
        if moved := await self.read(moved_to):  # after the lock, so that a migration sees us or we see it
            raise retired(self._path, moved)
        beside = ("", "-wal", "-shm", "-journal", "-owners", "-files")
        location.note_opened(*(self._path.with_name(self._path.name + suffix) for suffix in beside))
        clock.enter(self.owner)
        await clock_floor.agree(self)

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await self._reader.submit(work)

    async def write(
        self, work: Callable[[Connection], T], *, durable: bool = True, locks: Collection[str] | None = None
    ) -> T:
        return await self._writer.submit(work, durable=durable)

    def watch(self, changed: Callable[[], object]) -> None:
        """Do nothing, since SQLite cannot report other processes' writes."""

    async def shrink(self) -> None:
        def shrink(db: SqliteConnection) -> None:
            _retry_while_busy(db.executescript, "PRAGMA incremental_vacuum")
            for _ in range(20):  # a reader elsewhere may be in the way; then a later checkpoint does the rest
                if not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    break
                time.sleep(0.005)

        await self._writer.submit(shrink, bare=True)

    async def purge(self) -> None:
        """Rewrite the file and empty its log, so that neither has a byte of what was deleted.

        Deleting zeroes a row, but not the copies that earlier changes have left in the unused parts of pages.
        """

        def purge(db: SqliteConnection) -> None:
            _retry_while_busy(db.execute, "VACUUM")
            deadline = time.monotonic() + _READERS_PATIENCE_MS / 1000
            while db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                if time.monotonic() > deadline:
                    raise StoreError(
                        f"A long read of {self._path} keeps deleted data in its log. End it, and try again."
                    )
                time.sleep(0.005)

        await self._writer.submit(purge, bare=True)

    async def check(self) -> None:
        def check(db: Connection) -> None:
            if (found := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise _damaged(self._path, found)
            threads.verify(db)
            runs.verify(db)

        await self.read(check)

    def close(self) -> None:
        self._reader.stop()
        self._writer.stop()
        with _forking, descriptors_lock:
            close_unused_descriptors({str(each._path) for each in _workers if each.thread.is_alive()})

    def resign(self) -> None:
        self._lock.release()
        clock.leave(self.owner)

    def _become_owner(self, _: SqliteConnection) -> None:
        """Take the owner's lock. An old stamp is removed first, since whoever sees a live owner trusts it."""
        if not self._lock.has_others():
            self._store_files.forget_stamp()
        self._lock.acquire()

    def _begin_watching(self, db: SqliteConnection) -> None:
        """Begin to look for overwrites.

        The first to open the store rewrites the file's header, so that no older copy can pass for it.
        """
        is_first = not self._lock.has_others()
        if is_first:
            with contextlib.suppress(sqlite3.OperationalError):  # A store on a full disk can still be read.
                db.execute(f"PRAGMA application_id={APPLICATION_ID}")
                db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        self._store_files.watch(afresh=is_first)

    def _prepare(self, db: SqliteConnection) -> None:
        """Set up a new file. Its format is checked before anything is written, since it may not be a store."""
        if _retry_while_busy(format_of, db, self._path) == 0:
            lay_out(db)
        if _retry_while_busy(lambda: db.execute("PRAGMA journal_mode=WAL").fetchone()[0]) != "wal":
            raise StoreError(f"The disk that holds {self._path} cannot do write-ahead logging. Use a local disk.")

    def _migrate(self, db: Connection) -> None:
        if missing := MIGRATIONS[format_of(db, self._path) :]:
            if len(missing) < len(MIGRATIONS) and self._lock.has_others():
                raise in_use_by_older(self._path)
            bring_to_format(db, self._path, len(MIGRATIONS))


def lay_out(db: Connection) -> None:
    """Make the settings that a file must have before its first table."""
    # Each commit writes a page of several tables, and each table takes a page even when it is empty.
    db.execute("PRAGMA page_size=2048")
    _retry_while_busy(db.execute, "PRAGMA auto_vacuum=INCREMENTAL")


def bring_to_format(db: Connection, path: Path, version: int) -> None:
    """Apply the migrations that a store, or an empty file, lacks for this format."""
    for statement in ";".join(MIGRATIONS[format_of(db, path) : version]).split(";"):
        db.execute(statement)
    db.execute(f"PRAGMA application_id={APPLICATION_ID}")
    db.execute(f"PRAGMA user_version={version}")


def format_of(db: Connection, path: Path) -> int:
    """Return a store's format, or 0 for an empty file. Raise if it is not a store, or is too new."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if application != APPLICATION_ID and (application or version or tables):
        raise _foreign(path)
    if version > len(MIGRATIONS):
        raise StoreTooNew(
            f"The store {path} has format {version}, and this Backstay reads up to {len(MIGRATIONS)}. Upgrade Backstay."
        )
    return int(version)


def moved_to(db: Connection) -> str | None:
    """Return the store that this one was migrated to, or None. If both were used, they would repeat actions."""
    marked = db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'moved'").fetchone()
    return db.execute("SELECT store FROM moved").fetchone()[0] if marked else None


def retired(path: Path, moved: str) -> StoreError:
    """Return the error for a store that was migrated."""
    return StoreError(
        f"The store {path} was migrated to {moved}. Use that one, or migrate to it again if that was cut short. "
        "To go back, `backstay backup` makes a usable copy of either."
    )


class _Pool:
    """Workers that take tasks from one queue, so that a slow task holds up only one of them."""

    def __init__(self, path: Path, files: StoreFiles, begin: str, *, batch: int, size: int) -> None:
        self._tasks: queue.SimpleQueue[StoreTask | None] = queue.SimpleQueue()
        self._workers = [_Worker(path, files, begin, batch, self._tasks) for _ in range(size)]
        self._stopped = False

    def submit(
        self, work: Callable[[SqliteConnection], T], *, durable: bool = True, bare: bool = False
    ) -> asyncio.Future[T]:
        if self._stopped:
            raise RuntimeUnavailable(CLOSED)
        future = asyncio.get_running_loop().create_future()
        self._tasks.put(StoreTask(work, future, durable=durable, bare=bare))
        return future

    def stop(self) -> None:
        self._stopped = True
        for _ in self._workers:
            self._tasks.put(None)
        for worker in self._workers:
            worker.thread.join()


class _Worker:
    """A thread with a connection."""

    def __init__(
        self, path: Path, files: StoreFiles, begin: str, batch: int, tasks: queue.SimpleQueue[StoreTask | None]
    ) -> None:
        self._path = path
        self._files = files
        self._begin = begin
        self._batch = batch
        self._tasks = tasks
        self._is_writer = batch > 1
        self._db: SqliteConnection | None = None
        self._writers_lock: int | None = None
        self._durable = True
        self.busy = threading.Lock()
        self.thread = threading.Thread(target=self._serve, name="backstay-journal", daemon=True)
        with _forking:
            _workers.add(self)
        self.thread.start()

    def disconnect(self) -> None:
        db, self._db = self._db, None
        if db is not None:
            self._files.failure()  # The last to close copies the log into the file, which may no longer be ours.
            if self._is_writer:
                self._save_removed_log(db)
                self._files.forget_log()
            db.close()
        turns, self._writers_lock = self._writers_lock, None
        if turns is not None:
            os.close(turns)

    def _save_removed_log(self, db: SqliteConnection) -> None:
        """Copy a removed log's commits into the file, since they vanish with its last descriptor.

        SQLite does so only for a connection that closes alone, which none may do when several close together.
        """
        with contextlib.suppress(sqlite3.Error, OSError):  # Closing must go on, and nothing else can save them.
            if self._files.is_log_removed():
                db.rollback()
                db.execute(f"PRAGMA busy_timeout={_READERS_PATIENCE_MS}")
                db.execute("PRAGMA wal_checkpoint(FULL)").fetchall()

    def _serve(self) -> None:
        while True:
            waiting = [self._tasks.get()]
            while len(waiting) < self._batch and not self._tasks.empty():
                waiting.append(self._tasks.get())
            if shared := [task for task in waiting if task and not task.bare]:
                self._perform(shared)
            for task in waiting if len(shared) < len(waiting) else ():
                if task is None:
                    with self.busy:
                        return self.disconnect()
                if task.bare:
                    self._perform([task])
            del waiting, shared  # an idle thread should not keep the last results alive

    def _perform(self, tasks: list[StoreTask]) -> None:
        with self.busy:
            try:
                db = self._db or self._connect()
                turn = self._take_turn() if self._is_writer else None
                try:
                    if self._is_writer:
                        self._files.check()
                    if tasks[0].bare:
                        tasks[0].result = tasks[0].work(db)
                    else:
                        self._transact(db, tasks)
                    if self._is_writer:
                        self._files.note()
                    elif tasks[0].error:  # What an overwritten store lacks is neither damaged nor unknown.
                        tasks[0].error = self._files.failure() or tasks[0].error
                finally:
                    if turn is not None:
                        fcntl.flock(turn, fcntl.LOCK_UN)
            except Exception as error:
                self.disconnect()  # which rolls back, whatever state the failure left
                for task in tasks:
                    task.error = self._files.failure() or _explain(error, self._path)
        deliver(tasks)

    def _take_turn(self) -> int | None:
        """Take the writers' lock, and return its descriptor if there is one.

        It keeps one writer's commit apart from another's checkpoint. Before 3.51.3, SQLite can lose pages there.
        """
        if self._writers_lock is None and sys.platform != "win32":
            with contextlib.suppress(FileNotFoundError):  # a store that is only being made
                self._writers_lock = os.open(location.owners_folder(self._path), os.O_RDONLY)
        if self._writers_lock is not None:
            _retry_while_busy(fcntl.flock, self._writers_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return self._writers_lock

    def _transact(self, db: SqliteConnection, tasks: list[StoreTask]) -> None:
        if (durable := any(task.durable for task in tasks)) != self._durable:
            db.execute(f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        _retry_while_busy(db.execute, self._begin)
        if len(tasks) == 1:
            return _retry_while_busy(self._run_single, db, tasks[0])
        for task in tasks:
            db.execute("SAVEPOINT task")
            if not task.attempt(db, sqlite3.Error):
                db.execute("ROLLBACK TO task")
            db.execute("RELEASE task")
        return db.commit()

    def _run_single(self, db: SqliteConnection, task: StoreTask) -> None:
        """Run a task that has its transaction to itself. A reader may find the store busy at its first statement."""
        if task.attempt(db, sqlite3.Error):
            db.commit()
        else:
            db.rollback()

    def _connect(self) -> SqliteConnection:
        if sqlite3.sqlite_version_info < (3, 38):
            raise StoreError(f"Backstay needs SQLite 3.38 or later, not {sqlite3.sqlite_version}. Use a newer Python.")
        self._files.prepare()
        if self._path.is_file() and self._path.stat().st_size == 1:  # SQLite would take it for empty
            raise _foreign(self._path)
        with descriptors_lock:  # closing a descriptor would drop the locks of any connection that came in between
            db = self._db = sqlite3.connect(
                self._path, timeout=0, isolation_level=None, check_same_thread=False, factory=SqliteConnection
            )
        # A short log is soon written over, and a sync is cheaper when the file does not grow.
        settings = (
            "synchronous=FULL",
            "fullfsync=ON",
            "secure_delete=ON",
            "wal_autocheckpoint=500",
            f"journal_size_limit={8 * 2**20}",
        )
        _retry_while_busy(lambda: [db.execute(f"PRAGMA {setting}").fetchall() for setting in settings])
        self._durable = True
        return db


def _retry_while_busy(step: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Call `step` until the store is not busy.

    SQLite's own waiting backs off to 100 ms, which starves a process, and skips some locks altogether.
    """
    deadline = time.monotonic() + LOCK_PATIENCE
    while True:
        try:
            return step(*arguments)
        except (sqlite3.OperationalError, BlockingIOError) as error:
            if _code(error) not in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or time.monotonic() > deadline:
                raise
        time.sleep(_jitter.uniform(0.0002, 0.003))


_jitter = random.SystemRandom()  # It does not disturb a program's seeded sequence.


def _code(error: Exception) -> int:
    return sqlite3.SQLITE_BUSY if isinstance(error, BlockingIOError) else getattr(error, "sqlite_errorcode", 0) & 0xFF


def _foreign(path: Path) -> StoreDamaged:
    return StoreDamaged(
        f"{path} is not a Backstay store, and was left as it is. Give the path of a store or a new file."
    )


def _damaged(path: Path, cause: object) -> StoreDamaged:
    return StoreDamaged(f"The store {path} is damaged ({cause}). Restore a backup, or move it aside to start afresh.")


def _explain(error: Exception, path: Path) -> Exception:
    if not isinstance(error, sqlite3.Error | OSError):
        return error
    code = _code(error)
    if code == sqlite3.SQLITE_FULL or "No space left" in str(error):
        return StoreFull(f"The disk that holds {path} is full. Free some space; runs go on from their last entry.")
    if code == sqlite3.SQLITE_NOTADB:
        return _foreign(path)
    if code == sqlite3.SQLITE_CORRUPT:
        return _damaged(path, error)
    if code == sqlite3.SQLITE_BUSY:
        return StoreError(
            f"A process has been writing to {path} for {LOCK_PATIENCE:.0f} s. If it is frozen, continue or end it."
        )
    return StoreError(
        f"The store {path} cannot be used: {error}. Check that it is a file, that you may write to it and to its "
        "folder, and that the disk is not full or over a quota."
    )


# A connection that crosses a fork corrupts SQLite's record of its locks, so each is closed first and reopens on use.
_workers: weakref.WeakSet[_Worker] = weakref.WeakSet()
_forking = threading.Lock()
_paused: list[_Worker] = []


def _before_fork() -> None:
    _forking.acquire()
    while not _pause_all():  # One worker's task may be waiting for another's, as in a backup.
        _resume_all()
        time.sleep(0.01)
    for worker in _paused:
        worker.disconnect()


def _pause_all() -> bool:
    for worker in list(_workers):
        if not worker.busy.acquire(timeout=1):
            return False
        _paused.append(worker)
    return True


def _resume_all() -> None:
    while _paused:
        _paused.pop().busy.release()


def _after_fork() -> None:
    _resume_all()
    _forking.release()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
