"""Erases what learning keeps of a person. A skill that was adopted keeps its text, which somebody has reviewed."""

import dataclasses

from msgspec.structs import replace

from backstay.engine.extensions import ErasedCaller
from backstay.evals.leftovers import TRIAL
from backstay.journal.store import Connection
from backstay.learning import outcomes, proposals
from backstay.learning.evidence import EVIDENCE
from backstay.learning.outcomes import OUTCOMES
from backstay.learning.proposals import PROPOSALS, ProposalRecord
from backstay.learning.versions import VERSIONS, VersionRecord

_ADOPTED = ("adopting", "accepted")


def erase_evidence(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    """Remove the person's evidence and corrections, and the proposals that were drafted from them."""
    rated = set()
    for outcome in OUTCOMES.newest(db, erased.tenant):
        if outcome.rater == erased.caller.id and not outcome.caller.is_same(erased.caller):
            outcomes.keep(db, replace(outcome, rater=erased.alias, corrections=()))
            rated.add(outcome.run)
    pieces = [
        each
        for each in EVIDENCE.newest(db, erased.tenant)
        if any(map(erased.caller.is_same, each.callers)) or (each.said and rated.intersection(each.evidence.runs))
    ]
    for piece in pieces:
        EVIDENCE.remove(db, piece.tenant, piece.evidence.id)
    tenants = [each for each in PROPOSALS.newest(db) if (each.proposal.tenant or "") == erased.tenant]
    drafted = [each for each in tenants if erased.caller.id in each.callers or rated.intersection(each.proposal.runs)]
    for record in tenants:
        if record.proposal.decided_by == erased.caller.id:
            proposals.save(db, record.but(decided_by=erased.alias))
    for record in drafted:
        _erase_proposal(db, record, erased)
    _erase_from_versions(db, erased, {each.proposal.id for each in drafted})
    return {"evidence": len(pieces), "proposals": len(drafted)}


def _erase_proposal(db: Connection, record: ProposalRecord, erased: ErasedCaller) -> None:
    erased.threads.append(f"{TRIAL}_{record.proposal.id}")  # The proposer's prompt quotes the evidence.
    if record.proposal.status not in _ADOPTED:
        PROPOSALS.remove(db, record.location.tenant, record.proposal.id)
        return
    decider = erased.alias if record.proposal.decided_by == erased.caller.id else record.proposal.decided_by
    bare = record.but(reason="", diagnosis="", concerns=(), evidence=(), runs=(), results=None, decided_by=decider)
    callers = tuple(erased.alias if each == erased.caller.id else each for each in record.callers)
    proposals.save(db, replace(bare, cases=(), callers=callers))


def _erase_from_versions(db: Connection, erased: ErasedCaller, drafted: set[str]) -> None:
    query = "SELECT tenant, id FROM records WHERE kind = ?"
    for tenant, id in list(db.execute(query, (VERSIONS.kind,))):
        record = VERSIONS.get(db, tenant, id)
        assert record
        version = record.version
        if version.proposal in drafted:
            version = dataclasses.replace(version, reason="", runs=())
        if version.by == erased.caller.id and _tenant_of(db, record) == erased.tenant:
            version = dataclasses.replace(version, by=erased.alias)
        if version != record.version:
            VERSIONS.put(db, tenant, id, replace(record, version=version), parent=record.location.name)


def _tenant_of(db: Connection, record: VersionRecord) -> str:
    """Return the tenant in which a version was made. A skill in the host's files is shared by all."""
    origin = proposals.find(db, None, record.version.proposal) if record.version.proposal else None
    return (origin.proposal.tenant or "") if origin else record.location.tenant
