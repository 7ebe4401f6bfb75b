"""Which runs this process drives: taking a thread, starting its driver, and giving the thread back."""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from backstay.core.agent import Agent
from backstay.core.errors import BackstayError, RuntimeUnavailable, StoreDamaged, StoreError, StoreTooNew, ThreadBusy
from backstay.core.log import log
from backstay.core.model import Models
from backstay.core.names import ancestors
from backstay.core.redact import redact
from backstay.engine import inner_runs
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
from backstay.journal import clock, holds, location, runs, threads
from backstay.journal import entries as e
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store, is_free
from backstay.journal.terms import terms_of
from backstay.loop.decide import ShutdownPhase
from backstay.loop.driver import Driver
from backstay.loop.feed import FeedLevel
from backstay.loop.invocation import describe
from backstay.loop.state import RunState, State
from backstay.models import revive

_REMEMBERED = 1000
_SUSPECT = 3
_UNQUEUED_EVERY = 0.25
_RECONSIDER_EVERY, _RECONSIDERED_A_SECOND = 0.5, 200
_REREAD_A_SECOND = 10
_NO_CONTEXT = contextvars.Context()
# Set for the code that a run calls: the thread at the top of its tree, and the task that drives it.
_inside: contextvars.ContextVar[tuple[str, object]] = contextvars.ContextVar("backstay_run", default=("", None))


@dataclass(frozen=True, slots=True)
class Assignment:
    """A run that this process started, resumed, decided or cancelled. A cancelled one needs no agent."""

    agent: Agent | None
    model: Models | None = None
    context: contextvars.Context = field(default_factory=contextvars.copy_context)


@dataclass(frozen=True, slots=True)
class _Refusal:
    """Why a run cannot be driven here holds until its thread has a new entry, or the files that it lacks appear."""

    thread: str
    head: int
    lacks_files: bool


