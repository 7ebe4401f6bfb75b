"""`actions`, `undo`, `redo`, `rewind`, `fork` and `checkout`: who may ask, when, and what they are told."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pydantic_core
from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.core.change import Change
from backstay.core.errors import InvalidInput, NotAllowed, NotFound, ThreadBusy
from backstay.core.names import CHILD, new_id
from backstay.core.signature import json_arguments
from backstay.engine import inputs, resumption
from backstay.engine.access import find_run, find_thread, full_id, may_see
from backstay.engine.engine import Engine
from backstay.engine.transitions import JournalWrite
from backstay.guard.gate import consult, may_decide
from backstay.guard.policy import CallRequest
from backstay.journal import clock, runs, threads
from backstay.journal import entries as e
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.loop.draft import load
from backstay.loop.feed import FeedLevel, pause
from backstay.undo import action_log, conflicts
from backstay.undo.action_log import COMPENSATED, ActionLog, ActionRecord
from backstay.undo.context import UndoContext, undo_context
from backstay.undo.entries import UndoRequested
from backstay.undo.extensions import UndoExtensions
from backstay.undo.files import FileHistory
from backstay.undo.planner import Places, UndoPlan, names, plan
from backstay.undo.report import Action, UndoItem, UndoReport, action_of, item

_LOOK_BACK = 1000


@dataclass(frozen=True)
class UndoRequest:
    id: str
    viewer: Caller | None
    by: Caller | None
    dry_run: bool
    skip: Places
    force: Places
    redo: bool = False
    rewind: bool = False


@dataclass(frozen=True)
class _Scope:
    """The runs that a wish concerns, its actions, and how the thread stood when they were read."""

    tops: list[RunRecord]
    deeds: list[ActionRecord]
    head: int
    job: str | None
    rewind_to: int | None = None
    news: tuple[str, ...] = ()


def actions(db: Connection, id: str | None, target: str | None, viewer: Caller | None, limit: int) -> list[Action]:
    def listed(found: Iterable[ActionRecord]) -> list[Action]:
        return [a for a in map(action_of, found) if target is None or any(names([target], t) for t in a.targets)]

    if id is not None:
        return listed(_named(db, id, viewer)[2])
    by_top, reach = dict[str, list[Action]](), limit
    while True:  # a run may have no such action, so look further back until there are enough
        for run in (looked := runs.acting(db, target, viewer, reach)):
            if (top := action_log.top_of(db, run)).id not in by_top:
                by_top[top.id] = listed(action_log.read(db, [top]).deeds.values())
        if len(looked) < reach or sum(map(len, by_top.values())) >= limit:
            return sorted((each for some in by_top.values() for each in some), key=lambda each: each.at)[-limit:]
        reach *= 4


async def diff(engine: Engine, id: str, viewer: Caller | None = None) -> list[UndoItem]:
    """What a run or an action did, from the journal alone. Changes that follow on at one place are shown as one."""
    joined, last = list[tuple[ActionRecord, Change]](), dict[str, int]()
    found = (await engine.store.read(lambda db: _named(db, id, viewer)))[2]
    for deed, change in [(each, slot.original) for each in found for slot in each.slots]:
        place = repr(change.where)
        if change.kind == "file" and place in last and (earlier := joined[last[place]][1]).after == change.before:
            both = replace(change, before=earlier.before, doubt=earlier.doubt or change.doubt)
            joined[last[place]] = deed, both
        else:
            last[place] = len(joined)
            joined.append((deed, change))
    joined = [(deed, change) for deed, change in joined if change.kind != "file" or change.before != change.after]
    files = [change for _, change in joined if change.kind == "file"]
    texts = iter(await engine.extensions.get(FileHistory).diffs(files) if files else ())

    def text(change: Change) -> str:
        if change.kind == "row":  # its sides hold hidden columns
            return str(change.where["diff"])
        sides = (("-", change.before), ("+", change.after))
        return "\n".join(
            sign + pydantic_core.to_json(value).decode()[:2000] for sign, value in sides if value is not None
        )

    return [
        *(
            UndoItem(d.id, d.started.tool, c.target, c.doubt, next(texts) if c.kind == "file" else text(c))
            for d, c in joined
        ),
        *(UndoItem(deed.id, deed.started.tool, deed.started.tool, each) for deed in found for each in deed.caveats),
    ]


async def undo(engine: Engine, wish: UndoRequest) -> UndoReport:
    while True:
        scope = await engine.store.read(lambda db: _scope(db, wish))
        thread = scope.tops[0].thread
        if scope.job:
            await _see_through(engine, thread, scope.job)
            continue
        async with undo_context(engine, scope.tops) as shop:
            await _check_policy(engine, wish, scope, shop)
            planned = await plan(
                scope.deeds, shop, redo=wish.redo, skip=wish.skip, force=wish.force, diffs=wish.dry_run
            )
        if wish.dry_run:
            return await _with_runs(engine, wish, scope, planned.report)
        if planned.report.conflicts or not (planned.slots or scope.rewind_to is not None):
            # What stood in the way may only have been another undo of the same run, which has got ahead of this one.
            if await engine.store.read(functools.partial(_is_overtaken, scope=scope)):
                continue
            if planned.report.conflicts:
                raise conflicts.error((await _with_runs(engine, wish, scope, planned.report)).conflicts)
            return planned.report
        if job := await _commit(engine, wish, scope, planned):
            await _see_through(engine, thread, job)
            log = await engine.store.read(functools.partial(action_log.read, tops=scope.tops, until=job))
            return await _with_runs(engine, wish, scope, _report(log, job, planned))


def _named(db: Connection, id: str, viewer: Caller | None) -> tuple[RunRecord, ActionLog, list[ActionRecord]]:
    """The id of a run, of a subagent's run or of an action: the top run of its tree, and the actions under it."""
    id = full_id(id, viewer)
    try:
        run = find_run(db, id, viewer)
        id = run.id
    except NotFound:
        run = find_run(db, id.rpartition(CHILD)[0] or id, viewer)
    log = action_log.read(db, [top := action_log.top_of(db, run)])
    found = [deed for deed in log.deeds.values() if deed.id == id or deed.id.startswith(id + CHILD)]
    if not found and id != run.id:
        raise NotFound(f"There is no action {id!r}. actions({run.id!r}) lists those of its run.")
    return top, log, found


