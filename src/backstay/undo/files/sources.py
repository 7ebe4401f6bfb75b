"""Where the contents that a call wrote may have come from, among the places that undo does not keep.

While such a source is there, removing what the call wrote loses nothing. Once it is gone, by that call or later, what
the call wrote may be the only copy.
"""

import ctypes
import functools
import glob
import itertools
import os
import re
import shlex
import stat
import struct
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePath

import msgspec

from backstay.core.messages import Value
from backstay.core.paths import parts, within
from backstay.sandbox.host_paths import path_under, real_path
from backstay.sandbox.open_folder import read_start
from backstay.sandbox.paths import shown
from backstay.sandbox.write_trace.log import look
from backstay.undo.files.contents import Contents
from backstay.undo.files.nodes import escaped, unescaped
from backstay.undo.files.scanner import Scan

MAX_WORDS = 500
MAX_MATCHES = 1000
_MAX_GIT_FILE = 2**22
CACHES = frozenset({"__pycache__", ".tox", ".mypy_cache", ".pytest_cache", ".ruff_cache"})
_MOVES = re.compile(r"\b(mv|move)\b|--remove-")


class ContentSource(Value, frozen=True):
    """A file or folder that had `size`, or a `commit` of the git folder at `path`.

    `path` is escaped. These values are stored: add fields only with defaults.
    """

    name: str
    path: str = ""
    size: int = 0
    commit: str = ""


MOVED_IN = ContentSource("the place that it was moved in from")


def is_gone(source: ContentSource) -> bool:
    """Return whether a source has been deleted or emptied, or has lost most of its size."""
    path = unescaped(source.path)
    if source.commit:
        # A branch that has moved on under its name has lost nothing.
        return not any(name == source.name or tip == source.commit for name, tip in (*_stashes(path), *_branches(path)))
    size = _size(path)
    return size is None or size * 2 < source.size


def file_source(path: str, root: str, size: int) -> ContentSource:
    """Return the source for a file or folder, named relative to `root` if it is under it."""
    return ContentSource(shown(path_under(path, root) if within(path, root) else path), escaped(path), size)


def store_sources(contents: Contents, sources: Iterable[ContentSource]) -> str:
    """Keep a list of sources, and return its hash. An empty list has none."""
    unique = list(dict.fromkeys(sources))
    return contents.put(msgspec.json.encode(unique)) if unique else ""


def load_sources(contents: Contents, digest: str) -> list[ContentSource]:
    return msgspec.json.decode(contents.get(digest), type=list[ContentSource]) if digest else []


def candidates(text: str, scans: Sequence[Scan], bulky: Sequence[str], *, isolated: bool) -> list[ContentSource]:
    """Return the sources that a call could use up: what its `text` names, git's stashes, and branches if it says so."""
    root = scans[0].root
    found = []
    large = [os.path.join(scan.root, path) for scan in scans for path in scan.large]
    for path in _paths_named(text, root):
        found += [file_source(one, root, _size(one) or 0) for one in large if within(one, path)]
        inner = [parts(path_under(path, scan.root)) for scan in scans if within(path, scan.root)]
        is_unkept = all(set(names).intersection(bulky) for names in inner) if inner else not isolated
        is_program = os.path.basename(os.path.dirname(path)) in ("bin", ".bin")
        is_data = not is_program and not any(CACHES.intersection(names) for names in inner)
        if is_unkept and is_data and (size := _size(path)):
            found.append(file_source(path, root, size))
    for folder in _git_folders(scans):
        commits = [*_stashes(folder), *(_branches(folder) if "branch" in text else ())]
        found += [ContentSource(name, escaped(folder), commit=commit) for name, commit in commits]
    return found[:MAX_MATCHES]


def used(found: Iterable[ContentSource], text: str) -> list[ContentSource]:
    """Return the candidates that a finished call may have drawn on."""
    return [source for source in found if not source.commit or "stash" in text or is_gone(source)]


def file_clock() -> int:
    """Return a time that no file made from here on can be older than. Files get a clock that lags ours."""
    if sys.platform == "linux":
        clock_realtime_coarse = 5
        return time.clock_gettime_ns(clock_realtime_coarse)
    return time.time_ns() - (20_000_000 if sys.platform == "win32" else 1000)


def was_moved_in(path: str, since: int, inodes: set[int], text: str) -> bool:
    """Return whether a file is older than the call, and yet was not among the `inodes` that undo saw before it."""
    found = look(path)
    if found is None or found.st_nlink > 1:
        return False
    born = _birth_time(path)
    if _is_before(found.st_mtime_ns if born is None else born, since):
        return found.st_ino not in inodes
    # A move from another file system makes a new file with the old one's time, but so does unpacking an archive.
    return _is_before(found.st_mtime_ns, since) and bool(_MOVES.search(text))


