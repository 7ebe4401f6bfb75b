"""The interface through which the loop calls a model, one attempt at a time.

The loop does the retrying and the falling back, and records both in the journal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

from backstay.core.messages import AssistantMessage, Message, Value

# end: a whole turn, with or without calls. length: cut off by the output limit. refusal: declined or filtered.
# pause: send the turn back and the model goes on. malformed: it tried to call a tool and nothing usable came out.
StopReason: TypeAlias = Literal["end", "length", "refusal", "pause", "malformed"]
# An "answer" is a piece of the arguments of the call that submits a structured answer.
OnDelta: TypeAlias = Callable[[Literal["text", "reasoning", "answer"], str], None]


class ToolSpec(Value, frozen=True):
    """What a model is told about a tool. `schema` is the JSON schema of its arguments."""

    name: str
    description: str
    schema: dict[str, Any]


class Tokens(Value, frozen=True):
    """The usage of one attempt. `input` includes both cache counts, and `output` includes reasoning."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    usd: float | None = None


@dataclass(frozen=True, slots=True)
class Request:
    """One request to a model.

    `cache` is the same dict for each request while one process drives a run, so an endpoint can keep encoded messages
    there. `messages` usually extends the previous request's, with the same objects, and `tools` is the same tuple.

    `errand` names the purpose of an auxiliary request, such as a summary, and is empty for a request that is part of
    the conversation. `summarised` counts the replies that compaction has left out. `agent` is the name of the agent
    whose turn it is, and is not sent.
    """

    instructions: str
    messages: Sequence[Message]
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    max_output_tokens: int | None = None
    thread: str = ""
    cache: dict[object, Any] = field(default_factory=dict, repr=False, compare=False)
    errand: str = ""
    summarised: int = 0
    answer_only: bool = False  # The tools are still described, but the model may not call them.
    agent: str = ""


class Reply(Value, frozen=True):
    """A model's answer to one request.

    `tokens` is None if the provider reported no usage. `detail` explains a refusal or a malformed call.
    `announces_call` is set if the provider said that the turn holds a call, whether or not it does.
    """

    message: AssistantMessage
    stop: StopReason = "end"
    tokens: Tokens | None = None
    detail: str = ""
    announces_call: bool = False


@dataclass(frozen=True, slots=True)
class Ceiling:
    """The upper bounds on the cost of one attempt.

    The rates are the highest that can apply, in dollars per million tokens, or None if the price is unknown.
    A request may be limited to any output between the two token counts. `overhead_tokens` covers the text that the
    provider or the protocol adds to a request. `context_tokens` is the size of the window, if that is known.
    """

    input_rate: float | None
    output_rate: float | None
    max_output_tokens: int
    min_output_tokens: int = 256
    overhead_tokens: int = 0
    context_tokens: int | None = None


@runtime_checkable
class Endpoint(Protocol):
    """A model that is ready to take requests."""

    @property
    def name(self) -> str:
        """A name such as `anthropic:claude-sonnet-5-5`. It is stored, and is the `origin` of the replies."""

    @property
    def retries(self) -> int:
        """How many times a retryable failure is retried before falling back to the next model."""

    def ceiling(self, input_tokens: int) -> Ceiling:
        """Return the cost bounds for a request of at most this many tokens."""

    def takes_schema(self, schema: dict[str, Any], tools: tuple[ToolSpec, ...]) -> bool:
        """Return whether the provider's own JSON-schema mode works for this output together with these tools."""

    async def ask(self, request: Request, on_delta: OnDelta) -> Reply:
        """Make one attempt and return the reply, passing its pieces to `on_delta`. Raise `ModelError` if it fails."""


@runtime_checkable
class Discovering(Protocol):
    """An endpoint that must ask its server before `takes_schema` can answer."""

    async def discover(self) -> None:
        """Find out what the server can do, unless that is known. It never raises."""