def last_changed(db: Connection, verb: str, thread: str | None) -> str | None:
    """The newest run with a change to show or to undo, or for "redo" the run that was undone last."""
    undone: dict[str, float] = {}
    for run in runs.newest(db, limit=_LOOK_BACK, thread=thread):
        found = action_log.read(db, [run]).deeds.values()
        slots = [slot for deed in found for slot in deed.slots]
        if verb == "redo":
            if times := [slot.tried_at for slot in slots if slot.undone and slot.original.kind != COMPENSATED]:
                undone[run.id] = max(times)
        elif any(verb == "diff" or not slot.undone for slot in slots) or any(deed.unfinished for deed in found):
            return run.id
    return max(undone, key=undone.__getitem__, default=None)


def _scope(db: Connection, wish: UndoRequest) -> _Scope:
    top, log, found = _named(db, wish.id, wish.viewer)
    thread, tops, rewind_to, news = find_thread(db, top.thread, None), [top], None, tuple[str, ...]()
    if wish.rewind:
        if any(deed.id == full_id(wish.id, wish.viewer) for deed in found):
            raise InvalidInput(f"{wish.id} is an action. Undo it, or rewind to its run, {top.id}.")
        top = _top_run(db, wish.id, wish.viewer)
        later = runs.newest(db, limit=2**31, thread=top.thread)
        tops = [run for run in reversed(later) if run.first >= top.first]
        if top.id in log.rewound:
            return _Scope([top], [], thread.head, None)
        if not all(may_see(wish.viewer, run.caller) for run in tops):
            raise NotAllowed("Others have used this thread since. Undo your own runs one by one instead.")
        found = list(action_log.read(db, tops).deeds.values())
        rewind_to = _before(db, top)[0]
        news = _still_true(db, thread, rewind_to, {run.id for run in tops})
    for run in tops:
        if run.status in runs.UNFINISHED:
            raise ThreadBusy(f"Run {run.id} is still {run.status}. Cancel it, or wait for it to end, first.")
    job = thread.run if thread.run and runs.find(db, thread.run) is None else None
    return _Scope(tops, found, thread.head, job, rewind_to, news)


def _still_true(db: Connection, thread: threads.ThreadRecord, position: int, leaving: set[str]) -> tuple[str, ...]:
    """The news that going back to this position would lose, which is of undos of the runs that stay."""
    news, matters = list(load(db, thread._replace(head=position)).news), True
    for entry in threads.read(db, thread, position, of_run=""):
        if isinstance(body := entry.body, UndoRequested):
            matters = not leaving.issuperset(body.runs)
        elif isinstance(body, e.NoticeAdded) and matters:
            news.append(body.text)
    return tuple(dict.fromkeys(reversed(news)))[::-1]


