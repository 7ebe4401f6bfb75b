"""Skills in folders, and the files beside them. No link leads out of the folders that were given."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from backstay.core.errors import InvalidInput, ToolError
from backstay.skills.format import MAX_SKILL, Skill, parse

MAX_SKILLS = 1000
MAX_FILE = 16 * 2**20
_MAX_DEPTH = 4
_MAX_FOLDERS = 5000
_SKIPPED = ("node_modules", "__pycache__")


class Problem(NamedTuple):
    path: Path
    reason: str


def find(folders: Sequence[Path]) -> tuple[dict[str, Skill], list[Problem]]:
    """By name. Of two skills with one name, the one in the earlier folder counts."""
    skills, problems, roots = dict[str, Skill](), list[Problem](), [each.resolve() for each in folders]
    for path in dict.fromkeys(path for root in roots for path in _skill_files(root, roots, problems)):
        try:
            if len(skills) == MAX_SKILLS:
                problems.append(Problem(path, f"Only {MAX_SKILLS:,} skills are read. Split them among agents."))
                break
            if not path.is_file() or not path.resolve().is_relative_to(path.parent):
                raise InvalidInput("It is no file of its folder. Put the file itself there.")
            stat = path.stat()
            skill = _read(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
            if (first := skills.setdefault(skill.name, skill)) is not skill:
                raise InvalidInput(f"{first.path} already has the name {skill.name!r}. Rename one.")
        except (InvalidInput, OSError) as error:
            problems.append(Problem(path, getattr(error, "strerror", None) or str(error)))
    return skills, problems


@functools.lru_cache(2 * MAX_SKILLS)
def _read(path: Path, _: object) -> Skill:
    with path.open("rb") as file:
        return parse(file.read(MAX_SKILL + 1), path.parent.name, path)


def _skill_files(root: Path, roots: Sequence[Path], problems: list[Problem]) -> Iterator[Path]:
    pending, seen = [(root, 0)], {root}
    for folder, depth in pending:
        try:
            entries = sorted(os.scandir(folder), key=lambda each: each.name)
        except OSError as error:
            problems.append(Problem(folder, f"{error.strerror}. Give a folder that holds skills."))
            continue
        if own := next((each for each in entries if each.name.lower() == "skill.md"), None):
            yield Path(own.path)
            continue
        for each in entries if depth < _MAX_DEPTH else ():
            if each.name.startswith(".") or each.name in _SKIPPED or not os.path.isdir(each):
                continue
            below = Path(os.path.realpath(each))
            if not any(below.is_relative_to(other) for other in roots):
                problems.append(Problem(Path(each.path), f"It links to {below}. To use that folder, give it too."))
            elif len(seen) == _MAX_FOLDERS:
                problems.append(Problem(root, f"It has over {_MAX_FOLDERS:,} folders. Give the skills' own folder."))
                return
            elif below not in seen:
                seen.add(below)
                pending.append((below, depth + 1))


def files_of(skill: Skill) -> Iterator[str]:
    """The files beside a skill, but for hidden ones."""
    if skill.path is None:
        return
    for folder, below, names in os.walk(skill.path.parent):
        below[:] = sorted(each for each in below if not each.startswith(".") and each not in _SKIPPED)
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path.relative_to(skill.path.parent).as_posix() for path in paths if path != skill.path)


def read_beside(skill: Skill, name: str) -> bytes:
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
