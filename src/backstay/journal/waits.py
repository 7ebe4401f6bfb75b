"""The index of deferred calls by their keys, and the results that came before their calls.

A key has one row in its tenant, and whoever changes a wait takes the key's lock. So a result that races its wait,
or another result, is delivered exactly once.
"""

from typing import Literal, NamedTuple, TypeAlias

import msgspec

from backstay.journal import clock
from backstay.journal.entries import CallDeferred, CallResolved, Entry
from backstay.journal.store import Connection, matching, subtree
from backstay.journal.threads import entry_at

KEEP_SECONDS = 7 * 24 * 3600
MAX_KEPT = 8
# unused: the key has no row. open: a call waits. resolved: it has had its result.
# closed: its wait ended without a result. kept: a result waits for a call.
KeyStatus: TypeAlias = Literal["unused", "open", "resolved", "closed", "kept"]


class WaitRecord(NamedTuple):
    """A row of the index. `position` is that of the `CallDeferred` in `thread`. A `result` is kept until `expires`."""

    tenant: str
    key: str
    status: KeyStatus
    run: str
    thread: str
    position: int
    result: bytes | None
    expires: float | None
    kind: str = ""

    @property
    def kept(self) -> list[CallResolved]:
        """The results that wait for a call under this key, oldest first. Only one of them will be delivered."""
        if self.result is None or self.expires is None or self.expires <= clock.now():
            return []
        return msgspec.json.decode(self.result, type=list[CallResolved])


_COLUMNS = ", ".join(WaitRecord._fields)


def find(db: Connection, tenant: str, key: str) -> WaitRecord | None:
    """Return a key's row without locking it, or None."""
    row = db.execute(f"SELECT {_COLUMNS} FROM waits WHERE tenant = ? AND key = ?", (tenant, key)).fetchone()
    return WaitRecord(*row) if row else None


def tenant_awaiting(db: Connection, key: str) -> str | None:
    """Return a tenant in which a call under this key has had no result, or None. It costs two look-ups a tenant."""
    query = """WITH RECURSIVE tenants (name) AS (
                   SELECT min(tenant) FROM waits WHERE tenant > ''
                   UNION ALL SELECT (SELECT min(tenant) FROM waits WHERE tenant > name) FROM tenants
                   WHERE name IS NOT NULL
               )
               SELECT name FROM tenants
               WHERE (SELECT status FROM waits WHERE tenant = name AND key = ?) IN ('open', 'closed') LIMIT 1"""
    row = db.execute(query, (key,)).fetchone()
    return row[0] if row else None


def lock_name(tenant: str, key: str) -> str:
    """Return the name of a key's lock, for a write that knows beforehand that it needs it."""
    return f"wait\n{tenant}\n{key}"


def lock(db: Connection, tenant: str, key: str) -> WaitRecord:
    """Return a key's row, which no other write can change until this one ends. It is "unused" if there is none."""
    db.lock(lock_name(tenant, key), table="waits")
    return find(db, tenant, key) or WaitRecord(tenant, key, "unused", "", "", 0, None, None)


def assign(db: Connection, row: WaitRecord, status: KeyStatus, thread: str, entry: Entry) -> None:
    """Give a locked key to the call that this `CallDeferred` is about."""
    assert isinstance(entry.body, CallDeferred)
    _put(db, WaitRecord(row.tenant, row.key, status, entry.run, thread, entry.position, None, None, entry.body.kind))


def keep(db: Connection, row: WaitRecord, result: CallResolved) -> None:
    """Keep a result under a locked key, for the next call that waits for it.

    Its type is not known yet, so a few different ones are kept, in case the first does not fit.
    """
    if len(kept := row.kept) < MAX_KEPT and result not in kept:
        expires = clock.now() + KEEP_SECONDS
        _put(db, WaitRecord(row.tenant, row.key, "kept", "", "", 0, msgspec.json.encode([*kept, result]), expires))


def all_kept(db: Connection) -> list[WaitRecord]:
    """Return the rows of all the keys under which results are kept."""
    return [WaitRecord(*row) for row in db.execute(f"SELECT {_COLUMNS} FROM waits WHERE expires IS NOT NULL")]


def replace_kept(db: Connection, tenant: str, key: str, results: list[CallResolved]) -> None:
    """Keep only these results under a key that has kept ones."""
    row = lock(db, tenant, key)
    if results:
        _put(db, row._replace(result=msgspec.json.encode(results)))
    else:
        db.execute("DELETE FROM waits WHERE tenant = ? AND key = ?", (tenant, key))


def settle(db: Connection, tenant: str, key: str, status: KeyStatus, thread: str, position: int) -> None:
    """Set a key's status, if the key is still that of the `CallDeferred` at this position."""
    db.lock(lock_name(tenant, key), table="waits")
    query = "UPDATE waits SET status = ? WHERE tenant = ? AND key = ? AND thread = ? AND position = ?"
    db.execute(query, (status, tenant, key, thread, position))


def open_below(db: Connection, run: str) -> list[WaitRecord]:
    """Return the open waits of a run and its subagents, each run's oldest first."""
    tree, ids = subtree("run", run)
    query = f"SELECT {_COLUMNS} FROM waits WHERE {tree} AND status = 'open' ORDER BY run, position"
    return [WaitRecord(*row) for row in db.execute(query, ids)]


def open_in(db: Connection, tenant: str, *, key: str | None, after: str | None, limit: int) -> list[WaitRecord]:
    """Return a tenant's open waits in the order of their keys. `after` is the key that ended the last page."""
    where, values = matching({"tenant = ?": tenant, "key = ?": key, "key > ?": after})
    query = f"SELECT {_COLUMNS} FROM waits WHERE {where} AND status = 'open' ORDER BY key LIMIT ?"
    return [WaitRecord(*row) for row in db.execute(query, (*values, limit))]


def deferral(db: Connection, row: WaitRecord) -> tuple[CallDeferred, float]:
    """Return the entry that began a key's wait, and its time."""
    entry = entry_at(db, row.thread, row.position)
    assert isinstance(entry.body, CallDeferred)
    return entry.body, entry.at


def has_expired(db: Connection) -> bool:
    """Return whether any result has been kept for too long."""
    return db.execute("SELECT 1 FROM waits WHERE expires <= ? LIMIT 1", (clock.now(),)).fetchone() is not None


def drop_expired(db: Connection) -> None:
    """Delete the results that no call has waited for in time."""
    db.lock("expired waits\n", table="waits")  # A key that is taken meanwhile no longer matches.
    db.execute("DELETE FROM waits WHERE expires <= ?", (clock.now(),))


def _put(db: Connection, row: WaitRecord) -> None:
    changed = ", ".join(f"{name} = excluded.{name}" for name in WaitRecord._fields[2:])
    query = f"INSERT INTO waits VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (tenant, key) DO UPDATE SET {changed}"
    db.execute(query, row)
