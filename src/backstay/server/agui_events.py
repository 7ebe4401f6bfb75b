"""Translates a run's events into AG-UI's, with no I/O."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ag_ui import core as ui

from backstay import Approval, Run
from backstay import events as ev
from backstay.models import Call
from backstay.server import agui_waits
from backstay.text import redact, redact_value

_METADATA = ("run", "agent", "kind", "tool", "arguments", "preview", "queued_messages")
_APPROVAL = {"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "reason": {"type": "string"}}
# For each kind of approval: AG-UI's reason, what to ask, and the payload's properties, of which the first is required.
_INTERRUPTS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "call": ("tool_call", "Allow {}?", _APPROVAL),
    "repeat": ("tool_call", "The same call of {} is pending, or may have happened. Run it again?", _APPROVAL),
    "interrupted": ("confirmation", "A call of {} was interrupted. Did it happen?", {"answer": {"type": "boolean"}}),
    "question": ("input_required", "", {"answer": {"type": "string"}}),
}


class ClientMessages:
    """The messages that the client has. A run is always read from its start, and only what is new is sent.

    Calls of the `client_tools` are left out, as they are sent only once they may start.
    """

    def __init__(self, run: str, messages: Sequence[Any], client_tools: Sequence[str] = ()) -> None:
        self._run = run
        self._client_tools = client_tools
        self._messages = {each.id: each for each in messages}
        self._reply = self._last_text = ""
        self._open: str | None = None
        self._streamed: dict[str, str] = {}
        self._calls: set[str] = set()
        self._is_result_new = False
        self.ended = False

    @property
    def messages(self) -> list[Any]:
        """The messages that the client has by now."""
        return list(self._messages.values())

    def translate(self, event: ev.Event, calls: Sequence[Call] = ()) -> Iterator[ui.BaseEvent]:
        """Yield the AG-UI events for one event of the run. `calls` are the tool calls that it asks for."""
        self.ended = isinstance(event, ev.RunEnded)
        match event:
            case ev.AttemptStarted():
                yield from self._withdraw()
                self._reply = f"{self._run}:{event.id}"
            case ev.TextDelta(text=text):
                yield from self._delta(self._reply, text)
            case ev.ReasoningDelta(text=text):
                yield from self._delta(f"{self._reply}:reasoning", text)
            case ev.OutputDelta():
                with contextlib.suppress(ValueError):  # Redaction can leave it invalid.
                    yield ui.CustomEvent(name="output_delta", value=json.loads(event.json))
            case ev.Reset() | ev.AttemptFailed(kept="") | ev.RunWaiting():
                yield from self._withdraw()
            case ev.Replied(text=text) | ev.AttemptFailed(kept=text):
                yield from self._finish(text, [each for each in calls if each.name not in self._client_tools])
            case ev.Note() if calls:  # A workflow's call is a message of its own.
                self._reply = f"{self._run}:{event.id}"
                yield from self._finish("", calls)
            case ev.CallFinished() | ev.CallFailed() if event.call in self._calls:
                id = f"{self._run}:{event.call}"
                self._is_result_new = id not in self._messages
                if self._is_result_new:
                    self._messages[id] = ui.ToolMessage(id=id, tool_call_id=event.call, content=event.result)
                    yield ui.ToolCallResultEvent(message_id=id, tool_call_id=event.call, content=event.result)
            case ev.HandedOff() if self._is_result_new:  # It comes straight after the result of its call.
                yield ui.CustomEvent(name="handoff", value={"agent": event.agent, "by": event.by})
            case ev.RunEnded(output=output):
                yield from self._withdraw()
                if output and output.strip() != self._last_text.strip():  # It is structured, or a hook replaced it.
                    self._reply = f"{self._run}:{event.id}"
                    yield from self._delta(self._reply, output)
                    yield from self._finish(output, [])

    def _delta(self, id: str, text: str) -> Iterator[ui.BaseEvent]:
        if self._reply in self._messages or id in self._messages:
            return
        if self._open != id:
            yield from self._close()
            self._open = id
            if id == self._reply:
                yield ui.TextMessageStartEvent(message_id=id, role="assistant")
            else:
                yield from (ui.ReasoningStartEvent(message_id=id), ui.ReasoningMessageStartEvent(message_id=id))
        self._streamed[id] = self._streamed.get(id, "") + text
        kind = ui.TextMessageContentEvent if id == self._reply else ui.ReasoningMessageContentEvent
        yield kind(message_id=id, delta=text)

    def _close(self) -> Iterator[ui.BaseEvent]:
        id, self._open = self._open, None
        if id == self._reply:
            yield ui.TextMessageEndEvent(message_id=id)
        elif id:
            yield from (ui.ReasoningMessageEndEvent(message_id=id), ui.ReasoningEndEvent(message_id=id))

    def _withdraw(self) -> Iterator[ui.BaseEvent]:
        """Take back the text that was streamed. The protocol can do that only by sending all messages again."""
        yield from self._close()
        if self._streamed:
            self._streamed = {}
            yield ui.MessagesSnapshotEvent(messages=self.messages)

    def _finish(self, text: str, calls: Sequence[Call]) -> Iterator[ui.BaseEvent]:
        yield from self._close()
        id = self._reply
        previous = self._messages.get(id)
        self._last_text = text
        self._calls |= {each.id for each in calls}
        tool_calls = [
            ui.ToolCall(id=c.id, function=ui.FunctionCall(name=c.name, arguments=_redacted_arguments(c))) for c in calls
        ]
        if reasoning := self._streamed.get(key := f"{id}:reasoning"):
            self._messages[key] = ui.ReasoningMessage(id=key, content=reasoning)
        if text or tool_calls:
            self._messages[id] = ui.AssistantMessage(id=id, content=text or None, tool_calls=tool_calls or None)
        self._streamed = {}
        if previous is None:
            for each in tool_calls:
                yield ui.ToolCallStartEvent(
                    tool_call_id=each.id, tool_call_name=each.function.name, parent_message_id=id
                )
                yield ui.ToolCallArgsEvent(tool_call_id=each.id, delta=each.function.arguments)
                yield ui.ToolCallEndEvent(tool_call_id=each.id)
        elif (previous.content or "", len(getattr(previous, "tool_calls", None) or ())) != (text, len(tool_calls)):
            # The client's copy of this reply was cut off.
            yield ui.MessagesSnapshotEvent(messages=self.messages)


def may_have_calls(event: ev.Event) -> bool:
    """Return whether an event is one at which calls are asked for, by a model or by a workflow."""
    return isinstance(event, ev.Replied) or (isinstance(event, ev.Note) and event.kind == "call_proposed")


def _redacted_arguments(call: Call) -> str:
    try:
        return json.dumps(redact_value(json.loads(call.arguments.strip() or "{}")))
    except (ValueError, RecursionError):
        return redact(call.arguments)


def runs_with_open_calls(messages: Sequence[Any]) -> list[str]:
    """Return the runs that made the calls for which these messages have no result, going by the messages' ids."""
    answered = {each.tool_call_id for each in messages if isinstance(each, ui.ToolMessage)}
    replies = (each for each in messages if isinstance(each, ui.AssistantMessage))
    return [each.id.rpartition(":")[0] for each in replies if any(c.id not in answered for c in each.tool_calls or ())]


