"""Works out when a schedule is due. It does no I/O."""

from collections.abc import Iterator
from datetime import datetime, tzinfo

from backstay.core.errors import InvalidInput
from backstay.schedules.records import Missed

# A tick that is fired later than this many seconds has been missed.
LATE = 60
MAX_MADE_UP = 100
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def checked(cron: str, tz: tzinfo, now: float, *, seconds: bool) -> str:
    """Check a cron expression and return it in its plain form. With `seconds`, it may start with a sixth field."""
    from cronsim import CronSimError

    cron = " ".join(_NICKNAMES.get(cron.strip().lower(), cron).split())
    try:
        if len(cron) > 200 or len(cron.split()) not in ((5, 6) if seconds else (5,)):
            raise CronSimError("it needs five fields")
        next(after(cron, tz, now))
    except (CronSimError, StopIteration, ValueError) as error:
        raise InvalidInput(
            f"{cron!r:.80} is no cron expression: {str(error).lower() or 'it never comes due'}. "
            "Give minute, hour, day, month and weekday, as in '0 9 * * MON-FRI'."
        ) from None
    return cron


def after(cron: str, tz: tzinfo, moment: float) -> Iterator[float]:
    """Yield the times of an expression's ticks after a moment."""
    from cronsim import CronSim

    times = (each.timestamp() for each in CronSim(cron, datetime.fromtimestamp(moment, tz)))
    # When the clocks go back, the library goes through the repeated hour from its start.
    return (time for time in times if time > moment)


def runs_owed(cron: str | None, tz: tzinfo, due: float, now: float, missed: Missed) -> int:
    """Return how many runs to start for the ticks from `due` to `now`."""
    on_time = _count(cron, tz, due, max(due, now - LATE), now)
    if missed == "all":
        return max(on_time, _count(cron, tz, due, due, now))
    return on_time or int(missed == "once")


def _count(cron: str | None, tz: tzinfo, due: float, start: float, end: float) -> int:
    count = int(due >= start)
    for tick in after(cron, tz, start) if cron else ():
        if tick > end or count == MAX_MADE_UP:
            break
        count += 1
    return count
