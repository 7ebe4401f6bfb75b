"""What waiting runs cost an idle worker, and how soon it acts on a `resolve` in another process. Exits 1 on a miss.

Of every four runs, two wait for a result with a timeout, one sleeps and one waits for an approval. The worker is a new
process. Its memory is compared with that of a worker on a store where almost nothing waits.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import psutil

from backstay import Agent, AsyncRuntime, Deferred, Runtime, sleep, tool
from backstay.testing import ScriptedModel, call
from tests.postgres import server

CPU_TARGET, MEMORY_TARGET, DELAY_TARGET = 0.01, 20e6, 0.25
WEEK = timedelta(days=7)
FEW = 8


@tool
async def claim(number: int) -> Deferred[bool]:
    """File a claim."""
    return Deferred(key=f"claim-{number}", timeout=WEEK)


@tool(approval=True)
async def refund() -> None:
    """Refund."""


def script(request):
    """Begin to wait. Once the result has come, answer with the time at which the model was asked."""
    model.requests.clear()
    if request.messages[1:]:
        return str(time.time())
    number = int(request.messages[0].text)
    if number % 2 == 0:
        return call(claim, number=number)
    return call(refund) if number % 4 == 1 else call(sleep, seconds=WEEK.total_seconds())


model = ScriptedModel(script)
agent = Agent("waiter", model=model, tools=[claim, refund, sleep])


async def fill(store, numbers):
    remaining = iter(numbers)

    async def work():
        for number in remaining:
            assert (await rt.run(agent, str(number), run_id=f"run-{number}")).status == "waiting"

    async with AsyncRuntime(store, agents=[agent]) as rt:
        await asyncio.gather(*(work() for _ in range(32)))


def serve(store, ready):
    with Runtime(store, agents=[agent]):
        ready.set()
        time.sleep(WEEK.total_seconds())


@contextlib.contextmanager
def worker(store):
    processes = multiprocessing.get_context("spawn")
    ready = processes.Event()
    process = processes.Process(target=serve, args=(store, ready), daemon=True)
    process.start()
    try:
        assert ready.wait(120)
        yield psutil.Process(process.pid)
    finally:
        process.kill()
        process.join()


def idle_cost(process, seconds):
    """The share of a core that the process uses, and its resident bytes."""
    time.sleep(2)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds, process.memory_info().rss


def resolve_delays(store, numbers):
    """Seconds from calling `resolve` here until the worker asks the model."""
    chance, delays = random.Random(0), []
    with Runtime(store, drive="none") as rt:
        for number in numbers:
            time.sleep(chance.uniform(0, 0.3))  # or each would come at the same phase of the worker's polling
            began = time.time()
            assert rt.resolve(f"claim-{number}", True) == "delivered"
            delays.append(float(rt.wait(f"run-{number}", until="end", timeout=60).output) - began)
    return delays


def measure(store, options):
    """Print the figures, and return whether a target is missed."""
    asyncio.run(fill(store, range(FEW)))
    with worker(store) as process:
        base_share, base_memory = idle_cost(process, options.seconds)
    asyncio.run(fill(store, range(FEW, options.runs)))
    with worker(store) as process:
        share, memory = idle_cost(process, options.seconds)
        delays = resolve_delays(store, range(0, options.runs, 2)[: options.resolves])
    print(
        f"An idle worker with {options.runs:,} waiting runs: {share:.2%} of a core (target: {CPU_TARGET:.0%}; "
        f"with {FEW} runs, {base_share:.2%}), {(memory - base_memory) / 1e6:+.1f} MB (target: {MEMORY_TARGET / 1e6:g})"
    )
    print(
        f"From resolve() to the next request in that worker: median {statistics.median(delays) * 1000:.0f} ms, "
        f"worst of {len(delays)} {max(delays) * 1000:.0f} ms (target: {DELAY_TARGET * 1000:g})"
    )
    return share >= CPU_TARGET or memory - base_memory >= MEMORY_TARGET or max(delays) > DELAY_TARGET


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"runs": 100_000, "seconds": 30, "resolves": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--store", choices=["sqlite", "postgres"], default="sqlite")
    options = parser.parse_args()
    if options.store == "postgres":
        with server(durable=True) as postgres, postgres.database() as url:
            return measure(url, options)
    with tempfile.TemporaryDirectory() as folder:
        return measure(str(Path(folder, "store.db")), options)


if __name__ == "__main__":
    sys.exit(main())
