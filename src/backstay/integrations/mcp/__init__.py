"""The Model Context Protocol: a server's tools for an agent (`McpServer`), and agents as tools (`server_for`)."""

try:
    import mcp as _  # noqa: F401
except ImportError as error:
    raise ImportError("MCP needs more packages: pip install 'backstay[mcp]'.") from error

from typing import TYPE_CHECKING

from backstay.core.lazy import lazy_exports
from backstay.integrations.mcp.library import FilledPrompt, McpPrompt, McpResource
from backstay.integrations.mcp.oauth import OAuth
from backstay.integrations.mcp.service import McpService
from backstay.integrations.mcp.toolset import McpServer

if TYPE_CHECKING:
    from backstay.integrations.mcp.server import server_for
else:
    __getattr__ = lazy_exports(__name__, {"server_for": ".server"})

__all__ = ["FilledPrompt", "McpPrompt", "McpResource", "McpServer", "McpService", "OAuth", "server_for"]
