"""Real traffic of real providers, played back."""

import json
import random

import msgspec
import pytest

from backstay.core.endpoint import Request, ToolSpec
from backstay.core.errors import BadKey, ContextOverflow, ModelError, UnknownModel
from backstay.core.messages import AssistantMessage, Call, Text, ToolResult, UserMessage
from backstay.models.providers import PROVIDERS
from backstay.models.response_reader import ResponseReader
from tests.components import shared
from tests.models.server import Answer, says

RECORDINGS = {f"{p.parent.name}/{p.stem}": json.loads(p.read_bytes()) for p in sorted(shared("wire").glob("*/*.json"))}
EXCHANGES = {f"{name}:{i}": each for name, file in RECORDINGS.items() for i, each in enumerate(file["exchanges"])}
ANSWERED = [name for name, exchange in EXCHANGES.items() if "expected" in exchange]
PREFIXES = {"openai-chat": "openai-chat", "openai-responses": "openai", "anthropic": "anthropic", "gemini": "google"}
STOPS = {"length": "length", "max_tokens": "length", "max_output_tokens": "length", "safety": "refusal"}
TOOLS = (ToolSpec("any", "Any tool.", {"type": "object"}),)


def prefix(name):
    return PREFIXES[name.split("/")[0]]


def cut(body, rng, most):
    data, at = body.encode(), 0
    while at < len(data):
        yield data[at : (at := at + rng.randint(1, most))]


def played(exchange, seed):
    headers = {"content-type": exchange["content_type"]}
    headers |= {"retry-after": str(exchange["retry_after"])} if exchange.get("retry_after") else {}
    return Answer(list(cut(exchange["body"], random.Random(seed), 2000)), exchange["status"], headers)


def check(reply, deltas, name):
    expected, message = EXCHANGES[name]["expected"], reply.message
    text = expected["text"]
    if text.startswith("<think>"):
        thought, _, text = (piece.lstrip() for piece in text.removeprefix("<think>").partition("</think>"))
        assert message.reasoning == thought
    assert message.text == text == "".join(piece for kind, piece in deltas if kind == "text")
    assert message.reasoning == "".join(piece for kind, piece in deltas if kind == "reasoning")
    stop = "refusal" if expected.get("refusal") else STOPS.get((expected["stop"] or "").lower(), "end")
    assert reply.stop == stop
    assert reply.detail == expected.get("refusal", reply.detail)
    assert [call.name for call in message.calls] == [call["name"] for call in expected["tool_calls"]]
    for call, wanted in zip(message.calls, expected["tool_calls"], strict=True):
        if wanted["arguments"] is None:
            assert call.arguments == (wanted["raw_arguments"] if stop == "length" else "{}")
        else:
            assert json.loads(call.arguments) == wanted["arguments"]
    tokens = (reply.tokens.input, reply.tokens.output) if reply.tokens else (None, None)
    # Google bills the thinking that this endpoint leaves out of `completion_tokens`.
    usage = json.loads(EXCHANGES[name]["body"])["usage"] if "google-tool-call-without-id" in name else None
    output = usage["total_tokens"] - usage["prompt_tokens"] if usage else expected["output_tokens"]
    assert tokens == (expected["input_tokens"], output)


@pytest.mark.parametrize("name", ANSWERED)
def test_a_reply_decodes_to_what_the_vendors_sdk_reads_wherever_it_is_cut(name):
    for most in (3, 50, 10**6):
        reading, deltas = ResponseReader(PROVIDERS[prefix(name)].wire.decoder(), by_text=False), []
        for piece in cut(EXCHANGES[name]["body"], random.Random(name), most):
            reading.feed(piece)
            deltas += reading.deltas()
        reading.end()
        reply = reading.reply("origin")
        check(reply, deltas + reading.deltas(), name)


async def test_every_reply_decodes_over_http(rig):
    assert len(ANSWERED) > 160
    for name in ANSWERED:
        check(await rig.ask(played(EXCHANGES[name], name), name=f"{prefix(name)}:m"), rig.deltas, name)


@pytest.mark.parametrize(
    ("name", "read", "written"),
    [
        ("openai-chat/mistral-cache:1", 224, 0),
        ("openai-responses/openai-cache:0", 0, 4012),
        ("openai-responses/openai-cache:1", 4012, 0),
    ],
)
async def test_cache_counts_are_read(rig, name, read, written):
    tokens = (await rig.ask(played(EXCHANGES[name], 0), name=f"{prefix(name)}:m")).tokens
    assert (tokens.cache_read, tokens.cache_write) == (read, written)


@pytest.mark.parametrize(
    "name", ["anthropic/anthropic-stream-cache:1", "gemini/google-cache:1", "openai-chat/openai-cache:1"]
)
async def test_a_cache_hit_is_most_of_the_input(rig, name):
    tokens = (await rig.ask(played(EXCHANGES[name], 0), name=f"{prefix(name)}:m")).tokens
    assert tokens.input / 2 < tokens.cache_read <= tokens.input


MISTAKES = ["openai-chat/groq-400-tool-use-failed:0", "openai-chat/groq-midstream-error:0"]
REPEATED = "openai-chat/openrouter-stream-repeated-name-no-finish:0"
KINDS = {"401": BadKey, "bad-key": BadKey, "404": UnknownModel, "context-overflow": ContextOverflow}
DELAYS = {"openai-chat/azure-429-retry-after:0": 1, "gemini/google-429-retry-info:0": 48}


