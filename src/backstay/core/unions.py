"""Finds JSON that is valid only because a laxer member of a union took what was meant for a stricter one.

Pydantic gives a value to any member that accepts it, and a model ignores keys that it does not declare. So a `Flight`
with a bad date is a valid `NoFlight`. This module walks the JSON beside the type's core schema. At each union it
compares the keys that the accepting member has fields for with those that each rejecting member has fields for.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias

import msgspec
import pydantic_core
from pydantic_core import ErrorDetails, core_schema

Schema: TypeAlias = Mapping[str, Any]
Path: TypeAlias = tuple[str | int, ...]

_MAX_PROBLEMS = 10
_MAX_PATH = 200
_ANY: Schema = {"type": "any"}
_RECORDS = ("model-fields", "typed-dict", "dataclass-args")
# The keys under which a schema holds another that reads the same JSON value.
_INNER = ("schema", "json_schema", "lax_schema", "arguments_schema")


class _Fit(msgspec.Struct):
    """How a type reads a value: which keys fill a field, which are ignored, and which are kept without a field."""

    declared: set[Path] = msgspec.field(default_factory=set)
    dropped: set[Path] = msgspec.field(default_factory=set)
    untyped: set[Path] = msgspec.field(default_factory=set)
    problem: str = ""

    def add(self, other: "_Fit") -> None:
        self.declared |= other.declared
        self.dropped |= other.dropped
        self.untyped |= other.untyped
        self.problem = self.problem or other.problem


class UnionCheck:
    """Checks JSON that a type has already accepted. It does no work for a type that has no union of records."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._validators: dict[int, pydantic_core.SchemaValidator] = {}

    def check(self, text: str) -> None:
        """Raise ValueError, with a message for the model, if part of the JSON is an invalid member of a union."""
        if not self._is_needed:
            return
        try:
            problem = _Walk(self).fit(self._schema, pydantic_core.from_json(text), ()).problem
        except RecursionError:
            problem = "JSON: It is nested too deeply"
        if problem:
            raise ValueError(problem)

    @cached_property
    def _is_needed(self) -> bool:
        kinds = [each["type"] for each in _schemas_in(self._schema)]
        return "union" in kinds and any(kind in _RECORDS for kind in kinds)

    @cached_property
    def definitions(self) -> dict[str, Any]:
        """The schemas that others refer to, by their reference."""
        return {each["ref"]: each for each in self._schema.get("definitions", ())}

    def errors(self, member: Any, value: object) -> list[ErrorDetails]:
        """Return the reasons why one member of a union rejects the value."""
        if id(member) not in self._validators:
            whole = core_schema.definitions_schema(member, list(self.definitions.values()))
            self._validators[id(member)] = pydantic_core.SchemaValidator(whole)
        try:
            self._validators[id(member)].validate_json(pydantic_core.to_json(value))
        except pydantic_core.ValidationError as error:
            return error.errors()
        except Exception as error:  # A user's validator may raise anything.
            return [ErrorDetails(type="value_error", loc=(), msg=f"{type(error).__name__}: {error}", input=value)]
        return []


class _Walk:
    """One pass over one JSON document."""

    def __init__(self, check: UnionCheck) -> None:
        self._check = check
        self._unions: dict[tuple[int, Path], _Fit] = {}

    def fit(self, schema: Schema, value: object, path: Path) -> _Fit:
        """Return how the schema reads the value, whether or not it accepts it."""
        schema = self._unwrapped(schema)
        if schema["type"] in ("union", "tagged-union"):
            # Without this cache, a recursive union would be walked once for each combination of its members.
            if (id(schema), path) not in self._unions:
                self._unions[id(schema), path] = self._union(schema, value, path)
            return self._unions[id(schema), path]
        if schema["type"] == "json":  # It reads a string that holds JSON.
            return self.fit(schema.get("schema") or _ANY, _parsed(value), path)
        if isinstance(value, dict):
            return self._object(schema, value, path)
        fit = _Fit()
        if isinstance(value, list):
            for index, item in enumerate(value):
                fit.add(self.fit(_item_schema(schema, index, len(value)), item, (*path, index)))
        return fit

    def _unwrapped(self, schema: Schema) -> Schema:
        """Return the schema that reads the value. A record is given the settings of the class around it."""
        config: Schema = {}
        while True:
            config = schema.get("config", config)
            if schema["type"] in _RECORDS:
                return {**schema, "config": config}
            if schema["type"] == "definition-ref":
                schema = self._check.definitions[schema["schema_ref"]]
            elif schema["type"] == "chain":
                schema = schema["steps"][0]
            elif schema["type"] == "json":
                return schema
            elif inner := next((schema[key] for key in _INNER if isinstance(schema.get(key), dict)), None):
                schema = inner
            else:
                return schema

    def _object(self, schema: Schema, value: dict[str, Any], path: Path) -> _Fit:
        fit, fields = _Fit(), _fields(schema)
        extra = schema.get("extra_behavior") or schema.get("config", {}).get("extra_fields_behavior")
        keeps_others = schema["type"] not in _RECORDS or extra == "allow"
        for key, item in value.items():
            place = (*path, key)
            if key in fields:
                fit.declared.add(place)
                fit.add(self.fit(fields[key], item, place))
            elif keeps_others:
                fit.untyped.add(place)
                fit.add(self.fit(schema.get("values_schema") or schema.get("extras_schema") or _ANY, item, place))
            else:
                fit.dropped.add(place)
        return fit

    def _union(self, schema: Schema, value: object, path: Path) -> _Fit:
        members = _members(schema)
        if isinstance(value, str):
            return self._quoted(members, value, path)
        if not isinstance(value, dict | list):
            return _Fit()
        accepting: list[_Fit] = []
        rejecting: list[tuple[_Fit, list[ErrorDetails]]] = []
        for member in members:
            fit = self.fit(member, value, path)
            if errors := self._check.errors(member, value):
                rejecting.append((fit, errors))
            else:
                accepting.append(fit)
        if not accepting:  # An outer member is being tried, or a validator changes the value before it gets here.
            nearest = max((fit for fit, _ in rejecting), key=_closeness)
            return _Fit(nearest.declared, nearest.dropped, nearest.untyped)
        chosen = accepting[0] if schema.get("mode") == "left_to_right" else max(accepting, key=_closeness)
        if schema["type"] == "union":
            for rival, errors in sorted(rejecting, key=lambda pair: _closeness(pair[0]), reverse=True):
                if _was_meant(rival, errors, chosen, path):
                    return _Fit(chosen.declared, chosen.dropped, chosen.untyped, _describe(errors, chosen, path))
        return chosen

    def _quoted(self, members: list[Schema], text: str, path: Path) -> _Fit:
        """Find a record that was written inside a string, where a member such as `str` takes it unchecked."""
        if (value := _parsed(text)) is None:
            return _Fit()
        for member in members:
            fit = _Walk(self._check).fit(member, value, path)
            if fit.declared and not fit.dropped:
                return _Fit(problem=f"{_name(path)}: Give this as JSON, not as a string that holds JSON")
        return _Fit()


