"""The transport of the protocol's first version: one stream of events for all replies, and a POST for each message."""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
from mcp import types
from mcp.client.sse import sse_client
from mcp.shared.message import SessionMessage

from backstay.integrations.mcp.transports import MAX_MESSAGE, BoundedHttpClient, HttpTransport
from backstay.loop.invocation import describe


class SseTransport(HttpTransport):
    """Talks to a server over SSE. The session is over once its stream ends."""

    has_handshake_only = True
    other_transport = "http"

    @contextlib.asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)

        async def forward(events: Any) -> None:
            try:
                async for each in events:
                    deliver.send_nowait(each)
            finally:
                self.is_closed = True
                deliver.close()

        def client(*_: Any, **__: Any) -> httpx2.AsyncClient:
            return _SseHttpClient(self, deliver)

        with deliver, incoming:
            opening = sse_client(self.url, httpx_client_factory=client, max_sse_event_size=MAX_MESSAGE)
            async with opening as (events, outgoing):
                forwarding = asyncio.create_task(forward(events))
                try:
                    yield incoming, outgoing
                finally:
                    forwarding.cancel()


class _SseHttpClient(BoundedHttpClient):
    """Makes a POST that fails the error of its request. The library would leave that waiting, and send no more."""

    def __init__(self, transport: SseTransport, deliver: Any) -> None:
        super().__init__(transport)
        self._deliver = deliver

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        error = types.ErrorData(code=types.CONNECTION_CLOSED, message="The message was not accepted")
        try:
            response = await super().send(request, **options)
        except httpx2.HTTPError as failure:
            error.message = describe(failure)
        else:
            if not response.is_error:
                return response
            with contextlib.suppress(ValueError):
                error = types.JSONRPCError.model_validate_json(response.content).error
        sent = json.loads(request.content)
        if "method" in sent and "id" in sent:
            with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                self._deliver.send_nowait(SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=sent["id"], error=error)))
        return httpx2.Response(202, request=request)
