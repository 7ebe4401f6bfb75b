"""Records what a call did to a sandbox's files: how they were before it, and how they differ afterwards."""

import asyncio
import logging
import os
import posixpath
import re
import threading
import time
import weakref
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
from backstay.loop import background
from backstay.loop.protocols import RecoveryResult, WrappedCall
from backstay.sandbox import edits
from backstay.sandbox.activity import SandboxActivity
from backstay.sandbox.base import Mount, Sandbox
from backstay.sandbox.blocking_work import uninterrupted
from backstay.sandbox.command_tools import execute
from backstay.sandbox.errors import SandboxError
from backstay.sandbox.host_paths import real_path, slashed
from backstay.sandbox.paths import shown
from backstay.sandbox.tools import edit_file, version_key, write_file
from backstay.sandbox.write_trace.log import SKIPPED
from backstay.undo.files import sources
from backstay.undo.files.attribution import CRASHED, Attribution
from backstay.undo.files.contents import Contents, ContentsMissing, ContentStore, hash_of
from backstay.undo.files.locks import locked, locks_for
from backstay.undo.files.nodes import (
    Node,
    Place,
    abridged,
    change_of,
    content_hash,
    escaped,
    host_path,
    is_folder,
    parent,
    parts_of,
    same,
    unescaped,
)
from backstay.undo.files.places import SPECIAL, LocalFiles, RemoteFiles
from backstay.undo.files.scanner import GIT, Difference, Scan, all_nodes, differences, renamed_bulky_folders, write_out
from backstay.undo.files.settings import Undo

_DRAFT = re.compile(r"\.backstay-[0-9a-f]{16}\.tmp")
log = logging.getLogger("backstay")
# The calls that have returned, but whose background commands still run.
_lasting: "weakref.WeakSet[Recording]" = weakref.WeakSet()
_lasting_lock = threading.Lock()


class WatchedPlace(Value, frozen=True):
    """A place before a call. `seen_as` holds, escaped, the sandbox's paths for its own root and for the place's."""

    place: Place
    seen_as: tuple[str, str]
    before: Node | None = None


class FileMemo(Value, frozen=True):
    """The state before a call, which is stored so that its changes can be worked out even after a crash.

    It has whole `trees`, or the `paths` of a file tool: the folders that it would make, and then its file. `since` is
    when the trees were first scanned, and `files_since` is that moment by the clock that files get their times from.
    `sources` is the hash of the list of unkept places that the call could take contents from.
    """

    trees: tuple[WatchedPlace, ...] = ()
    paths: tuple[WatchedPlace, ...] = ()
    caveats: tuple[str, ...] = ()
    since: int = 0
    files_since: int = 0
    sources: str = ""


