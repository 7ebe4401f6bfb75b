"""Notices that a SQLite store's file was written by something other than SQLite, as by `cp backup.db agents.db`.

SQLite would mix its log of recent commits with the new contents, and lose both. It changes the file only in a
checkpoint, and each checkpoint leaves its mark in the `-shm` file first. So the writers keep a stamp that says how the
file looked at which mark. If it looks different at the same mark, it was overwritten. Where the mark proves nothing, as
after a crash, only a file that is plainly no open store counts as overwritten.

The offsets are those of SQLite's documented file formats.
"""

import contextlib
import os
import shutil
import struct
from pathlib import Path

from backstay.core.errors import StoreError
from backstay.core.forks import ProcessLock
from backstay.journal import location

_HEADER_SIZE = 100
_LOGGED = b"\2\2"  # at offset 18 of the header
# The log's salt, the frames that were checkpointed, and those that a checkpoint has begun on.
_MARK = struct.Struct("32x8s56x4s28x4s")
_MARK_SIZE = 16
_STAMP_SIZE = _MARK_SIZE + 8 + _HEADER_SIZE
_OVERWRITTEN = b"overwritten".ljust(_STAMP_SIZE)

# To close any descriptor of a file drops all of SQLite's locks on it, so ours stay open for as long as it may have any.
descriptors_lock = ProcessLock()
_descriptors: dict[tuple[int, int], tuple[int, str]] = {}


class OverwriteDetector:
    """Keeps one store's stamp up to date, and compares the store's file with it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._name = str(path)
        self._index = f"{path}-shm"
        self._stamp = location.owners_folder(path) / "stamp"
        self._passed: tuple[int, int] | None = None
        self._noted = b""

    def is_overwritten(self, found: os.stat_result) -> bool:
        """Compare the file, whose status is `found`, with the stamp. An untouched file is not read."""
        if (found.st_mtime_ns, found.st_size) == self._passed:
            return False
        stamp = self._read_stamp()
        signature = self._signature()
        mark = self._mark()
        if stamp == _OVERWRITTEN or not self._is_logged():
            return True
        if _is_settled(mark) and stamp.startswith(mark) and stamp != mark + signature and stamp == self._read_stamp():
            return True
        self._passed = (found.st_mtime_ns, found.st_size)
        return False

    def note(self, index: os.stat_result, *, afresh: bool = False) -> None:
        """Update the stamp after a write, before the next writer's turn. `index` is the -shm file's status."""
        mark = self._mark(index)
        if mark == self._noted and not afresh:
            return
        self._noted = mark
        stamp = self._read_stamp()
        if afresh or not (stamp == _OVERWRITTEN or stamp.startswith(mark)):
            self._write_stamp(mark + self._signature())

    def remove_stamp(self) -> None:
        """Remove the stamp, if there is one."""
        with contextlib.suppress(OSError):
            self._stamp.unlink()

    def has_foreign_log(self) -> bool:
        """Return whether a log lies beside a database that keeps none, as when a backup replaced a crashed store."""
        try:
            has_log = os.stat(f"{self._name}-wal").st_size > 0
        except OSError:
            return False
        return has_log and self._read(self._name, _HEADER_SIZE).startswith(b"SQLite") and not self._is_logged()

    def set_log_aside(self) -> None:
        """Tell the other processes, and empty the log, which SQLite would otherwise copy into the new contents."""
        self._write_stamp(_OVERWRITTEN)
        log = f"{self._name}-wal"
        with contextlib.suppress(OSError):
            if os.stat(log).st_size:
                with contextlib.suppress(OSError):
                    shutil.copy(log, self._stamp.with_name("overwritten-wal"))
                os.truncate(log, 0)

    def error(self) -> StoreError:
        """Return the error for a store that was overwritten."""
        return StoreError(
            f"The store {self._path} was overwritten while it was open, and accepts nothing more. Close every runtime "
            "that has it open, and then open a new one on what the file holds."
        )

    def _is_logged(self) -> bool:
        return self._read(self._name, _HEADER_SIZE)[18:20] == _LOGGED

    def _signature(self) -> bytes:
        return os.stat(self._name).st_size.to_bytes(8) + self._read(self._name, _HEADER_SIZE)

    def _mark(self, index: os.stat_result | None = None) -> bytes:
        return b"".join(_MARK.unpack(self._read(self._index, _MARK.size, index).ljust(_MARK.size, b"\0")))

    def _read(self, name: str, size: int, found: os.stat_result | None = None) -> bytes:
        try:
            found = found or os.stat(name)
            with descriptors_lock:
                if (known := _descriptors.get((found.st_dev, found.st_ino))) is None:
                    known = (os.open(name, os.O_RDONLY), self._index)
                    opened = os.fstat(known[0])
                    _descriptors[opened.st_dev, opened.st_ino] = known
                return os.pread(known[0], size, 0)
        except FileNotFoundError:
            return b""

    def _read_stamp(self) -> bytes:
        try:
            return self._stamp.read_bytes()
        except OSError:
            return b""

    def _write_stamp(self, stamp: bytes) -> None:
        with contextlib.suppress(OSError):  # An outdated stamp has an old mark, so it raises no false alarm.
            descriptor = os.open(self._stamp, os.O_CREAT | os.O_WRONLY, 0o666)
            try:
                os.write(descriptor, stamp.ljust(_STAMP_SIZE))
            finally:
                os.close(descriptor)


def _is_settled(mark: bytes) -> bool:
    """Return whether the mark is of a log that has been used, and that no checkpoint is working on."""
    return any(mark[:8]) and mark[8:12] == mark[12:]


def close_unused_descriptors(connected: set[str]) -> None:
    """Close the descriptors of stores that no process has open.

    The caller holds `descriptors_lock`. `connected` names the stores that this process is using.
    """
    for key, (descriptor, index) in list(_descriptors.items()):
        is_unused = index.removesuffix("-shm") not in connected and not os.path.exists(index)
        if is_unused or os.fstat(descriptor).st_nlink == 0:
            del _descriptors[key]
            os.close(descriptor)
