"""The one object through which a runtime records changes to files and takes them back."""

import dataclasses
import functools
import math
import time
import typing
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backstay.core.caller import RunInfo
from backstay.core.change import Change
from backstay.core.sandbox_base import SandboxBase
from backstay.core.tool import Tool
from backstay.journal import clock, contents_file, location, runs
from backstay.journal.store import Connection, Store
from backstay.journal.threads import heads
from backstay.loop.protocols import RecoveryResult, WrappedCall
from backstay.undo.files.settings import Undo
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest

if TYPE_CHECKING:
    from backstay.journal.postgres import PostgresStore
    from backstay.undo.files.contents import ContentStore

_TIDY_EVERY = 600


class FileHistory:
    """The loop's `Wrapper` around calls that write files, and the `Reverser` of the kind "file".

    The methods import what they need late, so that a runtime without a sandbox never loads it.
    """

    def __init__(self, store: Store, settings: Undo) -> None:
        self._store = store
        self._settings = settings
        self._tidied_at = -math.inf

    @functools.cached_property
    def _content_store(self) -> "ContentStore":
        if self._is_shared:
            from backstay.undo.files.shared_contents import SharedContentStore

            return SharedContentStore(typing.cast("PostgresStore", self._store))
        from backstay.undo.files.contents import ContentStore

        return ContentStore(self._store.files)

    @property
    def _is_shared(self) -> bool:
        return location.is_url(self._store.name)

    def with_snapshots(self) -> "FileHistory":
        """Return a history with the same contents that takes snapshots, whatever the runtime's settings say."""
        return FileHistory(self._store, dataclasses.replace(self._settings, files=True, snapshots=True))

    def covers(self, tool: Tool) -> bool:
        """Return whether calls of this tool are recorded: those that may write to a sandbox."""
        return self._settings.files and tool.effect != "read" and any(map(is_sandbox, tool.function.needs.values()))

    def around(self, call: WrappedCall) -> AbstractAsyncContextManager[object]:
        """Return a context that records what the call changes while it is open."""
        from backstay.undo.files.recorder import Recording

        return Recording(self._content_store, self._settings, call).around()

    async def recover(self, call: WrappedCall, memo: Any) -> RecoveryResult:
        """Record what a call changed before its process died, and return whether it happened."""
        from backstay.undo.files.recorder import Recording

        if memo is None:  # The memo is saved before the tool starts, so the tool never ran.
            return RecoveryResult(False)
        return await Recording(self._content_store, self._settings, call).recover(memo)

    async def begin(self, run: RunInfo, tools: Sequence[Tool], provide: Callable[[Hashable], Awaitable[Any]]) -> Any:
        """Take a run's starting snapshot and return it. Return None if snapshots are off or it has no sandbox."""
        if not self._settings.snapshots or (key := next(_sandbox_keys(tools), None)) is None:
            return None
        from backstay.undo.files.recorder import snapshot

        return await snapshot(self._content_store, self._settings, run, await provide(key))

    def hold(self, changes: Sequence[Change]) -> AbstractAsyncContextManager[object]:
        from backstay.undo.files.reverser import hold

        return hold(self._content_store, changes)

    async def plan(self, wanted: Sequence[ReversalRequest], *, diffs: bool) -> list[Reversal | Obstacle]:
        from backstay.undo.files.reverser import plan

        return await plan(self._content_store, wanted, diffs)

    async def apply(self, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
        from backstay.undo.files.reverser import apply

        return await apply(self._content_store, key, origin, changes)

    async def diffs(self, changes: Sequence[Change]) -> list[str]:
        """Return a diff of each change, for a person. Only the stored contents are read."""
        from backstay.undo.files.reverser import diffs

        return await diffs(self._content_store, changes)

    async def contents(self, digest: str) -> bytes:
        """Return a file's bytes by their hash. Raise `ContentsMissing` if they are no longer kept."""
        return await self._content_store.use(lambda contents: contents.get(digest))

    async def checkout(self, memo: Any, folder: Path) -> list[str]:
        """Write the snapshot that `begin` took into a new or empty folder. Return what is left out, and why."""
        from backstay.undo.files.recorder import checkout

        return await checkout(self._content_store, memo, folder)

    async def forget(self, threads: Sequence[str]) -> None:
        """Delete the contents that only these deleted threads needed, though their ids may be in use again.

        A pin is named after its run, and a run's id is never used twice. So once a pin that has been listed is found to
        have no run, nothing can come to need it.
        """
        if not (self._is_shared or self._store.files.is_dir()):
            return
        if calls := await self._content_store.calls_of(threads):
            unneeded = await self._store.read(lambda db: _without_runs(db, calls))
            await self._content_store.release(unneeded, always_sweep=False)

    async def gc(self) -> int:
        """Delete the contents that nothing within the retention period needs. Return the bytes freed."""
        if not (self._is_shared or self._store.files.is_dir()):
            return 0
        days = self._settings.keep_days
        cutoff = None if days is None else clock.now() - days * 86400
        return await self._content_store.release(before=cutoff, always_sweep=True)

    async def tidy(self, spawn: Callable[[Coroutine[Any, Any, None]], object]) -> None:
        """On a shared store, now and then start a task that brings this machine's folder up to date with it."""
        if time.monotonic() - self._tidied_at >= _TIDY_EVERY:
            self._tidied_at = time.monotonic()
            if self._is_shared and (self._store.files / contents_file.NAME).exists():
                spawn(self._content_store.tidy())


def _without_runs(db: Connection, calls: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the threads and names of those pins that belong to no run of a thread that exists."""
    existing = heads(db, {thread for thread, _ in calls})

    def has_run(name: str) -> bool:  # The name is a run's id, which may have spaces, and then perhaps a call's.
        words = name.split(" ")
        return any(runs.status(db, " ".join(words[:count])) for count in range(1, len(words) + 1))

    return [(thread, name) for thread, name in calls if not (thread in existing and has_run(name))]


def is_sandbox(key: Hashable) -> bool:
    """Return whether the key of a resource names a sandbox."""
    kind = typing.get_args(key)[0] if typing.get_origin(key) is typing.Annotated else key
    return isinstance(kind, type) and issubclass(kind, SandboxBase)


def _sandbox_keys(tools: Sequence[Tool]) -> Iterator[Hashable]:
    yield from (key for tool in tools for key in tool.function.needs.values() if is_sandbox(key))
    for tool in tools:
        if tool.subagent:
            yield from _sandbox_keys(tool.subagent.tools)
