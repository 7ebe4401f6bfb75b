"""Makes changes to memory, and reverses them. A change's target is an item's id, which a correction keeps."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec

from backstay.core.change import Change
from backstay.core.names import ancestors
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.store import Connection, Store
from backstay.memory import memories, ranker
from backstay.memory.memories import Item
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest

_PREFIX = "memory:"
_CHANGED = Obstacle("It has been corrected or forgotten since. Undo that first, or force this.")


def change_of(db: Connection, before: Item | None, after: Item | None, key: int | None = None) -> Change:
    """Return the change from one state of an item to another. Its `where` is the item's key among its neighbours."""
    item = before or after
    assert item
    states = msgspec.to_builtins([before, after])
    return Change("memory", _PREFIX + item.id, states[0], states[1], memories.key_of(db, item.id) or key)


def apply_change(db: Connection, wanted: Change) -> Obstacle | None:
    """Make a change, or return an obstacle if the item is not as it expects. Repeating it has no effect."""
    id = wanted.target.removeprefix(_PREFIX)
    after = _item(wanted.after)
    now = memories.find(db, id)
    if _same(now, after):
        return None
    if not _same(now, _item(wanted.before)):
        return _CHANGED
    if after:
        ranker.put(db, after, wanted.where)
    else:
        memories.remove(db, id)
    return None


class MemoryReverser:
    """The `Reverser` of the kind "memory"."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def hold(self, changes: Sequence[Change]) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()  # Each change is checked in the write that makes it.

    async def plan(self, wanted: Sequence[ReversalRequest], *, diffs: bool) -> list[Reversal | Obstacle]:
        planned: dict[str, Item | None] = {}

        def plan_one(db: Connection, change: Change, forced: bool) -> Reversal | Obstacle:
            now = planned.get(change.target, memories.find(db, change.target.removeprefix(_PREFIX)))
            restored = _item(change.before)
            if restored and _is_gone(db, restored):
                restored = None
            if _same(now, restored):
                return Reversal(None)
            if not (forced or _same(now, _item(change.after))):
                return _CHANGED
            planned[change.target] = restored
            lines = (f"{sign}{item.text}\n" for sign, item in (("-", now), ("+", restored)) if item and diffs)
            return Reversal(change_of(db, now, restored, change.where), "".join(lines))

        return await self._store.read(lambda db: [plan_one(db, each.change, each.forced) for each in wanted])

    async def apply(self, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
        return await self._store.write(lambda db: [apply_change(db, each) for each in changes])


def _is_gone(db: Connection, item: Item) -> bool:
    """Return whether an item must not be restored: its thread is deleted, or it was said in a rewound run."""
    if item.run is None:
        return False
    root = runs.find(db, [item.run, *ancestors(item.run)][-1])
    if root is None or runs.find(db, item.run) is None or (thread := threads.find(db, root.thread)) is None:
        return True
    entries = () if item.kind == "fact" else threads.read(db, thread, of_run="")
    return any(isinstance(entry.body, e.Rewound) and root.id in entry.body.runs for entry in entries)


def _item(stored: Any) -> Item | None:
    return None if stored is None else msgspec.convert(stored, Item)


def _same(one: Item | None, other: Item | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.text == other.text and one.run == other.run
