"""Connections to MCP servers. Each is made on demand, remade if it breaks, and ended when idle.

No request is sent twice.
"""

import asyncio
import contextlib
import contextvars
import json
import secrets
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any, TypeVar

import anyio
from anyio.abc import ObjectReceiveStream
from mcp import Client, MCPError, types
from mcp.shared.exceptions import SessionNotFoundError
from opentelemetry import baggage, context

from backstay.core.errors import ToolError
from backstay.core.redact import REDACTED, excerpt
from backstay.integrations.mcp.exchange import Exchange, QuestionRouter
from backstay.integrations.mcp.tools import usable_tools, value_of
from backstay.integrations.mcp.transports import TURNED_AWAY, HttpTransport, StdioTransport
from backstay.loop.failures import NotStarted, UnknownOutcome
from backstay.loop.invocation import describe

T = TypeVar("T")
MAX_TOOLS = 5000
MAX_CONNECTIONS = 32
IDLE_SECONDS = 600
# How long an older server's request is kept open for a person's answer.
HOLD_SECONDS = 600
# An older list of tools is fetched again before a call, which also shows that the server still answers.
FRESH_SECONDS = 5
# Only these say that a call did not run. The library makes up other codes for a reply that was lost or unreadable.
_REFUSALS = {types.METHOD_NOT_FOUND, types.INVALID_PARAMS, types.HEADER_MISMATCH}


class CallRefused(ToolError):
    """The server has rejected a request, without running the tool."""


class _HiddenMessage(str):
    """An error's message, carried as its data."""


class _ErrorHidingStream(ObjectReceiveStream[Any]):
    """Moves each error's message into its data.

    The library would put the message in a span of its own, where no content belongs. It would also refuse a whole list
    of tools for one that is malformed, so lists are mended here too. And a token that the server repeats is removed.
    """

    def __init__(self, incoming: Any, session: "McpSession") -> None:
        self._incoming, self._session = incoming, session

    async def receive(self) -> Any:
        item = await self._incoming.receive()
        if self._session.transport.tokens and hasattr(item, "message"):
            item.message = _without_tokens(item.message, self._session.transport.tokens)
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


def _without_tokens(message: types.JSONRPCMessage, tokens: Sequence[str]) -> types.JSONRPCMessage:
    text = whole = json.dumps(message.model_dump(by_alias=True, exclude_unset=True))
    for token in tokens:
        text = text.replace(json.dumps(token)[1:-1], REDACTED)
    return message if text == whole else type(message).model_validate(json.loads(text))


async def _refuse_question(context: Any, params: types.ElicitRequestParams) -> types.ErrorData:
    """On a session that callers share, an older server's question could reach the wrong one."""
    return types.ErrorData(code=types.INVALID_REQUEST, message="Nobody can be asked, as callers share this session")


