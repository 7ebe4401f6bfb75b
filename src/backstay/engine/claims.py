"""Takes a thread's lease for this process, and remembers which runs it has had to refuse."""

import functools
import itertools
import time
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

import msgspec

from backstay.core.names import ancestors
from backstay.engine.assignments import Assignments
from backstay.engine.locality import Locality
from backstay.engine.transitions import JournalWrite
from backstay.journal import entries as e
from backstay.journal import holds, leases, threads
from backstay.journal.store import Connection, Store
from backstay.journal.terms import Terms
from backstay.journal.threads import Ready, ThreadRecord
from backstay.loop.driver import Driver
from backstay.loop.state import RunState, State

# A run that was being driven at this many crashes is suspected of causing them.
_SUSPECT_CRASHES = 3
_RECONSIDER_EVERY = 0.5
_RECONSIDERED_A_SECOND = 200
_REREAD_A_SECOND = 10


class ClaimResult(NamedTuple):
    """A thread's state after a claim, whether this process got it, and the hold that prevented that, if any."""

    state: State
    is_ours: bool
    hold: holds.Reason | None = None


class RefusedClaim(msgspec.Struct, frozen=True):
    """A refusal stands until the thread has a new entry, or the files that this machine lacks appear."""

    thread: str
    head: int
    lacks_files: bool


