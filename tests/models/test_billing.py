"""A reply is settled from what it says was billed. The replies are made up, in the shapes of the providers' SDKs."""

import json

import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from backstay import Agent, AsyncRuntime, Budget, DefinitionError, Model, Price, tool
from backstay.core.endpoint import Request, Tokens
from backstay.models.prices import Prices
from backstay.models.providers import locate
from tests.models.server import Answer, chunk, says, sse
from tests.models.test_requests import HI

GPT, CLAUDE, GEMINI = "openai:gpt-5.6-terra", "anthropic:claude-opus-5-5", "google:gemini-3.8-flash"
CHAT = "openai-chat:gpt-5.6-terra"
COUNTS = {
    "openai": ("usage", {"input_tokens": 1000, "output_tokens": 100}),
    "anthropic": ("usage", {"input_tokens": 1000, "output_tokens": 100}),
    "google": ("usageMetadata", {"promptTokenCount": 1000, "candidatesTokenCount": 100}),
    "openai-chat": ("usage", {"prompt_tokens": 1000, "completion_tokens": 100}),
}


def billed(name, usage=None, **fields):
    provider = name.partition(":")[0]
    field, counts = COUNTS[provider]
    return json.dumps(json.loads(says(provider)) | {field: counts | (usage or {})} | fields)


async def usd(rig, name, answer=None, **settings):
    return (await rig.ask(answer or billed(name), name=name, **settings)).tokens.usd


@pytest.mark.parametrize(
    ("name", "usage", "fields", "factor"),
    [
        (GPT, {}, {"service_tier": "priority"}, 2),
        (GPT, {}, {"service_tier": "flex"}, 0.5),
        (GPT, {}, {"service_tier": ["odd"]}, 1),
        (CHAT, {}, {"service_tier": "priority"}, 2),
        (CLAUDE, {"inference_geo": "us"}, {}, 1.1),
        (CLAUDE, {"inference_geo": "not_available", "service_tier": "priority"}, {}, 1),
        (CLAUDE, {"inference_geo": "us", "speed": "fast"}, {}, 2.2),
        (GEMINI, {"serviceTier": "priority"}, {}, 1.8),
        (GEMINI, {"trafficType": "ON_DEMAND_PRIORITY"}, {}, 1.8),
        ("google:gemini-4-neon", {"serviceTier": "PRIORITY"}, {}, 1.8),
    ],
)
async def test_a_tier_or_region_sets_the_cost_and_the_dearest_is_reserved(rig, name, usage, fields, factor):
    standard, before = await usd(rig, name), rig.endpoint(name).ceiling(1000)
    assert await usd(rig, name, billed(name, usage, **fields)) == pytest.approx(standard * factor)
    assert await usd(rig, name) == standard
    after = rig.endpoint(name, temperature=1).ceiling(1000)
    assert after.input_rate == pytest.approx(before.input_rate * max(factor, 1))
    assert after.output_rate == pytest.approx(before.output_rate * max(factor, 1))


async def test_streams_say_their_tier_too(rig):
    stream = sse(chunk("stop", content="Hi") | {"service_tier": "priority"}, {"usage": COUNTS["openai-chat"][1]})
    assert await usd(rig, CHAT, stream) == pytest.approx(2 * await usd(rig, CHAT))
    stream = sse(
        {"type": "message_start", "message": {"usage": {"input_tokens": 1000, "inference_geo": "us"}}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 100}},
        {"type": "message_stop"},
    )
    assert await usd(rig, CLAUDE, stream) == pytest.approx(1.1 * await usd(rig, CLAUDE))


@pytest.mark.parametrize(
    ("name", "options", "factor"),
    [
        (GPT, {"service_tier": "priority"}, 2),
        (GEMINI, {"serviceTier": "priority"}, 1.8),
        (CLAUDE, {"inference_geo": "us"}, 1.1),
    ],
)
async def test_what_was_asked_for_is_reserved_and_is_billed_unless_the_reply_says_otherwise(rig, name, options, factor):
    rate = rig.endpoint(name).ceiling(1).output_rate
    assert rig.endpoint(name, options=options).ceiling(1).output_rate == pytest.approx(rate * factor)
    standard = await usd(rig, name)
    assert await usd(rig, name, options=options) == pytest.approx(standard * factor)
    lowered = billed(name, {"serviceTier": "standard", "inference_geo": "global"}, service_tier="default")
    assert await usd(rig, name, lowered, options=options) == pytest.approx(standard)


@pytest.mark.parametrize(
    ("name", "asked", "billed_as", "factor"),
    [
        (GPT, None, "priority", 2),
        ("openai:unlisted", None, "priority", 2),
        (GPT, None, "default", 1),
        (GPT, None, "flex", 1),
        (GPT, "priority", "priority", 1),
        (GPT, "priority", "default", 1),
        (GPT, "flex", "default", 2),
    ],
)
async def test_a_given_price_rises_with_a_tier_that_was_not_asked_for(rig, name, asked, billed_as, factor):
    given = {"price": Price(input=1, output=10), "options": {"service_tier": asked} if asked else {}}
    assert await usd(rig, name, billed(name, service_tier=billed_as), **given) == pytest.approx(0.002 * factor)
    ceiling = rig.endpoint(name, **given).ceiling(1000)
    assert (ceiling.input_rate, ceiling.output_rate) == pytest.approx((factor, 10 * factor))


