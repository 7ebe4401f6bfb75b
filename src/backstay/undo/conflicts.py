"""Finds the run that caused a conflict, and builds the error that reports conflicts."""

import dataclasses
from collections.abc import Collection, Sequence

from backstay.core.caller import Caller
from backstay.core.change import Change
from backstay.core.errors import UndoConflict
from backstay.engine.access import may_see
from backstay.journal import runs
from backstay.journal.store import Connection
from backstay.undo import action_log
from backstay.undo.action_log import ActionRecord
from backstay.undo.report import UndoItem

_MAX_SHOWN = 20

_MAX_RUNS_PER_PLACE = 200


def with_runs(
    db: Connection,
    conflicts: Sequence[UndoItem],
    undoing: Sequence[ActionRecord],
    viewer: Caller | None,
) -> tuple[UndoItem, ...]:
    """Return the conflicts, each with the last run that has changed its place since, and with that run's caller."""
    own = {action.id: action for action in undoing}
    # The changes that are not undone, by root run and then by target. Each run is read once, for all its places.
    in_effect: dict[str, dict[str, list[tuple[ActionRecord, Change]]]] = {}

    def with_run(conflict: UndoItem) -> UndoItem:
        action = own[conflict.action]
        change = next(state.original for state in action.changes if state.original.target == conflict.target)
        later = []
        for run in runs.changing_target(db, conflict.target, viewer, _MAX_RUNS_PER_PLACE, everyone=True):
            if (root := action_log.root_run(db, run)).id not in in_effect:
                in_effect[root.id] = _changes_in_effect(action_log.read(db, [root]).actions.values(), own)
            for other, theirs in in_effect[root.id].get(conflict.target, ()):
                if other.at >= action.at and _is_same_place(change, theirs):
                    later.append(other)
        if not later:
            return conflict
        last = max(later, key=lambda other: other.at).run
        changed_by = last.id if may_see(viewer, last.caller) else None
        return dataclasses.replace(conflict, changed_by=changed_by, author=last.caller.id or None)

    return tuple(with_run(conflict) for conflict in conflicts)


def _changes_in_effect(
    found: Collection[ActionRecord], excluded: Collection[str]
) -> dict[str, list[tuple[ActionRecord, Change]]]:
    by_target: dict[str, list[tuple[ActionRecord, Change]]] = {}
    for action in found:
        for state in action.changes:
            if action.id not in excluded and not (state.undone or state.original.doubt):
                by_target.setdefault(state.original.target, []).append((action, state.original))
    return by_target


def _is_same_place(one: Change, other: Change) -> bool:
    """Compare changes of one target. Files of one name may lie under different roots; other targets are unique."""
    return one.kind == other.kind and (one.kind != "file" or one.where == other.where)


def error(conflicts: tuple[UndoItem, ...]) -> UndoConflict:
    """Return the error that lists these conflicts, and says how to get past them."""
    places = list({(each.target, each.reason): each for each in conflicts}.values())
    lines = ["Nothing was changed. Leave these places with skip=, or overwrite those that can be with force=:"]
    for each in places[:_MAX_SHOWN]:
        lines += [f"  {each.target}: {each.reason}", *(f"    {line}" for line in each.details())]
    if len(places) > _MAX_SHOWN:
        lines.append(f"  and {len(places) - _MAX_SHOWN:,} more")
    return UndoConflict("\n".join(lines), conflicts)
