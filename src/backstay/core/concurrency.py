"""Awaiting many things with a bound on how many go at once."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

R = TypeVar("R")


async def side_by_side(work: Iterable[Awaitable[R]], width: int) -> list[R]:
    """The results in order, with `width` awaited at a time. An error stops the rest, and comes out as itself.

    `work` must be lazy, so that what is never awaited is never made.
    """
    pending, results = enumerate(work), dict[int, R]()

    async def serve() -> None:
        for place, each in pending:
            results[place] = await each

    tasks = [asyncio.create_task(serve()) for _ in range(max(width, 1))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.wait(tasks)
    return [results[place] for place in sorted(results)]
