"""The features that have work to look for at each heartbeat. Each is loaded only if the runtime uses it."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from backstay.runtime.engine import Engine


def scans(engine: "Engine") -> list[Callable[[], Awaitable[None]]]:
    """A scan returns quickly, and gives anything long to `hub.spawn`. It may raise `StoreError`."""
    found: list[Callable[[], Awaitable[None]]] = []
    return found
