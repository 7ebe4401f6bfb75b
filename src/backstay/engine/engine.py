"""One opening of a runtime, in one process and on one event loop: its heartbeat, and its orderly end."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, cast

from backstay.context.transcript import Transcript
from backstay.core.errors import StoreDamaged, StoreError, StoreTooNew
from backstay.core.log import log
from backstay.core.output import OutputFormat
from backstay.engine.agent_checks import AgentChecker
from backstay.engine.blockers import BlockerFinder
from backstay.engine.dispatcher import Dispatcher
from backstay.engine.extensions import Extensions, Scan
from backstay.engine.feeds import Feeds
from backstay.engine.locality import Locality
from backstay.engine.notifier import Notifier
from backstay.engine.run_setup import RunAssembler
from backstay.engine.settings import Settings
from backstay.engine.tasks import BackgroundTasks
from backstay.engine.views import Run, run_view
from backstay.engine.writer import JournalWriter
from backstay.journal import clock_floor, holds, location
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.loop.resources import Providers
from backstay.models import Endpoints

if TYPE_CHECKING:
    from backstay.journal.postgres import PostgresStore

TICK = 0.05
_QUIET_TICKS = 5
_FORGET_EVERY = 60
_TIMERS_EVERY = 0.5
_AGREE_EVERY = 1
# After the grace period: how long the drivers get to record that they were cut off.
_LAST_WORDS = 3


class Engine:
    """`features` are the functions by which the features register. Each is given the engine before it opens."""

    def __init__(self, settings: Settings, features: Iterable[Callable[["Engine"], None]]) -> None:
        self.settings = settings
        self.store = store = settings.open_store()
        # The same store, if it is one that many machines share.
        self._shared = cast("PostgresStore", store) if location.is_url(store.name) else None
        self.endpoints = Endpoints()
        self.tasks = BackgroundTasks()
        self.feeds = Feeds(store)
        self.writer = JournalWriter(store, self.feeds)
        self.locality = _locality(self._shared)
        self.extensions = Extensions(
            resources={Transcript: functools.partial(Transcript.of, store), Store: self._provide_store}
        )
        self.checker = AgentChecker(settings, self.endpoints, self.extensions)
        self._assembler = RunAssembler(
            settings, store, self.endpoints, self.tasks, self.feeds, self.writer, self.locality, self.extensions
        )
        self.dispatcher = Dispatcher(
            settings,
            store,
            tasks=self.tasks,
            feeds=self.feeds,
            writer=self.writer,
            locality=self.locality,
            extensions=self.extensions,
            assembler=self._assembler,
        )
        self.blockers = BlockerFinder(store, self.dispatcher, self.locality)
        self._notifier = Notifier(
            settings, store, self.tasks, self.dispatcher, functools.partial(self.view, as_it_was=True)
        )
        for register in features:
            register(self)
        for agent in settings.agents.values():
            self.checker.check(agent)
        self.loop, self.pid = asyncio.get_running_loop(), os.getpid()
        self.opened: asyncio.Future[None] = self.loop.create_future()
        self.opened.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._grace: float | None = None
        self._scans: list[Scan] = [self.feeds.share_previews, self.feeds.listen]
        self._began, self._heard = 0.0, False
        self.life = asyncio.create_task(self._live(), context=contextvars.Context())

    @property
    def providers(self) -> Providers:
        """The providers of every resource, the host's and the built-in ones."""
        return self._assembler.providers

    @property
    def is_closing(self) -> bool:
        return self._grace is not None

    async def _provide_store(self, _: object) -> Store:
        return self.store

    def view(
        self, db: Connection, record: RunRecord, shape: OutputFormat | None = None, *, as_it_was: bool = False
    ) -> Run:
        agent = self.dispatcher.agent_of(record.id, record, db)
        run = run_view(db, record, shape or (agent.output_format if agent else None), as_it_was=as_it_was)
        if blocker := self.blockers.find(db, record, run, has_agent=agent is not None):
            return dataclasses.replace(run, reason=blocker.reason, message=blocker.message)
        return run

    def stop(self, grace: float) -> None:
        """Start nothing new. `life` ends once running tools have finished, or have had this many seconds."""
        self._grace = grace if self._grace is None else min(grace, self._grace)
        self.dispatcher.close("closing")
        self.tasks.wakeup.set()

    async def close(self, grace: float) -> None:
        self.stop(grace)
        await asyncio.wait([self.life])

    async def _live(self) -> None:
        """It also ends in order if the event loop does, when nobody closed the runtime."""
        try:
            await self.store.open()
            self.store.watch(self._hear)
            self._scans += [self.dispatcher.scan, self._notifier.scan, _every(_AGREE_EVERY, self._agree_on_time)]
            if self.settings.drive == "all" and not self._shared:  # on many machines, the queue has the timer
                self._scans.append(_every(_TIMERS_EVERY, self._run_timers))
            self._scans += self.extensions.scans
            if self._shared and self.dispatcher.assignments.adopted_names:
                from backstay.engine.cluster.queue import Queue

                queue = Queue(
                    self.store,
                    self._shared.address,
                    dispatcher=self.dispatcher,
                    tasks=self.tasks,
                    locality=self.locality,
                    on_timer=self._run_timers,
                )
                self.extensions.keep(Queue, lambda: queue)
                await queue.open()
                self._scans.append(queue.scan)
            if self.settings.drive == "all" and self.settings.agents:
                for agent, count in (await self.store.read(self.blockers.missing_agents)).items():
                    log.warning("%d unfinished runs stay as they are: this runtime has no agent %r.", count, agent)
            if self.settings.drive == "all" and (held := await self.store.read(holds.count_restored)):
                log.warning("This store is a backup. Runs and schedules that wait to be resumed: %d.", held)
            self.opened.set_result(None)
            await self._beat()
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_exception(error)
        finally:
            self.opened.cancel()
            await self._end()

    async def _run_timers(self) -> None:
        for timer in self.extensions.timers:
            await timer()

    async def _agree_on_time(self) -> None:
        if clock_floor.is_ahead():
            await clock_floor.agree(self.store)

    def _hear(self) -> None:
        """Another process has changed something. Under load that is always so, and the next tick is soon enough."""
        self._heard = True
        if time.monotonic() - self._began >= TICK:
            self.tasks.wakeup.set()

    async def _beat(self) -> None:
        """Until it is closing, and either nothing is left to do or the grace period is over."""
        forgotten, closing_since, failing = time.monotonic(), None, False
        while True:
            self.tasks.wakeup.clear()
            self.writer.forget_stale()
            began, idle = time.monotonic(), self._grace is not None and not self.tasks.running
            self._began, self._heard = began, False
            scans, errors = self._scans, []
            if began - forgotten > _FORGET_EVERY:
                scans, forgotten = [*scans, self.dispatcher.forget_ended], began
            for scan in scans:
                try:
                    await scan()
                except StoreError as error:
                    errors.append(str(error))
                    if not isinstance(error, StoreDamaged | StoreTooNew):  # one thread must not stop the other scans
                        break
            if errors and not failing:
                log.error("%s", errors[0])
            if failing := bool(errors):
                self.feeds.wake_all()
            if self._grace is not None:
                closing_since = closing_since or began
                if (idle and not self.tasks.running) or time.monotonic() - closing_since >= self._grace:
                    return
            await self._rest()

    async def _rest(self) -> None:
        """One tick, or several while no other process could have changed anything or be following a run."""
        nudge = self.tasks.wakeup
        for _ in range(_QUIET_TICKS):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK if self._grace is None else 0.01):
                    await nudge.wait()
            # A shared store says when it has changed, so only our own previews call for every tick there.
            others = not (self._shared and not self.dispatcher.driving) and not self.store.is_alone()
            if nudge.is_set() or self._grace is not None or self._heard or others:
                return

    async def _end(self) -> None:
        self.dispatcher.close("closed")
        try:
            if driving := list(self.dispatcher.driving.values()):
                await asyncio.wait(driving, timeout=_LAST_WORDS)
            for task in (tasks := list(self.tasks.running)):
                task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=_LAST_WORDS)
            await self.extensions.close()
            await self.endpoints.close()
        finally:
            self.abandon()
            self.feeds.wake_all()

    def abandon(self) -> None:
        """While a write is still running here we must not look dead, or someone could find it undone and repeat it."""
        self.store.close()
        writing = self.tasks.tool_writes.copy()

        def later() -> None:
            concurrent.futures.wait(writing)
            self.store.resign()

        if writing:
            threading.Thread(target=later, name="backstay-resign", daemon=True).start()
        else:
            self.store.resign()


def _locality(shared: "PostgresStore | None") -> Locality:
    if shared is None:
        return Locality()
    from backstay.engine.cluster.affinity import ThreadAffinity

    return ThreadAffinity(shared)


def _every(seconds: float, scan: Scan) -> Scan:
    """Return a scan that calls this one at most so often. It waits first, so that a first answer is not held up."""
    last = time.monotonic()

    async def when_due() -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            await scan()

    return when_due
