"""Adds entries to threads from outside their drivers, as a prompt, a decision or a cancellation does."""

import time
from collections.abc import Callable, Collection
from typing import TypeVar

from backstay.engine.feeds import Feeds
from backstay.engine.transitions import JournalWrite
from backstay.journal import threads
from backstay.journal.store import Connection, Store
from backstay.loop.draft import load
from backstay.loop.state import State

T = TypeVar("T")
_RECENT_THREADS = 256
_RECENT_SECONDS = 2


class JournalWriter:
    """Makes the writes that do not come from a driver, and caches the states of the latest threads."""

    def __init__(self, store: Store, feeds: Feeds) -> None:
        self._store = store
        self._feeds = feeds
        self._recent: dict[str, tuple[State, float]] = {}

    async def change(
        self,
        thread: str | None,
        work: Callable[[JournalWrite], T],
        *,
        durable: bool = True,
        locks: Collection[str] = (),
    ) -> T:
        """Run `work` in one write, tell this process's listeners, and return its result.

        `thread` is folded beforehand, to keep the write short, and is locked with `locks`. With neither, the write runs
        alone.
        """

        def preload(db: Connection) -> dict[str, State]:
            return {record.id: load(db, record)} if thread and (record := threads.find(db, thread)) else {}

        def write(db: Connection) -> tuple[T, JournalWrite]:
            change = JournalWrite(db, dict(states))
            return work(change), change

        if thread and thread in self._recent:
            states = {thread: self._recent[thread][0]}
        else:
            states = await self._store.read(preload) if thread else {}
        # A subagent's start reads its parent's thread, which would else be folded anew for each of its subagents.
        states |= {name: self._recent[name][0] for name in locks if name in self._recent}
        named = [thread, *locks] if thread else locks or None
        result, change = await self._store.write(write, durable=durable, locks=named)
        for state in change.states.values():
            self.remember(state)
        for touched, head in change.touched.items():
            self._feeds.announce(touched, head)
        return result

    def remember(self, state: State) -> None:
        """Keep a thread's state for a moment, so that what comes next on it need not fold it all again."""
        self._recent.pop(state.thread, None)
        self._recent[state.thread] = (state, time.monotonic())
        self.forget_stale()

    def forget_stale(self) -> None:
        """Drop the cached states that are too old, or too many."""
        while self._recent:
            thread, (_, at) = next(iter(self._recent.items()))
            if len(self._recent) <= _RECENT_THREADS and time.monotonic() - at < _RECENT_SECONDS:
                return
            del self._recent[thread]