class Dispatcher:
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
        self._settings, self._store, self._tasks, self._feeds = settings, store, tasks, feeds
        self._writer, self._locality, self._extensions, self._assembler = writer, locality, extensions, assembler
        self._is_shared = location.is_url(store.name)
        self.agents = dict(settings.agents)
        self.terms = terms_of(settings.limits, settings.policy)
        self.assigned: dict[str, Assignment] = {}
        self.driving: dict[str, asyncio.Task[State | None]] = {}
        self._ended: dict[str, Assignment] = {}
        self._behind_others: dict[str, str] = {}
        self.unfit: dict[str, _Refusal] = {}
        self._unreadable: dict[str, float] = {}  # Threads, and the monotonic time at which to try them again.
        self._roots: set[str] = set()
        self._drivers: dict[str, Driver] = {}
        self._suspect = ""
        self._turns = TenantTurns()
        self._detached_writes: dict[str, DetachedWrites] = {}
        self._phase: ShutdownPhase = "open"
        self._reserved, self._looked, self._reconsidered = 0, 0.0, 0.0
        # Whether jobs wait in the shared queue. A run that is started here must then not go ahead of them.
        self.backlog = False

    @property
    def _stored(self) -> list[str]:
        return [threads.STORED_AGENT] if self._extensions.stored_agents else []

    @property
    def is_open(self) -> bool:
        return self._phase == "open"

    @property
    def room(self) -> int:
        return max(0, self._settings.max_concurrent_runs - len(self._roots) - self._reserved) if self.is_open else 0

    @property
    def has_room(self) -> bool:
        return self.room > 0 and not self.backlog

    @contextlib.contextmanager
    def reserving(self, slots: int) -> Iterator[None]:
        """Keep room for threads that are being taken in the store."""
        self._reserved += slots
        try:
            yield
        finally:
            self._reserved -= slots

    @functools.cached_property
    def listed(self) -> list[str]:
        """The agents whose runs it adopts, whoever started them."""
        return [*self._settings.agents, *self._stored] if self._settings.drive == "all" else []

    @property
    def names(self) -> list[str]:
        """The agents that it has, as the threads that need them name them."""
        return [*self.agents, *self._stored]

    def agent_of(self, run: str, asked: RunRecord | e.Submitted, db: Connection | None = None) -> Agent | None:
        """Given `db`, a stored agent that was not known yet is loaded."""
        if (assignment := self.assigned.get(run) or self._ended.get(run)) and assignment.agent:
            return assignment.agent
        if asked.definition is None:
            return self.agents.get(asked.agent)
        stored = self._extensions.stored_agents
        return stored.find_agent(asked.definition, db) if stored else None

    def assign(self, record: RunRecord, agent: Agent | None = None, model: Models | None = None) -> None:
        """Take a run on, if this runtime drives at all, and start on it now if there is room."""
        agent = agent or self.agent_of(record.id, record)
        if agent and self._settings.drive != "none" and record.status in runs.UNFINISHED and not record.parent:
            old = self.assigned.get(record.id) or self._ended.pop(record.id, None)
            self.assigned[record.id] = Assignment(agent, old.model if old and model is None else model)
            self.unfit.pop(record.id, None)
            if self.has_room or (self.calling_thread() and self._phase == "open"):  # or it could wait for its own slot
                self.launch(record.thread, record.id)

    def calling_thread(self) -> str | None:
        """The thread whose tool, hook or provider is making the current call, if any."""
        thread, task = _inside.get()
        return thread if task and self.driving.get(thread) is task else None

    def give_back(self, thread: str) -> None:
        self._tasks.spawn(self._store.write(functools.partial(self._release, thread), durable=False))

    def take_on(self, thread: str, run: str) -> asyncio.Task[State | None]:
        """A halted run or a chore needs no slot, and any runtime that is asked sees it to its end."""
        self.assigned.setdefault(run, Assignment(None))
        return self.launch(thread, run)

    def wind_down(self, halted: Iterable[RunRecord]) -> None:
        """See these halted runs to their end. A subagent is wound down by its parent."""
        for record in halted:
            if not record.parent:
                self.take_on(record.thread, record.id)

    def launch(self, thread: str, run: str, place: RunPlacement | None = None) -> asyncio.Task[State | None]:
        """The task that drives the thread. `place` is given for a subagent, which uses its parent's slot."""
        if thread not in self.driving:
            assignment = self.assigned.get(run)
            context = None if place else (assignment.context if assignment else _NO_CONTEXT).copy()
            self.driving[thread] = self._tasks.spawn(self._drive(thread, run, place), context)
            if place is None:
                self._roots.add(thread)
        return self.driving[thread]

    async def scan(self) -> None:
        """Adopt what is ready: queued, decided, past its deadline, or left by a dead owner."""
        await self._reconsider()
        if not (self.room and (self.assigned or self._settings.drive == "all")):
            return
        agents, listed = self.names, self.listed
        if not self._is_shared:
            driving = list(self._roots)
            await self.adopt(lambda db: self._turns.ordered(threads.ready(db, agents, clock.now()), driving))
            return

        def without_queue(db: Connection) -> Iterable[jobs.Ready]:
            found = [*(jobs.unqueued(db, self._store.owner) if looks else ()), *jobs.assigned(db, own)]
            return (each for each in found if each[2] in (*agents, threads.ANY_AGENT))

        own = [run for run, each in self.assigned.items() if not (listed and each.agent) or self._is_special(each)]
        if looks := time.monotonic() - self._looked >= _UNQUEUED_EVERY:
            self._looked = time.monotonic()
        if own or looks:
            await self.adopt(without_queue)

    async def adopt(self, ready: Callable[[Connection], Iterable[jobs.Ready]]) -> None:
        """Start on those of these threads that are free, and for this process, as far as there is room."""
        if room := self.room:
            for thread, run in await self._store.read(lambda db: self._ours(ready(db), room)):
                if self.room:
                    self.launch(thread, run)

    async def _reconsider(self) -> None:
        """Forget the refusals that no longer hold. It only reads, so a run that nobody can drive costs no writes."""

        def lapsed(db: Connection) -> list[str]:
            heads = threads.heads(db, [each.thread for each in refusals.values()])
            return [
                run
                for run, old in refusals.items()
                if heads.get(old.thread) != old.head or (old.lacks_files and not self._locality.lacks(db, old.thread))
            ]

        pause = max(_RECONSIDER_EVERY, len(self.unfit) / _RECONSIDERED_A_SECOND)
        if self.unfit and time.monotonic() - self._reconsidered >= pause:
            refusals, self._reconsidered = self.unfit.copy(), time.monotonic()
            for run in await self._store.read(lapsed):
                self.unfit.pop(run, None)

    def _ours(self, ready: Iterable[jobs.Ready], room: int) -> list[tuple[str, str]]:
        def is_in_the_way(thread: str, run: str) -> bool:
            return thread in mine and run not in self.unfit

        may_take, mine = (
            functools.cache(functools.partial(is_free, self._store)),
            set(self._behind_others.copy().values()),
        )
        found = (
            (thread, run)
            for thread, run, agent, owner in ready
            if thread not in self.driving
            and self._unreadable.get(thread, 0) <= time.monotonic()
            and (self.will_drive(run, agent) or is_in_the_way(thread, run))
            and may_take(owner)
        )
        return list(itertools.islice(found, room))

    def will_drive(self, run: str, agent: str) -> bool:
        adopts = self._settings.drive == "all" if agent == threads.ANY_AGENT else agent in self.listed
        return run not in self.unfit and (adopts or run in self.assigned)

    async def _drive(self, thread: str, run_id: str, place: RunPlacement | None) -> State | None:
        feed, state, assignment = self._feeds.get(thread), None, self.assigned.get(run_id)
        feed.above = self._feeds.get(place.root_thread) if place else None
        if place is None:
            _inside.set((thread, asyncio.current_task()))
        inner_runs.current.set(None)
        try:
            claim = functools.partial(self._claim, thread, run_id, place)
            state, ours, hold = await self._writer.change(thread, claim, durable=False)
            self._unreadable.pop(thread, None)
            feed.fail(ThreadBusy(holds.UNDO_MESSAGE) if hold and state.job else None)
            if hold:
                feed.tell(FeedLevel.STATUS)
            if hold == "policy_missing":
                log.warning("Run %s stays queued. %s", run_id, holds.MESSAGES[hold])
            if ours and state.job:
                await self._extensions.job_handlers[run_id.partition("_")[0]](state)
                self.assigned.pop(run_id, None)
            elif ours:
                run = state.runs[run_id]
                place = place or await self._place(thread, run)
                detached_writes = self._detached_writes_of(place.root_thread)
                driver = Driver(
                    self._store, state, self._assembler.setup_for(self, thread, run, place, detached_writes)
                )
                if self._phase != "open":
                    driver.close(self._phase)
                self._drivers[thread] = driver
                try:
                    await driver.drive()
                finally:
                    del self._drivers[thread]
                self._writer.remember(state := driver.state)
            elif place and run_id in state.runs and self.is_open:  # the parent was taken over, but not this subagent
                await asyncio.sleep(_UNQUEUED_EVERY)
            done = state.run(run_id)
            if done and self.assigned.get(run_id) is assignment:  # or it has been resumed or decided meanwhile
                if done.ended:
                    self._forget(run_id, done.status)
                elif done.status == "waiting" and assignment:
                    self._shelve(run_id, assignment)
            if ours:
                self._tasks.wakeup.set()
        except RuntimeUnavailable:
            pass
        except Exception as error:
            feed.fail(error if isinstance(error, BackstayError) else BackstayError(redact(describe(error))))
            if not isinstance(error, StoreError):
                log.error("%s cannot be driven: %s", run_id, describe(error))
            if isinstance(error, StoreDamaged | StoreTooNew) and thread in self._roots:
                self._set_aside(thread, error)
            else:
                await asyncio.sleep(0.5 if self._phase == "open" else 0)  # or the next scan would be at it at once
        finally:
            del self.driving[thread]
            self._roots.discard(thread)
            self._let_go(thread)
        return state

    def _set_aside(self, thread: str, error: Exception) -> None:
        """Keep a thread that cannot be read here out of the others' way, and free for a worker that can read it."""
        if thread not in self._unreadable:
            log.error("%s", error)
            if not self._detached_writes.get(thread):
                self.give_back(thread)
        self._unreadable[thread] = time.monotonic() + _RECONSIDER_EVERY + len(self._unreadable) / _REREAD_A_SECOND
        self._tasks.wakeup.set()

    def _claim(
        self, thread: str, run_id: str, place: RunPlacement | None, change: JournalWrite
    ) -> tuple[State, bool, holds.Reason | None]:
        """Return the thread's state, whether it is now ours, and the hold that keeps it from us if there is one."""
        record, state = change.thread(thread), change.state(thread)
        if thread in self._unreadable:  # The cause may be a subagent's thread, which raises here if it still is.
            for below in threads.below(change.db, thread):
                if run_id in ancestors(below.id):
                    change.state(below.id)
        run = state.runs.get(run_id)
        is_ready = record.run == run_id and not (place or (run and run.halt)) and is_free(self._store, record.owner)
        hold = holds.find(change.db, run_id) if is_ready else None
        if hold == "restored" or (is_ready and run and self.note_missing_policy(change.db, thread, run)):
            self.unfit[run_id] = _Refusal(thread, record.head, lacks_files=False)
            if record.owner == self._store.owner:
                threads.set_owner(change.db, record.key, None)
            return state, False, hold or "policy_missing"
        state, ours = self._take(change, record, state, run_id, place)
        if ours and hold:
            holds.remove(change.db, run_id)
        if ours and is_ready and run and (terms := run.submitted.terms.tightened(self.terms)) != run.submitted.terms:
            change.add(thread, run_id, [e.TermsChanged(terms)], wake=False)  # they bind whoever drives it next
            state = change.states[thread]
        return state, ours, None

    def note_missing_policy(self, db: Connection, thread: str, run: RunState) -> bool:
        """Return whether the run needs a policy that this runtime lacks. If so, store that for those who look."""
        if self.terms.policy or not run.submitted.terms.policy:
            return False
        if holds.find(db, run.id) is None:
            holds.put(db, run.id, thread, "policy_missing")
        return True

    def _take(
        self, change: JournalWrite, record: threads.ThreadRecord, state: State, run_id: str, place: RunPlacement | None
    ) -> tuple[State, bool]:
        thread = record.id
        self._behind_others.pop(run_id, None)
        if record.run != run_id and run_id in state.runs and run_id in self.assigned:
            self._behind_others[run_id] = thread  # so what is ahead of it must be driven too
        if record.run != run_id or not is_free(self._store, record.owner) or (self._phase != "open" and not place):
            return state, False
        run = state.runs.get(run_id)
        if run and not (place or run.halt or self.can_drive(run, change.db)):
            self.unfit[run_id] = _Refusal(thread, record.head, lacks_files=False)
            return state, False
        needs_none = run.halt if run else record.owner == self._store.owner  # an undo that was planned here
        if not (place or needs_none) and self._locality.lacks(change.db, thread):
            self.unfit[run_id] = _Refusal(thread, record.head, lacks_files=True)
            if record.owner == self._store.owner:
                threads.set_owner(change.db, record.key, None)
            return state, False
        orphaned = record.owner not in (None, self._store.owner)
        if run and not (place or run.halt) and run.crashes + orphaned >= _SUSPECT and not self._is_cleared(thread):
            return state, False
        if run and orphaned and run.status != "waiting":
            change.add(thread, run_id, [e.Crashed(overtaken=not self._store.is_dead(record.owner or ""))], wake=False)
        threads.set_owner(change.db, record.key, self._store.owner)
        self.unfit.pop(run_id, None)
        return change.states[thread], True

    def _is_cleared(self, thread: str) -> bool:
        """Runs that were there at several crashes go one at a time, so that only the one that causes them fails."""
        other = self._drivers.get(self._suspect)
        run = other and next(iter(other.state.runs.values()), None)
        if self._suspect != thread and self._suspect in self.driving and (other is None or (run and run.crashes)):
            return False
        self._suspect = thread
        return True

    def can_drive(self, run: RunState, db: Connection) -> bool:
        return self.agent_of(run.id, run.submitted, db) is not None and (
            run.model is None or self._model(run) is not None
        )

    def _model(self, run: RunState) -> Models | None:
        """The run's own model. One that has a key of its own is not stored, so only its giver has it."""
        assignment = self.assigned.get(run.id) or self._ended.get(run.id)
        if assignment and assignment.model is not None:
            return assignment.model
        if run.model and "profile" in run.model[0] and self._extensions.stored_agents:
            return self._extensions.stored_agents.models.get(run.model[0]["profile"])
        return revive(run.model) if run.model else None

    async def _place(self, thread: str, run: RunState) -> RunPlacement:
        agent = None if run.halt else self.agent_of(run.id, run.submitted)
        if not (agent or run.halt):  # the catalog has dropped it since the claim, to make room
            agent = await self._store.read(functools.partial(self.agent_of, run.id, run.submitted))
        return RunPlacement(agent, thread, model=self._model(run))

    def _detached_writes_of(self, thread: str) -> DetachedWrites:
        if thread not in self._detached_writes:
            self._detached_writes[thread] = DetachedWrites(self._tasks, self._writer, lambda: self._let_go(thread))
        return self._detached_writes[thread]

    def _let_go(self, thread: str) -> None:
        """A driver gives its thread up with its last commit, unless a straggler kept it. Then it happens here."""
        detached_writes = self._detached_writes.get(thread)
        if detached_writes is not None and not detached_writes and thread not in self.driving:
            del self._detached_writes[thread]
            if detached_writes.were_any:
                self.give_back(thread)

    def _release(self, thread: str, db: Connection) -> None:
        if thread not in self.driving:
            for record in filter(None, (threads.find(db, thread), *threads.below(db, thread))):
                if record.owner == self._store.owner:
                    threads.set_owner(db, record.key, None)

    async def forget_ended(self) -> None:
        """Drop what was assigned here but ended elsewhere."""
        mine = list(self.assigned)
        for run, record in await self._store.read(lambda db: [(each, runs.find(db, each)) for each in mine]):
            if record is None or (record.status not in runs.UNFINISHED and record.thread not in self.driving):
                self._forget(run, record.status if record else "deleted")

    def _shelve(self, run: str, old: Assignment) -> None:
        """A waiting run keeps nothing of its starter's, and no entry at all if it would be adopted anyway."""
        if self._settings.drive == "all" and not self._is_special(old):
            del self.assigned[run]
        else:
            self.assigned[run] = Assignment(old.agent, old.model, _NO_CONTEXT)

    def _is_special(self, old: Assignment) -> bool:
        agent = old.agent
        is_known = agent and (agent.stored_version or agent is self._settings.agents.get(agent.name))
        return bool(agent and (old.model is not None or not is_known))

    def _forget(self, run: str, status: str) -> None:
        """The latest runs keep an agent or a model that only their starter had, for a resume or an undo."""
        self._behind_others.pop(run, None)
        if (old := self.assigned.pop(run, None)) and self._is_special(old) and status != "deleted":
            self._ended[run] = Assignment(old.agent, old.model, _NO_CONTEXT)
            if len(self._ended) > _REMEMBERED:
                del self._ended[next(iter(self._ended))]

    def close(self, phase: ShutdownPhase) -> None:
        self._phase = phase
        for driver in self._drivers.values():
            driver.close(phase)
