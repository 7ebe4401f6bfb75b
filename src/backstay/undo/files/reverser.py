"""Plans how to reverse changes to files, and applies those plans. `FileHistory` is its `Reverser`."""

import asyncio
import collections
import errno
import os
import posixpath
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

import msgspec

from backstay.core.change import Change
from backstay.core.errors import StoreError
from backstay.core.redact import redact
from backstay.sandbox.base import Sandbox
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.paths import shown
from backstay.undo.files import sources
from backstay.undo.files.contents import Contents, ContentsMissing, ContentStore
from backstay.undo.files.descriptions import Descriptions
from backstay.undo.files.locks import locked, locks_for
from backstay.undo.files.merge import Unmergeable, merged
from backstay.undo.files.nodes import (
    Node,
    Place,
    abridged,
    change_of,
    content_hash,
    is_folder,
    parent,
    parts_of,
    same,
    unescaped,
)
from backstay.undo.files.places import LocalFiles, PlaceChanged, RemoteFiles
from backstay.undo.files.settings import LARGEST_FILE
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest, unattributed

_CHANGED = Obstacle("It was changed while the undo was under way. Undo again.")
_Sandboxes: TypeAlias = dict[str, Sandbox | str]


class _CannotReverse(Exception):
    """Carries an obstacle out of the checks of one change."""

    def __init__(self, reason: str, *, forceable: bool = False) -> None:
        self.obstacle = Obstacle(reason, forceable)


@asynccontextmanager
async def hold(content_store: ContentStore, changes: Sequence[Change]) -> AsyncIterator[None]:
    roots = {change.where["root"] for change in changes if change.where.get("sandbox") is None}
    async with locked(locks_for(map(unescaped, roots))), content_store.held():
        yield


def _pin_of(origin: Origin) -> tuple[str, str]:
    """Return the thread and the name under which an undo keeps contents."""
    return origin.context.thread, f"{origin.context.run_id} undo"


async def plan(
    content_store: ContentStore, wanted: Sequence[ReversalRequest], diffs: bool
) -> list[Reversal | Obstacle]:
    sandboxes = await _provide_sandboxes([(one.origin, one.change) for one in wanted])
    loop = asyncio.get_running_loop()

    def work(contents: Contents) -> list[Reversal | Obstacle]:
        planner = _Planner(contents, _FileSystems(contents, sandboxes, loop), diffs)
        answers = [planner.answer(one) for one in wanted]
        for thread, name in {_pin_of(one.origin) for one in wanted}:
            contents.start_retention(thread, name)
        return answers

    try:
        return await content_store.use(work)
    except StoreError as error:
        return [_obstacle(error)] * len(wanted)


async def apply(
    content_store: ContentStore, key: str, origin: Origin, changes: Sequence[Change]
) -> list[Obstacle | None]:
    """Make the planned changes, and return for each what kept it from being made, or None."""
    sandboxes = await _provide_sandboxes([(origin, change) for change in changes])
    loop = asyncio.get_running_loop()

    def work(contents: Contents) -> list[Obstacle | None]:
        file_systems = _FileSystems(contents, sandboxes, loop)
        steps = [parts_of(change) for change in changes]
        later_nodes = collections.defaultdict[Place, list[Node | None]](list)
        for place, _, new in steps:
            later_nodes[place].append(new)
        outcomes: list[Obstacle | None] = []
        for place, old, new in steps:
            del later_nodes[place][0]
            try:
                files = file_systems.files(place, origin)
                path = unescaped(place.path)
                # If a later step's result is there, an earlier attempt has already got past this step.
                if not any(same(files.look(path), later) for later in later_nodes[place]):
                    files.put(path, old, new, key)
                outcomes.append(None)
            except (_CannotReverse, PlaceChanged, OSError, SandboxError, StoreError) as error:
                outcomes.append(_obstacle(error))
        for disk in file_systems.disks.values():
            disk.sync()
        return outcomes

    try:
        return await content_store.use(work)
    except StoreError as error:
        return [_obstacle(error)] * len(changes)


async def diffs(content_store: ContentStore, changes: Sequence[Change]) -> list[str]:
    def work(contents: Contents) -> list[str]:
        descriptions = Descriptions(contents)
        found = []
        for change in changes:
            try:
                _, before, after = parts_of(change)
                found.append(descriptions.diff(change.target, before, after))
            except ContentsMissing as error:
                found.append(f"[{error}]")
        return found

    return await content_store.use(work)


async def _provide_sandboxes(changes: Sequence[tuple[Origin, Change]]) -> _Sandboxes:
    """Return the sandbox of each action that needs one, or else the reason why it is not available."""
    found: _Sandboxes = {}
    for origin, change in changes:
        if change.where.get("sandbox") is not None and origin.action not in found:
            try:
                found[origin.action] = await origin.provide(Sandbox)
            except Exception as error:  # The host's provider may raise anything.
                found[origin.action] = redact(str(error))
    return found


