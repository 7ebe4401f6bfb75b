"""What the parts of one opened runtime share: the store, the threads' feeds, and the background tasks."""

import asyncio
import concurrent.futures
import contextvars
import functools
import time
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from backstay.context.transcript import Transcript
from backstay.core.errors import RuntimeUnavailable
from backstay.core.log import log
from backstay.engine.settings import Settings
from backstay.engine.transitions import JournalWrite
from backstay.guard.meter import Turns
from backstay.journal import location, previews, threads
from backstay.journal.store import Connection, Store
from backstay.loop.draft import load
from backstay.loop.feed import Feed, FeedLevel
from backstay.loop.invocation import describe
from backstay.loop.state import State
from backstay.memory.backend import MemoryBackend
from backstay.memory.tools import MemoryAccess
from backstay.models import Endpoints
from backstay.undo.files import FileHistory

if TYPE_CHECKING:
    from backstay.engine.cluster.affinity import ThreadAffinity
    from backstay.journal.postgres import PostgresStore

T = TypeVar("T")
_RECENT_THREADS = 256
_RECENT_SECONDS = 2


class Hub:
    def __init__(self, settings: Settings, store: Store, endpoints: Endpoints) -> None:
        self.settings, self.store, self.endpoints = settings, store, endpoints
        self.files = FileHistory(store.files, settings.undo)
        # The same store, if it is one that many machines share.
        self.shared = cast("PostgresStore", store) if location.is_url(store.name) else None
        self.homes: ThreadAffinity | None = None
        if self.shared:
            from backstay.engine.cluster import affinity

            self.homes = affinity.ThreadAffinity(self.shared)
        self.memory = MemoryBackend(store, endpoints, settings.search)
        built_in = {
            Transcript: functools.partial(Transcript.of, store),
            MemoryAccess: self.memory.reader,
            Store: self._store,
        }
        self.providers: dict[Any, Any] = {**built_in, **settings.resources}
        self.turns: Turns = weakref.WeakValueDictionary()
        self.tasks: set[asyncio.Task[Any]] = set()
        self.writing: set[concurrent.futures.Future[Any]] = set()
        self._recent: dict[str, tuple[State, float]] = {}
        self.nudge = asyncio.Event()
        self.kept: dict[Hashable, Any] = {}
        # A feed lives only while someone drives, awaits or follows its thread, so a waiting run costs nothing.
        self.feeds: weakref.WeakValueDictionary[str, Feed] = weakref.WeakValueDictionary()

    async def _store(self, _: object) -> Store:
        return self.store

    def admitting(self, thread: str) -> Callable[[object], Awaitable[None]] | None:
        return self.homes.admitting(thread) if self.homes else None

    def lacks(self, db: Connection, thread: str) -> str | None:
        """Why this machine cannot go on with the thread, if its files are elsewhere."""
        return self.homes.lacks(db, thread) if self.homes else None

    def is_free(self, owner: str | None) -> bool:
        """Whether what that owner holds may be taken here. Call it from the store's work."""
        return owner is None or owner == self.store.owner or not self.store.is_alive(owner)

    def feed(self, thread: str) -> Feed:
        return self.feeds.setdefault(thread, Feed(thread))

    def keep(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """A value that lasts as long as this opening, whose end awaits its `close()`."""
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]

    def remember(self, state: State) -> None:
        """Keep a thread's state for a moment, so that what comes next on it need not fold it all again."""
        self._recent.pop(state.thread, None)
        self._recent[state.thread] = (state, time.monotonic())
        self.forget_stale()

    def forget_stale(self) -> None:
        while self._recent:
            thread, (_, at) = next(iter(self._recent.items()))
            if len(self._recent) <= _RECENT_THREADS and time.monotonic() - at < _RECENT_SECONDS:
                return
            del self._recent[thread]

    def spawn(self, work: Coroutine[Any, Any, T], context: contextvars.Context | None = None) -> asyncio.Task[T]:
        task = asyncio.create_task(work, context=context)
        self.tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def surely(self, work: Coroutine[Any, Any, T]) -> T:
        """Finish `work` even if the caller is cancelled: what it commits, it must also act on."""
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # the caller's, if it is still there
        return await asyncio.shield(task)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RuntimeUnavailable):
            log.error("A background task failed: %s", describe(error))

    async def change(self, thread: str | None, work: Callable[[JournalWrite], T], *, durable: bool = True) -> T:
        """Make one write from outside the loop, and tell this process's listeners. `thread` is folded beforehand."""

        def preload(db: Connection) -> dict[str, State]:
            return {record.id: load(db, record)} if thread and (record := threads.find(db, thread)) else {}

        def write(db: Connection) -> tuple[T, JournalWrite]:
            change = JournalWrite(db, dict(states))
            return work(change), change

        if thread and thread in self._recent:
            states = {thread: self._recent[thread][0]}
        else:
            states = await self.store.read(preload) if thread else {}
        result, change = await self.store.write(write, durable=durable)
        for state in change.states.values():
            self.remember(state)
        for touched, head in change.touched.items():
            if feed := self.feeds.get(touched):
                feed.tell(FeedLevel.STATUS, head)
        return result

    async def listen(self) -> None:
        """Pass on what other processes have committed. A driver that has just committed knows it all."""
        watched = [feed.thread for feed in self.feeds.values() if not feed.committed]
        for each in self.feeds.values():
            each.committed = False
        if watched:
            heads = await self.store.read(lambda db: threads.heads(db, watched))
            for thread in watched:
                if (feed := self.feeds.get(thread)) and heads.get(thread, feed.head + 1) > feed.head:
                    feed.tell(FeedLevel.STATUS, heads.get(thread, 0))

    async def share_previews(self) -> None:
        fresh = []
        for feed in [feed for feed in self.feeds.values() if feed.unshared]:
            feed.unshared = False
            for source, preview in feed.previews.items():
                if preview.open and preview.shared < len(preview.chunks):
                    fresh.append((feed.thread, source, preview.shared, preview.chunks[preview.shared :]))
                    preview.shared = len(preview.chunks)

        def write(db: Connection) -> None:
            for each in fresh:
                previews.add(db, *each)

        if fresh:
            await self.store.write(write, durable=False)
