"""Naming, describing and pricing models. Nothing here is sent anywhere but to loopback."""

import json
import re
import subprocess
import sys

import genai_prices
import pydantic
import pytest

import backstay.models
from backstay.core.endpoint import Endpoint, Tokens, ToolSpec
from backstay.core.errors import DefinitionError
from backstay.core.model import Model, Price
from backstay.models import Endpoints, default_model, describe, provider_keys, revive
from backstay.models.prices import Prices
from backstay.models.providers import PROVIDERS, locate
from tests.models.server import chat

LOCAL = "http://127.0.0.1:1/v1"


def endpoint(name, **settings):
    return Endpoints().resolve(Model(name, **settings))[0]


def test_the_exports_are_pinned():
    assert " ".join(backstay.models.__all__) == (
        "Call Endpoint Endpoints Models Reasoning Request Text ToolResult UserMessage "
        "chain default_model describe provider_keys revive same_server setting"
    )


def test_a_chain_resolves_in_order_and_only_once():
    endpoints, custom = Endpoints(), endpoint("groq:x")
    chain = endpoints.resolve([" OpenAI: gpt-5 ", Model("ollama:qwen3:8b", retries=1), custom])
    assert [(link.name, link.retries) for link in chain] == [("openai:gpt-5", 3), ("ollama:qwen3:8b", 1), ("groq:x", 3)]
    assert chain[2] is custom and all(isinstance(link, Endpoint) for link in chain)
    assert endpoints.resolve(Model("ollama:qwen3:8b", retries=1)) == (chain[1],)


@pytest.mark.parametrize("models", ["gpt-5", "nope:x", "openai:", [], None, [["openai:x"]], b"openai:x"])
def test_an_unknown_provider_or_an_empty_chain_names_the_providers(models):
    with pytest.raises(DefinitionError, match="anthropic, openai, openai-chat, google"):
        Endpoints().resolve(models)


def test_azure_needs_its_endpoint():
    with pytest.raises(DefinitionError, match="AZURE_OPENAI_ENDPOINT"):
        Endpoints().resolve("azure:deployment")


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("base_url", "localhost:8080/SECRET"),
        ("base_url", "http://me:SECRET@host:port"),
        ("api_key", b"SECRET"),
        ("max_output_tokens", 0),
        ("context_tokens", "8k"),
        ("max_concurrent_requests", True),
        ("timeout", float("nan")),
        ("temperature", -1),
        ("retries", -1),
        ("reasoning", "max"),
        ("tools", []),
        ("price", (1, 2)),
        ("headers", {"x": "SECRET\r\nb: c"}),
        ("options", {"a": object()}),
        ("options", {"n": 5}),
    ],
)
def test_a_bad_setting_is_named_and_not_quoted(setting, value):
    with pytest.raises(DefinitionError, match=f"{setting}= must be") as caught:
        Model("openai:x", **{setting: value})
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("rate", [-1, "3", None, float("inf")])
def test_a_bad_price_is_refused(rate):
    with pytest.raises(DefinitionError, match="per million"):
        Price(input=rate, output=1)


def test_a_description_revives_the_same_models():
    model = Model("groq:x", base_url=LOCAL, price=Price(input=1, output=2), stream=False, options={"max_tokens": 5})
    assert revive(json.loads(json.dumps(describe(["openai:a", model])))) == [Model("openai:a"), model]
    assert revive([{"name": "openai:a", "from_the_future": 1}]) is None


@pytest.mark.parametrize(
    "model",
    [
        Model("openai:x", api_key="SECRET"),
        Model("openai:x", api_key=""),
        Model("openai:x", headers={"x-token": "SECRET"}),
        Model("openai:x", base_url="https://me:SECRET@example.com/v1"),
        Model("openai:x", base_url="https://example.com/v1?key=SECRET"),
        Model("openai:x", options={"mcp_servers": [{"authorization_token": "SECRET"}]}),
        endpoint("openai:x", api_key="SECRET"),
    ],
)
def test_a_description_holds_no_secret_and_then_revives_nothing(model):
    assert "SECRET" not in json.dumps(describe(model)) + repr(model)
    assert describe(model)[0]["name"] == "openai:x"
    assert revive(describe(["groq:y", model])) is None


def test_the_default_model_follows_the_environment(monkeypatch):
    with pytest.raises(DefinitionError, match=r"BACKSTAY_MODEL.*ANTHROPIC_API_KEY"):
        default_model()
    for name in reversed([name for name, provider in PROVIDERS.items() if provider.default]):
        monkeypatch.setenv(provider_keys()[name][-1], "made-up")
        assert default_model().startswith(f"{name}:")
        assert endpoint(default_model()).ceiling(1000).output_rate > 0
    monkeypatch.setenv("BACKSTAY_MODEL", "ollama:qwen3")
    assert default_model() == "ollama:qwen3"