def _obstacle(error: Exception) -> Obstacle:
    if isinstance(error, _CannotReverse):
        return error.obstacle
    if isinstance(error, PlaceChanged) or (isinstance(error, OSError) and error.errno == errno.ENOTEMPTY):
        return _CHANGED
    if isinstance(error, OSError):
        return Obstacle(f"It cannot be read or changed: {error.strerror}.", forceable=False)
    return Obstacle(str(error), forceable=False)


class _FileSystems:
    """Gives access to the files of each place.

    Only the largest size limit applies here, so that whatever an undo overwrites is kept.
    """

    def __init__(self, contents: Contents, sandboxes: _Sandboxes, loop: asyncio.AbstractEventLoop) -> None:
        self._contents = contents
        self._sandboxes = sandboxes
        self._loop = loop
        self.disks: dict[str, LocalFiles] = {}

    def files(self, place: Place, origin: Origin) -> LocalFiles | RemoteFiles:
        root = unescaped(place.root)
        if place.sandbox is not None:
            if isinstance(sandbox := self._sandboxes[origin.action], str):
                raise _CannotReverse(f"Its sandbox is not available ({sandbox}). Undo from a runtime that provides it.")
            if (sandbox.root, getattr(sandbox, "name", "")) != (root, place.sandbox):
                raise _CannotReverse(f"It is in another sandbox than the one provided now, under {shown(root)}.")
            return RemoteFiles(sandbox, self._loop, self._contents, LARGEST_FILE)
        if root not in self.disks:
            if not (disk := LocalFiles(root, self._contents, LARGEST_FILE)).exists():
                raise _CannotReverse(
                    f"The folder {shown(root)} is gone, or is a link now. Put it back, or make it anew."
                )
            disk.restore_folder_modes()
            self.disks[root] = disk
        return self.disks[root]


