"""One database transaction, and the statements that read and write whole rows in it."""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import sqlalchemy as sa

from backstay.core.errors import DefinitionError
from backstay.core.log import log
from backstay.journal.schema import APPLICATION_ID
from backstay.sql.catalog import Layout, Link, Place, layout_of, links_of, quoted
from backstay.sql.values import Row, restored, stored

_SETTINGS = """SELECT current_setting('TimeZone'), set_config('statement_timeout', :milliseconds, true),
    set_config('extra_float_digits', '3', true), set_config('DateStyle', 'ISO', true),
    set_config('IntervalStyle', 'postgres', true), set_config('bytea_output', 'hex', true)"""
# By the start of PostgreSQL's or SQLite's code.
_PROBLEMS = {
    ("23502", "SQLITE_CONSTRAINT_NOTNULL"): "a required column would have no value",
    ("23503", "SQLITE_CONSTRAINT_FOREIGNKEY"): "a row would refer to one that does not exist",
    ("23505", "SQLITE_CONSTRAINT_UNIQUE", "SQLITE_CONSTRAINT_PRIMARYKEY"): "another row has the same unique value",
    ("22", "42804", "SQLITE_MISMATCH", "SQLITE_CONSTRAINT_DATATYPE"): "a value does not fit its column's type",
    ("23", "P0", "SQLITE_CONSTRAINT"): "it breaks one of the database's rules",
    ("42883",): "a column's type cannot be compared or ordered like that",
    ("428C9",): "a column that the database fills was given a value",
    ("42501", "25006", "SQLITE_READONLY"): "the database's account lacks the permission",
    ("40", "55P03", "57014", "SQLITE_BUSY", "SQLITE_LOCKED"): "the database was busy or took too long",
}


def problem(error: sa.exc.StatementError) -> str:
    """In our own words, since the database's may quote hidden columns and other callers' rows."""
    cause = error.orig
    log.info("The database said: %s", cause)
    code = next(filter(None, (getattr(cause, name, "") for name in ("sqlstate", "pgcode", "sqlite_errorname"))), "")
    code = code or ("22" if isinstance(error, sa.exc.DataError) else "")
    known = next((words for starts, words in _PROBLEMS.items() if code.startswith(starts)), None)
    return known or f"the database failed or could not be reached ({code or type(cause).__name__})"


def checked_engine(engine: object) -> sa.Engine:
    if not isinstance(engine, sa.Engine):
        raise DefinitionError(
            f"A database takes a synchronous SQLAlchemy Engine, a URL, or Use[Engine], not {type(engine).__name__}."
        )
    if engine.dialect.name not in ("sqlite", "postgresql"):
        raise DefinitionError(f"Backstay cannot work on {engine.dialect.name}. Use SQLite or PostgreSQL.")
    if engine.get_execution_options().get("schema_translate_map"):
        raise DefinitionError("schema_translate_map is not followed. Set search_path on the engine's connections.")
    return engine


