"""What waiting runs cost, and how soon one process acts on another's decision or death."""

import asyncio
import gc
import os
import random
import threading
import time

import psutil

from backstay import Agent, AsyncRuntime, Runtime, Use, tool
from backstay.testing import ScriptedModel, call
from tests.durability.workers import Workers, World, kill
from tests.waiting import until


@tool(approval=True)
async def pay(item: str, world: Use[World]) -> None:
    """Note when the call began."""
    world.add("paid", item, time.time())


@tool(effect="idempotent")
async def hold(item: str, world: Use[World]) -> None:
    """Note when the call began. The first attempt at it never ends."""
    world.add("held", item, time.time(), os.getpid())
    if world.count("held", item) == 1:
        await asyncio.Event().wait()


def _script(request):
    model.requests.clear()  # or the model itself would hold on to every run
    name, item = request.messages[0].text.split()
    return "Done." if request.messages[1:] or name == "answer" else call(name, item=item)


model = ScriptedModel(_script)
agent = Agent("waiter", model=model, tools=[pay, hold])


def _settings(world):
    return {"agents": [agent], "resources": {World: lambda _: world}}


async def _footprint(rt):
    while (await rt.status()).driving:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.2)
    gc.collect()
    return len(asyncio.all_tasks()), threading.active_count(), psutil.Process().memory_info().rss


def _fill(world, count):
    async def run_all(rt, prompts):
        async def work():
            for prompt in prompts:
                await rt.run(agent, prompt)

        await asyncio.gather(*(work() for _ in range(16)))

    async def main():
        async with AsyncRuntime(world.store, **_settings(world)) as rt:
            await run_all(rt, (f"answer {n}" for n in range(32)))
            before = await _footprint(rt)
            await run_all(rt, (f"pay {n}" for n in range(count)))
            growth = (after - earlier for after, earlier in zip(await _footprint(rt), before, strict=True))
            world.add("growth", (await rt.status()).runs["waiting"], *growth)

    asyncio.run(main())


def cost_of_waiting(world, count):
    """How many runs wait, and the tasks, threads and resident bytes that they add to the process that ran them."""
    with Workers() as workers:
        workers.start(_fill, world, count).join()
    ((_, *figures),) = world.lines("growth")
    return tuple(map(int, figures))


def _serve(world, prompts=()):
    with Runtime(world.store, **_settings(world)) as rt:
        for prompt in prompts:
            rt.start(agent, prompt, run_id=prompt.replace(" ", "-"))
        world.add("serving", os.getpid())
        threading.Event().wait()


def _server(workers, world, prompts=()):
    process = workers.start(_serve, world, prompts)
    until(lambda: world.count("serving", process.pid))
    return process


def decision_delays(world, count, seed):
    """Seconds from calling `approve` here until the tool begins in another process."""
    chance, delays = random.Random(seed), []
    with Workers() as workers, Runtime(world.store, drive="none") as rt:
        _server(workers, world)
        for approval in rt.approvals(limit=count):
            time.sleep(chance.uniform(0, 0.05))  # or each would come at the same phase of the worker's polling
            began, item = time.time(), approval.arguments["item"]
            rt.approve(approval.id, by="ops")
            rt.wait(approval.run, timeout=60)
            ((_, _, at),) = world.lines("paid", item)
            delays.append(float(at) - began)
    return delays


def adoption_delays(world, name, *, runs, siblings):
    """Seconds from the kill of a worker until each of its calls begins again in one of its siblings."""
    items = [f"{name}{n}" for n in range(runs)]
    with Workers() as workers, Runtime(world.store, drive="none") as rt:
        victim = _server(workers, world, [f"hold {item}" for item in items])
        until(lambda: all(world.count("held", item) for item in items))
        others = {str(_server(workers, world).pid) for _ in range(siblings)}
        began = time.time()
        kill(victim)
        outputs = {rt.wait(f"hold-{item}", timeout=60).output for item in items}
    attempts = [world.lines("held", item) for item in items]
    assert outputs == {"Done."}
    assert all(len(each) == 2 and each[1][3] in others and float(each[1][2]) > began for each in attempts), attempts
    return [float(again[2]) - began for _, again in attempts]
