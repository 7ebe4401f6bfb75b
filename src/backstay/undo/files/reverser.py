"""Planning the way back from changes to files, and taking it."""

import asyncio
import collections
import dataclasses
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
from backstay.undo.files.locks import locked, over
from backstay.undo.files.merge import Unmergeable, merged
from backstay.undo.files.nodes import (
    Node,
    Place,
    change_of,
    content_hash,
    is_folder,
    parent,
    parts_of,
    same,
    some,
    unescaped,
)
from backstay.undo.files.places import LocalFiles, PlaceChanged, RemoteFiles
from backstay.undo.files.settings import LARGEST_FILE
from backstay.undo.reverser import Obstacle, Origin, Reversal, ReversalRequest, unattributed

_CHANGED = Obstacle("It was changed while the undo was under way. Undo again.")
_Sandboxes: TypeAlias = dict[str, Sandbox | str]


class _Refusal(Exception):
    def __init__(self, reason: str, *, forceable: bool = False) -> None:
        self.obstacle = Obstacle(reason, forceable)


@asynccontextmanager
async def hold(vault: ContentStore, changes: Sequence[Change]) -> AsyncIterator[None]:
    roots = {change.where["root"] for change in changes if change.where.get("sandbox") is None}
    async with locked(over(map(unescaped, roots))), vault.held():
        yield


async def plan(vault: ContentStore, wanted: Sequence[ReversalRequest], diffs: bool) -> list[Reversal | Obstacle]:
    sandboxes, loop = await _sandboxes([(one.origin, one.change) for one in wanted]), asyncio.get_running_loop()

    def work(contents: Contents) -> list[Reversal | Obstacle]:
        planner = _Planner(contents, _Reach(contents, sandboxes, loop), diffs)
        answers = [planner.answer(one) for one in wanted]
        for thread in {one.origin.context.thread for one in wanted}:
            contents.settle(thread, "")
        return answers

    try:
        return await vault.use(work)
    except StoreError as error:
        return [_obstacle(error)] * len(wanted)


async def apply(vault: ContentStore, key: str, origin: Origin, changes: Sequence[Change]) -> list[Obstacle | None]:
    sandboxes, loop = await _sandboxes([(origin, change) for change in changes]), asyncio.get_running_loop()

    def work(contents: Contents) -> list[Obstacle | None]:
        reach, steps = _Reach(contents, sandboxes, loop), [parts_of(change) for change in changes]
        ahead = collections.defaultdict[Place, list[Node | None]](list)
        for place, _, new in steps:
            ahead[place].append(new)
        outcomes: list[Obstacle | None] = []
        for place, old, new in steps:
            del ahead[place][0]
            try:
                files, path = reach.files(place, origin), unescaped(place.path)
                if not any(same(files.look(path), later) for later in ahead[place]):  # else it got past this before
                    files.put(path, old, new, key)
                outcomes.append(None)
            except (_Refusal, PlaceChanged, OSError, SandboxError, StoreError) as error:
                outcomes.append(_obstacle(error))
        for disk in reach.disks.values():
            disk.sync()
        return outcomes

    try:
        return await vault.use(work)
    except StoreError as error:
        return [_obstacle(error)] * len(changes)


async def diffs(vault: ContentStore, changes: Sequence[Change]) -> list[str]:
    def work(contents: Contents) -> list[str]:
        made, found = Descriptions(contents), []
        for change in changes:
            try:
                found.append(made.diff(change.target, *parts_of(change)[1:]))
            except ContentsMissing as error:
                found.append(f"[{error}]")
        return found

    return await vault.use(work)


async def _sandboxes(changes: Sequence[tuple[Origin, Change]]) -> _Sandboxes:
    """For each action that needs its sandbox: that, or why it cannot be had."""
    found: _Sandboxes = {}
    for origin, change in changes:
        if change.where.get("sandbox") is not None and origin.action not in found:
            try:
                found[origin.action] = await origin.provide(Sandbox)
            except Exception as error:  # the host's provider may raise anything
                found[origin.action] = redact(str(error))
    return found


