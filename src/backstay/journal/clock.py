"""The time that is stored, or compared with what is stored.

It follows the calendar: the database's clock while this process has a PostgreSQL store open, so that every machine
agrees on when a deadline passes, and otherwise the machine's. While a store is open it does not step back with the
calendar. It goes on a little slower until the calendar has caught up, so every wait still ends about when it should. A
step of more than `LONGEST_STEP` is taken for the correction of a wrong date, and is followed.
"""

import math
import time

CATCHING_UP_RATE = 0.9
LONGEST_STEP = 25 * 3600
# What is due at once is stored as due this much earlier, which keeps its order and which no step can undo.
AT_ONCE = 2**32

_offset: float | None = None
_followers: set[str] = set()
_openings: set[str] = set()
# The time is at least this plus `CATCHING_UP_RATE` times the monotonic clock.
_floor = -math.inf


def calendar() -> float:
    """Return the time as the clock has it, though it may have stepped back."""
    offset = _offset
    return time.time() if offset is None else time.monotonic() + offset


def now() -> float:
    """Return the current time, which does not step back while a store is open."""
    global _floor
    shown = calendar()
    if not _openings:
        return shown
    passed = CATCHING_UP_RATE * time.monotonic()
    least = _floor + passed
    if shown < least <= shown + LONGEST_STEP:
        return least
    _floor = shown - passed
    return shown


def time_at(moment: float) -> float:
    """Return what `now` will say when the calendar shows this moment."""
    current, shown = now(), calendar()
    return moment if current <= shown else max(moment, current + CATCHING_UP_RATE * (moment - shown))


def advance_to(moment: float) -> None:
    """Go on from a time that the store has already seen, if the calendar has stepped back from it."""
    global _floor
    if now() < moment <= calendar() + LONGEST_STEP:
        _floor = moment - CATCHING_UP_RATE * time.monotonic()


def follow(owner: str, database_time: float, asked_at: float) -> None:
    """Follow the database's clock, which showed `database_time` at some moment since the monotonic time `asked_at`.

    Our time moves no further than that proves necessary.
    """
    global _offset, _floor
    is_first = not _followers
    _followers.add(owner)
    ours, answered = calendar(), time.monotonic()
    _offset = min(max(ours - answered, database_time - answered), database_time - asked_at)
    if is_first:  # Switching to another clock does not count as a step.
        _floor = -math.inf


def enter(owner: str) -> None:
    """Note that this owner has opened a store."""
    _openings.add(owner)


def leave(owner: str) -> None:
    """Note that this owner has closed its store."""
    global _offset, _floor
    _openings.discard(owner)
    _followers.discard(owner)
    if not _openings or (_offset is not None and not _followers):
        _floor = -math.inf
    if not _followers:
        _offset = None
