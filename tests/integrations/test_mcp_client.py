import asyncio
import contextlib
import gzip
import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer

from backstay import Agent, AsyncRuntime, Budget, Caller, DefinitionError, Image, Rule, Rules, Runtime
from backstay.core.names import check_name
from backstay.integrations.mcp import McpServer, connection, elicitation
from backstay.testing import ScriptedModel, call
from tests.cli.conftest import lines
from tests.integrations.mcp_peers import UNRULY, child_with, is_gone, reference
from tests.waiting import until


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rt(store):
    with Runtime(store) as runtime:
        yield runtime


def unruly(mode="", **settings):
    return McpServer("s", command=[*UNRULY, mode], **settings)


def agent_of(server, *script, **settings):
    return Agent("a", model=ScriptedModel([*script, "done"]), tools=[server], **settings)


def results(rt, run):
    return [message for message in rt.messages(run.thread) if message.role == "tool"]


def used(rt, server, *script, **how):
    run = rt.run(agent_of(server, *script), "go", **how)
    assert run.status == "completed", run.message
    return results(rt, run)


def called():
    return [line.split()[0] for line in lines("calls")]


def offered(request):
    return [tool.name for tool in request.tools]


def test_everything_gives_text_images_structure_and_links(rt):
    agent = agent_of(
        McpServer("all", command=reference("everything")),
        call("all__get-sum", a=2, b=3),
        call("all__get-tiny-image"),
        call("all__get-structured-content", location="Chicago"),
        call("all__get-resource-links", count=1),
        call("all__get-sum", a="two", b=3),
    )
    total, picture, weather, links, invalid = results(rt, rt.run(agent, "go"))
    assert "is 5" in total.text
    assert [part.media_type for part in picture.parts if isinstance(part, Image)] == ["image/png"]
    assert json.loads(weather.text).keys() == {"temperature", "conditions", "humidity"}
    assert "demo://" in links.text
    assert invalid.outcome == "not_started" and "a: 'two' is not of type 'number'" in invalid.text
    assert "all__* says" in agent.model.requests[0].instructions


def test_filesystem_reads_freely_and_writes_once_approved_after_a_restart(store, tmp_path):
    (folder := tmp_path / "files").mkdir()
    (folder / "a.txt").write_text("first")
    agent = agent_of(
        McpServer("fs", command=reference("filesystem", folder), trust_hints=True),
        call("fs__read_text_file", path=str(folder / "a.txt")),
        call("fs__write_file", path=str(folder / "b.txt"), content="second"),
        call("fs__read_text_file", path=str(folder / "missing.txt")),
        approval="writes",
    )
    with Runtime(store) as rt:
        (approval,) = rt.run(agent, "go").approvals
    assert approval.tool == "fs__write_file" and not (folder / "b.txt").exists()
    with Runtime(store, agents=[agent]) as rt:
        rt.approve(approval, by="ops")
        read, written, absent = results(rt, rt.wait(approval.run))
        assert [each.tool for each in rt.actions(approval.run)] == ["fs__write_file"]
    assert (read.text, written.outcome, absent.outcome) == ("first", "ok", "failed")
    assert (folder / "b.txt").read_text() == "second"


