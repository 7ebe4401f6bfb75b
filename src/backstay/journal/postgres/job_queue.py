"""PGQueuer, working within the store's own transactions. Its tables are in the store's schema."""

import importlib.metadata
from collections.abc import Coroutine, Sequence
from datetime import timedelta
from typing import Any, TypeVar, cast
from uuid import UUID

from pgqueuer import Job, JobId, Queries
from pgqueuer.adapters.persistence.qb import QueryBuilderEnvironment, QueryQueueBuilder, QuerySchedulerBuilder
from pgqueuer.db import Driver
from pgqueuer.domain.settings import DBSettings, Durability
from pgqueuer.queries import EntrypointExecutionParameter
from pgqueuer.types import JOB_STATUS, Channel, QueueEntrypoint, QueueManagerId

from backstay.journal.postgres.session import PostgresConnection

T = TypeVar("T")
# The major and the minor version, since only those change its tables.
VERSION = [int(part) for part in importlib.metadata.version("pgqueuer").split(".")[:2]]
# Everything is given, or the settings of the host's own PGQueuer would be read from the environment.
_SETTINGS = DBSettings.model_construct(
    prefix="",
    db_schema=None,
    channel=Channel("backstay_pgqueuer"),
    durability=Durability.durable,
)
_BUILDERS = QueryBuilderEnvironment(_SETTINGS), QueryQueueBuilder(_SETTINGS), QuerySchedulerBuilder(_SETTINGS)
_UNLIMITED = EntrypointExecutionParameter(concurrency_limit=0)


class _Driver:
    """The part of PGQueuer's `Driver` that its `Queries` need. It blocks, and so never suspends."""

    def __init__(self, db: PostgresConnection) -> None:
        self._db = db

    async def fetch(self, query: str, *args: object) -> list[dict[str, object]]:
        self._db.queue(query, args)
        return self._db.flush_named()

    async def execute(self, query: str, *args: object) -> str:
        if args:
            self._db.queue(query, args)
        else:  # It may be several statements, which a pipeline takes only in this form.
            self._db.queue(f"DO $outer$ BEGIN EXECUTE $inner${query}$inner$; END $outer$")
        return ""


class JobQueue:
    """PGQueuer's operations, in the open transaction of one connection."""

    def __init__(self, db: PostgresConnection) -> None:
        self._queries = Queries(cast(Driver, _Driver(db)), *_BUILDERS)

    def is_installed(self) -> bool:
        """Return whether the table of jobs exists."""
        return _now(self._queries.has_table(_SETTINGS.queue_table))

    def reinstall(self) -> None:
        """Make its tables anew, without any job."""
        _now(self._queries.uninstall())
        _now(self._queries.install(create_schema=False))

    def add(self, jobs: Sequence[tuple[str, bytes, int, float]]) -> list[JobId]:
        """Add jobs, each given as its queue, payload, priority and delay in seconds. Return their ids."""
        queues, payloads, priorities, delays = map(list, zip(*jobs, strict=True))
        after: list[timedelta | None] = [timedelta(seconds=delay) for delay in delays]
        return _now(self._queries.enqueue(queues, payloads, priorities, after))

    def take(self, queues: Sequence[str], most: int, worker: UUID, timeout: float) -> list[Job]:
        """Take the first jobs that are due, or that another worker took more than `timeout` seconds ago."""
        wanted = dict.fromkeys(_entrypoints(queues), _UNLIMITED)
        return _now(self._queries.dequeue(most, wanted, QueueManagerId(worker), None, timedelta(seconds=timeout)))

    def postpone(self, job: Job, seconds: float) -> None:
        """Give a job back, to be due after this time."""
        _now(self._queries.retry_job(job, timedelta(seconds=seconds), None))

    def remove(self, ids: Sequence[int]) -> None:
        """Remove jobs, whether or not they were taken."""
        done: JOB_STATUS = "successful"
        if ids:
            _now(self._queries.log_jobs([(Job.model_construct(id=id), done, None) for id in ids]))

    def has_due(self, queues: Sequence[str]) -> bool:
        """Return whether any of these queues has a job that is due and not taken."""
        return _now(self._queries.eligible_queued_work(_entrypoints(queues))) > 0

    def overdue_queues(self, timeout: float) -> set[str]:
        """Return the queues in which a job was taken more than `timeout` seconds ago, and is still there."""
        return {job.entrypoint for job in _now(self._queries.stale_jobs(timedelta(seconds=timeout), 10_000))}

    def size(self) -> int:
        """Return the number of jobs."""
        return sum(each.count for each in _now(self._queries.queue_size()))

    def clear(self) -> None:
        """Remove every job."""
        _now(self._queries.clear_queue())

    def clear_log(self, queues: Sequence[str]) -> None:
        """Forget what became of these queues' jobs."""
        _now(self._queries.clear_queue_log(list(queues)))


def _entrypoints(queues: Sequence[str]) -> list[QueueEntrypoint]:
    return [QueueEntrypoint(queue) for queue in queues]


def _now(call: Coroutine[Any, Any, T]) -> T:
    """Return the result of a coroutine that never suspends."""
    try:
        call.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise RuntimeError("PGQueuer waited for something other than the database.")
