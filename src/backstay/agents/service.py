"""`rt.agents`: the host's agents, and those that each tenant makes out of the catalog."""

import builtins
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

import msgspec

from backstay.agents import history
from backstay.agents.catalog import CURRENT, VERSIONS, Catalog, Definition
from backstay.agents.feature import catalog_of
from backstay.core.agent import Agent, Mode
from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.errors import DefinitionError, InvalidInput, NotFound, RunConflict
from backstay.core.names import nearest
from backstay.core.tool import Tool
from backstay.engine import inputs
from backstay.engine.access import require_role
from backstay.engine.service import Service, access, acting
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.engine.views import moment
from backstay.journal.store import Connection
from backstay.memory import Memory

MAX_AGENTS = 1000
MAX_INSTRUCTIONS = 100_000
MAX_DESCRIPTION = 1000


@dataclass(frozen=True)
class AgentInfo:
    """An agent's description. For the host's agents, which are not `stored`, `instructions` and `model` are empty.

    `fact_scopes` has the `agent` of each of a caller's scopes from which it, or a subagent, recalls facts.
    """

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
    memory: bool = False
    fact_scopes: tuple[str, ...] = ()
    is_workflow: bool = False


@dataclass(frozen=True)
class AgentChange:
    """A step in a stored agent's history: the version that was saved, or with `removed` the one that was removed.

    `at` is None, and `by` empty, for a version that was saved before histories were kept.
    """

    agent: AgentInfo
    removed: bool
    by: str
    at: datetime | None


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
    async def list(self, *, removed: bool = False, tenant: str | None = None) -> builtins.list[AgentInfo]:
        """Return the host's agents, and then the stored ones by name.

        With `removed`, return the last version of each removed agent instead. That takes an admin.
        """
        engine = await self._engine()
        tenant_name = self._tenant(tenant)
        if removed:
            require_role(self._viewer, "admin", "see removed agents")
            found = await engine.store.read(lambda db: history.removed(db, tenant_name))
            return [self._describe_stored(each) for each in found]
        host_agents = engine.settings.agents
        stored = (
            await engine.store.read(lambda db: CURRENT.newest(db, tenant_name)) if catalog_of(engine.settings) else []
        )
        own = [
            self._describe_stored(each)
            for each in sorted(stored, key=lambda each: each.name)
            if each.name not in host_agents
        ]
        return [*[await self._describe_host_agent(each, tenant_name) for each in host_agents.values()], *own]

    @access("viewer")
    async def get(self, name: str, *, tenant: str | None = None) -> AgentInfo:
        """Return the description of one agent."""
        found = await self._find(name, tenant_name := self._tenant(tenant))
        return (
            self._describe_stored(found)
            if isinstance(found, Definition)
            else await self._describe_host_agent(found, tenant_name)
        )

    @access("admin", "see the history of agents")
    async def history(self, name: str, *, tenant: str | None = None) -> builtins.list[AgentChange]:
        """Return a stored agent's history, newest first. It is kept when the agent is removed."""
        tenant_name = self._tenant(tenant)
        name = inputs.text("An agent's name", name)
        edits = await self._read(lambda db: history.edits_of(db, tenant_name, name[:100]))
        if not edits:
            await self._find(name, tenant_name)  # One of the host's agents has no history.
        return [
            AgentChange(
                agent=self._describe_stored(each.definition),
                removed=each.removed,
                by=each.by,
                at=None if each.at is None else moment(each.at),
            )
            for each in edits
        ]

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
        memory: bool = False,
        replaces: int | None = None,
        by: Caller | str | None = None,
        tenant: str | None = None,
    ) -> AgentInfo:
        """Make an agent, or its next version. `model`, `tools` and `skills` are names out of `choices()`.

        With `replaces`, raise `RunConflict` unless that is still the agent's version. For a new agent it is 0.
        """
        who = acting(self._viewer, by).id
        if replaces is not None:
            replaces = inputs.whole_number("replaces", replaces, 0)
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
            memory=bool(memory),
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
            last = next(iter(history.edits_of(db, tenant_name, name, limit=1)), None)
            if replaces not in (None, old.version if old else 0):
                raise _conflict(name, last, is_new=replaces == 0)
            if old and msgspec.structs.replace(old, version=0) == wanted:
                return old
            if old is None and len(CURRENT.newest(db, tenant_name)) >= MAX_AGENTS:
                raise InvalidInput(f"There are {MAX_AGENTS:,} stored agents, which is the limit. Remove one.")
            # The numbers go on after a removal, so that one never stands for two versions.
            new = msgspec.structs.replace(wanted, version=last.definition.version + 1 if last else 1)
            history.record(db, tenant_name, new, who)
            VERSIONS.put(db, "", new.key, new)
            CURRENT.put(db, tenant_name, name, new)
            return new

        return self._describe_stored(await engine.store.write(write))

    @access("admin", "edit agents")
    async def remove(self, name: str, *, by: Caller | str | None = None, tenant: str | None = None) -> None:
        """Remove a stored agent. Its unfinished runs go on, and what its runs did can still be undone."""
        if isinstance(await self._find(name, tenant_name := self._tenant(tenant)), Agent):
            raise InvalidInput(f"{name!r} is an agent of the host, and is removed in its code.")
        who = acting(self._viewer, by).id

        def write(db: Connection) -> None:
            if old := CURRENT.get(db, tenant_name, name):
                history.record(db, tenant_name, old, who, removed=True)
                CURRENT.remove(db, tenant_name, name)

        await self._write(write)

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

        engine = await self._engine()
        sets = skill_toolsets(agent)
        skills = tuple(sorted(await sets[0].available(engine.store, tenant))) if sets else ()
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
            memory=agent.memory is not None,
            is_workflow=agent.is_workflow,
            fact_scopes=_fact_scopes((each.name, each.memory) for each in agent.with_subagents(engine.settings.agents)),
        )

    def _describe_stored(self, definition: Definition) -> AgentInfo:
        memories: builtins.list[tuple[str, object]] = []
        if catalog := catalog_of(self._opener.settings):
            if definition.memory:
                memories.append((definition.name, catalog.memory))
            for name in definition.tools:
                if isinstance(tool := catalog.tools_by_name.get(name), Tool) and tool.subagent:
                    memories += [(each.name, each.memory) for each in tool.subagent.with_subagents()]
        return AgentInfo(stored=True, fact_scopes=_fact_scopes(memories), **msgspec.structs.asdict(definition))

    def _catalog(self) -> Catalog:
        if (catalog := catalog_of(self._opener.settings)) is None:
            raise InvalidInput("Stored agents are off. The host turns them on with Runtime(catalog=Catalog(...)).")
        return catalog


