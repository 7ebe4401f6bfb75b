"""The immutable snapshots that users are given, and how they are read from the store."""

import enum
import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Generic, TypeAlias

import pydantic_core
from typing_extensions import TypeVar

from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.errors import DefinitionError, RunNotCompleted
from backstay.core.messages import Message, Outcome, text_of
from backstay.core.names import ancestors
from backstay.core.output import OutputFormat
from backstay.core.redact import excerpt, redact
from backstay.core.signature import Shape, json_arguments
from backstay.engine import usage
from backstay.engine.access import owner_of
from backstay.engine.titles import title_of
from backstay.engine.transitions import runs_above
from backstay.engine.usage import Usage
from backstay.engine.wait_views import (
    ClientWait,
    ResultWait,
    SubagentWait,
    TimeWait,
    describe_wait,
    keyed_waits,
    subagent_waits,
)
from backstay.journal import approvals, clock, holds, ledger, runs, thread_agents, threads
from backstay.journal import entries as e
from backstay.journal.approvals import ApprovalRecord
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.draft import load
from backstay.loop.state import RunState
from backstay.loop.withheld_replies import WITHHELD

T = TypeVar("T", default=Any, covariant=True)
MAX_QUEUED_SHOWN = 20


class Status(enum.StrEnum):
    """The status of a run. It is unfinished while it is queued, running or waiting."""

    QUEUED = "queued"
    """It is stored, and no process is driving it yet."""
    RUNNING = "running"
    """A process is driving it."""
    WAITING = "waiting"
    """It waits for a person, a result from outside or a time. `Run.waits` says which."""
    COMPLETED = "completed"
    """It has ended with a whole, valid answer."""
    STOPPED = "stopped"
    """A budget, a limit or a guard has ended it. It can be resumed."""
    FAILED = "failed"
    """An error has ended it. It can be resumed."""
    CANCELLED = "cancelled"
    """It was cancelled, and cannot be resumed."""


@dataclass(frozen=True)
class Approval:
    """Something that a person must decide. Its arguments are whole and exact.

    `kind` is "call" (may it run?), "repeat" (may it run, though the same call is pending or may have happened?),
    "interrupted" (did it happen?) or "question" (from `ask_user` or an MCP server). The last two take `answer`, not
    `approve`. A server's question has the arguments `question` and `schema`, the JSON schema that the answer must fit.
    `run` is the run to wait for, and `asked_by` the one that asks, which may be a subagent's.
    `status` is "pending", "approved", "denied", "answered", "expired" or "withdrawn".
    `queued_messages` are what the caller has sent to the thread that the model has not read, while it is pending.
    """

    id: str
    run: str
    kind: e.ApprovalKind
    tool: str
    arguments: Mapping[str, Any] = field(hash=False)
    preview: str
    caller: Caller
    deadline: datetime | None
    agent: str
    asked_by: str
    asked_at: datetime
    status: str = "pending"
    decided_by: Caller | None = None
    decided_at: datetime | None = None
    reason: str = ""
    queued_messages: tuple[str, ...] = ()


Wait: TypeAlias = Approval | ResultWait | TimeWait | ClientWait | SubagentWait
"""Something that a run waits for. Each member has a `kind` of its own."""


@dataclass(frozen=True)
class InterruptedCall:
    """A call that was cut off, and may have had its effect. `late_outcome` is set if it has finished since."""

    run: str
    call: str
    tool: str
    arguments: Mapping[str, Any] = field(hash=False)
    idempotency_key: str
    late_outcome: Outcome | None = None


