"""Combines the user's `backstay.toml` with the project's, and builds the library's objects from them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from backstay import Budget, DefinitionError, Model, Price, Rule, Rules, SpendLimit, Undo
from backstay.cli.config import models, trust
from backstay.cli.config.files import Data, project_file, user_file
from backstay.cli.console import note
from backstay.inputs import check_name
from backstay.models import Endpoints, Models, default_model, setting
from backstay.text import nearest

if TYPE_CHECKING:
    from backstay import Learning


@dataclass(frozen=True)
class Preferences:
    """The settings that apply in a folder.

    `layers` holds the user's settings and then the project's, without those that are not trusted. `warning` says which
    those are.
    """

    files: list[Path]
    layers: list[Data]
    warning: str

    @property
    def sandbox(self) -> Data:
        """The `[sandbox]` table."""
        return self._merged("sandbox")

    @property
    def undo(self) -> Undo:
        """The settings of undo."""
        with _errors_at("backstay.toml: undo"):
            return _build_undo(self._merged("undo"))

    @property
    def learning(self) -> "Learning | None":
        """The settings of learning, or None if it is off. Even an empty `[learning]` table turns it on."""
        if not any("learning" in layer for layer in self.layers):
            return None
        from backstay import Learning

        values = self._merged("learning")
        with _errors_at("backstay.toml: learning.budget"):
            values["budget"] = Budget(**values.get("budget", {}))
        values["model"] = models.by_name(values["model"], self.profiles) if "model" in values else None
        with _errors_at("backstay.toml: learning"):
            return Learning(**values)

    @property
    def profiles(self) -> dict[str, Models]:
        """The models of the `[models.NAME]` tables, by name."""
        return {name: _build_profile(name, values) for name, values in self._merged("models").items()}

    @property
    def limits(self) -> list[SpendLimit]:
        """The spend limits of both files."""
        return [SpendLimit(**each) for layer in self.layers for each in layer.get("limits", ())]

    @property
    def policy(self) -> Rules | None:
        """The rules of both files. The user's come first and the default is to allow, so a project can only tighten."""
        rules = [Rule(**each) for layer in self.layers for each in layer.get("rules", ())]
        return Rules(*rules) if rules else None

    @property
    def variants(self) -> Data:
        """The `[agents.NAME]` tables, by name."""
        return self._merged("agents")

    def agent(self, name: str | None) -> Data:
        """Return the settings of the built-in agent, or of a variant of it. The instructions of all layers add up."""
        known = self.variants
        if name is not None and name not in known:
            choices = nearest(name, known) or f" It has: {', '.join(known) or 'none'}."
            raise DefinitionError(f"backstay.toml has no [agents.{name}].{choices} An app's agent needs --app.")
        variant_layers = [layer.get("agents", {}).get(name, {}) for layer in self.layers]
        merged: Data = {"instructions": [], "budget": Budget()}
        for layer in [*self.layers, *variant_layers]:
            merged |= {key: layer[key] for key in ("model", "tools", "approval", "memory") if key in layer}
            merged["budget"] |= Budget(**layer.get("budget", {}))
            if "instructions" in layer:
                merged["instructions"].append(layer["instructions"])
        return merged

    def model_for(self, given: str | None, agent: str | None = None) -> Models:
        """Return the model of `--model`, else of `BACKSTAY_MODEL`, else of the settings, else of a key that is set."""
        given = given or setting("BACKSTAY_MODEL")
        configured = [given] if given else self.agent(agent).get("model")
        names = configured or [default_model()]
        return [model for name in names for model in models.fallback_chain(models.by_name(name, self.profiles))]

    def _merged(self, table: str) -> Data:
        """Return a table in which the project's keys replace the user's."""
        return {name: value for layer in self.layers for name, value in layer.get(table, {}).items()}


