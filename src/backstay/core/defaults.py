"""Pinned defaults: the values that a call's omitted arguments had when the call was first checked.

A default can change with a deployment, and a default factory gives a new value each time. So the values are stored with
the call, as the JSON text of a list of `[path, value]` pairs, and every later reading of its arguments uses them.
They are kept apart from the arguments because a tool can tell an omitted field from a given one.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo

from backstay.core.data_values import unpacked

Path: TypeAlias = tuple[str | int, ...]
Defaults: TypeAlias = dict[Path, Any]


class OmittedField(NamedTuple):
    """A field that took its default. `path` is where the call's JSON would have given it."""

    path: Path
    owner: object
    name: str


def encode_defaults(defaults: Defaults) -> str:
    """Return the stored form of these defaults, which is empty if there are none."""
    return pydantic_core.to_json(list(defaults.items())).decode() if defaults else ""


def decode_defaults(pinned: str) -> Defaults:
    """Return the defaults that `encode_defaults` stored."""
    return {tuple(path): value for path, value in pydantic_core.from_json(pinned or "[]")}


def fill_in(arguments: dict[str, Any], defaults: Defaults) -> dict[str, Any]:
    """Add each default to the arguments, in place, unless they give that value or lack its parent. Return them."""
    for (*parents, name), value in defaults.items():
        parent: Any = arguments
        try:
            for step in parents:
                parent = parent[step]
        except (LookupError, TypeError):
            continue
        if isinstance(parent, dict):
            parent.setdefault(name, value)
    return arguments


def omitted_fields(value: object, given: object, path: Path = ()) -> Iterator[OmittedField]:
    """Yield the fields of a validated value, at any depth, that the JSON it was made from did not give."""
    if isinstance(value, pydantic.RootModel):
        yield from omitted_fields(value.root, given, path)
    elif isinstance(given, list) and isinstance(value, list | tuple):
        for index, (item, given_item) in enumerate(zip(value, given, strict=False)):
            yield from omitted_fields(item, given_item, (*path, index))
    elif isinstance(given, dict) and isinstance(value, Mapping):
        for key, item in value.items():
            json_key = str(plain_value(key))
            yield from omitted_fields(item, given.get(json_key), (*path, json_key))
    elif isinstance(given, dict):
        for name, key in _field_keys(value).items():
            if key in given:
                yield from omitted_fields(getattr(value, name), given[key], (*path, key))
            elif not isinstance(value, pydantic.BaseModel) or name not in value.model_fields_set:
                yield OmittedField((*path, key), value, name)
            elif name in given:
                yield from omitted_fields(getattr(value, name), given[name], (*path, name))


def value_at(value: Any, path: Path) -> Any:
    """Return the part of a validated value that this place in its JSON gave."""
    for step in path:
        while isinstance(value, pydantic.RootModel):
            value = value.root
        if isinstance(step, int):
            value = value[step]
        elif isinstance(value, Mapping):
            value = {str(plain_value(key)): item for key, item in value.items()}[step]
        else:
            names = {key: name for name, key in _field_keys(value).items()}
            value = getattr(value, names.get(step, step))
    return value


def merge_changes(current: Any, restored: Any) -> Any:
    """Return `restored`, but with the parts of `current` that look the same, since JSON cannot carry a secret."""
    if plain_value(current) == plain_value(restored):
        return current
    if type(current) is not type(restored) or not _field_keys(current):
        return restored
    merged = copy.copy(current)
    for name in _field_keys(current):
        object.__setattr__(merged, name, merge_changes(getattr(current, name), getattr(restored, name)))
    return merged


def plain_value(value: object) -> Any:
    """Return a validated value as the JSON that would give it, in a form that is the same in every process."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, pydantic.RootModel):
        return plain_value(value.root)
    if isinstance(value, Mapping):
        return {str(plain_value(key)): plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((plain_value(item) for item in value), key=repr)
    if keys := _field_keys(value):
        return {key: plain_value(getattr(value, name)) for name, key in keys.items()}
    try:
        return pydantic_core.from_json(pydantic_core.to_json(unpacked(value), inf_nan_mode="strings"))
    except ValueError:  # A sentinel, a client or raw bytes has no JSON form.
        return f"<{type(value).__name__}>"


def policy_arguments(parsed: dict[str, Any]) -> dict[str, Any]:
    """Return a call's validated arguments as the JSON values that a policy is asked about."""
    arguments: dict[str, Any] = pydantic_core.to_jsonable_python(parsed, fallback=_as_data, bytes_mode="base64")
    return arguments


def _as_data(value: object) -> object:
    return str(value) if (data := unpacked(value)) is value else data


def _field_keys(value: object) -> dict[str, str]:
    """Return the JSON key of each field of a model or a dataclass, by the field's name."""
    described: Mapping[str, FieldInfo] = getattr(type(value), "__pydantic_fields__", {})
    if isinstance(value, pydantic.BaseModel):
        names = list(described)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
    else:
        return {}
    return {name: json_key(name, described.get(name)) for name in names}


def json_key(name: str, field: FieldInfo | None) -> str:
    """Return the key under which JSON gives a field."""
    alias = field.validation_alias if field else None
    choices = alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias]
    return next((choice for choice in choices if isinstance(choice, str)), name)
