"""Toolsets that depend on the run. Any other toolset is just an iterable of tools."""

import abc
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from backstay.core.caller import RunInfo
from backstay.core.tool import Tool

Notes = Mapping[str, str]


@dataclass(frozen=True)
class ToolsetContext:
    """One stretch of a run: from when a process takes it on, until it ends or waits.

    `provide(key)` gives one of the run's resources. `keep(key, make)` gives a value that is made once for the runtime,
    and whose `close()` is awaited when that ends. `skill` is the one that the run was started with.
    """

    run: RunInfo
    provide: Callable[[Hashable], Awaitable[Any]]
    keep: Callable[[Hashable, Callable[[], Any]], Any]
    skill: str | None = None


class OpenToolset:
    """What a toolset gives one stretch. `instructions` and `notes` count only at the run's start, and are journalled.

    A thread's notes are what tools have left in `ToolContext._notes`, so they outlive a crash.
    """

    tools: Sequence[Tool] = ()
    hidden: Sequence[str] = ()  # fixed tools that are of no use in this stretch
    instructions: str = ""
    notes: Notes = MappingProxyType({})

    def shows(self, tool: Tool, notes: Notes) -> bool:
        """Whether the model is sent one of this kit's `tools`. It may call one that it is not sent."""
        return True

    def refusal(self, tool: Tool, arguments: str, notes: Notes) -> str | None:
        """Why a call of any of the agent's tools is denied, if it is."""
        return None


class Toolset(abc.ABC):
    """Iterating gives the tools that every run has. The results of those named in `kept_results` outlive compaction."""

    kept_results: Sequence[str] = ()

    def __iter__(self) -> Iterator[Tool]:
        return iter(())

    @abc.abstractmethod
    async def open(self, stretch: ToolsetContext) -> OpenToolset:
        """If it raises, the run fails, and can be resumed."""
