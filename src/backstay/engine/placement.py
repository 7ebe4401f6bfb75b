"""What the dispatcher is told about a run beyond its journal: its agent, its place in a tree, and any overrides."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import msgspec

from backstay.core.agent import Agent
from backstay.core.budget import SpendLimit
from backstay.core.caller import Caller
from backstay.core.model import Models
from backstay.journal.entries import Halted, Started
from backstay.journal.runs import RunRecord
from backstay.journal.terms import NO_TERMS, OuterBudget, Terms
from backstay.loop.protocols import RunSetup
from backstay.loop.resources import Providers
from backstay.loop.state import State


class RunOverrides(msgspec.Struct, frozen=True):
    """What differs for an internal run that must not have real effects. Its subagents inherit it.

    Args:
        agent: The name that the run's agent goes by, in place of the one that is stored.
        caller: Who the run acts for, in place of the one that is stored.
        limits: Spend limits that apply as well as the runtime's.
        providers: Providers that take the place of the runtime's.
        adapt: Changes the loop's setup last of all.
    """

    agent: str
    caller: Caller
    limits: Sequence[SpendLimit]
    providers: Providers
    adapt: Callable[[RunSetup], RunSetup]


class RunPlacement(msgspec.Struct, frozen=True):
    """A run's agent, and its place in a tree. `agent` is None for a run that only has to be wound down.

    `above` and `budgets` are those of the runs above it, the enclosing ones included.
    """

    agent: Agent | None
    root_thread: str
    above: tuple[Agent, ...] = ()
    budgets: tuple[OuterBudget, ...] = ()
    model: Models | None = None
    overrides: RunOverrides | None = None
    # Those of the run at the top, which bind its subagents.
    terms: Terms = NO_TERMS
    # These are found out just before the run is driven: what its `Started` entries say, and why it must fail instead.
    started: Started = msgspec.field(default_factory=Started)
    unusable: Halted | None = None


class Launcher(Protocol):
    """The part of the dispatcher that starts subagents, and ends the runs that another has halted."""

    def launch(self, thread: str, run: str, place: RunPlacement | None = None) -> asyncio.Task[State | None]: ...

    def wind_down(self, halted: Iterable[RunRecord]) -> None: ...
