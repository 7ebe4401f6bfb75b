"""`rt.agents`: the host's agents, and those that each tenant makes out of the catalog."""

import builtins
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from backstay.agents.catalog import CURRENT, VERSIONS, Catalog, Definition
from backstay.agents.feature import catalog_of
from backstay.core.agent import Agent, Mode
from backstay.core.budget import Budget
from backstay.core.errors import DefinitionError, InvalidInput, NotFound
from backstay.core.names import nearest
from backstay.core.tool import Tool
from backstay.engine import inputs
from backstay.engine.service import Service, access
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.journal.store import Connection

MAX_AGENTS = 1000
MAX_INSTRUCTIONS = 100_000
MAX_DESCRIPTION = 1000


@dataclass(frozen=True)
class AgentInfo:
    """An agent's description. For the host's agents, which are not `stored`, `instructions` and `model` are empty."""

    name: str
    description: str
    stored: bool
    version: int
    instructions: str
    model: str
    tools: tuple[str, ...]
    skills: tuple[str, ...]
    approval: Mode
    budget: Budget | None


@dataclass(frozen=True)
class Choice:
    """A tool, a toolset or a skill that a stored agent may use. Only a tool has an `effect`."""

    name: str
    description: str
    effect: str | None = None


@dataclass(frozen=True)
class Choices:
    """What a stored agent may be made of."""

    models: tuple[str, ...]
    tools: tuple[Choice, ...]
    skills: tuple[Choice, ...]


