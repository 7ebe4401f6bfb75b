import asyncio
import contextlib
import json
import sqlite3
import threading
from typing import Annotated

import pytest

from backstay import Budget, Caller, ToolContext, Use, tool
from backstay.testing import call
from tests.engine.stage import Hold, outcomes, results, scripted
from tests.waiting import until


class Shop(str):
    pass


def name(shop: Use[Shop]):
    """Name the shop."""
    return shop


async def name_later(shop: Use[Shop]):
    """Name the shop."""
    return shop


def database(run):
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    db.execute("CREATE TABLE notes (n)")
    yield db
    db.close()


@pytest.fixture
def log():
    return []


@pytest.fixture
def providers(log):
    def function(run):
        log.append("made")
        return Shop("corner")

    async def coroutine(run):
        return function(run)

    def generator(run):
        yield function(run)
        log.append("cleaned")

    async def async_generator(run):
        yield function(run)
        log.append("cleaned")

    return {
        "function": function,
        "coroutine": coroutine,
        "generator": generator,
        "async generator": async_generator,
        "managed generator": contextlib.contextmanager(generator),
        "managed async generator": contextlib.asynccontextmanager(async_generator),
    }


@pytest.mark.parametrize(
    "kind", ["function", "coroutine", "generator", "async generator", "managed generator", "managed async generator"]
)
def test_a_provider_is_called_once_on_first_use_and_cleaned_up_before_the_run_ends(runtime, providers, log, kind):
    rt = runtime(resources={Shop: providers[kind]})
    rt.run(scripted("Nothing to do", tools=[name]), "Go")
    assert log == []
    run = rt.run(scripted(call(name), call(name_later), "Done", tools=[name, name_later]), "Go")
    assert [each.text for each in results(rt, run)] == ["corner", "corner"]
    assert log == (["made", "cleaned"] if "generator" in kind else ["made"])


def test_a_resource_is_cleaned_up_while_the_run_waits_and_made_again_from_the_same_facts(runtime, log):
    facts = []

    def shop(run):
        facts.append((run.id, run.thread, run.caller, run.context))
        yield Shop()
        log.append("cleaned")

    gated, ann = tool(name="gated", approval=True)(name), Caller("ann", ["staff"], "acme")
    agent = scripted(call(name), call(gated), "Done", tools=[name, gated])
    run = runtime(resources={Shop: shop}, drive="own").run(agent, "Go", caller=ann, context={"order": 7})
    assert (run.status, log) == ("waiting", ["cleaned"])
    other = runtime(agents=[agent], resources={Shop: shop})
    other.approve(run.approvals[0].id, by=Caller("ops", tenant="acme"))
    assert other.wait(run).output == "Done"
    assert facts == [(run.id, run.thread, ann, {"order": 7})] * 2


def test_a_resource_is_cleaned_up_however_the_run_ends(runtime, providers, log):
    rt, hold = runtime(resources={Shop: providers["generator"]}), Hold()
    agent = scripted(call(name), call("hold"), tools=[name, hold.tool])
    assert rt.run(agent, "Go", budget=Budget(steps=1)).status == "stopped"
    assert rt.run(scripted(call(name), OSError(), tools=[name]), "Go").status == "failed"
    run = rt.start(agent, "Go")
    hold.entered()
    rt.cancel(run)
    rt.start(agent, "Go")
    hold.entered(2)
    rt.close(grace=0)
    assert log == ["made", "cleaned"] * 4


def test_a_resource_outlives_the_run_while_a_straggler_uses_it(runtime, providers, log):
    rt, hold = runtime(resources={Shop: providers["generator"]}), Hold("sync")
    slow = tool(name="slow", description="Wait.", timeout=0.3)

    def use(ctx: ToolContext, shop: Use[Shop]):
        hold.tool(ctx)

    assert rt.run(scripted(call("slow"), "Done", tools=[slow(use)]), "Go").output == "Done"
    assert log == ["made"]
    hold.release()
    until(lambda: log == ["made", "cleaned"])


