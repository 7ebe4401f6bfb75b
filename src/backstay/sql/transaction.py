"""The writes of one call, row by row, each with what it takes to reverse it."""

import contextlib
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from backstay.core.caller import ToolContext
from backstay.core.errors import DefinitionError, ToolError
from backstay.core.names import nearest
from backstay.sql import likeness, triggers
from backstay.sql.catalog import ForeignKey, TableName
from backstay.sql.session import RowSession
from backstay.sql.table import Table, TableAccess
from backstay.sql.values import Row

MAX_DEPTH = 200
_SAVEPOINT = re.compile(r"\s*(SAVEPOINT|RELEASE|ROLLBACK(?:\s+\w+)?\s+TO)\s+(?:SAVEPOINT\s+)?([^\s;]+)")
_ENDING = re.compile(r"\s*(COMMIT|END|ROLLBACK|ABORT)\b")
Conditions = Callable[[Any], list[sa.ColumnElement[bool]]]


@dataclass(frozen=True)
class RowWrite:
    """A whole row before and after a statement. `assigned` names what it set, as against a default or a trigger.

    `effects` are what its triggers did to other rows, and `likenesses` let undo recognise the rows concerned.
    """

    access: TableAccess
    before: Row | None
    after: Row | None
    assigned: tuple[str, ...] = ()
    effects: list[triggers.Effect] = field(default_factory=list)
    likenesses: dict[str, Any] = field(default_factory=dict)

    @property
    def row(self) -> Row:
        return self.before or self.after or {}


