"""Handles a request to undo, redo or rewind: plans it, commits it as a job, waits for that, and reports."""

import dataclasses
import functools
import hashlib

import msgspec

from backstay.core.errors import InvalidInput, ThreadBusy, UndoConflict
from backstay.core.names import new_id
from backstay.engine import inputs
from backstay.engine.access import find_thread
from backstay.engine.engine import Engine
from backstay.engine.transitions import JournalWrite
from backstay.journal import entries as e
from backstay.journal import leases, threads
from backstay.loop.feed import FeedLevel, pause
from backstay.undo import action_log, conflicts
from backstay.undo.action_log import ActionLog
from backstay.undo.context import undo_context
from backstay.undo.entries import UndoRequested
from backstay.undo.extensions import UndoExtensions
from backstay.undo.permission import check_permission
from backstay.undo.planner import Places, UndoPlan, plan
from backstay.undo.report import UndoReport, item
from backstay.undo.scope import UndoRequest, UndoScope, is_outdated, read_scope

_POLL_SECONDS = 0.25


async def undo(engine: Engine, request: UndoRequest) -> UndoReport:
    """Carry out a request, and return its report. It is planned again whenever the thread changes meanwhile."""
    while True:
        scope = await engine.store.read(lambda db: read_scope(db, request))
        if scope.job:
            await _wait_for_job(engine, scope.thread, scope.job)
            continue
        async with undo_context(engine, scope.roots) as context:
            await check_permission(engine, request, scope, context)
            diffs = request.dry_run or request.expect is not None
            planned = await plan(
                scope.actions, context, redo=request.redo, skip=request.skip, force=request.force, diffs=diffs
            )
        if scope.rewind_to is not None:
            planned = _with_rewound(planned, scope)
        if request.expect not in (None, planned.report.digest):
            raise UndoConflict("Nothing was changed, because the preview is out of date. Preview it again.")
        if request.dry_run:
            return await _with_runs(engine, request, scope, planned.report)
        has_work = bool(planned.keys) or scope.rewind_to is not None
        if planned.report.conflicts or not has_work:
            # The cause may only be another undo of the same run, which was accepted while this one was planned.
            if await engine.store.read(functools.partial(is_outdated, scope=scope)):
                continue
            if planned.report.conflicts:
                report = await _with_runs(engine, request, scope, planned.report)
                raise conflicts.error(report.conflicts)
            return planned.report
        if job := await _commit(engine, request, scope, planned):
            await _wait_for_job(engine, scope.thread, job)
            log = await engine.store.read(functools.partial(action_log.read, roots=scope.roots, until=job))
            return await _with_runs(engine, request, scope, _report(log, job, planned))


def places(name: str, given: object) -> Places:
    """Check the value of the option `skip` or `force`, and return it as a bool or a list of targets."""
    if isinstance(given, bool):
        return given
    listed = inputs.listed(given)
    if not all(isinstance(each, str) and each for each in listed):
        raise InvalidInput(f"{name} takes True, or the targets of places, as in {name}=['notes.txt'].")
    return listed


def _with_rewound(planned: UndoPlan, scope: UndoScope) -> UndoPlan:
    """Return the plan of a rewind, with the runs that it removes in its report and its digest."""
    rewound = tuple(root.id for root in scope.roots)
    digest = hashlib.sha256(repr((planned.report.digest, rewound)).encode()).hexdigest()
    return msgspec.structs.replace(planned, report=dataclasses.replace(planned.report, rewound=rewound, digest=digest))


async def _commit(engine: Engine, request: UndoRequest, scope: UndoScope, planned: UndoPlan) -> str | None:
    """Store the plan as a job and start it. Return its id, or None if the thread has changed since it was planned."""
    thread = scope.thread
    extensions = engine.extensions.get(UndoExtensions)
    requested = UndoRequested(
        undo=new_id("undo"),
        runs=tuple(root.id for root in scope.roots),
        keys=planned.keys,
        by=request.by,
        redo=request.redo,
        forced=planned.forced,
        rewind_to=scope.rewind_to,
        notices=scope.notices,
    )
    queued = e.JobQueued(requested.undo, _agent_needed(extensions, scope, planned))

    def write(change: JournalWrite) -> str | None:
        record, state = change.thread(thread), change.state(thread)
        if state.job:
            return None
        current = state.next_run()
        if (current and current.status != "waiting") or leases.is_held(engine.store, record.owner):
            raise ThreadBusy(f"Thread {thread!r} is busy. Wait for its run, or cancel that, and then undo.")
        if record.head != scope.head:
            return None
        change.add(thread, "", [requested, queued])
        threads.set_owner(change.db, record.key, engine.store.owner)
        for hook in extensions.request_hooks:
            hook(change.db, scope.roots, request.redo)
        return requested.undo

    async def accept() -> str | None:
        if job := await engine.writer.change(thread, write):
            engine.dispatcher.drive_to_end(thread, job)
        return job

    return await engine.tasks.shielded(accept())


def _agent_needed(extensions: UndoExtensions, scope: UndoScope, planned: UndoPlan) -> str:
    """Return the agent that a runtime must have to take over this undo."""
    by_id = {action.id: action for action in scope.actions}
    changes = (by_id[action_id].changes[index].original for action_id, index in planned.keys)
    if not any(extensions.kinds[change.kind].needs_agent(change) for change in changes):
        return threads.ANY_AGENT
    return threads.STORED_AGENT if scope.roots[0].definition else scope.roots[0].agent


async def _wait_for_job(engine: Engine, thread: str, job: str) -> None:
    """Wait for an undo to end, and take it over if its owner has died."""
    feed = engine.feeds.get(thread)
    with feed.listening(FeedLevel.STATUS) as changed:
        while True:
            changed.clear()
            record = await engine.store.read(lambda db: find_thread(db, thread, None))
            if record.run != job:
                return
            if feed.error:
                raise feed.error.with_traceback(None)
            engine.dispatcher.drive_to_end(thread, job)
            await pause(changed, _POLL_SECONDS)


def _report(log: ActionLog, job: str, planned: UndoPlan) -> UndoReport:
    """Return what became of a plan, according to the journal."""
    reverted, interrupted, blocked = [], [], []
    stopped = False
    for (action_id, index), expected in zip(planned.keys, planned.report.reverted, strict=True):
        action = log.actions[action_id]
        state = action.changes[index]
        if state.tried_by != job:
            continue
        if state.lost:
            reason = f"Its undo was interrupted, and may have happened. Check by hand. {state.blocked}"
            interrupted.append(item(action, index, reason.strip()))
            stopped = stopped or bool(state.blocked)
        elif state.blocked:
            blocked.append(item(action, index, state.blocked))
        else:
            reverted.append(expected)
    return UndoReport(
        reverted=tuple(reverted),
        irreversible=(*planned.report.irreversible, *interrupted),
        skipped=planned.report.skipped,
        conflicts=tuple(blocked),
        partial=stopped or bool(blocked),
        rewound=() if stopped or blocked else planned.report.rewound,
    )


async def _with_runs(engine: Engine, request: UndoRequest, scope: UndoScope, report: UndoReport) -> UndoReport:
    """Return the report with `changed_by` and `author` filled in on its conflicts."""
    if not report.conflicts:
        return report
    found = await engine.store.read(lambda db: conflicts.with_runs(db, report.conflicts, scope.actions, request.viewer))
    return dataclasses.replace(report, conflicts=found)
