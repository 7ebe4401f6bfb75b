"""The commands that show what a run changed and take it back."""

from typing import Annotated, Literal

from backstay import Rules, Runtime, ThreadBusy
from backstay.cli import apps, lookup
from backstay.cli.console import say_json
from backstay.cli.options import Common, Decider, RunId, argument
from backstay.cli.undo_prompt import ConflictOptions, Verb, preview_and_apply, show_changes

Changed = Annotated[str | None, argument("A run's or an action's id. By default the last run that it applies to.")]


def diff(common: Common, run: Changed = None) -> None:
    """Show what a run changed, whatever has become of it since."""
    with apps.open_idle(apps.load(common)) as rt:
        id = _target(rt, run, "diff")
        if common.json:
            say_json(rt.diff(id))
        else:
            show_changes(rt, id)


def undo(common: Common, decider: Decider, choices: ConflictOptions, run: Changed = None) -> int:
    """Take back what a run changed, and keep later work. It shows what it would do, and asks."""
    return _apply(common, "undo", run, choices, decider)


def redo(common: Common, decider: Decider, choices: ConflictOptions, run: Changed = None) -> int:
    """Reverse an undo, and bring back what it overwrote."""
    return _apply(common, "redo", run, choices, decider)


def rewind(common: Common, decider: Decider, choices: ConflictOptions, run: RunId) -> int:
    """Undo a run and the later ones of its thread, and take them out of the conversation."""
    return _apply(common, "rewind", run, choices, decider)


def _apply(common: Common, verb: Verb, given: str | None, choices: ConflictOptions, decider: Decider) -> int:
    settings = apps.load(common)
    if common.app is None:  # With no tools it reaches only files, which whoever runs the command can change anyway.
        settings = settings.replace(policy=Rules())
    with apps.open_idle(settings, with_agents=True) as rt:
        id = _target(rt, given, "redo" if verb == "redo" else "undo")
        try:
            return preview_and_apply(common, rt, verb, id, choices, by=decider.caller())
        except ThreadBusy as error:
            message = str(error)
            busy = rt.runs(thread=lookup.root_run(rt, id).thread, limit=1)[0]
            if busy.status in ("running", "waiting"):
                message += f" To cancel it: {common.command('cancel', busy.id)}"
            raise ThreadBusy(message) from None


def _target(rt: Runtime, given: str | None, verb: Literal["diff", "undo", "redo"]) -> str:
    """Return the full id that was given, or else that of the last run which the command applies to."""
    return lookup.last_changed(rt, verb) if given is None else rt.complete_id("run", given)
