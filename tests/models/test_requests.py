"""What is sent. The conversations are made up, and are checked against each protocol's rules as we know them."""

import json
import random
import re

import pytest

from backstay.core.endpoint import Request, ToolSpec
from backstay.core.errors import ModelError
from backstay.core.messages import AssistantMessage, Call, Image, Opaque, Reasoning, Text, ToolResult, UserMessage
from backstay.core.model import Model
from backstay.models.history import History
from backstay.models.providers import PROVIDERS, locate
from backstay.testing import call
from tests.engine.test_overtaking import FIRST, WITHDRAW, Till, approve, refund, say
from tests.models.server import error, says

TOOLS = (ToolSpec("look", "Look.", {"type": "object", "properties": {}}),)
PICTURE = Image(b"\x89PNG\r\n\x1a\nbytes")
HI = UserMessage((Text("Hi"),))
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
# Reasoning as each protocol signs it.
SIGNED = {
    "anthropic": {"signature": "SIGNED"},
    "google": {"thoughtSignature": "SIGNED"},
    "openai": {"encrypted_content": "SIGNED", "summary": [3]},
    "openai-chat": {"detail": {"type": "reasoning.text", "signature": "SIGNED"}},
}


def body(name, messages=(HI,), specs=TOOLS, request=None, **settings):
    """Nothing is sent, so these may name the real providers."""
    history = History(locate(Model(name, **settings)), specs, {})
    return json.loads(
        history.body(Request(**{"instructions": "Be brief.", **(request or {})}, messages=messages, tools=specs))
    )


def awkward(rng, own):
    messages, texts = [], ["", " \n", "words", "naïve 🙂"]

    def content():
        return tuple(rng.choice([PICTURE, *map(Text, texts)]) for _ in range(rng.randrange(3)))

    for turn in range(rng.randrange(7)):
        if rng.random() < 0.4:
            messages.append(UserMessage(content()))
            continue
        origin = rng.choice([own, own, "", "other:model"])
        extra = SIGNED.get(own.split(":")[0], SIGNED["openai-chat"]) if origin == own else {"foreign": "FOREIGN"}
        parts = [
            rng.choice([Reasoning("hmm", extra), Reasoning("cut"), Text(rng.choice(texts))])
            for _ in range(rng.randrange(3))
        ]
        parts += [Opaque(extra)] if origin != own else []
        for n in range(rng.randrange(3)):
            name = rng.choice(["look", "", "9 bad.name", "x" * 99])
            arguments = rng.choice(["{}", '{"a": 1}', '{"a": "cu', "", "[1]", "null", '{"a": "\\ud800"}'])
            parts.append(
                Call(name, arguments, f"ours{turn}{n:04}", rng.choice(["", "0", "abcDEF123", "a b", "y" * 200]))
            )
        messages.append(message := AssistantMessage(tuple(parts), origin))
        messages += [ToolResult(content(), c.id, c.name, rng.choice(["ok", "interrupted"])) for c in message.calls]
    return messages


def outline(name, sent):
    """The request as letters (User, Assistant text, Thought, Call, Result), with its calls and the ids answered."""
    letters, calls, answered = "", [], []
    for turn in sent.get("messages") or sent.get("input") or sent["contents"]:
        role, content = turn.get("role"), turn.get("content", turn.get("parts"))
        blocks = [{"text": content}] if isinstance(content, str) else content or []
        if role == "tool" or "role" not in turn:
            blocks = [turn]
        if "tool_calls" in turn:
            blocks = [{**call, **call["function"]} for call in turn["tool_calls"]]
        assert blocks
        for block in [] if role == "system" else blocks:
            block = block.get("functionCall") or block.get("functionResponse") or block
            if "name" in block and "response" not in block:
                arguments = (
                    json.loads(block["arguments"]) if "arguments" in block else block.get("input", block.get("args"))
                )
                assert isinstance(arguments, dict)
                assert re.fullmatch(r"[A-Za-z_][\w-]{0,63}", block["name"])
                letters, calls = letters + "C", [*calls, block.get("call_id") or block.get("id")]
            elif ids := block.keys() & {"tool_use_id", "tool_call_id", "call_id", "response"}:
                letters, answered = letters + "R", [*answered, block.get("id" if "response" in ids else ids.pop())]
                assert not block.get("is_error") or all(part["type"] == "text" for part in block["content"])
            elif block.get("thought") or block.get("type") in ("thinking", "reasoning"):
                letters += "T"
            else:
                assert name != "anthropic" or block.get("text", "image").strip()
                letters += "U" if role == "user" else "A"
    return letters, calls, answered


