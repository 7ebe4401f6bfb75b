"""The part of JSON Schema that each provider and model accept in a tool."""

import re

import msgspec

from backstay.models.schema_parts import KINDS, ONE_SCHEMA, SCHEMA_MAPS
from backstay.models.wire import Target


class Dialect(msgspec.Struct, frozen=True, kw_only=True):
    """The part of JSON Schema that a provider and its model accept."""

    keys: str = r"(?s).*"  # What the name of a property must match.
    inlines: bool = True  # The model is not shown `$defs`, so each definition is written out where it is used.
    recurses: bool = True  # A definition that cannot be written out may be referred to.
    refused: frozenset[str] = frozenset()  # Keywords that move into the description.
    is_openapi: bool = False  # One type to a schema, `nullable` for null, and only strings in an enum.


GEMINI_KEYS = r"[A-Za-z_]\w{0,63}"
_GEMINI_REFUSES = frozenset({"const", "examples", "exclusiveMinimum", "exclusiveMaximum", "format"})
_OPENAPI_REFUSES = _GEMINI_REFUSES | (ONE_SCHEMA - {"items"}) | (SCHEMA_MAPS - {"properties"})
_OPENAPI_REFUSES |= {"oneOf", "prefixItems", "uniqueItems", "multipleOf", "deprecated", "readOnly", "writeOnly"}
_CLAUDE = Dialect(keys=r"[\w.-]{1,64}", inlines=False)
_GPT = Dialect(inlines=False)
_GEMINI = Dialect(keys=GEMINI_KEYS, inlines=False, refused=_GEMINI_REFUSES)
_GEMINI_BY_GATEWAY = Dialect(keys=GEMINI_KEYS, recurses=False, refused=_OPENAPI_REFUSES, is_openapi=True)
# Ollama reads a tool into fixed fields, and drops every other keyword before the model sees it.
_OLLAMA_KEEPS = {"title", "description", "enum", "items", "anyOf", "properties", "required"}
_OLLAMA = Dialect(refused=frozenset(KINDS.keys() - _OLLAMA_KEEPS | {"const", "default"}))
# llama.cpp and vLLM may compile a tool into a grammar, which a large length or a pattern can break.
_OWN_SERVER = Dialect(refused=frozenset({"minLength", "maxLength", "minItems", "maxItems", "pattern"}))
_OTHER = Dialect()


def dialect(target: Target) -> Dialect:
    """Return the dialect of a model at its provider."""
    name, vendor = target.name.lower(), target.provider.prices
    if target.provider.local:
        return _OLLAMA
    if vendor == "anthropic" or "claude" in name:
        return _CLAUDE
    if vendor == "google":
        return _GEMINI
    if "gemini" in name:
        return _GEMINI_BY_GATEWAY
    if re.match(r"(ft:|openai/)?(gpt-\d|o\d)", name):
        return _GPT
    return _OTHER if target.official else _OWN_SERVER
