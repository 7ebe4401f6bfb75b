"""One `backstay serve` process under load, with its model behind real HTTP. Exits 1 on a miss. Linux only.

streams   many runs stream at once, each to a client of its own: no event may be lost, in under 500 MB
lists     the lists must be as quick with ten times the runs
--soak    instead, a mixed load for some minutes: memory, descriptors and tasks must not grow
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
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

MAX_MB, MAX_RATIO, MAX_GROWTH_MB = 500, 1.5, 25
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


def __getattr__(name):
    """The served app."""
    if name != "runtime":
        raise AttributeError(name)
    model = Model("openai-chat:scripted", base_url=os.environ["MODEL_URL"], price=Price(input=1, output=1))
    return AsyncRuntime(agents=[Agent("talker", model=model, tools=[count_tasks])], max_concurrent_runs=10_000)


class Provider:
    """Has a tool called, and then streams its result and `WORDS`. No reply goes on until `together` have begun."""

    def __init__(self):
        self.together, self.begun, self.delay, self.all_begun = 1, 0, 0.1, asyncio.Event()

    async def answer(self, request):
        last, response = (await request.json())["messages"][-1], web.StreamResponse()
        await response.prepare(request)
        usage = {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 50}}
        call = {"index": 0, "id": "c", "type": "function", "function": {"name": "count_tasks", "arguments": "{}"}}
        with contextlib.suppress(ConnectionError):  # the run was cancelled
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
async def serving(store):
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
        server = Served("--app", "benchmarks.serving:runtime", "--store", store, "--rate", 10**9, env=env)
        stack.enter_context(server)
        clients = {}
        for name, token in tokens.items():
            how = {
                "connector": aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
                "timeout": aiohttp.ClientTimeout(1800),
            }
            how |= {"headers": {"Authorization": f"Bearer {token}"}, "raise_for_status": True}
            clients[name] = await stack.enter_async_context(aiohttp.ClientSession(f"{server.url}/v1/", **how))
        yield provider, psutil.Process(server.process.pid), clients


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
    async with serving(store) as (provider, process, clients):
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
            servers.append((await stack.enter_async_context(serving(folder / f"{size}.db")))[2])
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


async def soak(store, minutes):
    """Rounds of 50 clients that stream, reconnect, leave, cancel, list and delete. It is sampled between rounds."""
    chance, samples, broken, done = random.Random(0), [], 0, 0

    async def visit(client, kind):
        if kind < 0.8:
            run = await converse(client, drop=kind < 0.2)
        else:
            run = json.loads(await ask(client, "POST", "runs", {"agent": "talker", "prompt": "Talk"}))
            async with client.get(f"runs/{run['id']}/events") as response:
                await response.content.readany()
            await ask(client, "POST", f"runs/{run['id']}/cancel")
        for path in ("threads", f"threads/{run['thread']}/messages", f"runs/{run['id']}/timeline"):
            await ask(client, "GET", path)
        if 0.7 < kind < 0.8:
            await ask(client, "DELETE", f"threads/{run['thread']}")
        return not run.get("whole", True)

    print("| minute | runs | MB | descriptors | tasks | threads |\n| --- | --- | --- | --- | --- | --- |")
    async with serving(store) as (provider, process, clients):
        provider.delay, began = 0.005, time.monotonic()
        for sample in range(1, 13):
            while len(samples) < sample:
                broken += sum(await asyncio.gather(*(visit(clients["member"], chance.random()) for _ in range(50))))
                done += 50
                if (minute := (time.monotonic() - began) / 60) >= minutes * sample / 12:
                    await asyncio.sleep(2)  # idle connections close
                    tasks = int((await converse(clients["member"]))["text"].split()[0])
                    now = (round(process.memory_info().rss / 1e6), process.num_fds(), tasks, process.num_threads())
                    samples.append(now)
                    print(f"| {minute:.1f} | {done:,} | {' | '.join(map(str, now))} |", flush=True)
    # The first third warms caches up.
    memory, descriptors, tasks, _ = (min(each[8:]) - max(each[2:4]) for each in zip(*samples, strict=True))
    print(
        f"\nAfter the first third it grew by {memory} MB (target: under {MAX_GROWTH_MB}), {descriptors} descriptors "
        f"and {tasks} tasks (target: at most 5 each). {broken} streams lost an event (target: 0)."
    )
    return memory < MAX_GROWTH_MB and max(descriptors, tasks) <= 5 and not broken


async def measure(options, folder):
    if options.soak:
        return await soak(folder / "soak.db", options.soak)
    met = not options.streams or await streams(folder / "streams.db", options.streams)
    return (not options.runs or await lists(folder, options.runs)) and met


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=1000, help="concurrent streamed runs; 0 for none")
    parser.add_argument(
        "--runs", type=int, default=100_000, help="the larger store for the lists, 50,000 or more; 0 for none"
    )
    parser.add_argument("--soak", type=float, metavar="MINUTES")
    options, most = parser.parse_args(), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as folder:
        return not asyncio.run(measure(options, Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
