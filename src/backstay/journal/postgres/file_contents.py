"""The contents of files that undo keeps, compressed and once each by hash.

A folder's listing is contents too, and `file_parts` has the hashes in it. Contents stay while a pin or a listing names
them. Only `release` deletes any. It takes `LOCK`, which the other writes share.

A *session* is one piece of work on the contents, which may take many writes. It pins whatever it stores or counts on,
under no thread. Such a pin's time says from when it may be dropped.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from backstay.journal import clock
from backstay.journal.postgres.session import PostgresConnection

LOCK = "file contents\n"
_TABLES = (
    "CREATE TABLE file_contents (hash TEXT PRIMARY KEY, data BYTEA NOT NULL)",
    "ALTER TABLE file_contents ALTER data SET STORAGE EXTERNAL",  # It is compressed already.
    "CREATE TABLE file_parts (tree TEXT, hash TEXT, PRIMARY KEY (tree, hash))",
    "CREATE INDEX file_parts_by_hash ON file_parts (hash)",
    """CREATE TABLE file_pins (
           thread TEXT, call TEXT, hash TEXT, is_tree BOOLEAN, at FLOAT8, PRIMARY KEY (thread, call, hash, is_tree)
       )""",
    "CREATE INDEX file_pins_by_hash ON file_pins (hash)",
    "CREATE INDEX file_pins_by_time ON file_pins (at)",
)
# After this long, a session that has not ended is taken to have died.
_LONGEST_SESSION = 86400
# The server sends no value over 1 GB, and sends two characters for each byte.
_PIECE = 2**25
_PINS_AT_ONCE = 500
_FIND = f"""SELECT substr(data, start, {_PIECE})
            FROM file_contents, generate_series(1, length(data), {_PIECE}) AS start WHERE hash = ? ORDER BY start"""
_KEEP = """INSERT INTO file_pins SELECT '', ?, hash, FALSE, ? FROM file_contents WHERE hash = ANY(?)
           ON CONFLICT DO NOTHING"""
_ADD_PARTS = "INSERT INTO file_parts SELECT ?, unnest(?::text[]) ON CONFLICT DO NOTHING"
_PIN = """INSERT INTO file_pins VALUES (?, ?, ?, ?, ?)
          ON CONFLICT (thread, call, hash, is_tree) DO UPDATE SET at = excluded.at"""
_DROP_NEEDLESS_PINS = """
    DELETE FROM file_pins AS own WHERE thread = '' AND call = ? AND (
        EXISTS (SELECT FROM file_parts WHERE hash = own.hash OFFSET 0)
        OR EXISTS (SELECT FROM file_pins WHERE hash = own.hash AND thread <> '' OFFSET 0)
    )"""
_DROP_UNUSED = """
    DELETE FROM file_contents AS own WHERE hash = ANY(?)
    AND NOT EXISTS (SELECT FROM file_pins WHERE hash = own.hash OFFSET 0)
    AND NOT EXISTS (SELECT FROM file_parts WHERE hash = own.hash OFFSET 0) RETURNING hash, length(data)"""


class Pin(NamedTuple):
    """Keeps a hash for one call. `at` is when its retention began, or None while the call has not ended."""

    thread: str
    call: str
    hash: str
    is_tree: bool
    at: float | None = None


def is_installed(db: PostgresConnection) -> bool:
    """Return whether the tables exist. Before format 4, contents were kept only in folders."""
    return bool(db.execute("SELECT to_regclass('file_contents')").fetchone()[0])


def install(db: PostgresConnection) -> None:
    """Create the tables unless they exist."""
    if not is_installed(db):
        db.lock(None)
        for statement in _TABLES:
            db.execute(statement)


def find(db: PostgresConnection, digest: str) -> bytes:
    """Return the compressed contents with this hash, which are empty if there are none."""
    return b"".join(piece for (piece,) in db.execute(_FIND, (digest,)))


def present(db: PostgresConnection, hashes: Collection[str]) -> set[str]:
    """Return those of the hashes that have contents."""
    return {digest for (digest,) in db.execute("SELECT hash FROM file_contents WHERE hash = ANY(?)", (list(hashes),))}


def keep(db: PostgresConnection, session: str, hashes: Collection[str]) -> set[str]:
    """Pin those of the hashes that have contents until the session ends, and return them."""
    db.queue(_KEEP, (session, clock.now() + _LONGEST_SESSION, list(hashes)))
    query = "SELECT hash FROM file_pins WHERE thread = '' AND call = ? AND hash = ANY(?)"
    return {digest for (digest,) in db.execute(query, (session, list(hashes)))}


def add(db: PostgresConnection, session: str, new: Mapping[str, bytes], parts: Mapping[str, Collection[str]]) -> None:
    """Store compressed contents for a session, and note which hashes each listing has."""
    for row in sorted(new.items()):  # Two writes that add the same contents then cannot wait for each other.
        db.queue("INSERT INTO file_contents VALUES (?, ?) ON CONFLICT DO NOTHING", row)
    for tree in sorted(parts):
        db.queue(_ADD_PARTS, (tree, sorted(parts[tree])))
    if new:
        db.queue(_KEEP, (session, clock.now() + _LONGEST_SESSION, list(new)))


def pin(db: PostgresConnection, pins: Iterable[Pin]) -> None:
    """Add pins, or replace them."""
    for each in pins:
        db.queue(_PIN, each)


def start_retention(db: PostgresConnection, thread: str, call: str) -> None:
    """Give the present time to those of a call's pins that have none."""
    db.queue("UPDATE file_pins SET at = ? WHERE thread = ? AND call = ? AND at IS NULL", (clock.now(), thread, call))


