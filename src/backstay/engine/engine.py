"""One opening of a runtime, in one process and on one event loop: its parts, its heartbeat and its shutdown."""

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
from backstay.engine import resolutions
from backstay.engine.agent_checks import AgentChecker
from backstay.engine.blockers import BlockerFinder
from backstay.engine.dispatcher import Dispatcher
from backstay.engine.extensions import Extensions, Scan
from backstay.engine.feeds import Feeds
from backstay.engine.locality import Locality
from backstay.engine.notifier import Notifier
from backstay.engine.run_setup import RunAssembler
from backstay.engine.settings import Settings
from backstay.engine.tasks import BackgroundTasks, mark_retrieved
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
_FINAL_COMMIT_SECONDS = 3


class Engine:
    """Owns the store and the dispatcher, and runs the scans at every heartbeat until it is closed.

    `features` are the functions by which the features register. Each is given the engine before it opens.
    """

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
            settings,
            store,
            endpoints=self.endpoints,
            tasks=self.tasks,
            feeds=self.feeds,
            writer=self.writer,
            locality=self.locality,
            extensions=self.extensions,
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
        self.loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self.opened: asyncio.Future[None] = self.loop.create_future()
        self.opened.add_done_callback(mark_retrieved)
        self._grace: float | None = None
        self._scans: list[Scan] = [self.feeds.share_previews, self.feeds.listen]
        self._tick_began = 0.0
        self._has_remote_change = False
        self.main_task = asyncio.create_task(self._run(), context=contextvars.Context())

    @property
    def providers(self) -> Providers:
        """The providers of every resource, the host's and the built-in ones."""
        return self._assembler.providers

    @property
    def is_closing(self) -> bool:
        """Whether `stop` has been called."""
        return self._grace is not None

    async def _provide_store(self, _: object) -> Store:
        return self.store

    def view(
        self, db: Connection, record: RunRecord, shape: OutputFormat | None = None, *, as_it_was: bool = False
    ) -> Run:
        """Return the public view of a run, which says why it is not moving if something blocks it."""
        agent = self.dispatcher.agent_of(record.id, record, db)
        run = run_view(db, record, shape or (agent.output_format if agent else None), as_it_was=as_it_was)
        if agent and agent.context_shape:
            run = dataclasses.replace(run, _context_shape=agent.context_shape)
        if blocker := self.blockers.find(db, record, run, has_agent=agent is not None):
            return dataclasses.replace(run, reason=blocker.reason, message=blocker.message)
        return run

    def stop(self, grace: float) -> None:
        """Start nothing new. The main task ends once running tools have finished, or have had this many seconds."""
        self._grace = grace if self._grace is None else min(grace, self._grace)
        self.dispatcher.close("closing")
        self.tasks.wakeup.set()

    async def close(self, grace: float) -> None:
        """Stop, and wait until the engine has shut down."""
        self.stop(grace)
        await asyncio.wait([self.main_task])

    async def _run(self) -> None:
        """Open the store, run the heartbeat, and shut down.

        The shutdown also happens if the event loop ends while nobody has closed the runtime.
        """
        try:
            await self.store.open()
            self.store.watch(self._note_remote_change)
            self._scans += [self.dispatcher.scan, self._notifier.scan, every(_AGREE_EVERY, self._agree_on_time)]
            adopts = self.dispatcher.assignments.adopted_names if self._shared else self.settings.drive == "all"
            if adopts:
                self._scans.append(every(_TIMERS_EVERY, self._run_timers))
            self._scans += self.extensions.scans
            if self._shared and adopts:
                from backstay.engine.cluster.queue import Queue

                queue = Queue(self._shared, dispatcher=self.dispatcher, tasks=self.tasks, locality=self.locality)
                self.extensions.keep(Queue, lambda: queue)
                await queue.open()
                self._scans.append(queue.scan)
            if self.settings.drive == "all" and self.settings.agents:
                for agent, count in (await self.store.read(self.blockers.missing_agents)).items():
                    log.warning("%d unfinished runs stay as they are: this runtime has no agent %r.", count, agent)
            if self.settings.drive == "all" and (held := await self.store.read(holds.count_restored)):
                log.warning("This store is a backup. Runs and schedules that wait to be resumed: %d.", held)
            self.opened.set_result(None)
            await self._run_heartbeat()
        except Exception as error:
            if self.opened.done():
                raise
            self.opened.set_exception(error)
        finally:
            self.opened.cancel()
            await self._shut_down()

    async def _run_timers(self) -> None:
        for timer in self.extensions.timers:
            await timer()

    async def _agree_on_time(self) -> None:
        if clock_floor.is_ahead():
            await clock_floor.agree(self.store)

    def _note_remote_change(self) -> None:
        """Note that another process has changed something, and bring the heartbeat forward unless one just ran.

        Under load there is always a change, and the next tick is soon enough.
        """
        self._has_remote_change = True
        if time.monotonic() - self._tick_began >= TICK:
            self.tasks.wakeup.set()

    async def _run_heartbeat(self) -> None:
        """Run the scans until the engine is closing, and either nothing is left to do or the grace period is over."""
        forgotten_at = time.monotonic()
        closing_since = None
        is_failing = False
        while True:
            self.tasks.wakeup.clear()
            self.writer.forget_stale()
            began = self._tick_began = time.monotonic()
            idle = self.is_closing and not self.tasks.running
            self._has_remote_change = False
            scans = self._scans
            if began - forgotten_at > _FORGET_EVERY:
                scans = [*scans, self.dispatcher.forget_ended, functools.partial(resolutions.drop_expired, self.store)]
                forgotten_at = began
            errors = await _run_scans(scans)
            if errors:
                if not is_failing:
                    log.error("%s", errors[0])
                self.feeds.wake_all()
            is_failing = bool(errors)
            if self._grace is not None:
                closing_since = closing_since or began
                if (idle and not self.tasks.running) or time.monotonic() - closing_since >= self._grace:
                    return
            await self._sleep()

    async def _sleep(self) -> None:
        """Sleep for one tick, or for several while no other process could change anything or follow a run."""
        wakeup = self.tasks.wakeup
        for _ in range(_QUIET_TICKS):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK if self._grace is None else 0.01):
                    await wakeup.wait()
            # A shared store says when it has changed, so only our own previews call for every tick there.
            must_poll = not self._shared or self.dispatcher.driving
            others = must_poll and not self.store.is_alone()
            if wakeup.is_set() or self._grace is not None or self._has_remote_change or others:
                return

    async def _shut_down(self) -> None:
        self.dispatcher.close("closed")
        try:
            if driving := list(self.dispatcher.driving.values()):
                await asyncio.wait(driving, timeout=_FINAL_COMMIT_SECONDS)
            for task in (tasks := list(self.tasks.running)):
                task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=_FINAL_COMMIT_SECONDS)
            await self.extensions.close()
            await self.endpoints.close()
        finally:
            self.abandon()
            self.feeds.wake_all()

    def abandon(self) -> None:
        """Close the store, and resign once no tool is still writing.

        Until then this process must not look dead, or another could find that a write has not happened and repeat it.
        """
        self.store.close()
        writing = self.tasks.tool_writes.copy()

        def resign_after_writes() -> None:
            concurrent.futures.wait(writing)
            self.store.resign()

        if writing:
            threading.Thread(target=resign_after_writes, name="backstay-resign", daemon=True).start()
        else:
            self.store.resign()


def _locality(shared: "PostgresStore | None") -> Locality:
    if shared is None:
        return Locality()
    from backstay.engine.cluster.affinity import ThreadAffinity

    return ThreadAffinity(shared)


async def _run_scans(scans: list[Scan]) -> list[str]:
    """Run the scans in order until the store fails, and return the messages of its errors."""
    errors = []
    for scan in scans:
        try:
            await scan()
        except (StoreDamaged, StoreTooNew) as error:  # One unreadable thread must not stop the other scans.
            errors.append(str(error))
        except StoreError as error:
            errors.append(str(error))
            break
    return errors


def every(seconds: float, scan: Scan) -> Scan:
    """Return a scan that calls this one at most so often. It waits first, so that a first answer is not held up."""
    last = time.monotonic()

    async def when_due() -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            await scan()

    return when_due
