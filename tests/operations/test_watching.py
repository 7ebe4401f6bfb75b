import json
import logging
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from backstay import AsyncRuntime, Budget, Caller, InvalidInput, NotAllowed
from backstay.journal import clock, counts
from backstay.journal.sqlite import SqliteConnection
from backstay.operations import health
from backstay.server import create_app
from tests.components import ROOT
from tests.operations.desk import SECRET, desk
from tests.postgres import sqlite_only

ANN, BEA = Caller("ann", tenant="acme"), Caller("bea", tenant="other")
ODD_NAME = 'a "quoted\\" model'
ADMIN = Caller("boss", ["admin"], "acme")


def test_health_tells_of_queues_waits_outcomes_and_spend(runtime, monkeypatch):
    with runtime(desk) as rt:
        done = [rt.run(desk, prompt, caller=ANN) for prompt in ("hello", "delegate ship 7", "refund 7", "claim 7")]
        rt.run(desk, "stock 7", caller=BEA, budget=Budget(steps=1))
        rt.delete(done[0].thread)
    rt = runtime(desk, drive="none")
    for caller in (ANN, ANN, BEA):
        rt.start(desk, "hello", caller=caller)
    whole, tenants = rt.operations.health(), rt.as_caller(ADMIN).operations.health()
    assert (whole.runs, whole.busy_workers) == ({"queued": 3, "running": 0, "waiting": 2}, 0)
    assert [(each.agent, each.depth) for each in (*whole.queues, *tenants.queues)] == [("desk", 3), ("desk", 2)]
    assert [(each.status, each.reason, each.count) for each in whole.outcomes] == [
        ("completed", "", 2),
        ("stopped", "steps", 1),
    ]
    assert tenants.outcomes == whole.outcomes[:1]
    assert [(each.agent, each.tool, each.count) for each in whole.interrupted] == [("helper", "ship", 1)]
    assert sum(each.usd for each in whole.spend_today) == pytest.approx(rt.usage(since=whole.at.date()).usd or 0)
    assert (whole.approvals, whole.results) == (1, 1)
    assert whole.oldest_approval_seconds == pytest.approx(
        (whole.at - done[2].approvals[0].asked_at).total_seconds(), abs=1e-3
    )
    oldest = rt.runs(status="queued")[-1].created_at
    assert 0 < whole.queues[0].oldest_seconds <= (whole.at - oldest).total_seconds() + 1e-3
    with pytest.raises(NotAllowed):
        rt.as_caller(ANN).operations.health()

    monkeypatch.setattr(health, "_MOST_UNFOLDED", 0)
    assert rt.operations.health().outcomes == whole.outcomes
    store = rt.submit(rt.asynchronous._engine).result().store
    assert rt.submit(lambda: store.read(counts.unfolded)).result() == 0


@sqlite_only
@pytest.mark.parametrize("tenant", [None, "acme"])
def test_a_scrape_does_no_more_work_after_a_long_history(runtime, store, monkeypatch, tenant):
    rt, now = runtime(desk), clock.now

    def instructions():
        steps = []
        with closing(sqlite3.connect(store, factory=SqliteConnection)) as db, monkeypatch.context() as patch:
            patch.setattr(clock, "now", lambda: now() + 2 * 86400)
            counts.fold(db)
            db.set_progress_handler(lambda: steps.append(1), 1)
            health._read(db, None, tenant)
        return len(steps)

    rt.run(desk, "refund 7", caller=ANN)
    rt.map(desk, ["claim 1", "hello"], caller=ANN)
    short = instructions()
    rt.map(desk, ["hello"] * 60, caller=ANN)
    assert instructions() <= short + 20


def test_an_unexpected_exception_is_logged_and_its_traceback_is_kept_for_operators_alone(runtime, caplog):
    rt = runtime(desk)
    with caplog.at_level(logging.WARNING, "backstay"):
        read, write, expected = [rt.run(desk, each, caller=ANN) for each in ("stock 7", "delegate ship 7", "decline 7")]
    warnings = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert len(warnings) == 2 and read.id in warnings[0] and SECRET not in caplog.text
    newer, older = rt.operations.tracebacks()
    assert (newer.tool, older.tool) == ("ship", "stock") and rt.operations.tracebacks(before=newer.id) == [older]
    assert "_query_warehouse" in older.traceback and "warehouse refused" in older.error and SECRET not in repr(older)
    assert (rt.operations.tracebacks(write.id), rt.operations.tracebacks(expected.id)) == ([newer], [])
    seen = [rt.export(read.thread, exact=True), rt.prompt(read), list(rt.events(read)), rt.timeline(read)]
    assert "_query_warehouse" not in repr(seen)
    for caller in (ANN, ADMIN, Caller("cy"), Caller("op", ["store-operator"], "acme")):
        with pytest.raises(NotAllowed):
            rt.as_caller(caller).operations.tracebacks()
    assert rt.as_caller(Caller("root", ["admin"])).operations.tracebacks() == []
    assert rt.as_caller(Caller("op", ["viewer", "store-operator"])).operations.tracebacks(read.id) == [older]
    rt.delete(read.thread)
    assert rt.operations.tracebacks() == [newer]


def test_runs_are_listed_by_time_and_reason(runtime):
    rt = runtime(desk)
    stopped = rt.run(desk, "stock 7", budget=Budget(steps=1))
    waiting, done = rt.run(desk, "refund 7"), rt.run(desk, "hello")
    between = stopped.created_at + (waiting.created_at - stopped.created_at) / 2
    assert rt.runs(since=between) == [done, waiting] and rt.runs(until=between, limit=1) == [stopped]
    assert (rt.runs(reason="steps", limit=1), rt.runs(reason="approval")) == ([stopped], [waiting])
    assert rt.runs(since=between, before=done.id) == [waiting]
    with pytest.raises(InvalidInput, match="Swap"):
        rt.runs(since=between, until=between - timedelta(days=1))


