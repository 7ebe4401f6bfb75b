"""A round of learning, which takes queued evidence through the proposer and the gate.

Only one process at a time works on a proposal.
"""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from backstay.core.agent import Agent
from backstay.core.caller import Caller
from backstay.core.errors import BackstayError, DefinitionError, InvalidInput, ToolError
from backstay.core.names import new_id
from backstay.core.redact import redact
from backstay.engine.engine import Engine
from backstay.engine.inherited_hooks import check_may_quote
from backstay.evals.cases import Case
from backstay.evals.sequential import MAX_PAIRS
from backstay.evals.trial import clean_up_trials
from backstay.journal import leases, runs
from backstay.journal.hook_coverage import is_masked_from_outside
from backstay.journal.store import Connection
from backstay.learning import evidence, follow_ups, gating, outcomes, proposals, proposer, stepwise, versions
from backstay.learning.edits import EditRefused
from backstay.learning.evidence import EVIDENCE, EvidenceRecord
from backstay.learning.examiner import agent_of
from backstay.learning.inquiry import Inquiry, Unanswered
from backstay.learning.proposals import PROPOSALS, UNFINISHED, ProposalRecord
from backstay.learning.proposer import SkillChange
from backstay.learning.settings import Learning
from backstay.learning.similarity import TaskIndex
from backstay.learning.versions import SkillLocation
from backstay.learning.views import Proposal, Report, Skip, now
from backstay.skills import Skill, discovery
from backstay.skills.toolset import skill_toolsets, skills_of

# The gate cannot use a run that the proposer has read, so the proposer is given only some of the evidence.
_MAX_PIECES = 6
_MAX_REJECTED = 5
# How many characters of the skill's other files the proposer is shown.
_MAX_BESIDE = 40_000
_TRIGGER_PRIORITY = ("correction", "better", "repair", "new")


