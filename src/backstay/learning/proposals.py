"""Stored proposals, and the steps from one status to the next.

A proposal goes drafting -> testing -> (waiting ->) adopting -> accepted, or ends as rejected or skipped. Each step
is one transaction and the record says which is next, so any process can continue after a crash.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import field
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
from backstay.learning.proposer import SkillChange
from backstay.learning.run_summary import RunSummary, summarize
from backstay.learning.settings import Learning
from backstay.learning.versions import SkillLocation
from backstay.learning.views import CaseResult, Evidence, Proposal, Results, Stage, Version, skill_diff
from backstay.skills import format

UNFINISHED: tuple[Stage, ...] = ("drafting", "testing")


class ProposalRecord(Value, frozen=True):
    """A proposal, with all that is needed to continue it.

    Until a new skill is drafted, `location.path` is the folder that it will go in. The gate replays the runs in
    `cases`, uses the host's cases whose ids are in `own_cases`, and may spend `budget`. `callers` names everyone
    whose words the proposer reads, in the evidence or in a rejected edit. `rivals` are the other candidates, until
    the gate has chosen one.
    """

    proposal: Proposal
    location: SkillLocation = field(name="home")
    definition: str | None = None
    old: bytes | None = None
    new: bytes | None = None
    owner: str = ""
    cases: tuple[str, ...] = ()
    own_cases: tuple[str, ...] = ()
    budget: Budget | None = None
    callers: tuple[str, ...] = ()
    rivals: "tuple[ProposalRecord, ...]" = ()

    def but(self, **changes: Any) -> "ProposalRecord":
        """Return a copy in which these fields of the proposal are changed."""
        return replace(self, proposal=dataclasses.replace(self.proposal, **changes))


PROPOSALS = Records("proposal", ProposalRecord)


def save(db: Connection, record: ProposalRecord) -> ProposalRecord:
    PROPOSALS.put(
        db,
        record.location.tenant,
        record.proposal.id,
        record,
        parent=record.location.name,
        state=record.proposal.status,
    )
    return record


def find(db: Connection, tenant: str | None, id: str) -> ProposalRecord | None:
    """Return the proposal with this id, or None. If `tenant` is None, it may be any tenant's."""
    tenants = db.execute("SELECT tenant FROM records WHERE kind = ? AND id = ?", (PROPOSALS.kind, id))
    return next((PROPOSALS.get(db, each, id) for (each,) in list(tenants) if tenant in (None, each)), None)


def unfinished(db: Connection, tenant: str | None) -> list[ProposalRecord]:
    """Return the proposals that are still to be drafted or tested, of one tenant or of all."""
    return [record for state in UNFINISHED for record in PROPOSALS.newest(db, tenant, state=state)]


def to_adopt(db: Connection) -> list[ProposalRecord]:
    """Return the proposals that are accepted but not yet written to their skills, oldest first."""
    return PROPOSALS.newest(db, state="adopting")[::-1]


def pieces_of(db: Connection, record: ProposalRecord, tenant: str | None = None) -> list[EvidenceRecord]:
    """Return the evidence that a proposal used, oldest first."""
    return EVIDENCE.newest(db, tenant, parent=record.proposal.id, state="used")[::-1]


def summaries_of(db: Connection, evidence: Sequence[Evidence]) -> dict[str, RunSummary]:
    ids = dict.fromkeys(run for each in evidence for run in each.runs)
    return {id: summarize(db, run) for id in ids if (run := runs.find(db, id))}


def view(db: Connection, record: ProposalRecord, tenant: str | None, *, detailed: bool = True) -> Proposal:
    """Return a proposal with its evidence. Given a `tenant`, only that tenant's evidence is included.

    The runs are read from the journal each time, so a deleted thread leaves no copy.
    """
    evidence = [each.evidence for each in pieces_of(db, record, tenant)]
    texts = {id: f"Run {id}\n{summary.text}" for id, summary in summaries_of(db, evidence if detailed else ()).items()}
    told = (
        dataclasses.replace(each, detail="\n\n".join(texts[id] for id in each.runs if id in texts)) for each in evidence
    )
    return dataclasses.replace(record.proposal, evidence=tuple(told))


