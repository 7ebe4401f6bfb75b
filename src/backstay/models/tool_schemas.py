"""Fits a tool's schema to what a provider and its model accept, and maps arguments between the two. It does no I/O.

Fitting changes only what the model is shown. A keyword that cannot be sent moves into the description, and a call is
still checked against the tool's own schema.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import msgspec

from backstay.core.endpoint import ToolSpec
from backstay.models.wire import Json, Target

MAX_DEPTH = 32
MAX_INLINED = 2000  # Past this many subschemas, a definition is referred to instead of being written out again.
_MAX_KEY = 64
_MAX_PLAIN_DESCRIPTION = 1000
_MAX_REMEMBERED = 4096

_UNIONS = ("anyOf", "oneOf", "allOf")
_ONE_SCHEMA = {"items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems", "propertyNames"}
_ONE_SCHEMA |= {"contains", "not", "if", "then", "else"}
_SCHEMA_LISTS = {*_UNIONS, "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_BOOKKEEPING = {"$schema", "$id", "id", "$anchor", "$defs", "definitions", "discriminator"}
_NOT_AT_THE_TOP = (*_UNIONS, "not", "enum", "const", "if", "then", "else")
_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")}
_TYPES |= {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
# The kind of value that each keyword must have. Providers check a schema against JSON Schema 2020-12.
_KINDS: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("title", "description", "format", "pattern"), str),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"), (int, float)),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"), int),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), bool),
    **dict.fromkeys(("enum", "examples", "required", *_SCHEMA_LISTS), list),
    **dict.fromkeys(_SCHEMA_MAPS, dict),
    **dict.fromkeys(_ONE_SCHEMA, (dict, bool)),
}


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The part of JSON Schema that a provider and its model accept."""

    keys: str = r"(?s).*"  # What the name of a property must match.
    inlines: bool = True  # The model is not shown `$defs`, so each definition is written out where it is used.
    recurses: bool = True  # A definition that cannot be written out may be referred to.
    refused: frozenset[str] = frozenset()  # Keywords that move into the description.
    is_openapi: bool = False  # One type to a schema, `nullable` for null, and only strings in an enum.


_GEMINI_KEYS = r"[A-Za-z_]\w{0,63}"
_GEMINI_REFUSES = frozenset({"const", "examples", "exclusiveMinimum", "exclusiveMaximum", "format"})
_OPENAPI_REFUSES = _GEMINI_REFUSES | (_ONE_SCHEMA - {"items"}) | (_SCHEMA_MAPS - {"properties"})
_OPENAPI_REFUSES |= {"oneOf", "prefixItems", "uniqueItems", "multipleOf", "deprecated", "readOnly", "writeOnly"}
_CLAUDE = Dialect(keys=r"[\w.-]{1,64}", inlines=False)
_GPT = Dialect(inlines=False)
_GEMINI = Dialect(keys=_GEMINI_KEYS, inlines=False, refused=_GEMINI_REFUSES)
_GEMINI_BY_GATEWAY = Dialect(keys=_GEMINI_KEYS, recurses=False, refused=_OPENAPI_REFUSES, is_openapi=True)
# Ollama reads a tool into fixed fields, and drops every other keyword before the model sees it.
_OLLAMA_KEEPS = {"title", "description", "enum", "items", "anyOf", "properties", "required"}
_OLLAMA = Dialect(refused=frozenset(_KINDS.keys() - _OLLAMA_KEEPS | {"const", "default"}))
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


