"""Connections to MCP servers. Each is made on demand, remade if it breaks, and ended when idle.

No call is sent twice.
"""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from importlib.metadata import version
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream
from mcp import Client, MCPError, types
from mcp.shared.exceptions import SessionNotFoundError
from opentelemetry import baggage, context

from backstay.core.errors import ToolError
from backstay.core.redact import excerpt
from backstay.integrations.mcp.tools import usable_tools, value_of
from backstay.integrations.mcp.transports import TURNED_AWAY, HttpTransport, StdioTransport
from backstay.loop.failures import NotStarted, UnknownOutcome
from backstay.loop.invocation import describe

MAX_TOOLS = 5000
MAX_CONNECTIONS = 32
IDLE_SECONDS = 600
# An older list of tools is fetched again before a call, which also shows that the server still answers.
FRESH_SECONDS = 5
# Only these say that a call did not run. The library makes up other codes for a reply that was lost or unreadable.
_REFUSALS = {types.METHOD_NOT_FOUND, types.INVALID_PARAMS, types.HEADER_MISMATCH}


class _HiddenMessage(str):
    """An error's message, carried as its data."""


class _ErrorHidingStream(ObjectReceiveStream[Any]):
    """Moves each error's message into its data.

    The library would put the message in a span of its own, where no content belongs. It would also refuse a whole list
    of tools for one that is malformed, so lists are mended here too.
    """

    def __init__(self, incoming: Any, session: "McpSession") -> None:
        self._incoming, self._session = incoming, session

    async def receive(self) -> Any:
        item = await self._incoming.receive()
        if isinstance(reply := getattr(item, "message", None), types.JSONRPCError):
            error = reply.error
            error.message = self._session.transport.redact_secrets(error.message)
            # During the handshake the library needs to read errors, and they hold nothing of a run.
            if self._session.client.done():
                error.message, error.data = "", _HiddenMessage(error.message)
        elif isinstance(reply, types.JSONRPCResponse) and "content" not in reply.result:
            listed = reply.result.get("tools")
            if isinstance(listed, list):
                reply.result["tools"] = usable_tools(listed)
        return item

    async def aclose(self) -> None:
        await self._incoming.aclose()


