"""Calls model providers through four protocols, each a pure encoder and decoder, over one transport.

Any other provider is reached through a Pydantic AI model, for which `foreign` is the protocol and `bridge` the
transport.

This package may import only `core`. It imports aiohttp at the first request, and genai-prices when a price is first
needed.
"""

from backstay.core.endpoint import Endpoint, Request
from backstay.core.messages import Call, Reasoning, Text, ToolResult, UserMessage
from backstay.core.model import Models
from backstay.models.descriptions import describe, revive
from backstay.models.endpoints import Endpoints, chain, same_server
from backstay.models.providers import default_model, provider_keys, setting

__all__ = [
    "Call",
    "Endpoint",
    "Endpoints",
    "Models",
    "Reasoning",
    "Request",
    "Text",
    "ToolResult",
    "UserMessage",
    "chain",
    "default_model",
    "describe",
    "provider_keys",
    "revive",
    "same_server",
    "setting",
]
