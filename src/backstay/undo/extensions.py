"""The extension points through which the features above undo plug into it."""

from collections.abc import Callable, Sequence

import msgspec
import pydantic_core

from backstay.core.change import Change
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.undo.reverser import Reverser

_MAX_SIDE = 2000


def json_diff(change: Change) -> str:
    """Return a line of JSON for each side of a change."""
    lines = []
    for sign, value in (("-", change.before), ("+", change.after)):
        if value is not None:
            lines.append(sign + pydantic_core.to_json(value).decode()[:_MAX_SIDE])
    return "\n".join(lines)


class ChangeKind(msgspec.Struct, frozen=True, kw_only=True):
    """How undo treats one kind of change.

    Args:
        reverser: Makes the reverser for one undo. Heavy imports belong in here.
        needs_agent: Returns whether only a runtime that has the run's agent can reverse a change.
        diff: Returns what a person is shown of a recorded change.
    """

    reverser: Callable[[], Reverser]
    needs_agent: Callable[[Change], bool]
    diff: Callable[[Change], str] = json_diff


class UndoExtensions(msgspec.Struct):
    """What other features have registered with undo. Get it with `engine.extensions.get(UndoExtensions)`."""

    # The key is the `kind` of a `Change`.
    kinds: dict[str, ChangeKind] = msgspec.field(default_factory=dict)
    # Each is given the runs and whether it is a redo, within the write that accepts an undo.
    request_hooks: list[Callable[[Connection, Sequence[RunRecord], bool], None]] = msgspec.field(default_factory=list)
    # Each is given the ids of the runs that leave the conversation, within the write that rewinds it.
    rewind_hooks: list[Callable[[Connection, Sequence[str]], None]] = msgspec.field(default_factory=list)
