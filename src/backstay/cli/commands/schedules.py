"""The commands under `backstay schedule`."""

from typing import TYPE_CHECKING, Annotated, cast

from backstay import InvalidInput
from backstay.cli import agents, apps
from backstay.cli.console import note, one_line
from backstay.cli.options import BudgetOptions, Common, ModelOptions, StartOptions, argument, option
from backstay.cli.piped import prompt_from

if TYPE_CHECKING:
    from backstay.schedules import Schedule
    from backstay.types import Missed

Id = Annotated[str, argument("A schedule's id.")]


def add(
    common: Common,
    budget: BudgetOptions,
    prompt: Annotated[list[str] | None, argument("Piped input joins it.")] = None,
    cron: Annotated[str | None, option("EXPRESSION", "Minute, hour, day, month and weekday.")] = None,
    at: Annotated[str | None, option("TIME", "Once, as in '2030-01-31 09:00'.")] = None,
    tz: Annotated[str, option("ZONE", "As in Europe/Paris; UTC unless set.")] = "UTC",
    missed: Annotated[str, option("RULE", "For missed ticks: once (the default), skip or all.")] = "once",
    id: Annotated[str | None, option("ID", "Its name. A known one is replaced.")] = None,
    thread: Annotated[str | None, option("ID", "Fire into this thread, and not into a new one each time.")] = None,
    agent: Annotated[str | None, option("NAME", "Which agent of the app, or a stored one.")] = None,
    caller: Annotated[str | None, option("ID", "Who its runs act for.")] = None,
    context: Annotated[str | None, option("JSON", "Its runs' context.")] = None,
) -> None:
    """Start an agent on a cron expression, or once. A running worker or server fires it."""
    app, _ = agents.for_new_run(common, StartOptions(agent=agent, context=context), ModelOptions())
    if common.app is None and agent not in (None, app.agent.name):
        raise InvalidInput("The server drives no variant of backstay.toml, so it would never fire. Leave --agent out.")
    run_budget = budget.budget()
    with apps.open_runtime(app.settings, drive="none", callbacks={}) as rt:
        schedule = rt.schedules.add(
            app.agent,
            prompt_from(prompt),
            cron=cron,
            at=at,
            tz=tz,
            missed=cast("Missed", missed),  # The service checks it.
            id=id,
            thread=thread,
            caller=caller,
            context=app.context,
            budget=run_budget,
        )
    _print_schedule(common, schedule)
    note(f"It fires while `{common.command('worker' if common.app else 'serve')}` is running.")


def list_(common: Common) -> None:
    """List the schedules, newest first."""
    with apps.open_idle(apps.load(common)) as rt:
        found = rt.schedules.list()
    rows = (
        (s.id, s.agent, f"{s.cron or 'once'} ({s.tz})", _next_tick(s), s.last_run or "-", one_line(s.prompt))
        for s in found
    )
    if_empty = f"There are no schedules. Make one with `{common.command('schedule', 'add')}`."
    common.print_list(found, ("SCHEDULE", "AGENT", "WHEN", "NEXT", "LAST RUN", "PROMPT"), rows, if_empty)


def pause(common: Common, schedule: Id) -> None:
    """Start no more runs until it is resumed."""
    with apps.open_idle(apps.load(common)) as rt:
        _print_schedule(common, rt.schedules.pause(schedule))


def resume(common: Common, schedule: Id) -> None:
    """Go on from the next tick."""
    with apps.open_idle(apps.load(common)) as rt:
        _print_schedule(common, rt.schedules.resume(schedule))


def remove(common: Common, schedule: Id) -> None:
    """Remove a schedule. The runs that it has started go on."""
    with apps.open_idle(apps.load(common)) as rt:
        rt.schedules.remove(schedule)
    common.print_result({"removed": schedule}, f"Removed {schedule}.")


def _next_tick(schedule: "Schedule") -> str:
    """Return when the schedule fires next, or why it does not."""
    if schedule.next_at:
        return f"{schedule.next_at:%Y-%m-%d %H:%M %Z}"
    return f"paused {schedule.message}".strip() if schedule.paused else "done"


def _print_schedule(common: Common, schedule: "Schedule") -> None:
    state = f"next at {_next_tick(schedule)}" if schedule.next_at else _next_tick(schedule)
    common.print_result(schedule, f"{schedule.id}: {state}")
