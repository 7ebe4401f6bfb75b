"""Drives one run until it ends or waits: decide, plan, commit, and only then act.

1. Steps are planned against a draft. Nothing is done in the world until the draft that announces it is on disk.
2. A commit is conditional. If another process got in first, the draft is dropped, and the steps are decided again.
3. What an effect returned is kept until a commit has it, so neither a conflict nor a full disk loses it.

So an effect is first *staged* in the draft, then *in flight* as a task, and then *uncommitted* until its entries are
on disk.
"""

import asyncio
import contextlib
import time
from typing import assert_never

import msgspec

from backstay.core.errors import StoreError, StoreTooNew
from backstay.core.log import log
from backstay.core.messages import storable
from backstay.core.output import SUBMIT
from backstay.core.redact import redact
from backstay.journal import clock, previews, threads
from backstay.journal import entries as e
from backstay.journal.store import Connection, Store
from backstay.loop import decide as d
from backstay.loop.admission import CallAdmission
from backstay.loop.draft import CapExceeded, Draft, WriteConflict, load
from backstay.loop.execution import CallExecutor
from backstay.loop.feed import FeedLevel, Preview, pause
from backstay.loop.invocation import describe
from backstay.loop.model_step import ModelStep
from backstay.loop.protocols import Bodies, RunSetup, StepPlan
from backstay.loop.state import RunState, State
from backstay.loop.state.call import AwaitingApproval, AwaitingResult, Proposed, Resolved
from backstay.loop.state.workflow_calls import is_deciding
from backstay.loop.unread import carry_over
from backstay.loop.validation import AnswerValidator

# How long a draft waits for the next step's plan, in the hope of sharing a commit with it.
LINGER = 0.05
# How often a run's time limit is checked while a plan is being made.
_TIME_CHECK_SECONDS = 0.1
_STORE_RETRY_SECONDS = 0.5
# The key of the entry that fails a run after an unexpected error, which is kept like an effect's entries.
_INTERNAL_ERROR = ""


class _PendingPlan(msgspec.Struct, frozen=True):
    """A plan that is being made. At `commit_at`, on the monotonic clock, the draft is committed without it."""

    step: d.PlannedStep
    task: asyncio.Task[StepPlan]
    commit_at: float


class _RunningEffect(msgspec.Struct, frozen=True):
    task: asyncio.Task[Bodies]
    preview: Preview


class _FinishedEffect(msgspec.Struct, frozen=True):
    key: str
    bodies: Bodies
    preview: Preview


