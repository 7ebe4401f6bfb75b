"""`rt.feedback` and `rt.learning`."""

import numbers
from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from backstay.core.budget import check_choice
from backstay.core.caller import Caller
from backstay.core.errors import ApprovalClosed, DefinitionError, InvalidInput, NotFound
from backstay.core.names import is_internal, nearest, new_id
from backstay.core.redact import excerpt, redact
from backstay.engine import inputs
from backstay.engine.access import find_run, full_id, require_own
from backstay.engine.blocking import BlockingService, blocking
from backstay.engine.engine import Engine
from backstay.engine.service import Service, access, acting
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
from backstay.learning.skill_service import Who, home_of
from backstay.learning.views import Evidence, Outcome, Proposal, Report, Stage, Version
from backstay.skills.toolset import sets_of, skills_of

MAX_CORRECTION = 4000
MAX_CORRECTIONS = 20
MAX_SOURCES = 5


async def feedback(
    engine: Engine, viewer: Caller | None, id: str, *, score: Any, correction: str | None, by: Caller | None
) -> Outcome:
    """Record a score or a correction for a run that has ended, and return its outcome."""
    if score is not None and not (isinstance(score, numbers.Real) and 0 <= float(score) <= 1):
        raise InvalidInput(f"A score is a number from 0 to 1, or a bool, not {score!r:.40}.")
    said = _words("A correction", "" if correction is None else correction)
    if score is None and not said:
        raise InvalidInput("The feedback is empty. Give a score from 0 to 1, a correction, or both.")

    def write(db: Connection) -> Outcome:
        run = _ended(db, id, viewer)
        require_own(viewer, run.caller, "give feedback on a run")
        note = outcomes.note_of(db, run)
        corrections = (*(each for each in note.corrections if each != said), said) if said else note.corrections
        if len(corrections) > MAX_CORRECTIONS:
            raise InvalidInput(f"Run {run.id} has {MAX_CORRECTIONS} corrections, which is the limit.")
        if score is not None:
            note = replace(note, score=float(score), rated=True, unscored=False)
        note = replace(note, pending=True, corrections=corrections, rater=by.id if by else "")
        outcomes.keep(db, note := evidence.described(db, run, note)[0])
        return _outcome(note)

    return await engine.store.write(write)


