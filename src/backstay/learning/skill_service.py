"""`rt.skills`: lists the skills in the agents' folders and in the store, and writes those in the store."""

import asyncio
import builtins
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from backstay.agents.feature import catalog_of
from backstay.core.agent import Agent
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotAllowed, NotFound
from backstay.core.names import nearest
from backstay.engine import inputs
from backstay.engine.access import full_id, has_role, require_role
from backstay.engine.engine import Engine
from backstay.engine.service import Service, access, acting
from backstay.engine.settings import Settings
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.journal.store import Connection
from backstay.learning import proposals, versions
from backstay.learning.versions import VERSIONS, SkillLocation
from backstay.learning.views import SkillInfo, Version
from backstay.skills import Skill, discovery, format
from backstay.skills.toolset import STORED, skill_toolsets

Who: TypeAlias = Caller | str | None


class AsyncSkillService(Service):
    """Only the host may give `tenant`. Through `as_caller` it is the caller's, and a change takes an admin."""

    @access("viewer")
    async def list(self, *, removed: bool = False, tenant: str | None = None) -> builtins.list[SkillInfo]:
        """Return the skills in folders and the tenant's stored skills, by name.

        With `removed`, return the last text of each stored skill that was removed instead. That takes an admin.
        """
        if removed:
            require_role(self._viewer, "admin", "see removed skills")
            return [
                self._info(each) for each in await self._read(lambda db: versions.removed(db, self._tenant(tenant)))
            ]
        found = await _all_skills(await self._engine(), self._tenant(tenant))
        return [self._info(skill) for _, skill in sorted(found.items())]

    @access("viewer")
    async def get(self, name: str, *, tenant: str | None = None) -> SkillInfo:
        """Return one skill."""
        found = await _all_skills(await self._engine(), self._tenant(tenant))
        if (name := full_id(name, None)) not in found:
            raise _not_found(name, found)
        return self._info(found[name])

    @access("admin", "edit skills")
    async def save(
        self, name: str, text: str, *, replaces: str | None = None, by: Who = None, tenant: str | None = None
    ) -> SkillInfo:
        """Store a whole SKILL.md as a new version, and return the skill.

        With `replaces`, raise `RunConflict` unless that is still the skill's digest. For a new skill it is "".
        """
        location = SkillLocation(full_id(name, None), self._tenant(tenant))
        who = acting(self._viewer, by).id
        engine = await self._engine()
        skill = _parse_checked(location, inputs.text("A skill", text))
        if location.name in await _in_folders(engine):
            raise NotAllowed(f"The skill {location.name!r} is in a folder. Edit its file, or choose another name.")

        def write(db: Connection) -> Skill:
            old = proposals.notice(db, location)
            new = skill.content
            versions.check_unchanged(location, old, replaces)
            if old is None and len(STORED.newest(db, location.tenant)) >= discovery.MAX_SKILLS:
                raise InvalidInput(f"There are {discovery.MAX_SKILLS:,} skills, which is the limit. Remove one first.")
            if old is None or new != old:
                new = versions.numbered(db, location, new)
                versions.write(db, location, old, new, Version(location.name, "saved", by=who))
            return location.parse(new)

        return self._info(await engine.store.write(write))

    @access("admin", "edit skills")
    async def remove(self, name: str, *, by: Who = None, tenant: str | None = None) -> None:
        """Take a stored skill out of use. Its versions stay, so a rollback brings it back."""
        location = SkillLocation(full_id(name, None), self._tenant(tenant))
        who = acting(self._viewer, by).id
        engine = await self._engine()
        in_folders = await _in_folders(engine)

        def write(db: Connection) -> None:
            if (old := proposals.notice(db, location)) is None and location.name in in_folders:
                raise NotAllowed(f"The skill {location.name!r} is in a folder. To remove it, delete that.")
            if old is None:
                raise _not_found(location.name, {})
            versions.write(db, location, old, None, Version(location.name, "removed", by=who))
            proposals.notice(db, location)

        await engine.store.write(write)

    def _info(self, skill: Skill) -> SkillInfo:
        path = None
        if skill.path:  # A caller is not shown where the host keeps its folders.
            path = str(Path(*skill.path.parts[-2:]) if self._viewer else skill.path)
        return SkillInfo(
            name=skill.name,
            description=skill.description,
            version=skill.version,
            digest=skill.digest,
            allowed_tools=skill.allowed_tools or None,
            text=versions.text_of(skill.content),
            path=path,
            editable=path is None and has_role(self._viewer, "admin"),
        )


class SkillService(BlockingService):
    """`AsyncSkillService` without `await`."""

    list = blocking(AsyncSkillService.list)
    get = blocking(AsyncSkillService.get)
    save = blocking(AsyncSkillService.save)
    remove = blocking(AsyncSkillService.remove)


async def locate_skill(engine: Engine, name: str, tenant: str, *, writer: Caller | None = None) -> SkillLocation:
    """Return where a skill is kept. A removed skill, or one that no agent here has, is found by its history."""
    name = full_id(name, None)
    found = await _all_skills(engine, tenant)
    kept = await engine.store.read(lambda db: VERSIONS.newest(db, tenant, parent=name, limit=1))
    if name not in found and not kept:
        raise _not_found(name, found)
    location = SkillLocation.of(found[name], tenant) if name in found else kept[0].location
    if writer and writer.tenant and location.path:
        raise NotAllowed(f"Every tenant loads the skill {name!r}, so only the host may change it.")
    return location


def folders_of(settings: Settings, agents: Iterable[Agent]) -> list[tuple[Path, ...]]:
    """Return the folders of each `Skills` in these agents, their subagents and the catalog, without duplicates."""
    sets = skill_toolsets(*(member for agent in agents for member in agent.with_subagents()))
    if (catalog := catalog_of(settings)) and catalog.skills:
        sets.append(catalog.skills)
    return list(dict.fromkeys(each.folders for each in sets))


async def _in_folders(engine: Engine) -> dict[str, Skill]:
    groups = folders_of(engine.settings, engine.dispatcher.agents.values())[::-1]

    def discover() -> dict[str, Skill]:
        found: dict[str, Skill] = {}
        for folders in groups:  # They are in reverse order, so the first group that has a name wins.
            found.update(discovery.find(folders)[0])
        return found

    return await asyncio.to_thread(discover)


async def _all_skills(engine: Engine, tenant: str) -> dict[str, Skill]:
    stored = await engine.store.read(lambda db: STORED.newest(db, tenant))
    own = await asyncio.to_thread(lambda: {each.name: format.parse(each.content, each.name) for each in stored})
    return own | await _in_folders(engine)


def _parse_checked(location: SkillLocation, text: str) -> Skill:
    if not format.is_standard_name(location.name):
        raise InvalidInput(f"{location.name!r:.80} cannot name a skill. Use up to 64 of a-z, 0-9 and single hyphens.")
    try:
        skill = location.parse(text.removeprefix("\ufeff").encode())
    except InvalidInput as error:
        raise InvalidInput(f"The skill {location.name!r} cannot be saved. {error}") from None
    if not skill.fields:  # Bare instructions get the frontmatter that other readers need.
        return location.parse(format.render(location.name, skill.description, skill.body))
    if skill.name != location.name:
        raise InvalidInput(f"The skill {location.name!r} calls itself {skill.name!r}. Make the two names the same.")
    return skill


def _not_found(name: str, known: dict[str, Skill]) -> NotFound:
    return NotFound(f"There is no skill {name!r:.80}.{nearest(name, known)} `backstay skills list` shows them.")
