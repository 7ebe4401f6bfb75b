"""Keeps one job in PGQueuer for each thread that is ready, or will be, and that has no owner.

The job is added by the commit that makes this so, and removed by the one that ends it, such as a claim. So no crash can
come between the two. A job says no more than "drive this thread". The claim in the journal decides, so a repeated job
is harmless, and all of them can be made again from the threads.

Each agent has a queue, and one more for each site that has its threads' files. Within a queue tenants take turns: a
job's turn is one after its tenant's last, or else the next to be served. Turn 0 is for a run that is handed over. A job
that is not yet due goes in a twin of its queue, so that taking the next job never reads past those that wait.

The table `jobs` has each thread's job. A thread that a worker has turned down is *parked*: its row has no job, and each
worker of its queue looks at it for itself.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from uuid import UUID

from backstay.journal import clock
from backstay.journal.postgres.job_queue import VERSION, JobQueue
from backstay.journal.postgres.session import PostgresConnection

_TABLES = (
    "CREATE TABLE backstay_queue (major BIGINT NOT NULL, minor BIGINT NOT NULL)",
    "CREATE TABLE jobs (thread BIGINT PRIMARY KEY, queue TEXT NOT NULL, job BIGINT)",
    "CREATE INDEX jobs_parked ON jobs (queue) WHERE job IS NULL",
    "CREATE TABLE turns (queue TEXT, tenant TEXT, turn BIGINT NOT NULL, PRIMARY KEY (queue, tenant))",
    "CREATE INDEX threads_owned ON threads (owner) WHERE owner IS NOT NULL",
    "CREATE INDEX threads_of_no_agent ON threads (ready_at) WHERE agent = ''",
    # These kept the queue of a store up to format 3.
    "DROP TRIGGER IF EXISTS jobs ON threads",
    "DROP TRIGGER IF EXISTS timer ON records",
)
# In `turns`, this stands in place of a tenant for the turn that was served last. No tenant's name holds it.
_SERVED = "~"
_LAST_TURN = 2**31 - 1
_LONGEST_DELAY = 365 * 86400
_PAGE = 1000
_NEEDS_JOB = "ready_at IS NOT NULL AND owner IS NULL AND agent <> ''"
_STATES = f"""
    SELECT changed.key, (SELECT job FROM jobs WHERE thread = changed.key), wanted.queue, wanted.tenant, wanted.ready_at,
           (SELECT turn FROM turns WHERE queue = wanted.queue COLLATE "default" AND tenant = '{_SERVED}'),
           (SELECT turn FROM turns WHERE queue = wanted.queue COLLATE "default"
                                     AND tenant = wanted.tenant COLLATE "default")
    FROM unnest(?::bigint[]) WITH ORDINALITY AS changed (key, number) LEFT JOIN LATERAL (
        SELECT coalesce((SELECT parent FROM records WHERE kind = 'home' AND id = threads.id), '') || ':' || agent
               AS queue, tenant, ready_at
        FROM threads WHERE key = changed.key AND {_NEEDS_JOB} LIMIT 1
    ) AS wanted ON TRUE ORDER BY number"""
_TAKEN = """SELECT wanted.* FROM unnest(?::bigint[]) AS taken (key), LATERAL (
                SELECT job, key, id, run, ready_at FROM jobs JOIN threads ON key = thread
                WHERE thread = taken.key LIMIT 1
            ) AS wanted"""
OF_THREADS = """SELECT id, job FROM threads, LATERAL (SELECT job FROM jobs WHERE thread = key LIMIT 1) AS its
                WHERE id = ANY(?)"""
_NOTE_TURN = """INSERT INTO turns VALUES (?, ?, ?)
                ON CONFLICT (queue, tenant) DO UPDATE SET turn = excluded.turn WHERE turns.turn < excluded.turn"""
_FORGET_TURNS = f"""DELETE FROM turns WHERE (queue, tenant) IN (
                        SELECT old.queue, old.tenant FROM turns AS old JOIN turns AS served USING (queue)
                        WHERE queue = ANY(?) AND served.tenant = '{_SERVED}' AND old.tenant <> '{_SERVED}'
                        AND old.turn <= served.turn FOR UPDATE OF old SKIP LOCKED)"""
# The `ON CONFLICT` above locks its row until the commit, so these are written last, and in order.
Turns = dict[tuple[str, str], int]


class Taken(NamedTuple):
    """A job that a worker has taken, and the thread and the run that it is for."""

    job: int
    queue: str
    key: int
    thread: str
    run: str


def delayed(queue: str) -> str:
    """Return the name of the twin that has a queue's delayed jobs."""
    return f"{queue}:delayed"


def install(db: PostgresConnection) -> None:
    """Create the tables, and PGQueuer's unless a version as new as ours has."""
    if not db.execute("SELECT to_regclass('backstay_queue')").fetchone()[0]:
        db.lock(None)
        for statement in _TABLES:
            db.execute(statement)
    queue = JobQueue(db)
    if list(db.execute("SELECT * FROM backstay_queue").fetchone() or ()) < VERSION or not queue.is_installed():
        db.lock(None)
        queue.reinstall()
        db.execute("DELETE FROM jobs")  # The next worker finds them missing.
        db.execute("DELETE FROM backstay_queue")
        db.execute("INSERT INTO backstay_queue VALUES (?, ?)", VERSION)