def final_event(run: Run, waiting: Sequence[Run], calls: Mapping[str, str], ids: Mapping[str, Any]) -> ui.BaseEvent:
    """Return the event that ends the stream. It has the interrupts of all the thread's `waiting` runs.

    `calls` has the call id for each of their own approvals.
    """
    if pending := [each.call for each in agui_waits.client_calls(run)]:
        return ui.RunFinishedEvent(**ids, outcome=ui.RunFinishedSuccessOutcome(pending_tool_call_ids=pending))
    if run.status in ("failed", "stopped"):
        return ui.RunErrorEvent(message=run.message, code=run.reason)
    result = redact_value(run.json_output)
    interrupts = []
    for other in waiting:
        interrupts += [_interrupt(each, calls.get(each.id)) for each in other.approvals]
        interrupts += agui_waits.interrupts_of(other)
    if interrupts:
        return ui.RunFinishedEvent(**ids, result=result, outcome=ui.RunFinishedInterruptOutcome(interrupts=interrupts))
    if run.status == "cancelled":
        return ui.RunFinishedEvent(**ids, outcome=ui.RunFinishedCancelledOutcome())
    return ui.RunFinishedEvent(**ids, result=result, outcome=ui.RunFinishedSuccessOutcome())


def _interrupt(approval: Approval, call: str | None) -> ui.Interrupt:
    reason, question, properties = _INTERRUPTS[approval.kind]
    if approval.kind == "question" and "schema" in approval.arguments:
        properties = {"answer": approval.arguments["schema"]}
    return ui.Interrupt(
        id=approval.id,
        reason=reason,
        message=question.format(approval.tool) or str(approval.arguments.get("question", "")),
        tool_call_id=call,
        response_schema={"type": "object", "properties": properties, "required": [next(iter(properties))]},
        expires_at=approval.deadline.isoformat() if approval.deadline else None,
        metadata={key: getattr(approval, key) for key in _METADATA},
    )
