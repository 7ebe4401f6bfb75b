"""Drives one run until it ends or waits: decide, plan, commit, and only then act.

1. Steps are planned against a draft. Nothing is done in the world until the draft that announces it is on disk.
2. A commit is conditional. If another process got in first, the draft is dropped, and the steps are decided again.
3. What an attempt or a call returned is kept in hand until a commit has it, so no miss or full disk loses it.
"""

import asyncio
import contextlib
import time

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
from backstay.loop.unread import carry_over
from backstay.loop.validation import AnswerValidator

# How long a draft waits for the next step's plan, in the hope of sharing a commit with it.
LINGER = 0.05


class Driver:
    def __init__(self, store: Store, state: State, setup: RunSetup) -> None:
        self.state = state
        self._store, self._setup, self._feed, self._id = store, setup, setup.feed, setup.run.id
        self._asking, self._judging = ModelStep(setup), AnswerValidator(setup)
        self._performing = CallExecutor(setup, self._append)
        self._calling = CallAdmission(setup, self._performing)
        self._facts = d.RunFacts(setup.tools.reads, setup.seconds, setup.agent.output_format is not None)
        self._phase: d.ShutdownPhase = "open"
        self._wake = asyncio.Event()
        self._draft = Draft(state)
        self._plan: tuple[d.Step, asyncio.Task[StepPlan], float] | None = None
        self._staged: dict[str, tuple[StepPlan, int]] = {}
        self._flying: dict[str, tuple[asyncio.Task[Bodies], Preview]] = {}
        self._aborted: set[asyncio.Task[Bodies]] = set()
        self._in_hand: list[tuple[str, Bodies, Preview]] = []
        self._stale = self._gone = False

    def close(self, phase: d.ShutdownPhase) -> None:
        self._phase = phase
        self._asking.closing = self._performing.closing = True
        self._wake.set()

    async def drive(self) -> None:
        watcher = self._setup.observer
        watched = watcher.stretch(self.state.runs[self._id]) if watcher else contextlib.nullcontext()
        with watched, self._feed.listening(FeedLevel.STATUS) as self._wake:
            try:
                while not self._gone:
                    try:
                        await self._advance()
                    except Exception as error:
                        await self._survive(error)
            finally:
                self.close("closed")
                self._drop_plan()
                for task, preview in self._flying.values():
                    preview.open = False
                    task.cancel()
                self._feed.fail(None)
                if self._flying:
                    await asyncio.wait([task for task, _ in self._flying.values()])
                await self._setup.resources.close()

    async def _advance(self) -> None:
        self._wake.clear()
        if self._stale or self._feed.head > self.state.head:
            return await self._refresh()
        for key, (task, preview) in list(self._flying.items()):
            if task.done():
                del self._flying[key]
                self._aborted.discard(task)
                self._in_hand.append((key, () if task.cancelled() else task.result(), preview))
                self._take_in(*self._in_hand[-1][:2])
        run = self._draft.state.runs[self._id]
        step = d.decide(run, self._facts, self._flying.keys() | self._staged.keys(), clock.now(), self._phase)
        if self._plan and self._plan[0] != step:
            self._drop_plan()
        if isinstance(step, d.Idle):
            return await (self._commit() if self._draft.entries else self._idle(step))
        move = StepPlan([step.body]) if isinstance(step, d.Record) else await self._planned(step, run)
        if move is None:
            return None
        if self._setup.observer:
            move = self._setup.observer.planned(run, move)
        self._draft.add(self._id, *move.bodies)
        self._draft.caps.update(move.caps)
        if move.effect:
            self._staged[move.key] = (move, self._draft.state.head)
        return await self._commit(leaving=True) if isinstance(step, d.ReleaseThread) else None

    async def _idle(self, step: d.Idle) -> None:
        for key, (task, _) in self._flying.items():
            if key in step.abort and task not in self._aborted:
                self._aborted.add(task)
                asyncio.get_running_loop().call_soon(task.cancel)  # once it has begun, so that it can say how it ended
        await pause(self._wake, step.until and step.until - clock.now())

    async def _planned(self, step: d.Step, run: RunState) -> StepPlan | None:
        """The step's move, once it is known. Planning may run users' code, so meanwhile the run stays responsive."""
        if self._plan is None and self._is_quick(step):
            return await self._make_plan(step, run)
        if self._plan is None:
            task = asyncio.create_task(self._make_plan(step, run))
            self._plan = (step, task, time.monotonic() + LINGER)
            await asyncio.sleep(0)  # which is all that most plans need
            if not task.done():
                task.add_done_callback(self._wake_up)
        _, task, linger = self._plan
        if task.done():
            self._plan = None
            return task.result()
        if self._draft.entries and time.monotonic() >= linger:
            await self._commit()
        else:
            await pause(self._wake, linger - time.monotonic() if self._draft.entries else self._facts.seconds and 0.1)
        return None

    def _is_quick(self, step: d.Step) -> bool:
        """Whether its plan waits for nothing and nobody, and so needs no task of its own."""
        setup = self._setup
        if not setup.tools.is_open:
            return False
        if isinstance(step, d.StartCall) and (tool := setup.tools.get(step.call.call.name)):
            plain = not (
                step.call.started or step.call.decided or setup.detached_writes or tool.function.needs or tool.cost
            )
            return plain and setup.gate.is_quick(tool)
        return isinstance(step, d.CallModel) and not setup.meter.is_blocked

    async def _make_plan(self, step: d.Step, run: RunState) -> StepPlan:
        state, setup = self._draft.state, self._setup
        match step:
            case _ if not setup.tools.is_open and isinstance(step, d.BeginRun | d.CallModel | d.StartCall):
                return await self._asking.open_tools()
            case d.BeginRun():
                return await self._asking.begin(run)
            case d.ReadMessage() if unread := state.unread_before(run):
                return await carry_over(unread, setup.hooks)
            case d.ReadMessage():
                return await self._asking.hear(run)
            case d.CallModel():
                return await self._asking.ask(state, run)
            case d.ValidateReply():
                return await self._judging.judge(run, submits=self._asking.submits())
            case d.StartCall(call) if call.call.name == SUBMIT and self._facts.structured and not run.reply:
                return await self._judging.submit(run, call)
            case d.StartCall(call):
                return await self._calling.start(state, run, call)
            case d.CancelSubagent(started):
                return StepPlan(await setup.subagents.recall(started))
        assert isinstance(step, d.ReleaseThread)
        await setup.resources.close()
        return StepPlan([step.body] if step.body else [])

    async def _commit(self, *, leaving: bool = False) -> None:
        draft, owner = self._draft, self._store.owner
        release = leaving and not self._setup.detached_writes
        withdraw = leaving
        for _, _, preview in self._in_hand:
            preview.open, withdraw = False, withdraw or preview.shared > 0
        streaming = (
            [source for source, preview in self._feed.previews.items() if self._is_flying(preview)] if withdraw else []
        )

        def commit(db: Connection) -> None:
            draft.save(db, owner)
            if leaving and (run := draft.state.run(self._id)) and run.ended:
                for hook in self._setup.end_hooks:
                    hook(db, run)
            if withdraw:
                previews.withdraw(db, draft.state.thread, streaming)
            if release:
                threads.set_owner(db, draft.state.key, None)

        shared = (leaving and self._setup.end_hooks) or (
            draft.caps and any(cap.scope[0] != "run" for cap in draft.caps)
        )
        try:
            await self._store.write(commit, owned=not shared)
        except WriteConflict:
            self._stale = True
        except CapExceeded as refusal:
            self._setup.meter.refused(draft.state.run(self._id) or self.state.runs[self._id], refusal)
            self._restart()
        else:
            self.state, self._draft, self._in_hand, self._gone = draft.state, Draft(draft.state), [], leaving
            for key, (move, source) in self._staged.items():
                preview = self._feed.begin(source)
                self._flying[key] = (asyncio.create_task(self._fly(move, preview)), preview)
            self._staged.clear()
            if self._setup.observer:
                self._setup.observer.committed(draft.entries)
            self._feed.fail(None)
            self._feed.committed = not leaving
            self._feed.tell(FeedLevel.STATUS if leaving else FeedLevel.ENTRY, self.state.head)

    async def _fly(self, move: StepPlan, preview: Preview) -> Bodies:
        assert move.effect
        try:
            return await move.effect(preview)
        finally:
            self._wake.set()  # a done callback would take one more turn of the event loop

    async def _append(self, body: e.EntryBody) -> None:
        """An entry from a call in flight. It goes in at once, as from outside, and the loop catches up."""
        known = self.state

        def append(db: Connection) -> int:
            if (thread := threads.find(db, known.thread)) is None:
                raise WriteConflict
            draft = Draft(load(db, thread, known))
            draft.add(self._id, body)
            draft.save(db, self._store.owner)
            return draft.state.head

        self._feed.tell(FeedLevel.STATUS, await self._store.write(append))

    async def _refresh(self) -> None:
        def read(db: Connection) -> State | None:
            thread = threads.find(db, self.state.thread)
            return load(db, thread, self.state) if thread and thread.owner == self._store.owner else None

        heard = self._feed.head
        state = await self._store.read(read)
        self._stale = False
        if state is None or self._id not in state.runs:
            self._gone = True
        else:
            self._feed.head = min(heard, state.head) if self._feed.head == heard else self._feed.head
            self.state = state
            self._restart()

    def _restart(self) -> None:
        self._drop_plan()
        self._staged.clear()
        self._draft = Draft(self.state)
        for key, bodies, _ in self._in_hand:
            self._take_in(key, bodies)

    def _take_in(self, key: str, bodies: Bodies) -> None:
        """Unless the journal has it already: a commit that reported an error may still have reached the disk."""
        run = self._draft.state.runs[self._id]
        if key == "" or (run.attempt if key == d.MODEL else (call := run.call(key)) and not call.asked):
            self._draft.add(self._id, *bodies)

    async def _survive(self, error: Exception) -> None:
        """While the store fails, say so and keep trying. Any other error is a fault, and fails the run."""
        if isinstance(error, StoreTooNew) and all(task.done() for task, _ in self._flying.values()):
            raise error  # Only a newer worker can go on with it.
        self._stale = True
        problem = redact(storable(describe(error)))
        if not isinstance(error, StoreError) and not any(key == "" for key, _, _ in self._in_hand):
            log.error("Run %s met an unexpected error: %s", self._id, problem)
            self._in_hand = [("", [e.Halted("failed", "internal_error", problem)], Preview())]
            return
        if self._feed.error is None:
            log.error("Run %s cannot go on for now: %s", self._id, problem)
        self._feed.fail(error if isinstance(error, StoreError) else StoreError(problem))
        self._gone = self._phase != "open"
        self._wake.clear()
        await pause(self._wake, 0 if self._gone else 0.5)

    def _is_flying(self, preview: Preview) -> bool:
        return any(preview is each for _, each in self._flying.values())

    def _drop_plan(self) -> None:
        if self._plan:
            self._plan[1].cancel()
            self._plan = None

    def _wake_up(self, _: object) -> None:
        self._wake.set()
