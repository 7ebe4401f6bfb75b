"""Takes queued evidence through the proposer and the gate. One owner at a time works on a proposal."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import cast

from msgspec.structs import replace

from backstay.core.agent import Agent
from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.errors import BackstayError, DefinitionError, InvalidInput, ToolError
from backstay.core.messages import Text
from backstay.core.names import new_id
from backstay.core.redact import redact
from backstay.engine import operations, transitions
from backstay.engine.access import find_run, find_thread
from backstay.engine.engine import Engine
from backstay.engine.transitions import Submission
from backstay.engine.views import Run
from backstay.evals.cases import Case
from backstay.evals.leftovers import TRIAL
from backstay.evals.sequential import MAX_PAIRS
from backstay.evals.series import gate
from backstay.evals.trial import tidy
from backstay.evals.variants import with_skills
from backstay.journal import entries as e
from backstay.journal import leases, runs, threads
from backstay.journal.store import Connection
from backstay.learning import evidence, outcomes, proposals, proposer, versions
from backstay.learning.edits import EditRefused
from backstay.learning.evidence import EVIDENCE, EvidenceRecord
from backstay.learning.examiner import agent_of
from backstay.learning.proposals import PROPOSALS, UNFINISHED, ProposalRecord
from backstay.learning.settings import Learning
from backstay.learning.similarity import Tasks
from backstay.learning.versions import SkillLocation
from backstay.learning.views import Proposal, Report, Skip, now
from backstay.skills import Skill, discovery
from backstay.skills.toolset import sets_of, skills_of

GROUP = "learning"
# What the proposer reads is kept from the gate, so it does not get all that there is.
_MAX_PIECES, _MAX_REJECTED, _MAX_BESIDE = 6, 5, 40_000
_STEPS = 8
_ORDER = ("correction", "better", "repair", "new")
# After any other ending the evidence is queued again: the fault was not in it.
_HOPELESS = ("invalid_output", "guardrail", "refusal", "truncated", "context_overflow", "empty_answer")


class ProposalRound:
    """One pass over the unfinished proposals and the queue, for one tenant or all, and one skill or all."""

    def __init__(self, engine: Engine, learning: Learning, tenant: str | None, skill: str | None = None) -> None:
        self._engine, self._store, self._learning = engine, engine.store, learning
        self._tenant, self._skill = tenant, skill
        self._cases = cast(Sequence[Case], learning.cases)
        self._done: list[Proposal] = []
        self._skips: list[Skip] = []

    async def report(self, keep: timedelta = timedelta()) -> Report:
        """A piece that is to be skipped leaves the queue here, so its reason is given once: now, or within `keep`."""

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

        await self._store.write(proposals.adopt)
        await tidy(self._engine)
        for work in await self._store.read(lambda db: proposals.unfinished(db, self._tenant)):
            if self._skill not in (None, work.home.name):
                continue
            if agent := await self._agent(work.proposal.agent, work.definition):
                await self._carry(work, agent)
            else:
                self._skips.append(Skip(work.proposal.id, f"This runtime has no agent {work.proposal.agent!r}."))

    async def propose(self) -> None:
        await self.resume()
        groups: dict[tuple[str, ...], list[EvidenceRecord]] = {}
        for each in await self._store.read(self._queued):
            about = each.evidence.skill or " ".join(each.evidence.runs) or each.evidence.id
            if not each.skipped:
                groups.setdefault((each.agent, each.tenant, about), []).append(each)
        if self._skill and not (groups or self._done):
            self._skips.append(Skip(self._skill, "No evidence is queued for a skill of that name."))
        for pieces in groups.values():
            try:
                if not (agent := await self._agent(pieces[0].agent, pieces[-1].definition)):
                    raise EditRefused(f"This runtime has no agent {pieces[0].agent!r}.")
                home = await self._home(agent, pieces)
                work = await self._store.write(functools.partial(self._begin, home, pieces)) if home else None
            except (EditRefused, InvalidInput) as why:
                self._skips.append(Skip(_subject(pieces[0]), f"{why} The evidence stays queued."))
                continue
            if work:
                await self._carry(work, agent)

    def _queued(self, db: Connection) -> list[EvidenceRecord]:
        found = evidence.queued(db, self._tenant)
        return [each for each in found if self._skill in (None, each.evidence.skill)]

    async def _agent(self, name: str, definition: str | None) -> Agent | None:
        return await self._store.read(lambda db: agent_of(self._engine, db, name, definition))

    async def _home(self, agent: Agent, pieces: Sequence[EvidenceRecord]) -> SkillLocation | None:
        """Where the change would go. If it can go nowhere, the evidence is marked as skipped."""
        name, tenant = pieces[0].evidence.skill, pieces[0].tenant
        skill = (await skills_of(self._engine.store, agent, tenant)).get(name)
        home = (skill and SkillLocation.of(skill, tenant)) if name else _new_home(agent, tenant)
        if home and self._tenant not in (None, home.tenant):
            raise EditRefused("All tenants load this skill, so only the host can propose a change.")
        if home and not (skill and proposals.mode_of(skill) == "off"):
            return home
        why = "The skill is gone." if name else f"Agent {agent.name!r} has no Skills with room for a new skill."
        why = "The skill's metadata says learning: off." if skill else why
        await self._store.write(lambda db: _set_aside(db, pieces, why))
        return None

    def _begin(self, home: SkillLocation, pieces: Sequence[EvidenceRecord], db: Connection) -> ProposalRecord | None:
        """The evidence leaves the queue in the commit that makes the proposal, so it is used exactly once."""
        old = proposals.notice(db, home) if home.name else None
        digest, queued = old and home.parse(old).digest, {each.evidence.id for each in self._queued(db)}
        pieces = [each for each in pieces if each.evidence.id in queued]
        stale = [each for each in pieces if each.evidence.trigger in ("repair", "better") and each.digest != digest]
        _set_aside(db, stale, "The run loaded another version of the skill than today's.")
        pieces = sorted((x for x in pieces if x not in stale), key=lambda x: _ORDER.index(x.evidence.trigger))
        if not (pieces := pieces[:_MAX_PIECES]) or (home.name and old is None):
            return None
        for other in PROPOSALS.newest(db, home.tenant, parent=home.name) if home.name else ():
            if other.home == home and other.proposal.status in (*UNFINISHED, "waiting"):
                raise EditRefused(f"Its proposal {other.proposal.id} is still {other.proposal.status}.")
        recent = PROPOSALS.newest(db, home.tenant, limit=(most := self._learning.per_day))
        if len(recent) == most and recent[-1].proposal.created_at > now() - timedelta(days=1):
            raise EditRefused(f"Learning(per_day={most}) allows no more proposals for now.")
        first, sources = pieces[0], tuple(dict.fromkeys(run for each in pieces for run in each.evidence.runs))
        proposal = Proposal(new_id("proposal"), home.name, first.agent, home.tenant or None, first.evidence.trigger)
        for each in pieces:
            evidence.move(db, each, "used", proposal.id)
        work = ProposalRecord(proposal, home, pieces[-1].definition, old, owner=self._store.owner)
        names = {x.id or f"tenant {x.tenant}" for each in pieces for x in each.callers if x.id or x.tenant}
        names |= {name for each in _rejected(db, work) for name in each.callers}
        return proposals.save(db, replace(work, callers=tuple(sorted(names))).but(runs=sources))

    async def _carry(self, work: ProposalRecord, agent: Agent) -> None:
        def hold(owner: str, db: Connection) -> ProposalRecord | None:
            found = PROPOSALS.get(db, work.home.tenant, work.proposal.id)
            if found is None or found.proposal.status not in UNFINISHED:
                return None
            is_free = leases.is_free(self._store, found.owner)
            return proposals.save(db, replace(found, owner=owner)) if is_free else None

        if (held := await self._store.write(functools.partial(hold, self._store.owner))) is None:
            self._skips.append(Skip(work.proposal.id, "Another process is working on it."))
            return
        try:
            if held.proposal.status == "drafting":
                held = await self._draft(held, agent)
            if held and held.proposal.status == "testing":
                await self._test(held, agent)
        except (DefinitionError, InvalidInput) as error:
            self._skips.append(Skip(work.proposal.id, f"It goes on once this is put right: {error}"))
        finally:
            with contextlib.suppress(BackstayError):
                await self._store.write(functools.partial(hold, ""), durable=False)

        def finish(db: Connection) -> Proposal | None:
            proposals.adopt(db)
            found = PROPOSALS.get(db, work.home.tenant, work.proposal.id)
            return proposals.view(db, found, self._tenant) if found else None

        if done := await self._store.write(finish):
            self._done.append(done)
            self._skips += [Skip(done.skill or "a new skill", done.reason)] * (done.status == "skipped")

    def _is_ours(self, db: Connection, work: ProposalRecord) -> bool:
        found = PROPOSALS.get(db, work.home.tenant, work.proposal.id)
        return bool(found and (found.owner, found.proposal.status) == (work.owner, work.proposal.status))

    async def _draft(self, work: ProposalRecord, agent: Agent) -> ProposalRecord | None:
        skills = await skills_of(self._engine.store, agent, work.home.tenant)
        run, budget = await self._ask(work, agent, skills), self._learning.budget
        tokens = run.usage.input_tokens + run.usage.output_tokens
        left = Budget(
            usd=budget.usd and max(0, budget.usd - (run.usage.usd or 0)),
            tokens=budget.tokens and max(0, budget.tokens - tokens),
        )

        def write(db: Connection) -> ProposalRecord | None:
            if not self._is_ours(db, work):
                return None
            if thread := threads.find(db, run.thread):  # it quotes runs, whose threads may be deleted one day
                transitions.delete(db, thread, self._store, self._engine.extensions.delete_hooks)
            if run.status == "completed":
                return proposals.save(db, self._answered(db, replace(work, budget=left), run.output, skills))
            failed = work.but(status="skipped", reason=f"The proposer gave no usable answer. {run.message}")
            if run.reason in _HOPELESS:
                return proposals.save(db, failed)
            for each in proposals.pieces_of(db, work):
                evidence.move(db, each, "queued")
            failed = proposals.save(db, failed.but(reason=f"{failed.proposal.reason} The evidence stays queued."))
            if not tokens:  # an outage that cost nothing must not use up the day's proposals
                PROPOSALS.remove(db, work.home.tenant, work.proposal.id)
            return failed

        if (next_ := await self._store.write(write)) and next_.proposal.status == "skipped":
            self._skips.append(Skip(work.home.name or "a new skill", next_.proposal.reason))
        return next_

    def _answered(
        self, db: Connection, work: ProposalRecord, answer: proposer.ProposerAnswer, skills: dict[str, Skill]
    ) -> ProposalRecord:
        work = work.but(diagnosis=redact(answer.diagnosis), confidence=answer.confidence)
        try:
            if not work.old and answer.draft and answer.draft.name in skills:
                raise EditRefused(f"It drafted a skill named {answer.draft.name!r}, and that name is taken.")
            return _with_cases(db, proposals.drafted(db, work, answer, self._learning), self._cases)
        except EditRefused as why:
            return work.but(status="skipped", reason=redact(str(why)))

    async def _ask(self, work: ProposalRecord, agent: Agent, skills: dict[str, Skill]) -> Run[proposer.ProposerAnswer]:
        """An ordinary run, under an id that follows from the proposal's: it is metered, and paid for once."""
        engine, id = self._engine, f"{TRIAL}_{work.proposal.id}"
        asker = proposer.agent(self._learning.model or agent.model, versions.text_of(work.old))
        engine.checker.check(asker)
        shown = await asyncio.to_thread(_files, work.home.parse(work.old)) if work.old else []
        others = [f"{name}: {skill.description}" for name, skill in skills.items() if name != work.home.name]

        def brief(db: Connection) -> str:
            told = proposals.view(db, work, None).evidence
            return proposer.brief(shown, others, told, [each.proposal for each in _rejected(db, work)])

        budget, who = Budget(steps=_STEPS) | self._learning.budget, Caller("", tenant=work.proposal.tenant)
        asked = e.Submitted(asker.name, who, budget=budget, group=GROUP)
        new = Submission(id, id, asked, (Text(await self._store.read(brief)),), fingerprint="")
        await operations.start(engine, asker, None, new, new_thread=False)

        def view(db: Connection) -> Run:
            run = engine.view(db, find_run(db, id, None), asker.output_format)
            if run.status != "failed":
                return run
            # The proposer's output hook is ours, so what it found wrong is no secret from the reviewer.
            bodies = (entry.body for entry in threads.read(db, find_thread(db, id, None), of_run=id))
            messages = [body.message for body in bodies if isinstance(body, e.Halted)]
            return dataclasses.replace(run, message=messages[-1])

        return await operations.wait(engine, id, id, view, None)

    async def _test(self, work: ProposalRecord, agent: Agent) -> None:
        assert work.new
        name, own = work.home.name, self._cases
        old, new = work.home.parse(work.old) if work.old else None, work.home.parse(work.new)
        holders = [
            each
            for each in sets_of(*agent.with_subagents())
            if name in await each.available(self._store, work.home.tenant)
        ]

        def having(skill: Skill | None) -> Agent:
            chosen = holders or sets_of(agent)[:1]
            return with_skills(agent, lambda each: each.with_skill(name, skill) if each in chosen else each)

        both = itertools.zip_longest([Case(run=id) for id in work.cases], [x for x in own if x.id in work.own_cases])
        found = await gate(
            self._engine,
            work.proposal.id,
            having(old),
            having(new),
            [each for pair in both for each in pair if each],
            simulators=self._learning.simulators,
            budget=work.budget,
            caller=Caller("", tenant=work.proposal.tenant) if work.home.tenant else None,
        )
        await self._store.write(
            lambda db: self._is_ours(db, work) and proposals.save(db, proposals.judged(work, found))
        )