@dataclass(frozen=True)
class Fitted:
    """A tool as it is sent. `aliases` maps the names of properties that are refused to those sent in their place."""

    spec: ToolSpec
    original: ToolSpec
    aliases: Mapping[str, str] = field(default_factory=dict)

    def restore(self, arguments: str) -> str:
        """Return the arguments that the model wrote, under the tool's own names."""
        return self._renamed(arguments, restores=True)

    def as_sent(self, arguments: str) -> str:
        """Return the arguments of an earlier call, under the names that the model knows."""
        return self._renamed(arguments, restores=False)

    def _renamed(self, arguments: str, *, restores: bool) -> str:
        """Rename keys only where the schema declares them. Values are not parsed, so numbers keep their digits."""
        if not self.aliases:
            return arguments
        root = self.original.schema
        new_names = {alias: name for name, alias in self.aliases.items()} if restores else self.aliases

        def rename(value: msgspec.Raw, schemas: list[Any]) -> object:
            nodes = list(_alternatives(schemas, root))
            start = bytes(memoryview(value)[:1])
            if not nodes or start not in b"[{":
                return value
            if start == b"[":
                inner = [each for node in nodes for key in ("items", "prefixItems") for each in _listed(node.get(key))]
                return [rename(item, inner) for item in msgspec.json.decode(value, type=list[msgspec.Raw])]
            declared = [_mapping(node.get("properties")) for node in nodes]
            others = [node.get("additionalProperties") for node in nodes]
            others += [each for node in nodes for each in _mapping(node.get("patternProperties")).values()]
            given = msgspec.json.decode(value, type=dict[str, msgspec.Raw])
            renamed = {}
            for key, item in given.items():
                new = new_names.get(key, key)
                own = new if restores else key
                inner = [properties[own] for properties in declared if own in properties]
                renamed[new if inner and new not in given else key] = rename(item, inner or others)
            return renamed

        try:
            return msgspec.json.encode(rename(msgspec.json.decode(arguments, type=msgspec.Raw), [root])).decode()
        except (msgspec.MsgspecError, UnicodeError, RecursionError):
            return arguments  # The model is told what is wrong with them when the call is checked.


_remembered: dict[tuple[int, Dialect], Fitted] = {}


def fit(spec: ToolSpec, dialect: Dialect) -> Fitted:
    """Return a tool in a dialect. The result is remembered, since every run of an agent offers the same tools."""
    if (fitted := _remembered.get((id(spec), dialect))) is None:
        fitter = _Fitter(spec.schema, dialect)
        fitted = Fitted(ToolSpec(spec.name, spec.description, fitter.whole()), spec, fitter.aliases)
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _remembered[id(spec), dialect] = fitted
    return fitted


def plain(spec: ToolSpec) -> Fitted:
    """Return a tool in a form that any provider takes: its schema as text, and only the names and types as a schema."""
    fitted = fit(spec, Dialect(keys=_GEMINI_KEYS))
    whole = fitted.spec.schema
    properties: Json = {}
    for name, node in whole["properties"].items():
        kind = node.get("type")
        properties[name] = {"type": kind} if isinstance(kind, str) else {}
        if kind == "array":
            properties[name]["items"] = {}
    description = spec.description[:_MAX_PLAIN_DESCRIPTION]
    rest = "" if description == spec.description else f"{spec.description}\n\n"
    schema = {
        "type": "object",
        "description": f"{rest}The arguments follow this JSON schema: {_text(whole)}",
        "properties": properties,
        "required": whole.get("required", []),
    }
    return Fitted(ToolSpec(spec.name, description, schema), spec, fitted.aliases)