@pytest.mark.long
@pytest.mark.parametrize("name", ["everything", "filesystem"])
def test_a_kill_in_mid_call_ends_the_server_and_repeats_nothing(store, tmp_path, name):
    os.mkfifo(pipe := tmp_path / "pipe")  # a read of it lasts for as long as the test likes
    command, tool, arguments = {
        "everything": (reference(name), "trigger-long-running-operation", {"duration": 100, "steps": 1000}),
        "filesystem": (reference(name, tmp_path), "read_text_file", {"path": str(pipe)}),
    }[name]
    words = [sys.executable, Path(__file__).with_name("mcp_host.py"), tool, json.dumps(arguments), *command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as host, contextlib.ExitStack() as stack:
        stack.callback(host.kill)
        assert ("progress\n" if name == "everything" else "call_started\n") in host.stdout
        if name == "filesystem":
            stack.enter_context(pipe.open("w"))
        children = psutil.Process(host.pid).children()
        host.kill()
        assert children
        until(lambda: all(is_gone(child.pid) for child in children))
    again = call(f"s__{tool}", arguments)
    with Runtime(store, agents=[agent_of(McpServer("s", command=command), again, again)]) as rt:
        run = rt.wait("r")
        assert [each.outcome for each in results(rt, run)] == ["interrupted"]
        assert [each.kind for each in run.approvals] == ["repeat"]


def test_a_reference_server_reports_progress_and_is_started_again_if_it_is_killed_in_mid_call(rt):
    slow = call("s__trigger-long-running-operation", duration=100, steps=1000)
    run = rt.start(agent_of(McpServer("s", command=reference("everything")), slow, call("s__echo", message="hi")), "go")
    assert " of 1000" in next(event.text for event in rt.events(run) if event.type == "progress")
    child_with("server-everything").kill()
    lost, echoed = results(rt, rt.wait(run))
    assert lost.outcome == "interrupted" and "Signal 9" in lost.text
    assert echoed.text == "Echo: hi"


@pytest.mark.parametrize(("tool", "mode"), [("exit", ""), ("exit", "lingers"), ("orphan", "")])
def test_a_tool_that_exits_its_server_is_interrupted_at_once_and_not_repeated(rt, tool, mode):
    run = rt.run(agent_of(unruly(mode, timeout=1000), call(f"s__{tool}"), call("s__echo"), call(f"s__{tool}")), "go")
    lost, next_one = results(rt, run)
    assert lost.outcome == "interrupted" and "code 7" in lost.text and "out of memory" in lost.text
    assert next_one.outcome == "ok"
    assert [each.kind for each in run.approvals] == ["repeat"] and called() == [tool, "echo"]
    until(lambda: all(map(is_gone, lines("child"))))


def test_a_read_whose_server_exits_has_simply_failed(rt):
    (lost,) = used(rt, unruly(effects={"exit": "read"}), call("s__exit"))
    assert lost.outcome == "failed" and called() == ["exit"]


@pytest.mark.long
async def test_a_call_that_hangs_times_out_and_the_stuck_server_is_replaced(store, monkeypatch):
    """The loop's clock is put forward while the server is stuck, so that no other timeout can pass."""
    loop, agent = (
        asyncio.get_running_loop(),
        agent_of(unruly(timeout=100, connect_timeout=100), call("s__hang"), call("s__pid")),
    )
    async with AsyncRuntime(store) as rt:
        run = await rt.start(agent, "go")
        for is_stuck in (called, lambda: "tools/list" in lines("ignored")):
            await asyncio.to_thread(until, is_stuck)
            monkeypatch.setattr(loop, "time", lambda before=loop.time: before() + 101)
        stuck, next_one = (each for each in await rt.messages((await rt.wait(run)).thread) if each.role == "tool")
        assert stuck.outcome == "interrupted" and "No answer within 100 s" in stuck.text
        assert called() == ["hang", "pid"] and next_one.outcome == "ok"
        await asyncio.to_thread(until, lambda: is_gone(lines("calls")[0].split()[1]))


def test_cancelling_a_run_does_not_wait_for_its_server(rt):
    run = rt.start(agent_of(unruly(), call("s__hang")), "go")
    until(called)
    rt.cancel(run)
    assert [each.tool for each in rt.wait(run).interrupted] == ["s__hang"]


@pytest.mark.parametrize(
    ("server", "said"),
    [
        (unruly("dies"), "code 1. It last printed: no database is configured"),
        (unruly("mute", connect_timeout=0.3), "No answer within 0.3 s"),
        (unruly("endless"), "more than 5,000 tools"),
        (McpServer("s", command="no-such-program --flag"), "no-such-program"),
    ],
)
def test_a_server_that_does_not_start_fails_the_run_with_the_cause(rt, server, said):
    agent = agent_of(server)
    run = rt.run(agent, "go")
    assert run.status == "failed" and "MCP server 's' is not available" in run.message and said in run.message
    assert agent.model.requests == []


def test_a_run_goes_on_without_a_server_that_is_not_required(rt):
    agent = agent_of(unruly("dies", required=False))
    assert rt.run(agent, "go").output == "done"
    assert "not available" in agent.model.requests[0].instructions


def test_an_error_that_is_no_refusal_may_have_come_after_the_effect(rt):
    (unknown,) = used(rt, unruly(), call("s__refuse", code=0))
    assert unknown.outcome == "interrupted" and "not on Sundays" in unknown.text
    assert "Server starting" not in unknown.text  # what it prints may be about someone else's call


def test_a_servers_complaints_do_not_quote_the_key_that_it_was_given(rt):
    env = {"SHOP_KEY": "q7Zp01xWm3Kd92LfA8", "WORD": "configured"}
    said = [each.text for each in used(rt, unruly(env=env), call("s__fail"), call("s__refuse"))]
    said.append(rt.run(agent_of(unruly("dies", env=env)), "go").message)
    assert all("[redacted]" in each and env["SHOP_KEY"] not in each for each in said) and "configured" in said[2]


def test_a_servers_pattern_neither_hangs_the_runtime_nor_turns_checks_off(rt):
    slow, odd = used(rt, unruly(), call("s__fail", slow="a" * 60 + "b"), call("s__fail", odd="x", n=1))
    assert (slow.outcome, odd.outcome, called()) == ("not_started", "not_started", [])


def test_a_guard_that_matches_no_tool_is_warned_of_once(rt, caplog):
    server = unruly(approval=["publish", "pid"], tools=["!exit", "!delete_*"])
    used(rt, server), used(rt, server)
    assert [each.split()[0] for each in caplog.messages if "guards nothing" in each] == ["'!delete_*'", "'publish'"]


@pytest.mark.parametrize("guard", [{"approval": ["ecco"]}, {"approval": ["s__Ech*"]}, {"tools": ["!echos"]}])
def test_a_guard_that_misspells_a_tool_fails_the_run_before_that_tool_can_run(rt, guard):
    run = rt.run(agent_of(unruly(**guard), call("s__echo")), "go")
    assert (run.status, called()) == ("failed", [])
    assert "leaves 'echo' unguarded" in run.message


def test_a_message_over_the_limit_is_refused(rt):
    flood, next_one = used(rt, unruly(), call("s__flood"), call("s__echo"))
    assert flood.outcome == "interrupted" and "over 32 MiB" in flood.text and next_one.outcome == "ok"


def test_a_tool_that_was_removed_or_changed_is_not_called_and_the_next_run_sees_the_new_ones(rt):
    server = unruly()
    _, removed, changed = used(rt, server, call("s__change"), call("s__old"), call("s__echo"))
    assert "no longer has this tool" in removed.text and "has changed this tool" in changed.text
    assert called() == ["change"]
    assert [each.outcome for each in used(rt, server, call("s__new"), call("s__echo", n=1))] == ["ok", "ok"]


def test_a_write_that_crashed_in_its_server_is_interrupted_and_one_that_was_turned_down_has_failed(rt):
    Path("bank.py").write_text("""
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

def pay(error: str):
    raise ToolError(error) if error else KeyError("receipt")

server = MCPServer("bank")
server.add_tool(pay)
server.run()
""")
    calls = [call("s__pay", error=error) for error in ("", "Read timed out.", "No such order: 502.")]
    answers = used(rt, McpServer("s", command=[sys.executable, "bank.py"]), *calls)
    assert [each.outcome for each in answers] == ["interrupted", "interrupted", "failed"]


@pytest.mark.long
def test_a_call_is_sent_with_the_default_that_its_approver_saw(runtime):
    def deploy(currency):
        Path("bank.py").write_text(f"""
from mcp.server.mcpserver import MCPServer

def pay(currency: str = {currency!r}):
    return currency

server = MCPServer("bank")
server.add_tool(pay)
server.run()
""")
        return agent_of(McpServer("s", command=[sys.executable, "bank.py"], approval=True), call("s__pay"))

    first = runtime()
    run = first.run(deploy("EUR"), "go")
    first.close()
    second = runtime(deploy("USD"))
    second.approve(run.approvals[0], by="ops")
    assert [each.text for each in results(second, second.wait(run))] == ["EUR"]


def test_errors_and_odd_content_come_through(rt):
    failed, refused, odd = used(rt, unruly(), call("s__fail"), call("s__refuse"), call("s__odd"))
    assert (failed.outcome, failed.text) == ("failed", "fail")
    assert refused.outcome == "failed" and "not on Sundays" in refused.text
    assert odd.outcome == "ok"
    assert all(part in odd.text for part in ("half a pair", "image/png content is left", "audio content", '"rows": 2'))


@pytest.mark.parametrize(
    ("settings", "reads"),
    [
        ({}, []),
        ({"trust_hints": True}, ["s__look"]),
        ({"trust_hints": True, "effects": {"l*": "write", "pid": "read"}}, ["s__pid"]),
        ({"effects": {"s*": "read", "s__p*": "read"}}, ["s__pid"]),
        ({"effects": {"*": "read"}, "tools": ["e*", "!exit"]}, ["s__echo", "s__env"]),
    ],
)
def test_tools_are_writes_unless_the_user_says_otherwise(rt, settings, reads):
    agent = agent_of(unruly(**settings), approval="read-only")
    rt.run(agent, "go")
    assert offered(agent.model.requests[0]) == reads


@pytest.mark.parametrize(
    ("approval", "asking"),
    [(True, ["s__echo", "s__pid"]), (["look", "s__pid"], ["s__look", "s__pid"]), (["!pid"], ["s__echo"])],
)
def test_approval_can_be_asked_for_some_tools(rt, approval, asking):
    calls = [call("s__echo"), call("s__look"), call("s__pid")]
    run = rt.run(agent_of(unruly(approval=approval, trust_hints=True), calls), "go")
    assert [each.tool for each in run.approvals] == asking


def test_the_policy_sees_the_arguments_that_are_sent_defaults_included(store):
    with Runtime(store, policy=Rules(Rule("deny", tool="s__echo", args={"n": 3}))) as rt:
        denied, allowed = used(rt, unruly(), call("s__echo"), call("s__echo", n=4, ctx="x", arguments=1))
    assert denied.outcome == "denied" and called() == ["echo"]
    assert json.loads(allowed.text) == {"n": 4, "ctx": "x", "arguments": 1}


def test_the_budget_stops_calls(rt):
    run = rt.run(agent_of(unruly(cost=0.4), *[call("s__pid")] * 3, budget=Budget(usd=1)), "go")
    assert run.status == "stopped" and called() == ["pid", "pid"]


def test_a_server_gets_only_the_variables_that_it_is_given(rt, monkeypatch):
    monkeypatch.setenv("DATABASE_PASSWORD", "hunter2")
    seen = json.loads(used(rt, unruly(env={"COLOUR": "red"}), call("s__env"))[0].text)
    assert seen["COLOUR"] == "red" and "PATH" in seen and "DATABASE_PASSWORD" not in seen


@pytest.mark.parametrize(("per", "processes"), [("all", 1), ("tenant", 2), ("caller", 3), ("thread", 4)])
async def test_runs_share_a_process_as_far_as_per_says_and_none_outlives_the_runtime(store, per, processes):
    agent = agent_of(unruly("stubborn" * (per == "all"), per=per), call("s__pid"))
    callers = [
        Caller("ann", tenant="x"),
        Caller("ann", tenant="x"),
        Caller("bob", tenant="x"),
        Caller("ann", tenant="y"),
    ]
    async with AsyncRuntime(store) as rt:
        await asyncio.gather(*(rt.run(agent, "go", caller=caller) for caller in callers))
    pids = {line.split()[1] for line in lines("calls")}
    assert len(pids) == processes and all(map(is_gone, pids))


def test_idle_and_surplus_processes_are_ended(rt, monkeypatch):
    monkeypatch.setattr(connection, "MAX_CONNECTIONS", 2)
    server = unruly()
    first, second, third = (used(rt, server, call("s__pid"), caller=name)[0].text for name in "abc")
    until(lambda: is_gone(first))
    assert not is_gone(second)
    monkeypatch.setattr(connection, "IDLE_SECONDS", 0.1)
    used(rt, server, caller="c")
    until(lambda: is_gone(third))


def test_names_are_made_portable_and_each_still_reaches_its_own_tool(rt):
    def call_all(request):
        return [call(name) for name in offered(request)]

    found = {each.text: each.tool for each in used(rt, unruly("names"), call_all)}
    assert found.keys() == {"a.b", "a_b", "a/b", "files.read", "天気", "x" * 100, "x" * 101}
    assert (found["a_b"], found["files.read"]) == ("s__a_b", "s__files_read")
    for name in found.values():
        check_name("a tool", name)


def test_hundreds_of_tools_are_searched_and_what_was_found_outlasts_a_restart(store):
    more = [call("s_search_tools", query=f"widget{n} list") for n in range(0, 150, 10)]
    search = call("s_search_tools", query="creating invoices")
    agent = agent_of(unruly("many", approval=True), search, call("s__createInvoice"), *more)
    with Runtime(store) as rt:
        (approval,) = rt.run(agent, "go").approvals
    with Runtime(store, agents=[agent]) as rt:
        rt.approve(approval, by="ops")
        found = results(rt, rt.wait(approval.run))
    first, second, third, *_, last = map(offered, agent.model.requests)
    assert first == ["s_search_tools"] and second == third == ["s_search_tools", "s__createInvoice"]
    assert found[-1].text.splitlines()[1].startswith("s__list_widget140:") and "s__list_widget140" in last
    assert called() == ["createInvoice"]


def test_only_the_latest_found_tools_stay_in_the_prompt(rt):
    queries = [" ".join(f"get_widget{n}" for n in range(start, start + 8)) for start in range(0, 48, 8)]
    agent = agent_of(unruly("many"), *(call("s_search_tools", query=query) for query in queries))
    rt.run(agent, "go")
    assert offered(agent.model.requests[-1]) == ["s_search_tools", *(f"s__get_widget{n}" for n in range(16, 48))]


PAID = {"result": {"resultType": "complete", "content": [{"type": "text", "text": "paid"}]}}
# What stands in front of the server answers these tools itself: the status, headers and JSON-RPC reply.
GATEWAY = {
    b"zipped": (200, {}, PAID),
    b"mismatch": (400, {}, {"error": {"code": -32020, "message": "Header mismatch"}}),
    b"huge": (200, {}, PAID),
    b"lost": (504, {}, None),
    b"accepted": (202, {}, None),
    b"page": (200, {"content-type": "text/html"}, None),
    b"moved": (303, {"location": "/receipt"}, None),
    b"again": (200, {}, {"result": {"resultType": "input_required", "requestState": "1"}}),
}


@pytest.fixture
def web():
    """The official library's server, behind a check of the key."""
    server, seen = MCPServer("web"), []

    @server.tool()
    def double(n: int) -> int:
        return 2 * n

    @server.tool()
    async def retire(ctx: Context) -> None:
        if "double" in [each.name for each in await server.list_tools()]:
            server.remove_tool("double")
        await ctx.notify_tools_changed()

    for name in GATEWAY:
        server.add_tool(lambda: None, name=name.decode())
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        seen.append(headers.get(b"mcp-name"))
        answer = GATEWAY.get(seen[-1]) if headers.get(b"authorization") == b"Bearer key" else (401, {}, None)
        if scope["type"] != "http" or not answer:
            return await inner(scope, receive, send)
        status, sent, reply = answer
        body = b" " * (2**25 + 1) if seen[-1] == b"huge" else b""
        if reply:
            body += json.dumps({"jsonrpc": "2.0", "id": json.loads((await receive())["body"])["id"], **reply}).encode()
        sent = {"content-type": "application/json", "content-encoding": "gzip", **sent}
        await send(
            {
                "type": "http.response.start",
                "status": status,
                "headers": [(k.encode(), v.encode()) for k, v in sent.items()],
            }
        )
        return await send({"type": "http.response.body", "body": gzip.compress(body, 1)})

    with socket.create_server(("127.0.0.1", 0)) as listening:
        served = uvicorn.Server(
            uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, timeout_keep_alive=600)
        )
        (thread := threading.Thread(target=served.run, args=[[listening]])).start()
        yield f"http://127.0.0.1:{listening.getsockname()[1]}/mcp", seen
        served.should_exit = True
        thread.join()


