"""Awaits many things, with a limit on how many run at once."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

R = TypeVar("R")


async def gather_limited(work: Iterable[Awaitable[R]], width: int) -> list[R]:
    """Await the items of `work`, `width` at a time, and return their results in order.

    An error cancels the rest and is raised as it is. `work` must be lazy, so that an awaitable that is never awaited is
    never created.
    """
    pending = enumerate(work)
    results: dict[int, R] = {}

    async def worker() -> None:
        for index, each in pending:
            results[index] = await each

    tasks = [asyncio.create_task(worker()) for _ in range(max(width, 1))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks)
    return [results[index] for index in sorted(results)]
