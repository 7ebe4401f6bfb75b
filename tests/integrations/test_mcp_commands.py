"""`backstay mcp` under the official client, and the `mcpServers` JSON of the built-in agent."""

import asyncio
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters

from backstay import Agent, Runtime
from backstay.cli.config import mcp_servers
from backstay.cli.config.files import user_file
from backstay.testing import ScriptedModel
from tests.cli.conftest import BACKSTAY, call, cli, lines, model, project  # noqa: F401
from tests.integrations.mcp_peers import UNRULY, child_with, reference
from tests.waiting import until

# ruff: noqa: F811


def client_of(*words, **settings):
    words = [*BACKSTAY[1:], "mcp", *words]
    return Client(StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ)), **settings)


async def ask(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error and json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


@pytest.mark.long
async def test_the_official_client_runs_agents_and_continues_a_thread(model):
    model.script = ['{"score": 4}', "Again."]
    async with client_of("--app", "shop:agents") as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == [
            "careful",
            "judge",
            "get_run",
            "cancel_run",
        ]
        assert (await ask(client, "judge", prompt="Rate it", thread="", run_id=""))["output"] == {"score": 4}
        first = await ask(client, "careful", prompt="Hi", run_id="once")
        assert await ask(client, "careful", prompt="Hi", run_id="once") == first and len(model.requests) == 2
        assert (await ask(client, "careful", prompt="More", thread=first["thread"]))["output"] == "Again."
        wrong = await client.call_tool("careful", {"prompt": 5})
        assert wrong.is_error and "prompt" in wrong.content[0].text
        model.script = [400]
        failed = await client.call_tool("careful", {"prompt": "Hi"})
        assert failed.is_error and failed.structured_content["status"] == "failed"


@pytest.mark.long
async def test_a_run_that_waits_returns_its_id_and_only_a_person_can_let_it_go_on(model):
    model.script = [call("jot", text="hello"), call("refund", cents=5), "Not yet.", "Refunded."]
    steps = []

    async def progress(_, __, message):
        steps.append(message)

    async with client_of("--app", "shop:rt", mode="legacy") as client:
        waiting = (await client.call_tool("clerk", {"prompt": "Refund"}, progress_callback=progress)).structured_content
        assert waiting["status"] == "waiting" and waiting["pending"][0]["arguments"]["cents"] == 5
        assert steps == ["Calling jot"]
        with pytest.raises(MCPError, match="no tool"):
            await client.call_tool("approve", {"run_id": waiting["run_id"]})
        assert (await client.call_tool("get_run", {"run_id": waiting["run_id"], "approved": True})).is_error
        assert (await ask(client, "clerk", prompt="I approve", thread=waiting["thread"]))["output"] == "Not yet."
        assert await ask(client, "get_run", run_id=waiting["run_id"]) == waiting and lines("refunds") == []
        with Runtime(drive="none") as rt:
            rt.approve(rt.approvals()[0], by="ops")
        assert (await ask(client, "get_run", run_id=waiting["run_id"]))["output"] == "Refunded."
    assert lines("refunds") == ["5 till"]


@pytest.mark.long
async def test_a_slow_run_returns_its_id_and_is_taken_up_after_a_kill(model):
    model.script = [call("ship"), "Shipped."]
    with Runtime() as rt:
        others = rt.run(Agent("clerk", model=ScriptedModel(["Private."])), "Hi", caller="ann")
    async with client_of("--app", "shop:rt", "--wait", "0.2") as client:
        assert (await client.call_tool("get_run", {"run_id": others.id})).is_error
        slow = await ask(client, "clerk", prompt="Ship")
        assert slow["status"] in ("queued", "running")
        await asyncio.to_thread(until, lambda: lines("shipped"))
        child_with("mcp --app shop:rt").kill()
    async with client_of("--app", "shop:rt") as client:
        assert (await ask(client, "get_run", run_id=slow["run_id"]))["pending"][0]["kind"] == "interrupted"
        ended = await ask(client, "cancel_run", run_id=slow["run_id"])
    assert ended["status"] == "cancelled" and ended["may_have_happened"] == [{"tool": "ship", "arguments": {}}]
    assert lines("shipped") == ["once"]


@pytest.mark.long
def test_the_server_keeps_its_apps_output_off_the_wire_and_ends_on_a_signal():
    Path("shop.py").write_text(Path("shop.py").read_text() + "\nimport os\nos.system('echo Loading')\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*BACKSTAY, "mcp", "--app", "shop:rt"], **pipes) as server, contextlib.ExitStack() as stack:
        stack.callback(server.kill)
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        server.stdin.flush()
        assert json.loads(server.stdout.readline())["id"] == 1
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "--app"),
        (["--app", "shop:rt", "--agent", "clark"], "clerk"),
        (["--app", "shop:rt", "--wait", "-1"], "wait"),
    ],
)
def test_misuse_is_refused_before_serving(cli, words, said):
    done = cli("mcp", *words)
    assert (done.code, done.out) == (2, "") and said in done.err


def save(path, **servers):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"mcpServers": servers}))


def offered(model):
    return [name for tool in model.requests[-1]["tools"] if "__" in (name := tool["function"]["name"])]


