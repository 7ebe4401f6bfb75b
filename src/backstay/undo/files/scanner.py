"""Stores a whole tree of files, compares two trees, and writes one out. Every call blocks."""

import collections
import itertools
import marshal
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from backstay.core.errors import StoreError
from backstay.core.paths import join, within
from backstay.sandbox.host_paths import is_junction, path_under, slashed
from backstay.sandbox.open_folder import OpenFolder
from backstay.sandbox.protected import hidden_under
from backstay.undo.files.contents import Contents, ContentsMissing, hash_of
from backstay.undo.files.nodes import Node, escaped, is_folder, parent, without_listing
from backstay.undo.files.places import ABSENT, IN_USE, UNREADABLE, LocalFiles, create, stamp
from backstay.undo.files.settings import Undo

MAX_DEPTH = 100
MAX_STAMPED = 1000
BULKY = "is a bulky folder"
GIT = "belongs to git"
_STORE_SUFFIXES = ("", "-wal", "-shm", "-journal", "-owners", "-files")
Difference = tuple[str, Node | None, Node | None]


@dataclass(frozen=True)
class _Folder:
    """A folder as the walk found it.

    `stats` has a marshalled row for each entry that is not a folder: its name, size, ctime, mtime, inode and mode. The
    nodes in `folders` have no hashes yet, unless they are not kept.
    """

    path: str
    stats: bytes
    folders: dict[str, Node]


