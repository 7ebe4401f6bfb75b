"""Paths of this machine, written with `/` on every system, as in `C:/Users/ann`.

The rest of the sandbox and of undo can then treat them as text in one way.
"""

import os
import re
import stat
import sys

from backstay.sandbox.errors import SandboxError
from backstay.sandbox.options import StrPath

# Windows takes these for devices in every folder, whatever extension follows.
_DEVICE = r"(?is)(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\..*)?"


def slashed(path: StrPath) -> str:
    """Return a path with `/` between its names."""
    return os.fspath(path).replace(os.sep, "/")


def real_path(path: StrPath) -> str:
    """Return an absolute path with links followed. On Windows, what exists of it is spelt as it is on the disk."""
    if sys.platform == "win32":
        from backstay.sandbox.windows import files

        return slashed(files.real_path(os.fspath(path)))
    return os.path.realpath(path)


def path_under(path: StrPath, folder: StrPath) -> str:
    """Return a path relative to a folder that holds it."""
    return slashed(os.path.relpath(path, folder))


def is_junction(entry: "os.DirEntry[str]") -> bool:
    """Return whether an entry is Windows' other kind of link, which Python reports as a folder."""
    if sys.platform == "win32":
        return entry.stat(follow_symlinks=False).st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT
    return False


def from_windows(path: str, *roots: str) -> str:
    """Return a Windows path with `/` in it, and relative if it is under one of the roots. Any other has a leading `/`.

    This goes by the text alone, because merely looking at `//host/share` would send that host the user's credentials.
    """
    path = path.replace("\\", "/")
    for root in roots:
        start = root.rstrip("/") + "/"
        if f"{path}/"[: len(start)].lower() == start.lower():
            return "./" + path[len(start) :]
    return "/" + path if re.match("[A-Za-z]:", path) else path


def check_windows_names(path: str) -> None:
    """Raise a SandboxError if Windows would take a name in a relative path for something other than that file."""
    for name in path.split("/"):
        if re.search('[<>:"|?*]', name):
            problem = 'holds one of < > : " | ? *, which Windows allows in no name'
        elif name != "." and name.endswith((".", " ")):
            problem = "has a name that ends with a dot or a space, which Windows would drop"
        elif re.fullmatch(_DEVICE, name):
            problem = "has a name that Windows keeps for a device"
        else:
            continue
        raise SandboxError("invalid_path", f"{path!r:.300} {problem}. Choose another name.")
