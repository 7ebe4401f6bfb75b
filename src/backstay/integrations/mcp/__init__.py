"""The Model Context Protocol: a server's tools for an agent (`McpServer`), and agents as tools (`serving`)."""

try:
    import mcp as _  # noqa: F401
except ImportError as error:
    raise ImportError(
        "MCP needs the package `mcp`. Run `pip install '.[mcp]'` in a clone of Backstay, "
        "or `pip install 'backstay[mcp] @ git+URL'` with the URL of its repository."
    ) from error

from backstay.integrations.mcp.toolset import McpServer

__all__ = ["McpServer"]
