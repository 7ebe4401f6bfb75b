"""Changes to memory: making one, and taking it back. A place is an item's id, which a correction keeps."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec

from backstay.core.change import Change
from backstay.core.names import ancestors
from backstay.journal import entries as e
from backstay.journal import memories, runs, threads
from backstay.journal.memories import Item
from backstay.journal.store import Connection, Store
from backstay.memory import ranker
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest

_PREFIX = "memory:"
_CHANGED = Obstacle("It has been corrected or forgotten since. Undo that first, or force this.")


def change(db: Connection, before: Item | None, after: Item | None, key: int | None = None) -> Change:
    """`where` is the item's place among its neighbours."""
    item = before or after
    assert item
    states = msgspec.to_builtins([before, after])
    return Change("memory", _PREFIX + item.id, states[0], states[1], memories.key_of(db, item.id) or key)


def make(db: Connection, wanted: Change) -> Obstacle | None:
    """Making it twice makes it once."""
    id, after = wanted.target.removeprefix(_PREFIX), _item(wanted.after)
    if _same(now := memories.find(db, id), after):
        return None
    if not _same(now, _item(wanted.before)):
        return _CHANGED
    if after:
        ranker.put(db, after, wanted.where)
    else:
        memories.remove(db, id)
    return None


class MemoryReverser:
    def __init__(self, store: Store) -> None:
        self._store = store

    def hold(self, changes: Sequence[Change]) -> contextlib.AbstractAsyncContextManager[object]:
        return contextlib.nullcontext()  # each change is checked in the write that makes it

    async def plan(self, wanted: Sequence[ReversalRequest], *, diffs: bool) -> list[Reversal | Obstacle]:
        planned: dict[str, Item | None] = {}

        def one(db: Connection, made: Change, forced: bool) -> Reversal | Obstacle:
            now = planned.get(made.target, memories.find(db, made.target.removeprefix(_PREFIX)))
            back = _item(made.before)
            if back and _is_gone(db, back):
                back = None
            if _same(now, back):
                return Reversal(None)
            if not (forced or _same(now, _item(made.after))):
                return _CHANGED
            planned[made.target] = back
            lines = (f"{sign}{item.text}\n" for sign, item in (("-", now), ("+", back)) if item and diffs)
            return Reversal(change(db, now, back, made.where), "".join(lines))

        return await self._store.read(lambda db: [one(db, each.change, each.forced) for each in wanted])

    async def apply(self, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
        return await self._store.write(lambda db: [make(db, each) for each in changes])


def _is_gone(db: Connection, item: Item) -> bool:
    """Nothing of a deleted thread comes back, nor what was said in a rewound run."""
    if item.run is None:
        return False
    top = runs.find(db, [item.run, *ancestors(item.run)][-1])
    if top is None or runs.find(db, item.run) is None or (thread := threads.find(db, top.thread)) is None:
        return True
    entries = () if item.kind == "fact" else threads.read(db, thread, of_run="")
    return any(isinstance(entry.body, e.Rewound) and top.id in entry.body.runs for entry in entries)


def _item(stored: Any) -> Item | None:
    return None if stored is None else msgspec.convert(stored, Item)


def _same(one: Item | None, other: Item | None) -> bool:
    return (one and (one.text, one.run)) == (other and (other.text, other.run))