class ProposalRound:
    """One pass over the unfinished proposals and the queue, for one tenant or all, and one skill or all."""

    def __init__(self, engine: Engine, learning: Learning, tenant: str | None, skill: str | None = None) -> None:
        self._engine, self._store, self._learning = engine, engine.store, learning
        self._tenant, self._skill = tenant, skill
        self._cases = cast(Sequence[Case], learning.cases)
        self._done: list[Proposal] = []
        self._skips: list[Skip] = []

    async def report(self, keep: timedelta = timedelta()) -> Report:
        """Return what the round did and what is still queued.

        Evidence that is marked as skipped leaves the queue here once it is older than `keep`, so that its reason is
        not reported for ever.
        """

        def write(db: Connection) -> list[EvidenceRecord]:
            queued = self._queued(db)
            for each in (each for each in queued if each.skipped and each.evidence.at <= now() - keep):
                evidence.move(db, each, "skipped")
            return queued

        queued = await self._store.write(write)
        skips = [Skip(_subject(each), each.skipped) for each in queued if each.skipped]
        waiting = tuple(each.evidence for each in queued if not each.skipped)
        return Report(waiting, tuple(self._done), tuple(dict.fromkeys([*self._skips, *skips])))

    async def resume(self) -> None:
        """Continue the proposals that were left unfinished, and clean up old trials."""

        await self._store.write(proposals.adopt)
        await clean_up_trials(self._engine)
        for record in await self._store.read(lambda db: proposals.unfinished(db, self._tenant)):
            if self._skill not in (None, record.location.name):
                continue
            if agent := await self._agent(record.proposal.agent, record.definition):
                await self._advance(record, agent)
            else:
                self._skips.append(Skip(record.proposal.id, f"This runtime has no agent {record.proposal.agent!r}."))

    async def propose(self) -> None:
        """Continue unfinished proposals, and then make one for each skill that has queued evidence."""
        await self.resume()
        await self._confirm_follow_ups()
        groups: dict[tuple[str, ...], list[EvidenceRecord]] = {}
        for each in await self._store.read(self._queued):
            about = each.evidence.skill or " ".join(each.evidence.runs) or each.evidence.id
            if not (each.skipped or each.follow_up):
                groups.setdefault((each.agent, each.tenant, about), []).append(each)
        if self._skill and not (groups or self._done):
            self._skips.append(Skip(self._skill, "No evidence is queued for a skill of that name."))
        for pieces in groups.values():
            try:
                if not (agent := await self._agent(pieces[0].agent, pieces[-1].definition)):
                    raise EditRefused(f"This runtime has no agent {pieces[0].agent!r}.")
                quoted = [run for each in pieces for run in each.evidence.runs]
                await self._store.read(functools.partial(check_may_quote, agent=agent, ids=quoted))
                location = await self._location_for(agent, pieces)
                record = await self._store.write(functools.partial(self._begin, location, pieces)) if location else None
            except (EditRefused, InvalidInput) as why:
                self._skips.append(Skip(_subject(pieces[0]), f"{why} The evidence stays queued."))
                continue
            if record:
                await self._advance(record, agent)

    async def _confirm_follow_ups(self) -> None:
        """Find out which of the newest queued messages are corrections. The rest wait for a later round."""
        unconfirmed = [each for each in await self._store.read(self._queued) if each.follow_up and not each.skipped]
        unreachable = set()
        for piece in unconfirmed[-follow_ups.MAX_IN_A_ROUND :]:
            if (piece.agent, piece.tenant) in unreachable:
                continue
            try:
                if not (agent := await self._agent(piece.agent, piece.definition)):
                    raise EditRefused(f"This runtime has no agent {piece.agent!r}.")
                await self._store.read(functools.partial(check_may_quote, agent=agent, ids=piece.evidence.runs))
                if await self._location_for(agent, [piece]):
                    await follow_ups.confirm(self._engine, self._learning, agent, piece)
            except (EditRefused, InvalidInput, DefinitionError, Unanswered) as why:
                self._skips.append(Skip(_subject(piece), f"{why} The evidence stays queued."))
                if isinstance(why, Unanswered):
                    unreachable.add((piece.agent, piece.tenant))

    def _queued(self, db: Connection) -> list[EvidenceRecord]:
        found = evidence.queued(db, self._tenant)
        return [each for each in found if self._skill in (None, each.evidence.skill)]

    async def _agent(self, name: str, definition: str | None) -> Agent | None:
        return await self._store.read(lambda db: agent_of(self._engine, db, name, definition))

    async def _location_for(self, agent: Agent, pieces: Sequence[EvidenceRecord]) -> SkillLocation | None:
        """Return where the change would be written. If there is no such place, mark the evidence as skipped."""
        name, tenant = pieces[0].evidence.skill, pieces[0].tenant
        skill = (await skills_of(self._engine.store, agent, tenant)).get(name)
        location = SkillLocation.of(skill, tenant) if skill else None
        if not name:
            location = _new_location(agent, tenant)
        if location and self._tenant not in (None, location.tenant):
            raise EditRefused("All tenants load this skill, so only the host can propose a change.")
        if location and not (skill and proposals.mode_of(skill) == "off"):
            return location
        if skill:
            why = "The skill's metadata says learning: off."
        elif name:
            why = "The skill is gone."
        else:
            why = f"Agent {agent.name!r} has no Skills with room for a new skill."
        await self._store.write(lambda db: _mark_skipped(db, pieces, why))
        return None

    def _begin(
        self, location: SkillLocation, pieces: Sequence[EvidenceRecord], db: Connection
    ) -> ProposalRecord | None:
        """Create a proposal from the evidence, or return None if none of it is usable.

        The evidence leaves the queue in the same commit, so it is used exactly once.
        """
        old = proposals.notice(db, location) if location.name else None
        digest = location.parse(old).digest if old else None
        queued = {each.evidence.id for each in self._queued(db)}
        pieces = [each for each in pieces if each.evidence.id in queued]
        stale = [each for each in pieces if each.evidence.trigger in ("repair", "better") and each.digest != digest]
        _mark_skipped(db, stale, "The run loaded another version of the skill than today's.")
        pieces = sorted(
            (item for item in pieces if item not in stale),
            key=lambda item: _TRIGGER_PRIORITY.index(item.evidence.trigger),
        )
        if not (pieces := pieces[:_MAX_PIECES]) or (location.name and old is None):
            return None
        for other in PROPOSALS.newest(db, location.tenant, parent=location.name) if location.name else ():
            if other.location == location and other.proposal.status in (*UNFINISHED, "waiting"):
                raise EditRefused(f"Its proposal {other.proposal.id} is still {other.proposal.status}.")
        recent = PROPOSALS.newest(db, location.tenant, limit=(most := self._learning.per_day))
        if len(recent) == most and recent[-1].proposal.created_at > now() - timedelta(days=1):
            raise EditRefused(f"Learning(per_day={most}) allows no more proposals for now.")
        first, sources = pieces[0], tuple(dict.fromkeys(run for each in pieces for run in each.evidence.runs))
        proposal = Proposal(
            new_id("proposal"), location.name, first.agent, location.tenant or None, first.evidence.trigger
        )
        for each in pieces:
            evidence.move(db, each, "used", proposal.id)
        record = ProposalRecord(proposal, location, pieces[-1].definition, old, owner=self._store.owner)
        names = {
            item.id or f"tenant {item.tenant}" for each in pieces for item in each.callers if item.id or item.tenant
        }
        names |= {name for each in _rejected(db, record) for name in each.callers}
        return proposals.save(db, replace(record, callers=tuple(sorted(names))).but(runs=sources))

    async def _advance(self, record: ProposalRecord, agent: Agent) -> None:
        """Take the proposal's lease, draft and test it as far as is still needed, and release it."""

        def set_owner(owner: str, db: Connection) -> ProposalRecord | None:
            found = PROPOSALS.get(db, record.location.tenant, record.proposal.id)
            if found is None or found.proposal.status not in UNFINISHED:
                return None
            is_free = leases.is_free(self._store, found.owner)
            return proposals.save(db, replace(found, owner=owner)) if is_free else None

        if (held := await self._store.write(functools.partial(set_owner, self._store.owner))) is None:
            self._skips.append(Skip(record.proposal.id, "Another process is working on it."))
            return
        try:
            if held.proposal.status == "drafting":
                held = await self._draft(held, agent)
            if held and held.proposal.status == "testing":
                await self._test(held, agent)
        except (DefinitionError, InvalidInput) as error:
            self._skips.append(Skip(record.proposal.id, f"It goes on once this is put right: {error}"))
        finally:
            with contextlib.suppress(BackstayError):
                await self._store.write(functools.partial(set_owner, ""), durable=False)

        def finish(db: Connection) -> Proposal | None:
            proposals.adopt(db)
            found = PROPOSALS.get(db, record.location.tenant, record.proposal.id)
            return proposals.view(db, found, self._tenant) if found else None

        if done := await self._store.write(finish):
            self._done.append(done)
            if done.status == "skipped":
                self._skips.append(Skip(done.skill or "a new skill", done.reason))

    def _is_ours(self, db: Connection, record: ProposalRecord) -> bool:
        found = PROPOSALS.get(db, record.location.tenant, record.proposal.id)
        return bool(found and (found.owner, found.proposal.status) == (record.owner, record.proposal.status))

    async def _draft(self, record: ProposalRecord, agent: Agent) -> ProposalRecord | None:
        """Ask the proposer and store its answer. Return the new record, or None if another process has taken over."""
        proposal = record.proposal
        skills = await skills_of(self._engine.store, agent, record.location.tenant)
        inquiry = Inquiry(self._engine, self._learning, agent, proposal.id, proposal.tenant, proposal.runs)
        answer: list[SkillChange] | Unanswered
        try:
            answer = await self._candidates(inquiry, record, skills)
        except Unanswered as error:
            answer = error

        def write(db: Connection) -> ProposalRecord | None:
            if not self._is_ours(db, record):
                return None
            inquiry.forget(db)
            if not isinstance(answer, Unanswered):
                return proposals.save(db, self._with_changes(db, replace(record, budget=inquiry.left), answer, skills))
            failed = record.but(status="skipped", reason=f"The proposer gave no usable answer. {answer}")
            if answer.is_final:
                return proposals.save(db, failed)
            for each in proposals.pieces_of(db, record):
                evidence.move(db, each, "queued")
            failed = proposals.save(db, failed.but(reason=f"{failed.proposal.reason} The evidence stays queued."))
            if not inquiry.tokens:  # an outage that cost nothing must not use up the day's proposals
                PROPOSALS.remove(db, record.location.tenant, record.proposal.id)
            return failed

        if (updated := await self._store.write(write)) and updated.proposal.status == "skipped":
            self._skips.append(Skip(record.location.name or "a new skill", updated.proposal.reason))
        return updated

    async def _candidates(
        self, inquiry: Inquiry, record: ProposalRecord, skills: dict[str, Skill]
    ) -> list[SkillChange]:
        """Return the proposer's changes, asked for in the way that suits its model. Raises `Unanswered`."""
        questions = self._learning.questions
        if questions == "stepwise" or (questions == "auto" and await inquiry.is_local()):
            return await self._ask_stepwise(inquiry, record)
        try:
            return [await self._ask_whole(inquiry, record, skills)]
        except Unanswered as error:
            if questions == "auto" and error.is_too_hard:
                with contextlib.suppress(Unanswered):
                    return await self._ask_stepwise(inquiry, record)
            raise

    async def _ask_whole(self, inquiry: Inquiry, record: ProposalRecord, skills: dict[str, Skill]) -> SkillChange:
        shown = await asyncio.to_thread(_files, record.location.parse(record.old)) if record.old else []
        others = [f"{name}: {skill.description}" for name, skill in skills.items() if name != record.location.name]

        def prompt_for(db: Connection) -> str:
            told = proposals.view(db, record, None).evidence
            return proposer.prompt_for(shown, others, told, [each.proposal for each in _rejected(db, record)])

        return await proposer.ask(inquiry, versions.text_of(record.old), await self._store.read(prompt_for))

    async def _ask_stepwise(self, inquiry: Inquiry, record: ProposalRecord) -> list[SkillChange]:
        pieces = await self._store.read(lambda db: proposals.pieces_of(db, record))
        summaries = await self._store.read(lambda db: proposals.summaries_of(db, [each.evidence for each in pieces]))
        return await stepwise.ask(inquiry, pieces, summaries, is_new=not record.old)

    def _with_changes(
        self, db: Connection, record: ProposalRecord, changes: Sequence[SkillChange], skills: dict[str, Skill]
    ) -> ProposalRecord:
        """Return the record with the first change that the gate may try, and with the others as its rivals."""
        made = [self._with_change(db, record, each, skills) for each in changes]
        if not made:
            return record.but(status="skipped", reason="The proposer gave no usable answer. It named no rule.")
        ready = list({each.new: each for each in made if each.proposal.status == "testing"}.values())
        first = next(iter(ready or [each for each in made if each.proposal.status == "waiting"] or made))
        if first.proposal.status == "skipped":
            return first
        return replace(_with_cases(db, first, self._cases), rivals=tuple(ready[1:])).but(candidates=len(ready) or 1)

    def _with_change(
        self, db: Connection, record: ProposalRecord, change: SkillChange, skills: dict[str, Skill]
    ) -> ProposalRecord:
        record = record.but(diagnosis=redact(change.diagnosis), confidence=change.confidence)
        try:
            if not record.old and change.draft and change.draft.name in skills:
                raise EditRefused(f"It drafted a skill named {change.draft.name!r}, and that name is taken.")
            changed = proposals.apply_answer(db, record, change, self._learning)
        except EditRefused as why:
            return record.but(status="skipped", reason=redact(str(why)))
        # Only a whole answer comes from a model that was shown the rejected edits, and so meant to repeat one.
        if change.confidence is None and any(each.new == changed.new for each in _rejected(db, record)):
            return record.but(status="skipped", reason="The same edit was rejected before.")
        return changed

    async def _test(self, record: ProposalRecord, agent: Agent) -> None:
        """Choose among the candidates, compare the old and the new skill in the gate, and store the verdict."""
        judged = await gating.judge(self._engine, self._learning, record, agent)

        def write(db: Connection) -> None:
            if self._is_ours(db, record):
                proposals.save(db, judged)

        await self._store.write(write)


