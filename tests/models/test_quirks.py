"""What is sent to each model, against what Pydantic AI's profiles say that it takes. Its makers try them live."""

import typing

import pytest
from anthropic.types import Model as Claude
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.profiles.anthropic import anthropic_model_profile
from pydantic_ai.profiles.openai import _REASONING_SUPPORT_BY_PREFIX
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.providers.openrouter import OpenRouterProvider

from backstay.models.providers import PROVIDERS
from tests.models.test_named_models import named_models
from tests.models.test_requests import body

ASKED = (None, "off", "low", "medium", "high")
GEMINIS = "2.0-flash 2.5-flash 2.5-pro 3-pro-preview 3-flash-preview 3.1-pro-preview 3.5-flash 3.8-flash 4-argon"


@pytest.mark.parametrize("name", typing.get_args(typing.get_args(Claude)[0]))
def test_claude_is_sent_only_what_it_takes(name):
    profile = anthropic_model_profile(name)
    if name.endswith("-5-6"):  # Anthropic's migration guide says so, and the profiles do not know these yet.
        profile["thinking_always_enabled"] = True
    off = "between_tools" if profile.get("anthropic_disables_thinking_with_between_tools") else "disabled"
    on = "adaptive" if profile["anthropic_supports_adaptive_thinking"] else "enabled"
    for asked in ASKED:
        sent = body(f"anthropic:{name}", reasoning=asked, temperature=0)
        kind = sent.get("thinking", {}).get("type")
        assert kind == (asked and (off if asked == "off" and not profile["thinking_always_enabled"] else on))
        assert ("temperature" in sent) == (kind != on and not profile["anthropic_disallows_sampling_settings"])
        assert ("display" in sent.get("thinking", {})) == (kind == "adaptive" and asked != "off")


@pytest.mark.parametrize(("name", "support"), _REASONING_SUPPORT_BY_PREFIX.items())
def test_openai_is_sent_only_what_it_takes(name, support):
    taken = support.efforts or {"low", "medium", "high", *["none"] * support.can_be_disabled}
    for asked in ASKED:
        sent, chat = (body(f"{each}:{name}", reasoning=asked, temperature=0) for each in ("openai", "openai-chat"))
        effort = sent.get("reasoning", {}).get("effort")
        if asked and support.supported and len(taken) > 1:
            assert effort == asked if asked in taken else effort in taken
            assert (effort == "none") == (asked == "off" and support.can_be_disabled)
        else:
            assert effort is None or (support.supported and effort in taken)
        thinks = effort != "none" if effort else support.enabled_by_default
        assert ("temperature" in sent) == ("temperature" in chat) == (not thinks)
        assert chat.get("reasoning_effort") == effort


@pytest.mark.parametrize("name", [*(f"gemini-{name}" for name in GEMINIS.split()), "gemma-4-31b-it", "gemma-3-27b-it"])
def test_gemini_is_sent_only_what_it_takes(name):
    profile = GoogleModel(name, provider=GoogleProvider(api_key="unused")).profile
    for asked in ASKED[1:]:
        config = body(f"google:{name}", reasoning=asked)["generationConfig"].get("thinkingConfig")
        if not profile["supports_thinking"]:
            assert config is None
        elif profile["google_supports_thinking_level"]:
            levels = profile.get("google_thinking_levels", {"MINIMAL", "LOW", "MEDIUM", "HIGH"})
            assert config["thinkingLevel"].upper() in ({asked.upper()} & levels or levels)
        else:
            assert (config["thinkingBudget"] == 0) == (asked == "off" and not profile["thinking_always_enabled"])


@pytest.mark.parametrize(
    ("name", "asked", "effort"),
    [
        ("groq:openai/gpt-oss-120b", "off", "low"),
        ("mistral:mistral-medium-latest", "low", "high"),
        ("openai-chat:gpt-4o", "off", None),
        ("ollama:qwen3", "off", "none"),
        ("groq:qwen/qwen3-32b", "off", "none"),
        ("groq:qwen/qwen3-32b", "high", None),
        ("groq:llama-3.3-70b-versatile", "high", None),
        ("mistral:mistral-large-latest", "off", "low"),
        ("mistral:magistral-medium-latest", "low", "high"),
        ("mistral:codestral-latest", "low", None),
        ("openai-chat:anthropic/claude-opus-5.5", "off", "low"),
    ],
)
def test_other_models_get_the_nearest_effort(name, asked, effort):
    assert body(name, reasoning=asked).get("reasoning_effort") == effort


def routed(name):
    vendor = {"claude": "anthropic", "gemini": "google"}.get(name.partition("-")[0], "openai")
    return f"{vendor}/{name}"


ROUTES = "anthropic/claude-haiku-5.5 anthropic/claude-opus-5.5 google/gemini-3.5-flash openai/gpt-6.2-sol z-ai/glm-5.3"


@pytest.mark.parametrize("name", sorted({*map(routed, named_models()), *ROUTES.split(), PROVIDERS["groq"].default}))
def test_openrouter_is_told_to_stop_reasoning_only_where_it_can(name):
    effort = body(f"openrouter:{name}", reasoning="off").get("reasoning", {}).get("effort")
    profile = OpenRouterProvider.model_profile(name)
    if profile.get("thinking_always_enabled"):
        assert effort in ("minimal", "low")
    else:
        assert effort in ("none", None)


@pytest.mark.parametrize("name", sorted(named_models()))
def test_each_model_that_the_project_names_is_sent_levels_that_it_takes(name):
    if name.startswith("claude"):
        test_claude_is_sent_only_what_it_takes(name.replace(".", "-"))
    elif name.startswith("gemini"):
        test_gemini_is_sent_only_what_it_takes(name)
    elif not name.startswith("gpt-oss"):
        profile = OpenAIProvider.model_profile(name)
        usual = {"low", "medium", "high", *["none"] * profile["openai_supports_reasoning_effort_none"]}
        taken = profile.get("openai_reasoning_efforts", usual) if profile["supports_thinking"] else {None}
        assert {
            body(f"openai:{name}", reasoning=each).get("reasoning", {}).get("effort") for each in ASKED[1:]
        } <= taken


@pytest.mark.parametrize("name", _REASONING_SUPPORT_BY_PREFIX)
def test_instructions_go_where_they_are_cached(name):
    sent = body(f"openai:{name}")
    leads = OpenAIProvider.model_profile(name)["openai_responses_stable_instructions_as_input"]
    assert (sent["input"][0] == {"role": "developer", "content": "Be brief."}) == leads == ("instructions" not in sent)


@pytest.mark.parametrize(
    ("name", "path", "field"),
    [
        ("gpt-5.6-terra", "", "input"),
        ("support-bot", "", "input"),
        ("DeepSeek-V4-Flash", "", "messages"),
        ("Mistral-Large-3", "", "messages"),
        ("support-bot", "/openai/deployments/support-bot?api-version=2024-10-21", "messages"),
    ],
)
def test_azure_uses_responses_wherever_it_has_them(name, path, field):
    assert field in body(f"azure:{name}", base_url=f"http://127.0.0.1:1{path}")


def test_options_send_what_would_be_left_out():
    assert body("openai:gpt-5", options={"temperature": 0.2})["temperature"] == 0.2