def _subject(piece: EvidenceRecord) -> str:
    source = f" (from {piece.evidence.runs[0]})" if piece.evidence.runs else ""
    return (piece.evidence.skill or "a new skill") + source


def _set_aside(db: Connection, pieces: Sequence[EvidenceRecord], why: str) -> None:
    queued = {each.evidence.id for each in EVIDENCE.newest(db, state="queued")} if pieces else set()
    for each in (each for each in pieces if each.evidence.id in queued):
        evidence.move(db, replace(each, skipped=why), "queued")


def _new_home(agent: Agent, tenant: str) -> SkillLocation | None:
    """A tenant's new skill stays with the tenant if it can."""
    for skills in (each for each in sets_of(agent) if not each.is_limited):
        folder = next((each for each in skills.folders if not _is_a_skill(each)), None)
        if skills.stored and (tenant or not folder):
            return SkillLocation("", tenant)
        return SkillLocation("", path=str(folder.resolve())) if folder else None
    return None


def _is_a_skill(folder: Path) -> bool:
    return any(each.name.lower() == "skill.md" for each in folder.glob("*"))


def _files(skill: Skill) -> list[tuple[str, str]]:
    """All of SKILL.md, and of the files beside it as many as there is room for."""
    shown, room = [("SKILL.md", versions.text_of(skill.content))], _MAX_BESIDE
    for name in itertools.islice(discovery.files_of(skill), 100):
        with contextlib.suppress(ToolError):
            text = redact(versions.text_of(discovery.read_beside(skill, name)))
            fits = len(text) <= room
            shown.append((f"{name} (cannot be edited)", text if fits else "[Left out for its size.]"))
            room -= len(text) * fits
    return shown


