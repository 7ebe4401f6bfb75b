"""Lets a tool's parameters have the types of NumPy, pandas, Polars and Arrow, which pydantic does not know.

Each is read as a plain type and then converted. A conversion that would change a value is refused. A library is used
only if its type was named, so it is already imported.
"""

import functools
import operator
import sys
import types
import typing
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Annotated, Any, TypeAlias

import pydantic

_Reading: TypeAlias = tuple[Any, Callable[[Any], Any]]  # The plain type, and what converts a value of it.
_Cell: TypeAlias = pydantic.StrictBool | pydantic.StrictInt | pydantic.StrictFloat | str | None
_Rows: TypeAlias = list[dict[str, _Cell]]


def with_data_types(hint: Any) -> Any:
    """Return an annotation in which pydantic can read these libraries' types, also inside unions and containers."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if reading := _reading(hint):
        plain, convert = reading
        return Annotated[plain, pydantic.AfterValidator(lambda value: convert(value))]  # Pydantic reads its signature.
    if origin is not None and hasattr(origin, "__value__") and _is_numpys(origin):  # `NDArray`, as a `type` statement
        return with_data_types(origin.__value__[arguments])
    if origin is Annotated and any(map(_replaces_reading, arguments[1:])):
        return hint  # Its author has told pydantic how to read it.
    inner = tuple(map(with_data_types, arguments))
    if origin is None or all(map(operator.is_, inner, arguments)):
        return hint
    return functools.reduce(operator.or_, inner) if origin in (typing.Union, types.UnionType) else origin[inner]


def _replaces_reading(mark: object) -> bool:
    return hasattr(mark, "__get_pydantic_core_schema__") and not isinstance(mark, pydantic.AfterValidator)


def _is_numpys(kind: object) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] == "numpy"


def _reading(hint: Any) -> _Reading | None:
    kind = typing.get_origin(hint) or hint
    if not isinstance(kind, type):
        return None
    match kind.__module__.partition(".")[0], kind.__name__:
        case "numpy", "ndarray":
            return _array_reading(hint)
        case "numpy", _:
            return _scalar_reading(kind)
        case "pandas", "DataFrame":
            return _Rows, lambda rows: kind({name: _series(cells) for name, cells in _columns(rows)})
        case "pandas", "Series":
            return list[_Cell] | dict[str, _Cell], _series
        case "pandas", "Timestamp":
            return _time_reading(kind)
        case "pandas", "Timedelta":
            return timedelta, kind
        case "polars", "DataFrame":
            return _Rows, lambda rows: kind({name: _uniform(cells) for name, cells in _columns(rows)})
        case "polars", "Series":
            return list[_Cell], lambda cells: kind(_uniform(cells))
        case "pyarrow", "Table":
            return _Rows, lambda rows: sys.modules["pyarrow"].table({n: _uniform(cells) for n, cells in _columns(rows)})
    return None


def _scalar_reading(kind: Any) -> _Reading | None:
    numpy = sys.modules["numpy"]
    kind = {numpy.integer: numpy.int64, numpy.floating: numpy.float64}.get(kind, kind)
    if kind in (numpy.bool_, numpy.str_):
        return bool if kind is numpy.bool_ else str, kind
    if kind is numpy.datetime64:
        return _time_reading(functools.partial(_without_zone, kind))
    if kind in (numpy.float16, numpy.float32, numpy.float64):
        most = float(numpy.finfo(kind).max)
        return Annotated[float, pydantic.Field(ge=-most, le=most)] if kind is not numpy.float64 else float, kind
    if kind in {numpy.dtype(code).type for code in numpy.typecodes["AllInteger"]}:
        limits = numpy.iinfo(kind)
        # The bounds of 64 bits would tell the model nothing, so NumPy's own error refuses what is beyond them.
        bounds = pydantic.Field(ge=limits.min, le=limits.max) if limits.bits < 64 else pydantic.Field()
        return Annotated[int, bounds], kind
    return None


def _time_reading(convert: Callable[[str], Any]) -> _Reading:
    """Read a time from its text, since a `datetime` would drop its nanoseconds."""

    def read(text: str) -> Any:
        datetime.fromisoformat(text)  # The libraries also take "now", and guess at "01/02/2030".
        return convert(text)

    return Annotated[str, pydantic.Field(description="An ISO 8601 date or time.")], read


def _without_zone(convert: Callable[[str], Any], text: str) -> Any:
    if datetime.fromisoformat(text).tzinfo:
        raise ValueError("give a time with no time zone")
    return convert(text)


def _array_reading(hint: Any) -> _Reading | None:
    numpy = sys.modules["numpy"]
    dtypes = [kind for each in typing.get_args(hint)[1:] for kind in typing.get_args(each)]
    plain: Any = _Cell
    convert = None
    if dtypes and _is_numpys(dtypes[0]) and isinstance(typing.get_origin(dtypes[0]) or dtypes[0], type):
        if reading := _reading(dtypes[0]):
            plain, convert = reading
        elif dtypes[0] not in (numpy.generic, numpy.number):
            return None
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(plain)

    def read(items: list[Any]) -> Any:
        grid = numpy.array(items, dtype=object)
        if any(isinstance(cell, list) for cell in grid.flat):
            raise ValueError("its rows must all have the same length")
        cells = [adapter.validate_python(cell) for cell in grid.flat]
        if convert is None:
            return numpy.array(_uniform(cells)).reshape(grid.shape) if _fits_one_dtype(cells) else grid
        dtype = convert if isinstance(convert, type) else None
        return numpy.array(list(map(convert, cells)), dtype).reshape(grid.shape)

    return list[plain | list[Any]], read


def _fits_one_dtype(cells: list[Any]) -> bool:
    """Return whether NumPy would keep these values. It reads whole numbers beyond 63 bits as floats."""
    return all(cell is not None and (type(cell) is not int or abs(cell) < 2**63) for cell in cells)


def _columns(rows: list[dict[str, Any]]) -> Iterator[tuple[str, list[Any]]]:
    """Yield a table's columns. Rows with different keys are refused, since filling them in could take much memory."""
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError("every row must have the same keys. Give null for a missing cell")
    for name in rows[0] if rows else ():
        yield name, [row[name] for row in rows]


def _uniform(cells: list[Any]) -> list[Any]:
    """Return cells as one type. Whole numbers among fractions become floats, if that keeps their digits."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds == {int, float} and all(float(cell) == cell for cell in cells if type(cell) is int):
        return [None if cell is None else float(cell) for cell in cells]
    if len(kinds) > 1:
        raise ValueError("the values must all be of one type, which holds each of them exactly")
    return cells


def _series(given: list[Any] | dict[str, Any]) -> Any:
    cells, labels = (list(given.values()), list(given)) if isinstance(given, dict) else (given, None)
    kinds = set(map(type, cells))
    dtype: object = None
    if kinds == {int, type(None)}:  # pandas would make floats of them.
        dtype = "Int64"
    elif {int, float} <= kinds and any(type(cell) is int and float(cell) != cell for cell in cells):
        dtype = object
    return sys.modules["pandas"].Series(cells, labels, dtype)