class McpSession:
    """One session with a server, from the handshake until it ends.

    It has a task of its own, since the client must be closed in the task that opened it.
    """

    def __init__(self, transport: StdioTransport | HttpTransport) -> None:
        self.transport = transport
        self.listed_at = 0.0  # Zero means that the tools must be listed again.
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._hold(), context=contextvars.Context())

    @property
    def alive(self) -> bool:
        return not (self.transport.is_closed or self._scope.cancel_called or self.task.done())

    def end(self) -> None:
        self._scope.cancel()

    @contextlib.asynccontextmanager
    async def _streams(self) -> AsyncIterator[Any]:
        async with self.transport.streams() as (incoming, outgoing):
            yield _ErrorHidingStream(incoming, self), outgoing

    async def _hold(self) -> None:
        async def on_message(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                self.listed_at = 0

        client_info = types.Implementation(name="backstay", version=version("backstay"))
        # A result that breaks its own schema is still the result of a call that happened.
        made = Client(
            self._streams(),
            message_handler=on_message,
            client_info=client_info,
            cache=None,
            validate_tool_results=False,
        )
        try:
            with self._scope:
                async with made as client:
                    self.client.set_result(client)
                    with contextlib.suppress(Exception):  # Only newer servers have subscriptions.
                        async with client.listen(tools_list_changed=True) as changes:
                            async for _ in changes:
                                self.listed_at = 0
                    await anyio.sleep_forever()
        except Exception as error:
            if not self.client.done():
                self.client.set_exception(error)

    async def list_tools(self) -> dict[str, types.Tool]:
        client = await asyncio.shield(self.client)
        found: dict[str, types.Tool] = {}
        cursor = None
        count = 0
        self.listed_at = time.monotonic()
        while client.server_capabilities.tools is not None:
            # An empty cursor is a cursor. But some servers mean the end by it, and then refuse it or start again.
            try:
                page = await client.list_tools(cursor=cursor)
            except MCPError as error:
                if cursor == "" and error.code == types.INVALID_PARAMS:
                    break
                raise
            is_repeat = all(tool.name in found for tool in page.tools)
            if cursor == "" and is_repeat and (page.tools or not page.next_cursor):
                break
            found |= {tool.name: tool for tool in page.tools}
            if (count := count + max(1, len(page.tools))) > MAX_TOOLS:
                raise ValueError(f"It lists more than {MAX_TOOLS:,} tools")
            if (cursor := page.next_cursor) is None:
                break
        return found

    def explain(self, error: BaseException, waited: float) -> str:
        """Return a redacted description of a failure.

        What a server that is still running has printed may be about another caller's call, so it is left out.
        """
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        message = self.transport.redact_secrets(describe(error))
        if isinstance(error, MCPError):
            message = error.data if isinstance(error.data, _HiddenMessage) else error.message
        elif isinstance(error, TimeoutError):
            message = f"No answer within {waited:g} s"
        is_serving = isinstance(self.transport, StdioTransport) and self.client.done() and self.alive
        return excerpt(f"{message.rstrip('.')}. {'' if is_serving else self.transport.diagnosis}".strip())


class McpConnection:
    """A connection to one server, which starts a new session whenever it needs one."""

    def __init__(
        self, name: str, transport: Callable[[], StdioTransport | HttpTransport], connect_timeout: float
    ) -> None:
        self._label = f"MCP server {name!r}"
        self._make_transport = transport
        self._connect_timeout = connect_timeout
        self._session: McpSession | None = None
        self._session_tasks: set[asyncio.Task[None]] = set()
        self._refreshing: asyncio.Task[str] | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._calls = self.users = 0
        self.tools: dict[str, types.Tool] = {}
        self.instructions = ""

    @property
    def live(self) -> bool:
        return bool(self.users or self._session_tasks or (self._refreshing and not self._refreshing.done()))

    async def ready(self) -> McpSession:
        """Return a working session, with `tools` up to date. Runs that ask at the same time share one attempt."""
        session = self._session
        joining = self._refreshing and not self._refreshing.done()
        # A server that is busy with a call may be unable to answer anything else.
        fresh = session and session.listed_at and (self._calls or time.monotonic() < session.listed_at + FRESH_SECONDS)
        with self._in_use():
            if joining or not (session and session.alive and fresh):
                if not (joining and self._refreshing):
                    with _without_baggage():
                        self._refreshing = asyncio.create_task(self._refresh())
                if problem := await asyncio.shield(self._refreshing):
                    raise ToolError(f"{self._label} is not available. {problem}")
        assert self._session
        return self._session

    async def _refresh(self) -> str:
        """List the tools, in a new session if need be. Return what went wrong, or "" on success."""
        while True:
            reused = bool(self._session and self._session.alive)
            if not (reused and self._session):
                if self._session:
                    self._session.end()
                self._session = McpSession(self._make_transport())
                self._session_tasks.add(self._session.task)
                self._session.task.add_done_callback(self._session_tasks.discard)
            session = self._session
            try:
                async with asyncio.timeout(self._connect_timeout):
                    self.tools = await session.list_tools()
                self.instructions = session.client.result().instructions or ""
                return ""
            except Exception as error:
                session.listed_at = 0
                if not (reused and self._calls):  # or another run's call would be cut off
                    session.end()
                if not reused or self._calls:
                    return session.explain(error, self._connect_timeout)

    async def call(
        self, tool: types.Tool, arguments: dict[str, Any], timeout: float, report: Callable[[str], None]
    ) -> object:
        """Call a tool and return its result.

        Raises `ToolError` if the call was not sent or was refused, and `UnknownOutcome` if it may have run.
        """

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            amount = f"{progress:g} of {total:g}" if total else f"{progress:g}"
            report(message or amount)

        try:
            session = await self.ready()
        except ToolError as error:
            raise ToolError(f"The call was not sent: {error}") from None
        if (now := self.tools.get(tool.name)) is None:
            raise ToolError(f"The call was not sent: {self._label} no longer has this tool.")
        if (now.input_schema, now.annotations) != (tool.input_schema, tool.annotations):
            raise ToolError(f"The call was not sent: {self._label} has changed this tool. A new run can use it.")
        self._calls += 1
        try:
            with self._in_use(), _without_baggage(), anyio.fail_after(timeout):
                # `Client.call_tool` would send it again, unasked, after some answers.
                send = session.client.result().session.call_tool
                result = await send(tool.name, arguments, progress_callback=on_progress, allow_input_required=True)
        except Exception as error:
            session.listed_at = 0
            why = session.explain(error, timeout)
            if isinstance(error, MCPError) and error.code == TURNED_AWAY:
                raise NotStarted(f"Not started: {self._label} refused the call. {why}") from None
            if isinstance(error, SessionNotFoundError) or (isinstance(error, MCPError) and error.code in _REFUSALS):
                raise ToolError(f"{self._label} refused the call. {why}") from None
            if session.transport.is_closed:
                session.end()
            raise UnknownOutcome(f"{self._label} gave no result. {why}".rstrip(".")) from None
        finally:
            self._calls -= 1
        if not isinstance(result, types.CallToolResult):
            raise UnknownOutcome(f"{self._label} gave no result. It wants more input, which is not supported")
        return value_of(result, session.transport.redact_secrets)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            if self._idle:
                self._idle.cancel()
            self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.disconnect_if_idle)

    def disconnect_if_idle(self) -> None:
        if self._session and not self.users:
            self._session.end()

    async def close(self) -> None:
        for pending in (self._idle, self._refreshing):
            if pending:
                pending.cancel()
        if self._session:
            self._session.end()
        await asyncio.gather(*self._session_tasks, return_exceptions=True)


class McpConnections:
    """One runtime's connections to one server, keyed by who shares each."""

    def __init__(self, make: Callable[[], McpConnection]) -> None:
        self._make = make
        self._by_key: dict[Hashable, McpConnection] = {}

    def of(self, key: Hashable) -> McpConnection:
        """Return the connection for a key. Before making a new one, end the least recently used if there are too
        many.
        """
        if (found := self._by_key.pop(key, None)) is None:
            self._by_key = {key: each for key, each in self._by_key.items() if each.live}
            for each in list(self._by_key.values())[: 1 - MAX_CONNECTIONS]:
                each.disconnect_if_idle()
        self._by_key[key] = found = found or self._make()
        return found

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._by_key.values()))


@contextlib.contextmanager
def _without_baggage() -> Iterator[None]:
    """Keep the host's baggage, which often names its users, from the server. The trace's context is still sent."""
    token = context.attach(baggage.clear())
    try:
        yield
    finally:
        context.detach(token)
