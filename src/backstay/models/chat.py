"""The OpenAI Chat Completions protocol, with the dialects of the servers that copy it."""

import re
from base64 import b64encode
from collections.abc import Sequence
from typing import Any

import msgspec

from backstay.core.endpoint import Request, Tokens, ToolSpec
from backstay.core.messages import Call, Content, Document, Image, Opaque, Part, Reasoning, Text, ToolResult, text_of
from backstay.core.output import SUBMIT
from backstay.models import finish_reasons, reasoning_marks, schemas
from backstay.models.billing import Bill
from backstay.models.sections import Sections
from backstay.models.wire import (
    NO_ANSWER,
    Count,
    Decoder,
    Json,
    Reported,
    Target,
    WireStruct,
    cache_key,
    check_parts,
    count,
    is_object,
    json_text,
    reader,
)

HISTORY = "messages"
# Where each kind of OpenRouter's `reasoning_details` keeps its words.
_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}
_MAX_REFUSAL = 16_000  # Far more than is quoted of it.
_MAX_COMPLETENESS_CHECKS = 16  # Each check of whether a call's arguments are complete reads all of them.


def path(target: Target) -> str:
    return "/chat/completions"


def headers(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def tool(spec: ToolSpec) -> Json:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.schema}
    return {"type": "function", "function": function}


def system(target: Target, instructions: str) -> list[Json]:
    return [{"role": "system", "content": instructions}] if instructions else []


def user(target: Target, results: Sequence[ToolResult], parts: Sequence[Content]) -> list[Json]:
    messages: list[Json] = []
    shown: list[Content] = []
    for result in results:
        text = result_text(result)
        # A tool message holds only text, so its images and PDFs follow in a user message.
        if files := media(result):
            shown += [Text(f"From {result.tool} (call {result.call}):"), *files]
            kind = "images" if all(isinstance(part, Image) for part in files) else "files"
            text += f"\n(The {kind} are in the next user message.)"
        messages.append({"role": "tool", "tool_call_id": result.call, "content": text})
    if shown := [*shown, *parts]:
        if results and target.provider.answers_results:
            messages.append({"role": "assistant", "content": NO_ANSWER})
        texts = [part.text for part in shown if isinstance(part, Text)]
        content = "\n\n".join(texts) if len(texts) == len(shown) else [_content(target, part) for part in shown]
        messages.append({"role": "user", "content": content})
    return messages


def result_text(result: ToolResult) -> str:
    """Return a result's text. OpenAI's protocols have no error flag, so a failure is marked in the text."""
    text = "\n".join(part.text for part in result.parts if isinstance(part, Text))
    return f"Error: {text}" if result.is_error else text


def media(result: ToolResult) -> list[Image | Document]:
    """Return a result's images and PDFs. `history` has already turned other documents into text."""
    return [part for part in result.parts if not isinstance(part, Text)]


def encoded(part: Image | Document) -> tuple[str, str]:
    """Return a file's media type, and its bytes in base64."""
    kind, data = (part.media_type, part.data) if isinstance(part, Image) else ("application/pdf", part.pdf)
    return kind, b64encode(data).decode()


def data_url(part: Image | Document) -> str:
    return "data:{};base64,{}".format(*encoded(part))


def pdf_file(part: Document) -> Json:
    """Return a PDF as OpenAI takes it. OpenAI tells a file's type by the end of its name."""
    return {"filename": re.sub(r"(?i)\.pdf$", "", part.name) + ".pdf", "file_data": data_url(part)}


def _content(target: Target, part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": data_url(part)}}
    if target.provider.pdf == "document_url":
        return {"type": "document_url", "document_url": data_url(part)}
    return {"type": "file", "file": pdf_file(part)}


def assistant(target: Target, parts: Sequence[Part]) -> list[Json]:
    text = text_of(tuple(parts))
    message: Json = {"role": "assistant", "content": text}
    for part in parts:
        match part:
            case Call():
                call = {"id": part.id, "type": "function", "function": {"name": part.name, "arguments": part.arguments}}
                message.setdefault("tool_calls", []).append(call | (part.extra or {}))
            case Reasoning(extra={"detail": detail}):
                words = {_DETAIL_TEXT[detail["type"]]: part.text} if detail.get("type") in _DETAIL_TEXT else {}
                message.setdefault("reasoning_details", []).append(detail | words)
            case Reasoning(extra={"field": "content"}):
                thinking = {"type": "thinking", "thinking": [_content(target, Text(part.text))]}
                message["content"] = [thinking, _content(target, Text(text))] if text else [thinking]
            case Reasoning(extra={"field": name}) if name in target.provider.echoes:
                message[name] = part.text
            case Opaque():
                message |= part.extra
    if "tool_calls" in message and target.provider.blank_reasoning is not None:
        message.setdefault("reasoning_content", target.provider.blank_reasoning)
    return [message]


def settings(target: Target, request: Request, tools: list[msgspec.Raw]) -> Json:
    model, provider = target.model, target.provider
    body: Json = {"model": target.name, "stream": model.stream, **cache_key(target, request)}
    if model.stream and provider.stream_options:
        body["stream_options"] = {"include_usage": True}
    if tools:
        body["tools"] = tools
        if request.answer_only:
            body["tool_choice"] = "none"
    if target.temperature is not None:
        body["temperature"] = target.temperature
    if target.effort:
        body |= provider.reasoning(target.effort)
    if request.output_schema:
        body["response_format"] = {"type": "json_schema", "json_schema": schemas.named(request.output_schema)}
    if re.match(provider.marks_cache, target.name):
        body["cache_control"] = {"type": "ephemeral"}
    return body


def bound(target: Target, body: Json, limit: int | None) -> None:
    if limit is None:
        return
    # OpenAI's reasoning models refuse `max_tokens` behind a gateway too.
    is_vendors = target.official or re.match(r"gpt-[5-9]|o\d", target.name)
    usual = target.provider.limit_field if is_vendors else "max_tokens"
    for name in body.keys() & {"max_tokens", "max_completion_tokens"} or {usual}:
        body[name] = min(limit, body.get(name, limit))


class _ChatFunction(WireStruct):
    name: str | None = None
    arguments: Any = None


class _ChatCallPiece(WireStruct):
    index: int | None = None
    id: str | int | None = None
    function: _ChatFunction | None = None
    extra_content: Json | None = None


class _ChatChunk(WireStruct):
    text: str | None = None
    thinking: "list[_ChatChunk] | str | None" = None


class _ChatDelta(WireStruct):
    content: str | list[_ChatChunk] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_ChatCallPiece] | None = None
    function_call: Any = None
    extra_content: Json | None = None


