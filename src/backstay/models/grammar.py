"""Reduces a JSON schema to what the grammars of Ollama, llama.cpp and vLLM all compile.

Only the structure is kept. A large length or a pattern can crash a grammar. A bound that does compile is worse: it
cuts a string or a number short, and so makes a wrong answer valid. The model is told the whole schema in words, and
its answer is validated against the whole schema.
"""

from typing import Any

from backstay.models.wire import Json

_PLAIN = ("type", "enum", "const", "required", "$ref")
_FORMATS = ("date", "uuid")  # The grammars for times insist on a time zone, which the model would have to invent.


def compilable(schema: Any) -> Json:
    """Return the schema with its structure alone."""
    if not isinstance(schema, dict):
        return {}
    kept = {keyword: schema[keyword] for keyword in _PLAIN if keyword in schema}
    if schema.get("format") in _FORMATS:
        kept["format"] = schema["format"]
    for keyword in ("properties", "$defs"):
        if keyword in schema:
            kept[keyword] = {name: compilable(each) for name, each in schema[keyword].items()}
    if options := schema.get("anyOf") or schema.get("oneOf"):
        kept["anyOf"] = [compilable(option) for option in options]
    if "prefixItems" in schema and schema.get("minItems") == schema.get("maxItems") == len(schema["prefixItems"]):
        kept["prefixItems"] = [compilable(each) for each in schema["prefixItems"]]
    elif "items" in schema and "prefixItems" not in schema:
        kept["items"] = compilable(schema["items"])
    if schema.get("type") == "object":
        others = True if "patternProperties" in schema else schema.get("additionalProperties", "properties" not in kept)
        kept["additionalProperties"] = others if isinstance(others, bool) else compilable(others)
    if any("const" in each for each in kept.get("properties", {}).values()):
        _require_constants(kept)
    return kept


def outline(schema: Json) -> str:
    """Return the names of a schema's fields, at any depth, with their descriptions."""
    fields = [
        f"{name} ({field['description']})" if "description" in field else name
        for record in (schema, *schema.get("$defs", {}).values())
        for name, field in record.get("properties", {}).items()
    ]
    return ", ".join(dict.fromkeys(filter(None, (schema.get("description"), *fields)))) or "what was asked"


def _require_constants(schema: Json) -> None:
    """Make the model write a union's tag. It has a default, yet the member cannot be told without it."""
    required = schema.get("required", ())
    schema["required"] = [name for name, each in schema["properties"].items() if name in required or "const" in each]
