"""The protocols through which features reach the loop, and `RunSetup`, which holds them for one run."""

import copy
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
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
from backstay.loop.draft import CapExceeded, Draft
from backstay.loop.feed import Feed, Preview
from backstay.loop.invocation import Invocation
from backstay.loop.request_mask import RequestMask
from backstay.loop.resources import Resources
from backstay.loop.run_context import RunContext
from backstay.loop.state import CallState, RunState, State
from backstay.loop.toolbox import Toolbox

Bodies: TypeAlias = Sequence[e.EntryBody]


class StepPlan(msgspec.Struct, frozen=True):
    """The entries to commit for a step, within `caps`. Once they are on disk, `effect` starts under `key`.

    A plan with no entries has only waited for something, and the step is decided again.
    """

    bodies: Bodies = ()
    caps: Sequence[Cap] = ()
    key: str = ""
    effect: Callable[[Preview], Coroutine[Any, Any, Bodies]] | None = None
    request: Request | None = None  # What the effect sends, if it is a request to the model.


class Allowed(msgspec.Struct, frozen=True):
    """The call may start.

    `key` is set if it must carry an earlier call's idempotency key, and `repeats` holds the keys of the interrupted
    calls that it does again. A `stand_in` runs in the tool's place. `gated` means that it may run only because a person
    approved or granted it.
    """

    key: str | None = None
    repeats: tuple[str, ...] = ()
    stand_in: Tool | None = None
    gated: bool = False


class Denied(msgspec.Struct, frozen=True):
    """The call may not start. The model is told the reason."""

    reason: str


class Gate(Protocol):
    """Checks each call before it starts."""

    def offers(self, tool: Tool) -> bool:
        """Return whether the model may be offered this tool."""

    def is_quick(self, tool: Tool) -> bool:
        """Return whether checking a call of this tool runs none of the user's code."""

    async def check(self, state: State, call: CallState, tool: Tool) -> Allowed | Denied | e.ApprovalRequested:
        """Allow the call, deny it, or return the request that a person must decide first."""

    async def refusal(self, tool: Tool, arguments: str) -> str | None:
        """Return why a read that nobody can be asked about may not be made, or None if it may."""

    async def recheck_approver(self, call: CallState, tool: Tool) -> e.ApprovalRequested | None:
        """Return a new approval request if the approver was not authorized, and otherwise None."""

    async def ask(self, kind: e.ApprovalKind, call: CallState, tool: Tool, note: str = "") -> e.ApprovalRequested:
        """Return a request of this kind about the call, with `note` above its preview."""


class Permit(msgspec.Struct, frozen=True):
    """Leave to spend, within `caps`. `hold` is what to reserve, and `clamp` names the limit that lowered the output."""

    caps: Sequence[Cap]
    hold: Tokens | None = None
    clamp: str = ""


class Meter(Protocol):
    """Keeps a run within its budgets.

    A `Permit` is only a proposal, because the commit checks its caps. A `StepPlan` in its place either stops the run,
    or is empty because the meter has waited.
    """

    async def attempt(
        self, state: State | None, run: RunState, endpoint: Endpoint, request: Request
    ) -> Permit | StepPlan:
        """Permit a request to the model. `state` is None for an auxiliary one, of which nothing was counted before."""

    async def call(self, run: RunState, *, count: int, usd: float) -> Permit | StepPlan:
        """Permit `count` more tool calls, which cost `usd`."""

    @property
    def is_blocked(self) -> bool:
        """Whether the next permit must wait for other runs' holds."""

    def refused(self, run: RunState, refusal: CapExceeded) -> None:
        """Take note that the store refused a commit for exceeding a cap."""

    def audit(self, permit: Permit, tokens: Tokens | None) -> Bodies:
        """Return the entries that follow from a request having used this much."""