def _is_before(moment: int, since: int) -> bool:
    """Return whether a file's time is certainly before `since`. Some file systems keep only whole seconds."""
    return moment < since - (2 * 10**9 if moment % 10**9 == 0 else 0)


def _paths_named(text: str, root: str) -> Iterator[str]:
    """Yield each path that a word of the text could stand for, from the root or from a folder that it enters."""
    words = re.findall(r"[^\s'\"`;&|<>(),=]+", text)
    with suppress(ValueError):
        lexer = shlex.shlex(text, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        words += list(lexer)
    words = [os.path.expanduser(os.path.expandvars(word)) for word in words if "\0" not in word]
    entered = [os.path.join(root, word) for verb, word in itertools.pairwise(words) if verb in ("cd", "pushd", "-C")]
    starts = list(dict.fromkeys([root, *entered]))[:8]
    for start, word in itertools.product(starts, list(dict.fromkeys(words))[:MAX_WORDS]):
        # A pattern is expanded in its last part only, which costs one listing.
        folder, name = os.path.split(os.path.join(start, word))
        if len(os.path.splitdrive(folder)[0]) > len("C:") and not within(folder, root):
            continue  # On Windows, a look at another machine's share would send it the user's credentials.
        with suppress(ValueError, re.error):
            for path in itertools.islice(glob.iglob(os.path.join(glob.escape(folder), name)), MAX_MATCHES):
                real = real_path(path)
                if not any(within(real, system) for system in ("/dev", "/proc", "/sys")):
                    yield real


def _size(path: str) -> int | None:
    """Return the size of a file, 1 for a folder that holds anything, or None if there is nothing."""
    if (found := look(path)) is None:
        return None
    if stat.S_ISDIR(found.st_mode):
        with suppress(OSError), os.scandir(path) as entries:
            return int(next(entries, None) is not None)
    return found.st_size


def _git_folders(scans: Sequence[Scan]) -> set[str]:
    """Return the folders that hold the references of the repositories in the trees and above them."""
    folders = set()
    for scan in scans:
        above = [str(folder / ".git") for folder in PurePath(scan.root).parents]
        for path in (*above, *(os.path.join(scan.root, path) for path in scan.repositories)):
            if pointer := _read_text(path).removeprefix("gitdir:").strip():  # It is a worktree or a submodule.
                path = os.path.join(os.path.dirname(path), pointer)
                path = os.path.join(path, _read_text(os.path.join(path, "commondir")).strip())
            if os.path.isdir(path):
                folders.add(real_path(path))
    return folders


def _stashes(folder: str) -> list[tuple[str, str]]:
    commits = re.findall(r"^\w+ ([0-9a-f]+) ", _read_text(os.path.join(folder, "logs/refs/stash")), re.MULTILINE)
    return [(f"the git stash {commit[:7]}", commit) for commit in commits]


def _branches(folder: str) -> list[tuple[str, str]]:
    packed = re.findall(r"^([0-9a-f]+) refs/heads/(.+)", _read_text(os.path.join(folder, "packed-refs")), re.MULTILINE)
    tips = {name: commit for commit, name in packed}
    heads = os.path.join(folder, "refs/heads")
    for above, _, names in os.walk(heads):
        for path in (os.path.join(above, name) for name in names):
            tips[path_under(path, heads)] = _read_text(path).strip()
    return [(f"the git branch {shown(name)}", commit) for name, commit in tips.items() if commit.isalnum()]


def _read_text(path: str) -> str:
    with suppress(OSError, ValueError):
        return read_start(path, _MAX_GIT_FILE).decode(errors="replace").replace("\0", "")
    return ""


def _birth_time(path: str) -> int | None:
    """Return when a file was made, if its file system knows. Python does not offer that on Linux."""
    if sys.platform == "win32":
        # A file inherits the birth time of one that it replaces, and a copy keeps its original's time of writing.
        with suppress(OSError):
            found = os.lstat(path)
            return max(found.st_ctime_ns, found.st_mtime_ns)
        return None
    if sys.platform != "linux":
        seconds = getattr(look(path), "st_birthtime", None)
        return None if seconds is None else int(seconds * 10**9)
    current_folder, no_follow, birth = -100, 0x100, 0x800
    result = ctypes.create_string_buffer(256)
    statx = getattr(_libc(), "statx", None)
    if statx is None or statx(current_folder, os.fsencode(path), no_follow, birth, result):
        return None
    seconds, nanoseconds = struct.unpack_from("qI", result, 80)
    return int(seconds * 10**9 + nanoseconds) if struct.unpack_from("I", result)[0] & birth else None


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
