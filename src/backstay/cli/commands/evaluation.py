"""`backstay eval`: an agent on cases, or two versions of it side by side."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from backstay import Agent, Runtime
from backstay.cli import agents, apps
from backstay.cli.console import brief, console, count, note, plain, say, say_json, table
from backstay.cli.options import BudgetOptions, Common, ModelOptions, StartOptions, argument, option
from backstay.cli.piped import decoded
from backstay.cli.stored import run_named
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.names import new_id
from backstay.engine.inputs import MAX_TEXT, whole_number
from backstay.evals.series import Options
from backstay.evals.variants import variant, with_skills
from backstay.evaluation import Case, Comparison, Evaluation, Trial, compare, contains, evaluate, exact, read_cases
from backstay.skills import Skills

_WORSE, _STOPPED = 1, 4


@dataclass(frozen=True)
class Sides:
    agent: Annotated[str | None, option("NAME", "Which agent of the app, or of backstay.toml.")] = None
    instructions: Annotated[str | None, option("FILE", "Use these in place of the agent's.")] = None
    skills: Annotated[str | None, option("FOLDER", "Add these skills, over any of the same name.")] = None
    vs_agent: Annotated[str | None, option("NAME", "Compare with this agent.")] = None
    vs_model: Annotated[str | None, option("NAME", "Compare with this model.")] = None
    vs_instructions: Annotated[str | None, option("FILE", "Compare with these instructions.")] = None
    vs_skills: Annotated[str | None, option("FOLDER", "Compare with these skills.")] = None


@dataclass(frozen=True)
class Trials:
    run: Annotated[list[str] | None, option("ID", "A past run to do again. Repeatable.")] = None
    recent: Annotated[int | None, option("N", "Do the agent's last N completed runs again.")] = None
    scorer: Annotated[list[str] | None, option("NAME", "exact, contains or MODULE:NAME. Repeatable.")] = None
    simulators: Annotated[str | None, option("MODULE:NAME", "A dict of stand-ins for outside tools.")] = None
    skill: Annotated[str | None, option("NAME", "Apply this skill from the start.")] = None
    repeats: Annotated[int, option("N", "How often each case is tried; once unless set.")] = 1
    concurrency: Annotated[int, option("N", "How many runs go at once; 4 unless set.")] = 4
    id: Annotated[str | None, option("ID", "Given again, finished trials are not paid for twice.")] = None
    max_usd: Annotated[float | None, option("USD", "The most that the whole evaluation may cost.")] = None
    max_tokens: Annotated[int | None, option("N", "The most tokens that it may use.")] = None
    min_score: Annotated[float | None, option("0..1", "The mean to reach; 1 unless set, or when comparing 0.")] = None
    tolerance: Annotated[float | None, option("0..1", "Also fail if the mean drops by more, be it by chance.")] = None


def eval(
    common: Common,
    model: ModelOptions,
    sides: Sides,
    trials: Trials,
    file: Annotated[str | None, argument("Cases, in JSONL, JSON, YAML or CSV.")] = None,
) -> int:
    """Score an agent on cases, or with --vs-... compare two versions of it.

    No outside tool is called, and no file of yours changes. It exits with 1 on a regression.
    """
    if not (file or trials.run or trials.recent is not None):
        raise InvalidInput("Give a file of cases, as in `backstay eval cases.jsonl`, or past runs, as in --recent 20.")
    if not (0 <= (trials.min_score or 0) <= 1 and 0 <= (trials.tolerance or 0) <= 1):
        raise InvalidInput("--min-score and --tolerance take a number from 0 to 1, such as 0.8.")
    cases, id = read_cases(file) if file else [], trials.id or new_id("eval")
    app, old = _side(common, sides.agent, model, sides.instructions, sides.skills)
    new = None
    if any(value for name, value in vars(sides).items() if name.startswith("vs_")):
        other = dataclasses.replace(model, model=sides.vs_model or model.model)
        texts = (sides.vs_instructions or sides.instructions, sides.skills, sides.vs_skills)
        _, new = _side(common, sides.vs_agent or sides.agent, other, *texts)
    named = {"exact": exact, "contains": contains}
    options = Options(
        scorers=[named.get(name.lower()) or _imported("--scorer", name) for name in trials.scorer or ()],
        simulators=_imported("--simulators", trials.simulators) if trials.simulators else None,
        budget=BudgetOptions(trials.max_usd, trials.max_tokens).budget(),
        repeats=trials.repeats,
        concurrency=trials.concurrency,
        skill=trials.skill,
        id=id,
    )
    with apps.opened(app.settings, "own", callbacks={}, learning=None) as rt:
        cases = [dataclasses.replace(c, context=app.context) if not (c.run or c.context) else c for c in cases]
        cases += _past(rt, old, trials)
        with _progress(len(cases) * trials.repeats * (2 if new else 1), id) as options["on_trial"]:
            result = compare(rt, old, new, cases, **options) if new else evaluate(rt, old, cases, **options)
    return _report(common, result, trials)


def _side(
    common: Common, name: str | None, model: ModelOptions, instructions: str | None, *folders: str | None
) -> tuple[apps.App, Agent]:
    app, chosen = agents.for_new_run(common, StartOptions(agent=name), model)
    agent = variant(app.agent, model=chosen) if chosen else app.agent
    if instructions:
        try:
            with Path(instructions).expanduser().open("rb") as opened:
                data = opened.read(MAX_TEXT + 1)
        except OSError as error:
            raise InvalidInput(f"{instructions} cannot be read: {error.strerror}. Name a file of text.") from None
        if len(data) > MAX_TEXT:
            raise InvalidInput(f"{instructions} is over {MAX_TEXT:,} bytes. Give shorter instructions.")
        agent = variant(agent, instructions=decoded(data, instructions))
    for folder in filter(None, folders):
        if not (added := Skills(folder)).list():
            raise InvalidInput(f"{folder} has no skill. Name a folder with a SKILL.md, or with folders that have one.")
        agent = with_skills(agent, functools.partial(_over, added), otherwise=added)
    return app, agent


def _over(added: Skills, own: Skills) -> Skills:
    return functools.reduce(lambda both, skill: both._with(skill.name, skill), added.list(), own)


def _imported(flag: str, spec: str) -> Any:
    try:
        return apps.find(spec)
    except DefinitionError as error:
        cause = str(error).removeprefix("--app").partition(" Its runtimes")[0].lstrip(": ")
        raise InvalidInput(f"{flag} takes MODULE:NAME, and {spec} is not found ({cause})") from None


def _past(rt: Runtime, agent: Agent, trials: Trials) -> list[Case]:
    """What a run answered then is what is expected now."""
    found = [run_named(rt, id) for id in trials.run or ()]
    if trials.recent is not None:
        found += rt.runs(agent=agent.name, status="completed", limit=whole_number("--recent", trials.recent, 1))
    runs = {run.id: run for run in found}.values()
    return [Case(run=run.id, expected=run.output if run.status == "completed" else None) for run in runs]


@contextlib.contextmanager
def _progress(total: int, id: str) -> Iterator[Callable[[Trial], None]]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    is_terminal, done = sys.stderr.isatty(), list[Trial]()
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    bar = Progress(*columns, console=console(), transient=True, disable=not is_terminal)
    task = bar.add_task("", total=total)

    def advance(trial: Trial) -> None:
        done.append(trial)
        most = max(total, len(done))  # a comparison may try some cases again
        bar.update(task, advance=1, total=most, description=_cost(Evaluation(id, tuple(done))))
        if not is_terminal:
            note(f"[{len(done)}/{most}] {brief(trial.case, 60)}: {_number(trial.score)}")

    try:
        with bar if is_terminal else contextlib.nullcontext():
            yield advance
    except KeyboardInterrupt:
        note(f"To go on from here, give the same command with --id {id}")
        raise


def _report(common: Common, result: Evaluation | Comparison, trials: Trials) -> int:
    if isinstance(result, Comparison):
        names = ["wins", "losses", "ties", "old", "new"]
        score, tolerance = result.new, 1 if trials.tolerance is None else trials.tolerance
        worse = result.regression or (score or 0) < max((result.old or 0) - tolerance, trials.min_score or 0) - 1e-9
        head = ["CASE", "OLD", "NEW", "WINNER", "NOTE"]
        rows = [
            [p.case, _number(p.old.score), _number(p.new.score), p.winner, brief(p.new.note or p.old.note, 200)]
            for p in result.pairs
        ]
        summary = f"Old {_number(result.old)}, new {_number(score)}: {result.verdict}. {result.reason}"
    else:
        names, score = ["score"], result.score
        worse = (score or 0) < (1 if trials.min_score is None else trials.min_score) - 1e-9
        head = ["CASE", "SCORE", "RUN", "ANSWER OR NOTE"]
        rows = [
            [t.case, _number(t.score), t.run or "", brief(t.note, 200) or brief(t.output, 60)] for t in result.trials
        ]
        summary = f"Score {_number(score)} over {count(len(rows), 'trial')}, {result.inconclusive} inconclusive."
    code = _STOPPED if result.stopped else _WORSE if worse or score is None else 0
    if common.json:
        totals = {name: getattr(result, name) for name in (*names, "inconclusive", "usd", "tokens")}
        say_json({**plain(result), **totals, "passed": not code})
    else:
        table(head, rows)
        say(f"\n{summary}\nCost: {_cost(result)}.")
    if result.stopped:
        note(f"{result.stopped} To go on, raise it and add --id {result.id}", "yellow")
    elif code:
        note("No trial was conclusive." if score is None else "That is a regression.", "red")
    return code


def _number(score: float | None) -> str:
    return "-" if score is None else f"{score:.2f}"


def _cost(result: Evaluation | Comparison) -> str:
    return f"{'unpriced' if result.usd is None else f'${result.usd:,.4f}'}, {result.tokens:,} tokens"
