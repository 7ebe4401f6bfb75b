"""Handles a structured answer: builds the schema that the model is given, and validates the JSON that it returns."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec
import pydantic
import pydantic_core

from backstay.core.endpoint import ToolSpec
from backstay.core.signature import Shape
from backstay.core.unions import UnionCheck

SUBMIT = "submit_answer"
MISMATCH = "The answer does not match the schema"
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class _Wrapped(msgspec.Struct, forbid_unknown_fields=True):
    value: msgspec.Raw


class OutputFormat:
    """The format of an agent's structured answer.

    Providers need an object at the root of a schema, so any other type is wrapped as `{"value": ...}`.
    """

    def __init__(self, kind: Any, label: str) -> None:
        self.shape = Shape(kind, label)
        self._unions = UnionCheck(self.shape.adapter.core_schema)
        schema = dict(self.shape.schema)
        self.is_wrapped = schema.get("type") != "object"
        if self.is_wrapped:
            shared = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
            root = {"type": "object", "required": ["value"], "additionalProperties": False}
            schema = {**root, "properties": {"value": schema}, **shared}
        self.submit = ToolSpec(SUBMIT, "Give your final answer. Call this once, alone, when the work is done.", schema)

    def accept(self, text: str) -> str:
        """Validate the model's answer, and return its JSON. Raise ValueError with a message for the model."""
        if fenced := _FENCED.fullmatch(text.strip()):
            text = fenced[1]
        if self.is_wrapped:
            try:
                text = bytes(msgspec.json.decode(text, type=_Wrapped).value).decode()
            except (msgspec.DecodeError, RecursionError) as error:
                if text.lstrip().startswith("{"):
                    raise ValueError(str(error)) from None
        self.shape.parse(text)
        self._unions.check(text)
        return text.strip()

    def dump(self, value: object) -> str:
        """Return the JSON to store for a value. Raise ValueError if it is invalid, or would be read as another type."""
        adapter = self.shape.adapter
        try:
            valid = adapter.validate_python(value)
        except pydantic.ValidationError as error:
            # Pydantic's own message quotes the value, which may be an answer that the caller must not see.
            problems = [f"{'.'.join(map(str, each['loc'])) or 'value'}: {each['type']}" for each in error.errors()[:10]]
            raise ValueError("; ".join(problems)) from None
        if isinstance(value, dict | list):
            self._unions.check(pydantic_core.to_json(value, by_alias=True, serialize_unknown=True).decode())
        text = adapter.dump_json(valid, by_alias=True, round_trip=True).decode()
        _check_same_members(valid, self.shape.parse(text))
        return text


def _check_same_members(given: Any, read: Any) -> None:
    """Raise ValueError if a model or dataclass came back from its JSON as another class, or infinity as None."""
    pairs: Iterable[tuple[Any, Any]] = ()
    if read is None and isinstance(given, float) and math.isinf(given):
        raise ValueError("It holds infinity, which JSON would store as null. Give a finite number, or None")
    if _is_record(given) and _is_record(read):
        if not isinstance(given, type(read)):
            raise ValueError(
                f"Once stored, its {type(given).__name__} would be read as {type(read).__name__}. "
                "Give each member of the union a Literal field that tells them apart."
            )
        names = type(read).model_fields if isinstance(read, pydantic.BaseModel) else read.__dataclass_fields__
        pairs = [(getattr(given, name, None), getattr(read, name, None)) for name in names]
    elif isinstance(given, dict) and isinstance(read, dict):
        pairs = [(given[key], read[key]) for key in read if key in given]
    elif isinstance(given, list | tuple) and isinstance(read, list | tuple):
        pairs = zip(given, read, strict=False)
    for given_part, read_part in pairs:
        _check_same_members(given_part, read_part)


def _is_record(value: object) -> bool:
    return isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value)