def load(folder: Path, *, quiet: bool = False) -> Preferences:
    """Read the settings that apply in a folder. Unless `quiet` is set, warn of any that are not trusted."""
    files = [user_file()] if user_file().exists() else []
    layers = [_read(path) for path in files]
    warning = ""
    if path := project_file(folder):
        project = _read(path)
        warning = _remove_untrusted(path, project, user=layers[0] if layers else {})
        files.append(path)
        layers.append(project)
    if warning and not quiet:
        note(warning, "yellow")
    return Preferences(files=files, layers=layers, warning=warning)


def _remove_untrusted(path: Path, project: Data, user: Data) -> str:
    """Delete the project's risky settings unless they are trusted. Return a warning that names them, or ""."""
    risky = trust.risky_settings(project, user)
    if not risky or trust.is_trusted(path, risky):
        return ""
    for *table_names, key in risky:
        table = project
        for name in table_names:
            table = table[name]
        del table[key]
    keys = ", ".join(".".join(key) for key in risky)
    return f"{path} is not trusted, so these are ignored: {keys}. To review them, run `backstay trust` there."


def _read(path: Path) -> Data:
    """Read one file, and build each of its objects once, so that an error of theirs names the file and the key."""
    from backstay.cli.config import schema

    data = schema.read(path)
    with _errors_at(f"{path}: budget"):
        Budget(**data.get("budget", {}))
    with _errors_at(f"{path}: undo"):
        _build_undo(data.get("undo", {}))
    for name, agent in data.get("agents", {}).items():
        with _errors_at(f"{path}: agents.{name}"):
            check_name("an agent", f"backstay-{name}")
        with _errors_at(f"{path}: agents.{name}.budget"):
            Budget(**agent.get("budget", {}))
    for name, values in data.get("models", {}).items():
        with _errors_at(f"{path}: models.{name}"):
            Endpoints().resolve(_build_profile(name, values))
    for number, values in enumerate(data.get("limits", ()), 1):
        with _errors_at(f"{path}: limits[{number}]"):
            SpendLimit(**values)
    for number, values in enumerate(data.get("rules", ()), 1):
        with _errors_at(f"{path}: rules[{number}]"):
            _check_rule(values, schema.RULE_TOOLS)
    return data


@contextlib.contextmanager
def _errors_at(key: str) -> Iterator[None]:
    """Put the setting's key before the message of an error from the library's own checks."""
    try:
        yield
    except (DefinitionError, TypeError) as error:
        raise DefinitionError(f"{key}: {error}") from None


def _build_profile(name: str, given: Data) -> Model:
    values = dict(given)
    if ":" in name:  # Such a profile could take the place of a model that the user named.
        raise DefinitionError("a profile's name cannot hold a colon. Put the model in its `name`.")
    if "name" not in values:
        raise DefinitionError('it needs a name, as in name = "anthropic:claude-sonnet-5-5".')
    if "price" in values:
        if {"input", "output"} - values["price"].keys():
            raise DefinitionError("price needs input and output, in dollars per million tokens.")
        values["price"] = Price(**values["price"])
    if "api_key_env" in values:  # If the variable is not set, no key is sent: the provider's usual key was not meant.
        values["api_key"] = setting(values.pop("api_key_env"))
    return Model(**values)


def _build_undo(values: Data) -> Undo:
    """Return the settings of undo. TOML has no None, so `inf` stands for no limit."""
    given: Data = {key: None if value == math.inf else value for key, value in values.items()}
    return Undo(**given)


def _check_rule(values: Data, known_tools: Sequence[str]) -> None:
    if "verdict" not in values:
        raise DefinitionError('it needs a verdict: "allow", "ask" or "deny".')
    for tool in values.get("tool", ()):
        # A misspelt rule would silently guard nothing. The tools of an MCP server are not known yet.
        is_pattern = any(character in tool for character in "*?[")
        is_mcp_tool = "__" in tool or tool.endswith("_search_tools")
        if not (tool in known_tools or is_pattern or is_mcp_tool):
            raise DefinitionError(f"there is no tool {tool!r}.{nearest(tool, known_tools)}")
    Rule(**values)
