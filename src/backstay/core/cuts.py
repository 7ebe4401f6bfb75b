"""Keeps a value that was cut in two from a provider, since no request hook can recognise a part of one.

Whatever shortens a text leaves a note at the cut. Once the hooks have seen the text, what stands beside each note is
dropped. That makes a new cut, but through text that the hooks saw whole.
"""

import re

# The longest value whose parts are sure to be dropped.
MARGIN = 100
# A note's start is not matched, because a hook may have masked its number. This is how long that start may be.
_NOTE_START = 20
_NOTE_END = re.compile(r"(?:(more|earlier) )?(?:characters|bytes) left out(?: \.\.\.)?\]")
_DROPPED = "[... text left out ...]"


def start_of(text: str, limit: int) -> str:
    """Return the first `limit` characters of a text, with a note if there are more."""
    return text if len(text) <= limit else f"{text[:limit]}[{len(text) - limit:,} more characters left out]"


def part_of(text: str, start: int, limit: int) -> str:
    """Return `limit` characters of a text from `start` on, with a note at each cut."""
    note = f"[{start:,} earlier characters left out]" if start else ""
    return note + start_of(text[start:], limit)


def with_margins(pieces: list[str]) -> list[str]:
    """Return each piece of a text with enough of its neighbours that `without_cut_edges` leaves the piece itself."""
    extended = []
    for index, piece in enumerate(pieces):
        before, after = " ".join(pieces[:index]), " ".join(pieces[index + 1 :])
        if len(before) > MARGIN:
            before = f"[{len(before) - MARGIN:,} earlier characters left out]{before[-MARGIN:]}"
        extended.append(f"{before} {piece} {start_of(after, MARGIN + _NOTE_START)}".strip())
    return extended


def without_cut_edges(text: str) -> str:
    """Return a text without the characters beside each cut. Doing it again changes nothing."""
    kept, position = [], 0
    for note in _NOTE_END.finditer(text) if "left out" in text else ():
        start = max(position, note.start() - _NOTE_START)
        if note[1] == "earlier":
            start = max(start, text.rfind("[", start, note.start()))
        else:
            start = max(position, start - MARGIN)
        kept += [text[position:start], _DROPPED]
        position = max(position, note.end() if note[1] == "more" else note.end() + MARGIN)
    return "".join([*kept, text[position:]])
