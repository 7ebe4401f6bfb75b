"""Prints the CPU seconds to run a DBOS workflow of many steps."""

import asyncio
import json
import sys
import time

from dbos import DBOS

STORE, STYLE, STEPS = sys.argv[1], sys.argv[2], int(sys.argv[3])

database = STORE if "://" in STORE else f"sqlite:///{STORE}"
DBOS(config={"name": "bench", "system_database_url": database, "enable_otlp": False, "log_level": "ERROR"})


@DBOS.step()
def sync_step(number):
    return number + 1


@DBOS.step()
async def async_step(number):
    return number + 1


@DBOS.workflow()
def sync_count(steps):
    total = 0
    while total < steps:
        total = sync_step(total)
    return total


@DBOS.workflow()
async def async_count(steps):
    total = 0
    while total < steps:
        total = await async_step(total)
    return total


async def main():
    async def count(steps):
        return await (asyncio.to_thread(sync_count, steps) if STYLE == "sync" else async_count(steps))

    DBOS.launch()
    await count(20)
    began = time.process_time()
    assert await count(STEPS) == STEPS
    print(json.dumps({"run": time.process_time() - began}))
    DBOS.destroy()


asyncio.run(main())
