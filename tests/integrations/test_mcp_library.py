"""Resources as mentions, prompts, and the old SSE transport."""

import json

import pytest
from mcp.server.mcpserver import MCPServer
from prompt_toolkit.document import Document as Line
from starlette.responses import Response

from backstay import Agent, InvalidInput, NotFound, Rule, Rules, Runtime, ToolError
from backstay.cli.config import mcp_servers
from backstay.cli.terminal_agent.completion import ChatCompleter
from backstay.cli.terminal_agent.server_menu import ServerMenu
from backstay.integrations.mcp import McpServer, McpService, library
from backstay.testing import ScriptedModel, call
from tests.integrations.mcp_peers import reference
from tests.integrations.test_mcp_client import _in_a_folder, agent_of, rt, used  # noqa: F401
from tests.integrations.test_mcp_questions import serving

# ruff: noqa: F811
FEATURES = "@s:demo://resource/static/document/features.md"


def mentioning(server):
    return Agent("a", model=ScriptedModel(["done"]), tools=[server], mentions=[server.mention_resources])


def attached(agent):
    return [part.text for part in agent.model.requests[-1].messages[0].parts[1:]]


def test_a_mention_brings_a_resource_if_the_policy_allows(store):
    agent = mentioning(McpServer("s", command=reference("everything")))
    policy = Rules(Rule("deny", tool="s__read_resource", args={"uri": "*/startup.md"}))
    with Runtime(store, policy=policy) as rt:
        rt.run(agent, f"See {FEATURES}, @s:demo://resource/dynamic/blob/2, @s:demo://gone and @t:demo://other.")
        features, blob, gone = attached(agent)
        assert (
            features.startswith("# ")
            and "Features" in features
            and blob.startswith("Resource 2")
            and gone.startswith("[Not shown")
        )
        rt.run(agent, FEATURES.replace("features", "startup"))
        assert attached(agent)[0].startswith("[Not shown")


def test_prompts_and_resources_in_the_library_and_the_chat(rt, monkeypatch):
    server, service = McpServer("s", command=reference("everything")), rt.service(McpService)
    assert service.prompt(server, "args-prompt", {"city": "Oslo"}).text == "What's weather in Oslo?"
    (document,) = service.prompt(server, "resource-prompt", {"resourceType": "Text", "resourceId": "1"}).attachments
    assert document.text.startswith("Resource 1")
    with pytest.raises(InvalidInput, match="needs city"):
        service.prompt(server, "args-prompt")
    with pytest.raises(NotFound, match="args-prompt"):
        service.prompt(server, "arg-prompt")

    menu = ServerMenu(rt, mentioning(server), None)

    def completions(typed):
        return [each.text for each in ChatCompleter([], [], None, menu).get_completions(Line(typed), None)]

    assert completions("see @") == ["s:"] and completions("see @s:FEAT") == [FEATURES[1:]]
    assert "s:demo://resource/dynamic/text/" in completions("@s:") and completions("/s:ar") == ["/s:args-prompt"]
    for words in ('"New York" the state', "state='the state' New York"):
        assert menu.filled_prompt("/s:args-prompt", words).text == "What's weather in New York, the state?"
    assert any(line.startswith("/s:args-prompt CITY [STATE]") for line in menu.help())
    monkeypatch.setattr(library, "MAX_LISTED", 2)
    with pytest.raises(ToolError, match="more than 2 resources"):
        service.resources(server)


def test_the_old_sse_transport_serves_calls_and_outlives_one_that_is_turned_away(rt, tmp_path):
    old = MCPServer("old")
    old.add_tool(lambda: "pong", name="ping")
    app, refusals = old.sse_app(sse_path="/events"), [429, 500]

    async def guarded(scope, receive, send):
        if scope.get("method") != "POST":
            return await app(scope, receive, send)
        message = await receive()

        async def again():
            return message

        is_refused = refusals and b"tools/call" in message["body"]
        return await (Response(status_code=refusals.pop(0)) if is_refused else app)(scope, again, send)

    with serving(guarded) as origin:
        assert "try the transport 'sse'" in rt.run(agent_of(McpServer("s", url=f"{origin}/events")), "go").message
        server = McpServer("s", url=f"{origin}/events", transport="sse", effects={"ping": "idempotent"})
        outcomes = [each.outcome for each in used(rt, server, *[call("s__ping")] * 3)]
        assert outcomes == ["not_started", "interrupted", "ok"]
        mcp_servers.user_file().parent.mkdir(parents=True, exist_ok=True)
        entry = {"type": "sse", "url": f"{origin}/events", "autoApprove": ["ping"]}
        mcp_servers.user_file().with_name("mcp.json").write_text(json.dumps({"s": entry}))
        assert used(rt, *mcp_servers.toolsets(tmp_path), call("s__ping"))[0].text == "pong"
        rt.close()