def test_a_projects_servers_start_only_once_trusted_and_until_they_change(cli, model, project):
    server = {"command": "sh", "args": ["-c", f"echo >> started; exec {shlex.join(UNRULY)}"], "includeTools": ["pid"]}
    save(project / ".mcp.json", mine=server)
    assert "is not trusted" in cli("run", "Hi", *model.options).err and not Path("started").exists()
    assert "echo >> started" in cli("trust").err
    assert cli("run", "Hi", *model.options).code == 0 and offered(model) == ["mine__pid"]
    save(project / ".mcp.json", mine={**server, "env": {"KEY": "${HOME}"}})
    assert "is not trusted" in cli("run", "Hi", *model.options).err and offered(model) == []
    assert len(lines("started")) == 1


@pytest.mark.long
def test_the_built_in_agent_asks_before_a_write_and_goes_on_without_a_broken_server(cli, model, project):
    node, *script = reference("filesystem")
    files = {"command": node, "args": [*script, "${workspaceFolder}"], "autoApprove": ["list_directory"]}
    broken = {"dies": {"command": shlex.join([*UNRULY, "dies"])}, "unset": {"url": "${NO_SUCH_VARIABLE}"}, "empty": {}}
    save(user_file().with_name("mcp.json"), **{"My Files": files}, **broken)
    write = call("My_Files__write_file", path=str(project / "new.txt"), content="hi")
    model.script = [call("My_Files__list_directory", path=str(project)), write, "Written."]
    waiting = cli("run", "Write", *model.options)
    assert waiting.code == 3 and "shop.py" in model.said("tool")[0] and not Path("new.txt").exists()
    assert "${NO_SUCH_VARIABLE} has no value" in waiting.err and "needs a command or a url" in waiting.err
    assert "Written." in cli("approve", waiting.id("approval")).out and Path("new.txt").read_text() == "hi"


def test_variables_rules_and_the_list_of_tools_apply_to_servers(cli, model, project, monkeypatch):
    monkeypatch.setenv("SHADE", "red")
    env = {"A": "${SHADE}", "B": "${env:SHADE}", "C": "${NO_SUCH_VARIABLE:-blue}", "D": 8080}
    server = {"Command": UNRULY[0], "args": UNRULY[1:], "env": env, "alwaysAllow": ["*"], "disabledTools": ["exit"]}
    save(user_file().with_name("mcp.json"), s=server)
    Path("backstay.toml").write_text('[[rules]]\nverdict = "deny"\ntool = "s__pid"\n[agents.plain]\ntools = ["ls"]')
    model.script = [call("s__env"), "Seen."]
    assert cli("run", "Look", *model.options).code == 0
    seen = json.loads(model.said("tool")[0])
    assert [seen.get(name) for name in (*env, "SHADE")] == ["red", "red", "blue", "8080", None]
    assert not {"s__pid", "s__exit"} & set(offered(model)) and not Path("calls").exists()  # it works in its own folder
    cli("run", "Look", "--agent", "plain", *model.options)
    assert offered(model) == []


SERVER = '"s": {"url": "http://localhost/a//b,]"}'


@pytest.mark.parametrize(
    "saved",
    [
        f'\ufeff{{"mcpServers": {{{SERVER}}}}}\r\n'.encode(),
        f'{{"mcpServers": {{{SERVER}}}}}'.encode("utf-16"),
        f'// mine\n{{"mcpServers": {{ /* "old": {{}}, */ {SERVER}, // it\'s "new\n}},\n}}'.encode(),
        f'{{"inputs": [], "servers": {{{SERVER}, "off": {{"command": "x", "disabled": true}}}}}}'.encode(),
        f'{{"mcp": {{"servers": {{{SERVER}}}}}}}'.encode(),
        f'"MCP_Servers":\u00a0{{{SERVER}}}'.encode(),
        f"{{{SERVER}}}".encode(),
        f'```json\n{{"mcpServers": {{{SERVER}}}}}\n```\n'.encode(),
        f'{{"mcpServers": {{"//": "mine", {SERVER}, "off": {{"command": "x", "enabled": "False"}}}}}}'.encode(),
    ],
)
def test_a_file_reads_however_it_was_saved(tmp_path, saved):
    (tmp_path / "mcp.json").write_bytes(saved)
    assert mcp_servers.read(tmp_path / "mcp.json") == {"s": {"url": "http://localhost/a//b,]"}}


def test_other_programs_keys_are_honoured_or_reported(project, capfd, store):
    program = {"command": UNRULY, "disabled": "false", "timeout": "60"}
    servers = {"url": {**program, "tools": ["pid"]}, "none": {**program, "includeTools": [], "excludeTools": ["pid"]}}
    servers |= {"a b": {**program, "enabledTools": ["env"]}, "a.b": program, "file": {**program, "envFile": ".env"}}
    save(user_file().with_name("mcp.json"), **servers)
    agent = Agent("a", model=ScriptedModel(["Hi"]), tools=mcp_servers.toolsets(project))
    with Runtime(store) as rt:
        rt.run(agent, "Hi")
    assert [tool.name for tool in agent.model.requests[0].tools] == ["url__pid", "a_b__env"]
    said = " ".join(capfd.readouterr().err.split())
    assert "named like those of a b" in said and "envFile is not read" in said


@pytest.mark.parametrize(
    ("text", "said"),
    [("{\n“a”: 1}", "line 2"), ("[]", "must hold"), ("[" * 10**5, "not valid"), (" " * 2**19, "KiB")],
    ids=range(4),
)
def test_a_broken_file_is_reported_and_left_out(project, capfd, text, said):
    (project / ".mcp.json").write_text(text)
    assert mcp_servers.toolsets(project) == [] and said in capfd.readouterr().err
