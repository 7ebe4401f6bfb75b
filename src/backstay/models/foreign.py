"""Treats the JSON form of Pydantic AI's messages as one more protocol. It does no I/O and does not import it."""

from collections.abc import Sequence

import msgspec

from backstay.core.endpoint import Request, Tokens, ToolSpec
from backstay.core.messages import Call, Content, Opaque, Part, Reasoning, Text, ToolResult
from backstay.models import chat, finish_reasons, schemas
from backstay.models.wire import Decoder, Json, Reported, Target, count, json_text, reader

HISTORY = "messages"
_OUTCOMES = {"ok": "success", "denied": "denied", "interrupted": "interrupted"}
_read = reader(dict)


def path(target: Target) -> str:
    return ""


def headers(key: str) -> dict[str, str]:
    return {}


def tool(spec: ToolSpec) -> Json:
    return {"name": spec.name, "description": spec.description, "parameters_json_schema": spec.schema}


def system(target: Target, instructions: str) -> list[Json]:
    return []


def user(target: Target, results: Sequence[ToolResult], parts: Sequence[Content]) -> list[Json]:
    sent: list[Json] = [
        {
            "part_kind": "tool-return",
            "tool_name": result.tool,
            "tool_call_id": result.call,
            "content": _content(result.parts),
            "outcome": _OUTCOMES.get(result.outcome, "failed"),
        }
        for result in results
    ]
    sent += [{"part_kind": "user-prompt", "content": _content(parts)}] if parts else []
    return [{"kind": "request", "parts": sent}]


def _content(parts: Sequence[Content]) -> object:
    if all(isinstance(part, Text) for part in parts):
        return "\n\n".join(part.text for part in parts if isinstance(part, Text))
    return [
        part.text
        if isinstance(part, Text)
        else dict(zip(("media_type", "data"), chat.encoded(part), strict=True), kind="binary")
        for part in parts
    ]


def assistant(target: Target, parts: Sequence[Part]) -> list[Json]:
    via = target.model.via
    assert via
    return [{"kind": "response", "provider_name": via.system, "model_name": via.model_name, "parts": _sent(parts)}]


def _sent(parts: Sequence[Part]) -> list[Json]:
    sent: list[Json] = []
    for part in parts:
        fields: Json = {}
        if isinstance(part, Call):
            fields = {"part_kind": "tool-call", "tool_name": part.name, "args": part.arguments, "tool_call_id": part.id}
        elif not isinstance(part, Opaque):
            fields = {"part_kind": "text" if isinstance(part, Text) else "thinking", "content": part.text}
        sent.append((part.extra or {}) | fields)
    return sent


def settings(target: Target, request: Request, tools: list[msgspec.Raw]) -> Json:
    """Return Pydantic AI's `ModelSettings` and the request's `parameters`. They override the model's own settings."""
    model, own = target.model, target.model.via_settings
    parameters: Json = {"function_tools": tools}
    if request.instructions:
        parameters["instruction_parts"] = [{"content": request.instructions}]
    if request.output_schema:
        named = schemas.named(request.output_schema)
        output = {"name": named["name"], "json_schema": named["schema"], "strict": named["strict"]}
        parameters |= {"output_mode": "native", "output_object": output}
    # A retry inside the vendor's client would be neither journalled nor charged.
    defaults = {"max_retries": 0, "cache": True}
    chosen = {"temperature": model.temperature, "thinking": False if model.reasoning == "off" else model.reasoning}
    unsupported = getattr(model.via, "unsupported_settings", ())
    return {
        **{name: value for name, value in defaults.items() if name not in own and name not in unsupported},
        **{name: value for name, value in chosen.items() if value is not None},
        "parameters": parameters,
    }


def bound(target: Target, body: Json, limit: int | None) -> None:
    if limit is not None:
        body["max_tokens"] = min(limit, body.get("max_tokens", limit))


class ResponseDecoder(Decoder):
    """Decodes a `ModelResponse`, which always arrives complete because Pydantic AI assembles the stream itself."""

    def event(self, data: bytes) -> bool:
        self.whole(data)
        return True

    def whole(self, data: bytes) -> None:
        response = _read(data)
        self._parts: list[Json] = response["parts"]
        usage, details = response["usage"], response.get("provider_details") or {}
        counts = [count(usage.get(f"{name}_tokens")) for name in ("input", "output", "cache_read", "cache_write")]
        if any(counts):
            usd = float(usage["cost"]) if usage.get("cost") is not None else None
            self.tokens = Tokens(counts[0], counts[1], counts[2], counts[3], usd)
        self.bill.note_terms(**{name: details.get(name) for name in ("service_tier", "speed", "inference_geo")})
        self.bill.note_cost(details.get("cost"), details, details.get("is_byok"))
        if "cache_write_1h_tokens" in usage:
            self.bill.long_writes = count(usage["cache_write_1h_tokens"])
        reason = response.get("finish_reason")
        explanation = str(details.get("refusal") or details.get("finish_reason") or "")
        if response.get("state") == "suspended":
            raise Reported({"type": "invalid_request", "message": "The reply was left running in the background."})
        # Pydantic AI has no reason for a word that it does not know, and takes some bad ones for "stop".
        own = str(details.get("finish_reason") or "")
        if reason == "error" and "malformed" in explanation.lower():
            self.stop, self.detail = "malformed", explanation
        elif reason == "error":
            raise Reported(f"The reply ended with an error. {explanation}")
        elif reason:
            self.finish(reason, explanation)
        if own and self.stop == "end" and (not reason or finish_reasons.meaning(own)):
            self.finish(own)
        self.finished = self.closed = True

    def parts(self) -> list[Part]:
        return [_received(part) for part in self._parts]


def _received(part: Json) -> Part:
    kind = part["part_kind"]
    if kind not in ("text", "thinking", "tool-call"):
        return Opaque(part)
    ours = ("part_kind", "content", "tool_name", "args", "tool_call_id")
    extra = {name: value for name, value in part.items() if name not in ours and value is not None} or None
    if kind == "tool-call":
        return Call(part["tool_name"], json_text(part["args"]), provider_id=part["tool_call_id"], extra=extra)
    return (Text if kind == "text" else Reasoning)(part["content"], extra)


decoder = ResponseDecoder
