"""Replies that no recording shows. Every one is made up, from the protocols' rules."""

import json

import msgspec
import pytest

from backstay.core.endpoint import Request, ToolSpec
from backstay.core.errors import BadKey, ContextOverflow, ModelError, UnknownModel
from backstay.core.messages import AssistantMessage, Call, Text, ToolResult, UserMessage
from tests.models.server import Answer, chat, chunk, error, says, sse

HI = UserMessage((Text("Hi"),))
WITH_TOOLS = Request("Be brief.", [HI], (ToolSpec("look", "Look at a thing.", {"type": "object"}),))


def piece(name=None, arguments=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("f", '{"a"', id="1"), piece(None, ":1}"), piece("f", '{"a":2}', id="2")],
        [piece("f", '{"a":1}', id="1", index=0), piece("f", '{"a"', id="2", index=0), piece(None, ":2}", index=0)],
        [piece("f", '{"a":1}', id=""), piece("f", '{"a":2}', id="")],
        [piece("f", {"a": 1}, index=0), piece("f", {"a": 2}, index=1)],
        [
            piece("f", '{"a"', index=0),
            piece("f", '{"a"', index=1),
            piece("f", ":1}", index=0),
            piece("", ":2}", index=1),
        ],
    ],
    ids=["no index", "one index", "no index or id", "objects", "interleaved"],
)
async def test_calls_are_told_apart_however_a_server_numbers_them(rig, pieces):
    reply = await rig.ask(sse(*pieces, chunk("stop"), "[DONE]"))
    assert [(call.name, call.arguments, call.id) for call in reply.message.calls] == [
        ("f", '{"a":1}', ""),
        ("f", '{"a":2}', ""),
    ]
    assert reply.tokens is None
    assert all(part.extra is None for part in reply.message.parts)


@pytest.mark.parametrize(
    ("said", "reasoning", "text"),
    [
        ("\n<think>\na < b</think>\n\nYes <think>", "a < b", "Yes <think>"),
        (" <thin ice", "", " <thin ice"),
        ("Write <think>x</think>", "", "Write <think>x</think>"),
        ("<think>cut </th", "cut </th", ""),
        ("<th", "", "<th"),
    ],
)
async def test_think_tags_are_reasoning_wherever_they_are_split(rig, said, reasoning, text):
    for pieces in [list(said), *([said[:at], said[at:]] for at in range(len(said)))]:
        message = (await rig.ask(chat(*pieces))).message
        assert (
            (message.reasoning, message.text) == (reasoning, text) == (rig.streamed("reasoning"), rig.streamed("text"))
        )


async def test_surrogates_are_joined_across_chunks_or_replaced(rig):
    call = piece("f\udc00", '{"a":"\ud800"}', id="\ud800", extra_content={"\udc00": "\ud800"})
    reply = await rig.ask(sse(chunk(content="a\ud83d"), chunk(content="\ude42 \udc00"), call, chunk("stop")))
    assert reply.message.text == rig.streamed("text") == "a🙂 �"
    assert msgspec.json.encode(reply.message.calls).decode().count("�") == 5


async def test_any_line_ending_a_bom_and_broken_utf8_are_read(rig):
    for ending in (b"\r", b"\r\n", b"\n"):
        stream = chat("a#", "b\u2028c").encode().replace(b"\\u2028", "\u2028".encode()).replace(b"#", b"\xff")
        data = b"\xef\xbb\xbf: hello\n\n" + stream.replace(b'{"delta"', b'\ndata:{"delta"')
        reply = await rig.ask(Answer([bytes([byte]) for byte in data.replace(b"\n", ending).rstrip()]))
        assert reply.message.text == "a�b\u2028c"


def gemini(reason):
    return {"candidates": [{"finishReason": reason}]}


