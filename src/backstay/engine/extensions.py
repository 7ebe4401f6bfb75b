"""The places where features plug into an engine. The engine calls what it finds here, and knows no feature by name."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

import msgspec

from backstay.core.agent import Agent
from backstay.core.caller import Caller
from backstay.core.model import Models
from backstay.core.tool import Tool
from backstay.journal import entries as e
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.loop.protocols import RunSetup
from backstay.loop.state import RunState, State

T = TypeVar("T")
# It returns quickly, gives anything long to `engine.tasks.spawn`, and may raise `StoreError`.
Scan: TypeAlias = Callable[[], Awaitable[None]]


class StoredAgents(Protocol):
    """The source of the agents that are defined in the store, and not in code."""

    @property
    def models(self) -> Mapping[str, Models]:
        """The models that they may use, by the names of their profiles."""

    def fixed_tools(self) -> list[Tool]:
        """Return the tools that they may use, as far as those are known before a run."""

    def with_memory(self, db: Connection, tenant: str) -> list[Agent]:
        """Return the tenant's current agents that may have a memory, themselves or through a subagent."""

    def find_agent(self, key: str, db: Connection | None) -> Agent | None:
        """Return the agent of this version, or None if it cannot be had here."""


class ErasedCaller(msgspec.Struct, frozen=True):
    """The person who is being erased, and the `alias` to put where their id cannot simply go.

    A hook may add to `threads` the ids of threads to delete beside the person's own.
    """

    caller: Caller
    alias: str
    threads: list[str]

    @property
    def tenant(self) -> str:
        """The person's tenant as it is stored."""
        return self.caller.tenant or ""


class Extensions(msgspec.Struct):
    """What the features of one engine have registered."""

    # Providers for `Use[T]` that the host need not give.
    resources: dict[Any, Callable[..., Any]] = msgspec.field(default_factory=dict)
    # Each raises `DefinitionError` for an agent that the feature cannot serve.
    agent_checks: list[Callable[[Agent], None]] = msgspec.field(default_factory=list)
    # Each sees a request for a run before it is stored. It may refuse it by raising, or return a changed one.
    submit_hooks: list[Callable[[Agent, e.Submitted], Awaitable[e.Submitted]]] = msgspec.field(default_factory=list)
    # Each is given the loop's setup whenever a run is driven, and returns it with the feature's parts added.
    setup_hooks: list[Callable[[RunSetup], RunSetup]] = msgspec.field(default_factory=list)
    # Each sees a claimed run before it is driven, and may say why its agent's code cannot go on with it. The run is
    # then left as it is, for a process that has other code.
    code_checks: list[Callable[[State, RunState, Agent], Awaitable[str | None]]] = msgspec.field(default_factory=list)
    # Called at every heartbeat.
    scans: list[Scan] = msgspec.field(default_factory=list)
    # Called when timed work may be due, in a runtime that adopts runs. Several may be called at once.
    timers: list[Scan] = msgspec.field(default_factory=list)
    # Each drives a thread's queued job to its end. The key is the job's id up to its first underscore.
    job_handlers: dict[str, Callable[[State], Awaitable[None]]] = msgspec.field(default_factory=dict)
    # Each is given the ids of a thread's runs, within the write that deletes the thread.
    delete_hooks: list[Callable[[Connection, Sequence[str]], None]] = msgspec.field(default_factory=list)
    # Each is given the ids of threads once they have been deleted, to free what is kept outside the store.
    cleanup_hooks: list[Callable[[Sequence[str]], Awaitable[None]]] = msgspec.field(default_factory=list)
    # Each erases what its feature keeps of a person, and returns how many things of each kind that was. It is called
    # in the first and in the last write of an erasure, and a dry run rolls it back, so it changes only the store.
    erase_hooks: list[Callable[[Connection, ErasedCaller], Mapping[str, int]]] = msgspec.field(default_factory=list)
    # Each says whether its feature still needs a thread that would otherwise expire.
    keep_checks: list[Callable[[Connection, ThreadRecord], bool]] = msgspec.field(default_factory=list)
    stored_agents: StoredAgents | None = None
    _components: dict[type, Any] = msgspec.field(default_factory=dict)
    _closeable: dict[Hashable, Any] = msgspec.field(default_factory=dict)

    def add(self, component: object) -> None:
        """Share an object with the feature's own service, and with the features above it."""
        self._components[type(component)] = component

    def get(self, kind: type[T]) -> T:
        """Return the object of this class that a feature has added."""
        component: T = self._components[kind]
        return component

    def keep(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return a value that is made on first use. Its `close()` is awaited when the engine closes."""
        if key not in self._closeable:
            self._closeable[key] = make()
        value: T = self._closeable[key]
        return value

    async def close(self) -> None:
        """Close the values that `keep` has made, ignoring their errors."""
        await asyncio.gather(*(each.close() for each in self._closeable.values()), return_exceptions=True)


def with_end_hook(setup: RunSetup, hook: Callable[[Connection, RunState], None]) -> RunSetup:
    """Return the setup with one more function to call within the commit that ends the run."""
    return msgspec.structs.replace(setup, end_hooks=(*setup.end_hooks, hook))
