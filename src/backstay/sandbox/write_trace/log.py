"""The file in which the writes of one call are noted. Each record is one append, so several processes can share it."""

import marshal
import os
import stat
import sys

if sys.platform == "win32":
    from backstay.sandbox.windows.files import status as _status
else:
    _status = os.lstat

Stamp = tuple[int, int, int, int] | None
STARTED = "started"
ENDED = "ended"
BLIND = "blind"
SKIPPED = "skipped "


class WriteLog:
    """What a log says.

    `stamps` has the state in which the call left each path that it wrote, and `shared` the paths that someone else
    wrote too. `marks` has a STARTED and an ENDED for each traced command, and BLIND if one could write unseen. It has
    SKIPPED and then the path for each folder that is not followed, and that a command wrote in.
    """

    def __init__(self, data: bytes = b"") -> None:
        self.stamps: dict[str, Stamp] = {}
        self.shared: set[str] = set()
        self.marks: list[str] = []
        self._inodes: dict[str, int] = {}
        start = 0
        while start < len(data):
            end = start + 4 + int.from_bytes(data[start : start + 4], "big")
            try:
                record = marshal.loads(data[start + 4 : end])
            except (EOFError, ValueError, TypeError):  # A power cut or a full disk has cut the log short.
                self.marks.append(BLIND)
                break
            if isinstance(record, str):
                self.marks.append(record)
            else:
                self._remember(os.fsdecode(record[0]), stamp=record[1], shared=record[2])
            start = end

    def note(self, handle: int, path: str, stamp: Stamp, *, shared: bool) -> None:
        """Remember the state of a path, and append it to the file."""
        self._remember(path, stamp, shared=shared)
        append(handle, (os.fsencode(path), stamp, shared))

    def is_written_by_another(self, path: str, found: os.stat_result | None, since: int) -> bool:
        """Return whether what is at a path has changed since the call began, and not by the call's own doing."""
        if path in self.stamps:
            return self.stamps[path] != stamp_of(found)
        return found is not None and not stat.S_ISDIR(found.st_mode) and found.st_ctime_ns >= since

    def deleted_saves(self) -> list[str]:
        """Return the files that someone else wrote and that are gone, except those that were only renamed."""
        standing = {stamp[0] for path in self.shared if (stamp := self.stamps[path])}
        return sorted(path for path in self.shared if path in self._inodes and self._inodes[path] not in standing)

    def _remember(self, path: str, stamp: Stamp, *, shared: bool) -> None:
        self.stamps[path] = stamp
        if stamp:
            self._inodes[path] = stamp[0]
        if shared:
            self.shared.add(path)


def append(handle: int, record: str | tuple[bytes, Stamp, bool]) -> None:
    data = marshal.dumps(record, 2)
    os.write(handle, len(data).to_bytes(4, "big") + data)


def look(path: str) -> os.stat_result | None:
    """Return a path's status without following a link, or None if it cannot be read."""
    try:
        return _status(path)
    except OSError:
        return None


def stamp_of(found: os.stat_result | None) -> Stamp:
    """Return the inode, mode, size and time of a file. Those of a folder ignore what is in it."""
    if found is None:
        return None
    if stat.S_ISDIR(found.st_mode):
        return found.st_ino, found.st_mode, 0, 0
    return found.st_ino, found.st_mode, found.st_size, found.st_mtime_ns
