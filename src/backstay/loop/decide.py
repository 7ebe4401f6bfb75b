"""What a run does next. Pure: the same state gives the same step, in any process."""

from collections.abc import Collection
from typing import Literal, TypeAlias

import msgspec

from backstay.core.messages import Outcome, Text
from backstay.core.output import SUBMIT
from backstay.journal import entries as e
from backstay.journal.clock import LONGEST_STEP
from backstay.loop.state import CallState, RunState

MODEL = "model"
MAX_CRASHES = 5
ShutdownPhase: TypeAlias = Literal["open", "closing", "closed"]


class Record(msgspec.Struct, frozen=True):
    body: e.EntryBody


class BeginRun(msgspec.Struct, frozen=True):
    """Take the run from the queue."""


class ReadMessage(msgspec.Struct, frozen=True):
    """Let the oldest message of the inbox into the context."""


class CallModel(msgspec.Struct, frozen=True):
    """Make an attempt on the model."""


class ValidateReply(msgspec.Struct, frozen=True):
    """Say whether the last reply is an answer."""


class StartCall(msgspec.Struct, frozen=True):
    """Start this call, for the first time or again, or else close it or ask about it."""

    call: CallState


class CancelSubagent(msgspec.Struct, frozen=True):
    """Cancel the subagent behind this call, and close the call."""

    started: e.CallIntent


class Idle(msgspec.Struct, frozen=True):
    until: float | None = None
    abort: frozenset[str] = frozenset()


class ReleaseThread(msgspec.Struct, frozen=True):
    """Clean up, record this, and give up the thread."""

    body: e.EntryBody | None


Step: TypeAlias = (
    Record | BeginRun | ReadMessage | CallModel | ValidateReply | StartCall | CancelSubagent | Idle | ReleaseThread
)


class RunFacts(msgspec.Struct, frozen=True):
    """What the journal does not say: which tools only read, how long the run may take, how its answer is typed."""

    reads: Collection[str]
    seconds: float | None
    structured: bool


def decide(run: RunState, facts: RunFacts, flying: Collection[str], now: float, phase: ShutdownPhase = "open") -> Step:
    """`flying` holds the ids of the calls in flight in this process, and `MODEL` for an attempt."""
    if run.attempt and MODEL not in flying:
        return Record(e.ModelRequestFailed("lost", "The attempt was cut off, and its reply is lost."))
    if run.halt:
        return _wind_down(run, run.halt, flying)
    if run.crashes >= MAX_CRASHES:
        message = f"Its process died {run.crashes} times in a row with no progress. Fix the cause, then resume it."
        return Record(e.Halted("failed", "crash_loop", message))
    if overdue := _overdue(run, now):
        return Record(overdue)
    if run.status == "waiting":
        return ReleaseThread(None)
    if run.status == "queued":
        return BeginRun() if phase == "open" else ReleaseThread(None)
    step = _next(run, facts, flying, now)
    if not isinstance(step, (CallModel, StartCall, Idle)):
        return step
    if phase != "open":
        # Subagents close by themselves. Tools get the grace period; a model attempt can simply be made again.
        tools = [each.call.id for each in run.calls if each.started and not each.started.child and phase == "closed"]
        return Idle(abort=frozenset([MODEL, *tools])) if flying else ReleaseThread(e.Released())
    deadline = None if facts.seconds is None else run.since + facts.seconds - run.elapsed
    if deadline is not None and now >= deadline:
        message = f"The run used its {facts.seconds:g} seconds. To go on, resume it with a larger budget."
        return Record(e.Halted("stopped", "seconds", message))
    if isinstance(step, Idle) and ((due := run.due) or deadline):
        return Idle(min(filter(None, (step.until, deadline, due))))
    return step


def _next(run: RunState, facts: RunFacts, flying: Collection[str], now: float) -> Step:
    if run.attempt:
        return Idle()
    if run.calls:
        return _next_call(run, facts, flying)
    if run.inbox:
        return ReadMessage()
    if run.answer:
        return ReleaseThread(e.Ended("completed", output=run.answer.output, structured=facts.structured))
    if run.reply:
        return ValidateReply()
    return Idle(run.retry_at) if now < run.retry_at < now + LONGEST_STEP else CallModel()


def _next_call(run: RunState, facts: RunFacts, flying: Collection[str]) -> Step:
    """Calls go in order, except that neighbouring reads overlap, and that an answer comes after all the rest."""
    unfinished = [each for each in run.calls if each.result is None]
    undecided = reads_ahead = False
    if len(unfinished) > 1:
        unfinished.sort(key=lambda each: each.call.name == SUBMIT)
        undecided = any(each.asked for each in unfinished)
    for each in unfinished:
        if each.started and (each.call.id in flying or each.suspended):
            if each.started.effect != "read":
                break
            reads_ahead = True
        elif each.asked or (undecided and not each.started) or (reads_ahead and each.call.name not in facts.reads):
            break
        else:
            return StartCall(each)
    return Idle() if flying else ReleaseThread(e.Paused())


def _overdue(run: RunState, now: float) -> e.EntryBody | None:
    for each in run.calls:
        if each.asked and each.asked.deadline is not None and now >= each.asked.deadline:
            return e.ApprovalResolved(
                each.asked.approval, each.call.id, "denied", reason="Nobody decided before the deadline."
            )
        if each.suspended and each.suspended.until is not None and now >= each.suspended.until:
            return e.CallWoken(each.call.id)
    return None


def _wind_down(run: RunState, halt: e.Halted, flying: Collection[str]) -> Step:
    """Every call gets its result, so that the thread can take another prompt."""
    if flying:
        return Idle(abort=frozenset(() if halt.drain else flying))
    for each in run.calls:
        if each.result is None:
            if each.started and each.started.child:
                return CancelSubagent(each.started)
            return Record(
                unfinished_call(each, f"the run was {halt.status}" if halt.status != "failed" else "the run failed")
            )
    return ReleaseThread(e.Ended(halt.status, halt.reason, halt.message))


def ended(call: CallState, outcome: Outcome, text: str) -> e.CallEnded:
    arguments = call.arguments if outcome == "denied" else None
    return e.CallEnded(call.call.id, call.call.name, (Text(text),), outcome, arguments=arguments)


def unfinished_call(call: CallState, why: str) -> e.CallEnded:
    """The result of a call that will not run to its end."""
    if call.started is None:
        return ended(call, "not_started", f"Not started: {why}. Nothing was done.")
    if call.started.effect == "read":
        return ended(call, "failed", f"Failed: {why}.")
    advice = "It may or may not have happened. Check before you rely on it, and do not simply repeat it."
    return ended(call, "interrupted", f"Interrupted: {why}. {advice}")
