"""Fits a tool's schema to what a provider and its model accept. It does no I/O.

Fitting changes only what the model is shown. A keyword that cannot be sent moves into the description, and a call is
still checked against the tool's own schema.
"""

import json
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from backstay.core.endpoint import ToolSpec
from backstay.models.fitted_tools import Fitted
from backstay.models.schema_dialects import GEMINI_KEYS, Dialect
from backstay.models.schema_parts import (
    KINDS,
    ONE_SCHEMA,
    SCHEMA_LISTS,
    SCHEMA_MAPS,
    UNIONS,
    alternatives,
    as_list,
    as_object,
    resolve,
    without,
)
from backstay.models.wire import Json

MAX_DEPTH = 32
# Past this many subschemas, or characters of definitions, a definition is referred to and not written out again.
MAX_INLINED = 2000
MAX_INLINED_TEXT = 400_000
_MAX_KEY = 64
_MAX_PLAIN_DESCRIPTION = 1000
_MAX_REMEMBERED = 4096

_BOOKKEEPING = {"$schema", "$id", "id", "$anchor", "$defs", "definitions", "discriminator"}
_NOT_AT_THE_TOP = (*UNIONS, "not", "enum", "const", "if", "then", "else")
_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")}
_TYPES |= {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}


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
    fitted = fit(spec, Dialect(keys=GEMINI_KEYS))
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
        self._room_for_text = MAX_INLINED_TEXT
        self._definitions: dict[str, str] = {}  # The references that are kept, each with its name in `$defs`.
        self._unwritten: list[str] = []

    def whole(self) -> Json:
        schema = self._node(self._top(), ("#",), 0)
        definitions = {}
        while self._unwritten:
            pointer = self._unwritten.pop()
            definitions[self._definitions[pointer]] = self._node(resolve(pointer, self._root), (pointer,), 0)
        return schema | {"$defs": definitions} if definitions else schema

    def _top(self) -> Json:
        """Return the root as one object, since providers refuse anything else there."""
        root = self._root
        if isinstance(pointer := root.get("$ref"), str):
            root = as_object(resolve(pointer, root)) | without(root, "$ref")
        properties: Json = {}
        for node in alternatives([root], self._root):
            for name, value in as_object(node.get("properties")).items():
                first = properties.setdefault(name, value)
                if first != value and name not in as_object(root.get("properties")):
                    properties[name] = {"anyOf": [first, value]}
        top = without(root, *_NOT_AT_THE_TOP, "$ref") | {"type": "object", "properties": properties}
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
            elif keyword in SCHEMA_MAPS:
                fitted[keyword] = {name: self._node(each, inside, depth + 1) for name, each in value.items()}
            elif keyword in SCHEMA_LISTS:
                fitted[keyword] = [self._node(each, inside, depth + 1) for each in value]
            elif keyword in ONE_SCHEMA and (isinstance(value, dict) or keyword == "items"):
                fitted[keyword] = self._node(value, inside, depth + 1)
            else:
                fitted[keyword] = value
        if "object" in as_list(fitted.get("type")):
            for name in fitted.get("required", ()):
                fitted.setdefault("properties", {}).setdefault(name, {})
        return _described(fitted, unsent)

    def _property(self, name: str, node: Any, inside: tuple[str, ...], depth: int) -> Json:
        fitted = self._node(node, inside, depth + 1)
        return _described(fitted, {"stands for": name}) if name in self.aliases else fitted

    def _reference(self, node: Json, inside: tuple[str, ...], depth: int) -> Json:
        pointer, beside = node["$ref"], without(node, "$ref")
        if not isinstance(target := resolve(pointer, self._root), dict):
            return self._node(beside, inside, depth)
        if self._dialect.inlines and pointer not in inside and self._room > 0 and self._room_for_text > 0:
            self._room_for_text -= len(_text(target))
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
            kinds = list(dict.fromkeys(_TYPES.get(str(each).lower()) for each in as_list(node.pop("type"))))
            if kinds and all(kinds):
                node = {"type": kinds[0] if len(kinds) == 1 else kinds} | node
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(node.get(exclusive), bool):
                node[exclusive] = node.pop(bound, None) if node[exclusive] else None
        if isinstance(node.get("items"), list):
            node["prefixItems"] = node.pop("items")
        if "array" in as_list(node.get("type")) and not isinstance(node.get("items"), dict):
            prefix = as_list(node.get("prefixItems"))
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
        if self._dialect.is_openapi and {"type": "null"} in as_list(node.get("anyOf")):
            node |= {"anyOf": [each for each in as_list(node["anyOf"]) if each != {"type": "null"}], "nullable": True}
        return node

    def _accepts(self, keyword: str, value: Any) -> bool:
        is_well_formed = isinstance(value, KINDS.get(keyword, object))
        if keyword in self._dialect.refused or not is_well_formed:
            return False
        if keyword == "pattern":
            return _is_portable(value)
        if keyword == "enum" and self._dialect.is_openapi:
            return bool(value) and all(isinstance(each, str) and each for each in value)
        if keyword == "enum" or keyword in SCHEMA_LISTS:
            return bool(value)
        return not self._dialect.is_openapi or keyword in KINDS or keyword in ("type", "default", "nullable")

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


def _keys(root: Json) -> Iterator[str]:
    pending: list[object] = [root]
    while pending:
        if isinstance(node := pending.pop(), dict):
            yield from as_object(node.get("properties"))
            pending += node.values()
        elif isinstance(node, list):
            pending += node


def _text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
