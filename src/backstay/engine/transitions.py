"""What any process may do to a run: submit, steer, halt, resume, delete. Each function runs within one write."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, TypeAlias

import msgspec

from backstay.core.errors import InvalidInput, NotFound, RunAlreadyEnded, RunConflict, ThreadBusy
from backstay.core.messages import Content
from backstay.core.names import CHILD, ancestors, is_internal
from backstay.engine.access import no_thread
from backstay.engine.subagent_results import result_for_parent
from backstay.journal import clock, leases, runs, threads
from backstay.journal import entries as e
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord
from backstay.loop import unread
from backstay.loop.call_endings import halted_call
from backstay.loop.draft import Draft, inherited, load
from backstay.loop.state import State

IfBusy: TypeAlias = Literal["queue", "overtake", "steer", "cancel", "error"]
MAX_QUEUED = 1000


class Submission(msgspec.Struct, frozen=True):
    """A request for a run. `root` is the thread at the top of the tree, if the run is a subagent's."""

    run: str
    thread: str
    body: e.Submitted
    prompt: tuple[Content, ...]
    fingerprint: str
    if_busy: IfBusy = "queue"
    root: str | None = None
    # The host may put any caller's run on a thread that has no owner. Through `as_caller` nobody may.
    trusted: bool = True
    creates_thread: bool = True


class JournalWrite(msgspec.Struct):
    """One write's view of the threads it touches. States that were loaded beforehand keep the write short."""

    db: Connection
    states: dict[str, State]
    touched: dict[str, int] = msgspec.field(default_factory=dict)
    halted: list[RunRecord] = msgspec.field(default_factory=list)

    def state(self, thread: str) -> State:
        """Return a thread's state, brought up to date within this write."""
        self.states[thread] = load(self.db, self.thread(thread), self.states.get(thread))
        return self.states[thread]

    def thread(self, thread: str) -> ThreadRecord:
        """Return a thread's record. Raise `NotFound` if there is none."""
        if (record := threads.find(self.db, thread)) is None:
            raise no_thread(thread)
        return record

    def add(self, thread: str, run: str, bodies: Iterable[e.EntryBody], *, wake: bool = True) -> None:
        """Append entries to a thread. With `wake`, a subagent that can now go on wakes its parent.

        The next commit of the thread's owner will conflict, and it will then read these entries.
        """
        draft = Draft(self.state(thread))
        draft.add(run, *bodies)
        draft.save(self.db)
        state = self.states[thread] = draft.state
        self.touched[thread] = state.head
        parent_id, _, call = run.rpartition(CHILD)
        if wake and parent_id and (now := state.runs.get(run)) and now.status != "waiting":
            parent = runs.find(self.db, parent_id)
            if parent and parent.status in runs.UNFINISHED:
                self.add(parent.thread, parent.id, [e.CallWoken(call)])


def submit(change: JournalWrite, new: Submission) -> RunRecord:
    """Store a request, and return the run that has it: a new one, the one that had it before, or the one it steers."""
    db = change.db
    if known := runs.requested(db, new.run):
        known_run, fingerprint = known
        if known_run and fingerprint != new.fingerprint:
            raise RunConflict(
                f"Run {new.run!r} was started with another agent, prompt, context or caller. Use a new run_id."
            )
        if (record := runs.find(db, known_run)) is None:
            raise NotFound(
                f"Run {new.run!r} was already done, and its thread deleted. To do it again use a new run_id."
            )
        _inherit_preemption(change, record)
        return record
    if (thread := threads.find(db, new.thread)) is None:
        if not new.creates_thread:
            raise no_thread(new.thread)
        thread = threads.create(db, new.thread, new.body.caller, clock.now(), new.root)
    if not (thread.belongs_to(new.body.caller) or (new.trusted and not thread.caller)):
        raise no_thread(thread.id)
    state = change.state(thread.id)
    ahead = list(state.runs.values())
    if ahead and new.if_busy == "error":
        raise ThreadBusy(f"Thread {thread.id!r} is busy with run {ahead[0].id}. Wait, or choose another if_busy.")
    if len(ahead) >= MAX_QUEUED and new.if_busy != "cancel":
        raise ThreadBusy(f"Thread {thread.id!r} has {MAX_QUEUED} runs queued, which is the limit. Use more threads.")
    steered = None
    if new.if_busy == "steer":
        steered = next((run for run in (state.latest, *ahead) if run and not (run.halt or run.ended)), None)
    if steered and steered.active_agent != new.body.agent and new.body.restart:
        steered = None  # The message is for the entry agent, which no longer has that run.
    if steered and steered.submitted.caller.is_same(new.body.caller) and steered.submitted.agent == new.body.agent:
        run = steered.id
        steer(change, _record(db, run), new.prompt)
    else:
        if new.if_busy == "cancel":
            for old in reversed(ahead):
                halt(change, _record(db, old.id), e.Halted("cancelled", "replaced", f"Run {new.run} took its place."))
        run = new.run
        change.add(thread.id, run, [new.body, e.MessageReceived(new.prompt)], wake=False)
        if new.body.overtakes:  # From now on, their subagents must look for it before each call.
            for below in (each for old in ahead if old.delegated for each in runs.unfinished_below(db, old.id)):
                change.add(below.thread, below.id, [e.Preempted()], wake=False)
    runs.note_request(db, new.run, run, new.fingerprint)
    record = _record(db, run)
    _inherit_preemption(change, record)
    return record