def _parsed(value: object) -> object:
    """Return the JSON object or array that a string holds, or None."""
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return None
    try:
        return pydantic_core.from_json(value)
    except ValueError:
        return None


def _was_meant(rival: _Fit, errors: list[ErrorDetails], chosen: _Fit, path: Path) -> bool:
    """Return whether the value was meant for a member that rejects it, rather than for the one that accepts it."""
    wrong_tags = {(*path, *error["loc"]) for error in errors if error["type"] in ("literal_error", "enum")}
    if tags := wrong_tags & chosen.declared:
        # What lies deeper than the tag says nothing: the member that it names may keep a plain dict there.
        depth = min(map(len, tags))
        if _count_to(depth, rival.declared) <= _count_to(depth, chosen.declared):
            return False
    if rival.declared & chosen.dropped:
        return True
    if chosen.dropped and (rival.declared or rival.dropped) and len(rival.declared) >= len(chosen.declared):
        return True
    if not rival.declared & chosen.untyped:
        return False
    missing = [str(error["loc"][-1]) for error in errors if error["type"] == "missing" and error["loc"]]
    return not missing or not rival.dropped or _has_misspelt_key(rival, missing)


def _has_misspelt_key(fit: _Fit, missing: list[str]) -> bool:
    import difflib

    ignored = [str(path[-1])[:_MAX_PATH] for path in fit.dropped]
    return any(difflib.get_close_matches(name, ignored, n=1) for name in missing[:_MAX_PROBLEMS])


def _count_to(depth: int, paths: set[Path]) -> int:
    return sum(len(path) <= depth for path in paths)


def _closeness(fit: _Fit) -> tuple[int, int]:
    return len(fit.declared), -len(fit.dropped)


def _describe(errors: list[ErrorDetails], chosen: _Fit, path: Path) -> str:
    problems = [f"{_name((*path, *error['loc']))}: {error['msg']}" for error in errors[:_MAX_PROBLEMS]]
    if not chosen.dropped:
        return "; ".join(problems)
    extra = ", ".join(sorted(map(_name, chosen.dropped))[:_MAX_PROBLEMS])
    return f"{'; '.join(problems)}. If you meant another of the alternatives, leave out {extra}"


def _name(path: Path) -> str:
    return ".".join(map(str, path))[:_MAX_PATH] or "JSON"


def _members(schema: Schema) -> list[Schema]:
    choices = schema["choices"].values() if schema["type"] == "tagged-union" else schema["choices"]
    return [choice[0] if isinstance(choice, tuple) else choice for choice in choices]


def _fields(schema: Schema) -> dict[str, Schema]:
    """Return the schema for each key that fills a field of a record."""
    declared = schema.get("fields", {})
    if isinstance(declared, list):
        declared = {each["name"]: each for each in declared}
    fields: dict[str, Schema] = {}
    for name, each in declared.items():
        alias = each.get("validation_alias", name)
        steps = [alias] if isinstance(alias, str) else alias
        routes = steps if isinstance(steps[0], list) else [steps]
        fields.setdefault(name, each["schema"])
        for route in routes:
            fields[route[0]] = each["schema"] if len(route) == 1 else _ANY
    return fields


def _item_schema(schema: Schema, index: int, length: int) -> Schema:
    items = schema.get("items_schema") or schema.get("fields") or schema.get("arguments_schema") or _ANY
    if not isinstance(items, list):
        return items if "items_schema" in schema else _ANY
    repeated = schema.get("variadic_item_index")
    if repeated is not None and index > repeated:
        index = max(repeated, len(items) - (length - index))
    item: Schema = items[index] if index < len(items) else _ANY
    return item if "type" in item else item["schema"]


def _schemas_in(value: object) -> Iterator[Schema]:
    if isinstance(value, dict):
        is_schema = isinstance(value.get("type"), str)
        if is_schema:
            yield value
        for key, item in value.items():
            if not (is_schema and key in ("default", "metadata", "serialization")):
                yield from _schemas_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _schemas_in(item)
