"""The errors that Backstay raises to its users. Each message names the cause and the fix.

BackstayError
├── DefinitionError      an agent, tool, model, budget or resource is declared wrongly
├── InvalidInput         an argument of a runtime method cannot be used
├── NotFound             no such run, thread or approval, or none that this caller may see
├── NotAllowed           this person may not take this decision
├── RunConflict          a known id came with a different request, or an edit was overtaken
├── RunAlreadyEnded      the run can no longer be steered or resumed
├── RunNotCompleted      `output` was read from a run that has none
├── CallFailed           raised in a workflow: a call that it awaited did not succeed
├── ThreadBusy           the thread has an unfinished run
├── ApprovalClosed       the approval was decided, expired or withdrawn
├── UndoConflict         targets have changed since the action, so nothing was undone
├── WaitTimeout          `wait` ran out of time; the run goes on
├── RuntimeUnavailable   the runtime is closed, or was called from where it cannot answer
├── StoreError           the store cannot be read or written
│   ├── StoreFull        its disk is full
│   ├── StoreDamaged     it is damaged, or is not a store at all
│   └── StoreTooNew      a newer Backstay wrote it
├── ModelError           one attempt to call a model failed
│   ├── BadKey           the API key is missing or was not accepted
│   ├── UnknownModel     the provider has no model of that name
│   └── ContextOverflow  the request does not fit the model's context window
└── ToolError            raised by a tool, with a message for the model
    └── SandboxError     in backstay.sandbox: a file operation or a command failed
        └── SandboxUnavailable   the sandbox itself does not work on this machine
"""

from typing import Any, ClassVar


class BackstayError(Exception):
    """The base of every error that Backstay raises."""


class DefinitionError(BackstayError, ValueError):
    """An agent, tool, model, budget or resource is declared wrongly."""


class InvalidInput(BackstayError, ValueError):
    """An argument of a runtime method cannot be used."""


class NotFound(BackstayError, LookupError):
    """There is no such run, thread or approval, or none that this caller may see."""


class NotAllowed(BackstayError):
    """This person may not take this decision."""


class RunConflict(BackstayError):
    """A known run id came with a different request, or what an edit `replaces` has changed meanwhile."""


class RunAlreadyEnded(BackstayError):
    """The run has ended, and cannot be steered or resumed."""


class RunNotCompleted(BackstayError):
    """`output` was read from a run that did not complete."""


class CallFailed(BackstayError):
    """A call that a workflow awaited did not succeed. `tool` names the tool or agent, and `result` says what happened.

    `outcome` is "failed", "not_started", "denied" or "interrupted". An interrupted call may have had its effect.
    """

    def __init__(self, tool: str, outcome: str, result: str) -> None:
        super().__init__(tool, outcome, result)
        self.tool = tool
        self.outcome = outcome
        self.result = result

    def __str__(self) -> str:
        return f"{self.tool} ({self.outcome}): {self.result}"


class ThreadBusy(BackstayError):
    """The thread has an unfinished run."""


class ApprovalClosed(BackstayError):
    """The approval was already decided, has expired, or belongs to a run that ended."""


class UndoConflict(BackstayError):
    """Nothing was undone, because targets have changed since. `conflicts` has an `UndoItem` for each of them."""

    def __init__(self, message: str, conflicts: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.conflicts = conflicts


class WaitTimeout(BackstayError, TimeoutError):
    """`wait` ran out of time. The run goes on."""


class RuntimeUnavailable(BackstayError, RuntimeError):
    """The runtime is closed, or was called from a place where it cannot answer."""


class StoreError(BackstayError):
    """The store cannot be read or written."""


class StoreFull(StoreError):
    """The store's disk is full."""


class StoreDamaged(StoreError):
    """The file is damaged, or is not a Backstay store."""


class StoreTooNew(StoreError):
    """The store was written by a newer Backstay."""


class ModelError(BackstayError):
    """One attempt to call a model failed.

    `retryable` means that the same request may succeed later, after `retry_after` seconds if the provider named a
    delay. `refused` means that the provider certainly did no work, so the attempt is free. Otherwise its cost is
    unknown.
    """

    reason: ClassVar[str] = "model_error"

    def __init__(
        self, message: str, *, retryable: bool = False, retry_after: float | None = None, refused: bool = False
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.retry_after = retry_after
        self.refused = refused


class BadKey(ModelError):
    """The API key is missing or was not accepted."""

    reason = "bad_key"


class UnknownModel(ModelError):
    """The provider has no model of that name."""

    reason = "unknown_model"


class ContextOverflow(ModelError):
    """The request does not fit the model's window."""

    reason = "context_overflow"


class ToolError(BackstayError):
    """Raise this in a tool to give the model exactly this message as a failed result."""
