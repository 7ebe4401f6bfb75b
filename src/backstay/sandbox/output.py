"""Checks a command's text and collects its output, within size limits. It does no I/O."""

import codecs
import math
import time

from backstay.sandbox.base import OnOutput
from backstay.sandbox.errors import SandboxError

MAX_COMMAND = 50_000
MAX_OUTPUT = 100 * 2**20  # a command that prints more is stopped
KEPT = 15_000  # bytes of the start, and as many of the end
LIVE_SECONDS = 0.05
# Models write bash, so it is used where there is one. The command is $1.
SHELL = 'if command -v bash >/dev/null; then exec bash -c "$1"; else exec sh -c "$1"; fi'


def check_command(command: str, timeout: float) -> None:
    if not (math.isfinite(timeout) and timeout > 0):
        raise SandboxError("invalid_command", f"The timeout must be a number of seconds above zero, not {timeout}.")
    try:
        size = len(command.encode())
    except UnicodeEncodeError:
        raise SandboxError("invalid_command", "The command is not valid Unicode. Write it again.") from None
    if "\0" in command or size > MAX_COMMAND:
        raise SandboxError(
            "invalid_command", f"The command holds a NUL or is over {MAX_COMMAND:,} bytes. Write a script and run that."
        )


def shortened(head: bytes, tail: bytes, size: int) -> str:
    """Return the start and the end of `size` bytes of output as text, with a note of how much is left out."""
    left_out = size - len(head) - len(tail)
    middle = f"\n[{left_out:,} bytes left out]\n".encode() if left_out > 0 else b""
    return (head + middle + tail).decode(errors="replace").replace("\0", "\ufffd")


class OutputBuffer:
    """Keeps the start and the end, and passes on the latest text at a rate that a reader can take."""

    def __init__(self, on_output: OnOutput | None) -> None:
        self._on_output = on_output
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = self._tail = self._unsent = b""
        self._size = 0
        self._sent = 0.0

    def add(self, data: bytes) -> bool:
        """Add output, and return whether it is still within the limit.

        Call this with no data now and then, to pass on the text that is being held back.
        """
        room = KEPT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-KEPT:]
        self._unsent = (self._unsent + data)[-KEPT:]
        self._size += len(data)
        if time.monotonic() - self._sent >= LIVE_SECONDS:
            self._send()
        return self._size <= MAX_OUTPUT

    def finish(self) -> str:
        self._send()
        return shortened(self._head, self._tail, self._size)

    def _send(self) -> None:
        if self._on_output and (text := self._decoder.decode(self._unsent)):
            self._on_output(text)
            self._sent = time.monotonic()
        self._unsent = b""
