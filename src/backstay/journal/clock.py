"""The time that is stored, or compared with what is stored: the database's, while this process has one open.

Every machine then agrees on when a deadline passes, whatever its own clock says.
"""

import time

_offset: float | None = None
_openings: set[str] = set()


def now() -> float:
    offset = _offset
    return time.time() if offset is None else time.monotonic() + offset


def follow(owner: str, theirs: float, asked: float) -> None:
    """The database said `theirs` at some moment since `asked`, a monotonic time. Move no more than that proves."""
    global _offset
    _openings.add(owner)
    ours, answered = now(), time.monotonic()
    _offset = min(max(ours - answered, theirs - answered), theirs - asked)


def unfollow(owner: str) -> None:
    global _offset
    _openings.discard(owner)
    if not _openings:
        _offset = None
