"""Pydantic AI's models as `model=`, through the vendors' real clients: a loopback server, recordings and llama.cpp."""

import asyncio
import json
import socket

import pytest
from pydantic import BaseModel
from pydantic_ai.messages import BinaryContent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models import Model as Theirs
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RequestUsage

from backstay import Agent, AsyncRuntime, Budget, DefinitionError, Image, Model, Price, Runtime, events, tool
from backstay.testing import ScriptedModel
from tests.components import shared
from tests.models.llama.server import llama_url  # noqa: F401
from tests.models.server import DROP, HANG, Answer, Server, chat, chunk, error, sse

KEY = "not-a-real-key-4711"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
PRICE = Price(input=1, output=10)
STREAM = {"content-type": "text/event-stream"}


def openai(url, name="m", kind=OpenAIChatModel, **how):
    return kind(name, provider=OpenAIProvider(base_url=url, api_key=KEY), **how)


def claude(url, name="claude", **how):
    return AnthropicModel(name, provider=AnthropicProvider(base_url=url, api_key=KEY), **how)


def streams(*pieces):
    return Answer(list(pieces), headers=STREAM)


def fails(status, message, headers=None, **fields):
    return error(status, message, {"content-type": "application/json", **(headers or {})}, **fields)


@tool(effect="read")
def lookup(q: str) -> str:
    """Look something up."""
    return "The capital of France is Paris."


@pytest.fixture
async def rt(store):
    async with AsyncRuntime(store) as runtime:
        yield runtime


async def test_a_reply_streams_and_is_counted_at_the_given_price(rt):
    seen_first = asyncio.Event()
    async with Server(streams(sse(chunk(content="Hel")), seen_first, chat("lo"))) as server:
        model = Model("own:m", via=openai(server.url), price=PRICE, temperature=0.5)
        run = await rt.start(Agent("a", model=model, instructions="Be brief."), "Hi")
        shown = []
        async for event in rt.events(run.id):
            if isinstance(event, events.TextDelta):
                shown.append(event.text)
                seen_first.set()
        run = await rt.wait(run)
    assert shown[0] == "Hel" and "".join(shown) == run.output == "Hello"
    assert (run.usage.input_tokens, run.usage.output_tokens, run.usage.by_model["own:m"].usd) == (1000, 100, 0.002)
    sent = server.requests[0].body
    assert [each["content"] for each in sent["messages"]] == ["Be brief.", "Hi"] and sent["temperature"] == 0.5


async def test_a_budget_bounds_the_request_and_needs_a_price(rt):
    async with Server(streams(chat("Hi"))) as server:
        theirs = openai(server.url, settings={"max_tokens": 3000})
        with pytest.raises(DefinitionError, match="price of openai:m is not known"):
            await rt.run(Agent("a", model=theirs), "Hi", budget=Budget(usd=1))
        agent = Agent("a", model=Model("own:m", via=theirs, price=PRICE))
        for usd in (1, 0.01):
            await rt.run(agent, "Hi", budget=Budget(usd=usd))
        assert (await rt.run(agent, "Hi", budget=Budget(usd=0.001))).status == "stopped"
    roomy, tight = (each.body["max_completion_tokens"] for each in server.requests)
    assert roomy == 3000 and 256 <= tight < 1000


async def test_a_budget_leaves_room_for_the_thinking_that_the_model_is_set_to(rt):
    async with Server(fails(400, "unused")) as server:
        theirs = claude(server.url, settings={"anthropic_thinking": {"type": "enabled", "budget_tokens": 8000}})
        run = await rt.run(Agent("a", model=theirs), "Hi", budget=Budget(tokens=6000))
    assert run.status == "stopped" and not server.requests


