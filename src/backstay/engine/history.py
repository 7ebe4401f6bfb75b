"""Imports a conversation from elsewhere."""

import base64
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from backstay.core.errors import InvalidInput
from backstay.core.messages import (
    AssistantMessage,
    Call,
    Content,
    Image,
    Message,
    Part,
    Text,
    ToolResult,
    UserMessage,
    stored_json,
)
from backstay.engine import inputs
from backstay.loop.model_step import call_id

MAX_MESSAGES = 100_000
_UNKNOWN = (Text("Interrupted: no result was recorded for this call. It may or may not have happened."),)


def imported(history: Iterable[Message | Mapping[str, Any]]) -> tuple[Message, ...]:
    """Return the messages to store for a history of `Message`s, or of dicts in the Chat Completions form.

    Calls get our ids, and each gets exactly one result. System messages are left out, since instructions belong to the
    agent.
    """
    messages: list[Message] = []
    turn: list[Call] = []
    results: dict[int, ToolResult] = {}
    call_count = 0

    def close_turn() -> None:
        for n, call in enumerate(turn):
            result = results.pop(n, None) or ToolResult(_UNKNOWN, "", "", "interrupted")
            messages.append(msgspec.structs.replace(result, call=call_id(call_count - len(turn) + n), tool=call.name))
        turn.clear()

    for number, item in enumerate(inputs.listed(history, MAX_MESSAGES + 1), 1):
        if number > MAX_MESSAGES:
            raise InvalidInput(
                f"The history has over {MAX_MESSAGES:,} messages, which is the limit. Import the last ones."
            )
        try:
            message = _checked(item) if isinstance(item, Message) else _from_chat(item)
        except (LookupError, TypeError, AttributeError, ValueError, msgspec.MsgspecError) as error:
            raise InvalidInput(
                f"Message {number} of the history cannot be read ({error!r:.200}). Give dicts such as "
                "{'role': 'user', 'content': 'Hello'}, in the Chat Completions form."
            ) from None
        if isinstance(message, ToolResult):
            place = next((n for n, call in enumerate(turn) if call.id == message.call and n not in results), None)
            if place is None:
                raise InvalidInput(f"Message {number} is the result of no open call. Put it right after its call.")
            results[place] = message
        elif message is not None:
            close_turn()
            if isinstance(message, AssistantMessage):
                turn += message.calls
                ids = map(call_id, range(call_count, call_count + len(turn)))
                call_count += len(turn)
                parts = (msgspec.structs.replace(p, id=next(ids)) if isinstance(p, Call) else p for p in message.parts)
                message = msgspec.structs.replace(message, parts=tuple(parts))
            messages.append(message)
    close_turn()
    return tuple(messages)


def _checked(message: Message) -> Message:
    parts = (
        msgspec.structs.replace(p, text=inputs.text("A message", p.text)) if isinstance(p, Text) else p
        for p in message.parts
    )
    copy = msgspec.structs.replace(message, parts=tuple(parts))
    return msgspec.json.decode(msgspec.json.encode(copy), type=type(copy))


def _from_chat(item: Mapping[str, Any]) -> Message | None:
    role = item["role"].strip().lower()
    content = _content(item.get("content") or item.get("refusal"))
    if role in ("system", "developer"):
        return None
    if item.get("function_call") or not item.keys() & {"content", "tool_calls", "refusal"}:
        raise ValueError("it needs its words in 'content', and its calls in 'tool_calls'")
    if role == "user":
        return UserMessage(content)
    if role == "tool":
        return ToolResult(content, item.get("tool_call_id") or "", "")
    if role != "assistant":
        raise ValueError(f"unknown role {role!r}")
    parts: list[Part] = [each for each in content if isinstance(each, Text) and each.text]
    for call in item.get("tool_calls") or ():
        name = inputs.text("A name", call["function"]["name"])
        given = call["function"].get("arguments") or "{}"
        arguments = inputs.text("Arguments", given) if isinstance(given, str) else stored_json("Arguments", given)
        parts.append(Call(name, arguments, call.get("id") or ""))
    return AssistantMessage(tuple(parts))


def _content(content: Any) -> tuple[Content, ...]:
    if content is None or isinstance(content, str):
        return (Text(inputs.text("A message", content or "")),)
    return tuple(
        _image(each["image_url"]["url"]) if "image_url" in each else _content(each["text"])[0] for each in content
    )


def _image(url: str) -> Image:
    if not url.startswith("data:"):
        raise ValueError("an image must be a data: URL")
    return Image(base64.b64decode(url.partition(",")[2]))
