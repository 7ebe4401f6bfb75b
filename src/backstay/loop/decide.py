"""Decides what a run does next. It is pure: the same state gives the same step, in any process."""

from collections.abc import Collection
from typing import Literal, TypeAlias, assert_never

import msgspec

from backstay.core.output import SUBMIT
from backstay.journal import entries as e
from backstay.journal.clock import LONGEST_STEP
from backstay.loop.call_endings import halted_call, unfinished_call
from backstay.loop.state import CallState, RunState
from backstay.loop.state.call import (
    AwaitingApproval,
    AwaitingResult,
    AwaitingSubagent,
    Decided,
    Finished,
    InProgress,
    Proposed,
    Resolved,
    Wait,
    Woken,
)
from backstay.loop.state.pending import WITHDRAW

# What is in flight goes by a key. A call's key is its id, and this is the key of a request to the model.
MODEL = "model"
MAX_CRASHES = 5
# While a runtime is "closing", nothing starts and tools may finish. Once it is "closed", they are stopped too.
ShutdownPhase: TypeAlias = Literal["open", "closing", "closed"]


class Record(msgspec.Struct, frozen=True):
    """Add this entry, which needs no planning."""

    body: e.EntryBody


class BeginRun(msgspec.Struct, frozen=True):
    """Take the run from the queue."""


class ReadMessage(msgspec.Struct, frozen=True):
    """Add the oldest message of the inbox to the conversation."""


class CallModel(msgspec.Struct, frozen=True):
    """Send a request to the model."""


class ValidateReply(msgspec.Struct, frozen=True):
    """Check whether the last reply is an answer."""


class StartCall(msgspec.Struct, frozen=True):
    """Start this call, for the first time or again, or else end it or ask a person about it."""

    call: CallState


class CancelSubagent(msgspec.Struct, frozen=True):
    """Cancel the subagent behind this call, and end the call."""

    intent: e.CallIntent


class Idle(msgspec.Struct, frozen=True):
    """Stop what is in flight under the keys in `abort`. Then wait for something to happen, or until this time."""

    until: float | None = None
    abort: frozenset[str] = frozenset()


class ReleaseThread(msgspec.Struct, frozen=True):
    """Clean up, add this entry if there is one, and give up the thread."""

    body: e.EntryBody | None


PlannedStep: TypeAlias = BeginRun | ReadMessage | CallModel | ValidateReply | StartCall | CancelSubagent | ReleaseThread
Step: TypeAlias = PlannedStep | Record | Idle


class RunFacts(msgspec.Struct, frozen=True):
    """What the journal does not say: which tools only read, how long the run may take, and if its answer is typed."""

    reads: Collection[str]
    seconds: float | None
    structured: bool
    # The names of the tools that hand the run to another agent.
    handoffs: Collection[str] = ()


def decide(
    run: RunState, facts: RunFacts, in_flight: Collection[str], now: float, shutdown: ShutdownPhase = "open"
) -> Step:
    """Return the run's next step. `in_flight` holds the keys of the effects that are running in this process."""
    # First comes whatever keeps the run from its ordinary work.
    if run.attempt and MODEL not in in_flight:
        return Record(e.ModelRequestFailed("lost", "The attempt was cut off, and its reply is lost."))
    if run.halt:
        return _wind_down(run, run.halt, in_flight)
    if run.crashes >= MAX_CRASHES:
        message = f"Its process died {run.crashes} times in a row with no progress. Fix the cause, then resume it."
        return Record(e.Halted("failed", "crash_loop", message))
    due = run.due if run.calls else None
    if due is not None and now >= due:
        return Record(_expiry(run, now))
    if run.status == "waiting":
        return ReleaseThread(None)
    if run.status == "queued":
        return BeginRun() if shutdown == "open" else ReleaseThread(None)

    step = _next_step(run, facts, in_flight, now)
    if not isinstance(step, (Idle, CallModel, StartCall)):
        return step

    # The step would take time, so it gives way to a shutdown and to the run's time limit.
    if shutdown != "open":
        return _shut_down(run, in_flight, shutdown)
    deadline = None if facts.seconds is None else run.since + facts.seconds - run.elapsed
    if deadline is not None and now >= deadline:
        message = f"The run used its {facts.seconds:g} seconds. To go on, resume it with a larger budget."
        return Record(e.Halted("stopped", "seconds", message))
    if (due or deadline) and isinstance(step, Idle):
        return Idle(until=min(time for time in (step.until, deadline, due) if time))
    return step


def _next_step(run: RunState, facts: RunFacts, in_flight: Collection[str], now: float) -> Step:
    """Return the next step of a run that nothing holds back."""
    if run.gave_way:
        return Idle() if in_flight else ReleaseThread(e.Released())
    if run.attempt:
        return Idle()
    if run.calls and run.submitted.workflow:
        return _next_workflow_call(run, in_flight)
    if run.calls:
        return _next_call(run, facts, in_flight)
    if run.inbox:
        return ReadMessage()
    if run.answer:
        return ReleaseThread(e.Ended("completed", output=run.answer.output, structured=facts.structured))
    if run.reply:
        return ValidateReply()
    if now < run.retry_at < now + LONGEST_STEP:
        return Idle(until=run.retry_at)
    return CallModel()


