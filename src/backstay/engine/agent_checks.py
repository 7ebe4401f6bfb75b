"""Finds what is wrong with an agent before any of its runs is accepted."""

import weakref

from backstay.core.agent import Agent
from backstay.core.budget import Budget
from backstay.core.errors import DefinitionError
from backstay.core.model import Models
from backstay.engine import handoffs
from backstay.engine.extensions import Extensions
from backstay.engine.settings import Settings, type_name
from backstay.guard.meter import no_price
from backstay.guard.misspelt_rules import check_spelling
from backstay.guard.rules import Rules
from backstay.models import Endpoints


class AgentChecker:
    """Checks agents against one engine's models, resources, rules and limits."""

    def __init__(self, settings: Settings, endpoints: Endpoints, extensions: Extensions) -> None:
        self._settings = settings
        self._endpoints = endpoints
        self._extensions = extensions
        # The agents against which the spelling of the rules has been checked.
        self._checked: weakref.WeakSet[Agent] = weakref.WeakSet()

    def check(self, agent: object) -> None:
        """Raise `DefinitionError` if this engine cannot run the agent or one of its subagents."""
        if not isinstance(agent, Agent):
            raise DefinitionError(f"{agent!r:.80} is not an Agent. Make one with Agent(name, model=...).")
        handoffs.check(agent, self._settings.agents)
        self.check_rules(agent)
        for check in self._extensions.agent_checks:
            check(agent)
        for member in agent.with_subagents(self._settings.agents):
            for subagent in filter(None, (tool.subagent for tool in member.tools)):
                handoffs.check(subagent, self._settings.agents)
            for models in member.models_used(member.model):
                self._endpoints.resolve(models)
            if self._settings.drive == "none":
                continue
            for user, key in member.needed_resources():
                if key not in self._settings.resources and key not in self._extensions.resources:
                    raise DefinitionError(
                        f"{user!r} of agent {member.name!r} uses {type_name(key)}, which has no provider. "
                        f"Give the runtime resources={{{type_name(key)}: lambda run: ...}}."
                    )

    def check_rules(self, agent: Agent) -> None:
        """Raise DefinitionError if a rule misspells a name of this agent, or of another that is known here."""
        if not isinstance(self._settings.policy, Rules) or agent in self._checked:
            return
        stored = self._extensions.stored_agents
        others = stored.fixed_tools() if stored else []
        known = {agent, *self._settings.agents.values(), *self._checked}
        check_spelling(self._settings.policy, known, others)
        self._checked.update(known)

    def check_prices(self, agent: Agent, model: Models | None, budget: Budget | None, group: str | None) -> None:
        """Raise if a limit in dollars would apply to a model whose price is unknown."""

        seen: set[tuple[Agent, bool]] = set()  # Through a handoff by name, an agent may be its own subagent.

        def visit(entry: Agent, override: Models | None, limited: bool) -> None:
            for member in entry.team(self._settings.agents).values():
                for each in member.models_used(member.model if override is None else override) if limited else ():
                    for endpoint in self._endpoints.resolve(each):
                        if endpoint.ceiling(1).input_rate is None:
                            raise no_price(endpoint)
                for child in filter(None, (tool.subagent for tool in member.tools)):
                    if (below := (child, limited or child.budget.usd is not None)) not in seen:
                        seen.add(below)
                        visit(child, None, below[1])

        shared = any(limit.usd is not None and (limit.per != "group" or group) for limit in self._settings.limits)
        visit(agent, model, shared or (agent.budget | budget).usd is not None)
