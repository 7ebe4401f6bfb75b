"""Tells from a reply's token counts that the server left out part of the prompt. It does no I/O.

No tokenizer is at hand, so each test uses a bound: `least_tokens` is below what any tokenizer makes of a prompt, and
`estimate` is above it.
"""

import re
from collections.abc import Iterator

import msgspec

from backstay.core.endpoint import Reply, Request, Tokens
from backstay.core.errors import ContextOverflow
from backstay.core.messages import Call, Document, Image, Message, Reasoning, Text
from backstay.core.token_estimate import estimate
from backstay.models.wire import Target

# No server has a smaller window. A count below it is a gateway's placeholder, or leaves out what was cached.
SMALLEST_WINDOW = 256
_USUAL_BYTES_A_TOKEN = 6  # A request with fewer needs no closer look, so that an ordinary step costs nothing.
_TEMPLATE = 300  # What a chat template may add to a prompt,
_MARKUP = 24  # and to each part of a message.
_IMAGE = 1600
# A token holds at most one word, and at most a few characters of a script that has no spaces. The pattern is
# slow to compile, so that waits for its first use.
_WORD = r"[\u0e00-\u0eff\u3040-\u9fff]{1,4}|[^\W\u0e00-\u0eff\u3040-\u9fff]{1,32}"
# With these options, the user has asked the provider to shorten the prompt.
_SHORTENING_OPTIONS = ("context_management", "truncation", "transforms", "truncate_prompt_tokens")


def check_count(target: Target, request: Request, reply: Reply, body_size: int) -> None:
    """Raise ContextOverflow if the server counted far fewer tokens than were sent."""
    counted = reply.tokens.input if reply.tokens else 0
    if counted < SMALLEST_WINDOW or body_size < counted * _USUAL_BYTES_A_TOKEN or target.provider.local:
        return
    if any(name.endswith(_SHORTENING_OPTIONS) for name in (*target.model.options, *target.model.via_settings)):
        return
    if is_far_below(request, counted):
        raise ContextOverflow(
            f"{target.origin} read only part of the prompt, as if it had a context length of {counted:,} tokens. "
            f"At least {least_tokens(request):,} were sent. Send less, or give the server a larger window."
        )


def is_far_below(request: Request, counted: int) -> bool:
    """Return whether no tokenizer could have made so few tokens of the request."""
    return counted < least_tokens(request) * 2 // 3


def least_tokens(request: Request) -> int:
    """Return a lower bound on the request's tokens. It leaves out the tools and the reasoning, as a template may."""
    return sum(re.subn(_WORD, "", text)[1] for text in _texts(request))


def likely_tokens(request: Request) -> int:
    """Return the tokens that a good tokenizer makes of the request, if it is prose."""
    return sum(map(len, _texts(request))) // 4


def most_tokens(request: Request) -> int:
    """Return an upper bound on the request's tokens."""
    return _most_of_preamble(request) + sum(map(_most_of_message, request.messages))


def may_have_cut(request: Request, tokens: Tokens, window: int) -> bool:
    """Return whether a server with this window may have left something out.

    Ollama has three ways. It drops the oldest messages until the rest fit, it cuts what is still too long, and it
    forgets the start of the prompt when the reply reaches the end of the window.
    """
    likely = likely_tokens(request)
    if tokens.input + tokens.output > window or (likely > window and tokens.input < likely * 3 // 4):
        return True
    sizes = [_most_of_message(message) for message in request.messages]
    kept = _most_of_preamble(request) + sum(sizes)
    for size in sizes[:-1]:
        kept -= size
        if tokens.input > kept:  # The later messages alone cannot explain the count, so this one was read.
            return False
        if tokens.input + size > window:
            return True
    return False


def _texts(request: Request) -> Iterator[str]:
    yield request.instructions
    for message in request.messages:
        for part in message.parts:
            if isinstance(part, Text) or (isinstance(part, Document) and not part.pdf):
                yield part.text
            elif isinstance(part, Call):
                yield part.arguments


def _most_of_preamble(request: Request) -> int:
    return _TEMPLATE + estimate(request.instructions) + estimate(msgspec.json.encode(request.tools).decode())


def _most_of_message(message: Message) -> int:
    total = _MARKUP * len(message.parts)
    for part in message.parts:
        if isinstance(part, Image):
            total += _IMAGE
        elif isinstance(part, Call):
            total += estimate(part.name + part.arguments)
        elif isinstance(part, Text | Reasoning | Document):
            total += estimate(part.text)
    return total
