"""Converts the name, arguments and result of an MCP server's tool to Backstay's forms. It does no I/O."""

import base64
import collections
import contextlib
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pydantic_core
from jsonschema import Draft202012Validator, validators
from mcp import types
from referencing import Registry

from backstay.core.caller import ToolContext
from backstay.core.defaults import decode_defaults, encode_defaults
from backstay.core.endpoint import ToolSpec
from backstay.core.errors import ToolError
from backstay.core.json_schemas import with_safe_patterns
from backstay.core.log import log
from backstay.core.messages import Image, image_type, storable
from backstay.core.signature import Arguments, Function, json_arguments
from backstay.loop.failures import UnknownOutcome

MAX_DESCRIPTION = 4000
MAX_SCHEMA = 100_000
_SCHEMA_FIELDS = {"$schema": str, "properties": dict, "required": list}
# An error result normally means that the call failed. But servers report uncaught exceptions that way too, and then the
# outcome is unknown. This matches the Python SDK's text for a crash, and clients' texts for a reply that was lost.
_UNCAUGHT = re.compile(
    r"(^|: )Error executing tool [^\s:]+$|timed[ -]?out|[a-z]Timeout|Timeout ?Error|timeout (of|exceeded)|ECONNRESET|"
    r"deadline exceeded|connection (was )?(reset|aborted|closed|lost)|disconnected|socket hang up|fetch failed|"
    r"bad gateway|gateway time|(status|code|HTTP)\W{1,3}50[24]\b",
    re.IGNORECASE,
)
# Providers refuse these at the top of a tool's schema. They are still checked here.
_UNPORTABLE = ("$schema", "$id", "anyOf", "oneOf", "allOf", "not", "enum")


def portable_names(server: str, names: Collection[str]) -> dict[str, str]:
    """Return a name that every provider accepts for each of a server's tools.

    A name that is too long, or that would stand for two tools, ends in a digest of the original.
    """
    plain = {name: f"{server}__{re.sub(r'[^A-Za-z0-9_-]', '_', name)}" for name in names}
    uses = collections.Counter(plain.values())
    return {
        name: ours
        if len(ours) <= 64 and (uses[ours] == 1 or ours == f"{server}__{name}")
        else f"{ours[:55]}_{hashlib.sha256(storable(name).encode()).hexdigest()[:8]}"
        for name, ours in plain.items()
    }


def usable_tools(listed: list[Any]) -> list[dict[str, Any]]:
    """Return a server's tools without the fields that break the protocol, and without the tools that cannot be used."""
    usable = []
    for tool in listed:
        schema = (tool.get("inputSchema") or {}) if isinstance(tool, dict) else None
        if not (isinstance(schema, dict) and isinstance(tool.get("name"), str)):
            continue
        if schema.get("type", "object") != "object":
            log.warning("The MCP tool %r is left out, as its input is not an object.", tool["name"][:100])
            continue
        schema = {key: value for key, value in schema.items() if isinstance(value, _SCHEMA_FIELDS.get(key, object))}
        if "required" in schema:
            schema["required"] = [name for name in schema["required"] if isinstance(name, str)]
        if "properties" in schema:
            schema["properties"] = {k: v if isinstance(v, dict | bool) else {} for k, v in schema["properties"].items()}
        kept = {key: tool[key] for key in ("name", "title", "description") if isinstance(tool.get(key), str)}
        if isinstance(hints := tool.get("annotations"), dict):
            kept["annotations"] = {k: v for k, v in hints.items() if isinstance(v, str if k == "title" else bool)}
        usable.append(kept | {"inputSchema": schema | {"type": "object"}})
    return usable


