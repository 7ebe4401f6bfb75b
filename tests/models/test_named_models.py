"""No model that the project names is deprecated, according to Pydantic AI's public profiles."""

import re
from pathlib import Path

import pytest
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from backstay.models.providers import PROVIDERS

ROOT = Path(__file__).parents[2]
NAME = r"(?:claude|gpt|gemini|o\d)-[\w.-]*\w"


def deprecation(name):
    if name.startswith("claude"):
        profile = AnthropicProvider.model_profile(name.replace(".", "-"))  # OpenRouter writes a version with a dot.
    elif name.startswith("gemini"):
        profile = GoogleModel(name, provider=GoogleProvider(api_key="unused")).profile
    else:
        profile = OpenAIProvider.model_profile(name)
    return profile.get("deprecation")


def named_models():
    """In the source only `provider:name` counts, since its tables of quirks must know old models too."""
    names = {name for provider in PROVIDERS.values() for name in re.findall(NAME, provider.default)}
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.py")]:
        names.update(re.findall(NAME, path.read_text(encoding="utf-8")))
    for path in [*ROOT.glob("src/**/*.py"), *ROOT.glob("src/**/*.js")]:
        names.update(re.findall(rf"(?:{'|'.join(PROVIDERS)}):(?:\w+/)?({NAME})", path.read_text(encoding="utf-8")))
    return names


def test_no_named_model_is_deprecated():
    names = named_models()
    assert {PROVIDERS[provider].default for provider in ("anthropic", "openai", "google")} < names
    assert {name: found for name in names if (found := deprecation(name))} == {}


@pytest.mark.parametrize("name", ["claude-opus-4-1-20250805", "gpt-5.4-nano", "gemini-2.5-flash"])
def test_the_profiles_know_a_deprecated_model_of_each_provider(name):
    assert deprecation(name).retirement_date