def sealed(value):
    """Every signature and piece of encrypted reasoning in a request."""
    if isinstance(value, list):
        return [each for item in value for each in sealed(item)]
    if not isinstance(value, dict):
        return []
    own = [value[name] for name in ("signature", "encrypted_content") if value.get(name)]
    return own + sealed(list(value.values()))


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["anthropic/anthropic-stream-tools-thinking-echo", "openai-responses/openai-stream-tools-encrypted-reasoning"],
)
async def test_signed_reasoning_goes_back_after_a_restart_and_only_to_its_model(store, name):
    exchanges = json.loads(shared(f"wire/{name}.json").read_text())["exchanges"]
    first, wanted = exchanges[0], exchanges[0]["expected"]

    @tool(name=wanted["tool_calls"][0]["name"], approval=True)
    def gated() -> str:
        """Anything."""
        return "done"

    async with Server(streams(first["body"]), streams(exchanges[-1]["body"])) as server:
        model = first["request"]["model"]
        is_claude = name.startswith("anthropic")
        theirs = claude(server.url, model) if is_claude else openai(server.url, model, OpenAIResponsesModel)
        agent = Agent("a", model=theirs, tools=[gated])
        async with AsyncRuntime(store) as rt:
            run = await rt.run(agent, "Hi", budget=Budget(steps=1))
            assert (run.usage.input_tokens, run.usage.output_tokens) == (
                wanted["input_tokens"],
                wanted["output_tokens"],
            )
            assert run.usage.usd > 0  # the listed price
        async with AsyncRuntime(store, agents=[agent]) as rt:
            if run.approvals:
                await rt.approve(run.approvals[0].id, by="ops")
                await rt.wait(run)
            assert (await rt.wait(await rt.resume(run.id, budget=Budget(steps=5)))).status == "completed"
            native = Model(f"{theirs.system}:{model}", base_url=server.url, api_key="")
            assert (await rt.run(agent, "Again", thread=run.thread, model=native)).status == "completed"
    _, echoed, elsewhere = (sealed(each.body) for each in server.requests)
    assert echoed and all(each in first["body"] for each in echoed) and not elsewhere


@pytest.mark.parametrize(
    ("answer", "reason", "attempts"),
    [
        (fails(401, f"Incorrect API key provided: {KEY}", code="invalid_api_key"), "bad_key", 1),
        (fails(404, "The model `m` does not exist", code="model_not_found"), "unknown_model", 1),
        (fails(400, "Too long.", code="context_length_exceeded"), "context_overflow", 1),
        (fails(400, "Bad parameter."), "model_error", 1),
        (fails(429, "No credit.", code="insufficient_quota"), "model_error", 1),
        (fails(429, "Slow down.", {"retry-after": "3600"}), "model_error", 1),
        (fails(429, "Slow down.", {"retry-after-ms": "1"}), "model_error", 2),
        (fails(503, "Overloaded.", {"retry-after-ms": "1"}), "model_error", 2),
    ],
)
async def test_a_refusal_keeps_its_kind_is_free_and_is_retried_only_by_the_journal(rt, answer, reason, attempts):
    async with Server(answer) as server:
        model = Model("own:m", via=openai(server.url), price=PRICE, retries=1)
        run = await rt.run(Agent("a", model=model), "Hi", budget=Budget(usd=1))
    assert (run.status, run.reason, run.usage.usd) == ("failed", reason, 0)
    assert len(server.requests) == run.usage.steps == attempts and KEY not in run.message


@pytest.mark.long
@pytest.mark.parametrize("ending", [[DROP], [HANG], []], ids=["cut", "silent", "closed"])
async def test_half_a_call_is_discarded_charged_and_asked_for_again(rt, ending):
    half = chunk(tool_calls=[{"index": 0, "id": "x", "function": {"name": "lookup", "arguments": '{"q": "Fr'}}])
    async with Server(streams(sse(half), 0.05, *ending), streams(chat("Hello"))) as server:
        model = Model("own:m", via=openai(server.url), price=PRICE, timeout=1 if ending == [HANG] else 60, retries=8)
        run = await rt.run(Agent("a", model=model, tools=[lookup]), "Hi", budget=Budget(usd=1))
    assert (run.output, run.usage.tool_calls) == ("Hello", 0) and run.usage.usd > 0.002


@pytest.mark.parametrize("name", ["anthropic/anthropic-stream-text", "openai-responses/openai-stream-phase-tools"])
async def test_a_recorded_stream_that_stops_early_is_no_answer(rt, name):
    body = json.loads(shared(f"wire/{name}.json").read_text())["exchanges"][-1]["body"]
    start = body[: body.index("\n\n", body.index("text_delta" if "anthropic" in name else "output_text.delta")) + 2]
    async with Server(streams(start)) as server:
        theirs = claude(server.url) if "anthropic" in name else openai(server.url, kind=OpenAIResponsesModel)
        run = await rt.run(Agent("a", model=Model("own:m", via=theirs, retries=0)), "Hi")
    assert (run.status, run.reason) == ("failed", "model_error")


@pytest.mark.parametrize("chain", [list, lambda models: FallbackModel(*models)], ids=["ours", "theirs"])
async def test_a_chain_falls_back_and_counts_each_model(rt, chain):
    async with Server(fails(401, "No."), streams(chat("Hello"))) as server:
        run = await rt.run(Agent("a", model=chain([openai(server.url, "one"), openai(server.url, "two")])), "Hi")
    assert run.output == "Hello" and list(run.usage.by_model) == ["openai:one", "openai:two"]


