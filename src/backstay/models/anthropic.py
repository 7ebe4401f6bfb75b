"""The Anthropic Messages protocol."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from backstay.core.endpoint import Request, Tokens, ToolSpec
from backstay.core.messages import AssistantMessage, Call, Content, Message, Opaque, Part, Reasoning, Text, ToolResult
from backstay.core.output import SUBMIT
from backstay.models import chat, schemas
from backstay.models.billing import amount
from backstay.models.wire import (
    Count,
    Decoder,
    Json,
    Reported,
    Target,
    WireStruct,
    check_parts,
    count,
    json_text,
    reader,
)

HISTORY = "messages"
_MIN_BUDGET = 1024
_BUDGETS = {"low": 2048, "medium": 8192, "high": 24_000}
# Claude 4.6 and later choose their own thinking budget.
_ADAPTIVE = re.compile(r"claude-[a-z]+-(4[-.][6-9]|[5-9]|preview)")


def path(target: Target) -> str:
    return "/v1/messages"


def headers(key: str) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})


def tool(spec: ToolSpec) -> Json:
    return {"name": spec.name, "description": spec.description, "input_schema": spec.schema}


def system(target: Target, instructions: str) -> list[Json]:
    return []


def user(target: Target, results: Sequence[ToolResult], parts: Sequence[Content]) -> list[Json]:
    blocks: list[Json] = []
    for result in results:
        block: Json = {"type": "tool_result", "tool_use_id": result.call}
        content = result.parts
        if result.is_error:  # An error may hold only text, so its images follow the results.
            block["is_error"] = True
            content = tuple(part for part in result.parts if isinstance(part, Text)) or (Text("Error"),)
            parts = [*(part for part in result.parts if not isinstance(part, Text)), *parts]
        blocks.append(block | {"content": [_content(part) for part in content]})
    return [{"role": "user", "content": blocks + [_content(part) for part in parts]}]


def _content(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    kind, data = chat.encoded(part)
    source = {"type": "base64", "media_type": kind, "data": data}
    return {"type": "document" if kind == "application/pdf" else "image", "source": source}


def assistant(target: Target, parts: Sequence[Part]) -> list[Json]:
    blocks: list[Json] = []
    for part in parts:
        match part:
            case Text() if part.text.strip():
                blocks.append(_content(part))
            case Call():
                blocks.append(
                    {"type": "tool_use", "id": part.id, "name": part.name, "input": msgspec.Raw(part.arguments)}
                )
            case Reasoning(extra={"signature": signature}):
                blocks.append({"type": "thinking", "thinking": part.text, "signature": signature})
            case Opaque():
                blocks.append(part.extra)
    while blocks[-1].get("type") in ("thinking", "redacted_thinking"):  # A turn may not end with thinking.
        blocks.pop()
    return [{"role": "assistant", "content": blocks}]


def is_paused(parts: Sequence[Part]) -> bool:
    """Return whether the turn ends at a server tool's call or result, from which the model continues by itself."""
    return bool(parts) and isinstance(last := parts[-1], Opaque) and "tool" in str(last.extra.get("type"))


def settings(target: Target, request: Request, tools: list[msgspec.Raw]) -> Json:
    model, effort = target.model, target.effort
    # One cache mark follows the conversation's end. The other lets new threads share the tools and instructions.
    mark = model.options.get("cache_control", {"type": "ephemeral"})
    body: Json = {"model": target.name, "stream": model.stream, "max_tokens": target.max_output, "cache_control": mark}
    if request.instructions.strip():
        body["system"] = [{"type": "text", "text": request.instructions} | ({"cache_control": mark} if mark else {})]
    if tools:
        body["tools"] = tools
    if target.temperature is not None and effort in (None, "none"):  # Refused beside thinking.
        body["temperature"] = target.temperature
    if effort == "none":
        body["thinking"] = {"type": "between_tools" if "claude-sonnet-5-5" in target.name else "disabled"}
    elif effort and _ADAPTIVE.search(target.name):
        shown = {} if model.reasoning == "off" else {"display": "summarized"}  # Newer models omit the words otherwise.
        body |= {"thinking": {"type": "adaptive", **shown}, "output_config": {"effort": effort}}
    elif effort:
        body["thinking"] = {"type": "enabled", "budget_tokens": _BUDGETS.get(effort, _MIN_BUDGET)}
    if schema := request.output_schema:
        body.setdefault("output_config", {})["format"] = {
            "type": "json_schema",
            "schema": schemas.strict(schema) or schema,
        }
    return body


