"""What a call did to a sandbox's files: how they were before it, and how they differ afterwards."""

import asyncio
import logging
import os
import posixpath
import re
import threading
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import msgspec

from backstay.core.caller import RunInfo
from backstay.core.change import Change
from backstay.core.errors import InvalidInput, NotFound, StoreError
from backstay.core.messages import Value, storable
from backstay.core.paths import parts, within
from backstay.core.tool import Happened
from backstay.journal.entries import ChangesRecorded
from backstay.loop.protocols import RecoveryResult, WrappedCall
from backstay.sandbox import edits
from backstay.sandbox.activity import SandboxActivity
from backstay.sandbox.base import Mount, Sandbox
from backstay.sandbox.blocking_work import to_the_end
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.paths import shown
from backstay.sandbox.tools import edit_file, execute, version_key, write_file
from backstay.sandbox.write_trace.log import SKIPPED
from backstay.undo.files import sources
from backstay.undo.files.attribution import CRASHED, Attribution
from backstay.undo.files.contents import Contents, ContentsMissing, ContentStore, hash_of
from backstay.undo.files.locks import locked, over
from backstay.undo.files.nodes import (
    Node,
    Place,
    change_of,
    content_hash,
    escaped,
    host_path,
    is_folder,
    parent,
    parts_of,
    same,
    some,
    unescaped,
)
from backstay.undo.files.places import SPECIAL, LocalFiles, RemoteFiles
from backstay.undo.files.scanner import GIT, Difference, Scan, differences, everything, renamed, write_out
from backstay.undo.files.settings import Undo

_DRAFT = re.compile(r"\.backstay-[0-9a-f]{16}\.tmp")
log = logging.getLogger("backstay")


class Watched(Value, frozen=True):
    """A place before a call. `seen_as` holds, escaped, the sandbox's paths for its own root and for the place's."""

    place: Place
    seen_as: tuple[str, str]
    before: Node | None = None


class Memo(Value, frozen=True):
    """Whole `trees`, or the `paths` of a file tool: the folders that it would make, and then its file.

    `since` is when the trees were first looked at, and `files_since` is that by the clock that files get their times
    from. `sources` is the hash of the places, not kept, that the call could draw on.
    """

    trees: tuple[Watched, ...] = ()
    paths: tuple[Watched, ...] = ()
    caveats: tuple[str, ...] = ()
    since: int = 0
    files_since: int = 0
    sources: str = ""


