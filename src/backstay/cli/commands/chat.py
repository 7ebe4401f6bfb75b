"""The command that starts a conversation in the terminal."""

import dataclasses
from typing import Annotated

from backstay import InvalidInput, NotFound, Runtime
from backstay.cli import agents, approval_prompt, apps
from backstay.cli.options import BudgetOptions, Common, ModelOptions, Prompt, StartOptions, flag
from backstay.cli.piped import prompt_from
from backstay.cli.terminal_agent.chat import Chat


def chat(
    common: Common,
    budget: BudgetOptions,
    model: ModelOptions,
    start: StartOptions,
    prompt: Prompt = None,
    latest: Annotated[bool, flag("--continue", "Go on with this agent's latest conversation here.")] = False,
) -> None:
    """Talk with an agent in the terminal. Limits apply to each message."""
    first_message = prompt_from(prompt)
    if common.json or not approval_prompt.can_ask():
        raise InvalidInput("chat needs a terminal, and has no JSON. In a script, use `backstay run --thread ID`.")
    # A mistake in these options should show before the first message is typed.
    budget.budget()
    start.mode()
    app, chosen = agents.for_new_run(common, start, model)
    with apps.open_runtime(app.settings, drive="own") as rt:
        if start.thread:
            start = dataclasses.replace(start, thread=rt.complete_id("thread", start.thread))
        elif latest:
            start = dataclasses.replace(start, thread=_latest_thread(rt, app))
        Chat(common=common, rt=rt, app=app, model=chosen, options=start, budget=budget).talk(first_message)


def _latest_thread(rt: Runtime, app: apps.App) -> str:
    """Return the thread of the agent's latest run with the same context, which for the built-in agent is its folder."""
    for run in rt.runs(agent=app.agent.name):
        if rt.request(run.id).context == app.context:
            return run.thread
    raise NotFound("There is no conversation to continue here. Leave --continue out.")
