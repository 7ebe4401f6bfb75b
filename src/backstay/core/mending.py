"""Mends a call's arguments where they are wrong but can mean only one thing.

A value that its schema allows is never changed, and nothing is ever added. Whatever is left in doubt stays as it came,
so that validation tells the model about it.
"""

import re
from decimal import Decimal
from typing import Any

import msgspec

from backstay.core import loose_json
from backstay.core.endpoint import ToolSpec
from backstay.core.schema_places import SchemaPlace, kind_of

_MAX_ENCODINGS = 3
_MAX_DIGITS = 100
_ENVELOPES = ("arguments", "args", "parameters", "properties", "input", "kwargs")
_PLACEHOLDERS = ("", "null", "NULL", "None", "nil", "<nil>", "undefined")  # A plain "none" may be a choice.
_ONE_ITEM = re.compile(r"""[^\s,;|\[\]{}'"]+""")  # Text that cannot be a list in any spelling.


class Mender:
    """Mends the calls of one tool."""

    def __init__(self, spec: ToolSpec) -> None:
        self.spec = spec
        self._root = SchemaPlace([spec.schema], spec.schema)

    def mend(self, text: str) -> str:
        """Return the arguments, mended. If they need no mending, or cannot be mended, return the same text."""
        try:
            given, is_valid = loose_json.read(text)
            arguments = self._unwrapped(given)
            if not isinstance(arguments, dict):
                return text
            mended = _mended(arguments, self._root)
            return text if is_valid and _is_same(mended, given) else loose_json.write(mended)
        except (ValueError, ArithmeticError, RecursionError):
            return text

    def _unwrapped(self, value: Any) -> Any:
        """Return the arguments from inside further encodings, a list of one, or a copy of the call around them."""
        for _ in range(_MAX_ENCODINGS):
            if value is None or value in ("", []):
                return {}
            if isinstance(value, str):
                value = loose_json.read(value)[0]
            elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
                value = value[0]
            elif isinstance(value, dict) and (key := self._envelope(value)):
                value = value[key]
            else:
                break
        return {} if self._stands_for_no_arguments(value) else value

    def _stands_for_no_arguments(self, value: object) -> bool:
        """Return whether the value is like `{"": ""}`, for a tool that takes nothing."""
        if not isinstance(value, dict) or value.keys() != {""} or value[""]:
            return False
        return not self.spec.schema.get("properties") and self._refuses_other_keys(value)

    def _envelope(self, value: dict[str, Any]) -> str | None:
        if value.keys() & self._root.fields or not self._refuses_other_keys(value):
            return None
        keys = [key for key in value if not (key == "name" and value[key] == self.spec.name)]
        return keys[0] if len(keys) == 1 and keys[0] in _ENVELOPES and isinstance(value[keys[0]], dict | str) else None

    def _refuses_other_keys(self, value: dict[str, Any]) -> bool:
        return self.spec.schema.get("additionalProperties") is False or not self._root.required <= value.keys()


def _is_same(mended: object, given: object) -> bool:
    """Compare as JSON, since Python takes True for 1."""
    return loose_json.write(mended) == loose_json.write(given)


def _mended(value: Any, place: SchemaPlace) -> Any:
    if kind_of(value) not in place.kinds:
        value = _converted(value, place)
    elif isinstance(value, str) and "null" in place.kinds and _is_null(value) and not place.takes_text(value):
        return None
    elif isinstance(value, str) and not place.takes_text(value):
        return _as_choice(value, place)
    if isinstance(value, list):
        return [_mended(item, place.item(index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        fields = {key: _mended(item, place.field(key)) for key, item in value.items()}
        return {key: item for key, item in fields.items() if not _is_left_out(key, item, place)}
    return value


def _as_choice(text: str, place: SchemaPlace) -> str:
    """Return a choice without the quotes or the space that a template's parser left around it."""
    bare = text.strip()
    if len(bare) > 2 and bare[0] == bare[-1] == '"':
        bare = bare[1:-1]
    return bare if place.takes_text(bare) else text


def _is_null(text: str) -> bool:
    return text.strip().lower() in ("null", "none")


def _is_left_out(key: str, value: object, owner: SchemaPlace) -> bool:
    """Return whether the value of an optional field only stands for having none."""
    if key not in owner.fields or key in owner.required:
        return False
    if isinstance(value, str):
        return value.strip() in _PLACEHOLDERS and not owner.field(key).takes_text(value)
    return value is None and "null" not in owner.field(key).kinds


def _converted(value: Any, place: SchemaPlace) -> Any:
    """Return a value of a kind that is not allowed as the one allowed value that it spells, or else unchanged."""
    if isinstance(value, str):
        try:
            inner = _decoded(value)
        except ValueError:
            inner = value
        if not isinstance(inner, str) and kind_of(inner := _as_integer(inner, place)) in place.kinds:
            return inner
        if value in _PLACEHOLDERS or _is_null(value) or not _ONE_ITEM.fullmatch(value):
            return value
    elif kind_of(value) in ("integer", "number"):
        readings = [_as_integer(value, place), loose_json.write(value), [value]]
        allowed = [each for each in readings if kind_of(each) in place.kinds]
        if len(allowed) != 1 or not isinstance(allowed[0], list):
            return allowed[0] if len(allowed) == 1 else value
    is_item = value not in (None, {}) and place.kinds - {"null"} == {"array"}
    return [value] if is_item and _is_item(value, place.item(0)) else value


def _decoded(text: str) -> Any:
    """Return the value of JSON text, which may have been encoded more than once. Raise ValueError if it has none."""
    for _ in range(_MAX_ENCODINGS):
        value = loose_json.read(text)[0]
        if not isinstance(value, str):
            return value
        text = value
    return text


def _is_item(value: object, item: SchemaPlace) -> bool:
    if isinstance(value, dict):  # Any other object may be a wrapper around the list, or the list by its indexes.
        return bool(item.fields) and value.keys() <= item.fields
    return kind_of(value) in item.kinds and "array" not in item.kinds


def _as_integer(value: object, place: SchemaPlace) -> object:
    """Return a number such as 5.0 as an integer, where only an integer is allowed."""
    if isinstance(value, msgspec.Raw) and "number" not in place.kinds:
        number = Decimal(bytes(value).decode())
        if number.adjusted() < _MAX_DIGITS and number == number.to_integral_value():
            return int(number)
    return value
