"""One tool call, and the phases that it goes through.

    Proposed           -> InProgress, or AwaitingApproval if a person must decide first
    AwaitingApproval   -> Decided
    Decided            -> InProgress, or AwaitingApproval if the decision does not hold
    InProgress         -> AwaitingSubagent, or AwaitingApproval if it was cut off and a person must say what happened
    InProgress         -> AwaitingApproval, if its tool has returned a `Pause`
    AwaitingSubagent   -> Woken
    Woken              -> InProgress
    InProgress         -> AwaitingResult, if its tool has returned a `Deferred`
    AwaitingResult     -> Resolved
    Resolved           -> AwaitingResult if the result does not fit, or AwaitingApproval if none came in time

Every call ends as `Finished`. It can get there from any phase, as when it is denied or its run is cancelled.

To add a kind of wait, add a class with a `deadline` to `Wait`. The type checker then points at each `match` that must
handle it.
"""

from typing import Any, TypeAlias

import msgspec

from backstay.core.forms import PauseState
from backstay.core.messages import Call, ToolResult
from backstay.journal import entries as e


class Proposed(msgspec.Struct, frozen=True, tag=True):
    """The model has asked for the call, and nothing has been done about it."""


class AwaitingApproval(msgspec.Struct, frozen=True, tag=True):
    """A person has been asked about the call, and has not decided."""

    request: e.ApprovalRequested

    @property
    def deadline(self) -> float | None:
        """The time at which the request is denied, if there is one."""
        return self.request.deadline


class Decided(msgspec.Struct, frozen=True, tag=True):
    """The request has been decided, and the decision has not been acted on."""

    request: e.ApprovalRequested
    decision: e.ApprovalResolved


class InProgress(msgspec.Struct, frozen=True, tag=True):
    """The call's intent is committed. Unless the call is in flight in this process, it was cut off."""


class AwaitingSubagent(msgspec.Struct, frozen=True, tag=True):
    """The subagent behind the call waits. It must be driven again at `deadline`, if there is one."""

    deadline: float | None


class Woken(msgspec.Struct, frozen=True, tag=True):
    """The subagent behind the call can go on."""


class AwaitingResult(msgspec.Struct, frozen=True, tag=True):
    """The call waits for a result from outside, or for a time. `position` is that of the entry `deferred`."""

    deferred: e.CallDeferred
    position: int

    @property
    def deadline(self) -> float | None:
        """The time at which the wait is over without a result, if there is one."""
        return self.deferred.deadline


class Resolved(msgspec.Struct, frozen=True, tag=True):
    """The wait is over, with a result or without one, and that has not been acted on."""

    deferred: e.CallDeferred
    resolution: e.CallResolved | None


class Finished(msgspec.Struct, frozen=True, tag=True):
    """The call has its result. If it is `resumable`, resuming the run opens it again."""

    result: ToolResult
    resumable: bool = False


Wait: TypeAlias = AwaitingApproval | AwaitingSubagent | AwaitingResult
Phase: TypeAlias = Proposed | Wait | Decided | InProgress | Woken | Resolved | Finished

PROPOSED = Proposed()
IN_PROGRESS = InProgress()
WOKEN = Woken()


class CallState(msgspec.Struct, frozen=True):
    """One call of the current turn. `phase` says where it stands, and the other fields outlast a change of phase."""

    call: Call
    # These are the model's arguments, unless a hook or an approver has changed them.
    arguments: str
    phase: Phase = PROPOSED
    # The defaults that the omitted arguments take. See `core/defaults.py`.
    pinned: str = ""
    # The arguments as the arguments hooks left them, once they have passed them.
    checked: str | None = None

    # The kinds of request that a person has approved.
    approved: frozenset[e.ApprovalKind] = frozenset()
    # The request that was approved last. The call may run only as its approver saw it.
    consent: Decided | None = None

    # The latest intent. Once there is one, the call may have had its effect, whatever its phase.
    intent: e.CallIntent | None = None
    first_started_at: float = 0
    # What the `CallWrapper` has saved since that intent, to recover with after a crash.
    wrapper_state: Any = None
    # Whether an earlier owner, which is not provably dead, may yet make the call.
    overtaken: bool = False
    # Set from when its tool pauses until it is started again. Part of its effect may have taken place.
    paused: PauseState | None = None

    @property
    def result(self) -> ToolResult | None:
        """The call's result, if it has finished."""
        return self.phase.result if isinstance(self.phase, Finished) else None

    @property
    def open_request(self) -> e.ApprovalRequested | None:
        """The request that a person has yet to decide, if there is one."""
        return self.phase.request if isinstance(self.phase, AwaitingApproval) else None

    @property
    def is_asleep(self) -> bool:
        """Whether the call waits for a time."""
        return isinstance(self.phase, AwaitingResult) and self.phase.deferred.kind == "time"

    @property
    def approved_digest(self) -> str | None:
        """The digest of the preview that was approved, if it had one."""
        if self.consent is None:
            return None
        return self.consent.request.digest or None
