"""The commands that rate a run, and learn from past runs."""

import dataclasses
from pathlib import Path
from typing import Annotated

from backstay import DefinitionError, InvalidInput
from backstay.cli import apps, lookup
from backstay.cli.console import count, note, one_line, say, say_json
from backstay.cli.options import Common, Decider, LatestRun, argument, flag, option

_NAMED_SCORES = {"good": 1.0, "bad": 0.0}


def feedback(
    common: Common,
    decider: Decider,
    run: LatestRun = None,
    score: Annotated[str | None, option("SCORE", "good, bad, or a number from 0 to 1.")] = None,
    correction: Annotated[str | None, option("TEXT", "What it should have done.")] = None,
) -> None:
    """Say how a run went."""
    try:
        number = None if score is None else float(_NAMED_SCORES.get(score.strip().lower(), score))
    except ValueError:
        raise InvalidInput(f"--score must be good, bad, or a number from 0 to 1, not {score!r:.40}.") from None
    with apps.open_idle(apps.load(common)) as rt:
        outcome = rt.feedback(lookup.find_run(rt, run), score=number, correction=correction, by=decider.caller())
    common.print_result(outcome, f"Noted for {outcome.run}.")


def learn(
    common: Common,
    skill: Annotated[str | None, argument("Only this skill.")] = None,
    runs: Annotated[list[str] | None, option("RUN", "Learn from this run. Repeatable.", "--from")] = None,
    request: Annotated[str, option("TEXT", "What the skill should say. With no SKILL, a new one is drafted.")] = "",
    agent: Annotated[str | None, option("NAME", "Which agent of the app, or of backstay.toml.")] = None,
    dry_run: Annotated[bool, flag("--dry-run", "List the evidence, and ask no model.")] = False,
) -> None:
    """Propose changes to skills from the evidence in past runs, and test them."""
    from backstay.cli.terminal_agent import builtin

    if dry_run and (runs or request):
        raise InvalidInput("--dry-run only lists evidence. Leave it out to use --from or --request.")
    settings = apps.load(common)
    if common.app is None:
        settings = builtin.app(settings, Path.cwd(), name=agent).settings
        agent = None  # The runtime has only that agent.
    if settings.learning is None:
        fix = "Give the app's Runtime learning=Learning()" if common.app else "Add a [learning] table to backstay.toml"
        raise DefinitionError(f"Learning is off. {fix}.")
    with apps.open_runtime(settings, drive="own", callbacks={}) as rt:
        report = rt.learning.scan()
        if not dry_run:
            if report.evidence and not common.json:
                note(f"Working on {count(len(report.evidence), 'piece')} of evidence. After Ctrl-C, run this again.")
            ids = [lookup.find_run(rt, each).id for each in runs or ()]
            done = rt.learning.propose(skill, request=request, runs=ids, agent=agent)
            report = dataclasses.replace(done, skipped=report.skipped + done.skipped)
        waiting = rt.learning.proposals(status="waiting")
    if common.json:
        say_json(report)
        return
    if dry_run:
        for each in report.evidence:
            subject = each.skill or "new skill"
            say(f"{subject}: {each.trigger} from {', '.join(each.runs)}. {one_line(each.summary, 200)}")
    for proposal in (each for each in report.proposals if each.status != "skipped"):
        say(f"{proposal.skill}: {proposal.status}. {proposal.reason}")
    for skip in report.skipped:
        say(f"Skipped {skip.subject}: {skip.reason}")
    if not (report.evidence or report.proposals or report.skipped):
        note(f"There is no new evidence. Rate runs with `{common.command('feedback')}`.")
    if waiting:
        note(f"{count(len(waiting), 'proposal')} to review: {common.command('skills', 'review')}", "yellow")
