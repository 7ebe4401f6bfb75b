"""Copies of a whole store: a backup, which is a SQLite store whatever it was made from, and a move to PostgreSQL."""

import asyncio
import contextlib
import functools
import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from backstay.core.errors import InvalidInput, NotFound, StoreDamaged, StoreError
from backstay.journal import contents_file, holds, location, runs, threads
from backstay.journal.factory import opened, store_at
from backstay.journal.owners import OwnerLock
from backstay.journal.schema import MIGRATIONS
from backstay.journal.sqlite import SqliteConnection, bring_to_format, format_of, lay_out, moved_to, retired
from backstay.journal.store import Connection, Store

if TYPE_CHECKING:
    from backstay.journal.postgres import PostgresStore
    from backstay.journal.postgres.session import PostgresConnection

_LARGE_ROWS = ("blobs", "checkpoints", "records")


def backup(where: str | os.PathLike[str], to: Path) -> dict[str, int]:
    """Copy one instant of a store that may be in use, and return the number of runs in each status.

    `to` appears only once it is complete. Whatever the copy would continue by itself is held until a person resumes it.
    The store is not opened, which could change its format, so an older Backstay can still open both it and the copy.
    """
    for taken in (to, to.with_name(to.name + "-wal"), location.contents_folder(to)):
        if os.path.lexists(taken):
            raise InvalidInput(f"{taken} exists, and a backup overwrites nothing. Choose a new name.")
    to.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{to.name}-", dir=to.parent) as folder:
        draft = Path(folder, "store.db")
        source = store_at(where)
        source.close()
        if location.is_url(where):
            _to_sqlite(cast("PostgresStore", source), draft)
        else:
            _snapshot(Path(source.name), draft)
        with _connect(draft) as db:
            threads.verify(db)
            runs.verify(db)
            counts = runs.counts(db, None)
            _hold(db, draft, counts)
        # Contents are kept before an entry names them, so a later copy of them has all that the journal's copy needs.
        _copy_contents(source.files, contents := location.contents_folder(to))
        if location.is_url(where):
            with cast("PostgresStore", source).snapshot() as (source_db, _):
                _add_shared_contents(contents, source_db)
        _publish(draft, to)
    return counts


async def migrate(path: Path, url: str, then: Callable[[Any, Connection], None]) -> dict[str, int]:
    """Copy a SQLite store into an empty PostgreSQL store, all or nothing. Return the number of runs in each status.

    The source is retired first, and is put back only if nothing was copied. `then` is called with the new store, within
    the write that has just filled it.
    """
    path = path.expanduser().resolve()
    copied = None
    filled = threading.Event()

    def move(source_db: Connection, target_db: Connection) -> Iterator[None]:
        yield from _to_postgres(source_db, target_db, target.name)
        then(target, target_db)
        filled.set()

    with _connect(path) as old, tempfile.TemporaryDirectory() as folder:
        _check_store(old, path)
        if (moved := moved_to(old)) and moved != location.shown(url):
            raise retired(path, moved)
        async with opened(url) as target:
            await target.read(lambda db: _check_empty(db, target.name))
            try:
                _retire(old, path, target.name)
                _snapshot(path, draft := Path(folder, "store.db"))
                with _connect(draft) as db:  # An older Backstay indexed the whole of a target.
                    cut = f"substr(target, 1, {runs.MAX_INDEXED_LENGTH})"
                    db.execute(f"UPDATE OR REPLACE targets SET target = {cut} WHERE target != {cut}")
                async with opened(draft) as source:
                    await source.check()
                    copied = _copy_contents(location.contents_folder(path), target.files)
                    await _copy_between(source, target, move)
            except BaseException:
                if not filled.is_set() or await target.write(_is_empty):  # A write waits for a pending commit.
                    if moved is None and moved_to(old) == target.name:
                        old.execute("DROP TABLE moved")
                    if copied:
                        copied.unlink()
                raise
            return await target.read(lambda db: runs.counts(db, None))


