"""Puts together what the loop needs for one run, and runs subagents for it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec

from backstay import tracing
from backstay.context.composer import Composer
from backstay.context.window import ContextWindow
from backstay.core.agent import Agent
from backstay.core.budget import DEFAULT_STEPS, Budget
from backstay.core.caller import RunInfo
from backstay.core.endpoint import Endpoint
from backstay.core.errors import StoreError, StoreTooNew
from backstay.core.messages import Outcome, Text
from backstay.core.model import Models
from backstay.core.names import CHILD, ancestors, is_trial
from backstay.core.toolset import ToolsetContext
from backstay.engine import inner_runs, inputs, transitions
from backstay.engine.hub import Hub
from backstay.engine.transitions import JournalWrite, Submission
from backstay.guard.gate import PermissionGate
from backstay.guard.hooks import HookRunner
from backstay.guard.meter import BudgetMeter
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.store import Connection
from backstay.journal.terms import NO_TERMS, OuterAgent, OuterBudget, Terms, terms_of
from backstay.loop.draft import payer_of, root_agent_of
from backstay.loop.protocols import Bodies, PendingWrites, RunSetup
from backstay.loop.resources import Resources
from backstay.loop.state import RunState, State
from backstay.loop.toolbox import Toolbox


class RunOverrides(Protocol):
    """Keeps the runs of an evaluation away from the world."""

    def enter(self, run: RunInfo) -> tuple[RunInfo, Hub]: ...

    def adapt(self, setup: RunSetup) -> RunSetup: ...


@dataclass(frozen=True)
class RunPlacement:
    """A run's agent, and its place in a tree. `agent` is None for a run that only has to be wound down.

    `above` and `budgets` are those of the runs above it, the enclosing ones included.
    """

    agent: Agent | None
    root_thread: str
    above: tuple[Agent, ...] = ()
    budgets: tuple[OuterBudget, ...] = ()
    model: Models | None = None
    trial: RunOverrides | None = None
    # Those of the run at the top, which bind its subagents.
    terms: Terms = NO_TERMS


class Launcher(Protocol):
    def launch(self, thread: str, run: str, place: RunPlacement | None = None) -> asyncio.Task[State | None]: ...


def setup_for(
    hub: Hub, launcher: Launcher, thread: str, run: RunState, place: RunPlacement, stragglers: PendingWrites
) -> RunSetup:
    """Call it in the task that will drive the run: whatever that task goes on to start belongs to this run."""
    asked, parent = run.submitted, next(iter(ancestors(run.id)), None)
    agent: Agent = place.agent or Agent("absent", model=())
    endpoints: tuple[Endpoint, ...] = ()
    context = unusable = None
    try:
        context = inputs.read_context(agent, asked.context)
        endpoints = hub.endpoints.resolve(agent.model if place.model is None else place.model) if place.agent else ()
    except ValueError as error:
        unusable = e.Halted("failed", "definition", f"The run does not fit agent {agent.name!r} as it is now: {error}")
    info = RunInfo(run.id, thread, asked.agent, asked.caller, context, place.root_thread, parent)
    info, hub = place.trial.enter(info) if place.trial else (info, hub)
    settings = hub.settings
    budget = Budget(steps=None if parent else DEFAULT_STEPS) | agent.budget | run.budget
    payer = payer_of(run)
    above, budgets = (place.above, place.budgets) if parent else (_enclosing_agents(asked), asked.terms.budgets)
    budgets = (*budgets, OuterBudget(payer.run, budget))
    terms = (place.terms if parent else asked.terms).tightened(terms_of(settings.limits, settings.policy))
    below = RunPlacement(None, place.root_thread, (*above, agent), budgets, trial=place.trial, terms=terms)
    limits = [limit.as_spend_limit() for limit in terms.limits]
    inner_runs.enter(inner_runs.OuterRun(run, info.caller, _outer_agents(asked, below), budgets, terms))
    resources = Resources(hub.providers, info, hub.spawn, hub.admitting(place.root_thread))
    gate = PermissionGate(info, below.above, asked.approval, settings.policy, resources, hub.store)
    composer, window = Composer(agent, info, resources, gate), ContextWindow(agent, hub.endpoints.resolve, gate.offers)
    setup = RunSetup(
        run=info,
        agent=agent,
        endpoints=endpoints,
        unusable=unusable,
        seconds=budget.seconds if parent else _seconds_left(budgets),
        notify=() if parent else tuple(settings.callbacks),
        feed=hub.feed(thread),
        resources=resources,
        gate=gate,
        meter=BudgetMeter(payer, [(each.account, each.budget) for each in budgets], limits, hub.store, hub.turns),
        screen=HookRunner(info, agent.hooks),
        tools=Toolbox(agent, window.tools, ToolsetContext(info, resources.get, hub.keep, asked.skill), gate.offers),
        instructions=composer.instructions,
        sources=[composer.mentions, *hub.memory.sources(agent, info)],
        stage=window,
        at_end=_at_end(hub, agent, info),
        wrapper=hub.files,
        runner=Subagents(hub, launcher, asked, below),
        stragglers=stragglers,
        watcher=tracing.watcher_for(info, endpoints, content=settings.capture_content),
    )
    # Not by `place.trial`: the proposer's run has none, nor has an inner run or a trial that a crash left.
    if is_trial(payer.run):
        setup = replace(setup, notify=(), at_end=None)
    return place.trial.adapt(setup) if place.trial else setup


def _enclosing_agents(asked: e.Submitted) -> tuple[Agent, ...]:
    """Return stand-ins for the agents that enclose a run. This process may not have the real ones."""
    return tuple(
        Agent(each.name, model=(), approval=each.approval, approval_timeout=each.approval_timeout)
        for each in (asked.enclosure.agents if asked.enclosure else ())
    )


def _outer_agents(asked: e.Submitted, below: RunPlacement) -> tuple[OuterAgent, ...]:
    """Return what binds a run that is made inside this one. Inside a trial, which must touch nothing, it only reads."""
    agents = [OuterAgent(each.name, each.approval, each.approval_timeout) for each in below.above]
    if mode := "read-only" if below.trial else asked.approval:
        agents.append(OuterAgent(agents[-1].name, mode))
    return tuple(agents)


def _seconds_left(budgets: tuple[OuterBudget, ...]) -> float | None:
    left = [max(0, each.budget.seconds - each.elapsed) for each in budgets if each.budget.seconds is not None]
    return min(left, default=None)


def _at_end(hub: Hub, agent: Agent, info: RunInfo) -> Callable[[Connection, RunState], None] | None:
    remember = hub.memory.at_end(agent, info)
    if info.parent or not (hub.settings.learning or agent.scorer):
        return remember
    from backstay.learning.outcomes import note_end

    def both(db: Connection, run: RunState) -> None:
        if remember:
            remember(db, run)
        note_end(db, run.id)

    return both


class Subagents:
    """A child's run and thread both have the id in its parent's intent, so starting it twice starts it once."""

    def __init__(self, hub: Hub, launcher: Launcher, parent: e.Submitted, below: RunPlacement) -> None:
        self._hub, self._launcher, self._parent, self._below = hub, launcher, parent, below

    async def delegate(self, started: e.CallIntent, agent: Agent, prompt: str, state: State) -> Bodies:
        child, parent = started.child or "", self._parent
        enclosure = parent.enclosure
        if enclosure:
            enclosure = msgspec.structs.replace(enclosure, account=enclosure.account + CHILD + started.call, agents=())
        body = e.Submitted(
            agent.name,
            parent.caller,
            parent.context,
            approval=parent.approval,
            group=parent.group,
            root_agent=root_agent_of(parent),
            uncertain=state.uncertain,
            enclosure=enclosure,
        )

        def submit(change: JournalWrite) -> bool:
            above = change.thread(state.thread)
            if above.agent == threads.ANY_AGENT or above.owner != self._hub.store.owner:  # just halted, or taken over
                return False
            transitions.submit(
                change, Submission(child, child, body, (Text(prompt),), "", root=self._below.root_thread)
            )
            if (run := change.state(child).run(child)) and run.ended and _outer_limit(run):
                change.add(child, child, [e.Resumed()], wake=False)
            return True

        while True:
            try:
                return await self._follow(started, agent) if await self._hub.change(None, submit) else []
            except StoreTooNew:
                raise  # Only a newer worker can go on with the subagent, and so with its parent.
            except StoreError as error:
                self._hub.feed(self._below.root_thread).fail(error)
                await asyncio.sleep(0.5)

    async def recall(self, started: e.CallIntent) -> Bodies:
        def halt(change: JournalWrite) -> bool:
            if record := runs.find(change.db, started.child or ""):
                transitions.halt(change, record, e.Halted("cancelled", "cancelled", "Its parent ended."), wake=False)
            return record is not None

        if await self._hub.change(started.child, halt):
            return await self._follow(started, None)
        return [e.CallEnded(started.call, started.tool, (Text("Not started: the run ended first."),), "not_started")]

    async def is_unread_above(self, run: str) -> bool:
        def read(db: Connection) -> bool:
            record = runs.find(db, run)
            return record is not None and transitions.is_unread_above(JournalWrite(db, {}), record)

        return await self._hub.store.read(read)

    async def _follow(self, started: e.CallIntent, agent: Agent | None) -> Bodies:
        child, below = started.child or "", self._below
        place = replace(below, agent=agent)
        state = await asyncio.shield(self._launcher.launch(child, child, place))
        run = state and state.run(child)
        if state and run and run.ended:
            outer = _outer_limit(run)
            return [_result(started, state, run, run.ended), *([outer] if outer else [])]
        if run and run.status == "waiting" and agent:
            return [e.CallSuspended(started.call, run.due)]
        await asyncio.sleep(0.01)  # it was cut off; the parent decides again, and must not spin
        return []


def _outer_limit(run: RunState) -> e.Halted | None:
    """What stopped a subagent, if that binds its parent too."""
    return run.halt if run.halt and run.halt.limit_of not in (None, payer_of(run).run) else None


def _result(started: e.CallIntent, state: State, run: RunState, ended: e.Ended) -> e.CallEnded:
    outcome: Outcome = "ok" if ended.status == "completed" else "failed"
    text = (
        ended.output or f"The agent did not finish ({ended.status}): {ended.message} It may have done part of the task."
    )
    if ended.status == "cancelled" and started.effect != "read":
        outcome = "interrupted"
    for each in run.interrupted:
        text += f"\n[Its call {each.tool}({each.arguments[:500]}) was interrupted, and may or may not have happened.]"
    inherited = {(each.run, each.call) for each in run.submitted.uncertain}
    uncertain = tuple(each for each in state.uncertain if (each.run, each.call) not in inherited)
    return e.CallEnded(
        started.call, started.tool, (Text(text),), outcome, None, run.interrupted, uncertain, bool(_outer_limit(run))
    )