class _Fitter:
    """Makes the fitted copy of one schema."""

    def __init__(self, root: Json, dialect: Dialect) -> None:
        self.aliases: dict[str, str] = {}
        self._root = root
        self._dialect = dialect
        self._is_key = re.compile(dialect.keys, re.A).fullmatch
        self._taken: set[str] = set()
        self._room = MAX_INLINED
        self._definitions: dict[str, str] = {}  # The references that are kept, each with its name in `$defs`.
        self._unwritten: list[str] = []

    def whole(self) -> Json:
        schema = self._node(self._top(), ("#",), 0)
        definitions = {}
        while self._unwritten:
            pointer = self._unwritten.pop()
            definitions[self._definitions[pointer]] = self._node(_resolve(pointer, self._root), (pointer,), 0)
        return schema | {"$defs": definitions} if definitions else schema

    def _top(self) -> Json:
        """Return the root as one object, since providers refuse anything else there."""
        root = self._root
        if isinstance(pointer := root.get("$ref"), str):
            root = _mapping(_resolve(pointer, root)) | _without(root, "$ref")
        properties: Json = {}
        for node in _alternatives([root], self._root):
            for name, value in _mapping(node.get("properties")).items():
                first = properties.setdefault(name, value)
                if first != value and name not in _mapping(root.get("properties")):
                    properties[name] = {"anyOf": [first, value]}
        top = _without(root, *_NOT_AT_THE_TOP, "$ref") | {"type": "object", "properties": properties}
        return _described(top, {keyword: root[keyword] for keyword in _NOT_AT_THE_TOP if keyword in root})

    def _node(self, node: Any, inside: tuple[str, ...], depth: int) -> Json:
        """Return a fitted subschema. `inside` holds the references that are being written out around it."""
        if not isinstance(node, dict) or depth > MAX_DEPTH:
            return {}
        self._room -= 1
        if "$ref" in node:
            return self._reference(node, inside, depth)
        fitted: Json = {}
        unsent: Json = {}
        for keyword, value in self._respelled(node).items():
            if keyword in _BOOKKEEPING or (value is None and keyword not in ("default", "const")):
                continue
            if not self._accepts(keyword, value):
                unsent[keyword] = value
            elif keyword == "properties":
                fitted[keyword] = {
                    self._key(name): self._property(name, each, inside, depth) for name, each in value.items()
                }
            elif keyword == "required":
                fitted[keyword] = list(dict.fromkeys(self._key(name) for name in value if isinstance(name, str)))
            elif keyword in _SCHEMA_MAPS:
                fitted[keyword] = {name: self._node(each, inside, depth + 1) for name, each in value.items()}
            elif keyword in _SCHEMA_LISTS:
                fitted[keyword] = [self._node(each, inside, depth + 1) for each in value]
            elif keyword in _ONE_SCHEMA and (isinstance(value, dict) or keyword == "items"):
                fitted[keyword] = self._node(value, inside, depth + 1)
            else:
                fitted[keyword] = value
        if "object" in _listed(fitted.get("type")):
            for name in fitted.get("required", ()):
                fitted.setdefault("properties", {}).setdefault(name, {})
        return _described(fitted, unsent)

    def _property(self, name: str, node: Any, inside: tuple[str, ...], depth: int) -> Json:
        fitted = self._node(node, inside, depth + 1)
        return _described(fitted, {"stands for": name}) if name in self.aliases else fitted

    def _reference(self, node: Json, inside: tuple[str, ...], depth: int) -> Json:
        pointer, beside = node["$ref"], _without(node, "$ref")
        if not isinstance(target := _resolve(pointer, self._root), dict):
            return self._node(beside, inside, depth)
        if self._dialect.inlines and pointer not in inside and self._room > 0:
            merged = target | beside
            descriptions = [each["description"] for each in (beside, target) if each.get("description")]
            if descriptions:
                merged["description"] = "\n".join(dict.fromkeys(map(str, descriptions)))
            return self._node(merged, (*inside, pointer), depth + 1)
        if not self._dialect.recurses:
            stub = self._node({"type": target.get("type")} | beside, inside, depth)
            return _described(stub, {"same shape as": target.get("title") or pointer})
        if pointer not in self._definitions:
            name = re.sub(r"[^\w.-]", "_", pointer.rpartition("/")[2], flags=re.A)
            is_taken = name in self._definitions.values()
            self._definitions[pointer] = f"{name}-{len(self._definitions)}" if is_taken else name
            self._unwritten.append(pointer)
        return {"$ref": f"#/$defs/{self._definitions[pointer]}"} | self._node(beside, inside, depth)

    def _respelled(self, given: Json) -> Json:
        """Return a subschema with the same meaning in words that the dialect has, and without older drafts' forms."""
        node, refused = dict(given), self._dialect.refused
        if "type" in node:
            kinds = list(dict.fromkeys(_TYPES.get(str(each).lower()) for each in _listed(node.pop("type"))))
            if kinds and all(kinds):
                node = {"type": kinds[0] if len(kinds) == 1 else kinds} | node
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(exclusive), bool):
                node[exclusive] = node.pop(bound, None) if node[exclusive] else None
        if isinstance(node.get("items"), list):
            node["prefixItems"] = node.pop("items")
        if "array" in _listed(node.get("type")) and not isinstance(node.get("items"), dict):
            prefix = _listed(node.get("prefixItems"))
            is_closed = node.get("items") is False or node.get("maxItems") == len(prefix)
            is_uniform = bool(prefix) and all(each == prefix[0] for each in prefix)
            node["items"] = prefix[0] if is_closed and is_uniform else {}
        if "const" in node and "const" in refused:
            node["enum"] = [node.pop("const")]
        if "oneOf" in node and "oneOf" in refused and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if self._dialect.is_openapi and isinstance(node.get("type"), list):
            kinds = node.pop("type")
            some = [kind for kind in kinds if kind != "null"]
            node |= {"type": some[0]} if len(some) == 1 else {"anyOf": [{"type": kind} for kind in some]}
            node["nullable"] = "null" in kinds or None
        if self._dialect.is_openapi and {"type": "null"} in _listed(node.get("anyOf")):
            node |= {"anyOf": [each for each in _listed(node["anyOf"]) if each != {"type": "null"}], "nullable": True}
        return node

    def _accepts(self, keyword: str, value: Any) -> bool:
        is_well_formed = isinstance(value, _KINDS.get(keyword, object))
        if keyword in self._dialect.refused or not is_well_formed:
            return False
        if keyword == "pattern":
            return _is_portable(value)
        if keyword == "enum" and self._dialect.is_openapi:
            return bool(value) and all(isinstance(each, str) and each for each in value)
        if keyword == "enum" or keyword in _SCHEMA_LISTS:
            return bool(value)
        return not self._dialect.is_openapi or keyword in _KINDS or keyword in ("type", "default", "nullable")

    def _key(self, name: str) -> str:
        """Return the name under which a property is sent. An alias is unlike any other key of the schema."""
        if self._is_key(name):
            return name
        if name not in self.aliases:
            self._taken = self._taken or set(_keys(self._root))
            letters = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
            stem = re.sub(r"\W+", "_", letters).strip("_")
            alias = stem = (stem if stem[:1].isalpha() else f"arg{stem}")[: _MAX_KEY - 8]
            number = len(self.aliases)
            while alias in self._taken:
                alias = f"{stem}_{(number := number + 1)}"
            self._taken.add(alias)
            self.aliases[name] = alias
        return self.aliases[name]


