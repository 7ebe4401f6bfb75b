"""What users see of actions and of undoing them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from backstay.core.caller import Caller
from backstay.core.signature import json_arguments
from backstay.undo.action_log import ActionRecord


@dataclass(frozen=True)
class Action:
    """A call that was not a read. `targets` are the places that it is known to have changed."""

    id: str
    run: str
    agent: str
    tool: str
    arguments: Mapping[str, Any] = field(hash=False)
    caller: Caller
    at: datetime
    targets: tuple[str, ...]
    status: Literal["running", "done", "failed", "interrupted", "undone", "partly_undone"]

    @property
    def target(self) -> str | None:
        """The first of its targets."""
        return self.targets[0] if self.targets else None


@dataclass(frozen=True)
class UndoItem:
    """One place of one action.

    A conflict also says what is there `now`, what `would_be` there if it were forced, and in `changed_by` the last
    run that has changed the place since, if one has.
    """

    action: str
    tool: str
    target: str
    reason: str = ""
    diff: str = ""
    now: str = ""
    would_be: str = ""
    changed_by: str | None = None


@dataclass(frozen=True)
class UndoReport:
    """After a dry run, `reverted` is what would be. If `partial`, it stopped at `conflicts`: ask again to go on."""

    reverted: tuple[UndoItem, ...] = ()
    irreversible: tuple[UndoItem, ...] = ()
    skipped: tuple[UndoItem, ...] = ()
    conflicts: tuple[UndoItem, ...] = ()
    partial: bool = False


def action_of(deed: ActionRecord) -> Action:
    undone = [slot.undone for slot in deed.slots]
    status: Any = {None: "running", "ok": "done"}.get(deed.outcome, deed.outcome)
    targets = dict.fromkeys(slot.original.target for slot in deed.slots if deed.recorded)
    return Action(
        deed.id,
        deed.run.id,
        deed.run.agent,
        deed.started.tool,
        json_arguments(deed.started.arguments),
        deed.run.caller,
        datetime.fromtimestamp(deed.at, UTC),
        tuple(targets),
        status if not any(undone) else "undone" if all(undone) else "partly_undone",
    )


def item(deed: ActionRecord, index: int, reason: str = "", diff: str = "") -> UndoItem:
    return UndoItem(deed.id, deed.started.tool, deed.slots[index].original.target, reason, diff)