def bound(target: Target, body: Json, limit: int | None) -> None:
    most = body.get("max_tokens", target.max_output)
    most = body["max_tokens"] = most if limit is None else min(most, limit)
    if budget := body.get("thinking", {}).get("budget_tokens"):
        if most <= _MIN_BUDGET:
            del body["thinking"]
        else:
            body["thinking"]["budget_tokens"] = min(budget, max(_MIN_BUDGET, most * 3 // 4))


def suspend_budget(body: Json, messages: Sequence[Message]) -> None:
    """Turn a thinking budget off while a turn is still calling tools.

    With a budget, the provider requires the thinking that the turn began with, and that has been left out.
    """
    last = next((message for message in reversed(messages) if isinstance(message, AssistantMessage)), None)
    if last and last.calls and "budget_tokens" in body.get("thinking", {}):
        del body["thinking"]


class _AnthropicUsage(WireStruct):
    input_tokens: Count = None
    output_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    cache_creation: Any = None
    server_tool_use: Any = None
    service_tier: Any = None
    speed: Any = None
    inference_geo: Any = None
    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None


class _AnthropicDelta(WireStruct):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None


class _AnthropicMessage(WireStruct):
    content: list[Json] | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None
    usage: _AnthropicUsage | None = None
    error: Any = None


class _AnthropicEvent(WireStruct):
    type: str = ""
    index: int = 0
    delta: _AnthropicDelta | None = None
    content_block: Json | None = None
    message: _AnthropicMessage | None = None
    usage: _AnthropicUsage | None = None
    error: Any = None


class _AnthropicBlock(WireStruct):
    type: str = ""
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None


_read_event = reader(_AnthropicEvent)
_read_message = reader(_AnthropicMessage)
_read_input = reader(Json)


class AnthropicDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        # Each block is kept raw and parsed, with the pieces of its text and of its signature.
        self._blocks: dict[int, tuple[Json, _AnthropicBlock, list[str], list[str]]] = {}
        self._begun = 0
        self._usage = _AnthropicUsage()
        self._streamed = True
        self._is_thinking = False

    def may_be_thinking(self, is_expected: bool) -> bool:
        return self._is_thinking

    def event(self, data: bytes) -> bool:
        event = _read_event(data)
        if event.error or event.type == "error":
            raise Reported(event.error or data)
        if event.type == "content_block_delta" and event.delta:
            self._extend(event.index, event.delta)
        elif event.type == "content_block_start" and event.content_block:
            self._start(event.index, event.content_block)
        elif event.type == "content_block_stop":
            self._is_thinking = False
        elif event.type == "message_start" and event.message:
            self._count(event.message.usage)
        elif event.type == "message_delta":
            self._count(event.usage)
            self._end(event.delta or _AnthropicDelta())
        elif event.type == "message_stop":
            self.finished = self.closed = True
        return event.type.startswith(("content_block", "message"))

    def whole(self, data: bytes) -> None:
        message = _read_message(data)
        if message.content is None:
            raise Reported(message.error or data)
        for index, block in enumerate(message.content):
            self._start(index, block)
        self._count(message.usage)
        self._end(message)
        self.finished = True
        self._streamed = False

    def _start(self, index: int, raw: Json) -> None:
        block = msgspec.convert(raw, _AnthropicBlock)
        self._blocks[index] = raw, block, [], [block.signature or ""]
        self._is_thinking = block.type in ("thinking", "redacted_thinking")
        self._begun += 1
        check_parts(self._begun)
        if block.type in ("text", "thinking"):
            self._extend(index, _AnthropicDelta(block.text, block.thinking))

    def _extend(self, index: int, delta: _AnthropicDelta) -> None:
        _, block, pieces, signed = self._blocks[index]
        if block.type == "text" and delta.text:
            pieces.append(delta.text)
            self.deltas.append(("text", delta.text))
        elif block.type == "thinking" and delta.thinking:
            pieces.append(delta.thinking)
            self.deltas.append(("reasoning", delta.thinking))
        elif delta.partial_json:
            pieces.append(delta.partial_json)
            if block.name == SUBMIT:
                self.deltas.append(("answer", delta.partial_json))
        if delta.signature:
            signed.append(delta.signature)

    def _count(self, usage: _AnthropicUsage | None) -> None:
        for name in _AnthropicUsage.__struct_fields__:
            if (value := getattr(usage, name, None)) is not None:
                setattr(self._usage, name, value)
        usage = self._usage
        fresh, output, read, written = map(count, msgspec.structs.astuple(usage)[:4])
        self.tokens = Tokens(fresh + read + written, output, read, written) if fresh or output else None
        self.bill.note_terms(service_tier=usage.service_tier, speed=usage.speed, inference_geo=usage.inference_geo)
        self.bill.note_writes(usage.cache_creation)
        self.bill.note_cost(usage.cost, usage.cost_details, usage.is_byok)
        if isinstance(usage.server_tool_use, dict):
            self.bill.searches = count(amount(usage.server_tool_use.get("web_search_requests")))

    def _end(self, end: _AnthropicDelta | _AnthropicMessage) -> None:
        if end.stop_reason:
            self.finish(end.stop_reason, str((end.stop_details or {}).get("explanation") or ""))

    def parts(self) -> list[Part]:
        parts: list[Part] = []
        for raw, block, pieces, signed in self._blocks.values():
            text, signature = "".join(pieces), "".join(signed)
            if block.type == "text":
                if text:
                    parts.append(Text(text))
            elif block.type == "thinking":
                parts.append(Reasoning(text, {"signature": signature} if signature else None))
            elif block.type == "tool_use":
                # A streamed call starts with an empty `input`, which says nothing about its arguments.
                given = json_text(raw.get("input")) if raw.get("input") or not self._streamed else ""
                parts.append(Call(block.name or "", text or given, provider_id=block.id or ""))
            elif self.stop != "length":  # A call to a server tool that was cut off could never be sent back.
                self.admit(text)
                parts.append(Opaque(raw | {"input": _read_input(text.encode(errors="replace"))} if text else raw))
        return parts


decoder = AnthropicDecoder
