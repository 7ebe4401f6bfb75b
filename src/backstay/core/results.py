"""Converts a tool's return value to the content that the model is shown."""

import gc
import inspect
import itertools
import re
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import Any

import pydantic_core

from backstay.core import data_values
from backstay.core.messages import Content, Document, Image, Text, storable, text_of

MAX_RESULT_CHARACTERS = 16_000_000
MAX_LAZY_ITEMS = 1_000_000
STRING = {"string": True}
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=[>;,])")


def content_of(value: object) -> tuple[Content, ...]:
    """Return what the model is shown for a value. It never raises."""
    try:
        return read_result(value)
    except Exception as error:
        return (Text(f"<a {type(value).__name__} that raised {type(error).__name__} when it was read>"),)


def read_result(value: object) -> tuple[Content, ...]:
    """Return what the model is shown for a tool's return value.

    Reading a lazy value runs the rest of the tool, so what that raises is raised here.
    """
    if isinstance(value, Image | Document | Text):
        return (value,)
    if not isinstance(value, str):
        value = collected(value)
    if isinstance(value, list | tuple) and any(isinstance(item, Image | Document | Text) for item in value):
        return tuple(part for item in value for part in read_result(item))
    media: list[Image | Document] = []
    if isinstance(value, str):
        text = value
    elif value is None:
        text = ""
    else:
        text = _as_json(value, media)
    if len(text) > MAX_RESULT_CHARACTERS:
        text = f"{text[:MAX_RESULT_CHARACTERS]}\n[{len(text) - MAX_RESULT_CHARACTERS:,} more characters left out]"
    return (Text(storable(str.__str__(text))), *media)


def read_typed_result(value: object) -> tuple[Content, ...]:
    """Return a result for a workflow, which gets the value back. A string is marked, since it may look like JSON."""
    parts = read_result(value)
    return (Text(text_of(parts), STRING),) if isinstance(value, str) else parts


def collected(value: object) -> object:
    """Return an iterator's items as a list, and any other value as it is."""
    return _items_of(value) if isinstance(value, Iterator) else value


async def collect_async(source: AsyncIterable[object]) -> list[object]:
    """Return an async iterable's items as a list."""
    items = []
    async for item in source:
        items.append(item)
        _check_length(items)
    return items


def _items_of(source: Iterable[object]) -> list[object]:
    items = list(itertools.islice(source, MAX_LAZY_ITEMS + 1))
    _check_length(items)
    return items


def _check_length(items: list[object]) -> None:
    if len(items) > MAX_LAZY_ITEMS:
        raise ValueError(f"The result has more than {MAX_LAZY_ITEMS:,} items. Return fewer, or a page at a time.")


def _as_json(value: object, media: list[Image | Document]) -> str:
    """Return the value as JSON. The images and documents inside it are moved to `media`."""
    read_errors: list[Exception] = []

    def as_data(item: Any) -> object:
        """Convert rows, query sets, views and the like."""
        if isinstance(item, Image | Document):
            media.append(item)
            return f"[attachment {len(media)}]"
        try:
            if (plain := data_values.plain(item)) is not item:
                return data_values.without_pandas_times(plain)
            if hasattr(item, "keys") and hasattr(item, "__getitem__") and callable(item.keys):
                return dict(item)
            if isinstance(item, Iterable):
                return _items_of(item)
            if inspect.isawaitable(item) or isinstance(item, AsyncIterable):
                raise TypeError(f"The result holds a {type(item).__name__} that never ran. Await it in the tool.")
        except Exception as error:
            read_errors.append(error)
            raise
        return _ADDRESS.sub("", str(item))

    try:
        return pydantic_core.to_json(data_values.without_pandas_times(value), fallback=as_data).decode()
    except Exception:
        if not read_errors and _holds_iterator(value):
            raise
    if read_errors:
        raise read_errors[0]
    try:
        return _ADDRESS.sub("", repr(value))
    except Exception:
        return f"<a {type(value).__name__} that cannot be shown>"


def _holds_iterator(value: object) -> bool:
    """Return whether data has an iterator in it, which pydantic reads without asking the fallback."""
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Iterator):
            return True
        is_record = hasattr(type(item), "__dataclass_fields__") or hasattr(type(item), "__pydantic_fields__")
        if id(item) not in seen and (is_record or isinstance(item, dict | list | tuple | set | frozenset)):
            seen.add(id(item))
            pending += gc.get_referents(item)
    return False
