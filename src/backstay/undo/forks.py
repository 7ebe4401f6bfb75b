"""Finds how a thread stood before a run: to fork the conversation there, or to check out the files."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotFound, ThreadBusy
from backstay.engine.access import find_run, find_thread
from backstay.engine.transitions import JournalWrite
from backstay.journal import clock, fork_origins, runs, thread_agents, threads
from backstay.journal import entries as e
from backstay.journal.fork_origins import ForkOrigin
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.draft import load
from backstay.undo.versions import original_of


class StartingPoint(NamedTuple):
    """The thread's position just before a run first started, and the snapshot of files that it took, if any."""

    position: int
    snapshot: Any


def find_root_run(db: Connection, id: str, viewer: Caller | None) -> RunRecord:
    """Return the run with this id. A subagent's run is refused."""
    run = find_run(db, id, viewer)
    if run.parent:
        raise InvalidInput(f"Run {run.id} is a subagent's. Give the run at the top of its tree.")
    return run


def starting_point(db: Connection, run: RunRecord) -> StartingPoint:
    """Return where a run started, or would have."""
    thread = find_thread(db, run.thread, None)
    for entry in threads.read(db, thread, run.first, of_run=run.id):
        if isinstance(entry.body, e.Started):
            return StartingPoint(entry.position - 1, entry.body.memo)
    # It never started, so it comes after whatever was ahead of it in the queue.
    ahead = runs.newest(db, limit=2**31, thread=run.thread, before=run.id)
    if any(each.status in runs.UNFINISHED for each in ahead):
        raise ThreadBusy(f"Run {run.id} is behind a run that has not ended. Wait for that one first.")
    return StartingPoint(max([run.first, *(each.last for each in ahead)]), snapshot=None)


def pointer_before(db: Connection, run: RunRecord) -> e.Forked:
    """Return the first entry of a fork that has the conversation as this run found it."""
    position = starting_point(db, run).position
    earlier = load(db, find_thread(db, run.thread, None)._replace(head=position))
    unread = tuple(replace(each, run="", first=0) for each in earlier.unread if each.first < run.first)
    return e.Forked(run.thread, position, unread)


def fork(change: JournalWrite, id: str, viewer: Caller | None, thread: str) -> None:
    """Create `thread`, with the conversation as the run `id` found it."""
    run = find_root_run(change.db, id, viewer)
    source = find_thread(change.db, run.thread, viewer)
    if threads.find(change.db, thread):
        raise InvalidInput(f"The id {thread!r} is taken. Choose another, or leave it out.")
    caller = Caller(source.caller, tenant=source.tenant or None)
    threads.create(change.db, thread, caller, clock.now(), source=source.id)
    pointer = pointer_before(change.db, run)
    threads.append(change.db, change.thread(thread).key, [e.Entry(1, clock.now(), "", pointer)])
    thread_agents.note(change.db, thread, change.state(thread).handover)
    submitted = submission_of(change.db, run)
    origin = ForkOrigin(thread, original_of(change.db, run), run.agent, submitted.model, submitted.skill)
    fork_origins.note(change.db, origin)


def submission_of(db: Connection, run: RunRecord) -> e.Submitted:
    """Return the entry with which a run was stored."""
    submitted = threads.entry_at(db, run.thread, run.first).body
    assert isinstance(submitted, e.Submitted)
    return submitted


def snapshot(db: Connection, id: str, viewer: Caller | None) -> Any:
    """Return the snapshot of files that a run took as it started, in the form that `FileHistory.checkout` takes."""
    run = find_root_run(db, id, viewer)
    found = starting_point(db, run).snapshot
    if found is None:
        raise NotFound(
            f"Run {run.id} took no snapshot. For later runs, use Runtime(undo=Undo(snapshots=True)), or for the "
            "built-in agent put snapshots = true under [undo] in backstay.toml."
        )
    return found
