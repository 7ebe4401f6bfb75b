"""Checks that the files of an open SQLite store are still the ones that it opened.

SQLite goes on writing to files that were removed, replaced or overwritten, and all that it writes is then lost.
"""

import contextlib
import os
import sys
from pathlib import Path

from backstay.core.errors import StoreError
from backstay.journal.overwrites import OverwriteDetector, descriptors_lock
from backstay.journal.owners import OwnerLock


class StoreFiles:
    """The database file, the log and the index of one open SQLite store."""

    def __init__(self, path: Path, lock: OwnerLock) -> None:
        self._path = path
        self._name = str(path)
        self._lock = lock
        self._log = f"{path}-wal"
        self._index = f"{path}-shm"
        self._detector = OverwriteDetector(path)
        self._file: os.stat_result | None = None
        self._log_files: dict[str, os.stat_result] = {}
        self._is_watched = False
        self._failure: StoreError | None = None

    def prepare(self) -> None:
        """Make the file if the store is new. Raise if SQLite would do damage by opening it."""
        if self._file is None:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with descriptors_lock, contextlib.suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            self._file = os.stat(self._path)
            if sys.platform != "win32" and self._path.is_file():
                self._check_before_opening(self._file)
        if failure := self.failure():
            raise failure

    def watch(self, *, afresh: bool) -> None:
        """Begin to look for overwrites. With `afresh`, take the file as it is, whatever earlier openings noted."""
        self._is_watched = sys.platform != "win32"
        self.note(afresh=afresh)

    def check(self) -> None:
        """Raise unless it is safe to write."""
        if failure := self.failure():
            raise failure
        self._lock.check()

    def note(self, *, afresh: bool = False) -> None:
        """Remember what a write has done to the files."""
        if self._is_watched:
            with contextlib.suppress(OSError):  # The write stands, and the next one is checked.
                if not self._log_files:
                    self._log_files = {name: os.stat(name) for name in (self._log, self._index)}
                self._detector.note(self._log_files[self._index], afresh=afresh)

    def forget_stamp(self) -> None:
        """Drop what earlier openings noted. Call it only while nobody else has the store open."""
        self._detector.remove_stamp()

    def is_log_removed(self) -> bool:
        """Return whether the log is gone while the database file is still the one that was opened, and intact."""
        if self._file is None or not self._log_files or os.path.lexists(self._log):
            return False
        found = _status_if_same(self._name, self._file)
        return found is not None and not self._detector.is_overwritten(found)

    def forget_log(self) -> None:
        """Stop checking the log. Call it before the writer disconnects, after which SQLite may remove it."""
        self._log_files = {}

    def failure(self) -> StoreError | None:
        """Return the error that says why the store accepts nothing more, or None. Such a failure is permanent."""
        if self._failure is None and self._file is not None:
            with contextlib.suppress(OSError):  # SQLite meets the same error, which may pass.
                self._failure = self._find_failure(self._file)
        return self._failure and StoreError(str(self._failure))

    def _find_failure(self, opened: os.stat_result) -> StoreError | None:
        found = _status_if_same(self._name, opened)
        if found is None:
            return StoreError(f"The store {self._path} was removed or replaced while it was open. Open a new runtime.")
        log_files = self._log_files
        lost = [name for name, known in log_files.items() if _status_if_same(name, known) is None]
        if self._is_watched and self._detector.is_overwritten(found):
            if self._log not in lost:
                self._detector.set_log_aside()
            return self._detector.error()
        if lost and log_files is self._log_files:  # Otherwise the writer has disconnected meanwhile.
            return StoreError(
                f"{lost[0]} was removed or replaced while the store was open, so it accepts nothing more. Close "
                "every runtime that has it open, and then open a new one."
            )
        return None

    def _check_before_opening(self, found: os.stat_result) -> None:
        if self._lock.has_others():
            if self._detector.is_overwritten(found):
                self._detector.set_log_aside()
                self._failure = self._detector.error()
        elif self._detector.has_foreign_log():
            self._failure = StoreError(
                f"{self._path}-wal is the log of a store that {self._path} has replaced, and would damage it. Both "
                "were left as they are. Move the -wal and -shm files away."
            )


def _status_if_same(name: str, known: os.stat_result) -> os.stat_result | None:
    try:
        found = os.stat(name)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found if os.path.samestat(found, known) else None
