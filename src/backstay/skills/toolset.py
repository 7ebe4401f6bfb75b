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
from backstay.skills.defaults import SkillDefaults
from backstay.skills.discovery import Problem
from backstay.skills.format import MAX_DESCRIPTION, Skill, parse

PAGE = 50_000
_MAX_LISTED = 100
_NOTE_PREFIX = "skill:"
# A note with the last run that preloaded a skill, the skill's name, and whether there was nothing else to read.
_PRELOADED = "preloaded skill"
_TITLE = "# Skill: "
_SKILL_TOOLS = ("load_skill", "read_skill_file")
_ALWAYS_ALLOWED = (*_SKILL_TOOLS, "recall", "recall_history")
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
    """A toolset that offers the skills in these folders. The folders are read again for each run.

    Args:
        folders: Each is a skill or holds skills. If two skills have the same name, the earlier folder's is used.
        stored: Also offer the skills that the caller's tenant keeps in the store.
        preload: Load the skill that matches the prompt's words as a run starts. By default, only if learning is on.
    """

    kept_results = ("load_skill",)

    def __init__(self, *folders: str | os.PathLike[str], stored: bool = False, preload: bool | None = None) -> None:
        if not all(isinstance(each, str | os.PathLike) for each in folders) or not (folders or stored):
            raise DefinitionError("Skills takes the paths of folders, as in Skills('skills'), or stored=True.")
        if not isinstance(preload, bool | None):
            raise DefinitionError(f"Skills(preload=) must be True, False or None, not {preload!r:.40}.")
        self.preload = preload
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
        """Return the `path` and `reason` of each skill or folder that cannot be read."""
        return discovery.find(self.folders)[1]

    def get(self, name: str) -> Skill | None:
        """Return the skill with this name from the folders, or None."""
        return self._in_folders().get(name)

    def list(self) -> list[Skill]:
        """Return the skills in the folders, sorted by name."""
        return [skill for _, skill in sorted(self._in_folders().items())]

    def with_skill(self, name: str, skill: Skill | None) -> Self:
        """Return a copy in which the named skill is added or replaced, or is left out if `skill` is None.

        :meta private:
        """
        changed = self._copy()
        changed._changes = {**self._changes, name: skill}
        return changed

    def limited_to(self, names: Iterable[str] | None) -> Self:
        """Return a copy that also offers the tenant's stored skills, and only the named skills if any are named.

        :meta private:
        """
        changed = self._copy()
        changed._only = None if names is None else frozenset(names)
        changed.stored = True
        return changed

    @property
    def is_limited(self) -> bool:
        """Whether only some named skills are offered.

        :meta private:
        """
        return self._only is not None

    def _copy(self) -> Self:
        changed = copy.copy(self)
        changed._tools = ()  # They are bound to the original.
        return changed

    def _in_folders(self, stored: Iterable[Skill] = ()) -> dict[str, Skill]:
        """Return the skills in the folders and the `stored` ones, by name.

        A stored skill never hides one of the host's.
        """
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

    async def open(self, context: ToolsetContext) -> OpenToolset:
        """Read the skills for one run.

        :meta private:
        """
        skills = await self.available(await context.provide(Store) if self.stored else None, context.run.caller.tenant)
        chosen = skills.get(context.skill or "")
        if context.skill and not chosen:
            raise InvalidInput(f"The run was started with the skill {context.skill!r}, which is gone.")
        offered = [skill for _, skill in sorted(skills.items()) if not _is_manual(skill)]
        preload = context.keep(SkillDefaults, SkillDefaults).preload if self.preload is None else self.preload
        return _OpenSkills(context.run.id, offered, chosen, preload=preload)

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
        usable = {
            key: each for key, each in skills.items() if not _is_manual(each) or _NOTE_PREFIX + key in ctx.thread_notes
        }
        if name not in usable:
            raise ToolError(f"There is no skill {name!r:.100}.{nearest(name, usable)}")
        return usable[name]


