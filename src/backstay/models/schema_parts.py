"""The keywords of JSON Schema, and ways to walk a schema that may be malformed, as that of a server's tool may be."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from backstay.models.wire import Json

UNIONS = ("anyOf", "oneOf", "allOf")
ONE_SCHEMA = {"items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems", "propertyNames"}
ONE_SCHEMA |= {"contains", "not", "if", "then", "else"}
SCHEMA_LISTS = {*UNIONS, "prefixItems"}
SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
# The kind of value that each keyword must have. Providers check a schema against JSON Schema 2020-12.
KINDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("title", "description", "format", "pattern"), str),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), int),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), bool),
    **dict.fromkeys(("enum", "examples", "required", *SCHEMA_LISTS), list),
    **dict.fromkeys(SCHEMA_MAPS, dict),
    **dict.fromkeys(ONE_SCHEMA, (dict, bool)),
}


def alternatives(schemas: list[Any], root: Json) -> Iterator[Json]:
    """Yield these schemas and, once each, all that they refer to or are a union of."""
    pending, seen = schemas[::-1], set()
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += [each for keyword in UNIONS for each in as_list(node.get(keyword))][::-1]
            pending += [node.get("then"), node.get("else"), resolve(node.get("$ref"), root)]


def resolve(pointer: object, root: Json) -> object:
    """Return what a reference points to, or None if that is not in this schema."""
    if not (isinstance(pointer, str) and (pointer == "#" or pointer.startswith("#/"))):
        return None
    node: object = root
    for step in unquote(pointer).split("/")[1:]:
        children = {str(at): each for at, each in enumerate(node)} if isinstance(node, list) else as_object(node)
        node = children.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def without(node: Json, *keywords: str) -> Json:
    return {keyword: value for keyword, value in node.items() if keyword not in keywords}
