"""The public values of learning. They are also stored, so add fields only with defaults."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from backstay.evals.verdicts import Verdict
from backstay.journal import clock

Trigger: TypeAlias = Literal["new", "repair", "correction", "better"]
Cause: TypeAlias = Trigger | Literal["found", "edited", "saved", "removed", "rollback"]
Stage: TypeAlias = Literal["drafting", "testing", "adopting", "waiting", "accepted", "rejected", "skipped"]


def now() -> datetime:
    return datetime.fromtimestamp(clock.now(), UTC)


@dataclass(frozen=True)
class Outcome:
    """How a run went.

    `skills` has the digest of each skill that the run loaded, and `by` is who last gave feedback.
    """

    run: str
    score: float | None = None
    correction: str = ""
    source: Literal["feedback", "scorer", ""] = ""
    skills: Mapping[str, str] = field(default_factory=dict, hash=False)
    by: str = ""


@dataclass(frozen=True)
class SkillInfo:
    """A skill as it is now.

    `text` is the whole SKILL.md. A skill that is kept in the store has no `path`, and only such a skill is
    `editable`.
    """

    name: str
    description: str
    version: str
    digest: str
    allowed_tools: tuple[str, ...] | None
    text: str
    path: str | None
    editable: bool


@dataclass(frozen=True)
class Evidence:
    """A reason to change a skill, or to write a new one if `skill` is empty.

    `detail` shows its runs as the proposer reads them.
    """

    id: str
    trigger: Trigger
    skill: str
    runs: tuple[str, ...]
    summary: str
    detail: str = ""
    at: datetime = field(default_factory=now)


@dataclass(frozen=True)
class Skip:
    """Something that a round of learning passed over, and the reason."""

    subject: str
    reason: str


@dataclass(frozen=True)
class CaseResult:
    """Whether the old and the new version passed one case. None means that the trial was inconclusive."""

    case: str
    old: bool | None
    new: bool | None
    note: str = ""


@dataclass(frozen=True)
class Results:
    """What the gate found when it compared the two versions of a skill.

    `wins` counts the pairs in which the new version scored higher, and `losses` those in which the old one did.
    """

    summary: str
    wins: int
    losses: int
    ties: int
    inconclusive: int
    usd: float | None
    pairs: tuple[CaseResult, ...]


@dataclass(frozen=True)
class Proposal:
    """One proposed change to a skill.

    `verdict` is the gate's. `concerns` are the reasons why a person must approve it, whatever the verdict.
    `candidates` is how many changes the gate had to choose among.
    """

    id: str
    skill: str
    agent: str
    tenant: str | None
    trigger: Trigger
    status: Stage = "drafting"
    verdict: Verdict | None = None
    reason: str = ""
    diagnosis: str = ""
    confidence: float | None = None
    diff: str = ""
    concerns: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    runs: tuple[str, ...] = ()
    results: Results | None = None
    version: str = ""
    decided_by: str = ""
    created_at: datetime = field(default_factory=now)
    candidates: int = 1


def skill_diff(name: str, old: str, new: str) -> str:
    """Return the unified diff between two texts of a skill."""
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    lines = difflib.unified_diff(before, after, f"a/{name}/SKILL.md", f"b/{name}/SKILL.md", lineterm="")
    return "".join(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class Version:
    """One version in a skill's history.

    `scored` is how many scored runs loaded this text, and `passed` is how many of those passed. `dropped` is set if
    that is significantly worse than for the version before.
    """

    skill: str
    trigger: Cause
    reason: str = ""
    runs: tuple[str, ...] = ()
    verdict: Verdict | None = None
    proposal: str | None = None
    by: str = ""
    at: datetime = field(default_factory=now)
    number: int = 0
    version: str = ""
    digest: str = ""
    text: str = ""
    diff: str = ""
    current: bool = False
    scored: int = 0
    passed: int = 0
    dropped: bool = False

    def diff_from(self, other: "Version") -> str:
        """Return the unified diff that turns another version's text into this one's."""
        return skill_diff(self.skill, other.text, self.text)


@dataclass(frozen=True)
class Report:
    """The result of a round of learning: the queued evidence, the proposals worked on, and what was skipped."""

    evidence: tuple[Evidence, ...] = ()
    proposals: tuple[Proposal, ...] = ()
    skipped: tuple[Skip, ...] = ()
