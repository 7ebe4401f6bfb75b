"""Finds the agent for a command, which is one of `--app`, the built-in one or a stored one, and starts its run."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from backstay import Agent, DefinitionError, Document, Image, InvalidInput, Run, Runtime, RuntimeOptions, ThreadBusy
from backstay.cli import apps, lookup
from backstay.cli.apps import App
from backstay.cli.config import models
from backstay.cli.options import BudgetOptions, Common, ModelOptions, StartOptions, parse_json
from backstay.models import Models, revive
from backstay.types import RunRequest


def for_new_run(common: Common, start: StartOptions, model: ModelOptions) -> tuple[App, Models | None]:
    """Return the agent for a new run, and the model to store with the run."""
    settings = apps.load(common)
    context = parse_context(common, start.context)
    if common.app is None:
        from backstay.cli.terminal_agent import builtin

        app = builtin.app_by_name(settings, Path.cwd(), name=start.agent, model=model.model)
        return app, models.chosen(model, app.profiles, app.agent.model) or models.fixed(app.agent.model)
    app = App(settings, apps.choose_agent(settings, start.agent), context=context, profiles=profiles_for(model))
    return app, models.chosen(model, app.profiles, app.agent.model)


def for_run(
    common: Common, settings: RuntimeOptions, run: Run, request: RunRequest, model: ModelOptions
) -> tuple[App, Models | None]:
    """Return the agent that can continue a run, and the model to give it, or None if the stored one will do."""
    lacks_secrets = request.model is not None and revive(request.model) is None
    if agent := _agent_of(settings, run, request):
        app = App(settings, agent, profiles=profiles_for(model, always=lacks_secrets))
    elif built_in := _built_in_app(settings, run, request, model):
        app = built_in
    else:
        command = dataclasses.replace(common, app="MODULE:NAME").command("resume", run.id)
        raise DefinitionError(
            f"Run {run.id} needs agent {run.agent!r}, which is not available here. A runtime that has it continues "
            f"the run, or use: {command}"
        )
    default = app.agent.model
    known = [*filter(None, [models.fixed(default)]), *app.profiles.values()]
    earlier = models.restored(request.model, known) if request.model else default
    if earlier is None and model.model is None:
        command = common.command("resume", run.id, "--model", "NAME")
        raise DefinitionError(f"The model of run {run.id} has a secret, which was not stored. Give it again: {command}")
    if chosen := models.chosen(model, app.profiles, earlier or default):
        return app, chosen
    return app, models.fixed(earlier) if lacks_secrets else None


def _agent_of(settings: RuntimeOptions, run: Run, request: RunRequest) -> Agent | None:
    """Return the run's agent if the app has it. For a stored agent, that is the version which the run began with."""
    if request.definition is None:
        return settings.agents.get(run.agent)
    with apps.open_idle(settings, with_agents=True) as rt:
        return rt.agents.load_version(request.definition) if settings.catalog else None


def _built_in_app(settings: RuntimeOptions, run: Run, request: RunRequest, model: ModelOptions) -> App | None:
    """Return the built-in agent in the run's folder, or None if the run did not begin without `--app`."""
    from backstay.cli.terminal_agent import builtin

    # A stored agent is made of the parts of the built-in agent itself, and not of a variant.
    agent_name = builtin.NAME if request.definition else run.agent
    family, _, variant = agent_name.partition("-")
    if family != builtin.NAME or not isinstance(request.context, dict) or "folder" not in request.context:
        return None
    # A run that the server or a schedule began has no model of its own.
    model_name = request.model[0]["name"] if request.model else model.model
    app = builtin.app(settings, Path(request.context["folder"]), name=variant or None, model=model_name)
    agent = _agent_of(app.settings, run, request)
    return dataclasses.replace(app, agent=agent) if agent else None


def parse_context(common: Common, given: str | None) -> Any:
    """Return the value of `--context`, which only an app's agent takes."""
    if common.app is None and given is not None:
        raise InvalidInput("--context is for an agent of your own. Name it with --app.")
    return parse_json("--context", given)


def profiles_for(model: ModelOptions, *, always: bool = False) -> dict[str, Models]:
    """Return the profiles of the settings file, which are all of it that concerns an app's agent.

    Unless `always` is set, the file is read only if `--model` may name a profile.
    """
    if not always and (model.model is None or ":" in model.model):
        return {}
    from backstay.cli.config import settings

    return settings.load(Path.cwd()).profiles


def start(
    common: Common,
    rt: Runtime,
    app: App,
    prompt: str,
    *,
    model: Models | None,
    options: StartOptions,
    budget: BudgetOptions,
    run_id: str | None = None,
    attachments: Sequence[str | Document | Image] = (),
    overtake: bool = False,
) -> Run:
    """Start a run of the app's agent with the command's options, and return it without waiting.

    It is refused if it would have to queue, since this command does not drive the runs ahead of it.
    """
    thread = None if options.thread is None else rt.complete_id("thread", options.thread)
    ahead = lookup.unfinished_runs(rt, thread) if thread and overtake else []
    statuses = {run.status for run in ahead}
    can_pass = overtake and (not ahead or ("waiting" in statuses and "running" not in statuses))
    try:
        return rt.start(
            app.agent,
            prompt,
            run_id=run_id,
            thread=thread,
            caller=options.caller,
            context=app.context,
            attachments=attachments,
            skill=options.skill,
            model=model,
            budget=budget.budget(),
            approval=options.mode(),
            restart=options.restart,
            if_busy="overtake" if can_pass else "error",
        )
    except ThreadBusy:
        busy = lookup.run_to_continue(rt, rt.runs(thread=thread, limit=1)[0])
        resume = common.command("resume", busy.id)
        cancel = common.command("cancel", busy.id)
        advice = f"First `{resume}` or `{cancel}`."
        if busy.status == "waiting" and not overtake:
            advice += " To talk while it waits, add --overtake."
        raise ThreadBusy(f"Thread {thread} has a run that is {busy.status}. {advice}") from None
