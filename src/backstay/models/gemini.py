"""The Gemini generateContent protocol."""

import re
from base64 import b64encode
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import msgspec

from backstay.core.endpoint import Request, StopReason, Tokens, ToolSpec
from backstay.core.messages import Call, Content, Opaque, Part, Reasoning, Text, ToolResult
from backstay.models import chat, quirks, schemas
from backstay.models.wire import (
    Count,
    Decoder,
    Json,
    Kind,
    Reported,
    Target,
    WireStruct,
    check_parts,
    count,
    json_text,
    reader,
)

HISTORY = "contents"
_SIGNATURE = "thoughtSignature"
# Gemini 3 wants a signature on the first call of a turn, and takes this one for calls that it did not make.
_UNSIGNED = b64encode(b"skip_thought_signature_validator").decode()
_BUDGETS = {"none": 0, "minimal": 128, "low": 2048, "medium": 8192, "high": 24_000}
_BEFORE_3 = re.compile(r"(models/)?gemini-[12]")
# Every reason that is not listed names a filter.
_STOPS: dict[str, StopReason] = {
    "STOP": "end",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    "MALFORMED_FUNCTION_CALL": "malformed",
    "MALFORMED_RESPONSE": "malformed",
    "UNEXPECTED_TOOL_CALL": "malformed",
    "TOO_MANY_TOOL_CALLS": "malformed",
}
_TRAFFIC = {"ON_DEMAND": "standard", "ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}  # Vertex's tiers.
_FAILURES = {"OTHER", "MISSING_THOUGHT_SIGNATURE"}


def path(target: Target) -> str:
    name = target.name if target.name.startswith(("models/", "tunedModels/")) else f"models/{target.name}"
    return f"/v1beta/{quote(name)}:" + ("streamGenerateContent?alt=sse" if target.model.stream else "generateContent")


def headers(key: str) -> dict[str, str]:
    return {"x-goog-api-key": key} if key else {}


def tool(spec: ToolSpec) -> Json:
    return {"name": spec.name, "description": spec.description, "parametersJsonSchema": spec.schema}


def system(target: Target, instructions: str) -> list[Json]:
    return []


def user(target: Target, results: Sequence[ToolResult], parts: Sequence[Content]) -> list[Json]:
    responses: list[Json] = []
    shown: list[Content] = []
    for result in results:
        text = "\n".join(part.text for part in result.parts if isinstance(part, Text))
        response = {"name": result.tool, "response": {"error" if result.is_error else "output": text}}
        responses.append({"functionResponse": response | ({"id": result.call} if result.call else {})})
        if files := chat.media(result):
            shown += [Text(f"From {result.tool}:"), *files]
    # The turn that answers N calls holds exactly N parts.
    turns = responses, [_content(part) for part in (*shown, *parts)]
    return [{"role": "user", "parts": turn} for turn in turns if turn]


def _content(part: Content) -> Json:
    if isinstance(part, Text):
        return {"text": part.text}
    kind, data = chat.encoded(part)
    return {"inlineData": {"mimeType": kind, "data": data}}


def assistant(target: Target, parts: Sequence[Part]) -> list[Json]:
    sent: list[Json] = []
    for part in parts:
        match part:
            case Text():
                sent.append({"text": part.text} | (part.extra or {}))
            case Call():
                call = {"name": part.name, "args": msgspec.Raw(part.arguments)} | ({"id": part.id} if part.id else {})
                sent.append({"functionCall": call} | (part.extra or {}))
            case Reasoning(extra=dict(extra)):
                sent.append({"text": part.text, "thought": True} | extra)
            case Opaque():
                sent.append(part.extra)
    if not _BEFORE_3.match(target.name):
        next((part for part in sent if "functionCall" in part), {}).setdefault(_SIGNATURE, _UNSIGNED)
    return [{"role": "model", "parts": sent}]


def settings(target: Target, request: Request, tools: list[msgspec.Raw]) -> Json:
    config: Json = {}
    body: Json = {"generationConfig": config}
    if request.instructions:
        body["systemInstruction"] = {"parts": [{"text": request.instructions}]}
    if tools:
        body["tools"] = [{"functionDeclarations": tools}]
    if target.temperature is not None:
        config["temperature"] = target.temperature
    if effort := target.effort:
        level = {"thinkingLevel": "minimal" if effort == "none" else effort}
        amount = {"thinkingBudget": _BUDGETS[effort]} if _BEFORE_3.match(target.name) else level
        config["thinkingConfig"] = {"includeThoughts": target.model.reasoning != "off", **amount}
    elif quirks.thinks(target):  # Gemini sends nothing while it thinks unseen, which would pass for a dead connection.
        config["thinkingConfig"] = {"includeThoughts": True}
    if schema := request.output_schema:
        config |= {"responseMimeType": "application/json", "responseJsonSchema": schemas.strict(schema) or schema}
    return body


def bound(target: Target, body: Json, limit: int | None) -> None:
    if limit is not None:
        config = body.setdefault("generationConfig", {})
        most = config["maxOutputTokens"] = min(limit, config.get("maxOutputTokens", limit))
        if (budget := config.get("thinkingConfig", {}).get("thinkingBudget", 0)) > 0:
            least = 512 if "-lite" in target.name else 128
            config["thinkingConfig"]["thinkingBudget"] = min(budget, max(least, most * 3 // 4))


class _GeminiCall(WireStruct):
    name: str = ""
    args: Any = None
    id: str | None = None


class _GeminiPart(WireStruct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _GeminiCall | None = None


class _GeminiContent(WireStruct):
    parts: list[Json] | None = None


class _GeminiCandidate(WireStruct, rename="camel"):
    content: _GeminiContent | None = None
    finish_reason: str | None = None
    finish_message: str | None = None


class _GeminiUsage(WireStruct, rename="camel"):
    prompt_token_count: Count = None
    tool_use_prompt_token_count: Count = None
    candidates_token_count: Count = None
    thoughts_token_count: Count = None
    cached_content_token_count: Count = None
    service_tier: Any = None
    traffic_type: Any = None


class _GeminiFeedback(WireStruct, rename="camel"):
    block_reason: str | None = None


class _GeminiResponse(WireStruct, rename="camel"):
    candidates: list[_GeminiCandidate] | None = None
    usage_metadata: _GeminiUsage | None = None
    prompt_feedback: _GeminiFeedback | None = None
    error: Any = None


_read = reader(_GeminiResponse)
_read_array = reader(list[_GeminiResponse])


class GeminiDecoder(Decoder):
    def __init__(self) -> None:
        super().__init__()
        self._parts: list[Part] = []
        # The text or reasoning part that is still being streamed.
        self._kind: Kind = "text"
        self._pieces: list[str] = []
        self._extra: Json | None = None

    def event(self, data: bytes) -> bool:
        return data != b"[DONE]" and self._take(_read(data))

    def whole(self, data: bytes) -> None:
        for response in _read_array(data) if data.startswith(b"[") else [_read(data)]:
            self._take(response)
        if not self.finished:
            raise Reported(data)

    def _take(self, response: _GeminiResponse) -> bool:
        if response.error:
            raise Reported(response.error)
        if (usage := response.usage_metadata) and usage.prompt_token_count:
            prompt = count(usage.prompt_token_count, usage.tool_use_prompt_token_count)
            output = count(usage.candidates_token_count, usage.thoughts_token_count)
            self.tokens = Tokens(prompt, output, count(usage.cached_content_token_count))
            self.bill.note_terms(service_tier=usage.service_tier or _TRAFFIC.get(str(usage.traffic_type)))
        if blocked := response.prompt_feedback and response.prompt_feedback.block_reason:
            self.stop = "refusal"
            self.detail = f"The prompt was blocked: {blocked}"
            self.finished = True
        if not response.candidates:
            return False
        candidate = response.candidates[0]
        for part in (candidate.content or _GeminiContent()).parts or ():
            self._add(part)
            check_parts(len(self._parts))
        if (reason := candidate.finish_reason) in _FAILURES:
            raise Reported(f"The reply ended with finishReason {reason}")
        if reason and reason != "FINISH_REASON_UNSPECIFIED":
            self.finished = self.has_reason = True
            if self.stop == "end":
                self.stop = _STOPS.get(reason, "refusal")
                if self.stop in ("refusal", "malformed"):
                    self.detail = f"{reason}: {candidate.finish_message}" if candidate.finish_message else reason
        return True

    def _add(self, raw: Json) -> None:
        part = msgspec.convert(raw, _GeminiPart)
        extra = {_SIGNATURE: part.thought_signature} if part.thought_signature else None
        if call := part.function_call:
            self._close()
            self._parts.append(Call(call.name, json_text(call.args or {}), provider_id=call.id or "", extra=extra))
        elif part.text is None and raw.keys() - {"thought", _SIGNATURE, "text"}:
            self._close()
            self._parts.append(Opaque(raw))
        elif part.text or extra:
            kind: Kind = "reasoning" if part.thought else "text"
            if kind != self._kind or (extra and self._extra):
                self._close()
            self._kind, self._extra = kind, extra or self._extra
            self._pieces.append(part.text or "")
            self.deltas.append((kind, part.text or ""))

    def _close(self) -> None:
        if self._pieces:
            self._parts.append((Text if self._kind == "text" else Reasoning)("".join(self._pieces), self._extra))
        self._pieces, self._extra = [], None

    def parts(self) -> list[Part]:
        self._close()
        return self._parts


decoder = GeminiDecoder
