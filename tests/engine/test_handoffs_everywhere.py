"""A handoff, a model function and a changed context: through real kills, the commands, HTTP and MCP."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

from backstay import AsyncRuntime, Caller
from backstay.server import create_app
from tests.cli.conftest import BACKSTAY, call, cli, model, project  # noqa: F401
from tests.engine import handoff_app
from tests.server.conftest import client_of

# ruff: noqa: F811

CONTEXT = ("--context", '{"shop": "acme"}')


@pytest.fixture(autouse=True)
def _desk(project, model):
    shutil.copy(handoff_app.__file__, project / "desk.py")
    model.script = [call("open_ticket", order="7"), call("transfer_to_billing"), call("refund"), "Done."]


@pytest.mark.long
@pytest.mark.parametrize("point", ["open_ticket", "the model of billing", "the instructions of billing", "refund"])
def test_a_killed_run_goes_on_with_its_agent_its_context_and_its_tenants_key(
    point, store, project, model, cli, runtime
):
    app = ("--app", "desk:triage", "--store", str(store))
    command = [*BACKSTAY, "run", "Refund 7", "--run-id", "r", *CONTEXT, *app]
    killed = subprocess.run(command, env={**os.environ, "KILL_AT": point}, stdin=subprocess.DEVNULL)
    assert killed.returncode == -signal.SIGKILL
    run = cli("resume", "r", "--json", *app).json
    assert (run["output"], run["last_agent"], run["context"]) == ("Done.", "billing", {"shop": "acme", "order": "7"})
    assert (project / "done").read_text().splitlines() == ["opened", "refunded 7"]
    assert [each["messages"][0]["content"] for each in model.requests] == ["Sort."] * 2 + ["Settle order 7."] * 2
    assert set(model.keys) == {"Bearer tenant-key-of-acme"}
    assert "tenant-key" not in runtime(drive="none").export(run["thread"], exact=True)


def test_the_commands_show_a_handoff_and_can_restart(cli, model):
    app = ("--app", "desk:triage")
    done = cli("run", "Refund 7", "--thread", "t", *CONTEXT, *app)
    assert (done.out, "triage handed over to billing" in done.err) == ("Done.\n", True)
    assert "triage to billing" in cli("show", *app).out and "triage → billing" in cli("runs", *app).out
    agents = [cli("run", "More", "--thread", "t", "--json", *CONTEXT, *app, *more).json for more in ([], ["--restart"])]
    assert [each["last_agent"] for each in agents] == ["billing", "triage"]
    assert "A function chooses" in cli("run", "Go", "--price", "1,2", *CONTEXT, *app).err
    assert "A function chooses the model of agent billing" in cli("doctor", *app).out


async def test_the_server_names_the_agent_and_gives_the_context(tmp_path):
    async with AsyncRuntime(tmp_path / "agents.db", agents=[handoff_app.triage]) as rt:
        app = create_app(rt, authenticate=lambda _: Caller("ann", ["member"]), context=lambda *_: {"shop": "acme"})
        async with client_of(app) as ann:
            run = await ann.run("Refund 7", "triage", thread="t")
            assert (run["last_agent"], run["context"]["order"]) == ("billing", "7")
            assert [each["agent"] for each in await ann.items("/threads")] == ["billing"]
            assert '"agent":"billing","by":"triage"' in (await ann.get(f"/runs/{run['id']}/events")).text
            assert (await ann.run("More", "triage", thread="t", restart=True))["last_agent"] == "triage"


@pytest.mark.long
async def test_the_mcp_server_names_the_agent_and_can_restart():
    words = [*BACKSTAY[1:], "mcp", "--app", "desk:triage", *CONTEXT]
    async with Client(StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ))) as client:
        first = (await client.call_tool("triage", {"prompt": "Refund 7"})).structured_content
        again = await client.call_tool("triage", {"prompt": "More", "thread": first["thread"], "restart": True})
    assert (first["output"], first["agent"]) == ("Done.", "billing")
    assert (again.structured_content["status"], "agent" in again.structured_content) == ("completed", False)
