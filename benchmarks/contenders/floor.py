"""The least that a durable loop can cost: encode each message once, append it to SQLite, join the bytes.

WAL with `synchronous=FULL`, and two commits a step: the reply, which doubles as the intent, then the result. Runs that
are ready together share a commit. A call with no result never runs again. It has no retries, budgets, events or
ownership, and it commits on the event loop, so a product sits above it.
"""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

import aiohttp
import msgspec

from . import workload


class Function(msgspec.Struct):
    arguments: str = ""


class CallPart(msgspec.Struct):
    function: Function
    id: str | None = None


class Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[CallPart] = []


class Choice(msgspec.Struct):
    delta: Delta


class Chunk(msgspec.Struct):
    choices: list[Choice]


encode, decode, decode_chunk = msgspec.json.encode, msgspec.json.decode, msgspec.json.Decoder(Chunk).decode
SCHEMA = {"type": "object", "properties": {"i": {"type": "integer"}}, "required": ["i"]}
TOOL = encode({"type": "function", "function": {"name": "step", "description": "Do step i.", "parameters": SCHEMA}})
HEAD = b'{"model":"scripted","stream":true,"stream_options":{"include_usage":true},"tools":[%s],"messages":[' % TOOL


class Loop:
    def __init__(self, db, http):
        self.db, self.http, self.pending = db, http, None
        db.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL;"
            "CREATE TABLE IF NOT EXISTS log(run TEXT, position INT, body BLOB, PRIMARY KEY(run, position))"
        )

    async def run(self, run_id, prompt, show=None):
        parts = [HEAD]
        await self.append(run_id, parts, role="user", content=prompt)
        return await self.drive(run_id, parts, show)

    def follow(self, run_id, prompt):
        return workload.shown_by(lambda show: self.run(run_id, prompt, show))

    async def resume(self, run_id, prompt):
        rows = self.db.execute("SELECT body FROM log WHERE run=? ORDER BY position", (run_id,))
        parts = [HEAD, *(body for (body,) in rows)]
        for call in decode(parts[-1].lstrip(b",")).get("tool_calls", ()):
            await self.append(run_id, parts, role="tool", tool_call_id=call["id"], content="Interrupted.")
        return await self.drive(run_id, parts)

    async def drive(self, run_id, parts, show=None):
        while True:
            text, call_id, arguments = await self.ask(parts, show)
            if not call_id:
                await self.append(run_id, parts, role="assistant", content=text)
                return text
            call = {"id": call_id, "type": "function", "function": {"name": "step", "arguments": arguments}}
            await self.append(run_id, parts, role="assistant", tool_calls=[call])
            result = await workload.step(**decode(arguments))
            await self.append(run_id, parts, role="tool", tool_call_id=call_id, content=result)

    async def ask(self, parts, show):
        text, call_id, arguments, rest = "", None, "", b""
        async with self.http.post(workload.BASE_URL + "/chat/completions", data=b"".join([*parts, b"]}"])) as response:
            async for data in response.content.iter_any():
                *events, rest = (rest + data).split(b"\n\n")
                for choice in (c for e in events if e != b"data: [DONE]" for c in decode_chunk(e[6:]).choices):
                    text += choice.delta.content or ""
                    if show and choice.delta.content:
                        show(choice.delta.content)
                    for part in choice.delta.tool_calls:
                        call_id, arguments = call_id or part.id, arguments + part.function.arguments
        return text, call_id, arguments

    async def append(self, run_id, parts, **message):
        parts.append((b"," if len(parts) > 1 else b"") + encode(message))
        self.db.execute("INSERT INTO log VALUES(?,?,?)", (run_id, len(parts), parts[-1]))
        self.pending = self.pending or asyncio.ensure_future(self.commit())
        await self.pending

    async def commit(self):
        self.pending = None
        self.db.commit()


@asynccontextmanager
async def contender():
    connector, headers = aiohttp.TCPConnector(limit=0), {"content-type": "application/json"}
    async with aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True) as http:
        with closing(sqlite3.connect(workload.STORE)) as db:
            loop = Loop(db, http)
            yield loop.run, loop.resume, loop.follow


workload.main(contender)