class Recording:
    """One call."""

    def __init__(self, vault: ContentStore, settings: Undo, scene: WrappedCall) -> None:
        self._vault, self._settings, self._scene = vault, settings, scene
        self._sandboxes = [value for value in scene.provided.values() if isinstance(value, Sandbox)]
        if scene.tool is execute:  # a view will refuse it
            self._sandboxes = [each for each in self._sandboxes if each.can_execute]
        if reach := getattr(scene.tool, "_reach", None):  # a tool that widens its sandbox says how far
            self._sandboxes = [reach(each, scene.arguments) for each in self._sandboxes]
        self._is_file_tool = scene.tool in (write_file, edit_file) and bool(self._sandboxes)
        self._pins = scene.run.root_thread, f"{scene.run.id} {scene.context.call_id}"
        self._loop = asyncio.get_running_loop()
        self._text = " ".join(map(str, scene.arguments.values()))
        self._scans: list[Scan] = []
        self._written_in: set[str] = set()

    @asynccontextmanager
    async def around(self) -> AsyncIterator[None]:
        async with self._locked(str(mount.host) for sandbox in self._sandboxes for mount in _folders(sandbox)):
            memo = await (self._before_path() if self._is_file_tool else self._before_trees())
            await self._scene.save(ChangesRecorded(self._scene.context.call_id, memo=msgspec.to_builtins(memo)))
            activity = self._activity(memo)
            try:
                with activity.recording() if memo.trees else nullcontext():
                    yield
            finally:
                await self._after(memo, activity, crashed=False)

    async def recover(self, stored: Any) -> RecoveryResult:
        memo = msgspec.convert(stored, Memo)
        places = [watched.place for watched in (*memo.trees, *memo.paths)]
        async with self._locked(unescaped(place.root) for place in places if place.sandbox is None):
            return await self._after(memo, self._activity(memo), crashed=True)

    def _activity(self, memo: Memo) -> SandboxActivity:
        log = os.path.join(self._vault.folder, f"writes-{hash_of(ascii((self._pins, memo.since)).encode())[:32]}")
        roots = [unescaped(watched.place.root) for watched in memo.trees]
        return SandboxActivity(log, roots, self._settings.bulky, memo.since)

    def _locked(self, roots: Iterable[str]) -> AbstractAsyncContextManager[None]:
        return locked(over(roots), lambda: self._scene.context.progress("[Waiting for another write in the folder]\n"))

    async def _before_path(self) -> Memo:
        sandbox = self._sandboxes[0]
        try:
            path = await sandbox.resolve(self._scene.arguments["path"])
        except SandboxError as error:
            if error.code in ("invalid_path", "permission_denied"):  # the tool will say the same
                return Memo()
            raise
        place, seen_as = _place(sandbox, path)

        def work(contents: Contents) -> Memo:
            files, path = self._files(contents, place), unescaped(place.path)
            found = [(path, files.look(path))]
            while found[0][1] is None and (path := parent(path)) != "." and files.look(path) is None:
                found.insert(0, (path, None))
            contents.pin(*self._pins, [found[-1][1]])
            places = ((msgspec.structs.replace(place, path=escaped(path)), node) for path, node in found)
            return Memo(paths=tuple(Watched(place, seen_as, node) for place, node in places))

        return await self._vault.use(work)

    async def _before_trees(self) -> Memo:
        roots: dict[str, tuple[str, str]] = {}
        caveats = []
        for sandbox in self._sandboxes:
            for mount in _folders(sandbox):
                roots.setdefault(str(mount.host), _seen_as(sandbox, mount))
            if not any(within(sandbox.root, mount.path) for mount in _mounts(sandbox)):
                caveats.append(
                    "The sandbox's root is not a folder of this machine, so what was done there is not kept."
                )
            files = (mount for mount in _mounts(sandbox) if mount.writable and not mount.host.is_dir())
            caveats += [_caveat(mount.path, "is mounted by itself") for mount in files]

        def is_reached(root: str, outer: str) -> bool:
            return root != outer and within(root, outer) and {*parts(root[len(outer) :])}.isdisjoint(bulky)

        bulky = self._settings.bulky
        tops = {root: name for root, name in roots.items() if not any(is_reached(root, outer) for outer in roots)}
        if not tops:
            return Memo(caveats=tuple(caveats))
        stop, since, files_since = threading.Event(), time.time_ns(), sources.file_clock()

        def work(contents: Contents) -> Memo:
            self._scans = [Scan(root, self._vault.folder, contents, self._settings, stop) for root in tops]
            trees = tuple(Watched(Place(escaped(scan.root)), tops[scan.root], scan.run()) for scan in self._scans)
            walled = all(sandbox.walled for sandbox in self._sandboxes)
            digest = sources.store(contents, sources.candidates(self._text, self._scans, bulky, walled=walled))
            contents.pin(*self._pins, [Node("file", hash=digest), *(watched.before for watched in trees)])
            return Memo(trees, caveats=tuple(caveats), since=since, files_since=files_since, sources=digest)

        return await to_the_end(self._vault.use(work), stop.set)

    async def _after(self, memo: Memo, activity: SandboxActivity, *, crashed: bool) -> RecoveryResult:
        changes: list[Change] = []
        caveats, finding = list(memo.caveats), RecoveryResult(False if self._is_file_tool else None)

        def work(contents: Contents) -> RecoveryResult:
            if crashed and memo.paths:
                self._tidy(contents, memo.paths)
            watching, lost = (*memo.trees, *memo.paths), list[sources.ContentSource]()
            marks = activity.read_log().marks if memo.trees else []
            self._written_in = {mark.removeprefix(SKIPPED) for mark in marks if mark.startswith(SKIPPED)}
            afters = [self._compare(contents, watched, changes, caveats, lost) for watched in watching]
            if memo.trees and changes:
                only_commands = self._scene.tool is execute or hasattr(self._scene.tool, "_reach")
                attribution = Attribution(activity, only_commands=only_commands, crashed=crashed)
                changes[:] = _attributed(changes, attribution)
                lost += [sources.file_source(path, activity.roots[0], 0) for path in attribution.deleted_saves()]
                changes[:] = self._with_sources(contents, memo, changes, lost)
            contents.pin(*self._pins, afters)
            contents.settle(*self._pins)
            return self._reconcile(contents, memo.paths[-1], afters[-1]) if crashed and memo.paths else RecoveryResult()

        try:
            if memo.trees or memo.paths:
                finding = await self._vault.use(work)
        except Exception as error:
            log.warning("What %s changed could not be recorded: %s", self._scene.tool.name, error)
            changes, finding = [], RecoveryResult()
            caveats.append(storable(f"What it changed could not be recorded. {error}"))
        if memo.trees:
            activity.delete_log()
        if crashed and finding.happened is None:
            if memo.paths:
                changes = [msgspec.structs.replace(change, doubt=CRASHED) for change in changes]
            names = ", ".join(some([change.target for change in changes]))
            note = f"These files differ from before the call, by its doing or another's: {names}." * bool(changes)
            finding = RecoveryResult(
                None, " ".join([note, *some(caveats)]).strip() or "No file differs from before the call."
            )
        self._scene.attached.append(ChangesRecorded(self._scene.context.call_id, tuple(changes), tuple(some(caveats))))
        return finding

    def _with_sources(
        self, contents: Contents, memo: Memo, changes: list[Change], lost: list[sources.ContentSource]
    ) -> list[Change]:
        """Return the changes, each with the sources of its contents if those are new to the trees."""
        drawn_on = sources.store(contents, [*lost, *sources.used(sources.load(contents, memo.sources), self._text)])
        sides = [parts_of(change) for change in changes]
        kept = {content_hash(old) for _, old, _ in sides} | {hash_of(b"")}
        inodes = {inode for scan in self._scans for inode in scan.inodes()}
        marked = []
        for change, (place, old, new) in zip(changes, sides, strict=True):
            digest = ""
            if new and new.kind == "file" and new.hash not in kept:
                can_tell = bool(self._scans) or old is None  # A crash has lost the first scan's inodes.
                if can_tell and sources.was_moved_in(host_path(place), memo.files_since, inodes, self._text):
                    digest = sources.store(contents, [sources.ELSEWHERE])
                digest = digest or drawn_on
            marked.append(msgspec.structs.replace(change, sources=digest))
        contents.pin(*self._pins, [Node("file", hash=digest) for digest in {each.sources for each in marked}])
        return marked

    def _compare(
        self,
        contents: Contents,
        watched: Watched,
        changes: list[Change],
        caveats: list[str],
        lost: list[sources.ContentSource],
    ) -> Node | None:
        """Add what differs at a place to the lists, and return what is there now. `lost` gets what was not kept."""
        place, found = watched.place, list[Difference]()
        if self._is_file_tool:
            after = self._files(contents, place).look(path := unescaped(place.path))
            found.append((path, watched.before, after))
        else:
            scan = Scan(unescaped(place.root), self._vault.folder, contents, self._settings, threading.Event())
            after = scan.run()
            found += differences(contents, ".", watched.before, after)
            for moved in renamed(unescaped(place.root), found):
                found = [one for one in found if not within(one[0], moved)]
                caveats.append(_caveat(_target(watched, moved), "is a bulky folder under a new name"))
            said = re.findall(r"[\w.@+-]+", self._text)
            differing = {path for path, _, _ in found}
            for path in (path for path in scan.vast if path not in differing):
                if posixpath.basename(path) in said or os.path.join(scan.root, path) in self._written_in:
                    caveats.append(_caveat(_target(watched, path), "is a bulky folder"))
        for path, old, new in found:
            if same(old, new):
                continue
            # A file that has become something unkept can still be put back, once that is out of the way.
            why = old.unkept if old and old.unkept else new.unkept if new and (not old or old.kind == new.kind) else ""
            if why := why or GIT * (".git" in parts(path)):
                caveats.append(_caveat(_target(watched, path), why))
                if old and old.unkept not in ("", SPECIAL) and posixpath.basename(path) not in sources.CACHES:
                    size = int(old.hash.split()[1]) if old.kind == "other" and old.hash else 0
                    whole = os.path.join(unescaped(place.root), path)
                    source = sources.ContentSource(shown(_target(watched, path)), escaped(whole), size)
                    lost += filter(sources.is_gone, [source])
            elif place.sandbox is not None and new and new.kind == "folder":
                caveats.append(f"The new folder {shown(path)} stays, as the sandbox has no way to remove it.")
            elif path != "." or (old and new):
                changes.append(
                    change_of(_target(watched, path), Place(place.root, escaped(path), place.sandbox), old, new)
                )
        return after

    def _tidy(self, contents: Contents, paths: Sequence[Watched]) -> None:
        """Remove what a write that was cut off leaves: its draft, and the folders that it made if they are empty."""
        if isinstance(files := self._files(contents, paths[-1].place), LocalFiles):
            with suppress(OSError), files.folder(parent(unescaped(paths[-1].place.path))) as folder:
                for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
                    os.unlink(name, dir_fd=folder)
            for path in (unescaped(watched.place.path) for watched in reversed(paths[:-1])):
                with suppress(OSError), files.folder(parent(path)) as folder:
                    os.rmdir(os.path.basename(path), dir_fd=folder)

    def _reconcile(self, contents: Contents, watched: Watched, now: Node | None) -> RecoveryResult:
        """The file tools write in one step, and what they write follows from their arguments and the old bytes."""
        if same(before := watched.before, now):
            return RecoveryResult(False)
        given = self._scene.arguments
        with suppress(SandboxError, ContentsMissing):
            old = contents.get(before.hash) if before else None
            if self._scene.tool is write_file:
                data = edits.rewritten(old, given["content"])[0]
            else:
                data = edits.edited(old or b"", given["old"], given["new"], given.get("all", False))[0]
            if content_hash(now) == hash_of(data):
                # As the tool would have, note that the agent knows this version, unless it edited one it had not read.
                key = version_key(self._sandboxes[0], _target(watched, unescaped(watched.place.path)))
                notes = self._scene.context.thread_notes
                if self._scene.tool is write_file or notes.get(key) in (None, content_hash(before)):
                    notes[key] = hash_of(data)
                return RecoveryResult(Happened(f"Wrote {given['path']} ({len(data):,} bytes)."))
        return RecoveryResult()

    def _files(self, contents: Contents, place: Place) -> LocalFiles | RemoteFiles:
        if place.sandbox is None:
            return LocalFiles(unescaped(place.root), contents, self._settings.max_file_bytes)
        return RemoteFiles(self._sandboxes[0], self._loop, contents, self._settings.max_file_bytes)


