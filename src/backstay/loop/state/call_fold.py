"""Folds the entries about one tool call, each of which may move the call to another phase."""

from typing import assert_never

from msgspec.structs import replace

from backstay.core.forms import PauseState
from backstay.core.messages import Text, ToolResult, text_of
from backstay.journal import entries as e
from backstay.journal.ledger import NANO, Charge, Tally, slot_of
from backstay.loop import repetition, withheld_replies
from backstay.loop.state.call import (
    IN_PROGRESS,
    WOKEN,
    AwaitingApproval,
    AwaitingResult,
    AwaitingSubagent,
    CallState,
    Decided,
    Finished,
    InProgress,
    Proposed,
    Resolved,
    Woken,
)
from backstay.loop.state.conversation import ConversationState, with_late_outcome
from backstay.loop.state.pending import late_result
from backstay.loop.state.run import RunState
from backstay.loop.state.workflow_calls import put_workflow_call

MAX_CHANGED = 200
_ONE_CALL = Tally(tool_calls=1)


def fold_call_entry(state: ConversationState, run: RunState | None, entry: e.Entry, body: e.CallEntry) -> Charge | None:
    """Fold the entry into `state` and `run`. Return what it costs, if anything."""
    call = run.call(body.call) if run else None
    if run is None or call is None:
        _fold_for_closed_call(state, run, entry, body)
        return None

    amount = None
    match body:
        case e.CallIntent():
            changed = _start(run, call, body, entry.at)
            if nano := round(body.usd * NANO):
                amount = Tally(tool_calls=int(call.intent is None), nano=nano)
            elif call.intent is None:
                amount = _ONE_CALL
        case e.CallEnded() | e.LateOutcome():
            changed = _finish(state, run, call, body, entry.at)
            if call.intent is None and run.halt is None:  # A call that is turned away counts too.
                amount = _ONE_CALL
        case e.ChangesRecorded():
            _note_targets(state, body)
            changed = call if body.memo is None else replace(call, wrapper_state=body.memo)
        case e.ApprovalRequested():
            changed = _ask(call, body)
        case e.ApprovalResolved():
            changed = _decide(call, body)
        case e.CallDeferred():
            _add_notes(state, body.notes)
            run.crashes = 0
            changed = replace(call, phase=AwaitingResult(body, entry.position))
        case e.CallResolved():
            wait = call.phase
            changed = replace(call, phase=Resolved(wait.deferred, body)) if isinstance(wait, AwaitingResult) else call
        case e.CallSuspended():
            # The person's decision may have been committed first.
            changed = call if isinstance(call.phase, Woken) else replace(call, phase=AwaitingSubagent(body.until))
        case e.CallWoken():
            changed = _wake(call)
        case _:
            assert_never(body)

    if run.is_set_aside and (late := changed.result):
        state.late_results += ((late.call, late_result(changed, late)),)
    if run.submitted.workflow:
        put_workflow_call(run, call, changed)
    else:
        _put_call(state, run, call, changed)
    if run.status == "waiting" and (
        isinstance(body, e.CallWoken | e.CallResolved) or not any(each.open_request for each in run.calls)
    ):
        run.status = "queued"
    return Charge(slot_of(entry.at), "", call.call.name[:64] or "?", amount) if amount else None


def _put_call(state: ConversationState, run: RunState, old: CallState, new: CallState) -> None:
    """Replace one call of the turn. Once all have finished, their results join the messages, in the calls' order.

    If the turn is among the messages already, each result is sent by itself.
    """
    calls = []
    results = []
    for each in run.calls:
        call = new if each is old else each
        calls.append(call)
        if isinstance(call.phase, Finished):
            results.append(call.phase.result)
    if len(results) < len(calls):
        run.calls = tuple(calls)
    else:
        if not run.is_set_aside:
            state.messages += results
        run.last_turn = tuple(calls)
        run.calls = ()


def _ask(call: CallState, request: e.ApprovalRequested) -> CallState:
    return replace(
        call,
        phase=AwaitingApproval(request),
        arguments=request.arguments,
        pinned=request.pinned,
        approved=call.approved - {request.kind},
        # A question about a call that has begun does not take back the consent to make it.
        consent=call.consent if request.kind == "interrupted" or request.form else None,
        paused=call.paused if request.memo is None else PauseState(request.memo),
    )


def _decide(call: CallState, decision: e.ApprovalResolved) -> CallState:
    if (request := call.open_request) is None:
        return call
    decided = Decided(request, decision)
    call = replace(call, phase=decided, arguments=decision.arguments or call.arguments)
    if call.paused and request.form:
        return replace(call, paused=replace(call.paused, answer=decision.answer, expired=decision.by is None))
    if decision.verdict != "approved":
        return call
    return replace(
        call, approved=call.approved | {request.kind}, consent=decided, pinned=decision.pinned or call.pinned
    )


