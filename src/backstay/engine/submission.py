"""Turns what `start` is given into a run."""

from collections.abc import Iterable, Mapping
from typing import Any

from backstay.context.attachments import Attachable
from backstay.core.agent import Agent, Mode
from backstay.core.budget import Budget, check_choice
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput
from backstay.core.model import Models
from backstay.core.names import check_label, new_id, scoped
from backstay.engine import handoffs, inner_runs, inputs, operations
from backstay.engine.client_tools import ClientTool, checked_client_tools
from backstay.engine.engine import Engine
from backstay.engine.service import acting
from backstay.engine.transitions import IfBusy, Submission
from backstay.engine.views import Run
from backstay.journal import entries as e


async def start(
    engine: Engine,
    viewer: Caller | None,
    agent: Agent,
    prompt: object,
    run_id: str | None,
    thread: str | None,
    caller: Caller | str | None,
    context: Any,
    attachments: Iterable[Attachable],
    skill: str | None,
    model: Models | None,
    budget: Budget | None,
    approval: Mode | None,
    group: str | None,
    if_busy: IfBusy,
    detached: bool = False,
    client_tools: Iterable[ClientTool | Mapping[str, Any]] = (),
    restart: bool = False,
    create_thread: bool = True,
) -> Run:
    """Check the arguments of `AsyncRuntime.start`, pass the request through the submit hooks, and start the run."""
    settings = engine.settings
    outer = _outer_run(detached)
    who = _caller(outer, viewer, caller)
    if outer and group is None:
        group = outer.run.submitted.group
    engine.checker.check(agent)
    check_choice("if_busy", if_busy, IfBusy, InvalidInput)
    check_choice("approval", "declared" if approval is None else approval, Mode, InvalidInput)
    if agent.is_workflow and (model is not None or skill is not None):
        raise InvalidInput(f"{agent.name!r} is a workflow, which has no model or skill. Give those to its agents.")
    for name, flag in (("restart", restart), ("create_thread", create_thread)):
        if not isinstance(flag, bool):
            raise InvalidInput(f"{name} must be True or False, not {flag!r:.40}.")
    budget = inputs.budget(budget)
    group = None if group is None else check_label("A group", group)
    engine.checker.check_prices(agent, model, budget, group)
    parts = inputs.prompt_for(agent, prompt, await inputs.attached(attachments))
    stored = inputs.context(agent, context)
    submitted = e.Submitted(
        agent.name,
        who,
        stored,
        budget,
        operations.stored_model(engine, model),
        approval,
        group,
        notify=tuple(settings.callbacks),
        skill=skill,
        client_tools=checked_client_tools(list(agent.team(settings.agents).values()), client_tools),
        definition=agent.stored_version,
        terms=engine.dispatcher.terms,
        screened=handoffs.screened_points(agent, settings.agents),
        restart=bool(agent.handoffs) and (restart or skill is not None),
        overtakes=if_busy == "overtake",
        workflow=agent.is_workflow,
    )
    for hook in engine.extensions.submit_hooks:
        submitted = await hook(agent, submitted)
    new = Submission(
        scoped("A run id", new_id("run") if run_id is None else run_id, who.tenant),
        scoped("A thread id", new_id("thread") if thread is None else thread, who.tenant),
        submitted,
        parts,
        inputs.fingerprint(agent.name, parts, stored, who),
        if_busy,
        trusted=viewer is None,
        creates_thread=create_thread or thread is None,
    )
    return await operations.start(engine, agent, model, new, new_thread=thread is None, outer=outer)


def caller_for(viewer: Caller | None, caller: Caller | str | None, *, detached: bool) -> Caller:
    """Return who a run would act for if it were started here, which may be inside another run."""
    return _caller(_outer_run(detached), viewer, caller)


def _outer_run(detached: object) -> inner_runs.OuterRun | None:
    if not isinstance(detached, bool):
        raise InvalidInput(f"detached must be True or False, not {detached!r:.40}.")
    return None if detached else inner_runs.enclosing()


def _caller(outer: inner_runs.OuterRun | None, viewer: Caller | None, caller: Caller | str | None) -> Caller:
    who = acting(viewer, caller)
    return inner_runs.caller_within(outer, viewer, caller) if outer else who
