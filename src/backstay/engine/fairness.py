"""Shares a runtime's free slots among tenants. On PostgreSQL the queue does that instead."""

import collections
import time
from collections.abc import Iterable

from backstay.core.names import SEPARATOR
from backstay.engine.cluster.jobs import Ready

# Fair sharing reads the whole backlog, so it is rate-limited. In between, threads are simply taken oldest first.
_THREADS_A_SECOND = 20_000


class TenantTurns:
    """Orders ready threads so that no tenant takes all the free slots."""

    def __init__(self) -> None:
        self._next_look = 0.0

    def ordered(self, ready: Iterable[Ready], driving: Iterable[str]) -> Iterable[Ready]:
        """Return the ready threads, with those first whose tenants have the fewest being driven."""
        if time.monotonic() < self._next_look:
            return ready
        busy = set(driving)
        counts = collections.Counter(_tenant(thread) for thread in busy)
        turns = []
        for each in ready:
            if each[0] not in busy:
                tenant = _tenant(each[0])
                turns.append((counts[tenant], each))
                counts[tenant] += 1
        self._next_look = time.monotonic() + len(turns) / _THREADS_A_SECOND
        return [each for _, each in sorted(turns, key=lambda turn: turn[0])]


def _tenant(thread: str) -> str:
    return thread.rpartition(SEPARATOR)[0]
