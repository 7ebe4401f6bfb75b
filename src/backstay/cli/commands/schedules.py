"""The commands under `backstay schedule`."""

from typing import TYPE_CHECKING, Annotated, Any

from backstay.cli import agents, apps
from backstay.cli.console import brief, note
from backstay.cli.options import BudgetOptions, Common, ModelOptions, StartOptions, argument, option
from backstay.cli.piped import prompt_from
from backstay.core.errors import InvalidInput

if TYPE_CHECKING:
    from backstay.schedules.service import Schedule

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
    agent: Annotated[str | None, option("NAME", "Which agent of the app, or a stored one.")] = None,
    caller: Annotated[str | None, option("ID", "Who its runs act for.")] = None,
    context: Annotated[str | None, option("JSON", "Its runs' context.")] = None,
) -> None:
    """Start an agent on a cron expression, or once. A running worker or server fires it."""
    app, _ = agents.for_new_run(common, StartOptions(agent=agent, context=context), ModelOptions())
    if common.app is None and agent not in (None, app.agent.name):
        raise InvalidInput("The server drives no variant of backstay.toml, so it would never fire. Leave --agent out.")
    given: dict[str, Any] = {"cron": cron, "at": at, "tz": tz, "missed": missed, "id": id, "caller": caller}
    given |= {"context": app.context, "budget": budget.budget()}
    with apps.opened(app.settings, "none", callbacks={}) as rt:
        _tell(common, rt.schedules.add(app.agent, prompt_from(prompt), **given))
    note(f"It fires while `{common.command('worker' if common.app else 'serve')}` is running.")


def list_(common: Common) -> None:
    """List the schedules, newest first."""
    with apps.looking(apps.load(common)) as rt:
        found = rt.schedules.list()
    rows = (
        (s.id, s.agent, f"{s.cron or 'once'} ({s.tz})", _next(s), s.last_run or "-", brief(s.prompt)) for s in found
    )
    none = f"There are no schedules. Make one with `{common.command('schedule', 'add')}`."
    common.tabulate(found, ("SCHEDULE", "AGENT", "WHEN", "NEXT", "LAST RUN", "PROMPT"), rows, none)


def pause(common: Common, schedule: Id) -> None:
    """Start no more runs until it is resumed."""
    with apps.looking(apps.load(common)) as rt:
        _tell(common, rt.schedules.pause(schedule))


def resume(common: Common, schedule: Id) -> None:
    """Go on from the next tick."""
    with apps.looking(apps.load(common)) as rt:
        _tell(common, rt.schedules.resume(schedule))


def remove(common: Common, schedule: Id) -> None:
    """Remove a schedule. The runs that it has started go on."""
    with apps.looking(apps.load(common)) as rt:
        rt.schedules.remove(schedule)
    common.tell({"removed": schedule}, f"Removed {schedule}.")


def _next(schedule: "Schedule") -> str:
    if schedule.next_at:
        return f"{schedule.next_at:%Y-%m-%d %H:%M %Z}"
    return f"paused {schedule.message}".strip() if schedule.paused else "done"


def _tell(common: Common, schedule: "Schedule") -> None:
    common.tell(schedule, f"{schedule.id}: {'next at ' * bool(schedule.next_at)}{_next(schedule)}")
