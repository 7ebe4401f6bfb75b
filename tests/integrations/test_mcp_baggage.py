"""The host's OpenTelemetry baggage stays out of what an MCP server is sent."""

import sys

from opentelemetry import baggage, context

from backstay import Agent, AsyncRuntime
from backstay.integrations.mcp import McpServer
from backstay.testing import ScriptedModel, call

SERVER = """
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("s")

@server.tool()
def heard(ctx: Context) -> str:
    "Say what came with the call."
    return f"Heard {ctx.request_context.meta}"

server.run()
"""


async def test_a_server_is_not_sent_the_hosts_baggage(store):
    server = McpServer("s", command=[sys.executable, "-c", SERVER])
    agent = Agent("a", model=ScriptedModel([call("s__heard"), "Done."]), tools=[server])
    token = context.attach(baggage.set_baggage("user.email", "ann"))
    try:
        async with AsyncRuntime(store) as rt:
            run = await rt.run(agent, "Go")
            heard = (await rt.messages(run.thread))[2].text
    finally:
        context.detach(token)
    assert "Heard {" in heard and "user.email" not in heard
