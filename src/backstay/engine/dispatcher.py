"""Starts and stops the tasks that drive this process's runs. `claims` decides which threads it takes."""

import asyncio
import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterable, Iterator

from backstay.core.agent import Agent
from backstay.core.errors import BackstayError, RuntimeUnavailable, StoreDamaged, StoreError, StoreTooNew, ThreadBusy
from backstay.core.log import log
from backstay.core.model import Models
from backstay.core.redact import redact
from backstay.engine import inner_runs
from backstay.engine.assignments import EMPTY_CONTEXT, Assignment, Assignments
from backstay.engine.claims import ClaimResult, ThreadClaims
from backstay.engine.cluster import jobs
from backstay.engine.detached_writes import DetachedWrites
from backstay.engine.extensions import Extensions
from backstay.engine.fairness import TenantTurns
from backstay.engine.feeds import Feeds
from backstay.engine.locality import Locality
from backstay.engine.placement import RunPlacement
from backstay.engine.run_setup import RunAssembler
from backstay.engine.settings import Settings
from backstay.engine.tasks import BackgroundTasks
from backstay.engine.transitions import JournalWrite
from backstay.engine.writer import JournalWriter
from backstay.journal import entries as e
from backstay.journal import holds, location, runs, threads
from backstay.journal.retry import RETRY_SECONDS
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.journal.terms import terms_of
from backstay.loop.decide import ShutdownPhase
from backstay.loop.driver import Driver
from backstay.loop.feed import FeedLevel
from backstay.loop.invocation import describe
from backstay.loop.state import RunState, State

_UNQUEUED_EVERY = 0.25
# Set for the code that a run calls: the thread at the top of its tree, and the task that drives it.
_inside: contextvars.ContextVar[tuple[str, object]] = contextvars.ContextVar("backstay_run", default=("", None))