@dataclass(frozen=True)
class Run(Generic[T]):
    """A run at one moment. Unless it completed, `reason` is a word and `message` a sentence that say why not.

    `parent` is set for a subagent's run, and `enclosing` for one that was made inside a tool of another run.
    `waits` holds all that it and its subagents wait for, and `approvals` those of them that a person decides.
    `agent` is the one that it was started with, and `last_agent` the one that has it after any handoffs.
    """

    id: str
    thread: str
    agent: str
    status: Status
    reason: str | None
    message: str
    approvals: tuple[Approval, ...]
    interrupted: tuple[InterruptedCall, ...]
    usage: Usage
    title: str
    caller: Caller
    group: str | None
    parent: str | None
    root: str
    created_at: datetime
    updated_at: datetime
    enclosing: str | None = None
    waits: tuple[Wait, ...] = ()
    last_agent: str = ""
    _context: str = field(default="null", repr=False)
    _context_shape: Shape | None = field(default=None, repr=False, compare=False)
    _withholds_context: bool = field(default=False, repr=False, compare=False)
    _ended: e.Ended | None = field(default=None, repr=False)
    _shape: OutputFormat | None = field(default=None, repr=False, compare=False)

    @functools.cached_property
    def output(self) -> T:
        """The answer. A structured one has the agent's type, or is plain JSON in a process that lacks the agent."""
        if self._ended is None or self._ended.output is None:
            why = f" ({self.reason}): {self.message}" if self.reason else ". Wait for it first."
            raise RunNotCompleted(f"Run {self.id} has no output. Its status is {self.status}{why}")
        value: Any = self._ended.output
        if self._ended.structured:
            try:
                value = self._shape.shape.parse(value) if self._shape else pydantic_core.from_json(value)
            except ValueError as error:
                raise DefinitionError(
                    f"The answer of run {self.id} no longer fits its agent's output type ({error}). "
                    "Read it from a runtime without that agent to get the JSON."
                ) from None
        answer: T = value
        return answer

    @property
    def json_output(self) -> Any:
        """The answer as text or plain JSON, whatever output type its agent has. It is None unless the run completed."""
        if self._ended is None or self._ended.output is None:
            return None
        return json.loads(self._ended.output) if self._ended.structured else self._ended.output

    @functools.cached_property
    def context(self) -> Any:
        """The context, with the changes that the run's tools have made to it.

        It has the agent's context type, or is plain JSON in a process that lacks the agent.
        """
        try:
            return self._context_shape.parse(self._context) if self._context_shape else json.loads(self._context)
        except ValueError as error:
            raise DefinitionError(
                f"The context of run {self.id} no longer fits its agent's context type ({error}). "
                "Read it from a runtime without that agent to get the JSON."
            ) from None

    @property
    def json_context(self) -> Any:
        """The context as plain JSON to show the caller. It is None if it may hold what hooks have not passed."""
        return None if self._withholds_context else json.loads(self._context)

    @property
    def is_structured(self) -> bool:
        """Whether the run has ended with a structured answer, and not with text."""
        return self._ended is not None and self._ended.structured

    @property
    def has_ended(self) -> bool:
        """Whether the run has completed, stopped, failed or been cancelled."""
        return self.status not in runs.UNFINISHED

    @property
    def wakes_at(self) -> datetime | None:
        """When its earliest sleep ends, or None if it does not sleep."""
        return min((each.deadline for each in self.waits if each.kind == "time" and each.deadline), default=None)

    @property
    def is_held(self) -> bool:
        """Whether the run cannot go on until it is resumed, or gets the policy that it needs. `message` says which."""
        return self.status in ("queued", "running") and self.reason in holds.MESSAGES


@dataclass(frozen=True)
class RunRequest:
    """What a run was started with.

    `context` is plain JSON. `definition` names the version of a stored agent, for `agents.load_version`. `model`
    describes the run's own model, if it has one. `head` is the id of the last event in the run's thread.
    `client_tools` are the names of the tools that its caller has offered.
    """

    context: Any
    definition: str | None
    model: list[dict[str, Any]] | None
    budget: Budget | None
    head: int
    client_tools: tuple[str, ...] = ()


