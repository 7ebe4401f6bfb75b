"""The interface that each protocol implements, and what the protocols share. It does no I/O."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import msgspec

from backstay.core.endpoint import Reply, Request, StopReason, Tokens, ToolSpec
from backstay.core.messages import AssistantMessage, Call, Content, Part, ToolResult
from backstay.core.model import Model
from backstay.models import finish_reasons
from backstay.models.billing import Bill

Json: TypeAlias = dict[str, Any]
Kind: TypeAlias = Literal["text", "reasoning", "answer"]
Count: TypeAlias = float | None
T = TypeVar("T")

# Providers refuse empty turns, and some insist that the roles alternate.
NO_ANSWER = "(no answer)"
# A part or a JSON value takes a few bytes to send, and up to a hundred times as many to hold.
MAX_PARTS = 10_000
MAX_VALUES = 1_000_000
_ENVELOPE = 32  # The values around each piece of a stream, which are dropped at once.
_STRING = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"?')


class Wire(Protocol):
    """The functions of a protocol's module. `history` has already put the turns in a form that can be sent."""

    HISTORY: str  # The field of the body that holds the turns.

    def path(self, target: "Target") -> str:
        """Return the path to add to the base URL."""

    def headers(self, key: str) -> dict[str, str]:
        """Return the headers that carry the key."""

    def tool(self, spec: ToolSpec) -> Json:
        """Return a tool's declaration."""

    def system(self, target: "Target", instructions: str) -> list[Json]:
        """Return the items that carry the instructions, if they go among the turns."""

    def user(self, target: "Target", results: Sequence[ToolResult], parts: Sequence[Content]) -> list[Json]:
        """Return the items for a turn of tool results and user content."""

    def assistant(self, target: "Target", parts: Sequence[Part]) -> list[Json]:
        """Return the items for a turn of the model."""

    def settings(self, target: "Target", request: Request, tools: list[msgspec.Raw]) -> Json:
        """Return the request's body without its turns."""

    def bound(self, target: "Target", body: Json, limit: int | None) -> None:
        """Lower the body's output limit to `limit`, in place."""

    def decoder(self) -> "Decoder":
        """Return a decoder for one reply."""


@dataclass(frozen=True)
class Provider:
    """One row of the table in `providers`. The patterns are matched against the start of a model's name."""

    wire: Wire
    url: str
    keys: tuple[str, ...]
    _: KW_ONLY
    url_variables: tuple[str, ...] = ()
    other_hosts: tuple[str, ...] = ()  # Its hosts other than that of `url`. A leading dot stands for any subdomain.
    root: str = ""  # Added to a base URL that has no path.
    key_header: str = ""  # In place of the protocol's own.
    local: bool = False  # Needs no key and has no price.
    prices: str = ""  # Its id in genai-prices.
    family: str = ""  # Its own models, as opposed to those of another server that speaks its protocol.
    default: str = ""
    max_output: int = 8192
    overhead: int = 300
    schema_models: str = "(?!)"  # Models whose JSON-schema mode works.
    schema_models_with_tools: str = "(?!)"  # Models whose JSON-schema mode works together with tools.
    call_ids: str = r"[\w.:-]{1,40}"
    needs_call_ids: bool = True
    cache_key: bool = False  # Takes `prompt_cache_key`.
    pdf: Literal["file", "document_url", None] = "file"  # An unknown server is sent the file, and may refuse it itself.
    # The rest are dialects of Chat Completions.
    reasoning: Callable[[str], Json] = lambda effort: {"reasoning_effort": effort}
    limit_field: str = "max_tokens"
    stream_options: bool = True
    marks_cache: str = "(?!)"  # Models that cache only when asked to.
    echoes: tuple[str, ...] = ("reasoning_content",)  # The fields in which plain reasoning is known to be taken back.
    blank_reasoning: str | None = None  # The `reasoning_content` of a turn with calls, if each must have one.
    answers_results: bool = False  # A user message may not follow a tool result.


class Target(msgspec.Struct, frozen=True):
    """A model at its provider. `official` is false on another server that speaks the provider's protocol.

    `effort` and `temperature` are the model's settings, as far as it takes them.
    """

    model: Model
    provider: Provider
    name: str
    origin: str
    url: str
    official: bool
    max_output: int
    effort: str | None
    temperature: float | None


class Reported(Exception):
    """The provider put an error where the reply should be."""

    def __init__(self, error: object) -> None:
        self.error = error


class NoFinishReason(Exception):
    """The response ended without saying why, so the reply may have been cut off."""


class TooLarge(Exception):
    """The reply passed a limit. The message is that limit, such as "64 MiB"."""


def check_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise TooLarge(f"{MAX_PARTS:,} calls or other parts")


class WireStruct(msgspec.Struct, gc=False):
    """The fields that we read of a provider's JSON."""