def _wake(call: CallState) -> CallState:
    match call.phase:
        case InProgress() | AwaitingSubagent():
            return replace(call, phase=WOKEN)
        case AwaitingResult(deferred):
            return replace(call, phase=Resolved(deferred, None))
        case Proposed() | AwaitingApproval() | Decided() | Woken() | Resolved() | Finished():
            return call
        case _:
            assert_never(call.phase)


def _start(run: RunState, call: CallState, intent: e.CallIntent, at: float) -> CallState:
    run.last_seen = at
    if intent.child is not None:
        run.delegated = True
    if call.intent is None:
        run.reminders = 0
    return replace(
        call,
        phase=IN_PROGRESS,
        intent=intent,
        first_started_at=call.first_started_at or at,
        wrapper_state=None,
        paused=None,
        pinned=intent.pinned or call.pinned,
    )


def _finish(
    state: ConversationState, run: RunState, call: CallState, end: e.CallEnded | e.LateOutcome, at: float
) -> CallState:
    parts = end.parts
    if call.arguments != (call.checked or call.call.arguments):
        parts = (Text(f"[An approver changed the arguments to {call.arguments}]\n"), *parts)
    result = ToolResult(parts, end.call, end.tool, end.outcome)
    if run.screened:
        is_subagent = bool(call.intent and call.intent.child)
        if withheld_replies.may_quote_replies(end.tool, end.outcome, is_subagent=is_subagent):
            result = run.withhold(result)

    if call.intent is None:
        if not run.warned_at and repetition.is_loop(run.recent_calls, call.call.name, call.arguments):
            run.warned_at = state.calls_made
    else:
        _track_uncertain(state, run, call.intent, end)
        if (run.recent_calls or call.intent.effect != "read") and not run.submitted.workflow:
            _track_repeats(run, call, result)
    run.crashes = 0
    run.last_seen = at
    return replace(call, phase=Finished(result, resumable=isinstance(end, e.CallEnded) and end.resumable))


def _track_repeats(run: RunState, call: CallState, result: ToolResult) -> None:
    """Add a call that ran to the run's recent calls. One that is new lifts the warning about a loop."""
    if result.outcome == "interrupted" and call.intent and call.intent.effect == "write":
        return  # Its result is unknown, and a person decides on each repeat of it.
    history = repetition.with_call(run.recent_calls, call.arguments, result)
    if run.warned_at and history[-1] not in run.recent_calls:
        run.warned_at = 0
    run.recent_calls = history


def _track_uncertain(
    state: ConversationState, run: RunState, intent: e.CallIntent, end: e.CallEnded | e.LateOutcome
) -> None:
    """Keep track of the calls that may or may not have happened, and of the notes that this one left."""
    if end.outcome == "ok" and intent.repeats:
        state.uncertain = tuple(each for each in state.uncertain if each.idempotency_key not in intent.repeats)
    elif end.outcome == "interrupted" and intent.child is None:
        lost = e.Interruption(run.id, intent.call, intent.tool, intent.arguments, intent.key, pinned=intent.pinned)
        run.interrupted += (lost,)
        state.uncertain += (lost,)
    if isinstance(end, e.CallEnded):
        if intent.child:
            run.interrupted = tuple(dict.fromkeys(run.interrupted + end.interrupted))
            state.uncertain = tuple(dict.fromkeys(state.uncertain + end.uncertain))
        _add_notes(state, end.notes)


def _add_notes(state: ConversationState, notes: dict[str, str] | None) -> None:
    if notes:
        state.notes = {name: text for name, text in {**state.notes, **notes}.items() if text}


def _note_targets(state: ConversationState, recorded: e.ChangesRecorded) -> None:
    """Move the targets of these changes to the end of `state.changed`, which keeps only the latest."""
    if recorded.changes:
        targets = (*state.changed, *(change.target for change in recorded.changes[-MAX_CHANGED:]))
        latest_first = tuple(dict.fromkeys(reversed(targets)))[:MAX_CHANGED]
        state.changed = latest_first[::-1]


def _fold_for_closed_call(state: ConversationState, run: RunState | None, entry: e.Entry, body: e.CallEntry) -> None:
    """Fold what a call that could not be stopped reports after its result. Nothing else about it counts by then."""
    if isinstance(body, e.ChangesRecorded):
        _note_targets(state, body)
    elif isinstance(body, e.LateOutcome):
        verb = "succeeded" if body.outcome == "ok" else "failed"
        state.news += (f"The interrupted call of {body.tool} has now finished, and it {verb}: {text_of(body.parts)}",)
        state.uncertain = with_late_outcome(state.uncertain, entry.run, body)
        if run:
            run.interrupted = with_late_outcome(run.interrupted, entry.run, body)
