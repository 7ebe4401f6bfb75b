"""The entries of an undo. They go on the thread at the top of the run's tree, and belong to no run."""

from backstay.core.caller import Caller
from backstay.core.change import Change
from backstay.journal.entries import EntryBody


class UndoRequested(EntryBody, frozen=True, tag="undo_asked"):
    """`slots` and `forced` name changes, by action and index, in the order in which to reverse them.

    `rewind_to` is the position whose context a rewind goes back to, and `news` what the model must then hear again.
    """

    undo: str
    runs: tuple[str, ...]
    slots: tuple[tuple[str, int], ...]
    by: Caller | None = None
    redo: bool = False
    forced: tuple[tuple[str, int], ...] = ()
    rewind_to: int | None = None
    news: tuple[str, ...] = ()


class ReversalIntent(EntryBody, frozen=True, tag="reversing"):
    """The intent. Each change keeps what it overwrites; None stands for a place that needs nothing done."""

    undo: str
    action: str
    indexes: tuple[int, ...]
    changes: tuple[Change | None, ...]


class ReversalEnded(EntryBody, frozen=True, tag="reversed"):
    """The outcome of the last intent: all was done but `blocked`. If `lost`, nobody knows whether it was."""

    undo: str
    action: str
    blocked: tuple[tuple[int, str], ...] = ()
    lost: bool = False
