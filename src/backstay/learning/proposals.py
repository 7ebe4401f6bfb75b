"""A proposal's course: drafting -> testing -> (waiting ->) adopting -> accepted, or else rejected or skipped.

Each step is one transaction, and the record says which is next, so any process can go on after a crash.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from backstay.core.budget import Budget
from backstay.core.errors import InvalidInput, RunConflict
from backstay.core.messages import Value
from backstay.evals.comparison import Comparison
from backstay.journal import runs
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.learning import checks, versions
from backstay.learning.edits import EditRefused, apply_edits
from backstay.learning.evidence import EVIDENCE, EvidenceRecord
from backstay.learning.outcomes import PASS
from backstay.learning.proposer import MIN_CONFIDENCE, ProposerAnswer
from backstay.learning.run_summary import RunSummary, story_of
from backstay.learning.settings import Learning
from backstay.learning.versions import SkillLocation
from backstay.learning.views import CaseResult, Evidence, Proposal, Results, Stage, Version, skill_diff
from backstay.skills import format

UNFINISHED: tuple[Stage, ...] = ("drafting", "testing")


class ProposalRecord(Value, frozen=True):
    """A proposal, and what it takes to carry on with it. Until a new skill is drafted, `home.path` is its folder.

    The gate forks the runs in `cases`, uses those of the host's cases whose ids are in `own_cases`, and has `budget`.
    `callers` names those whose words the proposer reads, in the evidence or in a rejected edit.
    """

    proposal: Proposal
    home: SkillLocation
    definition: str | None = None
    old: bytes | None = None
    new: bytes | None = None
    owner: str = ""
    cases: tuple[str, ...] = ()
    own_cases: tuple[str, ...] = ()
    budget: Budget | None = None
    callers: tuple[str, ...] = ()

    def but(self, **changes: Any) -> "ProposalRecord":
        return replace(self, proposal=dataclasses.replace(self.proposal, **changes))


PROPOSALS = Records("proposal", ProposalRecord)


def save(db: Connection, work: ProposalRecord) -> ProposalRecord:
    PROPOSALS.put(db, work.home.tenant, work.proposal.id, work, parent=work.home.name, state=work.proposal.status)
    return work


def find(db: Connection, tenant: str | None, id: str) -> ProposalRecord | None:
    """With no tenant, whoever's it is."""
    tenants = db.execute("SELECT tenant FROM records WHERE kind = ? AND id = ?", (PROPOSALS.kind, id))
    return next((PROPOSALS.get(db, each, id) for (each,) in list(tenants) if tenant in (None, each)), None)


def unfinished(db: Connection, tenant: str | None) -> list[ProposalRecord]:
    """Return the proposals that are still to be drafted or tested, of one tenant or of all."""
    return [record for state in UNFINISHED for record in PROPOSALS.newest(db, tenant, state=state)]


def to_adopt(db: Connection) -> list[ProposalRecord]:
    """Return the proposals that are accepted but not yet written to their skills, oldest first."""
    return PROPOSALS.newest(db, state="adopting")[::-1]


def pieces_of(db: Connection, work: ProposalRecord, tenant: str | None = None) -> list[EvidenceRecord]:
    return EVIDENCE.newest(db, tenant, parent=work.proposal.id, state="used")[::-1]


def stories_of(db: Connection, evidence: Sequence[Evidence]) -> dict[str, RunSummary]:
    ids = dict.fromkeys(run for each in evidence for run in each.runs)
    return {id: story_of(db, record) for id in ids if (record := runs.find(db, id))}


def view(db: Connection, work: ProposalRecord, tenant: str | None, *, detailed: bool = True) -> Proposal:
    """The runs are read from the journal each time, so a deleted thread leaves no copy. A `tenant` sees its own."""
    evidence = [each.evidence for each in pieces_of(db, work, tenant)]
    texts = {id: f"Run {id}\n{story.text}" for id, story in stories_of(db, evidence if detailed else ()).items()}
    told = (dataclasses.replace(x, detail="\n\n".join(texts[id] for id in x.runs if id in texts)) for x in evidence)
    return dataclasses.replace(work.proposal, evidence=tuple(told))