class CachedTokens(WireStruct):
    """The cache counts, as both of OpenAI's protocols report them."""

    cached_tokens: Count = None
    cache_write_tokens: Count = None
    cache_write_tokens_details: Any = None


class BilledUsage(WireStruct):
    """The cost that a gateway adds to the usage, in either of OpenAI's protocols."""

    cost: Any = None
    cost_details: Any = None
    is_byok: Any = None
    cost_in_usd_ticks: Any = None
    estimated_cost: Any = None
    service_tier: Any = None

    def add_to(self, bill: Bill, cached: CachedTokens | None) -> None:
        cost = self.estimated_cost if self.cost is None else self.cost
        bill.note_cost(cost, self.cost_details, self.is_byok, self.cost_in_usd_ticks)
        bill.note_terms(service_tier=self.service_tier)
        bill.note_writes(cached.cache_write_tokens_details if cached else None)


class _ChatUsage(BilledUsage):
    prompt_tokens: Count = None
    completion_tokens: Count = None
    total_tokens: Count = None
    prompt_cache_hit_tokens: Count = None
    prompt_tokens_details: CachedTokens | None = None


class _ChatChoice(WireStruct):
    delta: _ChatDelta | None = None
    message: _ChatDelta | None = None
    finish_reason: str | None = None
    native_finish_reason: Any = None
    usage: _ChatUsage | None = None
    error: Any = None


class _ChatCompletion(WireStruct):
    choices: list[_ChatChoice] | None = None
    service_tier: Any = None
    usage: _ChatUsage | None = None
    error: Any = None


_read = reader(_ChatCompletion)


class _OpenCall(msgspec.Struct):
    id: str
    name: str = ""
    arguments: list[str] = msgspec.field(default_factory=list)
    extra: Json | None = None
    checks: int = 0


class ChatDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._content = Sections(reasoning_marks.MARKERS)
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._has_text = False
        self._details: list[tuple[Json, list[str]]] = []  # Each with the pieces of its words.
        self._calls: list[_OpenCall] = []
        self._by_index: dict[int | None, _OpenCall] = {}
        self._extra: Json | None = None
        self._tier: object = None

    def may_be_thinking(self, is_expected: bool) -> bool:
        return is_expected and not (self._has_text or self._calls)

    def event(self, data: bytes) -> bool:
        if data == b"[DONE]":
            self.finished = self.closed = True
            return True
        choice = self._choice(_read(data))
        return choice is not None and (self._take(choice.delta or _ChatDelta()) or bool(choice.finish_reason))

    def whole(self, data: bytes) -> None:
        choice = self._choice(_read(data))
        if choice is None or choice.message is None:
            raise Reported(data)
        for index, piece in enumerate(choice.message.tool_calls or ()):
            piece.index = index
        self._take(choice.message)
        self.finished = True

    def _choice(self, completion: _ChatCompletion) -> _ChatChoice | None:
        choice = completion.choices[0] if completion.choices else None
        if usage := completion.usage or (choice.usage if choice else None):
            self.tokens = _tokens(usage) or self.tokens
            usage.add_to(self.bill, usage.prompt_tokens_details)
        if completion.service_tier != self._tier:
            self._tier = completion.service_tier
            self.bill.note_terms(service_tier=self._tier)
        if error := completion.error or (choice and choice.error):
            raise Reported(error)
        if choice and (reason := choice.finish_reason):
            # OpenRouter also gives the provider's own word, and reports some bad ones as "stop".
            native = choice.native_finish_reason
            if isinstance(native, str) and finish_reasons.meaning(native):
                self.finish(native)
            self.finish(reason)
            self.finished = True
        return choice

    def _take(self, delta: _ChatDelta) -> bool:
        if delta.reasoning_content:
            self._add_reasoning(delta.reasoning_content, "reasoning_content")
        elif delta.reasoning:
            self._add_reasoning(delta.reasoning, "reasoning")
        for detail in delta.reasoning_details or ():
            self._add_detail(detail)
        if isinstance(delta.content, list):
            for chunk in delta.content:
                inner = [_ChatChunk(chunk.thinking)] if isinstance(chunk.thinking, str) else chunk.thinking or ()
                self._add_reasoning("".join(piece.text or "" for piece in inner), "content")
                self._add_text(chunk.text or "")
        elif delta.content:
            self._add_text(delta.content)
        if delta.refusal and len(self.detail) < _MAX_REFUSAL:
            self.stop, self.detail = "refusal", self.detail + delta.refusal
        self.announces_call |= bool(delta.function_call)  # The protocol's older form, which is not read.
        for piece in delta.tool_calls or ():
            self._add_call(piece)
        self._extra = delta.extra_content or self._extra
        return any(msgspec.structs.astuple(delta))

    def _add_text(self, text: str, *, last: bool = False) -> None:
        self._has_text = True
        for section, piece in self._content.feed(text, last=last):
            self.deltas.append(("text" if section == "text" else "reasoning", piece))

    def _add_reasoning(self, text: str, name: str) -> None:
        if text:
            self._reasoning.append(text)
            self._reasoning_field = name
            self.deltas.append(("reasoning", text))

    def _add_detail(self, piece: Json) -> None:
        last, words = self._details[-1] if self._details else ({}, [])
        name = _DETAIL_TEXT.get(piece.get("type", ""))
        said = (piece.pop(name, "") or "") if name else ""
        if name and not last.get("signature") and all(last.get(key) == piece.get(key) for key in ("type", "index")):
            last |= {key: value for key, value in piece.items() if value}
            words.append(said)
        else:
            self._details.append((piece, [said]))
        check_parts(max(len(self._details), len(last)))

    def _add_call(self, piece: _ChatCallPiece) -> None:
        function = piece.function or _ChatFunction()
        call_id = "" if piece.id is None else str(piece.id)
        call = self._by_index.get(piece.index)
        if call is None and not (call_id or function.name) and self._calls and piece.index is None:
            call = self._calls[-1]
        if call is None or _starts_another(call, call_id, function):
            call = self._by_index[piece.index] = _OpenCall(call_id)
            self._calls.append(call)
            check_parts(len(self._calls))
        call.id = call.id or call_id
        call.name = call.name or function.name or ""
        if function.arguments not in (None, ""):
            call.arguments.append(json_text(function.arguments))
            if call.name == SUBMIT:
                self.deltas.append(("answer", call.arguments[-1]))
        if piece.extra_content:
            call.extra = {"extra_content": piece.extra_content}

    def parts(self) -> list[Part]:
        if self._has_text:
            self._add_text("", last=True)
        parts: list[Part] = [Reasoning("".join(words), {"detail": detail}) for detail, words in self._details]
        if self._reasoning and not any(isinstance(part, Reasoning) and part.text for part in parts):
            parts.append(Reasoning("".join(self._reasoning), {"field": self._reasoning_field}))
        tagged, text = self._content.text("reasoning"), self._content.text("text")
        if not (parts or tagged):
            tagged, answer = reasoning_marks.split_unopened(text)
            self.has_retracted, text = answer != text, answer
        if tagged:
            parts.append(Reasoning(tagged))
        if self._extra:
            parts.append(Opaque({"extra_content": self._extra}))
        if text:
            parts.append(Text(text))
        return parts + [Call(c.name, "".join(c.arguments), provider_id=c.id, extra=c.extra) for c in self._calls]


def _starts_another(call: _OpenCall, call_id: str, function: _ChatFunction) -> bool:
    """Return whether a piece starts a new call.

    Some servers give every call the same index, or none. Others repeat the id and the name in every piece.
    """
    if not (function.name and call.name):
        return False
    if call_id and call.id and call_id != call.id:
        return True
    if not call_id and function.name != call.name:
        return True
    if call_id and call.arguments == ["{}"] and json_text(function.arguments) != "{}":
        return False  # A gateway may open a call with empty arguments, and then send the real ones.
    if not (json_text(function.arguments).startswith("{") and call.arguments and call.arguments[-1][-1] in "} \t\r\n"):
        return False
    call.checks += 1
    return call.checks <= _MAX_COMPLETENESS_CHECKS and is_object("".join(call.arguments))


def _tokens(usage: _ChatUsage) -> Tokens | None:
    cached = usage.prompt_tokens_details or CachedTokens()
    prompt = count(usage.prompt_tokens)
    # Google and xAI leave thinking out of `completion_tokens`, but bill it and count it in the total.
    output = max(count(usage.completion_tokens), count(usage.total_tokens) - prompt)
    read = count(cached.cached_tokens or usage.prompt_cache_hit_tokens)
    return Tokens(prompt, output, read, count(cached.cache_write_tokens)) if prompt or output else None


decoder = ChatDecoder