class Guardrails(Protocol):
    """Runs an agent's hooks."""

    def covers(self, point: Point) -> bool:
        """Return whether the agent has hooks at this point."""

    async def __call__(self, point: Point, value: Any, call: CallState | None = None) -> tuple[Ruling, Bodies]:
        """Return the ruling on a value, with the entries that record it and that halt the run if need be."""


class AuxiliaryRequest(msgspec.Struct, frozen=True):
    """A metered model call that is no part of the conversation. `then` gives the entries for how it went."""

    purpose: str
    endpoint: Endpoint
    request: Request
    then: Callable[[Reply | ModelError], Bodies]
    # How often this work has already failed, which sets the delay before a retry.
    earlier_failures: int = 0


class PromptTooLong(msgspec.Struct, frozen=True):
    """The prompt cannot be made to fit this model. The next of the chain is tried, or the run fails with this."""

    message: str


class PromptShaper(Protocol):
    """Shapes the prompt. `tools` are its own: it offers them in the requests that need them."""

    @property
    def tools(self) -> Sequence[Tool]: ...

    def may_shrink(self, run: RunState) -> bool:
        """Return whether to try the same model again, now that it has found a prompt too long."""

    async def shape(
        self, state: State, run: RunState, endpoint: Endpoint, request: Request
    ) -> Request | AuxiliaryRequest | StepPlan | PromptTooLong:
        """Return the request to send, or else what must come first, after which this is called again.

        The given messages are `state.messages`, then `state.unsent`. Those that are new since the last request must
        stay the last ones, one for one. A draft may be dropped, so whatever must be remembered goes in an entry.
        """


class Instructions(msgspec.Struct, frozen=True):
    """A run's instructions. `templates` names those that the text was rendered from, with their versions."""

    text: str
    templates: tuple[str, ...] = ()


class ContextSource(Protocol):
    """Gives what to put beside a message from the caller. `first` is true for the run's prompt.

    A source that has run hooks also returns the entries for their rulings.
    """

    async def __call__(self, text: str, *, first: bool) -> Sequence[Content | e.HookRan | e.Halted]: ...


class WrappedCall(msgspec.Struct, frozen=True):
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


class RecoveryResult(msgspec.Struct, frozen=True):
    """Whether a call that was cut off took effect, as a reconcile function would say. The model reads `note`."""

    happened: Happened | bool | None = None
    note: str = ""
    # What the reconcile function has made of its copy of the run's context, as entries.
    changes: Bodies = ()


class CallWrapper(Protocol):
    """Surrounds a call, between its intent and its result."""

    def covers(self, tool: Tool) -> bool:
        """Return whether calls of this tool are to be wrapped."""

    def around(self, call: WrappedCall) -> AbstractAsyncContextManager[object]:
        """Return the context in which the call runs.

        If entering it fails, the call never starts. It is left normally however the call ends, and leaving must not
        raise.
        """

    async def recover(self, call: WrappedCall, memo: Any) -> RecoveryResult:
        """Find out what a call did before a crash. `memo` is the last one that `around` saved, or None."""

    async def begin(self, run: RunInfo, tools: Sequence[Tool], provide: Callable[[Hashable], Awaitable[Any]]) -> Any:
        """Return a JSON memo to keep with the start of a run, or None."""


class SubagentRunner(Protocol):
    """Runs subagents. The entries that it returns are for the parent's call, and there are none if it was cut off."""

    async def delegate(self, intent: e.CallIntent, agent: Agent, prompt: str, state: State) -> Bodies:
        """Start the subagent's run or go on with it, until it ends or waits."""

    async def recall(self, intent: e.CallIntent, *, resumable: bool = False) -> Bodies:
        """Cancel the subagent's run, or if it is to be `resumable` with its parent, stop it."""

    async def is_unread_above(self, run: str) -> bool:
        """Return whether a run above this one, as its parent or by enclosing it, has an unread message."""


