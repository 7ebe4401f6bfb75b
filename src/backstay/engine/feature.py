"""What a package declares in order to be a feature."""

from collections.abc import Callable
from dataclasses import dataclass, field

from backstay.engine.engine import Engine
from backstay.journal.entries import EntryBody
from backstay.journal.holds import BackupHooks


@dataclass(frozen=True)
class Feature:
    """A feature's module is imported with Backstay, so it must import anything heavy only when that is needed.

    Args:
        register: Called for each new engine before its store is open. It adds to `engine.extensions`.
        entry_types: The feature's own entries, which every process must be able to read.
        backup_hooks: For each kind of record that starts work by itself, a function that pauses those records in
            a backup, and gives them the state "restored".
    """

    register: Callable[[Engine], None] | None = None
    entry_types: tuple[type[EntryBody], ...] = ()
    backup_hooks: BackupHooks = field(default_factory=dict)
