"""A stateless, scripted Chat Completions server that streams on loopback. It prints its port and serves until killed.

The prompt is the script: `steps=N [delay_ms=D] [tokens=T [rate=R]]`. A request that holds k < N tool results gets one
call of `step` with `{"i": k}`; otherwise the answer is "done N". The delay comes before the first byte. Each reply
begins with T words, one in each chunk, at R a second, or else 50.

To stay cheap on megabyte bodies a request is scanned, not parsed. That is sound for JSON: a quote inside a string is
always escaped, so `"role":"tool"` cannot occur in one.
"""

import asyncio
import itertools
import json
import re

TOOL_RESULT = re.compile(rb'"role"\s*:\s*"tool"')
SCRIPT = re.compile(rb"steps=(\d+)(?: delay_ms=(\d+))?(?: tokens=(\d+))?(?: rate=(\d+))?")
PROSE = "Your order left our warehouse on Monday, and the carrier expects to deliver it before the end of this week."
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
reply_ids = itertools.count()


def event(reply_id, chunk):
    """One server-sent event, as a chunk of the HTTP body."""
    head = {"id": f"chatcmpl-{reply_id}", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
    data = json.dumps(head | chunk, separators=(",", ":")).encode() if chunk else b"[DONE]"
    return b"%x\r\ndata: %s\n\n\r\n" % (len(data) + 8, data)


def choice(delta, reason=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def reply(reply_id, body, steps):
    done = len(TOOL_RESULT.findall(body))
    if done < steps:
        call = {"index": 0, "id": f"call_{done}", "type": "function", "function": {"name": "step", "arguments": ""}}
        first = {"role": "assistant", "content": None, "tool_calls": [call]}
        second = {"tool_calls": [{"index": 0, "function": {"arguments": f'{{"i": {done}}}'}}]}
    else:
        first, second = {"role": "assistant", "content": ""}, {"content": f"done {steps}"}
    chunks = [choice(first), choice(second), choice({}, "tool_calls" if done < steps else "stop")]
    prompt = len(body) // 4
    chunks += [{"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": 8, "total_tokens": prompt + 8}}]
    return b"".join(event(reply_id, chunk) for chunk in [*chunks, None]) + b"0\r\n\r\n"


async def read_request(reader):
    lines = (await reader.readuntil(b"\r\n\r\n")).lower().split(b"\r\n")
    headers = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    if headers.get(b"transfer-encoding") != b"chunked":
        return await reader.readexactly(int(headers.get(b"content-length", 0)))
    parts = []
    while size := int(await reader.readline(), 16):
        parts.append((await reader.readexactly(size + 2))[:-2])
    await reader.readline()
    return b"".join(parts)


def words(count):
    return [f"{word} " for word in itertools.islice(itertools.cycle(PROSE.split()), count)]


async def stream_words(writer, reply_id, count, rate):
    writer.write(STREAM_HEAD)
    for word in words(count):
        writer.write(event(reply_id, choice({"content": word})))
        await asyncio.sleep(1 / rate)


async def serve(reader, writer):
    try:
        while True:
            body = await read_request(reader)
            if not (script := SCRIPT.search(body)):  # A client may first ask what kind of server this is.
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                continue
            steps, delay_ms, tokens, rate = script.groups()
            reply_id = next(reply_ids)
            if delay_ms:
                await asyncio.sleep(int(delay_ms) / 1000)
            if tokens:
                await stream_words(writer, reply_id, int(tokens), int(rate or 50))
            writer.write((b"" if tokens else STREAM_HEAD) + reply(reply_id, body, int(steps)))
            await writer.drain()
    except (asyncio.IncompleteReadError, ConnectionError):
        pass  # the client has gone
    finally:
        writer.close()


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=2048, limit=1 << 22)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
