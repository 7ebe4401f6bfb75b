"""The user's `backstay.toml` and the project's, put together."""

import functools
import math
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from backstay import Budget, Model, Price, Rule, Rules, SpendLimit, Undo
from backstay.cli.config import models, trust
from backstay.cli.config.schema import TOOLS, Data, built, read
from backstay.cli.console import note
from backstay.core.errors import DefinitionError
from backstay.core.model import Models
from backstay.core.names import check_name, nearest
from backstay.models import Endpoints, default_model
from backstay.models.providers import setting

if TYPE_CHECKING:
    from backstay import Learning


@dataclass(frozen=True)
class Preferences:
    """`layers` holds the user's file and then the project's, without what is not trusted."""

    files: list[Path]
    layers: list[Data]
    warning: str

    @property
    def sandbox(self) -> Data:
        return self._table("sandbox")

    @property
    def undo(self) -> Undo:
        found: Undo = built("backstay.toml: undo", _undo, self._table("undo"))
        return found

    @property
    def learning(self) -> "Learning | None":
        """The table switches it on, even if it is empty."""
        if not any("learning" in layer for layer in self.layers):
            return None
        from backstay import Learning

        given = self._table("learning")
        given["budget"] = built("backstay.toml: learning.budget", Budget, **given.get("budget", {}))
        given["model"] = models.named(given["model"], self.profiles) if "model" in given else None
        found: Learning = built("backstay.toml: learning", Learning, **given)
        return found

    @property
    def profiles(self) -> dict[str, Models]:
        return {name: _profile(name, values) for name, values in self._table("models").items()}

    @property
    def limits(self) -> list[SpendLimit]:
        return [SpendLimit(**each) for layer in self.layers for each in layer.get("limits", ())]

    @property
    def policy(self) -> Rules | None:
        """The user's rules come first and the default is to allow, so a project's can only tighten."""
        rules = [Rule(**each) for layer in self.layers for each in layer.get("rules", ())]
        return Rules(*rules) if rules else None

    @property
    def variants(self) -> Data:
        return self._table("agents")

    def agent(self, name: str | None) -> Data:
        """The settings of the built-in agent, or of a named variant of it. Instructions add up."""
        known = self.variants
        if name is not None and name not in known:
            choices = nearest(name, known) or f" It has: {', '.join(known) or 'none'}."
            raise DefinitionError(f"backstay.toml has no [agents.{name}].{choices} An app's agent needs --app.")
        layers = [*self.layers, *(layer.get("agents", {}).get(name, {}) for layer in self.layers)]
        plain = ("model", "tools", "approval", "memory")
        return {key: layer[key] for layer in layers for key in plain if key in layer} | {
            "instructions": [layer["instructions"] for layer in layers if "instructions" in layer],
            "budget": functools.reduce(operator.or_, (Budget(**each.get("budget", {})) for each in layers), Budget()),
        }

    def model_for(self, given: str | None, agent: str | None = None) -> Models:
        """`--model`, else `BACKSTAY_MODEL`, else the settings' choice, else the provider whose key is set."""
        given = given or setting("BACKSTAY_MODEL")
        names = [given] if given else self.agent(agent).get("model") or [default_model()]
        return [link for name in names for link in models.links(models.named(name, self.profiles))]

    def _table(self, key: str) -> Data:
        return {name: value for layer in self.layers for name, value in layer.get(key, {}).items()}


def load(folder: Path, *, quiet: bool = False) -> Preferences:
    own, path = trust.user_file(), trust.project_file(folder)
    files = [each for each in (own if own.exists() else None, path) if each]
    layers, warning = [_read(each) for each in files], ""
    risky = trust.risky(layers[-1], layers[0] if len(layers) > 1 else {}) if path else {}
    if path and risky and not trust.is_trusted(path, risky):
        for *above, last in risky:
            del functools.reduce(operator.getitem, above, layers[-1])[last]
        keys = ", ".join(".".join(key) for key in risky)
        warning = f"{path} is not trusted, so these are ignored: {keys}. To review them, run `backstay trust` there."
        if not quiet:
            note(warning, "yellow")
    return Preferences(files, layers, warning)


def _read(path: Path) -> Data:
    data = read(path)
    built(f"{path}: budget", Budget, **data.get("budget", {}))
    built(f"{path}: undo", _undo, data.get("undo", {}))
    for name, agent in data.get("agents", {}).items():
        built(f"{path}: agents.{name}", check_name, "an agent", f"backstay-{name}")
        built(f"{path}: agents.{name}.budget", Budget, **agent.get("budget", {}))
    for name, values in data.get("models", {}).items():
        built(f"{path}: models.{name}", Endpoints().resolve, built(f"{path}: models.{name}", _profile, name, values))
    for number, values in enumerate(data.get("limits", ()), 1):
        built(f"{path}: limits[{number}]", SpendLimit, **values)
    for number, values in enumerate(data.get("rules", ()), 1):
        built(f"{path}: rules[{number}]", _rule, values)
    return data


def _profile(name: str, given: Data) -> Model:
    values = dict(given)
    if ":" in name:  # or it could stand in for a model that the user named
        raise DefinitionError("a profile's name cannot hold a colon. Put the model in its `name`.")
    if "name" not in values:
        raise DefinitionError('it needs a name, as in name = "anthropic:claude-sonnet-5-5".')
    if "price" in values:
        if {"input", "output"} - values["price"].keys():
            raise DefinitionError("price needs input and output, in dollars per million tokens.")
        values["price"] = Price(**values["price"])
    if "api_key_env" in values:  # if it is not set, no key is sent: the provider's usual one was not meant
        values["api_key"] = setting(values.pop("api_key_env"))
    return Model(**values)


def _undo(values: Data) -> Undo:
    """TOML has no None, so for ever is `inf`."""
    given: Data = {key: None if value == math.inf else value for key, value in values.items()}
    return Undo(**given)


def _rule(values: Data) -> Rule:
    if "verdict" not in values:
        raise DefinitionError('it needs a verdict: "allow", "ask" or "deny".')
    for tool in values.get("tool", ()):
        # A misspelt rule would silently guard nothing. The tools of an MCP server are not known yet.
        if tool not in TOOLS and not (set(tool) & set("*?[") or "__" in tool or tool.endswith("_search_tools")):
            raise DefinitionError(f"there is no tool {tool!r}.{nearest(tool, TOOLS)}")
    return Rule(**values)
