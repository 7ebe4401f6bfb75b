"""Input that is piped in joins the prompt."""

import contextlib
import os
import select
import stat
import sys

from backstay.cli.console import note
from backstay.core.errors import InvalidInput
from backstay.core.text import text_of
from backstay.engine.inputs import MAX_TEXT


def prompt_from(words: list[str] | None) -> str:
    typed = " ".join(word for word in words or () if word != "-")
    return "\n\n".join(part for part in (typed, _piped(needed=not typed)) if part.strip())


def decoded(data: bytes, what: str) -> str:
    if (text := text_of(data)) is None:
        raise InvalidInput(f"{what} is not text. Save it as UTF-8.")
    return text


def _piped(needed: bool) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if os.name == "posix" and not select.select([sys.stdin], [], [], 1)[0]:
        if not needed and not stat.S_ISFIFO(os.fstat(0).st_mode):  # a socket that a parent process left open
            return ""
        note("Waiting for piped input. If there is none, run this with </dev/null.", "dim")
    if len(data := sys.stdin.buffer.read(MAX_TEXT + 1)) > MAX_TEXT:
        raise InvalidInput(f"The piped input is over {MAX_TEXT:,} bytes. Save it in a file, and name that instead.")
    if data and sys.stderr.isatty():
        with contextlib.suppress(OSError):  # questions can still be asked, on the terminal itself
            os.dup2(os.open("/dev/tty", os.O_RDWR), 0)
    return decoded(data, "The piped input") if data else ""
