"""Entries that are folded but not yet committed, and the one way in which they reach the store."""

from collections.abc import Iterator

import msgspec

from backstay.core.errors import StoreDamaged
from backstay.core.names import SEPARATOR, ancestors, is_internal
from backstay.journal import (
    approvals,
    clock,
    counts,
    ledger,
    notices,
    runs,
    thread_agents,
    thread_files,
    threads,
    waits,
)
from backstay.journal import entries as e
from backstay.journal.ledger import Balance, Cap, Charge, Payer, Tally
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.loop import checkpoints, deferral
from backstay.loop.state import RunState, State
from backstay.loop.state.call import AwaitingResult
from backstay.loop.state.conversation import with_late_outcome
from backstay.loop.state.workflow_calls import marked_resumable

# The entries of an ordinary step. They change nothing but their run's turn and the ledger, so no index needs them.
_ORDINARY = {e.ModelRequested, e.ModelReplied, e.CallIntent, e.CallEnded, e.HookRan, e.CallProposed}
_ENDS_A_WAIT = (e.CallEnded, e.LateOutcome, e.CallDeferred, e.CallResolved, e.CallWoken)


class WriteConflict(Exception):
    """The thread has changed since the draft was begun."""


class CapExceeded(Exception):
    """The draft would take a measure past its cap. `standing` includes the draft."""

    def __init__(self, cap: Cap, standing: Balance) -> None:
        self.cap = cap
        self.standing = standing


def load(db: Connection, thread: ThreadRecord, known: State | None = None) -> State:
    """Return the thread's current state. Only the entries that `known` lacks are read, and `known` is not changed."""
    if known and known.key == thread.key:
        state = known.copy()
    else:
        state = checkpoints.find(db, thread) or State(thread.id, thread.key)
    for entry in threads.read(db, thread, state.head):
        state.apply(inherited(db, entry) if isinstance(entry.body, e.Forked) else entry)
    return state


def inherited(db: Connection, pointer: e.Entry) -> e.Entry:
    """Return a fork's first entry as the conversation that it points to. Forks of forks need no recursion."""
    sources: list[tuple[ThreadRecord, e.Forked]] = []
    first = pointer
    while isinstance(first.body, e.Forked):
        if (source := threads.find(db, first.body.thread)) is None:
            raise StoreDamaged(
                f"The store is damaged: a fork's thread {first.body.thread!r} is gone. Restore a backup."
            )
        sources.append((source._replace(head=first.body.position), first.body))
        first = next(threads.read(db, source, 0, 1))
    for source, fork in reversed(sources):
        state = State(source.id, source.key, whole=True)
        state.apply(first)
        state = load(db, source, state)
        messages = tuple(state.for_fork(fork))
        uncertain = (*state.uncertain, *_unanswered_writes(state))
        body = e.Imported(messages, uncertain, state.compacted, state.notes, state.changed, fork.unread)
        body = msgspec.structs.replace(body, handover=state.handover)
        first = e.Entry(1, pointer.at, "", body)
    return first


def _unanswered_writes(state: State) -> Iterator[e.Interruption]:
    """Yield the writes that have run and wait for their results. A fork never learns whether they took effect."""
    for run in state.runs.values():
        for call in run.open_calls:
            if (intent := call.intent) and intent.effect == "write" and intent.child is None:
                yield e.Interruption(
                    run.id, intent.call, intent.tool, intent.arguments, intent.key, None, intent.pinned
                )


