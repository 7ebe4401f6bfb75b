"""Decides whether the row under a key is still the row that an action knew, or may be a new one with the same key.

Neither database gives a row an identity apart from its key, so it is judged by the columns that the action left alone.
A *likeness* holds a hash of each. The row is in doubt once as many of its distinctive values were replaced as are left.
A value is distinctive unless it is null or the column's default. SQLite gives the highest rowid to the next row as soon
as its row is deleted, so there one replaced value is enough.
"""

import hashlib
import json
from collections.abc import Collection
from typing import Any, TypeAlias

from backstay.sql.catalog import TableLayout
from backstay.sql.session import RowSession
from backstay.sql.values import Row

Likeness: TypeAlias = dict[str, Any]


def of_change(session: RowSession, layout: TableLayout, before: Row | None, after: Row | None) -> dict[str, Any]:
    """Return what it takes to recognise an updated row, and the rows that it would refer to again once reversed."""
    if before is None:  # To reverse an insert, every column is compared anyway.
        return {}
    if after is None:
        return {"parents": _of_parents(session, layout, before, before)}
    changed = [name for name in before if before[name] != after[name]]
    return {"row": _of_row(session, layout, after, changed), "parents": _of_parents(session, layout, before, changed)}


def _of_row(session: RowSession, layout: TableLayout, row: Row, ignored: Collection[str]) -> Likeness:
    names = [name for name, column in layout.columns.items() if not column.computed]
    hashes = {name: _hash(row[name]) for name in names if name not in ignored and name not in layout.key}
    return {"hashes": hashes, "last": session.has_last_rowid(layout, row)}


def _of_parents(session: RowSession, layout: TableLayout, row: Row, names: Collection[str]) -> list[Likeness]:
    """Return the likeness of each row to which this one refers by any of these columns."""
    found = []
    for foreign_key in session.foreign_keys(layout):
        key = {to: row.get(name) for name, to in foreign_key.pairs.items()}
        if foreign_key.child != layout.full_name or None in key.values() or not foreign_key.pairs.keys() & names:
            continue
        parent_layout = session.layout(foreign_key.parent)
        if parent_layout and (parent := session.peek(parent_layout, key)):
            found.append(
                {"place": list(foreign_key.parent), "key": key, **_of_row(session, parent_layout, parent, key)}
            )
    return found


def is_in_doubt(
    session: RowSession, layout: TableLayout, row: Row, likeness: Likeness, ignored: Collection[str]
) -> bool:
    """Return whether a row has changed so much since its likeness was taken that it may be another row."""
    kept = replaced = filled = 0
    for name, known in likeness["hashes"].items():
        if name not in row or name in ignored:
            continue
        if known == _hash(row[name]):
            if layout.columns[name].is_distinctive(row[name]):
                kept += 1
        elif known is None:
            filled += 1
        else:
            replaced += 1
    if not (replaced or filled):
        return False
    return replaced >= kept or (replaced > 0 and (likeness["last"] or session.has_last_rowid(layout, row)))


def _hash(value: Any) -> str | None:
    return None if value is None else hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
