"""Finds the agent that has a run now, among those that the run's entry agent can hand it to."""

import copy
from collections.abc import Mapping

import msgspec

from backstay.core.agent import Agent
from backstay.core.errors import DefinitionError
from backstay.core.handoffs import transfer_tool
from backstay.core.hooks import Point, points_of
from backstay.core.names import nearest
from backstay.engine.placement import RunPlacement
from backstay.journal import entries as e
from backstay.loop.state import RunState, State
from backstay.loop.withheld_replies import mark_after_handoff

_OUTGOING = ("output", "request")


def check(entry: Agent, known: Mapping[str, Agent]) -> None:
    """Raise `DefinitionError` unless every handoff that can be reached from this agent has a target that fits."""
    team = entry.team(known)
    for member in team.values():
        for target in member.handoffs:
            if isinstance(target, str) and target not in team:
                raise DefinitionError(
                    f"Agent {member.name!r} hands off to {target!r}, and there is no such agent."
                    f"{nearest(target, [*team, *known])} Give it to the runtime, in agents=."
                )
        entry.check_takes_over(member)


def screened_points(entry: Agent, known: Mapping[str, Agent]) -> tuple[Point, ...]:
    """Return the points at which any agent that may get the run has hooks.

    They hold from the run's start, so that what its caller is shown of an entry never changes afterwards.
    """
    return points_of(hook for member in entry.team(known).values() for hook in member.hooks)


def with_active_agent(place: RunPlacement, state: State, run: RunState, known: Mapping[str, Agent]) -> RunPlacement:
    """Return the placement with the agent that has the run now, in place of its entry agent."""
    entry = place.agent
    if entry is None or not (entry.handoffs or run.agent):
        return place
    team = entry.team(known)
    name = run.agent or _first_agent(entry, state, run, team)
    if name not in team:
        message = (
            f"The run was handed to agent {name!r}, which agent {entry.name!r} no longer reaches. "
            "Put it back in handoffs=, then resume the run."
        )
        return msgspec.structs.replace(place, unusable=e.Halted("failed", "definition", message))
    member = team[name]
    has_own_output_hooks = any(hook.on == "output" and hook not in entry.hooks for hook in member.hooks)
    started = e.Started(
        screened=screened_points(entry, known),
        agent="" if member is entry else name,
        screened_by=mark_after_handoff(run.submitted.agent, name) if has_own_output_hooks else "",
    )
    return msgspec.structs.replace(place, agent=_acting_for(entry, member, team), started=started)


def _first_agent(entry: Agent, state: State, run: RunState, team: Mapping[str, Agent]) -> str:
    """Return who has a run that has made no handoff. One that has yet to start goes to whoever keeps the thread."""
    kept = state.handover
    if kept and kept.entry == entry.name and kept.agent in team and run.instructions is None:
        return entry.name if run.submitted.restart else kept.agent
    return entry.name


def _acting_for(entry: Agent, member: Agent, team: Mapping[str, Agent]) -> Agent:
    """Return a copy of the member with what carries over from the entry agent."""
    active = copy.copy(member)
    active.acts_for = None if member is entry else entry
    active.budget = entry.budget
    active.scorer = entry.scorer
    # The entry agent's hooks are outermost: they see first what comes in, and last what goes out.
    active.hooks = (
        *(hook for hook in entry.hooks if hook.on not in _OUTGOING),
        *(hook for hook in member.hooks if hook not in entry.hooks),
        *(hook for hook in entry.hooks if hook.on in _OUTGOING),
    )
    # Only now is the description known of a target that was given by name.
    active.tools = tuple(
        transfer_tool(tool.handoff, team[tool.handoff].description) if tool.handoff in team else tool
        for tool in member.tools
    )
    active.tools_by_name = {tool.name: tool for tool in active.tools}
    return active
