"""The stdio and HTTP transports to an MCP server. Each has a `diagnosis` that says why it failed.

The library's own stdio transport is not used: it takes a message of any size, misses the exit of a server whose child
keeps the pipe open, and leaves the server running if this process is killed.
"""

import asyncio
import contextlib
import json
import math
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, cast

import anyio
import httpx2
from mcp import types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from backstay.core.redact import MAX_SECRET, MIN_VARIABLE, REDACTED, redact, redact_value
from backstay.integrations.mcp.server_process import GRACE, started

MAX_MESSAGE = 32 * 2**20
# The code of the error that stands for an HTTP status with which a call is turned away before it starts.
TURNED_AWAY = -31_400
_TURNED_AWAY_STATUSES = (401, 403, 429)
_TOO_LARGE = f"It sent a message of over {MAX_MESSAGE // 2**20} MiB."
_MAX_PRINTED = 1000
_MAX_TOKENS = 16
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_CERTIFICATE_PATHS = (
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("PIP_CERT", "GIT_SSL_CAINFO", "NPM_CONFIG_CAFILE", "DENO_CERT"),
)
_NETWORK_SWITCHES = ("NODE_USE_ENV_PROXY", "NODE_USE_SYSTEM_CA", "UV_NATIVE_TLS")


def _without_secrets(text: str, given: Mapping[str, str]) -> str:
    """Return the text redacted, and without the secrets among the `given` variables or headers.

    A server's error often quotes the key that it was given, which redaction alone may not recognise.
    """
    shown = redact_value(dict(given))
    for value in sorted((value for name, value in given.items() if shown.get(name) != value), key=len, reverse=True):
        if len(secret := value.strip().rpartition(" ")[2]) >= MIN_VARIABLE:
            text = text.replace(secret, REDACTED)
    return redact(text)


def _network_variables(given: Mapping[str, str]) -> dict[str, str]:
    """Return this process's proxy and certificate variables, except those that are given in either case."""
    wanted = {*_PROXIES, *_CERTIFICATE_PATHS, *_NETWORK_SWITCHES} - {name.upper() for name in given}
    found = {name: value for name, value in os.environ.items() if name.upper() in wanted}
    for name, value in found.items():
        if name.upper() in _CERTIFICATE_PATHS and os.path.exists(value):
            found[name] = os.path.abspath(value)  # The server may work in another folder.
    return found


