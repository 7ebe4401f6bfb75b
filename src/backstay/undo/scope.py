"""Works out which runs and actions a request to undo, redo or rewind covers."""

import msgspec

from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotAllowed, ThreadBusy
from backstay.engine.access import find_run, find_thread, full_id, may_see
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.draft import load
from backstay.loop.withheld_replies import for_caller
from backstay.undo import action_log
from backstay.undo.action_log import ActionRecord
from backstay.undo.actions import find_actions
from backstay.undo.entries import UndoRequested
from backstay.undo.forks import find_root_run, starting_point
from backstay.undo.planner import Places

_MAX_OVERTAKEN_CHECKED = 20


class UndoRequest(msgspec.Struct, frozen=True):
    """A request to undo, redo or rewind `id`. `viewer` limits what can be found, and `by` is who asks."""

    id: str
    viewer: Caller | None
    by: Caller | None
    dry_run: bool
    skip: Places
    force: Places
    redo: bool = False
    rewind: bool = False
    expect: str | None = None


class UndoScope(msgspec.Struct, frozen=True):
    """The root runs and the actions that a request covers, as they were when the thread's last position was `head`.

    `job` is an earlier undo that has not ended. `rewind_to` and `notices` are as in `UndoRequested`.
    """

    roots: list[RunRecord]
    actions: list[ActionRecord]
    head: int
    job: str | None
    rewind_to: int | None = None
    notices: tuple[str, ...] = ()

    @property
    def thread(self) -> str:
        return self.roots[0].thread


def read_scope(db: Connection, request: UndoRequest) -> UndoScope:
    """Return what a request covers. Raise `ThreadBusy` if one of its runs has not ended."""
    root, log, actions = find_actions(db, request.id, request.viewer)
    thread = find_thread(db, root.thread, None)
    roots = [root]
    rewind_to = None
    notices: tuple[str, ...] = ()
    if request.rewind:
        if any(action.id == full_id(request.id, request.viewer) for action in actions):
            raise InvalidInput(f"{request.id} is an action. Undo it, or rewind to its run, {root.id}.")
        root = find_root_run(db, request.id, request.viewer)
        newest_first = runs.newest(db, limit=2**31, thread=root.thread)
        if root.id in log.rewound:
            return UndoScope([root], actions=[], head=thread.head, job=None)
        rewind_to = starting_point(db, root).position
        roots = [run for run in reversed(newest_first) if _is_rewound(db, thread, run, root, rewind_to)]
        if not all(may_see(request.viewer, run.caller) for run in roots):
            raise NotAllowed("Others have used this thread since. Undo your own runs one by one instead.")
        actions = list(action_log.read(db, roots).actions.values())
        notices = _notices_to_repeat(db, thread, rewind_to, removed_runs={run.id for run in roots})
    for run in roots:
        if run.status in runs.UNFINISHED:
            raise ThreadBusy(f"Run {run.id} is still {run.status}. Cancel it, or wait for it to end, first.")
    job = thread.run if thread.run and runs.find(db, thread.run) is None else None
    return UndoScope(roots, actions, thread.head, job, rewind_to, notices)


def can_rewind(db: Connection, request: UndoRequest) -> bool:
    """Return whether an ended run can be rewound to. Unlike `read_scope`, it does not read the runs after it."""
    run = find_run(db, request.id, request.viewer)
    thread = find_thread(db, run.thread, None)
    if run.parent or thread.run or run.id in action_log.read(db, [run]).rewound:
        return False
    position = starting_point(db, run).position
    try:
        for earlier in runs.newest(db, limit=_MAX_OVERTAKEN_CHECKED, thread=run.thread, before=run.id):
            _is_rewound(db, thread, earlier, run, position)
    except InvalidInput:
        return False
    return True


def _is_rewound(db: Connection, thread: threads.ThreadRecord, run: RunRecord, root: RunRecord, position: int) -> bool:
    """Return whether a rewind to the start of `root` takes this run back. Raise if it would take back only a part."""
    goes_on = run.status in runs.UNFINISHED or run.last > position
    if run.id == root.id or not (goes_on or run.first > root.first):
        return run.id == root.id
    earlier = threads.read(db, thread._replace(head=position), run.first, of_run=run.id)
    if not any(isinstance(entry.body, e.Started) for entry in earlier):
        return True
    if goes_on:
        raise InvalidInput(
            f"Run {root.id} began while run {run.id} waited, and a rewind cannot cut through that one. "
            f"Rewind to {run.id} once it has ended, or undo {root.id} alone."
        )
    return False


def is_outdated(db: Connection, scope: UndoScope) -> bool:
    """Return whether another undo has been accepted on the thread since the scope was read."""
    since = threads.read(db, find_thread(db, scope.thread, None), scope.head, of_run="")
    return any(isinstance(entry.body, UndoRequested) for entry in since)


def _notices_to_repeat(
    db: Connection, thread: threads.ThreadRecord, position: int, removed_runs: set[str]
) -> tuple[str, ...]:
    """Return the notices that a rewind to this position would lose, though they are about runs that stay."""
    earlier = load(db, thread._replace(head=position))
    notices = [*(for_caller(result).text for _, result in earlier.late_results), *earlier.news]
    is_relevant = True
    for entry in threads.read(db, thread, position, of_run=""):
        if isinstance(entry.body, UndoRequested):
            is_relevant = not removed_runs.issuperset(entry.body.runs)
        elif isinstance(entry.body, e.NoticeAdded) and is_relevant:
            notices.append(entry.body.text)
    newest_first = dict.fromkeys(reversed(notices))  # Of a repeated notice, the last one counts.
    return tuple(reversed(newest_first))
