"""Reads the built-in agent's MCP servers from the `mcpServers` JSON that other programs read too."""

import json
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from backstay import DefinitionError, InvalidInput
from backstay.cli.config import trust
from backstay.cli.config.files import Data, project_file, read_text, user_file
from backstay.cli.console import note

if TYPE_CHECKING:
    from backstay.integrations.mcp import McpServer, OAuth

USER_NAME = "mcp.json"
PROJECT_NAME = ".mcp.json"
# Matches a JSON string, so that what looks like a comment or a comma inside one is left alone.
_STRING = r'("(?:[^"\\\n]|\\.)*"?)'
# The addresses that a token may be sent to.
_FIT_FOR_TOKENS = r"(?i)\s*(https://|http://(localhost|127\.0\.0\.1|\[::1\])([:/]|$))"
# Other programs' names for the same keys.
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
    """Return the servers of a file that are not disabled, as written. Comments and trailing commas are allowed."""
    text = _to_strict_json(read_text(path))
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " Use plain quotes, not curly ones." if re.search("[“”]", text) else ""
        raise DefinitionError(f"{path} is not valid JSON: {error}.{hint}") from None
    for wrapper in ("mcp", "mcpservers", "servers"):
        if isinstance(found, dict) and isinstance(inner := _normalize_keys(found).get(wrapper), dict):
            is_server = any(isinstance(_normalize_keys(inner).get(key), str | list) for key in ("command", "url"))
            if not is_server:  # A server may itself be named "mcp" or "servers".
                found = inner
    if isinstance(found, dict):  # JSON has no comments, so people write them as keys.
        found = {name: each for name, each in found.items() if not name.startswith(("//", "#", "$", "_comment"))}
    if not isinstance(found, dict) or not all(isinstance(each, dict) for each in found.values()):
        raise DefinitionError(f'{path} must hold {{"mcpServers": {{"NAME": {{"command": ...}}}}}}.')
    return {
        name: each
        for name, each in found.items()
        if _is_on(each, "enabled", default=True) and not _is_on(each, "disabled")
    }


def _to_strict_json(text: str) -> str:
    """Remove a README's code fence, comments and trailing commas, and put braces around a fragment."""
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    # A comment leaves its line ends behind, so that an error's line number stays right.
    text = re.sub(rf"(?s){_STRING}|//[^\n]*|/\*.*?(?:\*/|\Z)", lambda m: m[1] or "\n" * m[0].count("\n"), text)
    text = re.sub(rf"{_STRING}|,(?=\s*[\]}}])", lambda m: m[1] or "", text).strip(" ")
    is_fragment = text.lstrip()[:1] in ('"', "")
    return f"{{{text}}}" if is_fragment else text


def _is_on(server: Data, switch: str, *, default: bool = False) -> bool:
    return str(_normalize_keys(server).get(switch, default)).strip().lower() in ("true", "yes", "on", "1")


def needing_trust(servers: dict[str, Data]) -> trust.RiskySettings:
    """Return the settings that need trust, which are all of a project's servers.

    A command runs outside the sandbox, and an address is sent variables and files.
    """
    return {("mcpServers", name): values for name, values in servers.items()}


def toolsets(folder: Path) -> "list[McpServer]":
    """Return the user's servers and the project's trusted ones, which replace any of the same name.

    A server that cannot be used is reported and left out.
    """
    users_path = user_file().with_name(USER_NAME)
    paths = [users_path] if users_path.exists() else []
    if projects_path := project_file(folder, PROJECT_NAME):
        paths.append(projects_path)
    by_name = {}
    for path in paths:
        try:
            servers = read(path)
        except (DefinitionError, InvalidInput, OSError) as error:
            note(f"MCP servers are left out: {error}", "yellow")
            continue
        if servers and path != users_path and not trust.is_trusted(path, needing_trust(servers)):
            note(f"{path} is not trusted, so its servers are ignored. To review them, run `backstay trust`.", "yellow")
            continue
        taken: dict[str, str] = {}
        for name, values in servers.items():
            try:
                server = _build_server(name, _normalize_keys(values), file_folder=path.parent, folder=folder)
                if (first := taken.setdefault(server.name, name)) != name:
                    raise DefinitionError(f"its tools would be named like those of {first}. Rename one.")
                by_name[server.name] = server
            except (DefinitionError, InvalidInput, ImportError) as error:
                note(f"{path}: {name} is left out: {error}", "yellow")
    return list(by_name.values())


def require_extra() -> None:
    """Raise `DefinitionError`, which a command reports as misuse, unless the extra `mcp` is installed."""
    try:
        import backstay.integrations.mcp  # noqa: F401
    except ImportError as error:
        raise DefinitionError(str(error)) from None


def _normalize_keys(table: Data) -> Data:
    """Return the table with its keys in lower case, without separators or synonyms, and without null values."""
    plain = {re.sub(r"[\s_-]", "", key).lower(): value for key, value in table.items()}
    return {_SYNONYMS.get(key, key): value for key, value in plain.items() if value is not None}


