"""Carries out an undo that is in the journal. As with a run, going on after a crash is just doing it."""

import itertools
from collections.abc import Awaitable, Callable, Sequence

from backstay.core.errors import StoreError
from backstay.core.messages import storable
from backstay.core.redact import redact
from backstay.journal import entries as e
from backstay.loop.invocation import describe
from backstay.undo.action_log import COMPENSATED, ActionLog, ActionRecord, turn
from backstay.undo.compensation import CompensationInterrupted
from backstay.undo.entries import ReversalEnded, ReversalIntent, UndoRequested
from backstay.undo.planner import Key, ReverserSource, answer, holding
from backstay.undo.reverser import Obstacle, Reversal

Append = Callable[[Sequence[e.EntryBody]], Awaitable[None]]
_NAMED = 30


async def perform(
    log: ActionLog, shop: ReverserSource, append: Append, closing: Callable[[], bool], rewound: e.Rewound | None
) -> list[e.EntryBody] | None:
    """Returns the entries that end it, or None if the runtime is closing. It stops at the first obstacle."""
    asked = log.asked
    assert asked

    def group(key: Key) -> object:
        kind = log.deeds[key[0]].slots[key[1]].original.kind
        return key if kind == COMPENSATED else (key[0], kind)

    for _, members in itertools.groupby(asked.slots, group):
        keys = list(members)
        deed = log.deeds[keys[0][0]]
        if deed.slots[keys[0][1]].tried_by != asked.undo:
            if closing():
                return None
            await _step(log, asked, deed, keys, shop, append)
        if any(deed.slots[index].blocked for _, index in keys):
            return _ending(log, asked, None)
    return _ending(log, asked, rewound)


async def _step(
    log: ActionLog, asked: UndoRequested, deed: ActionRecord, keys: list[Key], shop: ReverserSource, append: Append
) -> None:
    indexes, kind = tuple(index for _, index in keys), deed.slots[keys[0][1]].original.kind
    intent, log.intent = log.intent, None
    blocked: dict[int, str] = {}
    lost = intent is not None and kind == COMPENSATED
    try:
        async with holding(log.deeds, keys, shop):
            if intent is None:
                answers = await answer(log.deeds, keys, asked.forced, shop, diffs=False)
                blocked = {key[1]: each.reason for key, each in answers.items() if isinstance(each, Obstacle)}
                changes = tuple(each.change if isinstance(each, Reversal) else None for each in answers.values())
                if not blocked:
                    await append([intent := ReversalIntent(asked.undo, deed.id, indexes, changes)])
            todo = {i: change for i, change in zip(indexes, intent.changes, strict=True) if change} if intent else {}
            if todo and not lost:
                # A compensation keeps its key, so that a service can tell a forced repeat from a new request.
                key = f"{deed.started.key}-{'undo' if kind == COMPENSATED else asked.undo}-{indexes[0]}"
                results = await shop.reverser(kind).apply(key, shop.origin(deed), list(todo.values()))
                blocked = {index: each.reason for index, each in zip(todo, results, strict=True) if each}
    except CompensationInterrupted as error:
        lost = True
        if str(error):  # like any error of an undo function, it stops the undo
            blocked = dict.fromkeys(indexes, str(error))
    except StoreError:
        raise
    except Exception as error:
        blocked = dict.fromkeys(indexes, redact(describe(error)))
    unwritten = []
    if intent is None:
        unwritten = [intent := ReversalIntent(asked.undo, deed.id, indexes, (None,) * len(indexes))]
        blocked = {index: blocked.get(index, "Another place of this action is in conflict.") for index in indexes}
    outcome = ReversalEnded(asked.undo, deed.id, tuple((i, storable(why)) for i, why in blocked.items()), lost)
    await append([*unwritten, outcome])
    turn(deed, intent, outcome, asked)


def _ending(log: ActionLog, asked: UndoRequested, rewound: e.Rewound | None) -> list[e.EntryBody]:
    done = [e.JobDone(asked.undo)]
    if rewound:
        standing = [deed for deed in log.deeds.values() if deed.caveats or not all(slot.undone for slot in deed.slots)]
        calls = _listed([f"{deed.started.tool}({deed.started.arguments[:200]})" for deed in standing])
        news = f"Part of this conversation was removed. These calls were made in it, and were not all undone: {calls}"
        return [rewound, *map(e.NoticeAdded, [*asked.news, *[news] * bool(standing)]), *done]
    turned = [
        f"{slot.original.target} ({log.deeds[action].started.tool})"
        for action, index in asked.slots
        if (slot := log.deeds[action].slots[index]).undone != asked.redo
    ]
    verb = "restored these changes of yours, which had been undone" if asked.redo else "undid these changes of yours"
    return [*([e.NoticeAdded(f"A person {verb}: {_listed(turned)}. Take that into account.")] if turned else []), *done]


def _listed(names: Sequence[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:_NAMED]) + (f" and {len(unique) - _NAMED:,} more" if len(unique) > _NAMED else "")
