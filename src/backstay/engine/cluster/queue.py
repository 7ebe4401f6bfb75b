"""Takes jobs from DBOS's queues, as many as there is room for, and gives those of dead workers back.

DBOS is used through a client, and never launched. Launched, it is one for the whole process, with one database, queues
that are fixed at the start and a limit for each queue. A client leaves the host's own DBOS alone, and lets any number
of runtimes open, each with one limit over all its agents.
"""

import asyncio
import contextlib
import functools
import logging
import math
import random
import re
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from backstay.core.errors import DefinitionError, StoreError
from backstay.core.redact import redact
from backstay.engine.cluster.jobs import TIMER, VERSION, Jobs
from backstay.engine.dispatcher import Dispatcher
from backstay.engine.extensions import Scan
from backstay.engine.locality import Locality
from backstay.engine.tasks import BackgroundTasks
from backstay.journal import leases
from backstay.journal.store import Connection, Store
from backstay.loop.invocation import Invocation, WorkerThread, describe

if TYPE_CHECKING:
    from dbos import DBOSClient

    from backstay.journal.postgres.address import PostgresAddress

T = TypeVar("T")
_BATCH = 256
_RECOVER_EVERY = 0.25
_AUDIT_EVERY = 30
# A silent server must not hold up this process's heartbeat for long.
_SHORT_TIMEOUTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "5000",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
}


