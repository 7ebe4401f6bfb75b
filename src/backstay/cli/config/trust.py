"""A project's settings may come from a stranger. Those that could do harm hold only once the user trusts them."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from backstay.cli import approval_prompt
from backstay.cli.config.schema import NAME, Data, read
from backstay.cli.console import note, say, say_json
from backstay.cli.options import Common, flag
from backstay.core.budget import DEFAULT_STEPS
from backstay.core.errors import NotFound
from backstay.journal.location import data_folder

# These decide where a key and the prompt go, or what the limits on money count.
_REDIRECTING = {"base_url", "api_key_env", "headers", "options", "price"}
_AT_LEAST_AS_STRICT: dict[str, Sequence[str]] = {
    "writes": ("writes", "always", "read-only"),
    "always": ("always",),
    "read-only": ("read-only",),
}


def user_file() -> Path:
    import platformdirs

    return platformdirs.user_config_path("backstay") / NAME


def project_file(folder: Path, name: str = NAME) -> Path | None:
    found = (each / name for each in (folder, *folder.parents) if os.path.lexists(each / name))
    return next((path for path in found if path != user_file()), None)


def risky(project: Data, user: Data) -> dict[tuple[str, ...], Any]:
    """The project's settings that need trust, by their keys."""
    found: dict[tuple[str, ...], Any] = {}
    for key, value in project.get("sandbox", {}).items():
        if value not in (False, [], "bubblewrap") or key in ("processes", "image"):
            found["sandbox", key] = value
    found |= {("undo", key): value for key, value in project.get("undo", {}).items() if value is not True}
    if "learning" in project:  # it spends money, and changes what the agent is told
        found["learning",] = project["learning"]
    for name, profile in project.get("models", {}).items():
        if _REDIRECTING & profile.keys() or name in user.get("models", {}):
            found["models", name] = profile
    for place, agent in [((), project), *((("agents", n), a) for n, a in project.get("agents", {}).items())]:
        theirs = user.get("agents", {})
        for own in [user, *(theirs[name] for name in place[1:] if name in theirs)]:
            found |= {(*place, *key): value for key, value in _loosened(agent, own).items()}
    return found


def _loosened(agent: Data, own: Data) -> dict[tuple[str, ...], Any]:
    limits = {"steps": DEFAULT_STEPS, **own.get("budget", {})}
    found: dict[tuple[str, ...], Any] = {
        ("budget", name): value for name, value in agent.get("budget", {}).items() if value > limits.get(name, value)
    }
    if (mode := agent.get("approval")) and mode not in _AT_LEAST_AS_STRICT.get(own.get("approval", ""), [mode]):
        found["approval",] = mode
    if agent.get("memory") and own.get("memory") is False:
        found["memory",] = True
    if "tools" in own and set(agent.get("tools", ())) - set(own["tools"]):
        found["tools",] = agent["tools"]
    return found


def is_trusted(path: Path, settings: dict[tuple[str, ...], Any]) -> bool:
    return _record(path).is_file() and _record(path).read_text() == _digest(settings)


def trust(common: Common, forget: Annotated[bool, flag("--forget", "Take the trust back.")] = False) -> int:
    """Let this project's backstay.toml widen the sandbox, weaken undo and redirect keys, and its .mcp.json add servers.

    The trust ends when any of those settings changes.
    """
    from backstay.cli.config import mcp_servers

    files: dict[Path, dict[tuple[str, ...], Any]] = {}
    if path := project_file(Path.cwd()):
        files[path] = {} if forget else risky(read(path), read(user_file()) if user_file().exists() else {})
    if path := project_file(Path.cwd(), mcp_servers.PROJECT_NAME):
        files[path] = {} if forget else mcp_servers.needing_trust(mcp_servers.read(path))
    if not files:
        raise NotFound(f"There is no {NAME} or .mcp.json in this folder or above it, so there is nothing to trust.")
    shown = {".".join(key): value for found in files.values() for key, value in found.items()}
    for key, value in shown.items():
        note(f"  {key} = {json.dumps(value, default=str)}", exact=key.isascii() and key.isprintable())
    if shown and approval_prompt.can_ask() and not common.json and not approval_prompt.confirm("Trust these settings?"):
        return 1
    for path, found in files.items():
        if found:
            _record(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _record(path).write_text(_digest(found))
        else:
            _record(path).unlink(missing_ok=True)
        outcome = "is trusted" if found else "is no longer trusted" if forget else "holds nothing that needs trust"
        if not common.json:
            say(f"{path} {outcome}.")
    if common.json:
        say_json({"file": str(next(iter(files))), "trusted": shown})
    return 0


def _record(path: Path) -> Path:
    """In the data folder, which no sandbox shows."""
    return data_folder() / "trusted" / hashlib.sha256(os.fsencode(path)).hexdigest()


def _digest(settings: dict[tuple[str, ...], Any]) -> str:
    return hashlib.sha256(json.dumps(sorted(settings.items()), sort_keys=True, default=str).encode()).hexdigest()
