"""The commands that fork and delete threads, and free what undo has kept."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated

from backstay.cli import approval_prompt, apps, lookup
from backstay.cli.console import count, note, one_line, say, say_json
from backstay.cli.options import Common, RunId, Yes, argument, option


def fork(
    common: Common,
    run: RunId,
    thread: Annotated[str | None, option("ID", "The new thread's id.")] = None,
    files: Annotated[
        str | None, option("FOLDER", "Write the files as the run found them into this new folder.")
    ] = None,
) -> None:
    """Start a new thread from just before a run."""
    settings = apps.load(common)
    with apps.open_idle(settings) as rt:
        found = lookup.find_run(rt, run)
        new = rt.fork(found, thread=thread)
        try:
            left_out = [] if files is None else rt.checkout(found, files)
        except BaseException:
            rt.delete(new)
            raise
    if common.json:
        return say_json({"thread": new, "files": files, "left_out": left_out})
    say(new)
    for each in left_out:
        note(f"Left out: {each}", "yellow")
    if files is None or common.app:
        return note(f"To go on there: {common.command('chat', '--thread', new)}", "dim")
    there = dataclasses.replace(common, store=str(settings.location))  # Another folder has another default store.
    return note(f"To go on there: cd {shlex.quote(files)} && {there.command('chat', '--thread', new)}", "dim")


def gc(common: Common) -> None:
    """Delete the file contents that undo has kept beyond their retention."""
    from backstay.cli.config import settings

    found = apps.load(common)
    if not common.app:
        found = found.replace(undo=settings.load(Path.cwd()).undo)
    with apps.open_idle(found) as rt:
        freed = rt.gc()
    days = found.undo.keep_days
    kept = "for ever" if days is None else f"for {days:g} days"
    common.print_result({"freed_bytes": freed}, f"Freed {count(freed, 'byte')}. Contents are kept {kept}.")


def delete(
    common: Common, thread: Annotated[str, argument("A thread's id, or one of its runs'.")], yes: Yes = False
) -> int:
    """Delete a thread for good, with what is remembered of it. Its other changes stay, beyond undo."""
    with apps.open_idle(apps.load(common)) as rt:
        thread = lookup.find_thread(rt, thread)
        runs = rt.runs(thread=thread, limit=10_000)
        first_title = f", from: {one_line(runs[-1].title)}" if runs else ""
        note(f"{thread} has {count(len(runs), 'run')}{first_title}")
        if not (
            yes
            or approval_prompt.confirm_or_require_yes(
                common, "Delete it? What it changed can then no longer be undone."
            )
        ):
            return 1
        rt.delete(thread)
    common.print_result({"deleted": thread}, f"Deleted {thread}.")
    return 0
