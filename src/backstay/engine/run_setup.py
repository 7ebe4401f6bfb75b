"""Puts together what the loop needs for one run."""

import functools
import weakref
from dataclasses import dataclass, field

import msgspec

from backstay.context.composer import Composer
from backstay.context.window import ContextWindow
from backstay.core.agent import Agent
from backstay.core.budget import DEFAULT_STEPS, Budget
from backstay.core.caller import RunInfo
from backstay.core.endpoint import Endpoint
from backstay.core.messages import storable
from backstay.core.model import is_model_function
from backstay.core.names import ancestors, is_internal
from backstay.core.redact import redact
from backstay.core.toolset import ToolsetContext
from backstay.engine import handoffs, inherited_hooks, inner_runs, inputs, model_functions
from backstay.engine.extensions import Extensions
from backstay.engine.feeds import Feeds
from backstay.engine.locality import Locality
from backstay.engine.other_runs import OtherRunsOfThread
from backstay.engine.placement import Launcher, RunOverrides, RunPlacement
from backstay.engine.settings import Settings
from backstay.engine.subagents import Subagents
from backstay.engine.tasks import BackgroundTasks
from backstay.engine.writer import JournalWriter
from backstay.guard.gate import PermissionGate
from backstay.guard.hooks import HookRunner
from backstay.guard.meter import BudgetMeter, Turns
from backstay.journal import entries as e
from backstay.journal.store import Store
from backstay.journal.terms import OuterAgent, OuterBudget, terms_of
from backstay.loop import request_mask
from backstay.loop.draft import payer_of
from backstay.loop.invocation import describe
from backstay.loop.no_wrapper import NoWrapper
from backstay.loop.protocols import PendingWrites, RunSetup
from backstay.loop.resources import Providers, Resources
from backstay.loop.run_context import RunContext
from backstay.loop.state import RunState, State
from backstay.loop.toolbox import Toolbox
from backstay.models import Endpoints


