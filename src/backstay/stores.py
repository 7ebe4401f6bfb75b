"""Finds, checks and copies whole stores. These functions block, and need no runtime."""

import asyncio
import os
from pathlib import Path

from backstay.journal import factory, location
from backstay.journal.location import data_folder, default_store, is_url

__all__ = ["backup", "data_folder", "default_store", "display_name", "is_url", "migrate", "require_store"]


def display_name(store: str | os.PathLike[str]) -> str:
    """Return a store's path, or its URL without the password, for showing to a person."""
    return location.shown(store)


def require_store(store: str | os.PathLike[str]) -> None:
    """Raise `NotFound` unless a store exists at that path or URL. No store is created."""

    async def open_and_close() -> None:
        async with factory.opened(store, create=False):
            pass

    asyncio.run(open_and_close())


def backup(store: str | os.PathLike[str], to: str | os.PathLike[str]) -> dict[str, int]:
    """Copy a store, even while it is in use, to a new SQLite file. Return the number of runs of each status.

    In the copy, unfinished runs and schedules are held until a person resumes them. Both keep the store's format.
    """
    import backstay.journal.backup

    return backstay.journal.backup.backup(store, Path(to).expanduser())


def migrate(path: str | os.PathLike[str], url: str) -> dict[str, int]:
    """Copy a SQLite store that is not in use to an empty PostgreSQL one. Return the number of runs of each status.

    The copy is verified, and the file is retired: it keeps its data, but no runtime opens it again.
    """
    import backstay.journal.backup
    from backstay.engine.cluster.affinity import ThreadAffinity
    from backstay.undo.migration import move_contents, pin_threads_with_files

    async def move() -> dict[str, int]:
        counts = await backstay.journal.backup.migrate(
            Path(path), url, then=lambda store, db: pin_threads_with_files(ThreadAffinity(store), db)
        )
        await move_contents(url)
        return counts

    return asyncio.run(move())