@pytest.mark.parametrize("name", [name for name in PROVIDERS if name != "azure"])
@pytest.mark.parametrize("mode", ["native", "text", "no tools"])
def test_any_history_is_sent_in_a_form_that_the_protocol_accepts(name, mode):
    rng, tools = random.Random(name), () if mode == "no tools" else TOOLS
    for _ in range(150):
        sent = body(f"{name}:m", awkward(rng, f"{name}:m"), tools, tools="text" if mode == "text" else "native")
        letters, calls, answered = outline(name, sent)
        assert letters[0] == "U" and letters[-1] in "UR"
        assert calls == answered and (mode == "native" or not calls)
        assert all(len(made) == len(results) for made, results in re.findall("(C+)(R*)", letters))
        assert name != "mistral" or ("RU" not in letters and all(re.fullmatch("[A-Za-z0-9]{9}", c) for c in calls))
        assert name == "google" or "TU" not in letters
        named = [call for call in calls if call or name != "google"]
        assert len(set(named)) == len(named) and all(re.fullmatch(r"[\w-]{1,40}", call) for call in named)
        assert "FOREIGN" not in json.dumps(sent)


@pytest.mark.parametrize("name", [name for name in PROVIDERS if name != "azure"])
@pytest.mark.parametrize("mode", ["native", "text"])
def test_requests_around_an_overtaken_call_are_valid_and_keep_their_prefix(rt, name, mode):
    agent = Till().agent(refund(80), "Not yet", [call(WITHDRAW, call=FIRST), refund(30)], "Still not", "Refunded")
    runs = [say(rt, agent, text) for text in ("Refund me", "Any news?", "Make it $30", "And now?")]
    assert approve(rt, runs[2]).output == "Refunded"
    before = {}
    for request in agent.model.requests:
        sent = body(f"{name}:m", request.messages, request.tools, tools=mode)
        letters, calls, answered = outline(name, sent)
        assert letters[-1] in "UR" and calls == answered and (name != "mistral" or "RU" not in letters)
        assert not re.search(r'Error: |"error"|is_error|\(error\)', json.dumps(sent))
        for key, earlier in before.items():
            assert (sent[key][: len(earlier)] if isinstance(earlier, list) else sent[key]) == earlier
        before = sent


@pytest.mark.parametrize("name", SIGNED)
def test_a_history_that_grows_or_is_rewritten_encodes_like_a_fresh_one(name):
    rng, target = random.Random(1), locate(Model(f"{name}:m"))
    for _ in range(60):
        messages, history = awkward(rng, target.origin), History(target, TOOLS, {})
        views = [messages[:end] for end in range(len(messages) + 1)] + [messages[:2], [HI, *messages], messages]
        for view in views:
            request = Request(rng.choice(["", "Be brief."]), view, TOOLS)
            assert history.body(request) == History(target, TOOLS, {}).body(request)


def test_old_turns_are_not_encoded_again(monkeypatch):
    target, encoded = locate(Model("openai-chat:m")), []
    real = target.provider.wire.assistant
    monkeypatch.setattr(target.provider.wire, "assistant", lambda *args: encoded.append(args) or real(*args))
    history, messages = History(target, TOOLS, {}), [HI]
    for step in range(50):
        messages += [AssistantMessage((Call("look", "{}", f"{step:09}"),)), ToolResult((), f"{step:09}", "look")]
        history.body(Request("", messages, TOOLS))
    assert len(encoded) == 50


