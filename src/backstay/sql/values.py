"""Converts values to and from the database. A stored value is JSON, and holds exactly what the database held.

No driver's or SQLAlchemy's types come between. PostgreSQL writes each value as text and reads that text back. SQLite's
integers and texts are JSON's, and its reals and blobs are tagged, so that 1, 1.0, '1' and x'31' stay apart.
"""

import datetime
import enum
import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from backstay.core.errors import ToolError

Row: TypeAlias = dict[str, Any]
MAX_SHOWN = 20_000
_NUMBERS = ("smallint", "integer", "bigint", "real", "double precision")
_BOOLEANS = {"true": 1, "false": 0, "1": 1, "0": 0}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_TIME = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?")
# By declared type: what the column takes, the form of its text, and a function that raises on an impossible one.
_FORMS: dict[str, tuple[str, str, Callable[[str], object]]] = {
    "bool|boolean": ("true or false", "[01]", str),
    "(tiny|small|big)?int|integer": ("a whole number", r"[+-]?\d+(\.0*)?", str),
    "real|float|double|numeric|decimal": ("a number", r"[+-]?[\d.]+([eE][+-]?\d+)?", float),
    "date": ("a date, such as 2024-12-31", r"\d{4}-\d\d-\d\d", datetime.date.fromisoformat),
    "time": ("a time, such as 23:59:00", r"\d\d:.*", datetime.time.fromisoformat),
    "datetime|timestamp": ("a time, such as 2024-12-31 23:59:00", _TIME.pattern, datetime.datetime.fromisoformat),
    "jsonb?": ("JSON, as a string", "(?s).*", json.loads),
}


@dataclass(frozen=True)
class Column:
    """A column's definition.

    It is `computed` if the database derives it from other columns, and `filled` if it gets a value when an insert gives
    none.
    """

    name: str
    type: str
    nullable: bool
    computed: bool
    filled: bool
    postgres: bool
    choices: list[str] | None
    default: str | None = None

    def is_distinctive(self, stored: Any) -> bool:
        """Return whether this value sets a row apart, as null and the column's default do not."""
        default = (self.default or "").partition("::")[0].strip("()'\"").lower()
        value = restored(stored)
        if value is None or self.default is None:
            return value is not None
        try:
            return float(value) != float(_BOOLEANS.get(default, default))
        except ValueError:
            return str(value).lower() != default

    def _is_declared_as(self, types: str) -> bool:
        """Return whether this is a SQLite column whose declared type matches a pattern."""
        return not self.postgres and bool(re.match(rf"({types})\b", self.type, re.IGNORECASE))

    def is_time(self, value: Any) -> bool:
        """Return whether a value is a time for a SQLite column, which keeps it as text in one of many spellings."""
        return self._is_declared_as("datetime|timestamp") and isinstance(value, str) and bool(_TIME.fullmatch(value))

    def checked(self, value: Any) -> Any:
        """Return a value that a model writes, or raise `ToolError` if it does not fit the declared type.

        SQLite would take anything, and the host would then fail to read the row.
        """
        given = self.bound(value)
        for types, (wanted, form, parse) in _FORMS.items():
            is_timestamp = isinstance(given, int | float) and ("date" in types or "time" in types)
            if given is None or is_timestamp or not self._is_declared_as(types):
                continue
            try:
                text = str(int(given) if isinstance(given, bool) else given)
                parse(text)
                if not re.fullmatch(form, text, re.ASCII):
                    raise ValueError(text)
            except (ValueError, RecursionError):
                raise ToolError(f"Nothing was changed: {self.name} takes {wanted}.") from None
        return value.replace("T", " ") if self.is_time(value) else value

    def bound(self, value: Any) -> Any:
        """Return the statement parameter for a value from a model or from the host."""
        kind = self.type.lower()
        if value is None:
            return None
        if isinstance(value, enum.Enum):  # SQLAlchemy stores its name, unless it is a string or a number itself.
            value = value.value if isinstance(value, str | int) else value.name
        if isinstance(value, Mapping) or (isinstance(value, list) and not kind.endswith("[]")):
            return json.dumps(value)
        if self.postgres:  # Text is sent without a type, so the column's own type reads it.
            if isinstance(value, float) and value.is_integer() and kind in _NUMBERS[:3]:
                value = int(value)
            return json.dumps(value) if isinstance(value, int | float) else value
        match value:
            case str() if "blob" in kind and value.startswith("\\x"):
                try:
                    return bytes.fromhex(value[2:])
                except ValueError:
                    raise ToolError(f"{self.name} takes bytes: \\x and then two hex digits for each.") from None
            case str() if self._is_declared_as("bool|boolean") and value.lower() in _BOOLEANS:
                return _BOOLEANS[value.lower()]
            case str() if kind == "char(32)" and _UUID.fullmatch(value):  # SQLAlchemy and Django store a UUID so.
                return value.replace("-", "").lower()
            case int() if not -(2**63) <= value < 2**63:
                raise ToolError(f"The number for {self.name} is too large. Give it as a string.")
            case str() | int() | float() | bytes():
                return value
            case datetime.datetime():  # This is the form that SQLAlchemy gives it.
                return value.isoformat(" ", "microseconds")
        return self.bound(str(value))

    def shown(self, stored: Any) -> Any:
        """Return a stored value as a JSON scalar that `bound` accepts. Decimals are text, so no digit is lost."""
        value = restored(stored)
        if self.postgres and value is not None and self.type in (*_NUMBERS, "boolean"):
            value = json.loads(value)
        if isinstance(value, float) and not math.isfinite(value):
            return json.dumps(value)
        return f"\\x{value.hex()}" if isinstance(value, bytes) else value


def stored(fetched: Any) -> Any:
    """Return the stored form of a value that the driver fetched."""
    if isinstance(fetched, float):
        return {"real": fetched.hex()}
    return {"blob": fetched.hex()} if isinstance(fetched, bytes) else fetched


def restored(value: Any) -> Any:
    """Return the driver's value for a stored one."""
    if isinstance(value, dict):
        return float.fromhex(value["real"]) if "real" in value else bytes.fromhex(value["blob"])
    return value


def shortened(value: Any) -> Any:
    if isinstance(value, str) and len(value) > MAX_SHOWN:
        return f"{value[:MAX_SHOWN]}[{len(value) - MAX_SHOWN:,} more characters left out]"
    return value
