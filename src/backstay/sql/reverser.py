"""Reversing row changes. A plan makes its changes for real and rolls them back, so the database itself judges them."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from backstay.core.change import Change
from backstay.core.errors import DefinitionError, ToolError
from backstay.sql import likeness, receipts, triggers
from backstay.sql.database import Database, DatabaseTool
from backstay.sql.session import RowSession, problem, session
from backstay.sql.table import Access
from backstay.sql.values import Row, restored
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest

Answer = Reversal | Obstacle
Accesses = dict[tuple[str, str], Access]  # by action and table, for one transaction
# What a change's `where` says about that one write, and not about its place.
_OWN_FACTS = ("receipt", "diff", "likenesses", "effects")
_SHOWN = 200
_FAILURES = (sa.exc.StatementError, DefinitionError, ToolError)


class RowReverser:
    def hold(self, changes: Sequence[Change]) -> contextlib.AbstractAsyncContextManager[object]:
        """Nothing is held in between: `apply` locks each row, and checks it again."""
        return contextlib.nullcontext()

    async def plan(self, wanted: Sequence[ReversalRequest], *, diffs: bool) -> list[Answer]:
        answers: dict[int, Answer] = {}
        groups: dict[Any, tuple[sa.Engine, float, dict[int, ReversalRequest]]] = {}
        for n, each in enumerate(wanted):
            found = await _locate(each.origin, each.change)
            if isinstance(found, Obstacle):
                answers[n] = found
            else:
                groups.setdefault((found[0].url, each.change.where["identity"]), (*found, {}))[2][n] = each
        for engine, timeout, group in groups.values():
            planned = await asyncio.to_thread(_plan, engine, timeout, list(group.values()), diffs)
            answers.update(zip(group, planned, strict=True))
        return [answers[n] for n in range(len(wanted))]

    async def apply(self, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
        """All or none, as the action was."""
        found = await _locate(origin, changes[0]) if changes else None
        outcome = await asyncio.to_thread(_apply, *found, key, origin, changes) if isinstance(found, tuple) else found
        return [outcome] * len(changes)


def _database(origin: Origin) -> Database:
    assert isinstance(origin.tool, DatabaseTool)
    return origin.tool.database


async def _locate(origin: Origin, change: Change) -> tuple[sa.Engine, float] | Obstacle:
    name = change.where["database"]
    if not isinstance(origin.tool, DatabaseTool):
        return Obstacle(f"This process does not know the database {name!r}. Load the app that defines it.", False)
    database = origin.tool.database
    try:
        engine = database._given(await origin.provide(database._resource) if database._resource else None)
    except Exception as error:  # a provider may raise anything, and its message may hold a URL
        why = f"The engine of database {name!r} could not be provided ({type(error).__name__})."
        return Obstacle(f"{why} Load the app with its resources.", False)
    return engine, database._timeout


def _obstacle(error: Exception) -> Obstacle:
    known = isinstance(error, sa.exc.StatementError) and f"It cannot be put back: {problem(error)}."
    return Obstacle(known or str(error), forceable=False)


def _pruned_until(engine: sa.Engine, timeout: float, change: Change) -> int:
    """In another database, or without its receipts, a write that has no receipt would seem not to have happened."""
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
                proof = each.change.where.get("receipt")
                if proof and proof["id"] not in attempts:  # once, as a receipt holds all the rows of its write
                    attempts[proof["id"]] = receipts.claim(opened, proof["id"])[0].attempt
                committed = not proof or attempts[proof["id"]] == proof["attempt"]
                unknown, step = not committed and proof["at"] <= pruned, json.dumps(proof, sort_keys=True)
                if unknown and not each.forced:
                    answers.append(Obstacle("Its receipt was pruned, so nothing shows that the write happened."))
                elif not (committed or unknown) or (proof and step in seen):  # a repeat saves the same changes
                    answers.append(Reversal(None))
                else:
                    seen.add(step)
                    answers.append(_try(opened, accesses, each, diffs))
    except _FAILURES as error:
        return [_obstacle(error)] * len(wanted)
    return answers


def _try(opened: RowSession, accesses: Accesses, wanted: ReversalRequest, diffs: bool) -> Answer:
    change = wanted.change
    try:
        with opened.savepoint():
            access, row = _look(opened, accesses, wanted.origin, change)
            return _rehearse(opened, access, row, wanted, diffs)
    except _Refused as refused:
        return _with_sides(refused.obstacle, access, row, change)
    except _FAILURES as error:
        return _obstacle(error)


class _Refused(Exception):
    """Takes back what a rehearsal has done so far."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def _rehearse(opened: RowSession, access: Access, row: Row | None, wanted: ReversalRequest, diffs: bool) -> Reversal:
    change, caveats = wanted.change, []
    if earlier := change.where.get("effects"):
        caveats.append(f"A trigger also {triggers.described(earlier, past=True)}, which was not recorded.")
    back = _way_back(access, row, change, wanted.forced)
    if isinstance(back, Obstacle):
        raise _Refused(back)
    if isinstance(back, Reversal):
        return dataclasses.replace(back, caveats=tuple(caveats))
    if obstacle := _blocked(opened, access, row, back, wanted.forced):
        raise _Refused(obstacle)
    if not wanted.forced and (obstacle := _stranger(opened, access, row, wanted)):
        raise _Refused(obstacle)
    made, effects = _make(opened, access, back)
    if _harmful(effects) and not wanted.forced:
        raise _Refused(Obstacle(f"A trigger would {triggers.described(_harmful(effects))}."))
    facts: dict[str, Any] = {"likenesses": likeness.of_change(opened, access.layout, row, made)}
    if effects:
        facts["effects"] = effects
        caveats.append(f"Putting it back makes a trigger {triggers.described(effects)}.")
    back = msgspec.structs.replace(back, where=back.where | facts)
    return Reversal(back, access.diff(change.target, row, made) if diffs else "", tuple(caveats))


