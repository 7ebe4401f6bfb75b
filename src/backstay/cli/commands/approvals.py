"""The commands that list and decide approvals."""

from collections.abc import Callable
from typing import Annotated

from backstay import Approval, BackstayError, InvalidInput, NotFound, Runtime
from backstay.cli import agents, approval_prompt, apps, follower, lookup
from backstay.cli.console import format_time, note, say, say_json
from backstay.cli.options import Common, Decider, ModelOptions, argument, flag, option, parse_json

Id = Annotated[str, argument("An approval's id.")]
NoResume = Annotated[bool, flag("--no-resume", "Only record the decision.")]
_YES_OR_NO = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


def approvals(
    common: Common,
    run: Annotated[str | None, argument("List all that this run asked, with the decisions.")] = None,
) -> None:
    """List what waits for a person, with every argument in full."""
    with apps.open_idle(apps.load(common)) as rt:
        found = rt.approvals(None if run is None else lookup.find_run(rt, run))
    if common.json:
        return say_json(found, exact=True)
    if not found:
        note("Nothing waits for a decision." if run is None else "This run has asked nothing.")
    for each in found:
        decided = f" by {each.decided_by.id}" if each.decided_by else ""
        say(f"{each.id}  {each.status}{decided}  {each.run}  {format_time(each.asked_at)}")
        say("\n".join(approval_prompt.described(each)) + "\n", exact=True)
    return None


def approve(
    common: Common,
    decider: Decider,
    approval: Id,
    args: Annotated[str | None, option("JSON", "Arguments to change. The others stay as they are.")] = None,
    grant: Annotated[bool, flag("--grant", "Also allow this tool for the rest of the thread.")] = False,
    grant_prefix: Annotated[str | None, option("WORDS", "Also allow simple commands that start so.")] = None,
    no_resume: NoResume = False,
) -> int:
    """Let a call run, and continue its run."""
    changes = parse_json("--args", args)
    if args is not None and not isinstance(changes, dict):
        raise InvalidInput("""--args takes a JSON object, as in '{"cents": 500}'.""")

    def decide(rt: Runtime, asked: Approval) -> Approval:
        if asked.kind in ("question", "interrupted"):
            raise InvalidInput(f"{asked.id} is a question. Use: {common.command('answer', asked.id, 'ANSWER')}")
        edited = None if changes is None else {**asked.arguments, **changes}
        return rt.approve(
            asked.id, by=decider.caller(), args=edited, grant=grant if grant_prefix is None else grant_prefix
        )

    return _decide_and_resume(common, approval, decide, no_resume=no_resume)


def deny(
    common: Common,
    decider: Decider,
    approval: Id,
    reason: Annotated[str, option("TEXT", "Why not. The model reads it.")] = "",
    no_resume: NoResume = False,
) -> int:
    """Refuse a call or a question, and continue its run."""

    def decide(rt: Runtime, asked: Approval) -> Approval:
        return rt.deny(asked.id, by=decider.caller(), reason=reason)

    return _decide_and_resume(common, approval, decide, no_resume=no_resume)


def answer(
    common: Common,
    decider: Decider,
    approval: Id,
    text: Annotated[list[str], argument("The answer; yes or no if it asks whether a call happened.")],
    no_resume: NoResume = False,
) -> int:
    """Answer a question, and continue its run."""

    def decide(rt: Runtime, asked: Approval) -> Approval:
        said = " ".join(text)
        if asked.kind == "interrupted" and said.strip().lower() not in _YES_OR_NO:
            raise InvalidInput(f"{asked.id} asks whether a call happened. Answer yes or no.")
        value = _YES_OR_NO[said.strip().lower()] if asked.kind == "interrupted" else said
        return rt.answer(asked.id, value, by=decider.caller())

    return _decide_and_resume(common, approval, decide, no_resume=no_resume)


def revoke(common: Common, decider: Decider, approval: Id) -> None:
    """End the grant that came with an approval."""
    with apps.open_idle(apps.load(common)) as rt:
        asked = lookup.find_approval(rt, approval)
        if asked.id not in [grant.id for grant in rt.grants(rt.get(asked.run).thread)]:
            raise NotFound(f"{asked.id} has no grant in force. `{common.command('show', asked.run)}` lists them.")
        rt.revoke(asked.id, by=decider.caller())
    common.print_result({"revoked": asked.id}, f"Calls of {asked.tool} ask again.")


def _decide_and_resume(
    common: Common, approval: str, decide: Callable[[Runtime, Approval], Approval], *, no_resume: bool
) -> int:
    """Record a decision, and continue its run if that is wanted and possible here. Return the exit code."""
    settings = apps.load(common)
    model = None
    obstacle = ""
    with apps.open_idle(settings) as rt:
        asked = lookup.find_approval(rt, approval)
        run = rt.get(asked.run)
        request = rt.request(run.id)
    try:
        app, model = agents.for_run(common, settings, run, request, ModelOptions())
        settings = app.settings
    except BackstayError as error:  # The decision is recorded all the same.
        obstacle = str(error)
    if run.reason == "restored":  # A decision does not release a held run.
        obstacle = f"The store is a backup, so the run is held. To go on: {common.command('resume', run.id)}"
    continues = not (no_resume or obstacle)
    with apps.open_runtime(settings, drive="own" if continues else "none") as rt:
        decided = decide(rt, asked)
        outcome = f"{decided.id} {decided.status}: {decided.tool}"
        if continues:
            note(outcome, "dim")
            if model is not None:
                rt.resume(run, model=model, wait=False)
            return follower.drive(common, rt, run, after=request.head)
    common.print_result(decided, outcome)
    note(obstacle or f"To go on: {common.command('resume', run.id)}")
    return 0
