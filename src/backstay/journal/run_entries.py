"""Reads the entries of one run."""

from collections.abc import Iterator

from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection


def entries_of(db: Connection, run: RunRecord) -> Iterator[e.Entry]:
    """Return a run's entries, up to the last one that changed its record."""
    thread = threads.find(db, run.thread)
    return threads.read(db, thread, run.first - 1, run.last - run.first + 1, of_run=run.id) if thread else iter(())