def signed_turn(name):
    call = Call("look", "{}", "ourid0001", "theirs001")
    return [HI, AssistantMessage((Reasoning("hmm", SIGNED[name]), call), f"{name}:m"), ToolResult((), call.id, "look")]


@pytest.mark.parametrize("before", SIGNED)
@pytest.mark.parametrize("after", SIGNED)
def test_signatures_and_ids_go_only_to_the_model_that_made_them(before, after):
    sent = json.dumps(body(f"{after}:m", signed_turn(before)))
    assert ("SIGNED" in sent) == ("theirs001" in sent) == ("hmm" in sent) == (before == after)


def test_another_models_calls_carry_what_gemini_and_deepseek_demand():
    (call,) = body("google:gemini-3.8-flash", signed_turn("openai"))["contents"][1]["parts"]
    assert call["thoughtSignature"] == "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I="
    assert body("deepseek:m", signed_turn("openai"))["messages"][2]["reasoning_content"] == ""


@pytest.mark.parametrize("name", SIGNED)
def test_images_and_failures_reach_the_model(name):
    failed = ToolResult((Text("boom"), PICTURE), "ourid0001", "look", "failed")
    sent = json.dumps(body(f"{name}:m", [UserMessage((PICTURE,)), signed_turn(name)[1], failed]))
    assert sent.count("iVBORw0KGgpieXRlcw==") == 2
    assert re.search(r'Error: boom|"error": "boom"|"is_error": true', sent)


def test_a_paused_turn_goes_back_as_it_is_to_anthropic_only():
    block = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    messages = [HI, AssistantMessage((Opaque(block),), "anthropic:m")]
    assert body("anthropic:m", messages)["messages"][-1] == {"role": "assistant", "content": [block]}
    assert body("anthropic:other", messages)["messages"][-1]["role"] == "user"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("anthropic", "messages.1.content.0: Invalid `signature` in `thinking` block"),
        ("google", "Corrupted thought signature."),
        ("openai", "Item 'rs_1' of type 'reasoning' was provided without its required following item."),
    ],
)
async def test_reasoning_that_is_refused_is_left_out_once_and_for_all(rig, name, words):
    request = Request("", signed_turn(name), TOOLS)
    assert (await rig.ask(error(400, words), says(name), name=f"{name}:m", request=request)).message.text == "Hello"
    await rig.ask(name=f"{name}:m", request=request)
    request.messages.extend(signed_turn(name)[1:])
    await rig.ask(name=f"{name}:m", request=request)
    assert [json.dumps(seen.body).count("SIGNED") for seen in rig.server.requests] == [1, 0, 0, 1]
    with pytest.raises(ModelError):
        await rig.ask(error(400, words), name=f"{name}:m", request=request)
    assert len(rig.server.requests) == 6


async def test_a_thinking_budget_is_suspended_in_a_turn_that_another_model_began(rig):
    refusal = error(400, "Expected `thinking` or `redacted_thinking`, but found `tool_use`.")
    request = Request("", signed_turn("openai"), TOOLS)
    await rig.ask(refusal, says("anthropic"), name="anthropic:claude-haiku-4-5", reasoning="low", request=request)
    assert ["thinking" in seen.body for seen in rig.server.requests] == [True, False]


