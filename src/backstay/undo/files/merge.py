"""A three-way merge by lines that changes no byte of them, and gives up where it would have to guess. No I/O."""

import bisect
import collections
import difflib
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from backstay.core.text import Format, format_of
from backstay.sandbox.base import MAX_FILE

# A region with more pairs of lines than this, and no unique line in common, counts as changed throughout.
_MAX_LINE_PAIRS = 40_000
_MIN_SIMILARITY = 0.5
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class Unmergeable(Exception):
    """The versions cannot be merged. The message ends the sentence "It has been changed since, and"."""


class _Hunk(NamedTuple):
    """One edit: `lines` replace those of the base from `start` to `end`.

    Among repeated lines its position is ambiguous, and it may lie anywhere from `low` to `high`.
    """

    start: int
    end: int
    lines: list[str]
    low: int
    high: int


def merged(base: bytes, ours: bytes, theirs: bytes, *, force: bool = False) -> bytes:
    """Return `base` with the edits of both sides. With `force`, ours win on the lines that both have edited."""
    versions = (base, ours, theirs)
    if max(map(len, versions)) > MAX_FILE:
        raise Unmergeable("it is over 16 MiB, too large to merge")
    formats = [form for data in versions if (form := format_of(data))]
    if len(formats) < len(versions):
        raise Unmergeable("it is not text, so the changes cannot be merged")
    wide = any(form.is_wide for form in formats)
    encodings = {form.encoding for form, data in zip(formats, versions, strict=True) if wide or not data.isascii()}
    if len(encodings) > 1 and (wide or not _share_an_encoded_line(versions)):
        raise Unmergeable("its encoding has changed, so the changes cannot be merged")
    plain = Format(encodings.pop() if wide else "latin-1")
    try:
        texts = [
            data[len(f.bom) :].decode(plain.encoding, "surrogatepass")
            for f, data in zip(formats, versions, strict=True)
        ]
    except UnicodeDecodeError:
        raise Unmergeable("it is not text throughout, so the changes cannot be merged") from None
    bom = formats[2].bom if formats[0].bom == formats[1].bom else formats[1].bom
    merge = _force_lines if force else _merge_lines
    return bom + "".join(merge(*map(_LINE.findall, texts))).encode(plain.encoding, "surrogatepass")


def _share_an_encoded_line(versions: tuple[bytes, ...]) -> bool:
    """Return whether some line that is not ASCII has the same bytes in all versions that have such lines.

    That shows that the encoding is unchanged, though an edit can change which code page is guessed.
    """
    lines = [{line for line in data.splitlines() if not line.isascii()} for data in versions if not data.isascii()]
    return bool(set.intersection(*lines))


def _merge_lines(base: list[str], ours: list[str], theirs: list[str]) -> list[str]:
    """Return the lines with both sides' edits, or raise `Unmergeable` if those conflict."""
    if {*base}.isdisjoint(theirs):
        raise Unmergeable("none of its lines is left")
    later = _hunks(base, theirs)
    known = {hunk.start: hunk for hunk in later}
    hunks = [(hunk, 0) for hunk in _hunks(base, ours) if known.get(hunk.start) != hunk] + [(one, 1) for one in later]
    near: list[list[_Hunk]] = [[], []]
    for hunk, side in sorted(hunks, key=lambda pair: pair[0].low):
        near = [[one for one in each if one.high >= hunk.low] for each in near]
        if any(_in_conflict(hunk, one) for one in near[1 - side]):
            raise Unmergeable(f"the changes overlap near line {hunk.start + 1}")
        near[side].append(hunk)
    lines: list[str] = []
    done = 0
    for hunk, _ in sorted(hunks):
        lines += base[done : hunk.start] + hunk.lines
        done = hunk.end
    lines += base[done:]
    if _LINE.findall("".join(lines)) != lines:  # A last line without a line ending is no longer last.
        raise Unmergeable("the changes overlap at its end")
    return lines


def _force_lines(base: list[str], ours: list[str], theirs: list[str]) -> list[str]:
    """Return the lines with all our edits, and with those of theirs that touch other lines."""
    with suppress(Unmergeable):
        return _merge_lines(base, ours, theirs)
    if len(base) != len(theirs) and len(base) > 1 and {*base}.isdisjoint(theirs):  # The file has been replaced.
        return ours
    own = _hunks(base, ours)
    starts = [hunk.start for hunk in own]
    hunks = [(hunk.start, hunk.end, 0, hunk.lines) for hunk in own]
    insertions = {hunk.start: hunk.lines for hunk in own if hunk.start == hunk.end}
    later = [_without(hunk, insertions) for hunk in _hunks(base, theirs)]
    for start, end, lines in (piece for hunk in later for piece in _pieces(base, hunk)):
        after = bisect.bisect_right(starts, end)
        near = [one for one in own[max(0, after - 3) : after] if one.end >= start]
        if not any(start < one.end and one.start < end for one in near):
            if start == end:  # Both sides may have put the same lines back.
                restored = {line for one in near for line in one.lines if line.strip()}
                lines = [line for line in lines if line not in restored]
            hunks.append((start, end, 1, lines))
    merged: list[str] = []
    done = 0
    for start, end, _, lines in sorted(hunks, key=lambda hunk: hunk[:3]):
        merged += base[done:start] + lines
        done = end
    merged += base[done:]
    ending = next((line[len(line.rstrip("\r\n")) :] for line in theirs + base if line[-1] in "\r\n"), "\n")
    return [line if line[-1] in "\r\n" else line + ending for line in merged[:-1]] + merged[-1:]