def test_runs_are_resumed_and_cancelled_in_bulk(runtime):
    rt = runtime(desk)
    first, second, passed, foreign = [
        rt.run(desk, "stock 7", caller=caller, budget=Budget(steps=1)) for caller in (ANN, ANN, ANN, BEA)
    ]
    rt.run(desk, "hello", thread=passed.thread, caller=ANN)
    waiting, foreign_waiting = rt.run(desk, "refund 7", caller=ANN), rt.run(desk, "refund 7", caller=BEA)
    behind = rt.start(desk, "ship 7", caller=ANN, thread=waiting.thread)
    admin = rt.as_caller(ADMIN).operations

    planned = admin.resume_runs(reason="steps", dry_run=True)
    assert (planned.runs, list(planned.skipped), planned.more) == ((first.id, second.id), [passed.id], False)
    assert admin.resume_runs(reason="steps", dry_run=True, limit=1).more
    assert rt.get(first).status == "stopped"
    assert admin.resume_runs(reason="steps", budget=Budget(steps=5)).runs == planned.runs
    assert [rt.wait(each).status for each in (first, second, foreign)] == ["completed", "completed", "stopped"]

    assert admin.cancel_runs(caller="ann", dry_run=True).runs == (waiting.id, behind.id)
    assert admin.cancel_runs(agent="desk").runs == (waiting.id, behind.id)
    assert [rt.wait(each, until="end").status for each in (waiting, behind)] == ["cancelled"] * 2
    assert (rt.get(behind).usage.steps, rt.get(foreign_waiting).status) == (0, "waiting")
    for bad in ({}, {"status": "completed"}, {"agnet": "desk"}, {"since": "yesterday"}):
        with pytest.raises(InvalidInput):
            admin.cancel_runs(**bad)
    with pytest.raises(NotAllowed):
        rt.as_caller(ANN).operations.cancel_runs(agent="desk")


async def test_the_routes_are_behind_sign_in_and_a_prometheus_parser_reads_the_metrics(store):
    async with AsyncRuntime(store, agents=[desk]) as rt:
        for caller, prompt in ((ANN, "ship 7"), (ANN, "refund 7"), (BEA, "hello")):
            await rt.run(desk, prompt, caller=caller)
        for later in (timedelta(0), timedelta(hours=1)):  # One of them is today's, even if midnight passes.
            await rt.add_usage(agent="desk", model=ODD_NAME, usd=2, at=datetime.now(UTC) + later)
        users = {"ann": ("acme", ["member"]), "boss": ("acme", ["admin"]), "op": (None, ["viewer", "store-operator"])}
        tokens = {name: await rt.users.add(name, tenant=tenant, roles=roles) for name, (tenant, roles) in users.items()}
        client = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(rt)), base_url="http://localhost/v1")

        async def ask(name, path, body=None):
            headers = {"Authorization": f"Bearer {tokens.get(name, 'none')}"}
            return await client.request("GET" if body is None else "POST", path, headers=headers, json=body)

        async def completed(name):
            families = text_string_to_metric_families((await ask(name, "/metrics")).text)
            return [s.value for family in families for s in family.samples if s.name == "backstay_runs_ended_total"]

        for path in ("/metrics", "/status", "/tracebacks"):
            assert [(await ask(name, path)).status_code for name in ("", "ann", "op")] == [401, 403, 200]
        assert (await completed("boss"), await completed("op")) == ([1], [2])
        assert (await ask("boss", "/tracebacks")).status_code == 403
        assert "ConnectionResetError" in (await ask("op", "/tracebacks")).json()["items"][0]["traceback"]
        assert len((await ask("ann", "/runs?reason=approval&since=2020-01-01T00:00:00Z")).json()["items"]) == 1
        assert len((await ask("boss", "/bulk/cancel", {"status": "waiting"})).json()["runs"]) == 1
        assert (await ask("boss", "/bulk/resume", {"status": "failed", "budget": {"steps": 9}})).json()["runs"] == []
        scraped = (await ask("op", "/metrics")).text
        assert (await ask("ann", "/erasures", {"caller": "boss"})).status_code == 403
        assert (await ask("boss", "/erasures", {"caller": "ann"})).json()["removed"]["threads"] == 2
        assert (await ask("ann", "/me")).status_code == 401
    samples = [each for family in text_string_to_metric_families(scraped) for each in family.samples]
    spent = [each.value for each in samples if each[:2] == ("backstay_spend_today_usd", {"model": ODD_NAME})]
    assert spent in ([2], [4])


COLLECT = """
import sys
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from backstay import Runtime
from tests.operations.desk import desk
from tests.waiting import until

metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
with Runtime(sys.argv[1], agents=[desk]) as rt:
    rt.run(desk, "ship 7"), rt.run(desk, "refund 7")
    print(until(lambda: "backstay.waits.age" in (text := reader.get_metrics_data().to_json()) and text))
"""


@sqlite_only
def test_an_opentelemetry_sdk_collects_the_same_metrics(store):
    done = subprocess.run([sys.executable, "-c", COLLECT, store], cwd=ROOT, capture_output=True, check=True)
    found = [
        each for scope in json.loads(done.stdout)["resource_metrics"][0]["scope_metrics"] for each in scope["metrics"]
    ]
    values = {each["name"]: [point.get("value") for point in each["data"]["data_points"]] for each in found}
    assert values["backstay.runs.ended"] == values["backstay.calls.interrupted"] == [1]
    assert values["backstay.waits.open"] == [1, 0] and values["backstay.runs.unfinished"] == [0, 0, 1]
