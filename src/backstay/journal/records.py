"""Typed values that are kept beside the threads, such as users, schedules and versions of skills.

They share one table, so a new kind needs no migration, in any store. A value is stored format, as an entry is: add
fields with defaults, and change none.
"""

import contextlib
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from backstay.journal.store import Connection, matching

V = TypeVar("V")


class Records(Generic[V]):
    """The values of one kind, each under an id within its tenant. The tenant "" is the host's own.

    `lock` gives the name of the lock that covers a tenant's value. It is for a kind that a write reads only by its id,
    or while it runs alone. A change to such a value then holds up no other thread.
    """

    def __init__(self, kind: str, type: type[V], *, lock: Callable[[str, str], str] | None = None) -> None:
        self.kind = kind
        self._lock_name = lock
        self._decode = msgspec.json.Decoder(type).decode

    def put(
        self,
        db: Connection,
        tenant: str,
        id: str,
        value: V,
        *,
        parent: str = "",
        state: str = "",
        due: float | None = None,
        thread: str | None = None,
    ) -> None:
        """Add a value, or replace one, which keeps its place in the order. It is deleted with its `thread`, if given.

        `parent`, `state` and `due` are indexed. Each kind gives them its own meaning.
        """
        self._lock(db, tenant, id, thread)
        db.execute(
            """INSERT INTO records (kind, tenant, id, parent, state, due, thread, value) VALUES (?, ?, ?, ?, ?, ?, ?, ?)
               ON CONFLICT (kind, id, tenant) DO UPDATE SET parent = excluded.parent, state = excluded.state,
               due = excluded.due, thread = excluded.thread, value = excluded.value""",
            (self.kind, tenant, id, parent, state, due, thread, msgspec.json.encode(value)),
        )

    def get(self, db: Connection, tenant: str, id: str) -> V | None:
        """Return the value with this id, or None."""
        if self._lock_name:
            db.lock(self._lock_name(tenant, id))
        query = "SELECT value FROM records WHERE kind = ? AND id = ? AND tenant = ?"
        known, key = db.prefetched.get("records", {}), (self.kind, id, tenant)
        row = known[key] if key in known else db.execute(query, key).fetchone()
        return self._decode(row[0]) if row else None

    def remove(self, db: Connection, tenant: str, id: str) -> bool:
        """Remove a value, and return whether there was one."""
        query = "DELETE FROM records WHERE kind = ? AND id = ? AND tenant = ? RETURNING thread"
        rows = list(db.execute(query, (self.kind, id, tenant)))
        for (thread,) in rows:
            self._lock(db, tenant, id, thread)
        return bool(rows)

    def remove_under(self, db: Connection, tenant: str, parent: str) -> int:
        """Remove the values that have this parent, and return how many there were."""
        db.lock(None)
        query = "DELETE FROM records WHERE kind = ? AND tenant = ? AND parent = ? RETURNING key"
        return len(list(db.execute(query, (self.kind, tenant, parent))))

    def _lock(self, db: Connection, tenant: str, id: str, thread: str | None) -> None:
        """Lock a value that is being changed. Any write may read one that is no thread's, so that changes alone."""
        if self._lock_name:
            db.lock(self._lock_name(tenant, id))
        else:
            db.lock(None if thread is None else f"{self.kind}\n{tenant}\n{id}")
        if thread is not None:
            db.lock_thread(thread)

    def newest(
        self,
        db: Connection,
        tenant: str | None = None,
        *,
        parent: str | None = None,
        state: str | None = None,
        before: str | None = None,
        limit: int = 2**31,
    ) -> list[V]:
        """Return values newest first, of every tenant if none is given. `before` is the id that ended the last page."""
        where, values = matching({"kind = ?": self.kind, "tenant = ?": tenant, "parent = ?": parent})
        if before is not None:
            where += f" AND key < (SELECT max(key) FROM records WHERE {where} AND id = ?)"
            values += [*values, before]
        if state is not None:
            where += " AND state = ?"
            values.append(state)
        rows = db.execute(f"SELECT value FROM records WHERE {where} ORDER BY key DESC LIMIT ?", (*values, limit))
        return [self._decode(value) for (value,) in rows]

    def parents(self, db: Connection, tenant: str) -> list[str]:
        """Return each `parent` that a value of this tenant has, in order."""
        query = "SELECT DISTINCT parent FROM records WHERE kind = ? AND tenant = ? ORDER BY parent"
        return [parent for (parent,) in db.execute(query, (self.kind, tenant))]

    def due(self, db: Connection, now: float, limit: int = 1000) -> list[V]:
        """Return the values that are due, longest due first. One that only a newer Backstay can read is skipped."""
        query = "SELECT value FROM records WHERE kind = ? AND due <= ? ORDER BY due LIMIT ? OFFSET ?"
        found: list[V] = []
        offset = 0
        while True:
            rows = list(db.execute(query, (self.kind, now, limit, offset)))
            for (value,) in rows:
                with contextlib.suppress(msgspec.ValidationError):
                    found.append(self._decode(value))
            if len(rows) < limit or len(found) >= limit:
                return found[:limit]
            offset += limit