def _without(hunk: _Hunk, insertions: dict[int, list[str]]) -> _Hunk:
    """Return a hunk without the lines at its edges that the other side inserts there too."""
    lines = hunk.lines
    first, last = insertions.get(hunk.start), insertions.get(hunk.end)
    if first and lines[: len(first)] == first:
        lines = lines[len(first) :]
    if last and lines[-len(last) :] == last:
        lines = lines[: -len(last)]
    return hunk._replace(lines=lines)


def _pieces(base: list[str], hunk: _Hunk) -> Iterator[tuple[int, int, list[str]]]:
    """Split a hunk into the edits of single lines and the insertions among them, so that few are in conflict."""
    old, new = base[hunk.start : hunk.end], hunk.lines
    i = j = 0
    for next_i, next_j in [*_similar_lines(old, new), (len(old), len(new))]:
        for line in range(hunk.start + i, hunk.start + next_i):
            yield line, line + 1, new[j : min(j + 1, next_j)]
            j = min(j + 1, next_j)
        if j < next_j:
            yield hunk.start + next_i, hunk.start + next_i, new[j:next_j]
        if next_i < len(old):
            yield hunk.start + next_i, hunk.start + next_i + 1, [new[next_j]]
        i, j = next_i + 1, next_j + 1


def _similar_lines(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Return pairs of an old line and the new one that it most likely became, in order."""
    if len(old) * len(new) > _MAX_LINE_PAIRS // 10:
        return []
    scores = [
        (difflib.SequenceMatcher(None, one.strip()[:200], other.strip()[:200]).ratio(), -abs(i - j), i, j)
        for i, one in enumerate(old)
        for j, other in enumerate(new)
    ]
    pairs: list[tuple[int, int]] = []
    for score, _, i, j in sorted(scores, reverse=True):
        if score >= _MIN_SIMILARITY and all((i - other_i) * (j - other_j) > 0 for other_i, other_j in pairs):
            pairs.append((i, j))
    return sorted(pairs)


def _in_conflict(one: _Hunk, other: _Hunk) -> bool:
    """Return whether two hunks that touch are in conflict.

    They are if they overlap, if their order is ambiguous, or if they may be one edit made twice.
    """
    overlap = one.low < other.high and other.low < one.high
    return overlap or (one.start == one.end and other.start == other.end) or not {*one.lines}.isdisjoint(other.lines)


def _hunks(base: list[str], new: list[str]) -> list[_Hunk]:
    """Return the edits that lead from `base` to `new`."""
    hunks = []
    i = j = 0
    for next_i, next_j in [*_matches(base, new), (len(base), len(new))]:
        if (i, j) != (next_i, next_j):
            lines, removed = new[j:next_j], base[i:next_i]
            low, high = i, next_i
            if not (lines and removed):  # A pure insertion or deletion can slide along lines that repeat it.
                block = lines or removed
                while low > 0 and base[low - 1] == block[(low - 1 - i) % len(block)]:
                    low -= 1
                while high < len(base) and base[high] == block[(high - next_i) % len(block)]:
                    high += 1
            hunks.append(_Hunk(i, next_i, lines, low, high))
        i, j = next_i + 1, next_j + 1
    return hunks


def _matches(old: list[str], new: list[str]) -> Iterator[tuple[int, int]]:
    """Yield the indexes of the lines that are unchanged, in order.

    Unique lines are matched first, since difflib alone can take hours over a long file.
    """
    i = j = 0
    for end_i, end_j in [*_anchors(old, new), (len(old), len(new))]:
        while i < end_i and j < end_j and old[i] == new[j]:
            yield i, j
            i, j = i + 1, j + 1
        tail = 0
        while tail < min(end_i - i, end_j - j) and old[end_i - tail - 1] == new[end_j - tail - 1]:
            tail += 1
        if 0 < (end_i - tail - i) * (end_j - tail - j) <= _MAX_LINE_PAIRS:
            matcher = difflib.SequenceMatcher(None, old[i : end_i - tail], new[j : end_j - tail], autojunk=False)
            yield from ((i + a + n, j + b + n) for a, b, size in matcher.get_matching_blocks() for n in range(size))
        yield from zip(range(end_i - tail, min(end_i + 1, len(old))), itertools.count(end_j - tail))
        i, j = end_i + 1, end_j + 1


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """Return the longest sequence of lines that occur once in each version and in the same order.

    It is found by patience sorting, and given as pairs of indexes.
    """
    in_old, in_new = collections.Counter(old), collections.Counter(new)
    places = {line: j for j, line in enumerate(new) if in_old[line] == in_new[line] == 1}
    pile_ends: list[int] = []
    pairs, previous = {}, {}
    for i, j in ((i, places[line]) for i, line in enumerate(old) if line in places):
        pile = bisect.bisect_left(pile_ends, j)
        pairs[j] = i
        previous[j] = pile_ends[pile - 1] if pile else -1
        pile_ends[pile : pile + 1] = [j]
    run = []
    j = pile_ends[-1] if pile_ends else -1
    while j >= 0:
        run.append((pairs[j], j))
        j = previous[j]
    return run[::-1]