class AsyncLearningService(Service):
    """Through `as_caller`, all but `outcome` takes the role "admin", and stays within the tenant."""

    @property
    @access("viewer")
    def enabled(self) -> bool:
        """Whether the runtime was given `learning=`."""
        return learning_of(self._opening.settings) is not None

    @access("viewer")
    async def outcome(self, run: str | Run[Any]) -> Outcome | None:
        """Return how a run went, once its scorer has run, or None if it has neither a score nor a correction."""
        engine = await self._engine()
        record = await engine.store.read(lambda db: find_run(db, _id(run), self._viewer))
        if (note := await engine.store.read(lambda db: outcomes.note_of(db, record))).unscored:
            await examiner.settle(engine)
            note = await engine.store.read(lambda db: outcomes.note_of(db, record))
        return _outcome(note) if note.score is not None or note.corrections else None

    @access("admin", "scan runs")
    async def scan(self) -> Report:
        """Queue the evidence in past runs, and return all that is queued. No model is asked."""
        engine, learning = await self._engine_and_settings()
        await examiner.scan(engine, self._scope)
        return await ProposalRound(engine, learning, self._scope).report()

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
        said, ids = _words("A request", request), [_id(each) for each in inputs.listed(runs)]
        if len(ids) > MAX_SOURCES:
            raise InvalidInput(f"Name at most {MAX_SOURCES} runs to learn from. The others can serve as cases.")
        if said or ids:
            asked = await self._asked(engine, skill, said, ids, agent)
            await engine.store.write(lambda db: evidence.queue(db, asked))
        turn = ProposalRound(engine, learning, self._scope, None if skill is None else full_id(skill, None))
        async with learner_of(engine).turn:
            await examiner.scan(engine, self._scope)
            await turn.propose()
        return await turn.report()

    @access("admin", "see proposals")
    async def proposals(
        self, *, status: Stage | None = None, skill: str | None = None, limit: int = 100, before: str | None = None
    ) -> list[Proposal]:
        """Return proposals, newest first. Those that are "waiting" for a person come with their evidence in detail."""
        engine, limit = await self._settled_engine(), inputs.whole_number("limit", limit, 1)
        check_choice("status", status or "waiting", Stage, InvalidInput)
        name, last = (None if each is None else full_id(each, None) for each in (skill, before))

        def read(db: Connection) -> list[Proposal]:
            found = PROPOSALS.newest(db, self._scope, parent=name, state=status or None, before=last, limit=limit)
            return [proposals.view(db, each, self._scope, detailed=each.proposal.status == "waiting") for each in found]

        return await engine.store.read(read)

    @access("admin", "see proposals")
    async def proposal(self, id: str | Proposal) -> Proposal:
        """Return one proposal, with its diff, evidence and results."""
        engine = await self._settled_engine()
        return await engine.store.read(lambda db: proposals.view(db, self._find(db, id), self._scope))

    @access("admin", "decide proposals")
    async def accept(self, id: str | Proposal, *, by: Who = None) -> Proposal:
        """Adopt a waiting proposal, unless its skill has been edited meanwhile."""
        engine, who = await self._settled_engine(), acting(self._viewer, by).id

        def decide(db: Connection) -> None:
            proposals.save(
                db, self._waiting(db, id).but(status="adopting", decided_by=who, reason=_by("Accepted", who))
            )

        await engine.store.write(decide)
        if (done := await self.proposal(id)).status != "accepted":
            raise (InvalidInput if done.status == "waiting" else ApprovalClosed)(done.reason)
        return done

    @access("admin", "decide proposals")
    async def reject(self, id: str | Proposal, *, by: Who = None, reason: str = "") -> Proposal:
        """Reject a waiting proposal. The proposer is shown the edit and the reason next time."""
        engine, who = await self._settled_engine(), acting(self._viewer, by).id
        why = f"{_by('Rejected', who)} {redact(_words('A reason', reason))}".strip()

        def decide(db: Connection) -> Proposal:
            work = self._waiting(db, id).but(status="rejected", decided_by=who, reason=why)
            return proposals.view(db, proposals.save(db, work), self._scope)

        return await engine.store.write(decide)

    @access("admin", "see the history of skills")
    async def versions(self, skill: str, *, tenant: str | None = None) -> list[Version]:
        """Return a skill's history, newest first, with how the runs that loaded each version went."""
        engine = await self._settled_engine()
        home = await home_of(engine, skill, whose := self._tenant(tenant))
        await examiner.settle(engine)
        await engine.store.write(lambda db: proposals.notice(db, home))
        found = await engine.store.read(lambda db: versions.log(db, home, whose or self._scope))
        return [versions.bare(each) for each in found] if self._scope not in (None, home.tenant) else found

    @access("admin", "roll skills back")
    async def rollback(
        self, skill: str, to: int | str | None = None, *, by: Who = None, tenant: str | None = None
    ) -> Version:
        """Restore a version byte for byte, by its `number` or its `version`. By default it is the previous one."""
        engine, who = await self._settled_engine(), acting(self._viewer, by).id
        home = await home_of(engine, skill, self._tenant(tenant), writer=self._viewer)
        old = await engine.store.write(lambda db: proposals.notice(db, home))

        def write(db: Connection) -> Version:
            number, content = versions.chosen(versions.history(db, home), to)
            reason = f"Back to number {number}." if number else "Back to before it was written."
            versions.write(db, home, old, content, Version(home.name, "rollback", reason, by=who))
            proposals.notice(db, home)
            return versions.log(db, home, None if home.path else home.tenant)[0]

        return await engine.store.write(write)

    @property
    def _scope(self) -> str | None:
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
        if found := proposals.find(db, self._scope, id):
            return found
        raise NotFound(f"There is no proposal {id!r:.80}. `backstay skills review` shows those that wait.")

    def _waiting(self, db: Connection, given: str | Proposal) -> ProposalRecord:
        if (asked := (work := self._find(db, given)).proposal).status != "waiting":
            raise ApprovalClosed(f"Proposal {asked.id} waits for nobody: it is {asked.status}. {asked.reason}".strip())
        return work

    async def _asked(
        self, engine: Engine, skill: str | None, said: str, ids: list[str], name: str | None
    ) -> EvidenceRecord:
        records = await engine.store.read(lambda db: [_ended(db, id, self._viewer) for id in ids])
        if len({(each.agent, each.caller.tenant) for each in records}) > 1:
            raise InvalidInput("Those runs are of several agents or tenants. Name the runs of one.")
        able = {key: each for key, each in engine.dispatcher.agents.items() if sets_of(*each.with_subagents())}
        if records:
            first = outcomes.blank(records[0])
        elif name in able or (name is None and len(able) == 1):
            first = OutcomeRecord("", "", name or next(iter(able)), Caller("", tenant=self._scope or None))
        else:
            raise InvalidInput(f"Name a run, or with agent= one that has Skills: {', '.join(able) or 'there is none'}.")
        agent = await engine.store.read(lambda db: examiner.agent_of(engine, db, first.agent, first.definition))
        known = await skills_of(engine.store, agent, first.tenant) if agent else {}
        if skill is not None and full_id(skill, None) not in known:
            raise NotFound(f"Agent {first.agent!r} has no skill {skill!r:.80}.{nearest(skill, known)}")
        summary = f"A person asks: {excerpt(said)}" if said else "A person asks that these runs be learned from."
        sources, callers = tuple(dict.fromkeys(x.id for x in records)), tuple(x.caller for x in records)
        callers += (self._viewer,) if self._viewer else ()  # the request is theirs, and the host may act on it later
        told = Evidence(new_id("evidence"), "correction" if skill else "new", skill or "", sources, summary)
        return EvidenceRecord(
            told, first.agent, first.tenant, callers, first.thread or None, first.definition, said=said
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


def _by(verb: str, who: str) -> str:
    return f"{verb} by {who or 'a person'}."


def _words(name: str, given: object) -> str:
    if len(text := inputs.text(name, given).strip()) > MAX_CORRECTION:
        raise InvalidInput(f"{name} has {len(text):,} characters; the limit is {MAX_CORRECTION:,}. Say it in fewer.")
    return text


def _ended(db: Connection, id: str, viewer: Caller | None) -> RunRecord:
    run = find_run(db, id, viewer)
    if is_internal(run.id):
        raise InvalidInput(f"Run {run.id} is part of an evaluation, and nothing is learned from those.")
    if run.parent:
        raise InvalidInput(f"Run {run.id} is a subagent's. Name {root_of(run.id)}, which includes it.")
    if run.status in runs.UNFINISHED:
        raise InvalidInput(f"Run {run.id} is still {run.status}. Wait for it to end, or steer it with send().")
    return run


def _outcome(note: OutcomeRecord) -> Outcome:
    source: Any = "feedback" if note.rated else "" if note.score is None else "scorer"
    return Outcome(note.run, note.score, "".join(note.corrections[-1:]), source, note.skills, note.rater)
