"""`rt.feedback` and `rt.learning`: records how runs went, and proposes, reviews and rolls back changes to skills."""

import numbers
from collections.abc import Iterable
from typing import Any, Literal

from msgspec.structs import replace

from backstay.core.budget import check_choice
from backstay.core.caller import Caller
from backstay.core.errors import ApprovalClosed, DefinitionError, InvalidInput, NotFound
from backstay.core.names import is_internal, nearest, new_id
from backstay.core.redact import excerpt, redact
from backstay.engine import inputs
from backstay.engine.access import find_run, full_id, require_own
from backstay.engine.engine import Engine
from backstay.engine.service import Service, access, acting
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.engine.views import Run, root_of
from backstay.journal import runs
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.learning import evidence, examiner, outcomes, proposals, versions
from backstay.learning.background import learner_of
from backstay.learning.evidence import EvidenceRecord
from backstay.learning.options import learning_of
from backstay.learning.outcomes import OutcomeRecord
from backstay.learning.proposal_round import ProposalRound
from backstay.learning.proposals import PROPOSALS, ProposalRecord
from backstay.learning.settings import Learning
from backstay.learning.skill_service import Who, locate_skill
from backstay.learning.views import Evidence, Outcome, Proposal, Report, Stage, Version
from backstay.skills.toolset import skill_toolsets, skills_of

MAX_CORRECTION = 4000
MAX_CORRECTIONS = 20
MAX_SOURCES = 5


async def feedback(
    engine: Engine, viewer: Caller | None, id: str, *, score: Any, correction: str | None, by: Caller | None
) -> Outcome:
    """Record a score or a correction for a run that has ended, and return its outcome."""
    if score is not None and not (isinstance(score, numbers.Real) and 0 <= float(score) <= 1):
        raise InvalidInput(f"A score is a number from 0 to 1, or a bool, not {score!r:.40}.")
    said = _checked_text("A correction", "" if correction is None else correction)
    if score is None and not said:
        raise InvalidInput("The feedback is empty. Give a score from 0 to 1, a correction, or both.")

    def write(db: Connection) -> Outcome:
        run = _ended_run(db, id, viewer)
        require_own(viewer, run.caller, "give feedback on a run")
        outcome = outcomes.outcome_of(db, run)
        corrections = outcome.corrections
        if said:  # A repeated correction moves to the end.
            corrections = (*(each for each in corrections if each != said), said)
        if len(corrections) > MAX_CORRECTIONS:
            raise InvalidInput(f"Run {run.id} has {MAX_CORRECTIONS} corrections, which is the limit.")
        if score is not None:
            outcome = replace(outcome, score=float(score), rated=True, unscored=False)
        outcome = replace(outcome, pending=True, corrections=corrections, rater=by.id if by else "")
        outcomes.keep(db, outcome := evidence.with_summary(db, run, outcome)[0])
        return _outcome_view(outcome)

    return await engine.store.write(write)


