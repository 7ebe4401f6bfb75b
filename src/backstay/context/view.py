"""The prompt as a pure function of a thread's messages and the `PromptView` in its latest compaction.

It is a head (the summary and what is kept word for word), then each message from the compaction's `start` on. A message
is shown the same way for as long as the view stands, so each request extends the one before.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from backstay.context import tokens
from backstay.core.messages import (
    AssistantMessage,
    Call,
    Document,
    Image,
    Message,
    Text,
    ToolResult,
    UserMessage,
    Value,
)
from backstay.core.text import tagged
from backstay.journal import entries as e
from backstay.loop.state import State

NOTICE = (
    "[The earlier conversation has been compacted. What follows is a record of it, not a new request. "
    "Do not repeat it or reply to it: go on with the task.]"
)
_SHORT_RESULT = 200
_LONGEST_PREVIEW = 2000


class PendingSummary(Value, frozen=True):
    """A summary that has batches to go, up to message `until`. It has `read` so many characters of the next turn.

    `batch` and `limit` are the most tokens that go into one request, and that the summary may have.
    """

    until: int
    batch: int
    limit: int
    focus: str = ""
    read: int = 0


class PromptView(Value, frozen=True):
    """How a compaction shows the conversation. It is stored: add fields with defaults, and change none."""

    summary: str = ""
    notice: str = ""
    # How many of the model's replies the summary stands for.
    replies: int = 0
    # Word for word: the current request's messages by number, results by their call, and facts from the journal.
    request: dict[int, UserMessage] = msgspec.field(default_factory=dict)
    results: dict[str, UserMessage] = msgspec.field(default_factory=dict)
    pinned: tuple[str, ...] = ()
    interrupted: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    pending: tuple[str, ...] = ()
    # Before these message numbers, results are masked and replies lose their reasoning.
    masked: int = 0
    unsigned: int = 0
    # A result of more tokens is shown as a preview, unless that is 0. Those of the `exempt` tools stay whole.
    preview: int = 0
    exempt: tuple[str, ...] = ()
    # The name under which the recall tool is offered, if it is.
    recall: str = ""
    # For a model: the window that it was said to have (0 if none), and the one that its provider named.
    windows: dict[str, tuple[int, int]] = msgspec.field(default_factory=dict)
    job: PendingSummary | None = None


_BLANK = PromptView()


def view_of(compacted: e.Compacted | None) -> PromptView:
    """Return the view that a compaction holds, or else the one that changes nothing."""
    return msgspec.convert(compacted.view, PromptView, str_keys=True) if compacted and compacted.view else _BLANK


def entry_for(view: PromptView, start: int, message: str) -> e.Compacted:
    """Return the compaction that applies this view to the messages from `start` on."""
    return e.Compacted(start, msgspec.json.decode(msgspec.json.encode(view)), message)


def prompt(view: PromptView, messages: Sequence[Message], start: int) -> Iterator[tuple[str, Message]]:
    """Yield each message of the prompt, with its kind. `messages` are those from number `start` on."""
    yield from head(view)
    for number, message in enumerate(messages, start):
        yield message.role if result_of(message) is None else "results", shown(view, number, message)


def sizes(messages: Iterable[tuple[str, Message]], count: tokens.Count = tokens.estimate) -> Counter[str]:
    """Return the tokens of these messages, added up by kind."""
    total = Counter[str]()
    for kind, message in messages:
        total[kind] += tokens.of_message(message, count)
    return total


def head(view: PromptView) -> Iterator[tuple[str, UserMessage]]:
    """Yield the messages that stand for the summarised part of the conversation, each with its kind."""
    if view.summary:
        hint = f"\n[{view.recall}(query=...) searches the original messages.]" if view.recall else ""
        yield "summary", UserMessage((Text(f"{view.notice or NOTICE}\n{tagged('summary', view.summary)}{hint}"),))
    lists = (
        ("pinned", "Facts that still hold", view.pinned),
        ("interrupted", "Calls that may or may not have happened. Check, and do not simply repeat", view.interrupted),
        ("pending", "Calls that are pending, unless a later message gives the result. Do not repeat", view.pending),
        ("changed", "What the calls have changed, latest last", view.changed),
    )
    if facts := [tagged(tag, "\n".join([f"{title}:", *lines])) for tag, title, lines in lists if lines]:
        yield "kept", UserMessage((Text("\n".join(facts)),))
    yield from (("kept", each) for each in view.results.values())
    yield from (("user", each) for each in view.request.values())


def shown(view: PromptView, number: int, message: Message) -> Message:
    """Return the message as this view shows it: whole, masked, or as a preview."""
    if isinstance(message, AssistantMessage):
        return without_signatures(message) if number < view.unsigned else message
    if (tool := result_of(message)) is None or tool in view.exempt:
        return message
    is_open = isinstance(message, ToolResult) and message.outcome in ("interrupted", "pending")
    text = written(message)
    images = [part for part in message.parts if isinstance(part, Image)]
    if number < view.masked and not is_open and (len(text) > _SHORT_RESULT or media(message)):
        hint = f" {view.recall}(message={number}) reads it." if view.recall else ""
        return msgspec.structs.replace(message, parts=(Text(f"[An old result, left out.{hint}]"),))
    if not is_large(text, view.preview):
        return message
    size = min(view.preview // 2, _LONGEST_PREVIEW)
    first = tokens.fitting(text, size * 3 // 4)
    reversed_tail = text[: -8 * size : -1]
    last = tokens.fitting(reversed_tail, size // 4)
    hint = f" {view.recall}(message={number}, offset={first}) reads on." if view.recall else ""
    gap = f"\n[{len(text) - first - last:,} of {len(text):,} characters left out.{hint}]\n"
    return msgspec.structs.replace(message, parts=(Text(text[:first] + gap + text[-last:]), *images))


def result_of(message: Message) -> str | None:
    """Return the tool whose result the message is, be it a late one, or None if it is no result."""
    if isinstance(message, ToolResult):
        return message.tool
    return message.result_of if isinstance(message, UserMessage) and message.result_of else None


def is_large(text: str, limit: int) -> bool:
    """Return whether the text has more than `limit` tokens, where 0 means no limit. Its length often tells."""
    if limit <= 0 or tokens.MOST * len(text) <= limit:
        return False
    return len(text) > 4 * limit or tokens.estimate(text) > limit


def written(message: Message) -> str:
    """Return the message as plain text, with its documents and calls."""
    if len(message.parts) == 1 and isinstance(message.parts[0], Text):
        return message.parts[0].text
    calls = (f"{part.name}({part.arguments})" for part in message.parts if isinstance(part, Call))
    documents = (part.quoted() for part in message.parts if isinstance(part, Document))
    return "\n".join(filter(None, [message.text, *documents, *calls]))


def media(message: Message) -> list[Image | Document]:
    """Return the message's images and PDFs, of which `written` gives no more than the text."""
    return [part for part in message.parts if isinstance(part, Image) or (isinstance(part, Document) and part.pdf)]


