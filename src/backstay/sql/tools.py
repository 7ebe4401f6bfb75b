"""The tools that a model gets. Their docstrings are what it reads, and no SQL comes from it."""

import hashlib
import inspect
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias

import sqlalchemy as sa
from pydantic import BaseModel, Field

from backstay.core.errors import ToolError
from backstay.core.names import nearest
from backstay.sql import triggers
from backstay.sql.session import parameter
from backstay.sql.table import Table, TableAccess
from backstay.sql.transaction import Conditions, RowWrite, Transaction
from backstay.sql.values import Row

MAX_PAGE = 200_000
Scalar: TypeAlias = str | int | float | bool | None
_COMPARE = {"=": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_VALUES = (
    "Decimals, times, UUIDs and JSON are strings, as SQL would write them. So are arrays ({1,2}) and bytes (\\x00ff). "
    'null is SQL NULL, and the string "null" in a JSON column is JSON null.'
)


class Condition(BaseModel, extra="forbid"):
    column: str
    op: Literal["=", "!=", "<", "<=", ">", ">=", "in", "contains", "starts_with"] = "="
    value: Scalar | Annotated[list[Scalar], Field(max_length=500)] = Field(
        description="A list for in. With = and != it may be null. contains and starts_with ignore case."
    )


class Cell(BaseModel, extra="forbid"):
    column: str
    value: Scalar


class Order(BaseModel, extra="forbid"):
    column: str
    descending: bool = False


Where: TypeAlias = Annotated[Sequence[Condition], Field(max_length=20, description="All of these must hold.")]
AtMost: TypeAlias = Annotated[int, Field(ge=1, description="If more rows match, nothing is changed.")]


def describe(tx: Transaction, table: str | None = None) -> dict[str, Any]:
    """Show the columns of one table, or of all, and what you may do with them."""

    def about(access: TableAccess) -> dict[str, Any]:
        def column(name: str) -> str:
            facts = access.layout.columns[name]
            notes = {
                "primary key": name in access.layout.key,
                "not null": not facts.nullable,
                "has a default": facts.filled and not facts.computed,
                "writable": name in access.writable,
                f"one of {facts.choices}": bool(facts.choices),
            }
            return ", ".join([facts.type or "any", *(note for note, true in notes.items() if true)])

        found = {"allowed": access.allowed, "columns": {name: column(name) for name in access.readable}}
        return {"description": text, **found} if (text := tx._tables[access.name].description) else found

    names = _allowing("describe", tx._tables) if table is None else [table]
    return {"tables": {name: about(_access(tx, name, "describe")) for name in names}, "values": _VALUES}


def query(
    tx: Transaction,
    table: str,
    where: Where = (),
    columns: Sequence[str] = (),
    order_by: Annotated[Sequence[Order], Field(max_length=20)] = (),
    limit: Annotated[int, Field(ge=1)] = 50,
    offset: Annotated[int, Field(ge=0, le=10**9)] = 0,
    *,
    most: int,
) -> dict[str, Any]:
    """Read rows. If there are more, the result has the next_offset to ask for."""
    access = _access(tx, table, "query")
    limit = min(limit, most)
    access.check([*columns, *(order.column for order in order_by)], access.readable, "read")
    source = access.layout.source()
    ordered = [(source.c[o.column].desc() if o.descending else source.c[o.column].asc()).nulls_last() for o in order_by]
    ties = [source.c[name] for name in access.layout.key if name in access.readable]
    select = access.select(source).where(*_conditions(access, where)(source)).order_by(*ordered, *ties)
    found = tx._session.read(
        select.limit(limit + 1).offset(offset), source, [*dict.fromkeys(columns or access.readable)]
    )
    rows = []
    size = 0
    for row in found[:limit]:
        if size < MAX_PAGE:
            rows.append(access.shown(row))
            size += len(json.dumps(rows[-1], ensure_ascii=False))
    return {"rows": rows, "next_offset": offset + len(rows)} if len(found) > len(rows) else {"rows": rows}


def insert(tx: Transaction, table: str, rows: Annotated[list[list[Cell]], Field(min_length=1)]) -> str:
    """Add rows, all or none. Each is a list of columns with their values."""
    access = _access(tx, table, "insert")
    if len(rows) > tx._max_rows:
        raise ToolError(f"One call may add at most {tx._max_rows} rows.")
    for values in (_values(access, cells) for cells in rows):
        for name in access.writable:
            column = access.layout.columns[name]
            if not (column.nullable or column.filled or name in values or name in access.fixed):
                raise ToolError(f"Nothing was changed: {name} needs a value.")
        tx.insert(table, values)
    return _summary(tx._writes)


def update(tx: Transaction, table: str, where: Where, set: list[Cell], at_most: AtMost = 1) -> str:
    """Set columns in the rows that match."""
    access = _access(tx, table, "update")
    tx._update(access, _conditions(access, where), _values(access, set), min(at_most, tx._max_rows))
    return _summary(tx._writes)


def delete(tx: Transaction, table: str, where: Where, at_most: AtMost = 1) -> str:
    """Delete the rows that match, with the rows that depend on them."""
    access = _access(tx, table, "delete")
    tx._delete(access, _conditions(access, where), min(at_most, tx._max_rows))
    return _summary(tx._writes)


# Each key is an operation, and ends the name of its tool.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "describe": describe,
    "query": query,
    "insert": insert,
    "update": update,
    "delete": delete,
}


