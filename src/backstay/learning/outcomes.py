"""What is known of how runs went. Each note is deleted with its run's thread."""

from collections.abc import Iterable

from msgspec import field
from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.core.messages import Value
from backstay.journal import memories, runs
from backstay.journal.records import Records
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection

PASS = 0.5
# How many scored runs are looked back on, and how many of those are compared for one agent and tenant.
LATEST, WINDOW = 10_000, 1000


class OutcomeRecord(Value, frozen=True):
    """It is `pending` until it has been examined since the last news. `examiner` is the owner that is scoring it.

    `rated`: a person gave the score. `excused`: a passing fault may explain it. `taught`: it suggested a new skill.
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


def note_of(db: Connection, run: RunRecord) -> OutcomeRecord:
    return OUTCOMES.get(db, run.caller.tenant or "", run.id) or blank(run)


def blank(run: RunRecord) -> OutcomeRecord:
    return OutcomeRecord(run.id, run.thread, run.agent, run.caller, run.definition)


def keep(db: Connection, note: OutcomeRecord) -> None:
    scored = "" if note.score is None else "scored"
    state = "unscored" if note.unscored else "pending" if note.pending else ""
    OUTCOMES.put(db, note.tenant, note.run, note, parent=scored, state=state, thread=note.thread)
    if scored:
        memories.rate(db, note.run, note.score)


def scored(db: Connection, tenant: str | None) -> list[OutcomeRecord]:
    return OUTCOMES.newest(db, tenant, parent="scored", limit=LATEST)


def note_end(db: Connection, run: str) -> None:
    """Called within the commit that ends a run, so that no crash can come between the two."""
    if record := runs.find(db, run):
        note = note_of(db, record)
        keep(db, replace(note, pending=True, unscored=not note.rated))


def note_undo(db: Connection, undone: Iterable[RunRecord], *, redo: bool) -> None:
    """Whichever process undoes a run, one that learns will hear of it."""
    for run in undone:
        if note := OUTCOMES.get(db, run.caller.tenant or "", run.id):
            keep(db, replace(note, pending=True, undone=not redo))
