"""Defines toolsets whose tools depend on the run. Any other toolset is simply an iterable of tools."""

import abc
from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import msgspec

from backstay.core.caller import RunInfo
from backstay.core.endpoint import ToolSpec
from backstay.core.tool import Tool

Notes = Mapping[str, str]


class ToolsetContext(msgspec.Struct, frozen=True):
    """What a toolset is opened with. It is valid from when a process takes the run on until the run ends or waits.

    `provide(key)` returns one of the run's resources. `keep(key, make)` returns a value that is made once for the
    runtime, and whose `close()` is awaited when the runtime closes. `skill` is the skill that the run was started
    with, and `client_tools` are those that its caller has offered.
    """

    run: RunInfo
    provide: Callable[[Hashable], Awaitable[Any]]
    keep: Callable[[Hashable, Callable[[], Any]], Any]
    skill: str | None = None
    client_tools: Sequence[ToolSpec] = ()


class OpenToolset:
    """What a toolset gives a run, until the run ends or waits.

    `instructions` and `notes` are used only at the run's start, and are written to the journal. The methods are passed
    the thread's notes, which tools write through `ToolContext.thread_notes` and which survive a crash.
    """

    tools: Sequence[Tool] = ()
    instructions: str = ""
    notes: Notes = MappingProxyType({})

    async def start(self, prompt: str, notes: Notes) -> None:
        """Fit `instructions` and `notes` to the run's prompt. It is called just before they are used."""

    def hidden(self, notes: Notes) -> Sequence[str]:
        """Return the names of the fixed tools that are of no use in this run."""
        return ()

    def shows(self, tool: Tool, notes: Notes) -> bool:
        """Return whether the model is sent one of this toolset's `tools`. It may call one that it is not sent."""
        return True

    def refusal(self, tool: Tool, arguments: str, notes: Notes) -> str | None:
        """Return why a call of any of the agent's tools is denied, or None if this toolset allows it."""
        return None


class Toolset(abc.ABC):
    """A source of tools that is opened for each run. Iterating over it yields the tools that every run has.

    Compaction keeps the results of the tools that `kept_results` names.
    """

    kept_results: Sequence[str] = ()

    def __iter__(self) -> Iterator[Tool]:
        return iter(())

    @abc.abstractmethod
    async def open(self, context: ToolsetContext, /) -> OpenToolset:
        """Return the tools for one run. If this raises, the run fails and can be resumed."""
