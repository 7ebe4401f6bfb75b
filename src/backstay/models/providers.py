"""The providers that have a short name. Adding one takes one row of `PROVIDERS`."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from backstay.core.errors import DefinitionError
from backstay.core.model import Model, PydanticModel, is_url
from backstay.models import anthropic, chat, foreign, gemini, quirks, responses
from backstay.models.wire import Provider, Target

_OPENAI_SCHEMAS = (
    r"gpt-(4o(?!-2024-05|.*(audio|search|realtime))|4\.1|[5-9](?!.*(chat|pro|search)))|o[3-9](?!.*research)"
)
_CLAUDE_SCHEMAS = r"claude-[a-z]+-(4-[5-9]|[5-9])"
_OPENAI = Provider(
    responses,
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    url_variables=("OPENAI_BASE_URL",),
    other_hosts=(".api.openai.com",),
    prices="openai",
    family=r"(ft:)?(gpt-\d|chatgpt|o\d|codex)",
    default="gpt-5.6-terra",
    max_output=32_000,
    schema_models=_OPENAI_SCHEMAS,
    schema_models_with_tools=_OPENAI_SCHEMAS,
    call_ids=r"[\w.:-]{1,64}",
    cache_key=True,
    limit_field="max_completion_tokens",
)

# The order decides the default model when several keys are set.
PROVIDERS = {
    "anthropic": Provider(
        anthropic,
        "https://api.anthropic.com",
        ("ANTHROPIC_API_KEY",),
        url_variables=("ANTHROPIC_BASE_URL",),
        prices="anthropic",
        family="claude",
        default="claude-sonnet-5-5",
        max_output=32_000,
        overhead=1000,
        schema_models=_CLAUDE_SCHEMAS,
        schema_models_with_tools=_CLAUDE_SCHEMAS,
        call_ids=r"[\w-]{1,64}",
    ),
    "openai": _OPENAI,
    "openai-chat": replace(_OPENAI, wire=chat, default="", call_ids=r"[\w.:-]{1,40}"),
    "google": Provider(
        gemini,
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        url_variables=("GOOGLE_GEMINI_BASE_URL",),
        prices="google",
        family="(models/)?gemini",
        default="gemini-3.8-flash",
        max_output=32_000,
        schema_models=r"gemini-(2\.5|[3-9])",
        schema_models_with_tools=r"gemini-[3-9]",
        call_ids=r"[\w.:-]{1,128}",
        needs_call_ids=False,
    ),
    "azure": Provider(
        responses,
        "",
        ("AZURE_OPENAI_API_KEY",),
        url_variables=("AZURE_OPENAI_ENDPOINT",),
        root="/openai/v1",
        key_header="api-key",
        prices="azure",
        max_output=16_000,
        call_ids=r"[\w.:-]{1,64}",
        limit_field="max_completion_tokens",
    ),
    "openrouter": Provider(
        chat,
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_API_KEY",),
        url_variables=("OPENROUTER_BASE_URL",),
        prices="openrouter",
        default="anthropic/claude-sonnet-5.5",
        max_output=16_000,
        overhead=1000,
        call_ids=r"[\w.:-]{1,128}",
        reasoning=lambda effort: {"reasoning": {"effort": effort}},
        marks_cache="anthropic/",
    ),
    "groq": Provider(
        chat,
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        url_variables=("GROQ_BASE_URL",),
        root="/openai/v1",
        prices="groq",
        default="openai/gpt-oss-120b",
        pdf=None,
    ),
    "deepseek": Provider(
        chat,
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        url_variables=("DEEPSEEK_BASE_URL",),
        prices="deepseek",
        default="deepseek-v4-flash",
        reasoning=lambda effort: {"thinking": {"type": "disabled" if effort == "none" else "enabled"}},
        blank_reasoning="",
        pdf=None,
    ),
    "mistral": Provider(
        chat,
        "https://api.mistral.ai/v1",
        ("MISTRAL_API_KEY",),
        url_variables=("MISTRAL_BASE_URL",),
        root="/v1",
        prices="mistral",
        default="mistral-medium-latest",
        call_ids="[A-Za-z0-9]{9}",
        cache_key=True,
        stream_options=False,
        answers_results=True,
        pdf="document_url",
    ),
    "ollama": Provider(
        chat,
        "http://localhost:11434/v1",
        ("OLLAMA_API_KEY",),
        url_variables=("OLLAMA_BASE_URL", "OLLAMA_HOST"),
        other_hosts=("ollama.com",),
        root="/v1",
        local=True,
        echoes=("reasoning", "reasoning_content"),
        max_output=4096,
        pdf=None,
    ),
}

_UNKNOWN_SERVER_OUTPUT = 4096
# Azure serves other vendors' models, and the older addresses that name a deployment, by Chat Completions without PDFs.
_AZURE_CHAT = replace(PROVIDERS["azure"], wire=chat, call_ids=r"[\w.:-]{1,40}", pdf=None)
_AZURE_CHAT_MODELS = (
    r"(?i)llama|meta-|deepseek|m[ai]\w*stral|codestral|cohere|grok|phi-|kimi|qwen|gpt-(oss|35)|model-router"
)


def provider_keys() -> dict[str, tuple[str, ...]]:
    """Return, for each provider that needs a key, the environment variables that may hold it."""
    return {name: provider.keys for name, provider in PROVIDERS.items() if not provider.local}


def default_model() -> str:
    """Return `BACKSTAY_MODEL`, or else the default model of the first provider whose key is set."""
    if chosen := setting("BACKSTAY_MODEL"):
        return chosen
    usable = {name: provider for name, provider in PROVIDERS.items() if provider.default}
    for name, provider in usable.items():
        if setting(*provider.keys):
            return f"{name}:{provider.default}"
    keys = ", ".join(provider.keys[0] for provider in usable.values())
    raise DefinitionError(
        f"No model is chosen. Pass --model or set BACKSTAY_MODEL, as in ollama:qwen3, or set one of {keys}."
    )


def setting(*variables: str) -> str:
    """Return the first of these environment variables that is set, without surrounding space or quotes.

    If none is set, return an empty string.
    """
    for name in variables:
        if value := os.environ.get(name, "").strip().strip("\"'"):
            return value
    return ""


def locate(model: Model) -> Target:
    """Return where and how a model is called. Raise DefinitionError if its provider or its address is unknown."""
    if model.via is not None:
        return _bridged(model, model.via)
    prefix, _, name = (part.strip() for part in model.name.partition(":"))
    prefix = prefix.lower()
    if prefix not in PROVIDERS or not name:
        raise DefinitionError(
            f"{model.name!r} is not a model that Backstay can reach. Write provider:name, where the provider is one of "
            f"{', '.join(PROVIDERS)}. For any other compatible server, use Model('openai-chat:NAME', base_url=...). "
            "For the rest, pip install 'backstay[pydantic-ai]' and use Model('provider:name', via=pydantic_ai_model)."
        )
    provider = PROVIDERS[prefix]
    url = _base_url(model, provider)
    if prefix == "azure" and (re.match(_AZURE_CHAT_MODELS, name) or "/deployments/" in url):
        provider = _AZURE_CHAT
    return _target(model, provider, name, f"{prefix}:{name}", url)


def _bridged(model: Model, via: PydanticModel) -> Target:
    """Return the target of a Pydantic AI model. It has its own origin, as its replies carry data in that library's
    form.
    """
    known = PROVIDERS.get(via.system) or Provider(foreign, "", (), prices=via.system, call_ids=r"[\w-]{1,64}")
    provider = replace(
        known, wire=foreign, overhead=1000, needs_call_ids=True, schema_models="(?!)", schema_models_with_tools="(?!)"
    )
    url = ""
    with suppress(Exception):  # Some have no address, and each says so in its own way.
        url = str(getattr(via, "base_url", None) or "").rstrip("/")
    model = replace(
        model,
        context_tokens=model.context_tokens or getattr(via, "context_window", None),
        max_output_tokens=model.max_output_tokens or model.via_settings.get("max_tokens"),
    )
    return _target(model, provider, via.model_name, f"{via.system}:{via.model_name} via Pydantic AI", url)


def _target(model: Model, provider: Provider, name: str, origin: str, url: str) -> Target:
    official = not provider.url or urlsplit(url).hostname == urlsplit(provider.url).hostname
    usual = provider.max_output if official or re.match(provider.family, name) else _UNKNOWN_SERVER_OUTPUT
    usual = quirks.max_output(name) or usual
    max_output = model.max_output_tokens or min(usual, (model.context_tokens or 2 * usual) // 2 or 1)
    effort = quirks.effort(provider.prices, name, model.reasoning)
    temperature = quirks.temperature(name, model.temperature, effort)
    return Target(
        model=model,
        provider=provider,
        name=name,
        origin=origin,
        url=url,
        official=official,
        max_output=max_output,
        effort=effort,
        temperature=temperature,
    )


def with_scheme(provider: Provider, address: str) -> str:
    """Return an address as a URL. OLLAMA_HOST is a bare host, perhaps with a port."""
    if not provider.local or "://" in address:
        return address
    return f"http://{address}" if re.search(r":\d+$", address) else f"http://{address}:11434"


def _base_url(model: Model, provider: Provider) -> str:
    url = with_scheme(provider, (model.base_url or setting(*provider.url_variables) or provider.url).strip())
    if not is_url(url):
        variables = " or ".join(provider.url_variables)
        raise DefinitionError(f"{model.name} needs an http:// or https:// URL in {variables}, or in base_url=.")
    parts = urlsplit(url)
    return parts._replace(path=parts.path.rstrip("/") or provider.root, fragment="").geturl()
