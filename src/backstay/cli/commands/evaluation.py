"""The command that scores an agent on cases, or compares two versions of it."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from backstay import Agent, DefinitionError, InvalidInput, Runtime
from backstay.cli import agents, apps, lookup
from backstay.cli.console import console, count, note, one_line, say, say_json, say_table, to_json_data
from backstay.cli.options import BudgetOptions, Common, ModelOptions, StartOptions, argument, option
from backstay.cli.piped import decode
from backstay.evaluation import (
    Case,
    Comparison,
    Evaluation,
    Options,
    Trial,
    add_skills,
    compare,
    contains,
    evaluate,
    exact,
    read_cases,
    variant,
)
from backstay.inputs import MAX_TEXT, new_id, whole_number
from backstay.skills import Skills

_EXIT_REGRESSION = 1
_EXIT_STOPPED = 4
_ROUNDING = 1e-9


@dataclass(frozen=True)
class SideOptions:
    """The options that describe the agent, and the other one in a comparison."""

    agent: Annotated[str | None, option("NAME", "Which agent of the app, or of backstay.toml.")] = None
    instructions: Annotated[str | None, option("FILE", "Use these in place of the agent's.")] = None
    skills: Annotated[str | None, option("FOLDER", "Add these skills, over any of the same name.")] = None
    vs_agent: Annotated[str | None, option("NAME", "Compare with this agent.")] = None
    vs_model: Annotated[str | None, option("NAME", "Compare with this model.")] = None
    vs_instructions: Annotated[str | None, option("FILE", "Compare with these instructions.")] = None
    vs_skills: Annotated[str | None, option("FOLDER", "Compare with these skills.")] = None


@dataclass(frozen=True)
class TrialOptions:
    """The options that choose the cases, and say how they are run and scored."""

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
    sides: SideOptions,
    trials: TrialOptions,
    file: Annotated[str | None, argument("Cases, in JSONL, JSON, YAML or CSV.")] = None,
) -> int:
    """Score an agent on cases, or with --vs-... compare two versions of it.

    No outside tool is called, and no file of yours changes. It exits with 1 on a regression.
    """
    if not (file or trials.run or trials.recent is not None):
        raise InvalidInput("Give a file of cases, as in `backstay eval cases.jsonl`, or past runs, as in --recent 20.")
    if not (0 <= (trials.min_score or 0) <= 1 and 0 <= (trials.tolerance or 0) <= 1):
        raise InvalidInput("--min-score and --tolerance take a number from 0 to 1, such as 0.8.")
    cases = read_cases(file) if file else []
    id = trials.id or new_id("eval")
    app, old = _build_side(
        common, name=sides.agent, model=model, instructions=sides.instructions, skill_folders=[sides.skills]
    )
    new = None
    if sides.vs_agent or sides.vs_model or sides.vs_instructions or sides.vs_skills:
        _, new = _build_side(
            common,
            name=sides.vs_agent or sides.agent,
            model=dataclasses.replace(model, model=sides.vs_model or model.model),
            instructions=sides.vs_instructions or sides.instructions,
            skill_folders=[sides.skills, sides.vs_skills],
        )
    built_in_scorers = {"exact": exact, "contains": contains}
    options = Options(
        scorers=[built_in_scorers.get(name.lower()) or _imported("--scorer", name) for name in trials.scorer or ()],
        simulators=_imported("--simulators", trials.simulators) if trials.simulators else None,
        budget=BudgetOptions(max_usd=trials.max_usd, max_tokens=trials.max_tokens).budget(),
        repeats=trials.repeats,
        concurrency=trials.concurrency,
        skill=trials.skill,
        id=id,
    )
    with apps.open_runtime(app.settings, drive="own", callbacks={}, learning=None) as rt:
        cases = [dataclasses.replace(c, context=app.context) if not (c.run or c.context) else c for c in cases]
        cases += _cases_from_runs(rt, old, trials)
        with _progress(total=len(cases) * trials.repeats * (2 if new else 1), id=id) as on_trial:
            options["on_trial"] = on_trial
            result = compare(rt, old, new, cases, **options) if new else evaluate(rt, old, cases, **options)
    return _report(common, result, trials)


def _build_side(
    common: Common, *, name: str | None, model: ModelOptions, instructions: str | None, skill_folders: list[str | None]
) -> tuple[apps.App, Agent]:
    """Return the app, and its agent with the changes that the options ask for."""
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
        agent = variant(agent, instructions=decode(data, instructions))
    for folder in filter(None, skill_folders):
        if not (added := Skills(folder)).list():
            raise InvalidInput(f"{folder} has no skill. Name a folder with a SKILL.md, or with folders that have one.")
        agent = add_skills(agent, added)
    return app, agent


def _imported(flag: str, spec: str) -> Any:
    """Return the object that an option names as MODULE:NAME."""
    try:
        return apps.import_object(spec)
    except DefinitionError as error:
        cause = str(error).removeprefix("--app").partition(" Its runtimes")[0].lstrip(": ")
        raise InvalidInput(f"{flag} takes MODULE:NAME, and {spec} is not found ({cause})") from None


def _cases_from_runs(rt: Runtime, agent: Agent, trials: TrialOptions) -> list[Case]:
    """Return the past runs that the options name as cases, each expecting the answer that it gave then."""
    found = [lookup.find_run(rt, id) for id in trials.run or ()]
    if trials.recent is not None:
        found += rt.runs(agent=agent.name, status="completed", limit=whole_number("--recent", trials.recent, 1))
    runs = {run.id: run for run in found}.values()
    return [Case(run=run.id, expected=run.output if run.status == "completed" else None) for run in runs]


@contextlib.contextmanager
def _progress(total: int, id: str) -> Iterator[Callable[[Trial], None]]:
    """Show progress, and yield the function to call with each finished trial."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    is_terminal = sys.stderr.isatty()
    done: list[Trial] = []
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    bar = Progress(*columns, console=console(), transient=True, disable=not is_terminal)
    task = bar.add_task("", total=total)

    def advance(trial: Trial) -> None:
        done.append(trial)
        expected = max(total, len(done))  # A comparison may try some cases again.
        bar.update(task, advance=1, total=expected, description=_cost(Evaluation(id, tuple(done))))
        if not is_terminal:
            note(f"[{len(done)}/{expected}] {one_line(trial.case, 60)}: {_format_score(trial.score)}")

    try:
        with bar if is_terminal else contextlib.nullcontext():
            yield advance
    except KeyboardInterrupt:
        note(f"To go on from here, give the same command with --id {id}")
        raise


