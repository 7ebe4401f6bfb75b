"""`rt.schedules`: runs that start at set times.

One transaction submits a tick's run and moves the schedule on, so each tick makes one run however many fire it.
"""

import builtins
import functools
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec

from backstay.agents.catalog import CURRENT
from backstay.agents.service import AsyncAgentService
from backstay.core.agent import Agent
from backstay.core.budget import Budget, check_choice, zone
from backstay.core.caller import Caller
from backstay.core.errors import DefinitionError, InvalidInput, NotAllowed, NotFound, RunConflict
from backstay.core.hooks import points_of
from backstay.core.messages import Text, text_of
from backstay.core.names import SEPARATOR, check_label, new_id, scoped
from backstay.engine import inputs, revocations, transitions
from backstay.engine.access import full_id, may_see
from backstay.engine.blocking import BlockingService, blocking
from backstay.engine.engine import Engine
from backstay.engine.service import Service, access, acting
from backstay.engine.transitions import JournalWrite, Submission
from backstay.journal import clock
from backstay.journal import entries as e
from backstay.journal.store import Connection
from backstay.journal.terms import Terms
from backstay.schedules import ticks
from backstay.schedules.records import SCHEDULES, Missed, ScheduleRecord

T = TypeVar("T")
MAX_EACH = 100
MAX_PROMPT = 100_000
_AT_ONCE = 50


@dataclass(frozen=True)
class Schedule:
    """`next_at` is None once it is done, or while it is paused. `runs(group=schedule.group)` lists its runs."""

    id: str
    agent: str
    prompt: str
    caller: Caller
    cron: str | None
    at: datetime | None
    tz: str
    missed: Missed
    paused: bool
    next_at: datetime | None
    last_run: str | None
    group: str
    message: str


