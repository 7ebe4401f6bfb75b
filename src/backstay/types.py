"""The types that the runtime's methods take and return, beyond those in `backstay`, for annotations and `match`."""

from typing import TYPE_CHECKING

from backstay.context.attachments import Attachable
from backstay.core.agent import Mode
from backstay.core.budget import Per, Window
from backstay.core.lazy import lazy_exports
from backstay.core.messages import AssistantMessage, Content, Part
from backstay.engine.access import Role
from backstay.engine.settings import Drive
from backstay.engine.spend import LimitStatus
from backstay.engine.timeline import TimelineStep
from backstay.engine.transitions import IfBusy
from backstay.engine.views import RunRequest, ThreadMessage
from backstay.guard.policy import Verdict
from backstay.schedules.records import Missed
from backstay.undo.planner import Places

if TYPE_CHECKING:
    from backstay.agents.service import AgentInfo, Choice, Choices
    from backstay.learning.views import Stage
    from backstay.undo.written_files import File
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "AgentInfo": "backstay.agents.service",
            "Choice": "backstay.agents.service",
            "Choices": "backstay.agents.service",
            "File": "backstay.undo.written_files",
            "Stage": "backstay.learning.views",
        },
    )

__all__ = [
    "AgentInfo",
    "AssistantMessage",
    "Attachable",
    "Choice",
    "Choices",
    "Content",
    "Drive",
    "File",
    "IfBusy",
    "LimitStatus",
    "Missed",
    "Mode",
    "Part",
    "Per",
    "Places",
    "Role",
    "RunRequest",
    "Stage",
    "ThreadMessage",
    "TimelineStep",
    "Verdict",
    "Window",
]
