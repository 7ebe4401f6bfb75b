"""All that a command prints. Results go to standard output, and everything else to standard error."""

import dataclasses
import functools
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from backstay.core.redact import printable, redact, redact_value
from backstay.engine.usage import Usage

if TYPE_CHECKING:
    from rich.console import Console


def safe(text: str) -> str:
    return printable(redact(text))


def brief(text: str, most: int = 100) -> str:
    """One line, redacted before it is cut."""
    line = " ".join(safe(text).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def say(text: str, *, exact: bool = False) -> None:
    """`sys.stdout` leads to standard error during a command, so that an app's own prints stay out of the result."""
    print(text if exact else safe(text), file=sys.__stdout__, flush=True)


def note(text: str, style: str = "", *, exact: bool = False) -> None:
    text = text if exact else safe(text)
    if sys.stderr.isatty():
        console().out(text, style=style, highlight=False)
    else:
        print(text, file=sys.stderr, flush=True)


@functools.cache
def console() -> "Console":
    from rich.console import Console

    return Console(file=sys.stderr, markup=False, emoji=False, highlight=False)


def say_json(value: Any, *, exact: bool = False) -> None:
    """It is all ASCII, so it holds no control characters either."""
    say(json.dumps(plain(value) if exact else redact_value(plain(value)), indent=2), exact=True)


def plain(value: Any) -> Any:
    match value:
        case msgspec.Struct():
            return plain(msgspec.structs.asdict(value))
        case Mapping():
            return {key: plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case datetime():
            return value.isoformat()
        case _ if dataclasses.is_dataclass(value):
            return plain({f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.name[0] != "_"})
    return value


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(head), *([brief(str(cell), 250) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(map(str.ljust, line, widths)).rstrip(), exact=True)


def when(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def cost(usage: Usage) -> str:
    return "unpriced" if usage.usd is None else f"${usage.usd:,.4f}" + " and unpriced" * bool(usage.unpriced)


def spent(usage: Usage) -> str:
    tokens = f"{count(usage.input_tokens, 'token')} in, {usage.output_tokens:,} out"
    return f"{count(usage.steps, 'step')}, {tokens}, {cost(usage)}"
