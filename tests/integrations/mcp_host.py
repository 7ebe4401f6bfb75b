"""A host that calls one tool of a server and reports each step, for a test to kill: TOOL ARGUMENTS COMMAND..."""

import sys

from backstay import Agent, Runtime
from backstay.integrations.mcp import McpServer
from backstay.testing import ScriptedModel, call

tool, arguments, *command = sys.argv[1:]
agent = Agent("a", model=ScriptedModel([call(f"s__{tool}", arguments)]), tools=[McpServer("s", command=command)])
with Runtime("agents.db") as rt:
    for event in rt.events(rt.start(agent, "go", run_id="r")):
        print(event.type, flush=True)
