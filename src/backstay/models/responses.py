"""The OpenAI Responses protocol, used statelessly: the provider stores nothing, and reasoning is sent encrypted."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from backstay.core.endpoint import Request, Tokens, ToolSpec
from backstay.core.messages import Call, Content, Image, Opaque, Part, Reasoning, Text, ToolResult
from backstay.core.output import SUBMIT
from backstay.models import chat, schemas
from backstay.models.wire import (
    Count,
    Decoder,
    Json,
    Kind,
    Reported,
    Target,
    WireStruct,
    cache_key,
    check_parts,
    count,
    json_text,
    reader,
)

HISTORY = "input"
_DELTAS: dict[str, Kind] = {
    "response.output_text.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
_ENDS = {"response.completed", "response.incomplete", "response.failed", "response.done"}
# A reasoning item's lists of texts. They are stored once, joined, with their lengths in `extra`.
_REASONING_TEXTS = {"summary": "summary_text", "content": "reasoning_text"}
_BETWEEN = "\n\n"

headers = chat.headers


def path(target: Target) -> str:
    return "/responses"


def tool(spec: ToolSpec) -> Json:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.schema}
    return {"type": "function", **function, "strict": False}


def system(target: Target, instructions: str) -> list[Json]:
    return [{"role": "developer", "content": instructions}] if instructions and _caches_only_input(target) else []


def _caches_only_input(target: Target) -> bool:
    """Return whether the model may read the `instructions` field after the turns, where it is never cached.

    GPT-6.2 and later do, and the name of an Azure deployment may stand for any model.
    """
    if target.provider.prices == "azure" and not target.name.startswith("gpt-"):
        return True
    return bool(re.search(r"gpt-(6\.([2-9]|\d\d)|[7-9])", target.name))


def user(target: Target, results: Sequence[ToolResult], parts: Sequence[Content]) -> list[Json]:
    items: list[Json] = []
    for result in results:
        text, files = chat.result_text(result), chat.media(result)
        output = _content([Text(text), *files] if text else files)
        items.append({"type": "function_call_output", "call_id": result.call, "output": output})
    return [*items, {"role": "user", "content": _content(parts)}] if parts else items


def _content(parts: Sequence[Content]) -> str | list[Json]:
    if len(texts := [part.text for part in parts if isinstance(part, Text)]) == len(parts):
        return "\n\n".join(texts)
    return [_input(part) for part in parts]


def _input(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": chat.data_url(part), "detail": "auto"}
    return {"type": "input_file", **chat.pdf_file(part)}


def assistant(target: Target, parts: Sequence[Part]) -> list[Json]:
    items: list[Json] = []
    for part in parts:
        match part:
            case Text():
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                message = {"type": "message", "role": "assistant", "status": "completed", "content": content}
                items.append(message | (part.extra or {}))
            case Call():
                call = {"type": "function_call", "call_id": part.id, "name": part.name, "arguments": part.arguments}
                items.append(call | (part.extra or {}))
            case Reasoning(extra=dict(extra)) if "field" not in extra:  # That one came by Chat Completions.
                items.append(_reasoning_item(part.text, extra))
            case Opaque():
                items.append(part.extra)
    while items[-1].get("type") == "reasoning":  # Refused without the item that it led to.
        items.pop()
    return items


def _reasoning_item(text: str, extra: Json) -> Json:
    item: Json = {"type": "reasoning", "summary": [], **extra}
    for name, kind in _REASONING_TEXTS.items():
        if name in extra:
            item[name] = []
            for length in extra[name]:
                item[name].append({"type": kind, "text": text[:length]})
                text = text[length + len(_BETWEEN) :]
    return item


def settings(target: Target, request: Request, tools: list[msgspec.Raw]) -> Json:
    model = target.model
    body: Json = {"model": target.name, "stream": model.stream, "store": False, **cache_key(target, request)}
    if not re.match(r"(ft:)?(gpt-[34]|chatgpt)", target.name):  # These do not reason, and may refuse the field.
        body["include"] = ["reasoning.encrypted_content"]
    if request.instructions and not _caches_only_input(target):
        body["instructions"] = request.instructions
    if tools:
        body["tools"] = tools
    if target.temperature is not None:
        body["temperature"] = target.temperature
    if target.effort:
        body["reasoning"] = {"effort": target.effort} | ({} if model.reasoning == "off" else {"summary": "auto"})
    if request.output_schema:
        body["text"] = {"format": {"type": "json_schema", **schemas.named(request.output_schema)}}
    return body


def bound(target: Target, body: Json, limit: int | None) -> None:
    if limit is not None:
        body["max_output_tokens"] = min(limit, body.get("max_output_tokens", limit))


class _ResponsesUsage(chat.BilledUsage):
    input_tokens: Count = None
    output_tokens: Count = None
    input_tokens_details: chat.CachedTokens | None = None


class _ResponsesIncomplete(WireStruct):
    reason: str | None = None


class _ResponsesBody(WireStruct):
    status: str | None = None
    service_tier: Any = None
    output: list[Json] | None = None
    usage: _ResponsesUsage | None = None
    incomplete_details: _ResponsesIncomplete | None = None
    error: Any = None


class _ResponsesEvent(WireStruct):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    summary_index: int | None = None
    item: Json | None = None
    response: _ResponsesBody | None = None
    error: Any = None


class _ResponsesText(WireStruct):
    text: str | None = None
    refusal: str | None = None


class _ResponsesItem(WireStruct):
    id: str | None = None
    content: list[_ResponsesText] | None = None
    summary: list[_ResponsesText] | None = None
    encrypted_content: str | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = ""


_read_event = reader(_ResponsesEvent)
_read_response = reader(_ResponsesBody)


class ResponsesDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._done: list[tuple[int, Json]] = []
        self._output: list[Json] = []
        self._streamed_text: list[str] = []
        self._begun = 0
        self._answers: set[int | None] = set()
        self._latest = ""  # The type of the item that was begun last.

    def may_be_thinking(self, is_expected: bool) -> bool:
        return self._latest == "reasoning" or (is_expected and not (self._begun or self._streamed_text))

    def event(self, data: bytes) -> bool:
        event = _read_event(data)
        if event.type == "error" or event.error:
            raise Reported(event.error or data)
        if (kind := _DELTAS.get(event.type)) and isinstance(event.delta, str):
            self.deltas.append((kind, event.delta))
            if kind == "text":
                self._streamed_text.append(event.delta)
        elif event.type == "response.function_call_arguments.delta":
            if event.output_index in self._answers and isinstance(event.delta, str):
                self.deltas.append(("answer", event.delta))
        elif event.type == "response.reasoning_summary_part.added" and event.summary_index:
            self.deltas.append(("reasoning", _BETWEEN))
        elif event.type == "response.output_item.added":
            self._begun += 1
            check_parts(self._begun)
            if (event.item or {}).get("name") == SUBMIT:
                self._answers.add(event.output_index)
            self._latest = str((event.item or {}).get("type"))
            self.announces_call |= self._latest == "function_call"
        elif event.type == "response.output_item.done" and event.item:
            self._done.append((event.output_index or 0, event.item))
            check_parts(len(self._done))
        elif event.type in _ENDS and event.response:
            outcome = event.type.removeprefix("response.")
            self._end(
                event.response, outcome if outcome in ("incomplete", "failed") else event.response.status or outcome
            )
        return event.type.startswith("response.") and event.type != "response.in_progress"

    def whole(self, data: bytes) -> None:
        response = _read_response(data)
        if response.output is None and not response.error:
            raise Reported(data)
        self._end(response, response.status or "done")

    def _end(self, response: _ResponsesBody, status: str) -> None:
        if response.error or status not in ("completed", "incomplete", "done"):
            raise Reported(response.error or f"The response's status is {status}")
        self.has_reason = status != "done"
        reason = response.incomplete_details and response.incomplete_details.reason
        if status == "incomplete" or reason:
            self.stop, self.detail = ("refusal", "content_filter") if reason == "content_filter" else ("length", "")
        if (usage := response.usage) and count(usage.input_tokens, usage.output_tokens):
            cached = usage.input_tokens_details or chat.CachedTokens()
            self.tokens = Tokens(
                input=count(usage.input_tokens),
                output=count(usage.output_tokens),
                cache_read=count(cached.cached_tokens),
                cache_write=count(cached.cache_write_tokens),
            )
            usage.add_to(self.bill, cached)
        self.bill.note_terms(service_tier=response.service_tier)
        self._output = response.output or []
        check_parts(len(self._output))
        self.finished = self.closed = True

    def parts(self) -> list[Part]:
        done = [item for _, item in sorted(self._done, key=lambda pair: pair[0])]
        parts: list[Part] = []
        keeps_id = False  # An item's id ties it to the reasoning before it. Otherwise it need not be stored.
        for item in done if len(done) >= len(self._output) else self._output:
            parts.append(part := self._part(item, keeps_id))
            keeps_id |= isinstance(part, Reasoning) and bool(part.extra)
        parts = [part for part in parts if not isinstance(part, Text) or part.text]
        has_text = any(isinstance(part, Text) for part in parts)
        if self._streamed_text and not has_text:  # Cut off before its item was done.
            parts.append(Text("".join(self._streamed_text)))
        return parts

    def _part(self, raw: Json, keeps_id: bool) -> Part:
        if raw.get("type") not in ("message", "function_call", "reasoning"):
            return Opaque(raw)
        item = msgspec.convert(raw, _ResponsesItem)
        extra: Json = {"id": item.id} if item.id and keeps_id else {}
        if raw["type"] != "reasoning" and raw.get("status") == "incomplete" and self.stop == "end":
            self.stop = "length"
        if raw["type"] == "function_call":
            return Call(item.name or "", json_text(item.arguments), provider_id=item.call_id or "", extra=extra or None)
        if raw["type"] == "message":
            if refusal := "".join(words.refusal or "" for words in item.content or ()):
                self.stop, self.detail = "refusal", refusal
            extra |= {"phase": item.phase} if item.phase else {}
            return Text("".join(words.text or "" for words in item.content or ()), extra or None)
        texts = {name: [words.text or "" for words in getattr(item, name) or ()] for name in _REASONING_TEXTS}
        extra = {name: [len(text) for text in texts[name]] for name in texts}
        extra = {k: v for k, v in (extra | {"id": item.id, "encrypted_content": item.encrypted_content}).items() if v}
        # An id alone would point to a stored item, and nothing is stored.
        can_go_back = item.encrypted_content or item.content
        return Reasoning(_BETWEEN.join(texts["summary"] + texts["content"]), extra if can_go_back else None)


decoder = ResponsesDecoder
