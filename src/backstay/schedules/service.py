"""`rt.schedules`: runs that start at set times.

One transaction submits a tick's run and moves the schedule on, so each tick makes one run however many fire it.
"""

import builtins
import functools
import hashlib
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
from backstay.core.errors import DefinitionError, InvalidInput, NotAllowed, NotFound, RunConflict, ThreadBusy
from backstay.core.hooks import points_of
from backstay.core.messages import Text, text_of
from backstay.core.names import SEPARATOR, check_label, new_id, scoped
from backstay.engine import inputs, revocations, transitions
from backstay.engine.access import full_id, may_see, no_thread
from backstay.engine.engine import Engine
from backstay.engine.service import Service, access, acting
from backstay.engine.sync_wrapper import BlockingService, blocking
from backstay.engine.transitions import JournalWrite, Submission
from backstay.journal import clock, threads
from backstay.journal import entries as e
from backstay.journal.store import Connection
from backstay.schedules import ticks
from backstay.schedules.records import SCHEDULES, Missed, ScheduleRecord, lock_name

T = TypeVar("T")
MAX_EACH = 100
MAX_PROMPT = 100_000


@dataclass(frozen=True)
class Schedule:
    """A schedule at one moment.

    `next_at` is None once it is done, or while it is paused. `runs(group=schedule.group)` lists its runs.
    `digest` changes whenever the schedule is edited.
    """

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
    thread: str | None = None
    digest: str = ""