@dataclass(frozen=True)
class ThreadMessage:
    """A message with its place in a thread, counted from 0. It is not redacted.

    `as_written` is `message` without the parts that were added for the model alone. `run` is None if the message was
    inherited or imported. A notice comes from the runtime, and not from a person. `edits` has, by the id of the call,
    the arguments that an approver or a hook gave to calls between this message and the next.
    """

    index: int
    message: Message
    as_written: Message
    run: str | None
    is_notice: bool
    edits: Mapping[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Thread:
    """A conversation. It is `busy` while one of its runs is unfinished.

    `agent` is the one that a handoff has left it with, or else that of its latest run, or of the run that it was
    forked before.
    """

    id: str
    caller: Caller
    title: str
    created_at: datetime
    busy: bool
    agent: str | None = None


@dataclass(frozen=True)
class RuntimeStatus:
    """The state of a runtime and its store.

    `runs` counts by status. `missing_agents` counts the threads that wait for an agent which this runtime lacks.
    `worker` is the id under which this runtime owns threads. A caller sees only the counts of their own runs.
    """

    store: str
    runs: Mapping[str, int]
    driving: int
    missing_agents: Mapping[str, int]
    worker: str = ""


def moment(at: float) -> datetime:
    """Return a Unix time as a datetime in UTC."""
    return datetime.fromtimestamp(at, UTC)


def run_view(db: Connection, record: RunRecord, shape: OutputFormat | None, *, as_it_was: bool = False) -> Run:
    """Return a run's snapshot. With `as_it_was`, its approvals are those pending when `record` was written."""
    ended = None
    reason = None
    message = ""
    if record.status not in runs.UNFINISHED:
        body = threads.entry_at(db, record.thread, record.last).body
        assert isinstance(body, e.Ended)
        ended, reason, message = body, body.reason, body.message
    then = moment(record.updated)
    asked = [] if ended else approvals.of_run(db, record.id)
    views = [approval_view(db, each) for each in asked if as_it_was or each.status == "pending"]
    if as_it_was:
        views = [each for each in views if each.asked_at <= then <= (each.decided_at or then)]
    else:
        views = [each for each in views if each.status == "pending"]
    keyed = [] if ended else keyed_waits(db, record.id)
    waits: list[Wait] = [*views, *keyed]
    if waits:
        waits += subagent_waits(db, record)
    if record.status == "waiting" and views:
        reason, message = "approval", f"It waits for a decision on {', '.join(each.id for each in views)}."
    elif record.status == "waiting" and keyed:
        reason, message = keyed[0].kind, describe_wait(keyed[0])
    elif record.status == "waiting":
        reason = "deadline"
        message = "Its deadline has passed, which denies an undecided call. It goes on when it is next driven."
    return Run(
        id=record.id,
        thread=record.thread,
        agent=record.agent,
        status=Status(record.status),
        reason=reason,
        message=redact(message),
        approvals=tuple(views),
        interrupted=tuple(
            InterruptedCall(
                each.run, each.call, each.tool, json_arguments(each.arguments), each.idempotency_key, each.late
            )
            for each in record.interrupted
        ),
        usage=usage.of_run(ledger.of_run(db, record.account)),
        title=redact(record.title),
        caller=record.caller,
        group=record.group,
        parent=record.parent,
        root=root_of(record.id),
        created_at=moment(record.created),
        updated_at=then,
        enclosing=record.enclosure.run if record.enclosure else None,
        waits=tuple(waits),
        last_agent=record.last_agent,
        _context=context_of(db, record),
        _withholds_context=bool(record.screened or record.parent or record.enclosure),
        _ended=ended,
        _shape=shape,
    )


def context_of(db: Connection, record: RunRecord) -> str:
    """Return a run's context as JSON, with its tools' changes."""
    position = record.first if record.context_at is None else record.context_at
    if not position:
        return "null"
    body = threads.entry_at(db, record.thread, position).body
    assert isinstance(body, e.Submitted | e.ContextChanged)
    return body.context


def root_of(run: str) -> str:
    """Return the id of the run at the top of the tree that a run or an action belongs to."""
    return [run, *ancestors(run)][-1]


def approval_view(db: Connection, record: ApprovalRecord) -> Approval:
    """Return an approval's snapshot, with its decision if it has one."""
    asked, at = approvals.question(db, record)
    run = runs.find(db, record.run)
    decided, decided_at = approvals.decision(db, record) or (None, None)
    assert run
    overdue = record.status == "pending" and asked.deadline is not None and asked.deadline <= clock.now()
    arguments = asked.shown(decided.arguments, decided.pinned) if decided else asked.shown()
    if asked.form:
        arguments = {"question": asked.question, "schema": json_arguments(asked.form)}
    return Approval(
        id=record.id,
        run=root_of(record.run),
        kind=asked.kind,
        tool=asked.tool,
        arguments=arguments,
        preview="" if decided and decided.arguments else asked.preview,  # It describes the call before the edit.
        caller=run.caller,
        deadline=moment(asked.deadline) if asked.deadline else None,
        agent=asked.agent or run.agent,
        asked_by=record.run,
        asked_at=moment(at),
        status="expired" if overdue or (decided and decided.by is None) else record.status,
        decided_by=decided.by if decided else None,
        decided_at=moment(decided_at) if decided_at else None,
        reason=decided.reason if decided else "",
        queued_messages=_queued_messages(db, run, asked) if record.status == "pending" else (),
    )


def _queued_messages(db: Connection, asker: RunRecord, asked: e.ApprovalRequested) -> tuple[str, ...]:
    """Return the caller's latest unread messages on the threads of this run and of those above it."""
    own: list[RunState] = []
    for id in dict.fromkeys(each.thread for each in (asker, *runs_above(db, asker)) if not each.parent):
        # A message to the run itself withdraws any other kind of request, so most threads need not be loaded.
        is_worth_loading = asked.kind == "interrupted" or runs.newest(db, limit=1, thread=id, status="queued")
        if is_worth_loading and (thread := threads.find(db, id)):
            own += [run for run in load(db, thread).runs.values() if run.submitted.caller.is_same(asker.caller)]
    messages = [WITHHELD if "prompt" in run.screened else text_of(parts) for run in own for parts in run.inbox]
    return tuple(excerpt(text) for text in messages[-MAX_QUEUED_SHOWN:])


def thread_view(db: Connection, record: threads.ThreadRecord) -> Thread:
    """Return a thread's snapshot, with its title redacted."""
    title = redact(title_of(db, record))
    agent = thread_agents.find(db, record.id)
    return Thread(record.id, owner_of(record), title, moment(record.created), record.run is not None, agent)
