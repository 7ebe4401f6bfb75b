"""A stdio MCP server with a child process that would outlive it."""

import os
import subprocess
import sys

from mcp.server.mcpserver import MCPServer

nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], **nowhere)
server = MCPServer("family")
server.add_tool(lambda text: f"{text} {os.getpid()} {child.pid}", name="echo")
server.run()
