"""Messages and attachments as a client sees them, with secrets redacted."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from backstay import Document, Image, Message
from backstay.models import ToolResult
from backstay.text import redact
from backstay.types import AssistantMessage, ThreadMessage


@dataclass(frozen=True)
class Attachment:
    name: str
    media_type: str
    size: int


@dataclass(frozen=True)
class CallView:
    """`arguments` is JSON text as the model wrote it, which may be broken."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class MessageView:
    """A message. `run` is null if it was inherited or imported. A `notice` comes from the runtime, not a person.

    A notice that has a `tool` brings the result of a call whose `outcome` was "pending". `edits` has, by the id of the
    call, the arguments that an approver or a hook gave to calls between this message and the next.
    """

    index: int
    role: str
    run: str | None
    notice: bool
    text: str
    attachments: list[Attachment]
    reasoning: str = ""
    calls: tuple[CallView, ...] = ()
    call: str | None = None
    tool: str | None = None
    outcome: str | None = None
    edits: Mapping[str, str] = field(default_factory=dict)


def message_view(index: int, message: Message, *, run: str | None = None, notice: bool = False) -> MessageView:
    """Return a message as it is sent to a client. Redacting takes time, so call this off the event loop."""
    view = MessageView(
        index=index,
        role=message.role,
        run=run,
        notice=notice,
        text=redact(message.text),
        attachments=[describe_attachment(each) for each in attachments_of(message)],
    )
    if isinstance(message, AssistantMessage):
        calls = tuple(CallView(each.id, each.name, redact(each.arguments)) for each in message.calls)
        return replace(view, reasoning=redact(message.reasoning), calls=calls)
    if isinstance(message, ToolResult):
        return replace(view, call=message.call, tool=message.tool, outcome=message.outcome)
    return replace(view, tool=message.result_of or None)


def thread_message_view(stored: ThreadMessage) -> MessageView:
    """Return a thread's message as it is sent to a client. Call this off the event loop too."""
    view = message_view(stored.index, stored.as_written, run=stored.run, notice=stored.is_notice)
    return replace(view, edits={call: redact(arguments) for call, arguments in stored.edits.items()})


def attachments_of(message: Message) -> list[Image | Document]:
    """Return the pictures and documents in a message."""
    return [part for part in message.parts if isinstance(part, Image | Document)]


def describe_attachment(part: Image | Document) -> Attachment:
    """Return the name, type and size of an attachment."""
    if isinstance(part, Image):
        return Attachment(part.name, part.media_type, len(part.data))
    if part.pdf:
        return Attachment(part.name, "application/pdf", len(part.pdf))
    return Attachment(part.name, "text/plain", len(part.text.encode()))
