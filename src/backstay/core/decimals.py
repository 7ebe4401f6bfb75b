"""Keeps the digits of a JSON number that is meant for a `Decimal`.

Pydantic reads a number through a float, and a string digit for digit. So such numbers are put in quotes first.
"""

from decimal import Decimal
from functools import cached_property
from typing import Any

import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from backstay.core import loose_json
from backstay.core.schema_places import SchemaPlace


class _Marked(GenerateJsonSchema):
    """Gives a decimal a type of its own. Its usual schema is also that of `float | str`."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "decimal"}


class Decimals:
    """The places of a type that hold a `Decimal`."""

    def __init__(self, adapter: pydantic.TypeAdapter[Any]) -> None:
        self._adapter = adapter

    @cached_property
    def _root(self) -> SchemaPlace:
        schema = self._adapter.json_schema(schema_generator=_Marked)
        return SchemaPlace([schema], schema)

    def quoted(self, text: str, *, only_inexact: bool = False) -> str:
        """Return the JSON with those numbers in quotes. `only_inexact` leaves those whose value a float keeps."""
        try:
            value, is_valid = loose_json.read(text)
            quoted = _quoted(value, self._root, only_inexact)
            return loose_json.write(quoted) if is_valid and quoted != value else text
        except (ValueError, ArithmeticError, RecursionError):
            return text  # Validation says what is wrong with it.


def _quoted(value: Any, place: SchemaPlace, only_inexact: bool) -> Any:
    if isinstance(value, dict):
        return {key: _quoted(item, place.field(key), only_inexact) for key, item in value.items()}
    if isinstance(value, list):
        return [_quoted(item, place.item(index), only_inexact) for index, item in enumerate(value)]
    if isinstance(value, msgspec.Raw) and "decimal" in place.kinds and not place.kinds & {"string", "number"}:
        digits = bytes(value).decode()
        if not only_inexact or Decimal(digits) != Decimal(repr(float(digits))):
            return digits
    return value