class Draft:
    """Entries on top of a committed state. `state` has them folded in, and `caps` are the limits they must keep."""

    def __init__(self, base: State) -> None:
        self.state = base.copy()
        self.entries: list[e.Entry] = []
        self.caps: set[Cap] = set()
        # The runs whose rows in the index must be written, each with the last entry that changed its row.
        self.changed: dict[str, tuple[RunState, e.Entry]] = {}
        self._base = base
        self._charges: dict[tuple[str, int, str, str], tuple[RunState, Tally]] = {}
        self._withdrawn: list[str] = []
        self._is_ordinary = True
        self._ended_waits: list[tuple[AwaitingResult, waits.KeyStatus]] = []
        # The `CallDeferred` entries. Saving one may append more entries, which `state` then lacks.
        self.deferrals: list[e.Entry] = []

    @property
    def locks(self) -> list[str]:
        """The locks that saving it takes: that of its thread, and those of the keys that it claims."""
        locks = [self.state.thread]
        for entry in self.deferrals:
            if isinstance(entry.body, e.CallDeferred) and (run := self.state.run(entry.run)):
                locks.append(waits.lock_name(run.submitted.caller.tenant or "", entry.body.key))
        return locks

    def add(self, run_id: str, *bodies: e.EntryBody) -> None:
        """Add these entries of a run, and fold them. Nothing is written until `save`."""
        for body in bodies:
            old = self.state.run(run_id)
            if old and old.halt and old.reopens_calls:
                body = marked_resumable(old, body)
            entry = e.Entry(self.state.head + 1, clock.now(), run_id, body)
            run, charge = self.state.apply(entry)
            self.entries.append(entry)
            self._is_ordinary &= type(body) in _ORDINARY
            if type(body) is e.CallDeferred:
                self.deferrals.append(entry)
            if run is None:
                continue
            if old is None or (_index_differs(old, run) and not (old.ended and run.ended)):
                self.changed[run_id] = (run, entry)
            if charge:
                key = (run.id, charge.slot, charge.model, charge.tool)
                earlier = self._charges.get(key)
                self._charges[key] = (run, charge.amount.plus(earlier[1]) if earlier else charge.amount)
            if old and isinstance(body, _ENDS_A_WAIT):
                call = old.call(body.call)
                if call and isinstance(call.phase, AwaitingResult):
                    self._ended_waits.append((call.phase, "resolved" if type(body) is e.CallResolved else "closed"))
                elif call and (request := call.open_request) and not isinstance(body, e.CallResolved | e.CallWoken):
                    self._withdrawn.append(request.approval)

    def save(self, db: Connection, owner: str | None = None) -> None:
        """Append the entries if the thread still ends where the draft began, and bring every index up to date."""
        if not threads.ends_at(db, self._base.key, self._base.head, owner):
            raise WriteConflict
        for (_, slot, model, tool), (run, amount) in self._charges.items():
            ledger.post(db, payer_of(run), Charge(slot, model, tool, amount))
        for cap in self.caps:
            ledger.enforce(db, cap, CapExceeded)
        threads.append(db, self._base.key, self.entries)
        if self.changed or not self._is_ordinary:
            thread = threads.find(db, self.state.thread)
            assert thread
            self._index(db, thread)
            if (upcoming := self._upcoming(thread)) != (thread.run, thread.agent, thread.ready_at):
                work, agent, ready_at = upcoming
                threads.schedule(db, thread.key, work, agent, ready_at)
        if self.state.handover is not self._base.handover:
            thread_agents.note(db, self.state.thread, self.state.handover)
        if self.state.compacted is not self._base.compacted:
            checkpoints.save(db, self.state)
        for approval in self._withdrawn:
            approvals.withdraw(db, approval)
        if self.deferrals or self._ended_waits:
            self._index_waits(db)

    def _index_waits(self, db: Connection) -> None:
        """Free the keys of the waits that have ended, and claim those of the new ones."""
        thread = threads.find(db, self.state.thread)
        assert thread
        for wait, status in self._ended_waits:
            waits.settle(db, thread.tenant, wait.deferred.key, status, thread.id, wait.position)
        state = self.state
        for entry in self.deferrals:
            if bodies := deferral.claim_key(db, thread, state, entry):
                sequel = Draft(state)
                sequel.add(entry.run, *bodies)
                sequel.save(db)
                state = sequel.state

    def _index(self, db: Connection, thread: ThreadRecord) -> None:
        for run, entry in self.changed.values():
            runs.put(db, record := run.record(thread.id, entry))
            for kind in run.notify:
                if _is_cause(db, kind, run, entry.body):
                    notices.add(db, kind, record)
        for entry in self.entries:
            if self._is_trailing(entry) and (ended := runs.find(db, entry.run)):
                runs.put(db, msgspec.structs.replace(ended, trailing=entry.position))
            match body := entry.body:
                case e.ApprovalRequested():
                    approvals.add(db, entry, body, thread.id, thread.root or thread.id, thread.tenant)
                case e.ApprovalResolved():
                    approvals.decide(db, entry, body)
                case e.ChangesRecorded() if body.changes:
                    runs.note_targets(db, entry.run, {change.target for change in body.changes})
                    paths = {change.target for change in body.changes if change.kind == "file"}
                    thread_files.note(db, thread.root or thread.id, entry.run, paths)
                case e.Ended() | e.CallEnded() if entry.run in self.changed:
                    _count(db, thread, self.changed[entry.run][0], body)
                case e.GrantRevoked():
                    approvals.revoke(db, body.approval)
                case e.LateOutcome():
                    for record in filter(None, (runs.find(db, each) for each in (entry.run, *ancestors(entry.run)))):
                        known = with_late_outcome(record.interrupted, entry.run, body)
                        runs.put(db, msgspec.structs.replace(record, interrupted=known))

    def _is_trailing(self, entry: e.Entry) -> bool:
        """Return whether an entry comes after the end of its run, as a late outcome does."""
        if not entry.run or entry.run in self.state.runs:
            return False
        return entry.run not in self.changed or entry.position > self.changed[entry.run][1].position

    def _upcoming(self, thread: ThreadRecord) -> tuple[str | None, str | None, float | None]:
        """Return the job or run to drive next, the agent that it needs, and the time from which it is ready.

        A subagent's thread is never ready, because its parent drives it.
        """
        at_once = clock.now() - clock.AT_ONCE
        if job := self.state.job:
            return job.job, job.agent, thread.ready_at if thread.run == job.job else at_once
        run = self.state.next_run()
        if run is None:
            return None, None, None
        needed = threads.STORED_AGENT if run.submitted.definition else run.submitted.agent
        agent = threads.ANY_AGENT if run.halt else needed
        if thread.root:
            return run.id, agent, None
        if run.status == "waiting":
            return run.id, agent, run.due
        return run.id, agent, min(thread.ready_at or at_once, at_once)


