"""Reads and replaces what is at one path, on this machine or through a sandbox. Every call blocks."""

import asyncio
import errno
import functools
import os
import stat
from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

from backstay.core.paths import parts
from backstay.sandbox.base import MAX_FILE, Sandbox
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.folder import copy_attributes, descend, open_folder
from backstay.undo.files.contents import Contents, hash_of
from backstay.undo.files.nodes import Node, escaped, is_folder, parent, same, unescaped

T = TypeVar("T")
TOO_LARGE = "is over the size cap"
UNREADABLE = "cannot be read"
SPECIAL = "is a pipe, a socket or a device"
IN_USE = "is held open by this process, as a database is"
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class PlaceChanged(Exception):
    """The place is no longer as it was planned."""


class LocalFiles:
    """The files under a folder of this machine. Each step of a path is opened without following a link."""

    def __init__(self, root: str, contents: Contents, max_bytes: int) -> None:
        self.root = root
        self._contents = contents
        self._max_bytes = max_bytes
        self._unsynced: set[str] = set()

    def exists(self) -> bool:
        """Return whether the root is still a folder, with no link in its path."""
        return os.path.isdir(self.root) and os.path.realpath(self.root) == self.root

    def folder(self, path: str) -> AbstractContextManager[int]:
        """Open a folder under the root, and yield its descriptor."""
        return descend(self.root, parts(path))

    def look(self, path: str) -> Node | None:
        """Return what is at a path, and store its contents."""
        try:
            with self.folder(parent(path)) as folder:
                return self.read(folder, os.path.basename(path))
        except OSError as error:
            if error.errno in (*ABSENT, errno.ENAMETOOLONG):
                return None
            if isinstance(error, PermissionError):
                return Node("other", unkept=UNREADABLE)
            raise

    def read(self, folder: int, name: str) -> Node | None:
        """Return what has this name in an open folder, and store its contents."""
        try:
            found = os.lstat(name, dir_fd=folder)
            mode, owner = stat.S_IMODE(found.st_mode), (found.st_uid, found.st_gid)
            if stat.S_ISDIR(found.st_mode):
                return Node("folder", mode, owner=owner)
            if stat.S_ISLNK(found.st_mode):
                return Node("link", 0, self._contents.put(os.readlink(os.fsencode(name), dir_fd=folder)), owner)
            if not (why := self._why_not_read(found)):
                try:
                    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                        return Node("file", mode, self._contents.put(file.read(found.st_size)), owner)
                except PermissionError:
                    why = UNREADABLE
            return Node("other", mode, stamp(found), unkept=why)
        except FileNotFoundError:
            return None

    def _why_not_read(self, found: os.stat_result) -> str:
        if not stat.S_ISREG(found.st_mode):
            return SPECIAL
        if found.st_size > self._max_bytes:
            return TOO_LARGE
        return IN_USE if (found.st_dev, found.st_ino) in self._in_use else ""

    @functools.cached_property
    def _in_use(self) -> set[tuple[int, int]]:
        """The devices and inodes of the files that this process has open for reading and writing.

        They must not be opened: closing any handle on a file drops the process's locks on it, which can corrupt a
        SQLite database.
        """
        import fcntl

        files = set()
        for handle in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
            with suppress(OSError):
                if fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR:
                    found = os.fstat(handle)
                    files.add((found.st_dev, found.st_ino))
        return files

    def names(self, path: str) -> list[str]:
        try:
            with self.folder(path) as folder:
                return os.listdir(folder)
        except OSError as error:
            if error.errno in ABSENT:
                return []
            raise

    def may_change(self, path: str) -> bool:
        """Return whether this process can replace what is at a path.

        A read-only folder that it owns can be made writable, and it will own a folder that it has yet to create.
        """
        try:
            with self.folder(parent(path)) as folder:
                if os.fstatvfs(folder).f_flag & os.ST_RDONLY:
                    return False
                return _is_writable(folder) or os.fstat(folder).st_uid == os.geteuid()
        except OSError as error:
            return error.errno in ABSENT

    def put(self, path: str, old: Node | None, new: Node | None, key: str) -> None:
        """Replace `old` with `new`, or raise `PlaceChanged` if neither is there.

        The new node is created as a draft and then renamed. After a crash, the same `key` finds the draft again.
        """
        name = os.path.basename(path)
        draft = f".backstay-{hash_of(os.fsencode(f'{key} {path}'))[:16]}.tmp"
        if (above := self.look(parent(path))) is None and new and not old and path != ".":
            self.put(parent(path), None, Node("folder", 0o755), key)
        elif not is_folder(above):
            if new:
                raise PlaceChanged
            return None
        with self.folder(parent(path)) as folder:
            old_stamp = _stamp_at(folder, name)
            now = self.read(folder, name)
            leftover = self.read(folder, draft)
            self._unsynced.add(parent(path))
            if new and is_folder(new) and is_folder(old) and same(now, old):
                return _set_mode(folder, name, new.mode)
            # A folder and a file cannot be swapped in one step, so a crash can leave only the draft.
            if old and now is None and leftover and same(leftover, new) and is_folder(old) != is_folder(new):
                with self._writable(folder, parent(path)):
                    return os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            if leftover:
                with self._writable(folder, parent(path)):
                    _remove(folder, draft, leftover)
            if same(now, new):
                return None
            if not same(now, old):
                raise PlaceChanged
            with self._writable(folder, parent(path)):
                return self._replace(folder, name, draft, old_stamp, old, new)

    def _replace(self, folder: int, name: str, draft: str, old_stamp: str, old: Node | None, new: Node | None) -> None:
        try:
            if new:
                replacing = name if old and old.kind == new.kind else ""
                create(folder, draft, new, self._contents, sync=True, replacing=replacing)
            if _stamp_at(folder, name) != old_stamp:
                raise PlaceChanged
            if old and (not new or is_folder(old) or is_folder(new)):
                _remove(folder, name, old)
            if new:
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except Exception:
            if new:
                with suppress(OSError):
                    _remove(folder, draft, new)
            raise

    @contextmanager
    def _writable(self, folder: int, path: str) -> Iterator[None]:
        """Make a read-only folder writable for a while. Its mode is stored first, in case of a crash."""
        if _is_writable(folder):
            yield
            return
        mode = stat.S_IMODE(os.fstat(folder).st_mode)
        self._contents.queue_write(
            "INSERT OR REPLACE INTO opened VALUES (?, ?, ?)", escaped(self.root), escaped(path), mode
        )
        self._contents.commit()
        try:
            os.fchmod(folder, mode | stat.S_IWUSR)
            yield
        finally:
            self.restore_folder_modes()

    def restore_folder_modes(self) -> None:
        """Make the folders that `put` made writable read-only again, also after a crash."""
        for path, mode in self._contents.rows("SELECT path, mode FROM opened WHERE root = ?", escaped(self.root)):
            with suppress(OSError), self.folder(unescaped(path)) as folder:
                if stat.S_IMODE(os.fstat(folder).st_mode) == mode | stat.S_IWUSR:
                    os.fchmod(folder, mode)
                    os.fsync(folder)
            self._contents.queue_write("DELETE FROM opened WHERE root = ? AND path = ?", escaped(self.root), path)
            self._contents.commit()

    def sync(self) -> None:
        """Flush the folders in which `put` has made changes."""
        while self._unsynced:
            # The folder may be gone, or its file system may be unable to sync it.
            with suppress(OSError), self.folder(self._unsynced.pop()) as folder:
                os.fsync(folder)


