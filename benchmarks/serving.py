"""One `backstay serve` process under load, with its model behind real HTTP. Exits 1 on a miss. Linux only.

streams   many runs stream at once, each to a client of its own: no event may be lost, in under 500 MB
lists     the lists must be as quick with ten times the runs
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from backstay import Agent, AsyncRuntime, Caller, Model, Price, Runtime, tool
from backstay.testing import ScriptedModel
from tests.models.server import chunk, sse
from tests.server.serving import Served, events_in

MAX_MB, MAX_RATIO = 500, 1.5
WORDS = [f"word{n} " for n in range(50)]
LISTS = {
    "member": ("runs", "runs?status=waiting", "runs?agent=absent", "runs?thread={thread}", "runs?cursor={run}"),
    "admin": ("runs?everyone=true", "runs?everyone=true&status=waiting", "threads?everyone=true", "approvals"),
    "other": ("runs?everyone=true", "threads?everyone=true"),
}
LISTS["member"] += ("threads", "threads?cursor={thread}", "threads?q=absent", "threads/{thread}/messages")


@tool(effect="read")
async def count_tasks() -> str:
    """Count the server's tasks."""
    return str(len(asyncio.all_tasks()))


def model():
    return Model("openai-chat:scripted", base_url=os.environ["MODEL_URL"], price=Price(input=1, output=1))


def __getattr__(name):
    """The served app."""
    if name != "runtime":
        raise AttributeError(name)
    return AsyncRuntime(agents=[Agent("talker", model=model(), tools=[count_tasks])], max_concurrent_runs=10_000)


class Provider:
    """Calls the first tool, and then streams its result and `WORDS`. No reply goes on until `together` have begun."""

    def __init__(self):
        self.together, self.begun, self.delay, self.all_begun = 1, 0, 0.1, asyncio.Event()

    async def answer(self, request):
        body, response = await request.json(), web.StreamResponse()
        last, name = body["messages"][-1], body["tools"][0]["function"]["name"]
        usage = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 50}}
        call = {"index": 0, "id": "c", "type": "function", "function": {"name": name, "arguments": "{}"}}
        with contextlib.suppress(ConnectionError):  # the run was cancelled
            await response.prepare(request)
            if last["role"] != "tool":
                await response.write(sse(chunk("tool_calls", tool_calls=[call]), usage, "[DONE]").encode())
                return response
            self.begun += 1
            if self.begun >= self.together:
                self.all_begun.set()
            for word in (f"{last['content']} ", *WORDS):
                await response.write(sse(chunk(content=word)).encode())
                await self.all_begun.wait()
                await asyncio.sleep(self.delay)
            await response.write(sse(chunk("stop"), usage, "[DONE]").encode())
        return response