def _count(db: Connection, thread: ThreadRecord, run: RunState, body: e.Ended | e.CallEnded) -> None:
    """Count the end of a run that is no subagent's, or a call that was interrupted. Evaluations are left out."""
    if is_internal(run.id):
        return
    agent = threads.STORED_AGENT if run.submitted.definition else run.submitted.agent
    if isinstance(body, e.Ended):
        if not thread.root:
            counts.add(db, thread.id, counts.Counted(thread.tenant, "ended", agent, body.status, body.reason or ""))
    elif any((each.run, each.call) == (run.id, body.call) for each in run.interrupted):
        # A caller chooses these names, so each would be one more total, kept for ever.
        tool = "(client)" if any(each.name == body.tool for each in run.submitted.client_tools) else body.tool
        counts.add(db, thread.root or thread.id, counts.Counted(thread.tenant, "interrupted", agent, tool))


def _is_cause(db: Connection, kind: e.Notify, run: RunState, body: e.EntryBody) -> bool:
    """Return whether the entry calls for a notice of this kind. "wait" is only for a wait that a person ends."""
    if kind == "end" or not isinstance(body, e.Paused):
        return kind == "end" and isinstance(body, e.Ended)
    if kind == "any_wait" or any(call.open_request for call in run.calls):
        return True
    return any(each.status == "pending" and each.run != run.id for each in approvals.of_run(db, run.id))


def _index_differs(old: RunState, new: RunState) -> bool:
    """Return whether the run has changed in what the index of runs holds."""
    if old.context_at != new.context_at or old.agent != new.agent:
        return True
    return old.status != new.status or old.title != new.title or old.interrupted != new.interrupted


def payer_of(run: RunState) -> Payer:
    """Return the accounts that the run's spending is posted to."""
    submitted, enclosure = run.submitted, run.submitted.enclosure
    return Payer(
        run=enclosure.account if enclosure else run.id,
        tenant=submitted.caller.tenant or "",
        caller=submitted.caller.id,
        agent=submitted.agent,
        root_agent=root_agent_of(submitted),
        label=(enclosure.group if enclosure else submitted.group) or "",
    )


def root_agent_of(submitted: e.Submitted) -> str:
    """Return the name that a limit for each agent goes by.

    Tenants choose the names of their stored agents, so those are kept apart.
    """
    tenant = submitted.caller.tenant if submitted.definition else None
    return submitted.root_agent or (f"{tenant}{SEPARATOR}{submitted.agent}" if tenant else submitted.agent)
