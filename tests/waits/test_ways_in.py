import json
import signal
import subprocess
import sys

import pytest
from mcp import Client

from backstay import Agent, AsyncRuntime, ClientTool, ClientTools, Deferred, DefinitionError, Happened, ToolError, sleep
from backstay.evaluation import Case, evaluate
from backstay.integrations.mcp.server import server_for
from backstay.server import create_app
from backstay.testing import ScriptedModel, call, crash_test
from tests.cli.conftest import cli
from tests.server.conftest import client_of
from tests.waits.claims import DAY, claim_tool, clerk, echo

__all__ = ["cli"]
PAID = '{"paid":true,"amount":0}'
PAINT = {"name": "paint", "description": "Paint the page.", "schema": {"type": "object"}}


def scripted(name, *script, tools):
    return Agent(name, model=ScriptedModel(script), tools=tools)


CLERK = clerk()
NAPPER = scripted("napper", call(sleep, seconds=0.1), call(sleep, seconds=DAY), tools=[sleep])
PAINTER = scripted("painter", call("paint"), echo, tools=[ClientTools()])


def test_the_command_line_lists_and_resolves(cli, store):
    common = ("--store", store, "--app", "tests.waits.test_ways_in:CLERK")
    started = cli("run", *common, "claim 7")
    assert started.code == 3 and "resolve claim-7 JSON" in started.err
    assert [(each["key"], each["kind"]) for each in cli("waits", *common, "--json").json] == [("claim-7", "result")]
    assert "Filed." in cli("waits", *common).out and "under the key claim-7" in cli("show", *common).out
    wrong = cli("resolve", *common, "claim-7", '{"paid": "perhaps"}')
    assert wrong.code != 0 and "does not fit" in wrong.err
    done = cli("resolve", *common, "claim-7", '{"paid": true}')
    assert (done.code, done.out.strip()) == (0, PAID)
    assert cli("resolve", *common, "claim-7", "--error", "No.", "--json").json["resolution"] == "duplicate"


def test_a_command_stays_through_a_short_sleep_but_not_a_long_one(cli, store):
    done = cli("run", "--store", store, "--app", "tests.waits.test_ways_in:NAPPER", "Rest")
    assert done.code == 3 and "The time has come" in done.err and "It sleeps until" in done.err


async def test_over_http_an_admin_resolves_a_result_and_a_caller_their_own_tools(store):
    async with AsyncRuntime(store, agents=[CLERK, PAINTER]) as rt:
        app = create_app(rt)
        ann = client_of(app, await rt.users.add("ann", tenant="acme", roles=["member"]))
        boss = client_of(app, await rt.users.add("boss", tenant="acme", roles=["admin"]))
        run, other = await ann.run("claim 7", "clerk"), await ann.run("claim 8", "clerk")
        assert [(each["kind"], each["key"]) for each in run["waits"]] == [("result", "claim-7")]
        assert await boss.items("/waits", limit=1) == run["waits"] + other["waits"]
        assert "WaitResponse" in app.openapi()["components"]["schemas"]
        assert "call_waiting" in str(await ann.events(run))
        result = {"key": "claim-7", "result": {"paid": True}}
        assert [(await ann.refused(*asked))[0] for asked in [("GET /waits",), ("POST /waits/resolve", result)]] == [
            403
        ] * 2
        assert await boss.refused("POST /waits/resolve", result | {"result": 1}) == (422, "InvalidInput")
        assert (await boss.ok("POST /waits/resolve", result))["resolution"] == "delivered"
        assert (await ann.settled(run))["output"] == PAID

        run = await ann.run("Go", "painter", client_tools=[PAINT])
        await ann.ok("POST /waits/resolve", {"key": run["waits"][0]["key"], "result": "Painted."})
        assert (await ann.settled(run))["output"] == "Painted."


