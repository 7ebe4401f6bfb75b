"""The catalog of parts for stored agents, which builds an agent from a stored definition."""

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

import msgspec

from backstay.core.agent import Agent, Mode, Tools, flatten
from backstay.core.budget import Budget
from backstay.core.errors import DefinitionError
from backstay.core.forks import ProcessLock
from backstay.core.hooks import Hook
from backstay.core.messages import Value
from backstay.core.model import Models
from backstay.core.names import check_label, nearest
from backstay.core.tool import Tool
from backstay.core.toolset import Toolset
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.memory import Memory

if TYPE_CHECKING:
    from backstay.skills import Skills


class Definition(Value, frozen=True):
    """One version of a stored agent. It only names its parts, so it holds no API key and no code."""

    name: str
    version: int
    model: str
    instructions: str = ""
    tools: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    approval: Mode = "declared"
    budget: Budget | None = None
    description: str = ""
    memory: bool = False

    @property
    def key(self) -> str:
        """A hash of the whole definition, which identifies this version."""
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:32]


# The current version of each tenant's agents, by name.
CURRENT = Records("agent", Definition)
# Every version by its key, for the runs that started with it.
VERSIONS = Records("agent_version", Definition)
# How many versions stay built. The others are built again when they are next used.
KEPT = 256


class Catalog:
    """The models, tools and skills from which people can make agents without code.

    Any runtime with a catalog drives the runs of those agents.

    Args:
        models: Models by the name of their profile. The first is the default.
        tools: As for an agent. An MCP server is chosen whole, by its name.
        skills: The host's skills. A tenant's stored ones can be chosen too.
        memory: The memory of the agents that are saved with `memory=True`. By default it is `Memory()`.
        hooks: Guardrails that every stored agent has.
    """

    def __init__(
        self,
        *,
        models: Mapping[str, Models],
        tools: Tools = (),
        skills: "Skills | None" = None,
        memory: Memory | None = None,
        hooks: Sequence[Hook] = (),
    ) -> None:
        from backstay.skills import Skills

        if not isinstance(models, Mapping):
            raise DefinitionError("Catalog(models=) is a dict of profiles, as in {'fast': 'openai:gpt-5.6-luna'}.")
        if not isinstance(skills, Skills | None):
            raise DefinitionError(f"Catalog(skills=) must be a Skills, as in Skills('skills'), not {skills!r:.40}.")
        if not isinstance(memory, Memory | None):
            raise DefinitionError(f"Catalog(memory=) must be a Memory, as in Memory(), not {memory!r:.40}.")
        self._memory = memory
        self.models = MappingProxyType({check_label("A profile's name", name): each for name, each in models.items()})
        if not isinstance(hooks, Sequence) or not all(isinstance(hook, Hook) for hook in hooks):
            raise DefinitionError("Catalog(hooks=) must be a list of Hook, as in [Hook('output', check)].")
        self._hooks = tuple(hooks)
        self.skills = skills
        self._skills = (skills or Skills(stored=True)).limited_to(None)
        toolsets = list[Toolset]()
        self._tools: dict[str, Tool | Toolset] = {}
        given: list[Tool | Toolset] = [*flatten(tools, "The catalog", toolsets), *toolsets]
        for each in given:
            if not (name := getattr(each, "name", "")):
                raise DefinitionError("Give the catalog its skills as skills=, not among its tools.")
            if self._tools.setdefault(name, each) is not each:
                raise DefinitionError(f"The catalog has two tools named {name!r}. Rename one with @tool(name=...).")
        self._built = OrderedDict[str, Agent]()
        self._lock = ProcessLock()  # the store's threads use it too

    @property
    def tools_by_name(self) -> Mapping[str, Tool | Toolset]:
        """The tools and toolsets that a stored agent can choose from.

        :meta private:
        """
        return self._tools

    @property
    def all_skills(self) -> "Skills":
        """The host's skills together with each tenant's stored ones.

        :meta private:
        """
        return self._skills

    @property
    def memory(self) -> Memory:
        """The memory of the stored agents that have one.

        :meta private:
        """
        if self._memory is None:  # Reading the signatures of its tools is slow.
            self._memory = Memory()
        return self._memory

    def fixed_tools(self) -> list[Tool]:
        """Return the tools that are known before any run.

        :meta private:
        """
        return [tool for each in self._tools.values() for tool in ([each] if isinstance(each, Tool) else each)]

    def with_memory(self, db: Connection, tenant: str) -> list[Agent]:
        """Return the tenant's current agents that may have a memory, themselves or through a subagent.

        :meta private:
        """
        subagents = {name for name, each in self._tools.items() if isinstance(each, Tool) and each.subagent}
        wanted = (each for each in CURRENT.newest(db, tenant) if each.memory or subagents.intersection(each.tools))
        return [agent for each in wanted if (agent := self.find_agent(each.key, db))]

    def find_agent(self, key: str, db: Connection | None) -> Agent | None:
        """Return the agent of the version with this key.

        The result is None if the catalog lacks one of its parts, or if it has not been built yet and there is no `db`.

        :meta private:
        """
        with self._lock:
            if key in self._built:
                self._built.move_to_end(key)
                return self._built[key]
        with contextlib.suppress(DefinitionError):
            if db and (definition := VERSIONS.get(db, "", key)):
                return self.load(definition)
        return None

    def load(self, definition: Definition) -> Agent:
        """Return the agent for a definition, building it unless it is cached.

        Raises `DefinitionError` if the catalog lacks one of its parts.

        :meta private:
        """
        agent = self.find_agent(key := definition.key, None) or self._build(definition)
        with self._lock:
            agent = self._built.setdefault(key, agent)
            if len(self._built) > KEPT:
                self._built.popitem(last=False)
        return agent

    def _build(self, definition: Definition) -> Agent:
        for kind, names, known in (
            ("model profile", [definition.model], self.models),
            ("tool", definition.tools, self._tools),
        ):
            for name in names:
                if name not in known:
                    choices = nearest(name, known) or f" It has: {', '.join(known) or 'none'}."
                    raise DefinitionError(f"The catalog has no {kind} {name!r:.80}.{choices}")
        agent = Agent(
            definition.name,
            model=self.models[definition.model],
            instructions=definition.instructions,
            tools=[
                [self._tools[name] for name in definition.tools],
                self._skills.limited_to(definition.skills) if definition.skills else (),
            ],
            memory=self.memory if definition.memory else None,
            budget=definition.budget,
            approval=definition.approval,
            description=definition.description,
            hooks=self._hooks,
        )
        agent.stored_version = definition.key
        return agent