def _subject(piece: EvidenceRecord) -> str:
    source = f" (from {piece.evidence.runs[0]})" if piece.evidence.runs else ""
    return (piece.evidence.skill or "a new skill") + source


def _mark_skipped(db: Connection, pieces: Sequence[EvidenceRecord], why: str) -> None:
    queued = {each.evidence.id for each in EVIDENCE.newest(db, state="queued")} if pieces else set()
    for each in (each for each in pieces if each.evidence.id in queued):
        evidence.move(db, replace(each, skipped=why), "queued")


def _new_location(agent: Agent, tenant: str) -> SkillLocation | None:
    """Return where a new skill would go, or None. A tenant's new skill is stored for that tenant if it can be."""
    for skills in (each for each in skill_toolsets(agent) if not each.is_limited):
        folder = next((each for each in skills.folders if not _is_a_skill(each)), None)
        if skills.stored and (tenant or not folder):
            return SkillLocation("", tenant)
        return SkillLocation("", path=str(folder.resolve())) if folder else None
    return None


def _is_a_skill(folder: Path) -> bool:
    return any(each.name.lower() == "skill.md" for each in folder.glob("*"))


def _files(skill: Skill) -> list[tuple[str, str]]:
    """Return the name and text of SKILL.md, and of as many of the files beside it as there is room for."""
    shown, room = [("SKILL.md", versions.text_of(skill.content))], _MAX_BESIDE
    for name in itertools.islice(discovery.files_of(skill), 100):
        with contextlib.suppress(ToolError):
            text = redact(versions.text_of(discovery.read_beside(skill, name)))
            if len(text) <= room:
                room -= len(text)
            else:
                text = "[Left out for its size.]"
            shown.append((f"{name} (cannot be edited)", text))
    return shown


