"""Says what a JSON schema allows at each place of a value. Where it cannot tell, it says that anything is allowed."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

_MAX_OPTIONS = 256
_KINDS = {str: "string", bool: "boolean", int: "integer", list: "array", dict: "object", type(None): "null"}
_ALL = frozenset([*_KINDS.values(), "number"])


def kind_of(value: object) -> str:
    """Return the JSON type of a value that `loose_json` has read."""
    return _KINDS.get(type(value), "number")


class SchemaPlace:
    """The alternatives that a schema has for one place."""

    def __init__(self, schemas: Iterable[Any], root: dict[str, Any]) -> None:
        self._root = root
        self.options = list(self._flatten(list(schemas)))
        self._inner: dict[str | int | None, SchemaPlace] = {}

    def _flatten(self, pending: list[Any]) -> Iterator[dict[str, Any]]:
        for _ in range(_MAX_OPTIONS):
            if not pending:
                return
            node = pending.pop()
            if not isinstance(node, dict):
                yield {}
            elif "type" in node:
                yield node
            elif isinstance(reference := node.get("$ref"), str):
                pending.append(self._resolve(reference))
            elif isinstance(members := node.get("anyOf") or node.get("oneOf"), list):
                pending += members
            elif isinstance(parts := node.get("allOf"), list) and len(parts) == 1:
                pending += parts
            else:
                yield node
        yield {}

    def _resolve(self, reference: str) -> object:
        start, *steps = reference.split("/")
        node: object = self._root if start == "#" else None
        for step in steps:
            node = node.get(step) if isinstance(node, dict) else None
        return node

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The JSON types that are allowed here."""
        kinds = frozenset(kind for option in self.options for kind in _kinds_of(option)) or _ALL
        return kinds | {"integer"} if "number" in kinds else kinds

    @cached_property
    def fields(self) -> frozenset[str]:
        """The keys that an object here has a field for."""
        return frozenset(key for option in self.options for key in _part(option, "properties", dict))

    @cached_property
    def required(self) -> frozenset[str]:
        """The keys that any of the objects here requires."""
        return frozenset(str(key) for option in self.options for key in _part(option, "required", list))

    def takes_text(self, text: str) -> bool:
        """Return whether this string may be meant as it stands."""
        return any(
            "string" in _kinds_of(option)
            and text in (_part(option, "enum", list) or [option.get("const", text)])
            and option.get("format") not in ("date", "time", "date-time", "duration", "uuid")
            for option in self.options
        )

    def field(self, key: str) -> "SchemaPlace":
        """Return the place of an object's value."""
        known = key if key in self.fields else None
        if known not in self._inner:
            self._inner[known] = SchemaPlace(
                (each for option in self.options for each in _field(option, known)), self._root
            )
        return self._inner[known]

    def item(self, index: int) -> "SchemaPlace":
        """Return the place of an array's item."""
        if (index := min(index, self._longest_prefix)) not in self._inner:
            arrays = [option for option in self.options if "array" in _kinds_of(option)]
            schemas = [(_part(each, "prefixItems", list)[index:] or [each.get("items")])[0] for each in arrays]
            self._inner[index] = SchemaPlace(schemas, self._root)
        return self._inner[index]

    @cached_property
    def _longest_prefix(self) -> int:
        return max((len(_part(option, "prefixItems", list)) for option in self.options), default=0)


def _part(option: dict[str, Any], keyword: str, kind: type) -> Any:
    """Return a keyword's value, or an empty one if it is malformed, as that of a server's tool may be."""
    return value if isinstance(value := option.get(keyword), kind) else kind()


def _kinds_of(option: dict[str, Any]) -> Iterable[str]:
    if "type" in option:
        named = [str(each) for each in _part(option, "type", list) or [option["type"]]]
        return [*named, "null"] if option.get("nullable") else named
    values = [option["const"]] if "const" in option else _part(option, "enum", list)
    return [kind_of(value) for value in values] or _ALL


def _field(option: dict[str, Any], key: str | None) -> list[object]:
    fields = _part(option, "properties", dict)
    if key in fields:
        return [fields[key]]
    if "object" not in _kinds_of(option):
        return []
    if "patternProperties" in option:
        return [{}]
    others = option.get("additionalProperties", not fields)
    return [] if others is False else [others]
