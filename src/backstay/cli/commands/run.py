"""The commands that start, continue and end a run."""

from typing import Annotated

from backstay import InvalidInput
from backstay.cli import agents, apps, follower, lookup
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


def run(
    common: Common,
    budget: BudgetOptions,
    model: ModelOptions,
    start: StartOptions,
    prompt: Prompt = None,
    run_id: Annotated[str | None, option("ID", "Given again, it returns or continues the same run.")] = None,
    attach: Annotated[list[str] | None, option("FILE", "A document or an image for the model. Repeatable.")] = None,
    overtake: Annotated[bool, flag("--overtake", "Talk on a thread while its earlier runs wait.")] = False,
) -> int:
    """Run an agent on a prompt, and print its answer.

    Without --app, a built-in agent works on the files of this folder, in a sandbox.
    """
    if not (text := prompt_from(prompt)):
        raise InvalidInput('Say what the agent should do, as in: backstay run "fix the failing test"')
    app, chosen = agents.for_new_run(common, start, model)
    with apps.open_runtime(app.settings, drive="own") as rt:
        started = agents.start(
            common,
            rt,
            app,
            text,
            model=chosen,
            options=start,
            budget=budget,
            run_id=run_id,
            attachments=attach or (),
            overtake=overtake,
        )
        is_new = started.created_at == started.updated_at
        return follower.drive(common, rt, started, after=0 if is_new else rt.request(started.id).head)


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
    with apps.open_idle(settings) as rt:
        found = lookup.find_run(rt, run)
        if run is None:
            found = lookup.run_to_continue(rt, found)
        request = rt.request(found.id)
        if found.status == "completed" and found.reason != "restored":
            return follower.drive(common, rt, found, after=request.head)
    app, chosen = agents.for_run(common, settings, found, request, model)
    with apps.open_runtime(app.settings, drive="own") as rt:
        rt.resume(found, budget=budget.budget(), model=chosen, rebind=rebind, wait=False)
        return follower.drive(common, rt, found, after=request.head)


def cancel(common: Common, run: RunId) -> None:
    """End a run for good, whichever process drives it."""
    settings = apps.load(common)
    with apps.open_idle(settings) as rt:
        found = lookup.find_run(rt, run)
    with apps.open_runtime(settings, drive="none") as rt:
        cancelled = rt.cancel(found)
    if found.has_ended:
        outcome = f"had already ended: it is {cancelled.status}"
    elif cancelled.status in ("queued", "running"):
        outcome = "will end as soon as its process notices"
    else:
        outcome = f"is {cancelled.status}"
    common.print_result(follower.run_to_json(cancelled), f"{cancelled.id} {outcome}.")