class Recording:
    """Records the changes of one call."""

    def __init__(self, content_store: ContentStore, settings: Undo, call: WrappedCall) -> None:
        self._content_store = content_store
        self._settings = settings
        self._call = call
        self._sandboxes = [value for value in call.provided.values() if isinstance(value, Sandbox)]
        if call.tool is execute:  # A sandbox that cannot run commands will refuse the call.
            self._sandboxes = [each for each in self._sandboxes if each.can_execute]
        if widened := call.tool.widened_sandbox:  # The call may write outside the sandbox that it was given.
            self._sandboxes = [widened(each, call.arguments) for each in self._sandboxes]
        self._is_file_tool = call.tool in (write_file, edit_file) and bool(self._sandboxes)
        self._thread = call.run.root_thread
        self._pin_name = f"{call.run.id} {call.context.call_id}"
        self._loop = asyncio.get_running_loop()
        self._text = " ".join(map(str, call.arguments.values()))
        self._scans: list[Scan] = []
        self._written_bulky_folders: set[str] = set()
        # What other calls changed while this one's background command ran: the first and last state of each path.
        self._by_other_calls: dict[str, tuple[Node | None, Node | None]] = {}

    @asynccontextmanager
    async def around(self) -> AsyncIterator[None]:
        """Lock the sandbox's folders, save the state before the call, and record the changes after it."""
        async with self._locked(slashed(mount.host) for sandbox in self._sandboxes for mount in _folders(sandbox)):
            memo = await (self._before_path() if self._is_file_tool else self._before_trees())
            await self._call.save(ChangesRecorded(self._call.context.call_id, memo=msgspec.to_builtins(memo)))
            activity = self._activity(memo)
            try:
                with activity.recording() if memo.trees else nullcontext():
                    yield
            finally:
                if not self._defer(memo, activity):
                    await self._after(memo, activity, crashed=False)

    def _defer(self, memo: FileMemo, activity: SandboxActivity) -> bool:
        """If a command of the call still runs, record the changes when that ends, and return True.

        Until then the action has a memo and no changes. So if this process dies, undo says that they are not known.
        """
        command, work = activity.still_running(), background.current.get()
        if command is None or work is None:
            return False
        save = work().save
        self._call = msgspec.structs.replace(self._call, attached=[])  # They do not go with the call's result.

        async def record() -> None:
            if not self._defer(memo, activity):
                await self._after(memo, activity, crashed=False)
                with _lasting_lock:
                    _lasting.discard(self)
                await save(self._call.attached.pop())

        with _lasting_lock:
            _lasting.add(self)
        command.after_end(record)
        return True

    def _tell_lasting_calls(self, changes: Sequence[Change]) -> None:
        with _lasting_lock:
            for other in _lasting:
                for place, old, new in (parts_of(change) for change in changes if not change.doubt):
                    first, _ = other._by_other_calls.get(host_path(place), (old, None))
                    other._by_other_calls[host_path(place)] = (first, new)

    def _is_by_other_calls(self, change: Change) -> bool:
        """Return whether a change that may be anyone's is all accounted for by calls that were made meanwhile."""
        place, old, new = parts_of(change)
        known = self._by_other_calls.get(host_path(place))
        return bool(change.doubt and known and same(known[0], old) and same(known[1], new))

    async def recover(self, stored: Any) -> RecoveryResult:
        """Record the changes of a call whose process died, from its stored memo. Return whether it happened."""
        memo = msgspec.convert(stored, FileMemo)
        places = [watched.place for watched in (*memo.trees, *memo.paths)]
        async with self._locked(unescaped(place.root) for place in places if place.sandbox is None):
            return await self._after(memo, self._activity(memo), crashed=True)

    def _activity(self, memo: FileMemo) -> SandboxActivity:
        # Recovery finds the log of a crashed call by this name.
        identity = ascii(((self._thread, self._pin_name), memo.since))
        log = os.path.join(self._content_store.folder, f"writes-{hash_of(identity.encode())[:32]}")
        roots = [unescaped(watched.place.root) for watched in memo.trees]
        return SandboxActivity(log, roots, self._settings.bulky, memo.since)

    def _locked(self, roots: Iterable[str]) -> AbstractAsyncContextManager[None]:
        return locked(
            locks_for(roots), lambda: self._call.context.progress("[Waiting for another write in the folder]\n")
        )

    async def _before_path(self) -> FileMemo:
        """Return the state of the one file that a file tool writes, and of the folders that it would make."""
        sandbox = self._sandboxes[0]
        try:
            path = await sandbox.resolve(self._call.arguments["path"])
        except SandboxError as error:
            if error.code in ("invalid_path", "permission_denied"):  # The tool will fail in the same way.
                return FileMemo()
            raise
        place, seen_as = _place(sandbox, path)

        def work(contents: Contents) -> FileMemo:
            files = self._files(contents, place)
            path = unescaped(place.path)
            found = [(path, files.look(path))]
            while found[0][1] is None and (path := parent(path)) != "." and files.look(path) is None:
                found.insert(0, (path, None))
            contents.pin(self._thread, self._pin_name, [found[-1][1]])
            places = ((msgspec.structs.replace(place, path=escaped(path)), node) for path, node in found)
            return FileMemo(paths=tuple(WatchedPlace(place, seen_as, node) for place, node in places))

        return await self._content_store.use(work)

    async def _before_trees(self) -> FileMemo:
        """Return the state of every writable folder of the call's sandboxes."""
        roots: dict[str, tuple[str, str]] = {}
        caveats = []
        for sandbox in self._sandboxes:
            for mount in _folders(sandbox):
                roots.setdefault(slashed(mount.host), _seen_as(sandbox, mount))
            if not any(within(sandbox.root, mount.path) for mount in _mounts(sandbox)):
                caveats.append(
                    "The sandbox's root is not a folder of this machine, so what was done there is not kept."
                )
            files = (mount for mount in _mounts(sandbox) if mount.writable and not mount.host.is_dir())
            caveats += [_caveat(mount.path, "is mounted by itself") for mount in files]

        def is_covered_by(root: str, outer: str) -> bool:
            """Return whether a scan of `outer` includes `root`."""
            return root != outer and within(root, outer) and {*parts(root[len(outer) :])}.isdisjoint(bulky)

        bulky = self._settings.bulky
        outermost = {
            root: name for root, name in roots.items() if not any(is_covered_by(root, outer) for outer in roots)
        }
        if not outermost:
            return FileMemo(caveats=tuple(caveats))
        stop = threading.Event()
        since = time.time_ns()
        files_since = sources.file_clock()

        def work(contents: Contents) -> FileMemo:
            self._scans = [Scan(root, self._content_store.folder, contents, self._settings, stop) for root in outermost]
            trees = tuple(
                WatchedPlace(Place(escaped(scan.root)), outermost[scan.root], scan.run()) for scan in self._scans
            )
            isolated = all(sandbox.walled for sandbox in self._sandboxes)
            digest = sources.store_sources(
                contents, sources.candidates(self._text, self._scans, bulky, isolated=isolated)
            )
            contents.pin(
                self._thread, self._pin_name, [Node("file", hash=digest), *(watched.before for watched in trees)]
            )
            return FileMemo(trees, caveats=tuple(caveats), since=since, files_since=files_since, sources=digest)

        return await uninterrupted(self._content_store.use(work), stop.set)

    async def _after(self, memo: FileMemo, activity: SandboxActivity, *, crashed: bool) -> RecoveryResult:
        """Compare the files with the memo, and attach the changes to the call's result.

        After a crash, what is returned says whether the call happened.
        """
        changes: list[Change] = []
        caveats = list(memo.caveats)
        result = RecoveryResult(False if self._is_file_tool else None)

        def work(contents: Contents) -> RecoveryResult:
            if crashed and memo.paths:
                self._remove_leftovers(contents, memo.paths)
            watching = (*memo.trees, *memo.paths)
            lost: list[sources.ContentSource] = []
            marks = activity.read_log().marks if memo.trees else []
            self._written_bulky_folders = {mark.removeprefix(SKIPPED) for mark in marks if mark.startswith(SKIPPED)}
            nodes_after = [self._compare(contents, watched, changes, caveats, lost) for watched in watching]
            if memo.trees and changes:
                only_commands = self._call.tool is execute or self._call.tool.widened_sandbox is not None
                attribution = Attribution(activity, only_commands=only_commands, crashed=crashed)
                changes[:] = [each for each in _attributed(changes, attribution) if not self._is_by_other_calls(each)]
                lost += [sources.file_source(path, activity.roots[0], 0) for path in attribution.deleted_saves()]
                changes[:] = self._with_sources(contents, memo, changes, lost)
            contents.pin(self._thread, self._pin_name, nodes_after)
            contents.start_retention(self._thread, self._pin_name)
            if crashed and memo.paths:
                return self._reconcile(contents, memo.paths[-1], nodes_after[-1])
            return RecoveryResult()

        try:
            if memo.trees or memo.paths:
                result = await self._content_store.use(work)
        except Exception as error:
            log.warning("What %s changed could not be recorded: %s", self._call.tool.name, error)
            changes = []
            result = RecoveryResult()
            caveats.append(storable(f"What it changed could not be recorded. {error}"))
        if memo.trees:
            activity.delete_log()
        if crashed and result.happened is None:
            if memo.paths:
                changes = [msgspec.structs.replace(change, doubt=CRASHED) for change in changes]
            result = RecoveryResult(None, _crash_note(changes, caveats))
        self._tell_lasting_calls(changes)
        self._call.attached.append(
            ChangesRecorded(self._call.context.call_id, tuple(changes), tuple(abridged(caveats)))
        )
        return result

    def _with_sources(
        self, contents: Contents, memo: FileMemo, changes: list[Change], lost: list[sources.ContentSource]
    ) -> list[Change]:
        """Return the changes, each with the sources of its contents if those are new to the trees."""
        shared_digest = sources.store_sources(
            contents, [*lost, *sources.used(sources.load_sources(contents, memo.sources), self._text)]
        )
        sides = [parts_of(change) for change in changes]
        kept = {content_hash(old) for _, old, _ in sides} | {hash_of(b"")}
        inodes = {inode for scan in self._scans for inode in scan.inodes()}
        marked = []
        for change, (place, old, new) in zip(changes, sides, strict=True):
            digest = ""
            if new and new.kind == "file" and new.hash not in kept:
                can_tell = bool(self._scans) or old is None  # A crash has lost the first scan's inodes.
                if can_tell and sources.was_moved_in(host_path(place), memo.files_since, inodes, self._text):
                    digest = sources.store_sources(contents, [sources.MOVED_IN])
                digest = digest or shared_digest
            marked.append(msgspec.structs.replace(change, sources=digest))
        contents.pin(
            self._thread, self._pin_name, [Node("file", hash=digest) for digest in {each.sources for each in marked}]
        )
        return marked

    def _compare(
        self,
        contents: Contents,
        watched: WatchedPlace,
        changes: list[Change],
        caveats: list[str],
        lost: list[sources.ContentSource],
    ) -> Node | None:
        """Add what differs at a place to the lists, and return what is there now. `lost` gets what was not kept."""
        place = watched.place
        found: list[Difference] = []
        if self._is_file_tool:
            path = unescaped(place.path)
            after = self._files(contents, place).look(path)
            found.append((path, watched.before, after))
        else:
            scan = Scan(unescaped(place.root), self._content_store.folder, contents, self._settings, threading.Event())
            after = scan.run()
            found += differences(contents, ".", watched.before, after)
            for moved in renamed_bulky_folders(unescaped(place.root), found):
                found = [one for one in found if not within(one[0], moved)]
                caveats.append(_caveat(_target(watched, moved), "is a bulky folder under a new name"))
            words = re.findall(r"[\w.@+-]+", self._text)
            differing = {path for path, _, _ in found}
            for path in (path for path in scan.unchecked if path not in differing):
                if posixpath.basename(path) in words or os.path.join(scan.root, path) in self._written_bulky_folders:
                    caveats.append(_caveat(_target(watched, path), "is a bulky folder"))
        for path, old, new in found:
            if same(old, new):
                continue
            if why := _why_not_kept(path, old, new):
                caveats.append(_caveat(_target(watched, path), why))
                if old and old.unkept not in ("", SPECIAL) and posixpath.basename(path) not in sources.CACHES:
                    size = int(old.hash.split()[1]) if old.kind == "other" and old.hash else 0
                    whole = os.path.join(unescaped(place.root), path)
                    source = sources.ContentSource(shown(_target(watched, path)), escaped(whole), size)
                    if sources.is_gone(source):
                        lost.append(source)
            elif place.sandbox is not None and new and new.kind == "folder":
                caveats.append(f"The new folder {shown(path)} stays, as the sandbox has no way to remove it.")
            elif path != "." or (old and new):
                changes.append(
                    change_of(_target(watched, path), Place(place.root, escaped(path), place.sandbox), old, new)
                )
        return after

    def _remove_leftovers(self, contents: Contents, paths: Sequence[WatchedPlace]) -> None:
        """Remove what a write that was cut off leaves: its draft, and the folders that it made if they are empty."""
        if isinstance(files := self._files(contents, paths[-1].place), LocalFiles):
            with suppress(OSError), files.folder(parent(unescaped(paths[-1].place.path))) as folder:
                for name in filter(_DRAFT.fullmatch, folder.names()):
                    folder.remove(name)
            for path in (unescaped(watched.place.path) for watched in reversed(paths[:-1])):
                with suppress(OSError), files.folder(parent(path)) as folder:
                    folder.remove_folder(os.path.basename(path))

    def _reconcile(self, contents: Contents, watched: WatchedPlace, now: Node | None) -> RecoveryResult:
        """Return whether a file tool's write happened before a crash.

        Those tools write in one step, and what they write follows from their arguments and the old bytes.
        """
        before = watched.before
        if same(before, now):
            return RecoveryResult(False)
        arguments = self._call.arguments
        with suppress(SandboxError, ContentsMissing):
            old = contents.get(before.hash) if before else None
            if self._call.tool is write_file:
                data = edits.rewritten(old, arguments["content"])[0]
            else:
                data = edits.edited(old or b"", arguments["old"], arguments["new"], arguments.get("all", False))[0]
            if content_hash(now) == hash_of(data):
                # As the tool would have, note that the agent knows this version, unless it edited one it had not read.
                key = version_key(self._sandboxes[0], _target(watched, unescaped(watched.place.path)))
                notes = self._call.context.thread_notes
                if self._call.tool is write_file or notes.get(key) in (None, content_hash(before)):
                    notes[key] = hash_of(data)
                return RecoveryResult(Happened(f"Wrote {arguments['path']} ({len(data):,} bytes)."))
        return RecoveryResult()

    def _files(self, contents: Contents, place: Place) -> LocalFiles | RemoteFiles:
        if place.sandbox is None:
            return LocalFiles(unescaped(place.root), contents, self._settings.max_file_bytes)
        return RemoteFiles(self._sandboxes[0], self._loop, contents, self._settings.max_file_bytes)


