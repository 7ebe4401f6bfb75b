"""Scores the runs that have ended, and queues the evidence in them. No model is asked, unless a scorer asks one."""

import asyncio
import contextlib
import functools
from pathlib import Path

from msgspec.structs import replace

from backstay.core.agent import Agent
from backstay.core.errors import InvalidInput
from backstay.core.log import log
from backstay.core.redact import redact
from backstay.engine.engine import Engine
from backstay.engine.views import Run
from backstay.evals import comparison
from backstay.evals.replay import calls_of
from backstay.journal import entries as e
from backstay.journal import leases, runs
from backstay.journal.run_entries import entries_of
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.learning import evidence, outcomes, proposals
from backstay.learning.options import learning_of
from backstay.learning.outcomes import OUTCOMES, OutcomeRecord
from backstay.learning.versions import SkillLocation
from backstay.loop.invocation import describe
from backstay.skills.toolset import sets_of, skills_of

_BATCH = 1000


def agent_of(engine: Engine, db: Connection, name: str, definition: str | None) -> Agent | None:
    return engine.dispatcher.agent_of("", e.Submitted(name, definition=definition), db)


def pending(engine: Engine, db: Connection) -> list[tuple[OutcomeRecord, Agent]]:
    """What this process can examine, oldest first. With learning off it only scores; if it drives nothing, never."""
    settings, store = engine.settings, engine.store
    notes = OUTCOMES.newest(db, state="unscored", limit=_BATCH) if settings.drive != "none" else []
    notes += OUTCOMES.newest(db, state="pending", limit=_BATCH) if learning_of(settings) else []
    return [
        (note, agent)
        for note in reversed(notes)
        if (agent := agent_of(engine, db, note.agent, note.definition))
        and leases.is_free(store, note.examiner)
        and runs.status(db, note.run) not in runs.UNFINISHED
    ]


async def settle(engine: Engine) -> None:
    """Bring outcomes and evidence up to date."""
    async with engine.extensions.keep(ExaminerLock, ExaminerLock):
        while due := await engine.store.read(functools.partial(pending, engine)):
            for note, agent in due:
                await _examine(engine, note, agent)


class ExaminerLock(asyncio.Lock):
    async def close(self) -> None:
        """It holds nothing."""


async def _examine(engine: Engine, note: OutcomeRecord, agent: Agent) -> None:
    store, scorer = engine.store, agent.scorer if note.unscored else None

    def claim(db: Connection) -> tuple[RunRecord, Run] | None:
        if OUTCOMES.get(db, note.tenant, note.run) != note or not (record := runs.find(db, note.run)):
            return None
        outcomes.keep(db, replace(note, examiner=store.owner))
        return record, engine.view(db, record)

    record = score = None
    if scorer:
        if not (claimed := await store.write(claim, durable=False)):
            return
        record, score = claimed[0], await _score(engine, scorer, *claimed)

    def write(db: Connection) -> None:
        now, run = OUTCOMES.get(db, note.tenant, note.run), runs.find(db, note.run)
        if now is None or run is None or run.status in runs.UNFINISHED or (now.unscored and not note.unscored):
            return
        now, story = evidence.described(db, run, replace(now, examiner=""))
        if now.unscored and run == (record or run):  # or it has been resumed, and has ended again
            earned = 0.0 if scorer and run.status != "completed" and not now.excused else score
            now = replace(now, unscored=False, score=now.score if now.rated else earned)
        if learning_of(engine.settings) and not now.unscored:
            now = replace(now, pending=False)
            if sets_of(*agent.with_subagents()):
                evidence.examine(db, run, now, story)
        outcomes.keep(db, now)

    await store.write(write, durable=False)


async def _score(engine: Engine, scorer: comparison.Scorer, record: RunRecord, run: Run) -> float | None:
    """As in the gate, a run that did not complete is not shown to the scorer."""
    if record.status != "completed":
        return None
    wanted, read = comparison.check_scorer(scorer), engine.store.read
    calls = await read(lambda db: calls_of(db, record.id)) if "calls" in wanted else ()
    files = await read(lambda db: _folder(db, record)) if "files" in wanted else None
    try:
        return await comparison.score(scorer, run, files=files, calls=calls)
    except Exception as error:
        log.warning("Run %s has no score, since its scorer failed: %s", record.id, redact(describe(error)))
        return None


def _folder(db: Connection, run: RunRecord) -> Path | None:
    """The one that the starting snapshot is of."""
    from backstay.undo.files.nodes import unescaped  # which loads the sandboxes

    memo = next((each.body.memo for each in entries_of(db, run) if isinstance(each.body, e.Started)), None)
    return Path(unescaped(memo["trees"][0]["place"]["root"])) if memo and memo.get("trees") else None


async def scan(engine: Engine, tenant: str | None) -> None:
    """Compare the scored runs of each agent within each tenant, or within the one given."""
    await settle(engine)
    learning = learning_of(engine.settings)
    assert learning
    groups: dict[tuple[str, str], list[OutcomeRecord]] = {}
    for note in await engine.store.read(lambda db: outcomes.scored(db, tenant)):
        groups.setdefault((note.agent, note.tenant), []).append(note)
    for (name, whose), notes in groups.items():
        await _scan(engine, name, whose, notes[: outcomes.WINDOW], learning.repeats)


async def _scan(engine: Engine, name: str, tenant: str, notes: list[OutcomeRecord], repeats: int) -> None:
    agent = await engine.store.read(lambda db: agent_of(engine, db, name, notes[0].definition))
    if agent is None or not sets_of(*agent.with_subagents()):
        return
    found = await asyncio.to_thread(lambda: list(evidence.scanned(notes, repeats)))
    used, skills = {each for note in notes for each in note.skills}, await skills_of(engine.store, agent, tenant)

    def write(db: Connection) -> None:
        for each in found:
            skill = skills.get(each.evidence.skill)
            if each.digest == (skill.digest if skill else ""):  # an earlier version's faults are past mending
                evidence.queue_scanned(db, each)
        for key in used & skills.keys():
            with contextlib.suppress(InvalidInput):
                proposals.notice(db, SkillLocation.of(skills[key], tenant))

    await engine.store.write(write)
