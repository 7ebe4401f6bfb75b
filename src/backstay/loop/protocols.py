"""How features reach the loop, and everything that driving one run takes."""

from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import msgspec

from backstay.core.agent import Agent
from backstay.core.caller import RunInfo, ToolContext
from backstay.core.endpoint import Endpoint, Reply, Request, Tokens
from backstay.core.errors import ModelError
from backstay.core.hooks import Point, Ruling
from backstay.core.messages import Content
from backstay.core.signature import Function
from backstay.core.tool import Happened, Tool
from backstay.journal import entries as e
from backstay.journal.ledger import Cap
from backstay.journal.store import Connection
from backstay.loop.draft import CapExceeded
from backstay.loop.feed import Feed, Preview
from backstay.loop.invocation import Invocation
from backstay.loop.resources import Resources
from backstay.loop.state import CallState, RunState, State
from backstay.loop.toolbox import Toolbox

Bodies: TypeAlias = Sequence[e.EntryBody]


class StepPlan(msgspec.Struct, frozen=True):
    """Entries to commit, within `caps`. Only once they are on disk does `effect` start, under the name `key`.

    A move with no entries has only waited for something, and the step is decided again.
    """

    bodies: Bodies = ()
    caps: Sequence[Cap] = ()
    key: str = ""
    effect: Callable[[Preview], Coroutine[Any, Any, Bodies]] | None = None
    request: Request | None = None  # what the effect sends, if it is an attempt


class Allowed(msgspec.Struct, frozen=True):
    """`key` is set if the call must carry an earlier call's idempotency key. A `stand_in` runs in the tool's place.

    `gated` means that it may run only because a person approved or granted it.
    """

    key: str | None = None
    repeats: tuple[str, ...] = ()
    stand_in: Tool | None = None
    gated: bool = False


class Denied(msgspec.Struct, frozen=True):
    reason: str


class Gate(Protocol):
    """The check before a call."""

    def offers(self, tool: Tool) -> bool: ...

    def is_quick(self, tool: Tool) -> bool:
        """Whether checking a call of it runs none of the user's code."""

    async def check(self, state: State, call: CallState, tool: Tool) -> Allowed | Denied | e.ApprovalRequested: ...

    async def refusal(self, tool: Tool, arguments: str) -> str | None:
        """Why a read that nobody can be asked about may not be made, if it may not."""

    async def recheck_approver(self, call: CallState, tool: Tool) -> e.ApprovalRequested | None:
        """The same question again, if the person who decided it was not allowed to."""

    async def ask(self, kind: e.ApprovalKind, call: CallState, tool: Tool, note: str = "") -> e.ApprovalRequested: ...


class Permit(msgspec.Struct, frozen=True):
    caps: Sequence[Cap]
    hold: Tokens | None = None
    clamp: str = ""


class Meter(Protocol):
    """Budgets. A permit is only a proposal: the commit checks its caps. A `StepPlan` stops the run, or has waited."""

    async def attempt(
        self, state: State | None, run: RunState, endpoint: Endpoint, request: Request
    ) -> Permit | StepPlan:
        """`state` is None for an errand, of which no part has been counted before."""

    async def call(self, run: RunState, *, count: int, usd: float) -> Permit | StepPlan: ...

    @property
    def is_blocked(self) -> bool:
        """Whether it is about to wait for others' holds."""

    def refused(self, run: RunState, refusal: CapExceeded) -> None: ...

    def audit(self, permit: Permit, tokens: Tokens | None) -> Bodies:
        """What follows from an attempt having used this much."""


class Guardrails(Protocol):
    """Guardrails. Returns the ruling on a value, with the entries that record it and halt the run if need be."""

    def covers(self, point: Point) -> bool: ...

    async def __call__(self, point: Point, value: Any, call: CallState | None = None) -> tuple[Ruling, Bodies]: ...


class AuxiliaryRequest(msgspec.Struct, frozen=True):
    """A metered model call that is no part of the conversation. `then` gives the entries for how it went."""

    purpose: str
    endpoint: Endpoint
    request: Request
    then: Callable[[Reply | ModelError], Bodies]


class PromptTooLong(msgspec.Struct, frozen=True):
    """The prompt cannot be made to fit this model. The next of the chain is tried, or the run fails with this."""

    message: str


class PromptShaper(Protocol):
    """Shapes the prompt. `tools` are its own: it offers them in the requests that need them."""

    @property
    def tools(self) -> Sequence[Tool]: ...

    async def shape(
        self, state: State, run: RunState, endpoint: Endpoint, request: Request
    ) -> Request | AuxiliaryRequest | StepPlan | PromptTooLong:
        """The request to send, or what must come first, after which it is asked again.

        The given messages are `state.messages`, then `state.unsent`. Those that are new since the last request must
        stay the last ones, one for one. A draft may be dropped, so whatever must be remembered goes in an entry.
        """


