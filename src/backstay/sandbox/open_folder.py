"""Reaches the files under a root without following a link, even one that is swapped in meanwhile.

A path is opened one folder at a time, and everything else is done by name in an `OpenFolder`.
"""

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

if sys.platform == "win32":
    from backstay.sandbox.windows.folder import WindowsFolder as OpenFolder
    from backstay.sandbox.windows.folder import files_in_use
else:
    from backstay.sandbox.posix_folder import PosixFolder as OpenFolder
    from backstay.sandbox.posix_folder import files_in_use

__all__ = ["OpenFolder", "descend", "files_in_use", "read_start"]


@contextmanager
def descend(root: str, names: Sequence[str], *, make: bool = False) -> Iterator[OpenFolder]:
    """Yield a folder under the root. With `make`, create those on the way that are missing."""
    folder = OpenFolder(root)
    try:
        for name in names:
            if make:
                with suppress(FileExistsError):
                    folder.make_folder(name)
            outer, folder = folder, OpenFolder(name, folder)
            outer.close()
        yield folder
    finally:
        folder.close()


def read_start(path: str, size: int) -> bytes:
    """Return up to `size` bytes of a regular file, and none of a link or of anything else."""
    if not stat.S_ISREG(os.lstat(path).st_mode):
        return b""
    if sys.platform == "win32":
        flags = os.O_BINARY
    else:
        flags = os.O_NOFOLLOW | os.O_NONBLOCK
    with open(os.open(path, os.O_RDONLY | flags), "rb") as file:
        return file.read(size)
