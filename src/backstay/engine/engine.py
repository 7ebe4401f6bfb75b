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
from collections.abc import Awaitable, Callable

from backstay.core.errors import RuntimeUnavailable, StoreDamaged, StoreError, StoreTooNew
from backstay.core.log import log
from backstay.core.output import OutputFormat
from backstay.engine.dispatcher import Dispatcher
from backstay.engine.hub import Hub
from backstay.engine.notifier import Notifier
from backstay.engine.settings import Settings
from backstay.engine.views import Run, root_of, run_view
from backstay.journal import clock, holds, notices, runs, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.feed import FeedLevel
from backstay.models import Endpoints
from backstay.runtime import background

TICK = 0.05
_QUIET_TICKS = 5
_FORGET_EVERY = 60
# After the grace period: how long the drivers get to record that they were cut off.
_LAST_WORDS = 3


class Engine:
    def __init__(self, settings: Settings) -> None:
        endpoints = Endpoints()
        for agent in settings.agents.values():
            settings.check(agent, endpoints)
        self.hub = Hub(settings, settings.open_store(), endpoints)
        self.store = self.hub.store
        self.dispatcher = Dispatcher(self.hub)
        self._notifier = Notifier(self.hub, self.dispatcher, functools.partial(self.view, as_it_was=True))
        self.loop, self.pid = asyncio.get_running_loop(), os.getpid()
        self.opened: asyncio.Future[None] = self.loop.create_future()
        self.opened.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._grace: float | None = None
        self._scans: list[Callable[[], Awaitable[None]]] = [self.hub.share_previews, self.hub.listen]
        self._began, self._heard = 0.0, False
        self.life = asyncio.create_task(self._live(), context=contextvars.Context())

    def view(
        self, db: Connection, record: RunRecord, shape: OutputFormat | None = None, *, as_it_was: bool = False
    ) -> Run:
        agent = self.dispatcher.agent_of(record.id, record, db)
        run = run_view(db, record, shape or (agent.output_format if agent else None), as_it_was=as_it_was)
        if hold := self._hold(db, record, run):
            return dataclasses.replace(run, reason=hold[0], message=hold[1])
        if (
            record.status not in ("queued", "running")
            or record.parent
            or not (thread := threads.find(db, record.thread))
        ):
            return run
        if thread.run != record.id:
            reason, message = "thread_busy", f"It is queued behind run {thread.run}."
        elif thread.owner and self.store.is_alive(thread.owner):
            return run
        elif elsewhere := self.hub.lacks(db, thread.id):
            reason, message = "files_elsewhere", f"{elsewhere} It goes on when a worker that has them takes it."
        elif agent is None:
            reason = "agent_missing"
            message = f"Nothing is driving it, and this runtime has no agent {record.agent!r}. Open one that has."
        elif record.id in self.dispatcher.unfit:
            reason, message = (
                "model_missing",
                "Its own model has a key or headers, which are not stored. Resume it with model=.",
            )
        else:
            return run
        return dataclasses.replace(run, reason=reason, message=message)

    def _hold(self, db: Connection, record: RunRecord, run: Run) -> tuple[str, str] | None:
        """Return the reason and the message for a run that is held, or that is queued behind one."""
        if record.status not in runs.UNFINISHED:
            if not record.restored:
                return None
            if holds.held_undo(db, record.thread):
                message = holds.UNDO_MESSAGE
            elif record.status in ("stopped", "failed") and holds.find(db, record.id):
                message = holds.MESSAGES["restored"]
            elif notices.held(db, record):
                message = holds.NOTICE_MESSAGE
            else:
                return None
            return run.reason or "restored", f"{run.message} {message}".strip()
        held, behind = root_of(record.id), ""
        reason = holds.find(db, held)
        if reason is None and record.status == "queued" and not record.parent:
            thread = threads.find(db, record.thread)
            if thread and thread.run and thread.run != held and (reason := holds.find(db, thread.run)):
                held, behind = thread.run, f"It is queued behind {thread.run}. "
        if reason is None:
            return None
        if reason == "policy_missing":
            will_take = self.dispatcher.terms.policy and self.dispatcher.will_drive(held, record.agent)
            if will_take or run.reason == "approval":
                return None
        message = holds.MESSAGES[reason] if runs.status(db, held) else holds.UNDO_MESSAGE
        return reason, f"{run.message} {behind}{message}".strip()

    def missing_agents(self, db: Connection) -> dict[str, int]:
        missing: dict[str, int] = {}
        for agent, owner, count in threads.backlog(db, clock.now()):
            if agent and agent not in self.dispatcher.names and not (owner and self.store.is_alive(owner)):
                missing[agent] = missing.get(agent, 0) + count
        return missing

    def stop(self, grace: float) -> None:
        """Start nothing new. `life` ends once running tools have finished, or have had this many seconds."""
        self._grace = grace if self._grace is None else min(grace, self._grace)
        self.dispatcher.close("closing")
        self.hub.nudge.set()

    async def close(self, grace: float) -> None:
        self.stop(grace)
        await asyncio.wait([self.life])

    async def _live(self) -> None:
        """It also ends in order if the event loop does, when nobody closed the runtime."""
        try:
            await self.store.open()
            self.store.watch(self._hear)
            self._scans += [self.dispatcher.scan, self._notifier.scan, *background.scans(self)]
            if self.hub.shared and self.dispatcher.listed:
                from backstay.engine.cluster.queue import Queue

                queue = self.hub.kept[Queue] = Queue(self, self.hub.shared.address)
                await queue.open()
                self._scans.append(queue.scan)
            if self.hub.settings.drive == "all" and self.hub.settings.agents:
                for agent, count in (await self.store.read(self.missing_agents)).items():
                    log.warning("%d unfinished runs stay as they are: this runtime has no agent %r.", count, agent)
            if self.hub.settings.drive == "all" and (held := await self.store.read(holds.count_restored)):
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

    def _hear(self) -> None:
        """Another process has changed something. Under load that is always so, and the next tick is soon enough."""
        self._heard = True
        if time.monotonic() - self._began >= TICK:
            self.hub.nudge.set()

    async def _beat(self) -> None:
        """Until it is closing, and either nothing is left to do or the grace period is over."""
        hub, forgotten, closing_since, failing = self.hub, time.monotonic(), None, False
        while True:
            hub.nudge.clear()
            hub.forget_stale()
            began, idle = time.monotonic(), self._grace is not None and not hub.tasks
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
                self._tell_all()
            if self._grace is not None:
                closing_since = closing_since or began
                if (idle and not hub.tasks) or time.monotonic() - closing_since >= self._grace:
                    return
            await self._rest()

    async def _rest(self) -> None:
        """One tick, or several while no other process could have changed anything or be following a run."""
        nudge = self.hub.nudge
        for _ in range(_QUIET_TICKS):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TICK if self._grace is None else 0.01):
                    await nudge.wait()
            # A shared store says when it has changed, so only our own previews call for every tick there.
            others = not (self.hub.shared and not self.dispatcher.driving) and not self.store.is_alone()
            if nudge.is_set() or self._grace is not None or self._heard or others:
                return

    async def _end(self) -> None:
        self.dispatcher.close("closed")
        try:
            if driving := list(self.dispatcher.driving.values()):
                await asyncio.wait(driving, timeout=_LAST_WORDS)
            for task in (tasks := list(self.hub.tasks)):
                task.cancel()
            if tasks:
                await asyncio.wait(tasks, timeout=_LAST_WORDS)
            await asyncio.gather(*(each.close() for each in self.hub.kept.values()), return_exceptions=True)
            await self.hub.endpoints.close()
        finally:
            self.abandon()
            self._tell_all()

    def abandon(self) -> None:
        """While a write is still running here we must not look dead, or someone could find it undone and repeat it."""
        self.store.close()
        writing = self.hub.writing.copy()

        def later() -> None:
            concurrent.futures.wait(writing)
            self.store.resign()

        if writing:
            threading.Thread(target=later, name="backstay-resign", daemon=True).start()
        else:
            self.store.resign()

    def _tell_all(self) -> None:
        for feed in list(self.hub.feeds.values()):
            feed.tell(FeedLevel.STATUS, feed.head)