def _crash_note(changes: list[Change], caveats: list[str]) -> str:
    """Return what the model is told about the files, after a call whose outcome is unknown."""
    sentences = abridged(caveats)
    if changes:
        names = ", ".join(abridged([change.target for change in changes]))
        sentences.insert(0, f"These files differ from before the call, by its doing or another's: {names}.")
    return " ".join(sentences).strip() or "No file differs from before the call."


def _why_not_kept(path: str, old: Node | None, new: Node | None) -> str:
    """Return why a difference cannot be undone, or "" if it can."""
    if old and old.unkept:
        return old.unkept
    # A file that has become something unkept can still be put back, once that is out of the way.
    if new and new.unkept and (not old or old.kind == new.kind):
        return new.unkept
    return GIT if ".git" in parts(path) else ""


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


async def snapshot(content_store: ContentStore, settings: Undo, run: RunInfo, sandbox: Sandbox) -> Any:
    """Store the tree under the sandbox's root, and return its memo.

    If that fails the run goes on, and the memo holds the reason for `checkout` to give.
    """
    try:
        if not (mount := _mount_of(sandbox, sandbox.root)):
            raise StoreError("The sandbox's root is not a folder of this machine.")
        root = slashed(os.path.normpath(mount.host / posixpath.relpath(sandbox.root, mount.path)))
        async with locked(locks_for([root])):
            trees = (await _store_tree(content_store, settings, root, run),)
        inner = (m for m in sandbox.mounts if within(m.path, sandbox.root) and not within(str(m.host), root))
        left_out = [f"{shown(m.path)} is mounted from elsewhere" for m in inner if m != mount]
        return msgspec.to_builtins(FileMemo(trees, caveats=tuple(left_out)))
    except (StoreError, OSError) as error:
        log.warning("Run %s starts without a snapshot: %s", run.id, error)
        return msgspec.to_builtins(FileMemo(caveats=(storable(str(error)),)))