class AsyncLearningService(Service):
    """Through `as_caller`, all but `outcome` takes the role "admin", and stays within the tenant."""

    @property
    @access("viewer")
    def enabled(self) -> bool:
        """Whether the runtime was given `learning=`."""
        return learning_of(self._opener.settings) is not None

    @access("viewer")
    async def outcome(self, run: str | Run[Any]) -> Outcome | None:
        """Return how a run went, once its scorer has run, or None if it has neither a score nor a correction."""
        engine = await self._engine()
        record = await engine.store.read(lambda db: find_run(db, _id(run), self._viewer))
        if (outcome := await engine.store.read(lambda db: outcomes.outcome_of(db, record))).unscored:
            await examiner.examine_pending(engine)
            outcome = await engine.store.read(lambda db: outcomes.outcome_of(db, record))
        return _outcome_view(outcome) if outcome.score is not None or outcome.corrections else None

    @access("admin", "scan runs")
    async def scan(self) -> Report:
        """Queue the evidence in past runs, and return all that is queued. No model is asked."""
        engine, learning = await self._engine_and_settings()
        await examiner.scan(engine, self._viewer_tenant)
        return await ProposalRound(engine, learning, self._viewer_tenant).report()

    @access("admin", "propose changes to skills")
    async def propose(
        self,
        skill: str | None = None,
        *,
        request: str = "",
        runs: Iterable[str | Run[Any]] = (),
        agent: str | None = None,
    ) -> Report:
        """Scan, turn the evidence into proposals, test them, and adopt those that pass and need no person.

        `request` and `runs` are your own evidence: for a change to `skill`, or with none for a new skill.
        """
        engine, learning = await self._engine_and_settings()
        if engine.settings.drive == "none":
            raise DefinitionError("Proposing runs agents, so it needs a runtime whose drive is not 'none'.")
        said = _checked_text("A request", request)
        ids = [_id(each) for each in inputs.listed(runs)]
        if len(ids) > MAX_SOURCES:
            raise InvalidInput(f"Name at most {MAX_SOURCES} runs to learn from. The others can serve as cases.")
        if said or ids:
            asked = await self._requested_evidence(engine, skill, said, ids, agent)
            await engine.store.write(lambda db: evidence.queue(db, asked))
        proposal_round = ProposalRound(
            engine, learning, self._viewer_tenant, None if skill is None else full_id(skill, None)
        )
        async with learner_of(engine).turn:
            await examiner.scan(engine, self._viewer_tenant)
            await proposal_round.propose()
        return await proposal_round.report()

    @access("admin", "see proposals")
    async def proposals(
        self, *, status: Stage | None = None, skill: str | None = None, limit: int = 100, before: str | None = None
    ) -> list[Proposal]:
        """Return proposals, newest first. Those that are "waiting" for a person come with their evidence in detail."""
        engine = await self._settled_engine()
        limit = inputs.whole_number("limit", limit, 1)
        check_choice("status", status or "waiting", Stage, InvalidInput)
        name = None if skill is None else full_id(skill, None)
        last = None if before is None else full_id(before, None)

        def read(db: Connection) -> list[Proposal]:
            found = PROPOSALS.newest(
                db, self._viewer_tenant, parent=name, state=status or None, before=last, limit=limit
            )
            return [
                proposals.view(db, each, self._viewer_tenant, detailed=each.proposal.status == "waiting")
                for each in found
            ]

        return await engine.store.read(read)

    @access("admin", "see proposals")
    async def proposal(self, id: str | Proposal) -> Proposal:
        """Return one proposal, with its diff, evidence and results."""
        engine = await self._settled_engine()
        return await engine.store.read(lambda db: proposals.view(db, self._find(db, id), self._viewer_tenant))

    @access("admin", "decide proposals")
    async def accept(self, id: str | Proposal, *, by: Who = None) -> Proposal:
        """Adopt a waiting proposal, unless its skill has been edited meanwhile."""
        engine = await self._settled_engine()
        who = acting(self._viewer, by).id

        def decide(db: Connection) -> None:
            proposals.save(
                db, self._waiting(db, id).but(status="adopting", decided_by=who, reason=_decided_by("Accepted", who))
            )

        await engine.store.write(decide)
        done = await self.proposal(id)
        if done.status == "waiting":
            raise InvalidInput(done.reason)
        if done.status != "accepted":
            raise ApprovalClosed(done.reason)
        return done

    @access("admin", "decide proposals")
    async def reject(self, id: str | Proposal, *, by: Who = None, reason: str = "") -> Proposal:
        """Reject a waiting proposal. The proposer is shown the edit and the reason next time."""
        engine = await self._settled_engine()
        who = acting(self._viewer, by).id
        why = f"{_decided_by('Rejected', who)} {redact(_checked_text('A reason', reason))}".strip()

        def decide(db: Connection) -> Proposal:
            record = self._waiting(db, id).but(status="rejected", decided_by=who, reason=why)
            return proposals.view(db, proposals.save(db, record), self._viewer_tenant)

        return await engine.store.write(decide)

    @access("admin", "see the history of skills")
    async def versions(self, skill: str, *, tenant: str | None = None) -> list[Version]:
        """Return a skill's history, newest first, with how the runs that loaded each version went."""
        engine = await self._settled_engine()
        location = await locate_skill(engine, skill, whose := self._tenant(tenant))
        await examiner.examine_pending(engine)
        await engine.store.write(lambda db: proposals.notice(db, location))
        found = await engine.store.read(lambda db: versions.log(db, location, whose or self._viewer_tenant))
        return (
            [versions.without_origin(each) for each in found]
            if self._viewer_tenant not in (None, location.tenant)
            else found
        )

    @access("admin", "roll skills back")
    async def rollback(
        self,
        skill: str,
        to: int | str | None = None,
        *,
        replaces: str | None = None,
        by: Who = None,
        tenant: str | None = None,
    ) -> Version:
        """Restore a version byte for byte. By default it is the previous one.

        An integer is a version's `number`, and a string its name. `replaces` is as for `skills.save`.
        """
        engine = await self._settled_engine()
        who = acting(self._viewer, by).id
        location = await locate_skill(engine, skill, self._tenant(tenant), writer=self._viewer)
        old = await engine.store.write(lambda db: proposals.notice(db, location))

        def write(db: Connection) -> Version:
            versions.check_unchanged(location, old, replaces)
            past = versions.history(db, location)
            number, content = versions.rollback_target(past, to)
            reason = (
                f"Back to version {past[number - 1].version.version}." if content else "Back to having no such skill."
            )
            versions.write(db, location, old, content, Version(location.name, "rollback", reason, by=who))
            proposals.notice(db, location)
            return versions.log(db, location, None if location.path else location.tenant)[0]

        return await engine.store.write(write)

    @property
    def _viewer_tenant(self) -> str | None:
        """The tenant that this view is limited to, which is "" for a caller without one. For the host it is None."""
        return (self._viewer.tenant or "") if self._viewer else None

    async def _settled_engine(self) -> Engine:
        """Finish any adoption that is decided, so that nobody sees one half done, and return the engine."""
        engine = await self._engine()
        if await engine.store.read(lambda db: PROPOSALS.newest(db, state="adopting", limit=1)):
            await engine.store.write(proposals.adopt)
        return engine

    async def _engine_and_settings(self) -> tuple[Engine, Learning]:
        engine = await self._settled_engine()
        if (learning := learning_of(engine.settings)) is None:
            raise DefinitionError("Learning is off. Switch it on with Runtime(learning=Learning()).")
        return engine, learning

    def _find(self, db: Connection, given: str | Proposal) -> ProposalRecord:
        id = full_id(given.id if isinstance(given, Proposal) else given, None)
        if found := proposals.find(db, self._viewer_tenant, id):
            return found
        raise NotFound(f"There is no proposal {id!r:.80}. `backstay skills review` shows those that wait.")

    def _waiting(self, db: Connection, given: str | Proposal) -> ProposalRecord:
        if (asked := (record := self._find(db, given)).proposal).status != "waiting":
            raise ApprovalClosed(f"Proposal {asked.id} waits for nobody: it is {asked.status}. {asked.reason}".strip())
        return record

    async def _requested_evidence(
        self, engine: Engine, skill: str | None, said: str, ids: list[str], name: str | None
    ) -> EvidenceRecord:
        """Return the evidence that a person's request and their chosen runs amount to."""
        records = await engine.store.read(lambda db: [_ended_run(db, id, self._viewer) for id in ids])
        if len({(each.agent, each.caller.tenant) for each in records}) > 1:
            raise InvalidInput("Those runs are of several agents or tenants. Name the runs of one.")
        with_skills = {
            key: each for key, each in engine.dispatcher.agents.items() if skill_toolsets(*each.with_subagents())
        }
        if records:
            first = outcomes.blank(records[0])
        elif name in with_skills or (name is None and len(with_skills) == 1):
            first = OutcomeRecord(
                "", "", name or next(iter(with_skills)), Caller("", tenant=self._viewer_tenant or None)
            )
        else:
            raise InvalidInput(
                f"Name a run, or with agent= one that has Skills: {', '.join(with_skills) or 'there is none'}."
            )
        agent = await engine.store.read(lambda db: examiner.agent_of(engine, db, first.agent, first.definition))
        known = await skills_of(engine.store, agent, first.tenant) if agent else {}
        if skill is not None and full_id(skill, None) not in known:
            raise NotFound(f"Agent {first.agent!r} has no skill {skill!r:.80}.{nearest(skill, known)}")
        summary = f"A person asks: {excerpt(said)}" if said else "A person asks that these runs be learned from."
        sources = tuple(dict.fromkeys(each.id for each in records))
        callers = tuple(each.caller for each in records)
        if self._viewer:  # The request is theirs, although the host may act on it later.
            callers += (self._viewer,)
        shown = Evidence(new_id("evidence"), "correction" if skill else "new", skill or "", sources, summary)
        return EvidenceRecord(
            shown, first.agent, first.tenant, callers, first.thread or None, first.definition, said=said
        )


