"""Runs that never stop by themselves, in workers that get killed, under one spend limit."""

import asyncio
import random
import tempfile
from collections import Counter
from dataclasses import dataclass

from backstay import Agent, AsyncRuntime, Budget, Runtime, SpendLimit
from tests.durability.kills import peek
from tests.durability.provider import Provider, model
from tests.durability.workers import Workers, World, finish, kill
from tests.waiting import until


@dataclass
class Outcome:
    """`billed` is the model server's own figure, and `recorded` the store's."""

    billed: float
    recorded: float
    requests: int
    most_in_flight: int
    kills: int
    endings: Counter


def _work(world, url, usd, run_ids):
    async def main():
        agent = Agent("spender", model=model(url), tools=[peek], budget=Budget(steps=10_000))
        limits = [SpendLimit(usd=usd, window="total")]
        async with AsyncRuntime(world.store, agents=[agent], limits=limits) as rt:
            await asyncio.gather(*(rt.run(agent, "Spend.", run_id=run_id) for run_id in run_ids))

    asyncio.run(main())


def spend(*, usd, runs, workers, kills, seed):
    """Each kill comes when the bill passes a seeded fraction of the limit, and the provider waits for it."""
    chance, lengths, killed = random.Random(seed), random.Random(seed), 0
    fractions = sorted(chance.uniform(0.05, 0.8) for _ in range(kills))

    def is_kill_due():
        return any(provider.billed_micro >= fraction * usd * 10**6 for fraction in fractions[:1])

    def script(messages):
        until(lambda: not is_kill_due())
        return "Next.", [("peek", {"item": "x"})], lengths.randint(64, 256)

    with tempfile.TemporaryDirectory() as folder, Provider(script, pause=0.02) as provider, Workers() as pool:
        world = World(folder)

        def start(n):
            return pool.start(_work, world, provider.url, usd, [f"r{i}" for i in range(n, runs, workers)])

        crew = [start(n) for n in range(workers)]
        while fractions:
            until(lambda: is_kill_due() or not any(each.is_alive() for each in crew))
            kill(crew[n := chance.randrange(workers)])
            del fractions[0]
            killed += crew[n].exitcode < 0
            crew[n] = start(n)
        if any(codes := [finish(each) for each in crew]) or None in codes:
            raise RuntimeError(f"The workers' exit codes were {codes}.")
        with Runtime(world.store, drive="none") as rt:
            endings, recorded = Counter(f"{run.status}: {run.reason}" for run in rt.runs()), rt.usage().usd
    return Outcome(provider.billed_micro / 10**6, recorded, provider.requests, provider.most_in_flight, killed, endings)