def _rejected(db: Connection, record: ProposalRecord) -> list[ProposalRecord]:
    found = PROPOSALS.newest(db, record.location.tenant, parent=record.location.name or None, state="rejected")
    alike = (each for each in found if (each.old is None) == (record.old is None))
    return list(itertools.islice(alike, _MAX_REJECTED))


def _with_cases(db: Connection, record: ProposalRecord, own: Sequence[Case]) -> ProposalRecord:
    """Return the record with the cases for the gate.

    Whatever the proposer has seen is held out: its runs, their threads, and any case with the same request.
    """
    seen = {*record.proposal.runs, *(run for each in _rejected(db, record) for run in each.proposal.runs)}
    seen_runs = [found for id in seen if (found := runs.find(db, id))]
    told = [evidence.with_summary(db, each, outcomes.blank(each))[0] for each in seen_runs]
    scored = [
        item
        for item in outcomes.scored(db, None if record.location.path else record.location.tenant)
        if item.agent == record.proposal.agent and not is_masked_from_outside(db, item.run)
    ]
    if record.old:
        scored = [each for each in scored if record.location.name in each.skills]
    else:
        scored = scored[: outcomes.WINDOW]
        sources = [(item.request, item.tools) for item in told if item.run in record.proposal.runs]
        tasks = TaskIndex([*((each.request, each.tools) for each in scored), *sources])
        alike = {other for index in range(len(sources)) for other in tasks.similar_to(len(scored) + index)}
        scored = [each for index, each in enumerate(scored) if index in alike]
    requests, shown = {tuple(each.request.casefold().split()) for each in told}, {each.thread for each in told}

    def is_unseen(request: str) -> bool:
        return not request or tuple(request.casefold().split()) not in requests

    def is_permitted(case: Case) -> bool:
        """Return False for another tenant's case, since a tenant's skill must not be run on it."""
        who = run.caller if case.run and (run := runs.find(db, case.run)) else case.caller
        return not (record.location.tenant and isinstance(who, Caller) and who.tenant != record.location.tenant)

    forks = tuple(each.run for each in scored if each.thread not in shown and is_unseen(each.request))
    mine = tuple(each.id for each in own if each.run not in seen and is_unseen(each.prompt) and is_permitted(each))
    return replace(record, cases=forks[:MAX_PAIRS], own_cases=mine)
