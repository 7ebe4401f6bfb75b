"""The types that the runtime's methods take and return, beyond those in `backstay`, for annotations and `match`."""

from typing import TYPE_CHECKING, TypeAlias

from backstay.context import attachments
from backstay.core import agent, budget, messages, model
from backstay.core.lazy import lazy_exports
from backstay.core.messages import AssistantMessage
from backstay.engine import resolutions, run_waiter, settings, transitions
from backstay.engine.access import Role
from backstay.engine.approval_context import ApprovalContext
from backstay.engine.spend import LimitStatus
from backstay.engine.timeline import TimelineStep
from backstay.engine.views import RunRequest, ThreadMessage
from backstay.erasure.person import Erasure
from backstay.guard import policy
from backstay.operations.bulk import BulkResult
from backstay.operations.health import AgentQueue, Health, InterruptionCount, ModelSpend, OutcomeCount
from backstay.operations.service import RunFilters
from backstay.operations.tool_errors import ToolTraceback
from backstay.schedules import records
from backstay.undo import planner
from backstay.undo.details import RunChoices, RunDetails
from backstay.undo.history import UndoRecord
from backstay.undo.options import UndoOptions
from backstay.undo.versions import TurnVersion

if TYPE_CHECKING:
    from backstay.agents.service import AgentChange, AgentInfo, Choice, Choices
    from backstay.learning import views as learning_views
    from backstay.undo.written_files import File

    Stage: TypeAlias = learning_views.Stage
    """The status of a proposal to change a skill."""
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "AgentChange": "backstay.agents.service",
            "AgentInfo": "backstay.agents.service",
            "Choice": "backstay.agents.service",
            "Choices": "backstay.agents.service",
            "File": "backstay.undo.written_files",
            "Stage": "backstay.learning.views",
        },
    )

__all__ = [
    "AgentChange",
    "AgentInfo",
    "AgentQueue",
    "ApprovalContext",
    "AssistantMessage",
    "Attachable",
    "BulkResult",
    "Choice",
    "Choices",
    "Content",
    "Drive",
    "Erasure",
    "File",
    "Health",
    "IfBusy",
    "InterruptionCount",
    "LimitStatus",
    "Missed",
    "Mode",
    "ModelFunction",
    "ModelSpend",
    "OutcomeCount",
    "Part",
    "Per",
    "Places",
    "Resolution",
    "Role",
    "RunChoices",
    "RunDetails",
    "RunFilters",
    "RunRequest",
    "Stage",
    "ThreadMessage",
    "TimelineStep",
    "ToolTraceback",
    "TurnVersion",
    "UndoOptions",
    "UndoRecord",
    "Until",
    "Verdict",
    "Window",
]

Attachable: TypeAlias = attachments.Attachable
"""What `attachments=` takes: a path, a pair of a name and bytes, an image or a document."""
Content: TypeAlias = messages.Content
"""A part of a prompt or of a tool's result."""
Drive: TypeAlias = settings.Drive
"""Which runs a runtime drives."""
IfBusy: TypeAlias = transitions.IfBusy
"""What happens to a new run while its thread has an unfinished one."""
Missed: TypeAlias = records.Missed
"""Whether a schedule's missed ticks start one run in all, none, or one each."""
Mode: TypeAlias = agent.Mode
"""An approval mode, which says which calls ask a person first."""
ModelFunction: TypeAlias = model.ModelFunction
"""A function, sync or async, that is given a run and returns its model."""
Part: TypeAlias = messages.Part
"""A part of a model's reply."""
Per: TypeAlias = budget.Per
"""Whose spend a `SpendLimit` counts together."""
Places: TypeAlias = planner.Places
"""The targets that an undo skips or overwrites, or True for all that are in conflict."""
Resolution: TypeAlias = resolutions.Resolution
"""What became of a result that was given to `resolve`."""
Until: TypeAlias = run_waiter.Until
"""Which waits make `wait` return before the run has ended."""
Verdict: TypeAlias = policy.Verdict
"""A policy's answer for a call."""
Window: TypeAlias = budget.Window
"""The period over which a `SpendLimit` counts."""
