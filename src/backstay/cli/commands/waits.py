"""The commands that list and resolve the calls that wait under a key."""

import contextlib
from typing import Annotated

from backstay import BackstayError, RunAlreadyEnded
from backstay.cli import agents, apps, follower
from backstay.cli.console import format_time, note, one_line
from backstay.cli.options import Common, Limit, ModelOptions, argument, flag, option, parse_json

Tenant = Annotated[str | None, option("NAME", "The tenant that the keys belong to.")]
_OTHER_TENANTS = " The keys of a tenant's runs need --tenant."
_MEANINGS = {
    "delivered": "its call has the result",
    "kept": "no call waits under this key, so the result is kept for seven days",
    "duplicate": "this key has already had a result, so nothing was changed",
    "late": "the wait was already over",
}


def waits(common: Common, tenant: Tenant = None, limit: Limit = 100) -> None:
    """List the calls that wait for a result, a time or a client."""
    with apps.open_idle(apps.load(common)) as rt:
        found = rt.waits(tenant=tenant, limit=limit)
    rows = (
        (w.key, w.kind, w.tool, w.run, format_time(w.deadline) if w.deadline else "-", one_line(getattr(w, "note", "")))
        for w in found
    )
    if_empty = (
        f"No call waits under a key.{'' if tenant else _OTHER_TENANTS} "
        f"For those that wait for a person: {common.command('approvals')}"
    )
    common.print_list(found, ("KEY", "FOR", "TOOL", "RUN", "UNTIL", "NOTE"), rows, if_empty)


def resolve(
    common: Common,
    key: Annotated[str, argument("The key that the call waits under.")],
    result: Annotated[str | None, argument("The result, as JSON.")] = None,
    error: Annotated[str | None, option("TEXT", "Fail the call instead. The model reads this.")] = None,
    tenant: Tenant = None,
    no_resume: Annotated[bool, flag("--no-resume", "Only record the result.")] = False,
) -> int:
    """Give a waiting call its result, and continue its run."""
    value = parse_json("The result", result)
    settings = apps.load(common)
    with apps.open_idle(settings, with_agents=True) as rt:
        run = next((rt.get(each.run) for each in rt.waits(key=key, tenant=tenant)), None)
        request = rt.request(run) if run else None
        resolution = rt.resolve(key, value, error=error, tenant=tenant)
    outcome = f"{key} {resolution}: {_MEANINGS[resolution]}."
    if resolution == "kept" and tenant is None:
        outcome += _OTHER_TENANTS
    advice = f"To go on: {common.command('resume', run.id)}" if run else ""
    if run and request and not no_resume and run.reason != "restored":  # A result does not release a held run.
        try:
            app, model = agents.for_run(common, settings, run, request, ModelOptions())
        except BackstayError as obstacle:
            advice = str(obstacle)
        else:
            note(outcome, "dim")
            with apps.open_runtime(app.settings, drive="own") as rt:
                with contextlib.suppress(RunAlreadyEnded):  # A worker may have been quicker.
                    rt.resume(run, model=model, wait=False)
                return follower.drive(common, rt, run, after=request.head)
    common.print_result({"key": key, "resolution": resolution}, outcome)
    if advice:
        note(advice)
    return 0
