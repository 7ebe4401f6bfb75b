"""What a model may do with a table: as declared, and as it stands for one caller in one transaction."""

import functools
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, TypeAlias, get_args

import sqlalchemy as sa

from backstay.core.caller import ToolContext
from backstay.core.errors import DefinitionError, ToolError
from backstay.core.log import log
from backstay.core.names import nearest
from backstay.core.signature import is_async
from backstay.loop.invocation import describe
from backstay.sql.session import RowSession, keyed, parameter
from backstay.sql.values import Row, shortened

Operation: TypeAlias = Literal["query", "insert", "update", "delete"]
RowFilter: TypeAlias = Mapping[str, Any] | Literal[True]


class Table:
    """A table or view that the tools may use. By default every column and row can be read, and none written.

    Args:
        name: As in the database. On PostgreSQL it may be "schema.table".
        read: The columns that the model may see and filter on, if not all.
        hide: Columns to take out of those.
        write: The columns that the model may set, or True for all that it may see.
        allow: The operations. The default is "query", and "insert" and "update" if there is a column to write.
        where: The caller's rows: a dict from columns to a value, a list of values or a `select` of them, or a function
            of the `ToolContext` that returns one. True stands for all rows. Anything else refuses the call.
        volatile: Columns such as `updated_at`, whose changes are no conflict for undo.
        description: What the model is told about it.
    """

    def __init__(
        self,
        name: str,
        *,
        read: Iterable[str] | None = None,
        hide: Iterable[str] = (),
        write: Iterable[str] | bool = False,
        allow: Iterable[Operation] | None = None,
        where: RowFilter | Callable[[ToolContext], RowFilter | None] = True,
        volatile: Iterable[str] = (),
        description: str = "",
    ) -> None:
        if not isinstance(name, str) or not name or not name.isprintable():
            raise DefinitionError(f"{name!r:.80} is no table's name. Give a string, as in Table('orders').")
        self.name = name
        self.description = description
        self._where = where
        label = f"Table {name!r}"
        self._read = None if read is None else _names(f"{label}: read", read)
        self._hide = _names(f"{label}: hide", hide)
        self._volatile = _names(f"{label}: volatile", volatile)
        self._write = None if write is True else _names(f"{label}: write", write or ())
        usual = ("query",) if self._write == () else ("query", "insert", "update")
        self._allow = operations(f"{label}: allow", usual if allow is None else allow)
        if self._write == () and {"insert", "update"} & {*self._allow}:
            raise DefinitionError(f"{label} allows writes, but no column to write. Give write=[...] or write=True.")
        if is_async(where) or not (where is True or callable(where) or (isinstance(where, Mapping) and where)):
            raise DefinitionError(
                f"{label}: where must be a dict or a plain function, as in lambda ctx: {{'owner': ctx.caller.id}}."
            )


def _names(label: str, given: object) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise DefinitionError(f"{label} must be a list of names, not {given!r:.80}.")
    return names


def operations(label: str, given: object) -> tuple[str, ...]:
    """Check an option that lists operations, and return it as a tuple."""
    names = _names(label, given)
    if unknown := [name for name in names if name not in get_args(Operation)]:
        raise DefinitionError(f"{label} has {unknown[0]!r}. Choose from {', '.join(get_args(Operation))}.")
    return names


