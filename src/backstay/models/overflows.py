"""Recognises an error which says that a prompt does not fit the model's window, however a server words it."""

import re
from collections.abc import Sequence

# Codes and phrases that mean an overflow, whatever else the error says.
_STATED = (
    r"context_length_exceeded|exceeds? (the )?(model's )?(available |maximum )?context|prompt (is )?too long"
    r"|number of tokens allowed|maximum (context|prompt|model) length|exceed_context_size|too_many_prompt_tokens"
    r"|reduce the length of the messages|too large for model with|greater than the context length"
    r"|exceeded model token limit|context window exceeds limit|request_too_large|context_?window_?exceeded"
    r"|context (\w+ )?is full|out of context|tokens_limit_reached|exceeds? max\w* (message|input|prompt) tokens"
    r"|max_tokens must be at least 1, got -"  # vLLM has subtracted the prompt from the window.
    r"|(上下文|输入|prompt).{0,20}(超过|超出|超长|过长)|(超过|超出).{0,20}(上下文|最大长度)"
)
_INPUT = r"(input|prompt|sequence|message|conversation|history)s?`?"
_INPUT_SIZE = (
    r"context[ _-]?(length|window|size|limit|overflow)|\bn_ctx|max(imum)?[ _](model|seq\w*)[ _]len"
    rf"|{_INPUT}[ _](length|tokens?|size)|token (count|limit)"
    rf"|\b{_INPUT}(?!\w)[^.]{{0,40}}(too (long|large|big)|\d tokens|max\w* (length|tokens))"
    r"|too many (\w+ )?tokens|(number of|total) tokens|tokens in (the |your )?(prompt|input|messages)"
    r"|request (body )?(is |has |needs |contains |too large.{0,80}?)\d[\d,]* tokens"
)
_TOO_MUCH = (
    r"exceed|too (long|large|big|many)|(longer|larger|greater|more|less) than|overflow|\bonly \d|not enough|surpass"
    r"|(should|must) (be|have) (\[|<|at most|within|between|under)|(not|n't) fit|(over|above|beyond) the"
    r"|context \w+ (\w+ )?reached|limit (is|of)|max(imum)?( size)?( is|:)"
)
_OTHER_LIMIT = (
    r"tools[.\[]|string_above_max_length|quota|hourly|daily|weekly|monthly|(this|per) (hour|day|week|month)"
    r"|please wait|free (tier|plan|trial)|^(?!.*tokens).*image"
    r"|^(?!.*(input|prompt|messages)).*(max_\w*tokens|image|(output|completion) token (limit|count))"
)
_SMALLEST_SIZE = 256


def is_stated(words: str) -> bool:
    """Return whether an error has a code or a phrase that can only mean an overflow."""
    return _has(_STATED, words)


def is_implied(words: str, numbers: Sequence[int]) -> bool:
    """Return whether an error is about the size of the input, and either calls it too much or gives two sizes."""
    sizes = {number for number in numbers if number >= _SMALLEST_SIZE}
    is_too_much = _has(_TOO_MUCH, words) or len(sizes) > 1
    return is_too_much and _has(_INPUT_SIZE, words) and not _has(_OTHER_LIMIT, words)


def _has(pattern: str, words: str) -> bool:
    return bool(re.search(pattern, words, re.I))
