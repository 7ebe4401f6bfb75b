"""Stores the contents of files, compressed and once each by hash, in a SQLite file beside the store.

A folder's listing is stored as contents too, so one hash names a whole tree. A pin keeps a hash, and all that is
reachable from it, for one call. A sweep deletes everything else. Readers and writers hold the folder's lock shared, and
a sweep holds it exclusively, so nothing is deleted between being found and being pinned.
"""

import hashlib
import os
import sqlite3
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from backstay.core.errors import StoreError, StoreTooNew
from backstay.journal import clock, contents_file
from backstay.sandbox.blocking_work import off_loop
from backstay.undo.files.locks import locked
from backstay.undo.files.nodes import Node, content_hash

T = TypeVar("T")
BATCH_BYTES = 8 * 2**20
_listing_decoder = msgspec.msgpack.Decoder(dict[bytes, Node])


class ContentsMissing(StoreError):
    """The contents with some hash are not in the store, or do not match it."""

    def __init__(self) -> None:
        super().__init__("Its saved contents are gone: they were removed, damaged, or kept past Undo(keep_days=).")


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Contents:
    """One connection to the stored contents, for one thread. Writes are buffered until `commit`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._new: dict[str, bytes] = {}
        self._size = 0
        self._statements: list[tuple[str, Sequence[Any]]] = []

    def has(self, digest: str) -> bool:
        return digest in self._new or bool(self.rows("SELECT 1 FROM contents WHERE hash = ?", digest))

    def put(self, data: bytes) -> str:
        """Store the bytes, and return their hash."""
        if not self.has(digest := hash_of(data)):
            self._new[digest] = zlib.compress(data, 1)
            self._size += len(self._new[digest])
            if self._size > BATCH_BYTES:
                self.commit()
        return digest

    def get(self, digest: str) -> bytes:
        """Return the bytes with this hash, or raise `ContentsMissing`."""
        with suppress(zlib.error):
            if hash_of(data := zlib.decompress(self._packed(digest))) == digest:
                return data
        raise ContentsMissing

    def put_listing(self, nodes: dict[str, Node]) -> str:
        """Store a folder's entries by name, and return their hash."""
        return self.put(msgspec.msgpack.encode({os.fsencode(name): nodes[name] for name in sorted(nodes)}))

    def listing(self, digest: str) -> dict[str, Node]:
        """Return the entries of the folder with this hash, by name."""
        return {os.fsdecode(name): node for name, node in _listing_decoder.decode(self.get(digest)).items()}

    def pin(self, thread: str, call: str, nodes: Iterable[Node | None]) -> None:
        """Keep the contents of these nodes for a call. The pins do not expire before `start_retention`."""
        for node in nodes:
            if node and node.hash and not node.unkept:
                row = (thread, call, node.hash, node.kind == "folder")
                self.queue_write("INSERT OR REPLACE INTO pins VALUES (?, ?, ?, ?, NULL)", *row)

    def start_retention(self, thread: str, call: str) -> None:
        """Start counting `Undo(keep_days=)` for the call's pins."""
        self.queue_write(
            "UPDATE pins SET at = ? WHERE thread = ? AND call = ? AND at IS NULL", clock.now(), thread, call
        )

    def cached_scan(self, root: str) -> list[Any]:
        """Return the path, hash, stats and folders that the last scan of a tree found for each of its folders."""
        return self.rows("SELECT path, hash, stats, folders FROM seen WHERE root = ?", root)

    def rows(self, query: str, *values: Any) -> list[Any]:
        return self._db.execute(query, values).fetchall()

    def queue_write(self, statement: str, *values: Any) -> None:
        """Add a statement to the next commit."""
        self._statements.append((statement, values))

    def commit(self) -> None:
        if self._new or self._statements:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                self._db.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?)", self._new.items())
                for statement, values in self._statements:
                    self._db.execute(statement, values)
            self._new, self._size, self._statements = {}, 0, []

    def finish(self) -> None:
        """Commit for the last time."""
        self.commit()

    def sweep(self) -> None:
        """Delete all contents and cached scans that no pin leads to, in a transaction that has begun."""
        pins = self.rows("SELECT DISTINCT hash, is_tree FROM pins")
        trees = {digest for digest, is_tree in pins if is_tree}
        wanted, unread_trees = {digest for digest, _ in pins}, list(trees)
        while unread_trees:
            with suppress(ContentsMissing):
                for node in self.listing(unread_trees.pop()).values():
                    if digest := content_hash(node):
                        wanted.add(digest)
                    elif not node.unkept and node.hash not in trees:
                        trees.add(node.hash)
                        unread_trees.append(node.hash)
        for (digest,) in self.rows("SELECT hash FROM contents"):
            if digest not in wanted and digest not in trees:
                self._db.execute("DELETE FROM contents WHERE hash = ?", (digest,))
        for number, digest in self.rows("SELECT rowid, hash FROM seen"):
            if digest not in trees:
                self._db.execute("DELETE FROM seen WHERE rowid = ?", (number,))

    def _packed(self, digest: str) -> bytes:
        """Return the compressed contents with this hash, which are empty if there are none."""
        if digest in self._new:
            return self._new[digest]
        return b"".join(data for (data,) in self.rows("SELECT data FROM contents WHERE hash = ?", digest))


