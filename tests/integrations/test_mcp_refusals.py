"""An MCP server over HTTP that turns calls away, pages its list in odd ways, or lists an odd tool."""

import pytest
from aiohttp import web

from backstay import Agent, AsyncRuntime
from backstay.integrations.mcp import McpServer
from backstay.testing import ScriptedModel, call

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}


def page(name, cursor=None):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}}], "nextCursor": cursor}


async def use(store, pages, *calls):
    """Run an agent, and return the tools that it was offered and its results. `pay` answers with the status given."""

    async def handle(request):
        if request.method != "POST":
            return web.Response(status=405)
        message = await request.json()
        params = message.get("params") or {}
        if "id" not in message:
            return web.Response(status=202)
        if message["method"] == "tools/call":
            return web.Response(status=params["arguments"]["status"], text="Not now.", headers={"retry-after": "7"})
        result = {"initialize": HELLO, "tools/list": pages.get(params.get("cursor"))}.get(message["method"])
        error = {"code": -32602 if message["method"] == "tools/list" else -32601, "message": "No."}
        return web.json_response(
            {"jsonrpc": "2.0", "id": message["id"]} | ({"result": result} if result else {"error": error})
        )

    offered = []
    runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        server = McpServer("s", url=f"http://127.0.0.1:{runner.addresses[0][1]}/mcp")
        model = ScriptedModel([*calls, lambda request: offered.extend(each.name for each in request.tools) or "done"])
        async with AsyncRuntime(store) as rt:
            run = await rt.run(Agent("a", model=model, tools=[server]), "go")
            assert run.status == "completed", run.message
            return offered, [message for message in await rt.messages(run.thread) if message.role == "tool"]
    finally:
        await runner.cleanup()


async def test_a_call_that_is_turned_away_did_not_start_and_any_other_may_have(store):
    calls = [call("s__pay", status=status) for status in (401, 403, 429, 502)]
    _, results = await use(store, {None: page("pay")}, *calls)
    assert [result.outcome for result in results] == ["not_started", "not_started", "not_started", "interrupted"]
    assert "HTTP 429: Not now" in results[2].text and "in 7 s" in results[2].text


@pytest.mark.parametrize(
    "pages",
    [
        {None: page("a", ""), "": page("b")},
        {None: page("a", "x"), "x": {"tools": [], "nextCursor": "y"}, "y": page("b")},
        {None: page("a", "x"), "x": page("b", ""), "": page("a", "x")},
        {None: page("a", "x"), "x": page("b", "")},
    ],
    ids=["empty cursor", "empty page", "starts again", "refuses its own cursor"],
)
async def test_the_list_is_read_to_its_end(store, pages):
    offered, _ = await use(store, pages)
    assert offered == ["s__a", "s__b"]


@pytest.mark.parametrize(
    "odd",
    [
        {"name": "odd"},
        {"name": "odd", "inputSchema": {}},
        {"name": "odd", "inputSchema": {"type": "array"}},
        {"name": "odd", "inputSchema": {"type": "object", "properties": [], "required": True}},
        {"name": "odd", "inputSchema": {"type": "object", "anyOf": [True]}},
        {"name": "odd", "inputSchema": {"type": "object"}, "outputSchema": {"type": "array"}, "annotations": 1},
        {"name": "odd", "inputSchema": {"properties": {"a": True, "b": "string"}, "required": [1]}, "description": 1},
        {"inputSchema": {"type": "object"}},
    ],
)
async def test_one_odd_tool_does_not_hide_the_others(store, odd):
    offered, _ = await use(store, {None: {"tools": [odd, *page("a")["tools"]]}})
    assert "s__a" in offered
    assert "s__odd" in offered or "name" not in odd or "array" in str(odd["inputSchema"]) or "anyOf" in str(odd)
