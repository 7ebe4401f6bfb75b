"""A cautious estimate of tokens. The bound that budgets use would waste most of a window."""

from collections.abc import Callable
from typing import TypeAlias

import msgspec

from backstay.core.endpoint import Request
from backstay.core.messages import Call, Document, Image, Message, Opaque
from backstay.core.token_estimate import MOST as MOST
from backstay.core.token_estimate import estimate as estimate

Count: TypeAlias = Callable[[str], int]
IMAGE = 1600
_MESSAGE = 8
_CALL = 16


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