class ContentStore:
    """The folder that holds the contents. It is made on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = os.path.realpath(folder)
        self._file = os.path.join(self.folder, contents_file.NAME)

    @asynccontextmanager
    async def held(self, *, exclusive: bool = False) -> AsyncIterator[None]:
        """Hold the folder's lock, which is shared unless `exclusive`."""
        if not os.path.isdir(self.folder):
            await off_loop(self._make)
        async with locked({self.folder: exclusive}):
            yield

    async def use(self, work: Callable[[Contents], T]) -> T:
        """Run `work` off the event loop, commit what it wrote, and return its result."""

        def run() -> T:
            with self._open() as db:
                result = work(contents := self._contents(db))
                contents.finish()
                return result

        async with self.held():
            return await off_loop(run)

    async def calls_of(self, threads: Sequence[str]) -> list[tuple[str, str]]:
        """Return the thread and the call of these threads' pins."""
        if not os.path.exists(self._file):
            return []
        query = "SELECT DISTINCT thread, call FROM pins WHERE thread = ?"
        return await self.use(lambda contents: [row for thread in threads for row in contents.rows(query, thread)])

    async def release(
        self, calls: Sequence[tuple[str, str]] = (), before: float | None = None, *, always_sweep: bool
    ) -> int:
        """Drop the pins of these calls, and those that are older than `before`. Sweep, and return the bytes freed."""
        conditions = [*(("thread = ? AND call = ?", call) for call in calls), ("at <= ?", (before,))]

        def run() -> int:
            size = os.path.getsize(self._file)
            with self._open() as db:
                db.execute("BEGIN IMMEDIATE")  # Pins that went without their contents would not be found again.
                dropped = sum(
                    db.execute(f"DELETE FROM pins WHERE {test}", values).rowcount for test, values in conditions
                )
                if dropped or always_sweep:
                    Contents(db).sweep()
                db.execute("COMMIT")
            return max(0, size - os.path.getsize(self._file))

        if not os.path.exists(self._file):
            return 0
        async with self.held(exclusive=True):
            return await off_loop(run)

    async def tidy(self) -> None:
        """Catch up with what other machines have done to the contents, if any can."""

    def _contents(self, db: sqlite3.Connection) -> Contents:
        return Contents(db)

    def _make(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        with suppress(OSError):  # Not every system can sync a folder.
            handle = os.open(os.path.dirname(self.folder), os.O_RDONLY)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._file, timeout=60, isolation_level=None)) as db:
                if (version := db.execute("PRAGMA user_version").fetchone()[0]) > 1:
                    raise StoreTooNew(f"{self._file} was written by a newer Backstay. Upgrade it.")
                if not version:
                    # The folder can hold secrets, and may be inside a repository.
                    Path(self.folder, ".gitignore").write_text("*\n")
                    db.executescript(contents_file.SCHEMA)
                for setting in ("journal_mode=TRUNCATE", "synchronous=FULL", "fullfsync=ON", "secure_delete=ON"):
                    db.execute(f"PRAGMA {setting}")
                yield db
        except sqlite3.Error as error:
            raise StoreError(
                f"The undo data in {self.folder} cannot be used ({error}). Make room on the disk, or, if it is "
                "damaged, move that folder away."
            ) from None