class Driver:
    """Drives the run of `setup` on a thread that this process owns. `state` is the thread as last committed."""

    def __init__(self, store: Store, state: State, setup: RunSetup) -> None:
        self.state = state
        self._store = store
        self._setup = setup
        self._feed = setup.feed
        self._run_id = setup.run.id
        structured = setup.agent.output_format is not None
        self._facts = d.RunFacts(setup.tools.reads, setup.seconds, structured, handoffs=setup.tools.handoffs)
        self._handoffs = state.runs[self._run_id].handoffs
        # Whether it stopped because another agent has the run now. This process still owns the thread.
        self.has_handed_off = False

        self._model = ModelStep(setup)
        self._validator = AnswerValidator(setup)
        self._executor = CallExecutor(setup, self._append)
        self._admission = CallAdmission(setup, self._executor)

        self._draft = Draft(state)
        self._pending_plan: _PendingPlan | None = None
        # Each staged plan is kept with the position of the entry that announces its effect.
        self._staged: dict[str, tuple[StepPlan, int]] = {}
        self._in_flight: dict[str, _RunningEffect] = {}
        self._aborted: set[asyncio.Task[Bodies]] = set()
        self._uncommitted: list[_FinishedEffect] = []

        self._wake = asyncio.Event()
        self._shutdown: d.ShutdownPhase = "open"
        self._is_stale = False
        self._is_done = False

    def close(self, phase: d.ShutdownPhase) -> None:
        """Tell the driver that the runtime is closing, so that it puts the run back in the queue."""
        self._shutdown = phase
        self._model.closing = self._executor.closing = True
        self._wake.set()

    async def drive(self) -> None:
        """Take steps until the run ends, waits, or is no longer this process's to drive."""
        observer = self._setup.observer
        observed = observer.observe_run(self.state.runs[self._run_id]) if observer else contextlib.nullcontext()
        with observed, self._feed.listening(FeedLevel.STATUS) as self._wake:
            try:
                while not self._is_done:
                    try:
                        await self._advance()
                    except Exception as error:
                        await self._handle_error(error)
            finally:
                await self._clean_up()

    async def _advance(self) -> None:
        """Decide one step, and add it to the draft. The draft is committed once there is nothing more to add."""
        self._wake.clear()
        if self._is_stale or self._feed.head > self.state.head:
            await self._reload()
            return
        if self._in_flight:
            self._collect_finished()
        if self._draft.deferrals:  # Its result may be in the store already, which only the commit finds out.
            await self._commit()
            self._is_stale = True
            return

        run = self._draft.state.runs[self._run_id]
        if run.handoffs != self._handoffs:
            if self._draft.entries:
                await self._commit()
            else:
                self._is_done = self.has_handed_off = True
            return
        self._setup.context.follow(run.context)
        program = self._setup.program
        if program and is_deciding(run) and (proposed := await program.advance(self.state, self._draft)):
            self._draft.add(self._run_id, *proposed)
            return
        step = d.decide(run, self._facts, self._in_flight.keys() | self._staged.keys(), clock.now(), self._shutdown)
        if self._pending_plan and self._pending_plan.step != step:
            self._drop_plan()

        if isinstance(step, d.Idle):
            await (self._commit() if self._draft.entries else self._idle(step))
            return
        if isinstance(step, d.Record):
            plan = StepPlan([step.body])
        elif self._pending_plan is None and self._is_quick(step):
            plan = await self._make_plan(step, run)
        elif finished := await self._plan_in_background(step, run):
            plan = finished
        else:
            return

        if self._setup.observer:
            plan = self._setup.observer.planned(run, plan)
        self._draft.add(self._run_id, *self._setup.context.merged(plan.bodies, run.context))
        self._draft.caps.update(plan.caps)
        if plan.effect:
            self._staged[plan.key] = (plan, self._draft.state.head)
        if isinstance(step, d.ReleaseThread):
            await self._commit(leaving=True)

    # Planning

    async def _make_plan(self, step: d.PlannedStep, run: RunState) -> StepPlan:
        state, setup = self._draft.state, self._setup
        if not setup.tools.is_open and isinstance(step, d.BeginRun | d.CallModel | d.StartCall):
            return await self._model.open_tools()
        match step:
            case d.CallModel():
                if state.is_unanswered and (unread := state.unread_before(run)):
                    return await carry_over(unread, setup.hooks)
                return await self._model.plan_request(state, run)
            case d.StartCall():
                if step.call.call.name == SUBMIT and self._facts.structured and not run.reply:
                    return await self._validator.plan_submission(run, step.call)
                return await self._admission.plan_call(state, run, step.call)
            case d.BeginRun():
                return await self._model.plan_start(state, run)
            case d.ReadMessage():
                if unread := state.unread_before(run):
                    return await carry_over(unread, setup.hooks)
                return await self._model.plan_reading(run)
            case d.ValidateReply():
                return await self._validator.plan_reply(run, submits=self._model.answers_by_tool())
            case d.CancelSubagent():
                return StepPlan(await setup.subagents.recall(step.intent, resumable=run.reopens_calls))
            case d.ReleaseThread():
                if isinstance(step.body, e.Ended):
                    for finish in setup.before_end:
                        await finish()
                await setup.resources.close()
                return StepPlan([step.body] if step.body else [])
            case _:
                assert_never(step)

    def _is_quick(self, step: d.PlannedStep) -> bool:
        """Return whether the step's plan waits for nothing and nobody, and so needs no task of its own."""
        setup = self._setup
        if not setup.tools.is_open:
            return False
        if isinstance(step, d.StartCall) and (tool := setup.tools.get(step.call.call.name)):
            may_wait = setup.detached_writes or tool.function.needs or tool.cost or setup.hooks.covers("arguments")
            return isinstance(step.call.phase, Proposed) and not may_wait and setup.gate.is_quick(tool)
        return isinstance(step, d.CallModel) and not setup.meter.is_blocked and setup.mask is None

    async def _plan_in_background(self, step: d.PlannedStep, run: RunState) -> StepPlan | None:
        """Return the step's plan if it is ready. Otherwise wait a little and return None, to decide again.

        Planning may run users' code. It has a task of its own, so that the run can be cancelled meanwhile.
        """
        if self._pending_plan is None:
            task = asyncio.create_task(self._make_plan(step, run))
            self._pending_plan = _PendingPlan(step, task, commit_at=time.monotonic() + LINGER)
            await asyncio.sleep(0)  # Most plans need no more than this.
            if not task.done():
                task.add_done_callback(lambda _: self._wake.set())
        pending = self._pending_plan
        if pending.task.done():
            self._pending_plan = None
            return pending.task.result()
        if not self._draft.entries:
            await pause(self._wake, None if self._facts.seconds is None else _TIME_CHECK_SECONDS)
        elif (seconds_left := pending.commit_at - time.monotonic()) > 0:
            await pause(self._wake, seconds_left)
        else:
            await self._commit()
        return None

    def _drop_plan(self) -> None:
        if self._pending_plan:
            self._pending_plan.task.cancel()
            self._pending_plan = None

    # Committing

    async def _commit(self, *, leaving: bool = False) -> None:
        """Commit the draft, and start its effects. If `leaving`, the same commit gives up the thread."""
        draft, owner = self._draft, self._store.owner
        releases_thread = leaving and not self._setup.detached_writes
        withdraws_previews = leaving
        for finished in self._uncommitted:
            finished.preview.open = False
            withdraws_previews |= finished.preview.shared > 0
        still_streaming = self._streaming_sources() if withdraws_previews else []

        def commit(db: Connection) -> None:
            draft.save(db, owner)
            if leaving and (run := draft.state.run(self._run_id)) and run.ended:
                for hook in self._setup.end_hooks:
                    hook(db, run)
            if withdraws_previews:
                previews.withdraw(db, draft.state.thread, still_streaming)
            if releases_thread:
                threads.set_owner(db, draft.state.key, None)

        try:
            await self._store.write(commit, locks=draft.locks)
        except WriteConflict:
            self._is_stale = True
            return
        except CapExceeded as refusal:
            self._setup.meter.refused(draft.state.run(self._run_id) or self.state.runs[self._run_id], refusal)
            self._restart_draft()
            return

        self.state = draft.state
        self._draft = Draft(draft.state)
        self._uncommitted = []
        self._is_done = leaving
        for key, (plan, position) in self._staged.items():
            preview = self._feed.begin(position)
            self._in_flight[key] = _RunningEffect(asyncio.create_task(self._run_effect(plan, preview)), preview)
        self._staged.clear()
        if self._setup.observer:
            self._setup.observer.committed(draft.entries)
        if self._feed.error:
            self._feed.fail(None)
        self._feed.committed = not leaving
        self._feed.tell(FeedLevel.STATUS if leaving else FeedLevel.ENTRY, self.state.head)

    async def _append(self, body: e.EntryBody) -> None:
        """Commit an entry for a call in flight. It goes in at once, as if from outside, and the driver catches up."""
        known = self.state

        def append(db: Connection) -> int:
            if (thread := threads.find(db, known.thread)) is None:
                raise WriteConflict
            draft = Draft(load(db, thread, known))
            draft.add(self._run_id, body)
            draft.save(db, self._store.owner)
            return draft.state.head

        self._feed.tell(FeedLevel.STATUS, await self._store.write(append, locks=[known.thread]))

    async def _reload(self) -> None:
        """Fold what others have committed. Stop if it is no longer this run's turn, or this process's thread."""

        def read(db: Connection) -> State | None:
            thread = threads.find(db, self.state.thread)
            return load(db, thread, self.state) if thread and thread.owner == self._store.owner else None

        def release(db: Connection) -> None:
            if (thread := threads.find(db, self.state.thread)) and thread.owner == self._store.owner:
                threads.set_owner(db, thread.key, None)

        announced = self._feed.head
        state = await self._store.read(read)
        self._is_stale = False
        if state is None:
            self._is_done = True
            return
        if (upcoming := state.next_run()) is None or upcoming.id != self._run_id:
            # It was overtaken or withdrawn between the claim and its first commit, so nothing is in flight.
            if not self._setup.detached_writes:
                await self._store.write(release, locks=[state.thread])
            self.state = state
            self._is_done = True
            return
        if self._feed.head == announced:  # An announced position that the store lacks must not be awaited for ever.
            self._feed.head = min(announced, state.head)
        self.state = state
        self._restart_draft()

    def _restart_draft(self) -> None:
        """Drop all that was planned, and begin a draft that holds only what finished effects returned."""
        self._drop_plan()
        self._staged.clear()
        self._draft = Draft(self.state)
        for finished in self._uncommitted:
            self._add_to_draft(finished)

    # Effects

    async def _run_effect(self, plan: StepPlan, preview: Preview) -> Bodies:
        assert plan.effect
        try:
            return await plan.effect(preview)
        finally:
            self._wake.set()  # A done callback would take one more turn of the event loop.

    def _collect_finished(self) -> None:
        for key, effect in list(self._in_flight.items()):
            if effect.task.done():
                del self._in_flight[key]
                self._aborted.discard(effect.task)
                finished = _FinishedEffect(key, () if effect.task.cancelled() else effect.task.result(), effect.preview)
                self._uncommitted.append(finished)
                self._add_to_draft(finished)

    def _add_to_draft(self, finished: _FinishedEffect) -> None:
        """Add a finished effect's entries to the draft, unless they are already committed.

        They may be, because a commit that reported an error can still have reached the disk.
        """
        run = self._draft.state.runs[self._run_id]
        if finished.key == d.MODEL:
            is_awaited = run.attempt is not None
        elif finished.key == _INTERNAL_ERROR:
            is_awaited = True
        else:
            call = run.call(finished.key)
            is_awaited = call is not None and not isinstance(call.phase, AwaitingApproval | AwaitingResult | Resolved)
        if is_awaited:
            self._draft.add(self._run_id, *self._setup.context.merged(finished.bodies, run.context))

    async def _idle(self, step: d.Idle) -> None:
        for key, effect in self._in_flight.items():
            if key in step.abort and effect.task not in self._aborted:
                self._aborted.add(effect.task)
                # The task is cancelled only once it has begun, so that it can say how it ended.
                asyncio.get_running_loop().call_soon(effect.task.cancel)
        await pause(self._wake, None if step.until is None else step.until - clock.now())

    def _streaming_sources(self) -> list[int]:
        """Return the positions of the entries whose effects are in flight, and whose previews must stay."""
        streaming = [effect.preview for effect in self._in_flight.values()]
        return [position for position, preview in self._feed.previews.items() if preview in streaming]

    # Errors and the end

    async def _handle_error(self, error: Exception) -> None:
        """While the store fails, report that and keep trying. Any other error is a bug, and fails the run."""
        if isinstance(error, StoreTooNew) and all(effect.task.done() for effect in self._in_flight.values()):
            raise error  # Only a newer worker can go on with the run.
        self._is_stale = True
        problem = redact(storable(describe(error)))
        is_failing = any(finished.key == _INTERNAL_ERROR for finished in self._uncommitted)
        if not isinstance(error, StoreError) and not is_failing:
            log.error("Run %s met an unexpected error: %s", self._run_id, problem)
            halted = e.Halted("failed", "internal_error", problem)
            self._uncommitted = [_FinishedEffect(_INTERNAL_ERROR, [halted], Preview())]
            return
        if self._feed.error is None:
            log.error("Run %s cannot go on for now: %s", self._run_id, problem)
        self._feed.fail(error if isinstance(error, StoreError) else StoreError(problem))
        self._is_done = self._shutdown != "open"
        self._wake.clear()
        await pause(self._wake, 0 if self._is_done else _STORE_RETRY_SECONDS)

    async def _clean_up(self) -> None:
        self.close("closed")
        self._drop_plan()
        for effect in self._in_flight.values():
            effect.preview.open = False
            effect.task.cancel()
        self._feed.fail(None)
        if self._in_flight:
            await asyncio.wait([effect.task for effect in self._in_flight.values()])
        if self._setup.program:
            await self._setup.program.close()
        await self._setup.resources.close()
