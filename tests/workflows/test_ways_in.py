"""A workflow through the command line, the servers, the views of a run, evaluation and `crash_test`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client

from backstay import Agent, AsyncRuntime, Flow, Happened, ToolContext, tool, workflow
from backstay.evaluation import Case, evaluate
from backstay.integrations.mcp.server import server_for
from backstay.server import create_app
from backstay.testing import ScriptedModel, call, crash_test
from tests.server.conftest import client_of
from tests.waiting import until
from tests.workflows.orders_app import fulfil

PENS = {"item": "pens", "count": 2}
DONE = {"total": 8, "note": "Thanks for pens."}
HERE = Path(__file__).parent

TRACED = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

provider, exporter = TracerProvider(), InMemorySpanExporter()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

from backstay import Runtime
from orders_app import fulfil

with Runtime("agents.db") as rt:
    rt.run(fulfil, {"item": "pens", "count": 0})
names = {span.context.span_id: span.name for span in exporter.get_finished_spans()}
for span in exporter.get_finished_spans():
    print(span.name, "<", names.get(span.parent and span.parent.span_id))
"""


def python(folder, *words):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])}
    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.mark.long
def test_the_command_line_takes_json_and_prints_json(tmp_path):
    def backstay(*words):
        return python(tmp_path, "-m", "backstay", *words, "--app", "orders_app:fulfil", "--store", "agents.db")

    assert "does not fit workflow 'fulfil'" in backstay("run", "pens").stderr
    (approval,) = json.loads(backstay("run", json.dumps(PENS), "--json").stdout)["approvals"]
    done = backstay("approve", approval["id"])
    assert json.loads(done.stdout) == DONE and '→ ship item="pens" count=2' in done.stderr


async def test_over_http_and_ag_ui(store):
    async with AsyncRuntime(store, agents=[fulfil]) as rt:
        token = await rt.users.add("ann", roles=["admin"])
        async with client_of(create_app(rt), getattr(token, "token", token)) as client:
            assert [each["name"] for each in await client.items("/agents")] == ["fulfil"]
            refusal = await client.post("/runs", json={"agent": "fulfil", "prompt": {"item": "pens"}})
            assert refusal.is_client_error and "count: Field required" in refusal.text
            run = await client.run(PENS, "fulfil")
            await client.ok(f"POST /approvals/{run['approvals'][0]['id']}/approve", {})
            assert (await client.settled(run))["output"] == DONE

            async def ag_ui(**more):
                said = {"id": "m1", "role": "user", "content": json.dumps(PENS)}
                body = {"threadId": "t", "runId": "r", "messages": [said], "tools": [], "context": []}
                response = await client.post("/agui/fulfil", json=body | {"state": {}, "forwardedProps": {}} | more)
                assert response.is_success, response.text
                return [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]

            events = await ag_ui()
            calls = {each["toolCallName"]: each["toolCallId"] for each in events if each["type"] == "TOOL_CALL_START"}
            (interrupt,) = events[-1]["outcome"]["interrupts"]
            assert list(calls) == ["price", "ship"] and interrupt["toolCallId"] == calls["ship"]
            answer = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
            assert (await ag_ui(resume=[answer]))[-1]["result"] == DONE


async def test_the_mcp_server_offers_the_type_of_the_input(store):
    async with AsyncRuntime(store) as rt, Client(server_for(rt.as_caller("ann"), [fulfil], wait=60)) as client:
        offered = (await client.list_tools()).tools[0]
        assert offered.description == "Fulfil an order." and "Order" in offered.input_schema["$defs"]
        result = await client.call_tool("fulfil", {"prompt": {"item": "pens", "count": 0}})
        assert result.structured_content["output"] == DONE | {"total": 0}


def test_a_trace_has_each_call_below_the_workflow(tmp_path):
    assert {
        "invoke_agent fulfil < None",
        "execute_tool price < invoke_agent fulfil",
        "execute_tool writer < invoke_agent fulfil",
        "invoke_agent writer < execute_tool writer",
    } <= set(python(tmp_path, "-c", TRACED).stdout.splitlines())


def test_the_timeline_and_the_actions(rt):
    run = rt.run(fulfil, PENS)
    rt.approve(run.approvals[0], by="ann")
    assert rt.wait(run).output == DONE
    steps = [(step.kind, step.name) for step in rt.timeline(run) if step.kind in ("call", "approval", "note")]
    assert steps == [("call", "price"), ("approval", "ship"), ("call", "ship"), ("call", "writer")]
    assert [action.tool for action in rt.actions(run)] == ["ship"]


def test_a_schedule_stores_the_input(runtime):
    rt = runtime(fulfil)
    assert json.loads(rt.schedules.add(fulfil, PENS, cron="0 9 29 2 *").prompt) == PENS


def test_an_evaluation_replays_a_past_run_without_acting_or_waiting(rt):
    acted = []

    @tool
    def book(day: str):
        """Book."""
        acted.append(day)
        return {"seat": "12"}

    @workflow
    async def trip(flow: Flow, city: str) -> str:
        day = await flow.ask(f"When to {city}?")
        booking = await flow.call(book, day=f"{day} {flow.now():%H:%M:%S.%f}")
        await flow.sleep(0 if flow.info.id == "past" else 3600)
        return booking["seat"] + await flow.wait_for("gate", type=str)

    rt.resolve("gate", "7")
    run = rt.run(trip, "Oslo", run_id="past")
    rt.answer(run.approvals[0], "Monday", by="ann")
    until(lambda: rt.get(run).has_ended)
    assert evaluate(rt, trip, [Case(run=run.id, expected="127")]).score == 1 and len(acted) == 1

    simulated = evaluate(
        rt,
        fulfil,
        [Case(json.dumps(PENS), expected="30")],
        simulators={"price": lambda item: 15, "ship": lambda item, count: count},
    )
    assert simulated.score == 1


@pytest.mark.long
@pytest.mark.parametrize("is_careful", [True, False])
def test_crash_test_cuts_a_workflow_everywhere(is_careful):
    paid = {}

    @tool(approval=True)
    def pay(ctx: ToolContext, to: str) -> int:
        """Pay."""
        assert to not in paid
        paid[to] = ctx.idempotency_key
        return 5

    @workflow
    async def once(flow: Flow, names: list[str]) -> int:
        return await flow.call(pay, to=names[0])

    if not is_careful:
        runs = crash_test(once, ["ann"], reset=paid.clear)
        assert {(run.status, run.reason) for run in runs.values()} == {("completed", None), ("failed", "call_failed")}
        return

    pay.reconcile(lambda ctx, to: Happened(5) if paid.get(to) == ctx.idempotency_key else False)
    clerk = Agent("clerk", model=ScriptedModel([call(pay, to="eve"), "Paid."]), tools=[pay])

    @workflow
    async def payroll(flow: Flow, names: list[str]) -> int:
        await flow.run(clerk, "Pay Eve.")
        return sum(await flow.map(pay, names))

    runs = crash_test(payroll, ["ann", "bob"], reset=paid.clear, check=lambda run: (run.output, len(paid)) == (10, 3))
    assert len(runs) > 20
