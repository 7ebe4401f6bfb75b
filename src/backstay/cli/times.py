"""Reads the times that users type, and writes ages for them."""

import re
from datetime import UTC, datetime, timedelta

from backstay import InvalidInput

_SECONDS = {"w": 7 * 86400, "d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_time(name: str, text: str | None) -> datetime | None:
    """Return the time in the option `name`: an age such as 2h, or a date or a time, which is local unless it says."""
    if text is None:
        return None
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([wdhms])", text.strip().lower()):
            return datetime.now(UTC) - timedelta(seconds=float(age[1]) * _SECONDS[age[2]])
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError, OSError):
        raise InvalidInput(
            f"{name} takes an age as in 90m, 2h or 7d, or a time as in 2026-01-31 or '2026-01-31 14:00', "
            f"not {text!r:.40}."
        ) from None


def format_age(seconds: float) -> str:
    """Return a duration in whole numbers of the largest unit that fits it twice."""
    unit = next((unit for unit in "dhm" if seconds >= 2 * _SECONDS[unit]), "s")
    return f"{seconds // _SECONDS[unit]:.0f}{unit}"
