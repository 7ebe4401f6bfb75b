"""Folds a thread from the middle, for a reader that needs only its later messages.

A request to the model is a point at which little is open: its run has read every message, no call awaits a result, and
`ModelRequested.length` says how many messages came before. So a fold can begin there with an almost empty state. The
runs that were paused at that moment are loaded at once, and those that were queued when one of their entries is met. A
request has no length if an ended run had left messages unread, or if it is older than that field.
"""

from collections.abc import AsyncIterator

from msgspec.structs import replace

from backstay.engine import visibility
from backstay.engine.slices import slices
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.hook_coverage import is_internal
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord
from backstay.loop.state import RunState, State


def is_request(entry: e.Entry) -> bool:
    """Return whether the entry is a request to the model for a step, and not an auxiliary one."""
    return isinstance(entry.body, e.ModelRequested) and not entry.body.auxiliary


def length_at(entry: e.Entry) -> int:
    """Return how many messages the conversation has at a request, or 0 if a fold cannot begin at this entry."""
    return entry.body.length if isinstance(entry.body, e.ModelRequested) else 0


class PartialFold:
    """A fold of the entries after `state.head`. Unless it is `exact`, an internal run's replies are marked withheld."""

    def __init__(self, store: Store, thread: ThreadRecord, state: State, *, exact: bool = False) -> None:
        self.state = state
        self._store = store
        self._thread = thread
        self._exact = exact
        self.internal_runs: set[str] = set()
        self._start = state.head
        self._met = {""}

    def begin_at(self, db: Connection, request: e.Entry) -> None:
        """Make the state what it was just after a request, but with none of the messages so far."""
        record = runs.find(db, request.run)
        assert record
        self._note_internal(db, record)
        self.state.offset = length_at(request)
        self.apply(next(threads.read(db, self._thread, record.first - 1, 1)))
        self.apply(e.Entry(request.position, request.at, request.run, e.Started(screened=record.screened or ())))
        self.apply(request)
        self._start = request.position
        self._met.add(request.run)
        assert isinstance(request.body, e.ModelRequested)
        for run in request.body.paused:
            self.state.runs[run] = self._paused_run(db, run)
        self.state.paused = request.body.paused
        self._met.update(request.body.paused)

    def _paused_run(self, db: Connection, id: str) -> RunState:
        """Return a run that was paused at the start. It is folded apart, as its messages came before that."""
        record = runs.find(db, id)
        assert record
        self._note_internal(db, record)
        apart = State(self._thread.id, self._thread.key)
        for entry in threads.read(db, self._thread._replace(head=self._start), of_run=id):
            if not isinstance(entry.body, e.MessageCarriedOver):  # That one takes up what another run left.
                apart.apply(self._as_seen(entry))
        return replace(apart.runs[id], is_set_aside=True)

    def apply(self, entry: e.Entry) -> None:
        """Fold one entry into the state."""
        self.state.apply(self._as_seen(entry))

    def _as_seen(self, entry: e.Entry) -> e.Entry:
        return visibility.as_internal(entry) if entry.run in self.internal_runs else entry

    async def entries(self) -> AsyncIterator[e.Entry]:
        """Yield each entry, which the reader is to `apply` before it takes the next."""
        async for earlier, entries in slices(self._store, self._thread, self._start, self._with_queued):
            if earlier:
                for entry in earlier:
                    self.apply(entry)
                self.state.runs = dict(sorted(self.state.runs.items(), key=lambda item: item[1].first))
            self._met.update(entry.run for entry in entries)
            for entry in entries:
                yield entry

    def _with_queued(self, db: Connection, entries: list[e.Entry]) -> tuple[list[e.Entry], list[e.Entry]]:
        """Return the entries from before the start of the runs that these are the first to mention, and then these."""
        earlier: list[e.Entry] = []
        for run in {entry.run for entry in entries} - self._met:
            if (record := runs.find(db, run)) is None:
                continue
            self._note_internal(db, record)
            if record.first <= self._start and (record.status in runs.UNFINISHED or record.last > self._start):
                earlier += threads.read(db, self._thread._replace(head=self._start), of_run=run)
        return earlier, entries

    def _note_internal(self, db: Connection, record: runs.RunRecord) -> None:
        if not self._exact and is_internal(db, record):
            self.internal_runs.add(record.id)