def apply_answer(db: Connection, record: ProposalRecord, answer: SkillChange, learning: Learning) -> ProposalRecord:
    """Return the record with the proposer's change in it, ready for the gate. Raises `EditRefused`."""
    if answer.declined:
        raise EditRefused(answer.declined)
    try:
        location, content = _edited_skill(record, answer) if record.old else _new_skill(db, record, answer)
        past = versions.history(db, location)
        old, new = versions.text_of(record.old), versions.text_of(content)
        by_hand = [each for each in past if record.old and each.version.trigger in versions.BY_HAND]
        checks.check(old, new, len(versions.text_of(by_hand[-1].content)) if by_hand else 0)
        skill = location.parse(content)
        pieces = pieces_of(db, record)
        content = versions.numbered(db, location, content)
        version = location.parse(content).version
    except (InvalidInput, UnicodeError) as error:
        raise EditRefused(f"The result would not be a skill: {error}") from None
    summaries = summaries_of(db, [each.evidence for each in pieces]).values()
    said = "\n".join([*(each.said for each in pieces), *(text for each in summaries for text in each.said)])
    steps = [step for each in summaries for step in each.steps]
    output, done = "\n".join(each.result for each in steps), "\n".join(each.arguments for each in steps)
    found = dict(checks.concerns(old, new, said, output, done))
    if by_hand and mode_of(skill) != "auto":
        found["handwritten"] = "It changes a skill that a person wrote."
    concerns = [text for kind, text in found.items() if kind not in learning.unreviewed]
    if record.callers:  # no filter can tell what is private, or know it in other words
        whose = ", ".join(record.callers)
        concerns.append(f"It draws on runs of {whose}, and others load this skill. Look for private data.")
    record = replace(record, location=location, new=content).but(
        skill=location.name,
        version=version,
        diff=skill_diff(location.name, old, versions.text_of(content)),
        concerns=tuple(concerns),
        status="testing",
    )
    if found.get("tool-output") in concerns:  # In the gate, the agent would act on the planted text.
        return record.but(status="waiting", verdict="unproven", reason="It was not tried: a tool may have planted it.")
    return record


def mode_of(skill: format.Skill) -> str:
    """Return the `learning` value of a skill's metadata, such as "auto" or "off"."""
    return str(skill.metadata.get("learning", "")).strip().lower()


def _edited_skill(record: ProposalRecord, answer: SkillChange) -> tuple[SkillLocation, bytes]:
    assert record.old
    form, text = format.decode(record.old)
    if form.encode(text) != record.old:
        raise EditRefused("The skill's file ends in the middle of a character. Save it again as UTF-8.")
    if form.newline == "\r":
        return record.location, form.encode(apply_edits(text.replace("\r", "\n"), answer.edits).replace("\n", "\r"))
    return record.location, form.encode(apply_edits(text, answer.edits))


def _new_skill(db: Connection, record: ProposalRecord, answer: SkillChange) -> tuple[SkillLocation, bytes]:
    assert answer.draft
    name, folder = answer.draft.name, record.location.path
    location = SkillLocation(name, record.location.tenant, folder and str(Path(folder, name, "SKILL.md")))
    if (folder and Path(folder, name).exists()) or location.read(db):
        raise EditRefused(f"It drafted a skill named {name!r}, and that name is taken.")
    return location, format.render(name, answer.draft.description, answer.draft.body())


def judged(record: ProposalRecord, found: Comparison) -> ProposalRecord:
    """Return the record with the gate's results, and the status that follows from them."""

    def passed(score: float | None) -> bool | None:
        return None if score is None else score >= PASS

    pairs = tuple(
        CaseResult(each.case, passed(each.old.score), passed(each.new.score), each.new.cause or each.old.cause)
        for each in found.pairs
    )
    results = Results(
        summary=found.reason,
        wins=found.wins,
        losses=found.losses,
        ties=found.ties,
        inconclusive=found.inconclusive,
        usd=found.usd,
        pairs=pairs,
    )
    reason = found.reason
    if found.verdict == "accepted" and not record.proposal.concerns:
        status = "adopting"
    elif found.verdict == "rejected":
        status = "rejected"
    else:
        status = "waiting"
        reason = " ".join([reason, *record.proposal.concerns])
    return record.but(status=status, verdict=found.verdict, results=results, reason=reason)


def adopt(db: Connection) -> None:
    """Write the accepted proposals to their skills.

    The status "adopting" is committed first, so a crash between the decision and the write loses nothing.
    """
    for record in to_adopt(db):
        proposal = record.proposal
        version = Version(
            skill=proposal.skill,
            trigger=proposal.trigger,
            reason=proposal.diagnosis,
            runs=proposal.runs,
            verdict=proposal.verdict,
            proposal=proposal.id,
            by=proposal.decided_by,
        )
        try:
            versions.write(db, record.location, record.old, record.new, version)
        except RunConflict as error:
            save(db, record.but(status="skipped", reason=str(error)))
        except InvalidInput as error:
            save(db, record.but(status="waiting", reason=str(error)))
        else:
            save(db, record.but(status="accepted"))


def notice(db: Connection, location: SkillLocation) -> bytes | None:
    """Return a skill's current content, and skip any waiting proposal that edits other content."""
    adopt(db)
    content = versions.notice(db, location)
    for record in PROPOSALS.newest(db, location.tenant, parent=location.name, state="waiting"):
        if record.location == location and record.old != content:
            save(db, record.but(status="skipped", reason="The skill was edited meanwhile, and stays as it is."))
    return content
