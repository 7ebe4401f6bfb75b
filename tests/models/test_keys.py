"""A provider's key from the environment goes only to that provider, or to the address in its base-URL variable."""

import json

import pytest

from backstay import BadKey, Model
from backstay.cli.config.models import chosen
from backstay.cli.options import ModelOptions
from backstay.models import describe, revive
from backstay.models.embeddings import RemoteEmbedder
from backstay.models.keys import may_receive_key
from backstay.models.providers import PROVIDERS
from tests.models.server import error, says

KEY = "made-up-key-0123456789"


@pytest.mark.parametrize("name", PROVIDERS)
async def test_another_server_is_sent_no_key_and_its_refusal_says_how_to_give_one(rig, monkeypatch, name):
    monkeypatch.setenv(PROVIDERS[name].keys[-1], KEY)
    with pytest.raises(BadKey, match=f"{PROVIDERS[name].url_variables[0]}.*api_key="):
        await rig.ask(error(401, "Who are you?"), name=f"{name}:m")
    await rig.ask(says(name), name=f"{name}:m", api_key=KEY)
    assert [KEY in str(seen.headers) for seen in rig.server.requests] == [False, True]


async def test_the_embeddings_of_a_stored_model_keep_to_the_same_rule(rig, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    rig.server.answers[:] = [json.dumps({"data": [{"embedding": [1.0]}]})]
    [model] = revive(describe(Model("openai:m", base_url=rig.server.url)))
    await RemoteEmbedder(model, rig.endpoints).embed(["a"])
    monkeypatch.setenv("OPENAI_BASE_URL", rig.server.url)
    await RemoteEmbedder(model, rig.endpoints).embed(["a"])
    assert [KEY in str(seen.headers) for seen in rig.server.requests] == [False, True]


@pytest.mark.parametrize(
    ("name", "variable", "url", "allowed"),
    [
        ("openai", "", "https://API.openai.com:443/v1", True),
        ("openai", "", "https://eu.api.openai.com/v1", True),
        ("openai", "", "http://api.openai.com/v1", False),
        ("openai", "", "https://api.openai.com:8443/v1", False),
        ("openai", "", "https://api.openai.com.example/v1", False),
        ("openai", "", "https://api.openai.com@other.example/v1", False),
        ("openai", "", "https://api.groq.com/openai/v1", False),
        ("openai", "https://gate.example/ours/", "https://gate.example/ours/v1", True),
        ("openai", "https://gate.example/ours", "https://gate.example/ours2", False),
        ("openai", "https://gate.example/ours", "https://gate.example/ours/../theirs", False),
        ("openai", "not a URL", "https://gate.example", False),
        ("azure", "https://ours.openai.azure.com/", "https://ours.openai.azure.com/openai/v1", True),
        ("azure", "https://ours.openai.azure.com/", "https://theirs.openai.azure.com/openai/v1", False),
        ("ollama", "", "https://ollama.com/v1", True),
        ("ollama", "box.example", "http://box.example:11434/v1", True),
    ],
)
def test_an_address_is_compared_whole(monkeypatch, name, variable, url, allowed):
    monkeypatch.setenv(PROVIDERS[name].url_variables[-1], variable)
    assert may_receive_key(PROVIDERS[name], url) == allowed


@pytest.mark.parametrize(("url", "kept"), [("https://ours.example/v2", True), ("https://theirs.example/v1", False)])
def test_a_profiles_key_does_not_follow_the_base_url_option_to_another_server(url, kept):
    profile = Model("openai:m", base_url="https://ours.example/v1", api_key=KEY, headers={"x-token": KEY})
    [model] = chosen(ModelOptions(model="work", base_url=url), {"work": profile}, "openai:other")
    assert (model.base_url, model.api_key == KEY, bool(model.headers)) == (url, kept, kept)