class _Planner:
    """Plans one reversal after another, each against the state that the earlier ones would leave."""

    def __init__(self, contents: Contents, file_systems: _FileSystems, diffs: bool) -> None:
        self._contents = contents
        self._file_systems = file_systems
        self._descriptions = Descriptions(contents)
        self._shows_diffs = diffs
        self._lost: dict[str, list[str]] = {}
        # What the answers so far would leave: by sandbox and folder, then by name. Roots may be nested.
        self._planned = collections.defaultdict[tuple[str | None, str], dict[str, Node | None]](dict)
        self._removed: dict[str, str] = {}

    def answer(self, wanted: ReversalRequest) -> Reversal | Obstacle:
        try:
            return self._answer(wanted)
        except (_CannotReverse, ContentsMissing) as error:
            return self._described(wanted, _obstacle(error))
        except (OSError, SandboxError) as error:
            return _obstacle(error)

    def _described(self, wanted: ReversalRequest, obstacle: Obstacle) -> Obstacle:
        """Return the obstacle with what is at its place, and what forcing would put there, if those can be read."""
        place, before, after = parts_of(wanted.change)
        try:
            now = self._current(self._file_systems.files(place, wanted.origin), place, unescaped(place.path))
            goal = self._goal(before, after, now, forced=True)
            diff = self._descriptions.diff(wanted.change.target, now, goal)
            here, then = self._descriptions.side(now, diff, "-"), self._descriptions.side(goal, diff, "+")
        except (_CannotReverse, OSError, SandboxError, ContentsMissing):
            return obstacle
        return msgspec.structs.replace(obstacle, now=here, would_be=then, diff=diff)

    def _answer(self, wanted: ReversalRequest) -> Reversal:
        place, before, after = parts_of(wanted.change)
        files = self._file_systems.files(place, wanted.origin)
        path = unescaped(place.path)
        now = self._current(files, place, path)
        if same(now, before):
            return Reversal(None)
        if digest := content_hash(before):
            self._contents.get(digest)  # This raises if the contents to restore are gone.
        if now and now.unkept:
            raise _CannotReverse(
                f"What is there now {now.unkept}, so it could not be kept. Move it away, then force this."
            )
        if wanted.change.doubt and not wanted.forced:
            raise _CannotReverse(unattributed(wanted.change), forceable=True)
        goal = self._goal(before, after, now, forced=wanted.forced)
        if same(goal, now):
            return Reversal(None)
        if not wanted.forced and (names := ", ".join(abridged(self._lost_sources(wanted.change)))):
            reason = f"It may be the only copy of what was in {names}, which undo cannot put back."
            raise _CannotReverse(reason, forceable=True)
        if is_folder(now) and not is_folder(goal) and (inside := self._entries_of(files, place, path)):
            names = ", ".join(abridged([shown(name) for name in inside]))
            if goal is None and is_folder(after):
                return Reversal(None, f"The folder stays, as it holds {names}.")
            raise _CannotReverse(f"It is a folder that holds {names}. Move that away first.")
        if isinstance(files, LocalFiles):
            if not (files.may_change(path) or (is_folder(now) and is_folder(goal))):
                raise _CannotReverse("Its folder is not ours to change. Undo as a user who may.")
            if now is None:
                self._plan_folders(files, place, parent(path), wanted.forced)
        self._plan_node(place, path, goal)
        self._contents.pin(*_pin_of(wanted.origin), [now, goal])
        change = change_of(wanted.change.target, place, now, goal)
        return Reversal(change, self._descriptions.diff(change.target, now, goal) if self._shows_diffs else "")

    def _lost_sources(self, change: Change) -> list[str]:
        if change.sources not in self._lost:
            gone = filter(sources.is_gone, sources.load_sources(self._contents, change.sources))
            self._lost[change.sources] = list(dict.fromkeys(source.name for source in gone))
        return self._lost[change.sources]

    def _goal(self, before: Node | None, after: Node | None, now: Node | None, *, forced: bool) -> Node | None:
        """Return the node to restore: `before`, with the changes that others have made since `after`.

        The mode and the contents are merged separately.
        """
        if same(now, after):
            return before
        if after and after.unkept and not forced:
            raise _CannotReverse(
                f"What the call left there {after.unkept}, so later changes would not show.", forceable=True
            )
        if not (before and after and now and before.kind == after.kind == now.kind != "link"):
            if forced:
                return before
            if now is None:
                verb = "deleted"
            elif after is None:
                verb = "made again"
            else:
                verb = "changed"
            raise _CannotReverse(f"It has been {verb} since.", forceable=True)
        if len({before.mode, after.mode, now.mode}) == 3 and not forced:
            raise _CannotReverse("Its mode has been changed since.", forceable=True)
        digest = now.hash if before.hash == after.hash else before.hash
        if len({before.hash, after.hash, now.hash}) == 3:
            try:
                base, ours, theirs = (self._contents.get(node.hash) for node in (after, before, now))
                digest = self._contents.put(merged(base, ours, theirs, force=forced))
            except Unmergeable as error:
                if not forced:
                    raise _CannotReverse(f"It has been changed since, and {error}.", forceable=True) from None
        return msgspec.structs.replace(now, mode=now.mode if before.mode == after.mode else before.mode, hash=digest)

    def _plan_folders(self, files: LocalFiles, place: Place, folder: str, forced: bool) -> None:
        """Plan to create this folder and those above it, if they are gone and the change is forced."""
        if is_folder(now := self._current(files, place, folder)):
            return
        if now:
            raise _CannotReverse(f"{shown(folder)} is no longer a folder. Move it away first.")
        if not forced:
            raise _CannotReverse(f"Its folder, {shown(folder)}, has been deleted since.", forceable=True)
        self._plan_folders(files, place, parent(folder), forced)
        self._plan_node(place, folder, Node("folder", 0o755))

    def _current(self, files: LocalFiles | RemoteFiles, place: Place, path: str) -> Node | None:
        """Return what would be at a path after the reversals that are planned so far."""
        absolute = _absolute(place, path)
        folder, name = posixpath.split(absolute)
        if name in (planned := self._planned[place.sandbox, folder]):
            return planned[name]
        # Where case is ignored, the old name of a file that was renamed from `a` to `A` still leads to it.
        if isinstance(files, LocalFiles) and (removed_name := self._removed.get(absolute.casefold())):
            with suppress(OSError):
                found = os.lstat(absolute)
                is_same_file = os.path.samestat(found, os.lstat(removed_name))
                if is_same_file and (found.st_nlink == 1 or os.path.isdir(absolute)):
                    return None
        return files.look(path)

    def _plan_node(self, place: Place, path: str, node: Node | None) -> None:
        absolute = _absolute(place, path)
        folder, name = posixpath.split(absolute)
        self._planned[place.sandbox, folder][name] = node
        if node is None:
            self._removed[absolute.casefold()] = absolute

    def _entries_of(self, files: LocalFiles | RemoteFiles, place: Place, path: str) -> list[str]:
        if isinstance(files, RemoteFiles):
            raise _CannotReverse("It is a folder now. Move it away first.")
        planned = self._planned[place.sandbox, _absolute(place, path)]
        return sorted(name for name in {*files.names(path), *planned} if planned.get(name, True))


def _absolute(place: Place, path: str) -> str:
    return posixpath.normpath(posixpath.join(unescaped(place.root), path))