class AsyncScheduleService(Service):
    @access("member", "make schedules")
    async def add(
        self,
        agent: Agent | str,
        prompt: str,
        *,
        cron: str | None = None,
        at: datetime | str | None = None,
        tz: str = "UTC",
        id: str | None = None,
        caller: Caller | str | None = None,
        context: Any = None,
        budget: Budget | None = None,
        missed: Missed = "once",
    ) -> Schedule:
        """Start the agent on a cron expression, or once `at` a time. A known `id` replaces that schedule.

        Given again unchanged, a schedule keeps its state, so this may be called each time a program starts.
        """
        engine, who = await self._engine(), acting(self._viewer, caller)
        if not isinstance(agent, Agent):
            agent = await AsyncAgentService(self._opening, self._viewer).load(agent, tenant=who.tenant)
        if self._viewer and budget is not None:
            raise NotAllowed("Only the host may give a schedule a budget of its own. Leave it out.")
        if len(words := text_of(inputs.prompt(prompt))) > MAX_PROMPT:
            raise InvalidInput(f"A schedule's prompt has at most {MAX_PROMPT:,} characters. Shorten it.")
        check_choice("missed", missed, Missed, InvalidInput)
        name = scoped("A schedule's id", new_id("schedule") if id is None else id, who.tenant)
        group = check_label("A schedule's id", f"schedule:{name}")
        budget = inputs.budget(budget)
        engine.checker.check_prices(agent, None, budget, group)
        asked = e.Submitted(agent.name, who, inputs.context(agent, context), budget, group=group)
        asked = msgspec.structs.replace(
            asked,
            definition=agent.stored_version and "current",
            terms=engine.dispatcher.terms,
            screened=points_of(agent.hooks),
        )
        wanted = ScheduleRecord(name, asked, words, *_timing(cron, at, tz, seconds=self._viewer is None), tz, missed)

        def write(db: Connection) -> ScheduleRecord:
            old, tenant, now = _get(db, name), who.tenant or "", clock.now()
            if old and self._viewer and not old.asked.caller.is_same(who):
                raise RunConflict(f"The id {name!r} is taken. Choose another, or leave it out.")
            refusal = revocations.refusal(db, who)
            if refusal and self._viewer:
                raise NotAllowed(refusal)
            if old and _definition(old) == _definition(wanted) and (refusal or not old.outdated):
                terms = old.asked.terms.renewed(asked.terms)
                return _put(db, old, asked=msgspec.structs.replace(asked, terms=terms))
            if self._viewer and not old and len(SCHEDULES.newest(db, tenant, parent=who.id)) >= MAX_EACH:
                raise InvalidInput(f"A caller has at most {MAX_EACH} schedules. Remove one.")
            if wanted.at is not None and wanted.at < clock.calendar() - ticks.LATE:
                raise InvalidInput(f"{_moment(wanted.at, tz)} has passed. Check the time and its zone.")
            due = _next(wanted, now) if wanted.at is None else clock.time_at(wanted.at)
            return _put(db, wanted, due=due, paused=bool(refusal), outdated=bool(refusal), message=refusal or "")

        return _view(await engine.store.write(write))

    @access("viewer")
    async def list(self, *, limit: int = 1000, before: str | None = None) -> builtins.list[Schedule]:
        """Return schedules, newest first. A caller sees their own, and an admin the tenant's."""
        viewer, limit = self._viewer, inputs.whole_number("limit", limit, 1)
        tenant = (viewer.tenant or "") if viewer else None
        whose = viewer.id if viewer and not may_see(viewer, Caller("", tenant=viewer.tenant)) else None
        last, store = None if before is None else full_id(before, viewer), (await self._engine()).store
        return [
            *map(
                _view, await store.read(lambda db: SCHEDULES.newest(db, tenant, parent=whose, before=last, limit=limit))
            )
        ]

    @access("viewer")
    async def get(self, id: str | Schedule) -> Schedule:
        """Return one schedule."""
        return _view(await self._read(lambda db: self._find(db, id)))

    @access("member", "change schedules")
    async def pause(self, id: str | Schedule) -> Schedule:
        """Stop a schedule from starting runs until it is resumed, and return it."""
        return _view(await self._change(id, functools.partial(_put, paused=True)))

    @access("member", "change schedules")
    async def resume(self, id: str | Schedule) -> Schedule:
        """Let a paused schedule start runs again, and return it. Cron ticks during the pause are not made up."""
        given = (await self._engine()).dispatcher.terms

        def write(db: Connection, plan: ScheduleRecord) -> ScheduleRecord:
            due = _next(plan, clock.now()) if plan.paused and plan.cron else plan.due
            who = self._viewer if self._viewer and self._viewer.is_same(plan.asked.caller) else plan.asked.caller
            if plan.outdated and self._viewer and who is not self._viewer:
                raise NotAllowed(f"It would run with roles that {who.id} has lost. Only they can resume it.")
            revocations.check(db, who)
            terms = plan.asked.terms.renewed(given)
            asked = msgspec.structs.replace(plan.asked, caller=who, terms=terms)  # with the roles that they have now
            return _put(db, plan, asked=asked, paused=False, due=due, message="", outdated=False)

        return _view(await self._change(id, write))

    @access("member", "change schedules")
    async def remove(self, id: str | Schedule) -> None:
        """Remove a schedule. The runs that it has started go on."""
        await self._change(id, lambda db, plan: SCHEDULES.remove(db, plan.asked.caller.tenant or "", plan.id))

    async def _change(self, id: str | Schedule, write: Callable[[Connection, ScheduleRecord], T]) -> T:
        return await self._write(lambda db: write(db, self._find(db, id)))

    def _find(self, db: Connection, id: str | Schedule) -> ScheduleRecord:
        plan = _get(db, name := full_id(id.id if isinstance(id, Schedule) else id, self._viewer))
        if plan is None or not may_see(self._viewer, plan.asked.caller):
            raise NotFound(f"There is no schedule {name!r:.80}. `backstay schedule list` shows them.")
        return plan


async def fire(engine: Engine) -> None:
    """Submit the runs that are due. Whichever runtime has their agent drives them."""

    def write(change: JournalWrite) -> None:
        now = clock.now()
        for plan in SCHEDULES.due(change.db, now, _AT_ONCE):
            _tick(change, plan, now, tuple(engine.settings.callbacks), engine.dispatcher.terms)

    while await engine.store.read(lambda db: SCHEDULES.due(db, clock.now(), 1)):
        await engine.writer.change(None, write)
        engine.tasks.wakeup.set()


def pause_all(db: Connection, caller: Caller, why: str) -> None:
    for plan in SCHEDULES.newest(db, caller.tenant or "", parent=caller.id):
        _put(db, plan, paused=True, message=why, outdated=True)


