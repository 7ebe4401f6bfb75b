"""The tools of one stretch of a run: the agent's own, and those that its toolsets give once they are opened."""

import asyncio
from collections.abc import Callable, Sequence

from backstay.core.agent import Agent
from backstay.core.endpoint import ToolSpec
from backstay.core.errors import DefinitionError
from backstay.core.tool import Tool, check_aliases
from backstay.core.toolset import Notes, OpenToolset, ToolsetContext


class Toolbox:
    """`unlisted` tools can be called, but something else offers them. `allows` says what this caller may be offered."""

    def __init__(
        self, agent: Agent, unlisted: Sequence[Tool], stretch: ToolsetContext, allows: Callable[[Tool], bool]
    ) -> None:
        self._agent, self._stretch, self._allows = agent, stretch, allows
        self._named = {**{each.name: each for each in unlisted}, **agent.tools_by_name}
        self._offered: tuple[Notes, tuple[ToolSpec, ...]] | None = None
        self._aliases = {alias: each for each in agent.tools for alias in each.aliases}
        self.reads = {name for each in self._named.values() if each.effect == "read" for name in each.all_names}
        self.kits: Sequence[OpenToolset] = ()
        self.is_open = not agent.toolsets

    async def open(self) -> None:
        opening = (each.open(self._stretch) for each in self._agent.toolsets)
        kits, named = list[OpenToolset](), dict(self._named)
        for kit in await asyncio.gather(*opening, return_exceptions=True):
            if isinstance(kit, BaseException):
                raise kit
            kits.append(kit)
            for each in kit.tools:
                if named.setdefault(each.name, each) is not each:
                    raise DefinitionError(f"Agent {self._agent.name!r} has two tools named {each.name!r}. Rename one.")
        check_aliases(named.values(), f"Agent {self._agent.name!r}")
        self._aliases = {alias: each for each in named.values() for alias in each.aliases}
        self.reads.update(name for each in named.values() if each.effect == "read" for name in each.all_names)
        self.kits, self._named, self.is_open = kits, named, True

    def get(self, name: str) -> Tool | None:
        return self._named.get(name) or self._aliases.get(name)

    def offered(self, notes: Notes) -> tuple[ToolSpec, ...]:
        """The same object for as long as the answer is the same."""
        if self._offered is None or (self.kits and self._offered[0] is not notes):
            shown = (*self._agent.tools, *(each for kit in self.kits for each in kit.tools if kit.shows(each, notes)))
            hidden = {name for kit in self.kits for name in kit.hidden}
            specs = tuple(each.spec for each in shown if each.name not in hidden and self._allows(each))
            self._offered = (notes, self._offered[1] if self._offered and self._offered[1] == specs else specs)
        return self._offered[1]

    def refusal(self, tool: Tool, arguments: str, notes: Notes) -> str | None:
        for kit in self.kits:
            if reason := kit.refusal(tool, arguments, notes):
                return reason
        return None
