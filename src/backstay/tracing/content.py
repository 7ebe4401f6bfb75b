"""What was said, in the JSON of the GenAI conventions: redacted, bounded, and without the bytes of attachments."""

import json
from collections.abc import Sequence
from typing import Any

from backstay.core.endpoint import Request
from backstay.core.messages import Call, Document, Image, Message, Reasoning, Text, ToolResult
from backstay.core.redact import clip, excerpt, redact, redact_value

MAX_TEXT = 16_000
MAX_MESSAGES = 100


def text(said: str) -> str:
    return excerpt(said, MAX_TEXT)


def arguments(given: str) -> str:
    """As a value too, since a secret may be known only by its key."""
    try:
        return clip(json.dumps(redact_value(json.loads(given)), ensure_ascii=False), MAX_TEXT)
    except (ValueError, RecursionError):
        return text(given)


def message(said: Message, **more: str) -> str:
    parts = [shown for part in said.parts if (shown := _part(part))]
    if isinstance(said, ToolResult):
        parts = [{"type": "tool_call_response", "id": said.call, "response": text(said.text)}]
    return json.dumps({"role": said.role, "parts": parts, **more}, ensure_ascii=False)


def _part(part: object) -> dict[str, Any] | None:
    match part:
        case Text() | Reasoning():
            return {"type": "text" if isinstance(part, Text) else "reasoning", "content": text(part.text)}
        case Call():
            given: Any = arguments(part.arguments)
            try:
                given = json.loads(given)
            except (ValueError, RecursionError):
                given = str(given)  # broken, or cut
            return {"type": "tool_call", "id": part.id, "name": redact(part.name[:64]), "arguments": given}
        case Image() | Document():
            return {"type": "text", "content": f"[{type(part).__name__} {redact(part.name)}]"}
    return None


def of_request(request: Request) -> dict[str, str]:
    """Each message is redacted once, however many requests it is in."""
    known: dict[int, tuple[Message, str]] = request.cache.get(of_request, {})
    recent: Sequence[Message] = request.messages[-MAX_MESSAGES:]
    known = request.cache[of_request] = {id(each): known.get(id(each)) or (each, message(each)) for each in recent}
    instructions = [{"type": "text", "content": text(request.instructions)}] if request.instructions else []
    return {
        "gen_ai.input.messages": f"[{', '.join(known[id(each)][1] for each in recent)}]",
        "gen_ai.system_instructions": json.dumps(instructions, ensure_ascii=False),
    }
