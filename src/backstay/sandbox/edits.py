"""Computes the new bytes of a file that is edited or overwritten. It does no I/O."""

import bisect
import difflib
import heapq
import itertools
import re
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from backstay.core.text import Format, format_of
from backstay.sandbox.base import MAX_FILE
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.text import clipped, decoding

MAX_REPLACEMENTS = 100_000
_LISTED_MATCHES = 20
_NEAREST_LINES = 20_000
_DIFF_LINES = 1000


class _Replacement(NamedTuple):
    begin: int
    end: int
    new: str


def edited(data: bytes, old: str, new: str, everywhere: bool) -> tuple[bytes, int]:
    """Return the file with the replacements made, and their number.

    Matching uses LF line ends, but the replacements are made in the original text.
    """
    if (form := format_of(data)) is None:
        raise SandboxError("binary_file", "The file is not text, so it cannot be edited.")
    with decoding():
        text, cut_off = form.decode(data)
    plain, old, new = form.with_lf(text), form.with_lf(old), form.with_lf(new)
    if not old or old == new:
        raise SandboxError("invalid_edit", "`old` is empty or equal to `new`. To make a file, use write_file.")
    if everywhere:
        starts = list(itertools.islice(_starts(plain, old, step=len(old)), MAX_REPLACEMENTS + 1))
    else:
        starts = list(itertools.islice(_starts(plain, old, step=1), _LISTED_MATCHES + 1))
    if not starts:
        raise SandboxError("string_not_found", f"The file does not hold `old`. {_nearest(plain, old)}")
    if len(starts) > 1 and not everywhere:
        lines = ", ".join(str(plain.count("\n", 0, start) + 1) for start in starts[:_LISTED_MATCHES])
        if len(starts) > _LISTED_MATCHES:
            lines += ", …"
        raise SandboxError("string_not_unique", f"`old` is at lines {lines}. Add the text around it, or set `all`.")
    if len(starts) > MAX_REPLACEMENTS or len(plain) + len(starts) * (len(new) - len(old)) > MAX_FILE:
        raise SandboxError("too_large", f"That is over {MAX_REPLACEMENTS:,} replacements or 16 MiB. Use a command.")
    crlfs = array("q", (found.start() - n for n, found in enumerate(re.finditer("\r\n", text))))
    replacements: list[_Replacement] = []
    line_end = -1
    for start in starts:
        begin, end = (place + bisect.bisect_left(crlfs, place) for place in (start, start + len(old)))
        if line_end < begin:
            line_end = found if (found := text.find("\n", begin)) >= 0 else len(text)
        # A file with mixed line ends keeps those of the line that is edited.
        if line_end == len(text):
            newline = form.newline
        elif text.endswith("\r", 0, line_end):
            newline = "\r\n"
        else:
            newline = "\n"
        replacements.append(_Replacement(begin, end, new.replace("\n", newline)))
    try:
        return _replaced(form, data.removesuffix(cut_off), text, replacements) + cut_off, len(starts)
    except UnicodeEncodeError as error:
        raise SandboxError(
            "unencodable",
            f"The file is {form.encoding}, which has no {error.object[error.start]!r}. Use an escape or another "
            "character, or write the whole file again with write_file.",
        ) from None


def _replaced(form: Format, data: bytes, text: str, replacements: list[_Replacement]) -> bytes:
    """Return `data`, which decodes to `text`, with the replacements made and every other byte as it was."""
    pieces: list[str] = []
    done = 0
    for begin, end, new in replacements:
        pieces += [text[done:begin], new]
        done = end
    wanted = "".join([*pieces, text[done:]])
    if form.encode(text) == data:
        return form.encode(wanted)

    # Shift-JIS and Big5 have two codes for some characters, so what is kept is copied, and not encoded again.
    def encoded(piece: str) -> bytes:
        return piece.encode(form.encoding, form.errors)

    result = bytearray(form.bom)
    done = 0
    place = len(form.bom)
    for begin, end, new in replacements:
        match_at = place + len(encoded(text[done:begin]))
        result += data[place:match_at] + encoded(new)
        done, place = end, match_at + len(encoded(text[begin:end]))
    result += data[place:]
    if form.decode(bytes(result)) != (wanted, b""):
        raise SandboxError(
            "unencodable",
            f"The file is {form.encoding}, saved in a way that an edit cannot keep. Change it with a command, or write "
            "the whole file again with write_file.",
        )
    return bytes(result)


def rewritten(before: bytes | None, content: str) -> tuple[bytes, str]:
    """Return the content in the format of the file that it replaces, and a remark if that format cannot hold it."""
    form = (format_of(before) if before else None) or Format()
    if "\r" not in content:
        content = content.replace("\n", form.newline)
    if form.bom:
        content = content.removeprefix("\ufeff")
    try:
        return form.encode(content), ""
    except UnicodeEncodeError:
        return content.encode(errors="replace"), f" It is UTF-8 now, as {form.encoding} cannot hold the text."


def diff(path: str, before: bytes, after: bytes) -> str:
    """Return a unified diff of bounded size, for a person to read."""
    old, new = (_lines(data) for data in (before, after))
    same = next((n for n, (one, other) in enumerate(zip(old, new, strict=False)) if one != other), None)
    skip = max(0, (min(len(old), len(new)) if same is None else same) - 3)
    while min(len(old), len(new)) > skip + 7 and old[-4:] == new[-4:]:
        del old[-1], new[-1]
    end = skip + _DIFF_LINES
    lines = list(difflib.unified_diff(old[skip:end], new[skip:end], path, path, lineterm=""))
    for n, line in enumerate(lines):
        if line.startswith("@@"):
            lines[n] = re.sub(r"(?<=[-+])\d+", lambda number: str(int(number[0]) + skip), line)
    lines = [clipped(line, 2000) for line in lines]
    if max(len(old), len(new)) > end:
        lines.append("[more lines may differ]")
    return "\n".join(lines)


def _lines(data: bytes) -> list[str]:
    if (form := format_of(data)) is None:
        return ["[binary]"]
    with decoding():
        return form.with_lf(form.decode(data)[0]).removesuffix("\n").split("\n") if data else []


def _starts(text: str, wanted: str, step: int) -> Iterator[int]:
    start = text.find(wanted)
    while start >= 0:
        yield start
        start = text.find(wanted, start + step)


def _nearest(text: str, wanted: str) -> str:
    """Return a sentence for the model that shows the part of the text most like `wanted`.

    Shared trigrams pick a few candidates cheaply, and difflib picks the best of those.
    """
    lines = text.split("\n", _NEAREST_LINES)[:_NEAREST_LINES]
    wanted = wanted.strip("\n")
    height = min(wanted.count("\n") + 1, len(lines))
    trigrams = _trigrams(wanted[:20_000])
    sums = [0, *itertools.accumulate(len(trigrams & _trigrams(line.strip()[:200])) for line in lines)]
    places = heapq.nlargest(10, range(len(lines) - height + 1), key=lambda n: sums[n + height] - sums[n])

    def likeness(n: int) -> float:
        return difflib.SequenceMatcher(None, "\n".join(lines[n : n + height])[:600], wanted[:600], False).ratio()

    best = max(places, key=likeness)
    if sums[best + height] == sums[best] and likeness(best) < 0.5:
        return "Nothing in it is close. Read it again."
    shown = "\n".join(clipped(line, 500) for line in lines[best : best + min(height, 40)])
    return f"The nearest match is at line {best + 1}:\n{shown}"


def _trigrams(text: str) -> set[str]:
    return {text[n : n + 3] for n in range(len(text) - 2)}