@pytest.mark.parametrize(
    ("name", "settings", "field"),
    [
        ("openai-chat:gpt-4o", {}, "max_completion_tokens"),
        ("openai-chat:llama", {"base_url": "http://127.0.0.1:1"}, "max_tokens"),
        ("openai-chat:gpt-5", {"base_url": "http://127.0.0.1:1"}, "max_completion_tokens"),
        ("groq:m", {"options": {"max_completion_tokens": 9999}}, "max_completion_tokens"),
        ("openai:m", {"options": {"max_output_tokens": 9999}}, "max_output_tokens"),
        ("anthropic:m", {"max_output_tokens": 9999}, "max_tokens"),
        ("google:m", {"options": {"generationConfig": {"maxOutputTokens": 9999}}}, "maxOutputTokens"),
    ],
)
def test_a_budgets_clamp_beats_every_setting(name, settings, field):
    sent = json.dumps(body(name, request={"max_output_tokens": 700}, **settings))
    assert re.findall(r'"(max\w+)": (\d+)', sent) == [(field, "700")]


def test_the_clamp_bounds_thinking_too():
    def sent(name, limit, **settings):
        return body(name, request={"max_output_tokens": limit}, **settings)

    assert sent("anthropic:claude-sonnet-4-5", 4000, reasoning="high")["thinking"]["budget_tokens"] == 3000
    assert "thinking" not in sent("anthropic:claude-sonnet-4-5", 1024, reasoning="high")
    assert sent("anthropic:claude-opus-4-6", 4000, reasoning="high")["thinking"]["type"] == "adaptive"
    config = sent("google:gemini-2.5-flash", 4000, reasoning="high")["generationConfig"]
    assert config["thinkingConfig"]["thinkingBudget"] == 3000
    config = sent("google:gemini-2.5-flash-lite", 600, reasoning="low")["generationConfig"]
    assert config["thinkingConfig"]["thinkingBudget"] == 512
    options = {"thinking": {"type": "enabled", "budget_tokens": 9000}}
    assert sent("anthropic:m", 2000, options=options)["thinking"]["budget_tokens"] == 1500
    assert options["thinking"]["budget_tokens"] == 9000


def test_caching_is_on_by_default():
    sent = body("anthropic:m")
    assert sent["cache_control"] == sent["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert "cache_control" in body("openrouter:anthropic/claude-sonnet-4.6")
    assert "cache_control" not in json.dumps(body("anthropic:m", options={"cache_control": None}))
    keys = [
        body("openai:m", request={"thread": t})["prompt_cache_key"] for t in ("ann@example.com", "ann@example.com", "b")
    ]
    assert keys[0] == keys[1] != keys[2] and "ann" not in keys[0]
    assert "prompt_cache_key" not in body("openai-chat:m", request={"thread": "t"}, base_url="http://127.0.0.1:1")


def test_options_merge_into_the_body():
    options = {"reasoning": {"summary": None}, "tools": [{"type": "web_search"}], "top_p": 0.5}
    sent = body("openai:m", reasoning="low", temperature=1, options=options)
    assert (sent["reasoning"], sent["top_p"], sent["temperature"], sent["store"]) == ({"effort": "low"}, 0.5, 1, False)
    assert [tool["type"] for tool in sent["tools"]] == ["function", "web_search"]


def test_an_output_schema_is_sent_closed():
    closed = SCHEMA | {"additionalProperties": False}
    named = {"name": "output", "schema": closed, "strict": True}
    sent = {name: body(f"{name}:m", request={"output_schema": SCHEMA}) for name in SIGNED}
    assert sent["openai-chat"]["response_format"] == {"type": "json_schema", "json_schema": named}
    assert sent["openai"]["text"]["format"] == {"type": "json_schema", **named}
    assert sent["anthropic"]["output_config"]["format"] == {"type": "json_schema", "schema": closed}
    assert sent["google"]["generationConfig"]["responseJsonSchema"] == closed


async def test_a_request_that_cannot_be_encoded_is_refused_before_it_is_sent(rig):
    with pytest.raises(ModelError, match="cannot be encoded") as caught:
        await rig.ask(request=Request("", [HI], (ToolSpec("look", "Look.", {"default": object()}),)))
    assert caught.value.refused and not rig.server.requests