def _hold(db: SqliteConnection, path: Path, counts: dict[str, int]) -> None:
    """Put the holds on a backup.

    The first format has no table for holds, so such a copy keeps its format only if it has nothing to hold.
    """
    if format_of(db, path) == 1:
        is_busy = db.execute("SELECT 1 FROM threads WHERE run IS NOT NULL UNION SELECT 1 FROM notices").fetchone()
        if not (is_busy or counts.keys() & {"stopped", "failed"}):
            return
        bring_to_format(db, path, 2)
    db.execute("BEGIN")
    holds.hold_backup(db)
    db.execute("COMMIT")


async def _copy_between(source: Store, target: Store, work: Callable[[Connection, Connection], Iterator[None]]) -> None:
    """Run `work` in one read of the source and one write of the target. Wherever it yields, it can be cancelled."""
    loop, cancelled = asyncio.get_running_loop(), threading.Event()

    def write(source_db: Connection, target_db: Connection) -> None:
        for _ in work(source_db, target_db):
            if cancelled.is_set():
                raise InterruptedError

    def read(source_db: Connection) -> None:
        asyncio.run_coroutine_threadsafe(target.write(functools.partial(write, source_db)), loop).result()

    copying = asyncio.create_task(source.read(read))
    try:
        await asyncio.shield(copying)
    finally:
        cancelled.set()
        await asyncio.gather(copying, return_exceptions=True)


def _to_sqlite(source: "PostgresStore", to: Path) -> None:
    to.touch()
    with source.snapshot() as (source_db, version), _connect(to) as db:
        lay_out(db)
        db.execute("BEGIN")
        bring_to_format(db, to, version)
        for _ in _copy_rows(source_db, db, version):
            pass
        db.execute("INSERT INTO memory_terms (memory_terms) VALUES ('rebuild')")
        db.execute("COMMIT")


def _to_postgres(source_db: Connection, target_db: Connection, name: str) -> Iterator[None]:
    target_db.execute("SET LOCAL idle_in_transaction_session_timeout = '60s'")
    _check_empty(target_db, name)
    yield from _copy_rows(source_db, target_db)
    for table, (_, keys) in _tables().items():
        if keys == ["key"]:
            target_db.execute(f"SELECT setval(pg_get_serial_sequence('{table}', 'key'), max(key)) FROM {table}")
    # Nobody has the source open, so whoever still owns one of its threads is provably dead.
    owners = list(source_db.execute("SELECT DISTINCT owner FROM threads WHERE owner IS NOT NULL"))
    dead = "INSERT INTO owners VALUES (?, date_part('epoch', now()), 0, '', 0, TRUE) ON CONFLICT DO NOTHING"
    target_db.executemany(dead, owners)


def _is_empty(db: Connection) -> bool:
    return not any(db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone() for table in _tables())


def _check_empty(db: Connection, name: str) -> None:
    if not _is_empty(db):
        raise InvalidInput(f"The store {name} is not empty. Migrate to a new schema, as in ?schema=agents.")


def _copy_rows(source_db: Connection, target_db: Connection, version: int = len(MIGRATIONS)) -> Iterator[None]:
    """Copy every table in pages, and read each page back to compare it. Yield after each page."""
    for table, (columns, keys) in _tables(version).items():
        insert = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        first = f"SELECT {', '.join(columns)} FROM {table}"
        later = f"{first} WHERE ({', '.join(keys)}) > ({', '.join('?' * len(keys))})"
        order = f"ORDER BY {', '.join(keys)} LIMIT {16 if table in _LARGE_ROWS else 500}"
        query = f"{first} {order}"
        after: list[Any] = []
        while rows := list(source_db.execute(query, after)):
            target_db.executemany(insert, rows)
            if list(target_db.execute(query, after)) != rows:
                raise StoreDamaged(f"The copy of the table {table} differs from the original, and was dropped.")
            after = [rows[-1][columns.index(key)] for key in keys]
            query = f"{later} {order}"
            yield