class SchemaArguments(Arguments):
    """Checks arguments against the server's schema and fills in its defaults, so a policy sees just what is sent."""

    def __init__(self, schema: dict[str, Any]) -> None:
        if len(text := storable(json.dumps(schema, ensure_ascii=False))) > MAX_SCHEMA:
            raise ValueError(f"its schema has over {MAX_SCHEMA:,} characters")
        self._whole = json.loads(text)
        properties: dict[str, Any] = {}
        for part in (*(b for key in ("anyOf", "oneOf", "allOf") for b in self._whole.get(key, ())), self._whole):
            properties |= {k: v if isinstance(v, dict) else {} for k, v in (part.get("properties") or {}).items()}
        self.schema = {key: value for key, value in self._whole.items() if key not in _UNPORTABLE}
        self.schema |= {"type": "object", "properties": properties}

    def parse(self, text: str, pinned: str = "") -> dict[str, Any]:
        if not isinstance(given := pydantic_core.from_json(text.strip() or "{}", allow_inf_nan=False), dict):
            raise ValueError("they must be a JSON object")
        kept = {str(path[0]): value for path, value in decode_defaults(pinned).items()}
        if kept and not self._problems(kept | given):
            given = kept | given
        if problems := self._problems(given):
            raise ValueError("; ".join(problems))
        specs = self.schema["properties"].items()
        filled: dict[str, Any] = {name: spec["default"] for name, spec in specs if spec.get("default") is not None}
        filled |= given
        return dict(given) if self._problems(filled) else filled

    def pin(self, text: str, pinned: str = "") -> str:
        parsed, given = self.parse(text, pinned), json_arguments(text)
        return encode_defaults({(name,): value for name, value in parsed.items() if name not in given})

    def _problems(self, value: Any) -> list[str]:
        try:  # with an empty registry, no reference is fetched
            dialect = with_safe_patterns(validators.validator_for(self._whole, Draft202012Validator))
            checker = dialect(self._whole, registry=Registry())
            found = list(checker.iter_errors(value))[:10]
        except Exception:  # a schema that only the server understands
            return []
        return [f"{'.'.join(map(str, each.path))[:200] or 'JSON'}: {each.message[-300:]}" for each in found]


class ForwardingFunction(Function, frozen=True):
    """Takes the arguments as one dict, so that a server may give them any name."""

    def keywords(self, arguments: dict[str, Any], context: ToolContext, provided: Mapping[str, Any]) -> dict[str, Any]:
        return {"arguments": arguments, "ctx": context}


def configure_tool(tool: Any, name: str, listed: types.Tool, call: Callable[..., Any]) -> None:
    """Turn a copy of a blank tool into the server's tool. Reading a signature for each of hundreds would be slow."""
    tool.name = name
    tool.description = storable(listed.description or listed.title or listed.name)[:MAX_DESCRIPTION]
    tool.function = ForwardingFunction(call, True, {}, None, None, {})
    tool.parameters = SchemaArguments(listed.input_schema)
    tool.spec = ToolSpec(name, tool.description, tool.parameters.schema)


def value_of(result: types.CallToolResult, redact_secrets: Callable[[str], str]) -> list[str | Image] | str:
    """Return a call's text and images. Raises `ToolError` or `UnknownOutcome` if the result is an error."""
    parts = [part_of(block) for block in result.content]
    texts = [part for part in parts if isinstance(part, str)]
    images = [part for part in parts if isinstance(part, Image)]
    if result.structured_content is not None and not _is_duplicated(result, texts):
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(texts)
    if result.is_error and _UNCAUGHT.search(text):
        raise UnknownOutcome(redact_secrets(text))
    if result.is_error:
        raise ToolError(redact_secrets(text) or "The tool failed, and its server did not say why.")
    if not images:
        return text
    return [text, *images] if text else [*images]


def part_of(block: types.ContentBlock) -> str | Image:
    """Return a piece of content as text or an image."""
    match block.resource if isinstance(block, types.EmbeddedResource) else block:
        case types.TextContent(text=text):
            return text
        case types.TextResourceContents(uri=uri, text=text):
            return f"[{uri}]\n{text}"
        case types.ResourceLink() as link:
            return f"[{link.name}: {link.uri}] {link.description or ''}".strip()
        case types.ImageContent(data=data, mime_type=kind) | types.BlobResourceContents(blob=data, mime_type=kind):
            with contextlib.suppress(ValueError):  # the bytes are believed, not their label
                if image_type(raw := base64.b64decode(data)):
                    return Image(raw)
                if (kind or "").startswith("text/"):
                    return raw.decode()
            return (
                f"[{kind or 'Binary'} content is left out: only text, and PNG, JPEG, GIF or WebP to 20 MiB, is shown.]"
            )
    return f"[{block.type} content is left out: it cannot be shown to the model.]"


def _is_duplicated(result: types.CallToolResult, texts: list[str]) -> bool:
    """Return whether the structured content only repeats the other content.

    Most servers send a result twice: as the same JSON, or as their content inside a wrapper.
    """
    data = result.structured_content
    for text in texts:
        with contextlib.suppress(ValueError, RecursionError):
            if json.loads(text) == data:
                return True
    if not (texts or result.content) or not isinstance(data, dict) or list(data) not in (["result"], ["content"]):
        return False
    return set(_leaves(data)) <= set(_leaves([block.model_dump(mode="json") for block in result.content]))


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    else:
        yield value if isinstance(value, str) else json.dumps(value)
