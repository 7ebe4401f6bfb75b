"""Finds what the triggers and rules that one statement fires do to rows other than its own.

PostgreSQL counts each transaction's writes by table. On SQLite, temporary triggers of our own note them, and are gone
when the transaction ends. For a table that has no trigger, this costs one query of the catalog.
"""

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

from backstay.sql.catalog import TableLayout, quoted
from backstay.sql.session import RowSession

# What was done, and to rows of which table, as in ["delete", "notes"].
Effect: TypeAlias = list[str]
_VERBS = ("insert", "update", "delete")
_POSTGRES_HAS_TRIGGERS = """
    WITH tables AS (SELECT to_regclass(:name) AS id UNION SELECT relid FROM pg_partition_tree(to_regclass(:name)))
    SELECT EXISTS (SELECT FROM pg_trigger JOIN tables ON id = tgrelid WHERE NOT tgisinternal AND tgenabled <> 'D')
        OR EXISTS (SELECT FROM pg_rewrite JOIN tables ON id = ev_class)"""
_POSTGRES_COUNTS = """
    SELECT root::text, root = coalesce(pg_partition_root(to_regclass(:name)), to_regclass(:name)),
        sum(n_tup_ins), sum(n_tup_upd), sum(n_tup_del)
    FROM pg_stat_xact_user_tables, coalesce(pg_partition_root(relid), relid::regclass) AS root
    WHERE n_tup_ins + n_tup_upd + n_tup_del > 0 GROUP BY root"""
_SQLITE_HAS_TRIGGERS = "SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = :name COLLATE NOCASE"
# Only the tables that some trigger names. A full-text index and the tables behind it hold nobody's work.
_SQLITE_NAMED_TABLES = """
    SELECT name FROM pragma_table_list AS t WHERE schema = 'main' AND type = 'table' AND name NOT GLOB 'sqlite_*'
    AND EXISTS (SELECT 1 FROM sqlite_master WHERE type = 'trigger'
        AND (instr(lower(sql), lower(t.name)) OR t.name GLOB '*[^a-zA-Z0-9_]*'))"""


@contextlib.contextmanager
def watching(session: RowSession, layout: TableLayout, verb: str) -> Iterator[list[Effect]]:
    """Surround a statement that does `verb` to one row. The list is filled once it has run."""
    effects: list[Effect] = []
    if not _has_triggers(session, layout):
        yield effects
    elif session.postgres:
        before = _counts(session, layout)
        yield effects
        for (done, table, is_own), count in _counts(session, layout).items():
            if count - before.get((done, table, is_own), 0) > (1 if is_own and done == verb else 0):
                effects.append([done, table])
        if session.run("SHOW track_counts").scalar() != "on":
            effects.append(["update", "any table (track_counts is off, so nothing tells which)"])
    else:
        _prepare_sqlite(session)
        yield effects
        noted = session.run("DELETE FROM temp.backstay_writes RETURNING verb, name, row").all()
        own_rows = {row for _, table, row in noted if table == layout.full_name[1]}
        others = [(done, table) for done, table, _ in noted if table != layout.full_name[1] or len(own_rows) > 1]
        if len(own_rows) > 1 and (verb, layout.full_name[1]) in others:
            others.remove((verb, layout.full_name[1]))
        effects += map(list, set(others))
    effects.sort()


def described(effects: list[Effect], *, past: bool = False) -> str:
    """Return words such as "delete rows of notes and insert rows of log"."""
    return " and ".join(f"{verb.removesuffix('e') + 'ed' if past else verb} rows of {table}" for verb, table in effects)


def _has_triggers(session: RowSession, layout: TableLayout) -> bool:
    if layout.full_name not in session.triggered:
        if session.postgres:
            found = session.run(_POSTGRES_HAS_TRIGGERS, name=quoted(*layout.full_name))
        else:
            found = session.run(_SQLITE_HAS_TRIGGERS, name=layout.full_name[1])
        session.triggered[layout.full_name] = bool(found.scalar())
    return session.triggered[layout.full_name]


def _counts(session: RowSession, layout: TableLayout) -> dict[tuple[str, str, bool], int]:
    """Return the transaction's writes so far, by verb, by table, and by whether that is this table."""
    counts = {}
    for table, is_own, *numbers in session.run(_POSTGRES_COUNTS, name=quoted(*layout.full_name)):
        for verb, number in zip(_VERBS, numbers, strict=True):
            counts[verb, table, is_own] = int(number)
    return counts


def _prepare_sqlite(session: RowSession) -> None:
    """Make our triggers, unless they are there. A savepoint's rollback may have taken them away."""
    if session.run("SELECT 1 FROM sqlite_temp_master WHERE name = 'backstay_writes'").first():
        session.run("DELETE FROM temp.backstay_writes")
        return
    execute = session.connection.exec_driver_sql
    execute("CREATE TEMP TABLE backstay_writes (verb, name, row)")
    session.has_temporaries = True
    for number, (table,) in enumerate(session.run(_SQLITE_NAMED_TABLES).all()):
        layout = session.layout((table,))
        name = "'" + table.replace("'", "''") + "'"
        for verb in _VERBS:
            side = "NEW" if verb == "insert" else "OLD"
            key = " || ',' || ".join(f"quote({side}.{quoted(each)})" for each in (layout.key if layout else ()))
            execute(
                f"CREATE TEMP TRIGGER backstay_writes_{verb}_{number} AFTER {verb} ON main.{quoted(table)} "
                f"BEGIN INSERT INTO backstay_writes VALUES ('{verb}', {name}, {key or 'NULL'}); END"
            )
