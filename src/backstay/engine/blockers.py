"""Explains why a run is not moving, as the `reason` and the `message` of its view."""

from typing import NamedTuple

import msgspec

from backstay.engine.dispatcher import Dispatcher
from backstay.engine.locality import Locality
from backstay.engine.views import Run, root_of
from backstay.journal import clock, holds, leases, notices, runs, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store


class Blocker(NamedTuple):
    """What keeps a run from going on: a reason for programs, and a message for people."""

    reason: str
    message: str


class BlockerFinder(msgspec.Struct, frozen=True):
    """Finds what blocks runs, from the store and from what this process knows."""

    store: Store
    dispatcher: Dispatcher
    locality: Locality

    def find(self, db: Connection, record: RunRecord, run: Run, *, has_agent: bool) -> Blocker | None:
        """Return what blocks the run, or None. `has_agent` says whether this process has its agent."""
        if record.status not in runs.UNFINISHED:
            return _hold_after_end(db, record, run) if record.restored else None
        return self._hold(db, record, run) or self._why_undriven(db, record, has_agent=has_agent)

    def missing_agents(self, db: Connection) -> dict[str, int]:
        """Return how many ready threads nobody is driving, for each agent that this process lacks."""
        known = self.dispatcher.assignments.known_names
        missing: dict[str, int] = {}
        for agent, owner, count in threads.backlog(db, clock.now()):
            if agent and agent not in known and not leases.is_held(self.store, owner):
                missing[agent] = missing.get(agent, 0) + count
        return missing

    def _hold(self, db: Connection, record: RunRecord, run: Run) -> Blocker | None:
        """Return the blocker of an unfinished run that is held, or that is queued behind a held one."""
        held = root_of(record.id)
        behind = ""
        reason = holds.find(db, held)
        if reason is None and record.status == "queued" and not record.parent:
            thread = threads.find(db, record.thread)
            if thread and thread.run and thread.run != held:
                held = thread.run
                behind = f"It is queued behind {held}. "
                reason = holds.find(db, held)
        if reason is None:
            return None
        if reason == "policy_missing":
            will_take = self.dispatcher.terms.policy and self.dispatcher.claims.will_drive(held, record.agent)
            if will_take or (run.status == "waiting" and run.waits):
                return None
        if reason == "code_changed" and self.dispatcher.claims.will_drive(held, record.agent):
            return None
        message = holds.message(db, held, reason) if runs.status(db, held) else holds.JOB_MESSAGE
        return Blocker(reason, f"{run.message} {behind}{message}".strip())

    def _why_undriven(self, db: Connection, record: RunRecord, *, has_agent: bool) -> Blocker | None:
        if record.status not in ("queued", "running") or record.parent:
            return None
        thread = threads.find(db, record.thread)
        if thread is None:
            return None
        if thread.run != record.id:
            return Blocker("thread_busy", f"It is queued behind run {thread.run}.")
        if leases.is_held(self.store, thread.owner):
            return None
        if elsewhere := self.locality.lacks(db, thread.id):
            return Blocker("files_elsewhere", f"{elsewhere} It goes on when a worker that has them takes it.")
        if not has_agent:
            message = f"Nothing is driving it, and this runtime has no agent {record.agent!r}. Open one that has."
            return Blocker("agent_missing", message)
        if record.id in self.dispatcher.claims.refused:
            message = "Its own model has a key or headers, which are not stored. Resume it with model=."
            return Blocker("model_missing", message)
        return None


def _hold_after_end(db: Connection, record: RunRecord, run: Run) -> Blocker | None:
    """Return what a backup still holds for a run that had ended when the backup was made, or None."""
    if holds.held_job(db, record.thread):
        message = holds.JOB_MESSAGE
    elif record.status in ("stopped", "failed") and holds.find(db, record.id):
        message = holds.MESSAGES["restored"]
    elif notices.held(db, record):
        message = holds.NOTICE_MESSAGE
    else:
        return None
    return Blocker(run.reason or "restored", f"{run.message} {message}".strip())
