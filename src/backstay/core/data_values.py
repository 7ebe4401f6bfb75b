"""Converts the values of NumPy, pandas, Polars, Arrow, attrs and msgspec to plain data, without importing them.

Their `str` would turn numbers into text, round them, and leave out the middle of a table.
"""

import math
import sys
from collections.abc import Iterable
from typing import Any

import msgspec

MAX_CELLS = 1_000_000
# The tables and arrays of these libraries give their content by one of the methods below.
_LIBRARIES = ("polars", "pyarrow", "torch", "jax", "jaxlib", "cupy")
_CONVERTERS = ("to_dicts", "to_pylist", "as_py", "to_list", "tolist")


def plain(value: Any) -> object:
    """Return the value as plainer data, whose parts may need converting in turn. Return itself if it is not known."""
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _from_numpy(value, numpy)
    if (pandas := sys.modules.get("pandas")) and (converted := _from_pandas(value, pandas)) is not value:
        return converted
    kind: Any = type(value)
    if kind.__module__.partition(".")[0] in _LIBRARIES:
        name = next((name for name in _CONVERTERS if hasattr(kind, name)), None)
        _check_size(getattr(value, "shape", ()))
        return getattr(value, name)() if name else value
    if kind.__str__ is not object.__str__ or isinstance(value, Iterable):  # Its author has chosen how it is shown.
        return value
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if (fields := getattr(kind, "__attrs_attrs__", None)) is not None:
        # A field that is kept out of the repr may be a secret.
        return {field.name: getattr(value, field.name) for field in fields if field.repr is True}
    return value


def unpacked(value: Any) -> Any:
    """Return plain containers with each array and table in them as lists, so that they can be compared and judged."""
    if isinstance(value, dict):
        return {key: unpacked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [unpacked(item) for item in value]
    if type(value).__module__.partition(".")[0] not in ("numpy", "pandas", *_LIBRARIES):
        return value
    data = without_pandas_times(plain(value))
    return value if data is value else unpacked(data)


def without_pandas_times(value: Any) -> Any:
    """Return plain containers with pandas' times as text. They pass for the standard ones, which hold fewer digits."""
    if (pandas := sys.modules.get("pandas")) is None:
        return value
    if isinstance(value, dict):
        return {key: without_pandas_times(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_pandas_times(item) for item in value]
    if value is pandas.NaT:
        return None
    return value.isoformat() if isinstance(value, pandas.Timestamp | pandas.Timedelta) else value


def _from_numpy(value: Any, numpy: Any) -> object:
    kind = value.dtype.kind
    if value is numpy.ma.masked:
        return None
    if isinstance(value, numpy.ndarray):
        _check_size(value.shape)
        if kind in "biuU" or value.dtype == numpy.float64:
            return value.tolist()
        return list(value.A if isinstance(value, numpy.matrix) else value) if value.ndim else value[()]
    if value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if kind in "mM":
        return None if numpy.isnat(value) else str(value)
    if kind == "c" or (kind == "f" and value.itemsize > 8):
        return str(value)
    return float(str(value)) if kind == "f" else value.item()  # `item` would give a float32 digits that it never had.


def _from_pandas(value: Any, pandas: Any) -> object:
    if value is pandas.NA:
        return None
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        _check_size(value.shape)
        return _cells(value, pandas)
    if not isinstance(value, pandas.Series | pandas.DataFrame):
        return value
    _check_size(value.shape)
    index = value.index  # A range may hold years, or the numbers of the rows that a filter left.
    has_labels = index.name is not None or not (
        isinstance(index, pandas.RangeIndex) and index.equals(pandas.RangeIndex(len(index)))
    )
    if isinstance(value, pandas.Series):
        cells = _cells(value.array, pandas)
        if not has_labels:
            return cells
        labels = list(map(_label, index))
        pairs = zip(labels, cells, strict=True)
        return dict(pairs) if len(set(labels)) == len(labels) else list(pairs)
    frame = value.reset_index(allow_duplicates=True) if has_labels else value
    names = list(map(_label, frame.columns))
    rows = list(zip(*(_cells(column.array, pandas) for _, column in frame.items()), strict=True))
    if not rows or len(set(names)) < len(names):
        return {"columns": names, "rows": rows}
    return [dict(zip(names, row, strict=True)) for row in rows]


def _cells(column: Iterable[object], pandas: Any) -> list[object]:
    return [None if pandas.isna(cell) is True else cell for cell in column]


def _label(label: object) -> str:
    return ", ".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _check_size(shape: Iterable[int]) -> None:
    if math.prod(shape) > MAX_CELLS:
        raise ValueError(f"The result has more than {MAX_CELLS:,} values. Return fewer, or a summary.")