def _tables(version: int = len(MIGRATIONS)) -> dict[str, tuple[list[str], list[str]]]:
    """Return the columns and the primary key of each table of a format."""
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join(MIGRATIONS[:version]))

        def names(query: str, *values: str) -> list[str]:
            return [name for (name,) in db.execute(f"SELECT name FROM {query}", values)]

        return {
            table: (names("pragma_table_info(?)", table), names("pragma_table_info(?) WHERE pk ORDER BY pk", table))
            for table in names("pragma_table_list WHERE strict")
        }


def _retire(db: Connection, path: Path, successor: str) -> None:
    """Mark a store so that no runtime opens it again.

    Runtimes that have it open are looked for before the mark, to spare them the write, and again after it.
    """
    folder = location.owners_folder(path)

    def check_unused() -> None:
        if any(OwnerLock(folder).is_alive(each.name) for each in folder.glob("[0-9]*")):
            raise StoreError(f"The store {path} is in use, so nothing was copied. Close its runtimes first.")

    check_unused()
    if os.access(path, os.W_OK):  # a backup may be read-only, and then nobody drives it
        db.execute("CREATE TABLE IF NOT EXISTS moved AS SELECT ? AS store", (successor,))
    if (moved := moved_to(db)) and moved != successor:
        raise retired(path, moved)
    check_unused()


@contextlib.contextmanager
def _connect(path: Path) -> Iterator[SqliteConnection]:
    """Open a SQLite file directly, with no migration and no owner."""
    if not path.is_file():
        raise NotFound(f"There is no store at {path}. Check the path.")
    try:
        db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False, factory=SqliteConnection)
        with contextlib.closing(db):
            yield db
    except sqlite3.Error as error:
        raise StoreError(
            f"{path} cannot be copied: {error}. Check that it is a store, and that there is room."
        ) from None


def _check_store(db: Connection, path: Path) -> None:
    if not format_of(db, path):
        raise NotFound(f"There is no store at {path}, only an empty file. Check the path.")


def _snapshot(path: Path, to: Path) -> None:
    with _connect(path) as db:
        _check_store(db, path)
        db.execute("VACUUM INTO ?", (str(to),))
    with _connect(to) as db:
        db.execute("DROP TABLE IF EXISTS moved")


def _copy_contents(folder: Path, to: Path) -> Path | None:
    """Copy the stored contents of files. Return the file that was made, or None if there were none."""
    if not folder.is_dir() or folder.resolve() == to.resolve():
        return None
    if (copy := to / contents_file.NAME).exists():
        raise InvalidInput(f"{to} holds the undo data of another store. Move it away, or name another with ?files=.")
    to.mkdir(0o700, parents=True, exist_ok=True)
    for name in (".gitignore", "site"):  # Workers know by "site" which threads have their files here.
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            shutil.copy(folder / name, to, follow_symlinks=False)
    if not (folder / contents_file.NAME).exists():
        return None
    with tempfile.TemporaryDirectory(dir=to) as drafts, _connect(folder / contents_file.NAME) as db:
        db.execute("VACUUM INTO ?", (str(draft := Path(drafts, contents_file.NAME)),))
        _publish(draft, copy)
    return copy


def _add_shared_contents(folder: Path, source_db: "PostgresConnection") -> None:
    """Add the contents of files that a PostgreSQL store keeps in its tables to those in a folder."""
    from backstay.journal.postgres import file_contents

    if not file_contents.is_installed(source_db) or not any(file_contents.all_pins(source_db)):
        return
    folder.mkdir(0o700, exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    (file := folder / contents_file.NAME).touch(0o600)
    with _connect(file) as db:
        db.executescript(contents_file.SCHEMA)
        db.execute("BEGIN")
        db.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?)", file_contents.all_contents(source_db))
        db.executemany("INSERT OR REPLACE INTO pins VALUES (?, ?, ?, ?, ?)", file_contents.all_pins(source_db))
        db.execute("COMMIT")


def _publish(draft: Path, to: Path) -> None:
    """Give a finished file its final name, and sync both the file and its folder."""
    draft.chmod(0o600)
    with draft.open("r+b") as file:
        os.fsync(file.fileno())
    draft.rename(to)
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # not every system can sync a folder
        stack.callback(os.close, handle := os.open(to.parent, os.O_RDONLY))
        os.fsync(handle)