def _next_call(run: RunState, facts: RunFacts, in_flight: Collection[str]) -> Step:
    """Return the step that starts the turn's next call, or else the step that waits.

    Calls go in order, except that neighbouring reads overlap, that a withdrawal comes first, and that handoffs and then
    an answer come last. No call starts for the first time while a person has yet to decide about any call of the turn.
    A deferred call keeps its place in that order, and no call passes a sleep. A message from the caller ends a sleep.
    """
    calls = run.calls
    awaits_person = False
    if len(calls) > 1:
        calls = tuple(sorted(calls, key=lambda call: _rank(call.call.name, facts)))
        awaits_person = any(call.open_request for call in calls)

    follows_a_read = follows_a_client = False
    for call in calls:
        match call.phase:
            case InProgress() | Proposed() | Decided() | Woken():
                is_under_way = call.call.id in in_flight
            case Resolved():
                return StartCall(call)
            case AwaitingResult() if call.is_asleep:
                if run.inbox:
                    return Record(e.CallWoken(call.call.id))
                break
            case AwaitingResult(deferred) if deferred.kind == "client":
                follows_a_client = True
                continue
            case AwaitingSubagent() | AwaitingResult():
                is_under_way = True
            case AwaitingApproval():
                break
            case Finished():
                continue
            case _:
                assert_never(call.phase)
        if call.intent and is_under_way:
            if call.intent.effect != "read" or call.call.name not in facts.reads:
                break
            follows_a_read = True
        elif (awaits_person and not call.intent) or (follows_a_read and call.call.name not in facts.reads):
            break
        elif follows_a_client and all(each.name != call.call.name for each in run.submitted.client_tools):
            break  # A client is given its neighbouring calls together, and keeps their order itself.
        else:
            return StartCall(call)
    return Idle() if in_flight else ReleaseThread(e.Paused())


def _next_workflow_call(run: RunState, in_flight: Collection[str]) -> Step:
    """Return the step that starts a workflow's next call, or else the step that waits.

    The function orders its calls by awaiting them, so all that are open overlap. Those that it has left behind by
    returning are closed, once none is in flight.
    """
    if run.answer:
        if in_flight:
            return Idle()
        left = run.calls[0]
        if isinstance(left.phase, Resolved):
            return StartCall(left)
        if left.intent and left.intent.child:
            return CancelSubagent(left.intent)
        return Record(unfinished_call(left, "the workflow returned without its result"))
    for call in run.calls:
        if call.call.id not in in_flight and not isinstance(call.phase, Wait):
            return StartCall(call)
    return Idle() if in_flight else ReleaseThread(e.Paused())


def _rank(tool: str, facts: RunFacts) -> tuple[bool, bool, bool]:
    """Return the key by which a call of this tool is sorted within its turn."""
    return tool != WITHDRAW, tool == SUBMIT, tool in facts.handoffs


def _expiry(run: RunState, now: float) -> e.EntryBody:
    """Return the entry that ends the first wait whose deadline has passed. There must be one."""
    call, wait = next(
        (each.call, each.phase)
        for each in run.calls
        if isinstance(each.phase, Wait) and each.phase.deadline and now >= each.phase.deadline
    )
    match wait:
        case AwaitingApproval(request):
            return e.ApprovalResolved(request.approval, call.id, "denied", reason="Nobody decided before the deadline.")
        case AwaitingSubagent() | AwaitingResult():
            return e.CallWoken(call.id)
        case _:
            assert_never(wait)


def _shut_down(run: RunState, in_flight: Collection[str], shutdown: ShutdownPhase) -> Step:
    """Return the next step towards putting the run back in the queue.

    A request to the model is stopped at once, since it can simply be made again. Tools get the grace period, and
    subagents close by themselves.
    """
    if not in_flight:
        return ReleaseThread(e.Released())
    abort = {MODEL}
    if shutdown == "closed":
        abort.update(call.call.id for call in run.calls if call.intent and not call.intent.child)
    return Idle(abort=frozenset(abort))


def _wind_down(run: RunState, halt: e.Halted, in_flight: Collection[str]) -> Step:
    """Return the next step towards ending the run. Every call gets a result, so the thread can take another prompt."""
    if in_flight:
        return Idle() if halt.drain else Idle(abort=frozenset(in_flight))
    for call in run.calls:
        if call.result:
            continue
        if call.intent and call.intent.child:
            return CancelSubagent(call.intent)
        return Record(halted_call(run, call, halt))
    return ReleaseThread(e.Ended(halt.status, halt.reason, halt.message))