class LearningService(BlockingService):
    """`AsyncLearningService` without `await`."""

    @property
    def enabled(self) -> bool:
        """Whether the runtime was given `learning=`."""
        return bool(self._async.enabled)

    outcome = blocking(AsyncLearningService.outcome)
    scan = blocking(AsyncLearningService.scan)
    propose = blocking(AsyncLearningService.propose)
    proposals = blocking(AsyncLearningService.proposals)
    proposal = blocking(AsyncLearningService.proposal)
    accept = blocking(AsyncLearningService.accept)
    reject = blocking(AsyncLearningService.reject)
    versions = blocking(AsyncLearningService.versions)
    rollback = blocking(AsyncLearningService.rollback)


def _id(given: str | Run[Any]) -> str:
    return given.id if isinstance(given, Run) else given


def _decided_by(verb: str, who: str) -> str:
    return f"{verb} by {who or 'a person'}."


def _checked_text(name: str, given: object) -> str:
    if len(text := inputs.text(name, given).strip()) > MAX_CORRECTION:
        raise InvalidInput(f"{name} has {len(text):,} characters; the limit is {MAX_CORRECTION:,}. Say it in fewer.")
    return text


def _ended_run(db: Connection, id: str, viewer: Caller | None) -> RunRecord:
    """Return the record of a run that can be learned from, or raise `InvalidInput`."""
    run = find_run(db, id, viewer)
    if is_internal(run.id):
        raise InvalidInput(f"Run {run.id} is part of an evaluation, and nothing is learned from those.")
    if run.parent:
        raise InvalidInput(f"Run {run.id} is a subagent's. Name {root_of(run.id)}, which includes it.")
    if run.status in runs.UNFINISHED:
        raise InvalidInput(f"Run {run.id} is still {run.status}. Wait for it to end, or steer it with send().")
    return run


def _outcome_view(outcome: OutcomeRecord) -> Outcome:
    source: Literal["feedback", "scorer", ""] = ""
    if outcome.rated:
        source = "feedback"
    elif outcome.score is not None:
        source = "scorer"
    return Outcome(outcome.run, outcome.score, "".join(outcome.corrections[-1:]), source, outcome.skills, outcome.rater)
