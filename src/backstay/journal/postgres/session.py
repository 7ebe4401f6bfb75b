"""One connection, which takes the SQL that SQLite does.

It is in libpq's pipeline mode. A statement that returns no rows is only queued, and travels with the next one that
does, so its error is raised there. psycopg's cursors would cost several times the CPU, and could wait for ever.

Nothing outlasts a transaction, so a pooler may give each to another session. Only on a direct connection are statements
prepared.
"""

import functools
import itertools
import json
import re
import select
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

import psycopg
from psycopg import pq

from backstay.journal.ledger import AccountCharge, CapCheck
from backstay.journal.postgres.address import PostgresAddress
from backstay.journal.postgres.locks import HeldLocks, LockNeeded, changed_tables

# How long the server may say nothing before the connection counts as cut.
SILENCE = 60.0
_DEFAULT_SETTINGS = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 10_000}
_SESSION = "SELECT pg_backend_pid(), current_setting('synchronous_commit')"
_TRANSACTION_SETTINGS = {
    # A limit that the user or the database has would take the wait for a lock for a slow query.
    "statement_timeout": "0",
    "lock_timeout": "0",
    "bytea_output": "hex",
    "DateStyle": "ISO",
    "extra_float_digits": "3",
    # Every query has an index, and its plan outlives the days when its table was small.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "jit": "off",
}
_AMONG = "IN (SELECT value FROM json_each(?))"
# A lock on rows stands in a comment, which SQLite passes over.
_SPELLINGS = {
    "json_group_object(": "json_object_agg(",
    " +scope": " scope",
    " +kind": " kind",
    "/* FOR KEY SHARE */": "FOR KEY SHARE",
    "/* FOR UPDATE SKIP LOCKED */": "FOR UPDATE SKIP LOCKED",
}
_FLOAT8 = 701
_BYTEA = 17
_TYPES = {float: _FLOAT8, bytes: _BYTEA}  # The server infers the types of other parameters.
_MOST_QUEUED = 1000
_connection_numbers = itertools.count(1)


class RowList(list[Any]):
    """The rows that a statement returned."""

    def fetchone(self) -> Any:
        """Return the first row, or None."""
        return self[0] if self else None


@dataclass
class LeftForCommit:
    """What a write has left for its commit to do.

    `threads` has the keys of those that it changed, and whether each has a new schedule. See `jobs` for `turns`.
    """

    charges: list[AccountCharge] = field(default_factory=list)
    checks: list[CapCheck] = field(default_factory=list)
    threads: dict[int, bool] = field(default_factory=dict)
    turns: dict[tuple[str, str], int] = field(default_factory=dict)


