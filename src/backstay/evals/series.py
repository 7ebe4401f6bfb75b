"""Runs the trials of an evaluation, a comparison, or the gate that a change to a skill must pass.

Each finished trial is stored under its evaluation's id, with a digest of what it tried. Running an evaluation again
therefore pays only for the trials that are missing or have changed.
"""

import asyncio
import functools
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import TypedDict, TypeVar, Unpack

import msgspec
import pydantic_core

from backstay.core.agent import Agent
from backstay.core.budget import Budget, SpendLimit
from backstay.core.caller import Caller
from backstay.core.concurrency import gather_limited
from backstay.core.errors import DefinitionError, InvalidInput, NotFound
from backstay.core.messages import storable, text_of
from backstay.core.names import check_label, nearest, new_id
from backstay.core.redact import redact
from backstay.core.results import content_of
from backstay.core.signature import name_of
from backstay.engine import inputs, usage
from backstay.engine.engine import Engine
from backstay.engine.views import Run
from backstay.evals.cases import Case, Cases, as_cases
from backstay.evals.comparison import (
    Comparison,
    Evaluation,
    Pair,
    Scorer,
    Trial,
    check_scorer,
    contains,
    judged,
    mean,
    score,
)
from backstay.evals.fingerprint import fingerprint
from backstay.evals.leftovers import TRIAL
from backstay.evals.replay import Simulators, calls_of, check_simulators
from backstay.evals.sequential import FEWEST_CASES, MAX_PAIRS, evidence
from backstay.evals.trial import TrialRun, TrialStart, clean_up_trials, scratch_folder, start_of
from backstay.evals.verdicts import CONDUCT
from backstay.journal import ledger, runs
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.loop.invocation import describe
from backstay.sandbox import Sandbox
from backstay.skills.toolset import require, skills_of

R = TypeVar("R")
TRIALS = Records("trial", Trial)
GATE_REPEATS = 3
MAX_REPEATS = 100
MAX_CONCURRENCY = 256
_MAX_OUTPUT = 500
# Ways to end that are the agent's own doing, and score 0. The rest, such as a provider's error, say nothing about it.
_OWN_FAULTS = (*CONDUCT, "tokens", "usd", "seconds", "context_overflow", "refusal")


class Options(TypedDict, total=False):
    """The options of `evaluate` and `compare`, which `backstay.evaluation.evaluate` describes."""

    scorers: Scorer | Iterable[Scorer]
    repeats: int
    simulators: Simulators | None
    budget: Budget | None
    concurrency: int
    id: str | None
    skill: str | None
    sandbox: Callable[[Path], Sandbox] | None
    on_trial: Callable[[Trial], object] | None


async def evaluate(engine: Engine, agent: Agent, cases: Cases, **options: Unpack[Options]) -> Evaluation:
    """Try an agent on each case, and return the trials."""
    series = Series(engine, [agent], await asyncio.to_thread(as_cases, cases), options)
    await series.check()
    trials = await series.run_all(functools.partial(series.trial, "only", agent), series.cases_and_repeats())
    return Evaluation(series.id, tuple(trials), series.stopped)


async def compare(engine: Engine, old: Agent, new: Agent, cases: Cases, **options: Unpack[Options]) -> Comparison:
    """Try two agents on each case, and return the comparison.

    While the new agent looks worse, the cases on which the two differ are tried again, to tell a regression from
    chance.
    """
    checked = await asyncio.to_thread(as_cases, cases)
    series = Series(engine, [old, new], checked, options)
    await series.check()
    result = judged(series.id, await series.run_all(series.pair, series.cases_and_repeats()), series.stopped)
    for repeat in range(series.repeats + 1, series.repeats + FEWEST_CASES):
        if series.stopped or result.verdict != "unproven" or evidence(result.losses, result.wins) <= 1:
            break
        differing = {each.case for each in result.pairs if each.winner in ("old", "new")}
        more = await series.run_all(series.pair, [(case, repeat) for case in checked if case.id in differing])
        result = judged(series.id, [*result.pairs, *more], series.stopped)
    return result


