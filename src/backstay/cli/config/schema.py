"""What `backstay.toml` may hold, and reading one such file. A mistake names its key."""

import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args, get_origin

from backstay.cli.piped import decoded
from backstay.core.agent import Mode
from backstay.core.budget import Per, Window
from backstay.core.errors import DefinitionError
from backstay.core.names import nearest
from backstay.guard.policy import Verdict

NAME = "backstay.toml"
MAX_BYTES = 256 * 1024
Data: TypeAlias = dict[str, Any]

# A dict is a table, where "*" stands for any name. A list holds such items, and one item stands for a list of it.
_BUDGET = {"usd": float, "tokens": int, "steps": int, "tool_calls": int, "seconds": float}
_MODEL = {
    **dict.fromkeys(("name", "base_url", "api_key_env"), str),
    **dict.fromkeys(("context_tokens", "max_output_tokens", "retries", "max_concurrent_requests"), int),
    **dict.fromkeys(("temperature", "timeout"), float),
    "price": dict.fromkeys(("input", "output", "cache_read", "cache_write"), float),
    "reasoning": Literal["off", "low", "medium", "high"],
    "tools": Literal["native", "text"],
    "stream": bool,
    "headers": {"*": str},
    "options": dict,
}
_TOOL = Literal["ls", "read_file", "write_file", "edit_file", "glob", "grep", "execute", "ask_user", "mcp"]
TOOLS = (
    *(name for name in get_args(_TOOL) if name != "mcp"),
    "recall",
    "remember",
    "search_memory",
    "forget",
    "load_skill",
    "read_skill_file",
)
_AGENT = {"model": [str], "instructions": str, "tools": [_TOOL], "approval": Mode, "budget": _BUDGET, "memory": bool}
SCHEMA: Data = {
    **_AGENT,
    "models": {"*": _MODEL},
    "agents": {"*": _AGENT},
    "sandbox": {
        "backend": Literal["bubblewrap", "podman", "local"],
        **{name: [str] for name in ("read", "write", "env")},
        **dict.fromkeys(("network", "write_git"), bool),
        **dict.fromkeys(("memory", "image"), str),
        "processes": int,
    },
    "undo": {
        **dict.fromkeys(("files", "snapshots"), bool),
        **dict.fromkeys(("max_file_bytes", "max_files", "max_tree_bytes"), int),
        "keep_days": float,
        "bulky": [str],
    },
    "learning": {
        **dict.fromkeys(("model", "cases"), str),
        **dict.fromkeys(("per_day", "repeats"), int),
        "unreviewed": [Literal["handwritten", "tool-output", "scripts", "allowed-tools"]],
        "budget": {"usd": float, "tokens": int},
    },
    "limits": [{"usd": float, "tokens": int, "per": Per, "window": Window, "tz": str}],
    "rules": [{"verdict": Verdict, "tool": [str], "effect": [str], "args": dict, "reason": str}],
}
_PASTED = {"= *[“”‘’]": " Use plain quotes, not curly ones.", "^```": " Remove the lines with ```."}
_KINDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false", dict: "a table"}


def text_of(path: Path) -> str:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise DefinitionError(f"{path} must be a file of at most {MAX_BYTES // 1024} KiB.")
    return decoded(path.read_bytes(), str(path)).replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


def read(path: Path) -> Data:
    text = text_of(path)
    try:
        found: Data = _checked(tomllib.loads(text), SCHEMA, "")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hints = "".join(hint for sign, hint in _PASTED.items() if re.search(sign, text, re.MULTILINE))
        raise DefinitionError(f"{path} is not valid TOML: {error}.{hints}") from None
    except DefinitionError as error:
        raise DefinitionError(f"{path}: {error}") from None
    for key in ("read", "write"):
        if paths := found.get("sandbox", {}).get(key):
            found["sandbox"][key] = [os.path.normpath(path.parent / os.path.expanduser(each)) for each in paths]
    if cases := found.get("learning", {}).get("cases"):
        found["learning"]["cases"] = os.path.normpath(path.parent / os.path.expanduser(cases))
    return found


def built(key: str, make: Callable[..., Any], *args: Any, **values: Any) -> Any:
    """The value's own checks apply too."""
    try:
        return make(*args, **values)
    except (DefinitionError, TypeError) as error:
        raise DefinitionError(f"{key}: {error}") from None


def _checked(value: Any, kind: Any, key: str) -> Any:
    if isinstance(kind, list):
        items = value if isinstance(value, list) else [value]
        return [_checked(item, kind[0], f"{key}[{n}]" if items is value else key) for n, item in enumerate(items, 1)]
    if isinstance(kind, dict):
        table: Data = {}
        for given, item in _checked(value, dict, key).items():
            name, place = given if "*" in kind else _word(given), f"{key}.{given}".lstrip(".")
            if name not in kind and "*" not in kind:
                raise DefinitionError(f"{place} is no setting.{_hint(name, kind)}")
            if name in table:
                raise DefinitionError(f"{place} is given twice. Keep one.")
            table[name] = _checked(item, kind.get(name, kind.get("*")), place)
        return table
    if get_origin(kind) is Literal:
        choices = {_word(choice): choice for choice in get_args(kind)}
        if not isinstance(value, str) or _word(value) not in choices:
            hint = nearest(str(value), get_args(kind))
            raise DefinitionError(f"{key} must be one of {', '.join(get_args(kind))}, not {value!r:.40}.{hint}")
        return choices[_word(value)]
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise DefinitionError(f"{key} must be {_KINDS[kind]}, not {value!r:.40}.")
    return value


def _word(text: str) -> str:
    return re.sub(r"[- ]", "_", text.strip().lower())


def _hint(name: str, table: Data) -> str:
    if name == "api_key":
        return " A key does not belong in this file. Name the variable that holds it, with api_key_env."
    homes = ["the top of the file, before any table"] * (name in SCHEMA)
    homes += [f"[{key}]" for key, kind in SCHEMA.items() if isinstance(kind, dict) and name in kind]
    moved = f" It belongs in {homes[0]}." if homes else ""
    return moved or nearest(name, table) or f" The settings here are {', '.join(table)}."