def _is_portable(pattern: str) -> bool:
    """Return whether a pattern is free of what some providers' regular expressions lack, such as lookarounds."""
    if re.search(r"\(\?[^:]|\\[1-9pPk]", pattern):
        return False
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _described(node: Json, unsent: Json) -> Json:
    if not unsent:
        return node
    said = ", ".join(f"{keyword}: {_text(value)}" for keyword, value in unsent.items())
    return node | {"description": f"{node.get('description') or ''} ({said})".lstrip()}


def _alternatives(schemas: list[Any], root: Json) -> Iterator[Json]:
    """Yield these schemas and, once each, all that they refer to or are a union of."""
    pending, seen = schemas[::-1], set()
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending += [each for keyword in _UNIONS for each in _listed(node.get(keyword))][::-1]
            pending += [node.get("then"), node.get("else"), _resolve(node.get("$ref"), root)]


def _resolve(pointer: object, root: Json) -> object:
    """Return what a reference points to, or None if that is not in this schema."""
    if not (isinstance(pointer, str) and (pointer == "#" or pointer.startswith("#/"))):
        return None
    node: object = root
    for step in unquote(pointer).split("/")[1:]:
        children = {str(at): each for at, each in enumerate(node)} if isinstance(node, list) else _mapping(node)
        node = children.get(step.replace("~1", "/").replace("~0", "~"))
    return node


def _keys(root: Json) -> Iterator[str]:
    pending: list[object] = [root]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield from _mapping(node.get("properties"))
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _mapping(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _without(node: Json, *keywords: str) -> Json:
    return {keyword: value for keyword, value in node.items() if keyword not in keywords}


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
