"""The action log: a view of the journal that lists actions, and whether each of their changes is undone."""

from collections.abc import Iterator, Sequence

import msgspec

from backstay.core.change import Change
from backstay.core.messages import Outcome, text_of
from backstay.core.names import CHILD, ancestors
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.undo.entries import ReversalEnded, ReversalIntent, UndoRequested

# The kind of a change that is reversed by its tool's own undo function.
COMPENSATED = "tool"


class ChangeState(msgspec.Struct):
    """One change of an action. `latest` is what was last done to its place: the change itself, or a reversal."""

    original: Change
    latest: Change | None
    undone: bool = False
    lost: bool = False  # The outcome of its last reversal is unknown.
    forced: bool = False
    # The undo that last tried to reverse it, when, and why that failed if it did.
    tried_by: str = ""
    tried_at: float = 0
    blocked: str = ""


class ActionRecord(msgspec.Struct):
    """A call that was not a read. Unless it `recorded` changes, one change stands for the call as a whole.

    `agents` go from the root of the tree down to the one that made the call. It is `unfinished` if the state before the
    call was recorded, but not what the call changed.
    """

    id: str
    run: RunRecord
    started: e.CallIntent
    at: float
    agents: tuple[str, ...]
    context: str  # The run's, as the call found it.
    outcome: Outcome | None = None
    result: str = ""
    recorded: bool = False
    unfinished: bool = False
    caveats: list[str] = msgspec.field(default_factory=list)
    changes: list[ChangeState] = msgspec.field(default_factory=list)


class ActionLog(msgspec.Struct):
    """The actions of some runs, oldest first, with a subagent's actions in the place of its call.

    `requested` is the latest undo, `intent` is a reversal that has no outcome yet, and `rewound` holds ids of runs.
    """

    actions: dict[str, ActionRecord]
    requested: UndoRequested | None = None
    intent: ReversalIntent | None = None
    rewound: set[str] = msgspec.field(default_factory=set)


def read(db: Connection, roots: Sequence[RunRecord], until: str = "") -> ActionLog:
    """Return the log of these root runs of one thread and their subagents, as the undo `until` left it if given."""
    log = ActionLog({action.id: action for run in roots for action in _read_actions(db, run, (run.agent,))})
    thread = threads.find(db, roots[0].thread) if roots else None
    if thread is None:
        return log
    for entry in threads.read(db, thread, min(run.first for run in roots), of_run=""):
        match body := entry.body:
            case UndoRequested() if log.requested and log.requested.undo == until:
                break
            case UndoRequested():
                log.requested = body
            case ReversalIntent():
                log.intent = body
            case ReversalEnded():
                assert log.intent and log.requested
                if body.action in log.actions:
                    apply_outcome(log.actions[body.action], log.intent, body, log.requested, entry.at)
                log.intent = None
            case e.Rewound():
                log.rewound.update(body.runs)
    return log


def apply_outcome(
    action: ActionRecord, intent: ReversalIntent, outcome: ReversalEnded, requested: UndoRequested, at: float = 0
) -> None:
    """Update the states of an action's changes with the outcome of a reversal."""
    blocked = dict(outcome.blocked)
    forced = {index for action_id, index in requested.forced if action_id == action.id}
    for index, change in zip(intent.indexes, intent.changes, strict=True):
        state = action.changes[index]
        state.tried_by = intent.undo
        state.tried_at = at
        state.blocked = blocked.get(index, "")
        state.lost = outcome.lost
        if state.blocked or state.lost:
            continue
        # Redoing a forced undo brings back someone's work. To overwrite that again takes force again.
        starts_over = requested.redo and (change is None or (state.forced and index not in forced))
        state.undone = not requested.redo
        state.forced = index in forced
        state.latest = state.original if starts_over else change


def root_run(db: Connection, run: RunRecord) -> RunRecord:
    """Return the run at the root of this run's tree of subagents, which may be the run itself."""
    for ancestor in reversed(ancestors(run.id)):
        if found := runs.find(db, ancestor):
            return found
    return run


def _read_actions(db: Connection, run: RunRecord, agents: tuple[str, ...]) -> Iterator[ActionRecord]:
    thread = threads.find(db, run.thread)
    assert thread
    calls: dict[str, ActionRecord] = {}
    for entry in threads.read(db, thread, run.first - 1, of_run=run.id):
        body = entry.body
        action = calls.get(getattr(body, "call", ""))
        match body:
            case e.Submitted() | e.ContextChanged():
                context = body.context
            case e.Started() | e.HandoffMade() if body.agent:
                agents = (*agents[:-1], body.agent)
            case e.CallIntent() if body.effect != "read" and (action is None or body.effect == "write"):
                # A write starts again only if it did not happen, so nothing of its first attempt counts.
                id = f"{run.id}{CHILD}{body.call}"
                calls[body.call] = ActionRecord(id, run, body, entry.at, agents, context)
            case e.ChangesRecorded() if action:
                _record(action, body)
            case e.CallEnded() | e.LateOutcome() if action:
                action.outcome, action.result = body.outcome, text_of(body.parts)
    for action in calls.values():
        if action.started.child:
            if child := runs.find(db, action.started.child):
                yield from _read_actions(db, child, (*action.agents, child.agent))
        elif action.outcome != "not_started":
            if not action.recorded and action.outcome != "failed":
                whole = Change(COMPENSATED, action.started.tool)
                action.changes.append(ChangeState(whole, whole))
            yield action


def _record(action: ActionRecord, body: e.ChangesRecorded) -> None:
    """Add recorded changes to an action.

    An idempotent call that ran again records again. Only its first record has the true state before the call.
    """
    known = {state.original.target for state in action.changes if state.original.kind == COMPENSATED}
    repeats = action.started.effect == "idempotent"
    fresh = (each for each in body.changes if not (repeats and each.kind == COMPENSATED and each.target in known))
    action.changes += [ChangeState(change, change) for change in fresh]
    action.caveats += body.caveats
    action.recorded = True
    if body.memo is not None or all(each.kind == "file" for each in body.changes):
        action.unfinished = body.memo is not None
