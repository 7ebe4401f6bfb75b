"""Server-sent events. A frame is made only when the client has room for it, so a slow client holds nothing up."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from backstay import BackstayError
from backstay.server.site import Site

KEEP_ALIVE = 15


def stream(request: Request, frames: AsyncIterator[bytes]) -> Response:
    """It ends with its frames, when the client leaves or is no longer who they were, or when the server stops."""
    return _Stream(request, frames)


class _Stream(Response):
    def __init__(self, request: Request, frames: AsyncIterator[bytes]) -> None:
        self._site: Site = request.app.state.site
        self._state, self._frames = request.state, frames
        self.media_type, self.status_code, self.background = "text/event-stream", 200, None
        self.init_headers({"X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(frame: bytes) -> None:
            await send({"type": "http.response.body", "body": frame, "more_body": bool(frame)})

        async def pump() -> None:
            with contextlib.suppress(BackstayError, OSError):  # the client hears why when it comes back
                async for frame in self._frames:
                    await write(frame)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def keep_alive() -> None:
            with contextlib.suppress(BackstayError, HTTPException, OSError):
                await asyncio.sleep(KEEP_ALIVE)
                while await self._state.caller_now() == self._state.caller:
                    await write(b":\n\n")
                    await asyncio.sleep(KEEP_ALIVE)

        with self._site.holding(self._state.caller, "streams", self._site.limits.streams):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            tasks = [self._site.until_stopped(each()) for each in (pump, watch, keep_alive)]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        for task in (each for each in done if not each.cancelled()):
            task.result()
        with contextlib.suppress(OSError):
            await write(b"")
