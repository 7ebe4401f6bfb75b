"""The HTTP API and the web app, as one ASGI app. A thin layer: every rule is the runtime's, behind `as_caller`."""

try:
    import fastapi as _  # noqa: F401
except ImportError as error:
    raise ImportError("The server needs more packages: pip install 'backstay[server]'.") from error

from backstay.server.app import create_app, stop_streams
from backstay.server.site import Limits

__all__ = ["Limits", "create_app", "stop_streams"]