class Dispatcher:
    """Runs one task for each thread that this process drives, within the limit on concurrent runs."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        *,
        tasks: BackgroundTasks,
        feeds: Feeds,
        writer: JournalWriter,
        locality: Locality,
        extensions: Extensions,
        assembler: RunAssembler,
    ) -> None:
        self._settings = settings
        self._store = store
        self._tasks = tasks
        self._feeds = feeds
        self._writer = writer
        self._extensions = extensions
        self._assembler = assembler
        self._is_shared = location.is_url(store.name)
        self._drivers: dict[str, Driver] = {}
        self._detached_writes: dict[str, DetachedWrites] = {}
        # The threads that use a slot. A subagent's thread does not.
        self._roots: set[str] = set()
        self._reserved_slots = 0
        self._turns = TenantTurns()
        self._phase: ShutdownPhase = "open"
        self._unqueued_checked_at = 0.0
        self.terms = terms_of(settings.limits, settings.policy)
        self.driving: dict[str, asyncio.Task[State | None]] = {}
        # Whether jobs wait in the shared queue. A run that is started here must then not go ahead of them.
        self.backlog = False
        self.assignments = Assignments(settings, extensions)
        self.claims = ThreadClaims(
            store,
            assignments=self.assignments,
            locality=locality,
            terms=self.terms,
            driving=self.driving,
            drivers=self._drivers,
        )

    @property
    def agents(self) -> dict[str, Agent]:
        """The agents that this process has, by name."""
        return self.assignments.agents

    @property
    def is_open(self) -> bool:
        """Whether new runs may still be started, which ends when the engine begins to close."""
        return self._phase == "open"

    @property
    def free_slots(self) -> int:
        """How many more threads may be driven now."""
        if not self.is_open:
            return 0
        return max(0, self._settings.max_concurrent_runs - len(self._roots) - self._reserved_slots)

    @property
    def can_start_now(self) -> bool:
        """Whether a new run may start at once, without going ahead of a queued one."""
        return self.free_slots > 0 and not self.backlog

    @contextlib.contextmanager
    def reserving(self, slots: int) -> Iterator[None]:
        """Keep slots free for threads that are being claimed in the store."""
        self._reserved_slots += slots
        try:
            yield
        finally:
            self._reserved_slots -= slots

    def agent_of(self, run: str, submitted: RunRecord | e.Submitted, db: Connection | None = None) -> Agent | None:
        """Return a run's agent, or None if this process lacks it. Given `db`, a stored agent is loaded if need be."""
        return self.assignments.agent_of(run, submitted, db)

    def assign(self, record: RunRecord, agent: Agent | None = None, model: Models | None = None) -> None:
        """Assign a run to this process, if it drives runs at all, and start on it now if a slot is free."""
        agent = agent or self.agent_of(record.id, record)
        if agent is None or self._settings.drive == "none" or record.status not in runs.UNFINISHED or record.parent:
            return
        self.assignments.add(record.id, agent, model)
        self.claims.refused.pop(record.id, None)
        # A run that is started from inside another needs no slot, or it could wait for that run's.
        if self.can_start_now or (self.calling_thread() and self.is_open):
            self.launch(record.thread, record.id)

    def calling_thread(self) -> str | None:
        """Return the thread whose tool, hook or provider is making the current call, or None."""
        thread, task = _inside.get()
        return thread if task and self.driving.get(thread) is task else None

    def release(self, thread: str) -> None:
        """Clear this process's lease on a thread, in the background."""
        release = functools.partial(self.claims.release, thread=thread)
        self._tasks.spawn(self._store.write(release, durable=False, locks=[thread]))

    def drive_to_end(self, thread: str, run: str) -> asyncio.Task[State | None]:
        """Drive a halted run or a job to its end, and return the task. It needs no slot, and any runtime does it."""
        self.assignments.active.setdefault(run, Assignment(agent=None))
        return self.launch(thread, run)

    def wind_down(self, halted: Iterable[RunRecord]) -> None:
        """Drive these halted runs to their end. A subagent is left to its parent."""
        for record in halted:
            if not record.parent:
                self.drive_to_end(record.thread, record.id)

    def launch(self, thread: str, run: str, place: RunPlacement | None = None) -> asyncio.Task[State | None]:
        """Return the task that drives the thread, starting it if need be. A run that has a `place` uses no slot."""
        if thread not in self.driving:
            context = None
            if place is None:
                assignment = self.assignments.active.get(run)
                context = (assignment.context if assignment else EMPTY_CONTEXT).copy()
                self._roots.add(thread)
            self.driving[thread] = self._tasks.spawn(self._drive(thread, run, place), context)
        return self.driving[thread]

    async def scan(self) -> None:
        """Adopt the runs that are ready: queued, decided, past their deadline, or left by a dead owner."""
        await self.claims.reconsider()
        if not self.free_slots or not (self.assignments.active or self._settings.drive == "all"):
            return
        agents = self.assignments.known_names
        if self._is_shared:
            await self._adopt_outside_queue(agents)
        else:
            await self.adopt(lambda db: self._turns.ordered(db, agents, self.claims.wanted()))

    async def adopt(self, ready: Callable[[Connection], Iterable[threads.Ready]]) -> None:
        """Start on those of the ready threads that are free and meant for this process, while there are slots."""
        if slots := self.free_slots:
            for thread, run in await self._store.read(lambda db: self.claims.candidates(ready(db), slots)):
                if self.free_slots:
                    self.launch(thread, run)

    async def forget_ended(self) -> None:
        """Drop the assignments of runs that have ended in another process."""
        assigned = list(self.assignments.active)
        for run, record in await self._store.read(lambda db: [(each, runs.find(db, each)) for each in assigned]):
            if record is None or (record.status not in runs.UNFINISHED and record.thread not in self.driving):
                self._forget(run, is_deleted=record is None)

    def close(self, phase: ShutdownPhase) -> None:
        """Move this dispatcher and all its drivers to a later phase of the shutdown."""
        self._phase = phase
        for driver in self._drivers.values():
            driver.close(phase)

    async def _adopt_outside_queue(self, agents: list[str]) -> None:
        """Adopt the ready threads that a shared store's queue will not bring to this process."""
        assigned = self.assignments.outside_queue()
        checks_unqueued = time.monotonic() - self._unqueued_checked_at >= _UNQUEUED_EVERY
        if checks_unqueued:
            self._unqueued_checked_at = time.monotonic()

        def ready(db: Connection) -> Iterator[threads.Ready]:
            unqueued = jobs.unqueued(db, self._store.owner) if checks_unqueued else []
            for thread, run, agent, owner in (*unqueued, *jobs.assigned(db, assigned)):
                if agent == threads.ANY_AGENT or agent in agents:
                    yield thread, run, agent, owner

        if assigned or checks_unqueued:
            await self.adopt(ready)

    async def _drive(self, thread: str, run_id: str, place: RunPlacement | None) -> State | None:
        """Claim the thread, and drive its run or job. Return the last state that was seen, or None."""
        state = None
        assignment = self.assignments.active.get(run_id)
        feed = self._feeds.get(thread)
        feed.above = self._feeds.get(place.root_thread) if place else None
        if place is None:
            _inside.set((thread, asyncio.current_task()))
        inner_runs.current.set(None)

        def claim(change: JournalWrite) -> ClaimResult:
            is_placed = place is not None
            return self.claims.claim(change, thread=thread, run_id=run_id, is_placed=is_placed, is_open=self.is_open)

        try:
            state, is_ours, hold = await self._writer.change(thread, claim, durable=False, locks=[run_id])
            self.claims.unreadable.pop(thread, None)
            feed.fail(ThreadBusy(holds.JOB_MESSAGE) if hold and state.job else None)
            if hold:
                feed.tell(FeedLevel.STATUS)
            if hold == "policy_missing":
                log.warning("Run %s stays queued. %s", run_id, holds.MESSAGES[hold])
            if is_ours and state.job:
                await self._extensions.job_handlers[run_id.partition("_")[0]](state)
                self.assignments.active.pop(run_id, None)
            elif is_ours:
                state = await self._drive_run(state, state.runs[run_id], place)
            elif place and run_id in state.runs and self.is_open:  # The parent was taken over, but not this subagent.
                await asyncio.sleep(_UNQUEUED_EVERY)
            run = state.run(run_id)
            # The assignment is another if the run has been resumed or decided meanwhile.
            if run and self.assignments.active.get(run_id) is assignment:
                if run.ended:
                    self._forget(run_id, is_deleted=False)
                elif run.status == "waiting" and assignment:
                    self.assignments.suspend(run_id)
            if is_ours:
                self._tasks.wakeup.set()
        except RuntimeUnavailable:
            pass
        except Exception as error:
            feed.fail(error if isinstance(error, BackstayError) else BackstayError(redact(describe(error))))
            if not isinstance(error, StoreError):
                log.error("%s cannot be driven: %s", run_id, describe(error))
            if isinstance(error, StoreDamaged | StoreTooNew) and thread in self._roots:
                self._set_aside(thread, error)
            else:  # Without a pause, the next scan would try it again at once.
                await asyncio.sleep(RETRY_SECONDS if self.is_open else 0)
        finally:
            del self.driving[thread]
            self._roots.discard(thread)
            self._release_if_idle(thread)
        return state

    async def _drive_run(self, state: State, run: RunState, place: RunPlacement | None) -> State:
        thread = state.thread
        if place is None:
            place = await self._place(thread, run)
            if place.agent and await self._holds_for_code(state, run, place.agent):
                return state
        while True:  # Each agent that is handed the run gets a driver of its own.
            active = await self._assembler.prepare(state, run, place)
            setup = self._assembler.setup_for(self, thread, run, active, self._detached_writes_of(place.root_thread))
            driver = Driver(self._store, state, setup)
            if self._phase != "open":
                driver.close(self._phase)
            self._drivers[thread] = driver
            try:
                await driver.drive()
            finally:
                del self._drivers[thread]
            state = driver.state
            if not driver.has_handed_off:
                self._writer.remember(state)
                return state
            run = state.runs[run.id]

    async def _holds_for_code(self, state: State, run: RunState, agent: Agent) -> bool:
        """Return whether the run does not fit this process's code. If so, give the thread up with a hold."""
        for check in self._extensions.code_checks:
            if problem := await check(state, run, agent):
                log.warning("Run %s stays queued. %s", run.id, problem)
                hold = functools.partial(self.claims.hold_for_code, state, run.id, problem)
                await self._store.write(hold, locks=[state.thread])
                message = f"Run {run.id} cannot go on yet. {problem} {holds.MESSAGES['code_changed']}"
                self._feeds.get(state.thread).fail(ThreadBusy(message))  # This ends the streams of its events.
                return True
        return False

    async def _place(self, thread: str, run: RunState) -> RunPlacement:
        agent = None if run.halt else self.agent_of(run.id, run.submitted)
        if agent is None and not run.halt:  # A stored agent may have left its cache since the claim.
            agent = await self._store.read(functools.partial(self.agent_of, run.id, run.submitted))
        return RunPlacement(agent, thread, model=self.assignments.model_of(run))

    def _set_aside(self, thread: str, error: Exception) -> None:
        """Keep a thread that cannot be read here out of the others' way, and free for a worker that can read it."""
        if thread not in self.claims.unreadable:
            log.error("%s", error)
            if not self._detached_writes.get(thread):
                self.release(thread)
        self.claims.postpone_unreadable(thread)
        self._tasks.wakeup.set()

    def _detached_writes_of(self, thread: str) -> DetachedWrites:
        if thread not in self._detached_writes:
            on_idle = functools.partial(self._release_if_idle, thread)
            self._detached_writes[thread] = DetachedWrites(self._tasks, self._writer, on_idle)
        return self._detached_writes[thread]

    def _release_if_idle(self, thread: str) -> None:
        """Release a thread that was kept for detached writes. Otherwise its driver's last commit has released it."""
        detached_writes = self._detached_writes.get(thread)
        if detached_writes is not None and not detached_writes and thread not in self.driving:
            del self._detached_writes[thread]
            if detached_writes.were_any:
                self.release(thread)

    def _forget(self, run: str, *, is_deleted: bool) -> None:
        self.claims.queued_behind.pop(run, None)
        self.assignments.end(run, is_deleted=is_deleted)
