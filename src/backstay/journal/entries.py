"""The entries of a thread.

This is the stored format: add types, and fields with defaults, but change none. A tag or a stored field name may differ
from the name in the code.
"""

from typing import Any, Literal, TypeAlias, get_args

import msgspec

from backstay.core.agent import Mode
from backstay.core.budget import Budget
from backstay.core.caller import NOBODY, Caller
from backstay.core.change import Change
from backstay.core.defaults import decode_defaults, fill_in
from backstay.core.deferred import WaitKind
from backstay.core.endpoint import StopReason, Tokens, ToolSpec
from backstay.core.hooks import Point
from backstay.core.messages import AssistantMessage, Content, Message, Outcome, Value
from backstay.core.signature import json_arguments
from backstay.core.tool import Effect
from backstay.journal.terms import NO_TERMS, Enclosure, Terms

Ending: TypeAlias = Literal["completed", "stopped", "failed", "cancelled"]
# What a person is asked. "call": may the call run? "repeat": may it run, though the same call is pending or cut off?
# "interrupted": did the call happen? "question": the model has a question of its own.
ApprovalKind: TypeAlias = Literal["call", "repeat", "interrupted", "question"]
Notify: TypeAlias = Literal["wait", "any_wait", "end"]


class EntryBody(Value, frozen=True, tag_field="type"):
    """What an entry says. Each subclass has a tag of its own, and is listed in `ENTRY_TYPES` or by a feature."""


class Entry(msgspec.Struct, frozen=True):
    """One entry of a thread. Positions count from 1 without gaps. `run` is empty if it is about the thread itself."""

    position: int
    at: float
    run: str
    body: EntryBody


class Interruption(Value, frozen=True):
    """A call that was cut off and may have had its effect. `late` is its real outcome, if that became known."""

    run: str
    call: str
    tool: str
    arguments: str
    idempotency_key: str
    late: Outcome | None = None
    pinned: str = ""


class Handover(Value, frozen=True):
    """The thread's runs that are started with the agent `entry` go to `agent`, which a handoff has left it with."""

    entry: str
    agent: str


class Compacted(EntryBody, frozen=True, tag="compacted"):
    """From here on the prompt is built from `view`, which only its writer reads, and the messages from `start` on.

    Messages are numbered from 0 along the whole conversation. None is lost: the earlier ones stay in the journal.
    """

    start: int
    view: Any = None
    message: str = ""


# Any process may write the following entries.


class UnreadMessage(Value, frozen=True):
    """A message that its run never read. `first` is the position at which that run was submitted.

    It is `screened` if that run had prompt hooks, and then its text is shown only once hooks have passed it.
    One that a fork has inherited has no `run`, and its `first` is 0.
    """

    run: str
    first: int
    ending: Ending
    screened: bool
    parts: tuple[Content, ...]


class Imported(EntryBody, frozen=True, tag="imported"):
    """The thread begins with these messages, and with what else a conversation carries from run to run."""

    messages: tuple[Message, ...]
    uncertain: tuple[Interruption, ...] = ()
    compacted: Compacted | None = None
    notes: dict[str, str] | None = None
    changed: tuple[str, ...] = ()
    unread: tuple[UnreadMessage, ...] = ()
    handover: Handover | None = None


class Submitted(EntryBody, frozen=True, tag="submitted"):
    """A run joins the queue. Its prompt follows as `MessageReceived`.

    A subagent inherits what is `uncertain` to its parent.
    `definition` is the version of a stored agent. `trace` is the tracing context that the run was started in.
    `terms` are those that it was accepted under. `enclosure` is set if it was made inside another run.
    `screened` names the points at which its agent has hooks, so that any process knows what to withhold.
    If it `overtakes`, it goes before its caller's paused runs.
    """

    agent: str
    caller: Caller = NOBODY
    context: str = "null"
    budget: Budget | None = None
    model: list[dict[str, Any]] | None = None
    approval: Mode | None = None
    group: str | None = None
    root_agent: str | None = None
    uncertain: tuple[Interruption, ...] = ()
    notify: tuple[Notify, ...] = ()
    skill: str | None = None
    definition: str | None = None
    trace: str | None = None
    terms: Terms = NO_TERMS
    enclosure: Enclosure | None = None
    restart: bool = False  # It goes to `agent` itself, whoever keeps the thread.
    screened: tuple[Point, ...] = ()
    overtakes: bool = False
    client_tools: tuple[ToolSpec, ...] = ()
    # Whether its calls come from a workflow's function, and not from a model.
    workflow: bool = False


class TermsChanged(EntryBody, frozen=True, tag="bound"):
    """These terms replace the ones that the run had."""

    terms: Terms


class InnerRunStarted(EntryBody, frozen=True, tag="enclosed"):
    """A first run was made inside this one, so others spend under its budget from here on."""


