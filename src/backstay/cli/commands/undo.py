"""The commands that show what a run changed and take it back."""

import dataclasses
import functools
import glob
import posixpath
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from backstay import Caller, Rules, Runtime, UndoItem, UndoReport
from backstay.cli import approval_prompt, apps, stored
from backstay.cli.console import brief, count, note, safe, say, say_json
from backstay.cli.display import DIFF_STYLES
from backstay.cli.options import Common, Decider, RunId, Yes, argument, flag, option
from backstay.core.errors import InvalidInput, ThreadBusy
from backstay.undo.conflicts import details
from backstay.undo.planner import Places, names

Verb = Literal["undo", "redo", "rewind"]
Changed = Annotated[str | None, argument("A run's or an action's id. By default the last run that it applies to.")]
_DONE = {"undo": "Undid", "redo": "Redid", "rewind": "Rewound, and undid"}


@dataclass(frozen=True)
class ConflictOptions:
    yes: Yes = False
    dry_run: Annotated[bool, flag("--dry-run", "Only show what would be done.")] = False
    skip: Annotated[bool, flag("--skip", "Leave the places that are in conflict as they are.")] = False
    force: Annotated[bool, flag("--force", "Overwrite what is in conflict or unattributed. It is kept for redo.")] = (
        False
    )
    skip_place: Annotated[list[str] | None, option("PLACE", "Leave this place, folder or glob. Repeatable.")] = None
    force_place: Annotated[list[str] | None, option("PLACE", "Force this place, folder or glob. Repeatable.")] = None

    def places(self, name: str) -> Places:
        whole, named = getattr(self, name), getattr(self, f"{name}_place")
        if whole and named:
            raise InvalidInput(f"Give --{name} or --{name}-place, not both.")
        return [posixpath.normpath(each) if each.startswith("./") else each for each in named or ()] or bool(whole)


def diff(common: Common, run: Changed = None) -> None:
    """Show what a run changed, whatever has become of it since."""
    with apps.looking(apps.load(common)) as rt:
        id = _named(rt, run, "diff")
        say_json(stored.diff(rt, id)) if common.json else show_changes(rt, id)


def undo(common: Common, decider: Decider, choices: ConflictOptions, run: Changed = None) -> int:
    """Take back what a run changed, and keep later work. It shows what it would do, and asks."""
    return _turn(common, "undo", run, choices, decider)


def redo(common: Common, decider: Decider, choices: ConflictOptions, run: Changed = None) -> int:
    """Reverse an undo, and bring back what it overwrote."""
    return _turn(common, "redo", run, choices, decider)


def rewind(common: Common, decider: Decider, choices: ConflictOptions, run: RunId) -> int:
    """Undo a run and the later ones of its thread, and take them out of the conversation."""
    return _turn(common, "rewind", run, choices, decider)


def show_changes(rt: Runtime, id: str) -> None:
    _introduce(rt, id)
    _list(found := stored.diff(rt, id), "{}", "bold", _result)
    if not found:
        note("It changed nothing.")


