"""The entries of an undo. They go on the thread of the root run, and belong to no run."""

import msgspec

from backstay.core.caller import Caller
from backstay.core.change import Change
from backstay.journal.entries import EntryBody


class UndoRequested(EntryBody, frozen=True, tag="undo_asked"):
    """An undo, redo or rewind has been accepted.

    `keys` and `forced` name changes by action and index, in the order in which to reverse them. For a rewind,
    `rewind_to` is the position whose context is restored, and `notices` are what the model must then be told again.
    """

    undo: str
    runs: tuple[str, ...]
    keys: tuple[tuple[str, int], ...] = msgspec.field(name="slots")
    by: Caller | None = None
    redo: bool = False
    forced: tuple[tuple[str, int], ...] = ()
    rewind_to: int | None = None
    notices: tuple[str, ...] = msgspec.field(default=(), name="news")


class ReversalIntent(EntryBody, frozen=True, tag="reversing"):
    """Changes of one action are about to be reversed.

    Each reversing change keeps what it overwrites. None stands for a place that needs nothing done.
    """

    undo: str
    action: str
    indexes: tuple[int, ...]
    changes: tuple[Change | None, ...]


class ReversalEnded(EntryBody, frozen=True, tag="reversed"):
    """The last intent has been carried out, except for what is `blocked`. If `lost`, its outcome is unknown."""

    undo: str
    action: str
    blocked: tuple[tuple[int, str], ...] = ()
    lost: bool = False
