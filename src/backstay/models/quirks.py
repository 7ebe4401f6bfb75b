"""Settings that particular models refuse. Models are matched by the start of their names, and the first match wins."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

_ASKED = ("off", "low", "medium", "high")
_USUAL = ("none", "low", "medium", "high")
# What is sent for each of those, in OpenAI's words. None leaves the setting out.
_EFFORTS: dict[str, tuple[str | None, ...]] = {
    r"gpt-[34]|chatgpt|gpt-[\d.]+-chat|gemini-(1|2\.0)": (None, None, None, None),
    r"gpt-5-pro": ("high", "high", "high", "high"),
    r"gpt-[\d.]+-pro": ("medium", "medium", "medium", "high"),
    r"gemini-3-pro": ("low", "low", "high", "high"),
    r"mistral-(small|medium)": ("none", "high", "high", "high"),
    r"o\d|gpt-(5(\.1)?-codex|[\d.]+-astra|6\.\d+-sol)|(openai/)?gpt-oss|claude-(fable|mythos|opus-5-5)"
    r"|gemini-(3[\d.]*-pro|pro|3\.[7-9]|[4-9])": ("low", "low", "medium", "high"),
    r"gpt-5($|-)|gemini-(2\.5-pro|3|flash)": ("minimal", "low", "medium", "high"),
}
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


def effort(name: str, asked: str | None) -> str | None:
    """Return the nearest reasoning effort that the model accepts. If it cannot stop thinking, "off" is its lowest."""
    return asked and (_row(_EFFORTS, name) or _USUAL)[_ASKED.index(asked)]


def temperature(name: str, asked: float | None, effort: str | None) -> float | None:
    """Return the temperature, or None if the model refuses one at this effort."""
    efforts = _row(_WITH_TEMPERATURE, name)
    return asked if efforts is None or effort in efforts else None


def max_output(name: str) -> int | None:
    """Return the model's output limit, if it is lower than its provider's usual one."""
    return _row(_OUTPUTS, name)


def _row(table: Mapping[str, T], name: str) -> T | None:
    return next((row for pattern, row in table.items() if re.match(rf"(ft:|models/)?({pattern})", name)), None)