class AsyncScheduleService(Service):
    """Starts agents at set times. A schedule's runs act for the caller who made it."""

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
        thread: str | None = None,
        caller: Caller | str | None = None,
        context: Any = None,
        budget: Budget | None = None,
        missed: Missed = "once",
        replaces: str | None = None,
    ) -> Schedule:
        """Start the agent on a cron expression, or once `at` a time. A known `id` replaces that schedule.

        Given again unchanged, a schedule keeps its state, so this may be called each time a program starts.
        Each run gets a new thread, unless `thread` names one for them all. It is made if it does not exist.

        With `replaces` it is an edit, which leaves a paused schedule paused. It raises `RunConflict` unless that is
        still the schedule's digest.
        """
        engine = await self._engine()
        who = acting(self._viewer, caller)
        if not isinstance(agent, Agent):
            agent = await AsyncAgentService(self._opener, self._viewer).load(agent, tenant=who.tenant)
        if self._viewer and budget is not None:
            raise NotAllowed("Only the host may give a schedule a budget of its own. Leave it out.")
        if len(words := text_of(inputs.prompt_for(agent, prompt))) > MAX_PROMPT:
            raise InvalidInput(f"A schedule's prompt has at most {MAX_PROMPT:,} characters. Shorten it.")
        check_choice("missed", missed, Missed, InvalidInput)
        name = scoped("A schedule's id", new_id("schedule") if id is None else id, who.tenant)
        group = check_label("A schedule's id", f"schedule:{name}")
        budget = inputs.budget(budget)
        engine.checker.check_prices(agent, None, budget, group)
        asked = e.Submitted(agent.name, who, inputs.context(agent, context), budget, group=group)
        asked = msgspec.structs.replace(
            asked,
            definition="current" if agent.stored_version else None,
            terms=engine.dispatcher.terms,
            screened=points_of(agent.hooks),
            overtakes=thread is not None,  # A reminder must not queue behind a run that waits for days.
        )
        expression, once = _checked_timing(cron, at, tz, seconds=self._viewer is None)
        target = None if thread is None else scoped("A thread id", thread, who.tenant)
        wanted = ScheduleRecord(
            id=name, asked=asked, prompt=words, cron=expression, at=once, tz=tz, missed=missed, thread=target
        )

        def write(db: Connection) -> ScheduleRecord:
            old = _find_record(db, name)
            tenant = who.tenant or ""
            now = clock.now()
            if replaces is not None:
                self._check_edit(old, wanted, replaces)
            if old and self._viewer and not old.asked.caller.is_same(who):
                raise RunConflict(f"The id {name!r} is taken. Choose another, or leave it out.")
            refusal = revocations.refusal(db, who)
            if refusal and self._viewer:
                raise NotAllowed(refusal)
            if target:
                found = threads.find(db, target) or threads.create(db, target, who, now)
                if not (found.belongs_to(who) or (self._viewer is None and not found.caller)):
                    raise no_thread(target)
            if old and _definition(old) == _definition(wanted) and (refusal or not old.outdated):
                terms = old.asked.terms.renewed(asked.terms)
                return _put(db, old, asked=msgspec.structs.replace(asked, terms=terms))
            if self._viewer and not old and len(SCHEDULES.newest(db, tenant, parent=who.id)) >= MAX_EACH:
                raise InvalidInput(f"A caller has at most {MAX_EACH} schedules. Remove one.")
            if wanted.at is not None and wanted.at < clock.calendar() - ticks.LATE:
                raise InvalidInput(
                    f"{_local_time(wanted.at, tz):%Y-%m-%d %H:%M} in {tz} has passed. Choose a later time."
                )
            due = _next_tick(wanted, now) if wanted.at is None else clock.time_at(wanted.at)
            if old and replaces is not None and not refusal:
                return _put(db, wanted, due=due, paused=old.paused, last_run=old.last_run)
            return _put(db, wanted, due=due, paused=bool(refusal), outdated=bool(refusal), message=refusal or "")

        quota = f"schedules of\n{who.tenant}\n{who.id}"  # Two at once must not pass a caller's limit together.
        locks = [lock_name(who.tenant or "", name), quota, *([target] if target else [])]
        return _view(await engine.store.write(write, locks=locks))

    @access("viewer")
    async def list(self, *, limit: int = 1000, before: str | None = None) -> builtins.list[Schedule]:
        """Return schedules, newest first. A caller sees their own, and an admin the tenant's."""
        viewer = self._viewer
        limit = inputs.whole_number("limit", limit, 1)
        tenant = (viewer.tenant or "") if viewer else None
        whose = viewer.id if viewer and not may_see(viewer, Caller("", tenant=viewer.tenant)) else None
        last = None if before is None else full_id(before, viewer)
        found = await self._read(lambda db: SCHEDULES.newest(db, tenant, parent=whose, before=last, limit=limit))
        return [_view(each) for each in found]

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

        def write(db: Connection, record: ScheduleRecord) -> ScheduleRecord:
            due = _next_tick(record, clock.now()) if record.paused and record.cron else record.due
            who = self._viewer if self._viewer and self._viewer.is_same(record.asked.caller) else record.asked.caller
            if record.outdated and self._viewer and who is not self._viewer:
                raise NotAllowed(f"It would run with roles that {who.id} has lost. Only they can resume it.")
            revocations.check(db, who)
            terms = record.asked.terms.renewed(given)
            asked = msgspec.structs.replace(record.asked, caller=who, terms=terms)  # `who` has today's roles.
            return _put(db, record, asked=asked, paused=False, due=due, message="", outdated=False)

        return _view(await self._change(id, write))

    @access("member", "change schedules")
    async def remove(self, id: str | Schedule) -> None:
        """Remove a schedule. The runs that it has started go on."""
        await self._change(id, lambda db, record: SCHEDULES.remove(db, record.asked.caller.tenant or "", record.id))

    def _check_edit(self, old: ScheduleRecord | None, wanted: ScheduleRecord, replaces: str) -> None:
        if old is None or not may_see(self._viewer, old.asked.caller):
            raise RunConflict("The schedule was removed meanwhile, so nothing was saved.")
        if self._viewer and not self._viewer.is_same(old.asked.caller):
            raise NotAllowed(f"Its runs act for {old.asked.caller.id}, so only they may edit it. You can pause it.")
        if replaces != _digest(old):
            raise RunConflict("The schedule was changed meanwhile, so nothing was saved. Start from what it is now.")
        loses_context = old.asked.context != "null" and wanted.asked.context == "null"
        if self._viewer and (old.asked.budget or loses_context):
            raise NotAllowed("This schedule has a budget or a context that an edit would lose. Ask whoever made it.")

    async def _change(self, id: str | Schedule, write: Callable[[Connection, ScheduleRecord], T]) -> T:
        return await self._write(lambda db: write(db, self._find(db, id)), locks=())

    def _find(self, db: Connection, id: str | Schedule) -> ScheduleRecord:
        record = _find_record(db, name := full_id(id.id if isinstance(id, Schedule) else id, self._viewer))
        if record is None or not may_see(self._viewer, record.asked.caller):
            raise NotFound(f"There is no schedule {name!r:.80}. `backstay schedule list` shows them.")
        return record


async def fire(engine: Engine, seen: ScheduleRecord) -> None:
    """Submit a schedule's runs, unless it is no longer due. Whichever runtime has their agent drives them.

    Only the first run's ids are known beforehand, so the write that makes up for several ticks runs alone.
    """
    tenant = seen.asked.caller.tenant or ""
    first = _new_ids(seen)

    def write(change: JournalWrite) -> None:
        now = clock.now()
        record = SCHEDULES.get(change.db, tenant, seen.id)
        if record and not record.paused and record.due is not None and record.due <= now:
            _tick(change, record, now, engine, first if record.thread == seen.thread else _new_ids(record))

    await engine.writer.change(None, write, locks=[lock_name(tenant, seen.id), *first])