def runs_above(db: Connection, record: RunRecord) -> Iterator[RunRecord]:
    """Yield the runs that this one works for, as a subagent or by being made inside them, nearest first."""
    above = record.parent or (record.enclosure and record.enclosure.run)
    if above and (found := runs.find(db, above)):
        yield found
        yield from runs_above(db, found)


def is_unread_above(change: JournalWrite, record: RunRecord) -> bool:
    """Return whether a run that this one works for has an unread message. It only reads."""
    return any(change.state(each.thread).has_unread(each.id) for each in runs_above(change.db, record))


def _inherit_preemption(change: JournalWrite, record: RunRecord) -> None:
    """Tell a run that is being started or resumed if a run above it has an unread message or shares its thread."""
    if is_unread_above(change, record) or _shares_thread_above(change, record):
        run = change.state(record.thread).run(record.id)
        if run and not run.preempted:
            change.add(record.thread, record.id, [e.Preempted()], wake=False)


def _shares_thread_above(change: JournalWrite, record: RunRecord) -> bool:
    """Return whether this is a subagent whose top run has passed another, or is about to be passed."""
    if not record.parent:
        return False
    top = _record(change.db, ancestors(record.id)[-1])
    state = change.state(top.thread)
    return top.id in state.runs and bool(state.paused or state.overtaker_of(state.runs[top.id]))


def steer(change: JournalWrite, record: RunRecord, parts: tuple[Content, ...]) -> None:
    """Give a run a message. What it or a run below has asked a person is withdrawn, so the model reads it now."""
    run = change.state(record.thread).runs.get(record.id)
    if run is None or run.halt:
        raise RunAlreadyEnded(f"Run {record.id} has ended. Start a new run with thread={record.thread!r}.")
    if run.submitted.workflow:
        raise InvalidInput(f"Run {record.id} is a workflow's, which reads no messages. Answer or resolve its waits.")
    if len(run.inbox) >= MAX_QUEUED:
        raise ThreadBusy(f"Run {record.id} has {MAX_QUEUED} messages waiting, which is the limit. Let it read them.")
    for inner in runs.inside(change.db, record):
        if inner.status in runs.UNFINISHED and _preempt(change, [*runs.unfinished_below(change.db, inner.id), inner]):
            change.halted.append(inner)
    withdraws = _preempt(change, runs.unfinished_below(change.db, record.id)) or unread.has_open_request(run)
    change.add(record.thread, record.id, [e.MessageReceived(parts), *(unread.withdraw_calls(run) if withdraws else ())])


def _preempt(change: JournalWrite, tree: list[RunRecord]) -> bool:
    """Keep these runs, deepest first, from starting gated calls. Stop those that wait for a person, and say if any did.

    Each gets an entry even if it was told before, so that a call which was checked meanwhile cannot commit.
    """
    stopping: set[str] = set()
    for record in tree:
        run = change.state(record.thread).runs[record.id]
        if record.id in stopping or unread.has_open_request(run):
            stopping.update((record.id, *ancestors(record.id)))
            change.add(record.thread, record.id, [e.Preempted(), *unread.withdraw_calls(run), unread.PREEMPTED])
        else:
            change.add(record.thread, record.id, [e.Preempted()], wake=False)
    return bool(stopping)


def halt(change: JournalWrite, record: RunRecord, why: e.Halted, *, wake: bool = True) -> None:
    """Halt a run, and the runs that were made inside it. Those may have outlived it."""
    for inner in runs.inside(change.db, record):
        _halt_tree(change, inner, why, wake=False)
    _halt_tree(change, record, why, wake=wake)


