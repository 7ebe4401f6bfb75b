"""Takes jobs from the queues of a shared store, as many as there is room for.

A worker has a job only until it has claimed the thread. From then on the thread's lease stands for it, as it does for a
run that never had a job, so one heartbeat decides whether a worker is dead and not one for each of its runs.
"""

import asyncio
import collections
import contextlib
import contextvars
import math
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from backstay.core.errors import StoreError
from backstay.engine.cluster.jobs import left_over
from backstay.engine.dispatcher import Dispatcher
from backstay.engine.locality import Locality
from backstay.engine.tasks import BackgroundTasks
from backstay.journal.postgres import PostgresStore, jobs
from backstay.journal.postgres.job_queue import JobQueue
from backstay.journal.postgres.jobs import Taken
from backstay.journal.postgres.session import PostgresConnection

T = TypeVar("T")
_BATCH = 256
_RECOVER_EVERY = 0.25
_OVERDUE_EVERY = 1
_AUDIT_EVERY = 30
# An audit reads the backlogs of all agents, so a long one is made less often.
_AUDIT_SHARE = 0.001
_LONGEST_AUDIT_PAUSE = 600
_PRUNING = "queue\npruning"


class _Findings(NamedTuple):
    """The threads that have no job, the jobs that we did not claim, and the queues to serve first."""

    threads: list[tuple[str, str]]
    unclaimed: list[Taken]
    urgent: list[str]


