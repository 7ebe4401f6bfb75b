"""The state of one run."""

from typing import Any, TypeAlias

import msgspec

from backstay.core.budget import Budget
from backstay.core.hooks import Point
from backstay.core.messages import Content
from backstay.journal import entries as e
from backstay.journal.ledger import Tally
from backstay.journal.runs import RunRecord, RunStatus
from backstay.loop import repetition, withheld_replies
from backstay.loop.state.call import CallState, Finished, Wait

MAX_TITLE = 200

# Something that went wrong on the way to a reply: the request failed, or shaping its prompt did.
Setback: TypeAlias = e.ModelRequestFailed | e.CompactionFailed


class RunState(msgspec.Struct):
    """One run. Its fields hold only immutable values, so a shallow copy is a full one."""

    id: str
    submitted: e.Submitted
    # The position and the time of its first entry.
    first: int
    created: float
    budget: Budget | None
    model: list[dict[str, Any]] | None
    notify: tuple[e.Notify, ...]
    status: RunStatus = "queued"
    title: str | None = None
    instructions: str | None = None
    # The agent that a handoff has given it to, if any, and how many handoffs it has made itself.
    agent: str = ""
    handoffs: int = 0
    # See `Started.screened_by`.
    screened_by: str = ""
    # Its context as JSON, and the position of the entry that has it.
    context: str = "null"
    context_at: int = 0
    # The points at which its agent has hooks.
    screened: tuple[Point, ...] = ()

    # The caller's messages that the model has not read, and whether a hook has refused the oldest of them.
    inbox: tuple[tuple[Content, ...], ...] = ()
    refused: bool = False
    # The numbers, in the conversation, of the caller's messages that the model has read. The first is the prompt.
    read_numbers: tuple[int, ...] = ()
    # Whether a run above this one was sent a message, or shares its thread.
    preempted: bool = False

    # Whether another run may pass it: from when it waits, or gives way, until it is started again.
    is_paused: bool = False
    gave_way: bool = False
    # Whether its turn is among the messages already, with pending results. See `pending.py`.
    is_set_aside: bool = False
    # Whether it has passed another run or been passed, and whether the model has replied to it.
    shares_thread: bool = False
    has_reply: bool = False

    # In a turn, first an attempt is open, and then its reply awaits validation or its calls await their results.
    # An attempt is kept with the ledger slot in which its cost is held.
    attempt: tuple[int, e.ModelRequested] | None = None
    reply: e.ModelReplied | None = None
    calls: tuple[CallState, ...] = ()
    # The finished calls whose results have not been sent to the model yet.
    last_turn: tuple[CallState, ...] = ()
    # The limit that lowered the output of the latest attempt, if one did.
    clamp: str = ""
    answer: e.Answered | None = None
    # What the model must be told about its last reply, and how many replies in a row were unusable.
    reminder: str = ""
    reminders: int = 0

    # How many models of the chain were given up, how often the current one was retried, and when it next may be.
    fallbacks: int = 0
    failures: int = 0
    retry_at: float = 0
    # What has gone wrong since the last reply or resume, and how many of these came before the prompt last changed.
    # The loop only keeps them. The `PromptShaper` reads what it needs from them.
    setbacks: tuple[Setback, ...] = ()
    setbacks_before_reshaping: int = 0

    # Its latest calls since its first write, and the thread's `calls_made` when the model was told that it loops.
    recent_calls: repetition.History = ()
    warned_at: int = 0
    interrupted: tuple[e.Interruption, ...] = ()

    # `halt` says that the run must end, and `ended` that it has.
    halt: e.Halted | None = None
    ended: e.Ended | None = None
    # How many times in a row its process has died with no progress.
    crashes: int = 0

    spent: Tally = Tally()
    # Whether a subagent or an inner run spends under its budget too.
    delegated: bool = False
    # The seconds that it ran before it last left the queue, when that was, and when its owner last wrote an entry.
    elapsed: float = 0
    since: float = 0
    last_seen: float = 0

    @property
    def active_agent(self) -> str:
        """The name of the agent that has the run now."""
        return self.agent or self.submitted.agent

    @property
    def mark(self) -> str:
        """The name under which its replies are withheld. It stands for the output hooks that apply to them."""
        return self.screened_by or self.submitted.agent

    def call(self, call: str) -> CallState | None:
        """Return the call with this id, or None if it is not open."""
        for each in self.calls:
            if each.call.id == call and not isinstance(each.phase, Finished):
                return each
        return None

    @property
    def open_calls(self) -> list[CallState]:
        """The calls of its turn that have no result."""
        return [each for each in self.calls if not isinstance(each.phase, Finished)]

    @property
    def has_started(self) -> bool:
        """Whether it has ever left the queue."""
        return self.instructions is not None or self.handoffs > 0

    @property
    def is_active(self) -> bool:
        """Whether it is in the middle of its work, so that no other run may use the conversation."""
        return self.status == "running" or (self.has_started and not (self.is_paused or self.ended))

    @property
    def due(self) -> float | None:
        """The earliest deadline of its waits, at which the run must be driven even though nobody has decided."""
        deadlines = []
        for each in self.calls:
            if isinstance(each.phase, Wait) and each.phase.deadline:
                deadlines.append(each.phase.deadline)
        return min(deadlines) if deadlines else None

    @property
    def reopens_calls(self) -> bool:
        """Whether it is a workflow that is ending for now. The calls that this closes open again if it is resumed."""
        return self.submitted.workflow and self.halt is not None and self.halt.status != "cancelled"

    def withhold(self, message: withheld_replies.M) -> withheld_replies.M:
        """Return the message, marked as withheld from the caller if the run has output hooks."""
        if "output" in self.screened:
            return withheld_replies.marked(message, self.mark)
        return message

    def record(self, thread: str, last: e.Entry) -> RunRecord:
        """Return the run's row for the index of runs, as of its entry `last`."""
        submitted = self.submitted
        return RunRecord(
            id=self.id,
            thread=thread,
            agent=submitted.agent,
            caller=submitted.caller,
            status=self.status,
            title=self.title or "",
            created=self.created,
            updated=last.at,
            first=self.first,
            last=last.position,
            group=submitted.group,
            interrupted=self.interrupted,
            definition=submitted.definition,
            enclosure=submitted.enclosure,
            screened=self.screened,
            handed_to=self.agent,
            context_at=self.context_at,
        )
