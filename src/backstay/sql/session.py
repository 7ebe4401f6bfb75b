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
from backstay.sql.catalog import ForeignKey, TableLayout, TableName, foreign_keys_of, layout_of, quoted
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
    """Return what went wrong in our own words, since the database's may quote hidden columns and others' rows."""
    cause = error.orig
    log.info("The database said: %s", cause)
    code = next(filter(None, (getattr(cause, name, "") for name in ("sqlstate", "pgcode", "sqlite_errorname"))), "")
    code = code or ("22" if isinstance(error, sa.exc.DataError) else "")
    known = next((words for starts, words in _PROBLEMS.items() if code.startswith(starts)), None)
    return known or f"the database failed or could not be reached ({code or type(cause).__name__})"


def checked_engine(engine: object) -> sa.Engine:
    """Return the engine if it is one that these tools support, and otherwise raise `DefinitionError`."""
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
    """An open transaction, with what it has learned of the tables. `zone` is PostgreSQL's time zone."""

    def __init__(self, connection: sa.Connection) -> None:
        self.connection = connection
        self.postgres = connection.dialect.name == "postgresql"
        self.zone: str | None = None
        self.enforces_foreign_keys = True
        self.should_commit = False
        self.triggered: dict[TableName, bool] = {}
        self.has_temporaries = False
        self._readable: dict[TableName, bool] = {}
        self._layouts: dict[tuple[str, ...], TableLayout | None] = {}
        self._foreign_keys: dict[tuple[str, ...], list[ForeignKey]] = {}

    def run(self, sql: str, **parameters: Any) -> Any:
        return self.connection.execute(_statement(sql), parameters)

    def check_deferred(self) -> None:
        """Have PostgreSQL check deferred constraints now, for a transaction that will be rolled back."""
        if self.postgres:
            self.run("SET CONSTRAINTS ALL IMMEDIATE")

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """Roll back what the block did if it raises.

        `begin_nested` would give each savepoint a name of its own, and so compile two new statements for it.
        """
        self.run("SAVEPOINT backstay_row")
        try:
            yield
        except Exception:
            if not self.connection.invalidated:
                self.run("ROLLBACK TO SAVEPOINT backstay_row")
                self.run("RELEASE SAVEPOINT backstay_row")
            raise
        self.run("RELEASE SAVEPOINT backstay_row")

    def layout(self, parts: tuple[str, ...]) -> TableLayout | None:
        if parts not in self._layouts:
            self._layouts[parts] = layout_of(self.connection, parts)
        return self._layouts[parts]

    def foreign_keys(self, layout: TableLayout) -> list[ForeignKey]:
        if layout.full_name not in self._foreign_keys:
            self._foreign_keys[layout.full_name] = foreign_keys_of(self.connection, layout.full_name)
        return self._foreign_keys[layout.full_name]

    def read(self, query: sa.Select[Any], source: Any, names: Collection[str], *, lock: bool = False) -> list[Row]:
        """Run a query for these columns of `source`, and return the rows in their stored form."""
        exact: list[Any] = [sa.literal_column(self._exact(quoted(source.name, name))) for name in names]
        query = query.add_columns(*(value.label(f"backstay_{n}") for n, value in enumerate(exact)))
        return _stored(names, self.connection.execute(query.with_for_update(of=source) if lock else query))

    def fetch(self, layout: TableLayout, key: Row) -> Row | None:
        """Return the row with this key and lock it, or return None if there is none."""
        found = self._select_rows(layout, f"WHERE {_equal(key, 't')}", key)
        return found[0] if found else None

    def peek(self, layout: TableLayout, key: Row) -> Row | None:
        """Return the row with these values without locking it, or None if this account may not read the table."""
        if self.postgres and layout.full_name not in self._readable:
            allowed = self.run("SELECT has_table_privilege(:name, 'SELECT')", name=quoted(*layout.full_name))
            self._readable[layout.full_name] = allowed.scalar()
        if not self._readable.get(layout.full_name, True):
            return None
        found = self._select_rows(layout, f"WHERE {_equal(key, 't')}", key, lock=False)
        return found[0] if found else None

    def has_last_rowid(self, layout: TableLayout, row: Row) -> bool:
        """Return whether SQLite would give this row's key to the next new row, if this one were deleted."""
        key = layout.columns[layout.key[0]] if len(layout.key) == 1 else None
        if self.postgres or key is None or not key.filled or key.type.upper() != "INTEGER":
            return False
        sql = f"""SELECT (SELECT max({_identifier(key.name)}) FROM {_identifier(*layout.full_name)}) FROM sqlite_master
                  WHERE name = :name AND sql NOT LIKE '%AUTOINCREMENT%'"""
        return bool(self.run(sql, name=layout.full_name[1]).scalar() == row[key.name])

    def drop_temporaries(self) -> None:
        """Drop what watched SQLite's triggers, so that it is not committed to the host's connection."""
        ours = "SELECT type, name FROM sqlite_temp_master WHERE name GLOB 'backstay_writes*' ORDER BY type DESC"
        if not self.has_temporaries:
            return
        for kind, name in self.run(ours).all():
            self.connection.exec_driver_sql(f"DROP {kind} temp.{name}")

    def child(self, layout: TableLayout, row: Row, foreign_key: ForeignKey) -> Row | None:
        """Return one of the other rows that refer to this one by a foreign key, or None."""
        child = self.layout(foreign_key.child)
        key = layout.key_of(row)
        assert child
        on = " AND ".join(f"p.{_identifier(to)} = t.{_identifier(name)}" for name, to in foreign_key.pairs.items())
        found = self._select_rows(
            child, f"JOIN {_identifier(*layout.full_name)} AS p ON {on} WHERE {_equal(key, 'p')} LIMIT 2", key
        )
        return next((each for each in found if child.row_identity(each) != layout.row_identity(row)), None)

    def missing_parent(self, layout: TableLayout, row: Row, names: Collection[str]) -> str | None:
        """Return the name of a table that lacks the row to which these columns refer, or None.

        PostgreSQL checks that itself. SQLite may check only at the commit, or never.
        """
        if self.postgres:
            return None
        for foreign_key in self.foreign_keys(layout):
            wanted = {to: row.get(name) for name, to in foreign_key.pairs.items()}
            itself = foreign_key.parent == layout.full_name and wanted.items() <= row.items()
            if (
                foreign_key.child != layout.full_name
                or itself
                or None in wanted.values()
                or not foreign_key.pairs.keys() & names
            ):
                continue
            sql = f"SELECT 1 FROM {_identifier(*foreign_key.parent)} AS t WHERE {_equal(wanted, 't')}"
            if not self.run(sql, **keyed(wanted)).first():
                return foreign_key.parent[1]
        return None

    def insert(self, layout: TableLayout, values: Row, *, restoring: bool = False) -> Row:
        """Insert a row, and return its key. With `restoring`, an identity column takes the given value."""
        marks = ", ".join(f":v{n}" for n in range(len(values)))
        override = "OVERRIDING SYSTEM VALUE" if restoring and self.postgres else ""
        given = f"({', '.join(map(_identifier, values))}) {override} VALUES ({marks})" if values else "DEFAULT VALUES"
        key = ", ".join(self._exact(_identifier(name)) for name in layout.key)
        sql = f"INSERT {self._abort} INTO {_identifier(*layout.full_name)} {given} RETURNING {key}"
        rows = self.run(sql, **{f"v{n}": value for n, value in enumerate(values.values())}).all()
        return _stored(layout.key, rows)[0] if rows else dict.fromkeys(layout.key)

    def update(self, layout: TableLayout, key: Row, values: Row) -> None:
        assigned = ", ".join(f"{_identifier(name)} = :v{n}" for n, name in enumerate(values))
        parameters = {f"v{n}": value for n, value in enumerate(values.values())}
        sql = f"UPDATE {self._abort} {_identifier(*layout.full_name)} SET {assigned} WHERE {_equal(key)}"
        self.run(sql, **parameters, **keyed(key))

    def delete(self, layout: TableLayout, key: Row) -> None:
        self.run(f"DELETE FROM {_identifier(*layout.full_name)} WHERE {_equal(key)}", **keyed(key))

    @property
    def _abort(self) -> str:
        """The clause that overrules a SQLite table's ON CONFLICT REPLACE, which would delete rows unseen."""
        return "" if self.postgres else "OR ABORT"

    def _exact(self, column: str) -> str:
        """Return the expression that reads a column with no conversion by the driver.

        SQLite's unary plus changes nothing, but hides the declared type from the driver's converters.
        """
        return f"CAST({column} AS text)" if self.postgres else f"+{column}"

    def _select_rows(self, layout: TableLayout, clauses: str, key: Row, *, lock: bool = True) -> list[Row]:
        """Return whole rows of the table, which the clauses call `t`."""
        exact = (f"{self._exact(_identifier('t', name))} AS backstay_{n}" for n, name in enumerate(layout.columns))
        sql = f"SELECT {', '.join(exact)} FROM {_identifier(*layout.full_name)} AS t {clauses}"
        query = _statement(sql + (" FOR UPDATE OF t" if self.postgres and lock else ""), len(layout.columns))
        return _stored(layout.columns, self.connection.execute(query, keyed(key)))


