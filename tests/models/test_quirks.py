"""What is sent to each model, against what Pydantic AI's profiles say that it takes. Its makers try them live."""

import typing

import pytest
from anthropic.types import Model as Claude
from pydantic_ai.profiles.anthropic import anthropic_model_profile
from pydantic_ai.profiles.google import google_model_profile
from pydantic_ai.profiles.openai import _REASONING_SUPPORT_BY_PREFIX

from tests.models.test_requests import body

ASKED = (None, "off", "low", "medium", "high")
GEMINIS = "2.0-flash 2.5-flash 2.5-pro 3-pro-preview 3-flash-preview 3.1-pro-preview 3.5-flash 3.8-flash 4-argon"


@pytest.mark.parametrize("name", typing.get_args(typing.get_args(Claude)[0]))
def test_claude_is_sent_only_what_it_takes(name):
    profile = anthropic_model_profile(name)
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


@pytest.mark.parametrize("name", [f"gemini-{name}" for name in GEMINIS.split()])
def test_gemini_is_sent_only_what_it_takes(name):
    profile = google_model_profile(name)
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
    ],
)
def test_other_models_get_the_nearest_effort(name, asked, effort):
    assert body(name, reasoning=asked).get("reasoning_effort") == effort


def test_options_send_what_would_be_left_out():
    assert body("openai:gpt-5", options={"temperature": 0.2})["temperature"] == 0.2
