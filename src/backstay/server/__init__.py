"""The HTTP API and the web app, as one ASGI app. It uses only the public API, mostly through `as_caller`."""

try:
    import fastapi as _  # noqa: F401
except ImportError as error:
    raise ImportError("The server needs more packages: pip install 'backstay[server]'.") from error

from backstay.server.app import create_app, stop_streams
from backstay.server.state import Limits

__all__ = ["Limits", "create_app", "stop_streams"]
