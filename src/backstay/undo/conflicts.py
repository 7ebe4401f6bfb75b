"""Which run stands behind a conflict, and the error that tells of conflicts."""

import dataclasses
from collections.abc import Collection, Sequence

from backstay.core.caller import Caller
from backstay.core.change import Change
from backstay.core.errors import UndoConflict
from backstay.core.redact import redact
from backstay.journal import runs
from backstay.journal.store import Connection
from backstay.undo import action_log
from backstay.undo.action_log import ActionRecord
from backstay.undo.report import UndoItem

_SHOWN = 20
_SHOWN_CHARACTERS = 200
_RUNS_A_PLACE = 200


def with_runs(
    db: Connection,
    conflicts: Sequence[UndoItem],
    undoing: Sequence[ActionRecord],
    viewer: Caller | None,
) -> tuple[UndoItem, ...]:
    """Return the conflicts, each with the last run that the viewer may see and that has changed its place since."""
    own = {deed.id: deed for deed in undoing}
    # By the top run, then by target: the changes that stand. Each run is read once, however many places it has.
    standing: dict[str, dict[str, list[tuple[ActionRecord, Change]]]] = {}

    def changed_by(conflict: UndoItem) -> str | None:
        deed = own[conflict.action]
        change = next(slot.original for slot in deed.slots if slot.original.target == conflict.target)
        later = []
        for run in runs.acting(db, conflict.target, viewer, _RUNS_A_PLACE):
            if (top := action_log.top_of(db, run)).id not in standing:
                standing[top.id] = _standing(action_log.read(db, [top]).deeds.values(), own)
            for other, theirs in standing[top.id].get(conflict.target, ()):
                if other.at >= deed.at and _is_same_place(change, theirs):
                    later.append(other)
        return max(later, key=lambda other: other.at).run.id if later else None

    return tuple(dataclasses.replace(conflict, changed_by=changed_by(conflict)) for conflict in conflicts)


def _standing(
    found: Collection[ActionRecord], passed_by: Collection[str]
) -> dict[str, list[tuple[ActionRecord, Change]]]:
    by_target: dict[str, list[tuple[ActionRecord, Change]]] = {}
    for deed in found:
        for slot in deed.slots:
            if deed.id not in passed_by and not (slot.undone or slot.original.doubt):
                by_target.setdefault(slot.original.target, []).append((deed, slot.original))
    return by_target


def _is_same_place(one: Change, other: Change) -> bool:
    """Files of one name may lie under different roots. The target of any other kind says where it is."""
    return one.kind == other.kind and (one.kind != "file" or one.where == other.where)


def details(conflict: UndoItem) -> list[str]:
    """Return a short line for each thing that is known of a conflict, besides its reason."""
    lines = []
    for label, text in (("now", conflict.now), ("would be", conflict.would_be)):
        if text:
            plain = redact(text)
            lines.append(f"{label}: {plain[:_SHOWN_CHARACTERS]!r}{'...' if len(plain) > _SHOWN_CHARACTERS else ''}")
    if conflict.changed_by:
        lines.append(f"changed by: {conflict.changed_by}")
    return lines


def error(conflicts: tuple[UndoItem, ...]) -> UndoConflict:
    places = list({(each.target, each.reason): each for each in conflicts}.values())
    lines = ["Nothing was changed. Leave these places with skip=, or overwrite those that can be with force=:"]
    for each in places[:_SHOWN]:
        lines += [f"  {each.target}: {each.reason}", *(f"    {line}" for line in details(each))]
    if len(places) > _SHOWN:
        lines.append(f"  and {len(places) - _SHOWN:,} more")
    return UndoConflict("\n".join(lines), conflicts)
