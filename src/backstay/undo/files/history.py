"""The one object through which a runtime records changes to files and takes them back."""

import dataclasses
import functools
import typing
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backstay.core.caller import RunInfo
from backstay.core.change import Change
from backstay.core.sandbox_base import SandboxBase
from backstay.core.tool import Tool
from backstay.journal import clock
from backstay.loop.protocols import RecoveryResult, WrappedCall
from backstay.undo.files.settings import Undo
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest

if TYPE_CHECKING:
    from backstay.undo.files.contents import ContentStore


class FileHistory:
    """A `Wrapper`, and the `Reverser` of the kind "file". `folder` holds the contents, and is made on first use."""

    def __init__(self, folder: Path, settings: Undo) -> None:
        self._folder, self._settings = folder.absolute(), settings

    @functools.cached_property
    def _vault(self) -> "ContentStore":
        from backstay.undo.files.contents import ContentStore

        return ContentStore(self._folder)

    def with_snapshots(self) -> "FileHistory":
        """Return a history with the same contents that takes snapshots, whatever the runtime's settings say."""
        return FileHistory(self._folder, dataclasses.replace(self._settings, files=True, snapshots=True))

    def covers(self, tool: Tool) -> bool:
        return self._settings.files and tool.effect != "read" and any(map(is_sandbox, tool.function.needs.values()))

    def around(self, scene: WrappedCall) -> AbstractAsyncContextManager[object]:
        from backstay.undo.files.recorder import Recording

        return Recording(self._vault, self._settings, scene).around()

    async def recover(self, scene: WrappedCall, memo: Any) -> RecoveryResult:
        from backstay.undo.files.recorder import Recording

        return (
            RecoveryResult(False) if memo is None else await Recording(self._vault, self._settings, scene).recover(memo)
        )

    async def begin(self, run: RunInfo, tools: Sequence[Tool], provide: Callable[[Hashable], Awaitable[Any]]) -> Any:
        if not self._settings.snapshots or (key := next(_sandbox_keys(tools), None)) is None:
            return None
        from backstay.undo.files.recorder import snapshot

        return await snapshot(self._vault, self._settings, run, await provide(key))

    def hold(self, changes: Sequence[Change]) -> AbstractAsyncContextManager[object]:
        from backstay.undo.files.reverser import hold

        return hold(self._vault, changes)

    async def plan(self, wanted: Sequence[ReversalRequest], *, diffs: bool) -> list[Reversal | Obstacle]:
        from backstay.undo.files.reverser import plan

        return await plan(self._vault, wanted, diffs)

    async def apply(self, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
        from backstay.undo.files.reverser import apply

        return await apply(self._vault, key, origin, changes)

    async def diffs(self, changes: Sequence[Change]) -> list[str]:
        """What each change did, for a person. No place is looked at."""
        from backstay.undo.files.reverser import diffs

        return await diffs(self._vault, changes)

    async def contents(self, digest: str) -> bytes:
        """A file's bytes by their hash. Raises `Missing` if they are no longer kept."""
        return await self._vault.use(lambda contents: contents.get(digest))

    async def checkout(self, memo: Any, folder: Path) -> list[str]:
        """Write the snapshot that `begin` took into a new or empty folder. Returns what is left out, with why."""
        from backstay.undo.files.recorder import checkout

        return await checkout(self._vault, memo, folder)

    async def forget(self, threads: Sequence[str]) -> None:
        """Delete the contents that only these threads needed."""
        if self._folder.is_dir():
            await self._vault.release("thread = ?", threads, always_sweep=False)

    async def gc(self) -> int:
        """Delete the contents that nothing within the retention needs. Returns the bytes freed."""
        days = self._settings.keep_days
        ends = [] if days is None else [clock.now() - days * 86400]
        return await self._vault.release("at <= ?", ends, always_sweep=True) if self._folder.is_dir() else 0


def is_sandbox(key: Hashable) -> bool:
    """Return whether the key of a resource names a sandbox."""
    kind = typing.get_args(key)[0] if typing.get_origin(key) is typing.Annotated else key
    return isinstance(kind, type) and issubclass(kind, SandboxBase)


def _sandbox_keys(tools: Sequence[Tool]) -> Iterator[Hashable]:
    yield from (key for tool in tools for key in tool.function.needs.values() if is_sandbox(key))
    for tool in tools:
        if tool.subagent:
            yield from _sandbox_keys(tool.subagent.tools)