class PostgresConnection:
    """A `Connection` to PostgreSQL.

    `changed` says whether any table was written since it was last cleared, and `appended` whether entries were added.
    `held` is set while a write runs that others may overlap with.
    """

    def __init__(self, address: PostgresAddress, owner: str) -> None:
        settings: dict[str, Any] = {**_DEFAULT_SETTINGS, **address.parts, "client_encoding": "UTF8"}
        self._connection = psycopg.connect(autocommit=True, **settings)
        self._pq = self._connection.pgconn
        self._pq.enter_pipeline_mode()
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        self._names = itertools.count()
        # For each result that is still to come, the statement that it prepares, if any.
        self._queued: list[tuple[str, tuple[int, ...]] | None] = []
        self.socket = self._pq.socket
        self.name = f"backstay {owner} {next(_connection_numbers)}"
        self.silence = SILENCE
        self.changed = self.appended = self.has_pgvector = False
        self.held: HeldLocks | None = None
        self.prefetched: dict[str, dict[Any, Any]] = {}
        self.deferred = LeftForCommit()
        self.is_pooled = True
        ((backend, synchronous),) = self.execute(_SESSION)
        self.is_pooled = backend != self._pq.backend_pid  # A pooler makes up the process id that it announces.
        local = _TRANSACTION_SETTINGS | {
            "application_name": self.name,
            "search_path": f'"{address.schema}"',
            # A frozen process must let go of its locks before its runs are due to be taken over.
            "idle_in_transaction_session_timeout": str(int(address.failure_timeout * 500)),
            "synchronous_commit": "remote_apply" if synchronous == "remote_apply" else "on",
        }
        self._configure = "SELECT " + " || ".join(f"set_config('{key}', '{to}', TRUE)" for key, to in local.items())

    def begin(self, mode: str = "READ COMMITTED") -> None:
        """Queue the start of a transaction."""
        self.prefetched = {}
        self.queue(f"BEGIN ISOLATION LEVEL {mode}")
        self.queue(self._configure)

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> RowList:
        """Queue a statement. If it gives rows, run the whole queue and return them."""
        self._check_locks(sql)
        return self.flush() if self.queue(sql, parameters) else RowList()

    def executemany(self, sql: str, parameters: Iterable[Sequence[Any]], /) -> RowList:
        """Queue a statement once for each set of parameters."""
        for each in parameters:
            self._check_locks(sql)
            self.queue(sql, each)
        return RowList()

    def lock(self, name: str | None, *, table: str | None = None) -> None:
        """Raise `LockNeeded` if this write overlaps with others and lacks the lock."""
        if self.held:
            if name not in self.held.names:
                raise LockNeeded(name)
            if table:
                self.held.tables.add(table)

    def lock_thread(self, thread: str) -> None:
        """Raise `LockNeeded` if this write overlaps with others and lacks the lock of the thread's tree."""
        if self.held and thread not in self.held.names:
            (root,) = self.execute("SELECT root FROM threads WHERE id = ?", (thread,)).fetchone() or (None,)
            self.lock(root or thread)
            self.held.names.add(thread)

    def defer_to_commit(self, change: AccountCharge | CapCheck) -> bool:
        """Keep a charge or a check for the commit if this write overlaps with others, and return whether it does."""
        if self.held is None:
            return False
        if isinstance(change, CapCheck):
            self.deferred.checks.append(change)
        else:
            self.deferred.charges.append(change)
        return True

    def note_thread(self, key: int, *, is_scheduled: bool) -> None:
        """Have the commit bring the thread's job up to date."""
        self.deferred.threads[key] = is_scheduled or self.deferred.threads.get(key, False)

    def note_new_entries(self) -> None:
        """Have this write synced, even if it was not asked to be durable."""
        self.appended = True

    def queue(self, sql: str, parameters: Sequence[Any] = ()) -> bool:
        """Queue a statement without running it or checking its locks, and return whether it gives rows."""
        if len(self._queued) >= _MOST_QUEUED:
            self.flush()
        statement = _translated(sql)
        types = tuple([_TYPES.get(type(each), 0) for each in parameters])
        values = [_dumped(each) for each in parameters]
        for at in statement.lists:
            values[at] = _dumped([str(item) for item in json.loads(parameters[at])])
        is_binary = [each == _BYTEA for each in types] if _BYTEA in types else None
        if self.is_pooled:
            self._pq.send_query_params(statement.text, values, types, is_binary)
        else:
            if (name := self._prepared.get((sql, types))) is None:
                name = self._prepared[sql, types] = b"s%d" % next(self._names)
                self._pq.send_prepare(name, statement.text, types)
                self._queued.append((sql, types))
            self._pq.send_query_prepared(name, values, is_binary)
        self._queued.append(None)
        if statement.changes:
            self.changed = True
            for table in changed_tables(sql):
                self.prefetched.pop("threads" if table == "entries" else table, None)
        return statement.gives_rows

    def flush(self) -> RowList:
        """Run what is queued, and return the last statement's rows. After an error, the transaction is lost."""
        results = self._run()
        return _rows(results[-1]) if results else RowList()

    def flush_queries(self) -> list[RowList]:
        """Run what is queued, and return the rows of each query in it."""
        return [_rows(each) for each in self._run() if each.status == pq.ExecStatus.TUPLES_OK]

    def flush_named(self) -> list[dict[str, object]]:
        """Run what is queued, and return the last statement's rows with the names of their columns."""
        result = self._run()[-1]
        names = [(result.fname(column) or b"").decode() for column in range(result.nfields)]
        return [dict(zip(names, row, strict=True)) for row in _rows(result)]

    def _run(self) -> list[pq.abc.PGresult]:
        connection, queued, self._queued = self._pq, self._queued, []
        results: list[pq.abc.PGresult] = []
        error = None
        connection.pipeline_sync()
        while connection.flush():
            self._wait(writing=True)
        while True:
            while connection.is_busy():
                self._wait()
            if (result := connection.get_result()) is None:
                if connection.status != pq.ConnStatus.OK:
                    raise error or psycopg.OperationalError("the connection was lost")
            elif (status := result.status) == pq.ExecStatus.PIPELINE_SYNC:
                break
            elif status == pq.ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result)
                if result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) != b"ERROR":
                    raise error
            elif error is None:
                results.append(result)
        if error:
            for skipped in filter(None, queued[len(results) :]):
                del self._prepared[skipped]
            raise error
        return results

    def _check_locks(self, sql: str) -> None:
        if self.held:
            self.held.check_tables(changed_tables(sql))

    def notifications(self) -> set[bytes]:
        """Return the payloads of the notifications that have arrived."""
        self._pq.consume_input()
        return {each.extra for each in iter(self._pq.notifies, None)}

    def close(self) -> None:
        """Close the connection, which rolls back any open transaction."""
        self._connection.close()

    def _wait(self, *, writing: bool = False) -> None:
        if not ready([self.socket], self.silence, writing=writing):
            raise psycopg.OperationalError(f"the server has not answered for {self.silence:g} s")
        self._pq.consume_input()


