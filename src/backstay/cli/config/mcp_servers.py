"""The built-in agent's MCP servers, from the `mcpServers` JSON that other programs read too."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backstay.cli.config import trust
from backstay.cli.config.schema import Data, text_of
from backstay.cli.console import note
from backstay.core.errors import DefinitionError, InvalidInput

if TYPE_CHECKING:
    from backstay.integrations.mcp import McpServer

USER_NAME, PROJECT_NAME = "mcp.json", ".mcp.json"
_STRING = r'("(?:[^"\\\n]|\\.)*"?)'
_SYNONYMS = {
    "serverurl": "url",
    "httpurl": "url",
    "environment": "env",
    "alwaysallow": "autoapprove",
    "tools": "includetools",
    "enabledtools": "includetools",
    "disabledtools": "excludetools",
}


def read(path: Path) -> dict[str, Data]:
    """The servers that are not disabled, as they are written. Comments and trailing commas are allowed."""
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text_of(path))  # pasted with a README's fence
    text = re.sub(rf"(?s){_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", lambda m: m[1] or "\n" * m[0].count("\n"), text)
    text = re.sub(rf"{_STRING}|,(?=\s*[\]}}])", lambda m: m[1] or "", text).strip(" ")
    try:
        found = json.loads(f"{{{text}}}" if text.lstrip()[:1] in ('"', "") else text)  # a fragment, as READMEs show
    except (ValueError, RecursionError) as error:
        hint = " Use plain quotes, not curly ones." if re.search("[“”]", text) else ""
        raise DefinitionError(f"{path} is not valid JSON: {error}.{hint}") from None
    for wrapper in ("mcp", "mcpservers", "servers"):
        if isinstance(found, dict) and isinstance(inner := _keys(found).get(wrapper), dict):
            is_server = any(isinstance(_keys(inner).get(key), str | list) for key in ("command", "url"))
            found = found if is_server else inner
    if isinstance(found, dict):  # JSON has no comments, so people write them as keys
        found = {name: each for name, each in found.items() if not name.startswith(("//", "#", "$", "_comment"))}
    if not isinstance(found, dict) or not all(isinstance(each, dict) for each in found.values()):
        raise DefinitionError(f'{path} must hold {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.')
    return {
        name: each for name, each in found.items() if _is_on(each, "enabled", True) and not _is_on(each, "disabled")
    }


def _is_on(server: Data, switch: str, unset: bool = False) -> bool:
    return str(_keys(server).get(switch, unset)).strip().lower() in ("true", "yes", "on", "1")


def needing_trust(servers: dict[str, Data]) -> dict[tuple[str, ...], Any]:
    """All of a project's: a command runs outside the sandbox, and an address is sent variables and files."""
    return {("mcpServers", name): values for name, values in servers.items()}


def toolsets(folder: Path) -> "list[McpServer]":
    """The project's server replaces the user's of that name. One that cannot be used is reported and left out."""
    made, own = {}, trust.user_file().with_name(USER_NAME)
    for path in filter(None, (own if own.exists() else None, trust.project_file(folder, PROJECT_NAME))):
        try:
            servers = read(path)
        except (DefinitionError, InvalidInput, OSError) as error:
            note(f"MCP servers are left out: {error}", "yellow")
            continue
        if servers and path != own and not trust.is_trusted(path, needing_trust(servers)):
            note(f"{path} is not trusted, so its servers are ignored. To review them, run `backstay trust`.", "yellow")
            continue
        taken: dict[str, str] = {}
        for name, values in servers.items():
            try:
                server = _server(name, _keys(values), path.parent, folder)
                if (first := taken.setdefault(server.name, name)) != name:
                    raise DefinitionError(f"its tools would be named like those of {first}. Rename one.")
                made[server.name] = server
            except (DefinitionError, InvalidInput, ImportError) as error:
                note(f"{path}: {name} is left out: {error}", "yellow")
    return list(made.values())


def _keys(table: Data) -> Data:
    plain = {re.sub(r"[\s_-]", "", key).lower(): value for key, value in table.items()}
    return {_SYNONYMS.get(key, key): value for key, value in plain.items() if value is not None}


def _server(name: str, values: Data, home: Path, folder: Path) -> "McpServer":
    from backstay.integrations.mcp import McpServer

    def variable(match: re.Match[str]) -> str:
        known = {**os.environ, "workspaceFolder": str(folder), "userHome": str(Path.home())}
        if (value := known.get(match[1]) or (known.get(match[1]) if match[2] is None else match[2])) is None:
            raise DefinitionError(f"{match[0]} has no value. Set a variable, and name it as in ${{API_KEY}}.")
        return value

    def text(value: Any) -> str:
        if isinstance(value, dict | list):
            raise DefinitionError("a list or an object stands where text belongs.")
        given = value if isinstance(value, str) else json.dumps(value)
        return re.sub(r"\$\{(?:env:)?([^${}]+?)(?::-([^${}]*))?\}", variable, os.path.expanduser(given))

    def texts(key: str) -> list[str]:
        given = values.get(key, [])
        return [text(each) for each in (given if isinstance(given, list) else [given])]

    def table(key: str) -> dict[str, str]:
        if not isinstance(given := values.get(key, {}), dict):
            raise DefinitionError(f'{key} must be an object, as in {{"NAME": "value"}}.')
        return {name: text(value) for name, value in given.items() if value is not None}

    if str(values.get("type", values.get("transport"))).strip().lower() == "sse":
        raise DefinitionError("the old SSE transport is not spoken. Use its streamable HTTP address, often /mcp.")
    if "envfile" in values:
        raise DefinitionError('envFile is not read. Name the variables in env, as in {"API_KEY": "${API_KEY}"}.')
    if command := texts("command"):
        # Not the project's folder, for the user's own servers: `npx` and `python -m` prefer what they find there.
        cwd = home / text(values.get("cwd", ""))
        try:
            whole = len(command) > 1 or (cwd / command[0]).is_file()
            command = command if whole else shlex.split(command[0])
        except (ValueError, OSError) as error:
            raise DefinitionError(f"its command cannot be read ({error}). Put its arguments in args.") from None
        where: Data = {"command": [*command, *texts("args")], "env": table("env"), "cwd": cwd}
    elif "url" in values:
        where = {"url": text(values["url"]), "headers": table("headers")}
    else:
        raise DefinitionError("it needs a command or a url.")
    try:
        timeout = float(text(values.get("timeout", 120)))
    except ValueError:
        raise DefinitionError("its timeout must be a number of seconds.") from None
    wanted = texts("includetools") if "includetools" in values else ["*"]
    portable = re.sub(r"[^A-Za-z0-9-]+", "_", name if name[:1].isalpha() and name.isascii() else f"mcp_{name}")
    return McpServer(
        portable[:32].strip("_"),
        **where,
        tools=[*wanted, *(f"!{each}" for each in texts("excludetools"))] if wanted else [],
        trust_hints=_is_on(values, "trusthints"),
        approval=[f"!{each}" for each in texts("autoapprove")] or True,
        timeout=timeout / 1000 if timeout >= 5000 else timeout,  # some programs count milliseconds
        required=False,
    )