def turn(common: Common, rt: Runtime, verb: Verb, id: str, choices: ConflictOptions, by: Caller) -> int:
    """Preview, ask, and do it. In a terminal, a conflict becomes a question."""
    skip, force, asks = choices.places("skip"), choices.places("force"), not (choices.yes or choices.dry_run)
    act = functools.partial(getattr(rt, verb), id, by=by)
    preview: UndoReport = act(dry_run=True, skip=skip, force=force)
    known = [each.target for each in (*preview.reverted, *preview.irreversible, *preview.skipped, *preview.conflicts)]
    for name in (each for given in (skip, force) if not isinstance(given, bool) for each in given):
        if known and not any(names([name], target) for target in known):  # a misspelt skip would guard nothing
            raise InvalidInput(f"This {verb} concerns no {name!r}. Name places as --dry-run shows them.")
    if not common.json:
        _introduce(rt, id)
        _show(preview, verb, _result if choices.dry_run else note)
    if preview.conflicts and asks and approval_prompt.can_ask() and not (common.json or skip or force):
        question = "Places are in conflict. [s]kip them, [f]orce them, [n]either"
        choice = approval_prompt.choose(question, "skip", "force", "neither")
        # Only what the person was asked about is forced, and not what is unattributed.
        places = [glob.escape(each.target) for each in preview.conflicts] if choice == "force" else None
        choices = dataclasses.replace(choices, skip=choice == "skip", force_place=places)
        return 1 if choice == "neither" else turn(common, rt, verb, id, choices, by)
    if preview.conflicts or choices.dry_run or not (preview.reverted or verb == "rewind"):
        if common.json:
            say_json(preview)
        elif preview.conflicts:
            remedy = "Leave those places with --skip, or overwrite those that can be with --force."
            note(f"Nothing was changed. {remedy}", "yellow")
        elif not preview.reverted and verb != "rewind":
            note(f"There is nothing that can be {verb}ne. For another run, give its id.")
        return int(bool(preview.conflicts))
    leaving = " This run and the later ones leave the conversation." * (verb == "rewind")
    if asks and not approval_prompt.go_ahead(common, f"{verb.title()} this?{leaving}"):
        return 1
    report: UndoReport = act(skip=skip, force=force)
    if common.json:
        say_json(report)
    else:
        _show(UndoReport((), report.irreversible[len(preview.irreversible) :], (), report.conflicts), verb, note)
        done = f"{count(len(report.reverted), 'change')} in {count(len({e.target for e in report.reverted}), 'place')}"
        say(f"Stopped after {done}. Ask again to go on." if report.partial else f"{_DONE[verb]} {done}.")
    return int(report.partial or len(report.irreversible) > len(preview.irreversible))


def _turn(common: Common, verb: Verb, given: str | None, choices: ConflictOptions, decider: Decider) -> int:
    settings = apps.load(common)
    if common.app is None:  # With no tools it reaches only files, which whoever runs the command can change anyway.
        settings = dataclasses.replace(settings, policy=Rules())
    with apps.looking(settings, agents=True) as rt:
        id = _named(rt, given, verb)
        try:
            return turn(common, rt, verb, id, choices, decider.caller())
        except ThreadBusy as error:
            busy = rt.runs(thread=stored.top_of(rt, id).thread, limit=1)[0]
            how = f" To cancel it: {common.command('cancel', busy.id)}" * (busy.status in ("running", "waiting"))
            raise ThreadBusy(f"{error}{how}") from None


def _named(rt: Runtime, given: str | None, verb: str) -> str:
    return stored.last_changed(rt, verb) if given is None else stored.full_id(rt, "run", given)


def _introduce(rt: Runtime, id: str) -> None:
    run = stored.top_of(rt, id)
    context = stored.stored(rt, run).context
    folder = context.get("folder") if isinstance(context, dict) else None
    note(f"{id}{f' in {folder}' if folder not in (None, str(Path.cwd())) else ''}: {brief(run.title)}", "dim")


def _result(text: str, style: str = "") -> None:
    note(text, style) if sys.__stdout__ and sys.__stdout__.isatty() and sys.stderr.isatty() else say(text)


def _show(report: UndoReport, verb: Verb, write: Callable[[str, str], None]) -> None:
    _list(report.reverted, f"{'Redo' if verb == 'redo' else 'Undo'} {{}}", "bold", write)
    _list(report.skipped, "Skip {}", "yellow", write)
    cannot, begun = f"Cannot {'redo' if verb == 'redo' else 'undo'}", {each.action for each in report.reverted}
    partly = [each for each in report.irreversible if each.action in begun and each.target == each.tool]
    _list(partly, cannot + " all of {}", "yellow", write)
    _list((each for each in report.irreversible if each not in partly), cannot + " {}", "yellow", write)
    _list(report.conflicts, "Conflict in {}", "red", write)


def _list(items: Iterable[UndoItem], heading: str, style: str, write: Callable[[str, str], None]) -> None:
    seen = set()
    for each in items:
        line = heading.format(each.target) + f" ({each.tool})" * (each.tool != each.target)
        line += f": {each.reason}" * bool(each.reason)
        if each.diff or line not in seen:
            write(line, style)
            for detail in details(each):
                write(f"  {detail}", "dim")
        seen.add(line)
        lines = safe(each.diff.replace(f"--- {each.target}\n+++ {each.target}\n", "", 1)).rstrip("\n").split("\n")
        for line in lines if each.diff else ():
            write(f"  {line}", DIFF_STYLES.get(line[:1], "dim"))
