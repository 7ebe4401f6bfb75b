"""Copies of an agent that differ in one thing, to be compared with it."""

import copy
import functools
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
    """Return a copy of an agent in which `change` is applied to each `Skills`, including those of the agents below.

    An agent that has no `Skills` is given `otherwise`.
    """

    def changed(item: Any) -> Any:
        if isinstance(item, Skills):
            return change(item)
        if isinstance(item, Tool) and item.subagent:
            item = copy.copy(item)
            item.subagent = with_skills(item.subagent, change)
        return item

    @functools.cache  # An agent that two handoffs reach must stay one agent.
    def copied(member: Agent) -> Agent:
        added = otherwise if member is agent and not skill_toolsets(agent) else ()
        handoffs = [each if isinstance(each, str) else copied(each) for each in member.handoffs]
        tools = [*map(changed, _given_tools(member)), added]
        return variant(member, tools=tools, handoffs=handoffs) if handoffs else variant(member, tools=tools)

    return copied(agent)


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
    own = (each for each in agent.tools if each.name not in memory_tools and not each.handoff)
    items = [*(owners.get(each.name, each) for each in own), *agent.toolsets]
    return list({id(each): each for each in items}.values())