def _fact_scopes(memories: Iterable[tuple[str, object]]) -> tuple[str, ...]:
    """Return the scopes from which agents recall facts, given the name and the memory of each."""
    scopes = (memory.fact_scope(name) for name, memory in memories if isinstance(memory, Memory))
    return tuple(dict.fromkeys(each for each in scopes if each is not None))


def _conflict(name: str, last: history.AgentEdit | None, *, is_new: bool) -> RunConflict:
    if is_new:
        return RunConflict(f"There is an agent named {name!r} already. Choose another name.")
    by = f" by {last.by}" if last and last.by else ""
    if last is None or last.removed:
        return RunConflict(f"The agent {name!r} was removed meanwhile{by}, so nothing was saved.")
    return RunConflict(
        f"The agent {name!r} was changed meanwhile{by}, so nothing was saved. Start from its new version."
    )


def _names(what: str, given: Iterable[str]) -> tuple[str, ...]:
    """Return the checked names in their order, without duplicates."""
    return tuple(dict.fromkeys(inputs.text(what, each) for each in inputs.listed(given)))


class AgentService(BlockingService):
    """`AsyncAgentService` without `await`."""

    list = blocking(AsyncAgentService.list)
    get = blocking(AsyncAgentService.get)
    history = blocking(AsyncAgentService.history)
    load = blocking(AsyncAgentService.load)
    save = blocking(AsyncAgentService.save)
    remove = blocking(AsyncAgentService.remove)
    choices = blocking(AsyncAgentService.choices)
    load_version = blocking(AsyncAgentService.load_version)