class RowSession:
    """`zone` is the time zone in which PostgreSQL writes times. `enforcing`: the database checks foreign keys."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.postgres = connection.dialect.name == "postgresql"
        self.zone: str | None = None
        self.enforcing = True
        self.keep = False
        self.triggered: dict[Place, bool] = {}
        self.has_temporaries = False
        self._readable: dict[Place, bool] = {}
        self._layouts: dict[tuple[str, ...], Layout | None] = {}
        self._links: dict[tuple[str, ...], list[Link]] = {}

    def run(self, sql: str, **parameters: Any) -> Any:
        return self.connection.execute(_statement(sql), parameters)

    def check_deferred(self) -> None:
        """For a transaction that will be rolled back: have PostgreSQL check now what it would at the commit."""
        if self.postgres:
            self.run("SET CONSTRAINTS ALL IMMEDIATE")

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """As `begin_nested`, which gives each a name of its own, and so compiles two new statements for it."""
        self.run("SAVEPOINT backstay_row")
        try:
            yield
        except Exception:
            if not self.connection.invalidated:
                self.run("ROLLBACK TO SAVEPOINT backstay_row")
                self.run("RELEASE SAVEPOINT backstay_row")
            raise
        self.run("RELEASE SAVEPOINT backstay_row")

    def layout(self, parts: tuple[str, ...]) -> Layout | None:
        if parts not in self._layouts:
            self._layouts[parts] = layout_of(self.connection, parts)
        return self._layouts[parts]

    def links(self, layout: Layout) -> list[Link]:
        if layout.place not in self._links:
            self._links[layout.place] = links_of(self.connection, layout.place)
        return self._links[layout.place]

    def read(self, query: sa.Select[Any], source: Any, names: Collection[str], *, lock: bool = False) -> list[Row]:
        exact: list[Any] = [sa.literal_column(self._exact(quoted(source.name, name))) for name in names]
        query = query.add_columns(*(value.label(f"backstay_{n}") for n, value in enumerate(exact)))
        return _stored(names, self.connection.execute(query.with_for_update(of=source) if lock else query))

    def fetch(self, layout: Layout, key: Row) -> Row | None:
        found = self._locked(layout, f"WHERE {_equal(key, 't')}", key)
        return found[0] if found else None

    def peek(self, layout: Layout, key: Row) -> Row | None:
        """Return the row with these values without locking it, or None if this account may not read the table."""
        if self.postgres and layout.place not in self._readable:
            allowed = self.run("SELECT has_table_privilege(:name, 'SELECT')", name=quoted(*layout.place))
            self._readable[layout.place] = allowed.scalar()
        if not self._readable.get(layout.place, True):
            return None
        found = self._locked(layout, f"WHERE {_equal(key, 't')}", key, lock=False)
        return found[0] if found else None

    def has_last_rowid(self, layout: Layout, row: Row) -> bool:
        """Return whether SQLite would give this row's key to the next new row, if this one were deleted."""
        key = layout.columns[layout.key[0]] if len(layout.key) == 1 else None
        if self.postgres or key is None or not key.filled or key.type.upper() != "INTEGER":
            return False
        sql = f"""SELECT (SELECT max({_named(key.name)}) FROM {_named(*layout.place)}) FROM sqlite_master
                  WHERE name = :name AND sql NOT LIKE '%AUTOINCREMENT%'"""
        return bool(self.run(sql, name=layout.place[1]).scalar() == row[key.name])

    def drop_temporaries(self) -> None:
        """Drop what watched SQLite's triggers, so that it is not committed to the host's connection."""
        ours = "SELECT type, name FROM sqlite_temp_master WHERE name GLOB 'backstay_writes*' ORDER BY type DESC"
        for kind, name in self.run(ours).all() if self.has_temporaries else ():
            self.connection.exec_driver_sql(f"DROP {kind} temp.{name}")

    def child(self, layout: Layout, row: Row, link: Link) -> Row | None:
        """One of the rows that refer to this one, itself aside."""
        child, key = self.layout(link.child), layout.key_of(row)
        assert child
        on = " AND ".join(f"p.{_named(to)} = t.{_named(name)}" for name, to in link.pairs.items())
        found = self._locked(child, f"JOIN {_named(*layout.place)} AS p ON {on} WHERE {_equal(key, 'p')} LIMIT 2", key)
        return next((each for each in found if child.same(each) != layout.same(row)), None)

    def missing_parent(self, layout: Layout, row: Row, names: Collection[str]) -> str | None:
        """A table that lacks the row to which these columns refer. SQLite may check only at the commit, or never."""
        for link in [] if self.postgres else self.links(layout):
            wanted = {to: row.get(name) for name, to in link.pairs.items()}
            itself = link.parent == layout.place and wanted.items() <= row.items()
            if link.child != layout.place or itself or None in wanted.values() or not link.pairs.keys() & names:
                continue
            sql = f"SELECT 1 FROM {_named(*link.parent)} AS t WHERE {_equal(wanted, 't')}"
            if not self.run(sql, **keyed(wanted)).first():
                return link.parent[1]
        return None

    def insert(self, layout: Layout, values: Row, *, restoring: bool = False) -> Row:
        """Returns its key. OR ABORT overrules a table's ON CONFLICT REPLACE, which would delete rows unseen."""
        marks = ", ".join(f":v{n}" for n in range(len(values)))
        override = "OVERRIDING SYSTEM VALUE" if restoring and self.postgres else ""
        given = f"({', '.join(map(_named, values))}) {override} VALUES ({marks})" if values else "DEFAULT VALUES"
        key = ", ".join(self._exact(_named(name)) for name in layout.key)
        sql = f"INSERT {self._abort} INTO {_named(*layout.place)} {given} RETURNING {key}"
        rows = self.run(sql, **{f"v{n}": value for n, value in enumerate(values.values())}).all()
        return _stored(layout.key, rows)[0] if rows else dict.fromkeys(layout.key)

    def update(self, layout: Layout, key: Row, values: Row) -> None:
        assigned = ", ".join(f"{_named(name)} = :v{n}" for n, name in enumerate(values))
        parameters = {f"v{n}": value for n, value in enumerate(values.values())}
        sql = f"UPDATE {self._abort} {_named(*layout.place)} SET {assigned} WHERE {_equal(key)}"
        self.run(sql, **parameters, **keyed(key))

    def delete(self, layout: Layout, key: Row) -> None:
        self.run(f"DELETE FROM {_named(*layout.place)} WHERE {_equal(key)}", **keyed(key))

    @property
    def _abort(self) -> str:
        return "" if self.postgres else "OR ABORT"

    def _exact(self, column: str) -> str:
        """SQLite's unary plus changes nothing, but hides the declared type from the driver's converters."""
        return f"CAST({column} AS text)" if self.postgres else f"+{column}"

    def _locked(self, layout: Layout, clauses: str, key: Row, *, lock: bool = True) -> list[Row]:
        """Whole rows of the table, which the clauses call `t`."""
        exact = (f"{self._exact(_named('t', name))} AS backstay_{n}" for n, name in enumerate(layout.columns))
        sql = f"SELECT {', '.join(exact)} FROM {_named(*layout.place)} AS t {clauses}"
        query = _statement(sql + (" FOR UPDATE OF t" if self.postgres and lock else ""), len(layout.columns))
        return _stored(layout.columns, self.connection.execute(query, keyed(key)))


