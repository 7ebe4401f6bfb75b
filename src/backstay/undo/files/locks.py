"""Locks on folders themselves. They need no file, hold across processes and stores, and end with their holder.

Windows cannot lock a folder. There each has one byte of a file in the user's data folder, which is locked in its place.
"""

import asyncio
import hashlib
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import PurePath

from backstay.core.errors import StoreError
from backstay.journal.location import data_folder

if sys.platform == "win32":
    from backstay.sandbox.windows.files import lock_byte
else:
    import fcntl

_NOTIFY_AFTER_SECONDS = 1.0
_held: set[int] = set()


def locks_for(roots: Iterable[str]) -> dict[str, bool]:
    """Return the locks to take for these roots: exclusive on each, and shared on the folders above it.

    So nested roots exclude each other, and siblings do not.
    """
    exclusive = dict.fromkeys(roots, True)
    return {str(above): False for root in exclusive for above in PurePath(root).parents} | exclusive


@asynccontextmanager
async def locked(folders: Mapping[str, bool], on_wait: Callable[[], object] = lambda: None) -> AsyncIterator[None]:
    """Lock the folders, exclusively where the value is True. `on_wait` is called once if that takes a while.

    All locks are taken or none, so no order of asking can deadlock.
    """
    waited = 0.0
    pause = 0.001
    while (handles := _try_lock(folders)) is None:
        if waited < _NOTIFY_AFTER_SECONDS <= waited + pause:
            on_wait()
        await asyncio.sleep(pause)
        waited += pause
        pause = min(pause * 2, 0.02)
    try:
        yield
    finally:
        _release(handles)


def _try_lock(folders: Mapping[str, bool]) -> list[int] | None:
    """Take all the locks and return their handles, or take none and return None."""
    handles: list[int] = []
    seen = set()
    try:
        for path in sorted(folders, key=lambda path: (not folders[path], path)):
            try:
                handle, found = _open(path)
            except (FileNotFoundError, NotADirectoryError, PermissionError):  # Then nobody can scan it either.
                continue
            handles.append(handle)
            _held.add(handle)
            if (found.st_dev, found.st_ino) not in seen:  # A folder with two names must not wait for itself.
                seen.add((found.st_dev, found.st_ino))
                _lock(handle, found, exclusive=folders[path])
    except (OSError, StoreError) as error:
        _release(handles)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return handles


if sys.platform == "win32":

    def _open(path: str) -> tuple[int, os.stat_result]:
        found = os.stat(path)
        try:
            (folder := data_folder()).mkdir(parents=True, exist_ok=True)
            return os.open(folder / "folder-locks", os.O_RDWR | os.O_CREAT | os.O_BINARY), found
        except OSError as error:
            raise StoreError(f"Folders cannot be locked: {error}. Make {data_folder()} writable.") from None

    def _lock(handle: int, found: os.stat_result, *, exclusive: bool) -> None:
        digest = hashlib.sha256(f"{found.st_dev} {found.st_ino}".encode()).digest()
        lock_byte(handle, int.from_bytes(digest[:7]), exclusive=exclusive)

else:

    def _open(path: str) -> tuple[int, os.stat_result]:
        handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        return handle, os.fstat(handle)

    def _lock(handle: int, found: os.stat_result, *, exclusive: bool) -> None:
        fcntl.flock(handle, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)


def _release(handles: Iterable[int]) -> None:
    for handle in _held.intersection(handles):
        _held.remove(handle)
        os.close(handle)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _release(_held))
