"""Locks on folders themselves. They need no file, hold across processes and stores, and end with their holder."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from pathlib import PurePath

if sys.platform != "win32":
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
    if sys.platform == "win32":
        return []
    handles: list[int] = []
    seen = set()
    try:
        for path in sorted(folders, key=lambda path: (not folders[path], path)):
            try:
                handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            except (FileNotFoundError, NotADirectoryError, PermissionError):  # Then nobody can scan it either.
                continue
            handles.append(handle)
            _held.add(handle)
            found = os.fstat(handle)
            if (found.st_dev, found.st_ino) not in seen:  # A folder with two names must not wait for itself.
                seen.add((found.st_dev, found.st_ino))
                fcntl.flock(handle, (fcntl.LOCK_EX if folders[path] else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        _release(handles)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return handles


def _release(handles: Iterable[int]) -> None:
    for handle in _held.intersection(handles):
        _held.remove(handle)
        os.close(handle)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _release(_held))
