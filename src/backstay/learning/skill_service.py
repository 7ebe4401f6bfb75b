"""`rt.skills`: the skills in the agents' folders, which it shows, and those in the store, which it also writes."""

import asyncio
import builtins
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from backstay.agents.feature import catalog_of
from backstay.core.agent import Agent
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotAllowed, NotFound, RunConflict
from backstay.core.names import nearest
from backstay.engine import inputs
from backstay.engine.access import full_id, has_role
from backstay.engine.blocking import BlockingService, blocking
from backstay.engine.engine import Engine
from backstay.engine.service import Service, access, acting
from backstay.engine.settings import Settings
from backstay.journal.store import Connection
from backstay.learning import proposals, versions
from backstay.learning.versions import VERSIONS, SkillLocation
from backstay.learning.views import SkillInfo, Version
from backstay.skills import Skill, discovery, format
from backstay.skills.toolset import STORED, sets_of

Who: TypeAlias = Caller | str | None


class AsyncSkillService(Service):
    """`tenant` is for the host. Through `as_caller` it is the caller's, and writing takes the role "admin"."""

    @access("viewer")
    async def list(self, *, tenant: str | None = None) -> builtins.list[SkillInfo]:
        """Return the skills in folders and the tenant's stored skills, by name."""
        found = await _all(await self._engine(), self._tenant(tenant))
        return [self._info(skill) for _, skill in sorted(found.items())]

    @access("viewer")
    async def get(self, name: str, *, tenant: str | None = None) -> SkillInfo:
        """Return one skill."""
        found = await _all(await self._engine(), self._tenant(tenant))
        if (name := full_id(name, None)) not in found:
            raise _missing(name, found)
        return self._info(found[name])

    @access("admin", "edit skills")
    async def save(
        self, name: str, text: str, *, replaces: str | None = None, by: Who = None, tenant: str | None = None
    ) -> SkillInfo:
        """Keep a whole SKILL.md in the store, as a new version. With `replaces`, only over the text of that digest."""
        home, who = SkillLocation(full_id(name, None), self._tenant(tenant)), acting(self._viewer, by).id
        engine, skill = await self._engine(), _checked(home, inputs.text("A skill", text))
        if home.name in await _in_folders(engine):
            raise NotAllowed(f"The skill {home.name!r} is in a folder. Edit its file, or choose another name.")

        def write(db: Connection) -> Skill:
            old, new = proposals.notice(db, home), skill.content
            if replaces is not None and replaces != (home.parse(old).digest if old else ""):
                raise RunConflict(f"The skill {home.name!r} was edited meanwhile. Load it again, and redo your change.")
            if old is None and len(STORED.newest(db, home.tenant)) >= discovery.MAX_SKILLS:
                raise InvalidInput(f"There are {discovery.MAX_SKILLS:,} skills, which is the limit. Remove one first.")
            if old is None or new != old:
                new = versions.numbered(db, home, new)
                versions.write(db, home, old, new, Version(home.name, "saved", by=who))
            return home.parse(new)

        return self._info(await engine.store.write(write))

    @access("admin", "edit skills")
    async def remove(self, name: str, *, by: Who = None, tenant: str | None = None) -> None:
        """Take a stored skill out of use. Its versions stay, so a rollback brings it back."""
        home, who = SkillLocation(full_id(name, None), self._tenant(tenant)), acting(self._viewer, by).id
        engine = await self._engine()
        in_folders = await _in_folders(engine)

        def write(db: Connection) -> None:
            if (old := proposals.notice(db, home)) is None and home.name in in_folders:
                raise NotAllowed(f"The skill {home.name!r} is in a folder. To remove it, delete that.")
            if old is None:
                raise _missing(home.name, {})
            versions.write(db, home, old, None, Version(home.name, "removed", by=who))
            proposals.notice(db, home)

        await engine.store.write(write)

    def _info(self, skill: Skill) -> SkillInfo:
        path = str(Path(*skill.path.parts[-2:]) if self._viewer else skill.path) if skill.path else None
        facts = (skill.name, skill.description, skill.version, skill.digest, skill.allowed_tools or None)
        return SkillInfo(*facts, versions.text_of(skill.content), path, not path and has_role(self._viewer, "admin"))


class SkillService(BlockingService):
    """`AsyncSkillService` without `await`."""

    list = blocking(AsyncSkillService.list)
    get = blocking(AsyncSkillService.get)
    save = blocking(AsyncSkillService.save)
    remove = blocking(AsyncSkillService.remove)


async def home_of(engine: Engine, name: str, tenant: str, *, writer: Caller | None = None) -> SkillLocation:
    """Also of a skill that has been removed, or that this runtime's agents lack, if it has a history."""
    name, found = full_id(name, None), await _all(engine, tenant)
    kept = await engine.store.read(lambda db: VERSIONS.newest(db, tenant, parent=name, limit=1))
    if name not in found and not kept:
        raise _missing(name, found)
    home = SkillLocation.of(found[name], tenant) if name in found else kept[0].home
    if writer and writer.tenant and home.path:
        raise NotAllowed(f"Every tenant loads the skill {name!r}, so only the host may change it.")
    return home


def folders_of(settings: Settings, agents: Iterable[Agent]) -> list[tuple[Path, ...]]:
    sets = sets_of(*(member for agent in agents for member in agent.with_subagents()))
    if (catalog := catalog_of(settings)) and catalog.skills:
        sets.append(catalog.skills)
    return list(dict.fromkeys(each.folders for each in sets))


async def _in_folders(engine: Engine) -> dict[str, Skill]:
    groups = folders_of(engine.settings, engine.dispatcher.agents.values())[::-1]
    return await asyncio.to_thread(lambda: {k: v for folders in groups for k, v in discovery.find(folders)[0].items()})


async def _all(engine: Engine, tenant: str) -> dict[str, Skill]:
    stored = await engine.store.read(lambda db: STORED.newest(db, tenant))
    own = await asyncio.to_thread(lambda: {each.name: format.parse(each.content, each.name) for each in stored})
    return own | await _in_folders(engine)


def _checked(home: SkillLocation, text: str) -> Skill:
    if not format.is_standard_name(home.name):
        raise InvalidInput(f"{home.name!r:.80} cannot name a skill. Use up to 64 of a-z, 0-9 and single hyphens.")
    try:
        skill = home.parse(text.removeprefix("\ufeff").encode())
    except InvalidInput as error:
        raise InvalidInput(f"The skill {home.name!r} cannot be saved. {error}") from None
    if not skill.fields:  # instructions alone get the frontmatter that other readers need
        return home.parse(format.render(home.name, skill.description, skill.body))
    if skill.name != home.name:
        raise InvalidInput(f"The skill {home.name!r} calls itself {skill.name!r}. Make the two names the same.")
    return skill


def _missing(name: str, known: dict[str, Skill]) -> NotFound:
    return NotFound(f"There is no skill {name!r:.80}.{nearest(name, known)} `backstay skills list` shows them.")
