"""Server-sent events. A frame is made only when the client has room for it, so a slow client holds nothing up."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from backstay import BackstayError
from backstay.server.state import AppState

KEEP_ALIVE = 15
# Sending does not wait while the socket has room, so without a pause a backlog would go on to a client that has left.
# asyncio logs each write to a lost connection after the first five.
_FRAMES_PER_PAUSE = 4


def stream(request: Request, frames: AsyncIterator[bytes]) -> Response:
    """Return a response that sends the frames.

    It ends with them, when the client leaves, when the caller's identity or roles change, or when the server stops.
    """
    return _Stream(request, frames)


class _Stream(Response):
    def __init__(self, request: Request, frames: AsyncIterator[bytes]) -> None:
        self._app_state: AppState = request.app.state.backstay
        self._request_state = request.state
        self._frames = frames
        self.media_type = "text/event-stream"
        self.status_code = 200
        self.background = None
        self.init_headers({"X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(frame: bytes) -> None:
            await send({"type": "http.response.body", "body": frame, "more_body": bool(frame)})

        async def send_frames() -> None:
            sent = 0
            with contextlib.suppress(BackstayError, OSError):  # The client gets the error when it reconnects.
                async for frame in self._frames:
                    await write(frame)
                    if (sent := sent + 1) % _FRAMES_PER_PAUSE == 0:
                        await asyncio.sleep(0)

        async def wait_for_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def keep_alive() -> None:
            with contextlib.suppress(BackstayError, HTTPException, OSError):
                await asyncio.sleep(KEEP_ALIVE)
                while await self._request_state.caller_now() == self._request_state.caller:
                    await write(b":\n\n")
                    await asyncio.sleep(KEEP_ALIVE)

        with self._app_state.hold_slot(self._request_state.caller, "streams", self._app_state.limits.streams):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            tasks = [self._app_state.until_stopped(each()) for each in (send_frames, wait_for_disconnect, keep_alive)]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        for task in (each for each in done if not each.cancelled()):
            task.result()
        with contextlib.suppress(OSError):
            await write(b"")