@pytest.mark.parametrize("name", sorted(EXCHANGES.keys() - {*ANSWERED, *MISTAKES, REPEATED}))
async def test_an_error_gets_its_class(rig, name):
    exchange = EXCHANGES[name]
    with pytest.raises(ModelError) as caught:
        await rig.ask(played(exchange, name), name=f"{prefix(name)}:m")
    error = caught.value
    assert type(error) is next((kind for word, kind in KINDS.items() if word in name), ModelError)
    assert (error.retryable, error.retry_after) == (exchange["status"] == 429, DELAYS.get(name))
    assert error.refused == (exchange["status"] != 200)
    assert "2345" not in str(error)  # The end of a key, as OpenAI quotes it.


@pytest.mark.parametrize("name", MISTAKES)
async def test_a_call_that_groq_rejects_is_the_models_mistake(rig, name):
    reply = await rig.ask(played(EXCHANGES[name], name), name="groq:m")
    assert (reply.stop, reply.message.calls) == ("malformed", ())
    assert "missing properties: 'name'" in reply.detail


async def test_a_repeated_id_and_name_are_one_call(rig):
    reply = await rig.ask(played(EXCHANGES[REPEATED], 0))
    assert [(call.name, call.arguments) for call in reply.message.calls] == [("llm_version", "{}")]


def facts(value):
    """What a provider checks in a history, in order: calls, results, signatures and the reasoning that they sign."""
    if isinstance(value, list):
        return [fact for item in value for fact in facts(item)]
    if not isinstance(value, dict):
        return []
    get, kind = value.get, value.get("type")
    if kind in ("thinking", "reasoning.text") and get("signature"):
        return [("signed", get("thinking") or get("text"), get("signature"))]
    if kind in ("redacted_thinking", "reasoning.encrypted"):
        return [("sealed", get("data"))]
    if kind == "reasoning":
        texts = [part["text"] for part in (get("summary") or []) + (get("content") or [])]
        return [("reasoning", get("encrypted_content"), texts)]
    if kind == "tool_use":
        return [("call", get("id"), get("name"), get("input"))]
    if kind in ("function_call", "function"):
        call = get("function", value)
        return [("call", get("call_id") or get("id"), call["name"], json.loads(call["arguments"] or "{}") or {})]
    if kind == "web_search_call":
        return [(kind, get("id"))]
    if answered := get("tool_use_id") or get("tool_call_id") or get("call_id"):
        return [("result", answered)]
    if response := get("functionResponse") or get("function_response"):
        return [("result", response["name"])]
    found = (
        [("call", call["name"], call.get("args") or {})]
        if (call := get("functionCall") or get("function_call"))
        else []
    )
    if signature := get("thoughtSignature"):
        found.append(("signature", signature.replace("-", "+").replace("_", "/")))
    if thought := get("reasoning_content") or get("reasoning"):
        found.append(("thought", thought))
    found += [("phase", get("phase"))] if get("phase") else []
    return found + [
        fact for name in ("reasoning_details", "content", "parts", "tool_calls") for fact in facts(get(name))
    ]


def turns(body):
    return body.get("messages") or body.get("input") or body.get("contents")


def with_id(call_id):
    return lambda accepted: [(kind, call_id, *rest) for kind, _, *rest in accepted]


# Where the recorded client sent back something other than what it was given.
CLIENTS_OWN = {
    # It copied the first call's signature to the second.
    "gemini/google-parallel-tools:0": lambda accepted: accepted[:3] + accepted[4:],
    # It added a call and a result of its own.
    "openai-chat/deepseek-tools-reasoning-echo:0": lambda accepted: accepted[:-2],
    # It used other ids: one of its own for an empty one, the call's index, and the item's id.
    "openai-chat/google-tool-call-without-id:0": with_id("ours00001"),
    "openai-chat/openrouter-stream-call-without-arguments-key:0": with_id("llm_version:0"),
    "openai-responses/openai-stream-tools:0": with_id("call_kL0PCQV7M2WMoVX8V8OtYSAL"),
}


def follow_ups():
    for name, file in RECORDINGS.items():
        for i, (first, second) in enumerate(zip(file["exchanges"], file["exchanges"][1:], strict=False)):
            if "expected" in first and second["status"] == 200:
                before, after = facts(turns(first["request"])), facts(turns(second["request"]))
                if len(after) > len(before):
                    yield pytest.param(f"{name}:{i}", after[len(before) :], id=f"{name}:{i}")


@pytest.mark.parametrize(("name", "accepted"), list(follow_ups()))
async def test_the_next_request_sends_back_what_the_provider_accepted(rig, name, accepted):
    exchange, provider = EXCHANGES[name], RECORDINGS[name.split(":")[0]]["provider"]
    short = provider if provider in PROVIDERS and prefix(name) == "openai-chat" else prefix(name)
    short = "openai-chat" if prefix(name) == "openai-chat" and short in ("openai", "google") else short
    model = f"{short}:{exchange['request'].get('model') or exchange['path'].split('models/')[1].split(':')[0]}"
    message = (await rig.ask(played(exchange, name), name=model)).message
    parts = [
        msgspec.structs.replace(p, id=f"ours{i:05}") if isinstance(p, Call) else p for i, p in enumerate(message.parts)
    ]
    stored = msgspec.json.encode(AssistantMessage(tuple(parts), message.origin))
    message = msgspec.json.decode(stored, type=AssistantMessage)
    results = [ToolResult((Text("ok"),), call.id, call.name) for call in message.calls]
    history = [UserMessage((Text("Hi"),)), message, *(results or [UserMessage((Text("More"),))])]
    await rig.ask(says(short), name=model, request=Request("", history, TOOLS))
    assert facts(turns(rig.sent)) == CLIENTS_OWN.get(name, list)(accepted)