def _harmful(effects: list[triggers.Effect]) -> list[triggers.Effect]:
    """A new row, as in an audit log, overwrites nobody's work."""
    return [each for each in effects if each[0] != "insert"]


def _stranger(opened: RowSession, access: Access, row: Row | None, wanted: ReversalRequest) -> Obstacle | None:
    """Return an obstacle if the row, or one that it would refer to, may be a new one under an old key."""
    known = wanted.change.where.get("likenesses", {})
    if row and "row" in known and likeness.is_in_doubt(opened, access.layout, row, known["row"], access.volatile):
        return Obstacle("Its other columns have changed since, so it may be a new row that has taken the key.")
    for each in known.get("parents", ()):
        schema, name = each["place"]
        tables = _database(wanted.origin)._tables
        declared = tables.get(f"{schema}.{name}") or tables.get(name)
        layout = opened.layout((schema, name))
        parent = layout and each["key"].keys() <= layout.columns.keys() and opened.peek(layout, each["key"])
        if (
            layout
            and parent
            and likeness.is_in_doubt(opened, layout, parent, each, declared._volatile if declared else ())
        ):
            return Obstacle(f"The row of {name} that it would refer to may be a new one that has taken the key.")
    return None


def _with_sides(obstacle: Obstacle, access: Access, row: Row | None, change: Change) -> Obstacle:
    """Say what is there now, and what forcing would put there. Hidden columns appear in neither."""

    def text(side: Row | None) -> str:
        if side is None:
            return "no row"
        values = access.shown(side).items()
        return ", ".join(f"{name} = {json.dumps(value, ensure_ascii=False)[:_SHOWN]}" for name, value in values)

    forced = None if change.before is None else {**(row or {}), **change.before}
    diff = access.diff(change.target, row, forced)
    return dataclasses.replace(obstacle, now=text(row), would_be=text(forced), diff=diff)


def _apply(engine: sa.Engine, timeout: float, key: str, origin: Origin, changes: Sequence[Change]) -> Obstacle | None:
    committing, accesses = False, Accesses()
    try:
        _pruned_until(engine, timeout, changes[0])
        with session(engine, timeout, writes=True) as opened:
            if not receipts.claim(opened, f"undo:{key}")[1]:
                return None
            opened.check_deferred()  # As in the plan, so that deferred triggers are seen too.
            for change in changes:
                access, row = _look(opened, accesses, origin, change)
                if (row is None) != (change.before is None) or _differing(access, row, change.before, change.after):
                    return Obstacle(f"{change.target} changed just now, so this action was left whole.")
                if obstacle := _blocked(opened, access, row, change, forced=True):
                    return obstacle
                known = change.where.get("likenesses", {}).get("row")
                if row and known and likeness.is_in_doubt(opened, access.layout, row, known, access.volatile):
                    return Obstacle(f"{change.target} changed just now, so this action was left whole.")
                _, effects = _make(opened, access, change)
                if unplanned := [each for each in _harmful(effects) if each not in change.where.get("effects", ())]:
                    return Obstacle(f"A trigger would {triggers.described(unplanned)}, so this action was left whole.")
            committing = opened.keep = True
    except _FAILURES as error:
        if committing and getattr(error, "connection_invalidated", False):  # its receipt says whether it committed
            return _apply(engine, timeout, key, origin, changes)
        return _obstacle(error)
    return None


