"""Liveness on one machine: each owner holds an OS lock on a file of its own, and the OS frees it when the owner dies.

No clock is involved, so a slow or frozen owner is never taken for dead. Nor is one whose file someone has removed: on
Linux it also locks one byte of the folder that holds the store, and elsewhere its process is looked for.
"""

import contextlib
import hashlib
import os
import secrets
import struct
import sys
import threading
from pathlib import Path

from backstay.core.errors import StoreError

if sys.platform != "win32":
    import fcntl

_held: set[int] = set()
_holding = threading.Lock()  # A fork must not come between opening a descriptor and listing it.
_RANGE = struct.Struct("hhqqi4x")  # Linux's `struct flock`


class OwnerLock:
    """The lock that shows one opening of a SQLite store to be alive, and the means to check the others."""

    def __init__(self, folder: Path) -> None:
        self.id = f"{os.getpid()}-{secrets.token_hex(6)}"
        self._folder = folder
        self._pid = os.getpid()
        self._descriptors: list[int] = []
        self._file: os.stat_result | None = None
        self._name = str(folder / self.id)
        self._locks_bytes = False
        self._changed = 0
        self._alone = False

    def acquire(self) -> None:
        """Remove the files of dead owners, and then make and lock this owner's."""
        self._folder.mkdir(exist_ok=True)
        for other in self._folder.glob("[0-9]*"):
            if not self.is_alive(other.name):
                other.unlink(missing_ok=True)
        # Locked before it gets its name, or another process could sweep it away as a dead owner's.
        path = self._folder / (self.id if sys.platform == "win32" else f"new-{self.id}")
        descriptor = self._hold(path, os.O_CREAT | os.O_RDWR)
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            path.rename(self._folder / self.id)
        self._file = os.fstat(descriptor)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # Not every file system has these locks.
                above = self._hold(self._folder.parent, os.O_RDONLY)
                fcntl.fcntl(above, fcntl.F_OFD_SETLK, self._byte_of(self.id, fcntl.F_RDLCK))
                self._locks_bytes = True

    def check(self) -> None:
        """Raise if this owner's file is gone. Writers take their turns by its folder, so no write would be safe."""
        with contextlib.suppress(FileNotFoundError):
            if self._file is None or os.path.samestat(self._file, os.stat(self._name)):
                return
        raise StoreError(
            f"{self._folder}, or this runtime's file in it, was removed while the store was open, so it accepts "
            "nothing more. Close this runtime and open a new one; unfinished runs go on there."
        )

    def has_others(self) -> bool:
        """Return whether any other owner that has a file is alive."""
        return any(each.name != self.id and self.is_alive(each.name) for each in self._folder.glob("[0-9]*"))

    def release(self) -> None:
        """Give up the lock, after which this owner counts as dead. In a forked child it does nothing."""
        descriptors, self._descriptors = self._descriptors, []
        if descriptors and self._pid == os.getpid():
            with _holding:
                for descriptor in reversed(descriptors):
                    _held.discard(descriptor)
                    os.close(descriptor)
            with contextlib.suppress(OSError):
                (self._folder / self.id).unlink()

    def is_alone(self) -> bool:
        """Return whether no other owner is there, and none has come and gone since the last call."""
        try:
            changed = os.stat(self._folder).st_mtime_ns
            if changed != self._changed:
                self._changed = changed
                owners = [name for name in os.listdir(self._folder) if name[0].isdigit()]
                self._alone = owners == [self.id]
                return False
        except OSError:
            return False
        return self._alone

    def is_alive(self, owner: str) -> bool:
        """Return whether the owner still holds its lock. If that cannot be told, it counts as alive."""
        if owner == self.id:
            return True
        try:
            if sys.platform == "win32":
                (self._folder / owner).unlink()  # Windows refuses while the file is open
            else:
                with (self._folder / owner).open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass
        except OSError:  # locked, or we cannot tell
            return True
        return self._holds_its_byte(owner)

    def is_dead(self, owner: str) -> bool:
        """Return whether the owner can certainly do nothing more."""
        if self.is_alive(owner):
            return False
        if self._locks_bytes or sys.platform == "win32" or (self._folder / owner).exists():
            return True
        import psutil

        pid = owner.partition("-")[0]
        return not (pid.isdigit() and psutil.pid_exists(int(pid)))

    def _hold(self, path: Path, flags: int) -> int:
        with _holding:
            descriptor = os.open(path, flags, 0o644)
            _held.add(descriptor)
        self._descriptors.append(descriptor)
        return descriptor

    def _byte_of(self, owner: str, kind: int) -> bytes:
        """Return a lock on the byte that stands for this owner of this store."""
        digest = hashlib.sha256(os.fsencode(f"{self._folder.name}/{owner}")).digest()
        return _RANGE.pack(kind, os.SEEK_SET, int.from_bytes(digest[:7]), 1, 0)

    def _holds_its_byte(self, owner: str) -> bool:
        if sys.platform == "linux":
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, above := os.open(self._folder.parent, os.O_RDONLY))
                found = fcntl.fcntl(above, fcntl.F_OFD_GETLK, self._byte_of(owner, fcntl.F_WRLCK))
                return bool(_RANGE.unpack(found)[0] != fcntl.F_UNLCK)
        return False


def _leave_locks_to_the_parent() -> None:
    while _held:
        os.close(_held.pop())
    _holding.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_holding.acquire, after_in_parent=_holding.release, after_in_child=_leave_locks_to_the_parent
    )