class Queue:
    """One worker's use of the queues of a shared store."""

    def __init__(
        self, store: PostgresStore, *, dispatcher: Dispatcher, tasks: BackgroundTasks, locality: Locality
    ) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._tasks = tasks
        self._locality = locality
        self._id = uuid.uuid4()
        self._timeout = store.address.failure_timeout
        # The queues that had more jobs than we took, the one that has waited longest first.
        self._busy = collections.deque[str]()
        # The jobs that may not have been claimed, each with the task that drives its thread.
        self._taken: dict[Taken, asyncio.Task[Any]] = {}
        # Whether threads wait that go ahead of the queues.
        self._has_urgent = False
        self._filling: asyncio.Task[None] | None = None
        self._failure: StoreError | None = None
        self._recovered_at = self._overdue_checked_at = self._next_audit = -math.inf

    @property
    def _names(self) -> list[str]:
        agents = self._dispatcher.assignments.adopted_names
        return [f"{site}:{agent}" for site in {"", self._locality.site} for agent in agents]

    async def open(self) -> None:
        """Make the jobs again if any is missing, as after an upgrade."""
        await self._audit()

    async def scan(self) -> None:
        """Start as many threads as there are slots. Those that were under way, or whose time has come, go first."""
        if not self._dispatcher.is_open:
            return
        if failure := self._failure:
            self._failure = None
            raise failure
        if time.monotonic() >= self._next_audit:
            await self._audit()
        is_due = time.monotonic() - self._recovered_at >= _RECOVER_EVERY
        if is_due or (self._has_urgent and self._dispatcher.free_slots):
            await self._recover()
        names = self._names
        if not self._dispatcher.backlog and await self._read(lambda db: JobQueue(db).has_due(names)):
            self._dispatcher.backlog = True
        self._fill_soon()

    async def close(self) -> None:
        """Park the jobs that were taken and not claimed, so that other workers need not wait for the timeout."""
        with contextlib.suppress(StoreError, TimeoutError):
            async with asyncio.timeout(1):
                await self._park(list(self._taken))

    @property
    def _can_fill(self) -> bool:
        return self._dispatcher.backlog and self._dispatcher.free_slots > 0 and not self._has_urgent

    def _fill_soon(self) -> None:
        """Fill the free slots in a task of its own, so that they need not wait for the engine's other scans."""
        if self._can_fill and (self._filling is None or self._filling.done()):
            self._filling = self._tasks.spawn(self._fill(), contextvars.Context())

    async def _fill(self) -> None:
        try:
            while self._can_fill:
                await self._share_slots()
        except StoreError as error:
            self._failure = error

    async def _share_slots(self) -> None:
        """Share the free slots evenly among the busy queues. All the other queues together get one share, first."""
        quiet = [name for name in self._names if name not in self._busy]
        groups = [*filter(None, [quiet]), *([name] for name in self._busy)]
        for index, group in enumerate(groups):
            share = min(_BATCH, math.ceil(self._dispatcher.free_slots / (len(groups) - index)))
            if not share:
                break
            taken = await self._start(group, share)
            self._busy = collections.deque(name for name in self._busy if name not in group)
            if len(taken) == share:
                self._busy += dict.fromkeys(each.queue for each in taken)
        self._dispatcher.backlog = bool(self._busy)

    async def _start(self, names: Sequence[str], most: int) -> list[Taken]:
        with self._dispatcher.reserving(most):
            taken = await self._write(lambda db: jobs.take(db, names, most, self._id, self._timeout), locks=())
        for each in taken:
            self._taken[each] = task = self._dispatcher.launch(each.thread, each.run)
            task.add_done_callback(lambda _: self._fill_soon())
        return taken

    async def _recover(self) -> None:
        """Park the jobs that we could not claim, and start on dead workers' threads, parked ones and delayed jobs."""
        dispatcher, names = self._dispatcher, self._names
        twins = [jobs.delayed(name) for name in names]
        ended = [each for each, task in self._taken.items() if task.done()]
        slots = dispatcher.free_slots + 1  # One more than can be started shows that others wait.
        checks_overdue = time.monotonic() - self._overdue_checked_at >= _OVERDUE_EVERY

        def look(db: PostgresConnection) -> _Findings:
            found = _Findings([], jobs.unclaimed(db, ended), [])
            alive = [owner for owner, is_alive in self._store.owners(db).items() if is_alive]
            found.threads.extend(dispatcher.claims.candidates(left_over(db, alive, [*names, *twins]), slots))
            if JobQueue(db).has_due(twins):
                found.urgent.extend(twins)
            if checks_overdue:
                found.urgent.extend(JobQueue(db).overdue_queues(self._timeout) & {*names, *twins})
            return found

        found = await self._read(look)
        self._recovered_at = time.monotonic()
        self._has_urgent = len(found.threads) > dispatcher.free_slots
        for thread, run in found.threads[: dispatcher.free_slots]:
            dispatcher.launch(thread, run)
        if found.urgent:
            most = min(_BATCH, dispatcher.free_slots)
            self._has_urgent = not most or len(await self._start(list(set(found.urgent)), most)) == most
        elif checks_overdue:
            self._overdue_checked_at = self._recovered_at
        await self._park(found.unclaimed)
        for each in ended:
            del self._taken[each]

    async def _park(self, taken: list[Taken]) -> None:
        if taken:
            await self._write(lambda db: jobs.park(db, taken), locks=[each.thread for each in taken])

    async def _audit(self) -> None:
        queues = [*self._names, *map(jobs.delayed, self._names)]
        began = time.monotonic()
        is_whole = await self._read(jobs.is_whole)
        pause = min(max(_AUDIT_EVERY, (time.monotonic() - began) / _AUDIT_SHARE), _LONGEST_AUDIT_PAUSE)
        if not is_whole:
            await self._write(jobs.rebuild, locks=None)
        await self._write(lambda db: jobs.prune(db, queues), locks=[_PRUNING])
        self._next_audit = time.monotonic() + pause

    async def _read(self, work: Callable[[PostgresConnection], T]) -> T:
        return await self._store.read(lambda db: work(cast(PostgresConnection, db)))

    async def _write(self, work: Callable[[PostgresConnection], T], *, locks: Sequence[str] | None) -> T:
        return await self._store.write(lambda db: work(cast(PostgresConnection, db)), durable=False, locks=locks)
