"""Checks everything before anything changes: what an undo would reverse, leave, or run into."""

import contextlib
import dataclasses
import hashlib
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

import msgspec

from backstay.core.change import Change
from backstay.core.paths import matches_target
from backstay.undo.action_log import COMPENSATED, ActionRecord
from backstay.undo.compensation import why_irreversible
from backstay.undo.report import UndoItem, UndoReport, item
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest, Reverser, unattributed

# The id of an action, and the index of one of its changes.
Key: TypeAlias = tuple[str, int]
# The value of `skip=` or `force=`: targets, or True for whatever is in conflict.
Places: TypeAlias = bool | Sequence[str]
_EMPTY_FILE_HASH = hashlib.sha256().hexdigest()


class ReverserSource(Protocol):
    """What planning needs of an `UndoContext`."""

    def origin(self, action: ActionRecord) -> Origin: ...
    def reverser(self, kind: str) -> Reverser: ...


class UndoPlan(msgspec.Struct, frozen=True):
    """The changes to reverse, in order, those of them that are forced, and the report of a dry run."""

    keys: tuple[Key, ...]
    forced: tuple[Key, ...]
    report: UndoReport


def names(places: Places, target: str) -> bool:
    """Return whether `places` names a target: exactly, by a glob, or by a folder above it."""
    return not isinstance(places, bool) and any(matches_target(target, each) for each in places)


async def plan(
    actions: Sequence[ActionRecord], source: ReverserSource, *, redo: bool, skip: Places, force: Places, diffs: bool
) -> UndoPlan:
    """Return the plan for undoing or redoing these actions. Nothing is changed.

    True for `skip` or `force` applies only to what is in conflict. Skipping or forcing one change can put another in
    conflict, so planning is repeated until it finds nothing new.
    """
    by_id = {action.id: action for action in actions}
    wanted, irreversible = select(actions, source, redo=redo, force=force)
    states = {(action_id, index): by_id[action_id].changes[index] for action_id, index in wanted}
    target = {key: state.original.target for key, state in states.items()}
    latest = {key: state.latest for key, state in states.items() if state.latest}
    skip_reasons = {name: "It is skipped." for name in target.values() if names(skip, name)}
    may_force = {key for key in wanted if force is True or names(force, target[key])}
    forced = {key for key in may_force if key in latest and latest[key].optional}
    doubtful = {key: unattributed(change) for key, change in latest.items() if change.optional and key not in forced}
    while True:
        skipped = doubtful | {key: skip_reasons[target[key]] for key in wanted if target[key] in skip_reasons}
        skipped |= _only_copies(latest, skipped, force)
        keys = [key for key in wanted if key not in skipped]
        async with holding(by_id, keys, source):
            answers = await plan_reversals(by_id, keys, forced, source, diffs=diffs)
        obstacles = {key: each for key, each in answers.items() if isinstance(each, Obstacle)}
        forceable = {key for key, each in obstacles.items() if each.forceable and key in may_force}
        if forceable - forced:
            forced |= forceable
        elif skip is True and obstacles:
            skip_reasons |= {target[key]: each.reason for key, each in obstacles.items()}
        else:
            break
    reverted, conflicts = [], []
    for (action_id, index), answer in answers.items():
        action = by_id[action_id]
        if isinstance(answer, Obstacle):
            conflicts.append(_conflict(action, index, answer))
        else:
            remark = _remark(answer, forced=(action_id, index) in forced)
            reverted.append(item(action, index, remark, answer.diff))
            irreversible += [item(action, index, caveat) for caveat in answer.caveats]
    report = UndoReport(
        reverted=tuple(reverted),
        irreversible=tuple(irreversible),
        skipped=tuple(item(by_id[key[0]], key[1], skipped[key]) for key in wanted if key in skipped),
        conflicts=tuple(conflicts),
        digest=_digest(answers) if diffs else "",
    )
    return UndoPlan(tuple(keys), forced=tuple(key for key in keys if key in forced), report=report)


def _digest(answers: dict[Key, Reversal | Obstacle]) -> str:
    """Return a hash of what each reversal would find at its place, and would leave there."""
    planned = []
    for key, answer in answers.items():
        change = answer.change if isinstance(answer, Reversal) else None
        planned.append((key, answer.diff, change and (change.before, change.after)))
    return hashlib.sha256(msgspec.json.encode(planned, order="sorted")).hexdigest()