async def checkout(content_store: ContentStore, stored: Any, folder: Path) -> list[str]:
    """Write a snapshot into a new or empty folder. Return what is left out, and why."""
    memo = msgspec.convert(stored or {}, FileMemo)
    if not (memo.trees and (root_node := memo.trees[0].before)):
        why = " ".join(memo.caveats) or "Runs that use a sandbox take one with Undo(snapshots=True)."
        raise NotFound(f"The run has no starting snapshot. {why}")

    def work(contents: Contents) -> list[str]:
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise InvalidInput(f"{folder} is in use. Name a new or an empty folder.")
        nodes = list(all_nodes(contents, ".", root_node))
        if not all(node.unkept or contents.has(node.hash) for _, node in nodes):
            raise ContentsMissing
        folder.mkdir(parents=True, exist_ok=True)
        write_out(contents, [(path, node) for path, node in nodes if not node.unkept], real_path(folder))
        return [f"{shown(path)} {node.unkept}" for path, node in nodes if node.unkept] + list(memo.caveats)

    try:
        return await content_store.use(work)
    except ContentsMissing as error:
        raise NotFound(f"The run's starting snapshot cannot be written. {error}") from None
    except OSError as error:
        raise InvalidInput(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None


async def _store_tree(content_store: ContentStore, settings: Undo, root: str, run: RunInfo) -> WatchedPlace:
    stop = threading.Event()

    def work(contents: Contents) -> WatchedPlace:
        root_node = Scan(root, content_store.folder, contents, settings, stop).run()
        contents.pin(run.root_thread, run.id, [root_node])
        contents.start_retention(run.root_thread, run.id)
        return WatchedPlace(Place(escaped(root)), ("/", "/"), root_node)

    return await uninterrupted(content_store.use(work), stop.set)


def _mounts(sandbox: Sandbox) -> Sequence[Mount]:
    return [Mount(Path(os.path.realpath(mount.host)), mount.path, mount.writable) for mount in sandbox.mounts]


def _folders(sandbox: Sandbox) -> Iterator[Mount]:
    return (mount for mount in _mounts(sandbox) if mount.writable and mount.host.is_dir())


def _mount_of(sandbox: Sandbox, whole: str) -> Mount | None:
    """Return the innermost mounted folder that holds an absolute path of the sandbox, if there is one."""
    holding = [mount for mount in _mounts(sandbox) if within(whole, mount.path)]
    mount = max(holding, key=lambda mount: len(mount.path), default=None)
    return mount if mount and mount.host.is_dir() else None


def _place(sandbox: Sandbox, path: str) -> tuple[Place, tuple[str, str]]:
    """Return the place of a sandbox's path, and its `seen_as`."""
    whole = posixpath.normpath(posixpath.join(sandbox.root, path))
    if mount := _mount_of(sandbox, whole):
        return Place(escaped(slashed(mount.host)), escaped(posixpath.relpath(whole, mount.path))), _seen_as(
            sandbox, mount
        )
    return Place(escaped(sandbox.root), escaped(path), getattr(sandbox, "name", "")), ("/", "/")


def _seen_as(sandbox: Sandbox, mount: Mount) -> tuple[str, str]:
    return escaped(sandbox.root), escaped(mount.path)


def _target(watched: WatchedPlace, path: str) -> str:
    """Return a path as the agent knows it: relative to the sandbox's root, or absolute if it lies outside."""
    root, mounted = map(unescaped, watched.seen_as)
    whole = posixpath.normpath(posixpath.join(mounted, path))
    return (whole[len(root) :].lstrip("/") or ".") if within(whole, root) else whole


def _caveat(target: str, why: str) -> str:
    return f"{shown(target)} may have changed. It {why}, so it is not put back."
