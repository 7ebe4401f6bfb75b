"""The commands for operators: the health of the queue, tracebacks, changes to many runs at once, and erasure."""

import functools
import textwrap
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from backstay import Caller, InvalidInput
from backstay.cli import approval_prompt, apps, lookup
from backstay.cli.console import count, format_time, note, sanitize, say, say_json, say_table
from backstay.cli.options import BudgetOptions, Common, Limit, Yes, argument, flag, option
from backstay.cli.times import format_age, parse_time
from backstay.types import BulkResult, Erasure, Health

DryRun = Annotated[bool, flag("--dry-run", "Only say what would change.")]


@dataclass(frozen=True)
class FilterOptions:
    """The options that choose runs for a change in bulk."""

    status: Annotated[str | None, option("STATUS", "Only those that are, say, waiting or failed.")] = None
    reason: Annotated[str | None, option("REASON", "Only those with this reason, as `runs` shows it.")] = None
    since: Annotated[str | None, option("TIME", "Only those started since, as in 2h or 2026-01-31.")] = None
    until: Annotated[str | None, option("TIME", "Only those started before.")] = None
    agent: Annotated[str | None, option("NAME", "Only this agent's.")] = None
    caller: Annotated[str | None, option("ID", "Only this caller's.")] = None
    tenant: Annotated[str | None, option("NAME", "The tenant of --caller.")] = None
    group: Annotated[str | None, option("NAME", "Only this group's.")] = None
    limit: Annotated[int, option("N", "How many at most; 1,000 unless set.")] = 1000

    def filters(self) -> dict[str, Any]:
        """Check the options, and return them as the runtime takes them."""
        if self.tenant is not None and self.caller is None:
            raise InvalidInput("--tenant only says whose --caller it is. Give --caller too.")
        given = {name: value for name, value in vars(self).items() if name != "tenant"}
        return given | {
            "since": parse_time("--since", self.since),
            "until": parse_time("--until", self.until),
            "caller": None if self.caller is None else Caller(self.caller, tenant=self.tenant),
        }


def status(common: Common) -> None:
    """Show the queues, what is waited for, how runs have ended, and today's spend."""
    with apps.open_idle(apps.load(common)) as rt:
        health = rt.operations.health()
    if common.json:
        return say_json(health)
    say(_summary(health))
    tables: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("QUEUE OF", "READY", "OLDEST"): [
            (q.agent, f"{q.depth:,}", format_age(q.oldest_seconds)) for q in health.queues
        ],
        ("RUNS OF", "ENDED", "REASON", "TIMES"): [
            (o.agent, o.status, o.reason, f"{o.count:,}") for o in health.outcomes
        ],
        ("CALLS OF", "TOOL", "INTERRUPTED"): [(i.agent, i.tool, f"{i.count:,}") for i in health.interrupted],
    }
    for head, rows in tables.items():
        if rows:
            say("")
            say_table(head, rows)
    return None


def tracebacks(
    common: Common,
    run: Annotated[str | None, argument("A run's id. By default every run.")] = None,
    limit: Limit = 20,
) -> None:
    """Show the exceptions that tools did not expect, newest first."""
    with apps.open_idle(apps.load(common)) as rt:
        found = rt.operations.tracebacks(None if run is None else lookup.find_run(rt, run).id, limit=limit)
    if common.json:
        return say_json(found)
    for each in found:  # The text is indented, so that none of it can pass for a heading.
        say(f"{format_time(each.at)}  {each.run}  {each.agent}: {each.tool}")
        say(textwrap.indent(sanitize(each.traceback), "  "))
    return None if found else note("No tool has raised an unexpected exception.")


def resume(
    common: Common, which: FilterOptions, budget: BudgetOptions, dry_run: DryRun = False, yes: Yes = False
) -> int:
    """Put the matching runs that failed, stopped or are held by a backup back in the queue, for workers to drive."""
    with apps.open_idle(apps.load(common)) as rt:
        change = functools.partial(rt.operations.resume_runs, budget=budget.budget(), **which.filters())
        return _change(common, change, "resume", "Resumed", dry_run=dry_run, yes=yes)


def cancel(common: Common, which: FilterOptions, dry_run: DryRun = False, yes: Yes = False) -> int:
    """End the matching unfinished runs for good, whichever processes drive them."""
    with apps.open_idle(apps.load(common)) as rt:
        change = functools.partial(rt.operations.cancel_runs, **which.filters())
        return _change(common, change, "cancel", "Cancelled", dry_run=dry_run, yes=yes)


def erase(
    common: Common,
    caller: Annotated[str, argument("The person's id.")],
    tenant: Annotated[str | None, option("NAME", "Their tenant.")] = None,
    shared: Annotated[bool, flag("--shared", "Also delete threads that they share with other callers.")] = False,
    dry_run: DryRun = False,
    yes: Yes = False,
) -> int:
    """Remove all that is stored about a person for good. Their spend stays, under an alias."""
    whom = Caller(caller, tenant=tenant)
    with apps.open_idle(apps.load(common)) as rt:
        if not (dry_run or yes):
            note(f"This erases {_erased(rt.erase(whom, dry_run=True))}.")
            if not approval_prompt.confirm_or_require_yes(common, f"Erase {caller}? It cannot be undone."):
                return 1
        result = rt.erase(whom, dry_run=dry_run, shared=shared)
    common.print_result(result, f"{'Would erase' if dry_run else 'Erased'} {_erased(result)}.")
    if not any(result.removed.values()):
        note("Nothing was found. Check the id, and give --tenant if they have one.", "yellow")
    return 0


def _erased(result: Erasure) -> str:
    kinds = ", ".join(f"{kind}: {number:,}" for kind, number in result.removed.items())
    return f"{kinds}; shared with others: {', '.join(result.shared_threads)}" if result.shared_threads else kinds


def _change(
    common: Common, change: functools.partial[BulkResult], verb: str, done: str, *, dry_run: bool, yes: bool
) -> int:
    counted_at = datetime.now(UTC)
    result = change(dry_run=dry_run or not yes)
    if result.runs and not (dry_run or yes):
        question = f"{verb.capitalize()} {count(len(result.runs), 'run')}?"
        if not approval_prompt.confirm_or_require_yes(common, question):
            return 1
        # A run that has started since the count was not part of the question.
        result = change(until=min(change.keywords["until"] or counted_at, counted_at))
    if common.json:
        say_json(result)
        return 0
    for id in result.runs:
        say(id)
    for id, why in result.skipped.items():
        note(f"Skipped {id}: {why}", "yellow")
    note(f"{f'Would {verb}' if dry_run else done} {count(len(result.runs), 'run')}.")
    if result.more:
        note("More runs match. Repeat the command, or raise --limit.", "yellow")
    return 0


def _summary(health: Health) -> str:
    unfinished = ", ".join(f"{number:,} {status}" for status, number in health.runs.items())
    held = f" ({health.held:,} held)" if health.held else ""
    usd = sum(each.usd for each in health.spend_today)
    tokens = sum(each.input_tokens + each.output_tokens for each in health.spend_today)
    lines = {
        "Runs": unfinished + held,
        "Workers": f"{health.busy_workers:,} busy",
        "Approvals": _waiting(health.approvals, health.oldest_approval_seconds),
        "Results": _waiting(health.results, health.oldest_result_seconds),
        "Today": f"${usd:,.4f} and {count(tokens, 'token')} since midnight UTC",
    }
    return "\n".join(f"{label:<11}{text}" for label, text in lines.items())


def _waiting(number: int, oldest: float) -> str:
    return f"{number:,} waited for, the oldest for {format_age(oldest)}" if number else "none waited for"