def _build_server(name: str, values: Data, *, file_folder: Path, folder: Path) -> "McpServer":
    """Return the server that one entry describes, with its variables expanded. `folder` is the working folder."""
    from backstay.integrations.mcp import McpServer

    def expand_variable(match: re.Match[str]) -> str:
        known = {**os.environ, "workspaceFolder": str(folder), "userHome": str(Path.home())}
        value, default = known.get(match[1]), match[2]
        if not value and default is not None:
            return default
        if value is None:
            raise DefinitionError(f"{match[0]} has no value. Set a variable, and name it as in ${{API_KEY}}.")
        return value

    def text(value: Any) -> str:
        if isinstance(value, dict | list):
            raise DefinitionError("a list or an object stands where text belongs.")
        given = value if isinstance(value, str) else json.dumps(value)
        return re.sub(r"\$\{(?:env:)?([^${}]+?)(?::-([^${}]*))?\}", expand_variable, os.path.expanduser(given))

    def texts(key: str) -> list[str]:
        given = values.get(key, [])
        return [text(each) for each in (given if isinstance(given, list) else [given])]

    def table(key: str) -> dict[str, str]:
        if not isinstance(given := values.get(key, {}), dict):
            raise DefinitionError(f'{key} must be an object, as in {{"NAME": "value"}}.')
        return {name: text(value) for name, value in given.items() if value is not None}

    if "envfile" in values:
        raise DefinitionError('envFile is not read. Name the variables in env, as in {"API_KEY": "${API_KEY}"}.')
    if command := texts("command"):
        # The user's own servers do not start in the project's folder: `npx` and `python -m` prefer what is there.
        cwd = file_folder / text(values.get("cwd", ""))
        try:
            if len(command) == 1 and not (cwd / command[0]).is_file():
                command = shlex.split(command[0].replace("\\", "\\\\") if os.name == "nt" else command[0])
        except (ValueError, OSError) as error:
            raise DefinitionError(f"its command cannot be read ({error}). Put its arguments in args.") from None
        transport: Data = {"command": [*command, *texts("args")], "env": table("env"), "cwd": cwd}
    elif "url" in values:
        url = text(values["url"])
        headers = table("headers")
        kind = str(values.get("type", values.get("transport"))).strip().lower()
        has_own_key = "authorization" in (name.strip().lower() for name in headers) or re.match(r"[^/]*//[^/]*@", url)
        transport = {
            "url": url,
            "headers": headers,
            "transport": "sse" if kind == "sse" else "http" if "http" in kind else None,
            "oauth": _oauth(values, text, default=not has_own_key and bool(re.match(_FIT_FOR_TOKENS, url))),
        }
    else:
        raise DefinitionError("it needs a command or a url.")
    try:
        timeout = float(text(values.get("timeout", 120)))
    except ValueError:
        raise DefinitionError("its timeout must be a number of seconds.") from None
    wanted = texts("includetools") if "includetools" in values else ["*"]
    return McpServer(
        portable_name(name),
        **transport,
        tools=[*wanted, *(f"!{each}" for each in texts("excludetools"))] if wanted else [],
        trust_hints=_is_on(values, "trusthints"),
        approval=[f"!{each}" for each in texts("autoapprove")] or True,
        timeout=timeout / 1000 if timeout >= 5000 else timeout,  # Some programs count in milliseconds.
        questions=_is_on(values, "questions", default=True),
        required=False,
    )


def portable_name(name: str) -> str:
    """Return the name that a server of the file has in tools, commands and mentions."""
    portable = re.sub(r"[^A-Za-z0-9-]+", "_", name if name[:1].isalpha() and name.isascii() else f"mcp_{name}")
    return portable[:32].strip("_")


def _oauth(server: Data, text: Callable[[Any], str], *, default: bool) -> "bool | OAuth":
    """Return a server's OAuth settings. `text` expands a value's variables."""
    from backstay.integrations.mcp import OAuth

    if not isinstance(server.get("oauth"), dict):
        return _is_on(server, "oauth", default=default)
    given = _normalize_keys(server["oauth"])
    if not _is_on(given, "enabled", default=True):
        return False
    if "callbackport" in given:
        path = "callback" if "issuer" in given else "{issuer_hash}/callback"
        given.setdefault("redirecturi", f"http://localhost:{text(given['callbackport'])}/{path}")
    scopes = given.get("scopes", given.get("scope"))
    given["scopes"] = " ".join(map(text, scopes)) if isinstance(scopes, list) else scopes
    names = ("scopes", "issuer", "client_id", "client_secret", "redirect_uri")
    found = {name: given.get(name.replace("_", "")) for name in names}
    return OAuth(**{name: text(value) for name, value in found.items() if value is not None})
