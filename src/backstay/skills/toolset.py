"""Skills in a run: the model is shown their names, and loads one when it needs it."""

import asyncio
import copy
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from backstay.core.agent import Agent
from backstay.core.caller import ToolContext
from backstay.core.errors import DefinitionError, InvalidInput, ToolError
from backstay.core.log import log
from backstay.core.messages import Value
from backstay.core.names import nearest
from backstay.core.signature import Use, json_arguments
from backstay.core.text import text_of
from backstay.core.tool import Tool
from backstay.core.toolset import Notes, OpenToolset, Toolset, ToolsetContext
from backstay.journal import entries as e
from backstay.journal.records import Records
from backstay.journal.store import Store
from backstay.skills import allowed, discovery
from backstay.skills.discovery import Problem
from backstay.skills.format import MAX_DESCRIPTION, Skill, parse

PAGE = 50_000
_MAX_LISTED = 100
_NOTE, _TITLE = "skill:", "# Skill: "
_OWN = ("load_skill", "read_skill_file")
_ALWAYS = (*_OWN, "recall", "recall_history")
_INTRODUCTION = (
    "Skills are instructions for particular kinds of task. Before you start on a task that one of these covers, "
    "call load_skill with its name, and follow it."
)


class StoredSkill(Value, frozen=True):
    name: str
    content: bytes


# Each tenant's own skills, by name.
STORED = Records("skill", StoredSkill)


class Skills(Toolset):
    """The skills in these folders, read anew for each run.

    Args:
        folders: Each is a skill, or holds skills. Of two with one name, the earlier folder's counts.
        stored: Also offer the skills that the caller's tenant keeps in the store.
    """

    kept_results = ("load_skill",)

    def __init__(self, *folders: str | os.PathLike[str], stored: bool = False) -> None:
        if not all(isinstance(each, str | os.PathLike) for each in folders) or not (folders or stored):
            raise DefinitionError("Skills takes the paths of folders, as in Skills('skills'), or stored=True.")
        self.folders = tuple(Path(each).expanduser().absolute() for each in folders)
        self.stored = stored
        self._only: frozenset[str] | None = None
        self._changes: Mapping[str, Skill | None] = {}
        self._reported: set[Problem] = set()
        self._tools: Sequence[Tool] = ()

    def __iter__(self) -> Iterator[Tool]:
        if not self._tools:  # reading a signature is slow
            self._tools = (
                Tool(self._load_skill, name="load_skill", effect="read"),
                Tool(self._read_skill_file, name="read_skill_file", effect="read"),
            )
            for each in self._tools:
                each.confined_to = "definition"
        return iter(self._tools)

    def problems(self) -> list[Problem]:
        """The `path` and `reason` of each skill or folder that cannot be read."""
        return discovery.find(self.folders)[1]

    def get(self, name: str) -> Skill | None:
        return self._in_folders().get(name)

    def list(self) -> list[Skill]:
        """Those in the folders, by name."""
        return [skill for _, skill in sorted(self._in_folders().items())]

    def with_skill(self, name: str, skill: Skill | None) -> Self:
        """Return a copy in which the named skill is added or replaced, or is left out if `skill` is None.

        :meta private:
        """
        return self._copy_with(_changes={**self._changes, name: skill})

    def limited_to(self, names: Iterable[str] | None) -> Self:
        """Return a copy that also offers the tenant's stored skills, and only the named skills if any are named.

        :meta private:
        """
        return self._copy_with(_only=None if names is None else frozenset(names), stored=True)

    @property
    def is_limited(self) -> bool:
        """Whether only some named skills are offered.

        :meta private:
        """
        return self._only is not None

    def _copy_with(self, **changes: object) -> Self:
        vars(changed := copy.copy(self)).update(changes, _tools=())  # the tools are bound to the original
        return changed

    def _in_folders(self, stored: Iterable[Skill] = ()) -> dict[str, Skill]:
        """A tenant's skill never hides one of the host's."""
        found, problems = discovery.find(self.folders)
        for problem in set(problems) - self._reported:
            self._reported.add(problem)
            log.warning("%s is left out of the skills: %s", *problem)
        found = {**{skill.name: skill for skill in stored}, **found}
        chosen = {name: skill for name, skill in found.items() if self._only is None or name in self._only}
        return {name: skill for name, skill in {**chosen, **self._changes}.items() if skill}

    async def available(self, store: Store | None, tenant: str | None) -> dict[str, Skill]:
        """Return the skills that a run of this tenant can load, by name.

        :meta private:
        """
        kept = []
        if store and self.stored:
            kept = await store.read(lambda db: STORED.newest(db, tenant or "", limit=discovery.MAX_SKILLS))
        return await asyncio.to_thread(self._in_folders, (parse(each.content, each.name) for each in kept))

    _all = available
    _with = with_skill

    async def open(self, stretch: ToolsetContext) -> OpenToolset:
        skills = await self.available(await stretch.provide(Store) if self.stored else None, stretch.run.caller.tenant)
        kit, chosen = _Narrowing(stretch.run.id), skills.get(stretch.skill or "")
        if stretch.skill and not chosen:
            raise InvalidInput(f"The run was started with the skill {stretch.skill!r}, which is gone.")
        listed = [
            f"- {name}: {' '.join(skill.description.split())[:MAX_DESCRIPTION]}"
            for name, skill in sorted(skills.items())
            if skill is not chosen and not _is_manual(skill)
        ]
        parts = ["\n".join([_INTRODUCTION, *listed])] if listed else []
        if chosen:
            parts.append(f"Follow this skill, which is already loaded.\n\n{await asyncio.to_thread(_shown, chosen)}")
            kit.notes = _note(chosen, stretch.run.id)
        kit.instructions, kit.hidden = "\n\n".join(parts), () if parts else _OWN
        return kit

    async def _load_skill(self, ctx: ToolContext, store: Use[Store], name: str) -> str:
        """Load a skill's instructions, and list the files that come with it."""
        skill = await self._named(ctx, store, name)
        text = await asyncio.to_thread(_shown, skill)
        ctx.thread_notes.update(_note(skill, ctx.run_id))
        return text

    async def _read_skill_file(
        self, ctx: ToolContext, store: Use[Store], name: str, path: str, offset: Annotated[int, Field(ge=0)] = 0
    ) -> str:
        """Read one of the files that come with a skill.

        Args:
            name: The skill's.
            path: Relative to the skill's folder.
            offset: Characters to skip.
        """
        data = await asyncio.to_thread(discovery.read_beside, await self._named(ctx, store, name), path)
        if (text := text_of(data)) is None:
            raise ToolError(f"{path} is not text.")
        end = offset + PAGE
        return text[offset:end] + (f"\n[There is more: go on at offset={end}.]" if len(text) > end else "")

    async def _named(self, ctx: ToolContext, store: Store, name: str) -> Skill:
        skills = await self.available(store, ctx.caller.tenant)
        usable = {key: each for key, each in skills.items() if not _is_manual(each) or _NOTE + key in ctx.thread_notes}
        if name not in usable:
            raise ToolError(f"There is no skill {name!r:.100}.{nearest(name, usable)}")
        return usable[name]


