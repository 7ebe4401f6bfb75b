"""How the journal's threads become jobs in DBOS's queues: in the commit that makes them ready, by a trigger.

So no crash can come between the two, and a process that only submits or decides needs no DBOS. A job says no more than
"drive this thread". The claim in the journal decides, so a stale or repeated job is harmless, and the whole schema can
be dropped and made again.

Each agent has a queue, and one more for each site that has its threads' files. Within a queue tenants take turns: a
job's priority is one after its tenant's last, or else the one that is being served. Priority 0 is for what has already
had its turn: a run that is handed over or taken over, or whose deadline has come.

A job that a worker has turned down is *parked*: delayed for ever. Each worker of its queue looks at it for itself, and
the claim of one that can drive the thread withdraws it.
"""

import json
import math
from collections.abc import Collection, Iterable
from typing import TypeAlias

from backstay.journal import clock
from backstay.journal.store import Connection

# Raise it when `_SCHEMA` changes.
VERSION = 1
# The queue, and the one job in it, that stand for the next call of `Extensions.timers`. This name and the record kinds
# in `_SCHEMA` are installed in existing stores.
TIMER = "schedules"
_TIMER_RETRY = 0.5
# A ready thread's id, run, agent and owner.
Ready: TypeAlias = tuple[str, str, str, str | None]

_SCHEMA = """
CREATE OR REPLACE FUNCTION {queue}.withdraw(job text) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM {jobs} WHERE workflow_uuid = job;
    IF FOUND THEN DELETE FROM {queue}.workflow_input WHERE workflow_uuid = job; END IF;
END $$;

CREATE OR REPLACE FUNCTION {queue}.put(job text, line text, tenant text, due float8, urgent boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    later boolean := due > extract(epoch FROM clock_timestamp());
    turn bigint := 0;
BEGIN
    PERFORM {queue}.withdraw(job);
    IF due IS NULL THEN RETURN; END IF;
    IF NOT (urgent OR later) THEN
        turn := greatest(
            1,
            (SELECT min(priority) FROM {jobs} WHERE queue_name = line AND status = 'ENQUEUED' AND priority > 0),
            (SELECT max(priority) + 1::bigint FROM {jobs}
             WHERE queue_name = line AND status = 'ENQUEUED' AND queue_partition_key = tenant)
        );
    END IF;
    PERFORM {queue}.enqueue_workflow(
        'drive', line, workflow_id => job, priority => least(turn, 2147483647)::int, queue_partition_key => tenant,
        delay_until_epoch_ms => CASE WHEN later THEN least(ceil(due * 1000), 1e18)::bigint END
    );
END $$;

CREATE OR REPLACE FUNCTION {queue}.offer(t {store}.threads, urgent boolean, not_before float8 DEFAULT 0)
RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    PERFORM {queue}.put(
        'thread:' || t.id COLLATE "default",  -- or the arguments' collation would keep DBOS's indexes from being used
        coalesce((SELECT parent FROM {store}.records WHERE kind = 'home' AND id = t.id), '') || ':' || t.agent,
        ':' || t.tenant,
        CASE WHEN t.agent <> '' AND t.ready_at IS NOT NULL THEN greatest(t.ready_at, not_before) END,
        urgent
    );
END $$;

CREATE OR REPLACE FUNCTION {queue}.follow() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE job text := 'thread:' || OLD.id;
BEGIN
    IF TG_OP = 'DELETE' THEN
        PERFORM {queue}.withdraw(job);
    ELSIF (NEW.run, NEW.agent, NEW.ready_at) IS DISTINCT FROM (OLD.run, OLD.agent, OLD.ready_at) THEN
        PERFORM {queue}.offer(NEW, false);
    ELSIF NEW.ready_at IS NULL OR NEW.owner IS NOT DISTINCT FROM OLD.owner THEN
        NULL;
    ELSIF NEW.owner IS NULL THEN
        IF NOT EXISTS (SELECT FROM {jobs} WHERE workflow_uuid = job AND status <> 'PENDING') THEN
            PERFORM {queue}.offer(NEW, true);
        END IF;
    ELSIF NOT EXISTS (
        SELECT FROM {jobs} WHERE workflow_uuid = job AND status = 'PENDING' AND executor_id = NEW.owner
    ) THEN
        PERFORM {queue}.withdraw(job);
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION {queue}.wind(not_before float8 DEFAULT 0) RETURNS void LANGUAGE plpgsql AS $$
DECLARE tick float8 := (SELECT min(due) FROM {store}.records WHERE kind = 'schedule');
BEGIN
    IF tick < not_before THEN tick := not_before; END IF;
    PERFORM {queue}.put('{timer}', '{timer}', ':', tick, true);
END $$;

CREATE OR REPLACE FUNCTION {queue}.rewind() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM {queue}.wind();
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER jobs AFTER UPDATE OF run, agent, ready_at, owner OR DELETE ON {store}.threads
FOR EACH ROW WHEN (OLD.root IS NULL) EXECUTE FUNCTION {queue}.follow();

CREATE OR REPLACE TRIGGER timer AFTER INSERT OR UPDATE ON {store}.records
FOR EACH ROW WHEN (NEW.kind = 'schedule') EXECUTE FUNCTION {queue}.rewind();

COMMENT ON SCHEMA {queue} IS '{version}'
"""
_LIST = "(SELECT value FROM json_each(?))"
_NOW = "extract(epoch FROM statement_timestamp())::float8"
_FOR_EVER = 10**18  # the longest delay that `put` gives, in milliseconds


