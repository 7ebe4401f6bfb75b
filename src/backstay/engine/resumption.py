"""What a resume or a cancellation does to a run's terms and holds. Each function runs within one write."""

from msgspec.structs import replace

from backstay.core.budget import Budget
from backstay.core.errors import ThreadBusy
from backstay.engine.transitions import JournalWrite
from backstay.journal import clock, holds, notices, runs, threads
from backstay.journal import entries as e
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.journal.terms import Terms


def renew_terms(change: JournalWrite, record: RunRecord, given: Terms, *, rebind: bool, is_driven: bool) -> Terms:
    """Bring a resumed run under the terms of the runtime that resumes it, and return those that it then has.

    It keeps the policy and the limits that this runtime lacks, unless it is rebound.
    """
    old = change.state(record.thread).runs[record.id].submitted.terms
    new = replace(given, budgets=old.budgets) if rebind else old.renewed(given)
    if new == old:
        return old
    if record.status == "running" and is_driven:
        if rebind:
            raise ThreadBusy(f"Run {record.id} is running. It can be rebound once it stops or waits.")
        return old
    change.add(record.thread, record.id, [e.TermsChanged(new)])
    if not new.policy and holds.find(change.db, record.id) == "policy_missing":
        holds.remove(change.db, record.id)
    return new


def needs_policy(db: Connection, record: RunRecord) -> bool:
    """Return whether a run, which may have ended long ago, was last bound to a policy."""
    thread = threads.find(db, record.thread)
    assert thread
    bodies = (entry.body for entry in threads.read(db, thread, record.first - 1, of_run=record.id))
    *_, terms = (body.terms for body in bodies if isinstance(body, e.Submitted | e.TermsChanged))
    return terms.policy


def pass_budget_inwards(change: JournalWrite, record: RunRecord, budget: Budget) -> None:
    """Give a run's new budget to the runs that were made inside it, and that can still go on."""
    for inner in runs.inside(change.db, record):
        if inner.status in ("completed", "cancelled") or not (run := change.state(inner.thread).run(inner.id)):
            continue
        budgets = tuple(
            replace(each, budget=each.budget | budget) if each.account == record.account else each
            for each in run.submitted.terms.budgets
        )
        change.add(inner.thread, inner.id, [e.TermsChanged(replace(run.submitted.terms, budgets=budgets))])


def release(change: JournalWrite, record: RunRecord) -> list[RunRecord]:
    """Lift the holds that a backup put on a run, and on those made inside it. Return the inner runs that go on."""
    if holds.find(change.db, record.id) != "restored":
        return []
    going_on = []
    for each in (record, *runs.inside(change.db, record)):
        if holds.find(change.db, each.id) != "restored":
            continue
        holds.remove(change.db, each.id)
        for key in notices.held(change.db, each):
            notices.postpone(change.db, key, clock.now())
        if each.status in runs.UNFINISHED:
            change.add(each.thread, each.id, [e.Resumed()])  # a runtime that turned it down looks again at a new entry
            if each is not record:
                going_on.append(each)
    return going_on


def release_job(change: JournalWrite, thread: str) -> str | None:
    """Lift the hold on a thread's job, and return its id if it was held."""
    if job := holds.held_job(change.db, thread):
        holds.remove(change.db, job)
        change.add(thread, "", [e.Resumed()])
    return job


def drop_held(change: JournalWrite, record: RunRecord) -> None:
    """Give up what a backup holds for a run that is being cancelled: its notices, and the rest of its thread's job."""
    if job := holds.held_job(change.db, record.thread):
        holds.remove(change.db, job)
        told = e.NoticeAdded(
            "A person began to undo or redo changes of yours, and it was cut off. Check before you go on."
        )
        change.add(record.thread, "", [told, e.JobDone(job)])
    if holds.find(change.db, record.id):
        for key in notices.held(change.db, record):
            notices.remove(change.db, key)
        if record.status not in ("stopped", "failed"):  # those can still be resumed, which `map` must not do unasked
            holds.remove(change.db, record.id)
