"""Converts a JSON schema to the subset that every provider's schema mode enforces."""

from typing import Any

from backstay.models.schema_parts import without
from backstay.models.wire import Json, json_text

_KEYWORDS = {"type", "title", "description", "enum", "const", "properties", "required", "items", "anyOf", "$defs"}
_MAX_DEPTH = 5
_LIMITS = {"properties": 100, "anyOf": 16, "enum": 250}


def strict(schema: Json) -> Json | None:
    """Return the schema with its objects closed and its references inlined, or None if a strict mode might
    refuse it.
    """
    left = dict(_LIMITS)

    def close(node: Any, depth: int) -> Json:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:  # Recursive schemas end here too.
            raise ValueError
        if "$ref" in node:
            node = schema.get("$defs", {}).get(node["$ref"].removeprefix("#/$defs/"), node) | without(node, "$ref")
        is_closed = node.get("additionalProperties", False) is False
        node = without(node, "additionalProperties", "$defs")
        for keyword in left.keys() & node.keys():
            left[keyword] -= 1 if keyword == "anyOf" else len(node[keyword])
        if node.keys() - _KEYWORDS or not node.keys() & {"type", "anyOf"} or min(left.values()) < 0:
            raise ValueError
        if node.get("type") == "object":
            properties = node.get("properties")
            if not (properties and is_closed and set(node.get("required", ())) == properties.keys()):
                raise ValueError
            node["properties"] = {name: close(value, depth + 1) for name, value in properties.items()}
            node["additionalProperties"] = False
        if node.get("type") == "array":
            node["items"] = close(node.get("items"), depth + 1)
        if "anyOf" in node:
            node["anyOf"] = [close(option, depth) for option in node["anyOf"]]
        return dict(node)

    try:
        return close(schema, 0)
    except ValueError:
        return None


def in_words(schema: Json) -> str:
    """Return the instruction to answer in this schema."""
    return f"Answer with JSON that follows this JSON Schema:\n{json_text(schema)}"


def named(schema: Json) -> Json:
    """Return the schema as both of OpenAI's protocols take it."""
    closed = strict(schema)
    return {"name": "output", "schema": closed or schema, "strict": closed is not None}