class AsyncAgentService(Service):
    """Only the host may give `tenant`. Through `as_caller` it is the caller's, and a change takes an admin."""

    @access("viewer")
    async def list(self, *, tenant: str | None = None) -> builtins.list[AgentInfo]:
        """Return the host's agents, and then the stored ones by name."""
        engine = await self._engine()
        tenant_name = self._tenant(tenant)
        host_agents = engine.settings.agents
        stored = (
            await engine.store.read(lambda db: CURRENT.newest(db, tenant_name)) if catalog_of(engine.settings) else []
        )
        own = [
            _describe_stored(each)
            for each in sorted(stored, key=lambda each: each.name)
            if each.name not in host_agents
        ]
        return [*[await self._describe_host_agent(each, tenant_name) for each in host_agents.values()], *own]

    @access("viewer")
    async def get(self, name: str, *, tenant: str | None = None) -> AgentInfo:
        """Return the description of one agent."""
        found = await self._find(name, tenant_name := self._tenant(tenant))
        return (
            _describe_stored(found)
            if isinstance(found, Definition)
            else await self._describe_host_agent(found, tenant_name)
        )

    @access("viewer")
    async def load(self, name: str, *, tenant: str | None = None) -> Agent:
        """Return the agent as it is now, to give to `run`. Its runs keep this version, whatever is saved later."""
        found = await self._find(name, self._tenant(tenant))
        return self._catalog().load(found) if isinstance(found, Definition) else found

    @access("host")
    async def load_version(self, definition: str) -> Agent | None:
        """Return the version of a stored agent that `RunRequest.definition` names, or None if a part is missing."""
        catalog = catalog_of(self._opener.settings)
        key = inputs.text("A definition", definition)
        return await self._read(lambda db: catalog.find_agent(key, db)) if catalog else None

    @access("admin", "edit agents")
    async def save(
        self,
        name: str,
        *,
        instructions: str = "",
        model: str | None = None,
        tools: Iterable[str] = (),
        skills: Iterable[str] = (),
        approval: Mode = "declared",
        budget: Budget | None = None,
        description: str = "",
        tenant: str | None = None,
    ) -> AgentInfo:
        """Make an agent, or its next version. `model`, `tools` and `skills` are names out of `choices()`."""
        engine = await self._engine()
        catalog = self._catalog()
        tenant_name = self._tenant(tenant)
        # A subagent's name is taken too, as rules, limits and memory go by an agent's name.
        roots = [
            *engine.settings.agents.values(),
            *(each.subagent for each in catalog.tools_by_name.values() if isinstance(each, Tool)),
        ]
        if (name := inputs.text("A name", name)) in {
            each.name for root in roots if root for each in root.with_subagents()
        }:
            raise InvalidInput(f"{name!r} is an agent of the host, and is changed in its code. Choose another name.")
        instructions, description = inputs.text("instructions", instructions), inputs.text("description", description)
        if len(instructions) > MAX_INSTRUCTIONS or len(description) > MAX_DESCRIPTION:
            raise InvalidInput(
                f"Instructions have at most {MAX_INSTRUCTIONS:,} characters, and a description {MAX_DESCRIPTION:,}."
            )
        profile = next(iter(catalog.models), "") if model is None else inputs.text("model", model)
        wanted = Definition(
            name=name,
            version=0,
            model=profile,
            instructions=instructions,
            tools=_names("A tool", tools),
            skills=_names("A skill", skills),
            approval=approval,
            budget=inputs.budget(budget),
            description=description,
        )
        known = await catalog.all_skills.available(engine.store, tenant_name) if wanted.skills else {}
        if missing := next((each for each in wanted.skills if each not in known), None):
            raise InvalidInput(f"There is no skill {missing!r:.80}.{nearest(missing, known)}")
        try:
            catalog._build(wanted)  # Building checks the definition, and keeps nothing.
        except DefinitionError as error:
            raise InvalidInput(str(error)) from None

        def write(db: Connection) -> Definition:
            old = CURRENT.get(db, tenant_name, name)
            if old and msgspec.structs.replace(old, version=0) == wanted:
                return old
            if old is None and len(CURRENT.newest(db, tenant_name)) >= MAX_AGENTS:
                raise InvalidInput(f"There are {MAX_AGENTS:,} stored agents, which is the limit. Remove one.")
            new = msgspec.structs.replace(wanted, version=old.version + 1 if old else 1)
            VERSIONS.put(db, "", new.key, new)
            CURRENT.put(db, tenant_name, name, new)
            return new

        return _describe_stored(await engine.store.write(write))

    @access("admin", "edit agents")
    async def remove(self, name: str, *, tenant: str | None = None) -> None:
        """Remove a stored agent. Its unfinished runs go on, and what its runs did can still be undone."""
        if isinstance(await self._find(name, tenant_name := self._tenant(tenant)), Agent):
            raise InvalidInput(f"{name!r} is an agent of the host, and is removed in its code.")
        await self._write(lambda db: CURRENT.remove(db, tenant_name, name))

    @access("viewer")
    async def choices(self, *, tenant: str | None = None) -> Choices:
        """Return the models, tools and skills that a stored agent may be made of."""
        engine = await self._engine()
        tenant_name = self._tenant(tenant)
        if (catalog := catalog_of(engine.settings)) is None:
            return Choices((), (), ())
        tools = (
            Choice(name, getattr(each, "description", "All the tools of this server."), getattr(each, "effect", None))
            for name, each in catalog.tools_by_name.items()
        )
        skills = sorted((await catalog.all_skills.available(engine.store, tenant_name)).items())
        return Choices(tuple(catalog.models), tuple(tools), tuple(Choice(n, each.description) for n, each in skills))

    async def _find(self, name: str, tenant: str) -> Agent | Definition:
        engine = await self._engine()
        name = inputs.text("An agent's name", name)
        settings = engine.settings
        if found := settings.agents.get(name):
            return found
        if catalog_of(settings) and (stored := await engine.store.read(lambda db: CURRENT.get(db, tenant, name[:100]))):
            return stored
        raise NotFound(f"There is no agent {name!r:.80}.{nearest(name, settings.agents)} agents.list() shows them.")

    async def _describe_host_agent(self, agent: Agent, tenant: str) -> AgentInfo:
        from backstay.skills.toolset import skill_toolsets

        store = (await self._engine()).store
        sets = skill_toolsets(agent)
        skills = tuple(sorted(await sets[0].available(store, tenant))) if sets else ()
        return AgentInfo(
            name=agent.name,
            description=agent.description,
            stored=False,
            version=0,
            instructions="",
            model="",
            tools=tuple(agent.tools_by_name),
            skills=skills,
            approval=agent.approval,
            budget=agent.budget,
        )

    def _catalog(self) -> Catalog:
        if (catalog := catalog_of(self._opener.settings)) is None:
            raise InvalidInput("Stored agents are off. The host turns them on with Runtime(catalog=Catalog(...)).")
        return catalog


def _describe_stored(definition: Definition) -> AgentInfo:
    return AgentInfo(stored=True, **msgspec.structs.asdict(definition))


def _names(what: str, given: Iterable[str]) -> tuple[str, ...]:
    """Return the checked names in their order, without duplicates."""
    return tuple(dict.fromkeys(inputs.text(what, each) for each in inputs.listed(given)))


class AgentService(BlockingService):
    """`AsyncAgentService` without `await`."""

    list = blocking(AsyncAgentService.list)
    get = blocking(AsyncAgentService.get)
    load = blocking(AsyncAgentService.load)
    save = blocking(AsyncAgentService.save)
    remove = blocking(AsyncAgentService.remove)
    choices = blocking(AsyncAgentService.choices)
    load_version = blocking(AsyncAgentService.load_version)
