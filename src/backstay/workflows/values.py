"""Turns the stored result of a call back into a value of the type that its tool or agent declares."""

import ast
import collections.abc
import contextlib
import functools
import inspect
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import pydantic
import pydantic_core

from backstay.core.deferred import Deferred
from backstay.core.errors import DefinitionError
from backstay.core.messages import Content, Text, text_of
from backstay.core.results import STRING
from backstay.core.signature import Shape, resolved_hints
from backstay.core.tool import Tool
from backstay.engine.inputs import MAX_TEXT
from backstay.loop.call_endings import CONFIRMED

_MASKED = '"**********"'  # what pydantic writes for a SecretStr
_LAZY = (collections.abc.Iterator, collections.abc.Iterable, collections.abc.AsyncIterator, collections.abc.Generator)


def json_of(value: object) -> str:
    """Return a value as JSON to store. Raise `ValueError` if it is too large, or would not be read back as it is."""
    text = pydantic_core.to_json(value, by_alias=True, round_trip=True).decode()
    if len(text) > MAX_TEXT:
        raise ValueError(f"its JSON has {len(text):,} characters, and the limit is {MAX_TEXT:,}")
    _refuse_secrets(value, text)
    return text


def _refuse_secrets(value: object, text: str) -> None:
    if _MASKED in text and "Secret" in repr(value):
        raise ValueError("it is stored, so it cannot hold a secret (provide that to the tool as a resource)")


def return_type(function: Callable[..., Any], label: str) -> Any:
    """Return the type that a function is annotated to return, or `Any`."""
    hint = inspect.signature(function).return_annotation
    return Any if hint is inspect.Signature.empty else resolved_hints(function, {"return": hint}, label)["return"]


def result_shape(tool: Tool) -> Shape:
    """Return the shape of a tool's result. A type that pydantic does not know is given as plain JSON."""
    label = f"The result of tool {tool.name!r}"
    kind = _as_stored(return_type(tool.function.call, label))
    with contextlib.suppress(DefinitionError, pydantic.PydanticUserError):
        return Shape(kind, label)
    return Shape(Any, label)


def _as_stored(hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, map(_as_stored, arguments))
    if origin in (Deferred, collections.abc.Awaitable):
        return _as_stored(arguments[0]) if arguments else Any
    return list[arguments[0]] if origin in _LAZY and arguments else hint  # type: ignore[valid-type]


def value_of(parts: tuple[Content, ...], shape: Shape) -> Any:
    """Return the value of a tool's result. Raise `ValueError` if it does not have this shape.

    It is None if all that is known is that the call happened.
    """
    if not all(isinstance(part, Text) for part in parts):
        values = [part.text if isinstance(part, Text) else part for part in parts]
        return values[0] if len(values) == 1 else values
    text = text_of(parts)
    is_string = any(isinstance(part, Text) and part.extra == STRING for part in parts)
    if not is_string and text.endswith(CONFIRMED):
        return None
    value = _parsed(text, shape, is_string=is_string)
    _refuse_secrets(value, text)
    if isinstance(value, bytes) and not is_string and text.startswith(("b'", 'b"')):
        with contextlib.suppress(SyntaxError):  # Bytes that are not UTF-8 have no JSON, and are stored as their repr.
            return ast.literal_eval(text)
    return value


def _parsed(text: str, shape: Shape, *, is_string: bool) -> Any:
    # Only a tool's own return value is marked, so a stand-in's may be either.
    as_string, as_json = pydantic_core.to_json(text), text or "null"
    try:
        return shape.parse(as_string if is_string else as_json)
    except ValueError as error:
        with contextlib.suppress(ValueError):
            if is_string or not _is_json(as_json):
                return shape.parse(as_json if is_string else as_string)
        raise error from None


def _is_json(text: str) -> bool:
    try:
        pydantic_core.from_json(text)
    except ValueError:
        return False
    return True
