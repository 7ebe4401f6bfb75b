"""What users are told of learning. These values are also stored: add fields only with defaults."""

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
    """How a run went. `skills` has the digest of each skill that it loaded. `by` last gave feedback."""

    run: str
    score: float | None = None
    correction: str = ""
    source: Literal["feedback", "scorer", ""] = ""
    skills: Mapping[str, str] = field(default_factory=dict, hash=False)
    by: str = ""


@dataclass(frozen=True)
class SkillInfo:
    """`text` is the whole SKILL.md. A stored skill has no `path`, and only such a one is `editable`."""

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
    """A reason to change a skill, or with no `skill` to write one. `detail` is its runs as the proposer reads them."""

    id: str
    trigger: Trigger
    skill: str
    runs: tuple[str, ...]
    summary: str
    detail: str = ""
    at: datetime = field(default_factory=now)


@dataclass(frozen=True)
class Skip:
    subject: str
    reason: str


@dataclass(frozen=True)
class CaseResult:
    """Whether each version passed one case. None is inconclusive."""

    case: str
    old: bool | None
    new: bool | None
    note: str = ""


@dataclass(frozen=True)
class Results:
    """`wins` are the pairs in which the new version scored higher, and `losses` those in which the old one did."""

    summary: str
    wins: int
    losses: int
    ties: int
    inconclusive: int
    usd: float | None
    pairs: tuple[CaseResult, ...]


@dataclass(frozen=True)
class Proposal:
    """One change to a skill. `verdict` is the gate's, `concerns` say why a person must approve it whatever that is."""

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


def skill_diff(name: str, old: str, new: str) -> str:
    """Return the unified diff between two texts of a skill."""
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    lines = difflib.unified_diff(before, after, f"a/{name}/SKILL.md", f"b/{name}/SKILL.md", lineterm="")
    return "".join(f"{line}\n" for line in lines)


@dataclass(frozen=True)
class Version:
    """One step in a skill's history. `scored` runs loaded this text, and `passed` of them.

    `dropped` is set if that is significantly worse than the version before.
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
    """The evidence that is queued, the proposals that were worked on, and what was passed over."""

    evidence: tuple[Evidence, ...] = ()
    proposals: tuple[Proposal, ...] = ()
    skipped: tuple[Skip, ...] = ()