class Jobs:
    """The statements on the queue's tables, for one store. Times are the database's."""

    def __init__(self, schema: str) -> None:
        self.schema = f"{schema}_dbos"
        self._store, self._queue = (f'"{name}"' for name in (schema, self.schema))
        self._jobs = f"{self._queue}.workflow_status"

    def installed(self, db: Connection) -> tuple[str, str | None]:
        """Return the database's name, and the version that `install` was last given."""
        query = "SELECT current_database(), obj_description(to_regnamespace(?), 'pg_namespace')"
        database, version = db.execute(query, (self._queue,)).fetchone()
        return database, version

    def install(self, db: Connection, version: str) -> None:
        """Create or replace the functions and triggers that keep the jobs in step with the threads."""
        names = {"store": self._store, "queue": self._queue, "jobs": self._jobs}
        for statement in _SCHEMA.format(**names, timer=TIMER, version=version).split("\n\n"):
            db.execute(statement)

    def firsts(self, db: Connection, queues: list[str]) -> dict[str, int]:
        """Return the lowest priority in each of these queues that has a job."""
        query = f"""SELECT q, (SELECT min(priority) FROM {self._jobs} WHERE queue_name = q AND status = 'ENQUEUED')
                    FROM json_array_elements_text(?) q"""
        return {queue: first for queue, first in db.execute(query, (json.dumps(queues),)) if first is not None}

    def due(self, db: Connection, queues: list[str]) -> list[str]:
        """Return the jobs whose delay is over."""
        query = f"""SELECT workflow_uuid FROM {self._jobs} WHERE status = 'DELAYED'
                    AND delay_until_epoch_ms <= ? AND queue_name IN {_LIST} LIMIT 1000"""
        return [job for (job,) in db.execute(query, (int(clock.now() * 1000), json.dumps(queues)))]

    def parked(self, db: Connection, queues: list[str]) -> list[Ready]:
        """Return the ready threads whose jobs are parked in these queues."""
        query = f"""SELECT t.id, t.run, t.agent, t.owner
                    FROM {self._jobs} JOIN threads t ON t.id = substr(workflow_uuid, 8) COLLATE "C"
                    WHERE status = 'DELAYED' AND delay_until_epoch_ms >= {_FOR_EVER} AND queue_name IN {_LIST}
                    AND t.ready_at <= ? ORDER BY t.ready_at"""
        return list(db.execute(query, (json.dumps(queues), clock.now())))

    def runs_of(self, db: Connection, jobs: Iterable[str]) -> list[tuple[str, str]]:
        """Return the thread and the next run of each of these jobs, longest ready first."""
        query = f"SELECT id, run FROM threads WHERE id IN {_LIST} AND run IS NOT NULL ORDER BY ready_at"
        return list(db.execute(query, (json.dumps([job.removeprefix("thread:") for job in jobs]),)))

    def holders(self, db: Connection, me: str, driving: Collection[str]) -> set[str]:
        """Return the owners that have a job, or that have a thread with no job but ours.

        `me` is among them only if it has a job that it is not driving.
        """
        query = f"""SELECT owner FROM threads t WHERE ready_at IS NOT NULL AND owner <> ? AND agent <> ''
                    AND NOT EXISTS (SELECT FROM {self._jobs} WHERE workflow_uuid = 'thread:' || t.id COLLATE "default"
                                    AND NOT (status = 'PENDING' AND executor_id = ?))
                    UNION SELECT executor_id FROM {self._jobs} WHERE status = 'PENDING'
                    AND NOT (executor_id = ? AND substr(workflow_uuid, 8) IN {_LIST})"""
        return {holder for (holder,) in db.execute(query, (me, me, me, json.dumps(list(driving))))}

    def recover(self, db: Connection, dead: list[str], me: str, driving: Collection[str]) -> None:
        """Give a job to every thread that has none, or whose job a dead worker had. Park those that we refused."""
        delay = f"CASE WHEN j.executor_id = ? THEN {_NOW} + ? ELSE 0 END"
        lost = f"(j.status IS NULL OR j.status = 'PENDING' AND j.executor_id IN {_LIST})"
        holders = json.dumps([*dead, me])
        kept = json.dumps(list(driving))
        db.execute(
            f"""SELECT {self._queue}.wind({delay}) FROM (SELECT) one
                LEFT JOIN {self._jobs} j ON j.workflow_uuid = '{TIMER}' WHERE {lost}""",
            (me, _TIMER_RETRY, holders),
        )
        db.execute(
            f"""SELECT {self._queue}.offer(t, t.owner IS NOT NULL OR j.status IS NOT NULL, {delay})
                FROM threads t LEFT JOIN {self._jobs} j ON j.workflow_uuid = 'thread:' || t.id COLLATE "default"
                WHERE {lost} AND t.ready_at IS NOT NULL AND t.agent <> '' AND (t.owner IS NULL OR t.owner IN {_LIST})
                AND NOT t.id IN {_LIST} ORDER BY t.ready_at FOR UPDATE OF t""",
            (me, math.inf, holders, json.dumps(dead), kept),
        )
        db.execute(  # The jobs that they still hold are for threads that someone else drives.
            f"""SELECT {self._queue}.withdraw(workflow_uuid) FROM {self._jobs} j
                WHERE {lost} AND status = 'PENDING' AND NOT substr(workflow_uuid, 8) IN {_LIST}""",
            (holders, kept),
        )


def assigned(db: Connection, runs: list[str]) -> list[Ready]:
    """Return the ready threads of runs that only this process can drive. Tenants take turns, in random order."""
    query = f"""SELECT id, run, agent, owner FROM threads
                WHERE ready_at <= ? AND id IN (SELECT thread FROM runs WHERE id IN {_LIST})
                ORDER BY row_number() OVER (PARTITION BY tenant ORDER BY ready_at), random()"""
    return list(db.execute(query, (clock.now(), json.dumps(runs)))) if runs else []


def unqueued(db: Connection, me: str) -> list[Ready]:
    """Return the ready threads that have no job: those that we still own, and those that need no agent."""
    query = "SELECT id, run, agent, owner FROM threads WHERE ready_at <= ? AND (owner = ? OR agent = '')"
    return list(db.execute(query, (clock.now(), me)))
