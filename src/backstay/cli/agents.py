"""Finds the agent for a command: one of `--app`, the built-in one, or a stored one."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from backstay import Agent, Run, Runtime
from backstay.cli import apps
from backstay.cli.apps import App
from backstay.cli.config import models
from backstay.cli.options import BudgetOptions, Common, ModelOptions, StartOptions, parsed
from backstay.cli.stored import StoredRequest, agent_of, full_id
from backstay.core.errors import DefinitionError, InvalidInput, ThreadBusy
from backstay.core.model import Models
from backstay.models import revive
from backstay.runtime.options import RuntimeOptions

BUILT_IN = "backstay"


def for_new_run(common: Common, start: StartOptions, model: ModelOptions) -> tuple[App, Models | None]:
    """The agent, and the model to store with its run."""
    settings, context = apps.load(common), context_of(common, start.context)
    if common.app is None:
        from backstay.cli.terminal_agent import builtin

        app = builtin.named(settings, Path.cwd(), start.agent, model.model)
        return app, models.chosen(model, app.profiles, app.agent.model) or app.agent.model
    app = App(settings, apps.choose(settings, start.agent), context, profiles_for(model))
    return app, models.chosen(model, app.profiles, app.agent.model)


def for_run(
    common: Common, settings: RuntimeOptions, run: Run, was: StoredRequest, model: ModelOptions
) -> tuple[App, Models | None]:
    """The agent that can continue a run, and the model to give it if the stored one will not do."""
    lacks_secrets = was.model is not None and revive(was.model) is None
    if agent := _agent_in(settings, run, was):
        app = App(settings, agent, profiles=profiles_for(model, anyway=lacks_secrets))
    elif found := _built_in(settings, run, was, model):
        app = found
    else:
        how = dataclasses.replace(common, app="MODULE:NAME").command("resume", run.id)
        raise DefinitionError(
            f"Run {run.id} needs agent {run.agent!r}, which is not at hand. A runtime that has it goes on with the "
            f"run, or use: {how}"
        )
    own = app.agent.model
    earlier = models.restored(was.model, [own, *app.profiles.values()]) if was.model else own
    if earlier is None and model.model is None:
        how = common.command("resume", run.id, "--model", "NAME")
        raise DefinitionError(f"The model of run {run.id} has a secret, which was not stored. Give it again: {how}")
    return app, models.chosen(model, app.profiles, earlier or own) or (earlier if lacks_secrets else None)


def _agent_in(settings: RuntimeOptions, run: Run, was: StoredRequest) -> Agent | None:
    if was.definition is None:
        return settings.agents.get(run.agent)
    with apps.looking(settings, agents=True) as rt:
        return agent_of(rt, was.definition)


def _built_in(settings: RuntimeOptions, run: Run, was: StoredRequest, model: ModelOptions) -> App | None:
    """For a run that began without `--app`. One that the server or a schedule began has no model of its own."""
    from backstay.cli.terminal_agent import builtin

    family, _, variant = (BUILT_IN if was.definition else run.agent).partition("-")
    if family != BUILT_IN or not isinstance(was.context, dict) or "folder" not in was.context:
        return None
    name = was.model[0]["name"] if was.model else model.model
    app = builtin.app(settings, Path(was.context["folder"]), variant or None, name)
    agent = _agent_in(app.settings, run, was)
    return dataclasses.replace(app, agent=agent) if agent else None


def context_of(common: Common, given: str | None) -> Any:
    if common.app is None and given is not None:
        raise InvalidInput("--context is for an agent of your own. Name it with --app.")
    return parsed("--context", given)


def profiles_for(model: ModelOptions, *, anyway: bool = False) -> dict[str, Models]:
    """Of the settings file, only its profiles concern an app's agent. It is read only if one may be meant."""
    if not anyway and (model.model is None or ":" in model.model):
        return {}
    from backstay.cli.config import settings

    return settings.load(Path.cwd()).profiles


def start(
    common: Common,
    rt: Runtime,
    app: App,
    prompt: str,
    model: Models | None,
    options: StartOptions,
    budget: BudgetOptions,
    run_id: str | None = None,
    attachments: Sequence[str] = (),
) -> Run:
    thread = None if options.thread is None else full_id(rt, "thread", options.thread)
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
            if_busy="error",  # it would queue behind a run that this command does not drive
        )
    except ThreadBusy:
        busy = rt.runs(thread=thread, limit=1)[0]
        resume, cancel = (common.command(verb, busy.id) for verb in ("resume", "cancel"))
        raise ThreadBusy(f"Thread {thread} has a run that is {busy.status}. First `{resume}` or `{cancel}`.") from None
