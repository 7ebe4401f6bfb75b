"""An open folder on Windows, with the methods of `PosixFolder`.

Python has no calls there that are relative to a descriptor. So the folder is held open, which keeps its path from
leading anywhere else, and its entries are reached by that path.
"""

import errno
import itertools
import os
import stat
import sys
from typing import BinaryIO, Self

from backstay.sandbox.windows import api, files

assert sys.platform == "win32"


class WindowsFolder:
    """A folder that cannot be moved while it is open. No method follows a link or a junction."""

    def __init__(self, path: str, outer: "WindowsFolder | None" = None) -> None:
        self._path = outer._at(path) if outer else files.literal(path)
        self._require_folder()  # Holding a file would fail if another program has it open.
        self._handle = files.hold_folder(self._path)
        try:
            self._require_folder()
        except OSError:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        api.close_handle(self._handle)

    def own_status(self) -> os.stat_result:
        return files.status(self._path)

    def status(self, name: str) -> os.stat_result:
        return files.status(self._at(name))

    def names(self, limit: int | None = None) -> list[str]:
        with os.scandir(self._path) as entries:
            return [entry.name for entry in itertools.islice(entries, limit)]

    def open(self, name: str) -> BinaryIO:
        found = self.status(name)
        if stat.S_ISREG(found.st_mode):
            file = open(self._at(name), "rb")  # noqa: SIM115
            if os.path.samestat(found, os.fstat(file.fileno())) or stat.S_ISREG(self.status(name).st_mode):
                return file
            file.close()
        raise OSError(errno.ELOOP, "It is a link")

    def read_link(self, name: str) -> bytes | None:
        """Return None. Making a link takes a privilege that most users lack, and its text does not say its kind."""
        return None

    def create(self, name: str, mode: int) -> BinaryIO:
        return open(self._at(name), "xb")

    def make_folder(self, name: str, mode: int = 0o777) -> None:
        os.mkdir(self._at(name))  # With the mode 0o700, it would not inherit its parent's access list.

    def make_link(self, name: str, text: bytes, owner: tuple[int, int] | None) -> None:
        raise OSError(errno.ENOTSUP, "Links are not made on Windows")

    def finish_file(
        self, name: str, file: BinaryIO, mode: int, owner: tuple[int, int] | None, *, replacing: str = ""
    ) -> None:
        file.flush()
        if not mode & stat.S_IWUSR:
            os.chmod(self._at(name), 0o444)
        if replacing:
            files.copy_attributes(self._at(replacing), self._at(name))

    def finish_folder(self, name: str, mode: int, owner: tuple[int, int] | None, *, sync: bool) -> None:
        """Do nothing, as folders have no modes."""

    def replace(self, draft: str, name: str) -> None:
        files.replace(self._at(draft), self._at(name))

    def remove(self, name: str) -> None:
        files.displace(self._at(name), lambda: os.unlink(self._at(name)))

    def remove_folder(self, name: str) -> None:
        files.displace(self._at(name), lambda: os.rmdir(self._at(name)))

    def set_own_mode(self, mode: int) -> None:
        """Do nothing, as folders have no modes."""

    def set_folder_mode(self, name: str, mode: int) -> None:
        """Do nothing, as folders have no modes."""

    def may_write(self, name: str = ".") -> bool:
        return bool(self.status(name).st_mode & stat.S_IWUSR)

    def may_be_changed(self) -> bool:
        """Return True. An access list that forbids a change shows when the change is made."""
        return True

    def sync(self) -> None:
        """Do nothing. A folder cannot be flushed, so `replace` writes through."""

    def _at(self, name: str) -> str:
        if "\\" in name or ":" in name or name == "..":  # These would lead out of the folder, or into a stream.
            raise OSError(errno.ELOOP, "It is no name of a file")
        return self._path if name == "." else self._path.rstrip("\\") + "\\" + name

    def _require_folder(self) -> None:
        if not stat.S_ISDIR(self.own_status().st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "It is not a folder")


def files_in_use() -> set[tuple[int, int]]:
    """Return no files. Locks belong to a handle here, so reading a file cannot drop them."""
    return set()
