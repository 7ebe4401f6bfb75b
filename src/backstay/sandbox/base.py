"""The interface that every sandbox backend implements."""

import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

from backstay.core.paths import Glob, join
from backstay.core.sandbox_base import SandboxBase
from backstay.sandbox.errors import SandboxError, path_error
from backstay.sandbox.paths import relative

MAX_FILE = 16 * 2**20  # to edit or write a file, or to search it as part of a folder
MAX_ENTRIES = 100_000
MAX_FOUND_BYTES = 64 * 2**20  # of file names, in one search
SEARCH_SECONDS = 30
Kind: TypeAlias = Literal["file", "folder", "link", "other"]
Limit: TypeAlias = Literal["timeout", "output", "processes", "memory"]
OnOutput: TypeAlias = Callable[[str], None]


@dataclass(frozen=True)
class FileInfo:
    """A file's metadata. `mode` holds the permission bits, and `modified` is in seconds since 1970."""

    name: str
    kind: Kind
    size: int
    mode: int
    modified: float


@dataclass(frozen=True)
class CommandResult:
    """How a command ended, and what it printed.

    `output` is stdout and stderr together, with the middle left out if it is long. `stopped` names the limit that ended
    the command, if one did, and `exit_code` is then None.
    """

    exit_code: int | None
    output: str
    stopped: Limit | None = None


@dataclass(frozen=True)
class Mount:
    """A folder of this machine, and the `path` at which the sandbox has it."""

    host: Path
    path: str
    writable: bool = True


@dataclass(frozen=True)
class Query:
    """What a search looks for in each line."""

    pattern: str
    regex: bool
    ignore_case: bool


class Sandbox(SandboxBase, ABC):
    """A tree of files under a root, and optionally a place to run commands. Tools ask for it as `Use[Sandbox]`.

    A path is relative to the root, or absolute and inside it. Every method follows symbolic links, refuses a path that
    ends up outside the root, and fails with a `SandboxError`. A cancelled call has no effect after it has returned.
    """

    root: str
    """The folder in which commands start, as they see it."""
    mounts: Sequence[Mount] = ()
    """The folders of this machine that the sandbox's paths lead to."""
    walled: bool = False
    """Whether commands are known to be isolated from the rest of this machine."""
    offline: bool = False
    """Whether commands are known to reach no network, so that a stopped command can have changed only files."""
    can_execute: bool = False
    """Whether the sandbox runs commands."""
    unenforced: Sequence[str] = ()
    """A sentence for each limit that this machine cannot enforce in full."""

    @abstractmethod
    async def resolve(self, path: str) -> str:
        """Return the path relative to the root, with links followed. It need not exist."""

    @abstractmethod
    async def stat(self, path: str) -> FileInfo:
        """Return the metadata of a file or a folder."""

    @abstractmethod
    async def entries(self, path: str = ".") -> list[FileInfo]:
        """Return up to 100,000 entries of a folder, in any order. Links among them are not followed."""

    @abstractmethod
    async def read(self, path: str, start: int = 0, size: int = MAX_FILE) -> bytes:
        """Return `size` bytes of a regular file from the offset `start`, or fewer if the file ends before that."""

    @abstractmethod
    async def write(self, path: str, data: bytes) -> None:
        """Replace a file atomically and keep its mode, or create it and the folders above it."""

    @abstractmethod
    async def delete(self, path: str) -> None:
        """Delete a regular file."""

    async def execute(self, command: str, *, timeout: float = 120, on_output: OnOutput | None = None) -> CommandResult:
        """Run a shell command in the root, and return how it ended. No process that it started outlives the call.

        `timeout` is in seconds. `on_output` is called with the output as it arrives.
        """
        raise SandboxError("permission_denied", "This sandbox runs no commands. Use the file tools.")

    def host_folders(self) -> Sequence[Path] | None:
        """Return the mounted paths of this machine, or None if there are none.

        :meta private:
        """
        return [mount.host for mount in self.mounts] or None

    def _relative(self, path: str) -> str:
        """Return the path relative to the root, going by its text alone."""
        return relative(path, self.root)

    def _shared_loopback(self) -> AbstractContextManager[object]:
        """Return a context in which commands can reach each other's ports. Entering it may block."""
        return nullcontext()

    # Searches call these two methods. They work for any backend, and the built-in ones have faster versions.

    async def _candidates(self, folder: str, glob: Glob, query: Query | None, *, ignored: bool) -> list[str]:
        """Return the regular files under a resolved folder, relative to it.

        Those that cannot match may be left out. Unless `ignored` is set, so may those that a `.gitignore` in it names.
        """
        found = []
        waiting = ["."]
        deadline = time.monotonic() + SEARCH_SECONDS
        while waiting:
            if time.monotonic() > deadline:
                raise search_too_big()
            here = waiting.pop()
            try:
                entries = await self.entries(join(folder, here))
            except SandboxError:
                continue
            for entry in entries:
                path = join(here, entry.name)
                if entry.kind == "file" and (query is None or entry.size <= MAX_FILE):
                    found.append(path)
                elif entry.kind == "folder" and entry.name not in glob.skipped and glob.may_match_under(path):
                    waiting.append(path)
        return found

    async def _read_some(self, paths: Sequence[str]) -> list[bytes]:
        """Return the contents of the first one or more of these files. One that cannot be read counts as empty."""
        try:
            return [await self.read(paths[0])]
        except SandboxError:
            return [b""]


def file_info(name: str, mode: int, size: int, modified: float) -> FileInfo:
    """Return a FileInfo for the values of a `stat` call, whose `mode` also holds the file's type."""
    kinds: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    return FileInfo(name, kinds.get(stat.S_IFMT(mode), "other"), size, stat.S_IMODE(mode), modified)


def require_file(info: FileInfo, path: str) -> None:
    """Raise a SandboxError unless this is a regular file."""
    if info.kind != "file":
        raise path_error("is_directory" if info.kind == "folder" else "not_a_file", path)


def search_too_big() -> SandboxError:
    return SandboxError("too_large", "There are too many files to search. Name a folder or a narrower glob.")
