"""Reads the input that is piped to a command."""

import contextlib
import os
import select
import stat
import sys

from backstay import InvalidInput
from backstay.cli.console import note
from backstay.inputs import MAX_TEXT
from backstay.text import text_of


def prompt_from(words: list[str] | None) -> str:
    """Return the words that were typed, followed by any piped input."""
    typed = " ".join(word for word in words or () if word != "-")
    return "\n\n".join(part for part in (typed, _read_piped(needed=not typed)) if part.strip())


def decode(data: bytes, what: str) -> str:
    """Return the bytes as text, or raise an error that calls them `what`."""
    if (text := text_of(data)) is None:
        raise InvalidInput(f"{what} is not text. Save it as UTF-8.")
    return text


def _read_piped(*, needed: bool) -> str:
    """Return the piped input, or "". `needed` means that the prompt has nothing else."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if os.name == "posix" and not select.select([sys.stdin], [], [], 1)[0]:
        if not needed and not stat.S_ISFIFO(os.fstat(0).st_mode):  # A parent process left a socket open.
            return ""
        note("Waiting for piped input. If there is none, run this with </dev/null.", "dim")
    if len(data := sys.stdin.buffer.read(MAX_TEXT + 1)) > MAX_TEXT:
        raise InvalidInput(f"The piped input is over {MAX_TEXT:,} bytes. Save it in a file, and name that instead.")
    if data and sys.stderr.isatty():
        with contextlib.suppress(OSError):  # Questions can still be asked, on the terminal itself.
            os.dup2(os.open("CONIN$" if sys.platform == "win32" else "/dev/tty", os.O_RDWR), 0)
    return decode(data, "The piped input") if data else ""