def turns(messages: Sequence[Message], start: int) -> list[int]:
    """Return the numbers at which the conversation can be cut without parting a call from its results.

    The last of them is the conversation's end.
    """
    inside = (number for number, each in enumerate(messages, start) if not isinstance(each, ToolResult))
    return [*inside, start + len(messages)]


def without_signatures(message: AssistantMessage) -> AssistantMessage:
    """Return the reply without its reasoning and its origin, so that it is sent as another model's would be.

    Signed reasoning is bound to all that came before it, which a compaction changes.
    """
    if all(isinstance(part, Text | Call) and not part.extra for part in message.parts):
        return message
    kept = (part for part in message.parts if isinstance(part, Text | Call))
    parts = tuple(msgspec.structs.replace(part, extra=None) for part in kept)
    return AssistantMessage(parts, screened=message.screened)


class RenderedPrompt:
    """The prompt under one view. Keeping it up to date costs only as much as what is new."""

    def __init__(self, state: State, count: tokens.Count) -> None:
        self.view = view_of(state.compacted)
        self.messages: list[Message] = [message for _, message in head(self.view)]
        self._compacted = state.compacted
        self._count = count
        self._head = len(self.messages)
        self._last: Message | None = None
        self._sized = self._size = 0

    def follows(self, state: State) -> bool:
        """Return whether the state continues what was rendered. It does not if a draft was dropped meanwhile."""
        known = len(self.messages) - self._head
        return state.compacted is self._compacted and (
            not known or (known <= len(state.messages) and state.messages[known - 1] is self._last)
        )

    def extend(self, state: State) -> None:
        """Add the state's new messages."""
        known = len(self.messages) - self._head
        if new := state.messages[known:]:
            self._last = new[-1]
            numbered = enumerate(new, state.offset + known)
            self.messages += [shown(self.view, number, each) for number, each in numbered] if self._compacted else new

    def size(self) -> int:
        """Return an estimate of the messages' tokens."""
        self._size += sum(tokens.of_message(each, self._count) for each in self.messages[self._sized :])
        self._sized = len(self.messages)
        return self._size
