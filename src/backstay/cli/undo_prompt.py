"""Shows what an undo, a redo or a rewind would do, asks the user, and does it. The commands and the chat share this."""

import dataclasses
import functools
import glob
import posixpath
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from backstay import Caller, InvalidInput, Runtime, UndoItem, UndoReport
from backstay.cli import approval_prompt, lookup
from backstay.cli.console import count, note, one_line, sanitize, say, say_json
from backstay.cli.display import DIFF_STYLES
from backstay.cli.options import Common, Yes, flag, option

Verb: TypeAlias = Literal["undo", "redo", "rewind"]
# Prints a line in a style.
_Writer: TypeAlias = Callable[[str, str], None]
_PAST_TENSE = {"undo": "Undid", "redo": "Redid", "rewind": "Rewound, and undid"}


@dataclass(frozen=True)
class ConflictOptions:
    """The options of `undo`, `redo` and `rewind`."""

    yes: Yes = False
    dry_run: Annotated[bool, flag("--dry-run", "Only show what would be done.")] = False
    skip: Annotated[bool, flag("--skip", "Leave the places that are in conflict as they are.")] = False
    force: Annotated[bool, flag("--force", "Overwrite what is in conflict or unattributed. It is kept for redo.")] = (
        False
    )
    skip_place: Annotated[list[str] | None, option("PLACE", "Leave this place, folder or glob. Repeatable.")] = None
    force_place: Annotated[list[str] | None, option("PLACE", "Force this place, folder or glob. Repeatable.")] = None


def show_changes(rt: Runtime, id: str) -> None:
    """Print what a run or an action changed."""
    _print_heading(rt, id)
    changes = rt.diff(id)
    _print_items(changes, heading="{}", style="bold", write=_write_result)
    if not changes:
        note("It changed nothing.")


def preview_and_apply(common: Common, rt: Runtime, verb: Verb, id: str, choices: ConflictOptions, by: Caller) -> int:
    """Show the preview, ask, and do it. In a terminal, a conflict becomes a question. Return the exit code."""
    skip = _places("skip", every=choices.skip, named=choices.skip_place)
    force = _places("force", every=choices.force, named=choices.force_place)
    must_ask = not (choices.yes or choices.dry_run)
    method = {"undo": rt.undo, "redo": rt.redo, "rewind": rt.rewind}[verb]
    apply = functools.partial(method, id, by=by, skip=skip, force=force)
    preview = apply(dry_run=True)
    for places in (skip, force):
        if isinstance(places, list):
            _check_places(places, preview, verb)
    if not common.json:
        _print_heading(rt, id)
        _print_report(preview, verb, write=_write_result if choices.dry_run else note)
    if preview.conflicts and must_ask and approval_prompt.can_ask() and not (common.json or skip or force):
        resolved = _ask_about_conflicts(preview, choices)
        return 1 if resolved is None else preview_and_apply(common, rt, verb, id, resolved, by)
    has_work = bool(preview.reverted) or verb == "rewind"
    if preview.conflicts or choices.dry_run or not has_work:
        if common.json:
            say_json(preview)
        elif preview.conflicts:
            remedy = "Leave those places with --skip, or overwrite those that can be with --force."
            note(f"Nothing was changed. {remedy}", "yellow")
        elif not has_work:
            note(f"There is nothing that can be {verb}ne. For another run, give its id.")
        return 1 if preview.conflicts else 0
    question = f"{verb.title()} this?"
    if verb == "rewind":
        question += " This run and the later ones leave the conversation."
    if must_ask and not approval_prompt.confirm_or_require_yes(common, question):
        return 1
    return _report_outcome(common, verb, apply(), preview)


def _places(name: str, *, every: bool, named: list[str] | None) -> bool | list[str]:
    """Return the value of `skip=` or `force=` that the flag `--NAME` and the option `--NAME-place` ask for."""
    if every and named:
        raise InvalidInput(f"Give --{name} or --{name}-place, not both.")
    if not named:
        return every
    return [posixpath.normpath(each) if each.startswith("./") else each for each in named]


