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
from backstay.sql.catalog import Link, Place
from backstay.sql.session import RowSession
from backstay.sql.table import Access, Table
from backstay.sql.values import Row

MAX_DEPTH = 200
_SAVEPOINT = re.compile(r"\s*(SAVEPOINT|RELEASE|ROLLBACK(?:\s+\w+)?\s+TO)\s+(?:SAVEPOINT\s+)?([^\s;]+)")
_ENDING = re.compile(r"\s*(COMMIT|END|ROLLBACK|ABORT)\b")
Conditions = Callable[[Any], list[sa.ColumnElement[bool]]]


@dataclass(frozen=True)
class Touched:
    """A whole row on each side of a statement. `assigned` names what it set, as against a default or a trigger.

    `effects` are what its triggers did to other rows, and `likenesses` let undo recognise the rows concerned.
    """

    access: Access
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
        self._session, self._tables, self._context, self._most = session, tables, context, most
        self._accesses: dict[str, Access] = {}
        self._touched: list[Touched] = []
        self._matched: list[tuple[Access, Row]] = []
        # For the model's own calls, a cascade needs the permission that a direct write would, and no orphan is made.
        self._limited = False
        self._stepping = self._unrecorded = False

    def select(self, table: str, where: Mapping[str, Any]) -> list[Row]:
        """Read rows, and lock them until the tool ends."""
        access = self._access(table)
        return [_plain(access, row) for row in self._find(access, _equal(access, where), self._most)]

    def insert(self, table: str, values: Mapping[str, Any]) -> Row:
        access = self._access(table)
        with self._step(access):
            given = _bound(access, {**access.fixed, **values})
            with triggers.watching(self._session, access.layout, "insert") as effects:
                key = self._session.insert(access.layout, given)
            assigned = tuple(name for name in given if given[name] is not None)
            return _plain(access, self._note(access, None, key, effects, assigned) or {})

    def update(self, table: str, where: Mapping[str, Any], values: Mapping[str, Any]) -> list[Row]:
        access = self._access(table)
        return [_plain(access, row) for row in self._update(access, _equal(access, where), values, self._most)]

    def delete(self, table: str, where: Mapping[str, Any]) -> list[Row]:
        access = self._access(table)
        return [_plain(access, row) for row in self._delete(access, _equal(access, where), self._most)]

    def _access(self, name: str) -> Access:
        if name not in self._tables:
            raise ToolError(f"The table {name[:100]!r} is not declared.{nearest(name, self._tables)}")
        if name not in self._accesses:
            self._accesses[name] = Access(self._tables[name], self._session, self._context)
        return self._accesses[name]

    @contextlib.contextmanager
    def _step(self, access: Access) -> Iterator[None]:
        """A method that raises has changed nothing, even if the tool catches that and goes on."""
        access.check_key()
        self._stepping = True
        try:
            with self.connection.begin_nested():
                yield
        finally:
            self._stepping = False

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Notice what a tool does with `connection`, and forget the writes that a savepoint takes back."""
        marks: dict[str, int] = {}

        def commit(connection: sa.Connection) -> None:
            connection.invalidate()
            raise DefinitionError("A database tool must not commit or roll back. Return to commit, or raise.")

        def execute(connection: sa.Connection, cursor: object, statement: str, *_: object) -> None:
            sql = statement.upper()
            if found := _SAVEPOINT.match(sql):
                if found[1] == "SAVEPOINT":
                    marks[found[2]] = len(self._touched)
                elif found[1] != "RELEASE" and found[2] in marks:
                    del self._touched[marks[found[2]] :]
            elif _ENDING.match(sql):
                commit(connection)
            elif not (self._stepping or sql.lstrip().startswith("SELECT")):
                self._unrecorded = True

        sa.event.listen(self.connection, "commit", commit)
        sa.event.listen(self.connection, "before_cursor_execute", execute)
        try:
            yield
        finally:
            sa.event.remove(self.connection, "commit", commit)
            sa.event.remove(self.connection, "before_cursor_execute", execute)

    def _find(self, access: Access, conditions: Conditions, most: int) -> list[Row]:
        source, layout = access.layout.source(), access.layout
        query = access.select(source).where(*conditions(source)).order_by(*(source.c[n] for n in layout.key))
        rows = self._session.read(query.limit(most + 1), source, layout.columns, lock=True)
        if len(rows) > most:
            advice = f", or raise at_most (up to {self._most})" if most < self._most else ""
            raise ToolError(f"More than {most} rows of {access.name} match. Narrow the conditions{advice}.")
        self._matched += [(access, row) for row in rows]
        return rows

    def _update(self, access: Access, conditions: Conditions, values: Mapping[str, Any], most: int) -> list[Row]:
        if not values:
            raise ToolError("Give at least one column to set.")
        if keys := [name for name in values if name in access.layout.key]:
            raise ToolError(f"{keys[0]} is part of the primary key, which cannot be changed.")
        with self._step(access):
            return [self._set(access, row, _bound(access, values)) for row in self._find(access, conditions, most)]

    def _set(self, access: Access, row: Row, values: Row) -> Row:
        layout = access.layout
        links = [link for link in self._session.links(layout) if link.parent == layout.place]
        used = [k for k in links if {*k.pairs.values()} - {*layout.key} and self._is_referred_to(access, row, k)]
        with triggers.watching(self._session, layout, "update") as effects:
            self._session.update(layout, layout.key_of(row), values)
        after = self._note(access, row, layout.key_of(row), effects, tuple(values)) or {}
        for link in used:
            if any(row[name] != after[name] for name in link.pairs.values()):
                raise ToolError(f"Rows of {link.child[1]} refer to a value of {access.target(row)} that would change.")
        return after

    def _is_referred_to(self, access: Access, row: Row, link: Link) -> bool:
        return link.blind or bool(self._session.child(access.layout, row, link))

    def _delete(self, access: Access, conditions: Conditions, most: int) -> list[Row]:
        with self._step(access):
            rows = self._find(access, conditions, most)
            chosen = {access.layout.same(row) for row in rows}
            for row in rows:
                self._remove(access, row, chosen, ())
            return rows

    def _remove(self, access: Access, row: Row, chosen: set[Any], above: tuple[Hashable, ...]) -> None:
        """Do the cascades by hand, children first, so that each is recorded and the reverse order is a valid one."""
        layout, key, target = access.layout, access.layout.key_of(row), access.target(row)
        if layout.same(row) in above:
            raise ToolError(
                f"{target} is in a cycle of references, which could not be restored. Break the cycle first."
            )
        if len(above) >= min(self._most, MAX_DEPTH):
            raise ToolError(f"The delete would cascade through more than {len(above)} rows. Begin further down.")
        for link in (link for link in self._session.links(layout) if link.parent == layout.place):
            if link.blind and link.on_delete not in ("RESTRICT", "NO ACTION"):
                raise ToolError(f"Row security may hide rows of {link.child[1]} that deleting {target} would change.")
            child_layout = self._session.layout(link.child)
            while child_layout and (found := self._session.child(layout, row, link)):
                goes = child_layout.same(found) in chosen and link.on_delete != "SET NULL"
                child = access if goes else self._cascading(link, found, target)
                if link.on_delete != "SET NULL":
                    self._remove(child, found, chosen, (*above, layout.same(row)))
                else:
                    self._set(child, found, dict.fromkeys(link.nulled))
        if current := self._session.fetch(layout, key):  # an earlier cascade may have changed it, or taken it
            with triggers.watching(self._session, layout, "delete") as effects:
                self._session.delete(layout, key)
            self._note(access, current, key, effects, gone=True)
        elif None in key.values():
            raise ToolError(f"A row of {access.name} has no key, so it could not be restored.")

    def _cascading(self, link: Link, row: Row, target: str) -> Access:
        refusal = f"Rows of {link.child[1]} refer to {target}"
        needed = {"CASCADE": "delete", "SET NULL": "update"}.get(link.on_delete)
        if needed is None:
            raise ToolError(f"{refusal}. They must be deleted or changed first.")
        for child in self._declarations(link.child):
            may = needed in child.allowed and (needed == "delete" or {*link.nulled} <= {*child.writable})
            if (may or not self._limited) and child.layout.key and child.owns(row):
                child.check_key()
                return child
        raise ToolError(f"{refusal}. Deleting it would {needed} them, which you may not do.")

    def _declarations(self, place: Place) -> Iterator[Access]:
        """Yield each declaration of a table, which may have several names."""
        for name in self._tables:
            if (layout := self._session.layout(tuple(name.split(".", 1)))) and layout.place == place:
                yield self._access(name)

    def _check_references(self, access: Access, before: Row | None, after: Row, assigned: tuple[str, ...]) -> None:
        """Refuse a reference to a row that is missing or another caller's, in words that do not tell which."""
        chosen = [name for name in assigned if before is None or before[name] != after[name]]
        is_missing = self._session.missing_parent(access.layout, after, assigned if before else after)
        if is_missing or self._refers_to_another_caller(access, after, chosen):
            raise ToolError("Nothing was changed: a row would refer to one that does not exist.")

    def _refers_to_another_caller(self, access: Access, row: Row, names: list[str]) -> bool:
        for link in self._session.links(access.layout):
            wanted = {to: row.get(name) for name, to in link.pairs.items()}
            if link.child != access.layout.place or None in wanted.values() or not link.pairs.keys() & names:
                continue
            if link.pairs.keys() <= access.filter.keys():  # The table's own filter says what it may refer to.
                continue
            parents = list(self._declarations(link.parent))
            if parents and not any(parent.owns_match(wanted) for parent in parents):
                return True
        return False

    def _note(
        self,
        access: Access,
        before: Row | None,
        key: Row,
        effects: list[triggers.Effect],
        assigned: tuple[str, ...] = (),
        *,
        gone: bool = False,
    ) -> Row | None:
        after = self._session.fetch(access.layout, key)
        if (after is None) != gone:
            raise ToolError(f"A row of {access.name} has no key, or a trigger overruled the write.")
        if after and not access.owns(after):
            raise ToolError(f"The row would be outside the rows of {access.name} that you may use.")
        if after and self._limited:
            self._check_references(access, before, after, assigned)
        likenesses = likeness.of_change(self._session, access.layout, before, after)
        self._touched.append(Touched(access, before, after, assigned, effects, likenesses))
        if len(self._touched) > self._most:
            raise ToolError(f"One call may change at most {self._most} rows, cascades included.")
        return after


def _equal(access: Access, where: Mapping[str, Any]) -> Conditions:
    access.check(where, access.layout.columns, "use")
    return lambda source: access.conditions(source, where)


def _bound(access: Access, values: Mapping[str, Any]) -> Row:
    access.check(values, access.layout.columns, "set")
    return {name: access.layout.columns[name].bound(value) for name, value in values.items()}


def _plain(access: Access, row: Row) -> Row:
    return {name: access.layout.columns[name].shown(value) for name, value in row.items()}