class OtherRuns(Protocol):
    """The other runs of a run's thread, which it overtakes or which overtake it."""

    async def is_overtaken_above(self) -> bool:
        """Return whether this is a subagent, and a run waits to overtake the one at the top of its tree."""

    async def withdraw(self, call: str) -> bool:
        """Cancel the paused run that has this call pending, and return whether there was one."""


class PendingWrites(Protocol):
    """The writes of a thread, and of its subagents, that could not be stopped and are still running."""

    def __bool__(self) -> bool: ...

    def watch(self, invocation: Invocation) -> None:
        """Take note that a write has begun. While it runs, this process must not look dead."""

    def add(self, invocation: Invocation, run: RunInfo, outcome: Callable[[], Awaitable[Bodies]]) -> None:
        """Keep a write that could not be stopped. When it ends, the entries from `outcome` are committed."""

    async def wait(self) -> None:
        """Wait for these writes to end."""


class Program(Protocol):
    """A workflow's function while one driver drives its run. It proposes the calls, in place of a model."""

    async def advance(self, committed: State, draft: Draft) -> Bodies:
        """Give the function the results that it has not had, and return the entries for what it does next.

        `draft` is on top of `committed`, and may yet be dropped.
        """

    async def close(self) -> None:
        """Discard the function where it stands."""


class RunObserver(Protocol):
    """Observes a run while one driver drives it. It must not raise."""

    def observe_run(self, run: RunState) -> AbstractContextManager[object]:
        """Return a context that lasts for as long as the driver drives the run."""

    def planned(self, run: RunState, plan: StepPlan) -> StepPlan:
        """Return the same plan, perhaps with its effect wrapped. The plan may yet be dropped."""

    def committed(self, entries: Sequence[e.Entry]) -> None:
        """Take note that these entries are on disk."""


class RaisedError(msgspec.Struct, frozen=True):
    """An exception that a call's tool did not expect. Both texts are redacted."""

    call: str
    tool: str
    error: str
    traceback: str


class RunSetup(msgspec.Struct, frozen=True):
    """Everything that driving one run takes.

    `unusable` is set if the stored run cannot go on under today's definition of its agent.
    """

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
    # Set if there are request hooks. Nothing goes to a provider except through it.
    mask: RequestMask | None
    tools: Toolbox
    instructions: Callable[[], Awaitable[Instructions]]
    sources: Sequence[ContextSource]
    shaper: PromptShaper
    # Called within the commit that ends the run.
    end_hooks: Sequence[Callable[[Connection, RunState], None]]
    wrapper: CallWrapper
    subagents: SubagentRunner
    others: OtherRuns
    detached_writes: PendingWrites
    observer: RunObserver | None
    context: RunContext
    # What each `Started` entry of the run says about its agent.
    started: e.Started
    # Those of the `sources` that an agent which is handed the run asks about its prompt.
    takeover_sources: Sequence[ContextSource] = ()
    program: Program | None = None
    # Each is told of a tool's unexpected exception. It returns at once, and must not raise.
    error_hooks: Sequence[Callable[[RaisedError], None]] = ()
    # Awaited before the entry that ends the run, perhaps more than once.
    before_end: Sequence[Callable[[], Awaitable[None]]] = ()


def context_for(run: RunInfo, call: CallState, context: Any, **private: Any) -> ToolContext:
    """Return the `ToolContext` for a call, with its copy of the run's `context`.

    `private` holds the fields that only a running tool needs.
    """
    key = call.intent.key if call.intent else ""
    return ToolContext(
        run.id,
        run.thread,
        run.caller,
        context,
        call.call.id,
        key,
        approved_digest=call.approved_digest,
        first_started_at=call.first_started_at,
        resumed=call.paused,
        **private,
    )


async def companion(function: Function, tool: Tool, call: CallState, run: RunInfo, resources: Resources) -> Any:
    """Call one of a tool's other functions, such as its preview. It gets its own copy of the arguments."""
    context = context_for(run, call, copy.deepcopy(run.context) if function.context else None)
    return await resources.call(function, tool.parameters.parse(call.arguments, call.pinned), context)