class EngineOpener:
    """Opens an engine on first use, and a new one after a fork or once its event loop has ended."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._engine: Engine | None = None
        self._closed = False

    async def engine(self) -> Engine:
        if self._closed:
            raise RuntimeUnavailable("This runtime is closed. Make a new one; unfinished runs go on there.")
        engine = self._current()
        if engine is None:
            engine = self._engine = Engine(self.settings)
        elif engine.loop is not asyncio.get_running_loop():
            raise RuntimeUnavailable(
                "This AsyncRuntime is open on another event loop. Use Runtime, or make one for each loop."
            )
        await asyncio.shield(engine.opened)
        return engine

    async def close(self, grace: float) -> None:
        if engine := self._current():
            await engine.close(grace)
        self._closed = True

    def _current(self) -> Engine | None:
        engine = self._engine
        if engine and engine.pid != os.getpid():
            inherited.append(engine)
            self._engine = engine = None
        if engine and engine.loop.is_closed() and not engine.life.done():
            inherited.append(engine)
            engine.abandon()
            self._engine = engine = None
        failed = engine and engine.opened.done() and (engine.opened.cancelled() or engine.opened.exception())
        return None if engine is None or failed or engine.life.done() else engine


# Engines whose loop is gone, or is the parent process's. They are never freed: their finalisers would act on that loop.
inherited: list[object] = []