class MessageReceived(EntryBody, frozen=True, tag="sent"):
    """A message from the caller joins the run's inbox. It is the prompt, or a later message that steers the run."""

    parts: tuple[Content, ...]


class Halted(EntryBody, frozen=True, tag="halted"):
    """The run must end, once its calls are closed. With `drain`, those in flight may finish first.

    `limit_of` is the run whose budget ran out, or empty for a limit that binds every run of the tree.
    """

    status: Ending
    reason: str
    message: str
    by: Caller | None = None
    drain: bool = False
    limit_of: str | None = None


class Resumed(EntryBody, frozen=True, tag="resumed"):
    """The run goes on, with this budget and model if they are given. An ended run returns to the queue."""

    budget: Budget | None = None
    model: list[dict[str, Any]] | None = None


class ApprovalResolved(EntryBody, frozen=True, tag="decided"):
    """A request has been decided.

    `by` is None if the deadline decided. `grant` covers later calls: all of them if it is empty, and otherwise the
    commands with that prefix. `pinned` and `fingerprint` are as in `ApprovalRequested`, for edited `arguments`, if the
    deciding process had the tool. `restricted` means that the decider may approve only where the policy or the tool
    says so, and not by their role.
    """

    approval: str
    call: str
    verdict: Literal["approved", "denied", "answered"]
    by: Caller | None = None
    reason: str = ""
    arguments: str | None = None
    answer: Any = None
    grant: str | None = None
    pinned: str = ""
    fingerprint: str = ""
    restricted: bool = False


class GrantRevoked(EntryBody, frozen=True, tag="revoked"):
    """The grant that came with this approval covers no further calls."""

    approval: str
    by: Caller


class CallWoken(EntryBody, frozen=True, tag="woken"):
    """The subagent behind this call can go on, or the call's wait is over without a result."""

    call: str


class CallResolved(EntryBody, frozen=True, tag="call_resolved"):
    """A deferred call's result has come: `result` as JSON, or else an `error`. No hook has seen it yet."""

    call: str
    result: str = "null"
    error: str | None = None
    by: Caller | None = None


class Preempted(EntryBody, frozen=True, tag="preempted"):
    """A run above this one was sent a message, or shares its thread. No call may start here without a look at that."""


class Crashed(EntryBody, frozen=True, tag="crashed"):
    """The run was taken from an owner that had died or, if `overtaken`, that may only be frozen or cut off."""

    overtaken: bool = False


class LateOutcome(EntryBody, frozen=True, tag="late_outcome"):
    """A call that could not be stopped has finished after all."""

    call: str
    tool: str
    outcome: Outcome
    parts: tuple[Content, ...]


class NoticeAdded(EntryBody, frozen=True, tag="told"):
    """The model must be sent this text before its next reply."""

    text: str


class CompactionWanted(EntryBody, frozen=True, tag="compaction_wanted"):
    """The conversation is to be summarised before the next request, whether or not the window is full."""

    focus: str = ""


class Forked(EntryBody, frozen=True, tag="forked"):
    """The thread begins with the conversation of another, as it was at that position.

    The model is told that pending calls stay behind, unless this is a `replay` of what another run saw.
    """

    thread: str
    position: int
    unread: tuple[UnreadMessage, ...] = ()
    replay: bool = False


class JobQueued(EntryBody, frozen=True, tag="chore_set"):
    """Work that is not a run, such as an undo, is queued on the thread.

    It goes before any run, and outlives a crash as a run does. `agent` is the one whose tools it needs, if any.
    """

    job: str = msgspec.field(name="chore")
    agent: str = ""


# Only the thread's owner writes the following entries.


class JobDone(EntryBody, frozen=True, tag="chore_done"):
    """The queued job has ended."""

    job: str = msgspec.field(name="chore")


class Rewound(EntryBody, frozen=True, tag="rewound"):
    """These runs leave the model's context, which keeps only its first `keep` messages.

    If the thread has been compacted, `messages` and `compacted` are the context as it then was.
    """

    runs: tuple[str, ...]
    keep: int
    messages: tuple[Message, ...] | None = None
    compacted: Compacted | None = None
    changed: tuple[str, ...] = ()
    notes: dict[str, str] | None = None
    unread: tuple[UnreadMessage, ...] = ()
    handover: Handover | None = None


class CompactionFailed(EntryBody, frozen=True, tag="compaction_failed"):
    """A compaction failed, and the prompt stays as it was."""

    message: str