def test_a_regional_address_costs_more():
    here, there = (Prices(locate(Model(GPT, base_url=url))) for url in (None, "https://eu.api.openai.com/v1"))
    assert there.usd(Tokens(1000, 100)) == pytest.approx(1.1 * here.usd(Tokens(1000, 100)))


async def test_cache_writes_are_priced_by_their_lifetime(rig):
    name = "openai:gpt-6.2-sol"
    written = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 600, "ttl_30m_tokens": 400}}
    assert rig.endpoint(name).ceiling(1).input_rate == 2.5
    cost = await usd(rig, name, billed(name, {"input_tokens_details": written}))
    assert cost == pytest.approx((600 * 4 + 400 * 2.5 + 100 * 10) / 1e6)
    assert rig.endpoint(name).ceiling(1).input_rate == 4
    lifetimes = {"ephemeral_1h_input_tokens": 300, "ephemeral_5m_input_tokens": 200}
    cost = await usd(rig, CLAUDE, billed(CLAUDE, {"cache_creation_input_tokens": 500, "cache_creation": lifetimes}))
    assert cost == pytest.approx((1000 * 4 + 300 * 8 + 200 * 5 + 100 * 20) / 1e6)


async def test_searches_that_the_usage_counts_are_billed(rig):
    searched = billed(CLAUDE, {"server_tool_use": {"web_search_requests": 3}})
    assert await usd(rig, CLAUDE, searched) == pytest.approx(await usd(rig, CLAUDE) + 0.03)


LISTED = 0.0032


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"cost": 0.01}, 0.01),
        ({"cost": 0.001, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.001}}, 0.001),
        ({"cost": 0.001, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}, 0.021),
        ({"cost": 0.001, "is_byok": True}, 0.001 + LISTED),
        ({"cost": {"total_cost": 0.006}}, 0.006),
        ({"cost_in_usd_ticks": 50_000_000}, 0.005),
        ({"estimated_cost": 0.007}, 0.007),
        ({"cost": 0, "is_byok": False}, 0),
        *(({"cost": odd}, LISTED) for odd in (0, -1, "NaN", True, [], 1e300)),
    ],
)
async def test_a_gateways_own_cost_is_recorded_and_reserved_for(rig, usage, expected):
    assert await usd(rig, CHAT, billed(CHAT, usage)) == pytest.approx(expected)
    ceiling = rig.endpoint(CHAT).ceiling(1000)
    assert (1000 * ceiling.input_rate + 100 * ceiling.output_rate) / 1e6 >= expected - 1e-8


async def test_a_gateways_cost_prices_an_unlisted_model_and_overrides_only_a_lower_given_price(rig):
    name = "openai-chat:unlisted"
    assert await usd(rig, name, Answer([billed(name)], headers={"x-litellm-response-cost": "2e-3"})) == 0.002
    assert await usd(rig, name, billed(name, {"cost": 0.002}), price=Price(input=1, output=1)) == 0.002
    assert await usd(rig, name, billed(name, {"cost": 0.002}), price=Price(input=10, output=10)) == 0.011


async def test_a_pydantic_ai_model_is_settled_at_its_tier(rig):
    envelope = {"id": "1", "created": 1, "model": "gpt-5.6-terra", "object": "chat.completion.chunk"}
    piece = {"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}
    usage = COUNTS["openai-chat"][1] | {"total_tokens": 1100}
    rig.server.answers = [sse(envelope | {"choices": [piece], "usage": usage, "service_tier": "priority"}, "[DONE]")]
    via = OpenAIChatModel("gpt-5.6-terra", provider=OpenAIProvider(base_url=rig.server.url, api_key="none"))
    (endpoint,) = rig.endpoints.resolve(via)
    assert (await endpoint.ask(Request("", [HI]), lambda *_: None)).tokens.usd == pytest.approx(2 * LISTED)


async def test_a_budget_holds_on_a_project_that_is_set_to_priority(rig, store):
    @tool(effect="read")
    def step(n: int):
        """Take a step."""

    bills = []

    def answer(body):
        output = min(body["max_output_tokens"], 2000)
        bills.append((100 * 4 + output * 24) / 1e6)
        made = {
            "type": "function_call",
            "call_id": f"c{len(bills)}",
            "name": "step",
            "arguments": f'{{"n": {len(bills)}}}',
        }
        return billed(GPT, {"input_tokens": 100, "output_tokens": output}, service_tier="priority", output=[made])

    rig.server.answers = [answer]
    agent = Agent("a", model=Model(GPT, base_url=rig.server.url), tools=[step], budget=Budget(usd=0.3))
    async with AsyncRuntime(store) as rt:
        run = await rt.run(agent, "Go")
        with pytest.raises(DefinitionError, match="pip install -U genai-prices"):
            await rt.run(agent, "Go", model=Model("openai:gpt-9000", base_url=rig.server.url))
    assert (run.status, run.reason) == ("stopped", "usd")
    assert 0.25 < run.usage.usd == pytest.approx(sum(bills)) and sum(bills) <= 0.3
