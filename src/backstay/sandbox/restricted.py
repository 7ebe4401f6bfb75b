"""A sandbox that limits another to a list of paths."""

from collections.abc import Sequence
from pathlib import Path

from backstay.core.errors import DefinitionError
from backstay.core.paths import Glob, join
from backstay.sandbox.base import MAX_FILE, FileInfo, Query, Sandbox
from backstay.sandbox.blocking_work import off_loop
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.options import Paths, paths_of
from backstay.sandbox.paths import parse_glob


class RestrictedSandbox(Sandbox):
    """Made by `view`. Paths are checked after they are resolved, so a link gives no more access than its target."""

    def __init__(self, backend: Sandbox, read: list[str], write: list[str]) -> None:
        self.root = backend.root
        self.mounts = backend.mounts
        self.walled = backend.walled
        self._backend = backend
        self._readable = _with_contents(read + write)
        self._writable = _with_contents(write)
        self._allowed = f"You may read {read + write} and write {write}."

    def host_folders(self) -> Sequence[Path] | None:
        """Return the backend's, since a view is tied to the same machine."""
        return self._backend.host_folders()

    async def resolve(self, path: str) -> str:
        resolved = await self._backend.resolve(path)
        if not self._is_visible(resolved, is_folder=True):
            raise self._denied(path)
        return resolved

    async def stat(self, path: str) -> FileInfo:
        resolved = await self.resolve(path)
        info = await self._backend.stat(resolved)
        if not self._is_visible(resolved, info.kind == "folder"):
            raise self._denied(path)
        return info

    async def entries(self, path: str = ".") -> list[FileInfo]:
        folder = await self.resolve(path)
        entries = await self._backend.entries(folder)
        return await off_loop(
            lambda: [e for e in entries if self._is_visible(join(folder, e.name), e.kind == "folder")]
        )

    async def read(self, path: str, start: int = 0, size: int = MAX_FILE) -> bytes:
        return await self._backend.read(await self._resolve_allowed(path, self._readable), start, size)

    async def write(self, path: str, data: bytes) -> None:
        await self._backend.write(await self._resolve_allowed(path, self._writable), data)

    async def delete(self, path: str) -> None:
        await self._backend.delete(await self._resolve_allowed(path, self._writable))

    def _relative(self, path: str) -> str:
        return self._backend._relative(path)

    async def _candidates(self, folder: str, glob: Glob, query: Query | None, *, ignored: bool) -> list[str]:
        found = await self._backend._candidates(folder, glob, query, ignored=ignored)
        return await off_loop(lambda: [path for path in found if self._readable.matches(join(folder, path))])

    async def _read_some(self, paths: Sequence[str]) -> list[bytes]:
        return await self._backend._read_some(paths)

    async def _resolve_allowed(self, path: str, allowed: Glob) -> str:
        resolved = await self._backend.resolve(path)
        if not allowed.matches(resolved):
            raise self._denied(path)
        return resolved

    def _is_visible(self, path: str, is_folder: bool) -> bool:
        return path == "." or self._readable.matches(path) or (is_folder and self._readable.may_match_under(path))

    def _denied(self, path: str) -> SandboxError:
        return SandboxError("permission_denied", f"{path!r:.300} is not open to that. {self._allowed}")


def view(backend: Sandbox, *, read: Paths = None, write: Paths = None) -> Sandbox:
    """Return the backend limited to some files, folders or glob patterns, relative to its root. It runs no commands.

    What may be written may be read. By default everything may be read and nothing written.
    """
    if not isinstance(backend, Sandbox):
        raise DefinitionError(f"view takes a backend, as in view(local(root)), not {backend!r:.80}.")
    readable, writable = paths_of("read", "." if read is None else read), paths_of("write", write)
    if any(path.startswith("!") for path in readable + writable):
        raise DefinitionError("view: a pattern cannot leave paths out with !. List those that are allowed.")
    try:
        return RestrictedSandbox(backend, [*map(backend._relative, readable)], [*map(backend._relative, writable)])
    except SandboxError as error:
        raise DefinitionError(f"view: {error.detail}") from None


def _with_contents(patterns: list[str]) -> Glob:
    return parse_glob(*patterns, *(f"{pattern}/**" for pattern in patterns))
