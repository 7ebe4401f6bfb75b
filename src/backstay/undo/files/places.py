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
from backstay.sandbox.host_paths import real_path
from backstay.sandbox.open_folder import OpenFolder, descend, files_in_use
from backstay.undo.files.contents import Contents, hash_of
from backstay.undo.files.nodes import Node, escaped, is_folder, parent, same, unescaped

T = TypeVar("T")
TOO_LARGE = "is over the size cap"
UNREADABLE = "cannot be read"
SPECIAL = "is a pipe, a socket or a device"
IN_USE = "is held open by this process, as a database is"
LINK = "is a link or a junction"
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
        return os.path.isdir(self.root) and real_path(self.root) == self.root

    def folder(self, path: str) -> AbstractContextManager[OpenFolder]:
        """Open a folder under the root."""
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

    def read(self, folder: OpenFolder, name: str) -> Node | None:
        """Return what has this name in an open folder, and store its contents."""
        try:
            found = folder.status(name)
            mode, owner = stat.S_IMODE(found.st_mode), (found.st_uid, found.st_gid)
            if stat.S_ISDIR(found.st_mode):
                return Node("folder", mode, owner=owner)
            if stat.S_ISLNK(found.st_mode):
                if (text := folder.read_link(name)) is None:
                    return Node("other", mode, stamp(found), unkept=LINK)
                return Node("link", 0, self._contents.put(text), owner)
            if not (why := self._why_not_read(found)):
                try:
                    with folder.open(name) as file:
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
        return files_in_use()

    def names(self, path: str) -> list[str]:
        try:
            with self.folder(path) as folder:
                return folder.names()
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
                return folder.may_be_changed()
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
                return folder.set_folder_mode(name, new.mode)
            # A folder and a file cannot be swapped in one step, so a crash can leave only the draft.
            if old and now is None and leftover and same(leftover, new) and is_folder(old) != is_folder(new):
                with self._writable(folder, parent(path)):
                    return folder.replace(draft, name)
            if leftover:
                with self._writable(folder, parent(path)):
                    _remove(folder, draft, leftover)
            if same(now, new):
                return None
            if not same(now, old):
                raise PlaceChanged
            with self._writable(folder, parent(path)):
                return self._replace(folder, name, draft, old_stamp, old, new)

    def _replace(
        self, folder: OpenFolder, name: str, draft: str, old_stamp: str, old: Node | None, new: Node | None
    ) -> None:
        try:
            if new:
                replacing = name if old and old.kind == new.kind else ""
                create(folder, draft, new, self._contents, sync=True, replacing=replacing)
            if _stamp_at(folder, name) != old_stamp:
                raise PlaceChanged
            if old and (not new or is_folder(old) or is_folder(new)):
                _remove(folder, name, old)
            if new:
                folder.replace(draft, name)
        except Exception:
            if new:
                with suppress(OSError):
                    _remove(folder, draft, new)
            raise

    @contextmanager
    def _writable(self, folder: OpenFolder, path: str) -> Iterator[None]:
        """Make a read-only folder writable for a while. Its mode is stored first, in case of a crash."""
        if folder.may_write():
            yield
            return
        mode = stat.S_IMODE(folder.own_status().st_mode)
        self._contents.queue_write(
            "INSERT OR REPLACE INTO opened VALUES (?, ?, ?)", escaped(self.root), escaped(path), mode
        )
        self._contents.commit()
        try:
            folder.set_own_mode(mode | stat.S_IWUSR)
            yield
        finally:
            self.restore_folder_modes()

    def restore_folder_modes(self) -> None:
        """Make the folders that `put` made writable read-only again, also after a crash."""
        for path, mode in self._contents.rows("SELECT path, mode FROM opened WHERE root = ?", escaped(self.root)):
            with suppress(OSError), self.folder(unescaped(path)) as folder:
                if stat.S_IMODE(folder.own_status().st_mode) == mode | stat.S_IWUSR:
                    folder.set_own_mode(mode)
                    folder.sync()
            self._contents.queue_write("DELETE FROM opened WHERE root = ? AND path = ?", escaped(self.root), path)
            self._contents.commit()

    def sync(self) -> None:
        """Flush the folders in which `put` has made changes."""
        while self._unsynced:
            # The folder may be gone.
            with suppress(OSError), self.folder(self._unsynced.pop()) as folder:
                folder.sync()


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


def create(folder: OpenFolder, name: str, node: Node, contents: Contents, *, sync: bool, replacing: str = "") -> None:
    """Create a node in an open folder. It gets the extended attributes of the file that it is `replacing`."""
    if node.kind == "link":
        folder.make_link(name, contents.get(node.hash), node.owner)
    elif node.kind == "folder":
        folder.make_folder(name, 0o700)
        folder.finish_folder(name, node.mode, node.owner, sync=sync)
    else:
        with folder.create(name, 0o600) as file:
            file.write(contents.get(node.hash))
            folder.finish_file(name, file, node.mode, node.owner, replacing=replacing)
            if sync:
                os.fsync(file.fileno())


def _stamp_at(folder: OpenFolder, name: str) -> str:
    try:
        return stamp(folder.status(name))
    except FileNotFoundError:
        return ""


def _remove(folder: OpenFolder, name: str, node: Node) -> None:
    if is_folder(node):
        folder.remove_folder(name)
    else:
        folder.remove(name)
