"""An open folder on Linux or macOS. `open_folder.py` says what it is for."""

import itertools
import os
import sys
from contextlib import suppress
from typing import BinaryIO, Self

assert sys.platform != "win32"

import fcntl  # noqa: E402


class PosixFolder:
    """A descriptor of a folder. No method follows a link, and each takes the name of one entry."""

    def __init__(self, path: str, outer: "PosixFolder | None" = None) -> None:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        self._handle: int = os.open(path, flags, dir_fd=outer._handle if outer else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._handle)

    def own_status(self) -> os.stat_result:
        return os.fstat(self._handle)

    def status(self, name: str) -> os.stat_result:
        return os.lstat(name, dir_fd=self._handle)

    def names(self, limit: int | None = None) -> list[str]:
        with os.scandir(self._handle) as entries:
            return [entry.name for entry in itertools.islice(entries, limit)]

    def open(self, name: str) -> BinaryIO:
        """Open a file for reading."""
        return open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._handle), "rb")

    def read_link(self, name: str) -> bytes | None:
        """Return a link's text, or None on a system where it could not be made again from that."""
        return os.readlink(os.fsencode(name), dir_fd=self._handle)

    def create(self, name: str, mode: int) -> BinaryIO:
        """Create a file that does not exist yet, and open it for writing."""
        return open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=self._handle), "wb")

    def make_folder(self, name: str, mode: int = 0o777) -> None:
        os.mkdir(name, mode, dir_fd=self._handle)

    def make_link(self, name: str, text: bytes, owner: tuple[int, int] | None) -> None:
        os.symlink(text, os.fsencode(name), dir_fd=self._handle)
        with suppress(OSError):
            os.chown(name, *owner or (-1, -1), dir_fd=self._handle, follow_symlinks=False)

    def finish_file(
        self, name: str, file: BinaryIO, mode: int, owner: tuple[int, int] | None, *, replacing: str = ""
    ) -> None:
        """Give a file from `create` its owner and its mode, and the attributes of the one that it is `replacing`."""
        file.flush()
        if not self._hand_over(file.fileno(), owner, replacing):
            mode &= ~0o6000  # Another user's program must not become one that runs with our rights.
        os.fchmod(file.fileno(), mode)

    def finish_folder(self, name: str, mode: int, owner: tuple[int, int] | None, *, sync: bool) -> None:
        """Give a new folder its owner and its mode."""
        with PosixFolder(name, self) as folder:
            self._hand_over(folder._handle, owner, "")
            folder.set_own_mode(mode)
            if sync:
                folder.sync()

    def replace(self, draft: str, name: str) -> None:
        os.replace(draft, name, src_dir_fd=self._handle, dst_dir_fd=self._handle)

    def remove(self, name: str) -> None:
        os.unlink(name, dir_fd=self._handle)

    def remove_folder(self, name: str) -> None:
        os.rmdir(name, dir_fd=self._handle)

    def set_own_mode(self, mode: int) -> None:
        os.fchmod(self._handle, mode)

    def set_folder_mode(self, name: str, mode: int) -> None:
        try:
            folder = PosixFolder(name, self)
        except PermissionError:
            os.chmod(name, mode, dir_fd=self._handle, follow_symlinks=False)
            return
        with folder:
            folder.set_own_mode(mode)
            folder.sync()

    def may_write(self, name: str = ".") -> bool:
        return os.access(name, os.W_OK, dir_fd=self._handle, effective_ids=True)

    def may_be_changed(self) -> bool:
        """Return whether this process can write in the folder, if need be by making it writable first."""
        if os.fstatvfs(self._handle).f_flag & os.ST_RDONLY:
            return False
        return self.may_write() or self.own_status().st_uid == os.geteuid()

    def sync(self) -> None:
        """Flush the folder's entries to the disk, if its file system can."""
        with suppress(OSError):
            os.fsync(self._handle)
            if sys.platform == "darwin":  # There `fsync` leaves the data in the drive's cache.
                fcntl.fcntl(self._handle, fcntl.F_FULLFSYNC)

    def _hand_over(self, handle: int, owner: tuple[int, int] | None, replacing: str) -> bool:
        """Set the owner, and copy an access list and extended attributes. Return whether the owner could be set."""
        try:
            os.fchown(handle, *owner or (-1, -1))
            is_owned = True
        except OSError:
            is_owned = False
        if replacing and sys.platform == "linux":
            path = f"/proc/self/fd/{self._handle}/{replacing}"
            with suppress(OSError):
                for attribute in os.listxattr(path, follow_symlinks=False):
                    if attribute.startswith(("user.", "system.")):  # The others can grant privileges to a program.
                        os.setxattr(handle, attribute, os.getxattr(path, attribute, follow_symlinks=False))
        return is_owned


def files_in_use() -> set[tuple[int, int]]:
    """Return the devices and inodes of the files that this process has open for reading and writing.

    They must not be opened: closing any handle on a file drops the process's locks on it, which can corrupt a SQLite
    database.
    """
    files = set()
    for handle in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
        with suppress(OSError):
            if fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR:
                found = os.fstat(handle)
                files.add((found.st_dev, found.st_ino))
    return files
