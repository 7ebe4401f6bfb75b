"""A lock for objects that a forked child goes on using."""

import os
import sys
import threading
import weakref


class ProcessLock:
    """A thread lock that is free in a forked child, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        if self._lock.locked():  # It is a new lock if this very thread has forked meanwhile.
            self._lock.release()


_locks: weakref.WeakSet[ProcessLock] = weakref.WeakSet()


def _free_all() -> None:
    for each in _locks:
        each._lock = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_free_all)