def _halt_tree(change: JournalWrite, record: RunRecord, why: e.Halted, *, wake: bool) -> None:
    """Halt a run and its subagents, deepest first. If it is another run's turn, they end at once."""
    if record.status not in runs.UNFINISHED:
        return
    upcoming = change.state(record.thread).next_run()
    is_next = upcoming is not None and upcoming.id == record.id
    for each in (*runs.unfinished_below(change.db, record.id), record):
        state = change.state(each.thread)
        if not is_next:
            _end_at_once(change, each, why)
        elif not ((old := state.runs[each.id].halt) and old.status == "cancelled"):
            change.add(each.thread, each.id, [why], wake=wake and each is record)
    change.halted.append(record)


def _end_at_once(change: JournalWrite, record: RunRecord, why: e.Halted) -> None:
    """End a run that has nothing in flight, with a result for each call. Its subagents must have ended."""
    results = []
    run = change.state(record.thread).runs[record.id]
    for call in run.open_calls:
        child = runs.find(change.db, call.intent.child) if call.intent and call.intent.child else None
        below = change.state(child.thread) if child else None
        if call.intent and below and below.latest and below.latest.ended:
            results.append(result_for_parent(call.intent, below, below.latest, below.latest.ended))
        else:
            results.append(halted_call(run, call, why))
    change.add(record.thread, record.id, [why, *results, e.Ended(why.status, why.reason, why.message)], wake=False)


def resume(change: JournalWrite, record: RunRecord, how: e.Resumed, *, is_driven: bool) -> None:
    """Reopen a stopped or failed run, or give an unfinished one a new budget or model."""
    if record.parent:
        raise InvalidInput(f"Run {record.id} is a subagent's. Resume the run at the top of its tree.")
    if record.status in runs.UNFINISHED:
        if how.budget or how.model:
            if record.status == "running" and is_driven:
                raise ThreadBusy(f"Run {record.id} is running. It takes a new budget or model once it stops or waits.")
            change.add(record.thread, record.id, [how])
        return
    check_resumable(change, record)
    change.add(record.thread, record.id, [how])
    _inherit_preemption(change, record)


def check_resumable(change: JournalWrite, record: RunRecord) -> None:
    """Raise unless this run, which has ended, can be reopened. It only reads."""
    if (state := change.state(record.thread)).job:
        raise ThreadBusy(f"Run {record.id} is on a thread that is being undone. Wait for that, and resume again.")
    is_taken = (upcoming := state.next_run()) is not None and (upcoming.halt or not upcoming.is_paused)
    if record.status not in ("stopped", "failed") or not state.run(record.id) or is_taken:
        why = "a later run has used its thread" if record.status in ("stopped", "failed") else f"it is {record.status}"
        raise RunAlreadyEnded(f"Run {record.id} cannot be resumed: {why}. Start a run with thread={record.thread!r}.")


def delete(
    db: Connection, thread: ThreadRecord, store: Store, hooks: Sequence[Callable[[Connection, Sequence[str]], None]]
) -> list[str]:
    """Delete a thread with its subagents' threads, and return their ids. `hooks` are the features' `delete_hooks`."""
    if thread.root:
        raise InvalidInput(f"Thread {thread.id!r} is a subagent's. Delete {thread.root!r}, which includes it.")
    if thread.run:
        raise ThreadBusy(f"Thread {thread.id!r} is busy with run {thread.run}. Cancel that, or wait for it, first.")
    if leases.is_held(store, thread.owner):
        raise ThreadBusy(f"A tool that timed out is still running in thread {thread.id!r}. Wait for it to end.")
    for fork in threads.forks(db, thread.id):
        threads.detach(db, fork, inherited(db, threads.entry_at(db, fork.id, 1)))
        if is_internal(fork.id) and not leases.is_held(store, fork.owner):  # a copy that no list shows
            delete(db, fork._replace(run=None), store, hooks)
    run_ids = [run.id for run in runs.newest(db, limit=2**31, thread=thread.id)]
    for hook in hooks:
        hook(db, run_ids)
    tree = [*threads.below(db, thread.id), thread]
    for each in tree:
        threads.delete(db, each)
    return [each.id for each in tree]


def _record(db: Connection, run: str) -> RunRecord:
    record = runs.find(db, run)
    assert record
    return record