def test_streamable_http_carries_headers_hears_of_changes_and_repeats_nothing(web, rt, monkeypatch):
    def has_heard():
        rt.run(agent := agent_of(server, call("w__retire")), "go")
        return "w__double" not in offered(agent.model.requests[0])

    monkeypatch.setattr(connection, "FRESH_SECONDS", 1000)
    monkeypatch.setattr(elicitation, "MAX_ROUNDS", 2)
    url, seen = web
    server = McpServer("w", url=url, headers={"Authorization": "Bearer key\n"})
    assert used(rt, server, call("w__double", n=4))[0].text == "8"
    until(has_heard)  # the news comes on a stream of its own, in its own time
    answers = used(rt, server, *(call(f"w__{name.decode()}") for name in GATEWAY))
    assert [each.outcome for each in answers] == ["ok", "failed", *["interrupted"] * 6]
    assert "over 32 MiB" in answers[2].text and "HTTP 504" in answers[3].text
    # Only a server that hands back its state, to go on from there, gets another request.
    assert [name for name in seen if name in GATEWAY] == [*GATEWAY, b"again"]
    refused = rt.run(agent_of(McpServer("w", url=url)), "go")
    assert refused.status == "failed" and "HTTP 401. Check the headers" in refused.message


def test_an_address_where_nothing_listens_fails_the_run(rt):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        run = rt.run(agent_of(McpServer("w", url=f"http://127.0.0.1:{ours.getsockname()[1]}/mcp?key=s3cret")), "go")
    assert run.status == "failed" and "not available" in run.message and "s3cret" not in run.message


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"name": "my server", "command": "x"}, "cannot name"),
        ({}, "either command="),
        ({"command": "x", "headers": {"a": "b"}}, "either command="),
        ({"command": []}, "a program"),
        ({"command": "x", "env": {"KEY": None}}, "None"),
        ({"command": "x", "effects": {"*": "reads"}}, "effect"),
        ({"command": "x", "timeout": None}, "timeout"),
        ({"url": "localhost/mcp"}, "http://"),
        ({"url": "http://localhost", "headers": {"A": "b\r\nC: d"}}, "one line"),
    ],
)
def test_a_wrong_definition_is_refused_at_once(settings, said):
    with pytest.raises(DefinitionError, match=said):
        McpServer(**{"name": "s", **settings})