def _new_ids(record: ScheduleRecord) -> tuple[str, str]:
    """Return the ids of the run and the thread for one tick."""
    tenant = record.asked.caller.tenant
    return scoped("An id", new_id("run"), tenant), record.thread or scoped("An id", new_id("thread"), tenant)


def pause_all(db: Connection, caller: Caller, why: str) -> None:
    """Pause all of a caller's schedules, because the caller has lost a role or was revoked."""
    for record in SCHEDULES.newest(db, caller.tenant or "", parent=caller.id):
        _put(db, record, paused=True, message=why, outdated=True)


def _tick(change: JournalWrite, record: ScheduleRecord, now: float, engine: Engine, first: tuple[str, str]) -> None:
    """Submit the runs that a due schedule owes, the first with these ids, and move it on to its next tick."""
    db = change.db
    asked = record.asked
    last_run = record.last_run
    tenant = asked.caller.tenant
    if record.at is not None and record.at > clock.calendar() + 0.001:  # The clock has stepped back.
        _put(db, record, due=max(clock.time_at(record.at), now + 0.001))
        return
    current = CURRENT.get(db, tenant or "", asked.agent) if asked.definition else None
    try:
        if asked.definition and current is None:
            raise DefinitionError(f"Its agent {asked.agent!r} was removed.")
        owed = ticks.runs_owed(record.cron, zone(record.tz), record.due or now, now, record.missed)
        due = _next_tick(record, now)
    except DefinitionError as error:  # It is also raised if this machine does not know the zone.
        _put(db, record, paused=True, message=str(error))
        return
    definition = current.key if current else None
    terms = asked.terms.tightened(engine.dispatcher.terms)
    asked = msgspec.structs.replace(asked, notify=tuple(engine.settings.callbacks), definition=definition, terms=terms)
    message = "" if owed else "The last tick was missed, and skipped."
    for number in range(owed):
        run, thread = _new_ids(record) if number else first
        try:
            last_run = transitions.submit(change, Submission(run, thread, asked, (Text(record.prompt),), "")).id
        except ThreadBusy as error:  # One full thread must not hold up the other schedules.
            message = f"The last tick was skipped. {error}"
    _put(db, record, due=due, last_run=last_run, message=message)


def _definition(record: ScheduleRecord) -> tuple[object, ...]:
    """Return what `add` was given, without the schedule's state and what follows from the program."""
    asked = record.asked
    what = (asked.agent, asked.definition, asked.caller, asked.context, asked.budget, record.prompt)
    return what, record.cron, record.at, record.tz, record.missed, record.thread


def _digest(record: ScheduleRecord) -> str:
    """Return a hash of what a person can edit. It leaves out the context, which they may not be allowed to see."""
    edited = (record.asked.agent, record.prompt, record.cron, record.at, record.tz, record.missed, record.thread)
    return hashlib.sha256(msgspec.json.encode(edited)).hexdigest()[:32]


def _checked_timing(cron: object, at: object, tz: str, *, seconds: bool) -> tuple[str | None, float | None]:
    """Return the cron expression and the single time, of which exactly one is None."""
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


def _next_tick(record: ScheduleRecord, now: float) -> float | None:
    return next(ticks.after(record.cron, zone(record.tz), now), None) if record.cron else None


def _find_record(db: Connection, id: str) -> ScheduleRecord | None:
    return SCHEDULES.get(db, id.rpartition(SEPARATOR)[0], id)


def _put(db: Connection, old: ScheduleRecord, **changed: Any) -> ScheduleRecord:
    """Store a schedule with some fields changed, and return it."""
    record = msgspec.structs.replace(old, **changed)
    who = old.asked.caller
    due = None if record.paused else record.due
    SCHEDULES.put(db, who.tenant or "", record.id, record, parent=who.id, due=due, thread=record.thread)
    return record


def _local_time(stamp: float | None, tz: str) -> datetime | None:
    return None if stamp is None else datetime.fromtimestamp(stamp, zone(tz))


def _view(record: ScheduleRecord) -> Schedule:
    return Schedule(
        id=record.id,
        agent=record.asked.agent,
        prompt=record.prompt,
        caller=record.asked.caller,
        cron=record.cron,
        at=_local_time(record.at, record.tz),
        tz=record.tz,
        missed=record.missed,
        paused=record.paused,
        next_at=None if record.paused else _local_time(record.due, record.tz),
        last_run=record.last_run,
        group=record.asked.group or "",
        message=record.message,
        thread=record.thread,
        digest=_digest(record),
    )


class ScheduleService(BlockingService):
    """`AsyncScheduleService` without `await`."""

    add = blocking(AsyncScheduleService.add)
    list = blocking(AsyncScheduleService.list)
    get = blocking(AsyncScheduleService.get)
    pause = blocking(AsyncScheduleService.pause)
    resume = blocking(AsyncScheduleService.resume)
    remove = blocking(AsyncScheduleService.remove)
