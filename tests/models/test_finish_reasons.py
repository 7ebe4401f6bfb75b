"""Only a finish reason that is known to be good completes a run or starts a call, in every protocol."""

import json

import pytest

from backstay import Agent, AsyncRuntime, Budget, Model, Price, tool
from tests.models.server import DROP, Answer, Server, chat, chunk, error, says, sse

HALF = "The first step is to"


def anthropic(reason, with_call):
    call = {"type": "tool_use", "id": "1", "name": "pay", "input": {}}
    block = call if with_call else {"type": "text", "text": HALF}
    ending = {"type": "message_delta", "delta": {"stop_reason": reason}}
    return sse({"type": "content_block_start", "content_block": block}, ending, {"type": "message_stop"})


def completions(reason, with_call):
    said = chunk(tool_calls=[{"function": {"name": "pay", "arguments": "{}"}}]) if with_call else chunk(content=HALF)
    return sse(said, chunk(reason), "[DONE]")


def responses(reason, with_call):
    call = {"type": "function_call", "name": "pay", "arguments": "{}"}
    item = call if with_call else {"type": "message", "content": [{"text": HALF}]}
    return json.dumps({"status": reason, "output": [item]})


def gemini(reason, with_call):
    part = {"functionCall": {"name": "pay"}} if with_call else {"text": HALF}
    return sse({"candidates": [{"content": {"parts": [part]}, "finishReason": reason}]})


PROTOCOLS = {"anthropic": anthropic, "openai-chat": completions, "openai": responses, "google": gemini}


@pytest.fixture
async def ask(store):
    async with AsyncRuntime(store) as rt:

        async def ask(provider, *answers, budget=None, **settings):
            paid = []
            pay = tool(name="pay", description="Pay.")(lambda: paid.append(1))
            async with Server(*answers) as server:
                model = Model(f"{provider}:m", base_url=server.url, retries=0, **settings)
                return await rt.run(Agent("a", model=model, tools=[pay]), "Go", budget=budget), paid

        yield ask


@pytest.mark.parametrize("provider", PROTOCOLS)
async def test_a_reason_that_is_not_known_to_be_good_completes_nothing_and_runs_nothing(ask, provider):
    for reason in ("SAFETY", "max_output_tokens", "incomplete", "cancelled", "something_new"):
        for with_call in (False, True):
            run, paid = await ask(provider, PROTOCOLS[provider](reason, with_call))
            assert (run.status, paid) == ("failed", []), reason


@pytest.mark.parametrize(
    ("provider", "reason"),
    [
        *(("openai-chat", reason) for reason in ("stop", "STOP", "eos", "eos_token", "end_turn")),
        ("anthropic", "end_turn"),
        ("anthropic", "stop_sequence"),
        ("openai", "completed"),
        ("google", "STOP"),
    ],
)
async def test_a_good_reason_completes_and_runs_calls(ask, provider, reason):
    run, paid = await ask(provider, PROTOCOLS[provider](reason, True), PROTOCOLS[provider](reason, False))
    assert (run.output, paid) == (HALF, [1])


@pytest.mark.parametrize("provider", PROTOCOLS)
async def test_text_with_no_reason_is_no_answer(ask, provider):
    run, _ = await ask(provider, PROTOCOLS[provider](None, False))
    assert (run.status, run.reason) == ("failed", "model_error")


async def test_a_server_that_never_gives_a_reason_works_unstreamed(ask):
    answer = json.dumps({"choices": [{"message": {"content": "Hello"}}]})
    assert "stream=False" in (await ask("openai-chat", answer))[0].message
    assert (await ask("openai-chat", answer, stream=False))[0].output == "Hello"


CUT_ITEM = {"type": "message", "status": "incomplete", "content": [{"text": HALF}]}


@pytest.mark.parametrize(
    ("provider", "answer"),
    [
        ("openai-chat", sse(chunk("length", content=HALF), chunk("stop"))),
        (
            "openai-chat",
            sse({"choices": [chunk("stop", content=HALF)["choices"][0] | {"native_finish_reason": "MAX_TOKENS"}]}),
        ),
        ("google", gemini("MAX_TOKENS", False) + gemini("STOP", False)),
        ("openai", json.dumps({"status": "completed", "output": [CUT_ITEM]})),
    ],
)
async def test_a_good_reason_does_not_hide_a_bad_one(ask, provider, answer):
    assert (await ask(provider, answer))[0].reason == "truncated"


LOST_CALL = sse(
    {"type": "response.output_item.added", "item": {"type": "function_call"}},
    {"type": "response.completed", "response": json.loads(responses("completed", False))},
)


@pytest.mark.parametrize(
    ("provider", "answer"),
    [
        ("openai-chat", completions("tool_calls", False)),
        ("openai-chat", sse(chunk("stop", content=HALF, function_call={"name": "pay"}))),
        ("anthropic", anthropic("tool_use", False)),
        ("openai", LOST_CALL),
    ],
)
async def test_a_call_that_is_announced_and_missing_is_asked_for_again(ask, provider, answer):
    run, paid = await ask(provider, answer, says(provider, "Done."))
    assert (run.output, paid) == ("Done.", [])


async def test_an_announced_call_that_follows_prose_is_made(ask):
    written = chat('Paying now.\n<tool_call>{"name": "pay", "arguments": {}}</tool_call>', finish="tool_calls")
    run, paid = await ask("openai-chat", written, chat("Done."))
    assert (run.output, paid) == ("Done.", [1])


async def test_an_example_of_the_text_protocol_runs_nothing(ask):
    example = 'It looks like this:\n```\nACTION: {"tool": "pay", "arguments": {}}\n```'
    run, paid = await ask("openai-chat", chat(example), chat(f"ANSWER: {example}"), tools="text")
    assert (run.output, paid) == (example, [])


@pytest.mark.parametrize(
    ("answer", "is_free"),
    [
        *((error(status, "No"), True) for status in (400, 401, 404, 429, 529)),
        (error(503, "The model is overloaded."), True),
        *((error(status, "No"), False) for status in (303, 408, 424, 499, 500, 502, 503, 504, 520, 524)),
        (Answer(["upstream connect error or disconnect/reset before headers"], 503), False),
        (error(400, "Output blocked by content filtering policy"), False),
        (Answer([json.dumps({"error": {"message": "No"}, "usage": {"completion_tokens": 9}})], 400), False),
        (Answer([DROP]), False),
        (sse({"error": {"code": 429, "message": "Overloaded"}}), False),
    ],
)
async def test_a_failed_attempt_is_free_only_if_it_was_provably_not_served(ask, answer, is_free):
    run, _ = await ask("openai-chat", answer, budget=Budget(usd=1), price=Price(input=1, output=1))
    assert (run.status, run.usage.usd == 0) == ("failed", is_free)