class Scan:
    """One scan of a tree. It leaves out `own_folder`, where undo keeps the contents.

    It first stats every entry, which also refuses too large a tree early. Then it reads what has changed since the last
    scan.
    """

    def __init__(self, root: str, own_folder: str, contents: Contents, settings: Undo, stop: threading.Event) -> None:
        self._disk = LocalFiles(root, contents, settings.max_file_bytes)
        self._contents = contents
        self._settings = settings
        self._stop = stop
        self._hidden: dict[str, set[str]] = collections.defaultdict(set)
        for path in (path_under(path, root) for path in (*hidden_under(root), own_folder) if within(path, root)):
            self._hidden[parent(path)].add(os.path.basename(path))
        self._found: list[_Folder] = []
        self._count = self._bytes = 0
        self._started = time.time_ns()
        self.root = root
        # Paths of the bulky folders that are too large to check, of the files over the cap, and of each `.git`.
        self.unchecked: list[str] = []
        self.large: list[str] = []
        self.repositories: list[str] = []

    def inodes(self) -> set[int]:
        """Return the inodes of the files that `run` has seen."""
        return {row[4] for folder in self._found for row in marshal.loads(folder.stats)}

    def run(self) -> Node | None:
        """Store the tree, and return the node of its root, or None if the root is gone."""
        if not self._disk.exists():
            return None
        with self._disk.folder(".") as handle:
            root_node = self._walk(handle, ".", 0)
        key = f"{self._settings.max_file_bytes} {escaped(self._disk.root)}"
        seen = {path: row for path, *row in self._contents.cached_scan(key)}
        hashes: dict[str, str] = {}
        for folder in self._found:  # A folder comes after those in it.
            nodes = {
                name: node if node.unkept else Node("folder", node.mode, hashes[join(folder.path, name)], node.owner)
                for name, node in folder.folders.items()
            }
            below = marshal.dumps(
                [(name, node.mode, node.hash, node.owner, node.unkept) for name, node in nodes.items()], 2
            )
            path = escaped(folder.path)
            digest, stats, folders = seen.pop(path, ("", b"", b""))
            if (stats, folders) != (folder.stats, below):
                stats = self._read(folder, nodes, digest, stats)
                digest = self._contents.put_listing(nodes)
                self._contents.queue_write("REPLACE INTO seen VALUES (?, ?, ?, ?, ?)", key, path, digest, stats, below)
            hashes[folder.path] = digest
        for path in seen:
            self._contents.queue_write("DELETE FROM seen WHERE root = ? AND path = ?", key, path)
        return Node("folder", root_node.mode, hashes["."], root_node.owner)

    def _walk(self, handle: OpenFolder, path: str, depth: int) -> Node:
        settings = self._settings
        rows, below = [], []
        names = handle.names(settings.max_files + 1)
        self._count += len(names)
        hidden = self._hidden.get(path, set())
        owners = [name for name in names if name[-7:] == "-owners"]
        hidden = hidden | _store_files(handle, owners, hidden)
        for name in names:
            if name in hidden:
                continue
            try:
                found = handle.status(name)
            except FileNotFoundError:
                continue
            if stat.S_ISDIR(found.st_mode) or name == ".git":
                below.append((name, found))
            else:
                rows.append((name, found.st_size, found.st_ctime_ns, found.st_mtime_ns, found.st_ino, found.st_mode))
        max_bytes = settings.max_file_bytes
        sizes = [row[1] for row in rows if row[1] <= max_bytes]
        self._bytes += sum(sizes)
        if len(sizes) < len(rows):
            self.large += [join(path, row[0]) for row in rows if row[1] > max_bytes]
        self._check()
        folders = {
            name: node for name, found in below if (node := self._enter(handle, join(path, name), found, depth + 1))
        }
        self._found.append(_Folder(path, marshal.dumps(rows, 2), folders))
        own = handle.own_status()
        return Node("folder", stat.S_IMODE(own.st_mode), owner=(own.st_uid, own.st_gid))

    def _enter(self, outer: OpenFolder, path: str, found: os.stat_result, depth: int) -> Node | None:
        """Walk a subfolder and return its node. One that is not kept gets only a stamp, which shows a change."""
        name = path.rpartition("/")[2]
        mode = stat.S_IMODE(found.st_mode)
        if name == ".git":
            self.repositories.append(path)
        if not stat.S_ISDIR(found.st_mode):
            return Node("other", mode, stamp(found), unkept=GIT)
        if name in self._settings.bulky or depth > MAX_DEPTH:
            whole = os.path.join(self._disk.root, path)
            stamps = list(itertools.islice(_stamps(whole), MAX_STAMPED + 1))
            if len(stamps) > MAX_STAMPED:
                self.unchecked.append(path)
            if name == ".git":
                why = GIT
            elif depth > MAX_DEPTH:
                why = f"is over {MAX_DEPTH} folders deep"
            else:
                why = BULKY
            return Node(
                "folder", mode, " ".join([hash_of(marshal.dumps(stamps, 2)), *_fingerprints(whole)]), unkept=why
            )
        try:
            with OpenFolder(name, outer) as handle:
                return self._walk(handle, path, depth)
        except PermissionError:
            return Node("folder", mode, stamp(found), unkept=UNREADABLE)
        except OSError as error:
            if error.errno in ABSENT:
                return None
            raise

    def _read(self, folder: _Folder, nodes: dict[str, Node], digest: str, stats: bytes) -> bytes:
        """Add the folder's files to `nodes`, and return the rows that the next scan may trust.

        `digest` and `stats` are the last scan's. A file whose row is unchanged is not read again.
        """
        known, old, trusted = set(), {}, []
        if digest:
            with suppress(ContentsMissing):
                old = self._contents.listing(digest)
                known = set(marshal.loads(stats))
        try:
            with self._disk.folder(folder.path) as handle:
                for row in marshal.loads(folder.stats):
                    self._check()
                    name, _, changed, *_ = row
                    node = old[name] if row in known else self._disk.read(handle, name)
                    if node is None or is_folder(node):
                        continue
                    nodes[name] = node
                    # A second edit within one tick of the file system's clock would leave the same times.
                    tick = 50_000_000 if changed % 10**9 else 2_050_000_000
                    if changed < self._started - tick and node.unkept not in (UNREADABLE, IN_USE):
                        trusted.append(row)
                    else:
                        trusted.append((name,))
        except OSError as error:
            if error.errno not in ABSENT:
                raise
            trusted.append(())
        return marshal.dumps(trusted, 2)

    def _check(self) -> None:
        """Raise `StoreError` if the scan has been cancelled, or the tree is over a limit."""
        if self._stop.is_set():
            raise StoreError("The scan was cancelled.")
        if self._count > self._settings.max_files:
            excess, setting = f"{self._settings.max_files:,} files and folders", "max_files"
        elif self._bytes > self._settings.max_tree_bytes:
            excess, setting = f"{self._settings.max_tree_bytes:,} bytes", "max_tree_bytes"
        else:
            return
        raise StoreError(
            f"{self._disk.root} holds over {excess}, too much to keep for undo. Name its large folders in "
            f"Undo(bulky=), raise Undo({setting}=), or set Undo(files=False)."
        )