async def test_a_server_that_is_down_costs_nothing_and_the_next_model_answers(rt):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        down = Model("own:m", via=openai(f"http://127.0.0.1:{unheard.getsockname()[1]}"), price=PRICE, retries=0)
        run = await rt.run(Agent("a", model=[down, ScriptedModel(["Hello"])]), "Hi", budget=Budget(usd=1))
    assert (run.output, run.usage.usd) == ("Hello", 0)


async def test_models_that_look_alike_keep_their_own_providers(rt):
    async with Server(streams(chat("one"))) as one, Server(streams(chat("two"))) as two:
        agent = Agent("a", model=openai(one.url))
        assert [(await rt.run(agent, "Hi", model=m)).output for m in (None, openai(two.url))] == ["one", "two"]


async def test_one_model_serves_one_blocking_runtime_after_another(store):
    def run(agent):
        with Runtime(store) as rt:
            return rt.run(agent, "Hi")

    async with Server(streams(chat("Hello"))) as server:
        agent = Agent("a", model=openai(server.url))
        for _ in range(2):
            done = await asyncio.to_thread(run, agent)
            assert (done.output, done.usage.steps) == ("Hello", 1)


async def test_images_reach_the_model_from_the_prompt_and_from_a_tool(rt):
    def snap() -> Image:
        """Take a picture."""
        return Image(PNG[:-1])

    def answer(messages, info):
        asked.append(messages[-1].parts[0].content)
        return ModelResponse([ToolCallPart("snap") if len(asked) == 1 else TextPart("Seen")])

    asked = []
    run = await rt.run(Agent("a", model=FunctionModel(answer), tools=[snap]), "Look", attachments=[Image(PNG)])
    assert run.output == "Seen"
    assert [part.data for parts in asked for part in parts if isinstance(part, BinaryContent)] == [PNG, PNG[:-1]]


class City(BaseModel):
    name: str


@pytest.mark.parametrize("mode", ["tool", "native"])
async def test_structured_output_comes_either_way(rt, mode):
    def answer(messages, info):
        if mode == "native":
            assert info.model_request_parameters.output_object.json_schema["required"] == ["name"]
            return ModelResponse([TextPart('{"name": "Paris"}')])
        return ModelResponse([ToolCallPart(info.function_tools[0].name, {"name": "Paris"})])

    model = Model("own:m", via=FunctionModel(answer), output_mode=mode)
    assert (await rt.run(Agent("a", model=model, output=City), "Hi")).output == City(name="Paris")


async def test_the_text_protocol_works_through_the_bridge(rt):
    action = 'ACTION: {"tool": "lookup", "arguments": {"q": "France"}}'
    async with Server(streams(chat(action[:3], action[3:])), streams(chat("ANSWER: Paris"))) as server:
        run = await rt.run(Agent("a", model=Model("own:m", via=openai(server.url), tools="text"), tools=[lookup]), "Hi")
    assert (run.output, run.usage.tool_calls) == ("Paris", 1) and "tools" not in server.requests[0].body


class Bedrock(Theirs):
    """A provider that Backstay has no row for, whose model cannot stream."""

    system, model_name = "bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"

    def __init__(self, **reply):
        super().__init__()
        self.reply = reply

    async def request(self, messages, model_settings, model_request_parameters):
        return ModelResponse([TextPart("Hello")], **self.reply)


async def test_any_provider_has_its_listed_price_with_cache_rates(rt):
    from genai_prices import calc_price

    usage = RequestUsage(input_tokens=9000, cache_read_tokens=5000, cache_write_tokens=1000, output_tokens=70)
    run = await rt.run(Agent("a", model=Bedrock(usage=usage)), "Hi", budget=Budget(usd=1))
    listed = calc_price(usage, Bedrock.model_name, provider_id="aws").total_price
    assert (run.output, run.usage.cache_read_tokens, run.usage.usd) == ("Hello", 5000, pytest.approx(float(listed)))


@pytest.mark.parametrize(
    "reply", [{"finish_reason": "content_filter"}, {"finish_reason": "error"}, {"state": "suspended"}]
)
async def test_a_reply_that_did_not_end_well_is_no_answer(rt, reply):
    run = await rt.run(Agent("a", model=Model("own:m", via=Bedrock(**reply), retries=0)), "Hi")
    assert run.status in ("failed", "stopped")


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: Model(Bedrock(), price=PRICE), "via=model"),
        (lambda: Model("own:m", via="bedrock:m"), "a Pydantic AI model"),
        (lambda: Model("own:m", via=Bedrock(), api_key=KEY), "provider instead"),
    ],
)
def test_a_wrong_declaration_says_what_to_write(make, advice):
    with pytest.raises(DefinitionError, match=advice):
        make()


