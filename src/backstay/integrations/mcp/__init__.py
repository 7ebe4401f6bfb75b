"""The Model Context Protocol: a server's tools for an agent (`McpServer`), and agents as tools (`serving`)."""

try:
    import mcp as _  # noqa: F401
except ImportError as error:
    raise ImportError("MCP needs more packages: pip install 'backstay[mcp]'.") from error

from backstay.integrations.mcp.toolset import McpServer

__all__ = ["McpServer"]
