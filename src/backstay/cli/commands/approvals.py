"""The commands that list and decide approvals."""

from collections.abc import Callable
from typing import Annotated

from backstay import Approval, Runtime
from backstay.cli import agents, approval_prompt, apps, follower
from backstay.cli.console import note, say, say_json, when
from backstay.cli.options import Common, Decider, ModelOptions, argument, flag, option, parsed
from backstay.cli.stored import approval_named, run_named, stored, take_up
from backstay.core.errors import BackstayError, InvalidInput, NotFound

Id = Annotated[str, argument("An approval's id.")]
NoResume = Annotated[bool, flag("--no-resume", "Only record the decision.")]
_TRUTH = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}


def approvals(
    common: Common,
    run: Annotated[str | None, argument("List all that this run asked, with the decisions.")] = None,
) -> None:
    """List what waits for a person, with every argument in full."""
    with apps.looking(apps.load(common)) as rt:
        found = rt.approvals(None if run is None else run_named(rt, run))
    if common.json:
        return say_json(found, exact=True)
    if not found:
        note("Nothing waits for a decision." if run is None else "This run has asked nothing.")
    for each in found:
        decided = f" by {each.decided_by.id}" if each.decided_by else ""
        say(f"{each.id}  {each.status}{decided}  {each.run}  {when(each.asked_at)}")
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
    changes = parsed("--args", args)
    if args is not None and not isinstance(changes, dict):
        raise InvalidInput("""--args takes a JSON object, as in '{"cents": 500}'.""")

    def decide(rt: Runtime, asked: Approval) -> Approval:
        if asked.kind in ("question", "interrupted"):
            raise InvalidInput(f"{asked.id} is a question. Use: {common.command('answer', asked.id, 'ANSWER')}")
        edited = None if changes is None else {**asked.arguments, **changes}
        return rt.approve(
            asked.id, by=decider.caller(), args=edited, grant=grant if grant_prefix is None else grant_prefix
        )

    return _decided(common, approval, no_resume, decide)


def deny(
    common: Common,
    decider: Decider,
    approval: Id,
    reason: Annotated[str, option("TEXT", "Why not. The model reads it.")] = "",
    no_resume: NoResume = False,
) -> int:
    """Refuse a call or a question, and continue its run."""
    return _decided(common, approval, no_resume, lambda rt, it: rt.deny(it.id, by=decider.caller(), reason=reason))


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
        if asked.kind == "interrupted" and said.strip().lower() not in _TRUTH:
            raise InvalidInput(f"{asked.id} asks whether a call happened. Answer yes or no.")
        value = _TRUTH[said.strip().lower()] if asked.kind == "interrupted" else said
        return rt.answer(asked.id, value, by=decider.caller())

    return _decided(common, approval, no_resume, decide)


def revoke(common: Common, decider: Decider, approval: Id) -> None:
    """End the grant that came with an approval."""
    with apps.looking(apps.load(common)) as rt:
        asked = approval_named(rt, approval)
        if asked.id not in [grant.id for grant in rt.grants(rt.get(asked.run).thread)]:
            raise NotFound(f"{asked.id} has no grant in force. `{common.command('show', asked.run)}` lists them.")
        rt.revoke(asked.id, by=decider.caller())
    common.tell({"revoked": asked.id}, f"Calls of {asked.tool} ask again.")


def _decided(common: Common, approval: str, no_resume: bool, decide: Callable[[Runtime, Approval], Approval]) -> int:
    settings, model, obstacle = apps.load(common), None, ""
    with apps.looking(settings) as rt:
        asked = approval_named(rt, approval)
        run = rt.get(asked.run)
        was = stored(rt, run)
    try:
        app, model = agents.for_run(common, settings, run, was, ModelOptions())
        settings = app.settings
    except BackstayError as error:  # the decision stands all the same
        obstacle = str(error)
    if run.reason == "restored":  # a decision does not release it
        obstacle = f"The store is a backup, so the run is held. To go on: {common.command('resume', run.id)}"
    goes_on = not (no_resume or obstacle)
    with apps.opened(settings, "own" if goes_on else "none") as rt:
        decided = decide(rt, asked)
        outcome = f"{decided.id} {decided.status}: {decided.tool}"
        if goes_on:
            note(outcome, "dim")
            if model is not None:
                take_up(rt, run, model=model)
            return follower.drive(common, rt, run, was.head)
    common.tell(decided, outcome)
    note(obstacle or f"To go on: {common.command('resume', run.id)}")
    return 0
