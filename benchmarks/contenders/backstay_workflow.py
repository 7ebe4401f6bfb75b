"""Prints the CPU seconds to run a workflow of many steps up to a question, and to resume it in another runtime."""

import asyncio
import json
import sys
import time

from backstay import AsyncRuntime, Flow, tool, workflow

STORE, STYLE, STEPS = sys.argv[1], sys.argv[2], int(sys.argv[3])


def sync_step(number: int) -> int:
    return number + 1


async def async_step(number: int) -> int:
    return number + 1


step = tool(name="step", description="Count.")(sync_step if STYLE == "sync" else async_step)


@workflow
async def count(flow: Flow, steps: int) -> int:
    total = 0
    if STYLE == "map":
        total = max(await flow.map(step, range(steps)))
    while total < steps:
        total = await flow.call(step, number=total)
    await flow.ask("Is that all?")
    return total


async def main():
    async with AsyncRuntime(STORE, agents=[count]) as rt:
        await rt.run(count, 20)
        began = time.process_time()
        run = await rt.run(count, STEPS)
        running = time.process_time() - began
    async with AsyncRuntime(STORE, agents=[count]) as rt:
        began = time.process_time()
        await rt.answer(run.approvals[0], "yes", by="benchmark")
        assert (await rt.wait(run)).output == STEPS
        print(json.dumps({"run": running, "resume": time.process_time() - began}))


asyncio.run(main())