class Started(EntryBody, frozen=True, tag="started"):
    """The run leaves the queue. Only an agent's first such entry has `instructions`, `notes` and a wrapper's `memo`.

    `trace` stands in for that of `Submitted`, if it had none. `screened` adds to that of `Submitted`.
    `agent` has the run, if that is not the agent of `Submitted`. If it has output hooks of its own, `screened_by` is
    the mark for what they withhold.
    """

    instructions: str = ""
    memo: Any = None
    notify: tuple[Notify, ...] = ()
    templates: tuple[str, ...] = ()
    notes: dict[str, str] | None = None
    trace: str | None = None
    screened: tuple[Point, ...] = ()
    agent: str = ""
    screened_by: str = ""


class HandoffMade(EntryBody, frozen=True, tag="handed_off"):
    """The agent `by` has given the run and its thread to `agent`. The run is queued until that one has `Started`."""

    agent: str
    by: str


class ContextChanged(EntryBody, frozen=True, tag="context_changed"):
    """A write has changed the run's context to this JSON. It is committed with the call's result.

    `before` is the context that the call began with. It is set only until the entry joins a draft.
    """

    call: str
    context: str
    before: str = ""


class MessageRead(EntryBody, frozen=True, tag="heard"):
    """The oldest `MessageReceived` message enters the model's context, with other text if a hook replaced it.

    `added` follows it: what it mentions, and what was remembered for it.
    """

    text: str | None = None
    added: tuple[Content, ...] = ()


class MessageCarriedOver(EntryBody, frozen=True, tag="carried"):
    """The oldest message that an ended run left unread enters the model's context, unless a hook `withheld` it.

    `text` is set if a hook replaced it.
    """

    text: str | None = None
    withheld: bool = False


class ModelRequested(EntryBody, frozen=True, tag="attempted"):
    """A request is about to be sent to the model.

    `hold` is the most that it can use, and `clamp` names the limit that lowered its output. `auxiliary` is the purpose
    of a request that is no part of the conversation, such as a summary. `offer` is the JSON of the request's tools and
    output schema, if they differ from those of the attempt before. `length` is how many messages the conversation has
    with this request, and `paused` lists the runs that wait, so that a reader can begin to fold here.
    """

    model: str
    hold: Tokens | None = None
    clamp: str = ""
    auxiliary: str = msgspec.field(default="", name="errand")
    offer: str | None = None
    length: int = 0
    paused: tuple[str, ...] = ()


class ModelReplied(EntryBody, frozen=True, tag="replied"):
    """The model has replied to the open request. `detail` explains a refusal or a malformed call."""

    message: AssistantMessage
    stop: StopReason = "end"
    tokens: Tokens | None = None
    detail: str = ""


class AuxiliaryReplied(EntryBody, frozen=True, tag="errand_done"):
    """The model has replied to an auxiliary request. Any result of that is in the entries that follow."""

    tokens: Tokens | None = None


class ModelRequestFailed(EntryBody, frozen=True, tag="attempt_failed"):
    """A request to the model failed, or could not be made.

    It is `free` if the provider cannot have billed it. `kept` is streamed text that stays in the conversation. With
    `fallback`, the next model of the chain takes over.
    """

    reason: str
    message: str
    free: bool = False
    retry_at: float | None = None
    fallback: bool = False
    kept: str = ""


class Reminded(EntryBody, frozen=True, tag="reminded"):
    """The model's answer was not usable. `text` tells it so, unless a call's result already does."""

    text: str = ""


class Answered(EntryBody, frozen=True, tag="answered"):
    """The run has a whole, valid answer. It is `output` if that is given, and otherwise the last reply's text."""

    output: str | None = None


class ApprovalRequested(EntryBody, frozen=True, tag="asked"):
    """A person is asked to decide about a call.

    `defaults` are those of the tool's schema, and `pinned` those that this call takes: see `core/defaults.py`.
    `fingerprint` stands for the validated values, and `digest` for what a `BoundPreview` covered.
    """

    approval: str
    call: str
    kind: ApprovalKind
    tool: str
    effect: Effect
    arguments: str
    preview: str = ""
    deadline: float | None = None
    defaults: str = "{}"
    pinned: str = ""
    fingerprint: str = ""
    digest: str | None = None
    aliases: tuple[str, ...] = ()
    caller_may_approve: bool = False
    agent: str = ""  # The one that asks. If it is empty, that is the agent of `Submitted`.
    # These are set if the call has paused: its tool's progress, and its question with the answer's JSON schema.
    memo: str | None = None
    question: str = ""
    form: str | None = None

    def shown(self, edited: str | None = None, pinned: str = "") -> dict[str, Any]:
        """Return every argument that the call would run with: those that were given, and then the defaults."""
        given = fill_in(json_arguments(edited or self.arguments), decode_defaults(pinned or self.pinned))
        return given | json_arguments(self.defaults) | given