@contextlib.asynccontextmanager
async def serving(store, served_app="benchmarks.serving:runtime"):
    provider, app = Provider(), web.Application()
    app.router.add_post("/chat/completions", provider.answer)
    await (runner := web.AppRunner(app, shutdown_timeout=1)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    with Runtime(store) as rt:
        users = {"member": ("acme", "member"), "admin": ("acme", "admin"), "other": ("small", "admin")}
        tokens = {name: rt.users.add(name, tenant=tenant, roles=[role]) for name, (tenant, role) in users.items()}
    env = {**os.environ, "MODEL_URL": f"http://127.0.0.1:{runner.addresses[0][1]}"}
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        server = Served("--app", served_app, "--store", store, "--rate", 10**9, env=env)
        stack.enter_context(server)
        clients = {}
        for name, token in tokens.items():
            how = {
                "connector": aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
                "timeout": aiohttp.ClientTimeout(1800),
            }
            how |= {"headers": {"Authorization": f"Bearer {token}"}, "raise_for_status": True}
            clients[name] = await stack.enter_async_context(aiohttp.ClientSession(f"{server.url}/v1/", **how))
        yield provider, server, psutil.Process(server.process.pid), clients


async def ask(client, method, path, body=None):
    async with client.request(method, path, json=body) as response:
        return await response.text()


async def converse(client, *, drop=False):
    """One streamed run, and whether all its entries and words arrived. With `drop`, the client reconnects half-way."""
    run = json.loads(await ask(client, "POST", "runs", {"agent": "talker", "prompt": "Talk"}))
    seen, path = [], f"runs/{run['id']}/events"
    if drop:
        async with client.get(path) as response:
            while not any(each["type"] == "text_delta" for each in seen):
                seen += events_in((await response.content.readuntil(b"\n\n")).decode().splitlines())
    last = max((each["id"] or 0 for each in seen), default=0)
    async with client.get(path, headers={"Last-Event-ID": str(last)}) as response:
        seen += events_in((await response.text()).splitlines())
    text, ids = "", [each["id"] for each in seen if each.get("id")]
    for each in seen:
        text = "" if each["type"] == "reset" else text + each["text"] if each["type"] == "text_delta" else text
    whole = ids == list(range(1, len(ids) + 1)) and text == seen[-2].get("output") and text.endswith("".join(WORDS))
    return run | {"whole": whole and seen[-1] == {"type": "end"}, "events": len(seen), "text": text}


async def streams(store, count):
    async with serving(store) as (provider, _, process, clients):
        provider.together, began = count, time.monotonic()
        runs = await asyncio.gather(*(converse(clients["member"], drop=n % 10 == 0) for n in range(count)))
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6
        lost, cpu = sum(not run["whole"] for run in runs), sum(process.cpu_times()[:2])
    print(
        f"{count:,} runs streamed at once, a tenth reconnecting: {sum(run['events'] for run in runs):,} events in "
        f"{time.monotonic() - began:.1f} s ({cpu:.1f} CPU s), {lost} streams with a gap or a repeat (target: 0), "
        f"peak {peak:.0f} MB (target: under {MAX_MB})"
    )
    return not lost and peak < MAX_MB


async def fill(store, size):
    """Real runs. The oldest sixty are the small tenant's, so that its lists have the farthest to look."""
    agent, numbers = Agent("talker", model=ScriptedModel(["Done."])), iter(range(size))

    async def work():
        for n in numbers:
            caller = Caller("other", tenant="small") if n < 60 else Caller("member", tenant="acme")
            await rt.run(agent, f"Request {n}", run_id=f"run{n}", thread=f"thread{n}", caller=caller)
            agent.model.requests.clear()

    async with AsyncRuntime(store) as rt:
        await asyncio.gather(*(work() for _ in range(64)))


async def lists(folder, most):
    """Two stores, asked in turn, so that noise falls on both alike."""
    sizes, times = (most // 10, most), {}
    async with contextlib.AsyncExitStack() as stack:
        servers = []
        for size in sizes:
            await fill(folder / f"{size}.db", size)
            servers.append((await stack.enter_async_context(serving(folder / f"{size}.db")))[-1])
        for who, path in ((who, path) for who, paths in LISTS.items() for path in paths):
            taken = ([], [])
            for _, place in itertools.product(range(25), (0, 1)):
                began, middle = time.perf_counter(), sizes[place] // 2
                await ask(servers[place][who], "GET", path.format(run=f"run{middle}", thread=f"thread{middle}"))
                taken[place].append(time.perf_counter() - began)
            times[who, path] = [statistics.median(each) * 1000 for each in taken]
    print(f"\n| list | as | median ms at {sizes[0]:,} runs | at {sizes[1]:,} |\n| --- | --- | --- | --- |")
    for (who, path), (few, many) in times.items():
        print(f"| {path} | {who} | {few:.1f} | {many:.1f} |")
    worst = max(many / few for few, many in times.values())
    print(f"\nThe worst ratio is {worst:.2f} (target: at most {MAX_RATIO})")
    return worst <= MAX_RATIO


async def measure(options, folder):
    met = not options.streams or await streams(folder / "streams.db", options.streams)
    return (not options.runs or await lists(folder, options.runs)) and met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=1000, help="concurrent streamed runs; 0 for none")
    parser.add_argument(
        "--runs", type=int, default=100_000, help="the larger store for the lists, 50,000 or more; 0 for none"
    )
    options, most = parser.parse_args(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as folder:
        return not asyncio.run(measure(options, Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
