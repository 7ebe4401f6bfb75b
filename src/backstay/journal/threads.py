"""Threads: their entries and blobs, who owns them, and which are ready to be driven."""

import heapq
import json
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from backstay.core.caller import Caller
from backstay.core.errors import StoreDamaged, StoreTooNew
from backstay.journal import codec, runs
from backstay.journal.entries import Entry
from backstay.journal.store import LISTED, Connection, matching

# Deletions take this lock too. Two at once could each leave a blob for the sake of the other's thread.
DELETION = "deletion\n"
ANY_AGENT = ""
# Stands for the agent of a run whose definition is in the store, which any runtime with a catalog can drive.
STORED_AGENT = "@"
# A ready thread's id, run, agent and owner.
Ready: TypeAlias = tuple[str, str, str, str | None]


class ThreadRecord(NamedTuple):
    """A thread's row, with `head` as the position of its last entry.

    `root` is set for a subagent's thread. `owner` is its lease. `run` and `agent` say what is next, from the time
    `ready_at`.
    """

    key: int
    id: str
    caller: str
    tenant: str
    root: str | None
    created: float
    owner: str | None
    run: str | None
    agent: str | None
    ready_at: float | None
    head: int

    def belongs_to(self, caller: Caller) -> bool:
        """Return whether this is the caller's own thread."""
        return (self.caller, self.tenant) == (caller.id, caller.tenant or "")


_HEAD = "coalesce((SELECT max(position) FROM entries WHERE thread = threads.key), 0)"
_SELECT = f"SELECT {', '.join(ThreadRecord._fields[:-1])}, {_HEAD} FROM threads"
# On PostgreSQL, both keep the blob's row from being deleted until the write ends.
_HOLD_BLOB = "SELECT 1 FROM blobs WHERE hash = ? /* FOR KEY SHARE */"
_ADD_BLOB = "INSERT INTO blobs VALUES (?, ?) ON CONFLICT (hash) DO UPDATE SET data = excluded.data WHERE FALSE"
_UNUSED_BLOBS = """blobs WHERE hash IN (SELECT value FROM json_each(?))
                   AND NOT EXISTS (SELECT 1 FROM blob_uses WHERE hash = blobs.hash)"""


def create(
    db: Connection, thread: str, caller: Caller, now: float, root: str | None = None, source: str | None = None
) -> ThreadRecord:
    """Add an empty thread, and return it. `source` is the thread that a fork points into."""
    db.lock(thread)
    db.lock(root or thread)
    values = (thread, caller.id, caller.tenant or "", root, now)
    insert = "INSERT INTO threads (id, caller, tenant, root, created, source) VALUES (?, ?, ?, ?, ?, ?) RETURNING key"
    known = db.prefetched.get("threads")
    ((key,),) = db.execute(insert, (*values, source))
    record = ThreadRecord(key, *values, owner=None, run=None, agent=None, ready_at=None, head=0)
    if known:
        db.prefetched["threads"] = known | {thread: record}
    return record


def find(db: Connection, thread: str) -> ThreadRecord | None:
    """Return the thread with this id, or None."""
    record: ThreadRecord | None
    if thread in (known := db.prefetched.get("threads", {})):
        record = known[thread]
    else:
        row = db.execute(f"{_SELECT} WHERE id = ?", (thread,)).fetchone()
        record = ThreadRecord(*row) if row else None
    db.lock(record.root if record and record.root else thread)
    return record


def select_all(threads: Collection[str]) -> tuple[str, tuple[str]]:
    """Return a query for the records of these threads, and its values."""
    return f"{_SELECT} WHERE id IN (SELECT value FROM json_each(?))", (json.dumps(list(threads)),)


def ends_at(db: Connection, key: int, head: int, owner: str | None) -> bool:
    """Return whether `head` is the thread's last position and, if an owner is given, whether it has the lease."""
    for known in db.prefetched.get("threads", {}).values():
        if known and known.key == key:
            db.lock(known.root or known.id)
            return known.head == head and (owner is None or owner == known.owner)
    query = f"SELECT coalesce(root, id) FROM threads WHERE key = ? AND {_HEAD} = ? AND (? OR owner = ?)"
    if row := db.execute(query, (key, head, owner is None, owner)).fetchone():
        db.lock(row[0])
    return row is not None


