"""The action log: a view of the journal, with the standing of every change that an action made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from backstay.core.change import Change
from backstay.core.messages import Outcome, text_of
from backstay.core.names import CHILD, ancestors
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.undo.entries import ReversalEnded, ReversalIntent, UndoRequested

COMPENSATED = "tool"


@dataclass
class ChangeState:
    """One change of an action. `latest` is what was last done to its place: the change itself, or a reversal."""

    original: Change
    latest: Change | None
    undone: bool = False
    lost: bool = False
    forced: bool = False
    # The undo that last tried to turn it, and what stood in the way.
    tried_by: str = ""
    tried_at: float = 0
    blocked: str = ""


@dataclass
class ActionRecord:
    """A call that was not a read. Without `recorded`, it has one slot that stands for the call as a whole.

    `agents` go from the top of the tree down to the one that made the call.
    """

    id: str
    run: RunRecord
    submitted: e.Submitted
    started: e.CallIntent
    at: float
    agents: tuple[str, ...]
    outcome: Outcome | None = None
    result: str = ""
    recorded: bool = False
    unfinished: bool = False
    caveats: list[str] = field(default_factory=list)
    slots: list[ChangeState] = field(default_factory=list)


@dataclass
class ActionLog:
    """`deeds` are oldest first, a subagent's in the place of its call. `intent` is one with no outcome yet."""

    deeds: dict[str, ActionRecord]
    asked: UndoRequested | None = None
    intent: ReversalIntent | None = None
    rewound: set[str] = field(default_factory=set)


def read(db: Connection, tops: Sequence[RunRecord], until: str = "") -> ActionLog:
    """The actions of these runs of one thread, with their subagents', and what is undone of them, `until` an undo."""
    log = ActionLog({deed.id: deed for run in tops for deed in _deeds(db, run, (run.agent,))})
    thread = threads.find(db, tops[0].thread) if tops else None
    for entry in threads.read(db, thread, min(run.first for run in tops), of_run="") if thread else ():
        match body := entry.body:
            case UndoRequested() if log.asked and log.asked.undo == until:
                break
            case UndoRequested():
                log.asked = body
            case ReversalIntent():
                log.intent = body
            case ReversalEnded():
                assert log.intent and log.asked
                if body.action in log.deeds:
                    turn(log.deeds[body.action], log.intent, body, log.asked, entry.at)
                log.intent = None
            case e.Rewound():
                log.rewound.update(body.runs)
    return log


def turn(
    deed: ActionRecord, intent: ReversalIntent, outcome: ReversalEnded, asked: UndoRequested, at: float = 0
) -> None:
    blocked, forced = dict(outcome.blocked), {index for action, index in asked.forced if action == deed.id}
    for index, change in zip(intent.indexes, intent.changes, strict=True):
        slot = deed.slots[index]
        slot.tried_by, slot.tried_at, slot.blocked, slot.lost = intent.undo, at, blocked.get(index, ""), outcome.lost
        if not (slot.blocked or slot.lost):
            # Redoing a forced undo brings back someone's work. To overwrite that again takes force again.
            afresh = asked.redo and (change is None or (slot.forced and index not in forced))
            slot.undone, slot.forced, slot.latest = not asked.redo, index in forced, slot.original if afresh else change


def top_of(db: Connection, run: RunRecord) -> RunRecord:
    return next((found for each in reversed(ancestors(run.id)) if (found := runs.find(db, each))), run)


def _deeds(db: Connection, run: RunRecord, agents: tuple[str, ...]) -> Iterator[ActionRecord]:
    thread = threads.find(db, run.thread)
    assert thread
    calls: dict[str, ActionRecord] = {}
    for entry in threads.read(db, thread, run.first - 1, of_run=run.id):
        body = entry.body
        deed = calls.get(getattr(body, "call", ""))
        match body:
            case e.Submitted():
                submitted = body
            case e.CallIntent() if body.effect != "read" and (deed is None or body.effect == "write"):
                # A write starts again only if it did not happen, so nothing of its first attempt counts.
                calls[body.call] = ActionRecord(f"{run.id}{CHILD}{body.call}", run, submitted, body, entry.at, agents)
            case e.ChangesRecorded() if deed:
                _record(deed, body)
            case e.CallEnded() | e.LateOutcome() if deed:
                deed.outcome, deed.result = body.outcome, text_of(body.parts)
    for deed in calls.values():
        if deed.started.child:
            yield from _deeds(db, child, (*agents, child.agent)) if (child := runs.find(db, deed.started.child)) else ()
        elif deed.outcome != "not_started":
            if not deed.recorded and deed.outcome != "failed":
                whole = Change(COMPENSATED, deed.started.tool)
                deed.slots.append(ChangeState(whole, whole))
            yield deed


def _record(deed: ActionRecord, body: e.ChangesRecorded) -> None:
    """An idempotent call that ran again records again. Its first record has the true state before."""
    known = {slot.original.target for slot in deed.slots if slot.original.kind == COMPENSATED}
    repeats = deed.started.effect == "idempotent"
    fresh = (each for each in body.changes if not (repeats and each.kind == COMPENSATED and each.target in known))
    deed.slots += [ChangeState(change, change) for change in fresh]
    deed.caveats += body.caveats
    deed.recorded = True
    if body.memo is not None or not any(each.kind != "file" for each in body.changes):
        deed.unfinished = body.memo is not None