class RemoteFiles:
    """The regular files of a sandbox that has no folder here. Its interface sets no modes and removes no folders."""

    def __init__(self, sandbox: Sandbox, loop: asyncio.AbstractEventLoop, contents: Contents, max_bytes: int) -> None:
        self._sandbox = sandbox
        self._loop = loop
        self._contents = contents
        self._max_bytes = min(max_bytes, MAX_FILE)

    def look(self, path: str) -> Node | None:
        try:
            if self._wait(self._sandbox.resolve(path)) != path:
                return Node("other", unkept="is reached through a link")
            info = self._wait(self._sandbox.stat(path))
            if info.kind == "folder":
                return Node("folder")
            if info.kind == "file" and info.size <= self._max_bytes:
                return Node("file", hash=self._contents.put(self._wait(self._sandbox.read(path))))
            return Node("other", 0, f"{info.size} {info.modified}", unkept=TOO_LARGE if info.size else SPECIAL)
        except SandboxError as error:
            if error.code in ("file_not_found", "not_a_directory"):
                return None
            if error.code in ("permission_denied", "invalid_path"):
                return Node("other", unkept=UNREADABLE)
            raise

    def put(self, path: str, old: Node | None, new: Node | None, key: str) -> None:
        if same(now := self.look(path), new):
            return
        if not same(now, old):
            raise PlaceChanged
        self._wait(self._sandbox.write(path, self._contents.get(new.hash)) if new else self._sandbox.delete(path))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def stamp(found: os.stat_result) -> str:
    """Return text that changes whenever the file does."""
    return f"{found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def create(folder: int, name: str, node: Node, contents: Contents, *, sync: bool, replacing: str = "") -> None:
    """Create a node in an open folder. It gets the extended attributes of the file that it is `replacing`."""
    if node.kind == "link":
        os.symlink(contents.get(node.hash), os.fsencode(name), dir_fd=folder)
        with suppress(OSError):
            os.chown(name, *node.owner or (-1, -1), dir_fd=folder, follow_symlinks=False)
        return
    if node.kind == "folder":
        os.mkdir(name, 0o700, dir_fd=folder)
        handle = open_folder(name, folder)
    else:
        handle = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    try:
        if node.kind == "file":
            with open(handle, "wb", closefd=False) as file:
                file.write(contents.get(node.hash))
        mode = node.mode
        try:
            os.fchown(handle, *node.owner or (-1, -1))
        except OSError:  # Another user's program must not come back as one that runs with our rights.
            if node.kind == "file":
                mode &= ~(stat.S_ISUID | stat.S_ISGID)
        if replacing:
            copy_attributes(folder, replacing, handle)
        os.fchmod(handle, mode)
        if sync:
            os.fsync(handle)
    finally:
        os.close(handle)


def _is_writable(folder: int) -> bool:
    return os.access(".", os.W_OK, dir_fd=folder, effective_ids=True)


def _stamp_at(folder: int, name: str) -> str:
    try:
        return stamp(os.lstat(name, dir_fd=folder))
    except FileNotFoundError:
        return ""


def _remove(folder: int, name: str, node: Node) -> None:
    if is_folder(node):
        os.rmdir(name, dir_fd=folder)
    else:
        os.unlink(name, dir_fd=folder)


def _set_mode(folder: int, name: str, mode: int) -> None:
    try:
        handle = open_folder(name, folder)
    except PermissionError:
        return os.chmod(name, mode, dir_fd=folder, follow_symlinks=False)
    try:
        os.fchmod(handle, mode)
        return os.fsync(handle)
    finally:
        os.close(handle)
