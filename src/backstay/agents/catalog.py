"""What stored agents may be made of, and how a stored definition becomes an agent."""

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING

import msgspec

from backstay.core.agent import Agent, Mode, Tools, flatten
from backstay.core.budget import Budget
from backstay.core.errors import DefinitionError
from backstay.core.forks import ProcessLock
from backstay.core.messages import Value
from backstay.core.model import Models
from backstay.core.names import check_label, nearest
from backstay.core.tool import Tool
from backstay.core.toolset import Toolset
from backstay.journal.records import Records
from backstay.journal.store import Connection

if TYPE_CHECKING:
    from backstay.skills import Skills


class Definition(Value, frozen=True):
    """One version of a stored agent. It names its parts, so it holds no key and no code."""

    name: str
    version: int
    model: str
    instructions: str = ""
    tools: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    approval: Mode = "declared"
    budget: Budget | None = None
    description: str = ""

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:32]


# Each tenant's agents as they are now, by name; and every version by its key, for the runs that started with it.
CURRENT = Records("agent", Definition)
VERSIONS = Records("agent_version", Definition)
# How many versions stay built. The others are built again when they are next used.
KEPT = 256


class Catalog:
    """What the host lets people make agents of, with no code. Any runtime with a catalog drives their runs.

    Args:
        models: Models by the name of their profile. The first is the default.
        tools: As for an agent. An MCP server is chosen whole, by its name.
        skills: The host's skills. A tenant's stored ones can be chosen too.
    """

    def __init__(self, *, models: Mapping[str, Models], tools: Tools = (), skills: "Skills | None" = None) -> None:
        from backstay.skills import Skills

        if not isinstance(models, Mapping):
            raise DefinitionError("Catalog(models=) is a dict of profiles, as in {'fast': 'openai:gpt-5.6-luna'}.")
        if not isinstance(skills, Skills | None):
            raise DefinitionError(f"Catalog(skills=) must be a Skills, as in Skills('skills'), not {skills!r:.40}.")
        self.models = MappingProxyType({check_label("A profile's name", name): each for name, each in models.items()})
        self.skills = skills
        self._skills = (skills or Skills(stored=True))._limited(None)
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

    def fixed_tools(self) -> list[Tool]:
        """Return the tools that are known before any run.

        :meta private:
        """
        return [tool for each in self._tools.values() for tool in ([each] if isinstance(each, Tool) else each)]

    def find_agent(self, key: str, db: Connection | None) -> Agent | None:
        """Return the agent of this version. It is None if the catalog lacks one of its parts, or if it has not been
        built yet and there is no `db`.

        :meta private:
        """
        with self._lock:
            if key in self._built:
                self._built.move_to_end(key)
                return self._built[key]
        with contextlib.suppress(DefinitionError):
            if db and (definition := VERSIONS.get(db, "", key)):
                return self._load(definition)
        return None

    def _load(self, made: Definition) -> Agent:
        agent = self.find_agent(key := made.key, None) or self._build(made)
        with self._lock:
            agent = self._built.setdefault(key, agent)
            if len(self._built) > KEPT:
                self._built.popitem(last=False)
        return agent

    def _build(self, made: Definition) -> Agent:
        for kind, names, known in (("model profile", [made.model], self.models), ("tool", made.tools, self._tools)):
            for name in names:
                if name not in known:
                    choices = nearest(name, known) or f" It has: {', '.join(known) or 'none'}."
                    raise DefinitionError(f"The catalog has no {kind} {name!r:.80}.{choices}")
        agent = Agent(
            made.name,
            model=self.models[made.model],
            instructions=made.instructions,
            tools=[
                [self._tools[name] for name in made.tools],
                self._skills._limited(made.skills) if made.skills else (),
            ],
            budget=made.budget,
            approval=made.approval,
            description=made.description,
        )
        agent.stored_version = made.key
        return agent