def _look(opened: RowSession, accesses: Accesses, origin: Origin, change: Change) -> tuple[Access, Row | None]:
    """The table and the row as they are now."""
    where, tables = change.where, _database(origin)._tables
    if where["table"] not in tables:
        raise DefinitionError(f"The table {where['table']!r} is no longer declared. Declare it again.")
    if where["zone"] != opened.zone:  # times with zones must be written as they were then, to compare equal
        opened.run("SELECT set_config('TimeZone', :zone, true)", zone=where["zone"])
        opened.zone = None
    if not (access := accesses.get(use := (origin.action, where["table"]))):
        access = accesses[use] = Access(tables[where["table"]], opened, origin.context)
    needed = {*(change.before or ()), *(change.after or ())}
    if needed - {*access.layout.columns} or {*where["key"]} != {*access.layout.key}:
        raise DefinitionError(f"The table {access.name!r} has lost a column or changed its key since.")
    row = opened.fetch(access.layout, where["key"])
    if row and not access.owns(row):
        raise ToolError("The row is no longer among those of the run's caller.")
    return access, row


def _differing(access: Access, row: Row | None, expected: Row | None, other: Row | None) -> list[str]:
    """An update, which has an `other` side, concerns its own columns. An insert or a delete concerns all."""
    if row is None or expected is None:
        return []
    names = expected if other is not None else _own(access, row)
    return [name for name in names if row[name] != expected.get(name) and name not in access.volatile]


def _own(access: Access, row: Row) -> Row:
    return {name: value for name, value in row.items() if not access.layout.columns[name].computed}


def _way_back(access: Access, row: Row | None, change: Change, forced: bool) -> Change | Answer:
    def leading(before: Row | None, after: Row | None) -> Change:
        where = {name: value for name, value in change.where.items() if name not in _OWN_FACTS}
        return msgspec.structs.replace(change, before=before, after=after, where=where)

    before, after = change.before, change.after
    if row is None:
        if before is None:
            return Reversal(None)
        return leading(None, before) if after is None else Obstacle("The row has been deleted since.", False)
    away = [name for name, value in (before or {}).items() if row[name] != value]
    if before is not None and not away:
        return Reversal(None)
    if after is None and not forced:
        same = not _differing(access, row, before, None)
        return Reversal(None) if same else Obstacle("Another row has taken its key since.")
    changed = [name for name in _differing(access, row, after, before) if before is None or name in away]
    if changed and not forced:
        named = dict.fromkeys(name if name in access.readable else "a hidden column" for name in changed)
        return Obstacle(f"Someone has changed {', '.join(named)} since.")
    if before is None:
        return leading(_own(access, row), None)
    return leading({name: row[name] for name in away}, {name: before[name] for name in away})


def _blocked(opened: RowSession, access: Access, row: Row | None, change: Change, forced: bool) -> Obstacle | None:
    """The database would let a delete cascade, and with its foreign keys off would let it leave orphans."""
    layout, after = access.layout, change.after
    for link in opened.links(layout):
        if row and link.parent == layout.place and (after is None or after.keys() & link.pairs.values()):
            if link.blind and (after or link.on_delete not in ("RESTRICT", "NO ACTION")):
                return Obstacle(f"Row security may hide rows of {link.child[1]} that refer to it.", False)
            if opened.child(layout, row, link):
                return Obstacle(f"Rows of {link.child[1]} now refer to it. Delete or change them first.", False)
    parent = after and opened.missing_parent(layout, {**(row or {}), **after}, after)
    if parent and (opened.enforcing or not forced):
        return Obstacle(f"It would refer to a row of {parent} that is gone.", forceable=not opened.enforcing)
    return None


def _make(opened: RowSession, access: Access, change: Change) -> tuple[Row | None, list[triggers.Effect]]:
    """Return the row as the change leaves it, and what triggers did to other rows."""
    layout, key = access.layout, change.where["key"]
    values = {name: restored(value) for name, value in (change.after or {}).items()}
    verb = "delete" if change.after is None else "insert" if change.before is None else "update"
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
