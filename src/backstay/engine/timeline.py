"""A run's entries as steps, each with how long it took and what it cost. Text is redacted and cut, as in events."""

import asyncio
from collections.abc import Iterable
from datetime import datetime
from typing import Literal

import msgspec

from backstay import events as ev
from backstay.core.names import CHILD
from backstay.core.redact import excerpt
from backstay.engine import visibility
from backstay.engine.event_stream import event_of
from backstay.engine.slices import read_thread, slices, span_of
from backstay.journal import entries as e
from backstay.journal.hook_coverage import screening_of
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord


class TimelineStep(msgspec.Struct):
    """`id` is the event that began it, and `seconds` is null while it is open.

    `step` numbers a model call for the run's prompt, `action` is a write's id, and `child` a subagent's run.
    """

    id: int
    at: datetime
    kind: Literal["message", "model", "call", "approval", "crash", "resume", "note", "end"]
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


async def first_steps(store: Store, thread: ThreadRecord, run: RunRecord, count: int) -> list[TimelineStep]:
    """Return the first `count` steps of a run. The entries after their end are not read."""
    screening = await read_thread(store, thread, lambda db: screening_of(db, run))

    def visible(db: Connection, found: list[e.Entry]) -> list[e.Entry]:
        return [visibility.visible(db, thread, screening, entry) for entry in found]

    entries: list[e.Entry] = []
    next_look = count
    async for found in slices(store, span_of(thread, run), run.first - 1, visible, of_run=run.id):
        entries += found
        if len(entries) >= next_look:
            steps = (await asyncio.to_thread(steps_of, entries))[:count]
            if len(steps) == count and all(step.seconds is not None for step in steps):
                return steps
            next_look = 2 * len(entries)
    return (await asyncio.to_thread(steps_of, entries))[:count]


def steps_of(entries: Iterable[e.Entry]) -> list[TimelineStep]:
    steps: list[TimelineStep] = []
    unfinished: dict[str, TimelineStep] = {}  # by call or approval, and the model's request under ""
    requests = starts = 0

    def begin(key: str, step: TimelineStep) -> None:
        end(key, "interrupted")  # after a crash a read simply starts again
        step.status, step.seconds, unfinished[key] = "running", None, step
        steps.append(step)

    def end(key: str, status: str, output: str = "") -> TimelineStep | None:
        if step := unfinished.pop(key, None):
            step.status, step.output, step.seconds = status, output, max(0, (event.at - step.at).total_seconds())
        return step

    for entry in entries:
        event = event_of(entry)
        head = (entry.position, event.at)
        match entry.body, event:
            case _, ev.MessageSent(text=text):
                steps.append(TimelineStep(*head, "message", input=excerpt(text)))
            case e.Started(), _:
                steps += [TimelineStep(*head, "resume")] if starts else []
                starts += 1
            case e.Crashed(), _:
                end("", "interrupted")
                steps.append(TimelineStep(*head, "crash", output="The process that drove the run died."))
            case e.ModelRequested(model=model, auxiliary=auxiliary), _:
                requests += not auxiliary
                begin("", TimelineStep(*head, "model", f"{model} ({auxiliary})" if auxiliary else model))
                steps[-1].step = None if auxiliary else requests
            case (e.ModelReplied() | e.AuxiliaryReplied()) as body, _:
                if step := end("", "ok", excerpt(getattr(event, "text", ""))):
                    step.input = excerpt(getattr(event, "reasoning", ""))
                    if used := body.tokens:
                        step.input_tokens, step.output_tokens, step.usd = used.input, used.output, used.usd
            case _, ev.AttemptFailed(message=message):
                end("", "failed", message)
            case e.CallIntent() as body, ev.CallStarted(arguments=arguments):
                action = None if body.effect == "read" or body.child else f"{entry.run}{CHILD}{body.call}"
                step = TimelineStep(*head, "call", body.tool, input=arguments, action=action, child=body.child)
                step.usd = body.usd or None
                begin(body.call, step)
            case e.CallEnded(outcome=outcome), (ev.CallFinished() | ev.CallFailed()) as ended:
                if not end(ended.call, outcome, ended.result):  # it never started
                    given = getattr(ended, "arguments", "") or ""
                    steps.append(TimelineStep(*head, "call", ended.tool, outcome, given, ended.result))
            case _, ev.ApprovalAsked() as asked:
                begin(
                    asked.approval,
                    TimelineStep(*head, "approval", asked.tool, "", asked.arguments, approval=asked.approval),
                )
            case _, ev.ApprovalDecided() as decided:
                end(decided.approval, decided.verdict, f"By {decided.by or 'its deadline'}. {decided.reason}".strip())
            case _, ev.RunEnded() as last:
                for key in list(unfinished):
                    end(key, "withdrawn" if unfinished[key].approval else "interrupted")
                steps.append(TimelineStep(*head, "end", last.reason or "", last.status, output=last.message))
            case _, ev.Note(kind=kind, text=text) if text:
                steps.append(TimelineStep(*head, "note", kind, output=text))
    return steps