REAL = {
    "chat": lambda url: openai(f"{url}/v1", "smol"),
    "responses": lambda url: openai(f"{url}/v1", "smol", OpenAIResponsesModel),
    "messages": lambda url: claude(url, "smol"),
}


@pytest.mark.long
@pytest.mark.parametrize("protocol", REAL)
async def test_llama_cpp_drives_a_tool_call_within_a_budget(rt, llama_url, protocol):  # noqa: F811
    streamed = protocol != "responses"  # Pydantic AI does not find a call's arguments in llama.cpp's stream of these.
    model = Model("own:smol", via=REAL[protocol](llama_url), price=PRICE, max_output_tokens=64, stream=streamed)
    run = await rt.run(Agent("finder", model=model, tools=[lookup]), "Can you look that up?", budget=Budget(usd=1))
    used = run.usage
    assert "Paris" in run.output and (used.tool_calls, used.steps) == (1, 2) and used.input_tokens > 100
    assert used.usd == pytest.approx((used.input_tokens + 10 * used.output_tokens) / 1e6)


async def test_llama_cpp_s_overflow_is_known_as_one(rt, llama_url):  # noqa: F811
    run = await rt.run(Agent("a", model=REAL["chat"](llama_url)), " ".join(map(str, range(1000))))
    assert run.reason == "context_overflow"


@pytest.mark.long
async def test_a_call_whose_arguments_were_lost_does_not_run_with_its_defaults(rt, llama_url):  # noqa: F811
    asked = []

    def lookup(q: str = "everything") -> str:
        """Look something up."""
        asked.append(q)
        return "The capital of France is Paris."

    model = Model("own:smol", via=REAL["responses"](llama_url), max_output_tokens=64)
    run = await rt.run(Agent("finder", model=model, tools=[lookup]), "Can you look that up?")
    assert (run.status, asked) == ("failed", []) and "stream=False" in run.message


@pytest.mark.parametrize("reason", ["incomplete", "repetition", "guardrail_intervened", "tool_calls"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_finish_reason_that_is_not_known_to_be_good_completes_nothing(rt, reason, stream):
    choice = {"index": 0, "message": {"role": "assistant", "content": "The first step is"}, "finish_reason": reason}
    whole = {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [choice]}
    in_one_piece = Answer([json.dumps(whole)], headers={"content-type": "application/json"})
    async with Server(streams(chat("The first step is", finish=reason)) if stream else in_one_piece) as server:
        model = Model("own:m", via=openai(server.url), retries=0, stream=stream)
        run = await rt.run(Agent("a", model=model), "Hi")
    assert run.status == "failed" and (reason in run.message or run.reason == "malformed_call")


@pytest.mark.parametrize(
    ("answers", "settings"),
    [
        ([fails(502, "Bad gateway.")], {}),
        ([fails(504, "Timed out.", {"retry-after-ms": "1"}), fails(400, "Bad parameter.")], {"max_retries": 1}),
    ],
    ids=["a gateway's error", "a retry inside the client"],
)
async def test_an_attempt_that_may_have_been_served_is_charged(rt, answers, settings):
    async with Server(*answers) as server:
        model = Model("own:m", via=openai(server.url, settings=settings), price=PRICE, retries=0)
        run = await rt.run(Agent("a", model=model), "Hi", budget=Budget(usd=1))
    assert (run.status, len(server.requests)) == ("failed", len(answers)) and run.usage.usd > 0


@pytest.mark.parametrize(
    ("kind", "provider", "prefix"),
    [(OpenAIChatModel, OpenAIProvider, "OPENAI"), (AnthropicModel, AnthropicProvider, "ANTHROPIC")],
)
async def test_the_environments_key_goes_only_to_the_server_in_its_variable(rt, monkeypatch, kind, provider, prefix):
    monkeypatch.setenv(f"{prefix}_API_KEY", KEY)
    async with Server(fails(400, "Bad parameter.")) as server:
        agent = Agent("a", model=kind("m", provider=provider(base_url=server.url)))
        run = await rt.run(agent, "Hi")
        assert (run.reason, server.requests) == ("bad_key", []) and f"{prefix}_BASE_URL" in run.message
        monkeypatch.setenv(f"{prefix}_BASE_URL", server.url)
        await rt.run(agent, "Hi")
    assert KEY in str(server.requests[0].headers)
