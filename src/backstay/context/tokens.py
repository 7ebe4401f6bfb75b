"""A cautious estimate of tokens. The bound that budgets use would waste most of a window."""

import math
import string
from collections.abc import Callable
from typing import TypeAlias

import msgspec

from backstay.core.endpoint import Request
from backstay.core.messages import Call, Document, Image, Message, Opaque

Count: TypeAlias = Callable[[str], int]
IMAGE = 1600
_MESSAGE = 8
_CALL = 16
# No character is estimated at more tokens than this, or at less than a quarter of one.
MOST = 3
# Each class of characters: its mark, their first bytes in UTF-8, and the tokens for one.
_CLASSES = (
    (b"a", string.ascii_lowercase.encode(), 0.28),
    (b" ", b" ", 0.28),
    (b"A", string.ascii_uppercase.encode(), 0.85),
    (b"0", string.digits.encode(), 1.0),
    (b".", bytes([*range(32), 127]) + string.punctuation.encode(), 0.85),
    (b"2", bytes(range(0xC0, 0xE0)), 1.1),  # Cyrillic, Greek, Arabic
    (b"3", bytes([*range(0xE0, 0xEA), 0xEE, 0xEF]), 2.25),  # Chinese, Japanese, Thai
    (b"4", bytes([*range(0xEA, 0xEE), *range(0xF0, 0xF8)]), MOST),  # Korean, emoji
)
_MARK_OF = {byte: mark for mark, firsts, _ in _CLASSES for byte in firsts}
_MARKS = b"".join(_MARK_OF.get(byte, b"-") for byte in range(256))
# A token ends within each of the pairs, which is why hashes, ids and base64 cost more than words do.
_WEIGHTS = {mark: weight for mark, _, weight in _CLASSES} | {b"a0": 1.2, b" 0": 0.8, b"aA": 1.2}


def estimate(text: str) -> int:
    """Return an estimate of the text's tokens, which errs high.

    Previews are cut by it, so a change to it changes the prompts that are rebuilt from older journals.
    """
    marks = text.encode(errors="replace").translate(_MARKS)
    return math.ceil(sum(weight * marks.count(each) for each, weight in _WEIGHTS.items()))


def optimistic(text: str) -> int:
    """Return the tokens that the best tokenizers make of prose. A prompt that is too long even so is not tried."""
    return len(text) // 4


def of_message(message: Message, count: Count = estimate) -> int:
    """Return an estimate of a message's tokens, with its markup."""
    total = _MESSAGE
    for part in message.parts:
        if isinstance(part, Image):
            total += IMAGE
        elif isinstance(part, Document):
            total += count(part.quoted()) + IMAGE * part.pages
        elif isinstance(part, Call):
            total += 2 * _CALL + count(part.name + part.arguments)  # This includes its result's markup.
        else:
            total += count(msgspec.json.encode(part.extra).decode() if isinstance(part, Opaque) else part.text)
    return total


def of_preamble(request: Request, count: Count = estimate) -> dict[str, int]:
    """Return estimates of the tokens of a request's "instructions" and of its "tools"."""
    offered: list[object] = list(request.tools)
    if request.output_schema:
        offered.append(request.output_schema)
    return {
        "instructions": _MESSAGE + count(request.instructions) if request.instructions else 0,
        "tools": count(msgspec.json.encode(offered).decode()) if offered else 0,
    }


def fitting(text: str, tokens: int, count: Count = estimate) -> int:
    """Return how many characters from the start of the text come to at most so many tokens. At least one does."""
    length = min(len(text), max(1, tokens * 8))
    while length > 1 and (size := count(text[:length])) > tokens:
        length = max(1, min(length * tokens // size, length * 19 // 20))
    return length
