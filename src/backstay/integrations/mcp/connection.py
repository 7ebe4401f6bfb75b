"""A connection to a server: made on demand, made again after it breaks, and ended when idle. No call is sent twice."""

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
from backstay.integrations.mcp.tools import value_of
from backstay.integrations.mcp.transports import HttpTransport, StdioTransport
from backstay.loop.failures import UnknownOutcome
from backstay.loop.invocation import describe

MAX_TOOLS = 5000
MAX_CONNECTIONS = 32
IDLE_SECONDS = 600
# An older list of tools is fetched again before a call, which also shows that the server still answers.
FRESH_SECONDS = 5
# Only these say that a call did not run. The library makes up other codes for a reply that was lost or unreadable.
_REFUSALS = {types.METHOD_NOT_FOUND, types.INVALID_PARAMS, types.HEADER_MISMATCH}


class _Words(str):
    """An error's message, carried as its data."""


class _Discreet(ObjectReceiveStream[Any]):
    """The library puts an error's message in a span of its own, where no content belongs. So it is given none."""

    def __init__(self, incoming: Any, session: "McpSession") -> None:
        self._incoming, self._session = incoming, session

    async def receive(self) -> Any:
        item = await self._incoming.receive()
        if isinstance(reply := getattr(item, "message", None), types.JSONRPCError):
            error = reply.error
            error.message = self._session.way.hide(error.message)
            if self._session.client.done():  # until then the library reads errors, and they hold nothing of a run
                error.message, error.data = "", _Words(error.message)
        return item

    async def aclose(self) -> None:
        await self._incoming.aclose()


