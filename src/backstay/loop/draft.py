"""Entries that are folded but not yet committed, and the one way in which they reach the store."""

import msgspec

from backstay.core.errors import StoreDamaged
from backstay.core.names import SEPARATOR, ancestors
from backstay.journal import approvals, clock, ledger, notices, runs, thread_files, threads
from backstay.journal import entries as e
from backstay.journal.ledger import Balance, Cap, Charge, Payer, Tally
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.loop import checkpoints
from backstay.loop.state import STEP, RunState, State, with_late


class WriteConflict(Exception):
    """The thread has changed since the draft was begun."""


class CapExceeded(Exception):
    """The draft would take a measure past its cap. `standing` includes the draft."""

    def __init__(self, cap: Cap, standing: Balance) -> None:
        self.cap, self.standing = cap, standing


def load(db: Connection, thread: ThreadRecord, known: State | None = None) -> State:
    """The thread's state now. Only what `known` lacks is read, and `known` is left as it is."""
    if known and known.key == thread.key:
        state = known.copy()
    else:
        state = checkpoints.find(db, thread) or State(thread.id, thread.key)
    for entry in threads.read(db, thread, state.head):
        state.apply(inherited(db, entry) if isinstance(entry.body, e.Forked) else entry)
    return state


def inherited(db: Connection, pointer: e.Entry) -> e.Entry:
    """A fork's first entry, as the conversation that it points to. Forks of forks are followed without recursion."""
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
        messages = (*state.messages, *state.unsent())
        body = e.Imported(messages, state.uncertain, state.compacted, state.notes, state.changed, fork.unread)
        first = e.Entry(1, pointer.at, "", body)
    return first


class Draft:
    def __init__(self, base: State) -> None:
        self.state = base.copy()
        self.entries: list[e.Entry] = []
        self.caps: set[Cap] = set()
        self.changed: dict[str, tuple[RunState, e.Entry]] = {}
        self._base = base
        self._charges: dict[tuple[str, int, str, str], tuple[RunState, Tally]] = {}
        self._withdrawn: list[str] = []
        self._is_plain = True  # it has only the entries of ordinary steps

    def add(self, run_id: str, *bodies: e.EntryBody) -> None:
        for body in bodies:
            entry = e.Entry(self.state.head + 1, clock.now(), run_id, body)
            old = self.state.run(run_id)
            run, charge = self.state.apply(entry)
            self.entries.append(entry)
            self._is_plain &= type(body) in STEP
            if run is None:
                continue
            if old is None or (_differs(old, run) and not (old.ended and run.ended)):
                self.changed[run_id] = (run, entry)
            if charge:
                key = (run.id, charge.slot, charge.model, charge.tool)
                self._charges[key] = (
                    run,
                    charge.amount.plus(self._charges[key][1]) if key in self._charges else charge.amount,
                )
            if old and isinstance(body, (e.CallEnded, e.LateOutcome)) and (call := old.call(body.call)) and call.asked:
                self._withdrawn.append(call.asked.approval)

    def save(self, db: Connection, owner: str | None = None) -> None:
        """Append the entries if the thread still ends where the draft began, and bring every index up to date."""
        if not threads.ends_at(db, self._base.key, self._base.head, owner):
            raise WriteConflict
        for (_, slot, model, tool), (run, amount) in self._charges.items():
            ledger.post(db, payer_of(run), Charge(slot, model, tool, amount))
        for cap in self.caps:
            if ledger.exceeds(db, cap):
                raise CapExceeded(cap, ledger.standing(db, cap))
        threads.append(db, self._base.key, self.entries)
        if self.changed or not self._is_plain:
            thread = threads.find(db, self.state.thread)
            assert thread
            self._index(db, thread)
            if (upcoming := self._upcoming(thread)) != (thread.run, thread.agent, thread.ready_at):
                threads.schedule(db, thread.key, *upcoming)
        if self.state.compacted is not self._base.compacted:
            checkpoints.save(db, self.state)
        for approval in self._withdrawn:
            approvals.withdraw(db, approval)

    def _index(self, db: Connection, thread: ThreadRecord) -> None:
        for run, entry in self.changed.values():
            runs.put(db, record := run.record(thread.id, entry))
            kind: e.Notify = "end" if run.ended else "wait"
            if kind in run.notify and isinstance(entry.body, e.Paused | e.Ended):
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
                case e.GrantRevoked():
                    approvals.revoke(db, body.approval)
                case e.LateOutcome():
                    for record in filter(None, (runs.find(db, each) for each in (entry.run, *ancestors(entry.run)))):
                        known = with_late(record.interrupted, entry.run, body)
                        runs.put(db, msgspec.structs.replace(record, interrupted=known))

    def _is_trailing(self, entry: e.Entry) -> bool:
        """Return whether an entry comes after the end of its run, as a late outcome does."""
        if not entry.run or entry.run in self.state.runs:
            return False
        return entry.run not in self.changed or entry.position > self.changed[entry.run][1].position

    def _upcoming(self, thread: ThreadRecord) -> tuple[str | None, str | None, float | None]:
        """The chore or run to drive next, whose agent that takes, and from when. A subagent is driven by its parent."""
        at_once = clock.now() - clock.AT_ONCE
        if job := self.state.job:
            return job.job, job.agent, thread.ready_at if thread.run == job.job else at_once
        run = next(iter(self.state.runs.values()), None)
        if run is None:
            return None, None, None
        needed = threads.STORED_AGENT if run.submitted.definition else run.submitted.agent
        agent = threads.ANY_AGENT if run.halt else needed
        if thread.root:
            return run.id, agent, None
        return run.id, agent, run.due if run.status == "waiting" else min(thread.ready_at or at_once, at_once)


def _differs(old: RunState, new: RunState) -> bool:
    """In what the index of runs holds."""
    return old.status != new.status or old.title != new.title or old.interrupted != new.interrupted


def payer_of(run: RunState) -> Payer:
    asked = run.submitted
    who = (asked.caller.tenant or "", asked.caller.id)
    if enclosure := asked.enclosure:
        return Payer(enclosure.account, *who, asked.agent, root_agent_of(asked), enclosure.group or "")
    return Payer(run.id, *who, asked.agent, root_agent_of(asked), asked.group or "")


def root_agent_of(asked: e.Submitted) -> str:
    """What a limit for each agent goes by. Tenants choose their stored agents' names, so those are kept apart."""
    tenant = asked.caller.tenant if asked.definition else None
    return asked.root_agent or (f"{tenant}{SEPARATOR}{asked.agent}" if tenant else asked.agent)