@contextlib.contextmanager
def session(engine: sa.Engine, timeout: float, *, writes: bool) -> Iterator[RowSession]:
    """Open a real transaction, however the engine is set up. It is rolled back unless `should_commit` is set."""
    _engines.add(engine)
    with engine.connect() as connection:
        opened = RowSession(connection)
        driver: Any = connection.connection.dbapi_connection
        if opened.postgres and driver.autocommit:
            connection.execution_options(isolation_level="READ COMMITTED")
        with connection.begin() as transaction:
            try:
                if opened.postgres:
                    opened.zone = opened.run(_SETTINGS, milliseconds=str(max(1, round(timeout * 1000)))).scalar()
                else:
                    _begin_sqlite(opened, driver, writes)
                yield opened
                if opened.should_commit and not opened.postgres:  # In autocommit mode, a driver ignores commit().
                    opened.drop_temporaries()
                    opened.run("COMMIT")
                    if getattr(driver, "autocommit", None) is False:
                        opened.run("BEGIN")
            finally:
                needs_manual_rollback = not (
                    opened.postgres or connection.invalidated or getattr(driver, "autocommit", 1) is False
                )
                if needs_manual_rollback and driver.in_transaction:
                    driver.execute("ROLLBACK")
            if not opened.should_commit:
                transaction.rollback()