def _attributed(changes: list[Change], attribution: Attribution) -> list[Change]:
    """Return the changes without those that are known to be someone else's, and with a doubt on those that may be."""
    kept = []
    for change in changes:
        place, old, new = parts_of(change)
        doubt = attribution.doubt(host_path(place), is_new_folder=old is None and is_folder(new))
        if doubt is not None:
            optional = bool(doubt) and (doubt != CRASHED or attribution.is_traced)
            kept.append(msgspec.structs.replace(change, doubt=doubt, optional=optional))
    return kept


async def snapshot(vault: ContentStore, settings: Undo, run: RunInfo, sandbox: Sandbox) -> Any:
    """Of the sandbox's root. A run goes on without one, and `checkout` then says why there is none."""
    try:
        if not (mount := _mount_of(sandbox, sandbox.root)):
            raise StoreError("The sandbox's root is not a folder of this machine.")
        root = os.path.normpath(mount.host / posixpath.relpath(sandbox.root, mount.path))
        async with locked(over([root])):
            trees = (await _keep(vault, settings, root, (run.root_thread, run.id)),)
        inner = (m for m in sandbox.mounts if within(m.path, sandbox.root) and not within(str(m.host), root))
        left_out = [f"{shown(m.path)} is mounted from elsewhere" for m in inner if m != mount]
        return msgspec.to_builtins(Memo(trees, caveats=tuple(left_out)))
    except (StoreError, OSError) as error:
        log.warning("Run %s starts without a snapshot: %s", run.id, error)
        return msgspec.to_builtins(Memo(caveats=(storable(str(error)),)))


