"""Makes a run that is started from inside another belong to it.

An inner run has a thread and an owner of its own, so it can outlive the tool that made it. What ties it to the
enclosing run is stored with it: an account in the ledger under that run's, a copy of each budget and approval mode
above it, and an entry in the index by which a cancellation finds it.
"""

import contextvars
import functools
import hashlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import msgspec

from backstay.core.caller import Caller, caller_of
from backstay.core.errors import InvalidInput, NotAllowed, RunAlreadyEnded
from backstay.core.names import CHILD, INNER, ancestors, is_internal
from backstay.engine import transitions
from backstay.engine.transitions import JournalWrite, Submission
from backstay.journal import clock, runs
from backstay.journal import entries as e
from backstay.journal.runs import RunRecord
from backstay.journal.terms import Enclosure, OuterAgent, OuterBudget, Terms
from backstay.loop import request_mask
from backstay.loop.draft import payer_of
from backstay.loop.state import RunState

MAX_DEPTH = 5
_DETACH = "To start a run of its own, give detached=True."


class OuterRun(msgspec.Struct, frozen=True):
    """A run that is being driven, as the code that it calls sees it.

    `agents` and `budgets` are its own and all those above it. `terms` include those of the runtime that drives it.
    """

    run: RunState
    caller: Caller
    agents: tuple[OuterAgent, ...]
    budgets: tuple[OuterBudget, ...]
    terms: Terms


# Set for a run's tools, hooks and providers, and for the tasks and threads that inherit their context.
current: contextvars.ContextVar[OuterRun | None] = contextvars.ContextVar("backstay_outer_run", default=None)


def enter(outer: OuterRun) -> None:
    """Make this run enclose whatever the current task goes on to start, also through a thread pool."""
    _follow_into_pools()
    current.set(outer)


def enclosing() -> OuterRun | None:
    """Return the run that encloses one that is made now. What a request hook makes does not inherit hooks."""
    outer = current.get()
    if outer and request_mask.is_checking.get():
        return msgspec.structs.replace(
            outer, agents=tuple(msgspec.structs.replace(each, passes_hooks=False) for each in outer.agents)
        )
    return outer


@functools.cache
def _follow_into_pools() -> None:
    """Have thread pools pass the enclosing run on to their work, since they do not pass on the context."""
    submit_plainly = ThreadPoolExecutor.submit

    def submit(self: ThreadPoolExecutor, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if outer := enclosing():
            return submit_plainly(self, _work_within, outer, work, *args, **kwargs)
        return submit_plainly(self, work, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def _work_within(outer: OuterRun, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = current.set(outer)
    try:
        return work(*args, **kwargs)
    finally:
        current.reset(token)


def caller_within(outer: OuterRun, viewer: Caller | None, given: Caller | str | None) -> Caller:
    """Return the caller of an inner run: the enclosing run's, unless that has none, or the same with fewer roles."""
    own = outer.run.submitted.caller
    named = viewer or (None if given is None else caller_of(given))
    if named is None:
        return own
    if named.is_same(outer.caller) or named == Caller(outer.caller.id):
        if is_internal(payer_of(outer.run).run) or not named.roles:
            return own
        if set(named.roles) <= set(own.roles):
            return named
    elif not own.id and own.tenant in (None, named.tenant):
        return named
    raise NotAllowed(
        f"A run that is made inside run {outer.run.id} acts for its caller, and cannot act as {named.id} with other "
        f"roles or as someone else. Leave the caller out. {_DETACH}"
    )


def submit(change: JournalWrite, outer: OuterRun, new: Submission) -> RunRecord:
    """Submit a run inside another, as `transitions.submit` does on its own."""
    record = runs.find(change.db, outer.run.id)
    if record is None or record.created != outer.run.created:
        raise InvalidInput(
            f"This is called from inside run {outer.run.id}, which is not in this store, so the new run could not "
            f"count against its budget. Use a runtime on the same store. {_DETACH}"
        )
    check_not_cancelled(change, record.id)
    payer = payer_of(outer.run)
    if payer.run.count(CHILD) >= MAX_DEPTH:
        raise InvalidInput(f"Runs inside runs go only {MAX_DEPTH} deep, subagents included. Do this work directly.")
    # A digest keeps an account short at any depth, whatever ids the callers chose.
    account = payer.run + INNER + hashlib.sha256(new.run.encode()).hexdigest()[:16]
    terms = msgspec.structs.replace(outer.terms, budgets=_budgets_now(change, outer))
    body = msgspec.structs.replace(
        new.body,
        root_agent=payer.root_agent,
        notify=() if is_internal(account) else new.body.notify,
        terms=terms.tightened(new.body.terms),
        enclosure=Enclosure(record.id, account, payer.label or new.body.group, outer.agents),
    )
    inner = transitions.submit(change, msgspec.structs.replace(new, body=body))
    if inner.account == account:  # or the request was known, or has steered another run
        runs.note_inner(change.db, inner)
        if (run := change.state(record.thread).run(record.id)) and not run.delegated:
            change.add(record.thread, record.id, [e.InnerRunStarted()], wake=False)
    return inner


def check_not_cancelled(change: JournalWrite, outer: str) -> None:
    """Raise if the enclosing run, or one above it, was cancelled. Its tool may still be running in a thread."""
    nearest = runs.find(change.db, outer)
    for record in (nearest, *transitions.runs_above(change.db, nearest)) if nearest else ():
        run = change.state(record.thread).runs.get(record.id)
        if record.status == "cancelled" or (run and run.halt and run.halt.status == "cancelled"):
            raise RunAlreadyEnded(f"Run {record.id} was cancelled, so nothing more runs inside it. {_DETACH}")


def _budgets_now(change: JournalWrite, outer: OuterRun) -> tuple[OuterBudget, ...]:
    """Return the budgets above a new inner run, each with the seconds that have been used of it."""
    if all(each.budget.seconds is None for each in outer.budgets):
        return outer.budgets
    elapsed: dict[str, float] = {}
    used = 0.0
    for record in filter(None, (runs.find(change.db, each) for each in (outer.run.id, *ancestors(outer.run.id)))):
        if run := change.state(record.thread).run(record.id):
            used = run.elapsed + (max(0, clock.now() - run.since) if run.status == "running" else 0)
            elapsed[record.account] = used
    # The budgets of runs further out have been running for as long as the top of this tree has.
    return tuple(
        msgspec.structs.replace(each, elapsed=elapsed.get(each.account, each.elapsed + used)) for each in outer.budgets
    )
