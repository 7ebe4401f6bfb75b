"""A backend for the files of a folder on this machine.

A path is resolved, then checked, then opened one folder at a time without following links. So a command that swaps a
link in between can make the call fail, but cannot lead it elsewhere.
"""

import errno
import os
import posixpath
import secrets
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from backstay.core.errors import DefinitionError
from backstay.core.paths import Glob, join, parts, within
from backstay.sandbox import activity, finder
from backstay.sandbox.base import MAX_ENTRIES, MAX_FILE, FileInfo, Mount, Query, Sandbox, file_info, require_file
from backstay.sandbox.blocking_work import off_loop, stoppable
from backstay.sandbox.errors import SandboxError, path_error
from backstay.sandbox.host_paths import check_windows_names, from_windows, path_under, real_path, slashed
from backstay.sandbox.open_folder import OpenFolder, descend
from backstay.sandbox.options import StrPath, flag, path_of
from backstay.sandbox.paths import relative, usable
from backstay.sandbox.process import find_program
from backstay.sandbox.protected import SETTINGS, hidden_under, own_folders, settings_refused

_CODES = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    errno.ENOTDIR: "not_a_directory",
    errno.ELOOP: "invalid_path",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "permission_denied"),
}


class Folder(Sandbox):
    """A folder of this machine, with file operations but no commands."""

    def __init__(self, root: StrPath, write_git: bool) -> None:
        # Another name by which paths may refer to the root: the one it was given as, before links were followed.
        self._root_alias = slashed(os.path.abspath(os.path.expanduser(path_of("root", root))))
        self.root = real_path(self._root_alias)
        if not os.path.isdir(self.root):
            raise DefinitionError(f"The sandbox's root, {self._root_alias}, is not a folder. Make it first.")
        if self.root in own_folders():
            raise DefinitionError(f"{self._root_alias} holds Backstay's own files. Give the sandbox another root.")
        self.mounts = (Mount(Path(self.root), self.root),)
        self._write_git = flag("write_git", write_git)

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({self.root!r})"

    async def resolve(self, path: str) -> str:
        """Return the path relative to the root, with links followed. It need not exist."""
        return usable(await off_loop(self._resolve, path))

    async def stat(self, path: str) -> FileInfo:
        """Return the metadata of a file or a folder."""

        def work() -> FileInfo:
            with self._open(self._resolve(path)) as (folder, name):
                return _info(name, folder)

        return await off_loop(work)

    async def entries(self, path: str = ".") -> list[FileInfo]:
        """Return up to 100,000 entries of a folder, in any order. Backstay's own files are left out."""
        return await off_loop(self._entries, path)

    async def read(self, path: str, start: int = 0, size: int = MAX_FILE) -> bytes:
        """Return `size` bytes of a regular file from the offset `start`, or fewer if the file ends before that."""
        return await off_loop(lambda: self._read(self._resolve(path), start, size))

    async def write(self, path: str, data: bytes) -> None:
        """Replace a file atomically and keep its mode, or create it and the folders above it."""

        def work(stop: threading.Event) -> None:
            resolved = self._writable(path)
            with activity.writing(posixpath.join(self.root, resolved)):
                self._write(path, resolved, data, stop)

        await stoppable(work)

    async def delete(self, path: str) -> None:
        """Delete a regular file."""

        def work() -> None:
            resolved = self._writable(path)
            with activity.writing(posixpath.join(self.root, resolved)), self._open(resolved) as (folder, name):
                require_file(_info(name, folder), path)
                folder.remove(name)

        await off_loop(work)

    async def _candidates(self, folder: str, glob: Glob, query: Query | None, *, ignored: bool) -> list[str]:
        def work(stop: threading.Event) -> list[str]:
            ripgrep = find_program("rg", self.mounts)
            found = finder.find(os.path.join(self.root, folder), glob, query, ripgrep, stop, ignored=ignored)
            hidden = self._hidden()
            return [path for path in found if not _is_hidden(join(folder, path), hidden)] if hidden else found

        return await stoppable(work)

    async def _read_some(self, paths: Sequence[str]) -> list[bytes]:
        def work() -> list[bytes]:
            contents: list[bytes] = []
            room = MAX_FILE
            for path in paths:
                try:
                    contents.append(self._read(path, 0, MAX_FILE))
                except SandboxError:
                    contents.append(b"")
                if (room := room - len(contents[-1])) < 0:
                    break
            return contents

        return await off_loop(work)

    def _relative(self, path: str) -> str:
        if sys.platform == "win32":
            path = from_windows(os.fspath(path), self.root, self._root_alias)
        return relative(path, self.root, self._root_alias)

    def _hidden(self) -> tuple[str, ...]:
        """Return the prefixes, relative to the root and case-folded, of the paths that hold Backstay's own files."""
        return tuple(path_under(path, self.root).casefold() + "/" for path in hidden_under(self.root))

    def _resolve(self, path: str) -> str:
        given = self._relative(path)
        if sys.platform == "win32":
            check_windows_names(given)
        try:
            real = real_path(os.path.join(self.root, given))
        except (OSError, RecursionError):  # A link changed meanwhile, or there is a very long chain of them.
            raise path_error("invalid_path", path) from None
        if not within(real, self.root) or _is_link_loop(real):
            raise path_error("invalid_path", path)
        resolved = path_under(real, self.root)
        if _is_hidden(resolved, self._hidden()):
            raise SandboxError("permission_denied", f"{path!r:.300} is one of Backstay's own files. Leave it alone.")
        return resolved

    def _writable(self, path: str) -> str:
        """Resolve a path, and raise a SandboxError if it may not be changed."""
        resolved = self._resolve(path)
        real = posixpath.join(self.root, resolved)
        names = parts(resolved.casefold()) + parts(self._relative(path).casefold())
        if SETTINGS in names or real == real_path(os.path.join(self.root, SETTINGS)):
            raise settings_refused()
        if not self._write_git and (".git" in names or within(real, real_path(f"{self.root}/.git"))):
            raise SandboxError("permission_denied", f"{path!r:.300} is part of .git, which is read-only here.")
        read_only = (str(mount.host) for mount in self.mounts if not mount.writable)
        if any(within(real, one) and within(one, self.root) for one in read_only):
            raise path_error("permission_denied", path)
        return resolved

    @contextmanager
    def _open(self, resolved: str, make: bool = False) -> Iterator[tuple[OpenFolder, str]]:
        """Yield the open folder that holds a path, and its name there. An OSError becomes a SandboxError."""
        *above, name = parts(resolved) or ["."]
        try:
            with descend(self.root, above, make=make) as folder:
                yield folder, name
        except OSError as error:
            if error.errno in _CODES:
                raise path_error(_CODES[error.errno], resolved) from None
            code = "invalid_path" if error.errno == errno.ENAMETOOLONG else "io_error"
            raise SandboxError(code, f"{resolved!r:.300}: {error.strerror}.") from None

    def _entries(self, path: str) -> list[FileInfo]:
        resolved = self._resolve(path)
        hidden = self._hidden()
        found = []
        with self._open(resolved) as (outer, name), OpenFolder(name, outer) as folder:
            for entry in folder.names(MAX_ENTRIES):
                if not _is_hidden(join(resolved, entry), hidden):
                    with suppress(FileNotFoundError):
                        found.append(_info(entry, folder))
        return found

    def _read(self, resolved: str, start: int, size: int) -> bytes:
        with self._open(resolved) as (folder, name):
            info = _info(name, folder)
            require_file(info, resolved)  # merely opening a pipe or a device has effects
            with folder.open(name) as file:
                file.seek(start)
                return file.read(min(size, max(info.size - start, 0)))

    def _write(self, path: str, resolved: str, data: bytes, stop: threading.Event) -> None:
        with self._open(resolved, make=True) as (folder, name):
            old = None
            with suppress(FileNotFoundError):
                old = folder.status(name)
                require_file(file_info(name, old.st_mode, 0, 0), path)
                if not (old.st_mode & 0o222 and folder.may_write(name)):
                    raise path_error("permission_denied", path)
            temporary = f".backstay-{secrets.token_hex(8)}.tmp"
            try:
                with folder.create(temporary, 0o600 if old else 0o666) as file:
                    file.write(data)
                    file.flush()
                    if old:
                        owner = (old.st_uid, old.st_gid)
                        folder.finish_file(temporary, file, old.st_mode & 0o7777, owner, replacing=name)
                    os.fsync(file.fileno())
                if not stop.is_set():
                    folder.replace(temporary, name)
                    folder.sync()
            finally:
                with suppress(FileNotFoundError):
                    folder.remove(temporary)


def _is_hidden(path: str, hidden: tuple[str, ...]) -> bool:
    """Return whether a path is one of the hidden ones or under one. Case is ignored, as some file systems ignore it."""
    return f"{path.casefold()}/".startswith(hidden)


def _is_link_loop(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return error.errno == errno.ELOOP
    return False


def _info(name: str, folder: OpenFolder) -> FileInfo:
    found = folder.status(name)
    return file_info(name, found.st_mode, found.st_size, found.st_mtime)