async def gate(
    engine: Engine,
    id: str,
    old: Agent,
    new: Agent,
    cases: Sequence[Case],
    *,
    simulators: Simulators | None = None,
    budget: Budget | None = None,
    caller: Caller | None = None,
) -> Comparison:
    """Compare two agents one pair at a time, until the test decides or the pairs or the budget run out."""
    usable = [case for case in cases if old.scorer or case.expected is not None]
    if not usable:
        why = "The agent has no scorer, and no case has an expected answer." if cases else "There are no cases."
        return Comparison(id, "unproven", f"It was not tried. {why}")
    options = Options(id=id, simulators=simulators, budget=budget, repeats=GATE_REPEATS)
    series = Series(engine, [old, new], as_cases(usable), options, caller)
    result = judged(id, ())
    for case, repeat in series.cases_and_repeats():
        # An inconclusive case will probably stay so. It is repeated only if it counts against the new agent.
        if not any(
            pair.case == case.id and pair.winner == "inconclusive" and not pair.old.score for pair in result.pairs
        ):
            result = judged(id, [*result.pairs, await series.pair(case, repeat)], series.stopped)
        if result.verdict != "unproven" or series.stopped or len(result.pairs) == MAX_PAIRS:
            break
    return result


async def choose(
    engine: Engine,
    id: str,
    agents: Sequence[Agent],
    cases: Sequence[Case],
    *,
    simulators: Simulators | None = None,
    budget: Budget | None = None,
    caller: Caller | None = None,
) -> int:
    """Return the index of the agent with the highest total score on the cases, the first if they tie.

    Being chosen is partly luck, so the gate must then be given other cases.
    """
    options = Options(id=id, simulators=simulators, budget=budget)
    series = Series(engine, list(agents), as_cases(cases), options, caller)
    totals: list[float] = []
    for index, agent in enumerate(agents):
        trials = [await series.trial(f"candidate {index}", agent, *each) for each in series.cases_and_repeats()]
        totals.append(sum(trial.score or 0 for trial in trials))
        if totals[-1] == len(cases):  # No later one can do better.
            break
    return totals.index(max(totals))


