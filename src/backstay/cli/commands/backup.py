"""The commands that copy a whole store."""

from typing import Annotated

from backstay import InvalidInput, stores
from backstay.cli import apps
from backstay.cli.console import note
from backstay.cli.options import Common, argument


def backup(common: Common, to: Annotated[str, argument("A new file.")]) -> None:
    """Copy the store, even while it is in use, to a SQLite file."""
    if stores.is_url(to):
        raise InvalidInput("A backup is a file. To copy a store to PostgreSQL, use `backstay migrate`.")
    runs = stores.backup(apps.load(common).location, to)
    _report(common, to, runs)
    note("In the copy, unfinished runs and schedules are held until a person resumes them.", "dim")


def migrate(common: Common, to: Annotated[str, argument("A postgresql:// URL.")]) -> None:
    """Copy a SQLite store that is not in use to PostgreSQL, verify the copy, and retire the file."""
    source = apps.load(common).location
    if stores.is_url(source) or not stores.is_url(to):
        raise InvalidInput(
            "It goes from a file to a URL, as in `backstay migrate --store agents.db postgresql://host/database`. "
            "`backstay backup` makes a file of any store."
        )
    runs = stores.migrate(source, to)
    _report(common, stores.display_name(to), runs)
    note(f"{source} keeps its data, but no runtime will open it now: its unfinished runs would act again.")


def _report(common: Common, to: str, runs: dict[str, int]) -> None:
    counts = ", ".join(f"{count:,} {status}" for status, count in sorted(runs.items()))
    common.print_result({"store": to, "runs": runs}, f"Copied to {to}, and verified. Runs: {counts or 'none'}.")
