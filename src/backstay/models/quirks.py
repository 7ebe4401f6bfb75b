"""What particular models refuse. Models are matched by the start of their names, and the first match wins.

These tables only save a refused request. Where they are out of date, `negotiation` learns from the refusal.
"""

import re
from collections.abc import Mapping
from typing import TypeAlias, TypeVar

from backstay.models.media import ImageLimits
from backstay.models.wire import Target

T = TypeVar("T")
Efforts: TypeAlias = tuple[str | None, ...]

_ASKED = ("off", "low", "medium", "high")
# What is sent for each of those, in OpenAI's words. None leaves the setting out.
_USUAL = ("none", "low", "medium", "high")
_ALWAYS_ON = ("low", "low", "medium", "high")
_NO_LEVELS = (None, None, None, None)
_EFFORTS: dict[str, Efforts] = {
    r"gpt-[34]|chatgpt|gpt-[\d.]+-chat|gemini-(1|2\.0|2\.5-flash-image)|gemma-[1-3]|claude-3-(?!7)": _NO_LEVELS,
    r"gpt-5-pro": ("high", "high", "high", "high"),
    r"gpt-[\d.]+-pro": ("medium", "medium", "medium", "high"),
    r"gemini-3-pro": ("low", "low", "high", "high"),
    r"mistral-(small|medium)|magistral": ("none", "high", "high", "high"),
    r"o\d|gpt-(5(\.1)?-codex|[\d.]+-astra|6\.\d+-sol)|gpt-oss|mistral-large-(4|latest)"
    r"|claude-(fable|mythos|opus-5-[5-9]|sonnet-5-[6-9]|[a-z]+-[6-9])"
    r"|gemini-(3[\d.]*-pro|pro|3\.[7-9]|[4-9])": _ALWAYS_ON,
    r"gpt-5($|-)|gemini-(2\.5-pro|3|flash)|muse-": ("minimal", "low", "medium", "high"),
}
# Where a provider takes other levels than the model does elsewhere. These come first.
_PROVIDERS_EFFORTS: dict[str, dict[str, Efforts]] = {
    "google": {
        r"gemini-2\.5-flash$": ("minimal", "low", "medium", "high"),  # It is served by a model that always thinks.
        r"gemma-4|gemini-3\.1-flash(-lite)?-image": ("minimal", "minimal", "high", "high"),
    },
    "groq": {r"qwen3": ("none", None, None, None), r"(?!gpt-oss)": _NO_LEVELS},
    "mistral": {
        r"(zai-)?glm": ("low", "low", "high", "high"),
        r"deepseek": ("none", "low", "high", "high"),
        r"codestral|devstral|ministral|pixtral|voxtral|open-|mistral-(code|large-2)": _NO_LEVELS,
    },
    "openrouter": {
        r"claude-(sonnet-5-5|(opus|sonnet)-latest)|gpt-(5\.2-codex|[\d.]+-terra-pro|(astra|sol)-latest)|.*-thinking"
        r"|minimax-m(2\.[57]|3)|kimi-k2\.7|glm-(5\.3|.*latest)|step-[3-9]|qwen3\.8-(max|2)|sonar-(deep|pro-s|reas)"
        r"|grok-(build|latest|.*multi-agent)|deepseek-r1": _ALWAYS_ON,
    },
}
_THINKS_UNASKED = r"o\d|gpt-[5-9]|claude-[a-z]+-[5-9]|claude-mythos|gemini-(?!.*image)(2\.5|[3-9]|.*latest)|grok-[4-9]"
_TEXT_ONLY = r"gpt-oss|gpt-3|o[13]-mini|deepseek-(chat|reasoner|r1)|codestral"
# For models that accept a temperature only at some efforts, those efforts.
_WITH_TEMPERATURE: dict[str, tuple[str | None, ...]] = {
    r"claude-(opus-4-[7-9]|[a-z]+-[5-9])|gpt-5\.\d+-(chat|pro)|gpt-5\.1-codex": (),
    r"claude|gpt-5(-chat|\.[1-4](?!\d))": (None, "none"),
    r"gpt-[5-9]|o\d": ("none",),
}
# Older models refuse their provider's usual output limit.
_OUTPUTS = {
    r"gpt-3|gpt-4($|-)|gpt-4o-2024-05|claude-3-(haiku|sonnet|opus)": 4096,
    r"claude-3-5|gemini-(1|2\.0)|gemma": 8192,
    r"gpt-4o|chatgpt|gpt-.*chat": 16_000,
}


def effort(provider: str, name: str, asked: str | None) -> str | None:
    """Return the nearest reasoning effort that the model accepts. If it cannot stop thinking, "off" is its lowest."""
    if asked is None:
        return None
    efforts = _row(_PROVIDERS_EFFORTS.get(provider, {}), name) or _row(_EFFORTS, name) or _USUAL
    return efforts[_ASKED.index(asked)]


def thinks(target: Target) -> bool:
    """Return whether the model is expected to think before it answers."""
    return target.effort != "none" if target.effort else _matches(_THINKS_UNASKED, target.name)


def takes_images(name: str) -> bool:
    """Return False for a model that is known to read only text."""
    return not _matches(_TEXT_ONLY, name)


def image_limits(target: Target) -> ImageLimits:
    """Return the limits on one image.

    Claude takes larger ones only while a request has few, and scaling them later would spoil the cache.
    """
    if target.provider.prices == "anthropic" or "claude" in target.name:
        return ImageLimits(side=2000)
    return ImageLimits(size=2_900_000) if target.provider.prices == "groq" else ImageLimits()


def temperature(name: str, asked: float | None, effort: str | None) -> float | None:
    """Return the temperature, or None if the model refuses one at this effort."""
    efforts = _row(_WITH_TEMPERATURE, name)
    return asked if efforts is None or effort in efforts else None


def max_output(name: str) -> int | None:
    """Return the model's output limit, if it is lower than its provider's usual one."""
    return _row(_OUTPUTS, name)


def _row(table: Mapping[str, T], name: str) -> T | None:
    return next((row for pattern, row in table.items() if _matches(pattern, name)), None)


def _matches(pattern: str, name: str) -> bool:
    """Match a name without what a gateway or a fine-tuning adds, as in `anthropic/claude-sonnet-5.5`."""
    own = name.removeprefix("ft:").rpartition("/")[2].lower()
    return bool(re.match(pattern, own.replace(".", "-") if own.startswith("claude") else own))
