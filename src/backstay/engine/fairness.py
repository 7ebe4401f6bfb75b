"""Shares a runtime's free slots among tenants. On PostgreSQL the queue does that instead."""

import collections
from collections.abc import Callable, Collection, Iterator

from backstay.journal import clock, threads
from backstay.journal.store import Connection
from backstay.journal.threads import Ready


class TenantTurns:
    """Serves the tenants in a circle, by name. It reads no backlog beyond the threads that it returns or must skip."""

    def __init__(self) -> None:
        self._last_served = ""

    def ordered(self, db: Connection, agents: Collection[str], is_wanted: Callable[[Ready], bool]) -> Iterator[Ready]:
        """Yield the wanted threads whose time has come, and then one of each tenant in turn, while any are left."""
        agents = {*agents, threads.ANY_AGENT}
        yield from filter(is_wanted, threads.due(db, agents, clock.now()))
        agents = threads.agents_with_queued(db, agents)
        queues = collections.deque[Iterator[tuple[str, Ready]]]()
        for tenant, first in self._first_of_each(db, agents, is_wanted):
            self._last_served = tenant
            yield first
            queues.append(_after(first, db, agents, tenant))
        while queues:
            queue = queues.popleft()
            if found := next((each for each in queue if is_wanted(each[1])), None):
                self._last_served = found[0]
                yield found[1]
                queues.append(queue)

    def _first_of_each(
        self, db: Connection, agents: Collection[str], is_wanted: Callable[[Ready], bool]
    ) -> Iterator[tuple[str, Ready]]:
        """Yield each tenant's first wanted thread, beginning after the tenant that was served last."""

        def first(found: Iterator[tuple[str, Ready]], last: str | None = None) -> tuple[str, Ready] | None:
            for tenant, ready in found:
                if last is not None and tenant > last:
                    break
                if is_wanted(ready):
                    return tenant, ready
            return None

        after = end = self._last_served
        while found := first(threads.queued(db, agents, ">", after)):
            yield found
            after = found[0]
        found = first(threads.queued(db, agents, "<=", end))
        while found:
            yield found
            found = first(threads.queued(db, agents, ">", found[0]), end)


def _after(served: Ready, db: Connection, agents: Collection[str], tenant: str) -> Iterator[tuple[str, Ready]]:
    """Yield a tenant's threads other than the one that was served."""
    yield from (each for each in threads.queued(db, agents, "=", tenant) if each[1] != served)
