"""The command that reviews and trusts a project's settings."""

import json
from pathlib import Path
from typing import Annotated

from backstay import NotFound
from backstay.cli import approval_prompt
from backstay.cli.config import mcp_servers, schema
from backstay.cli.config.files import SETTINGS_NAME, Data, project_file, user_file
from backstay.cli.config.trust import RiskySettings, forget_trust, record_trust, risky_settings
from backstay.cli.console import note, say, say_json
from backstay.cli.options import Common, flag


def trust(common: Common, forget: Annotated[bool, flag("--forget", "Take the trust back.")] = False) -> int:
    """Let this project's backstay.toml widen the sandbox, weaken undo and redirect keys, and its .mcp.json add servers.

    The trust ends when any of those settings changes.
    """
    files: dict[Path, RiskySettings] = {}
    if path := project_file(Path.cwd()):
        files[path] = {} if forget else risky_settings(schema.read(path), _user_settings())
    if path := project_file(Path.cwd(), mcp_servers.PROJECT_NAME):
        files[path] = {} if forget else mcp_servers.needing_trust(mcp_servers.read(path))
    if not files:
        raise NotFound(
            f"There is no {SETTINGS_NAME} or .mcp.json in this folder or above it, so there is nothing to trust."
        )
    shown = {".".join(key): value for risky in files.values() for key, value in risky.items()}
    for key, value in shown.items():
        note(f"  {key} = {json.dumps(value, default=str)}", exact=key.isascii() and key.isprintable())
    if shown and approval_prompt.can_ask() and not common.json and not approval_prompt.confirm("Trust these settings?"):
        return 1
    for path, risky in files.items():
        if risky:
            record_trust(path, risky)
            outcome = "is trusted"
        else:
            forget_trust(path)
            outcome = "is no longer trusted" if forget else "holds nothing that needs trust"
        if not common.json:
            say(f"{path} {outcome}.")
    if common.json:
        say_json({"file": str(next(iter(files))), "trusted": shown})
    return 0


def _user_settings() -> Data:
    return schema.read(user_file()) if user_file().exists() else {}
