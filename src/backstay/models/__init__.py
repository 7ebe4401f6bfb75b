"""Speaks to model providers: four protocols, each a pure encoder and decoder, over one transport.

Any other provider is reached through a Pydantic AI model: `foreign` is its protocol, and `bridge` its transport.

May import `core` only. aiohttp is imported by the first request, and genai-prices by the first price that is needed.
"""

from backstay.models.descriptions import describe, revive
from backstay.models.endpoints import Endpoints
from backstay.models.providers import default_model, provider_keys

__all__ = ["Endpoints", "default_model", "describe", "provider_keys", "revive"]
