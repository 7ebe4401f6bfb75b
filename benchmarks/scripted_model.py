"""A stateless, scripted Chat Completions server that streams on loopback. It prints its port and serves until killed.

The prompt is the script: `steps=N [delay_ms=D] [tokens=T]`. A request that holds k < N tool results gets one call of
`step` with `{"i": k}`; otherwise the answer is "done N". The delay comes before the first byte. Each reply begins with
T words, one in each chunk, at 50 a second.

To stay cheap on megabyte bodies a request is scanned, not parsed. That is sound for JSON: a quote inside a string is
always escaped, so `"role":"tool"` cannot occur in one.
"""

import asyncio
import itertools
import json
import re

TOOL_RESULT = re.compile(rb'"role"\s*:\s*"tool"')
SCRIPT = re.compile(rb"steps=(\d+)(?: delay_ms=(\d+))?(?: tokens=(\d+))?")
WORD = b'data: {"object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":"word "}}]}\n\n'
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
reply_ids = itertools.count()


def reply(body, steps):
    done = len(TOOL_RESULT.findall(body))
    if done < steps:
        call = {"index": 0, "id": f"call_{done}", "type": "function", "function": {"name": "step", "arguments": ""}}
        first = {"role": "assistant", "content": None, "tool_calls": [call]}
        second = {"tool_calls": [{"index": 0, "function": {"arguments": f'{{"i": {done}}}'}}]}
    else:
        first, second = {"role": "assistant", "content": ""}, {"content": f"done {steps}"}
    deltas = [(first, None), (second, None), ({}, "tool_calls" if done < steps else "stop")]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]} for delta, reason in deltas]
    prompt = len(body) // 4
    chunks += [{"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": 8, "total_tokens": prompt + 8}}]
    head = {"id": f"chatcmpl-{next(reply_ids)}", "object": "chat.completion.chunk", "created": 1, "model": "scripted"}
    events = [*(json.dumps(head | chunk, separators=(",", ":")).encode() for chunk in chunks), b"[DONE]"]
    return b"".join([STREAM_HEAD, *(b"%x\r\ndata: %s\n\n\r\n" % (len(e) + 8, e) for e in events), b"0\r\n\r\n"])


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


async def stream_words(writer, count):
    writer.write(STREAM_HEAD)
    for _ in range(count):
        writer.write(b"%x\r\n%s\r\n" % (len(WORD), WORD))
        await asyncio.sleep(0.02)


async def serve(reader, writer):
    try:
        while True:
            body = await read_request(reader)
            if not (script := SCRIPT.search(body)):  # A client may first ask what kind of server this is.
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
                continue
            steps, delay_ms, tokens = script.groups()
            if delay_ms:
                await asyncio.sleep(int(delay_ms) / 1000)
            if tokens:
                await stream_words(writer, int(tokens))
            writer.write(reply(body, int(steps)).removeprefix(STREAM_HEAD if tokens else b""))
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
