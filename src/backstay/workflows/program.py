"""Links a workflow's function to the loop, and checks that a run still fits the code before it is driven.

The function is given results while they are still in the driver's draft, so that a result and the next intent share
one commit. If that draft is dropped, the next one nearly always has the same results in the same order. When it does
not, the function starts again.
"""

import dataclasses
import functools
import traceback
from collections.abc import Sequence

from backstay.core.agent import Agent
from backstay.core.caller import RunInfo
from backstay.core.errors import CallFailed
from backstay.core.log import log
from backstay.core.messages import Call, storable
from backstay.core.names import ancestors
from backstay.core.redact import excerpt, redact
from backstay.engine import inputs
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.store import Connection, Store
from backstay.loop.call_endings import unfinished_call
from backstay.loop.draft import Draft, load
from backstay.loop.invocation import describe
from backstay.loop.model_step import call_id
from backstay.loop.protocols import Bodies
from backstay.loop.state import CallState, RunState, State
from backstay.loop.state.call import Wait
from backstay.workflows.definition import Workflow
from backstay.workflows.event_loop import ONLY_FLOW, outside_tasks
from backstay.workflows.execution import FlowExecution
from backstay.workflows.flow import MAX_OPEN_CALLS, Flow
from backstay.workflows.history import FlowHistory

# How many results are replayed before other runs get a turn on the event loop.
_RESULTS_AT_ONCE = 200
_ABANDONED = "the workflow no longer awaits it"


class WorkflowProgram:
    """The loop's `Program` for one run of a workflow. A trial of a past run sets the `times` that that one read."""

    def __init__(self, store: Store, workflow: Workflow, run: RunInfo) -> None:
        self.times: Sequence[float] = ()
        self._store = store
        self._workflow = workflow
        self._run = run
        self._history = FlowHistory(run.id)
        self._execution: FlowExecution | None = None
        # The history has the thread up to `_head`, which was so many requests and results, and then part of a draft.
        self._head = 0
        self._committed_lengths = (0, 0)
        self._draft: Draft | None = None
        self._taken_from_draft = 0

    async def advance(self, committed: State, draft: Draft) -> Bodies:
        """Give the function the results that it has not had, and return the entries for what it does next."""
        if self._draft is None and self._execution is None:
            # The function starts again after a wait, and must find the same context whatever its calls have changed.
            context = inputs.read_context(self._workflow, draft.state.runs[self._run.id].submitted.context)
            self._run = dataclasses.replace(self._run, context=context)
        if draft is not self._draft:
            await self._follow(committed, draft)
        self._take_from_draft()
        execution = await self._caught_up()
        run = draft.state.runs[self._run.id]
        if execution.divergence:
            advice = "It must do the same whenever it is given the same results. Fix that, then resume the run."
            return [_failure("nondeterminism", f"{execution.divergence} {advice}")]
        if execution.output is not None:
            return [e.Answered(execution.output)]
        if execution.error:
            trace = "".join(traceback.format_exception(execution.error))
            log.warning("Workflow %r raised in run %s:\n%s", self._workflow.name, run.id, redact(trace))
            reason = "call_failed" if isinstance(execution.error, CallFailed) else "exception"
            return [_failure(reason, f"The workflow raised {excerpt(describe(execution.error))}")]
        withdrawals = [
            unfinished_call(call, _ABANDONED)
            for call in (run.calls if execution.abandoned else ())
            if self._history.indexes[call.call.id] in execution.abandoned and _is_idle(call)
        ]
        bodies = withdrawals or self._new_requests(execution, run, draft.state)
        if not (bodies or run.calls):
            return [_failure("exception", f"The workflow awaits something that will never happen. {ONLY_FLOW}")]
        return bodies

    async def close(self) -> None:
        """Discard the function where it stands."""
        if execution := self._execution:
            self._execution = None
            await outside_tasks(execution.close)

    async def replay(self, state: State) -> str | None:
        """Run the function against the journal, without acting. Return how it differs, or None."""
        try:
            await self._read_up_to(state)
            return (await self._caught_up()).divergence
        finally:
            await self.close()

    async def _follow(self, committed: State, draft: Draft) -> None:
        """Move on from a draft that has been committed or dropped."""
        history = self._history
        first, seen = self._committed_lengths[1], []
        if self._draft and self._draft.state is committed:
            self._take_from_draft()
            self._head = committed.head
        else:
            seen = history.results[first : self._execution.delivered] if self._execution else []
            self._draft = None
            history.cut(*self._committed_lengths)
            try:
                await self._read_up_to(committed)
            except BaseException:
                await self.close()  # What it has seen can no longer be compared.
                raise
        self._committed_lengths = (len(history.requests), len(history.results))
        self._draft, self._taken_from_draft = draft, 0
        if seen:
            self._take_from_draft()
            if history.results[first : first + len(seen)] != seen:
                await self.close()

    def _take_from_draft(self) -> None:
        assert self._draft
        self._history.add(self._draft.entries[self._taken_from_draft :])
        self._taken_from_draft = len(self._draft.entries)

    async def _read_up_to(self, state: State) -> None:
        def read(db: Connection) -> list[e.Entry]:
            thread = threads.find(db, state.thread)
            assert thread
            return list(threads.read(db, thread._replace(head=state.head), self._head, of_run=self._run.id))

        if self._head < state.head:
            self._history.add(await self._store.read(read))
            self._head = state.head

    async def _caught_up(self) -> FlowExecution:
        if self._execution is None:
            self._execution = FlowExecution(self._history, self._main, self.times)
        while self._execution.is_behind:
            await outside_tasks(functools.partial(self._execution.catch_up, _RESULTS_AT_ONCE))
        return self._execution

    async def _main(self, execution: FlowExecution) -> str:
        # Tools may have changed the run's context since, and each execution must see the same.
        info = dataclasses.replace(self._run, context=inputs.read_context(self._workflow, self._history.context))
        return await self._workflow.execute(Flow(execution, self._workflow.targets, info), self._history.input)

    def _new_requests(self, execution: FlowExecution, run: RunState, state: State) -> Bodies:
        """Return the requests that the journal lacks, in order, for as long as there is room for their calls."""
        bodies: list[e.EntryBody] = []
        proposed = 0
        for index in range(len(self._history.requests), len(execution.requests)):
            if isinstance(request := execution.requests[index], e.CallProposed):
                if len(run.calls) + proposed >= MAX_OPEN_CALLS:
                    break
                request = e.CallProposed(call_id(state.calls_made + proposed), request.tool, request.arguments)
                proposed += 1
            bodies.append(request)
            if index in execution.abandoned and isinstance(request, e.CallProposed):
                bodies.append(unfinished_call(CallState(Call(request.tool, "", request.call), ""), _ABANDONED))
        return bodies