class _OpenSkills(OpenToolset):
    """Lists the skills for a run, loads its first one, and enforces `allowed-tools`.

    Every loaded skill must allow a call, so loading another never widens what may run.
    """

    def __init__(self, run: str, offered: Sequence[Skill], chosen: Skill | None, *, preload: bool) -> None:
        self._run, self._offered, self._chosen, self._preload = run, offered, chosen, preload

    async def start(self, prompt: str, notes: Notes) -> None:
        first = self._chosen
        if self._preload and not first:
            first = await asyncio.to_thread(self._matching, prompt, notes)
        listed = [f"- {each.name}: {_description(each)}" for each in self._offered if each is not first]
        parts = ["\n".join([_INTRODUCTION, *listed])] if listed else []
        if first:
            self.notes = _note(first, self._run)
            lead = "Follow this skill, which is already loaded."
            if not self._chosen:
                lead = f"This skill is already loaded. Follow it where it applies: {_description(first)}"
                is_all = not (listed or await asyncio.to_thread(_files, first))
                self.notes = {**self.notes, _PRELOADED: json.dumps([self._run, first.name, is_all])}
            parts.append(f"{lead}\n\n{await asyncio.to_thread(_shown, first)}")
        self.instructions = "\n\n".join(parts)

    def _matching(self, prompt: str, notes: Notes) -> Skill | None:
        """Return the skill that matches the prompt, or else the one that was last preloaded in the thread."""
        from backstay.skills.matching import best_match

        last = json.loads(notes[_PRELOADED])[1] if _PRELOADED in notes else None
        found = best_match(prompt, self._offered) or next((each for each in self._offered if each.name == last), None)
        # A match is a guess, which must not take tools away.
        return found if found and not found.allowed_tools else None

    def hidden(self, notes: Notes) -> Sequence[str]:
        """Hide the tools if there is nothing left for them to read. They distract a small model."""
        run, _, is_all = json.loads(notes[_PRELOADED]) if _PRELOADED in notes else ("", "", False)
        if (run == self._run and is_all and len(self._offered) == 1) or not (self._offered or self._chosen):
            return _SKILL_TOOLS
        return ()

    def refusal(self, tool: Tool, arguments: str, notes: Notes) -> str | None:
        if tool.name in _ALWAYS_ALLOWED:
            return None
        for name, _, tools in _loaded_by(notes, self._run):
            if tools and not allowed.covers(tools, tool, json_arguments(arguments)):
                return f"the skill {name!r} allows only {', '.join(tools)}."
        return None


def loaded(entries: Iterable[e.Entry]) -> dict[str, str]:
    """Return the digest of each skill that these entries' runs loaded, by name."""
    noted = ((each.run, each.body.notes) for each in entries if isinstance(each.body, (e.Started, e.CallEnded)))
    return {name: digest for run, notes in noted if notes for name, digest, _ in _loaded_by(notes, run)}


def reloaded(result: str, skills: Mapping[str, Skill]) -> str:
    """Return what the call of `load_skill` that gave this result would give now."""
    skill = skills.get(result.partition("\n")[0].removeprefix(_TITLE))
    return _shown(skill) if skill else result


def skill_toolsets(*agents: Agent) -> list[Skills]:
    """Return the agents' own `Skills` toolsets. To include subagents, pass `*agent.with_subagents()`."""
    return [each for agent in agents for each in agent.toolsets if isinstance(each, Skills)]


async def skills_of(store: Store, agent: Agent, tenant: str) -> dict[str, Skill]:
    """Return the skills that an agent and its subagents can load for a tenant, by name."""
    found = [await each.available(store, tenant) for each in reversed(skill_toolsets(*agent.with_subagents()))]
    return {name: skill for each in found for name, skill in each.items()}


async def require(agent: Agent, name: object, tenant: str | None, store: Store) -> None:
    """Raise `InvalidInput` unless the agent has this skill. It checks `run(skill=)` before the run is accepted."""
    if not (sets := skill_toolsets(agent)):
        raise InvalidInput(f"Agent {agent.name!r} has no skills. Add Skills('folder') to its tools.")
    if not isinstance(name, str) or name not in (skills := await sets[0].available(store, tenant)):
        hint = nearest(name, skills) if isinstance(name, str) else ""
        raise InvalidInput(f"Agent {agent.name!r} has no skill {name!r:.80}.{hint} `backstay skills list` shows them.")


def _note(skill: Skill, run: str) -> dict[str, str]:
    return {_NOTE_PREFIX + skill.name: json.dumps([run, skill.digest, skill.allowed_tools])}


def _loaded_by(notes: Notes, run: str) -> Iterator[tuple[str, str, list[str]]]:
    """Yield the name, digest and allowed tools of each skill that this run has loaded."""
    for key, note in notes.items():
        if key.startswith(_NOTE_PREFIX) and (found := json.loads(note))[0] == run:
            yield key.removeprefix(_NOTE_PREFIX), found[1], found[2]


def _is_manual(skill: Skill) -> bool:
    """Return whether only a person may start this skill."""
    return str(skill.fields.get("disable-model-invocation")).lower() in ("true", "yes")


def _description(skill: Skill) -> str:
    return " ".join(skill.description.split())[:MAX_DESCRIPTION]


def _files(skill: Skill) -> list[str]:
    return list(itertools.islice(discovery.files_of(skill), _MAX_LISTED)) if skill.path else []


def _shown(skill: Skill) -> str:
    """Return a skill as the model reads it."""
    parts = [_TITLE + skill.name, skill.body]
    if skill.allowed_tools:
        parts.append(f"For the rest of this run you may use only these tools: {', '.join(skill.allowed_tools)}.")
    if skill.path and (files := _files(skill)):
        parts.append(
            f"Its files, for read_skill_file: {', '.join(files)}. They are in {skill.path.parent}. "
            "Run a script only with your tool for commands; if that cannot see the folder, copy the script first."
        )
    return "\n\n".join(parts)
