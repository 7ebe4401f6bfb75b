"""Delivers `on_wait` and `on_end` from the outbox: at least once, and again after a crash or an exception."""

import contextvars
import functools
import itertools
from collections.abc import Callable

from backstay.core.errors import StoreDamaged, StoreTooNew
from backstay.core.log import log
from backstay.core.signature import is_async
from backstay.engine.dispatcher import Dispatcher
from backstay.engine.settings import Settings
from backstay.engine.tasks import BackgroundTasks
from backstay.engine.views import Run
from backstay.journal import clock, leases, notices, threads
from backstay.journal.notices import Notice
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.loop.invocation import Invocation, describe

_AT_ONCE = 32
_LONGEST_DELAY = 300


class Notifier:
    """Calls one engine's `on_wait` and `on_end` for the notices that are due."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        tasks: BackgroundTasks,
        dispatcher: Dispatcher,
        view: Callable[[Connection, RunRecord], Run],
    ) -> None:
        self._store = store
        self._tasks = tasks
        self._dispatcher = dispatcher
        self._view = view
        self._callbacks = settings.callbacks
        self._delivering: dict[int, str] = {}

    async def scan(self) -> None:
        """Take the leases of the notices that are due, and start delivering them."""
        due = await self._store.read(self._due) if self._callbacks else []
        if due:
            locks = {notice.run.thread for notice in due}
            take = functools.partial(self._take, locks)
            for notice, run in await self._store.write(take, durable=False, locks=locks):
                self._delivering[notice.key] = run.id
                self._tasks.spawn(self._deliver(notice, run), contextvars.Context())

    def _due(self, db: Connection) -> list[Notice]:
        """Return the notices to deliver now: those of our agents, or of all agents if we have none.

        A run's notices are delivered one at a time.
        """
        busy = set(self._delivering.copy().values())
        names = self._dispatcher.assignments.known_names

        def is_ours(notice: Notice) -> bool:
            known = (threads.STORED_AGENT if notice.run.definition else notice.run.agent) in names
            if notice.kind not in self._callbacks or (self._dispatcher.agents and not known) or notice.run.id in busy:
                return False
            busy.add(notice.run.id)
            return leases.is_free(self._store, notice.owner)

        return list(itertools.islice(filter(is_ours, notices.due(db, clock.now())), max(0, _AT_ONCE - len(busy))))

    def _take(self, locked: set[str], db: Connection) -> list[tuple[Notice, Run]]:
        taken = []
        for notice in self._due(db):
            if notice.run.thread not in locked:
                continue
            try:
                taken.append((notice, self._view(db, notice.run)))
                notices.take(db, notice.key, self._store.owner)
            except (StoreDamaged, StoreTooNew) as error:  # it must not hold up the others
                log.error("on_%s cannot be called for %s: %s", notice.kind, notice.run.id, error)
                notices.postpone(db, notice.key, clock.now() + _LONGEST_DELAY)
        return taken

    async def _deliver(self, notice: Notice, run: Run) -> None:
        callback = self._callbacks[notice.kind]
        settle = functools.partial(notices.remove, key=notice.key)
        try:
            try:
                await Invocation(functools.partial(callback, run), is_async=is_async(callback)).result()
            except Exception as error:
                delay = min(0.5 * 2 ** min(notice.tries, 10), _LONGEST_DELAY)
                log.error(
                    "on_%s failed for %s, and is due again in %g s: %s",
                    notice.kind,
                    run.id,
                    delay,
                    describe(error),
                )
                settle = functools.partial(notices.postpone, key=notice.key, until=clock.now() + delay)
            await self._store.write(settle, durable=False, locks=[notice.run.thread])
        finally:
            del self._delivering[notice.key]
            self._tasks.wakeup.set()
