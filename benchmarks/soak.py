"""One `backstay serve` process under steady, mixed use. Exits 1 if it grows, logs or loses anything. Linux only.

Clients chat, reconnect, leave, cancel, approve, give deferred results, run workflows, upload, watch and delete.
"""

import argparse
import asyncio
import collections
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from backstay import Agent, AsyncRuntime, Deferred, Flow, ToolContext, tool, workflow
from benchmarks import serving
from benchmarks.serving import WORDS, ask, converse

MAX_GROWTH_MB, MAX_GROWTH = 25, 5
SAMPLES, CLIENTS = 12, 8


@tool(approval=True)
async def pay() -> str:
    """Pay an invoice."""
    return "paid"


@tool
async def file_claim(ctx: ToolContext) -> Deferred[str]:
    """File a claim."""
    return Deferred(ctx.idempotency_key)


def __getattr__(name):
    """The served app."""
    if name != "runtime":
        raise AttributeError(name)
    tools = {"talker": serving.count_tasks, "payer": pay, "claimer": file_claim}
    agents = {name: Agent(name, model=serving.model(), tools=[each]) for name, each in tools.items()}

    @workflow
    async def pipeline(flow: Flow, prompt: str) -> str:
        await flow.map(agents["talker"], [prompt, prompt])
        await flow.sleep(0.1)
        return f"{await flow.call(pay)} {await flow.wait_for(flow.info.id, type=str)}"

    return AsyncRuntime(agents=[*agents.values(), pipeline])


def sample_files():
    from tests.documents import samples  # Not at the top, where its libraries would count as the server's memory.

    return {"notes.txt": b"Ship in May", "sales.xlsx": samples.workbook({"A1": 7}), "plot.ipynb": samples.notebook()}


class Visitor:
    """Each visit returns its run, or raises if the run did not end as it should."""

    VISITS = ("chat", "reconnect", "cancel", "approve", "resolve", "pipeline", "upload", "watch")

    def __init__(self, clients, chance):
        self._member, self._admin, self._chance = clients["member"], clients["admin"], chance
        self._files = sample_files()

    async def visit(self, kind):
        run = await getattr(self, kind)()
        for path in ("threads", f"threads/{run['thread']}/messages", f"runs/{run['id']}/timeline"):
            await ask(self._member, "GET", path)
        if self._chance.random() < 0.1:
            await ask(self._member, "DELETE", f"threads/{run['thread']}")

    async def chat(self, drop=False):
        run = await converse(self._member, drop=drop)
        assert run["whole"], run
        return run

    async def reconnect(self):
        return await self.chat(drop=True)

    async def cancel(self):
        run = await self._start("talker")
        async with self._member.get(f"runs/{run['id']}/events") as response:
            await response.content.readany()
        await ask(self._member, "POST", f"runs/{run['id']}/cancel")
        return await self._finish(run, None)

    async def approve(self):
        return await self._finish(await self._start("payer"), "paid " + "".join(WORDS))

    async def resolve(self):
        return await self._finish(await self._start("claimer"), "settled " + "".join(WORDS))

    async def pipeline(self):
        return await self._finish(await self._start("pipeline"), "paid settled")

    async def upload(self):
        name = self._chance.choice(list(self._files))
        async with self._member.post("uploads", params={"name": name}, data=self._files[name]) as response:
            uploads = [(await response.json())["id"]]
        return await self._finish(await self._start("payer", uploads=uploads), "paid " + "".join(WORDS))

    async def watch(self):
        """Follow a waiting run and two lists on the live stream, and leave while the stream is open."""
        run = await self._start("claimer")
        async with self._member.get(f"live?topic=approvals&topic=threads&follow=0:{run['id']}") as response:
            while await response.content.readline() != b"event: run\n":
                assert not response.content.at_eof()
        return await self._finish(run, "settled " + "".join(WORDS))

    async def _start(self, agent, **more):
        return json.loads(await ask(self._member, "POST", "runs", {"agent": agent, "prompt": "Talk", **more}))

    async def _finish(self, run, output):
        """Give the run all that it waits for, and compare its output."""
        while run["status"] in ("queued", "running", "waiting"):
            for wait in run["waits"]:
                if wait["approval"]:
                    await ask(self._admin, "POST", f"approvals/{wait['approval']}/approve", {})
                elif wait["kind"] == "result":
                    await ask(self._admin, "POST", "waits/resolve", {"key": wait["key"], "result": "settled"})
            await asyncio.sleep(0.1)
            run = json.loads(await ask(self._member, "GET", f"runs/{run['id']}?wait=30"))
        assert output is None or run["output"] == output, run
        return run


async def soak(store, minutes, share):
    """Visit in rounds, and sample the server between them."""
    chance, readings, done, failed = random.Random(0), [], collections.Counter(), 0
    print("| minute | visits | MB | descriptors | tasks | threads |\n| --- | --- | --- | --- | --- | --- |")
    async with serving.serving(store, "benchmarks.soak:runtime") as (provider, server, process, clients):
        provider.delay, began, visitor = 0.005, time.monotonic(), Visitor(clients, chance)
        greeting, cpu_before = server.log, sum(process.cpu_times()[:2])
        while len(readings) < SAMPLES:
            done.update(kinds := chance.choices(Visitor.VISITS, k=CLIENTS))
            visits = (asyncio.wait_for(visitor.visit(kind), 120) for kind in kinds)
            for kind, error in zip(kinds, await asyncio.gather(*visits, return_exceptions=True), strict=True):
                if error:
                    failed += 1
                    print(f"{kind} failed: {error!r}", flush=True)
            await asyncio.sleep(began + (sum(process.cpu_times()[:2]) - cpu_before) / share - time.monotonic())
            if (minute := (time.monotonic() - began) / 60) >= minutes * (len(readings) + 1) / SAMPLES:
                await asyncio.sleep(2)  # Idle connections close.
                tasks = int((await converse(clients["member"]))["text"].split()[0])
                now = (round(process.memory_info().rss / 1e6), process.num_fds(), tasks, process.num_threads())
                readings.append(now)
                print(f"| {minute:.1f} | {done.total():,} | {' | '.join(map(str, now))} |", flush=True)
        log = server.log.removeprefix(greeting)
    # The first third warms caches up.
    memory, descriptors, tasks, threads = (min(each[8:]) - max(each[2:4]) for each in zip(*readings, strict=True))
    print(
        f"\n{dict(done)}\n{log}\nAfter the first third it grew by {memory} MB (target: under {MAX_GROWTH_MB}), and by "
        f"{descriptors} descriptors, {tasks} tasks and {threads} threads (target: at most {MAX_GROWTH} each). "
        f"{failed} visits failed, and it logged {len(log.splitlines())} lines (target: 0 each)."
    )
    return memory < MAX_GROWTH_MB and max(descriptors, tasks, threads) <= MAX_GROWTH and not failed and not log


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--share", type=float, default=0.15, help="the share of one core that the server is to use")
    parser.add_argument("--store", help="a PostgreSQL URL, in place of a temporary SQLite file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return not asyncio.run(soak(options.store or Path(folder) / "soak.db", options.minutes, options.share))


if __name__ == "__main__":
    sys.exit(main())
