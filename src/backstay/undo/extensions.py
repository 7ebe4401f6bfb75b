"""The places where the features above undo plug into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.undo.reverser import Reverser


@dataclass
class UndoExtensions:
    """Found with `engine.extensions.get(UndoExtensions)`."""

    # By kind of change, a function that makes its reverser for one undo.
    reversers: dict[str, Callable[[], Reverser]] = field(default_factory=dict)
    # Each is given the runs and whether it is a redo, within the write that accepts an undo.
    request_hooks: list[Callable[[Connection, Sequence[RunRecord], bool], None]] = field(default_factory=list)
    # Each is given the ids of the runs that leave the conversation, within the write that rewinds it.
    rewind_hooks: list[Callable[[Connection, Sequence[str]], None]] = field(default_factory=list)