class McpSession:
    """One session with a server, from the handshake until it ends.

    It has a task of its own, since the client must be closed in the task that opened it.
    """

    def __init__(self, transport: StdioTransport | HttpTransport, *, takes_questions: bool, is_shared: bool) -> None:
        self.transport = transport
        self.exchanges: set[Exchange] = set()
        self._on_question: Any = None
        if takes_questions:
            self._on_question = _refuse_question if is_shared else QuestionRouter(self.exchanges)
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

    def _new_client(self) -> Client:
        async def on_message(message: object) -> None:
            if isinstance(message, types.ToolListChangedNotification):
                self.listed_at = 0

        client_info = types.Implementation(name="backstay", version=version("backstay"))
        # A result that breaks its own schema is still the result of a call that happened.
        return Client(
            self._streams(),
            mode="legacy" if self.transport.has_handshake_only else "auto",
            message_handler=on_message,
            elicitation_callback=self._on_question,
            client_info=client_info,
            cache=None,
            validate_tool_results=False,
        )

    async def _hold(self) -> None:
        try:
            with self._scope:
                async with self._new_client() as client:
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
        self,
        name: str,
        transport: Callable[[], StdioTransport | HttpTransport],
        *,
        connect_timeout: float,
        read_timeout: float,
        takes_questions: bool,
        is_shared: bool,
    ) -> None:
        self.label = f"MCP server {name!r}"
        self.takes_questions = takes_questions
        self._is_shared = is_shared
        self._make_transport = transport
        self._connect_timeout = connect_timeout
        self._read_timeout = read_timeout
        self._held: dict[str, tuple[Exchange, asyncio.TimerHandle]] = {}
        self._session_of: weakref.WeakKeyDictionary[Exchange, McpSession] = weakref.WeakKeyDictionary()
        self._session: McpSession | None = None
        self._session_tasks: set[asyncio.Task[None]] = set()
        self._refreshing: asyncio.Task[str] | None = None
        self._idle: asyncio.TimerHandle | None = None
        self.users = 0
        self.tools: dict[str, types.Tool] = {}
        self.instructions = ""

    @property
    def live(self) -> bool:
        return bool(
            self.users or self._held or self._session_tasks or (self._refreshing and not self._refreshing.done())
        )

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
                    raise ToolError(f"{self.label} is not available. {problem}")
        assert self._session
        return self._session

    async def _refresh(self) -> str:
        """List the tools, in a new session if need be. Return what went wrong, or "" on success."""
        while True:
            reused = bool(self._session and self._session.alive)
            if not (reused and self._session):
                if self._session:
                    self._session.end()
                self._session = McpSession(
                    self._make_transport(), takes_questions=self.takes_questions, is_shared=self._is_shared
                )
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

    async def start(
        self,
        tool: types.Tool,
        arguments: dict[str, Any],
        report: Callable[[str], None],
        responses: Mapping[str, types.ElicitResult],
        state: str | None,
    ) -> Exchange:
        """Send a call, with the answers and the state of its last round. Raise `ToolError` if it cannot be sent."""
        try:
            session = await self.ready()
        except ToolError as error:
            raise ToolError(f"The call was not sent: {error}") from None
        if (now := self.tools.get(tool.name)) is None:
            raise ToolError(f"The call was not sent: {self.label} no longer has this tool.")
        if (now.input_schema, now.annotations) != (tool.input_schema, tool.annotations):
            raise ToolError(f"The call was not sent: {self.label} has changed this tool. A new run can use it.")
        exchange = Exchange(report)
        # `Client.call_tool` would send it again, unasked, after some answers.
        sending = session.client.result().session.call_tool(
            tool.name,
            arguments,
            progress_callback=exchange.on_progress,
            input_responses=dict(responses) or None,
            request_state=state,
            allow_input_required=True,
        )
        with _without_baggage():
            exchange.follow(asyncio.create_task(sending))
        in_flight = contextlib.ExitStack()
        in_flight.enter_context(self._in_use())
        in_flight.callback(session.exchanges.discard, exchange)
        session.exchanges.add(exchange)
        self._session_of[exchange] = session
        exchange.task.add_done_callback(lambda _: in_flight.close())
        return exchange

    async def next_reply(self, exchange: Exchange, timeout: float) -> Any:
        """Return a call's result, or the server's question.

        Raises `ToolError` if the call was refused, and `UnknownOutcome` if it may have run.
        """
        session = self._session_of[exchange]
        try:
            async with asyncio.timeout(timeout):
                return await exchange.next()
        except Exception as error:
            session.listed_at = 0
            why = session.explain(error, timeout)
            await exchange.abandon()
            if isinstance(error, MCPError) and error.code == TURNED_AWAY:
                raise NotStarted(f"Not started: {self.label} refused the call. {why}") from None
            if isinstance(error, SessionNotFoundError) or (isinstance(error, MCPError) and error.code in _REFUSALS):
                raise CallRefused(f"{self.label} refused the call. {why}") from None
            if session.transport.is_closed:
                session.end()
            raise UnknownOutcome(f"{self.label} gave no result. {why}".rstrip(".")) from None
        except asyncio.CancelledError:
            await exchange.abandon()
            raise

    def value(self, result: types.CallToolResult, *, note: str = "") -> object:
        """Return a call's text and images, below a note. Raises if the result is an error."""
        assert self._session
        if note:
            result.content.insert(0, types.TextContent(text=note))
        return value_of(result, self._session.transport.redact_secrets)

    def hold(self, exchange: Exchange) -> str:
        """Keep a call open for a while, though no run follows it. Return the id for `take_held`."""
        id = secrets.token_hex(16)

        def give_up() -> None:
            del self._held[id]
            exchange.task.cancel()

        exchange.report = lambda text: None
        self._held[id] = (exchange, asyncio.get_running_loop().call_later(HOLD_SECONDS, give_up))
        return id

    def take_held(self, id: str, report: Callable[[str], None]) -> Exchange | None:
        """Return a call that was kept open, or None if it is not here or has failed meanwhile."""
        if id not in self._held:
            return None
        exchange, timer = self._held.pop(id)
        timer.cancel()
        exchange.report = report
        is_cut_off = not exchange.task.done() and not self._session_of[exchange].alive
        return None if is_cut_off or exchange.has_failed else exchange

    async def read(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Return the result of requests that change nothing. Raise `ToolError` if they fail."""
        session = await self.ready()
        try:
            with self._in_use(), _without_baggage(), anyio.fail_after(self._read_timeout):
                return await request(session.client.result())
        except Exception as error:
            session.listed_at = 0
            raise ToolError(f"{self.label} gave no result. {session.explain(error, self._read_timeout)}") from None

    @property
    def _calls(self) -> int:
        return len(self._session.exchanges) if self._session else 0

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
        for pending in (self._idle, self._refreshing, *(timer for _, timer in self._held.values())):
            if pending:
                pending.cancel()
        if self._session:
            self._session.end()
        calls = [each.task for each in self._session_of]
        await asyncio.gather(*self._session_tasks, return_exceptions=True)
        for each in calls:
            each.cancel()
        await asyncio.gather(*calls, return_exceptions=True)


class McpConnections:
    """One runtime's connections to one server, keyed by who shares each."""

    def __init__(self) -> None:
        self._by_key: dict[tuple[Hashable, ...], McpConnection] = {}

    def of(self, key: tuple[Hashable, ...], make: Callable[[], McpConnection]) -> McpConnection:
        """Return the connection for a key. Before making a new one, end the least recently used if there are too
        many.
        """
        if (found := self._by_key.pop(key, None)) is None:
            self._by_key = {key: each for key, each in self._by_key.items() if each.live}
            for each in list(self._by_key.values())[: 1 - MAX_CONNECTIONS]:
                each.disconnect_if_idle()
        self._by_key[key] = found = found or make()
        return found

    def disconnect(self, prefix: tuple[Hashable, ...]) -> None:
        """End the idle sessions whose keys begin so."""
        for key, each in self._by_key.items():
            if key[: len(prefix)] == prefix:
                each.disconnect_if_idle()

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