def drafted(db: Connection, work: ProposalRecord, answer: ProposerAnswer, learning: Learning) -> ProposalRecord:
    """The answer as a change that is ready for the gate. Raises `EditRefused`."""
    if not answer.applicable:
        raise EditRefused(f"The proposer found the evidence not applicable. {work.proposal.diagnosis}".strip())
    if answer.confidence < MIN_CONFIDENCE:
        raise EditRefused(f"The proposer's confidence is {answer.confidence:g}, which is under {MIN_CONFIDENCE}.")
    try:
        home, content = _edited(work, answer) if work.old else _written(db, work, answer)
        past, old, new = versions.history(db, home), versions.text_of(work.old), versions.text_of(content)
        by_hand = [each for each in past if work.old and each.version.trigger in versions.BY_HAND]
        checks.check(old, new, len(versions.text_of(by_hand[-1].content)) if by_hand else 0)
        skill, pieces = home.parse(content), pieces_of(db, work)
        version = home.parse(content := versions.numbered(db, home, content)).version
    except (InvalidInput, UnicodeError) as error:
        raise EditRefused(f"The result would not be a skill: {error}") from None
    stories = stories_of(db, [each.evidence for each in pieces]).values()
    said = "\n".join([*(each.said for each in pieces), *(text for each in stories for text in each.said)])
    steps = [step for each in stories for step in each.steps]
    output, done = "\n".join(each.result for each in steps), "\n".join(each.arguments for each in steps)
    found = dict(checks.concerns(old, new, said, output, done))
    if by_hand and mode_of(skill) != "auto":
        found["handwritten"] = "It changes a skill that a person wrote."
    concerns = [text for kind, text in found.items() if kind not in learning.unreviewed]
    if work.callers:  # no filter can tell what is private, or know it in other words
        whose = ", ".join(work.callers)
        concerns.append(f"It draws on runs of {whose}, and others load this skill. Look for private data.")
    work = replace(work, home=home, new=content).but(
        skill=home.name,
        version=version,
        diff=skill_diff(home.name, old, versions.text_of(content)),
        concerns=tuple(concerns),
        status="testing",
    )
    if found.get("tool-output") in concerns:  # in the gate, the agent would act on it
        return work.but(status="waiting", verdict="unproven", reason="It was not tried: a tool may have planted it.")
    return work


def mode_of(skill: format.Skill) -> str:
    return str(skill.metadata.get("learning", "")).strip().lower()


def _edited(work: ProposalRecord, answer: ProposerAnswer) -> tuple[SkillLocation, bytes]:
    assert work.old
    form, text = format.decode(work.old)
    if form.encode(text) != work.old:
        raise EditRefused("The skill's file ends in the middle of a character. Save it again as UTF-8.")
    if form.newline == "\r":
        return work.home, form.encode(apply_edits(text.replace("\r", "\n"), answer.edits).replace("\n", "\r"))
    return work.home, form.encode(apply_edits(text, answer.edits))


def _written(db: Connection, work: ProposalRecord, answer: ProposerAnswer) -> tuple[SkillLocation, bytes]:
    assert answer.draft
    name, folder = answer.draft.name, work.home.path
    home = SkillLocation(name, work.home.tenant, folder and str(Path(folder, name, "SKILL.md")))
    if (folder and Path(folder, name).exists()) or home.read(db):
        raise EditRefused(f"It drafted a skill named {name!r}, and that name is taken.")
    return home, format.render(name, answer.draft.description, answer.draft.body())


def judged(work: ProposalRecord, found: Comparison) -> ProposalRecord:
    def passed(score: float | None) -> bool | None:
        return None if score is None else score >= PASS

    pairs = tuple(
        CaseResult(x.case, passed(x.old.score), passed(x.new.score), x.new.cause or x.old.cause) for x in found.pairs
    )
    results = Results(found.reason, found.wins, found.losses, found.ties, found.inconclusive, found.usd, pairs)
    is_clear = found.verdict == "accepted" and not work.proposal.concerns
    status = "adopting" if is_clear else "rejected" if found.verdict == "rejected" else "waiting"
    reason = " ".join([found.reason, *(work.proposal.concerns if status == "waiting" else ())])
    return work.but(status=status, verdict=found.verdict, results=results, reason=reason)


def adopt(db: Connection) -> None:
    """Write what was accepted. That it is to be written is on disk first, so a kill between the two loses nothing."""
    for work in to_adopt(db):
        asked = work.proposal
        version = Version(
            asked.skill, asked.trigger, asked.diagnosis, asked.runs, asked.verdict, asked.id, asked.decided_by
        )
        try:
            versions.write(db, work.home, work.old, work.new, version)
        except RunConflict as error:
            save(db, work.but(status="skipped", reason=str(error)))
        except InvalidInput as error:
            save(db, work.but(status="waiting", reason=str(error)))
        else:
            save(db, work.but(status="accepted"))


def notice(db: Connection, home: SkillLocation) -> bytes | None:
    """The skill as it is now. A proposal that waits with an edit of some other text is of no more use."""
    adopt(db)
    content = versions.notice(db, home)
    for work in PROPOSALS.newest(db, home.tenant, parent=home.name, state="waiting"):
        if work.home == home and work.old != content:
            save(db, work.but(status="skipped", reason="The skill was edited meanwhile, and stays as it is."))
    return content
