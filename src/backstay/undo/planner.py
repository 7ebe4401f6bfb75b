"""Checks everything before anything changes: what an undo would reverse, leave, or run into."""

import contextlib
import dataclasses
import fnmatch
import hashlib
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from backstay.core.change import Change
from backstay.undo.action_log import COMPENSATED, ActionRecord
from backstay.undo.compensation import why_not
from backstay.undo.report import UndoItem, UndoReport, item
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest, Reverser, unattributed

Key: TypeAlias = tuple[str, int]
Places: TypeAlias = bool | Sequence[str]
_EMPTY = hashlib.sha256().hexdigest()


class ReverserSource(Protocol):
    def origin(self, deed: ActionRecord) -> Origin: ...
    def reverser(self, kind: str) -> Reverser: ...


@dataclass(frozen=True)
class UndoPlan:
    slots: tuple[Key, ...]
    forced: tuple[Key, ...]
    report: UndoReport


def names(places: Places, target: str) -> bool:
    """By its exact name, a glob, or a folder above it."""
    return not isinstance(places, bool) and any(
        target == each or target.startswith(each.rstrip("/") + "/") or fnmatch.fnmatchcase(target, each)
        for each in places
    )


async def plan(
    deeds: Sequence[ActionRecord], shop: ReverserSource, *, redo: bool, skip: Places, force: Places, diffs: bool
) -> UndoPlan:
    """True skips or forces only what is in conflict. Either changes what else is, so plan until nothing is new."""
    by_id = {deed.id: deed for deed in deeds}
    wanted, irreversible = _sort(deeds, shop, redo=redo, force=force)
    target = {key: by_id[key[0]].slots[key[1]].original.target for key in wanted}
    left = {name: "It is skipped." for name in target.values() if names(skip, name)}
    latest = {key: change for key in wanted if (change := by_id[key[0]].slots[key[1]].latest)}
    insisted = {key for key in wanted if force is True or names(force, target[key])}
    forced = {key for key in insisted if key in latest and latest[key].optional}
    doubted = {key: unattributed(change) for key, change in latest.items() if change.optional and key not in forced}
    while True:
        skipped = doubted | {key: left[target[key]] for key in wanted if target[key] in left}
        skipped |= _only_copies(latest, skipped, force)
        keys = [key for key in wanted if key not in skipped]
        async with holding(by_id, keys, shop):
            answers = await answer(by_id, keys, forced, shop, diffs=diffs)
        obstacles = {key: each for key, each in answers.items() if isinstance(each, Obstacle)}
        more = {key for key, each in obstacles.items() if each.forceable and key in insisted and key not in forced}
        forced |= more
        if not more and not (skip is True and obstacles):
            break
        left |= {} if more else {target[key]: each.reason for key, each in obstacles.items()}
    for key, each in answers.items():
        if isinstance(each, Reversal):
            irreversible += [item(by_id[key[0]], key[1], caveat) for caveat in each.caveats]
    report = UndoReport(
        tuple(
            item(by_id[key[0]], key[1], _remark(each, forced=key in forced), each.diff)
            for key, each in answers.items()
            if isinstance(each, Reversal)
        ),
        tuple(irreversible),
        tuple(item(by_id[key[0]], key[1], skipped[key]) for key in wanted if key in skipped),
        tuple(_conflict(by_id[key[0]], key[1], each) for key, each in obstacles.items()),
    )
    return UndoPlan(tuple(keys), tuple(key for key in keys if key in forced), report)


def _only_copies(changes: dict[Key, Change], skipped: dict[Key, str], force: Places) -> dict[Key, str]:
    """Return the files that must stay because an action moved them from a place that is left, each with its reason."""

    def contents(key: Key, side: Any) -> tuple[str, str] | None:
        is_file = changes[key].kind == "file" and side and side["kind"] == "file"
        return (key[0], side["hash"]) if is_file and side["hash"] != _EMPTY else None

    unrestored = {contents(key, changes[key].before): changes[key].target for key in skipped if key in changes}
    found = {}
    for key, change in changes.items() if unrestored else ():
        moved = contents(key, change.after)
        if moved and moved in unrestored and key not in skipped and not names(force, change.target):
            found[key] = f"It may be the only copy of what was in {unrestored[moved]}, which is left as it is."
    return found


def _conflict(deed: ActionRecord, index: int, obstacle: Obstacle) -> UndoItem:
    conflict = item(deed, index, obstacle.reason, obstacle.diff)
    return dataclasses.replace(conflict, now=obstacle.now, would_be=obstacle.would_be)


def _remark(reversal: Reversal, *, forced: bool) -> str:
    return "It was already so." if reversal.change is None else "It is forced." if forced else ""


def _sort(
    deeds: Sequence[ActionRecord], shop: ReverserSource, *, redo: bool, force: Places
) -> tuple[list[Key], list[UndoItem]]:
    """The changes to reverse, in order, and what cannot be."""
    wanted, irreversible = [], []
    for deed in deeds if redo else reversed(deeds):
        caveats = [*deed.caveats, *["It was cut off, and what it changed is not known."] * deed.unfinished]
        if deed.recorded and not redo and all(slot.original.kind != COMPENSATED for slot in deed.slots):
            tool = shop.origin(deed).tool
            caveats += ["It made no ctx.record, so its undo function is not called."] * bool(
                tool and tool.undo_function
            )
        irreversible += [UndoItem(deed.id, deed.started.tool, deed.started.tool, each) for each in caveats if not redo]
        for index, slot in list(enumerate(deed.slots))[:: 1 if redo else -1]:
            if slot.undone != redo:
                continue
            insisted = names(force, slot.original.target)
            outside = slot.original.kind == COMPENSATED
            if outside and (why := why_not(deed, slot, shop.origin(deed), redo=redo, insisted=insisted)):
                irreversible.append(item(deed, index, why))
            else:
                wanted.append((deed.id, index))
    return wanted, irreversible


async def answer(
    deeds: dict[str, ActionRecord], keys: Sequence[Key], forced: Iterable[Key], shop: ReverserSource, *, diffs: bool
) -> dict[Key, Reversal | Obstacle]:
    forced = set(forced)
    answers: dict[Key, Reversal | Obstacle] = dict.fromkeys(keys, Reversal(None))
    kinds: dict[str, dict[Key, ReversalRequest]] = {}
    for key in keys:
        deed = deeds[key[0]]
        if change := deed.slots[key[1]].latest:
            kinds.setdefault(change.kind, {})[key] = ReversalRequest(change, shop.origin(deed), key in forced)
    for kind, wanted in kinds.items():
        answers.update(zip(wanted, await shop.reverser(kind).plan(list(wanted.values()), diffs=diffs), strict=True))
    return answers


@contextlib.asynccontextmanager
async def holding(deeds: dict[str, ActionRecord], keys: Sequence[Key], shop: ReverserSource) -> AsyncIterator[None]:
    changes = [deeds[action].slots[index].original for action, index in keys]
    async with contextlib.AsyncExitStack() as stack:
        for kind in sorted({each.kind for each in changes}):
            await stack.enter_async_context(shop.reverser(kind).hold([each for each in changes if each.kind == kind]))
        yield