def _only_copies(changes: dict[Key, Change], skipped: dict[Key, str], force: Places) -> dict[Key, str]:
    """Return the files that must stay because an action moved them from a place that is left, each with its reason."""

    def contents(key: Key, side: Any) -> tuple[str, str] | None:
        is_file = changes[key].kind == "file" and side and side["kind"] == "file"
        return (key[0], side["hash"]) if is_file and side["hash"] != _EMPTY_FILE_HASH else None

    unrestored = {contents(key, changes[key].before): changes[key].target for key in skipped if key in changes}
    if not unrestored:
        return {}
    found = {}
    for key, change in changes.items():
        moved = contents(key, change.after)
        if moved and moved in unrestored and key not in skipped and not names(force, change.target):
            found[key] = f"It may be the only copy of what was in {unrestored[moved]}, which is left as it is."
    return found


def _conflict(action: ActionRecord, index: int, obstacle: Obstacle) -> UndoItem:
    conflict = item(action, index, obstacle.reason, obstacle.diff)
    return dataclasses.replace(conflict, now=obstacle.now, would_be=obstacle.would_be, forceable=obstacle.forceable)


def _remark(reversal: Reversal, *, forced: bool) -> str:
    if reversal.change is None:
        return "It was already so."
    return "It is forced." if forced else ""


def select(
    actions: Sequence[ActionRecord], source: ReverserSource, *, redo: bool, force: Places
) -> tuple[list[Key], list[UndoItem]]:
    """Return the changes to reverse, in order, and an item for each thing that cannot be reversed."""
    wanted, irreversible = [], []
    for action in actions if redo else reversed(actions):
        if not redo:
            tool = action.started.tool
            irreversible += [UndoItem(action.id, tool, target=tool, reason=each) for each in _caveats(action, source)]
        indexes = range(len(action.changes))
        for index in indexes if redo else reversed(indexes):
            state = action.changes[index]
            if state.undone != redo:
                continue
            reason = ""
            if state.original.kind == COMPENSATED:
                insisted = names(force, state.original.target)
                reason = why_irreversible(action, state, source.origin(action), redo=redo, insisted=insisted)
            if reason:
                irreversible.append(item(action, index, reason))
            else:
                wanted.append((action.id, index))
    return wanted, irreversible


def _caveats(action: ActionRecord, source: ReverserSource) -> list[str]:
    """Return what an undo of this action leaves in place, apart from its recorded changes."""
    caveats = list(action.caveats)
    if action.unfinished:
        caveats.append("It was cut off, and what it changed is not known.")
    if action.recorded and all(state.original.kind != COMPENSATED for state in action.changes):
        tool = source.origin(action).tool
        if tool and tool.undo_function:
            caveats.append("It made no ctx.record, so its undo function is not called.")
    return caveats


async def plan_reversals(
    actions: dict[str, ActionRecord], keys: Sequence[Key], forced: Iterable[Key], source: ReverserSource, *, diffs: bool
) -> dict[Key, Reversal | Obstacle]:
    """Ask each kind's reverser how to reverse its changes. Return the answers in the order of `keys`."""
    forced = set(forced)
    answers: dict[Key, Reversal | Obstacle] = dict.fromkeys(keys, Reversal(None))
    kinds: dict[str, dict[Key, ReversalRequest]] = {}
    for key in keys:
        action = actions[key[0]]
        if change := action.changes[key[1]].latest:
            kinds.setdefault(change.kind, {})[key] = ReversalRequest(change, source.origin(action), key in forced)
    for kind, wanted in kinds.items():
        planned = await source.reverser(kind).plan(list(wanted.values()), diffs=diffs)
        answers.update(zip(wanted, planned, strict=True))
    return answers


@contextlib.asynccontextmanager
async def holding(actions: dict[str, ActionRecord], keys: Sequence[Key], source: ReverserSource) -> AsyncIterator[None]:
    """Lock the places of these changes. Kinds are locked in a fixed order, so two undos cannot deadlock."""
    changes = [actions[action_id].changes[index].original for action_id, index in keys]
    async with contextlib.AsyncExitStack() as stack:
        for kind in sorted({each.kind for each in changes}):
            await stack.enter_async_context(source.reverser(kind).hold([each for each in changes if each.kind == kind]))
        yield