def ready(sockets: list[int], timeout: float, *, writing: bool = False) -> list[int]:
    """Wait up to `timeout` seconds, and return the sockets that can be read, or with `writing` also written."""
    if not hasattr(select, "poll"):  # Windows, where `select` has no limit on a socket's number
        return [each for found in select.select(sockets, sockets if writing else [], [], timeout) for each in found]
    poll = select.poll()
    for each in sockets:
        poll.register(each, select.POLLIN | (select.POLLOUT if writing else 0))
    return [each for each, _ in poll.poll(timeout * 1000)]


class _Statement(NamedTuple):
    """A statement in PostgreSQL's dialect. `lists` has the indexes of the parameters that are JSON lists."""

    text: bytes
    lists: list[int]
    gives_rows: bool
    changes: bool


@functools.lru_cache(2048)
def _translated(sql: str) -> _Statement:
    lists = [sql.count("?", 0, found.start()) for found in re.finditer(re.escape(_AMONG), sql)]
    sql = sql.strip().replace(_AMONG, "= ANY(?)")
    numbers = itertools.count(1)
    for sqlite_form, postgres_form in _SPELLINGS.items():
        sql = sql.replace(sqlite_form, postgres_form)
    text = re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()
    gives_rows = sql.startswith(("SELECT", "WITH")) or "RETURNING" in sql
    changes = bool(re.search(r"\b(INSERT|UPDATE|DELETE)\b", sql))
    return _Statement(text, lists, gives_rows, changes)


def _escaped(text: str) -> str:
    """Escape the zero character, which PostgreSQL's text cannot hold, in a way that keeps the order of texts."""
    return text.replace("\1", "\1\2").replace("\0", "\1\1")


def _dumped(value: Any) -> bytes | None:
    if isinstance(value, str):
        return _escaped(value).encode()
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, int):
        return b"%d" % value
    if isinstance(value, list):
        return b"{%s}" % b",".join(map(_dumped_item, value))
    if isinstance(value, timedelta):
        return b"%f seconds" % value.total_seconds()
    return (str(value) if isinstance(value, UUID) else repr(float(value))).encode()


def _dumped_item(item: Any) -> bytes:
    data = _dumped(f"\\x{item.hex()}" if isinstance(item, bytes) else item)
    return b"NULL" if data is None else b'"%s"' % data.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def _text(data: bytes) -> str:
    return data.replace(b"\1\1", b"\0").replace(b"\1\2", b"\1").decode()


# By the id of the type: boolean, bytea, the integers, the floats, a time and numeric. Any other is read as text.
_LOADERS: dict[int, Callable[[bytes], Any]] = {
    16: b"t".__eq__,
    17: lambda data: bytes.fromhex(data[2:].decode()),
    **dict.fromkeys((20, 21, 23), int),
    **dict.fromkeys((700, 701), float),
    1184: lambda data: datetime.fromisoformat(data.decode()),
    1700: lambda data: float(data) if b"." in data else int(data),
}


def _rows(result: pq.abc.PGresult) -> RowList:
    loaders = [(column, _LOADERS.get(result.ftype(column), _text)) for column in range(result.nfields)]
    return RowList(
        tuple([None if (data := result.get_value(row, at)) is None else load(data) for at, load in loaders])
        for row in range(result.ntuples)
    )
