"""Everything that a command prints. Results go to standard output, and the rest to standard error."""

import dataclasses
import functools
import io
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from backstay import Usage
from backstay.text import printable, redact, redact_value

if TYPE_CHECKING:
    from rich.console import Console


def prepare_streams() -> None:
    """Make sure that any text can be printed. Windows gives a pipe or a file a code page that lacks most letters."""
    encoding = "utf-8" if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def sanitize(text: str) -> str:
    """Return the text with its secrets redacted and its control characters escaped."""
    return printable(redact(text))


def one_line(text: str, max_length: int = 100) -> str:
    """Return the text on one line of limited length. It is redacted first, so a cut leaves no part of a secret."""
    line = " ".join(sanitize(text).split())
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def say(text: str, *, exact: bool = False) -> None:
    """Print a result on standard output, sanitized unless `exact` is set.

    During a command `sys.stdout` leads to standard error, so that an app's own prints stay out of the result.
    """
    print(text if exact else sanitize(text), file=sys.__stdout__, flush=True)


def note(text: str, style: str = "", *, exact: bool = False) -> None:
    """Print a message on standard error, sanitized unless `exact` is set. Only a terminal gets the style."""
    text = text if exact else sanitize(text)
    if sys.stderr.isatty():
        console().out(text, style=style, highlight=False)
    else:
        print(text, file=sys.stderr, flush=True)


@functools.cache
def console() -> "Console":
    """Return the rich console for standard error."""
    from rich.console import Console

    return Console(file=sys.stderr, markup=False, emoji=False, highlight=False)


def say_json(value: Any, *, exact: bool = False) -> None:
    """Print a result as JSON, redacted unless `exact` is set. It is all ASCII, so it holds no control characters."""
    data = to_json_data(value)
    say(json.dumps(data if exact else redact_value(data), indent=2), exact=True)


def to_json_data(value: Any) -> Any:
    """Return a value as dicts, lists and scalars, without the private fields of dataclasses."""
    match value:
        case msgspec.Struct():
            return to_json_data(msgspec.structs.asdict(value))
        case Mapping():
            return {key: to_json_data(item) for key, item in value.items()}
        case list() | tuple():
            return [to_json_data(item) for item in value]
        case datetime():
            return value.isoformat()
        case _ if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
            return {name: to_json_data(getattr(value, name)) for name in names}
    return value


def say_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a result as a table with aligned columns."""
    lines = [list(head), *([one_line(str(cell), 250) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip(), exact=True)


def format_time(moment: datetime) -> str:
    """Return a time in the local zone, to the minute."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def count(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 run" or "2 runs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def format_cost(usage: Usage) -> str:
    """Return the cost in dollars, and say so if some of it has no known price."""
    if usage.usd is None:
        return "unpriced"
    dollars = f"${usage.usd:,.4f}"
    return f"{dollars} and unpriced" if usage.unpriced else dollars


def format_usage(usage: Usage) -> str:
    """Return the steps, the tokens and the cost on one line."""
    tokens = f"{count(usage.input_tokens, 'token')} in, {usage.output_tokens:,} out"
    return f"{count(usage.steps, 'step')}, {tokens}, {format_cost(usage)}"
