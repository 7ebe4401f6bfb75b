"""A runtime's settings, checked once, and the checks on an agent that is to run under them."""

import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from backstay.agents.catalog import Catalog
from backstay.context.transcript import Transcript
from backstay.core.agent import Agent
from backstay.core.budget import Budget, SpendLimit, check_amount, check_choice
from backstay.core.errors import DefinitionError
from backstay.core.model import Models
from backstay.core.tool import Tool
from backstay.engine.views import Run
from backstay.guard.meter import no_price
from backstay.guard.misspelt_rules import check_spelling
from backstay.guard.policy import Policy
from backstay.guard.rules import Rules
from backstay.journal import location
from backstay.journal.entries import Notify
from backstay.journal.factory import store_at
from backstay.journal.store import Store
from backstay.loop.resources import Providers
from backstay.memory import Search
from backstay.memory.tools import MemoryAccess
from backstay.models import Endpoints
from backstay.undo.files import Undo

if TYPE_CHECKING:
    from backstay.learning.settings import Learning

Drive: TypeAlias = Literal["all", "own", "none"]
Callback: TypeAlias = Callable[[Run], object]
# The resources of the built-in tools, which need no provider from the host.
BUILT_IN = (Transcript, MemoryAccess, Store)


@dataclass(frozen=True)
class Settings:
    store: str | os.PathLike[str] | None = field(repr=False)  # a URL may hold a password
    agents: Mapping[str, Agent]
    resources: Providers
    limits: Sequence[SpendLimit]
    policy: Policy | None
    drive: Drive
    max_concurrent_runs: int
    callbacks: Mapping[Notify, Callback]
    undo: Undo = field(default_factory=Undo)
    search: Search = field(default_factory=Search)
    learning: "Learning | None" = None
    catalog: Catalog | None = None
    capture_content: bool = False
    # The agents against which the rules' spelling has been checked.
    _checked: "weakref.WeakSet[Agent]" = field(default_factory=weakref.WeakSet, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_choice("drive", self.drive, Drive)
        check_amount("max_concurrent_runs", self.max_concurrent_runs or 0, whole=True, positive=True)
        if not all(isinstance(limit, SpendLimit) for limit in self.limits):
            raise DefinitionError("limits must be a list of SpendLimit, as in [SpendLimit(usd=10)].")
        if not isinstance(self.undo, Undo):
            raise DefinitionError(f"undo must be an Undo, as in Undo(snapshots=True), not {self.undo!r:.40}.")
        if self.learning is not None:
            from backstay.learning import Learning

            if not isinstance(self.learning, Learning):
                raise DefinitionError(f"learning must be a Learning, as in Learning(), not {self.learning!r:.40}.")
            object.__setattr__(self, "undo", replace(self.undo, snapshots=self.undo.files))
        if not isinstance(self.catalog, Catalog | None):
            raise DefinitionError(
                f"catalog must be a Catalog, as in Catalog(models={{...}}), not {self.catalog!r:.40}."
            )
        if not isinstance(self.search, Search):
            raise DefinitionError(f"search must be a Search, not {self.search!r:.40}.")
        for name, function in (("policy", self.policy), *((f"on_{k}", v) for k, v in self.callbacks.items())):
            if function is not None and not _takes_one(function):
                raise DefinitionError(f"{name} must be a function of one argument, not {function!r:.80}.")
        for key, provider in self.resources.items():
            if not _takes_one(provider):
                raise DefinitionError(
                    f"The provider of {_named(key)} must be a function of the run, as in `lambda run: value`."
                )

    def open_store(self) -> Store:
        return store_at(location.default_store() if self.store is None else self.store)

    def check(self, agent: object, endpoints: Endpoints) -> None:
        if not isinstance(agent, Agent):
            raise DefinitionError(f"{agent!r:.80} is not an Agent. Make one with Agent(name, model=...).")
        self.check_rules(agent)
        if agent.scorer:
            from backstay.evals.comparison import check_scorer

            check_scorer(agent.scorer)
        for member in agent.with_subagents():
            for models in member.models_used(member.model):
                endpoints.resolve(models)
            for user, key in member.needed_resources() if self.drive != "none" else ():
                if key not in self.resources and key not in BUILT_IN:
                    raise DefinitionError(
                        f"{user!r} of agent {member.name!r} uses {_named(key)}, which has no provider. "
                        f"Give the runtime resources={{{_named(key)}: lambda run: ...}}."
                    )

    def check_rules(self, agent: Agent) -> None:
        """Raise DefinitionError if a rule misspells a name of this agent, or of another that is known here."""
        if not isinstance(self.policy, Rules) or agent in self._checked:
            return
        listed = self.catalog.tools_by_name.values() if self.catalog else ()
        others = [tool for each in listed for tool in ([each] if isinstance(each, Tool) else each)]
        known = {agent, *self.agents.values(), *self._checked}
        check_spelling(self.policy, known, others)
        self._checked.update(known)

    def check_prices(
        self, agent: Agent, model: Models | None, budget: Budget | None, group: str | None, endpoints: Endpoints
    ) -> None:
        def visit(member: Agent, models: Models, limited: bool) -> None:
            for endpoint in (e for each in member.models_used(models) if limited for e in endpoints.resolve(each)):
                if endpoint.ceiling(1).input_rate is None:
                    raise no_price(endpoint)
            for child in filter(None, (tool.subagent for tool in member.tools)):
                visit(child, child.model, limited or child.budget.usd is not None)

        shared = any(limit.usd is not None and (limit.per != "group" or group) for limit in self.limits)
        visit(agent, agent.model if model is None else model, shared or (agent.budget | budget).usd is not None)


def by_name(agents: Iterable[Agent]) -> dict[str, Agent]:
    named: dict[str, Agent] = {}
    for agent in agents if isinstance(agents, Iterable) else [agents] if agents else ():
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


def _named(key: Any) -> str:
    return key.__name__ if isinstance(key, type) else str(key).removeprefix("typing.")
