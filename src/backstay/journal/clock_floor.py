"""Lets the processes of one store agree on the time after the clock has stepped back.

Those that were running notice the step themselves, and store how far ahead of the calendar they are. One that starts
later reads that, or, if nobody was there to notice, goes on from the newest run's last entry.
"""

from backstay.journal import clock
from backstay.journal.store import Connection, Store

_TOLERANCE = 0.25
_LAST_ENTRY = """SELECT at FROM entries WHERE thread = (
                     SELECT key FROM threads WHERE id = (SELECT thread FROM runs ORDER BY key DESC LIMIT 1)
                 ) ORDER BY position DESC LIMIT 1"""


def is_ahead() -> bool:
    """Return whether this process's time is still ahead of a calendar that has stepped back."""
    return clock.now() > clock.calendar() + _TOLERANCE


async def agree(store: Store) -> None:
    """Take on the latest time that the store knows of, and tell it ours if that is later."""

    def read(db: Connection) -> float | None:
        for (at,) in db.execute(_LAST_ENTRY):
            clock.advance_to(at)
        for (origin,) in db.execute("SELECT origin FROM clock"):
            clock.advance_to(shared := origin + clock.CATCHING_UP_RATE * clock.calendar())
            return float(shared - clock.now())
        return None

    def write(db: Connection) -> None:
        db.execute("DELETE FROM clock")
        if is_ahead():
            db.execute("INSERT INTO clock VALUES (1, ?)", (clock.now() - clock.CATCHING_UP_RATE * clock.calendar(),))

    difference = await store.read(read)
    is_outdated = is_ahead() if difference is None else abs(difference) > _TOLERANCE
    if is_outdated:
        await store.write(write, durable=False)
