"""Finds skills in folders, and reads the files beside them. It follows no link out of the given folders."""

import functools
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from backstay.core.errors import InvalidInput, ToolError
from backstay.skills.format import MAX_SKILL, Skill, parse

MAX_SKILLS = 1000
MAX_FILE = 16 * 2**20
_MAX_DEPTH = 4
_MAX_FOLDERS = 5000
_SCANS_KEPT = 32
# Upper bounds on the resolution of file times in nanoseconds: usually, and on disks that count whole seconds.
_TICK = 10**8
_COARSE_TICK = 3 * 10**9
_SKIPPED = ("node_modules", "__pycache__")


class Problem(NamedTuple):
    """A skill or folder that cannot be read, and the reason."""

    path: Path
    reason: str


def find(folders: Sequence[Path]) -> tuple[dict[str, Skill], list[Problem]]:
    """Return the skills in these folders by name, and the problems that were met.

    If two skills have the same name, the one in the earlier folder is used.
    """
    last = _last_scan(tuple(folders))
    scan = last[0] if last else None
    if scan is None or not scan.is_current():
        scan = _Scan(folders)
        last[:] = [scan]
    return dict(scan.skills), list(scan.problems)


@functools.lru_cache(_SCANS_KEPT)
def _last_scan(_: tuple[Path, ...]) -> "list[_Scan]":
    """Return the cache slot for these folders: a list that holds their latest scan, if there is one."""
    return []


class _Scan:
    """One reading of the folders. It is current while every folder, link and file that it saw has the same stamp."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.skills: dict[str, Skill] = {}
        self.problems: list[Problem] = []
        self._stamps: dict[str, object] = {}
        self._began = time.time_ns()
        self._is_cacheable = True
        self._roots = [Path(os.path.realpath(self._watch(each))) for each in folders]
        for path in dict.fromkeys(path for root in self._roots for path in self._skill_files(root)):
            if len(self.skills) == MAX_SKILLS:
                self._report(path, f"Only {MAX_SKILLS:,} skills are read. Split them among agents.")
                break
            try:
                self._read(self._watch(path))
            except InvalidInput as error:
                self._report(path, str(error))
            except OSError as error:
                self._report(path, error.strerror or str(error))
                self._is_cacheable = False  # The cause may go away without changing a stamp.

    def is_current(self) -> bool:
        return self._is_cacheable and all(_stamp(path) == stamp for path, stamp in self._stamps.items())

    def _watch(self, path: Path) -> Path:
        stamp = _stamp(path)
        self._stamps.setdefault(str(path), stamp)
        # Two changes within one tick of the file system's clock leave one stamp. Some disks count whole seconds.
        if stamp and self._began - stamp[0] < (_TICK if stamp[0] % 10**9 else _COARSE_TICK):
            self._is_cacheable = False
        return path

    def _report(self, path: Path, reason: str) -> None:
        self.problems.append(Problem(path, reason))

    def _read(self, path: Path) -> None:
        if path.is_symlink() and path.resolve().name == path.name and path.resolve().parent in self._roots:
            return  # It is read in its own folder.
        if not path.is_file() or not path.resolve().is_relative_to(path.parent):
            raise InvalidInput("It is no file of its folder. Put the file itself there.")
        with path.open("rb") as file:
            skill = parse(file.read(MAX_SKILL + 1), path.parent.name, path)
        if (first := self.skills.setdefault(skill.name, skill)) is not skill:
            raise InvalidInput(f"{first.path} already has the name {skill.name!r}. Rename one.")

    def _skill_files(self, root: Path) -> Iterator[Path]:
        pending, seen = [(root, 0)], {root}
        for folder, depth in pending:
            try:
                entries = sorted(os.scandir(self._watch(folder)), key=lambda each: each.name)
            except OSError as error:
                self._report(folder, f"{error.strerror}. Give a folder that holds skills.")
                self._is_cacheable &= isinstance(error, FileNotFoundError)
                continue
            if own := next((each for each in entries if each.name.lower() == "skill.md"), None):
                yield Path(own.path)
                continue
            for each in entries if depth < _MAX_DEPTH else ():
                if each.name.startswith(".") or each.name in _SKIPPED:
                    continue
                if not os.path.isdir(self._watch(Path(each.path)) if each.is_symlink() else each):
                    continue
                below = Path(os.path.realpath(each))
                if not any(below.is_relative_to(other) for other in self._roots):
                    self._report(Path(each.path), f"It links to {below}. To use that folder, give it too.")
                elif len(seen) == _MAX_FOLDERS:
                    self._report(root, f"It has over {_MAX_FOLDERS:,} folders. Give the skills' own folder.")
                    return
                elif below not in seen:
                    seen.add(below)
                    pending.append((below, depth + 1))


def _stamp(path: str | Path) -> tuple[int, ...] | None:
    """Return values that change whenever the path does, or None if it is missing.

    The first is the time of the last change. On Windows that is `st_mtime`.
    """
    try:
        found = os.stat(path)
    except OSError:
        return None
    return max(found.st_ctime_ns, found.st_mtime_ns), found.st_ctime_ns, found.st_mtime_ns, found.st_ino, found.st_size


def files_of(skill: Skill) -> Iterator[str]:
    """Yield the relative paths of the files beside a skill, except hidden ones."""
    if skill.path is None:
        return
    for folder, below, names in os.walk(skill.path.parent):
        below[:] = sorted(each for each in below if not each.startswith(".") and each not in _SKIPPED)
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path.relative_to(skill.path.parent).as_posix() for path in paths if path != skill.path)


def read_beside(skill: Skill, name: str) -> bytes:
    """Return the content of a file in a skill's folder. Raises `ToolError` if it is missing, hidden or too large."""
    try:
        if skill.path and (path := (skill.path.parent / name).resolve()).is_file():
            is_hidden = any(part.startswith(".") for part in path.relative_to(skill.path.parent).parts)
            if path.stat().st_size > MAX_FILE:
                raise ToolError(f"{name} is over {MAX_FILE // 2**20} MiB, which is too large to read.")
            if not is_hidden:
                return path.read_bytes()
    except (ValueError, OSError, RuntimeError):  # outside the folder, not a path, or a loop of links
        pass
    raise ToolError(f"The skill {skill.name!r} has no file {name!r:.200}. Loading the skill lists its files.")
