"""What every request passes before a route sees it: the Host and CSRF checks, sign-in, and the limits."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Awaitable, Callable
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from fastapi import Depends, Request
from pydantic import AfterValidator
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from backstay import AsyncRuntime, Caller, InvalidInput, NotAllowed
from backstay.server import site as sites
from backstay.server.errors import Refusal, not_signed_in, refusal

OPEN = {("GET", "/v1/health"), ("GET", "/v1/sign-in"), ("POST", "/v1/session")}
CSRF = "X-Backstay-CSRF"
# Each is held in memory until it is stored.
MAX_UPLOADS = 4
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
# Stands for a slash within an id while the path is matched. No id holds it, as it is not printable.
_SLASH = "\x1f"


async def _site(request: Request) -> sites.Site:
    site: sites.Site = request.app.state.site
    return site


async def _view(request: Request) -> AsyncRuntime:
    return (await _site(request)).runtime.as_caller(request.state.caller)


Site = Annotated[sites.Site, Depends(_site)]
View = Annotated[AsyncRuntime, Depends(_view)]
Id = Annotated[str, AfterValidator(lambda given: given.replace(_SLASH, "/"))]


class Front:
    """Outside `/v1` there are only the web app's files, which hold no data and need no caller."""

    def __init__(self, app: ASGIApp, site: sites.Site) -> None:
        self._app, self._site = app, site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = False

        async def answer(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, headers = True, MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope := {**scope, "path": _path(scope), "state": {**scope.get("state", {})}}, receive)
        held = contextlib.ExitStack()
        try:
            body: list[Message] = [{"type": "http.request", "body": await self._admit(request, held)}]

            async def listen() -> Message:
                return body.pop() if body else await receive()

            near: list[Callable[..., Awaitable[Any]]] = [listen, answer, lambda: self._caller(request)]
            hear, say, request.state.caller_now = map(_from_afar, near) if self._site.blocking_runtime else near
            await self._site.on_loop(lambda: self._app(scope, hear, say))
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            await refusal(error)(scope, receive, answer)
        finally:
            held.close()

    async def _admit(self, request: Request, held: contextlib.ExitStack) -> bytes:
        """The request's body, which is read only once its sender is known."""
        site, prefix = self._site, request.scope.get("root_path", "") + "/"
        path = "/" + request.scope["path"].removeprefix(prefix).removeprefix("/")
        request.state.caller = None
        if path == "/v1/health":  # a load balancer asks by any name
            return b""
        _check_host(request, site)
        if not path.startswith("/v1"):
            return b""
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            _check_origin(request)
        caller = request.state.caller = await self._caller(request)
        site.charge((caller.tenant, caller.id) if caller else request.client and request.client.host)
        if caller is None and (request.method, path) not in OPEN:
            if site.authenticate:
                raise Refusal(401, "NotSignedIn", "Sign in to the site that this is part of, then try again.")
            raise not_signed_in("Sign in, or send a token as `Authorization: Bearer`. `backstay users add` makes one.")
        if "\0" in path or b"%00" in request.scope["query_string"]:
            raise InvalidInput("The URL holds a NUL character. Leave it out.")
        if caller and path == "/v1/uploads":
            held.enter_context(site.holding(caller, "uploads", MAX_UPLOADS))
            return await _body(request, site.limits.upload)
        return await _body(request, site.limits.body)

    async def _caller(self, request: Request) -> Caller | None:
        site = self._site
        if site.authenticate:
            found = await sites.called(site.authenticate, Request(request.scope))
            return None if found is None else _as_caller(found)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return await site.on_loop(lambda: site.runtime.users.authenticate(token, "token"))
        if session := request.cookies.get(cookie_name(request)):
            return await site.on_loop(lambda: site.runtime.users.authenticate(session, "session"))
        return None


def _as_caller(found: Caller | str) -> Caller:
    caller = Caller(found) if isinstance(found, str) else found
    if not isinstance(caller, Caller) or not caller.id:
        raise InvalidInput(f"{found!r:.80} names nobody. Give a Caller, or an id as a string.")
    return caller


def cookie_name(request: Request) -> str:
    """A browser keeps cookies by host alone, so servers on two ports would sign each other's users out."""
    port = request.headers.get("Host", "").rpartition(":")[2]
    return f"backstay_{port}" if port.isascii() and port.isdigit() else "backstay"


def _path(scope: Scope) -> str:
    raw, path = (scope.get("raw_path") or b"").decode("latin-1").partition("?")[0], str(scope["path"])
    if "%2f" not in raw.lower() or not path.endswith(unquote(raw)):
        return path
    return path.removesuffix(unquote(raw)) + "/".join(unquote(part).replace("/", _SLASH) for part in raw.split("/"))


def _check_host(request: Request, site: sites.Site) -> None:
    """Against DNS rebinding, which takes a name: an address in figures cannot be pointed elsewhere."""
    if site.hosts is None:
        return
    with contextlib.suppress(ValueError):
        name = (urlsplit("//" + request.headers.get("Host", "")).hostname or "").rstrip(".")
        if name == "localhost" or name in site.hosts or ipaddress.ip_address(name):
            return
    raise Refusal(400, "BadHost", "This server is not known by that name. Start it with --allow-host, or with hosts=.")


def _check_origin(request: Request) -> None:
    """Another site's page can make a browser send its cookies, but not a header of the page's choosing."""
    headers = request.headers
    if headers.get("Authorization", "").lower().startswith("bearer "):
        return
    if "Sec-Fetch-Site" in headers:  # unlike Origin, it stays true behind a proxy that changes Host
        is_foreign = headers["Sec-Fetch-Site"] not in ("same-origin", "none")
    else:
        is_foreign = "Origin" in headers and headers["Origin"].partition("://")[2] != headers.get("Host")
    if is_foreign:
        raise NotAllowed("This request comes from another site's page. Send it from this one, or with a token.")
    if "Cookie" in headers and CSRF not in headers:
        raise NotAllowed(f"A request that changes something and carries a cookie needs the header `{CSRF}: 1`.")


async def _body(request: Request, limit: int) -> bytes:
    too_large = Refusal(413, "TooLarge", f"The limit for this request's body is {limit:,} bytes. Send less.")
    if (length := request.headers.get("Content-Length", "")).isdecimal() and float(length) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _from_afar(function: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """The same function for another event loop to call. It still runs on this one."""
    loop = asyncio.get_running_loop()

    async def here(*arguments: Any) -> Any:
        return await function(*arguments)

    async def there(*arguments: Any) -> Any:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(here(*arguments), loop))

    return there
