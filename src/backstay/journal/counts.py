"""Running totals of how runs and calls have ended. They outlive the threads, and do not grow with them.

A commit only adds a row, so that no two wait for each other. `fold` later sums the rows of each total into one.
"""

import collections
from typing import Literal, NamedTuple

from backstay.journal.store import Connection, matching

LOCK = "counts\n"
_COLUMNS = "tenant, kind, agent, name, reason"
_ADD = f"INSERT INTO counts ({_COLUMNS}, amount) VALUES (?, ?, ?, ?, ?, ?)"


class Counted(NamedTuple):
    """What a total is of. `name` is the status with which a run ended, or the tool of an interrupted call."""

    tenant: str
    kind: Literal["ended", "interrupted"]
    agent: str
    name: str
    reason: str = ""


def add(db: Connection, root_thread: str, counted: Counted) -> None:
    """Add one to a total, in a write about this thread."""
    db.lock(root_thread, table="counts")
    db.execute(_ADD, (*counted, 1))


def totals(db: Connection, tenant: str | None) -> dict[Counted, int]:
    """Return the totals of one tenant, or those of all tenants together."""
    where, values = matching({"tenant = ?": tenant})
    query = f"SELECT kind, agent, name, reason, sum(amount) FROM counts WHERE {where} GROUP BY 1, 2, 3, 4"
    return {Counted(tenant or "", *row[:4]): int(row[4]) for row in db.execute(query, values)}


def unfolded(db: Connection) -> int:
    """Return how many rows a fold would remove."""
    distinct = f"SELECT count(*) FROM (SELECT DISTINCT {_COLUMNS} FROM counts) AS totals"
    return int(db.execute(f"SELECT (SELECT count(*) FROM counts) - ({distinct})").fetchone()[0])


def fold(db: Connection) -> None:
    """Leave one row for each total."""
    db.lock(LOCK, table="counts")
    sums = collections.Counter[Counted]()
    for *counted, amount in list(db.execute(f"DELETE FROM counts RETURNING {_COLUMNS}, amount")):
        sums[Counted(*counted)] += amount
    db.executemany(_ADD, [(*counted, amount) for counted, amount in sums.items()])