class Queue:
    """One worker's connection to the queues of a shared store."""

    def __init__(
        self,
        store: Store,
        address: "PostgresAddress",
        *,
        dispatcher: Dispatcher,
        tasks: BackgroundTasks,
        locality: Locality,
        on_timer: Scan,
    ) -> None:
        self._store = store
        self._address = address
        self._dispatcher = dispatcher
        self._tasks = tasks
        self._locality = locality
        self._on_timer = on_timer
        self._jobs = Jobs(address.schema)
        self._worker_thread = WorkerThread()
        self._client: DBOSClient | None = None
        self._queues: dict[str, Any] = {}
        self._recovered_at = self._audited_at = self._parked_checked_at = -float("inf")

    async def open(self) -> None:
        """Connect, and install the queue's schema unless it is up to date."""
        database, installed = await self._store.read(self._jobs.installed)
        version = await self._call(functools.partial(self._connect, database, installed))
        if installed != version:
            await self._store.write(lambda db: self._jobs.install(db, version))

    def _connect(self, database: str, installed: str | None) -> str:
        from importlib.metadata import version

        try:
            import dbos
        except ImportError:
            raise DefinitionError("Driving runs on PostgreSQL needs DBOS: pip install 'backstay[postgres]'.") from None
        from sqlalchemy import URL

        given = {key: value for key, value in self._address.parts.items() if key != "dbname"}
        # These go in their own places in the URL, where DBOS's log knows to hide the password.
        user = given.pop("user", None)
        password = given.pop("password", None)
        address = URL.create("postgresql", user, password, database=database, query=_SHORT_TIMEOUTS | given)
        url = address.render_as_string(hide_password=False)
        logging.getLogger("dbos").addFilter(_is_fit_to_log)
        if installed != (wanted := f"{VERSION} {version('dbos')}"):
            dbos.DBOS.migrate(url, schema=self._jobs.schema)
        self._client = dbos.DBOSClient(
            system_database_url=url,
            dbos_system_schema=self._jobs.schema,
            system_database_pool_size=1,
            retry_connection_errors=False,
            sys_db_idle_transaction_timeout_sec=self._address.failure_timeout / 2,
            lazy=True,
        )
        return wanted

    async def scan(self) -> None:
        """Recover dead workers' jobs, run the timers if they are due, and start as many threads as there are slots."""
        dispatcher = self._dispatcher
        sites = {"", self._locality.site}
        if not dispatcher.is_open:
            return
        names = [TIMER, *(f"{site}:{agent}" for site in sites for agent in dispatcher.assignments.adopted_names)]
        if time.monotonic() - self._recovered_at >= _RECOVER_EVERY:
            await self._recover()
        # Parked jobs come first, or the backlog would take every slot.
        if dispatcher.free_slots and time.monotonic() - self._parked_checked_at >= _RECOVER_EVERY:
            self._parked_checked_at = time.monotonic()
            await dispatcher.adopt(lambda db: self._jobs.parked(db, names))
        firsts, due = await self._store.read(lambda db: (self._jobs.firsts(db, names), self._jobs.due(db, names)))
        if due:
            await self._call(functools.partial(self._wake, due))
            self._tasks.wakeup.set()
        if firsts.pop(TIMER, None) == 0:
            timer_jobs = await self._call(functools.partial(self._take, TIMER, 1))
            if timer_jobs:
                await self._on_timer()
        # Queues share the free slots evenly. Urgent ones choose first, and chance orders the rest.
        order = sorted(firsts, key=lambda name: (firsts[name] > 0, random.random()))
        dispatcher.backlog = bool(order)
        for index, name in enumerate(order):
            if share := min(_BATCH, math.ceil(dispatcher.free_slots / (len(order) - index))):
                await self._start(name, share)
        dispatcher.backlog = bool(order) and not dispatcher.free_slots

    async def _start(self, name: str, most: int) -> None:
        with self._dispatcher.reserving(most):
            jobs = await self._call(functools.partial(self._take, name, most))
            found = await self._store.read(lambda db: self._jobs.runs_of(db, jobs)) if jobs else []
        for thread, run in found:
            self._dispatcher.launch(thread, run)

    async def _recover(self) -> None:
        """Requeue the jobs of dead workers, which the store notices and DBOS does not.

        Now and then all threads are checked, even if no worker has died.
        """

        def free_holders(db: Connection) -> list[str]:
            return [each for each in self._jobs.holders(db, me, driving) if leases.is_free(self._store, each)]

        def recover(db: Connection) -> None:
            self._jobs.recover(db, [each for each in holders if each != me], me, driving)

        me = self._store.owner
        driving = list(self._dispatcher.driving)
        self._recovered_at = time.monotonic()
        if (holders := await self._store.read(free_holders)) or self._recovered_at - self._audited_at >= _AUDIT_EVERY:
            await self._store.write(recover, durable=False)
            self._audited_at = self._recovered_at

    def _take(self, name: str, most: int) -> list[str]:
        assert self._client
        if name not in self._queues:
            self._queues[name] = self._client.register_queue(name, worker_concurrency=_BATCH)
        # The one call that a client does not offer in public, and the reason why DBOS's version is pinned.
        jobs, _ = self._client._sys_db.start_queued_workflows(
            self._queues[name], self._store.owner, "backstay", None, _BATCH - most, is_latest_version=True
        )
        return jobs

    def _wake(self, jobs: list[str]) -> None:
        """End these jobs' delays. The database's clock says when, since DBOS would go by this machine's."""
        from dbos import error

        assert self._client
        # If one was withdrawn meanwhile, the rest are still due at the next scan.
        with contextlib.suppress(error.DBOSNonExistentWorkflowError):
            self._client.resume_workflows(jobs)

    async def _call(self, work: Callable[[], T]) -> T:
        """Run a blocking call to DBOS on the queue's own thread, and turn its failure into a `StoreError`."""
        try:
            (value,) = await Invocation(lambda: [work()], is_async=False, worker=self._worker_thread).result()
        except DefinitionError:
            raise
        except Exception as error:
            cause = redact(describe(getattr(error, "orig", error))).splitlines()[0]
            advice = f"Check the server, and that this user may create or use the schema {self._jobs.schema}."
            raise StoreError(f"The queue in {self._store.name} failed ({cause}). {advice}") from None
        return value  # type: ignore[no-any-return]

    async def close(self) -> None:
        """Disconnect from DBOS, waiting at most a second."""
        if self._client:
            await asyncio.wait(
                [Invocation(self._client.destroy, is_async=False, worker=self._worker_thread).task], timeout=1
            )
        self._worker_thread.close()


def _is_fit_to_log(record: logging.LogRecord) -> bool:
    """Return False for DBOS's log records that would show a secret or mislead.

    DBOS logs its URL with the user's password hidden, but not one among the settings, such as `sslpassword`. It also
    warns a user who may not connect to the database `postgres`, which it needs only to make a database.
    """
    return not re.search(r"[?&]\w*(password|secret|_key)=|to verify existence of", record.getMessage())
