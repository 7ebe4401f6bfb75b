"""Stored outcomes of runs. Each is deleted with its run's thread."""

from collections.abc import Iterable

from msgspec import field
from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.core.messages import Value
from backstay.journal import runs
from backstay.journal.records import Records
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.memory import memories

PASS = 0.5
# How many of the newest scored runs are read, and how many of those are compared for one agent and tenant.
LATEST = 10_000
WINDOW = 1000


class OutcomeRecord(Value, frozen=True):
    """What is known of how one run went.

    It is `pending` until it has been examined since it last changed, and `examiner` is the process that is scoring
    it. It is `rated` if a person gave the score, `excused` if a transient fault may explain it, and `taught` once it
    has suggested a new skill.
    """

    run: str
    thread: str
    agent: str
    caller: Caller
    definition: str | None = None
    pending: bool = False
    examiner: str = ""
    unscored: bool = False
    score: float | None = None
    rated: bool = False
    rater: str = ""
    corrections: tuple[str, ...] = ()
    undone: bool = False
    request: str = ""
    tools: tuple[str, ...] = ()
    skills: dict[str, str] = field(default_factory=dict)
    excused: bool = False
    taught: bool = False

    @property
    def tenant(self) -> str:
        return self.caller.tenant or ""


OUTCOMES = Records("outcome", OutcomeRecord)


def outcome_of(db: Connection, run: RunRecord) -> OutcomeRecord:
    """Return the run's stored outcome, or a blank one."""
    return OUTCOMES.get(db, run.caller.tenant or "", run.id) or blank(run)


def blank(run: RunRecord) -> OutcomeRecord:
    """Return an outcome that only identifies the run."""
    return OutcomeRecord(run.id, run.thread, run.agent, run.caller, run.definition)


def keep(db: Connection, outcome: OutcomeRecord) -> None:
    """Store an outcome, and pass its score on to the memories of its run."""
    scored = "" if outcome.score is None else "scored"
    state = "unscored" if outcome.unscored else "pending" if outcome.pending else ""
    OUTCOMES.put(db, outcome.tenant, outcome.run, outcome, parent=scored, state=state, thread=outcome.thread)
    if scored:
        memories.rate(db, outcome.run, outcome.score)


def scored(db: Connection, tenant: str | None) -> list[OutcomeRecord]:
    """Return the newest outcomes that have a score, of one tenant or of all."""
    return OUTCOMES.newest(db, tenant, parent="scored", limit=LATEST)


def record_end(db: Connection, run: str) -> None:
    """Mark a run for scoring. This is called within the commit that ends it, so no crash can come between the two."""
    if record := runs.find(db, run):
        outcome = outcome_of(db, record)
        keep(db, replace(outcome, pending=True, unscored=not outcome.rated))


def record_undo(db: Connection, undone: Iterable[RunRecord], *, redo: bool) -> None:
    """Record that runs were undone or redone, so that a process with learning on examines them again."""
    for run in undone:
        if outcome := OUTCOMES.get(db, run.caller.tenant or "", run.id):
            keep(db, replace(outcome, pending=True, undone=not redo))