async def test_an_mcp_client_is_told_what_the_run_waits_for(store):
    async with AsyncRuntime(store, drive="own") as rt, Client(server_for(rt, [CLERK, NAPPER], 600)) as client:
        waiting = (await client.call_tool("clerk", {"prompt": "claim 7"})).structured_content
        assert (waiting["status"], waiting["pending"][0]["note"]) == ("waiting", "Filed.")
        await rt.resolve("claim-7", {"paid": True})
        assert (await client.call_tool("get_run", {})).structured_content["output"] == PAID
        asleep = (await client.call_tool("napper", {"prompt": "Rest"})).structured_content
        assert asleep["pending"][0]["arguments"] == {"seconds": DAY}


def test_an_evaluation_replays_results_and_does_not_sleep(rt):
    turns = [call(sleep, seconds=DAY), call("file_claim", order="7"), call("paint"), echo]
    filed = []
    agent = scripted("all", *turns, tools=[sleep, claim_tool(filed), ClientTools()])
    run = rt.run(agent, "Go", client_tools=[PAINT])
    for result in (None, {"paid": True}, "Painted."):
        rt.resolve(run.waits[0].key, result)
        run = rt.wait(run)
    assert (evaluate(rt, agent, [Case(run=run.id, expected="Painted.")]).score, filed) == (1, ["7"])


@pytest.mark.parametrize("agent", [CLERK, scripted("boss", call("clerk", task="claim 7"), echo, tools=[CLERK])])
def test_an_evaluation_never_takes_a_real_result(rt, agent):
    rt.resolve("claim-7", {"paid": True})
    simulators = {"file_claim": lambda order: Deferred(f"claim-{order}")}
    (trial,) = evaluate(rt, agent, [Case("claim 7", expected="paid")], simulators=simulators).trials
    assert trial.score is None and "returned a Deferred" in str(trial)
    assert rt.run(CLERK, "claim 7").output == PAID


@pytest.mark.long
def test_crash_test_cuts_around_every_kind_of_wait():
    filed = []
    file_claim = claim_tool(filed)
    file_claim.reconcile(lambda order: order in filed and Happened(Deferred(f"claim-{order}")))
    turn = [call("file_claim", order="7"), call(sleep, seconds=DAY), call("paint")]
    agent = scripted("all", turn, echo, tools=[file_claim, sleep, ClientTools()])

    def resolve(wait):
        if wait.kind == "client":
            raise ToolError("No paint.")
        return {"paid": True}

    def check(run):
        assert (run.output, run.interrupted, filed) == ("No paint.", (), ["7"])

    tools = [ClientTool(**PAINT)]
    assert len(crash_test(agent, "Go", reset=filed.clear, resolve=resolve, check=check, client_tools=tools)) > 20


def test_crash_test_asks_for_resolve():
    with pytest.raises(DefinitionError, match="Give resolve="):
        crash_test(CLERK, "claim 7")


KILLED = """
import os, signal, sys
from backstay import Runtime
from tests.waits.claims import clerk

rt = Runtime(sys.argv[1], drive="none" if sys.argv[2] == "resolve" else "own")
print(rt.resolve("claim-7", {"paid": True}) if sys.argv[2] == "resolve" else rt.run(clerk(), "claim 7").id, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.long
def test_a_wait_and_its_result_each_survive_a_kill(runtime, either_store):
    def killed(step):
        done = subprocess.run([sys.executable, "-c", KILLED, str(either_store), step], capture_output=True, text=True)
        assert done.returncode == -signal.SIGKILL, done.stderr
        return done.stdout.strip()

    run = killed("run")
    assert killed("resolve") == "delivered"
    assert json.loads(runtime(CLERK, store=either_store).wait(run).output)["paid"] is True


def test_the_names_of_client_tools_do_not_become_metric_labels(rt):
    for name in ("paint", "draw"):
        agent = scripted("painter", call(name), tools=[ClientTools()])
        rt.cancel(rt.run(agent, "Go", client_tools=[PAINT | {"name": name}]))
    assert [(each.tool, each.count) for each in rt.operations.health().interrupted] == [("(client)", 2)]
