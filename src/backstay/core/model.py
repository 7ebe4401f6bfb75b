"""Describes which model to call, and with which settings. `backstay.models` turns the description into an endpoint."""

import inspect
import json
import math
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable
from urllib.parse import urlsplit

from typing_extensions import TypeIs

from backstay.core.caller import RunInfo
from backstay.core.endpoint import Endpoint
from backstay.core.errors import DefinitionError

_CHOICES: dict[str, tuple[object, ...]] = {
    "reasoning": (None, "off", "low", "medium", "high"),
    "stream": (True, False),
    "tools": ("native", "text"),
    "output_mode": ("auto", "tool", "native"),
}
# Setting these would break the conversation, or multiply the cost past what a budget reserved.
_RESERVED_OPTIONS = {"model", "messages", "input", "contents", "stream", "n", "previous_response_id"}


@dataclass(frozen=True, kw_only=True)
class Price:
    """A model's price in dollars per million tokens. The cache rates default to the input rate."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name, rate in vars(self).items():
            if not (_at_least(rate, 0) or (rate is None and name.startswith("cache"))):
                raise DefinitionError(f"Price({name}={rate!r}): give dollars per million tokens, a number from 0 up.")


@runtime_checkable
class PydanticModel(Protocol):
    """A model object of Pydantic AI. It is recognised by its attributes, so that nothing has to import that package."""

    @property
    def system(self) -> str: ...
    @property
    def model_name(self) -> str: ...
    def request_stream(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclass(frozen=True)
class Model:
    """A model, as `provider:name`, with its settings.

    Args:
        name: Such as `anthropic:claude-sonnet-5-5`, or `openai-chat:NAME` for any compatible server.
        base_url: Where the API is, as the vendor's SDK takes it.
        api_key: By default the provider's variable is read for each request. `""` sends no key.
        context_tokens: The size of the model's window.
        max_output_tokens: The most that one reply may use, reasoning included.
        price: Replaces the listed price. A money limit needs one or the other.
        temperature: Left to the provider unless given.
        reasoning: How hard the model thinks. Left to the provider unless given.
        headers: Added to each request. Their values are treated as secrets.
        timeout: Seconds that the provider may stay silent. Pings do not count.
        max_concurrent_requests: The most requests in flight to this model from one runtime.
        retries: How many times a temporary failure is retried before falling back to the next model.
        stream: False asks for the reply in one piece.
        tools: `"text"` describes the tools in the prompt, for a model without tool calling.
        output_mode: How structured output is asked for: by a submit `"tool"`, in the provider's `"native"` JSON-schema
            mode, or, with `"auto"`, natively where that is known to work.
        options: Merged into the request body as they are. A value of None removes a field.
        via: A Pydantic AI model, which makes the requests. `name` is then only a label, and `options` are its settings.
    """

    name: str
    _: KW_ONLY
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    context_tokens: int | None = None
    max_output_tokens: int | None = None
    price: Price | None = None
    temperature: float | None = None
    reasoning: Literal["off", "low", "medium", "high"] | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    timeout: float = 300
    max_concurrent_requests: int | None = None
    retries: int = 3
    stream: bool = True
    tools: Literal["native", "text"] = "native"
    output_mode: Literal["auto", "tool", "native"] = "auto"
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    via: PydanticModel | None = field(default=None, repr=False, hash=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) and isinstance(self.name, PydanticModel):
            raise DefinitionError("Give a Pydantic AI model its settings as Model('provider:name', via=model, ...).")
        if not (isinstance(self.name, str) and self.name.strip().isprintable() and 0 < len(self.name.strip()) <= 256):
            raise DefinitionError("A model's name is 1 to 256 characters of text, as in 'anthropic:claude-sonnet-5-5'.")
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, "one of " + ", ".join(map(repr, choices)))
        for name in ("context_tokens", "max_output_tokens", "max_concurrent_requests"):
            value = getattr(self, name)
            self._require(name, value is None or (type(value) is int and value > 0), "a whole number from 1 up")
        self._require("retries", type(self.retries) is int and 0 <= self.retries <= 100, "a whole number from 0 to 100")
        self._require("timeout", _at_least(self.timeout, 0.001), "a number of seconds above 0")
        self._require("temperature", self.temperature is None or _at_least(self.temperature, 0), "a number from 0 up")
        self._require("price", isinstance(self.price, Price | None), "a Price(input=, output=)")
        self._require("api_key", isinstance(self.api_key, str | None), "a string")
        self._require("base_url", self.base_url is None or is_url(self.base_url), "an http:// or https:// URL")
        self._require("headers", _are_headers(self.headers), "a dict of header names and one-line ASCII strings")
        self._require("options", _is_json_object(self.options), "a dict of JSON values")
        reserved = ", ".join(sorted(_RESERVED_OPTIONS & self.options.keys()))
        self._require("options", not reserved, f"free of {reserved}, which Backstay decides")
        if self.via is not None:
            self._require("via", isinstance(self.via, PydanticModel), "a Pydantic AI model")
            for name in ("base_url", "api_key", "headers"):
                self._require(name, not getattr(self, name), "given to the Pydantic AI model's provider instead")

    @property
    def via_settings(self) -> Mapping[str, Any]:
        """Return the settings of the Pydantic AI model given as `via`, if there is one.

        :meta private:
        """
        return getattr(self.via, "settings", None) or {}

    def __repr__(self) -> str:
        return f"Model({self.name!r})"  # Even `base_url` may hold a password.

    def _require(self, setting: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise DefinitionError(f"Model({self.name!r}): {setting}= must be {wanted}.")


Models: TypeAlias = str | Model | Endpoint | PydanticModel | Sequence[str | Model | Endpoint | PydanticModel]
"""A model, its name, or a list of those that are tried in turn."""


ModelFunction: TypeAlias = Callable[[RunInfo[Any]], Models | Awaitable[Models]]
"""A function, sync or async, that returns the model for one run."""


def is_model_function(given: object) -> TypeIs[ModelFunction]:
    """Return whether an agent's `model=` is a function of the run, and not a model."""
    return callable(given) and not isinstance(given, Endpoint | PydanticModel)


def check_model_function(label: str, given: object) -> None:
    """Raise DefinitionError if `model=` is a function that cannot be called with the run alone."""
    if is_model_function(given):
        try:
            inspect.signature(given).bind(None)
        except (TypeError, ValueError):
            raise DefinitionError(f"{label}: a model function takes the run, as in lambda run: Model(...).") from None


def is_url(url: object) -> bool:
    """Return whether the value is an http or https URL with a host and a valid port."""
    if not isinstance(url, str) or not re.fullmatch(r"(?i)\s*https?://\S+\s*", url) or not url.strip().isprintable():
        return False
    try:
        parts = urlsplit(url.strip())
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _at_least(value: Any, least: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value < math.inf


def _are_headers(headers: object) -> bool:
    return isinstance(headers, Mapping) and all(
        isinstance(name, str) and isinstance(value, str) and re.fullmatch(r"[\w.-]+\n[ -~]*", f"{name}\n{value}", re.A)
        for name, value in headers.items()
    )


def _is_json_object(options: object) -> bool:
    try:
        return isinstance(options, Mapping) and bool(json.dumps(dict(options), allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        return False