_engines: weakref.WeakSet[sa.Engine] = weakref.WeakSet()


def _leave_connections_to_the_parent() -> None:
    """Give a forked child new pools, since two processes on one connection would mix their transactions."""
    for engine in _engines:
        _inherited_pools.append(engine.pool)
        engine.dispose(close=False)


_inherited_pools: list[sa.Pool] = []  # Never freed, since to close a connection could end the parent's session.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_connections_to_the_parent)


def _begin_sqlite(opened: RowSession, driver: Any, writes: bool) -> None:
    if not driver.in_transaction:
        opened.run("BEGIN IMMEDIATE" if writes else "BEGIN")
    facts = "SELECT foreign_keys, application_id, file FROM pragma_foreign_keys, pragma_application_id"
    opened.enforces_foreign_keys, application, file = opened.run(
        f"{facts}, pragma_database_list WHERE name = 'main'"
    ).one()
    if not file:
        raise DefinitionError("A SQLite database in memory cannot be shared between threads. Give it a file.")
    if application == APPLICATION_ID:
        raise DefinitionError("This SQLite file is a runtime's store. Keep your own tables in another file.")


def parameter(value: Any) -> sa.BindParameter[Any]:
    return sa.bindparam(None, value, type_=sa.types.NullType())


def keyed(key: Row) -> Row:
    """Return a key's values as parameters, so that one statement serves every row."""
    return {f"backstay_key{n}": restored(value) for n, value in enumerate(key.values())}


@functools.lru_cache(512)
def _statement(sql: str, columns: int = 0) -> sa.Executable:
    """Return a cached statement. To build one, and learn its columns, takes several times as long as to run it."""
    return sa.text(sql).columns(*(sa.column(f"backstay_{n}") for n in range(columns))) if columns else sa.text(sql)


def _equal(key: Row, *alias: str) -> str:
    return " AND ".join(f"{_identifier(*alias, name)} = :backstay_key{n}" for n, name in enumerate(key))


def _stored(names: Collection[str], rows: Iterable[Any]) -> list[Row]:
    return [dict(zip(names, map(stored, row), strict=True)) for row in rows]


@functools.lru_cache(4096)
def _identifier(*parts: str) -> str:
    return quoted(*parts).replace(":", "\\:")
