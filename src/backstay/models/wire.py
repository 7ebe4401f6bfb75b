"""What a protocol must provide, and the few things that all of them use. No I/O."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import msgspec

from backstay.core.endpoint import Reply, Request, Stop, Tokens, ToolSpec
from backstay.core.messages import AssistantMessage, Call, Content, Part, ToolResult
from backstay.core.model import Model
from backstay.models import finish_reasons

Json: TypeAlias = dict[str, Any]
Kind: TypeAlias = Literal["text", "reasoning"]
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
    """A protocol, as a module. The turns it is given have been made sendable by `history`."""

    HISTORY: str  # The field of the body that holds the turns.

    def path(self, target: "Target") -> str: ...
    def headers(self, key: str) -> dict[str, str]: ...
    def tool(self, spec: ToolSpec) -> Json: ...
    def system(self, instructions: str) -> list[Json]: ...
    def user(self, target: "Target", results: Sequence[ToolResult], parts: Sequence[Content]) -> list[Json]: ...
    def assistant(self, target: "Target", parts: Sequence[Part]) -> list[Json]: ...
    def settings(self, target: "Target", request: Request, tools: list[msgspec.Raw]) -> Json: ...
    def bound(self, target: "Target", body: Json, limit: int | None) -> None: ...
    def decoder(self) -> "Decoder": ...


@dataclass(frozen=True)
class Provider:
    """One row of the table in `providers`. The patterns are matched against the start of a model's name."""

    wire: Wire
    url: str
    keys: tuple[str, ...]
    _: KW_ONLY
    url_variables: tuple[str, ...] = ()
    other_hosts: tuple[str, ...] = ()  # Its own, beside that of `url`. A leading dot stands for any subdomain.
    root: str = ""  # Added to a base URL that has no path.
    key_header: str = ""  # In place of the protocol's own.
    local: bool = False  # Needs no key and has no price.
    prices: str = ""  # Its id in genai-prices.
    family: str = ""  # Its own models, as opposed to those of another server that speaks its protocol.
    default: str = ""
    max_output: int = 8192
    overhead: int = 300
    schema_models: str = "(?!)"  # Those whose JSON-schema mode works,
    schema_models_with_tools: str = "(?!)"  # and works beside tools.
    call_ids: str = r"[\w.:-]{1,40}"
    needs_call_ids: bool = True
    cache_key: bool = False  # Takes `prompt_cache_key`.
    pdf: Literal["file", "document_url", None] = "file"  # A server that we do not know may answer for itself.
    # The rest are dialects of Chat Completions.
    reasoning: Callable[[str], Json] = lambda effort: {"reasoning_effort": effort}
    limit_field: str = "max_tokens"
    stream_options: bool = True
    marks_cache: str = "(?!)"  # Models that cache only when asked to.
    echoes: tuple[str, ...] = ("reasoning_content",)  # The fields in which plain reasoning is known to be taken back.
    needs_reasoning: bool = False  # Every turn with calls must carry `reasoning_content`.
    answers_results: bool = False  # A user message may not follow a tool result.


@dataclass(frozen=True)
class Target:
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
    """Reads one reply. Previews collect in `deltas`, for the caller to take away.

    `finished`: the response has reached its end. `closed`: nothing more will come. `has_reason`: it said why it ended.
    """

    def __init__(self) -> None:
        self.deltas: list[tuple[Kind, str]] = []
        self.finished = False
        self.closed = False
        self.has_reason = False
        self.announces_call = False
        self.stop: Stop = "end"
        self.detail = ""
        self.tokens: Tokens | None = None
        self._room = MAX_VALUES

    def finish(self, reason: str, explanation: str = "") -> None:
        """Take a finish reason. Only one that is known to be good leaves the turn whole, and none undoes a bad one."""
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
        """Count the values in JSON that is about to be parsed, here or by whoever gets the reply."""
        data = text.encode(errors="replace") if isinstance(text, str) else text
        if _values(data) > _ENVELOPE:
            self._room -= max(0, _values(_STRING.sub(b"", data, MAX_VALUES)) - _ENVELOPE)
            if self._room < 0:
                raise TooLarge(f"{MAX_VALUES:,} JSON values")

    @abstractmethod
    def event(self, data: bytes) -> bool:
        """Take one event of a stream, and say whether it was a sign of life."""

    @abstractmethod
    def whole(self, data: bytes) -> None:
        """Take a reply that was not streamed."""

    @abstractmethod
    def parts(self) -> list[Part]:
        """The turn, once everything has been taken."""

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
    """Say whether the text is one whole JSON object."""
    try:
        return bytes(msgspec.json.decode(text, type=msgspec.Raw)).startswith(b"{")
    except (msgspec.DecodeError, UnicodeError):
        return False


def _with_arguments(call: Call) -> Call:
    return msgspec.structs.replace(call, arguments="{}") if call.arguments.strip() in ("", "null") else call


def reader(shape: type[T]) -> Callable[[bytes], T]:
    """A JSON parser that also takes broken UTF-8, and half a surrogate pair whose other half may be yet to come."""
    decode = msgspec.json.Decoder(shape).decode

    def read(data: bytes) -> T:
        try:
            return decode(data)
        except (msgspec.DecodeError, UnicodeError):
            return msgspec.convert(json.loads(data.decode(errors="replace"), parse_constant=lambda _: None), shape)

    return read


def json_text(arguments: object) -> str:
    """Arguments as JSON text, whether they came as text or as a value."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))


def count(*values: Count) -> int:
    """The sum of token counts, any of which may be missing or absurd."""
    total = 0
    for value in values:
        if value and value > 0:
            total += int(min(value, 1e12))
    return total


def cache_key(target: Target, request: Request) -> Json:
    """Steers a thread's requests to one cache. Hashed, since a thread's id may be long or name a person."""
    if not (request.thread and target.official and target.provider.cache_key):
        return {}
    return {"prompt_cache_key": hashlib.sha256(request.thread.encode()).hexdigest()[:32]}
