"""The stored form of a schedule. It is apart from the service so that a runtime can look for due schedules cheaply."""

from typing import Literal, TypeAlias

from backstay.core.messages import Value
from backstay.journal import entries as e
from backstay.journal.records import Records

# What to do about ticks that were missed: start one run for them all, start none, or start one for each.
Missed: TypeAlias = Literal["once", "skip", "all"]


class ScheduleRecord(Value, frozen=True):
    """A schedule and its state.

    Each run is submitted as `asked`, except that a stored agent runs in the version that is current at the time.
    """

    id: str
    asked: e.Submitted
    prompt: str
    cron: str | None
    at: float | None
    tz: str
    missed: Missed
    due: float | None = None
    paused: bool = False
    last_run: str | None = None
    message: str = ""
    outdated: bool = False  # Its caller has lost roles since it was made.
    thread: str | None = None  # The thread that all its runs go to. It is deleted with that thread.


def lock_name(tenant: str, id: str) -> str:
    """Return the name of a schedule's lock."""
    return f"schedule\n{tenant}\n{id}"


SCHEDULES = Records("schedule", ScheduleRecord, lock=lock_name)
