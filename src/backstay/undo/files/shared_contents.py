"""Keeps the contents of files and their pins in a PostgreSQL store, where every machine finds them.

The machine's own file keeps only what is about its disk: the scans' cache, and the modes of opened folders. It may also
have contents from an earlier version or from a migration, and those are moved to the database.
"""

import asyncio
import functools
import os
import secrets
import sqlite3
import zlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, cast

from backstay.journal.postgres import PostgresStore, file_contents, locks
from backstay.journal.postgres.file_contents import Pin
from backstay.journal.postgres.session import PostgresConnection
from backstay.journal.store import Connection
from backstay.sandbox.blocking_work import off_loop
from backstay.undo.files.contents import BATCH_BYTES, Contents, ContentsMissing, ContentStore, hash_of
from backstay.undo.files.nodes import Node

T = TypeVar("T")
# A write of contents holds up the other writes of its process.
_BATCH_ITEMS = 1000


class SharedContents(Contents):
    """One session with the contents in the database. Use it off `loop`, on which the store's work is awaited."""

    def __init__(self, db: sqlite3.Connection, store: PostgresStore, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(db)
        self._store = store
        self._loop = loop
        self._session = secrets.token_hex(16)
        # The hashes that this session has pinned for itself, and the bytes that the database may still lack.
        self._kept: set[str] = set()
        self._unsent: dict[str, bytes] = {}
        self._unsent_size = 0
        self._parts: dict[str, set[str]] = {}
        self._pins: list[Pin] = []
        self._ended_calls: list[tuple[str, str]] = []

    def has(self, digest: str) -> bool:
        if digest in self._unsent or digest in self._kept:
            return True
        return bool(self._read(lambda db: file_contents.present(db, [digest])))

    def put(self, data: bytes) -> str:
        digest = hash_of(data)
        if digest not in self._kept and digest not in self._unsent:
            if self._unsent_size > BATCH_BYTES or len(self._unsent) >= _BATCH_ITEMS:
                self._send(is_last=False)
            self._unsent[digest] = data
            self._unsent_size += len(data)
        return digest

    def get(self, digest: str) -> bytes:
        return self._unsent[digest] if digest in self._unsent else super().get(digest)

    def put_listing(self, nodes: dict[str, Node]) -> str:
        digest = super().put_listing(nodes)
        self._parts[digest] = {node.hash for node in nodes.values() if node.hash and not node.unkept}
        return digest

    def pin(self, thread: str, call: str, nodes: Iterable[Node | None]) -> None:
        kept = (node for node in nodes if node and node.hash and not node.unkept)
        self._pins += [Pin(thread, call, node.hash, node.kind == "folder") for node in kept]

    def start_retention(self, thread: str, call: str) -> None:
        self._ended_calls.append((thread, call))

    def cached_scan(self, root: str) -> list[Any]:
        """Return only the folders whose listings are still there, since another machine may have released them."""
        rows = super().cached_scan(root)
        self._keep([digest for _, digest, *_ in rows])
        return [row for row in rows if row[1] in self._kept]

    def finish(self) -> None:
        if self._unsent or self._kept or self._pins or self._ended_calls:
            self._send(is_last=True)
        super().finish()

    def copy_from(self, local: Contents, thread: str) -> None:
        """Add a thread's pins, and all that they lead to, from a machine's own file."""
        rows = local.rows("SELECT call, hash, is_tree, at FROM pins WHERE thread = ?", thread)
        pins = [Pin(thread, call, digest, bool(is_tree), at) for call, digest, is_tree, at in rows]
        copied: set[tuple[str, bool]] = set()

        def copy(digest: str, *, is_tree: bool) -> None:
            if (digest, is_tree) in copied:
                return
            copied.add((digest, is_tree))
            with suppress(ContentsMissing):  # Undo reports that, as it did before the move.
                if not is_tree:
                    self.put(local.get(digest))
                    return
                nodes = local.listing(digest)
                for node in nodes.values():
                    if node.hash and not node.unkept:
                        copy(node.hash, is_tree=node.kind == "folder")
                self.put_listing(nodes)

        for each in pins:
            copy(each.hash, is_tree=each.is_tree)
        self._pins += pins

    def prune_cache(self) -> None:
        """Queue the deletion of the cached scans whose listings are gone."""
        rows = self.rows("SELECT rowid, hash FROM seen")
        present = self._read(lambda db: file_contents.present(db, {digest for _, digest in rows})) if rows else ()
        for number, digest in rows:
            if digest not in present:
                self.queue_write("DELETE FROM seen WHERE rowid = ?", number)

    def _packed(self, digest: str) -> bytes:
        return self._read(lambda db: file_contents.find(db, digest))

    def _keep(self, hashes: Collection[str]) -> None:
        if hashes:
            self._kept |= self._write(lambda db: file_contents.keep(db, self._session, hashes), durable=False)

    def _send(self, *, is_last: bool) -> None:
        """Send the contents that the database lacks. The pins go with the last of them."""
        self._keep(self._unsent)
        new = {digest: zlib.compress(data, 1) for digest, data in self._unsent.items() if digest not in self._kept}

        def write(db: PostgresConnection) -> None:
            file_contents.add(db, self._session, new, self._parts)
            if is_last:
                file_contents.pin(db, self._pins)
                for thread, call in self._ended_calls:
                    file_contents.start_retention(db, thread, call)
                file_contents.end_session(db, self._session)

        self._write(write, durable=True)
        self._kept.update(new)
        self._unsent, self._unsent_size, self._parts = {}, 0, {}

    def _read(self, work: Callable[[PostgresConnection], T]) -> T:
        return asyncio.run_coroutine_threadsafe(self._store.read(_on_postgres(work)), self._loop).result()

    def _write(self, work: Callable[[PostgresConnection], T], *, durable: bool) -> T:
        writing = self._store.write(_on_postgres(work), durable=durable, locks=[locks.shared(file_contents.LOCK)])
        return asyncio.run_coroutine_threadsafe(writing, self._loop).result()


class SharedContentStore(ContentStore):
    """The contents in a PostgreSQL store."""

    def __init__(self, store: PostgresStore) -> None:
        super().__init__(store.files)
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._local = ContentStore(store.files)
        self._moving = asyncio.Lock()
        self._has_moved = False

    @asynccontextmanager
    async def held(self, *, exclusive: bool = False) -> AsyncIterator[None]:
        await self._move()
        async with super().held(exclusive=exclusive):
            yield

    async def calls_of(self, threads: Sequence[str]) -> list[tuple[str, str]]:
        await self._move()
        shared = await self._store.read(_on_postgres(lambda db: file_contents.calls_of(db, threads)))
        return [*shared, *await self._local.calls_of(threads)]

    async def release(
        self, calls: Sequence[tuple[str, str]] = (), before: float | None = None, *, always_sweep: bool
    ) -> int:
        await self._move()
        freed = 0
        find = _on_postgres(lambda db: file_contents.releasable(db, calls, before))
        drop = _on_postgres(lambda db: file_contents.release(db, calls, before))
        while await self._store.read(find):
            freed += await self._store.write(drop, locks=[file_contents.LOCK])
        if os.path.exists(self._file) and await self._local.use(_has_pins):
            freed += await self._local.release(calls, before, always_sweep=always_sweep)
        if freed or always_sweep:
            await self.tidy()
        return freed

    async def tidy(self) -> None:
        """Move this machine's contents to the database, and forget the scans of what was released elsewhere."""
        if os.path.exists(self._file):
            await self.use(lambda contents: cast(SharedContents, contents).prune_cache())

    def _contents(self, db: sqlite3.Connection) -> SharedContents:
        return SharedContents(db, self._store, self._loop)

    async def _move(self) -> None:
        """Move the contents of this store's threads out of the machine's file, which another store may share."""
        async with self._moving:
            if not self._has_moved and os.path.exists(self._file):
                rows = await self._local.use(lambda local: local.rows("SELECT DISTINCT thread FROM pins"))
                query = "SELECT id FROM threads WHERE id = ANY(?)"
                found = await self._store.read(lambda db: list(db.execute(query, ([name for (name,) in rows],))))
                threads = [thread for (thread,) in found]
                for thread in threads:
                    async with self._local.held():
                        await off_loop(functools.partial(self._copy, thread))
                if threads:
                    await self._local.release(await self._local.calls_of(threads), always_sweep=False)
            self._has_moved = True

    def _copy(self, thread: str) -> None:
        with self._open() as db:
            contents = self._contents(db)
            contents.copy_from(Contents(db), thread)
            contents.finish()


def _has_pins(local: Contents) -> bool:
    return bool(local.rows("SELECT 1 FROM pins LIMIT 1"))


def _on_postgres(work: Callable[[PostgresConnection], T]) -> Callable[[Connection], T]:
    return cast(Callable[[Connection], T], work)