def _check_places(places: list[str], preview: UndoReport, verb: Verb) -> None:
    """Refuse a place that matches nothing, since a misspelt one to skip would protect nothing."""
    items = [*preview.reverted, *preview.irreversible, *preview.skipped, *preview.conflicts]
    for place in places:
        if items and not any(item.matches(place) for item in items):
            raise InvalidInput(f"This {verb} concerns no {place!r}. Name places as --dry-run shows them.")


def _ask_about_conflicts(preview: UndoReport, choices: ConflictOptions) -> ConflictOptions | None:
    """Return the options that the user's answer stands for, or None if they want neither."""
    question = "Places are in conflict. [s]kip them, [f]orce them, [n]either"
    choice = approval_prompt.choose(question, "skip", "force", "neither")
    if choice == "skip":
        return dataclasses.replace(choices, skip=True)
    if choice == "force":
        # Only what the user was asked about is forced, and not what is unattributed.
        return dataclasses.replace(choices, force_place=[glob.escape(each.target) for each in preview.conflicts])
    return None


def _report_outcome(common: Common, verb: Verb, report: UndoReport, preview: UndoReport) -> int:
    """Print what was done, and any failure that the preview did not show. Return the exit code."""
    newly_irreversible = report.irreversible[len(preview.irreversible) :]
    if common.json:
        say_json(report)
    else:
        failures = UndoReport(reverted=(), irreversible=newly_irreversible, skipped=(), conflicts=report.conflicts)
        _print_report(failures, verb, write=note)
        targets = {each.target for each in report.reverted}
        done = f"{count(len(report.reverted), 'change')} in {count(len(targets), 'place')}"
        say(f"Stopped after {done}. Ask again to go on." if report.partial else f"{_PAST_TENSE[verb]} {done}.")
    return 1 if report.partial or newly_irreversible else 0


def _print_heading(rt: Runtime, id: str) -> None:
    """Print the id and the run's title, with its folder if that is not the current one."""
    run = lookup.root_run(rt, id)
    context = rt.request(run.id).context
    folder = context.get("folder") if isinstance(context, dict) else None
    where = "" if folder in (None, str(Path.cwd())) else f" in {folder}"
    note(f"{id}{where}: {one_line(run.title)}", "dim")


def _write_result(text: str, style: str = "") -> None:
    """Print a line of the command's result, in colour if both output streams are terminals."""
    if sys.__stdout__ and sys.__stdout__.isatty() and sys.stderr.isatty():
        note(text, style)
    else:
        say(text)


def _print_report(report: UndoReport, verb: Verb, write: _Writer) -> None:
    action = "redo" if verb == "redo" else "undo"
    reverted_actions = {each.action for each in report.reverted}
    partly = [each for each in report.irreversible if each.action in reverted_actions and each.target == each.tool]
    wholly = [each for each in report.irreversible if each not in partly]
    _print_items(report.reverted, heading=f"{action.title()} {{}}", style="bold", write=write)
    _print_items(report.skipped, heading="Skip {}", style="yellow", write=write)
    _print_items(partly, heading=f"Cannot {action} all of {{}}", style="yellow", write=write)
    _print_items(wholly, heading=f"Cannot {action} {{}}", style="yellow", write=write)
    _print_items(report.conflicts, heading="Conflict in {}", style="red", write=write)


def _print_items(items: Iterable[UndoItem], *, heading: str, style: str, write: _Writer) -> None:
    """Print each item with its diff, under `heading` with the item's target in place of its `{}`."""
    printed = set()
    for item in items:
        title = heading.format(item.target)
        if item.tool != item.target:
            title += f" ({item.tool})"
        if item.reason:
            title += f": {item.reason}"
        if item.diff or title not in printed:
            write(title, style)
            for detail in item.details():
                write(f"  {detail}", "dim")
        printed.add(title)
        if item.diff:
            body = item.diff.replace(f"--- {item.target}\n+++ {item.target}\n", "", 1)
            for line in sanitize(body).rstrip("\n").split("\n"):
                write(f"  {line}", DIFF_STYLES.get(line[:1], "dim"))
