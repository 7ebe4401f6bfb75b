"""Reads a long range of a thread's entries in short reads, so that other requests get their turn in between.

Entries are only ever appended, so the slices up to a given head add up to one consistent state.
"""

import functools
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from backstay.engine.access import no_thread
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord

T = TypeVar("T")
SLICE = 256


async def read_thread(store: Store, thread: ThreadRecord, work: Callable[[Connection], T]) -> T:
    """Run one read and return its result. Raise `NotFound` if the thread has been deleted since it was found."""

    def read(db: Connection) -> T:
        found = threads.find(db, thread.id)
        if found is None or found.key != thread.key:
            raise no_thread(thread.id)
        return work(db)

    return await store.read(read)


async def slices(
    store: Store,
    thread: ThreadRecord,
    after: int,
    work: Callable[[Connection, list[e.Entry]], T],
    *,
    of_run: str | None = None,
) -> AsyncIterator[T]:
    """Yield what `work` makes of each slice of the entries after that position. It is called within the read."""

    def read(db: Connection, start: int) -> T:
        return work(db, list(threads.read(db, thread, start, SLICE, of_run=of_run)))

    for start in range(after, thread.head, SLICE):
        yield await read_thread(store, thread, functools.partial(read, start=start))


def span_of(thread: ThreadRecord, run: RunRecord) -> ThreadRecord:
    """Return the thread as of the run's last entry."""
    return thread._replace(head=min(thread.head, run.bound or thread.head))


def unchanged(db: Connection, entries: list[e.Entry]) -> list[e.Entry]:
    """Return the entries. It is the `work` of a reader that wants the entries themselves."""
    return entries
