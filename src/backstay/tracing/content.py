"""Formats messages as the JSON of the GenAI conventions: redacted, clipped, and without the bytes of attachments."""

import json
from collections.abc import Sequence
from typing import Any

from backstay.core.endpoint import Request
from backstay.core.messages import Call, Document, Image, Message, Reasoning, Text, ToolResult
from backstay.core.redact import clip, excerpt, redact, redact_value

MAX_TEXT = 16_000
MAX_MESSAGES = 100


def text(value: str) -> str:
    """Return a text, redacted and clipped."""
    return excerpt(value, MAX_TEXT)


def arguments(given: str) -> str:
    """Return a call's JSON arguments, redacted and clipped.

    They are parsed first, since a secret may be recognisable only by its key.
    """
    try:
        return clip(json.dumps(redact_value(json.loads(given)), ensure_ascii=False), MAX_TEXT)
    except (ValueError, RecursionError):
        return text(given)


def message(value: Message, **extra: str) -> str:
    """Return a message as JSON, with any `extra` fields added."""
    parts = [shown for part in value.parts if (shown := _part(part))]
    if isinstance(value, ToolResult):
        parts = [{"type": "tool_call_response", "id": value.call, "response": text(value.text)}]
    return json.dumps({"role": value.role, "parts": parts, **extra}, ensure_ascii=False)


def _part(part: object) -> dict[str, Any] | None:
    match part:
        case Text() | Reasoning():
            return {"type": "text" if isinstance(part, Text) else "reasoning", "content": text(part.text)}
        case Call():
            given: Any = arguments(part.arguments)
            try:
                given = json.loads(given)
            except (ValueError, RecursionError):
                given = str(given)  # The JSON is invalid or was clipped.
            return {"type": "tool_call", "id": part.id, "name": redact(part.name[:64]), "arguments": given}
        case Image() | Document():
            return {"type": "text", "content": f"[{type(part).__name__} {redact(part.name)}]"}
    return None


def of_request(request: Request) -> dict[str, str]:
    """Return the span attributes for a request. Each message is redacted once, however many requests it is in."""
    known: dict[int, tuple[Message, str]] = request.cache.get(of_request, {})
    recent: Sequence[Message] = request.messages[-MAX_MESSAGES:]
    known = request.cache[of_request] = {id(each): known.get(id(each)) or (each, message(each)) for each in recent}
    instructions = [{"type": "text", "content": text(request.instructions)}] if request.instructions else []
    return {
        "gen_ai.input.messages": f"[{', '.join(known[id(each)][1] for each in recent)}]",
        "gen_ai.system_instructions": json.dumps(instructions, ensure_ascii=False),
    }
