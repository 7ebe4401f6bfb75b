"""The tools of a run while it is driven: the agent's own, and those that its toolsets give once they are opened."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from backstay.core.agent import Agent
from backstay.core.endpoint import ToolSpec
from backstay.core.errors import DefinitionError
from backstay.core.tool import Tool, check_aliases
from backstay.core.toolset import Notes, OpenToolset, ToolsetContext


class Toolbox:
    """Finds a run's tools by name, and says which of them the model is offered.

    The `unlisted` tools can be called, but something else offers them. `allows` says whether this caller may be offered
    a tool.
    """

    def __init__(
        self, agent: Agent, unlisted: Sequence[Tool], context: ToolsetContext, allows: Callable[[Tool], bool]
    ) -> None:
        self._agent = agent
        self._context = context
        self._allows = allows
        self._named = {**{each.name: each for each in unlisted}, **agent.tools_by_name}
        self._offered: tuple[Notes, tuple[ToolSpec, ...]] | None = None
        self._aliases = {alias: each for each in agent.tools for alias in each.aliases}
        self.handoffs = {each.name for each in agent.tools if each.handoff}
        self.reads = _overlapping_reads(self._named.values())
        self.toolsets: Sequence[OpenToolset] = ()
        self.is_open = not agent.toolsets

    async def open(self) -> None:
        """Open the agent's toolsets, and add their tools. Raise `DefinitionError` if two tools have one name."""
        opening = (each.open(self._context) for each in self._agent.toolsets)
        toolsets: list[OpenToolset] = []
        named = dict(self._named)
        for toolset in await asyncio.gather(*opening, return_exceptions=True):
            if isinstance(toolset, BaseException):
                raise toolset
            toolsets.append(toolset)
            for each in toolset.tools:
                if named.setdefault(each.name, each) is not each:
                    raise DefinitionError(f"Agent {self._agent.name!r} has two tools named {each.name!r}. Rename one.")
        check_aliases(named.values(), f"Agent {self._agent.name!r}")
        self._aliases = {alias: each for each in named.values() for alias in each.aliases}
        self.reads.update(_overlapping_reads(named.values()))
        self.toolsets = toolsets
        self._named = named
        self.is_open = True

    def get(self, name: str) -> Tool | None:
        """Return the tool with this name or alias, or None if there is none."""
        return self._named.get(name) or self._aliases.get(name)

    def offered(self, notes: Notes) -> tuple[ToolSpec, ...]:
        """Return the tools to offer the model. It is the same object for as long as they stay the same."""
        if self._offered is None or (self.toolsets and self._offered[0] is not notes):
            shown = (
                *self._agent.tools,
                *(each for toolset in self.toolsets for each in toolset.tools if toolset.shows(each, notes)),
            )
            hidden = {name for toolset in self.toolsets for name in toolset.hidden(notes)}
            specs = tuple(each.spec for each in shown if each.name not in hidden and self._allows(each))
            if self._offered and self._offered[1] == specs:
                specs = self._offered[1]
            self._offered = (notes, specs)
        return self._offered[1]

    def refusal(self, tool: Tool, arguments: str, notes: Notes) -> str | None:
        """Return a toolset's reason to refuse this call, or None if none has one."""
        for toolset in self.toolsets:
            if reason := toolset.refusal(tool, arguments, notes):
                return reason
        return None


def _overlapping_reads(tools: Iterable[Tool]) -> set[str]:
    return {name for each in tools if each.effect == "read" and each.overlaps for name in each.all_names}