class McpSession:
    """One life of a connection. A task of its own holds it, since the client must end in the task that it began in."""

    def __init__(self, way: StdioTransport | HttpTransport) -> None:
        self.way, self.listed = way, 0.0
        self.client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._hold(), context=contextvars.Context())

    @property
    def alive(self) -> bool:
        return not (self.way.over or self._scope.cancel_called or self.task.done())

    def end(self) -> None:
        self._scope.cancel()

    @contextlib.asynccontextmanager
    async def _streams(self) -> AsyncIterator[Any]:
        async with self.way.streams() as (incoming, outgoing):
            yield _Discreet(incoming, self), outgoing

    async def _hold(self) -> None:
        async def heard(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                self.listed = 0

        we = types.Implementation(name="backstay", version=version("backstay"))
        # A result that breaks its own schema is still the result of a call that happened.
        made = Client(self._streams(), message_handler=heard, client_info=we, cache=None, validate_tool_results=False)
        try:
            with self._scope:
                async with made as client:
                    self.client.set_result(client)
                    with contextlib.suppress(Exception):  # only newer servers want to be asked for this news
                        async with client.listen(tools_list_changed=True) as changes:
                            async for _ in changes:
                                self.listed = 0
                    await anyio.sleep_forever()
        except Exception as error:
            if not self.client.done():
                self.client.set_exception(error)

    async def list_tools(self) -> dict[str, types.Tool]:
        client, cursor, found, count = await asyncio.shield(self.client), None, dict[str, types.Tool](), 0
        self.listed = time.monotonic()
        while client.server_capabilities.tools is not None:
            page = await client.list_tools(cursor=cursor)
            found |= {tool.name: tool for tool in page.tools}
            if (count := count + max(1, len(page.tools))) > MAX_TOOLS:
                raise ValueError(f"It lists more than {MAX_TOOLS:,} tools")
            if not (cursor := page.next_cursor):
                break
        return found

    def explain(self, error: BaseException, waited: float) -> str:
        """What a living program has printed may be about another caller's call, so it is left out."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        said = self.way.hide(describe(error))
        if isinstance(error, MCPError):
            said = error.data if isinstance(error.data, _Words) else error.message
        elif isinstance(error, TimeoutError):
            said = f"No answer within {waited:g} s"
        is_serving = isinstance(self.way, StdioTransport) and self.client.done() and self.alive
        return excerpt(f"{said.rstrip('.')}. {'' if is_serving else self.way.trouble}".strip())


class McpConnection:
    def __init__(self, name: str, way: Callable[[], StdioTransport | HttpTransport], connect_timeout: float) -> None:
        self._label, self._way, self._connect_timeout = f"MCP server {name!r}", way, connect_timeout
        self._session: McpSession | None = None
        self._holders: set[asyncio.Task[None]] = set()
        self._refreshing: asyncio.Task[str] | None = None
        self._idle: asyncio.TimerHandle | None = None
        self._calls = self.users = 0
        self.tools: dict[str, types.Tool] = {}
        self.instructions = ""

    @property
    def live(self) -> bool:
        return bool(self.users or self._holders or (self._refreshing and not self._refreshing.done()))

    async def ready(self) -> McpSession:
        """With `tools` up to date. Runs that come together share one attempt."""
        session, joining = self._session, self._refreshing and not self._refreshing.done()
        # A server that is at work on a call may be unable to answer anything else.
        fresh = session and session.listed and (self._calls or time.monotonic() < session.listed + FRESH_SECONDS)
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
        while True:
            reused = bool(self._session and self._session.alive)
            if not (reused and self._session):
                if self._session:
                    self._session.end()
                self._session = McpSession(self._way())
                self._holders.add(self._session.task)
                self._session.task.add_done_callback(self._holders.discard)
            session = self._session
            try:
                async with asyncio.timeout(self._connect_timeout):
                    self.tools = await session.list_tools()
                self.instructions = session.client.result().instructions or ""
                return ""
            except Exception as error:
                session.listed = 0
                if not (reused and self._calls):  # or another run's call would be cut off
                    session.end()
                if not reused or self._calls:
                    return session.explain(error, self._connect_timeout)

    async def call(
        self, tool: types.Tool, arguments: dict[str, Any], timeout: float, report: Callable[[str], None]
    ) -> object:
        """Raises ToolError if the call was not sent or was refused, and UnknownOutcome if its fate is unknown."""

        async def heard(progress: float, total: float | None, message: str | None) -> None:
            report(message or f"{progress:g}{f' of {total:g}' if total else ''}")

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
                result = await send(tool.name, arguments, progress_callback=heard, allow_input_required=True)
        except Exception as error:
            session.listed, why = 0, session.explain(error, timeout)
            if isinstance(error, SessionNotFoundError) or (isinstance(error, MCPError) and error.code in _REFUSALS):
                raise ToolError(f"{self._label} refused the call. {why}") from None
            if session.way.over:
                session.end()
            raise UnknownOutcome(f"{self._label} gave no result. {why}".rstrip(".")) from None
        finally:
            self._calls -= 1
        if not isinstance(result, types.CallToolResult):
            raise UnknownOutcome(f"{self._label} gave no result. It wants more input, which is not supported")
        return value_of(result, session.way.hide)

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            if self._idle:
                self._idle.cancel()
            self._idle = asyncio.get_running_loop().call_later(IDLE_SECONDS, self.hang_up_if_idle)

    def hang_up_if_idle(self) -> None:
        if self._session and not self.users:
            self._session.end()

    async def close(self) -> None:
        for pending in (self._idle, self._refreshing):
            if pending:
                pending.cancel()
        if self._session:
            self._session.end()
        await asyncio.gather(*self._holders, return_exceptions=True)


class McpConnections:
    """Those of one runtime to one server, by who shares them."""

    def __init__(self, make: Callable[[], McpConnection]) -> None:
        self._make = make
        self._by_use: dict[Hashable, McpConnection] = {}

    def of(self, sharers: Hashable) -> McpConnection:
        if (found := self._by_use.pop(sharers, None)) is None:
            self._by_use = {key: each for key, each in self._by_use.items() if each.live}
            for each in list(self._by_use.values())[: 1 - MAX_CONNECTIONS]:
                each.hang_up_if_idle()
        self._by_use[sharers] = found = found or self._make()
        return found

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._by_use.values()))


@contextlib.contextmanager
def _without_baggage() -> Iterator[None]:
    """Keep the host's baggage, which often names its users, from the server. The trace's context is still sent."""
    token = context.attach(baggage.clear())
    try:
        yield
    finally:
        context.detach(token)
