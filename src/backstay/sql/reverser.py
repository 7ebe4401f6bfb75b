"""Reverses changes to rows. A plan makes its changes for real and rolls them back, so the database checks them."""

import asyncio
import contextlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from backstay.core.change import Change
from backstay.core.errors import DefinitionError, ToolError
from backstay.sql import likeness, receipts, triggers
from backstay.sql.database import Database, DatabaseTool
from backstay.sql.session import RowSession, problem, session
from backstay.sql.table import TableAccess
from backstay.sql.values import Row, restored
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest

Answer = Reversal | Obstacle
Accesses = dict[tuple[str, str], TableAccess]  # By action and table, for one transaction.
# What a change's `where` says about that one write, and not about its place.
_WRITE_FACTS = ("receipt", "diff", "likenesses", "effects")
_MAX_SHOWN = 200
_FAILURES = (sa.exc.StatementError, DefinitionError, ToolError)


class _Location(NamedTuple):
    engine: sa.Engine
    timeout: float


class RowReverser:
    """The `Reverser` of the kind "row"."""

    def hold(self, changes: Sequence[Change]) -> contextlib.AbstractAsyncContextManager[object]:
        """Hold nothing between `plan` and `apply`, because `apply` locks each row and checks it again."""
        return contextlib.nullcontext()

    async def plan(self, wanted: Sequence[ReversalRequest], *, diffs: bool) -> list[Answer]:
        """Plan the changes of each database together, in one transaction that is rolled back."""
        answers: dict[int, Answer] = {}
        groups: dict[tuple[sa.URL, str], tuple[_Location, list[int]]] = {}
        for index, request in enumerate(wanted):
            found = await _locate(request.origin, request.change)
            if isinstance(found, Obstacle):
                answers[index] = found
            else:
                _, indexes = groups.setdefault((found.engine.url, request.change.where["identity"]), (found, []))
                indexes.append(index)
        for location, indexes in groups.values():
            requests = [wanted[index] for index in indexes]
            planned = await asyncio.to_thread(_plan, location.engine, location.timeout, requests, diffs)
            answers.update(zip(indexes, planned, strict=True))
        return [answers[index] for index in range(len(wanted))]

    async def apply(self, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
        """Make all the changes or none, as the action did."""
        if not changes:
            return []
        found = await _locate(origin, changes[0])
        if isinstance(found, Obstacle):
            return [found] * len(changes)
        outcome = await asyncio.to_thread(_apply, found.engine, found.timeout, key, origin, changes)
        return [outcome] * len(changes)


def _database(origin: Origin) -> Database:
    assert isinstance(origin.tool, DatabaseTool)
    return origin.tool.database


async def _locate(origin: Origin, change: Change) -> _Location | Obstacle:
    name = change.where["database"]
    if not isinstance(origin.tool, DatabaseTool):
        return Obstacle(
            f"This process does not know the database {name!r}. Load the app that defines it.", forceable=False
        )
    database = origin.tool.database
    try:
        engine = database._resolve_engine(await origin.provide(database._resource) if database._resource else None)
    except Exception as error:  # A provider may raise anything, and its message may hold a URL.
        why = f"The engine of database {name!r} could not be provided ({type(error).__name__})."
        return Obstacle(f"{why} Load the app with its resources.", forceable=False)
    return _Location(engine, database._timeout)


def _obstacle(error: Exception) -> Obstacle:
    if isinstance(error, sa.exc.StatementError):
        return Obstacle(f"It cannot be put back: {problem(error)}.", forceable=False)
    return Obstacle(str(error), forceable=False)


def _pruned_until(engine: sa.Engine, timeout: float, change: Change) -> int:
    """Return the time up to which receipts were pruned. Raise if this is not the database that was changed.

    In another database, or without its receipts, a write would seem not to have happened.
    """
    identity = receipts.identity(engine, timeout)
    if not identity or identity.attempt != change.where["identity"]:
        raise DefinitionError(
            f"The database {change.where['database']!r} is not the one that was changed, or backstay_receipts was "
            "emptied. Point the app at the right one."
        )
    return identity.at


def _plan(engine: sa.Engine, timeout: float, wanted: list[ReversalRequest], diffs: bool) -> list[Answer]:
    answers: list[Answer] = []
    seen: set[str] = set()
    attempts: dict[str, str] = {}
    accesses: Accesses = {}
    try:
        pruned = _pruned_until(engine, timeout, wanted[0].change)
        with session(engine, timeout, writes=True) as opened:
            opened.check_deferred()
            for each in wanted:
                receipt = each.change.where.get("receipt")
                if receipt and receipt["id"] not in attempts:  # One receipt covers all the rows of its write.
                    attempts[receipt["id"]] = receipts.claim(opened, receipt["id"])[0].attempt
                committed = not receipt or attempts[receipt["id"]] == receipt["attempt"]
                unknown = not committed and receipt["at"] <= pruned
                step = json.dumps(receipt, sort_keys=True)
                if unknown and not each.forced:
                    answers.append(Obstacle("Its receipt was pruned, so nothing shows that the write happened."))
                elif not (committed or unknown) or (receipt and step in seen):  # A repeat saves the same changes.
                    answers.append(Reversal(None))
                else:
                    seen.add(step)
                    answers.append(_plan_change(opened, accesses, each, diffs))
    except _FAILURES as error:
        return [_obstacle(error)] * len(wanted)
    return answers


def _plan_change(opened: RowSession, accesses: Accesses, wanted: ReversalRequest, diffs: bool) -> Answer:
    change = wanted.change
    try:
        with opened.savepoint():
            access, row = _read_row(opened, accesses, wanted.origin, change)
            return _try_reversal(opened, access, row, wanted, diffs)
    except _TrialRefused as refused:
        return _with_sides(refused.obstacle, access, row, change)
    except _FAILURES as error:
        return _obstacle(error)


class _TrialRefused(Exception):
    """Carries an obstacle out of a savepoint, which rolls back what `_try_reversal` has done so far."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def _try_reversal(
    opened: RowSession, access: TableAccess, row: Row | None, wanted: ReversalRequest, diffs: bool
) -> Reversal:
    """Reverse one change in the open transaction, and return that reversal. Raise `_TrialRefused` if it cannot be."""
    change = wanted.change
    caveats = []
    if earlier := change.where.get("effects"):
        caveats.append(f"A trigger also {triggers.described(earlier, past=True)}, which was not recorded.")
    reversal = _reversing_change(access, row, change, wanted.forced)
    if isinstance(reversal, Obstacle):
        raise _TrialRefused(reversal)
    if isinstance(reversal, Reversal):
        return msgspec.structs.replace(reversal, caveats=tuple(caveats))
    if obstacle := _foreign_key_obstacle(opened, access, row, reversal, wanted.forced):
        raise _TrialRefused(obstacle)
    if not wanted.forced and (obstacle := _reused_key(opened, access, row, wanted)):
        raise _TrialRefused(obstacle)
    written, effects = _write_row(opened, access, reversal)
    if _harmful(effects) and not wanted.forced:
        raise _TrialRefused(Obstacle(f"A trigger would {triggers.described(_harmful(effects))}."))
    facts: dict[str, Any] = {"likenesses": likeness.of_change(opened, access.layout, row, written)}
    if effects:
        facts["effects"] = effects
        caveats.append(f"Putting it back makes a trigger {triggers.described(effects)}.")
    reversal = msgspec.structs.replace(reversal, where=reversal.where | facts)
    return Reversal(reversal, access.diff(change.target, row, written) if diffs else "", tuple(caveats))


def _harmful(effects: list[triggers.Effect]) -> list[triggers.Effect]:
    """Return the effects that can overwrite someone's work. A new row, as in an audit log, cannot."""
    return [each for each in effects if each[0] != "insert"]


def _reused_key(opened: RowSession, access: TableAccess, row: Row | None, wanted: ReversalRequest) -> Obstacle | None:
    """Return an obstacle if the row, or one that it would refer to, may be a new one under an old key."""
    known = wanted.change.where.get("likenesses", {})
    if row and "row" in known and likeness.is_in_doubt(opened, access.layout, row, known["row"], access.volatile):
        return Obstacle("Its other columns have changed since, so it may be a new row that has taken the key.")
    for each in known.get("parents", ()):
        schema, name = each["place"]
        tables = _database(wanted.origin)._tables
        declared = tables.get(f"{schema}.{name}") or tables.get(name)
        layout = opened.layout((schema, name))
        if layout is None or not each["key"].keys() <= layout.columns.keys():
            continue
        parent = opened.peek(layout, each["key"])
        if parent and likeness.is_in_doubt(opened, layout, parent, each, declared._volatile if declared else ()):
            return Obstacle(f"The row of {name} that it would refer to may be a new one that has taken the key.")
    return None


def _with_sides(obstacle: Obstacle, access: TableAccess, row: Row | None, change: Change) -> Obstacle:
    """Return the obstacle with what is there now, and what forcing would put there, without hidden columns."""

    def text(side: Row | None) -> str:
        if side is None:
            return "no row"
        values = access.shown(side).items()
        return ", ".join(f"{name} = {json.dumps(value, ensure_ascii=False)[:_MAX_SHOWN]}" for name, value in values)

    forced = None if change.before is None else {**(row or {}), **change.before}
    diff = access.diff(change.target, row, forced)
    return msgspec.structs.replace(obstacle, now=text(row), would_be=text(forced), diff=diff)


def _apply(engine: sa.Engine, timeout: float, key: str, origin: Origin, changes: Sequence[Change]) -> Obstacle | None:
    """Make the changes in one transaction with a receipt. Return what kept them from being made, or None."""
    committing = False
    accesses: Accesses = {}
    try:
        _pruned_until(engine, timeout, changes[0])
        with session(engine, timeout, writes=True) as opened:
            if not receipts.claim(opened, f"undo:{key}")[1]:
                return None
            opened.check_deferred()  # As in the plan, so that deferred triggers are seen too.
            for change in changes:
                access, row = _read_row(opened, accesses, origin, change)
                if (row is None) != (change.before is None) or _differing(access, row, change.before, change.after):
                    return Obstacle(f"{change.target} changed just now, so this action was left whole.")
                if obstacle := _foreign_key_obstacle(opened, access, row, change, forced=True):
                    return obstacle
                known = change.where.get("likenesses", {}).get("row")
                if row and known and likeness.is_in_doubt(opened, access.layout, row, known, access.volatile):
                    return Obstacle(f"{change.target} changed just now, so this action was left whole.")
                _, effects = _write_row(opened, access, change)
                if unplanned := [each for each in _harmful(effects) if each not in change.where.get("effects", ())]:
                    return Obstacle(f"A trigger would {triggers.described(unplanned)}, so this action was left whole.")
            opened.should_commit = True
            committing = True
    except _FAILURES as error:
        if committing and getattr(error, "connection_invalidated", False):  # Its receipt says whether it committed.
            return _apply(engine, timeout, key, origin, changes)
        return _obstacle(error)
    return None


def _read_row(opened: RowSession, accesses: Accesses, origin: Origin, change: Change) -> tuple[TableAccess, Row | None]:
    """Return a change's table, and its row as it is now. The row is locked."""
    where = change.where
    tables = _database(origin)._tables
    if where["table"] not in tables:
        raise DefinitionError(f"The table {where['table']!r} is no longer declared. Declare it again.")
    if where["zone"] != opened.zone:  # Times with zones must be written as they were then, to compare equal.
        opened.run("SELECT set_config('TimeZone', :zone, true)", zone=where["zone"])
        opened.zone = None
    use = (origin.action, where["table"])
    if use not in accesses:
        accesses[use] = TableAccess(tables[where["table"]], opened, origin.context)
    access = accesses[use]
    needed = {*(change.before or ()), *(change.after or ())}
    if needed - {*access.layout.columns} or {*where["key"]} != {*access.layout.key}:
        raise DefinitionError(f"The table {access.name!r} has lost a column or changed its key since.")
    row = opened.fetch(access.layout, where["key"])
    if row and not access.owns(row):
        raise ToolError("The row is no longer among those of the run's caller.")
    return access, row


def _differing(access: TableAccess, row: Row | None, expected: Row | None, other: Row | None) -> list[str]:
    """Return the columns in which a row is not as expected.

    For an update, which has an `other` side, only its own columns count. For an insert or a delete, all do.
    """
    if row is None or expected is None:
        return []
    names = expected if other is not None else _stored_columns(access, row)
    return [name for name in names if row[name] != expected.get(name) and name not in access.volatile]


def _stored_columns(access: TableAccess, row: Row) -> Row:
    return {name: value for name, value in row.items() if not access.layout.columns[name].computed}


def _reversing_change(access: TableAccess, row: Row | None, change: Change, forced: bool) -> Change | Answer:
    """Return the change that restores a row, or else the answer: that nothing needs doing, or an obstacle."""

    def change_between(before: Row | None, after: Row | None) -> Change:
        where = {name: value for name, value in change.where.items() if name not in _WRITE_FACTS}
        return msgspec.structs.replace(change, before=before, after=after, where=where)

    before, after = change.before, change.after
    if row is None:
        if before is None:
            return Reversal(None)
        return (
            change_between(None, before)
            if after is None
            else Obstacle("The row has been deleted since.", forceable=False)
        )
    to_restore = [name for name, value in (before or {}).items() if row[name] != value]
    if before is not None and not to_restore:
        return Reversal(None)
    if after is None and not forced:
        same = not _differing(access, row, before, None)
        return Reversal(None) if same else Obstacle("Another row has taken its key since.")
    changed = [name for name in _differing(access, row, after, before) if before is None or name in to_restore]
    if changed and not forced:
        named = dict.fromkeys(name if name in access.readable else "a hidden column" for name in changed)
        return Obstacle(f"Someone has changed {', '.join(named)} since.")
    if before is None:
        return change_between(_stored_columns(access, row), None)
    return change_between({name: row[name] for name in to_restore}, {name: before[name] for name in to_restore})


def _foreign_key_obstacle(
    opened: RowSession, access: TableAccess, row: Row | None, change: Change, forced: bool
) -> Obstacle | None:
    """Return an obstacle if the change would break a reference to this row or from it.

    The database would let a delete cascade, and with its foreign keys off would let it leave orphans.
    """
    layout, after = access.layout, change.after
    for foreign_key in opened.foreign_keys(layout):
        if (
            row
            and foreign_key.parent == layout.full_name
            and (after is None or after.keys() & foreign_key.pairs.values())
        ):
            if foreign_key.may_hide_rows and (after or foreign_key.on_delete not in ("RESTRICT", "NO ACTION")):
                return Obstacle(
                    f"Row security may hide rows of {foreign_key.child[1]} that refer to it.", forceable=False
                )
            if opened.child(layout, row, foreign_key):
                return Obstacle(
                    f"Rows of {foreign_key.child[1]} now refer to it. Delete or change them first.", forceable=False
                )
    parent = opened.missing_parent(layout, {**(row or {}), **after}, after) if after else None
    if parent and (opened.enforces_foreign_keys or not forced):
        return Obstacle(
            f"It would refer to a row of {parent} that is gone.", forceable=not opened.enforces_foreign_keys
        )
    return None


def _write_row(opened: RowSession, access: TableAccess, change: Change) -> tuple[Row | None, list[triggers.Effect]]:
    """Return the row as the change leaves it, and what triggers did to other rows."""
    layout, key = access.layout, change.where["key"]
    values = {name: restored(value) for name, value in (change.after or {}).items()}
    if change.after is None:
        verb = "delete"
    elif change.before is None:
        verb = "insert"
    else:
        verb = "update"
    with triggers.watching(opened, layout, verb) as effects:
        if verb == "delete":
            opened.delete(layout, key)
        elif verb == "insert":
            opened.insert(layout, values, restoring=True)
        else:
            opened.update(layout, key, values)
    row = opened.fetch(layout, key)
    if (row is None) != (change.after is None) or _differing(access, row, change.after, {}):
        raise ToolError("A trigger overrules putting it back. If that concerns a column, declare it as volatile.")
    return row, effects
