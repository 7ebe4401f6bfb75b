"""Decides whether a skill's `allowed-tools` covers a call. An entry that is not understood covers nothing."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from backstay.core.tool import Tool
from backstay.guard.commands import is_simple, starts_with

# The names that other agent programs use for the built-in tools.
_ALIASES = {
    "read": ("read_file", "ls"),
    "write": ("write_file",),
    "edit": ("edit_file",),
    "multiedit": ("edit_file",),
    "glob": ("glob", "ls"),
    "bash": ("execute",),
    "shell": ("execute",),
    "askuserquestion": ("ask_user",),
}
_SUBAGENTS = ("task", "agent")


def covers(allowed: Iterable[str], tool: Tool, arguments: Mapping[str, Any]) -> bool:
    """Return whether any entry, such as `Read` or `Bash(git:*)`, allows this call."""
    for each in allowed:
        name, bracket, rest = each.partition("(")
        pattern = rest.removesuffix(")").strip() if bracket else "*"
        if _matches_name(name.strip().lower(), tool) and _matches_arguments(pattern, tool, arguments):
            return True
    return False


def _matches_name(name: str, tool: Tool) -> bool:
    own = tool.name.lower()
    if own in _ALIASES.get(name, ()) or (tool.subagent and name in _SUBAGENTS) or fnmatchcase(own, name):
        return True
    # An MCP tool goes by `mcp__server__tool` or `server/tool`, and a whole server by `mcp__server`.
    server, _, rest = name[5:].partition("__") if name.startswith("mcp__") else name.partition("/")
    return name != server and fnmatchcase(_normalized(own), _normalized(f"{server}_{rest or '*'}"))


def _normalized(name: str) -> str:
    return re.sub(r"[^a-z0-9*]+", "_", name)


def _matches_arguments(pattern: str, tool: Tool, arguments: Mapping[str, Any]) -> bool:
    if pattern == "*":
        return True
    if tool.subagent:
        return pattern == tool.name
    if isinstance(command := arguments.get("command"), str):
        prefix = re.sub(r"[: ]\*$", "", pattern)
        if prefix != pattern and "*" not in prefix:
            return starts_with(command, prefix)
        return command == pattern or (is_simple(command) and fnmatchcase(command, pattern))
    if isinstance(path := arguments.get("path"), str):
        path, pattern = posixpath.normpath(path), pattern.removeprefix("./")
        stays_inside = not path.startswith("..") and path.startswith("/") == pattern.startswith("/")
        return stays_inside and any(fnmatchcase(path, each) for each in (pattern, pattern.replace("**/", "")))
    return False
