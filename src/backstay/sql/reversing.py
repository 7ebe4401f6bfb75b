"""Reversing row changes. A plan makes its changes for real and rolls them back, so the database itself judges them."""

import asyncio
import contextlib
import json
from collections.abc import Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from backstay.core.change import Change
from backstay.core.errors import DefinitionError, ToolError
from backstay.sql import receipts
from backstay.sql.database import Database, DatabaseTool
from backstay.sql.session import Session, problem, session
from backstay.sql.table import Access
from backstay.sql.values import Row, restored
from backstay.undo.reverser import Obstacle, Origin, Reversal, Wanted

Answer = Reversal | Obstacle
Accesses = dict[tuple[str, str], Access]  # by action and table, for one transaction
_FAILURES = (sa.exc.StatementError, DefinitionError, ToolError)


class RowReverser:
    def hold(self, changes: Sequence[Change]) -> contextlib.AbstractAsyncContextManager[object]:
        """Nothing is held in between: `apply` locks each row, and checks it again."""
        return contextlib.nullcontext()

    async def plan(self, wanted: Sequence[Wanted], *, diffs: bool) -> list[Answer]:
        answers: dict[int, Answer] = {}
        groups: dict[Any, tuple[sa.Engine, float, dict[int, Wanted]]] = {}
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


def _plan(engine: sa.Engine, timeout: float, wanted: list[Wanted], diffs: bool) -> list[Answer]:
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


def _try(opened: Session, accesses: Accesses, wanted: Wanted, diffs: bool) -> Answer:
    change = wanted.change
    try:
        with opened.savepoint():
            access, row = _look(opened, accesses, wanted.origin, change)
            back = _way_back(access, row, change, wanted.forced)
            if not isinstance(back, Change):
                return back
            if obstacle := _blocked(opened, access, row, back, wanted.forced):
                return obstacle
            made = _make(opened, access, back)
            return Reversal(back, access.diff(change.target, row, made) if diffs else "")
    except _FAILURES as error:
        return _obstacle(error)


def _apply(engine: sa.Engine, timeout: float, key: str, origin: Origin, changes: Sequence[Change]) -> Obstacle | None:
    committing, accesses = False, Accesses()
    try:
        _pruned_until(engine, timeout, changes[0])
        with session(engine, timeout, writes=True) as opened:
            if not receipts.claim(opened, f"undo:{key}")[1]:
                return None
            for change in changes:
                access, row = _look(opened, accesses, origin, change)
                if (row is None) != (change.before is None) or _differing(access, row, change.before, change.after):
                    return Obstacle(f"{change.target} changed just now, so this action was left whole.")
                if obstacle := _blocked(opened, access, row, change, forced=True):
                    return obstacle
                _make(opened, access, change)
            committing = opened.keep = True
    except _FAILURES as error:
        if committing and getattr(error, "connection_invalidated", False):  # its receipt says whether it committed
            return _apply(engine, timeout, key, origin, changes)
        return _obstacle(error)
    return None


def _look(opened: Session, accesses: Accesses, origin: Origin, change: Change) -> tuple[Access, Row | None]:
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
        where = {name: value for name, value in change.where.items() if name not in ("receipt", "diff")}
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


def _blocked(opened: Session, access: Access, row: Row | None, change: Change, forced: bool) -> Obstacle | None:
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


def _make(opened: Session, access: Access, change: Change) -> Row | None:
    layout, key = access.layout, change.where["key"]
    values = {name: restored(value) for name, value in (change.after or {}).items()}
    if change.after is None:
        opened.delete(layout, key)
    elif change.before is None:
        opened.insert(layout, values, restoring=True)
    else:
        opened.update(layout, key, values)
    row = opened.fetch(layout, key)
    if (row is None) != (change.after is None) or _differing(access, row, change.after, {}):
        raise ToolError("A trigger overrules putting it back. If that concerns a column, declare it as volatile.")
    return row
