"""The web app: static ES modules and CSS that use only the `/v1` API. They hold no data, so they need no token."""

import hashlib
from pathlib import Path

from fastapi import FastAPI, Request, Response

_STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# With Trusted Types and no policy for them, the browser itself refuses to turn any string into HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


def include(app: FastAPI) -> None:
    """Serve the page at `/` and its files under `/static/`. All its URLs are relative, so any mount prefix works."""
    files = {path.relative_to(_STATIC).as_posix(): path for path in _STATIC.rglob("*") if path.suffix in _TYPES}

    async def serve(request: Request) -> Response:
        if (path := files.get(request.path_params.get("name", "index.html"))) is None:
            return Response("There is no such file.", 404, _HEADERS, "text/plain")
        content = path.read_bytes()
        headers = {**_HEADERS, "ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
        if request.headers.get("If-None-Match") == headers["ETag"]:
            return Response(None, 304, headers)
        return Response(content, 200, headers, _TYPES[path.suffix])

    for route in ("/", "/static/{name:path}"):
        app.add_route(route, serve, ["GET"], include_in_schema=False)
