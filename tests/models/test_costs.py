"""Replies within the limit on bytes that would cost far more time or memory than their size."""

import json

import pytest

from backstay.core.endpoint import Request, ToolSpec
from backstay.core.messages import Text, UserMessage
from backstay.core.model import Model
from backstay.models import chat
from backstay.models.embeddings import RemoteEmbedder
from tests.models.server import Answer, chunk, says, sse
from tests.models.test_replies import piece
from tests.models.test_transport import BLOCK, failure

REQUEST = Request("", [UserMessage((Text("Hi"),))], (ToolSpec("f", "Do it.", {"type": "object"}),))
ITEM = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
CROWD = "[" + "{}," * 500_100 + "{}]"


def gemini(*parts):
    return {"candidates": [{"content": {"parts": parts}}]}


def endless(event):
    """A thousand events a piece. It ends only so that a client with no limit fails the test soon."""
    return Answer(sse(*map(event, range(start, start + 1000))) for start in range(0, 12_000, 1000))


def a_call(n):
    return piece("f", "{}", index=n, id=str(n))


@pytest.mark.parametrize(
    ("name", "event"),
    [
        ("openai-chat", a_call),
        ("openai-chat", lambda n: chunk(reasoning_details=[{"type": "reasoning.encrypted"}])),
        ("openai-chat", lambda n: chunk(reasoning_details=[{"type": "reasoning.text", f"key{n}": 1}])),
        ("anthropic", lambda n: {"type": "content_block_start", "index": n, "content_block": BLOCK}),
        ("openai", lambda n: {"type": "response.output_item.done", "output_index": n, "item": ITEM}),
        ("openai", lambda n: {"type": "response.output_item.added", "output_index": n, "item": ITEM}),
        ("google", lambda n: gemini({"functionCall": {"name": "f"}})),
        ("google", lambda n: gemini({"text": "a", "thought": n % 2 == 0})),
    ],
)
async def test_an_endless_stream_of_parts_is_refused(rig, name, event):
    caught = await failure(rig.ask(endless(event), name=f"{name}:m"))
    assert "more than 10,000 calls or other parts" in str(caught) and not caught.retryable


@pytest.mark.parametrize(
    ("name", "whole"),
    [
        (
            "openai-chat",
            lambda n: {"choices": [{"message": {"tool_calls": [{"function": {"name": "f", "arguments": "{}"}}] * n}}]},
        ),
        ("anthropic", lambda n: {"content": [BLOCK] * n}),
        ("openai", lambda n: {"output": [ITEM] * n}),
        ("google", lambda n: [gemini(*[{"functionCall": {"name": "f"}}] * n), json.loads(says("google", ""))]),
        ("text", lambda n: json.loads(says("", "ACTION: f {}\n" * n))),
    ],
)
async def test_the_limit_on_parts_is_exact(rig, name, whole):
    how = {"tools": "text"} if name == "text" else {"name": f"{name}:m"}
    assert len((await rig.ask(json.dumps(whole(10_000)), request=REQUEST, **how)).message.calls) == 10_000
    assert "10,000" in str(await failure(rig.ask(json.dumps(whole(10_001)), request=REQUEST, **how)))


@pytest.mark.parametrize("stream", [True, False])
async def test_a_pydantic_ai_model_has_the_same_limit(rig, monkeypatch, stream):
    from pydantic_ai.messages import ModelResponse, ToolCallPart
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    async def calls(messages, info):
        for n in range(30):
            yield {n: DeltaToolCall("f", "{}")}
        raise AssertionError("It was read to the end.")

    monkeypatch.setattr("backstay.models.wire.MAX_PARTS", 20)
    via = FunctionModel(lambda *_: ModelResponse([ToolCallPart("f")] * 21), stream_function=calls)
    (endpoint,) = rig.endpoints.resolve(Model("test:m", via=via, stream=stream))
    assert "more than 20 calls" in str(await failure(endpoint.ask(REQUEST, print)))


async def test_the_first_piece_of_a_pydantic_ai_call_counts_towards_the_size(rig, monkeypatch):
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    async def calls(messages, info):
        yield {0: DeltaToolCall("f", "{}".ljust(2**21))}

    monkeypatch.setattr("backstay.models.response_reader.MAX_RESPONSE_BYTES", 2**20)
    (endpoint,) = rig.endpoints.resolve(Model("test:m", via=FunctionModel(stream_function=calls)))
    assert "more than 1 MiB" in str(await failure(endpoint.ask(REQUEST, print)))


def server_tool():
    start = {"type": "content_block_start", "content_block": {"type": "server_tool_use"}}
    more = {"type": "content_block_delta", "delta": {"partial_json": f'{{"a": {CROWD}}}'}}
    return sse(start, more, {"type": "message_stop"})


@pytest.mark.parametrize(
    ("how", "answer"),
    [
        ({}, lambda: f'{{"choices": {CROWD}}}'),
        ({}, lambda: sse(*[chunk(extra_content={"a": [0] * 100_000})] * 11)),
        ({}, lambda: sse(piece("f", CROWD), "[DONE]")),
        ({"tools": "text"}, lambda: says("", f'ACTION: f {{"a": {CROWD}}}')),
        ({"name": "anthropic:m"}, server_tool),
    ],
    ids=["whole", "streamed", "arguments", "action", "server tool"],
)
async def test_a_crowd_of_small_values_is_refused_before_it_is_parsed(rig, how, answer):
    assert "1,000,000 JSON values" in str(await failure(rig.ask(answer(), request=REQUEST, **how)))


async def test_text_that_looks_like_a_crowd_is_only_text(rig):
    assert (await rig.ask(says("", f'"{CROWD}'))).message.text == f'"{CROWD}'
    arguments = json.dumps({"text": CROWD})
    assert (await rig.ask(sse(piece("f", arguments), "[DONE]"))).message.calls[0].arguments == arguments


@pytest.mark.parametrize("end", ["\n", "\r"])
async def test_a_stream_of_empty_lines_is_refused(rig, monkeypatch, end):
    monkeypatch.setattr("backstay.models.response_reader.MAX_LINES", 10_000)
    assert "10,000 lines" in str(await failure(rig.ask(Answer([":", *[end * 1000] * 11]))))


async def test_an_embedding_is_limited_in_size(rig):
    rig.server.answers = [json.dumps({"data": [{"embedding": [0] * size}]}) for size in (16_384, 20_002)]
    embedder = RemoteEmbedder(Model("openai-chat:m", base_url=rig.server.url, retries=0), rig.endpoints)
    assert len((await embedder.embed(["a"]))[0]) == 16_384
    assert "20,000 numbers" in str(await failure(embedder.embed(["a"])))


async def test_a_growing_call_or_refusal_is_not_gone_through_again_for_each_piece(rig, monkeypatch):
    looks, is_object = [], chat.is_object
    monkeypatch.setattr(chat, "is_object", lambda text: looks.append(1) or is_object(text))
    reply = await rig.ask(sse(piece("f", '{"a":"'), *[piece("f", "{x}")] * 500, piece("f", '"}'), "[DONE]"))
    assert json.loads(reply.message.calls[0].arguments) == {"a": "{x}" * 500} and 0 < len(looks) < 20
    decoder = chat.decoder()
    for _ in range(100):
        decoder.event(json.dumps(chunk(refusal="x" * 1000)).encode())
    assert 4000 < len(decoder.detail) < 20_000