@dataclass(frozen=True)
class RunAssembler:
    """Puts together the loop's setup for each run that one engine drives."""

    settings: Settings
    store: Store
    endpoints: Endpoints
    tasks: BackgroundTasks
    feeds: Feeds
    writer: JournalWriter
    locality: Locality
    extensions: Extensions
    _turns: Turns = field(default_factory=weakref.WeakValueDictionary, init=False)

    @functools.cached_property
    def providers(self) -> Providers:
        """The providers of every resource. The host's come before the built-in ones."""
        return {**self.extensions.resources, **self.settings.resources}

    async def prepare(self, state: State, run: RunState, place: RunPlacement) -> RunPlacement:
        """Return the placement with the agent that has the run now, and with the models that its functions choose."""
        place = handoffs.with_active_agent(place, state, run, self.settings.agents)
        agent = place.agent
        if agent is None or run.halt or place.unusable or not model_functions.has_any(agent, place.model):
            return place
        try:
            info = _info(state.thread, run, place, inputs.read_context(agent, run.context))
            return msgspec.structs.replace(
                place, agent=await model_functions.with_models(agent, place.model, info, self.endpoints)
            )
        except Exception as error:
            problem = describe(error).rstrip(".")
            message = f"The model of agent {agent.name!r} could not be chosen: {problem}. Fix it, then resume the run."
            return msgspec.structs.replace(
                place, unusable=e.Halted("failed", "model_function", redact(storable(message)))
            )

    def setup_for(
        self, launcher: Launcher, thread: str, run: RunState, place: RunPlacement, pending_writes: PendingWrites
    ) -> RunSetup:
        """Return the loop's setup for a run, whose placement has been through `prepare`.

        Call it in the task that will drive the run, since whatever that task goes on to start belongs to this run.
        """
        settings = self.settings
        submitted = run.submitted
        overrides = place.overrides
        parent = next(iter(ancestors(run.id)), None)
        agent: Agent = place.agent or Agent("absent", model=())
        context, endpoints, unusable = self._resolve(agent, run, place)
        info = _info(thread, run, place, context)
        # The default covers an agent with its subagents. Under a workflow, each agent has its own.
        has_default = not agent.is_workflow and all(each.is_workflow for each in (place.above if parent else ()))
        budget = Budget(steps=DEFAULT_STEPS if has_default else None) | agent.budget | run.budget
        payer = payer_of(run)
        below = self._placement_below(run, agent, OuterBudget(payer.run, budget), place, is_subagent=bool(parent))
        budgets = [(each.account, each.budget) for each in below.budgets]
        limits = [limit.as_spend_limit() for limit in below.terms.limits]
        outer = inner_runs.OuterRun(run, info.caller, _outer_agents(submitted, below), below.budgets, below.terms)
        inner_runs.enter(outer)
        inherited_hooks.note_driven(self.store.name, agent)
        hooks = inherited_hooks.hooks_for(agent, below.above)
        mask = inherited_hooks.mask_for(info, hooks)
        request_mask.current.set(mask)
        request_mask.is_checking.set(False)
        resources = self._resources(info, overrides)
        gate = PermissionGate(info, below.above, submitted.approval, settings.policy, resources, self.store)
        window = ContextWindow(agent, self.endpoints.resolve, gate.offers)
        skill = None if place.started.agent else submitted.skill  # It is one of the entry agent's.
        for_toolsets = ToolsetContext(info, resources.get, self.extensions.keep, skill, submitted.client_tools)
        composer = Composer(agent, info, resources, gate, for_toolsets)
        setup = RunSetup(
            run=info,
            agent=agent,
            endpoints=endpoints,
            unusable=place.unusable or unusable,
            seconds=budget.seconds if parent else _seconds_left(below.budgets),
            notify=() if parent else tuple(settings.callbacks),
            feed=self.feeds.get(thread),
            resources=resources,
            gate=gate,
            meter=BudgetMeter(payer, budgets, limits, self.store, self._turns),
            hooks=HookRunner(info, hooks),
            mask=mask,
            tools=Toolbox(agent, window.tools, for_toolsets, gate.offers),
            instructions=composer.instructions,
            sources=[composer.mentions],
            shaper=window,
            end_hooks=(),
            wrapper=NoWrapper(),
            subagents=Subagents(self.store, self.writer, self.feeds, launcher, submitted, below),
            others=OtherRunsOfThread(self.store, self.writer, launcher, place.root_thread, run.id),
            detached_writes=pending_writes,
            observer=None,
            context=RunContext(
                info,
                run.context,
                read=functools.partial(inputs.read_context, agent),
                check=functools.partial(inputs.check_context, agent),
            ),
            started=place.started,
        )
        for hook in self.extensions.setup_hooks:
            setup = hook(setup)
        # Some internal runs have no overrides: one made inside another, for instance, or one that a crash left.
        if is_internal(payer.run):
            setup = msgspec.structs.replace(setup, notify=(), end_hooks=())
        return overrides.adapt(setup) if overrides else setup

    def _resolve(
        self, agent: Agent, run: RunState, place: RunPlacement
    ) -> tuple[object, tuple[Endpoint, ...], e.Halted | None]:
        """Return the run's context and its endpoints, and why it must fail if they no longer fit its agent."""
        context = None
        models = agent.model if place.model is None else place.model
        try:
            context = inputs.read_context(agent, run.context)
            # A function is left unasked only if the run is to be wound down.
            if place.agent is None or agent.is_workflow or is_model_function(models):
                return context, (), None
            return context, self.endpoints.resolve(models), None
        except ValueError as error:
            message = f"The run does not fit agent {agent.name!r} as it is now: {error}"
            return context, (), e.Halted("failed", "definition", message)

    def _placement_below(
        self, run: RunState, agent: Agent, budget: OuterBudget, place: RunPlacement, *, is_subagent: bool
    ) -> RunPlacement:
        """Return the agents, budgets and terms that bind this run and whatever it starts."""
        submitted = run.submitted
        overrides = place.overrides
        if is_subagent:
            above, budgets, terms = place.above, place.budgets, place.terms
        else:
            above, budgets, terms = self._enclosing_agents(submitted), submitted.terms.budgets, submitted.terms
        limits = [*self.settings.limits, *(overrides.limits if overrides else ())]
        return RunPlacement(
            agent=None,
            root_thread=place.root_thread,
            above=(*above, agent),
            budgets=(*budgets, budget),
            model=place.model,
            overrides=overrides,
            terms=terms.tightened(terms_of(limits, self.settings.policy)),
        )

    def _resources(self, run: RunInfo, overrides: RunOverrides | None) -> Resources:
        if overrides:  # it works on copies, so it is not tied to this machine's files
            return Resources({**self.providers, **overrides.providers}, run, self.tasks.spawn)
        return Resources(self.providers, run, self.tasks.spawn, self.locality.admission_check(run.root_thread))

    def _enclosing_agents(self, submitted: e.Submitted) -> tuple[Agent, ...]:
        """Return stand-ins for the agents that enclose a run. This process may not have the real ones."""
        agents = []
        for each in submitted.enclosure.agents if submitted.enclosure else ():
            known = self.settings.agents.values()
            hooks = inherited_hooks.of_enclosing(self.store.name, each.name, known) if each.passes_hooks else []
            entry_hooks = inherited_hooks.of_enclosing(self.store.name, each.acts_for, known) if each.acts_for else []
            hooks = [*hooks, *entry_hooks]
            agents.append(
                Agent(each.name, model=(), approval=each.approval, approval_timeout=each.approval_timeout, hooks=hooks)
            )
            agents[-1].acts_for = Agent(each.acts_for, model=(), hooks=entry_hooks) if each.acts_for else None
        return tuple(agents)


def _info(thread: str, run: RunState, place: RunPlacement, context: object) -> RunInfo:
    """Return what the run's functions are told about it."""
    parent = next(iter(ancestors(run.id)), None)
    overrides = place.overrides
    entry_agent = overrides.agent if overrides and not parent else run.submitted.agent
    caller = overrides.caller if overrides else run.submitted.caller
    agent = run.agent or place.started.agent or entry_agent
    return RunInfo(run.id, thread, agent, caller, context, place.root_thread, parent)


def _outer_agents(submitted: e.Submitted, below: RunPlacement) -> tuple[OuterAgent, ...]:
    """Return what binds a run that is made inside this one. Under overrides, it may only read."""
    agents = []
    for each in below.above:
        entry = each.acts_for.name if each.acts_for and inherited_hooks.passed_down(each.acts_for) else ""
        passes_hooks = bool(inherited_hooks.passed_down(each))
        agents.append(OuterAgent(each.name, each.approval, each.approval_timeout, passes_hooks, acts_for=entry))
    mode = "read-only" if below.overrides else submitted.approval
    if mode:
        agents.append(OuterAgent(agents[-1].name, mode))
    return tuple(agents)


def _seconds_left(budgets: tuple[OuterBudget, ...]) -> float | None:
    left = [max(0, each.budget.seconds - each.elapsed) for each in budgets if each.budget.seconds is not None]
    return min(left, default=None)
