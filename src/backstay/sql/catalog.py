"""Reads a table's definition from the database. Each transaction does so, so a migration is noticed at once."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa

from backstay.core.names import MAX_ID
from backstay.sql.values import Column, Row

_DELETE_ACTIONS = {"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}
# A key does not cover the rows of tables that inherit, and those have columns that their parent does not show.
_POSTGRES_COLUMNS = """
    SELECT n.nspname, c.relname, attname, format_type(atttypid, atttypmod), NOT attnotnull, attgenerated <> '',
        atthasdef OR attidentity <> '',
        (SELECT array_position(conkey, attnum) FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'
            AND (c.relkind = 'p' OR NOT EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid))),
        (SELECT array_agg(enumlabel::text ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = atttypid),
        (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = c.oid AND adnum = attnum)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass(:quoted) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
_SQLITE_COLUMNS = """
    SELECT 'main', m.name, c.name, c.type, NOT c."notnull", c.hidden > 1,
        c.dflt_value IS NOT NULL OR (c.pk AND upper(c.type) = 'INTEGER' AND NOT EXISTS
            (SELECT 1 FROM pragma_index_list(m.name) WHERE origin = 'pk')), c.pk, NULL, c.dflt_value
    FROM sqlite_master m, pragma_table_xinfo(m.name) c
    WHERE m.name = :name COLLATE NOCASE AND m.type IN ('table', 'view') AND c.hidden <> 1 ORDER BY c.cid"""
# A column's address is its schema, table and name. Joining the catalogs for these takes far longer to plan.
_POSTGRES_FOREIGN_KEYS = """
    SELECT k.oid, c.object_names[1], c.object_names[2], p.object_names[1], p.object_names[2], confdeltype,
        row_security_active(conrelid), c.object_names[3], p.object_names[3],
        coalesce(nullif(to_jsonb(k) -> 'confdelsetcols', 'null') @> to_jsonb(child), true)
    FROM pg_constraint k, unnest(conkey, confkey) AS pair(child, parent),
        pg_identify_object_as_address('pg_class'::regclass, conrelid, child) c,
        pg_identify_object_as_address('pg_class'::regclass, confrelid, parent) p
    WHERE contype = 'f' AND to_regclass(:quoted) IN (conrelid, confrelid)
        AND (conparentid = 0 OR pg_partition_root(to_regclass(:quoted)) <> to_regclass(:quoted))
    ORDER BY k.oid"""
_SQLITE_FOREIGN_KEYS = """
    SELECT c.name || '/' || k.id, 'main', c.name, 'main', p.name, k.on_delete, 0, k."from", i.name, 1
    FROM sqlite_master c, pragma_foreign_key_list(c.name) k
    JOIN sqlite_master p ON p.name = k."table" COLLATE NOCASE AND p.type = 'table'
    JOIN pragma_table_xinfo(p.name) i ON coalesce(i.name = k."to" COLLATE NOCASE, i.pk = k.seq + 1)
    WHERE c.type = 'table' AND :name IN (c.name, p.name) ORDER BY c.name, k.id, k.seq"""

# A schema, and a table in it.
TableName = tuple[str, str]


@dataclass(frozen=True)
class ForeignKey:
    """A foreign key. `pairs` maps the child's columns to the parent's, and SET NULL clears those in `nulled`.

    `may_hide_rows` says that row security applies to the child table.
    """

    child: TableName
    parent: TableName
    on_delete: str
    may_hide_rows: bool
    pairs: dict[str, str]
    nulled: list[str]


@dataclass(frozen=True)
class TableLayout:
    """A table's columns, and the names of those in its primary key."""

    full_name: TableName
    columns: dict[str, Column]
    key: list[str]

    def key_of(self, row: Row) -> Row:
        return {name: row[name] for name in self.key}

    def target(self, name: str, row: Row) -> str:
        """Return the name of a row for people, such as "orders/17"."""
        parts = (quote(str(self.columns[column].shown(row[column])), safe="@:+") for column in self.key)
        return f"{name}/{','.join(parts)}"[:MAX_ID]

    def row_identity(self, row: Row) -> tuple[TableName, str]:
        """Return a hashable value that is the same for all versions of one row."""
        return self.full_name, json.dumps(self.key_of(row))

    def source(self) -> Any:
        """Return the table for use in a query. Its columns have no types, so SQLAlchemy converts no value."""
        columns: list[Any] = [sa.column(sa.quoted_name(name, True)) for name in self.columns]
        schema, name = (sa.quoted_name(part, True) for part in self.full_name)
        return sa.table(name, *columns, schema=schema).alias("t")


def quoted(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def layout_of(connection: sa.Connection, parts: tuple[str, ...]) -> TableLayout | None:
    """Return the layout of the table with this name, which may include a schema, or None if there is none."""
    postgres = connection.dialect.name == "postgresql"
    if not postgres and parts[:-1] not in ((), ("main",)):
        return None
    query = sa.text(_POSTGRES_COLUMNS if postgres else _SQLITE_COLUMNS)
    rows: Sequence[Any] = connection.execute(query, {"quoted": quoted(*parts), "name": parts[-1]}).all()
    if not rows:
        return None
    columns, key_positions = {}, {}
    for _, _, name, type_name, nullable, computed, filled, key_position, choices, default in rows:
        columns[name] = Column(
            name, type_name, bool(nullable), bool(computed), bool(filled), postgres, choices, default
        )
        if key_position:
            key_positions[name] = key_position
    schema, table = rows[0][:2]
    return TableLayout((schema, table), columns, key=sorted(key_positions, key=lambda name: key_positions[name]))


def foreign_keys_of(connection: sa.Connection, full_name: TableName) -> list[ForeignKey]:
    """Return the foreign keys from this table and to it."""
    query = sa.text(_POSTGRES_FOREIGN_KEYS if connection.dialect.name == "postgresql" else _SQLITE_FOREIGN_KEYS)
    rows = connection.execute(query, {"quoted": quoted(*full_name), "name": full_name[1]})
    foreign_keys = []
    for head, group in itertools.groupby(rows, lambda row: tuple(row[:7])):
        pairs = [tuple(row[7:]) for row in group]
        _, child_schema, child_table, parent_schema, parent_table, on_delete, has_row_security = head
        foreign_key = ForeignKey(
            child=(child_schema, child_table),
            parent=(parent_schema, parent_table),
            on_delete=_DELETE_ACTIONS.get(on_delete, on_delete),
            may_hide_rows=bool(has_row_security),
            pairs={child: parent for child, parent, _ in pairs},
            nulled=[child for child, _, is_nulled in pairs if is_nulled],
        )
        foreign_keys.append(foreign_key)
    return foreign_keys
