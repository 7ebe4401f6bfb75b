"""Finds the ready threads that the queue of a shared store will not bring to a worker."""

import json
from collections.abc import Collection

from backstay.journal import clock
from backstay.journal.store import Connection
from backstay.journal.threads import Ready

_LIST = "(SELECT value FROM json_each(?))"
# The recursion steps from one owner to the next in the index, without reading the threads of those that are alive.
_LEFT_OVER = f"""
    WITH RECURSIVE holders (name) AS (
        SELECT min(owner) FROM threads WHERE owner IS NOT NULL
        UNION ALL SELECT (SELECT min(owner) FROM threads WHERE owner > name) FROM holders WHERE name IS NOT NULL
    )
    SELECT id, run, agent, owner FROM (
        SELECT owned.* FROM holders, LATERAL (SELECT * FROM threads WHERE owner = name OFFSET 0) AS owned
        WHERE NOT name IN {_LIST}
        UNION ALL
        SELECT parked.* FROM jobs, LATERAL (SELECT * FROM threads WHERE key = thread OFFSET 0) AS parked
        WHERE job IS NULL AND queue IN {_LIST}
    ) AS found WHERE ready_at <= ? AND agent <> '' ORDER BY random()"""


def left_over(db: Connection, alive: Collection[str], queues: Collection[str]) -> list[Ready]:
    """Return the ready threads whose owners are not `alive`, and those that are parked in these queues.

    The order is random, so that workers which look at the same moment seldom claim the same thread.
    """
    return list(db.execute(_LEFT_OVER, (json.dumps(list(alive)), json.dumps(list(queues)), clock.now())))


def assigned(db: Connection, runs: list[str]) -> list[Ready]:
    """Return the ready threads of runs that only this process can drive. Tenants take turns, in random order."""
    query = f"""SELECT id, run, agent, owner FROM threads
                WHERE ready_at <= ? AND id IN (SELECT thread FROM runs WHERE id IN {_LIST})
                ORDER BY row_number() OVER (PARTITION BY tenant ORDER BY ready_at), random()"""
    return list(db.execute(query, (clock.now(), json.dumps(runs)))) if runs else []


def unqueued(db: Connection, me: str) -> list[Ready]:
    """Return the ready threads that have no job: those that we still own, and those that need no agent."""
    query = """SELECT id, run, agent, owner FROM (
                   SELECT * FROM threads WHERE owner = ? UNION SELECT * FROM threads WHERE agent = '' OFFSET 0
               ) AS found WHERE ready_at <= ?"""
    return list(db.execute(query, (me, clock.now())))