def follow(db: PostgresConnection, changes: Mapping[int, bool], turns: Turns) -> None:
    """Bring the jobs of these threads up to date. `changes` is as `LeftForCommit.threads`. It adds to `turns`."""
    old, owners, new = [], [], []
    states = _states(db, changes)
    for key, job, queue, tenant, ready_at, served, last in states:
        if job is not None:
            old.append(job)
        if queue is None:
            continue
        turn = 0
        if (delay := ready_at - clock.now()) > 0:
            queue = delayed(queue)
        elif changes[key]:
            turn = turns[queue, tenant] = max(served or 0, last or 0, turns.get((queue, tenant), 0)) + 1
        owners.append(key)
        new.append((queue, b"%d" % key, -min(turn, _LAST_TURN), _bounded(delay)))
    JobQueue(db).remove(old)
    if states:
        db.execute("DELETE FROM jobs WHERE thread = ANY(?)", ([key for key, *_ in states],))
    if new:
        ids = JobQueue(db).add(new)
        rows = (owners, [queue for queue, *_ in new], ids)
        db.execute("INSERT INTO jobs SELECT * FROM unnest(?::bigint[], ?::text[], ?::bigint[])", rows)


def _states(db: PostgresConnection, keys: Collection[int]) -> list[tuple[Any, ...]]:
    """Return the rows of `_STATES`. It takes no round trip for a thread that is already known to need no job."""
    states, unknown = [], dict.fromkeys(keys)
    known_jobs = db.prefetched.get("jobs", {})
    for id, record in db.prefetched.get("threads", {}).items():
        if record and record.key in unknown and id in known_jobs and (record.owner or record.ready_at is None):
            del unknown[record.key]
            states += [(record.key, job, None, None, None, None, None) for job in known_jobs[id]]
    return [*states, *db.execute(_STATES, (list(unknown),))] if unknown else states


def save_turns(db: PostgresConnection, turns: Turns) -> None:
    """Store the turns that `follow` gave out, and those that `take` served."""
    db.executemany(_NOTE_TURN, [(*whose, turn) for whose, turn in sorted(turns.items())])


def take(db: PostgresConnection, queues: Sequence[str], most: int, worker: UUID, timeout: float) -> list[Taken]:
    """Take the first jobs of these queues. Another worker gets one that is neither claimed nor parked in time."""
    queue = JobQueue(db)
    found = sorted(queue.take(queues, most, worker, timeout), key=lambda job: (-job.priority, job.id))
    rows = db.execute(_TAKEN, ([int(job.payload or 0) for job in found],)) if found else []
    threads = {job: rest for job, *rest in rows}
    queue.remove([job.id for job in found if job.id not in threads])
    taken = []
    for job in found:
        if job.id not in threads:
            continue
        key, thread, run, ready_at = threads[job.id]
        if (delay := ready_at - clock.now()) > 0:  # The clocks differ, or the delay was too long to give at once.
            queue.postpone(job, _bounded(delay))
            continue
        taken.append(Taken(job.id, job.entrypoint, key, thread, run))
        if job.priority:
            db.deferred.turns[job.entrypoint, _SERVED] = -job.priority
    return taken


def unclaimed(db: PostgresConnection, taken: Collection[Taken]) -> list[Taken]:
    """Return those of the jobs that are still their threads'."""
    keys = [each.key for each in taken]
    left = {job for (job,) in db.execute("SELECT job FROM jobs WHERE thread = ANY(?)", (keys,))} if keys else ()
    return [each for each in taken if each.job in left]


def park(db: PostgresConnection, taken: Collection[Taken]) -> None:
    """Park the threads whose jobs these still are. Call it with the locks of the threads."""
    left = unclaimed(db, taken)
    JobQueue(db).remove([each.job for each in left])
    db.queue("UPDATE jobs SET job = NULL WHERE thread = ANY(?)", ([each.key for each in left],))


def is_whole(db: PostgresConnection) -> bool:
    """Return whether every thread that needs a job has one, and PGQueuer has as many jobs as there should be."""
    lacking = f"SELECT FROM threads WHERE {_NEEDS_JOB} AND NOT EXISTS (SELECT FROM jobs WHERE thread = key)"
    ((is_lacking, count),) = db.execute(f"SELECT EXISTS ({lacking}), (SELECT count(job) FROM jobs)")
    return not is_lacking and count == JobQueue(db).size()


def rebuild(db: PostgresConnection) -> None:
    """Make all the jobs again from the threads, unless they are whole. Call it in a write that runs alone."""
    if is_whole(db):
        return
    JobQueue(db).clear()
    db.execute("DELETE FROM jobs")
    db.execute("DELETE FROM turns")
    keys = (key for (key,) in db.execute(f"SELECT key FROM threads WHERE {_NEEDS_JOB} ORDER BY ready_at"))
    while page := dict.fromkeys(itertools.islice(keys, _PAGE), True):
        follow(db, page, db.deferred.turns)


def prune(db: PostgresConnection, queues: Sequence[str]) -> None:
    """Delete PGQueuer's log of these queues, and the turns that have been served."""
    JobQueue(db).clear_log(queues)
    db.queue(_FORGET_TURNS, (list(queues),))


def _bounded(delay: float) -> float:
    # A job is due only after its time, so one for now is dated a moment back.
    return min(delay, _LONGEST_DELAY) if delay > 0 else -0.001
