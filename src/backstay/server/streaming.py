"""Server-sent events. A frame is made only when the client has room for it, so a slow client holds nothing up."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from backstay.core.errors import BackstayError
from backstay.server.errors import Refusal
from backstay.server.site import Site

KEEP_ALIVE = 15


def stream(request: Request, frames: AsyncIterator[bytes]) -> Response:
    """It ends with its frames, when the client leaves, or when the server stops."""
    site, caller = request.app.state.site, request.state.caller
    if site.streams[who := (caller.tenant, caller.id)] >= site.limits.streams:
        message = f"{caller.id} has {site.limits.streams:,} streams open, which is the limit. Close some."
        raise Refusal(429, "TooManyRequests", message, {"Retry-After": "1"})
    return _Stream(site, who, frames)


class _Stream(Response):
    def __init__(self, site: Site, who: object, frames: AsyncIterator[bytes]) -> None:
        self._site, self._who, self._frames = site, who, frames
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
            with contextlib.suppress(OSError):
                while True:
                    await asyncio.sleep(KEEP_ALIVE)
                    await write(b":\n\n")

        self._site.streams[self._who] += 1
        tasks: list[asyncio.Task[None]] = []
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            tasks += map(self._site.until_stopped, (each() for each in (pump, watch, keep_alive)))
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in (each for each in done if not each.cancelled()):
                task.result()
        finally:
            self._site.streams[self._who] -= 1
            if not self._site.streams[self._who]:
                del self._site.streams[self._who]
            for task in tasks:
                task.cancel()
        with contextlib.suppress(OSError):
            await write(b"")