def _obstacle(error: Exception) -> Obstacle:
    if isinstance(error, _Refusal):
        return error.obstacle
    if isinstance(error, PlaceChanged) or (isinstance(error, OSError) and error.errno == errno.ENOTEMPTY):
        return _CHANGED
    if isinstance(error, OSError):
        return Obstacle(f"It cannot be read or changed: {error.strerror}.", forceable=False)
    return Obstacle(str(error), forceable=False)


class _Reach:
    """Leads to places. No size cap applies here but the largest, so that whatever is overwritten is kept."""

    def __init__(self, contents: Contents, sandboxes: _Sandboxes, loop: asyncio.AbstractEventLoop) -> None:
        self._contents, self._sandboxes, self._loop = contents, sandboxes, loop
        self.disks: dict[str, LocalFiles] = {}

    def files(self, place: Place, origin: Origin) -> LocalFiles | RemoteFiles:
        root = unescaped(place.root)
        if place.sandbox is not None:
            if isinstance(sandbox := self._sandboxes[origin.action], str):
                raise _Refusal(f"Its sandbox is not at hand ({sandbox}). Undo from a runtime that provides it.")
            if (sandbox.root, getattr(sandbox, "name", "")) != (root, place.sandbox):
                raise _Refusal(f"It is in another sandbox than the one provided now, under {shown(root)}.")
            return RemoteFiles(sandbox, self._loop, self._contents, LARGEST_FILE)
        if root not in self.disks:
            if not (disk := LocalFiles(root, self._contents, LARGEST_FILE)).is_there():
                raise _Refusal(f"The folder {shown(root)} is gone, or is a link now. Put it back, or make it anew.")
            disk.close_folders()
            self.disks[root] = disk
        return self.disks[root]


