"""The settings of an engine, which are checked once."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from backstay.core.agent import Agent
from backstay.core.budget import SpendLimit, check_amount, check_choice
from backstay.core.errors import DefinitionError
from backstay.engine.views import Run
from backstay.guard.policy import Policy
from backstay.journal import location
from backstay.journal.entries import Notify
from backstay.journal.factory import store_at
from backstay.journal.store import Store
from backstay.loop.resources import Providers

Drive: TypeAlias = Literal["all", "own", "none"]
Callback: TypeAlias = Callable[[Run], object]


@dataclass(frozen=True)
class Settings:
    """The checked arguments of a runtime, as its engine reads them."""

    store: str | os.PathLike[str] | None = field(repr=False)  # a URL may hold a password
    agents: Mapping[str, Agent]
    resources: Providers
    limits: Sequence[SpendLimit]
    policy: Policy | None
    drive: Drive
    max_concurrent_runs: int
    callbacks: Mapping[Notify, Callback]
    # The options that belong to features, by the names of the runtime's arguments. The engine does not read them.
    feature_options: Mapping[str, Any] = field(init=False, default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("drive", self.drive, Drive)
        check_amount("max_concurrent_runs", self.max_concurrent_runs or 0, whole=True, positive=True)
        if not all(isinstance(limit, SpendLimit) for limit in self.limits):
            raise DefinitionError("limits must be a list of SpendLimit, as in [SpendLimit(usd=10)].")
        for name, function in (("policy", self.policy), *((f"on_{k}", v) for k, v in self.callbacks.items())):
            if function is not None and not _takes_one(function):
                raise DefinitionError(f"{name} must be a function of one argument, not {function!r:.80}.")
        for key, provider in self.resources.items():
            if not _takes_one(provider):
                raise DefinitionError(
                    f"The provider of {type_name(key)} must be a function of the run, as in `lambda run: value`."
                )

    def open_store(self) -> Store:
        """Return the store that these settings name, not yet open."""
        return store_at(location.default_store() if self.store is None else self.store)


def by_name(agents: Iterable[Agent]) -> dict[str, Agent]:
    """Return the agents by their names. Raise `DefinitionError` if two share one."""
    named: dict[str, Agent] = {}
    if not isinstance(agents, Iterable):  # A single agent, or None, is accepted too.
        agents = [agents] if agents else []
    for agent in agents:
        if not isinstance(agent, Agent):
            raise DefinitionError(f"agents must be a list of Agent, but holds {agent!r:.80}.")
        if named.setdefault(agent.name, agent) is not agent:
            raise DefinitionError(f"Two agents are named {agent.name!r}. Runs are stored by that name, so rename one.")
    return named


def _takes_one(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a built-in that does not tell
        pass
    return True


def type_name(key: Any) -> str:
    """Return the name of a resource's type, for a message."""
    return key.__name__ if isinstance(key, type) else str(key).removeprefix("typing.")