class Transaction:
    """The first argument of a function under `@database.tool`. It commits when that returns.

    Its methods reach the declared tables and the caller's rows, and may use any column. A `where` maps columns to a
    value or a list of them. They return rows as the model would see them, with the hidden columns too.
    `connection` is for other SQL, which commits with the receipt but is not filtered, and cannot be undone.
    """

    def __init__(self, session: RowSession, tables: Mapping[str, Table], context: ToolContext, most: int) -> None:
        self.connection: sa.Connection = session.connection
        self._session = session
        self._tables = tables
        self._context = context
        self._max_rows = most
        self._accesses: dict[str, TableAccess] = {}
        self._writes: list[RowWrite] = []
        self._matched: list[tuple[TableAccess, Row]] = []
        # For the model's own calls, a cascade needs the permission that a direct write would, and no orphan is made.
        self._is_model_call = False
        self._is_in_step = False
        self._has_unrecorded_sql = False

    def select(self, table: str, where: Mapping[str, Any]) -> list[Row]:
        """Return the rows that match, and lock them until the tool ends."""
        access = self._access(table)
        return [_shown(access, row) for row in self._find(access, _equal(access, where), self._max_rows)]

    def insert(self, table: str, values: Mapping[str, Any]) -> Row:
        """Add a row, and return it with the values that the database filled in."""
        access = self._access(table)
        with self._step(access):
            given = _bound(access, {**access.fixed, **values})
            with triggers.watching(self._session, access.layout, "insert") as effects:
                key = self._session.insert(access.layout, given)
            assigned = tuple(name for name in given if given[name] is not None)
            return _shown(access, self._record_write(access, None, key, effects, assigned) or {})

    def update(self, table: str, where: Mapping[str, Any], values: Mapping[str, Any]) -> list[Row]:
        """Set columns in the rows that match, and return those rows as they are afterwards."""
        access = self._access(table)
        return [_shown(access, row) for row in self._update(access, _equal(access, where), values, self._max_rows)]

    def delete(self, table: str, where: Mapping[str, Any]) -> list[Row]:
        """Delete the rows that match, with those that depend on them. Return the rows that matched."""
        access = self._access(table)
        return [_shown(access, row) for row in self._delete(access, _equal(access, where), self._max_rows)]

    def _access(self, name: str) -> TableAccess:
        if name not in self._tables:
            raise ToolError(f"The table {name[:100]!r} is not declared.{nearest(name, self._tables)}")
        if name not in self._accesses:
            self._accesses[name] = TableAccess(self._tables[name], self._session, self._context)
        return self._accesses[name]

    @contextlib.contextmanager
    def _step(self, access: TableAccess) -> Iterator[None]:
        """Run a write in a savepoint, so that if it raises it has changed nothing, even if the tool catches that."""
        access.check_key()
        self._is_in_step = True
        try:
            with self.connection.begin_nested():
                yield
        finally:
            self._is_in_step = False

    @contextlib.contextmanager
    def _watch_connection(self) -> Iterator[None]:
        """Notice what a tool does with `connection`, and forget the writes that a savepoint takes back."""
        savepoints: dict[str, int] = {}

        def commit(connection: sa.Connection) -> None:
            connection.invalidate()
            raise DefinitionError("A database tool must not commit or roll back. Return to commit, or raise.")

        def execute(connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
            sql = statement.upper()
            if found := _SAVEPOINT.match(sql):
                if found[1] == "SAVEPOINT":
                    savepoints[found[2]] = len(self._writes)
                elif found[1] != "RELEASE" and found[2] in savepoints:
                    del self._writes[savepoints[found[2]] :]
            elif _ENDING.match(sql):
                commit(connection)
            elif not (self._is_in_step or sql.lstrip().startswith("SELECT")):
                self._has_unrecorded_sql = True

        sa.event.listen(self.connection, "commit", commit)
        sa.event.listen(self.connection, "before_cursor_execute", execute)
        try:
            yield
        finally:
            sa.event.remove(self.connection, "commit", commit)
            sa.event.remove(self.connection, "before_cursor_execute", execute)

    def _find(self, access: TableAccess, conditions: Conditions, most: int) -> list[Row]:
        """Return the caller's rows that match, and lock them. Raise `ToolError` if there are more than `most`."""
        source, layout = access.layout.source(), access.layout
        query = access.select(source).where(*conditions(source)).order_by(*(source.c[n] for n in layout.key))
        rows = self._session.read(query.limit(most + 1), source, layout.columns, lock=True)
        if len(rows) > most:
            advice = f", or raise at_most (up to {self._max_rows})" if most < self._max_rows else ""
            raise ToolError(f"More than {most} rows of {access.name} match. Narrow the conditions{advice}.")
        self._matched += [(access, row) for row in rows]
        return rows

    def _update(self, access: TableAccess, conditions: Conditions, values: Mapping[str, Any], most: int) -> list[Row]:
        if not values:
            raise ToolError("Give at least one column to set.")
        if keys := [name for name in values if name in access.layout.key]:
            raise ToolError(f"{keys[0]} is part of the primary key, which cannot be changed.")
        with self._step(access):
            return [
                self._update_row(access, row, _bound(access, values)) for row in self._find(access, conditions, most)
            ]

    def _update_row(self, access: TableAccess, row: Row, values: Row) -> Row:
        layout = access.layout
        foreign_keys = [
            foreign_key for foreign_key in self._session.foreign_keys(layout) if foreign_key.parent == layout.full_name
        ]
        referring = [
            each
            for each in foreign_keys
            if {*each.pairs.values()} - {*layout.key} and self._is_referred_to(access, row, each)
        ]
        with triggers.watching(self._session, layout, "update") as effects:
            self._session.update(layout, layout.key_of(row), values)
        after = self._record_write(access, row, layout.key_of(row), effects, tuple(values)) or {}
        for foreign_key in referring:
            if any(row[name] != after[name] for name in foreign_key.pairs.values()):
                raise ToolError(
                    f"Rows of {foreign_key.child[1]} refer to a value of {access.target(row)} that would change."
                )
        return after

    def _is_referred_to(self, access: TableAccess, row: Row, foreign_key: ForeignKey) -> bool:
        return foreign_key.may_hide_rows or bool(self._session.child(access.layout, row, foreign_key))

    def _delete(self, access: TableAccess, conditions: Conditions, most: int) -> list[Row]:
        with self._step(access):
            rows = self._find(access, conditions, most)
            chosen = {access.layout.row_identity(row) for row in rows}
            for row in rows:
                self._delete_row(access, row, chosen, ())
            return rows

    def _delete_row(self, access: TableAccess, row: Row, chosen: set[Any], ancestors: tuple[Hashable, ...]) -> None:
        """Delete a row and do its cascades here, children first.

        That way each is recorded, and the reverse order is a valid one for undo. `chosen` are the rows that the call
        itself matched, and `ancestors` those whose deletion led to this one.
        """
        layout = access.layout
        key = layout.key_of(row)
        target = access.target(row)
        if layout.row_identity(row) in ancestors:
            raise ToolError(
                f"{target} is in a cycle of references, which could not be restored. Break the cycle first."
            )
        if len(ancestors) >= min(self._max_rows, MAX_DEPTH):
            raise ToolError(f"The delete would cascade through more than {len(ancestors)} rows. Begin further down.")
        for foreign_key in (
            foreign_key for foreign_key in self._session.foreign_keys(layout) if foreign_key.parent == layout.full_name
        ):
            if foreign_key.may_hide_rows and foreign_key.on_delete not in ("RESTRICT", "NO ACTION"):
                raise ToolError(
                    f"Row security may hide rows of {foreign_key.child[1]} that deleting {target} would change."
                )
            child_layout = self._session.layout(foreign_key.child)
            while child_layout and (found := self._session.child(layout, row, foreign_key)):
                is_chosen = child_layout.row_identity(found) in chosen and foreign_key.on_delete != "SET NULL"
                child = access if is_chosen else self._cascading(foreign_key, found, target)
                if foreign_key.on_delete != "SET NULL":
                    self._delete_row(child, found, chosen, (*ancestors, layout.row_identity(row)))
                else:
                    self._update_row(child, found, dict.fromkeys(foreign_key.nulled))
        if current := self._session.fetch(layout, key):  # An earlier cascade may have changed or deleted it.
            with triggers.watching(self._session, layout, "delete") as effects:
                self._session.delete(layout, key)
            self._record_write(access, current, key, effects, gone=True)
        elif None in key.values():
            raise ToolError(f"A row of {access.name} has no key, so it could not be restored.")

    def _cascading(self, foreign_key: ForeignKey, row: Row, target: str) -> TableAccess:
        """Return a declaration that lets a delete cascade to this child row, or raise `ToolError`."""
        refusal = f"Rows of {foreign_key.child[1]} refer to {target}"
        needed = {"CASCADE": "delete", "SET NULL": "update"}.get(foreign_key.on_delete)
        if needed is None:
            raise ToolError(f"{refusal}. They must be deleted or changed first.")
        for child in self._declarations(foreign_key.child):
            is_allowed = needed in child.allowed and (needed == "delete" or {*foreign_key.nulled} <= {*child.writable})
            if (is_allowed or not self._is_model_call) and child.layout.key and child.owns(row):
                child.check_key()
                return child
        raise ToolError(f"{refusal}. Deleting it would {needed} them, which you may not do.")

    def _declarations(self, place: TableName) -> Iterator[TableAccess]:
        """Yield each declaration of a table, which may have several names."""
        for name in self._tables:
            if (layout := self._session.layout(tuple(name.split(".", 1)))) and layout.full_name == place:
                yield self._access(name)

    def _check_references(self, access: TableAccess, before: Row | None, after: Row, assigned: tuple[str, ...]) -> None:
        """Refuse a reference to a row that is missing or another caller's, in words that do not tell which."""
        chosen = [name for name in assigned if before is None or before[name] != after[name]]
        is_missing = self._session.missing_parent(access.layout, after, assigned if before else after)
        if is_missing or self._refers_to_another_caller(access, after, chosen):
            raise ToolError("Nothing was changed: a row would refer to one that does not exist.")

    def _refers_to_another_caller(self, access: TableAccess, row: Row, names: list[str]) -> bool:
        for foreign_key in self._session.foreign_keys(access.layout):
            wanted = {to: row.get(name) for name, to in foreign_key.pairs.items()}
            if (
                foreign_key.child != access.layout.full_name
                or None in wanted.values()
                or not foreign_key.pairs.keys() & names
            ):
                continue
            if foreign_key.pairs.keys() <= access.filter.keys():  # The table's own filter says what it may refer to.
                continue
            parents = list(self._declarations(foreign_key.parent))
            if parents and not any(parent.owns_match(wanted) for parent in parents):
                return True
        return False

    def _record_write(
        self,
        access: TableAccess,
        before: Row | None,
        key: Row,
        effects: list[triggers.Effect],
        assigned: tuple[str, ...] = (),
        *,
        gone: bool = False,
    ) -> Row | None:
        """Read a row after a statement, check it, and record the write. Return the row, or None if it is `gone`."""
        after = self._session.fetch(access.layout, key)
        if (after is None) != gone:
            raise ToolError(f"A row of {access.name} has no key, or a trigger overruled the write.")
        if after and not access.owns(after):
            raise ToolError(f"The row would be outside the rows of {access.name} that you may use.")
        if after and self._is_model_call:
            self._check_references(access, before, after, assigned)
        likenesses = likeness.of_change(self._session, access.layout, before, after)
        self._writes.append(RowWrite(access, before, after, assigned, effects, likenesses))
        if len(self._writes) > self._max_rows:
            raise ToolError(f"One call may change at most {self._max_rows} rows, cascades included.")
        return after


def _equal(access: TableAccess, where: Mapping[str, Any]) -> Conditions:
    access.check(where, access.layout.columns, "use")
    return lambda source: access.conditions(source, where)


def _bound(access: TableAccess, values: Mapping[str, Any]) -> Row:
    access.check(values, access.layout.columns, "set")
    return {name: access.layout.columns[name].bound(value) for name, value in values.items()}


def _shown(access: TableAccess, row: Row) -> Row:
    return {name: access.layout.columns[name].shown(value) for name, value in row.items()}