async def checkout(vault: ContentStore, stored: Any, folder: Path) -> list[str]:
    memo = msgspec.convert(stored or {}, Memo)
    if not (memo.trees and (top := memo.trees[0].before)):
        why = " ".join(memo.caveats) or "Runs that use a sandbox take one with Undo(snapshots=True)."
        raise NotFound(f"The run has no starting snapshot. {why}")

    def work(contents: Contents) -> list[str]:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise InvalidInput(f"{folder} is in use. Name a new or an empty folder.")
        nodes = list(everything(contents, ".", top))
        if not all(node.unkept or contents.has(node.hash) for _, node in nodes):
            raise ContentsMissing
        folder.mkdir(parents=True, exist_ok=True)
        write_out(contents, [(path, node) for path, node in nodes if not node.unkept], os.path.realpath(folder))
        return [f"{shown(path)} {node.unkept}" for path, node in nodes if node.unkept] + list(memo.caveats)

    try:
        return await vault.use(work)
    except ContentsMissing as error:
        raise NotFound(f"The run's starting snapshot cannot be written. {error}") from None
    except OSError as error:
        raise InvalidInput(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None


async def _keep(vault: ContentStore, settings: Undo, root: str, pins: tuple[str, str]) -> Watched:
    stop = threading.Event()

    def work(contents: Contents) -> Watched:
        top = Scan(root, vault.folder, contents, settings, stop).run()
        contents.pin(*pins, [top])
        contents.settle(*pins)
        return Watched(Place(escaped(root)), ("/", "/"), top)

    return await to_the_end(vault.use(work), stop.set)


def _mounts(sandbox: Sandbox) -> Sequence[Mount]:
    mounts = sandbox.mounts if os.name == "posix" else ()
    return [Mount(Path(os.path.realpath(mount.host)), mount.path, mount.writable) for mount in mounts]


def _folders(sandbox: Sandbox) -> Iterator[Mount]:
    return (mount for mount in _mounts(sandbox) if mount.writable and mount.host.is_dir())


def _mount_of(sandbox: Sandbox, whole: str) -> Mount | None:
    holding = [mount for mount in _mounts(sandbox) if within(whole, mount.path)]
    mount = max(holding, key=lambda mount: len(mount.path), default=None)
    return mount if mount and mount.host.is_dir() else None


def _place(sandbox: Sandbox, path: str) -> tuple[Place, tuple[str, str]]:
    if mount := _mount_of(sandbox, whole := posixpath.normpath(posixpath.join(sandbox.root, path))):
        return Place(escaped(str(mount.host)), escaped(posixpath.relpath(whole, mount.path))), _seen_as(sandbox, mount)
    return Place(escaped(sandbox.root), escaped(path), getattr(sandbox, "name", "")), ("/", "/")


def _seen_as(sandbox: Sandbox, mount: Mount) -> tuple[str, str]:
    return escaped(sandbox.root), escaped(mount.path)


def _target(watched: Watched, path: str) -> str:
    """From the sandbox's root, or absolute if it lies outside."""
    root, mounted = map(unescaped, watched.seen_as)
    whole = posixpath.normpath(posixpath.join(mounted, path))
    return (whole[len(root) :].lstrip("/") or ".") if within(whole, root) else whole


def _caveat(target: str, why: str) -> str:
    return f"{shown(target)} may have changed. It {why}, so it is not put back."