@pytest.mark.parametrize(
    "name",
    [
        "anthropic:claude-sonnet-4-5",
        "openai:gpt-5.6-sol",
        "google:gemini-3.1-pro-preview",
        "deepseek:deepseek-chat",
        "groq:openai/gpt-oss-120b",
    ],
)
@pytest.mark.parametrize("size", [5000, 200_000, 200_001, 300_000])
def test_a_cost_is_what_genai_prices_says_and_never_above_the_ceiling(name, size):
    provider, _, model = name.partition(":")
    ceiling = endpoint(name).ceiling(size)
    for read, written in [(0, 0), (3000, 1000), (0, size)]:
        usage = genai_prices.Usage(
            input_tokens=size, output_tokens=700, cache_read_tokens=read, cache_write_tokens=written
        )
        usd = Prices(locate(Model(name))).usd(Tokens(size, 700, read, written))
        assert usd == pytest.approx(float(genai_prices.calc_price(usage, model, provider_id=provider).total_price))
        assert usd <= (size * ceiling.input_rate + 700 * ceiling.output_rate) / 1e6 + 1e-12


def test_the_ceiling_takes_the_dearest_hour_and_the_options_that_cost_more(monkeypatch):
    def rate(name, **options):
        return endpoint(name, options=options).ceiling(1000).input_rate

    assert rate("anthropic:claude-haiku-4-5", cache_control={"type": "ephemeral", "ttl": "1h"}) == 2
    assert rate("anthropic:claude-haiku-4-5") == 1.25
    assert rate("openai:gpt-5", service_tier="priority") > rate("openai:gpt-5")
    monkeypatch.setattr("time.time", lambda: 20_000 * 86_400 + 20 * 3600)  # 20:00 UTC, when DeepSeek is cheap.
    off_peak = Prices(locate(Model("deepseek:deepseek-chat"))).usd(Tokens(input=10**6))
    assert rate("deepseek:deepseek-chat") == pytest.approx(2 * off_peak)


async def test_a_reply_is_priced_by_the_users_price_else_the_listed_one_else_not_at_all(rig):
    assert (await rig.ask(chat("Hi"), name="openai-chat:gpt-4o", price=Price(input=1, output=10))).tokens.usd == 0.002
    assert (await rig.ask(name="openai-chat:gpt-4o")).tokens.usd == pytest.approx(0.0035)
    assert (await rig.ask(name="openai-chat:gpt-9000")).tokens == Tokens(1000, 100)
    assert rig.endpoint("openai-chat:gpt-9000").ceiling(1).input_rate is None


def test_the_output_bounds_suit_the_model():
    def bounds(name, **settings):
        ceiling = endpoint(name, price=Price(input=1, output=1), **settings).ceiling(1)
        return ceiling.min_output_tokens, ceiling.max_output_tokens

    assert bounds("anthropic:claude-sonnet-4-5", reasoning="low") == (2048, 32_000)
    assert bounds("openai:gpt-4o") == (256, 16_000)
    assert bounds("openai-chat:small", base_url=LOCAL, context_tokens=2048) == (256, 1024)
    assert bounds("ollama:x", max_output_tokens=100) == (100, 100)
    plain, by_text = (endpoint("ollama:x", tools=tools).ceiling(1).overhead_tokens for tools in ("native", "text"))
    assert 0 < plain < by_text


def test_heavy_libraries_are_not_loaded_where_they_cannot_help():
    code = f"""
import sys
from backstay.core.model import Model, Price
from backstay.models import Endpoints
known = Model("openai:gpt-5", price=Price(input=1, output=1), context_tokens=400_000)
chain = ["ollama:x", known, Model("openai-chat:x", base_url={LOCAL!r})]
[link.ceiling(1) for link in Endpoints().resolve(chain)]
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert "backstay.models" in loaded and not {"aiohttp", "genai_prices"} & set(loaded)


class City(pydantic.BaseModel):
    name: str
    mayor: str | None


class Trip(pydantic.BaseModel):
    start: City = pydantic.Field(description="Where it begins.")
    stops: list[City]


class Tree(pydantic.BaseModel):
    branches: list["Tree"]


def test_a_schema_is_taken_only_where_that_is_known_to_work():
    tools, trip = (ToolSpec("f", "F.", {"type": "object"}),), Trip.model_json_schema()
    for name in ("openai:gpt-5", "openai-chat:gpt-4o", "anthropic:claude-sonnet-4-5", "google:gemini-3.8-flash"):
        assert endpoint(name).takes_schema(trip, tools)
        assert not endpoint(name, base_url=LOCAL).takes_schema(trip, ())
        assert not endpoint(name, output_mode="tool").takes_schema(trip, ())
    for name in ("openai:gpt-4", "anthropic:claude-sonnet-4-20250514", "google:gemini-2.5-flash", "groq:x"):
        assert not endpoint(name).takes_schema(trip, tools)
        assert endpoint(name, output_mode="native").takes_schema(trip, tools)
    assert endpoint("google:gemini-2.5-flash").takes_schema(trip, ())
    assert not endpoint("openai:gpt-5", tools="text").takes_schema(trip, tools)
    fields = [
        (int, 1),
        (dict[str, int], ...),
        (set[int], ...),
        (object, ...),
        (str, pydantic.Field(max_length=3)),
        (Tree, ...),
    ]
    for field in fields:
        assert not endpoint("openai:gpt-5").takes_schema(pydantic.create_model("M", a=field).model_json_schema(), ())


def test_the_manual_lists_every_provider_and_variable(pytestconfig):
    words = set(re.findall(r"[\w./-]+", (pytestconfig.rootpath / "docs/reference/models.md").read_text()))
    for name, provider in PROVIDERS.items():
        assert {name, *provider.keys, *provider.url_variables, provider.default or name} <= words
