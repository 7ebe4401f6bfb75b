"""A loopback HTTP server that plays back answers, and made-up answers in each provider's protocol."""

import asyncio
import json
import time
from dataclasses import dataclass, field

from aiohttp import web

HANG = object()  # Send nothing more, and keep the connection open.
DROP = object()  # Cut the connection.


@dataclass
class Answer:
    """Each piece is bytes or text to send, seconds to pause, an `asyncio.Event` to wait for, `HANG` or `DROP`."""

    pieces: object
    status: int = 200
    headers: dict = field(default_factory=dict)


@dataclass
class Seen:
    url: str
    headers: dict
    body: object
    at: float
    port: int


class Server:
    """`async with Server(answers) as server`. Answers are used in order, and the last one is repeated.

    An answer may be a function of the request's body.
    """

    def __init__(self, *answers):
        self.answers = list(answers)
        self.requests = []
        self.pages = {}  # The JSON for a GET, by path.
        self.pages_asked = []

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def seen(self, count):
        while len(self.requests) < count:
            await asyncio.sleep(0.005)

    async def _handle(self, request):
        if request.method == "GET":
            self.pages_asked.append(request.path)
            return web.json_response(self.pages.get(request.path), status=200 if request.path in self.pages else 404)
        headers = {name.lower(): value for name, value in request.headers.items()}
        body, port = json.loads(await request.content.read()), request.transport.get_extra_info("peername")[1]
        self.requests.append(Seen(request.raw_path, headers, body, time.monotonic(), port))
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        answer = answer(body) if callable(answer) else answer
        answer = answer if isinstance(answer, Answer) else Answer([answer])
        response = web.StreamResponse(status=answer.status, headers=answer.headers)
        await response.prepare(request)
        try:
            for piece in answer.pieces:
                if piece is DROP:
                    request.transport.close()
                elif piece is HANG or isinstance(piece, asyncio.Event):
                    await (asyncio.Event() if piece is HANG else piece).wait()
                elif isinstance(piece, float):
                    await asyncio.sleep(piece)
                else:
                    await response.write(piece.encode() if isinstance(piece, str) else piece)
                    await asyncio.sleep(0)
        except ConnectionError:
            pass  # The client has seen enough.
        return response


def sse(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events)


def error(status, message, headers=None, **fields):
    return Answer([json.dumps({"error": {"message": message, **fields}})], status, headers or {})


def chunk(finish=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish}]}


def chat(*texts, finish="stop"):
    usage = {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}
    return sse(*(chunk(content=text) for text in texts), chunk(finish), usage, "[DONE]")


def says(provider, text="Hello"):
    """A whole reply, not streamed."""
    message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
    replies = {
        "anthropic": {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"},
        "google": {"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}]},
        "openai": {"status": "completed", "output": [message]},
    }
    replies["azure"] = replies["openai"]
    return json.dumps(replies.get(provider, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}))