@pytest.mark.parametrize(
    ("name", "events", "stop", "detail"),
    [
        ("google", [gemini("MALFORMED_FUNCTION_CALL")], "malformed", "MALFORMED_FUNCTION_CALL"),
        ("google", [gemini("RECITATION")], "refusal", "RECITATION"),
        ("google", [{"promptFeedback": {"blockReason": "SAFETY"}}], "refusal", "The prompt was blocked: SAFETY"),
        ("google", [gemini("CONTINUATION")], "length", ""),
        ("openai-chat", [chunk("content_filter")], "refusal", "content_filter"),
        ("openai-chat", [chunk("content_filter: RECITATION")], "refusal", "content_filter: RECITATION"),
        ("openai-chat", [chunk("sensitive")], "refusal", "sensitive"),
        ("openai-chat", [chunk("model_context_window_exceeded")], "length", ""),
        ("openai-chat", [chunk("MAX_TOKENS")], "length", ""),
        *(
            ("anthropic", [{"type": "message_delta", "delta": {"stop_reason": word}}, {"type": "message_stop"}], *rest)
            for word, *rest in [("refusal", "refusal", "refusal"), ("pause_turn", "pause", "")]
        ),
        (
            "openai",
            [{"type": "response.incomplete", "response": {"incomplete_details": {"reason": "content_filter"}}}],
            "refusal",
            "content_filter",
        ),
    ],
)
async def test_a_stop_is_named(rig, name, events, stop, detail):
    reply = await rig.ask(sse(*events), name=f"{name}:m")
    assert (reply.stop, reply.detail) == (stop, detail)


@pytest.mark.parametrize(
    ("name", "event", "kind", "retryable"),
    [
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}, ModelError, True),
        ("google", {"error": {"code": 503, "message": "Busy"}}, ModelError, True),
        ("openai", {"type": "response.failed", "response": {"error": {"code": "server_error"}}}, ModelError, True),
        ("openai", {"type": "error", "code": "context_length_exceeded", "message": "Long"}, ContextOverflow, False),
        *(("openai-chat", chunk(word, content="Ha"), ModelError, True) for word in ("error", "abort", "network_error")),
        ("openai-chat", {"error": {"code": "400", "message": "No"}}, ModelError, False),
        *(
            ("openai", {"type": "response.failed", "response": {"error": {"code": code}}}, ModelError, False)
            for code in ("bio_policy", "misalignment_policy_violation", "invalid_image", "image_too_large")
        ),
    ],
)
async def test_an_error_inside_a_stream_has_an_unknown_cost(rig, name, event, kind, retryable):
    with pytest.raises(ModelError) as caught:
        await rig.ask(sse(event), name=f"{name}:m")
    assert (type(caught.value), caught.value.retryable, caught.value.refused) == (kind, retryable, False)


async def test_an_error_in_bare_json_after_some_events_is_read(rig):
    broken_off = json.dumps({"error": {"code": 429, "message": "Busy", "details": [{"retryDelay": "7s"}]}}, indent=2)
    with pytest.raises(ModelError, match="Busy") as caught:
        await rig.ask(sse(gemini(None)) + broken_off, name="google:m")
    assert (caught.value.retry_after, caught.value.refused) == (7, False)


