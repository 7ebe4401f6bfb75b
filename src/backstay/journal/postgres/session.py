"""One connection, which takes the SQL that SQLite does.

It is in libpq's pipeline mode. A statement that returns no rows is only queued, and travels with the next one that
does, so its error is raised there. psycopg's cursors would cost several times the CPU, and could wait for ever.
"""

import functools
import itertools
import json
import re
import select
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import psycopg
from psycopg import pq

from backstay.journal.postgres.address import PostgresAddress

# How long the server may say nothing before the connection counts as cut.
SILENCE = 60.0
_DEFAULT_SETTINGS = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 10_000}
_SYNCHRONOUS = "SELECT CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END"
_AMONG = "IN (SELECT value FROM json_each(?))"
_SPELLINGS = {"json_group_object(": "json_object_agg(", " +scope": " scope", " +kind": " kind"}
# The first half of the key of every table's advisory lock. The number spells "back".
_TABLE_LOCKS = 1650549611
_FLOAT8 = 701
_BYTEA = 17
_TYPES = {float: _FLOAT8, bytes: _BYTEA}  # The server infers the types of other parameters.
_MOST_QUEUED = 1000


class RowList(list[Any]):
    """The rows that a statement returned."""

    def fetchone(self) -> Any:
        """Return the first row, or None."""
        return self[0] if self else None


class PostgresConnection:
    """A `Connection` to PostgreSQL.

    `changed` says whether any table was written since it was last cleared, and `appended` whether entries were added.
    """

    def __init__(self, address: PostgresAddress, owner: str) -> None:
        fixed = {"client_encoding": "UTF8", "application_name": f"backstay {owner}"}
        settings: dict[str, Any] = {**_DEFAULT_SETTINGS, **address.parts, **fixed}
        self._connection = psycopg.connect(autocommit=True, **settings)
        self._pq = self._connection.pgconn
        self._pq.enter_pipeline_mode()
        self._prepared: dict[tuple[str, tuple[int, ...]], bytes] = {}
        self._queued = 0
        self.socket = self._pq.socket
        self.backend = self._pq.backend_pid
        self.silence = SILENCE
        self.changed = self.appended = self.has_pgvector = False
        for name, value in {
            "search_path": f'"{address.schema}"',
            # A frozen process must let go of the store's lock before its runs are due to be taken over.
            "idle_in_transaction_session_timeout": int(address.failure_timeout * 500),
            # A limit that the user or the database has would take the wait for that lock for a slow query.
            "statement_timeout": 0,
            "lock_timeout": 0,
            "default_transaction_isolation": "read committed",
            "synchronous_commit": self.execute(_SYNCHRONOUS).fetchone()[0],
            "bytea_output": "hex",
            "extra_float_digits": 3,
            # Every query has an index, and its plan outlives the days when its table was small.
            "plan_cache_mode": "force_generic_plan",
            "enable_seqscan": "off",
            "jit": "off",
        }.items():
            self.queue("SELECT set_config(?, ?, FALSE)", (name, value))
        self.flush()

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> RowList:
        """Queue a statement. If it gives rows, run the whole queue and return them."""
        return self.flush() if self.queue(sql, parameters) else RowList()

    def executemany(self, sql: str, parameters: Iterable[Sequence[Any]], /) -> RowList:
        """Queue a statement once for each set of parameters."""
        for each in parameters:
            self.queue(sql, each)
        return RowList()

    def lock_table(self, table: str, *, if_any: str, parameters: Sequence[Any]) -> None:
        """Queue the request for the table's advisory lock. The statements after it wait for it on the server."""
        self.queue(
            f"SELECT pg_advisory_xact_lock({_TABLE_LOCKS}, tableoid::int) FROM {table} WHERE {if_any}", parameters
        )

    def note_new_entries(self) -> None:
        """Have this write synced, even if it was not asked to be durable."""
        self.appended = True

    def queue(self, sql: str, parameters: Sequence[Any] = ()) -> bool:
        """Queue a statement without running it, and return whether it gives rows."""
        if self._queued >= _MOST_QUEUED:
            self.flush()
        statement = _translated(sql)
        types = tuple([_TYPES.get(type(each), 0) for each in parameters])
        if (name := self._prepared.get((sql, types))) is None:
            name = self._prepared[sql, types] = b"s%d" % len(self._prepared)
            self._pq.send_prepare(name, statement.text, types)
        values = [_dumped(each) for each in parameters]
        for at in statement.lists:
            items = (re.sub(r'["\\]', r"\\\g<0>", _escaped(str(item))) for item in json.loads(parameters[at]))
            values[at] = ("{" + ",".join(f'"{item}"' for item in items) + "}").encode()
        is_binary = [each == _BYTEA for each in types] if _BYTEA in types else None
        self._pq.send_query_prepared(name, values, is_binary)
        self._queued += 1
        self.changed |= statement.changes
        return statement.gives_rows

    def flush(self) -> RowList:
        """Run what is queued, and return the last statement's rows. After an error, close the connection."""
        connection, last = self._pq, None
        self._queued = 0
        connection.pipeline_sync()
        while connection.flush():
            self._wait(writing=True)
        while True:
            while connection.is_busy():
                self._wait()
            if (result := connection.get_result()) is None:
                if connection.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError("the connection was lost")
            elif (status := result.status) == pq.ExecStatus.PIPELINE_SYNC:
                return RowList(_rows(last) if last else ())
            elif status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            else:
                last = result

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
    return b"%d" % value if isinstance(value, int) else repr(float(value)).encode()


def _text(data: bytes) -> str:
    return data.replace(b"\1\1", b"\0").replace(b"\1\2", b"\1").decode()


# By the id of the type: boolean, bytea, the integers, the floats and numeric. Any other type is read as text.
_LOADERS: dict[int, Callable[[bytes], Any]] = {
    16: b"t".__eq__,
    17: lambda data: bytes.fromhex(data[2:].decode()),
    **dict.fromkeys((20, 21, 23), int),
    **dict.fromkeys((700, 701), float),
    1700: lambda data: float(data) if b"." in data else int(data),
}


def _rows(result: pq.abc.PGresult) -> Iterator[tuple[Any, ...]]:
    loaders = [(column, _LOADERS.get(result.ftype(column), _text)) for column in range(result.nfields)]
    for row in range(result.ntuples):
        yield tuple([None if (data := result.get_value(row, at)) is None else load(data) for at, load in loaders])