def test_a_failing_provider_means_that_the_call_never_started_and_is_tried_again(runtime):
    shops = iter([None, Shop("corner")])
    rt = runtime(resources={Shop: lambda run: next(shops).strip()})
    run = rt.run(scripted(call(name), call(name), "Done", tools=[name]), "Go")
    assert (outcomes(rt, run), run.interrupted) == (["not_started", "ok"], ())
    assert sum(event.type == "call_started" for event in rt.events(run)) == 1


def test_a_failing_clean_up_is_logged_and_does_not_fail_the_run(runtime, caplog):
    def shop(run):
        yield Shop()
        raise OSError("stuck door")

    assert runtime(resources={Shop: shop}).run(scripted(call(name), "Done", tools=[name]), "Go").output == "Done"
    assert "stuck door" in caplog.text


def test_two_resources_of_one_type_are_told_apart_by_name(runtime):
    def both(main: Use[Shop], spare: Use[Annotated[Shop, "spare"]]):
        """Name both."""
        return f"{main} {spare}"

    rt = runtime(resources={Shop: lambda run: "a", Annotated[Shop, "spare"]: lambda run: "b"})
    assert results(rt, rt.run(scripted(call(both), "Done", tools=[both]), "Go"))[0].text == "a b"


def test_a_thread_bound_connection_serves_every_sync_call_of_its_run(runtime, caplog):
    def add(db: Use[sqlite3.Connection]):
        """Add a row."""
        db.execute("INSERT INTO notes VALUES (1)")

    @tool(effect="read")
    def count(db: Use[sqlite3.Connection]):
        """Count the rows."""
        return db.execute("SELECT count(*) FROM notes").fetchone()[0]

    rt = runtime(resources={sqlite3.Connection: database})
    agent = scripted(call(add), call(add), [call(count)] * 3, "Done", tools=[add, count])
    for run in rt.map(agent, ["a", "b", "c", "d"]):
        assert [each.text for each in results(rt, run)] == ["", "", "2", "2", "2"]
    assert caplog.text == ""


def test_rows_and_lazy_results_of_a_thread_bound_resource_reach_the_model_as_data(runtime):
    def lazy(db: Use[sqlite3.Connection]):
        """Select."""
        return (row[0] for row in db.execute("SELECT 1 UNION SELECT 2"))

    def rows(db: Use[sqlite3.Connection]):
        """Select."""
        return db.execute("SELECT 1 AS n").fetchall()

    rt = runtime(resources={sqlite3.Connection: database})
    run = rt.run(scripted([call(lazy), call(rows)], "Done", tools=[lazy, rows]), "Go")
    assert [json.loads(each.text) for each in results(rt, run)] == [[1, 2], [{"n": 1}]]


def test_sync_reads_overlap_if_their_provider_is_async(runtime, providers):
    both = threading.Barrier(2, timeout=10)

    @tool(effect="read")
    def meet(shop: Use[Shop]):
        """Meet."""
        both.wait()

    rt = runtime(resources={Shop: providers["coroutine"]})
    assert outcomes(rt, rt.run(scripted([call(meet)] * 2, "Done", tools=[meet]), "Go")) == ["ok", "ok"]


def test_a_call_does_not_queue_behind_a_sync_read_that_timed_out(runtime, providers):
    rt, hold = runtime(resources={Shop: providers["function"]}), Hold("sync")

    @tool(effect="read", timeout=0.3)
    def slow(ctx: ToolContext, shop: Use[Shop]):
        """Wait."""
        hold.tool(ctx)

    run = rt.wait(rt.start(scripted(call(slow), call(name), "Done", tools=[slow, name]), "Go"), timeout=15)
    hold.release()
    assert outcomes(rt, run) == ["failed", "not_started"]


def test_a_clean_up_that_hangs_does_not_keep_the_run_from_ending(runtime, monkeypatch):
    async def shop(run):
        yield Shop()
        await asyncio.Event().wait()

    monkeypatch.setattr("backstay.loop.resources.CLEAN_UP_SECONDS", 0.05)
    rt = runtime(resources={Shop: shop})
    assert rt.wait(rt.start(scripted(call(name), "Done", tools=[name]), "Go"), timeout=15).output == "Done"
