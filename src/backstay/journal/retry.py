"""Retries work that must not be given up while the store is unavailable."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from backstay.core.errors import StoreError

T = TypeVar("T")

RETRY_SECONDS = 0.5


async def retry_on_store_error(
    attempt: Callable[[], Awaitable[T]], *, on_error: Callable[[StoreError], object] | None = None
) -> T:
    """Call `attempt` until it raises no `StoreError`, and return its result.

    `on_error` is called with each such error before the pause. It may raise to give up.
    """
    while True:
        try:
            return await attempt()
        except StoreError as error:
            if on_error:
                on_error(error)
        await asyncio.sleep(RETRY_SECONDS)
