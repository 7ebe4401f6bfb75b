"""AG-UI for the waits that no approver ends: a front end's own tools, results from outside, and sleeps."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

from ag_ui import core as ui

from backstay import Agent, AsyncRuntime, ClientTool, ClientTools, ClientWait, InvalidInput, ResultWait, Run, TimeWait
from backstay.text import redact

# The stream stays open through a sleep that ends so soon.
_SHORT_SLEEP = timedelta(seconds=60)
_INTERRUPT = "wait:"


def offered_tools(agent: Agent, tools: Sequence[ui.Tool] | None) -> list[ClientTool]:
    """Return the front end's tools, or none if the agent does not take any. Many front ends always send theirs."""
    if not any(isinstance(each, ClientTools) for member in agent.team().values() for each in member.toolsets):
        return []
    return [ClientTool(each.name, each.description, each.parameters) for each in tools or ()]


async def deliver_results(rt: AsyncRuntime, body: ui.RunAgentInput) -> Run | None:
    """Resolve the client calls of the thread that the request's tool messages answer. Return the last such run."""
    results = {each.tool_call_id: each for each in body.messages if isinstance(each, ui.ToolMessage)}
    answered = None
    for run in reversed(await rt.runs(thread=body.thread_id, status="waiting") if results else ()):
        for wait in run.waits:
            if isinstance(wait, ClientWait) and (message := results.get(wait.call)):
                text = message.content if isinstance(message.content, str) else _text_of(message.content)
                if message.error and message.error.strip():
                    await rt.resolve(wait.key, error=f"{message.error}\n{text}".strip())
                else:
                    await rt.resolve(wait.key, text)
                answered = run
    return answered


def _text_of(parts: Sequence[Any]) -> str:
    return "\n".join(part.text if isinstance(part, ui.TextPart) else "[An attachment was left out.]" for part in parts)


def decisions_in(resume: Sequence[ui.ResumeEntry] | None) -> list[ui.ResumeEntry]:
    """Return the entries that answer approvals. A front end can only acknowledge any other interrupt."""
    for entry in resume or ():
        if entry.interrupt_id.startswith(_INTERRUPT) and entry.payload is not None:
            raise InvalidInput(f"{entry.interrupt_id!r:.80} takes no payload: its result comes from the host.")
    return [entry for entry in resume or () if not entry.interrupt_id.startswith(_INTERRUPT)]


def ends_stream(run: Run) -> bool:
    """Return whether the run waits for something that the stream should not stay open for."""
    if run.status != "waiting" or not run.waits:
        return False
    return bool(run.approvals) or run.wakes_at is None or run.wakes_at > datetime.now(UTC) + _SHORT_SLEEP


def client_calls(run: Run) -> list[ClientWait]:
    """Return the calls that the front end is to carry out now. An approval comes first."""
    return [] if run.approvals else [each for each in run.waits if isinstance(each, ClientWait)]


def client_call_events(run: Run, messages: Sequence[Any]) -> Iterator[ui.BaseEvent]:
    """Yield the client calls that the front end does not have yet, with their exact arguments.

    A front end runs whatever call it sees, so it is sent one only once the policy and any approver have let it start.
    """
    known = {call.id for each in messages for call in getattr(each, "tool_calls", None) or ()}
    calls = [each for each in client_calls(run) if each.call not in known]
    for call in calls:
        parent = f"{run.id}:{calls[0].call}:calls"
        yield ui.ToolCallStartEvent(tool_call_id=call.call, tool_call_name=call.tool, parent_message_id=parent)
        yield ui.ToolCallArgsEvent(tool_call_id=call.call, delta=json.dumps(dict(call.arguments)))
        yield ui.ToolCallEndEvent(tool_call_id=call.call)


def interrupts_of(run: Run) -> Iterator[ui.Interrupt]:
    """Yield an interrupt for each result and each time that the run waits for."""
    for wait in run.waits:
        if isinstance(wait, ResultWait | TimeWait):
            deadline = wait.deadline.isoformat() if wait.deadline else None
            note = redact(wait.note) if isinstance(wait, ResultWait) else f"Waiting until {deadline}."
            yield ui.Interrupt(
                id=f"{_INTERRUPT}{wait.asked_by}:{wait.call}",
                reason=f"backstay:{wait.kind}",
                message=note or f"Waiting for the result of {wait.tool}.",
                tool_call_id=wait.call if wait.asked_by == run.id else None,
                metadata={"run": wait.run, "kind": wait.kind, "tool": wait.tool, "key": wait.key, "deadline": deadline},
            )