def newest(
    db: Connection, caller: Caller | None, limit: int, before: int | None, everyone: bool = False
) -> list[ThreadRecord]:
    """Return the listed threads, newest first. `before` is the key that ended the last page."""
    where, values = matching(
        {
            "tenant = ?": caller and (caller.tenant or ""),
            "caller = ?": None if everyone else caller and caller.id,
            "key < ?": before,
        }
    )
    query = f"{_SELECT} WHERE root IS NULL AND {LISTED} AND {where} ORDER BY key DESC LIMIT ?"
    return [ThreadRecord(*row) for row in db.execute(query, (*values, limit))]


def below(db: Connection, root: str) -> list[ThreadRecord]:
    """Return the threads of a thread's subagents, at any depth."""
    return [ThreadRecord(*row) for row in db.execute(f"{_SELECT} WHERE root = ? ORDER BY key", (root,))]


def forks(db: Connection, source: str) -> list[ThreadRecord]:
    """Return the forks that point into a thread."""
    return [ThreadRecord(*row) for row in db.execute(f"{_SELECT} WHERE source = ?", (source,))]


def detach(db: Connection, fork: ThreadRecord, first: Entry) -> None:
    """Put what a fork's pointer stands for in its place."""
    db.execute("DELETE FROM entries WHERE thread = ? AND position = 1", (fork.key,))
    append(db, fork.key, [first])
    db.execute("UPDATE threads SET source = NULL WHERE key = ?", (fork.key,))


def heads(db: Connection, threads: Collection[str]) -> dict[str, int]:
    """Return the last position of each of these threads that exists."""
    query = f"SELECT json_group_object(id, {_HEAD}) FROM threads WHERE id IN (SELECT value FROM json_each(?))"
    (found,) = db.execute(query, (json.dumps(list(threads)),)).fetchone()
    return msgspec.json.decode(found or "{}", type=dict[str, int])


def due(db: Connection, agents: Collection[str], now: float) -> Iterator[Ready]:
    """Return the threads of these agents that waited for a time which has come, longest due first for each agent."""
    query = """SELECT id, run, agent, owner FROM threads
               WHERE agent IN (SELECT value FROM json_each(?)) AND ready_at > 0 AND ready_at <= ?"""
    return iter(db.execute(query, (json.dumps(list(agents)), now)))


def agents_with_queued(db: Connection, agents: Collection[str]) -> list[str]:
    """Return those of the agents that have a thread which is ready without waiting for a time."""
    query = "SELECT value FROM json_each(?) WHERE EXISTS (SELECT 1 FROM threads WHERE agent = value AND ready_at <= 0)"
    return [agent for (agent,) in db.execute(query, (json.dumps(list(agents)),))]


def queued(
    db: Connection, agents: Collection[str], tenants: Literal["=", ">", "<="], tenant: str
) -> Iterator[tuple[str, Ready]]:
    """Return the threads that wait for no time, each with its tenant, by tenant and then longest ready first.

    `tenants` compares their tenants with `tenant`. Rows are read only as they are asked for.
    """
    query = f"""SELECT tenant, ready_at, id, run, agent, owner FROM threads
                WHERE agent = ? AND tenant {tenants} ? AND ready_at <= 0 ORDER BY tenant, ready_at"""
    rows = heapq.merge(*(db.execute(query, (agent, tenant)) for agent in agents))
    return ((row[0], row[2:]) for row in rows)


def backlog(db: Connection, now: float) -> list[tuple[str, str | None, int]]:
    """Return how many threads are ready, by agent and owner."""
    query = f"SELECT agent, owner, count(*) FROM threads WHERE ready_at <= ? AND {LISTED} GROUP BY 1, 2"
    return list(db.execute(query, (now,)))


