"""Finds the request hooks and arguments hooks that bind a run: its own, and those of every agent above it."""

import weakref
from collections.abc import Iterable, Mapping, Sequence

from backstay.core.agent import Agent
from backstay.core.caller import RunInfo
from backstay.core.errors import InvalidInput
from backstay.core.hooks import INHERITED, Hook, Stop
from backstay.guard.hooks import HookRunner
from backstay.journal.hook_coverage import is_masked_from_outside
from backstay.journal.store import Connection
from backstay.loop.request_mask import RequestMask

# The agents with such hooks that this process has driven, by store and name. A run that a tool makes may be driven by
# another runtime than the tool's, which was never given the tool's agent.
_driven: weakref.WeakValueDictionary[tuple[str, str], Agent] = weakref.WeakValueDictionary()


def passed_down(agent: Agent) -> list[Hook]:
    """Return the hooks of an agent that also bind the runs below its own."""
    return [hook for hook in agent.hooks if hook.on in INHERITED]


def hooks_for(agent: Agent, above: Sequence[Agent]) -> Sequence[Hook]:
    """Return the hooks of a run. `above` starts with the outermost agent, whose hooks stand nearest to the provider."""
    outer = [hook for each in above if each is not agent for hook in each.hooks if hook.on in INHERITED]
    if not outer:
        return agent.hooks
    hooks = [
        *(hook for hook in outer if hook.on == "arguments" and hook not in agent.hooks),
        *agent.hooks,
        *(hook for each in reversed(above) for hook in each.hooks if hook.on == "request" and hook not in agent.hooks),
    ]
    return _distinct(hooks)


def request_hooks_of(agents: Iterable[Agent], known: Mapping[str, Agent]) -> list[Hook]:
    """Return the request hooks of these agents and of all that they reach, for a request that may quote their runs.

    `known` has the agents that a handoff may name.
    """
    members = (member for agent in agents for member in agent.with_subagents(known))
    return _distinct([hook for member in members for hook in member.hooks if hook.on == "request"])


def mask_for(run: RunInfo, hooks: Sequence[Hook]) -> RequestMask | None:
    """Return the mask of a run that has these hooks, or None if none is a request hook."""
    if not (own := [hook for hook in hooks if hook.on == "request"]):
        return None
    return RequestMask(HookRunner(run, own), allows_images=all(hook.allow_images for hook in own))


def note_driven(store: str, agent: Agent) -> None:
    """Let the runs that are made inside this agent's find its hooks."""
    for each in filter(None, (agent, agent.acts_for)):
        if passed_down(each):
            _driven[store, each.name] = each


def of_enclosing(store: str, name: str, known: Iterable[Agent]) -> list[Hook]:
    """Return the hooks that an enclosing agent passes down. If they are not in this process, return ones that stop."""
    members = (member for agent in known for member in agent.with_subagents() if member.name == name)
    if agent := _driven.get((store, name)) or next(members, None):
        return passed_down(agent)

    def missing_hooks(value: object) -> Stop:
        return Stop(
            f"This run was made inside a run of agent {name!r}, whose hooks must check it, and this runtime does not "
            "have that agent. Add it to agents=, then resume the run."
        )

    return [Hook(point, missing_hooks) for point in INHERITED]


def check_may_quote(db: Connection, agent: Agent, ids: Iterable[str]) -> None:
    """Raise InvalidInput if one of these runs was masked only by an enclosing run, whose hooks the agent lacks."""
    if any(hook.on == "request" for hook in agent.hooks):
        return
    for id in ids:
        if is_masked_from_outside(db, id):
            raise InvalidInput(
                f"Run {id} was masked by the request hooks of the run that made it. Give agent {agent.name!r} "
                "those hooks too, so that its text is masked when it is sent again."
            )


def _distinct(hooks: Sequence[Hook]) -> list[Hook]:
    """Return each hook once. A hook's function need not be hashable."""
    return [hook for index, hook in enumerate(hooks) if hook not in hooks[:index]]
