"""Reads JSON as models and their servers write it, wherever it can mean only one thing.

Repair libraries also close what was left open and drop what they cannot read, which would run a call that the model
never made. So each accepted slip is named here, and the standard parser reads the result.
"""

import json
import re
from typing import Any

import msgspec

_FENCED = re.compile(r"(?s)```(?:json|python)?(.*)```")
_TOKEN = re.compile(
    r"""(?sx) "(?:[^"\\]++|\\.)*+"? | '(?P<quoted>(?:[^'\\]++|\\.)*+)(?P<closed>')?
    | (?<![\w.])(?P<word>[^\W\d]\w*+)(?P<colon>\s*+:)? | (?<![,\[{\s])\s*+(?P<comma>,)(?=\s*+[\]}])"""
)
_PYTHON = {"True": "true", "False": "false", "None": "null"}
# What a server's parser leaves behind a call: a brace too many, an empty string, or the template's closing marks.
_LEFTOVER = re.compile(r'(?:\s|\}|""|</[\w:]++>|<\|\w++\|>)*+')
# What a gateway may send in place of the arguments, before it has them.
_BLANK_START = re.compile(r'(?:\ufeff|""|null)\s*+(?=\{)')
_ESCAPED = re.compile(r'\{(?:\s|\\[nt])*+\\"')  # The inside of a JSON string that holds an object.
_QUOTES = {"\\'": "'", '"': '\\"'}
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and any(found[key] != value for key, value in pairs):
        raise ValueError("A key has two values")
    return found


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


DECODER = json.JSONDecoder(strict=False, parse_float=msgspec.Raw, parse_constant=_refuse, object_pairs_hook=_object)
"""Allows line breaks in strings. A number with a fraction or an exponent is read as `Raw`, to keep its digits."""


def read(text: str) -> tuple[Any, bool]:
    """Return the one value that the text can mean, and whether the text was valid JSON. Raise ValueError if none."""
    try:
        _check_syntax(text)
    except msgspec.DecodeError:
        return _read_loosely(text.strip()), False
    return DECODER.decode(text), True


def write(value: object) -> str:
    """Return the JSON of a value that `read` gave, with its numbers as they were written."""
    return msgspec.json.encode(value).decode()


def _read_loosely(text: str) -> Any:
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1].strip()
    if blank := _BLANK_START.match(text):
        text = text[blank.end() :]
    if _ESCAPED.match(text):
        text = DECODER.decode(f'"{text}"')
    if text.startswith("{{") and text.endswith("}}"):  # A format string's doubled braces.
        text = text[1:-1]
    text = _TOKEN.sub(_as_json, text)
    value, end = DECODER.raw_decode(text)
    # A gateway may send `{}` beside the arguments, or send them once in pieces and once whole.
    while (end := _end_of_leftovers(text, end)) < len(text):
        more, end = DECODER.raw_decode(text, end)
        if not (isinstance(value, dict) and isinstance(more, dict)) or (value and more and value != more):
            raise ValueError("There are two values")
        value = value or more
    return value


def _end_of_leftovers(text: str, start: int) -> int:
    found = _LEFTOVER.match(text, start)
    return found.end() if found else start


def _as_json(token: re.Match[str]) -> str:
    """Return a token of Python or JavaScript as JSON: a string in single quotes, a bare key, or a last comma."""
    if token["closed"]:
        return '"' + re.sub(r'(?s)\\.|"', lambda found: _QUOTES.get(found[0], found[0]), token["quoted"]) + '"'
    if word := token["word"]:
        return f'"{word}":' if token["colon"] else _PYTHON.get(word, word)
    return "" if token["comma"] else token[0]
