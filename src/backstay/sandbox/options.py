"""Validates the options of the backends. An ambiguous value is refused, since it might weaken the isolation."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from backstay.core.budget import check_amount
from backstay.core.errors import DefinitionError

StrPath: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = StrPath | Iterable[StrPath] | None
Environment: TypeAlias = Mapping[str, StrPath] | Iterable[str] | None


def path_of(name: str, given: object) -> str:
    path = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not (isinstance(path, str) and path) or "\0" in path:
        raise DefinitionError(f"{name} takes a path, as a Path or a string that is not empty, not {given!r:.80}.")
    return path


def paths_of(name: str, given: Paths) -> list[str]:
    return [path_of(name, one) for one in _listed(given)]


def flag(name: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise DefinitionError(f"{name} must be True or False, not {given!r:.80}.")
    return given


def variables(env: Environment) -> dict[str, str]:
    """Return the variables for commands. A mapping gives values, and a list names those to take from this process."""
    found = {}
    for name in _listed(env):
        if not (isinstance(name, str) and re.fullmatch("[^=\0]+", name)):
            raise DefinitionError("env takes a mapping from names to values, or a list of names. A name has no =.")
        if isinstance(env, Mapping) or name in os.environ:
            value = env[name] if isinstance(env, Mapping) else os.environ[name]
            found[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
            if not isinstance(found[name], str) or "\0" in found[name]:
                raise DefinitionError(f"env: the value of {name} must be a string without NUL, or a Path.")
    return found


def size_in_bytes(size: int | str | None) -> int | None:
    """Return a memory limit in bytes, given a number or a size such as "512m"."""
    if isinstance(size, str):
        if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:i?b)?", size.strip().lower())):
            raise DefinitionError(f"memory must be a number of bytes or a size such as '512m' or '4g', not {size!r}.")
        size = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
    check_amount("memory", size, whole=True, positive=True)
    if size is not None and size < 2**23:
        raise DefinitionError(f"memory is {size} bytes, too little to start a shell. Give a size such as '512m'.")
    return size


def _listed(given: object) -> list[object]:
    """Return None, one value or several values as a list."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [given]
