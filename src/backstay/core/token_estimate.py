"""Estimates the tokens of a text without a tokenizer."""

import math
import string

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
