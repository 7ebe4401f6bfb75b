"""A Chat Completions server on loopback that streams a script's replies and keeps its own bill."""

import asyncio
import json
import threading

from aiohttp import web

from backstay import Model, Price

PRICE = Price(input=1, output=5)


def model(url):
    return Model("openai-chat:scripted", base_url=url, api_key="", price=PRICE, max_output_tokens=256)


class Provider:
    """`script(messages)` gives a reply's text, its calls as (name, arguments), and how many tokens it counts as.

    A request is billed in full on arrival, whether or not its client lives to read the reply.
    """

    def __init__(self, script, *, pause, host="127.0.0.1"):
        self.requests = self.billed_micro = self.cut_streams = self.in_flight = self.most_in_flight = 0
        self.malformed = []
        self._script, self._pause, self._host = script, pause, host
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self):
        self._runner = web.ServerRunner(web.Server(self._serve, access_log=None), shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._host, 0, backlog=1024).start()
        self.url = f"http://{self._host}:{self._runner.addresses[0][1]}/v1"

    async def _serve(self, request):
        response, streamed = web.StreamResponse(headers={"content-type": "text/event-stream"}), False
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            chunks = self._reply(await request.json())
            await response.prepare(request)
            for chunk in chunks:
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
                streamed = True
                await asyncio.sleep(self._pause)
            await response.write_eof(b"data: [DONE]\n\n")
        except ConnectionError:
            self.cut_streams += streamed
        finally:
            self.in_flight -= 1
        return response

    def _reply(self, body):
        messages = body["messages"]
        if not _is_paired(messages):
            self.malformed.append(messages)
        text, calls, written = self._script(messages)
        usage = {
            "prompt_tokens": sum(5 + len(message.get("content") or "") // 4 for message in messages),
            "completion_tokens": min(written, body.get("max_tokens") or written),
        }
        self.requests += 1
        self.billed_micro += usage["prompt_tokens"] * PRICE.input + usage["completion_tokens"] * PRICE.output
        deltas = [{"role": "assistant", "content": text}]
        for index, (name, arguments) in enumerate(calls):
            whole = json.dumps(arguments)
            first = {"index": index, "id": f"call_{len(messages)}_{index}", "type": "function"}
            deltas += [{"tool_calls": [first | {"function": {"name": name, "arguments": whole[:5]}}]}]
            deltas += [{"tool_calls": [{"index": index, "function": {"arguments": whole[5:]}}]}]
        last = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if calls else "stop"}
        return [*({"choices": [{"index": 0, "delta": each}]} for each in deltas), {"choices": [last], "usage": usage}]


def _is_paired(messages):
    """Whether every call is followed by exactly one result, in order."""
    owed = []
    for message in messages:
        if message["role"] == "tool":
            if not owed or owed.pop(0) != message["tool_call_id"]:
                return False
        elif owed:
            return False
        else:
            owed = [call["id"] for call in message.get("tool_calls") or ()]
    return not owed
