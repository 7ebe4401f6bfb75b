"""A tool's return value as the content that the model is shown."""

from collections.abc import Iterable
from typing import Any

import pydantic_core

from backstay.core.messages import Content, Document, Image, Text, storable

MAX_RESULT_CHARACTERS = 16_000_000


def content_of(value: object) -> tuple[Content, ...]:
    """What the model is shown for a tool's return value. It never raises: the call has already had its effect."""
    if isinstance(value, Image | Document):
        return (value,)
    if isinstance(value, list | tuple) and any(isinstance(item, Image | Document) for item in value):
        return tuple(part for item in value for part in content_of(item))
    text = value if isinstance(value, str) else "" if value is None else _as_json(value)
    if len(text) > MAX_RESULT_CHARACTERS:
        text = f"{text[:MAX_RESULT_CHARACTERS]}\n[{len(text) - MAX_RESULT_CHARACTERS:,} more characters left out]"
    return (Text(storable(str.__str__(text))),)


def _as_data(value: Any) -> object:
    """For rows, query sets, views and the like."""
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):
        return dict(value)
    return list(value) if isinstance(value, Iterable) else str(value)


def _as_json(value: object) -> str:
    try:
        return pydantic_core.to_json(value, fallback=_as_data).decode()
    except Exception:
        try:
            return repr(value)
        except Exception:
            return f"<a {type(value).__name__} that cannot be shown>"