def _tick(change: JournalWrite, plan: ScheduleRecord, now: float, notify: tuple[e.Notify, ...], terms: Terms) -> None:
    db, asked, last, tenant = change.db, plan.asked, plan.last_run, plan.asked.caller.tenant
    if plan.at is not None and plan.at > clock.calendar() + 0.001:  # The clock has stepped back.
        _put(db, plan, due=max(clock.time_at(plan.at), now + 0.001))
        return
    current = CURRENT.get(db, tenant or "", asked.agent) if asked.definition else None
    try:
        if asked.definition and current is None:
            raise DefinitionError(f"Its agent {asked.agent!r} was removed.")
        owed, due = ticks.runs_owed(plan.cron, zone(plan.tz), plan.due or now, now, plan.missed), _next(plan, now)
    except DefinitionError as error:  # also if this machine does not know the zone
        _put(db, plan, paused=True, message=str(error))
        return
    definition = current.key if current else None
    asked = msgspec.structs.replace(asked, notify=notify, definition=definition, terms=asked.terms.tightened(terms))
    for _ in range(owed):
        last, thread = (scoped("An id", new_id(kind), tenant) for kind in ("run", "thread"))
        transitions.submit(change, Submission(last, thread, asked, (Text(plan.prompt),), ""))
    _put(db, plan, due=due, last_run=last, message="" if owed else "The last tick was missed, and skipped.")


def _definition(plan: ScheduleRecord) -> tuple[object, ...]:
    """Return what `add` was given, without the schedule's state and what follows from the program."""
    asked = plan.asked
    what = (asked.agent, asked.definition, asked.caller, asked.context, asked.budget, plan.prompt)
    return what, plan.cron, plan.at, plan.tz, plan.missed


def _timing(cron: object, at: object, tz: str, *, seconds: bool) -> tuple[str | None, float | None]:
    if (cron is None) == (at is None):
        raise InvalidInput("Give either a cron expression, as in '0 9 * * MON', or one time, as in '2030-01-31 09:00'.")
    try:
        where = zone(inputs.text("tz", tz))
    except DefinitionError as error:
        raise InvalidInput(str(error)) from None
    if cron is not None:
        return ticks.checked(inputs.text("cron", cron), where, clock.now(), seconds=seconds), None
    try:
        moment = at if isinstance(at, datetime) else datetime.fromisoformat(inputs.text("at", at).strip())
        stamp = moment.replace(tzinfo=moment.tzinfo or where).timestamp()
        datetime.fromtimestamp(stamp, where).astimezone(UTC)
    except (ValueError, OverflowError, OSError):
        raise InvalidInput(f"{at!r:.80} is no time. Write it as in '2030-01-31 09:00'.") from None
    return None, stamp


def _next(plan: ScheduleRecord, now: float) -> float | None:
    return next(ticks.after(plan.cron, zone(plan.tz), now), None) if plan.cron else None


def _get(db: Connection, id: str) -> ScheduleRecord | None:
    return SCHEDULES.get(db, id.rpartition(SEPARATOR)[0], id)


def _put(db: Connection, old: ScheduleRecord, **changed: Any) -> ScheduleRecord:
    plan, who = msgspec.structs.replace(old, **changed), old.asked.caller
    SCHEDULES.put(db, who.tenant or "", plan.id, plan, parent=who.id, due=None if plan.paused else plan.due)
    return plan


def _moment(stamp: float | None, tz: str) -> datetime | None:
    return None if stamp is None else datetime.fromtimestamp(stamp, zone(tz))


def _view(plan: ScheduleRecord) -> Schedule:
    asked, at, due = plan.asked, _moment(plan.at, plan.tz), _moment(None if plan.paused else plan.due, plan.tz)
    when = (plan.cron, at, plan.tz, plan.missed, plan.paused, due)
    return Schedule(
        plan.id, asked.agent, plan.prompt, asked.caller, *when, plan.last_run, asked.group or "", plan.message
    )


class ScheduleService(BlockingService):
    """`AsyncScheduleService` without `await`."""

    add = blocking(AsyncScheduleService.add)
    list = blocking(AsyncScheduleService.list)
    get = blocking(AsyncScheduleService.get)
    pause = blocking(AsyncScheduleService.pause)
    resume = blocking(AsyncScheduleService.resume)
    remove = blocking(AsyncScheduleService.remove)
