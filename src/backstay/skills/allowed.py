"""Whether `allowed-tools` covers a call. What is not understood covers nothing."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from backstay.core.tool import Tool
from backstay.guard.commands import is_simple, starts_with

# What other agents call our tools.
_COMMON = {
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
    for each in allowed:
        name, bracket, rest = each.partition("(")
        pattern = rest.removesuffix(")").strip() if bracket else "*"
        if _names(name.strip().lower(), tool) and _fits(pattern, tool, arguments):
            return True
    return False


def _names(name: str, tool: Tool) -> bool:
    own = tool.name.lower()
    if own in _COMMON.get(name, ()) or (tool.subagent and name in _SUBAGENTS) or fnmatchcase(own, name):
        return True
    # An MCP tool goes by `mcp__server__tool` or `server/tool`, and a whole server by `mcp__server`.
    server, _, rest = name[5:].partition("__") if name.startswith("mcp__") else name.partition("/")
    return name != server and fnmatchcase(_plain(own), _plain(f"{server}_{rest or '*'}"))


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9*]+", "_", name)


def _fits(pattern: str, tool: Tool, arguments: Mapping[str, Any]) -> bool:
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
        stays = not path.startswith("..") and path.startswith("/") == pattern.startswith("/")
        return stays and any(fnmatchcase(path, each) for each in (pattern, pattern.replace("**/", "")))
    return False
