"""Recognises a model that makes the same write again and again, with the same result.

A run keeps a short history of its calls and their results. A write is repeated if it has had one result each time since
the run last saw anything new. So a cycle of several calls counts too, while a write whose result changes does not, nor
does one that is followed by a read that finds something new.
"""

import zlib
from typing import NamedTuple, TypeAlias

import msgspec

from backstay.core.messages import Text, ToolResult

MAX_REPEATS = 3
_HISTORY_LENGTH = 64


class CallChecksum(NamedTuple):
    """Checksums of one call that ran: of its tool and arguments, and of its result."""

    call: int
    result: int


History: TypeAlias = tuple[CallChecksum, ...]


def with_call(history: History, arguments: str, result: ToolResult) -> History:
    """Return the history with one more call that has ended."""
    checksum = zlib.crc32(result.outcome.encode())
    for part in result.parts:
        checksum = zlib.crc32(part.text.encode() if isinstance(part, Text) else msgspec.json.encode(part), checksum)
    return (*history[1 - _HISTORY_LENGTH :], CallChecksum(_call_checksum(result.tool, arguments), checksum))


def is_loop(history: History, tool: str, arguments: str) -> bool:
    """Return whether this call has already been made `MAX_REPEATS` times with one result, and nothing new between."""
    if len(history) < MAX_REPEATS:
        return False
    if history.index(history[-1]) == len(history) - 1:  # The last call was new, as it usually is.
        return False
    call = _call_checksum(tool, arguments)
    results = []
    for index in reversed(range(len(history))):
        if history[index].call == call:
            results.append(history[index].result)
        if len(results) == MAX_REPEATS:
            return len(set(results)) == 1
        if history.index(history[index]) == index:  # This call or its result was new to the run.
            break
    return False


def _call_checksum(tool: str, arguments: str) -> int:
    """The spacing and the order of the arguments make no difference."""
    try:
        canonical = msgspec.json.encode(msgspec.json.decode(arguments.strip() or "{}"), order="sorted")
    except (msgspec.DecodeError, RecursionError):
        canonical = arguments.encode()
    return zlib.crc32(canonical, zlib.crc32(tool.encode()))