def _stamps(folder: str) -> Iterator[tuple[str, str]]:
    """Yield the name and stamp of everything under a folder, level by level. Only folders are opened."""
    unlisted = collections.deque([folder])
    while unlisted:
        with suppress(OSError), os.scandir(unlisted.popleft()) as entries:
            for entry in entries:
                yield entry.name, stamp(entry.stat(follow_symlinks=False))
                if entry.is_dir(follow_symlinks=False) and not is_junction(entry) and not _holds_git_objects(entry):
                    unlisted.append(entry.path)


def _holds_git_objects(entry: "os.DirEntry[str]") -> bool:
    return slashed(entry.path[-13:]) == "/.git/objects"


def _fingerprints(folder: str) -> list[str]:
    """Return values that identify a folder even after it is renamed.

    Its inode alone would not do, as the next new folder often gets a deleted one's.
    """
    with suppress(OSError), os.scandir(folder) as entries:
        inode = os.lstat(folder).st_ino
        return [f"{inode}@{entry.stat(follow_symlinks=False).st_ctime_ns}" for entry in itertools.islice(entries, 8)]
    return []


def renamed_bulky_folders(root: str, found: list[Difference]) -> list[str]:
    """Return the new folders that are unkept ones, such as `.git`, under another name. Deleting one would lose it."""
    gone = {
        fingerprint for _, old, _ in found if old and old.unkept and is_folder(old) for fingerprint in old.hash.split()
    }
    made = (path for path, old, new in found if new and is_folder(new) and not (new.unkept or is_folder(old)))
    return [path for path in made if gone.intersection(_fingerprints(os.path.join(root, path)))] if gone else []


def _store_files(folder: OpenFolder, owners: list[str], ours: set[str]) -> set[str]:
    """Return the names of the files in a folder that belong to other processes' stores.

    Those of `ours` must not be opened, because closing them drops SQLite's locks.
    """
    names = set[str]()
    for store in (name.removesuffix("-owners") for name in owners if name not in ours):
        with suppress(OSError):
            if stat.S_ISREG(folder.status(store).st_mode):
                with folder.open(store) as file:
                    if file.read(16) == b"SQLite format 3\0":
                        names.update(store + suffix for suffix in _STORE_SUFFIXES)
    return names


def differences(contents: Contents, path: str, old: Node | None, new: Node | None) -> Iterator[Difference]:
    """Yield what differs between two trees, in an order in which the changes could be made.

    A folder is created before what is in it, and removed after.
    """
    if old == new:
        return
    if (old and old.unkept) or (new and new.unkept and (not old or (is_folder(old) and is_folder(new)))):
        yield path, old, new
        if old and not old.unkept:  # It has become unreadable. Restoring its mode is a change like any other.
            yield path, without_listing(old), without_listing(new)
        return
    if is_folder(new):
        yield path, without_listing(old), without_listing(new)
    before, after = (
        contents.listing(node.hash) if node and is_folder(node) and not node.unkept else {} for node in (old, new)
    )
    for name in sorted(before.keys() - after.keys()) + list(after):
        yield from differences(contents, join(path, name), before.get(name), after.get(name))
    if not is_folder(new):
        yield path, without_listing(old), new


def all_nodes(contents: Contents, path: str, root_node: Node) -> Iterator[tuple[str, Node]]:
    """Yield the path and node of everything in a stored tree. A folder comes before what is in it."""
    for name, node in contents.listing(root_node.hash).items():
        yield join(path, name), node
        if is_folder(node) and not node.unkept:
            yield from all_nodes(contents, join(path, name), node)


def write_out(contents: Contents, nodes: list[tuple[str, Node]], folder: str) -> None:
    """Create the nodes under `folder`. They belong to this process's user, whoever owned the originals."""
    disk = LocalFiles(folder, contents, 0)
    for path, node in nodes:
        with disk.folder(parent(path)) as handle:
            plain = Node(node.kind, 0o700 if is_folder(node) else node.mode & 0o777, node.hash)
            create(handle, os.path.basename(path), plain, contents, sync=False)
    for path, node in reversed(nodes):
        if is_folder(node):
            with disk.folder(path) as handle:
                handle.set_own_mode(node.mode)
