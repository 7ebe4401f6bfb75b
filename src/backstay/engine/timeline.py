"""A run's entries as steps, each with how long it took and what it cost. Text is redacted and cut, as in events."""

import asyncio
import functools
from collections.abc import Iterable
from datetime import datetime
from typing import Literal

import msgspec

from backstay import events as ev
from backstay.core.endpoint import Tokens
from backstay.core.names import CHILD
from backstay.core.redact import excerpt
from backstay.engine import usage, visibility
from backstay.engine.event_stream import event_of
from backstay.engine.slices import read_thread, slices, span_of
from backstay.journal import entries as e
from backstay.journal import ledger, runs
from backstay.journal.hook_coverage import coverage_of
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord

_MODEL_REQUEST = ""


class TimelineStep(msgspec.Struct):
    """One step of a run. `id` is the event that began it, and `seconds` is None while it is unfinished.

    `step` numbers a model call for the run's prompt, `action` is a write's id, and `child` a subagent's run, whose
    tokens and cost the step has. If it is `unreported`, those are the reservation that was charged for want of a
    report. An approval that was edited has the call as it was asked in `original`, and as it was approved in `input`.
    """

    id: int
    at: datetime
    kind: Literal["message", "model", "call", "approval", "handoff", "crash", "resume", "note", "end"]
    name: str = ""
    status: str = "ok"
    input: str = ""
    output: str = ""
    seconds: float | None = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    usd: float | None = None
    step: int | None = None
    action: str | None = None
    child: str | None = None
    approval: str | None = None
    unreported: bool = False
    original: str | None = None


async def first_steps(store: Store, thread: ThreadRecord, run: RunRecord, count: int) -> list[TimelineStep]:
    """Return the first `count` steps of a run. The entries after their end are not read."""
    steps = await _read_steps(store, thread, run, count)
    # After a crash or a resume, one subagent may have several steps.
    first_with_child = {step.child: step for step in reversed(steps) if step.child}
    for child, step in first_with_child.items():
        used = await store.read(functools.partial(_usage_of, run=child))
        step.input_tokens, step.output_tokens = used.input_tokens, used.output_tokens
        step.usd = None if used.usd is None else used.usd + (step.usd or 0)
    return steps


def _usage_of(db: Connection, run: str) -> usage.Usage:
    record = runs.find(db, run)
    return usage.of_run(ledger.of_run(db, record.account) if record else ())


async def _read_steps(store: Store, thread: ThreadRecord, run: RunRecord, count: int) -> list[TimelineStep]:
    screening = await read_thread(store, thread, lambda db: coverage_of(db, run))

    def visible(db: Connection, found: list[e.Entry]) -> list[e.Entry]:
        return [visibility.visible(db, thread, screening, entry) for entry in found]

    entries: list[e.Entry] = []
    next_check = count
    async for found in slices(store, span_of(thread, run), run.first - 1, visible, of_run=run.id):
        entries += found
        if len(entries) >= next_check:
            steps = (await asyncio.to_thread(steps_of, entries))[:count]
            if len(steps) == count and all(step.seconds is not None for step in steps):
                return steps
            next_check = 2 * len(entries)
    return (await asyncio.to_thread(steps_of, entries))[:count]


def steps_of(entries: Iterable[e.Entry]) -> list[TimelineStep]:
    """Return the steps that a run's entries make, in the order in which they began."""
    steps: list[TimelineStep] = []
    unfinished: dict[str, TimelineStep] = {}  # The key is the id of a call or an approval, or `_MODEL_REQUEST`.
    requests = 0
    has_started = False
    hold: Tokens | None = None  # what is reserved for the open request

    def begin(key: str, step: TimelineStep) -> None:
        end(key, "interrupted")  # After a crash, a read starts again under the same id.
        step.status = "running"
        step.seconds = None
        unfinished[key] = step
        steps.append(step)

    def end(key: str, status: str, output: str = "") -> TimelineStep | None:
        if step := unfinished.pop(key, None):
            if key == _MODEL_REQUEST and hold:
                _charge(step, hold, unreported=True)
            step.status = status
            step.output = output
            step.seconds = max(0, (event.at - step.at).total_seconds())
        return step

    for entry in entries:
        event = event_of(entry)
        new_step = functools.partial(TimelineStep, entry.position, event.at)
        match entry.body, event:
            case _, ev.MessageSent(text=text):
                steps.append(new_step("message", input=excerpt(text)))
            case e.Started(), _:
                if has_started:
                    steps.append(new_step("resume"))
                has_started = True
            case e.HandoffMade(agent=agent, by=by), _:
                steps.append(new_step("handoff", name=agent, output=f"{by} handed the conversation to {agent}."))
                has_started = False  # The other agent's start is no resume.
            case e.Crashed(), _:
                end(_MODEL_REQUEST, "interrupted")
                steps.append(new_step("crash", output="The process that drove the run died."))
            case e.ModelRequested(model=model, auxiliary=auxiliary) as requested, _:
                if auxiliary:
                    begin(_MODEL_REQUEST, new_step("model", name=f"{model} ({auxiliary})"))
                else:
                    requests += 1
                    begin(_MODEL_REQUEST, new_step("model", name=model, step=requests))
                hold = requested.hold
            case (e.ModelReplied() | e.AuxiliaryReplied()) as body, _:
                if step := end(_MODEL_REQUEST, "ok", excerpt(getattr(event, "text", ""))):
                    step.input = excerpt(getattr(event, "reasoning", ""))
                    if used := body.tokens:
                        _charge(step, used, unreported=False)
            case e.ModelRequestFailed(free=is_free), ev.AttemptFailed(message=message):
                hold = None if is_free else hold
                end(_MODEL_REQUEST, "failed", message)
            case e.CallIntent() as body, ev.CallStarted(arguments=arguments):
                action = None if body.effect == "read" or body.child else f"{entry.run}{CHILD}{body.call}"
                step = new_step("call", name=body.tool, input=arguments, action=action, child=body.child)
                step.usd = body.usd or None
                begin(body.call, step)
            case _, ev.CallWaiting(call=call, note=text) if call in unfinished:
                unfinished[call].status, unfinished[call].output = "waiting", text
            case e.CallEnded(outcome=outcome), (ev.CallFinished() | ev.CallFailed()) as ended:
                if not end(ended.call, outcome, ended.result):  # The call never started.
                    given = getattr(ended, "arguments", "") or ""
                    steps.append(new_step("call", name=ended.tool, status=outcome, input=given, output=ended.result))
            case _, ev.ApprovalAsked() as asked:
                begin(
                    asked.approval,
                    new_step("approval", name=asked.tool, input=asked.arguments, approval=asked.approval),
                )
            case _, ev.ApprovalDecided() as decided:
                outcome_text = f"By {decided.by or 'its deadline'}. {decided.reason}".strip()
                if (step := end(decided.approval, decided.verdict, outcome_text)) and decided.arguments:
                    step.original, step.input = step.input, decided.arguments
            case _, ev.RunEnded() as last:
                for key in list(unfinished):
                    end(key, "withdrawn" if unfinished[key].approval else "interrupted")
                steps.append(new_step("end", name=last.reason or "", status=last.status, output=last.message))
            case _, ev.Note(kind=kind, text=text) if text:
                steps.append(new_step("note", name=kind, output=text))
    return steps


def _charge(step: TimelineStep, used: Tokens, *, unreported: bool) -> None:
    """Give a step its tokens and cost. As in the ledger, a cost that is not known stays that of the reservation."""
    step.input_tokens = used.input
    step.output_tokens = used.output
    step.usd = step.usd if used.usd is None else used.usd
    step.unreported = unreported
