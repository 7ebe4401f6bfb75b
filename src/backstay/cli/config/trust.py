"""Decides which of a project's settings need the user's trust, and records that trust.

A project's files may come from a stranger, so a setting that could do harm applies only once the user trusts it.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from backstay.cli.config.files import Data
from backstay.inputs import DEFAULT_STEPS
from backstay.stores import data_folder

# Settings by their path of keys, as in {("sandbox", "network"): True}.
RiskySettings: TypeAlias = dict[tuple[str, ...], Any]

# These keys of a profile decide where an API key and the prompt go, or what the limits on money count.
_REDIRECTING = {"base_url", "api_key_env", "headers", "options", "price"}
_AT_LEAST_AS_STRICT: dict[str, Sequence[str]] = {
    "writes": ("writes", "always", "read-only"),
    "always": ("always",),
    "read-only": ("read-only",),
}


def risky_settings(project: Data, user: Data) -> RiskySettings:
    """Return those of the project's settings that need trust, given the user's own settings."""
    risky: RiskySettings = {}
    for key, value in project.get("sandbox", {}).items():
        if value not in (False, [], "bubblewrap") or key in ("processes", "image"):
            risky["sandbox", key] = value
    for key, value in project.get("undo", {}).items():
        if value is not True:
            risky["undo", key] = value
    if "learning" in project:  # Learning spends money, and changes what the agent is told.
        risky[("learning",)] = project["learning"]
    for name, profile in project.get("models", {}).items():
        if _REDIRECTING & profile.keys() or name in user.get("models", {}):
            risky["models", name] = profile
    risky |= _loosened(project, user)
    for name, variant in project.get("agents", {}).items():
        loosened = _loosened(variant, user)
        if name in user.get("agents", {}):
            loosened |= _loosened(variant, user["agents"][name])
        for key, value in loosened.items():
            risky[("agents", name, *key)] = value
    return risky


def _loosened(agent: Data, user: Data) -> RiskySettings:
    """Return the settings of a project's agent that are less strict than the user's."""
    loosened: RiskySettings = {}
    limits = {"steps": DEFAULT_STEPS, **user.get("budget", {})}
    for name, value in agent.get("budget", {}).items():
        if name in limits and value > limits[name]:
            loosened["budget", name] = value
    strict_enough = _AT_LEAST_AS_STRICT.get(user.get("approval", ""))
    if "approval" in agent and strict_enough and agent["approval"] not in strict_enough:
        loosened[("approval",)] = agent["approval"]
    if agent.get("memory") and user.get("memory") is False:
        loosened[("memory",)] = True
    if "tools" in user and set(agent.get("tools", ())) - set(user["tools"]):
        loosened[("tools",)] = agent["tools"]
    return loosened


def is_trusted(path: Path, settings: RiskySettings) -> bool:
    """Return whether the user has trusted exactly these settings of that file."""
    record = _record_path(path)
    return record.is_file() and record.read_text() == _digest(settings)


def record_trust(path: Path, settings: RiskySettings) -> None:
    """Record that the user trusts these settings of that file."""
    record = _record_path(path)
    record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    record.write_text(_digest(settings))


def forget_trust(path: Path) -> None:
    """Remove any record of trust in that file."""
    _record_path(path).unlink(missing_ok=True)


def _record_path(path: Path) -> Path:
    """Return where trust in a file is recorded. That is in the data folder, which no sandbox shows."""
    return data_folder() / "trusted" / hashlib.sha256(os.fsencode(path)).hexdigest()


def _digest(settings: RiskySettings) -> str:
    return hashlib.sha256(json.dumps(sorted(settings.items()), sort_keys=True, default=str).encode()).hexdigest()