def _is_idle(call: CallState) -> bool:
    """Return whether a call can be closed with no effect: it has not started, or it is a read that waits."""
    if call.intent is None:
        return True
    return call.intent.effect == "read" and not call.intent.child and isinstance(call.phase, Wait)


def _failure(reason: str, message: str) -> e.Halted:
    return e.Halted("failed", reason, redact(storable(message)), drain=True)


async def find_divergence(store: Store, state: State, run: RunState, agent: Agent) -> str | None:
    """Return how a run, or an unfinished run below it, differs from its workflow's code. Return None if none does."""
    if run.submitted.workflow != agent.is_workflow:
        was, now = ("a workflow", "an agent") if run.submitted.workflow else ("an agent", "a workflow")
        return f"The run was started when {agent.name!r} was {was}, and it is now {now}."
    if isinstance(agent, Workflow) and run.read_numbers and not run.answer:
        parent = next(iter(ancestors(run.id)), None)
        thread = await store.read(lambda db: threads.find(db, state.thread)) if parent else None
        root = thread.root if thread and thread.root else state.thread
        info = RunInfo(run.id, state.thread, agent.name, run.submitted.caller, None, root, parent)
        if problem := await WorkflowProgram(store, agent, info).replay(state):
            return redact(storable(f"Workflow {agent.name!r} no longer does what its run did. {problem}"))
    for call in run.calls:
        child = call.intent.child if call.intent and not call.result else None
        tool = agent.find_tool(call.call.name) if child else None
        if child and tool and tool.subagent and any(each.is_workflow for each in tool.subagent.with_subagents()):
            below = await store.read(functools.partial(_state_of, child))
            child_run = below.run(child) if below else None
            if below and child_run and (problem := await find_divergence(store, below, child_run, tool.subagent)):
                return problem
    return None


def _state_of(thread: str, db: Connection) -> State | None:
    record = threads.find(db, thread)
    return load(db, record) if record else None
