"""Reads a sandbox's `.gitignore` files, and says which paths a search leaves out."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from backstay.core.paths import join, parts
from backstay.core.text import format_of
from backstay.sandbox.base import Sandbox
from backstay.sandbox.blocking_work import off_loop
from backstay.sandbox.errors import SandboxError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_BYTES = 256 * 2**10  # of one file
MAX_WILDCARDS = 4  # in one pattern; each more multiplies the time that a match can take
_BATCH = 200
# pathspec lets a pattern match a path through one of its folders, so `!src` would bring back every file under `src`.
# git judges each name by itself. A mark at the end of both the pattern and the path makes pathspec do that too.
_FILE, _FOLDER = "\ue000", "\ue001"
_SET = re.compile(r"\\.|\[(?P<members>[!^]?+\]?+(?:\[:[a-z]++:\]|[^\]])*+)(?P<end>\])?")
_CLASS = re.compile(r"\[:([a-z]+):\]")
_CLASSES = {"alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "lower": "a-z", "upper": "A-Z", "space": " \t"}


class IgnoreRules:
    """The patterns of each folder. As in git, the nearest file decides, and nothing in an ignored folder comes back."""

    def __init__(self) -> None:
        self.by_folder: dict[str, GitIgnoreSpec] = {}
        self._folders: dict[str, bool] = {".": False}

    def add(self, folder: str, data: bytes) -> None:
        """Add a folder's patterns. Those of the folders above it must have been added."""
        if not data or (form := format_of(data)) is None:
            return
        from pathspec import GitIgnoreSpec

        valid = []
        for line in filter(None, map(_marked, form.readable(data[:MAX_BYTES]).split("\n"))):
            with suppress(ValueError, re.error):  # git passes over an invalid pattern too.
                if line.replace("**", "*").count("*") <= MAX_WILDCARDS:
                    GitIgnoreSpec.from_lines([line])
                    valid.append(line)
        self.by_folder[folder] = GitIgnoreSpec.from_lines(valid)

    def ignores(self, file: str) -> bool:
        """Return whether a file is left out. Its path is relative to the root."""
        if not self.by_folder:
            return False
        file = file.removeprefix("./")
        return self.ignores_folder(_parent(file)) or self._matches(file, _FILE)

    def ignores_folder(self, folder: str) -> bool:
        if folder not in self._folders:
            for each in _down_to(folder)[1:]:
                if each not in self._folders:
                    self._folders[each] = self._folders[_parent(each)] or self._matches(each, _FOLDER)
        return self._folders[folder]

    def search_anyway(self, folder: str) -> None:
        """Drop the patterns so far, since the search was asked to start in a folder that they leave out."""
        self.by_folder.clear()
        self._folders = dict.fromkeys(_down_to(folder), False)

    def _matches(self, path: str, mark: str) -> bool:
        for folder in reversed(_down_to(_parent(path))):
            if spec := self.by_folder.get(folder):
                rest = path if folder == "." else path[len(folder) + 1 :]
                if (verdict := spec.check_file(rest + mark, separators=["/"]).include) is not None:
                    return verdict
        return False


async def load(sandbox: Sandbox, start: str, files: Iterable[str]) -> IgnoreRules:
    """Return the rules for these files, which are relative to the resolved folder `start`."""
    start = start.removeprefix("./")
    rules = IgnoreRules()
    excluded = b""
    with suppress(SandboxError):
        excluded = await sandbox.read(".git/info/exclude", 0, MAX_BYTES)
    for folder in _down_to(start):
        if rules.ignores_folder(folder):
            rules.search_anyway(folder)
        data = b""
        with suppress(SandboxError):
            data = await sandbox.read("./" + join(folder, ".gitignore"), 0, MAX_BYTES)
        await off_loop(rules.add, folder, excluded + b"\n" + data if folder == "." and excluded else data)

    def folders_by_depth() -> list[list[str]]:
        levels: dict[int, list[str]] = {}
        for below in {each for parent in set(map(_parent, files)) for each in _down_to(parent)[1:]}:
            levels.setdefault(below.count("/"), []).append(join(start, below))
        return [levels[depth] for depth in sorted(levels)]

    def add_all(folders: list[str], contents: list[bytes]) -> None:
        for folder, data in zip(folders, contents, strict=False):
            rules.add(folder, data)

    def searched(folders: list[str]) -> list[str]:
        return [folder for folder in folders if not rules.ignores_folder(folder)]

    for level in await off_loop(folders_by_depth):
        waiting = await off_loop(searched, level)
        while waiting:
            contents = await sandbox._read_some([f"{folder}/.gitignore" for folder in waiting[:_BATCH]])
            await off_loop(add_all, waiting, contents)
            del waiting[: len(contents)]
    return rules


def _marked(line: str) -> str:
    """Return a pattern that matches only a marked name, or "" for a line that holds no pattern."""
    pattern = line if line.endswith("\\ ") else line.rstrip(" ")
    if pattern.strip("!/") == "" or pattern.endswith("\\"):
        return ""
    marks = _FOLDER if pattern.endswith("/") else _FILE + _FOLDER
    pattern = pattern.removesuffix("/")
    try:
        translated = _SET.sub(_as_plain_set, pattern)
    except ValueError:
        return ""
    if "/" in pattern and "/" not in translated:
        translated = re.sub("^!?", r"\g<0>/", translated)
    pattern = translated
    if pattern.endswith("/**"):
        pattern += "/*"
    return f"{pattern}[{marks}]"


def _as_plain_set(found: re.Match[str]) -> str:
    """Return a set without what pathspec would misread. Raise `ValueError` if it is open or has an unknown class."""
    if found["members"] is None:  # It is an escaped character.
        return found[0]
    if not found["end"] or not set(_CLASS.findall(found["members"])) <= _CLASSES.keys():
        raise ValueError(found[0])
    # A slash in a set matches nothing, and no name has a NUL.
    return f"[{_CLASS.sub(lambda named: _CLASSES[named[1]], found['members'])}]".replace("/", "\0")


def _parent(path: str) -> str:
    return posixpath.dirname(path) or "."


def _down_to(folder: str) -> list[str]:
    """Return the root, and each folder from there down to this one."""
    names = parts(folder)
    return [".", *("/".join(names[:depth]) for depth in range(1, len(names) + 1))]