class StdioTransport(asyncio.SubprocessProtocol):
    """Runs a server as a subprocess. `is_closed` is set as soon as it can no longer answer."""

    has_handshake_only = False
    tokens: Sequence[str] = ()

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        self._command = command
        self._env = {**get_default_environment(), **_network_variables(env), **env}
        self._cwd = cwd
        self._deliver, self._incoming = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
        self._line = bytearray()
        self._printed = b""
        self._fault = ""
        self._process: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self.is_closed = False

    def redact_secrets(self, text: str) -> str:
        return _without_secrets(text, self._env)

    @property
    def diagnosis(self) -> str:
        code = self._process.get_returncode() if self._process else None
        ending = ""
        if code:
            ending = f"It exited with code {code}." if code > 0 else f"Signal {-code} ended it."
        printed = self.redact_secrets(self._printed.decode(errors="replace")).strip()[-_MAX_PRINTED:]
        output = f"It last printed: {printed}" if printed else ""
        return f"{self._fault or ending} {output}".strip()

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage](0)
        async with contextlib.AsyncExitStack() as stack:
            for stream in (outgoing, unsent, self._deliver, self._incoming):
                stack.enter_context(stream)
            with anyio.CancelScope(shield=True):
                process = await stack.enter_async_context(
                    started(self, self._exited, self._command, self._env, self._cwd)
                )
                self._process, stdin = process, cast(asyncio.WriteTransport, process.get_pipe_transport(0))
                stack.push_async_callback(self._ask_to_stop, stdin)

            async def write() -> None:
                async for each in unsent:
                    stdin.write(each.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

            stack.callback(asyncio.create_task(write()).cancel)
            yield self._incoming, outgoing

    async def _ask_to_stop(self, stdin: asyncio.WriteTransport) -> None:
        with anyio.move_on_after(GRACE, shield=True):
            stdin.close()
            await self._exited.wait()

    def pipe_data_received(self, fd: int, data: bytes | bytearray) -> None:
        if fd == 2:
            # More is kept than is shown, because redaction cannot recognise half of a secret.
            self._printed = (self._printed + data)[-_MAX_PRINTED - MAX_SECRET :]
            return
        *ends, rest = data.split(b"\n")
        for end in ends:
            line, self._line = self._line + end, bytearray()
            try:
                message = types.jsonrpc_message_adapter.validate_python(json.loads(line.decode("utf-8-sig", "replace")))
            except (ValueError, RecursionError):  # a banner or a stray print
                self.pipe_data_received(2, line + b"\n")
                continue
            with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                self._deliver.send_nowait(SessionMessage(message))
        self._line += rest
        if len(self._line) > MAX_MESSAGE:
            self._line, self._fault = bytearray(), _TOO_LARGE
            self._end(0)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != 2:
            self._end(5 * GRACE)  # its exit, which says why, is probably on its way

    def process_exited(self) -> None:
        self._exited.set()
        self._end(0.1)  # its last output is still to be read

    def _end(self, within: float) -> None:
        self.is_closed = True
        asyncio.get_running_loop().call_later(within, self._deliver.close)


class HttpTransport:
    """Talks to a server over streamable HTTP. `tokens` are the latest that it has been sent."""

    is_closed = False
    has_handshake_only = False
    other_transport = "sse"

    def __init__(self, name: str, url: str, headers: Mapping[str, str], auth: httpx2.Auth | None) -> None:
        self.name = name
        self.url = url
        self.headers = headers
        self.auth = auth
        self.tokens: list[str] = []
        self.diagnosis = ""

    def redact_secrets(self, text: str) -> str:
        for token in self.tokens:
            text = text.replace(token, REDACTED)
        return _without_secrets(text, self.headers)

    async def note_token(self, request: httpx2.Request) -> None:
        token = request.headers.get("authorization", "").rpartition(" ")[2]
        if len(token) >= MIN_VARIABLE and token not in self.tokens:
            self.tokens = [*self.tokens[1 - _MAX_TOKENS :], token]

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        async with (
            BoundedHttpClient(self) as http,
            streamable_http_client(
                self.url, http_client=http, max_sse_event_size=MAX_MESSAGE, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams


class BoundedHttpClient(httpx2.AsyncClient):
    """Records what went wrong, and limits the size of the replies that the library would read whole."""

    def __init__(self, transport: HttpTransport) -> None:
        hooks = {"request": [transport.note_token]}
        super().__init__(headers=dict(transport.headers), auth=transport.auth, event_hooks=hooks, timeout=None)
        self._owner = transport

    def _hint(self, response: httpx2.Response) -> str:
        if response.status_code in (401, 403):
            return " Check the headers, or give it oauth." if self._owner.auth is None else ""
        if response.status_code in (404, 405) and "mcp-session-id" not in response.request.headers:
            return f" Check the url, or try the transport {self._owner.other_transport!r}."
        return ""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        carries_messages = request.method == "POST" or self._owner.has_handshake_only
        if carries_messages:
            self._owner.diagnosis = ""
        try:
            response = await super().send(request, **options)
        except OAuthError as error:  # The request was not sent, or was turned away.
            response = httpx2.Response(401, request=request)
            problem = f"Its sign-in cannot be used: {self._owner.redact_secrets(str(error))}."
            if isinstance(error, AuthorizationRequiredError):
                problem = f"The caller must sign in first, with `backstay login {self._owner.name}` or McpService."
        else:
            problem = f"It answered HTTP {response.status_code}.{self._hint(response)}"
        status, kind = response.status_code, response.headers.get("content-type", "").lower()
        if carries_messages and response.is_error:
            self._owner.diagnosis = problem
        if status == 202 or (response.is_success and kind.startswith("text/event-stream")):
            return response
        body = bytearray()
        async with contextlib.aclosing(response):
            async for piece in response.aiter_bytes():
                body += piece
                if len(body) > MAX_MESSAGE:
                    self._owner.diagnosis = _TOO_LARGE
                    raise httpx2.DecodingError(_TOO_LARGE, request=request)
        response.headers.pop("content-encoding", None)
        if status in _TURNED_AWAY_STATUSES and request.method == "POST":
            sent = json.loads(request.content)
            if sent.get("method") == "tools/call":
                return _turned_away(response, sent["id"], self._owner.redact_secrets(body.decode(errors="replace")))
        whole = httpx2.Response(status, headers=response.headers, content=bytes(body), request=request)
        whole.next_request = response.next_request
        return whole


def _turned_away(response: httpx2.Response, call_id: object, words: str) -> httpx2.Response:
    """Return a refusal as an error of that one call. The library does not pass on the status."""
    message = f"HTTP {response.status_code}: {' '.join(words.split())[:_MAX_PRINTED] or response.reason_phrase}"
    if (delay := response.headers.get("retry-after", "")).isdecimal():
        message += f". It may be tried again in {delay[:10]} s"
    error = {"jsonrpc": "2.0", "id": call_id, "error": {"code": TURNED_AWAY, "message": message}}
    return httpx2.Response(response.status_code, json=error, request=response.request)