def _is_overtaken(db: Connection, scope: _Scope) -> bool:
    since = threads.read(db, find_thread(db, scope.tops[0].thread, None), scope.head, of_run="")
    return any(isinstance(entry.body, UndoRequested) for entry in since)


async def _check_policy(engine: Engine, wish: UndoRequest, scope: _Scope, shop: UndoContext) -> None:
    """The asker must be allowed "undo", and each tool whose work it reverses. Asking for it is their approval."""
    top, policy = scope.tops[0], engine.settings.policy
    who = wish.by or top.caller
    if who.tenant not in (None, top.caller.tenant):
        raise NotAllowed(f"{who.id} belongs to another tenant than run {top.id}. Ask someone of its own.")
    if policy is None:
        if bound := await engine.store.read(lambda db: [r.id for r in scope.tops if resumption.needs_policy(db, r)]):
            raise NotAllowed(
                f"Run {bound[0]} was accepted under a policy, and this runtime has none to ask about the undo. "
                "Give it policy=. If the policy is gone for good, policy=Rules() allows everything."
            )
        return
    how = {"id": wish.id, "redo": wish.redo, "rewind": wish.rewind, "force": bool(wish.force)}
    requests = [CallRequest(who, top.agent, "undo", "write", how)] + [
        _request(who, agent, each, shop)
        for each in scope.deeds
        if any(slot.undone == wish.redo for slot in each.slots)
        for agent in each.agents
    ]
    for request in requests:
        verdict, reason = await consult(policy, request)
        if verdict == "deny" or may_decide(policy, who, [dataclasses.replace(request, caller=top.caller)]) is False:
            what = "undo" if request.tool == "undo" else f"undo a call of {request.tool}"
            why = f" ({reason.rstrip('.')})" if reason else ""
            raise NotAllowed(f"The policy does not let {who.id or 'its caller'} {what}{why}. Give by= someone who may.")


def _request(who: Caller, agent: str, deed: ActionRecord, shop: UndoContext) -> CallRequest:
    """Return what the policy is asked about a call, under the names that its tool has today."""
    tool = shop.origin(deed).tool
    name, aliases = (tool.name, tool.aliases) if tool else (deed.started.tool, ())
    return CallRequest(who, agent, name, deed.started.effect, _arguments(deed, shop), aliases)


def _arguments(deed: ActionRecord, shop: UndoContext) -> Any:
    """As the policy saw them, with their defaults, if the tool is at hand and still takes them."""
    if tool := shop.origin(deed).tool:
        with contextlib.suppress(ValueError):
            parsed = tool.parameters.parse(deed.started.arguments, deed.started.pinned)
            return pydantic_core.to_jsonable_python(parsed, fallback=str, bytes_mode="base64")
    return json_arguments(deed.started.arguments)


async def _commit(engine: Engine, wish: UndoRequest, scope: _Scope, planned: UndoPlan) -> str | None:
    """The undo's id, or None if the thread has changed since it was planned."""
    undo, thread = new_id("undo"), scope.tops[0].thread
    ran = tuple(top.id for top in scope.tops)
    by_id = {deed.id: deed for deed in scope.deeds}
    changes = (by_id[action].slots[index].original for action, index in planned.slots)
    needs_agent = any(
        each.kind in (COMPENSATED, "row") or (each.kind == "file" and each.where.get("sandbox") is not None)
        for each in changes
    )

    def write(change: JournalWrite) -> str | None:
        record, state = change.thread(thread), change.state(thread)
        if state.job:
            return None
        going = next(iter(state.runs.values()), None)
        if (going and going.status != "waiting") or (record.owner and engine.store.is_alive(record.owner)):
            raise ThreadBusy(f"Thread {thread!r} is at work. Wait for that, or cancel it, and then undo.")
        if record.head != scope.head:
            return None
        asked = UndoRequested(undo, ran, planned.slots, wish.by, wish.redo, planned.forced, scope.rewind_to, scope.news)
        agent = threads.STORED_AGENT if scope.tops[0].definition else scope.tops[0].agent
        change.add(thread, "", [asked, e.JobQueued(undo, agent if needs_agent else threads.ANY_AGENT)])
        threads.set_owner(change.db, record.key, engine.store.owner)
        for hook in engine.extensions.get(UndoExtensions).request_hooks:
            hook(change.db, scope.tops, wish.redo)
        return undo

    async def accept() -> str | None:
        if job := await engine.writer.change(thread, write):
            engine.dispatcher.take_on(thread, job)
        return job

    return await engine.tasks.shielded(accept())