class Instructions(msgspec.Struct, frozen=True):
    """`templates` names those that the text was rendered from, with their versions."""

    text: str
    templates: tuple[str, ...] = ()


class ContextSource(Protocol):
    """What to put beside a message from the caller. `first`: it is the run's prompt.

    A source that has run hooks also returns the entries for their rulings.
    """

    async def __call__(self, text: str, *, first: bool) -> Sequence[Content | e.HookRan | e.Halted]: ...


@dataclass(frozen=True)
class WrappedCall:
    """One call, as a wrapper sees it. `provided` holds the tool's resources.

    `save` puts an entry on disk now. What is added to `attached` is committed with the call's result.
    """

    run: RunInfo
    tool: Tool
    arguments: dict[str, Any]
    context: ToolContext
    provided: Mapping[str, Any]
    save: Callable[[e.ChangesRecorded], Awaitable[None]]
    attached: list[e.ChangesRecorded]


@dataclass(frozen=True)
class RecoveryResult:
    """Whether a call that a crash cut off took effect, as a reconcile function would say. The model reads `note`."""

    happened: Happened | bool | None = None
    note: str = ""


class CallWrapper(Protocol):
    """What surrounds a call, between its intent and its result."""

    def covers(self, tool: Tool) -> bool: ...

    def around(self, scene: WrappedCall) -> AbstractAsyncContextManager[object]:
        """If entering fails, the call never starts. It is left normally however the call ends, and must not raise."""

    async def recover(self, scene: WrappedCall, memo: Any) -> RecoveryResult:
        """After a crash. `memo` is the last one that `around` saved, or None if it saved none."""

    async def begin(self, run: RunInfo, tools: Sequence[Tool], provide: Callable[[Hashable], Awaitable[Any]]) -> Any:
        """A JSON memo to keep with the start of a run, or None."""


class SubagentRunner(Protocol):
    """Subagents. Each method returns the entries for the parent's call, or none if it was cut off."""

    async def delegate(self, started: e.CallIntent, agent: Agent, prompt: str, state: State) -> Bodies: ...

    async def recall(self, started: e.CallIntent) -> Bodies: ...

    async def is_unread_above(self, run: str) -> bool:
        """Return whether a run above this one, as its parent or by enclosing it, has an unread message."""


class PendingWrites(Protocol):
    """The writes of a thread, and of its subagents, that could not be stopped and are still running."""

    def __bool__(self) -> bool: ...

    def watch(self, invocation: Invocation) -> None:
        """A write has begun. While it runs, this process must not look dead."""

    def add(self, invocation: Invocation, run: RunInfo, outcome: Callable[[], Awaitable[Bodies]]) -> None:
        """`outcome` is awaited, and journalled, when the function ends."""

    async def wait(self) -> None: ...


class RunObserver(Protocol):
    """Sees one stretch of a run go by. It must not raise."""

    def stretch(self, run: RunState) -> AbstractContextManager[object]: ...

    def planned(self, run: RunState, move: StepPlan) -> StepPlan:
        """The same move, perhaps with its effect wrapped. It may yet be dropped."""

    def committed(self, entries: Sequence[e.Entry]) -> None: ...


@dataclass(frozen=True)
class RunSetup:
    """`unusable` is set if the stored run cannot go on under today's definition of its agent."""

    run: RunInfo
    agent: Agent
    endpoints: tuple[Endpoint, ...]
    unusable: e.Halted | None
    seconds: float | None
    notify: tuple[e.Notify, ...]
    feed: Feed
    resources: Resources
    gate: Gate
    meter: Meter
    hooks: Guardrails
    tools: Toolbox
    instructions: Callable[[], Awaitable[Instructions]]
    sources: Sequence[ContextSource]
    shaper: PromptShaper
    # Called within the commit that ends the run.
    end_hooks: Sequence[Callable[[Connection, RunState], None]]
    wrapper: CallWrapper
    subagents: SubagentRunner
    detached_writes: PendingWrites
    observer: RunObserver | None


def context_for(run: RunInfo, call: CallState, **private: Any) -> ToolContext:
    key = call.started.key if call.started else ""
    return ToolContext(
        run.id,
        run.thread,
        run.caller,
        run.context,
        call.call.id,
        key,
        approved_digest=call.digest,
        first_started_at=call.since,
        **private,
    )


async def companion(function: Function, tool: Tool, call: CallState, run: RunInfo, resources: Resources) -> Any:
    """Ask one of a tool's other functions about a call. It gets arguments of its own, which it may change."""
    return await resources.call(function, tool.parameters.parse(call.arguments, call.pinned), context_for(run, call))