@contextlib.contextmanager
def session(engine: sa.Engine, timeout: float, *, writes: bool) -> Iterator[RowSession]:
    """A real transaction, however the engine is set up. It is rolled back unless `keep` is set."""
    _engines.add(engine)
    with engine.connect() as connection:
        made = RowSession(connection)
        driver: Any = connection.connection.dbapi_connection
        if made.postgres and driver.autocommit:
            connection.execution_options(isolation_level="READ COMMITTED")
        with connection.begin() as transaction:
            try:
                if made.postgres:
                    made.zone = made.run(_SETTINGS, milliseconds=str(max(1, round(timeout * 1000)))).scalar()
                else:
                    _begin_sqlite(made, driver, writes)
                yield made
                if made.keep and not made.postgres:  # a driver in autocommit mode ignores commit() and rollback()
                    made.drop_temporaries()
                    made.run("COMMIT")
                    if getattr(driver, "autocommit", None) is False:
                        made.run("BEGIN")
            finally:
                by_hand = not (made.postgres or connection.invalidated or getattr(driver, "autocommit", 1) is False)
                if by_hand and driver.in_transaction:
                    driver.execute("ROLLBACK")
            if not made.keep:
                transaction.rollback()


_engines: weakref.WeakSet[sa.Engine] = weakref.WeakSet()


def _leave_connections_to_the_parent() -> None:
    """Two processes that share a pooled connection would mix their transactions."""
    for engine in _engines:
        _inherited_pools.append(engine.pool)
        engine.dispose(close=False)


_inherited_pools: list[sa.Pool] = []  # Never freed, since to close a connection could end the parent's session.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_connections_to_the_parent)


def _begin_sqlite(made: RowSession, driver: Any, writes: bool) -> None:
    if not driver.in_transaction:
        made.run("BEGIN IMMEDIATE" if writes else "BEGIN")
    facts = "SELECT foreign_keys, application_id, file FROM pragma_foreign_keys, pragma_application_id"
    made.enforcing, application, file = made.run(f"{facts}, pragma_database_list WHERE name = 'main'").one()
    if not file:
        raise DefinitionError("A SQLite database in memory cannot be shared between threads. Give it a file.")
    if application == APPLICATION_ID:
        raise DefinitionError("This SQLite file is a runtime's store. Keep your own tables in another file.")


def parameter(value: Any) -> sa.BindParameter[Any]:
    return sa.bindparam(None, value, type_=sa.types.NullType())


def keyed(key: Row) -> Row:
    """A key's values as parameters, so that one statement serves every row."""
    return {f"backstay_key{n}": restored(value) for n, value in enumerate(key.values())}


@functools.lru_cache(512)
def _statement(sql: str, columns: int = 0) -> sa.Executable:
    """To build a statement, and to learn its columns, takes several times as long as to run it."""
    return sa.text(sql).columns(*(sa.column(f"backstay_{n}") for n in range(columns))) if columns else sa.text(sql)


def _equal(key: Row, *alias: str) -> str:
    return " AND ".join(f"{_named(*alias, name)} = :backstay_key{n}" for n, name in enumerate(key))


def _stored(names: Collection[str], rows: Iterable[Any]) -> list[Row]:
    return [dict(zip(names, map(stored, row), strict=True)) for row in rows]


@functools.lru_cache(4096)
def _named(*parts: str) -> str:
    return quoted(*parts).replace(":", "\\:")
