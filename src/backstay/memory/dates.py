"""Parses dates as people write them: when an item was said, and which days a query names. No I/O."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta

from backstay.core.errors import InvalidInput

_MONTHS = "january february march april may june july august september october november december"
_NUMBERS = {name[:cut]: n for n, name in enumerate(_MONTHS.split(), 1) for cut in (3, None)} | {"sept": 9}
_DAY = r"([0-9]{1,2})(?:st|nd|rd|th)?\b(?!:)"
_YEAR = r"((?:1[5-9]|2[01])[0-9]{2})(?![0-9])"
_WRITTEN = (
    rf"(?ai)(?:\b{_DAY}\.?[ -](?:of )?)?\b({'|'.join(_NUMBERS)})\b\.?(?: {_DAY})?(?:[, -]{{1,2}}{_YEAR})?"
    rf"|(?<![0-9]){_YEAR}(?:[-/.年]([0-9]{{1,2}})(?:[-/.月]([0-9]{{1,2}}))?)?"
)
_TIME = (
    r"(?ai)([0-9]{1,2})(?::([0-9]{2})(?::([0-9]{2}))?|(?= ?[ap]\.?m\b))"
    r" ?(?:([ap])\.?m\b)? ?(?:([+-][0-9]{2}):?([0-9]{2}))?"
)


def moment(given: object) -> datetime:
    """Return a datetime, date, timestamp or text as a time in UTC, which is assumed where no offset is given."""
    with contextlib.suppress(ValueError, OverflowError, OSError):
        when = _parsed(" ".join(given.split())) if isinstance(given, str) and len(given) <= 200 else given
        if isinstance(when, date):
            when = when if isinstance(when, datetime) else datetime(when.year, when.month, when.day)
            when = when.replace(tzinfo=when.tzinfo or UTC).timestamp()
        if isinstance(when, int | float) and not isinstance(when, bool):
            return datetime.fromtimestamp(when, UTC)
    raise InvalidInput(
        f"{given!r:.80} is not a date. Give at= a datetime, a date, seconds since 1970, or text such as "
        "'2024-05-08 13:56' or '8 May 2024'."
    )


def tags(at: datetime) -> list[str]:
    """Return the index terms for an item's date. In them, 0 stands for any year, month or day."""
    return [f"#{at.year}-0-0", *(f"#{year}-{at.month}-{day}" for year in (at.year, 0) for day in (at.day, 0))]


def query_tags(query: str) -> list[str]:
    """Return the index terms for the dates in a query. A day counts for its month too."""
    return sorted({f"#{year}-{month}-{each}" for year, month, day in _dates_in(query) for each in (day, 0)})


def _dates_in(text: str) -> Iterator[tuple[int, int, int]]:
    """Yield the year, month and day of each date in a text, with 0 for a part that is left out."""
    for found in re.finditer(_WRITTEN, text):
        day_before, name, day_after, year, *numbers = found.groups()
        if not name:
            yield int(numbers[0]), int(numbers[1] or 0), int(numbers[2] or 0)
        # On their own, "may", "march" and "Jan" are more often something else.
        elif (
            day_before
            or day_after
            or year
            or text[: found.start()].lower().endswith(("in ", "during ", "last ", "of "))
        ):
            yield int(year or 0), _NUMBERS[name.lower()], int(day_before or day_after or 0)


def _parsed(text: str) -> datetime:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    year, month, day = next(_dates_in(text), (0, 0, 0))
    when = datetime(year, month, day or 1)
    if time := re.search(_TIME, text):
        hours, minutes, seconds, half_of_day, offset_hours, offset_minutes = time.groups()
        hour = int(hours)
        if half_of_day:
            hour = hour % 12 + (12 if half_of_day in "pP" else 0)
        when = when.replace(hour=hour, minute=int(minutes or 0), second=int(seconds or 0))
        if offset_hours:
            sign = offset_hours[0]
            when -= timedelta(hours=int(offset_hours), minutes=int(sign + offset_minutes))
    return when
