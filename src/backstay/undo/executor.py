"""Carries out an undo that is in the journal. As with a run, resuming after a crash takes no special code."""

import itertools
from collections.abc import Awaitable, Callable, Sequence

from backstay.core.errors import StoreError
from backstay.core.messages import storable
from backstay.core.redact import redact
from backstay.journal import entries as e
from backstay.loop.invocation import describe
from backstay.undo.action_log import COMPENSATED, ActionLog, ActionRecord, apply_outcome
from backstay.undo.compensation import CompensationInterrupted
from backstay.undo.entries import ReversalEnded, ReversalIntent, UndoRequested
from backstay.undo.planner import Key, ReverserSource, holding, plan_reversals
from backstay.undo.reverser import Obstacle, Reversal

Append = Callable[[Sequence[e.EntryBody]], Awaitable[None]]
_MAX_NAMED = 30


async def perform(
    log: ActionLog, source: ReverserSource, append: Append, is_closing: Callable[[], bool], rewound: e.Rewound | None
) -> list[e.EntryBody] | None:
    """Reverse the requested changes in order, up to the first obstacle.

    Return the entries that end the undo, or None if the runtime is closing.
    """
    requested = log.requested
    assert requested

    def group(key: Key) -> object:
        """Changes of one action and kind are reversed together, but each compensation is a step of its own."""
        kind = log.actions[key[0]].changes[key[1]].original.kind
        return key if kind == COMPENSATED else (key[0], kind)

    for _, members in itertools.groupby(requested.keys, group):
        keys = list(members)
        action_id, first_index = keys[0]
        action = log.actions[action_id]
        if action.changes[first_index].tried_by != requested.undo:
            if is_closing():
                return None
            await _reverse_group(log, requested, action, keys, source, append)
        if any(action.changes[index].blocked for _, index in keys):
            return _ending(log, requested, None)
    return _ending(log, requested, rewound)


async def _reverse_group(
    log: ActionLog,
    requested: UndoRequested,
    action: ActionRecord,
    keys: list[Key],
    source: ReverserSource,
    append: Append,
) -> None:
    """Commit an intent, apply it, and commit its outcome. An intent that a crash left is applied again.

    A compensation is the exception: it may have happened, so it is recorded as lost.
    """
    indexes = tuple(index for _, index in keys)
    kind = action.changes[indexes[0]].original.kind
    intent, log.intent = log.intent, None
    blocked: dict[int, str] = {}
    lost = intent is not None and kind == COMPENSATED
    try:
        async with holding(log.actions, keys, source):
            if intent is None:
                answers = await plan_reversals(log.actions, keys, requested.forced, source, diffs=False)
                blocked = {key[1]: each.reason for key, each in answers.items() if isinstance(each, Obstacle)}
                changes = tuple(each.change if isinstance(each, Reversal) else None for each in answers.values())
                if not blocked:
                    intent = ReversalIntent(requested.undo, action.id, indexes, changes)
                    await append([intent])
            todo = {i: change for i, change in zip(indexes, intent.changes, strict=True) if change} if intent else {}
            if todo and not lost:
                # A compensation keeps its key, so that a service can tell a forced repeat from a new request.
                key = f"{action.started.key}-{'undo' if kind == COMPENSATED else requested.undo}-{indexes[0]}"
                results = await source.reverser(kind).apply(key, source.origin(action), list(todo.values()))
                blocked = {index: each.reason for index, each in zip(todo, results, strict=True) if each}
    except CompensationInterrupted as error:
        lost = True
        if str(error):  # Like any error of an undo function, it stops the undo.
            blocked = dict.fromkeys(indexes, str(error))
    except StoreError:
        raise
    except Exception as error:
        blocked = dict.fromkeys(indexes, redact(describe(error)))
    unwritten = []
    if intent is None:
        intent = ReversalIntent(requested.undo, action.id, indexes, (None,) * len(indexes))
        unwritten.append(intent)
        blocked = {index: blocked.get(index, "Another place of this action is in conflict.") for index in indexes}
    outcome = ReversalEnded(requested.undo, action.id, tuple((i, storable(why)) for i, why in blocked.items()), lost)
    await append([*unwritten, outcome])
    apply_outcome(action, intent, outcome, requested)


def _ending(log: ActionLog, requested: UndoRequested, rewound: e.Rewound | None) -> list[e.EntryBody]:
    """Return the entries that end an undo, with the notices that tell the model about it."""
    done = e.JobDone(requested.undo)
    if rewound:
        return [rewound, *map(e.NoticeAdded, _rewind_notices(log, requested)), done]
    names = []
    for action_id, index in requested.keys:
        action = log.actions[action_id]
        state = action.changes[index]
        if state.undone != requested.redo:
            names.append(f"{state.original.target} ({action.started.tool})")
    if not names:
        return [done]
    verb = (
        "restored these changes of yours, which had been undone" if requested.redo else "undid these changes of yours"
    )
    return [e.NoticeAdded(f"A person {verb}: {_listed(names)}. Take that into account."), done]


def _rewind_notices(log: ActionLog, requested: UndoRequested) -> list[str]:
    notices = list(requested.notices)
    remaining = [
        f"{action.started.tool}({action.started.arguments[:200]})"
        for action in log.actions.values()
        if action.caveats or not all(state.undone for state in action.changes)
    ]
    if remaining:
        notices.append(
            "Part of this conversation was removed. These calls were made in it, and were not all undone: "
            + _listed(remaining)
        )
    return notices


def _listed(names: Sequence[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:_MAX_NAMED]) + (
        f" and {len(unique) - _MAX_NAMED:,} more" if len(unique) > _MAX_NAMED else ""
    )
