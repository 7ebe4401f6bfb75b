"""Copies of an agent that differ in one thing, to be compared with it."""

import copy
from collections.abc import Callable
from typing import Any

from backstay.core.agent import Agent
from backstay.core.tool import Tool
from backstay.skills import Skills
from backstay.skills.toolset import skill_toolsets


def variant(agent: Agent, **changes: Any) -> Agent:
    """Return a copy of an agent with other arguments, such as `model=`, `instructions=` or `tools=`."""
    return agent.replace(**changes)


def with_skills(agent: Agent, change: Callable[[Skills], Skills], otherwise: Any = ()) -> Agent:
    """Return a copy of an agent in which `change` is applied to each `Skills`, including its subagents'.

    An agent that has no `Skills` is given `otherwise`.
    """

    def changed(item: Any) -> Any:
        if isinstance(item, Skills):
            return change(item)
        if isinstance(item, Tool) and item.subagent:
            item = copy.copy(item)
            item.subagent = with_skills(item.subagent, change)
        return item

    return variant(agent, tools=[*map(changed, _given_tools(agent)), () if skill_toolsets(agent) else otherwise])


def add_skills(agent: Agent, added: Skills) -> Agent:
    """Return a copy of an agent that has these skills too, in place of any of the same name."""

    def combined(own: Skills) -> Skills:
        for skill in added.list():
            own = own.with_skill(skill.name, skill)
        return own

    return with_skills(agent, combined, otherwise=added)


def _given_tools(agent: Agent) -> list[Any]:
    """Return an agent's tools as they were given and in that order, with each toolset in place of its tools."""
    owners = {each.name: toolset for toolset in agent.toolsets for each in toolset}
    memory_tools = {each.name for each in agent.memory or ()}
    items = [*(owners.get(each.name, each) for each in agent.tools if each.name not in memory_tools), *agent.toolsets]
    return list({id(each): each for each in items}.values())
