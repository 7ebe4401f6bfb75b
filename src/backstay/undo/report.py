"""What users see of actions and of undoing them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from backstay.core.caller import Caller
from backstay.core.paths import matches_target
from backstay.core.redact import redact
from backstay.core.signature import json_arguments
from backstay.undo.action_log import ActionRecord

_MAX_DETAIL = 200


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
        """The first of its targets, or None if it has none."""
        return self.targets[0] if self.targets else None


@dataclass(frozen=True)
class UndoItem:
    """One place that one action changed, as an undo or a diff reports it.

    A conflict also says what is there `now`, what `would_be` there if it were forced, and whether it is `forceable`.
    If a run of the tenant has changed the place since, `author` is the last such run's caller, and `changed_by` is that
    run, provided that it may be seen.
    """

    action: str
    tool: str
    target: str
    reason: str = ""
    diff: str = ""
    now: str = ""
    would_be: str = ""
    changed_by: str | None = None
    author: str | None = None
    forceable: bool = True

    def details(self) -> list[str]:
        """Return a short line for each thing that is known of a conflict, besides its reason. Secrets are redacted."""
        lines = []
        for label, text in (("now", self.now), ("would be", self.would_be)):
            if text:
                plain = redact(text)
                ellipsis = "..." if len(plain) > _MAX_DETAIL else ""
                lines.append(f"{label}: {plain[:_MAX_DETAIL]!r}{ellipsis}")
        if self.changed_by:
            lines.append(f"changed by: {self.changed_by}")
        return lines

    def matches(self, place: str) -> bool:
        """Return whether `place`, as given to `skip=` or `force=`, names this item's target."""
        return matches_target(self.target, place)


@dataclass(frozen=True)
class UndoReport:
    """What an undo, redo or rewind did, or after a dry run what it would do.

    If it is `partial`, it stopped at `conflicts`. Resolve them and ask again to continue. `rewound` has the ids of the
    runs that a rewind takes out of the conversation. A dry run's `digest` can be given as `expect=`.
    """

    reverted: tuple[UndoItem, ...] = ()
    irreversible: tuple[UndoItem, ...] = ()
    skipped: tuple[UndoItem, ...] = ()
    conflicts: tuple[UndoItem, ...] = ()
    partial: bool = False
    rewound: tuple[str, ...] = ()
    digest: str = field(default="", compare=False)


def action_of(action: ActionRecord) -> Action:
    """Return the public view of an action."""
    undone = [state.undone for state in action.changes]
    status: Any = {None: "running", "ok": "done"}.get(action.outcome, action.outcome)
    if any(undone):
        status = "undone" if all(undone) else "partly_undone"
    targets = dict.fromkeys(state.original.target for state in action.changes if action.recorded)
    return Action(
        action.id,
        action.run.id,
        action.agents[-1],
        action.started.tool,
        json_arguments(action.started.arguments),
        action.run.caller,
        datetime.fromtimestamp(action.at, UTC),
        tuple(targets),
        status,
    )


def item(action: ActionRecord, index: int, reason: str = "", diff: str = "") -> UndoItem:
    """Return the report's item for one change of an action."""
    return UndoItem(action.id, action.started.tool, action.changes[index].original.target, reason, diff)
