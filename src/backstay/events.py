"""The events that `Runtime.events` yields. Text is redacted, and a tool's input and output are cut in the middle.

An event with an `id` is a journal entry: pass the last one seen as `after` to go on with none missed or repeated.
The others are previews. Since the last `Reset`, an attempt's `TextDelta`s add up to the text of its `Replied`.
"""

from datetime import datetime

import msgspec

from backstay.core.messages import Outcome

__all__ = [
    "ApprovalAsked",
    "ApprovalDecided",
    "AttemptFailed",
    "AttemptStarted",
    "CallFailed",
    "CallFinished",
    "CallStarted",
    "CallWaiting",
    "Event",
    "HandedOff",
    "MessageSent",
    "Note",
    "OutputDelta",
    "Progress",
    "ReasoningDelta",
    "Replied",
    "Reset",
    "RunEnded",
    "RunStarted",
    "RunWaiting",
    "TextDelta",
]


class Event(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    """Something that happened in a run. `id` is its position in the journal, or None if it is only a preview."""

    run: str
    at: datetime
    id: int | None = None

    @property
    def type(self) -> str:
        """The event's name in JSON, such as "text_delta"."""
        return str(self.__struct_config__.tag)


class TextDelta(Event, frozen=True, tag="text_delta"):
    """A piece of a reply's text, as it is streamed. `attempt` is the id of its `AttemptStarted`."""

    attempt: int
    text: str


class ReasoningDelta(Event, frozen=True, tag="reasoning_delta"):
    """A piece of the model's reasoning, as it is streamed. `attempt` is the id of its `AttemptStarted`."""

    attempt: int
    text: str


class OutputDelta(Event, frozen=True, tag="output_delta"):
    """The structured answer so far, as valid JSON that replaces the one before. It may not fit its type yet.

    The last one of a run that completes is the accepted answer. `attempt` is the id of an `AttemptStarted`.
    """

    attempt: int
    json: str


class Reset(Event, frozen=True, tag="reset"):
    """The deltas of this attempt so far are void, and should be discarded."""

    attempt: int


class Progress(Event, frozen=True, tag="progress"):
    """A running tool has reported its progress, or a part of its output."""

    call: str
    text: str


class MessageSent(Event, frozen=True, tag="message_sent"):
    """A message was sent to the run: its prompt, or a later message that steers it."""

    text: str


class RunStarted(Event, frozen=True, tag="run_started"):
    """The run left the queue. This happens at first, and again after each wait, crash or handoff."""


class AttemptStarted(Event, frozen=True, tag="attempt_started"):
    """A request to the model has begun."""

    model: str


class Replied(Event, frozen=True, tag="replied"):
    """The model has replied. `stop` says why its reply ended. A count or a cost that is not known is None."""

    text: str
    reasoning: str
    stop: str
    input_tokens: int | None
    output_tokens: int | None
    usd: float | None


class AttemptFailed(Event, frozen=True, tag="attempt_failed"):
    """A request to the model failed. `kept` is the streamed text that a cancelled run keeps."""

    reason: str
    message: str
    kept: str


class CallStarted(Event, frozen=True, tag="call_started"):
    """A tool call has started. `arguments` is JSON text. `child` is the run to follow, if it is a subagent."""

    call: str
    tool: str
    arguments: str
    child: str | None


class CallWaiting(Event, frozen=True, tag="call_waiting"):
    """A tool call has begun to wait. `kind` is "result", "time" or "client". `Run.waits` says more."""

    call: str
    tool: str
    kind: str
    key: str
    note: str
    deadline: datetime | None


class CallFinished(Event, frozen=True, tag="call_finished"):
    """A tool call has succeeded."""

    call: str
    tool: str
    result: str


class CallFailed(Event, frozen=True, tag="call_failed"):
    """A tool call did not succeed.

    `outcome` is "failed", "not_started", "denied" or "interrupted". A denied call has its `arguments`.
    """

    call: str
    tool: str
    outcome: Outcome
    result: str
    arguments: str | None


class ApprovalAsked(Event, frozen=True, tag="approval_asked"):
    """A person was asked to decide about a call.

    Show an approver `Run.approvals` instead of this event, because only there are the arguments whole.
    """

    approval: str
    kind: str
    tool: str
    arguments: str


class ApprovalDecided(Event, frozen=True, tag="approval_decided"):
    """An approval was decided. `by` is None if its deadline passed. `arguments` is set if the call was edited."""

    approval: str
    verdict: str
    by: str | None
    reason: str
    call: str = ""
    arguments: str | None = None


class HandedOff(Event, frozen=True, tag="handed_off"):
    """The agent `by` has handed the conversation to `agent`, which goes on in the same run."""

    agent: str
    by: str


class RunWaiting(Event, frozen=True, tag="run_waiting"):
    """The run has begun to wait, and no process drives it."""


class RunEnded(Event, frozen=True, tag="run_ended"):
    """The run has ended. `output` is the answer's text or JSON, and is never cut."""

    status: str
    reason: str | None
    message: str
    output: str | None


class Note(Event, frozen=True, tag="note"):
    """Any other entry of the journal, such as "crashed", "resumed" or "hooked". More kinds may be added."""

    kind: str
    text: str