class TableAccess:
    """A `Table` for one caller in one transaction, checked against the database."""

    def __init__(self, table: Table, session: RowSession, context: ToolContext) -> None:
        self.name = table.name
        self.allowed = table._allow
        self.volatile = table._volatile
        self._table = table
        self._session = session
        self._context = context
        self._lookups: dict[tuple[str, ...], sa.Select[Any]] = {}
        if (layout := session.layout(tuple(table.name.split(".", 1)))) is None:
            raise DefinitionError(f"The database has no table {self.name!r}. Create it, or correct the declaration.")
        self.layout = layout
        filtered = table._where if isinstance(table._where, Mapping) else ()
        self._check_columns([*(table._read or ()), *table._hide, *(table._write or ()), *self.volatile, *filtered])
        self.readable = [
            n for n in layout.columns if (table._read is None or n in table._read) and n not in table._hide
        ]
        settable = [name for name in self.readable if not layout.columns[name].computed]
        self.writable = settable if table._write is None else list(table._write)
        if wrong := [name for name in self.writable if name not in settable]:
            raise DefinitionError(f"Table {self.name!r}: {wrong[0]!r} is hidden or generated. Take it out of write.")
        if not self.readable:
            raise DefinitionError(f"Table {self.name!r} has no column to read. Correct read or hide.")
        if {*self.allowed} - {"query"}:
            self.check_key()

    def check_key(self) -> None:
        """Raise `DefinitionError` unless the table has a visible primary key, which writing needs."""
        if not self.layout.key or {*self.layout.key} - {*self.readable}:
            raise DefinitionError(
                f"Table {self.name!r} can be written only if it has a primary key that is not hidden, and no "
                "table inherits from it, since that key names its rows. Add one, or allow only 'query'."
            )

    def _check_columns(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.layout.columns:
                raise DefinitionError(f"Table {self.name!r} has no column {name!r}. Correct its declaration.")

    def check(self, names: Iterable[str], known: Collection[str], verb: str) -> None:
        """Raise `ToolError` for a name that is not known. A hidden column gets the same error as a missing one."""
        for name in names:
            if name not in known:
                hint = f"{nearest(name, known)} The columns are: {', '.join(known)}."
                raise ToolError(f"{self.name} has no column {name[:100]!r} that you may {verb}.{hint}")

    @functools.cached_property
    def filter(self) -> Mapping[str, Any]:
        """The column values that select the caller's rows. It is empty if all rows are theirs."""
        where = self._table._where
        try:
            found = where(self._context) if callable(where) else where
        except Exception as error:
            log.error("The row filter of %s failed: %s", self.name, describe(error))
            found = None
        if found is True:
            return {}
        # A caller without a tenant or an id must not get the rows that have none.
        if not (isinstance(found, Mapping) and found) or any(v is None or v == "" for v in _scalars(found).values()):
            raise ToolError(f"The rows of {self.name} are not available to this caller.")
        self._check_columns(found)
        return found

    @property
    def fixed(self) -> dict[str, Any]:
        """The values that every row of this caller has."""
        return _scalars(self.filter)

    def conditions(self, source: Any, wanted: Mapping[str, Any]) -> list[sa.ColumnElement[bool]]:
        """Return the SQL conditions for a mapping from columns to a value, a list of values or a `select`."""

        def condition(name: str, value: Any) -> Any:
            bound = self.layout.columns[name].bound
            column = source.c[name]
            if isinstance(value, _MANY):
                return column.in_(value if isinstance(value, sa.SelectBase) else [parameter(bound(v)) for v in value])
            return column.is_(None) if value is None else column == parameter(bound(value))

        return [condition(name, value) for name, value in wanted.items()]

    def select(self, source: Any) -> sa.Select[Any]:
        """Return a query for the caller's rows, with no columns yet."""
        return sa.select().select_from(source).where(*self.conditions(source, self.filter))

    def owns(self, row: Row) -> bool:
        """Return whether a row is among the caller's."""
        return self.owns_match(self.layout.key_of(row))

    def owns_match(self, values: Row) -> bool:
        """Return whether the filter lets through the row that has these unique values."""
        if not self.filter:
            return True
        names = tuple(values)
        if names not in self._lookups:
            source = self.layout.source()
            parameters = keyed(dict.fromkeys(names))
            same = (
                source.c[name] == sa.bindparam(parameter_name)
                for name, parameter_name in zip(names, parameters, strict=True)
            )
            self._lookups[names] = self.select(source).where(*same).add_columns(sa.literal_column("1"))
        return bool(self._session.connection.execute(self._lookups[names], keyed(values)).first())

    def target(self, row: Row) -> str:
        return self.layout.target(self.name, row)

    def shown(self, row: Row) -> Row:
        """Return a row as the model sees it: its readable columns, with long values shortened."""
        return {name: shortened(self.layout.columns[name].shown(row[name])) for name in self.readable if name in row}

    def diff(self, target: str, before: Row | None, after: Row | None) -> str:
        """Return a unified diff with a line for each visible column.

        JSON's quoting keeps a value from posing as further lines.
        """
        old, new = before or {}, after or {}
        lines = [f"--- {target if before else '/dev/null'}", f"+++ {target if after else '/dev/null'}"]
        for name in self.readable:
            sides = [(" ", old)] if before and after and old.get(name) == new.get(name) else [("-", old), ("+", new)]
            for sign, row in sides:
                if name in row:
                    text = json.dumps(self.shown({name: row[name]})[name], ensure_ascii=False)
                    lines.append(f"{sign}{name}: {text if text.isprintable() else json.dumps(json.loads(text))}")
        return "\n".join(lines) + "\n"


_MANY = (sa.SelectBase, list, tuple, set, frozenset)


def _scalars(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not isinstance(value, _MANY)}
