"""Transactions on PostgreSQL: one thread writes, a pool reads, and work that is ready together shares a commit.

See `locks` for what keeps the writes of different processes apart, and `batch` for how a commit is made.
"""

import asyncio
import collections
import contextlib
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import psycopg

from backstay.core.errors import InvalidInput, RuntimeUnavailable, StoreDamaged, StoreError, StoreFull
from backstay.journal import clock, clock_floor, location, runs, threads
from backstay.journal.postgres import locks, tables
from backstay.journal.postgres.address import PostgresAddress
from backstay.journal.postgres.batch import Postponed, WriteBatch, batches_of
from backstay.journal.postgres.presence import Presence
from backstay.journal.postgres.session import PostgresConnection
from backstay.journal.store import Connection
from backstay.journal.store_tasks import CLOSED, StoreTask, deliver

T = TypeVar("T")
# How long work waits for a server that has gone away.
PATIENCE = 30.0
# To index or rewrite a large table is one statement, and the server says nothing meanwhile.
_LONGEST_MIGRATION = 86400.0
_READERS = 2
_BATCH = 48  # each may take a savepoint, and more than 64 of those slow the whole server down
_LONG_IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = '60s'"
_RECORD_COMMIT = "INSERT INTO commits VALUES (?, ?) ON CONFLICT (owner) DO UPDATE SET number = excluded.number"
# The connection was lost, the server is stopping or has become a standby, or it ended the transaction.
_TRANSIENT_STATES = ("08", "57P", "25P03", "25006", "40")