@pytest.mark.parametrize(
    ("answer", "kind", "retryable", "refused", "words"),
    [
        (error(529, "Overloaded"), ModelError, True, True, "fallback"),
        (Answer(["<html><h1>Bad Gateway</h1></html>"], 502), ModelError, True, False, '"Bad Gateway"'),
        (Answer([], 504), ModelError, True, False, "HTTP 504"),
        (Answer([], 413), ContextOverflow, False, True, "Send less"),
        (Answer(["Not Found"], 404), ModelError, False, True, "Check base_url"),
        (Answer(["<!doctype html><p>Sign in"]), ModelError, True, False, "web page"),
        (Answer(['{"detail": "Hm"}']), ModelError, True, False, "Hm"),
        (error(429, "Quota", code="insufficient_quota"), ModelError, False, True, "Add credit"),
        (error(429, "Quota", code="project_spend_limit_exceeded"), ModelError, False, True, "Add credit"),
        (error(429, "Cap", details={"error_code": "enforced_spend_limit_reached"}), ModelError, False, True, "credit"),
        (
            error(429, "Day", details=[{"violations": [{"quotaId": "RequestsPerDay"}]}]),
            ModelError,
            False,
            True,
            "quota",
        ),
        (error(400, "Tools with reasoning_effort need /v1/responses"), ModelError, False, True, "openai:NAME"),
        (
            error(400, "You must be verified to generate reasoning summaries"),
            ModelError,
            False,
            True,
            '"summary": None',
        ),
        (error(429, "Slow", {"retry-after": "3600"}), ModelError, False, True, "3,600 s"),
        (
            error(429, "Slow", {"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}),
            ModelError,
            False,
            True,
            "asks for a wait",
        ),
        (error(503, "No", {"x-should-retry": "false"}), ModelError, False, False, "No"),
        (error(400, "Again", {"x-should-retry": "true"}), ModelError, True, True, "Again"),
        (error(404, 'model "m" not found, try pulling it first'), UnknownModel, False, True, "model's name"),
        (error(400, "Invalid model: m"), UnknownModel, False, True, "model's name"),
        (error(400, "library/m does not support tools"), ModelError, False, True, 'tools="text"'),
        (Answer(['{"error": "Incorrect API key provided"}'], 400), BadKey, False, True, "OPENAI_API_KEY"),
        (error(400, "This model's maximum prompt length is 9"), ContextOverflow, False, True, "larger window"),
        (error(400, "\x1b[2J\ud800" + "long " * 10**5), ModelError, False, True, "long"),
    ],
)
async def test_a_failure_says_what_to_do(rig, answer, kind, retryable, refused, words):
    with pytest.raises(ModelError) as caught:
        await rig.ask(answer)
    failure, message = caught.value, str(caught.value)
    assert (type(failure), failure.retryable, failure.refused) == (kind, retryable, refused)
    assert words in message and len(message) < 1000 and message.isprintable()
    assert len(rig.server.requests) == 1


ACTION = '{"tool": "look", "arguments": {"at": "it"}}'
LOOK = ("look", '{"at":"it"}')


@pytest.mark.parametrize(
    ("said", "stop", "text", "calls"),
    [
        (f"THOUGHT: I should.\nACTION: {ACTION}", "end", "", [LOOK]),
        (f"One moment.\r\n**Action:**\n```json\n{ACTION}\n```", "end", "One moment.\r", [LOOK]),
        (f"ACTION: {ACTION}\nOBSERVATION: made up\nACTION: {ACTION}\nANSWER: made up", "end", "", [LOOK]),
        (f'ACTION: {ACTION}\nACTION: look({{"at": "it"}})', "end", "", [LOOK, LOOK]),
        ('ACTION: {"name": "look"}', "end", "", [("look", "{}")]),
        ("THOUGHT: Easy.\nANSWER: Do this.\nAction: none", "end", "Do this.\nAction: none", []),
        ("Answering plainly.\nAct", "end", "Answering plainly.\nAct", []),
        ('THOUGHT: Hm.\nACTION: {"tool": "look", ', "malformed", "", []),
        ("ACTION: [1]", "malformed", "", []),
        ("THOUGHT: Only this.", "malformed", "", []),
    ],
)
async def test_the_text_protocol_reads_actions_wherever_they_are_split(rig, said, stop, text, calls):
    for answer in (chat(said), chat(*said), says("openai-chat", said)):
        reply = await rig.ask(answer, request=WITH_TOOLS, tools="text")
        assert (reply.stop, [(call.name, call.arguments) for call in reply.message.calls]) == (stop, calls)
        assert reply.message.text == rig.streamed("text") == text
        assert ("ACTION" in reply.detail) == (stop == "malformed")


async def test_an_action_that_the_limit_cut_is_a_length_stop(rig):
    reply = await rig.ask(chat('ACTION: {"tool": "lo', finish="length"), request=WITH_TOOLS, tools="text")
    assert (reply.stop, reply.message.calls) == ("length", ())


@pytest.mark.parametrize("name", ["openai-chat", "openai", "anthropic", "google"])
async def test_the_text_protocol_carries_a_conversation_over_any_protocol(rig, name):
    answer = says(name, f"THOUGHT: I should.\nACTION: {ACTION}")
    message = (await rig.ask(answer, name=f"{name}:m", request=WITH_TOOLS, tools="text")).message
    parts = tuple(msgspec.structs.replace(p, id="ourid0001") if isinstance(p, Call) else p for p in message.parts)
    history = [HI, AssistantMessage(parts, message.origin), ToolResult((Text("A cat."),), "ourid0001", "look")]
    await rig.ask(name=f"{name}:m", request=Request("Be brief.", history, WITH_TOOLS.tools), tools="text")
    sent = json.dumps(rig.sent)
    assert "tools" not in rig.sent
    for words in ("Be brief.", "Look at a thing.", r"THOUGHT: I should.\nACTION: {", "OBSERVATION from look", "A cat."):
        assert words in sent
