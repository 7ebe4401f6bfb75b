"""One tenant's backlog does not keep another's run from a free slot."""

import itertools
import sqlite3
import threading
from contextlib import closing

import pytest

from backstay import Agent, Caller, ToolContext, tool
from backstay.engine.fairness import TenantTurns
from backstay.journal.schema import MIGRATIONS
from backstay.testing import ScriptedModel, call
from tests.waiting import PATIENCE, until


def test_a_later_tenant_is_driven_beside_a_backlog(runtime):
    seen, go = [], threading.Event()

    @tool(effect="read")
    def work(ctx: ToolContext) -> str:
        """Work."""
        seen.append(ctx.caller.tenant)
        return str(go.wait(PATIENCE))

    agent, front = Agent("worker", model=ScriptedModel([call(work), "Done."]), tools=[work]), runtime(drive="none")
    for tenant in ["big"] * 10 + ["small"]:
        front.start(agent, "Go", caller=Caller("ann", tenant=tenant))
    runtime(agent, max_concurrent_runs=2)
    until(lambda: len(seen) == 2)
    first = sorted(seen)
    go.set()
    assert first == ["big", "small"]


@pytest.fixture
def backlog():
    """A store's tables, and a function that queues threads in them."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join(MIGRATIONS))
        numbers = itertools.count()

        def queue(tenant, count, agent="worker", since=-1e9):
            insert = (
                "INSERT INTO threads (id, caller, tenant, created, run, agent, ready_at) VALUES (?, '', ?, 0, '', ?, ?)"
            )
            db.executemany(
                insert, [(f"{tenant}{n}", tenant, agent, since + n) for n in itertools.islice(numbers, count)]
            )

        yield db, queue


@pytest.mark.parametrize("slots", [1, 2, 100])
def test_tenants_take_turns_however_the_slots_come_free(backlog, slots):
    (db, queue), turns, served = backlog, TenantTurns(), []
    queue("b", 3)
    queue("b", 2, agent="other")
    queue("c", 1)
    queue("a", 2, agent="other")
    queue("z", 1, since=1)
    queue("y", 1, since=2**40)

    def take():
        found = turns.ordered(db, ["worker", "other"], lambda ready: ready[0] not in served)
        return [thread for thread, *_ in itertools.islice(found, slots)]

    while taken := take():
        served += taken
    assert served == ["z8", "a6", "b0", "c5", "a7", "b1", "b2", "b3", "b4"]


def test_a_look_for_work_costs_the_same_behind_any_backlog(backlog):
    db, queue = backlog

    def instructions():
        counter = itertools.count()
        db.set_progress_handler(lambda: next(counter) < 0, 1)
        idle = list(TenantTurns().ordered(db, ["idle"], bool))
        busy = list(itertools.islice(TenantTurns().ordered(db, ["worker"], bool), 4))
        assert (idle, [thread[0] for thread, *_ in busy]) == ([], ["a", "b", "a", "b"])
        return next(counter)

    costs = []
    for count in (5, 2000):
        queue("a", count)
        queue("b", 5)
        queue("a", count, since=1, agent="other")
        queue("a", count, since=2**40, agent="idle")
        costs.append(instructions())
    assert costs[1] <= costs[0] * 1.2