class Decoder(ABC):
    """Decodes one reply. Streamed pieces collect in `deltas`, which the caller empties.

    `finished` means that the response has reached its end, `closed` that nothing more will come, and `has_reason` that
    the response said why it ended.
    """

    def __init__(self) -> None:
        self.deltas: list[tuple[Kind, str]] = []
        self.finished = False
        self.closed = False
        self.has_reason = False
        self.announces_call = False
        self.has_retracted = False  # Some of what was streamed as text has turned out to be reasoning.
        self.stop: StopReason = "end"
        self.detail = ""
        self.tokens: Tokens | None = None
        self.bill = Bill()
        self._room = MAX_VALUES

    def may_be_thinking(self, is_expected: bool) -> bool:
        """Return whether the model may be thinking unseen, given whether it is one that is expected to think."""
        return False

    def finish(self, reason: str, explanation: str = "") -> None:
        """Record a finish reason. Only a known good reason leaves the turn complete, and none overrides a bad one."""
        finish = finish_reasons.meaning(reason)
        if finish is None or finish == "failure":
            raise Reported(f"The reply ended with the finish reason {reason[:100]!r}, so it may not be whole")
        self.has_reason = True
        if finish == "calls":
            self.announces_call = True
        elif self.stop in ("end", "pause") and finish != "end":
            self.stop = finish
            self.detail = (explanation or reason) if finish in ("refusal", "malformed") else ""

    def admit(self, text: bytes | str) -> None:
        """Count the values in JSON that is about to be parsed, here or later. Raise TooLarge if there are too many."""
        data = text.encode(errors="replace") if isinstance(text, str) else text
        if _values(data) > _ENVELOPE:
            self._room -= max(0, _values(_STRING.sub(b"", data, MAX_VALUES)) - _ENVELOPE)
            if self._room < 0:
                raise TooLarge(f"{MAX_VALUES:,} JSON values")

    @abstractmethod
    def event(self, data: bytes) -> bool:
        """Decode one event of a stream, and return whether it shows progress, which resets the timeout."""

    @abstractmethod
    def whole(self, data: bytes) -> None:
        """Decode a reply that was not streamed."""

    @abstractmethod
    def parts(self) -> list[Part]:
        """Return the parts of the turn, once everything has been decoded."""

    def reply(self, origin: str, *, needs_reason: bool = True) -> Reply:
        """Return the reply. Without a finish reason it is taken only if it holds calls, and all are whole."""
        parts = self.parts()
        check_parts(len(parts))
        for part in parts:
            if isinstance(part, Call):
                self.admit(part.arguments)
        if self.stop == "end":
            if needs_reason and not self.has_reason and not _has_whole_calls(parts):
                raise NoFinishReason
            parts = [_with_arguments(part) if isinstance(part, Call) else part for part in parts]
        elif self.stop == "malformed":
            parts = [part for part in parts if not isinstance(part, Call)]
        return Reply(AssistantMessage(tuple(parts), origin), self.stop, self.tokens, self.detail, self.announces_call)


def _values(data: bytes) -> int:
    return len(data) - len(data.translate(None, b",{["))


def _has_whole_calls(parts: Sequence[Part]) -> bool:
    calls = [part for part in parts if isinstance(part, Call)]
    return bool(calls) and all(is_object(call.arguments) for call in calls)


def is_object(text: str) -> bool:
    """Return whether the text is one whole JSON object."""
    try:
        return bytes(msgspec.json.decode(text, type=msgspec.Raw)).startswith(b"{")
    except (msgspec.DecodeError, UnicodeError):
        return False


def _with_arguments(call: Call) -> Call:
    return msgspec.structs.replace(call, arguments="{}") if call.arguments.strip() in ("", "null") else call


def reader(shape: type[T]) -> Callable[[bytes], T]:
    """Return a JSON parser that also accepts invalid UTF-8, and half a surrogate pair whose other half may follow."""
    decode = msgspec.json.Decoder(shape).decode

    def read(data: bytes) -> T:
        try:
            return decode(data)
        except (msgspec.DecodeError, UnicodeError):
            return msgspec.convert(json.loads(data.decode(errors="replace"), parse_constant=lambda _: None), shape)

    return read


def json_text(arguments: object) -> str:
    """Return arguments as JSON text, whether they came as text or as a value."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))


def count(*values: Count) -> int:
    """Return the sum of token counts, any of which may be missing, negative or absurdly large."""
    total = 0
    for value in values:
        if value and value > 0:
            total += int(min(value, 1e12))
    return total


def cache_key(target: Target, request: Request) -> Json:
    """Return the field that routes a thread's requests to one cache. The id is hashed, as it may name a person.

    Hashing also bounds its length.
    """
    if not (request.thread and target.official and target.provider.cache_key):
        return {}
    return {"prompt_cache_key": hashlib.sha256(request.thread.encode()).hexdigest()[:32]}
