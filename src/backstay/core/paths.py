"""Matches paths and names against patterns, as text and with no I/O.

There are three kinds of pattern, each built on the one before:

- A wildcard (`matches_wildcard`) matches a whole name. Its `*` matches any text, including `/`.
- A target pattern (`matches_target`) is a wildcard or a folder. It selects the targets of actions.
- A `Glob` applies a wildcard to each name in a path, so only `**` crosses folders. Sandboxes use it for files.
"""

import os
import re
from fnmatch import fnmatchcase

from backstay.core.errors import InvalidInput

MAX_ALTERNATIVES = 64
# A search skips these folders, unless it starts inside one or its pattern names it.
SKIPPED_BY_SEARCH = frozenset(
    {".git", ".hg", ".svn", ".venv", "venv", "node_modules", "__pycache__", ".tox"}
    | {".mypy_cache", ".pytest_cache", ".ruff_cache"}
)
# The `re` module compiles these on first use, which keeps importing cheap.
_BRACES = r"\{([^{}]*,[^{}]*)\}"
_NOT_PORTABLE = r"(?a)(?:\[.*\]|[^\w.-])+"
_WILDCARD = r"[*?\[]"


def within(path: str, folder: str) -> bool:
    """Return whether the path is the folder or lies under it. On Windows, either kind of slash separates names."""
    if os.sep != "/":
        path, folder = path.replace(os.sep, "/"), folder.replace(os.sep, "/")
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def join(folder: str, name: str) -> str:
    """Return the path of a name in a folder, with no leading `./`."""
    return name if folder == "." else f"{folder}/{name}"


def parts(path: str) -> list[str]:
    """Return the names in a path, leaving out empty ones and `.`."""
    return [part for part in path.split("/") if part not in ("", ".")]


def matches_wildcard(name: str, pattern: str) -> bool:
    """Return whether a name matches a case-sensitive pattern of `*`, `?` and `[a-z]`.

    A pattern always matches its own text, because names such as `[id].tsx` are common.
    """
    return name == pattern or fnmatchcase(name, pattern)


def matches_target(target: str, pattern: str) -> bool:
    """Return whether the pattern is the target's name, a wildcard that matches it, or a folder above it."""
    return within(target, pattern) or matches_wildcard(target, pattern)


def target_prefix(pattern: str) -> str:
    """Return text that begins every target that the pattern matches, for looking targets up in an index."""
    return re.split(_WILDCARD, pattern.rstrip("/"), maxsplit=1)[0]


class Glob:
    """Path patterns of `*`, `?`, `[a-z]`, `**` and `{a,b}`. A path matches if any of the patterns matches it.

    Matching goes one folder at a time, so no pattern can backtrack for long. Braces that expand to more than
    `MAX_ALTERNATIVES` patterns raise `InvalidInput`.
    """

    def __init__(self, *patterns: str) -> None:
        self.alternatives = [parts(expanded) for pattern in patterns for expanded in _expand_braces(pattern)]
        self.skipped = SKIPPED_BY_SEARCH.difference(*self.alternatives)

    def matches(self, path: str) -> bool:
        """Return whether the whole path matches."""
        name = path.rpartition("/")[2]  # Most paths fail on their last name, so that is checked first.
        likely = (pattern for pattern in self.alternatives if not pattern or matches_wildcard(name, pattern[-1]))
        return any(len(pattern) in _positions(pattern, path) for pattern in likely)

    def may_match_under(self, folder: str) -> bool:
        """Return whether some path under the folder could match."""
        return any(_positions(pattern, folder) - {len(pattern)} for pattern in self.alternatives)

    def loosened(self) -> list[list[str]]:
        """Return patterns that match at least the same paths, in syntax that `find` and ripgrep read alike."""
        return [
            [part if part == "**" else re.sub(_NOT_PORTABLE, "*", part) for part in pattern]
            for pattern in self.alternatives
        ]

    def start(self) -> str:
        """Return the deepest folder that holds every match."""
        names = []
        for level in zip(*(pattern[:-1] for pattern in self.alternatives), strict=False):
            if len(set(level)) > 1 or re.search(_WILDCARD, level[0]):
                break
            names.append(level[0])
        return "/".join(names) or "."

    def under_start(self) -> "Glob":
        """Return the same patterns, relative to `start()`."""
        depth = len(parts(self.start()))
        rest = Glob()
        rest.alternatives = [pattern[depth:] for pattern in self.alternatives]
        rest.skipped = self.skipped
        return rest


def _positions(pattern: list[str], path: str) -> set[int]:
    """Return every position in the pattern that can be reached by consuming the path."""
    positions = _past_double_stars(pattern, {0})
    for name in parts(path):
        staying = {n for n in positions if n < len(pattern) and pattern[n] == "**"}
        advancing = {n + 1 for n in positions if n < len(pattern) and matches_wildcard(name, pattern[n])}
        positions = _past_double_stars(pattern, staying | advancing)
        if not positions:
            break
    return positions


def _past_double_stars(pattern: list[str], positions: set[int]) -> set[int]:
    """Add the positions that are reached when a `**` matches no folder, and return the set."""
    for n in range(len(pattern) - 1):
        if n in positions and pattern[n] == "**":
            positions.add(n + 1)
    return positions


def _expand_braces(pattern: str) -> list[str]:
    done: list[str] = []
    waiting = [pattern]
    while waiting:
        one = waiting.pop()
        if braces := re.search(_BRACES, one):
            waiting += [one[: braces.start()] + choice + one[braces.end() :] for choice in braces[1].split(",")]
        else:
            done.append(one)
        if len(done) + len(waiting) > MAX_ALTERNATIVES:
            raise InvalidInput(f"The braces give over {MAX_ALTERNATIVES} patterns. Use * instead.")
    return done