class Series:
    """The trials of one evaluation. The first agent's scorer serves all, so that both sides are judged alike."""

    def __init__(
        self, engine: Engine, agents: list[Agent], cases: list[Case], options: Options, caller: Caller | None = None
    ) -> None:
        for name in options.keys() - Options.__annotations__.keys():
            raise InvalidInput(f"An evaluation has no option {name!r}.{nearest(name, Options.__annotations__)}")
        if engine.settings.drive == "none":
            raise DefinitionError(
                "An evaluation runs in this process, so it needs a runtime whose drive is not 'none'."
            )
        self.id = check_label("An id", options.get("id") or new_id("eval"))
        self.stopped = ""
        self._budget = inputs.budget(options.get("budget")) or Budget()
        for agent in agents:
            engine.checker.check(agent)
            engine.checker.check_prices(agent, None, self._budget, self.id)
        self._engine = engine
        self._agents = agents
        self._cases = cases
        self._options = options
        self._caller = caller
        self.repeats = inputs.whole_number("repeats", options.get("repeats", 1), 1, MAX_REPEATS)
        self._concurrency = inputs.whole_number("concurrency", options.get("concurrency", 4), 1, MAX_CONCURRENCY)
        self._simulators = check_simulators(options.get("simulators"))
        self._scorers: dict[str, Scorer] = {}
        for each in inputs.listed(options.get("scorers")) or [agents[0].scorer or contains]:
            check_scorer(each)
            name = name_of(each)
            self._scorers[f"{name} {len(self._scorers) + 1}" if name in self._scorers else name] = each
        self._is_single_tenant = False
        self._versions: dict[tuple[str, str], str] = {}

    async def check(self) -> None:
        """Refuse bad input before anything is paid for, and clean up what earlier evaluations left."""
        if not self._cases:
            raise InvalidInput("There are no cases. Give at least one.")
        if [*self._scorers.values()] == [contains] and all(case.expected is None for case in self._cases):
            raise InvalidInput("Nothing can score these cases. Give them an expected answer, or give a scorer.")
        if skill := self._options.get("skill"):
            who = self._cases[0].caller
            await require(self._agents[-1], skill, who.tenant if isinstance(who, Caller) else None, self._engine.store)
        tenants = set()
        for case, agent in itertools.product(self._cases, self._agents):
            try:
                start = await self._engine.store.read(functools.partial(self._start, case, agent))
                tenants.add(start.request.caller.tenant)
            except (InvalidInput, NotFound) as error:
                if case.run is None or isinstance(error, NotFound):
                    raise type(error)(f"Case {case.id} cannot be used. {error}") from None
        self._is_single_tenant = len(tenants) < 2
        if not self._is_single_tenant and (self._budget.usd, self._budget.tokens) != (None, None):
            self._concurrency = 1  # a limit on a group holds within one tenant
        await clean_up_trials(self._engine)

    def cases_and_repeats(self) -> Iterable[tuple[Case, int]]:
        return ((case, repeat) for repeat in range(1, self.repeats + 1) for case in self._cases)

    async def run_all(self, work: Callable[[Case, int], Awaitable[R]], given: Iterable[tuple[Case, int]]) -> list[R]:
        return await gather_limited(itertools.starmap(work, given), self._concurrency)

    async def pair(self, case: Case, repeat: int) -> Pair:
        old = await self.trial("old", self._agents[0], case, repeat)
        return Pair(case.id, repeat, old, await self.trial("new", self._agents[1], case, repeat))

    async def trial(self, side: str, agent: Agent, case: Case, repeat: int) -> Trial:
        """Return the stored trial for this side, case and repeat, or run it."""
        fields = {name: value for name, value in vars(case).items() if not name.startswith("_")}
        task = (repeat, fields, list(self._scorers), sorted(self._simulators))
        key = _digest(self.id, side, await self._version(side, agent, case), *task)

        def stored(db: Connection) -> Trial | None:
            # Format 2 kept a trial without the version of its agent.
            return TRIALS.get(db, "", key) or TRIALS.get(db, "", _digest(self.id, side, *task))

        if (trial := await self._engine.store.read(stored)) is None:
            trial = Trial(case.id, repeat, note=self.stopped)
            try:
                trial = trial if self.stopped else await self._attempt(key, agent, case, trial)
            except (InvalidInput, NotFound) as error:
                trial = msgspec.structs.replace(trial, note=str(error))
        if on_trial := self._options.get("on_trial"):
            on_trial(trial)
        return trial

    async def _version(self, side: str, agent: Agent, case: Case) -> str:
        """Return a digest of the agent and of the skills that this case would see.

        It is part of a trial's key, so that another agent's trial is never read back.
        """
        caller = case.caller if isinstance(case.caller, Caller) else self._caller
        if case.run and (record := await self._engine.store.read(lambda db: runs.find(db, case.run or ""))):
            caller = record.caller
        tenant = (caller.tenant if caller else None) or ""
        if (side, tenant) not in self._versions:
            functions = [*self._scorers.values(), *(each.call for each in self._simulators.values())]
            described = await asyncio.to_thread(fingerprint, agent, functions)
            skills = {
                name: skill.digest for name, skill in (await skills_of(self._engine.store, agent, tenant)).items()
            }
            self._versions[side, tenant] = _digest(described, sorted(skills.items()), self._options.get("skill"))
        return self._versions[side, tenant]

    def _start(self, case: Case, agent: Agent, db: Connection) -> TrialStart:
        return start_of(db, case, agent, self._options.get("skill"), self._caller)

    async def _attempt(self, key: str, agent: Agent, case: Case, blank: Trial) -> Trial:
        def read(db: Connection) -> tuple[TrialStart, list[str], list[SpendLimit]]:
            start = self._start(case, agent, db)
            return start, _attempt_ids(db, key), self._limits(db, start.request.caller.tenant or "")

        engine = self._engine
        start, ids, limits = await engine.store.read(read)
        async with scratch_folder(engine, ids[-1]) as folder:
            attempt = TrialRun(
                engine=engine,
                id=ids[-1],
                agent=agent,
                start=start,
                group=self.id,
                limits=limits,
                simulators=self._simulators,
                sandbox=self._options.get("sandbox"),
                folder=folder,
            )
            has_files = await attempt.copy_files(case)
            run = await attempt.run()
            scores, note = await self._scores(run, case, folder if has_files else None)
        if run.reason == "spend_limit":
            note = "The budget, or a spend limit, ran out."
        if run.reason in ("spend_limit", "overbilled"):
            self.stopped = note
        spent = await engine.store.read(lambda db: usage.of_run(row for id in ids for row in ledger.of_run(db, id)))
        output = text_of(content_of(run.output)) if run.status == "completed" else ""
        trial = Trial(
            case=case.id,
            repeat=blank.repeat,
            run=run.id,
            score=mean(scores.values()),
            scores=scores,
            note=redact(storable(note)),
            output=redact(output)[:_MAX_OUTPUT],
            usd=spent.usd,
            tokens=spent.input_tokens + spent.output_tokens,
        )
        if scores or run.reason == "inconclusive":  # after an error or a limit, it may go better next time
            await engine.store.write(lambda db: TRIALS.put(db, "", key, trial, parent=self.id, thread=run.thread))
        return trial

    def _limits(self, db: Connection, tenant: str) -> list[SpendLimit]:
        """Return the spend limit for a tenant's trials: the budget, less what other tenants' trials have spent."""
        usd, tokens = self._budget.usd, self._budget.tokens
        if usd is None and tokens is None:
            return []
        rows = () if self._is_single_tenant else ledger.rows(db, None, None, None, None, self.id)
        others = usage.of_run(("", "", charge.amount) for payer, charge in rows if payer.tenant != tenant)
        usd = usd and max(0, usd - (others.usd or 0))
        tokens = tokens and max(0, tokens - others.input_tokens - others.output_tokens)
        return [SpendLimit(usd=usd, tokens=tokens, per="group", window="total")]

    async def _scores(self, run: Run, case: Case, files: Path | None) -> tuple[dict[str, float], str]:
        """Return a run's scores by scorer, and a note that says why if it failed or has none."""
        if run.status != "completed":
            why = run.message if run.reason == "inconclusive" else f"It {run.status} ({run.reason}).\n{run.message}"
            return dict.fromkeys(self._scorers if run.reason in _OWN_FAULTS else (), 0.0), why
        calls = await self._engine.store.read(lambda db: calls_of(db, run.id))
        scores: dict[str, float] = {}
        for name, scorer in self._scorers.items():
            try:
                value = await score(scorer, run, files=files, expected=case.expected, calls=calls)
            except Exception as error:
                return {}, f"The scorer {name} failed.\n{describe(error)}"
            if value is not None:
                scores[name] = value
        return scores, "" if scores else "No scorer could tell."


def _attempt_ids(db: Connection, key: str) -> list[str]:
    """Return the run ids of the earlier attempts at a trial, followed by the id for the next."""
    ids = [f"{TRIAL}_{key}_1"]
    while runs.requested(db, ids[-1]):
        ids.append(f"{TRIAL}_{key}_{len(ids) + 1}")
    return ids


def _digest(*values: object) -> str:
    return hashlib.sha256(pydantic_core.to_json(values, fallback=repr, bytes_mode="base64")).hexdigest()[:20]