class _Narrowing(OpenToolset):
    """Each skill that the run has loaded must allow a call, so loading another never widens what it may do."""

    def __init__(self, run: str) -> None:
        self._run = run

    def refusal(self, tool: Tool, arguments: str, notes: Notes) -> str | None:
        for name, _, tools in _loaded(notes, self._run) if tool.name not in _ALWAYS else ():
            if tools and not allowed.covers(tools, tool, json_arguments(arguments)):
                return f"the skill {name!r} allows only {', '.join(tools)}."
        return None


def loaded(entries: Iterable[e.Entry]) -> dict[str, str]:
    """The digest of each skill that these entries' runs loaded, by name."""
    noted = ((each.run, each.body.notes) for each in entries if isinstance(each.body, (e.Started, e.CallEnded)))
    return {name: digest for run, notes in noted if notes for name, digest, _ in _loaded(notes, run)}


def reloaded(result: str, skills: Mapping[str, Skill]) -> str:
    """What a call of `load_skill` that gave this result would give now."""
    skill = skills.get(result.partition("\n")[0].removeprefix(_TITLE))
    return _shown(skill) if skill else result


def sets_of(*agents: Agent) -> list[Skills]:
    """Their own. For an agent's subagents' too, give its `_family()`."""
    return [each for agent in agents for each in agent.toolsets if isinstance(each, Skills)]


async def skills_of(store: Store, agent: Agent, tenant: str) -> dict[str, Skill]:
    found = [await each.available(store, tenant) for each in reversed(sets_of(*agent.with_subagents()))]
    return {name: skill for each in found for name, skill in each.items()}


async def require(agent: Agent, name: object, tenant: str | None, store: Store) -> None:
    """Refuse `run(skill=)` before the run is accepted."""
    if not (sets := sets_of(agent)):
        raise InvalidInput(f"Agent {agent.name!r} has no skills. Add Skills('folder') to its tools.")
    if not isinstance(name, str) or name not in (skills := await sets[0].available(store, tenant)):
        hint = nearest(name, skills) if isinstance(name, str) else ""
        raise InvalidInput(f"Agent {agent.name!r} has no skill {name!r:.80}.{hint} `backstay skills list` shows them.")


def _note(skill: Skill, run: str) -> dict[str, str]:
    return {_NOTE + skill.name: json.dumps([run, skill.digest, skill.allowed_tools])}


def _loaded(notes: Notes, run: str) -> Iterator[tuple[str, str, list[str]]]:
    for key, note in notes.items():
        if key.startswith(_NOTE) and (found := json.loads(note))[0] == run:
            yield key.removeprefix(_NOTE), found[1], found[2]


def _is_manual(skill: Skill) -> bool:
    return str(skill.fields.get("disable-model-invocation")).lower() in ("true", "yes")


def _shown(skill: Skill) -> str:
    parts = [_TITLE + skill.name, skill.body]
    if skill.allowed_tools:
        parts.append(f"For the rest of this run you may use only these tools: {', '.join(skill.allowed_tools)}.")
    if skill.path and (files := list(itertools.islice(discovery.files_of(skill), _MAX_LISTED))):
        parts.append(
            f"Its files, for read_skill_file: {', '.join(files)}. They are in {skill.path.parent}. "
            "Run a script only with your tool for commands; if that cannot see the folder, copy the script first."
        )
    return "\n\n".join(parts)
