"""The commands that start, continue and end a run."""

from typing import Annotated

from backstay.cli import agents, apps, follower
from backstay.cli.options import (
    BudgetOptions,
    Common,
    LatestRun,
    ModelOptions,
    Prompt,
    RunId,
    StartOptions,
    flag,
    option,
)
from backstay.cli.piped import prompt_from
from backstay.cli.stored import run_named, stored, take_up
from backstay.core.errors import InvalidInput
from backstay.journal.runs import UNFINISHED


def run(
    common: Common,
    budget: BudgetOptions,
    model: ModelOptions,
    start: StartOptions,
    prompt: Prompt = None,
    run_id: Annotated[str | None, option("ID", "Given again, it returns or continues the same run.")] = None,
    attach: Annotated[list[str] | None, option("FILE", "Text, an image or a PDF for the model. Repeatable.")] = None,
) -> int:
    """Run an agent on a prompt, and print its answer.

    Without --app, a built-in agent works on the files of this folder, in a sandbox.
    """
    if not (text := prompt_from(prompt)):
        raise InvalidInput('Say what the agent should do, as in: backstay run "fix the failing test"')
    app, chosen = agents.for_new_run(common, start, model)
    with apps.opened(app.settings, "own") as rt:
        started = agents.start(common, rt, app, text, chosen, start, budget, run_id, attach or ())
        is_new = started.created_at == started.updated_at
        return follower.drive(common, rt, started, 0 if is_new else stored(rt, started).head)


def resume(
    common: Common,
    budget: BudgetOptions,
    model: ModelOptions,
    run: LatestRun = None,
    rebind: Annotated[bool, flag("--rebind", "Swap its policy and spend limits for those that apply here.")] = False,
) -> int:
    """Continue a run that was cut off, waits, stopped or failed.

    It keeps its folder, model, budget and approval mode. A new limit counts what the run has used so far.
    """
    settings = apps.load(common)
    with apps.looking(settings) as rt:
        found = run_named(rt, run)
        was = stored(rt, found)
        if found.status == "completed" and found.reason != "restored":
            return follower.drive(common, rt, found, was.head)
    app, chosen = agents.for_run(common, settings, found, was, model)
    with apps.opened(app.settings, "own") as rt:
        take_up(rt, found, budget.budget(), chosen, rebind=rebind)
        return follower.drive(common, rt, found, was.head)


def cancel(common: Common, run: RunId) -> None:
    """End a run for good, whichever process drives it."""
    settings = apps.load(common)
    with apps.looking(settings) as rt:
        found = run_named(rt, run)
    with apps.opened(settings, "none") as rt:
        now = rt.cancel(found)
    if found.status not in UNFINISHED:
        fate = f"had already ended: it is {now.status}"
    else:
        fate = "will end as soon as its process notices" if now.status in ("queued", "running") else f"is {now.status}"
    common.tell(follower.as_data(now), f"{now.id} {fate}.")