class ThreadClaims:
    """Decides which threads this process takes. `driving` and `drivers` are the dispatcher's, by thread."""

    def __init__(
        self,
        store: Store,
        *,
        assignments: Assignments,
        locality: Locality,
        terms: Terms,
        driving: Container[str],
        drivers: Mapping[str, Driver],
    ) -> None:
        self._store = store
        self._assignments = assignments
        self._locality = locality
        self._terms = terms
        self._driving = driving
        self._drivers = drivers
        self.refused: dict[str, RefusedClaim] = {}
        # The threads that cannot be read here, and the monotonic time at which to try each again.
        self.unreadable: dict[str, float] = {}
        # The assigned runs that are queued behind other runs, and their threads.
        self.queued_behind: dict[str, str] = {}
        self._suspect_thread = ""
        self._reconsidered_at = 0.0

    def will_drive(self, run: str, agent: str) -> bool:
        """Return whether this process will try to claim the run once it is ready."""
        return run not in self.refused and self._assignments.wants(run, agent)

    def candidates(self, ready: Iterable[Ready], limit: int) -> list[tuple[str, str]]:
        """Return the thread and the run of the first ready threads that are free, and meant for this process."""
        return [(thread, run) for thread, run, _, _ in itertools.islice(filter(self.wanted(), ready), limit)]

    def wanted(self) -> Callable[[Ready], bool]:
        """Return a test of whether a ready thread is free, and meant for this process. Use it within one read."""
        is_free = functools.cache(functools.partial(leases.is_free, self._store))
        blocked_threads = set(self.queued_behind.copy().values())

        def is_wanted(ready: Ready) -> bool:
            thread, run, agent, owner = ready
            return (
                thread not in self._driving
                and self.unreadable.get(thread, 0) <= time.monotonic()
                and (self.will_drive(run, agent) or (thread in blocked_threads and run not in self.refused))
                and is_free(owner)
            )

        return is_wanted

    def claim(self, change: JournalWrite, *, thread: str, run_id: str, is_placed: bool, is_open: bool) -> ClaimResult:
        """Take the thread's lease if this process may drive the run.

        `is_placed` says that the run came with its agent, as a subagent does. Only such a run is taken while the
        engine is closing.
        """
        record = change.thread(thread)
        state = change.state(thread)
        if thread in self.unreadable:  # The cause may be a subagent's thread, which raises here if it still is.
            for below in threads.below(change.db, thread):
                if run_id in ancestors(below.id):
                    change.state(below.id)
        run = state.runs.get(run_id)
        is_available = record.run == run_id and leases.is_free(self._store, record.owner)
        is_checked = is_available and not is_placed and not (run and run.halt)
        hold = holds.find(change.db, run_id) if is_checked else None
        if hold == "restored" or (is_checked and run and self.note_missing_policy(change.db, thread, run)):
            self._refuse_and_release(change.db, record, run_id, lacks_files=False)
            return ClaimResult(state, is_ours=False, hold=hold or "policy_missing")

        self.queued_behind.pop(run_id, None)
        if record.run != run_id and run and run_id in self._assignments.active:
            self.queued_behind[run_id] = thread  # The runs ahead of it must then be driven too.
        if not is_available or not (is_open or is_placed):
            return ClaimResult(state, is_ours=False)
        if is_checked and not self._may_start(change.db, record, run_id, run):
            return ClaimResult(state, is_ours=False)

        self._take_lease(change, record, run)
        self.refused.pop(run_id, None)
        if hold or (run and run.halt and holds.find(change.db, run_id) == "code_changed"):
            holds.remove(change.db, run_id)
        if is_checked and run:
            terms = run.submitted.terms.tightened(self._terms)
            if terms != run.submitted.terms:  # They also bind whichever process drives it next.
                change.add(thread, run_id, [e.TermsChanged(terms)], wake=False)
        return ClaimResult(change.states[thread], is_ours=True)

    def note_missing_policy(self, db: Connection, thread: str, run: RunState) -> bool:
        """Return whether the run needs a policy that this runtime lacks. If so, store a hold that says so."""
        if self._terms.policy or not run.submitted.terms.policy:
            return False
        if holds.find(db, run.id) is None:
            holds.put(db, run.id, thread, "policy_missing")
        return True

    def hold_for_code(self, state: State, run_id: str, problem: str, db: Connection) -> None:
        """Give up a claimed thread whose run, as of `state`, does not fit this process's code. Store why."""
        record = threads.find(db, state.thread)
        if record and leases.is_ours(self._store, record.owner):
            holds.put(db, run_id, record.id, "code_changed", problem)
            self._refuse_and_release(db, record._replace(head=state.head), run_id, lacks_files=False)

    def release(self, db: Connection, *, thread: str) -> None:
        """Clear our leases on a thread and its subagents' threads, unless it is being driven again."""
        if thread in self._driving:
            return
        for record in (threads.find(db, thread), *threads.below(db, thread)):
            if record and leases.is_ours(self._store, record.owner):
                threads.set_owner(db, record.key, None)

    def postpone_unreadable(self, thread: str) -> None:
        """Put off the next claim of a thread that cannot be read, for longer the more such threads there are."""
        self.unreadable[thread] = time.monotonic() + _RECONSIDER_EVERY + len(self.unreadable) / _REREAD_A_SECOND

    async def reconsider(self) -> None:
        """Forget the refusals that no longer stand. It only reads, so a run that nobody can drive costs no writes."""
        interval = max(_RECONSIDER_EVERY, len(self.refused) / _RECONSIDERED_A_SECOND)
        if not self.refused or time.monotonic() - self._reconsidered_at < interval:
            return
        self._reconsidered_at = time.monotonic()
        refusals = self.refused.copy()

        def lapsed(db: Connection) -> list[str]:
            heads = threads.heads(db, [each.thread for each in refusals.values()])
            return [
                run
                for run, old in refusals.items()
                if heads.get(old.thread) != old.head or (old.lacks_files and not self._locality.lacks(db, old.thread))
            ]

        for run in await self._store.read(lapsed):
            self.refused.pop(run, None)

    def _may_start(self, db: Connection, record: ThreadRecord, run_id: str, run: RunState | None) -> bool:
        """Return whether this process has what the run needs, and note a refusal if not. `run` is None for a job."""
        if run and not self._assignments.can_drive(run, db):
            self.refused[run_id] = RefusedClaim(record.id, record.head, lacks_files=False)
            return False
        is_job_planned_here = run is None and leases.is_ours(self._store, record.owner)
        if not is_job_planned_here and self._locality.lacks(db, record.id):
            self._refuse_and_release(db, record, run_id, lacks_files=True)
            return False
        if run is None:
            return True
        crashes = run.crashes + 1 if self._is_orphaned(record) else run.crashes
        return crashes < _SUSPECT_CRASHES or self._admit_suspect(record.id)

    def _take_lease(self, change: JournalWrite, record: ThreadRecord, run: RunState | None) -> None:
        if run and self._is_orphaned(record) and run.status != "waiting":
            crashed = e.Crashed(overtaken=not self._store.is_dead(record.owner or ""))
            change.add(record.id, run.id, [crashed], wake=False)
        threads.set_owner(change.db, record.key, self._store.owner)

    def _is_orphaned(self, record: ThreadRecord) -> bool:
        """Return whether a free thread still names another owner, which therefore died while it had the thread."""
        return record.owner is not None and not leases.is_ours(self._store, record.owner)

    def _refuse_and_release(self, db: Connection, record: ThreadRecord, run_id: str, *, lacks_files: bool) -> None:
        self.refused[run_id] = RefusedClaim(record.id, record.head, lacks_files)
        if leases.is_ours(self._store, record.owner):
            threads.set_owner(db, record.key, None)

    def _admit_suspect(self, thread: str) -> bool:
        """Return whether it is this thread's turn. Suspects go one at a time, so only the one that crashes fails."""
        current = self._suspect_thread
        if current != thread and current in self._driving:
            driver = self._drivers.get(current)
            if driver is None:
                return False
            run = driver.state.next_run()
            if run and run.crashes:
                return False
        self._suspect_thread = thread
        return True