def offered(tables: Mapping[str, Table]) -> list[str]:
    """Return the operations that at least one of the tables allows."""
    return [operation for operation in FUNCTIONS if _allowing(operation, tables)]


def description(operation: str, tables: Mapping[str, Table]) -> str:
    """Return what the model is told about an operation's tool."""
    return f"{inspect.getdoc(FUNCTIONS[operation])} Tables: {', '.join(_allowing(operation, tables))}."


def preview(writes: Sequence[RowWrite]) -> str:
    """Return what an approver is shown of these writes: a diff for each row, and what triggers would do."""

    def diff(each: RowWrite) -> str:
        access, after = each.access, each.after
        if each.before is None and after and (generated := {*access.layout.key} - {*each.assigned}):
            unkeyed = {name: value for name, value in after.items() if name not in generated}
            return access.diff(f"{access.name}/(new)", None, unkeyed or after)  # The real write gets another key.
        return access.diff(access.target(each.row), each.before, after)

    effects = sorted({(verb, table) for each in writes for verb, table in each.effects})
    note = f"A trigger would also {triggers.described([list(each) for each in effects])}.\n" if effects else ""
    return "".join(map(diff, writes)) + note or "No row matches."


def digest(tx: Transaction) -> str:
    """Return a hash of the rows that a write matched, as the approver sees them, and of those it cascaded to."""
    matched = [
        (access.name, {name: row[name] for name in access.readable if name not in access.volatile})
        for access, row in tx._matched
    ]
    reached = sorted(each.access.layout.row_identity(each.before) for each in tx._writes if each.before)
    return hashlib.sha256(json.dumps([matched, reached]).encode()).hexdigest()[:32]


def _allowing(operation: str, tables: Mapping[str, Table]) -> list[str]:
    """Return the names of the tables that allow an operation. Any table that allows one can be described."""
    return [name for name, t in tables.items() if operation in t._allow or (t._allow and operation == "describe")]


def _access(tx: Transaction, table: str, operation: str) -> TableAccess:
    if table not in (known := _allowing(operation, tx._tables)):
        raise ToolError(f"You may not {operation} {table[:100]!r}.{nearest(table, known)} Tables: {', '.join(known)}.")
    tx._is_model_call = True
    return tx._access(table)


def _values(access: TableAccess, cells: Sequence[Cell]) -> Row:
    values = {cell.column: cell.value for cell in cells}
    access.check(values, access.writable, "write")
    if len(values) < len(cells):
        raise ToolError("A column is given twice. Give each once.")
    return {name: access.layout.columns[name].checked(value) for name, value in values.items()}


def _conditions(access: TableAccess, where: Sequence[Condition]) -> Conditions:
    access.check([each.column for each in where], access.readable, "read")

    def condition(source: Any, name: str, op: str, value: Any) -> Any:
        column = source.c[name]
        facts = access.layout.columns[name]
        if isinstance(value, list) != (op == "in") or (value is None and op not in ("=", "!=")):
            raise ToolError(
                f"The condition on {name} is wrong: in, and only in, takes a list; only = and != take null."
            )
        if op in ("contains", "starts_with"):
            text = sa.cast(column, sa.Text)
            return (text.icontains if op == "contains" else text.istartswith)(str(value), autoescape=True)
        if value is None:
            return column.is_(None) if op == "=" else column.is_not(None)
        values = [each for each in (value if op == "in" else [value]) if each is not None]
        sides = [column, *(parameter(facts.bound(each)) for each in values)]
        left, *right = map(sa.func.julianday, sides) if values and all(map(facts.is_time, values)) else sides
        if op == "in":
            return sa.or_(left.in_(right), column.is_(None)) if None in value else left.in_(right)
        return left.is_distinct_from(*right) if op == "!=" else _COMPARE[op](left, *right)

    return lambda source: [condition(source, each.column, each.op, each.value) for each in where]


def _summary(writes: Sequence[RowWrite]) -> str:
    done: dict[str, list[str]] = {}
    for each in writes:
        if each.before is None:
            verb = "Inserted"
        elif each.after is None:
            verb = "Deleted"
        else:
            verb = "Updated"
        done.setdefault(verb, []).append(each.access.target(each.row))
    return " ".join(f"{verb} {', '.join(targets)}." for verb, targets in done.items()) or "No row matches."
