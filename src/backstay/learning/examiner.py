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
from backstay.skills.toolset import skill_toolsets, skills_of

_BATCH = 1000


def agent_of(engine: Engine, db: Connection, name: str, definition: str | None) -> Agent | None:
    """Return the agent with this name and stored version, or None if this runtime does not have it."""
    return engine.dispatcher.agent_of("", e.Submitted(name, definition=definition), db)


def pending(engine: Engine, db: Connection) -> list[tuple[OutcomeRecord, Agent]]:
    """Return the outcomes that this process can examine, each with its agent, oldest first.

    With learning off, those are only the unscored ones. A runtime that drives no runs does not score.
    """
    settings, store = engine.settings, engine.store
    records = OUTCOMES.newest(db, state="unscored", limit=_BATCH) if settings.drive != "none" else []
    records += OUTCOMES.newest(db, state="pending", limit=_BATCH) if learning_of(settings) else []
    return [
        (outcome, agent)
        for outcome in reversed(records)
        if (agent := agent_of(engine, db, outcome.agent, outcome.definition))
        and leases.is_free(store, outcome.examiner)
        and runs.status(db, outcome.run) not in runs.UNFINISHED
    ]


async def examine_pending(engine: Engine) -> None:
    """Score and examine ended runs until outcomes and evidence are up to date."""
    async with engine.extensions.keep(ExaminerLock, ExaminerLock):
        while due := await engine.store.read(functools.partial(pending, engine)):
            for outcome, agent in due:
                await _examine(engine, outcome, agent)


class ExaminerLock(asyncio.Lock):
    """Lets one task of an engine examine runs at a time."""

    async def close(self) -> None:
        """Do nothing. The engine closes everything that it keeps."""


async def _examine(engine: Engine, outcome: OutcomeRecord, agent: Agent) -> None:
    """Score one run if it needs a score, and queue the evidence in it."""
    store, scorer = engine.store, agent.scorer if outcome.unscored else None

    def claim(db: Connection) -> tuple[RunRecord, Run] | None:
        if OUTCOMES.get(db, outcome.tenant, outcome.run) != outcome or not (record := runs.find(db, outcome.run)):
            return None
        outcomes.keep(db, replace(outcome, examiner=store.owner))
        return record, engine.view(db, record)

    record = score = None
    if scorer:
        if not (claimed := await store.write(claim, durable=False)):
            return
        record, view = claimed
        score = await _score(engine, scorer, record, view)

    def write(db: Connection) -> None:
        latest, run = OUTCOMES.get(db, outcome.tenant, outcome.run), runs.find(db, outcome.run)
        if latest is None or run is None or run.status in runs.UNFINISHED or (latest.unscored and not outcome.unscored):
            return
        latest, run_summary = evidence.with_summary(db, run, replace(latest, examiner=""))
        if latest.unscored and run == (record or run):  # Otherwise it was resumed and has ended again.
            earned = 0.0 if scorer and run.status != "completed" and not latest.excused else score
            latest = replace(latest, unscored=False, score=latest.score if latest.rated else earned)
        if learning_of(engine.settings) and not latest.unscored:
            latest = replace(latest, pending=False)
            if skill_toolsets(*agent.with_subagents()):
                evidence.examine(db, run, latest, run_summary)
        outcomes.keep(db, latest)

    await store.write(write, durable=False)


async def _score(engine: Engine, scorer: comparison.Scorer, record: RunRecord, run: Run) -> float | None:
    """Return the scorer's score, or None. As in the gate, a run that did not complete is not shown to the scorer."""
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
    """Return the folder that the run's starting snapshot was taken of, if it has one."""
    from backstay.undo.files.nodes import snapshot_root  # which loads the sandboxes

    memo = next((each.body.memo for each in entries_of(db, run) if isinstance(each.body, e.Started)), None)
    root = snapshot_root(memo)
    return None if root is None else Path(root)


async def scan(engine: Engine, tenant: str | None) -> None:
    """Compare the scored runs of each agent within each tenant, or within the one given."""
    await examine_pending(engine)
    learning = learning_of(engine.settings)
    assert learning
    groups: dict[tuple[str, str], list[OutcomeRecord]] = {}
    for outcome in await engine.store.read(lambda db: outcomes.scored(db, tenant)):
        groups.setdefault((outcome.agent, outcome.tenant), []).append(outcome)
    for (name, owner_tenant), records in groups.items():
        await _scan_agent(engine, name, owner_tenant, records[: outcomes.WINDOW], learning.repeats)


async def _scan_agent(engine: Engine, name: str, tenant: str, records: list[OutcomeRecord], repeats: int) -> None:
    agent = await engine.store.read(lambda db: agent_of(engine, db, name, records[0].definition))
    if agent is None or not skill_toolsets(*agent.with_subagents()):
        return
    found = await asyncio.to_thread(lambda: list(evidence.find_by_comparison(records, repeats)))
    used, skills = (
        {each for outcome in records for each in outcome.skills},
        await skills_of(engine.store, agent, tenant),
    )

    def write(db: Connection) -> None:
        for each in found:
            skill = skills.get(each.evidence.skill)
            if each.digest == (skill.digest if skill else ""):  # An earlier version can no longer be fixed.
                evidence.queue_scanned(db, each)
        for key in used & skills.keys():
            with contextlib.suppress(InvalidInput):
                proposals.notice(db, SkillLocation.of(skills[key], tenant))

    await engine.store.write(write)