class CallIntent(EntryBody, frozen=True, tag="call_started"):
    """A call is about to start. Once this is on disk, the call may have had its effect.

    `child` is a subagent's run. `repeats` holds the keys of the interrupted calls that this one does again.
    `pinned` holds the defaults that the omitted arguments took.
    """

    call: str
    tool: str
    arguments: str
    key: str
    effect: Effect = "write"
    usd: float = 0
    child: str | None = None
    repeats: tuple[str, ...] = ()
    wrapped: bool = False
    pinned: str = ""


class ChangesRecorded(EntryBody, frozen=True, tag="recorded"):
    """A call has changed these things, or is about to. `caveats` name what it may have changed irreversibly.

    A `memo` is the call wrapper's record of how things were before the call. The changes then follow in a later entry.
    """

    call: str
    changes: tuple[Change, ...] = ()
    caveats: tuple[str, ...] = ()
    memo: Any = None


class CallDeferred(EntryBody, frozen=True, tag="call_deferred"):
    """A call's tool has returned, and the call waits under `key`, but no longer than `deadline`.

    `metadata` is JSON, and `schema` the JSON schema of the result. `notes` are as in `CallEnded`. The entry is
    repeated if a result did not fit the tool's type, and `rejected` then says why. If it is `screened`, the result
    is for the model only once result hooks have passed it.
    """

    call: str
    tool: str
    key: str
    kind: WaitKind = "result"
    effect: Effect = "write"
    arguments: str = "{}"
    note: str = ""
    deadline: float | None = None
    metadata: str = "{}"
    schema: str | None = None
    notes: dict[str, str] | None = None
    rejected: str = ""
    screened: bool = False


class CallSuspended(EntryBody, frozen=True, tag="call_suspended"):
    """The subagent behind this call waits, but no longer than `until`."""

    call: str
    until: float | None = None


class CallEnded(EntryBody, frozen=True, tag="call_ended"):
    """A call has its result.

    `interrupted` and `uncertain` are what a subagent's run leaves to its parent. If the subagent only ran out of its
    tree's budget, the call is `resumable`, and `Resumed` opens it again. A denied call has no intent, so its
    `arguments` are here for the audit.
    """

    call: str
    tool: str
    parts: tuple[Content, ...]
    outcome: Outcome = "ok"
    notes: dict[str, str] | None = None
    interrupted: tuple[Interruption, ...] = ()
    uncertain: tuple[Interruption, ...] = ()
    resumable: bool = False
    arguments: str | None = None


class CallProposed(EntryBody, frozen=True, tag="call_proposed"):
    """A workflow's function asks for a call, as a model does in its reply."""

    call: str
    tool: str
    arguments: str


class HookRan(EntryBody, frozen=True, tag="hooked"):
    """A hook has ruled on a value at the point `on`.

    The last hook to pass the arguments of a `call` also gives the `arguments` that the hooks left.
    """

    hook: str
    on: str
    ruling: Literal["passed", "replaced", "retry", "stopped", "raised"]
    message: str = ""
    call: str = ""
    arguments: str = ""


class Paused(EntryBody, frozen=True, tag="paused"):
    """The run waits, and has no owner."""


class GaveWay(EntryBody, frozen=True, tag="gave_way"):
    """The run starts nothing more until a run that overtakes it has had its turn."""


class Released(EntryBody, frozen=True, tag="released"):
    """The owner closed, and put the run back in the queue."""


class Ended(EntryBody, frozen=True, tag="ended"):
    """The run has ended. `output` is the answer's text, or its JSON if `structured`."""

    status: Ending
    reason: str | None = None
    message: str = ""
    output: str | None = None
    structured: bool = False


# The entry types of the journal itself, by what they are about. `loop/state/` folds each group with one exhaustive
# `match`. A feature lists its own types in its `Feature`.

ThreadEntry: TypeAlias = (
    Imported
    | Forked
    | Rewound
    | NoticeAdded
    | CompactionWanted
    | Compacted
    | CompactionFailed
    | JobQueued
    | JobDone
    | GrantRevoked
)
RunEntry: TypeAlias = (
    Submitted
    | MessageReceived
    | Started
    | HandoffMade
    | ContextChanged
    | Paused
    | GaveWay
    | Released
    | Crashed
    | Halted
    | Ended
    | Resumed
    | TermsChanged
    | InnerRunStarted
    | Preempted
)
TurnEntry: TypeAlias = (
    MessageRead
    | MessageCarriedOver
    | ModelRequested
    | ModelReplied
    | AuxiliaryReplied
    | ModelRequestFailed
    | Reminded
    | Answered
    | CallProposed
    | HookRan
)
CallEntry: TypeAlias = (
    ApprovalRequested
    | ApprovalResolved
    | CallIntent
    | ChangesRecorded
    | CallDeferred
    | CallResolved
    | CallSuspended
    | CallWoken
    | CallEnded
    | LateOutcome
)
ENTRY_TYPES: tuple[type[EntryBody], ...] = get_args(ThreadEntry | RunEntry | TurnEntry | CallEntry)