def end_session(db: PostgresConnection, session: str) -> None:
    """Drop a session's pins. Those of contents that nothing else names stay, so that the next `release` finds them."""
    db.queue(_DROP_NEEDLESS_PINS, (session,))
    db.queue("UPDATE file_pins SET at = 0 WHERE thread = '' AND call = ?", (session,))


def calls_of(db: PostgresConnection, threads: Collection[str]) -> list[tuple[str, str]]:
    """Return the thread and the call of these threads' pins."""
    return list(db.execute("SELECT DISTINCT thread, call FROM file_pins WHERE thread = ANY(?)", (list(threads),)))


def releasable(db: PostgresConnection, calls: Collection[tuple[str, str]], before: float | None) -> list[Pin]:
    """Return some of the pins that are these calls', that are older than `before`, or whose sessions are over."""
    some = f"LIMIT {_PINS_AT_ONCE}"
    query = f"""SELECT * FROM (
                    (SELECT * FROM file_pins JOIN unnest(?::text[], ?::text[]) AS own (thread, call)
                     USING (thread, call) {some})
                    UNION (SELECT * FROM file_pins WHERE at <= ? {some})
                    UNION (SELECT * FROM file_pins WHERE thread = '' AND at <= ? {some})
                ) AS found"""
    values = ([thread for thread, _ in calls], [call for _, call in calls], before, clock.now())
    return [Pin(*row) for row in db.execute(query, values)]


def release(db: PostgresConnection, calls: Collection[tuple[str, str]], before: float | None) -> int:
    """Drop the pins that `releasable` returns, and the contents that only they led to. Return the bytes freed."""
    for table in ("file_pins", "file_parts", "file_contents"):
        db.lock(LOCK, table=table)
    pins = releasable(db, calls, before)
    query = "DELETE FROM file_pins WHERE thread = ? AND call = ? AND hash = ? AND is_tree = ?"
    db.executemany(query, [each[:4] for each in pins])
    freed, suspects = 0, {each.hash for each in pins}
    while suspects:
        dropped = dict(db.execute(_DROP_UNUSED, (list(suspects),)))
        freed += sum(dropped.values())
        parts = db.execute("DELETE FROM file_parts WHERE tree = ANY(?) RETURNING hash", (list(dropped),))
        suspects = {digest for (digest,) in parts}
    return freed


def all_pins(db: PostgresConnection) -> Iterator[Pin]:
    """Yield the pins of every thread."""
    after: tuple[object, ...] = ("", "", "", False)
    query = "SELECT * FROM file_pins WHERE (thread, call, hash, is_tree) > (?, ?, ?, ?) ORDER BY 1, 2, 3, 4 LIMIT 1000"
    while rows := db.execute(query, after):
        yield from (Pin(*row) for row in rows if row[0])
        after = rows[-1][:4]


def all_contents(db: PostgresConnection) -> Iterator[tuple[str, bytes]]:
    """Yield every hash with its compressed contents."""
    after = ""
    while rows := db.execute("SELECT hash FROM file_contents WHERE hash > ? ORDER BY hash LIMIT 1000", (after,)):
        yield from ((digest, find(db, digest)) for (digest,) in rows)
        (after,) = rows[-1]
