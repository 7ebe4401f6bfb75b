"""Single files on Windows: their true names, their status as POSIX would give it, their attributes and their locks."""

import ctypes
import errno
import functools
import msvcrt
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from backstay.sandbox.windows import api

assert sys.platform == "win32"

BUSY_SECONDS = 2
_MAX_PATH = 32_768
_MAX_SECURITY = 2**17
_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION = 5, 32, 33
_LIST, _READ_ATTRIBUTES = 0x1, 0x80
_SHARE_READ_WRITE, _SHARE_ALL = 3, 7
_OPEN_EXISTING = 3
_FOLDERS_TOO, _NO_FOLLOW = 0x0200_0000, 0x0020_0000
_NAMES_ANOTHER_FILE = 0x2000_0000  # Links and junctions have this in their tag. OneDrive's files, for one, do not.
_TICKS_BEFORE_1970 = 116_444_736_000_000_000


def literal(path: str) -> str:
    """Return an absolute path in the form that may be long, and in which Windows takes no name for a device."""
    path = path.replace("/", "\\")
    if path.startswith("\\\\?\\"):
        return path
    return "\\\\?\\UNC" + path[1:] if path.startswith("\\\\") else "\\\\?\\" + path


def real_path(path: str) -> str:
    """Return a path with links and junctions followed, and with no short name such as `GIT~1` in it."""
    known = os.path.realpath(literal(os.path.abspath(path)))
    missing: list[str] = []
    while not os.path.lexists(known) and os.path.basename(known):
        known, name = os.path.split(known)
        missing.insert(0, name)
    with suppress(OSError):  # Where a drive cannot give final paths, `realpath` leaves the names as they were typed.
        api.get_long_path_name(known, spelt := ctypes.create_unicode_buffer(_MAX_PATH), _MAX_PATH)
        known = spelt.value
    whole = os.path.join(known, *missing).removeprefix("\\\\?\\")
    return "\\" + whole[3:] if whole.startswith("UNC\\") else whole[:1].upper() + whole[1:]


def hold_folder(path: str) -> int:
    """Return a handle that keeps a folder, and those above it, from being renamed or deleted."""
    return api.create_file(path, _LIST, _SHARE_READ_WRITE, None, _OPEN_EXISTING, _FOLDERS_TOO | _NO_FOLLOW, None)


def status(path: str) -> os.stat_result:
    """Return what `lstat` would elsewhere: a junction is a link, and `st_ctime` is the time of the last change.

    The mode shows only whether a file is read-only. Python's own also depends on the file's extension.
    """
    found = os.lstat(path)
    if found.st_reparse_tag & _NAMES_ANOTHER_FILE:
        mode = stat.S_IFLNK | 0o777
    elif stat.S_ISDIR(found.st_mode):
        mode = stat.S_IFDIR | 0o755
    else:
        mode = stat.S_IFMT(found.st_mode) | (found.st_mode & 0o644)
    times = {"st_mtime": found.st_mtime, "st_mtime_ns": found.st_mtime_ns}
    return os.stat_result((mode, *found[1:10]), {**times, "st_ctime_ns": _change_time(path) or found.st_mtime_ns})


def _change_time(path: str) -> int | None:
    times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
    with suppress(OSError):
        flags = _FOLDERS_TOO | _NO_FOLLOW
        handle = api.create_file(path, _READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, flags, None)
        try:
            api.get_file_information(handle, 0, times, ctypes.sizeof(times))
        finally:
            api.close_handle(handle)
    return (times[3] - _TICKS_BEFORE_1970) * 100 if times[3] else None


def copy_attributes(source: str, target: str) -> None:
    """Give a file another's access list, and hide it if that is hidden, as far as the file system allows."""
    access_list = 4
    with suppress(OSError):
        if hidden := os.lstat(source).st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN:
            api.set_file_attributes(target, os.lstat(target).st_file_attributes | hidden)
    with suppress(OSError):
        security = ctypes.create_string_buffer(_MAX_SECURITY)
        api.get_file_security(source, access_list, security, _MAX_SECURITY, ctypes.byref(ctypes.c_uint32()))
        api.set_file_security(target, access_list, security)


def replace(source: str, target: str) -> None:
    """Rename a file over another, and return once that is on the disk."""
    replace_existing, write_through = 1, 8
    displace(target, lambda: api.move_file(source, target, replace_existing | write_through))


def displace(path: str, operation: Callable[[], object]) -> None:
    """Run an operation that deletes or replaces a file. Windows refuses while that is read-only, or open anywhere.

    A virus scanner or an indexer soon lets go, so this waits for a while before it gives up.
    """
    is_read_only = False
    with suppress(FileNotFoundError):
        is_read_only = status(path).st_mode == stat.S_IFREG | 0o444
    if is_read_only:
        os.chmod(path, 0o666)
    deadline = time.monotonic() + BUSY_SECONDS
    try:
        while not _succeeds(operation):
            if time.monotonic() > deadline:
                raise OSError(errno.EBUSY, "Another program has it open, or it is protected. Close it and try again")
            time.sleep(0.02)
    except OSError:
        if is_read_only:
            os.chmod(path, 0o444)
        raise


def remove_tree(path: str) -> None:
    """Delete a folder of any depth, with its read-only files. Of a link or a junction, only that itself goes."""
    found = [literal(path)]
    for each in found:
        if stat.S_ISDIR(status(each).st_mode):
            found += [f"{each}\\{name}" for name in os.listdir(each)]
    for each in reversed(found):
        displace(each, functools.partial(os.rmdir if stat.S_ISDIR(status(each).st_mode) else os.unlink, each))


def _succeeds(operation: Callable[[], object]) -> bool:
    try:
        operation()
    except PermissionError as error:
        if error.winerror not in (_ACCESS_DENIED, _SHARING_VIOLATION):
            raise
        return False
    return True


def lock_byte(descriptor: int, offset: int, *, exclusive: bool) -> None:
    """Lock one byte of a file until the descriptor is closed, or raise BlockingIOError if someone else has it."""
    at_once, exclusively = 1, 2
    place = _Overlapped(offset=offset % 2**32, offset_high=offset // 2**32)
    try:
        flags = at_once | (exclusively if exclusive else 0)
        api.lock_file(msvcrt.get_osfhandle(descriptor), flags, 0, 1, 0, ctypes.byref(place))
    except OSError as error:
        if error.winerror == _LOCK_VIOLATION:
            raise BlockingIOError from None
        raise


class _Overlapped(ctypes.Structure):
    _fields_ = (
        ("internal", ctypes.c_void_p * 2),
        ("offset", ctypes.c_uint32),
        ("offset_high", ctypes.c_uint32),
        ("event", ctypes.c_void_p),
    )
