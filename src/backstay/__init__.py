"""Backstay runs LLM agents that take real actions, and makes those actions safe to take.

Imports point down this list, never up:

    cli  server  testing  integrations  evaluation    ways in and out
    inputs  stores  text  types    public homes of checks, functions and types that are defined below
    runtime                        checks input, and assembles the engine and the features
    learning  evals  users  schedules  agents  uploads  tracing  skills  memory  sql  undo    the features
    engine                         accepts runs, dispatches them, controls access, answers queries
    context  guard  sandbox  events    the prompt; permission, approval and budget; files and commands
    loop                           state, decide, driver
    models  journal                provider protocols; entries and the stores
    core                           agents, tools, messages and errors, with no I/O
"""

from typing import TYPE_CHECKING

from backstay.agents.catalog import Catalog
from backstay.context.attachments import attachment
from backstay.context.mentions import mention_files
from backstay.context.templates import Template, Templates
from backstay.core.agent import Agent
from backstay.core.budget import Budget, SpendLimit
from backstay.core.caller import Caller, RunInfo, ToolContext
from backstay.core.compaction import Compaction
from backstay.core.deferred import Deferred
from backstay.core.errors import (
    ApprovalClosed,
    BackstayError,
    BadKey,
    CallFailed,
    ContextOverflow,
    DefinitionError,
    InvalidInput,
    ModelError,
    NotAllowed,
    NotFound,
    RunAlreadyEnded,
    RunConflict,
    RunNotCompleted,
    RuntimeUnavailable,
    StoreDamaged,
    StoreError,
    StoreFull,
    StoreTooNew,
    ThreadBusy,
    ToolError,
    UndoConflict,
    UnknownModel,
    WaitTimeout,
)
from backstay.core.hooks import Hook, HookContext, Replace, Retry, Stop
from backstay.core.lazy import lazy_exports
from backstay.core.messages import Document, Image, Message
from backstay.core.model import Model, Price
from backstay.core.signature import Use
from backstay.core.tool import BoundPreview, Happened, Tool, tool
from backstay.engine.client_tools import ClientTool, ClientTools
from backstay.engine.prompts import Prompt
from backstay.engine.usage import Usage
from backstay.engine.views import Approval, InterruptedCall, Run, RuntimeStatus, Status, Thread, Wait
from backstay.engine.wait_views import ClientWait, ResultWait, SubagentWait, TimeWait
from backstay.guard.grants import Grant
from backstay.guard.policy import CallRequest
from backstay.guard.rules import Rule, Rules
from backstay.memory import Memory, Scope, Search
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.runtime.options import RuntimeOptions
from backstay.runtime.synchronous import Runtime
from backstay.undo.files import Undo
from backstay.undo.report import Action, UndoItem, UndoReport

if TYPE_CHECKING:
    from backstay.guard.questions import ask_user
    from backstay.guard.sleep import sleep
    from backstay.learning.settings import Learning
    from backstay.workflows import Flow, Workflow, workflow
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "Flow": ".workflows",
            "Learning": ".learning.settings",
            "Workflow": ".workflows",
            "ask_user": ".guard.questions",
            "sleep": ".guard.sleep",
            "workflow": ".workflows",
        },
    )

__all__ = [
    "Action",
    "Agent",
    "Approval",
    "ApprovalClosed",
    "AsyncRuntime",
    "BackstayError",
    "BadKey",
    "BoundPreview",
    "Budget",
    "CallFailed",
    "CallRequest",
    "Caller",
    "Catalog",
    "ClientTool",
    "ClientTools",
    "ClientWait",
    "Compaction",
    "ContextOverflow",
    "Deferred",
    "DefinitionError",
    "Document",
    "Flow",
    "Grant",
    "Happened",
    "Hook",
    "HookContext",
    "Image",
    "InterruptedCall",
    "InvalidInput",
    "Learning",
    "Memory",
    "Message",
    "Model",
    "ModelError",
    "NotAllowed",
    "NotFound",
    "Price",
    "Prompt",
    "Replace",
    "ResultWait",
    "Retry",
    "Rule",
    "Rules",
    "Run",
    "RunAlreadyEnded",
    "RunConflict",
    "RunInfo",
    "RunNotCompleted",
    "Runtime",
    "RuntimeOptions",
    "RuntimeStatus",
    "RuntimeUnavailable",
    "Scope",
    "Search",
    "SpendLimit",
    "Status",
    "Stop",
    "StoreDamaged",
    "StoreError",
    "StoreFull",
    "StoreTooNew",
    "SubagentWait",
    "Template",
    "Templates",
    "Thread",
    "ThreadBusy",
    "TimeWait",
    "Tool",
    "ToolContext",
    "ToolError",
    "Undo",
    "UndoConflict",
    "UndoItem",
    "UndoReport",
    "UnknownModel",
    "Usage",
    "Use",
    "Wait",
    "WaitTimeout",
    "Workflow",
    "ask_user",
    "attachment",
    "mention_files",
    "sleep",
    "tool",
    "workflow",
]