def schedule(db: Connection, key: int, run: str | None, agent: str | None, ready_at: float | None) -> None:
    """Record which run or job is next on a thread, which agent it needs, and from when it can be driven."""
    known = db.prefetched.get("threads")
    db.execute("UPDATE threads SET run = ?, agent = ?, ready_at = ? WHERE key = ?", (run, agent, ready_at, key))
    _keep_prefetched(db, known, key, run=run, agent=agent, ready_at=ready_at)
    db.note_thread(key, is_scheduled=True)


def set_owner(db: Connection, key: int, owner: str | None) -> None:
    """Give a thread's lease to an owner, or clear it. See `leases`."""
    known = db.prefetched.get("threads")
    db.execute("UPDATE threads SET owner = ? WHERE key = ?", (owner, key))
    _keep_prefetched(db, known, key, owner=owner)
    db.note_thread(key, is_scheduled=False)


def append(db: Connection, key: int, entries: Sequence[Entry]) -> None:
    """Store entries at their positions, with their large values as blobs."""
    rows = _encoded(db, key, entries)
    known = db.prefetched.get("threads")
    db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
    if rows:
        _keep_prefetched(db, known, key, head=entries[-1].position)
        db.note_new_entries()


def rewrite(db: Connection, thread: ThreadRecord, entries: Sequence[Entry]) -> None:
    """Replace the entries at these positions, for an erasure. Nothing of the old ones stays."""
    rows = [(*stored, key, position) for key, position, _, _, *stored in _encoded(db, thread.key, entries)]
    db.executemany("UPDATE entries SET body = ?, blobs = ?, crc = ? WHERE thread = ? AND position = ?", rows)
    db.execute("DELETE FROM checkpoints WHERE thread = ?", (thread.key,))
    references = db.execute("SELECT blobs FROM entries WHERE thread = ? AND blobs IS NOT NULL", (thread.key,))
    _release_blobs(db, thread.key, keep={digest for (each,) in references for _, digest, _ in json.loads(each)})


def _encoded(db: Connection, key: int, entries: Sequence[Entry]) -> list[tuple[Any, ...]]:
    """Store the entries' blobs, and return their rows."""
    rows: list[tuple[Any, ...]] = []
    for entry in entries:
        body, references, contents = codec.encode(entry.body)
        rows.append((key, entry.position, entry.at, entry.run, body, references, zlib.crc32(body)))
        for digest, data in contents.items():
            if not db.execute(_HOLD_BLOB, (digest,)).fetchone():
                db.execute(_ADD_BLOB, (digest, codec.compress(data)))
            db.execute("INSERT INTO blob_uses VALUES (?, ?) ON CONFLICT DO NOTHING", (key, digest))
    return rows


def _release_blobs(db: Connection, key: int, keep: Collection[str] = ()) -> None:
    """End a thread's use of its blobs, and delete those that no other thread uses."""
    db.lock(DELETION)
    hashes = [each for (each,) in db.execute("SELECT hash FROM blob_uses WHERE thread = ?", (key,)) if each not in keep]
    db.executemany("DELETE FROM blob_uses WHERE thread = ? AND hash = ?", [(key, each) for each in hashes])
    if not hashes:
        return
    query = f"SELECT hash FROM {_UNUSED_BLOBS}"
    unused = [each for (each,) in db.execute(query, (json.dumps(hashes),))]
    locked = list(db.execute(f"{query} /* FOR UPDATE SKIP LOCKED */", (json.dumps(unused),)))
    if len(locked) < len(unused):
        db.lock(None)  # Another write is about to use one of them, and may yet fail.
    db.execute(f"DELETE FROM {_UNUSED_BLOBS}", (json.dumps(unused),))