async def _see_through(engine: Engine, thread: str, job: str) -> None:
    """Wait for an undo to end, and take it over if its owner has died."""
    feed = engine.feeds.get(thread)
    with feed.listening(FeedLevel.STATUS) as news:
        while True:
            news.clear()
            if (await engine.store.read(lambda db: find_thread(db, thread, None))).run != job:
                return
            if feed.error:
                raise feed.error.with_traceback(None)
            engine.dispatcher.take_on(thread, job)
            await pause(news, 0.25)


def _report(log: ActionLog, undo: str, planned: UndoPlan) -> UndoReport:
    reverted, lost, blocked = [], [], []
    stopped = False
    for (action, index), foreseen in zip(planned.slots, planned.report.reverted, strict=True):
        deed = log.deeds[action]
        if (slot := deed.slots[index]).tried_by != undo:
            continue
        if slot.lost:
            reason = f"Its undo was interrupted, and may have happened. Check by hand. {slot.blocked}"
            lost.append(item(deed, index, reason.strip()))
            stopped = stopped or bool(slot.blocked)
        elif slot.blocked:
            blocked.append(item(deed, index, slot.blocked))
        else:
            reverted.append(foreseen)
    irreversible = (*planned.report.irreversible, *lost)
    return UndoReport(
        tuple(reverted), irreversible, planned.report.skipped, tuple(blocked), partial=stopped or bool(blocked)
    )


async def _with_runs(engine: Engine, wish: UndoRequest, scope: _Scope, report: UndoReport) -> UndoReport:
    if not report.conflicts:
        return report
    found = await engine.store.read(lambda db: conflicts.with_runs(db, report.conflicts, scope.deeds, wish.viewer))
    return dataclasses.replace(report, conflicts=found)


def _top_run(db: Connection, id: str, viewer: Caller | None) -> RunRecord:
    if (run := find_run(db, id, viewer)).parent:
        raise InvalidInput(f"Run {run.id} is a subagent's. Give the run at the top of its tree.")
    return run


def _before(db: Connection, run: RunRecord) -> tuple[int, Any]:
    """The position just before a run first started, and the memo that it started with."""
    thread = find_thread(db, run.thread, None)
    for entry in threads.read(db, thread, run.first, of_run=run.id):
        if isinstance(entry.body, e.Started):
            return entry.position - 1, entry.body.memo
    # It never started, so it stands after whatever was ahead of it in the queue.
    ahead = runs.newest(db, limit=2**31, thread=run.thread, before=run.id)
    if any(each.status in runs.UNFINISHED for each in ahead):
        raise ThreadBusy(f"Run {run.id} is behind a run that has not ended. Wait for that one first.")
    return max([run.first, *(each.last for each in ahead)]), None


def pointer_before(db: Connection, run: RunRecord) -> e.Forked:
    """Return the first entry of a fork that has the conversation as this run found it."""
    position, _ = _before(db, run)
    then = load(db, find_thread(db, run.thread, None)._replace(head=position))
    unread = tuple(replace(each, run="", first=0) for each in then.unread if each.first < run.first)
    return e.Forked(run.thread, position, unread)


def fork(change: JournalWrite, id: str, viewer: Caller | None, thread: str) -> None:
    run = _top_run(change.db, id, viewer)
    source = find_thread(change.db, run.thread, viewer)
    if threads.find(change.db, thread):
        raise InvalidInput(f"The id {thread!r} is taken. Choose another, or leave it out.")
    threads.create(
        change.db, thread, Caller(source.caller, tenant=source.tenant or None), clock.now(), source=source.id
    )
    pointer = pointer_before(change.db, run)
    threads.append(change.db, change.thread(thread).key, [e.Entry(1, clock.now(), "", pointer)])


def snapshot(db: Connection, id: str, viewer: Caller | None) -> Any:
    run = _top_run(db, id, viewer)
    if (memo := _before(db, run)[1]) is None:
        raise NotFound(
            f"Run {run.id} took no snapshot. For later runs, use Runtime(undo=Undo(snapshots=True)), or for the "
            "built-in agent put snapshots = true under [undo] in backstay.toml."
        )
    return memo


def places(name: str, given: object) -> Places:
    if isinstance(given, bool):
        return given
    listed = inputs.listed(given)
    if not all(isinstance(each, str) and each for each in listed):
        raise InvalidInput(f"{name} takes True, or the targets of places, as in {name}=['notes.txt'].")
    return listed