class PostgresStore:
    """A `Store` in one schema of a PostgreSQL database, which many machines may share."""

    def __init__(self, url: str, *, create: bool = True) -> None:
        self.address = PostgresAddress(url)
        self._create = create
        self._presence = presence = Presence(self.address)
        self.name = self.address.name
        self.files = self.address.files
        self.owner = presence.id
        self.is_alone = presence.is_alone
        self.resign = presence.resign
        self.owners = presence.owners
        self._writes: queue.SimpleQueue[StoreTask | None] = queue.SimpleQueue()
        self._reads: queue.SimpleQueue[StoreTask | None] = queue.SimpleQueue()
        self._threads: dict[threading.Thread, queue.SimpleQueue[StoreTask | None]] = {}
        self._local = threading.local()
        self._numbers = itertools.count(1)
        self._opened = self._closed = False
        self._failing_since = math.inf

    async def open(self) -> None:
        def prepare(db: Any) -> None:
            usual_silence, db.silence = db.silence, _LONGEST_MIGRATION
            try:
                tables.migrate(db, self.address, create=self._create, is_in_use=lambda: any(self.owners(db).values()))
            finally:
                db.silence = usual_silence
            db.has_pgvector = tables.has_pgvector(db)
            self._presence.enter(db)

        for tasks, serve in ((self._writes, self._serve_writes), *[(self._reads, self._serve_reads)] * _READERS):
            thread = threading.Thread(target=serve, name="backstay-journal", daemon=True)
            self._threads[thread] = tasks
            thread.start()
        await self.write(prepare, locks=())
        self._opened = True
        self._presence.start()
        location.note_opened(self.files)
        clock.enter(self.owner)
        await clock_floor.agree(self)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[tuple[PostgresConnection, int]]:
        """Give a connection that sees one instant of the store, and the store's format. It blocks.

        The store need not be open, and stays as it is: one of an older format is not migrated.
        """
        try:
            with contextlib.closing(PostgresConnection(self.address, self.owner)) as db:
                db.begin("REPEATABLE READ READ ONLY")
                db.queue("SET LOCAL idle_in_transaction_session_timeout = 0")
                yield db, tables.format_of(db, self.address)
        except psycopg.Error as error:
            raise self._explain(error) from None

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await self._submit(self._reads, work)

    async def write(
        self, work: Callable[[Connection], T], *, durable: bool = True, locks: Collection[str] | None = None
    ) -> T:
        return await self._submit(self._writes, work, durable, None if locks is None else frozenset(locks))

    def is_alive(self, owner: str) -> bool:
        return self._presence.is_alive(self._local.db, owner)

    def is_dead(self, owner: str) -> bool:
        return self._presence.is_dead(self._local.db, owner)

    def watch(self, changed: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()

        def tell() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(changed)

        self._presence.on_change = tell

    async def shrink(self) -> None:
        """Do nothing, since the server's autovacuum reclaims the space."""

    async def check(self) -> None:
        def check(db: Connection) -> None:
            db.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            threads.verify(db)
            runs.verify(db)

        await self.read(check)

    def close(self) -> None:
        self._closed = True
        for tasks in self._threads.values():
            tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _submit(
        self,
        tasks: "queue.SimpleQueue[StoreTask | None]",
        work: Callable[[Any], T],
        durable: bool = True,
        named: frozenset[str] | None = None,
    ) -> asyncio.Future[T]:
        if self._closed:
            raise RuntimeUnavailable(CLOSED)
        future = asyncio.get_running_loop().create_future()
        tasks.put(StoreTask(work, future, durable=durable, bare=False, locks=named))
        return future

    def _serve_writes(self) -> None:
        self._local.db = None
        while True:
            waiting = [self._writes.get()]
            while len(waiting) < _BATCH and not self._writes.empty():
                waiting.append(self._writes.get())
            self._write_all([task for task in waiting if task])
            if None in waiting:
                return self._disconnect()
            del waiting  # an idle thread should not keep the last results alive

    def _write_all(self, tasks: list[StoreTask]) -> None:
        batches = collections.deque(batches_of(tasks))
        while batches:
            self._perform(batch := batches.popleft(), self._write)
            batches += batches_of([task for task in batch if isinstance(task.error, Postponed)])
            if done := [task for task in batch if not isinstance(task.error, Postponed)]:
                deliver(done)

    def _serve_reads(self) -> None:
        self._local.db = None
        while task := self._next_read():
            self._perform([task], self._read)
            deliver([task])
            del task  # an idle thread should not keep the last result alive
        self._disconnect()

    def _next_read(self) -> StoreTask | None:
        """Return the next read. The end of the last one travels with it if it is already there, or else goes now."""
        with contextlib.suppress(queue.Empty):
            return self._reads.get_nowait()
        try:
            if self._local.db:
                self._local.db.flush()
        except psycopg.Error:
            self._disconnect()
        return self._reads.get()

    def _perform(self, tasks: list[StoreTask], transact: Callable[[PostgresConnection, list[StoreTask]], None]) -> None:
        """Run the tasks in a transaction, through lost connections and restarts of the server.

        Work runs again only when it is known that none of it was committed.
        """
        self._local.sent = None  # The number of a commit that was sent and has had no answer.
        began = time.monotonic()
        for tries in itertools.count():
            try:
                db = self._local.db or self._connect()
                if not self._was_committed(db):
                    transact(db, tasks)
                self._failing_since = math.inf
                return
            except Exception as error:
                self._disconnect()  # which rolls back, whatever state the failure left
                state = (error.sqlstate or "08") if isinstance(error, psycopg.OperationalError) else _sqlstate(error)
                if state.startswith(_TRANSIENT_STATES):
                    self._failing_since = began = min(self._failing_since, began if tries else time.monotonic())
                    is_patient = not self._closed and time.monotonic() - began < PATIENCE
                    if self._opened and (tries == 0 or is_patient):
                        time.sleep(min(0.02 * tries, 0.2))
                        continue
                elif len(tasks) > 1 and not self._local.sent:  # Run each alone, to find the one that fails.
                    for task in tasks:
                        self._perform([task], transact)
                    return
                for task in tasks:
                    task.error = self._explain(error)
                return

    def _read(self, db: PostgresConnection, tasks: list[StoreTask]) -> None:
        db.begin("REPEATABLE READ READ ONLY")
        db.queue(_LONG_IDLE_TIMEOUT)  # A read holds up no write.
        tasks[0].attempt(db, psycopg.Error)
        db.queue("ROLLBACK")

    def _write(self, db: PostgresConnection, tasks: list[StoreTask]) -> None:
        db.begin()
        if not self._opened:  # a process that is starting is busy, and its first write is not tried again
            db.queue(_LONG_IDLE_TIMEOUT)
        batch = WriteBatch(db, self.address, tasks)
        batch.lock(self.owner)
        if not (is_sound := batch.run()) or not batch.has_changes:
            db.queue("COMMIT" if is_sound else "ROLLBACK")
            db.flush()
            return
        # An entry is always synced: other processes fold it at once, and it must not vanish under them.
        if not (db.appended or any(task.durable for task in tasks)):
            db.queue("SET LOCAL synchronous_commit = off")
        db.queue(_RECORD_COMMIT, (self.owner, number := next(self._numbers)))
        batch.finish()
        self._local.sent = number
        db.queue("COMMIT")
        try:
            db.flush()
        except psycopg.Error as error:
            if error.sqlstate and not error.sqlstate.startswith(_TRANSIENT_STATES):  # It refused a statement.
                self._local.sent = None
            if not batch.was_refused(error):
                raise
            db.queue("ROLLBACK")
            db.flush()
        else:
            self._presence.announce()

    def _was_committed(self, db: PostgresConnection) -> bool:
        """Return whether a commit that got no answer took place.

        Getting this opening's lock shows that it is over, either way.
        """
        if self._local.sent is None:
            return False
        db.begin()
        db.queue(locks.OPENING, (self.address.opening_locks, self.owner))
        db.queue("SELECT 1 FROM commits WHERE owner = ? AND number = ?", (self.owner, self._local.sent))
        db.queue("ROLLBACK")
        found = db.flush_queries()[-1]
        self._local.sent = None
        self._presence.announce()
        return bool(found)

    def _connect(self) -> PostgresConnection:
        db = self._local.db = PostgresConnection(self.address, self.owner)
        db.begin()
        db.queue(_LONG_IDLE_TIMEOUT)
        if db.execute("SELECT to_regclass('backstay_format')").fetchone()[0]:
            self._presence.evict(db)
        db.has_pgvector = tables.has_pgvector(db)
        db.queue("COMMIT")
        return db

    def _disconnect(self) -> None:
        db, self._local.db = self._local.db, None
        if db:
            self._presence.abandoned.append(db.name)
            db.close()

    def _explain(self, error: Exception) -> Exception:
        if not isinstance(error, psycopg.Error):
            return error
        cause = " ".join((error.diag.message_primary or str(error)).split())
        if _sqlstate(error) == "53100":
            return StoreFull(f"The disk of {self.name} is full. Free some space; runs go on from their last entry.")
        if _sqlstate(error) == "54000" and "index row" in cause:
            return InvalidInput("These names and ids are over the 2,600 bytes that PostgreSQL can index. Shorten them.")
        if _sqlstate(error) in ("XX001", "XX002"):
            return StoreDamaged(f"The store {self.name} is damaged ({cause}). Restore a backup.")
        return StoreError(
            f"The store {self.name} cannot be used: {cause}. Check that PostgreSQL 14 or later is running there, and "
            f"that this user may connect, and create or use the schema {self.address.schema}."
        )


def _sqlstate(error: Exception) -> str:
    return getattr(error, "sqlstate", None) or ""
