"""The commands that copy a whole store."""

import asyncio
from pathlib import Path
from typing import Annotated

from backstay.cli import apps
from backstay.cli.console import note
from backstay.cli.options import Common, argument
from backstay.core.errors import InvalidInput
from backstay.journal import backup as moving
from backstay.journal import location


def backup(common: Common, to: Annotated[str, argument("A new file.")]) -> None:
    """Copy the store, even while it is in use, to a SQLite file."""
    if location.is_url(to):
        raise InvalidInput("A backup is a file. To copy a store to PostgreSQL, use `backstay migrate`.")
    _report(common, to, asyncio.run(moving.backup(_source(common), Path(to).expanduser())))
    note("In the copy, unfinished runs and schedules are held until a person resumes them.", "dim")


def migrate(common: Common, to: Annotated[str, argument("A postgresql:// URL.")]) -> None:
    """Copy a SQLite store that is not in use to PostgreSQL, verify the copy, and retire the file."""
    from backstay.engine.cluster.affinity import ThreadAffinity
    from backstay.undo.migration import pin_threads_with_files

    if location.is_url(source := _source(common)) or not location.is_url(to):
        raise InvalidInput(
            "It goes from a file to a URL, as in `backstay migrate --store agents.db postgresql://host/database`. "
            "`backstay backup` makes a file of any store."
        )
    runs = asyncio.run(
        moving.migrate(Path(source), to, lambda store, db: pin_threads_with_files(ThreadAffinity(store), db))
    )
    _report(common, location.shown(to), runs)
    note(f"{source} keeps its data, but no runtime will open it now: its unfinished runs would act again.")


def _source(common: Common) -> str:
    return str(apps.store_of(apps.load(common)))


def _report(common: Common, to: str, runs: dict[str, int]) -> None:
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(runs.items()))
    common.tell({"store": to, "runs": runs}, f"Copied to {to}, and verified. Runs: {counts or 'none'}.")
