"""Finds actions in the journal: by the id of a run or an action, by target, or by recency."""

from collections.abc import Iterable
from typing import NamedTuple

from backstay.core.caller import Caller
from backstay.core.errors import NotFound
from backstay.core.names import CHILD
from backstay.engine.access import find_run, full_id
from backstay.journal import runs
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.undo import action_log
from backstay.undo.action_log import COMPENSATED, ActionLog, ActionRecord
from backstay.undo.planner import names
from backstay.undo.report import Action, action_of

_MAX_RUNS_SEARCHED = 1000


class FoundActions(NamedTuple):
    """The actions under one id, with the root run of their tree and that tree's whole log."""

    root: RunRecord
    log: ActionLog
    actions: list[ActionRecord]


def find_actions(db: Connection, id: str, viewer: Caller | None) -> FoundActions:
    """Return the actions under the id of a run, of a subagent's run or of one action."""
    id = full_id(id, viewer)
    try:
        run = find_run(db, id, viewer)
        id = run.id
    except NotFound:
        run = find_run(db, id.rpartition(CHILD)[0] or id, viewer)
    root = action_log.root_run(db, run)
    log = action_log.read(db, [root])
    found = [action for action in log.actions.values() if action.id == id or action.id.startswith(id + CHILD)]
    if not found and id != run.id:
        raise NotFound(f"There is no action {id!r}. actions({run.id!r}) lists those of its run.")
    return FoundActions(root, log, found)


def list_actions(db: Connection, id: str | None, target: str | None, viewer: Caller | None, limit: int) -> list[Action]:
    """Return the actions under `id`, or without one the newest `limit` of all runs, oldest first.

    With a `target`, only the actions that changed it are returned.
    """
    if id is not None:
        return _matching(find_actions(db, id, viewer).actions, target)
    by_root: dict[str, list[Action]] = {}
    run_limit = limit
    while True:  # A run may have no matching action, so look further back until there are enough.
        candidates = runs.changing_target(db, target, viewer, run_limit)
        for run in candidates:
            root = action_log.root_run(db, run)
            if root.id not in by_root:
                by_root[root.id] = _matching(action_log.read(db, [root]).actions.values(), target)
        found = [action for actions in by_root.values() for action in actions]
        if len(candidates) < run_limit or len(found) >= limit:
            return sorted(found, key=lambda action: action.at)[-limit:]
        run_limit *= 4


def _matching(records: Iterable[ActionRecord], target: str | None) -> list[Action]:
    actions = [action_of(record) for record in records]
    if target is None:
        return actions
    return [action for action in actions if any(names([target], each) for each in action.targets)]


def last_changed(db: Connection, verb: str, thread: str | None) -> str | None:
    """Return the newest run with a change to "diff" or to "undo", or for "redo" the run that was undone last."""
    undone_at: dict[str, float] = {}
    for run in runs.newest(db, limit=_MAX_RUNS_SEARCHED, thread=thread):
        actions = action_log.read(db, [run]).actions.values()
        states = [state for action in actions for state in action.changes]
        if verb == "redo":
            if times := [state.tried_at for state in states if state.undone and state.original.kind != COMPENSATED]:
                undone_at[run.id] = max(times)
        elif any(verb == "diff" or not state.undone for state in states) or any(each.unfinished for each in actions):
            return run.id
    return max(undone_at, key=lambda run_id: undone_at[run_id], default=None)
