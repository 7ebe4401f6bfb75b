"""Finds the run, thread or approval that a command's argument names. An id that Backstay made may be shortened."""

from typing import Literal

from backstay import Approval, NotFound, Run, Runtime, Status
from backstay.inputs import root_of

_MOST_RUNS = 1000
_NO_RUN_HAS = {"diff": "changed anything", "undo": "a change left to undo", "redo": "been undone"}


def find_run(rt: Runtime, given: str | None) -> Run:
    """Return the run with that id or, if none is given, the latest run."""
    if given is not None:
        return rt.get(rt.complete_id("run", given))
    if latest := rt.runs(limit=1):
        return latest[0]
    raise NotFound("There are no runs in this store. Start one with `backstay run`, or name a store with --store.")


def unfinished_runs(rt: Runtime, thread: str) -> list[Run]:
    """Return a thread's runs that have not ended, oldest first."""
    statuses = (Status.QUEUED, Status.RUNNING, Status.WAITING)
    found = {run.id: run for status in statuses for run in rt.runs(thread=thread, status=status, limit=_MOST_RUNS)}
    return sorted(found.values(), key=lambda run: run.created_at)


def run_to_continue(rt: Runtime, newest: Run) -> Run:
    """Return the run of this one's thread that there is most reason to go on with. It may have been overtaken."""
    last_driven = max(rt.runs(thread=newest.thread), key=lambda run: run.updated_at, default=newest)
    if last_driven.status in ("running", "waiting", "stopped", "failed"):
        return last_driven
    return next(iter(unfinished_runs(rt, newest.thread)), last_driven)


def find_thread(rt: Runtime, given: str | None) -> str:
    """Return the id of the thread with that id or with a run of that id. If none is given, it is the latest run's."""
    try:
        return find_run(rt, given).thread
    except NotFound:
        if given is None:
            raise
    return rt.thread(rt.complete_id("thread", given)).id


def find_approval(rt: Runtime, given: str) -> Approval:
    """Return the approval with that id."""
    return rt.approval(rt.complete_id("approval", given))


def root_run(rt: Runtime, id: str) -> Run:
    """Return the run at the top of the tree that an action or a subagent's run belongs to."""
    return rt.get(root_of(id))


def last_changed(rt: Runtime, verb: Literal["diff", "undo", "redo"], thread: str | None = None) -> str:
    """Return the id of the latest run that the command applies to, in the store or in one thread."""
    if found := rt.last_changed(verb, thread=thread):
        return found
    raise NotFound(f"No recent run of this {'conversation' if thread else 'store'} has {_NO_RUN_HAS[verb]}.")
