"""Folds the entries about a run as a whole.

A run goes from queued to running, perhaps to waiting and back to queued, and at last to an ending. `Resumed` puts an
ended run back in the queue.
"""

from typing import assert_never

from msgspec.structs import replace

from backstay.core.budget import Budget
from backstay.core.messages import text_of
from backstay.journal import entries as e
from backstay.journal.runs import RunStatus
from backstay.loop import withheld_replies
from backstay.loop.state.call import IN_PROGRESS, CallState, Finished
from backstay.loop.state.conversation import NOT_COUNTED, ConversationState
from backstay.loop.state.pending import GO_ON
from backstay.loop.state.run import MAX_TITLE, RunState
from backstay.loop.state.workflow_calls import reopen_workflow_calls


def new_run(entry: e.Entry, submitted: e.Submitted) -> RunState:
    """Return the state of a run that has just been submitted."""
    return RunState(
        id=entry.run,
        submitted=submitted,
        first=entry.position,
        created=entry.at,
        budget=submitted.budget,
        model=submitted.model,
        notify=submitted.notify,
        screened=submitted.screened,
        context=submitted.context,
        context_at=0 if submitted.context == "null" else entry.position,
    )


def fold_run_entry(state: ConversationState, run: RunState | None, entry: e.Entry, body: e.RunEntry) -> None:
    """Fold the entry into `state` and `run`. A fold that began in the middle of a thread may not know the run."""
    if isinstance(body, e.Started):
        _show_to_agent(state, run, body)
    if run is None:
        return
    match body:
        case e.Submitted():
            state.uncertain += body.uncertain
        case e.MessageReceived():
            run.inbox += (body.parts,)
            if run.status == "waiting" and any(call.is_asleep for call in run.calls):
                run.status = "queued"
            if run.title is None and "prompt" not in run.screened:
                run.title = text_of(body.parts)[:MAX_TITLE]
        case e.Started():
            if run.instructions is None:
                _give_to(state, run, body.agent or run.agent)
            _start(run, body, entry.at)
            if run.submitted.workflow:  # It has no turns, so each of its waits is told anew.
                run.is_set_aside = False
            elif run.is_set_aside and not (run.calls or run.inbox or state.late_results):
                run.reminder = GO_ON  # Another run has been sent its results, and has had the last word.
        case e.HandoffMade():
            _hand_off(state, run, body, entry.at)
        case e.ContextChanged():
            run.context, run.context_at = body.context, entry.position
        case e.Ended():
            _leave_unread(state, run, body)
            _stop_running(run, body.status, entry.at)
            run.ended = body
            run.is_paused = run.gave_way = False
        case e.Paused():
            _stop_running(run, "waiting", entry.at)
            run.is_paused = True
        case e.GaveWay():
            run.is_paused = run.gave_way = True
        case e.Released():
            _stop_running(run, "queued", entry.at)
        case e.Crashed():
            _crash(run, body)
        case e.Halted():
            _halt(run, body)
        case e.Resumed():
            _resume(state, run, body)
        case e.TermsChanged():
            run.submitted = replace(run.submitted, terms=body.terms)
        case e.InnerRunStarted():
            run.delegated = True
        case e.Preempted():
            run.preempted = True
        case _:
            assert_never(body)


def _show_to_agent(state: ConversationState, run: RunState | None, started: e.Started) -> None:
    """Add the notes of the starting run, and hide from its agent what another agent's hooks withheld."""
    if started.notes:
        state.notes = {**state.notes, **started.notes}
    has_output_hooks = run is not None and "output" in (*run.screened, *started.screened)
    mark = started.screened_by or (run.submitted.agent if run and has_output_hooks else "")
    if state.screened_by not in ("", mark):
        state.messages = [withheld_replies.for_agent(message, mark) for message in state.messages]
    state.screened_by = mark


def _hand_off(state: ConversationState, run: RunState, handed: e.HandoffMade, at: float) -> None:
    _stop_running(run, "queued", at)
    _give_to(state, run, handed.agent)
    run.handoffs += 1
    run.instructions = None
    run.fallbacks = run.reminders = 0


def _give_to(state: ConversationState, run: RunState, agent: str) -> None:
    """Give the run and its thread to this agent. An empty name stands for the run's entry agent."""
    run.agent = agent
    entry_agent = run.submitted.agent
    handover = None if agent in ("", entry_agent) else e.Handover(entry_agent, agent)
    if handover != state.handover:
        state.handover = handover
        state.counted = NOT_COUNTED  # That count covered another agent's instructions and tools.


def _start(run: RunState, started: e.Started, at: float) -> None:
    run.status = "running"
    run.is_paused = run.gave_way = False
    run.since = run.last_seen = at
    run.screened_by = started.screened_by
    run.screened += tuple(point for point in started.screened if point not in run.screened)
    run.notify = tuple({*run.notify, *started.notify})
    if started.trace:
        run.submitted = replace(run.submitted, trace=started.trace)
    if run.instructions is None:
        run.instructions = started.instructions


def _stop_running(run: RunState, status: RunStatus, at: float) -> None:
    if run.status == "running":
        run.elapsed += max(0, at - run.since)
    run.status = status


def _leave_unread(state: ConversationState, run: RunState, ended: e.Ended) -> None:
    """Hand the messages that the run never read to the thread, except one that a hook has refused."""
    if not run.inbox:
        return
    inbox = run.inbox[1:] if run.refused else run.inbox
    left = [e.UnreadMessage(run.id, run.first, ended.status, "prompt" in run.screened, parts) for parts in inbox]
    state.unread = tuple(sorted([*state.unread, *left], key=lambda each: each.first))


def _crash(run: RunState, crashed: e.Crashed) -> None:
    _stop_running(run, "queued", run.last_seen)
    if crashed.overtaken:
        run.calls = tuple(
            replace(call, overtaken=True) if call.intent and not call.result else call for call in run.calls
        )
    # A subagent keeps its own count, and may well be making progress.
    if not any(call.intent and call.intent.child and not call.result for call in run.calls):
        run.crashes += 1


def _halt(run: RunState, halted: e.Halted) -> None:
    if "output" in run.screened:  # The run ends with this message, so it must not quote a withheld reply.
        halted = replace(halted, message=withheld_replies.failure_message(halted.reason, halted.message))
    if run.halt is None or halted.status == "cancelled":
        run.halt = halted
    if run.status == "waiting":
        run.status = "queued"


def _resume(state: ConversationState, run: RunState, resumed: e.Resumed) -> None:
    if run.ended:
        if run.submitted.workflow:
            reopen_workflow_calls(run)
        elif any(_is_resumable(call) for call in run.last_turn):
            # No model has seen these results.
            if run.is_set_aside:
                reopened = {call.call.id for call in run.last_turn if _is_resumable(call)}
                state.late_results = tuple(each for each in state.late_results if each[0] not in reopened)
            else:
                del state.messages[-len(run.last_turn) :]
            run.calls = tuple(
                replace(call, phase=IN_PROGRESS) if _is_resumable(call) else call for call in run.last_turn
            )
            run.last_turn = ()
        run.status = "queued"
        run.halt = run.ended = None
        run.reminders = run.crashes = 0
    state.unread = tuple(each for each in state.unread if each.run != run.id)
    run.budget = (run.budget or Budget()) | resumed.budget
    run.model = resumed.model or run.model
    run.fallbacks = run.failures = run.warned_at = 0
    run.retry_at = 0
    run.setbacks = ()
    run.setbacks_before_reshaping = 0


def _is_resumable(call: CallState) -> bool:
    return isinstance(call.phase, Finished) and call.phase.resumable
