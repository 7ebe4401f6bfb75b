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


class TooLarge(Exception):
    """The reply passed a limit. The message is that limit, such as "64 MiB"."""


def check_parts(count: int) -> None:
    if count > MAX_PARTS:
        raise TooLarge(f"{MAX_PARTS:,} calls or other parts")


class Shape(msgspec.Struct, gc=False):
    """The fields that we read of a provider's JSON."""


class Decoder(ABC):
    """Reads one reply. Previews collect in `deltas`, for the caller to take away.

    `finished`: what has come is a whole reply. `closed`: nothing more will come.
    """

    def __init__(self) -> None:
        self.deltas: list[tuple[Kind, str]] = []
        self.finished = False
        self.closed = False
        self.stop: Stop = "end"
        self.detail = ""
        self.tokens: Tokens | None = None
        self._room = MAX_VALUES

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

    def reply(self, origin: str) -> Reply:
        parts = self.parts()
        check_parts(len(parts))
        for part in parts:
            if isinstance(part, Call):
                self.admit(part.arguments)
        if self.stop == "end":
            parts = [_with_arguments(part) if isinstance(part, Call) else part for part in parts]
        elif self.stop == "malformed":
            parts = [part for part in parts if not isinstance(part, Call)]
        return Reply(AssistantMessage(tuple(parts), origin), self.stop, self.tokens, self.detail)


def _values(data: bytes) -> int:
    return len(data) - len(data.translate(None, b",{["))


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
