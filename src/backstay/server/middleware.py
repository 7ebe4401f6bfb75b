"""Checks every request before a route sees it: its Host, its origin, its caller, and the limits."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from backstay import Caller, InvalidInput, NotAllowed
from backstay.server.dependencies import SLASH
from backstay.server.errors import Refusal, not_signed_in, refusal
from backstay.server.state import AppState, call_host

OPEN_ROUTES = {("GET", "/v1/health"), ("GET", "/v1/sign-in"), ("POST", "/v1/session")}
CSRF = "X-Backstay-CSRF"
# How many uploads a caller may have in progress. Each is in memory until it is stored.
MAX_UPLOADS = 4
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class AdmissionMiddleware:
    """Admits or refuses a request, and has the app answer it on the runtime's event loop.

    Outside `/v1` there are only the web app's files, which hold no data and need no caller.
    """

    def __init__(self, app: ASGIApp, state: AppState) -> None:
        self._app = app
        self._app_state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        scope = {**scope, "path": _path_to_match(scope), "state": {**scope.get("state", {})}}
        request = Request(scope, receive)
        slots = contextlib.ExitStack()
        try:
            body: list[Message] = [{"type": "http.request", "body": await self._admit(request, slots)}]

            async def replay_body() -> Message:
                return body.pop() if body else await receive()

            request.state.caller_now = self._for_runtime_loop(lambda: self._caller(request))
            app_receive = self._for_runtime_loop(replay_body)
            app_send = self._for_runtime_loop(send_with_headers)
            await self._app_state.on_runtime_loop(lambda: self._app(scope, app_receive, app_send))
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            await refusal(error)(scope, receive, send_with_headers)
        finally:
            slots.close()

    def _for_runtime_loop(self, function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        """Return a function of the server's event loop in a form that the runtime's loop can await."""
        return _callable_from_other_loop(function) if self._app_state.blocking_runtime else function

    async def _admit(self, request: Request, slots: contextlib.ExitStack) -> bytes:
        """Check a request, and return its body, which is read only once its sender is known."""
        state = self._app_state
        prefix = request.scope.get("root_path", "") + "/"
        path = "/" + request.scope["path"].removeprefix(prefix).removeprefix("/")
        request.state.caller = None
        if path == "/v1/health":  # A load balancer may use any host name.
            return b""
        _check_host(request, state)
        if not path.startswith("/v1"):
            return b""
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            _check_origin(request)
        caller = request.state.caller = await self._caller(request)
        if caller:
            state.count_request((caller.tenant, caller.id))
        else:
            state.count_request(request.client.host if request.client else None)
        if caller is None and (request.method, path) not in OPEN_ROUTES:
            if state.authenticate:
                raise Refusal(401, "NotSignedIn", "Sign in to the site that this is part of, then try again.")
            raise not_signed_in("Sign in, or send a token as `Authorization: Bearer`. `backstay users add` makes one.")
        if "\0" in path or b"%00" in request.scope["query_string"]:
            raise InvalidInput("The URL holds a NUL character. Leave it out.")
        if caller and path == "/v1/uploads":
            slots.enter_context(state.hold_slot(caller, "uploads", MAX_UPLOADS))
            return await _read_body(request, state.limits.upload)
        return await _read_body(request, state.limits.body)

    async def _caller(self, request: Request) -> Caller | None:
        """Return who sent the request, or None for a stranger."""
        state = self._app_state
        if state.authenticate:
            found = await call_host(state.authenticate, Request(request.scope))
            return None if found is None else _as_caller(found)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return await state.on_runtime_loop(lambda: state.runtime.users.authenticate(token, "token"))
        if session := request.cookies.get(cookie_name(request)):
            return await state.on_runtime_loop(lambda: state.runtime.users.authenticate(session, "session"))
        return None


def _as_caller(found: Caller | str) -> Caller:
    caller = Caller(found) if isinstance(found, str) else found
    if not isinstance(caller, Caller) or not caller.id:
        raise InvalidInput(f"{found!r:.80} names nobody. Give a Caller, or an id as a string.")
    return caller


def cookie_name(request: Request) -> str:
    """Return the name of the session cookie, which includes the port.

    A browser keeps cookies by host alone, so servers on two ports would otherwise sign each other's users out.
    """
    port = request.headers.get("Host", "").rpartition(":")[2]
    return f"backstay_{port}" if port.isascii() and port.isdigit() else "backstay"


def _path_to_match(scope: Scope) -> str:
    """Return the request's path, with `SLASH` in place of each slash that was percent-encoded."""
    raw = (scope.get("raw_path") or b"").decode("latin-1").partition("?")[0]
    path = str(scope["path"])
    if "%2f" not in raw.lower() or not path.endswith(unquote(raw)):
        return path
    return path.removesuffix(unquote(raw)) + "/".join(unquote(part).replace("/", SLASH) for part in raw.split("/"))


def _check_host(request: Request, state: AppState) -> None:
    """Refuse an unknown host name, against DNS rebinding. An IP address cannot be rebound, so it passes."""
    if state.hosts is None:
        return
    with contextlib.suppress(ValueError):
        name = (urlsplit("//" + request.headers.get("Host", "")).hostname or "").rstrip(".")
        if name == "localhost" or name in state.hosts or ipaddress.ip_address(name):
            return
    raise Refusal(400, "BadHost", "This server is not known by that name. Start it with --allow-host, or with hosts=.")


def _check_origin(request: Request) -> None:
    """Refuse a cross-site request. Another site's page can make a browser send cookies, but no custom header."""
    headers = request.headers
    if headers.get("Authorization", "").lower().startswith("bearer "):
        return
    if "Sec-Fetch-Site" in headers:  # Unlike Origin, it stays correct behind a proxy that changes Host.
        is_foreign = headers["Sec-Fetch-Site"] not in ("same-origin", "none")
    else:
        is_foreign = "Origin" in headers and headers["Origin"].partition("://")[2] != headers.get("Host")
    if is_foreign:
        raise NotAllowed("This request comes from another site's page. Send it from this one, or with a token.")
    if "Cookie" in headers and CSRF not in headers:
        raise NotAllowed(f"A request that changes something and carries a cookie needs the header `{CSRF}: 1`.")


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, "TooLarge", f"The limit for this request's body is {limit:,} bytes. Send less.")
    if (length := request.headers.get("Content-Length", "")).isdecimal() and float(length) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _callable_from_other_loop(function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Return a function that another event loop can await, while `function` still runs on the current one."""
    loop = asyncio.get_running_loop()

    async def on_this_loop(*arguments: Any) -> Any:
        return await function(*arguments)

    async def from_other_loop(*arguments: Any) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(on_this_loop(*arguments), loop))

    return from_other_loop