def _rejected(db: Connection, work: ProposalRecord) -> list[ProposalRecord]:
    found = PROPOSALS.newest(db, work.home.tenant, parent=work.home.name or None, state="rejected")
    alike = (each for each in found if (each.old is None) == (work.old is None))
    return list(itertools.islice(alike, _MAX_REJECTED))


def _with_cases(db: Connection, work: ProposalRecord, own: Sequence[Case]) -> ProposalRecord:
    """Hold out whatever the proposer has seen: its runs, their threads, and any case with the same request."""
    seen = {*work.proposal.runs, *(run for each in _rejected(db, work) for run in each.proposal.runs)}
    records = [record for run in seen if (record := runs.find(db, run))]
    told = [evidence.described(db, each, outcomes.blank(each))[0] for each in records]
    notes = [
        x for x in outcomes.scored(db, None if work.home.path else work.home.tenant) if x.agent == work.proposal.agent
    ]
    if work.old:
        notes = [each for each in notes if work.home.name in each.skills]
    else:
        notes = notes[: outcomes.WINDOW]
        sources = [(x.request, x.tools) for x in told if x.run in work.proposal.runs]
        tasks = Tasks([*((each.request, each.tools) for each in notes), *sources])
        alike = {other for place in range(len(sources)) for other in tasks.like(len(notes) + place)}
        notes = [each for place, each in enumerate(notes) if place in alike]
    requests, shown = {tuple(each.request.casefold().split()) for each in told}, {each.thread for each in told}

    def is_fresh(request: str) -> bool:
        return not request or tuple(request.casefold().split()) not in requests

    def is_open(case: Case) -> bool:
        """A tenant's skill is the tenant's own text, and must not be run on what is another's."""
        who = run.caller if case.run and (run := runs.find(db, case.run)) else case.caller
        return not (work.home.tenant and isinstance(who, Caller) and who.tenant != work.home.tenant)

    forks = tuple(each.run for each in notes if each.thread not in shown and is_fresh(each.request))
    mine = tuple(each.id for each in own if each.run not in seen and is_fresh(each.prompt) and is_open(each))
    return replace(work, cases=forks[:MAX_PAIRS], own_cases=mine)