def read(
    db: Connection, thread: ThreadRecord, after: int = 0, limit: int | None = None, *, of_run: str | None = None
) -> Iterator[Entry]:
    """Yield the entries in the `limit` positions after `after`, or only those of one run. Raise if any is damaged."""

    def fetch(digest: str) -> bytes:
        row = db.execute("SELECT data FROM blobs WHERE hash = ?", (digest,)).fetchone()
        return zlib.decompress(row[0] if row else b"")

    last = thread.head if limit is None else min(thread.head, after + limit)
    whose = ""
    values: tuple[str, ...] = ()
    if of_run == "":
        whose = "AND run = ''"  # The partial index of such entries is used only for this literal.
    elif of_run is not None:
        whose, values = "AND run = ?", (of_run,)
        if run := runs.find(db, of_run):
            after, last = max(after, run.first - 1), min(last, run.bound or last)
    query = f"""SELECT position, at, run, body, blobs, crc FROM entries
                WHERE thread = ? AND position > ? AND position <= ? {whose} ORDER BY position"""
    rows = list(db.execute(query, (thread.key, after, last, *values))) if last > after else []
    if of_run is None and len(rows) < last - after:
        raise _damaged(thread, "an entry is missing")
    decode = codec.reader(fetch)
    for position, at, run, body, references, crc in rows:
        if zlib.crc32(body) != crc:
            raise _damaged(thread, f"entry {position} does not match its checksum")
        try:
            decoded = decode(body, references)
        except msgspec.ValidationError as error:  # It matches its checksum, so this is what its writer meant.
            raise StoreTooNew(
                f"Entry {position} of thread {thread.id!r} was written by a newer Backstay ({error}). Nothing is "
                "damaged. Upgrade Backstay to use this thread."
            ) from None
        except (ValueError, LookupError, zlib.error, msgspec.MsgspecError) as error:
            raise _damaged(thread, f"entry {position} cannot be read ({error})") from None
        yield Entry(position, at, run, decoded)


def entry_at(db: Connection, thread: str, position: int) -> Entry:
    """Return the entry at a position that must exist."""
    record = find(db, thread)
    if record is None or position > record.head:
        raise StoreDamaged(f"The store is damaged: entry {position} of thread {thread!r} is gone. Restore a backup.")
    return next(read(db, record, position - 1, 1))


def put_checkpoint(db: Connection, key: int, position: int, version: int, state: bytes) -> None:
    """Store a thread's folded state at a position, in place of its earlier checkpoint."""
    db.execute("DELETE FROM checkpoints WHERE thread = ?", (key,))
    db.execute("INSERT INTO checkpoints VALUES (?, ?, ?, ?)", (key, position, version, state))


def checkpoint(db: Connection, thread: ThreadRecord, version: int) -> bytes | None:
    """Return a thread's checkpoint, or None if it has none of this version at or before its head."""
    query = "SELECT state FROM checkpoints WHERE thread = ? AND position <= ? AND version = ?"
    return next((state for (state,) in db.execute(query, (thread.key, thread.head, version))), None)


def verify(db: Connection) -> None:
    """Read every entry, so that a damaged one raises."""
    for row in list(db.execute(_SELECT)):
        for _ in read(db, ThreadRecord(*row)):
            pass


def delete(db: Connection, thread: ThreadRecord) -> None:
    """Delete a thread with all that is stored about it. Its run ids stay in `requests`, and its spend in the ledger."""
    db.lock(thread.root or thread.id)
    db.lock(DELETION, table="waits")  # A key that another thread takes meanwhile is no longer these runs'.
    _release_blobs(db, thread.key)
    db.note_thread(thread.key, is_scheduled=True)
    for table in ("entries", "checkpoints"):
        db.execute(f"DELETE FROM {table} WHERE thread = ?", (thread.key,))
    for table in ("approvals", "targets", "waits"):
        db.execute(f"DELETE FROM {table} WHERE run IN (SELECT id FROM runs WHERE thread = ?)", (thread.id,))
    for table in ("previews", "notices", "records", "thread_files", "runs"):
        db.execute(f"DELETE FROM {table} WHERE thread = ?", (thread.id,))
    db.execute("DELETE FROM threads WHERE key = ?", (thread.key,))


def _keep_prefetched(db: Connection, known: dict[str, ThreadRecord | None] | None, key: int, **changed: Any) -> None:
    """Give the store back the threads that it had read before a change, with that change made to one of them."""
    if known:
        for record in known.values():
            if record and record.key == key:
                known[record.id] = record._replace(**changed)
        db.prefetched["threads"] = known


def _damaged(thread: ThreadRecord, cause: str) -> StoreDamaged:
    return StoreDamaged(f"Thread {thread.id!r} is damaged: {cause}. Restore the store from a backup.")