class _Planner:
    def __init__(self, contents: Contents, reach: _Reach, diffs: bool) -> None:
        self._contents, self._reach = contents, reach
        self._descriptions, self._shows_diffs = Descriptions(contents), diffs
        self._lost: dict[str, list[str]] = {}
        # What the answers so far would leave: by sandbox and folder, then by name. Roots may be nested.
        self._planned = collections.defaultdict[tuple[str | None, str], dict[str, Node | None]](dict)
        self._removed: dict[str, str] = {}

    def answer(self, wanted: ReversalRequest) -> Reversal | Obstacle:
        try:
            return self._answer(wanted)
        except (_Refusal, ContentsMissing) as error:
            return self._described(wanted, _obstacle(error))
        except (OSError, SandboxError) as error:
            return _obstacle(error)

    def _described(self, wanted: ReversalRequest, obstacle: Obstacle) -> Obstacle:
        """Return the obstacle with what is at its place, and what forcing would put there, if those can be read."""
        place, before, after = parts_of(wanted.change)
        try:
            now = self._now(self._reach.files(place, wanted.origin), place, unescaped(place.path))
            goal = self._goal(before, after, now, forced=True)
            diff = self._descriptions.diff(wanted.change.target, now, goal)
            here, then = self._descriptions.side(now, diff, "-"), self._descriptions.side(goal, diff, "+")
        except (_Refusal, OSError, SandboxError, ContentsMissing):
            return obstacle
        return dataclasses.replace(obstacle, now=here, would_be=then, diff=diff)

    def _answer(self, wanted: ReversalRequest) -> Reversal:
        place, before, after = parts_of(wanted.change)
        files, path = self._reach.files(place, wanted.origin), unescaped(place.path)
        if same(now := self._now(files, place, path), before):
            return Reversal(None)
        if digest := content_hash(before):
            self._contents.get(digest)
        if now and now.unkept:
            raise _Refusal(f"What is there now {now.unkept}, so it could not be kept. Move it away, then force this.")
        if wanted.change.doubt and not wanted.forced:
            raise _Refusal(unattributed(wanted.change), forceable=True)
        if same(goal := self._goal(before, after, now, forced=wanted.forced), now):
            return Reversal(None)
        if not wanted.forced and (names := ", ".join(some(self._lost_sources(wanted.change)))):
            reason = f"It may be the only copy of what was in {names}, which undo cannot put back."
            raise _Refusal(reason, forceable=True)
        if is_folder(now) and not is_folder(goal) and (inside := self._inside(files, place, path)):
            names = ", ".join(some([shown(name) for name in inside]))
            if goal is None and is_folder(after):
                return Reversal(None, f"The folder stays, as it holds {names}.")
            raise _Refusal(f"It is a folder that holds {names}. Move that away first.")
        if isinstance(files, LocalFiles):
            if not (files.may_change(path) or (is_folder(now) and is_folder(goal))):
                raise _Refusal("Its folder is not ours to change. Undo as a user who may.")
            if now is None:
                self._make_room(files, place, parent(path), wanted.forced)
        self._leave(place, path, goal)
        self._contents.pin(wanted.origin.context.thread, "", [now, goal])
        change = change_of(wanted.change.target, place, now, goal)
        return Reversal(change, self._descriptions.diff(change.target, now, goal) if self._shows_diffs else "")

    def _lost_sources(self, change: Change) -> list[str]:
        if change.sources not in self._lost:
            gone = filter(sources.is_gone, sources.load(self._contents, change.sources))
            self._lost[change.sources] = list(dict.fromkeys(source.name for source in gone))
        return self._lost[change.sources]

    def _goal(self, before: Node | None, after: Node | None, now: Node | None, *, forced: bool) -> Node | None:
        """What was there before, with what others have done since. A mode and contents are merged apart."""
        if same(now, after):
            return before
        if after and after.unkept and not forced:
            raise _Refusal(f"What the call left there {after.unkept}, so later changes would not show.", forceable=True)
        if not (before and after and now and before.kind == after.kind == now.kind != "link"):
            if forced:
                return before
            did = "deleted" if now is None else "made again" if after is None else "changed"
            raise _Refusal(f"It has been {did} since.", forceable=True)
        if len({before.mode, after.mode, now.mode}) == 3 and not forced:
            raise _Refusal("Its mode has been changed since.", forceable=True)
        digest = now.hash if before.hash == after.hash else before.hash
        if len({before.hash, after.hash, now.hash}) == 3:
            try:
                base, ours, theirs = (self._contents.get(node.hash) for node in (after, before, now))
                digest = self._contents.put(merged(base, ours, theirs, force=forced))
            except Unmergeable as error:
                if not forced:
                    raise _Refusal(f"It has been changed since, and {error}.", forceable=True) from None
        return msgspec.structs.replace(now, mode=now.mode if before.mode == after.mode else before.mode, hash=digest)

    def _make_room(self, files: LocalFiles, place: Place, folder: str, forced: bool) -> None:
        if is_folder(now := self._now(files, place, folder)):
            return
        if now:
            raise _Refusal(f"{shown(folder)} is no longer a folder. Move it away first.")
        if not forced:
            raise _Refusal(f"Its folder, {shown(folder)}, has been deleted since.", forceable=True)
        self._make_room(files, place, parent(folder), forced)
        self._leave(place, folder, Node("folder", 0o755))

    def _now(self, files: LocalFiles | RemoteFiles, place: Place, path: str) -> Node | None:
        folder, name = posixpath.split(whole := _whole(place, path))
        if name in (planned := self._planned[place.sandbox, folder]):
            return planned[name]
        # Where case is ignored, the old name of a file that was renamed from `a` to `A` still leads to it.
        if isinstance(files, LocalFiles) and (twin := self._removed.get(whole.casefold())):
            with suppress(OSError):
                if os.path.samestat(found := os.lstat(whole), os.lstat(twin)) and (
                    found.st_nlink == 1 or os.path.isdir(whole)
                ):
                    return None
        return files.look(path)

    def _leave(self, place: Place, path: str, node: Node | None) -> None:
        folder, name = posixpath.split(whole := _whole(place, path))
        self._planned[place.sandbox, folder][name] = node
        if node is None:
            self._removed[whole.casefold()] = whole

    def _inside(self, files: LocalFiles | RemoteFiles, place: Place, path: str) -> list[str]:
        if isinstance(files, RemoteFiles):
            raise _Refusal("It is a folder now. Move it away first.")
        planned = self._planned[place.sandbox, _whole(place, path)]
        return sorted(name for name in {*files.names(path), *planned} if planned.get(name, True))


def _whole(place: Place, path: str) -> str:
    return posixpath.normpath(posixpath.join(unescaped(place.root), path))
