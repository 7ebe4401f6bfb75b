"""The commands that fork and delete threads, and free what undo has kept."""

import dataclasses
import shlex
from pathlib import Path
from typing import Annotated

from backstay.cli import approval_prompt, apps, stored
from backstay.cli.console import brief, count, note, say, say_json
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
    with apps.looking(settings) as rt:
        new = rt.fork(found := stored.run_named(rt, run), thread=thread)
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
    there = dataclasses.replace(common, store=str(apps.store_of(settings)))  # another folder has another store
    return note(f"To go on there: cd {shlex.quote(files)} && {there.command('chat', '--thread', new)}", "dim")


def gc(common: Common) -> None:
    """Delete the file contents that undo has kept beyond their retention."""
    from backstay.cli.config import settings

    found = apps.load(common)
    found = found if common.app else dataclasses.replace(found, undo=settings.load(Path.cwd()).undo)
    with apps.looking(found) as rt:
        freed, days = rt.gc(), found.undo.keep_days
    kept = "for ever" if days is None else f"for {days:g} days"
    common.tell({"freed_bytes": freed}, f"Freed {count(freed, 'byte')}. Contents are kept {kept}.")


def delete(
    common: Common, thread: Annotated[str, argument("A thread's id, or one of its runs'.")], yes: Yes = False
) -> int:
    """Delete a thread for good, with what is remembered of it. Its other changes stay, beyond undo."""
    with apps.looking(apps.load(common)) as rt:
        runs = rt.runs(thread=(thread := stored.thread_named(rt, thread)), limit=10_000)
        note(f"{thread} has {count(len(runs), 'run')}" + "".join(f", from: {brief(r.title)}" for r in runs[-1:]))
        if not (yes or approval_prompt.go_ahead(common, "Delete it? What it changed can then no longer be undone.")):
            return 1
        rt.delete(thread)
    common.tell({"deleted": thread}, f"Deleted {thread}.")
    return 0