def _report(common: Common, result: Evaluation | Comparison, trials: TrialOptions) -> int:
    """Print the result, and return the exit code."""
    if isinstance(result, Comparison):
        totals = {
            "wins": result.wins,
            "losses": result.losses,
            "ties": result.ties,
            "old": result.old,
            "new": result.new,
        }
        score = result.new
        tolerance = 1 if trials.tolerance is None else trials.tolerance
        least = max((result.old or 0) - tolerance, trials.min_score or 0)
        worse = result.regression or (score or 0) < least - _ROUNDING
        head = ["CASE", "OLD", "NEW", "WINNER", "NOTE"]
        rows = [
            [
                p.case,
                _format_score(p.old.score),
                _format_score(p.new.score),
                p.winner,
                one_line(p.new.note or p.old.note, 200),
            ]
            for p in result.pairs
        ]
        summary = f"Old {_format_score(result.old)}, new {_format_score(score)}: {result.verdict}. {result.reason}"
    else:
        score = result.score
        totals = {"score": score}
        least = 1 if trials.min_score is None else trials.min_score
        worse = (score or 0) < least - _ROUNDING
        head = ["CASE", "SCORE", "RUN", "ANSWER OR NOTE"]
        rows = [
            [t.case, _format_score(t.score), t.run or "", one_line(t.note, 200) or one_line(t.output, 60)]
            for t in result.trials
        ]
        summary = f"Score {_format_score(score)} over {count(len(rows), 'trial')}, {result.inconclusive} inconclusive."
    if result.stopped:
        code = _EXIT_STOPPED
    elif worse or score is None:
        code = _EXIT_REGRESSION
    else:
        code = 0
    if common.json:
        totals |= {"inconclusive": result.inconclusive, "usd": result.usd, "tokens": result.tokens}
        say_json({**to_json_data(result), **totals, "passed": not code})
    else:
        say_table(head, rows)
        say(f"\n{summary}\nCost: {_cost(result)}.")
    if result.stopped:
        note(f"{result.stopped} To go on, raise it and add --id {result.id}", "yellow")
    elif code:
        note("No trial was conclusive." if score is None else "That is a regression.", "red")
    return code


def _format_score(score: float | None) -> str:
    return "-" if score is None else f"{score:.2f}"


def _cost(result: Evaluation | Comparison) -> str:
    dollars = "unpriced" if result.usd is None else f"${result.usd:,.4f}"
    return f"{dollars}, {result.tokens:,} tokens"
