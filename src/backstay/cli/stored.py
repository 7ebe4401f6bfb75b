"""What the commands need from a runtime beyond its public methods. They reach it as the server does, by `Browsing`."""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from backstay import Agent, Approval, Budget, Run, Runtime, UndoItem
from backstay.cli import apps
from backstay.core.errors import InvalidInput, NotFound
from backstay.core.model import Models
from backstay.engine import operations, visibility
from backstay.engine.access import find_run, find_thread
from backstay.engine.event_stream import event_of
from backstay.engine.views import root_of
from backstay.events import Event
from backstay.journal import entries, threads
from backstay.journal.runs import UNFINISHED
from backstay.journal.store import Connection
from backstay.loop.draft import load
from backstay.runtime.inspection import Browsing
from backstay.undo import requests

T = TypeVar("T")


@dataclass(frozen=True)
class StoredRequest:
    """How a run was asked for, and the last position in its thread. Only a stored agent has a `definition`."""

    context: Any
    definition: str | None
    model: list[dict[str, Any]] | None
    budget: Budget | None
    head: int


def stored(rt: Runtime, run: Run) -> StoredRequest:
    def read(db: Connection) -> StoredRequest:
        thread = find_thread(db, run.thread, None)
        asked = threads.entry_at(db, run.thread, find_run(db, run.id, None).first).body
        assert isinstance(asked, entries.Submitted)
        now = load(db, thread).run(run.id) or asked
        return StoredRequest(json.loads(asked.context), asked.definition, now.model, now.budget, thread.head)

    return _read(rt, read)


def agent_of(rt: Runtime, definition: str) -> Agent | None:
    """That version of a stored agent, if the runtime's catalog has its parts."""
    catalog = apps.settings_of(rt).catalog
    return _read(rt, lambda db: catalog.find_agent(definition, db)) if catalog else None


def entries_of(rt: Runtime, run: Run) -> list[Event]:
    """The run's events so far. `events` would wait for more."""

    def read(db: Connection) -> list[Event]:
        thread, record = find_thread(db, run.thread, None), find_run(db, run.id, None)
        return [event_of(entry) for entry in visibility.visible_entries(db, thread, record)]

    return _read(rt, read)


def full_id(rt: Runtime, kind: Literal["run", "thread", "approval", "mem"], given: str) -> str:
    """Only an id that Backstay made may be shortened: `ticket-4` is not short for `ticket-42`."""
    if not (short := re.fullmatch(rf"(?:{kind}_)?([0-9a-f]{{4,24}})", given)):
        return given
    start, table = f"{kind}_{short[1]}", "memories" if kind == "mem" else f"{kind}s"
    query = f"SELECT id FROM {table} WHERE (id = ? OR id BETWEEN ? AND ?) AND id NOT LIKE '%~%' LIMIT 5"
    found: list[str] = _read(rt, lambda db: [row[0] for row in db.execute(query, (given, start, start + "g"))])
    if len(found) > 1 and given not in found:
        raise InvalidInput(f"{given} could be {' or '.join(found)}. Give more of the id.")
    return found[0] if len(found) == 1 else given


def run_named(rt: Runtime, given: str | None) -> Run:
    """With no id, the latest run."""
    if given is not None:
        return rt.get(full_id(rt, "run", given))
    for run in rt.runs(limit=1):
        return run
    raise NotFound("There are no runs in this store. Start one with `backstay run`, or name a store with --store.")


def thread_named(rt: Runtime, given: str | None) -> str:
    """By its own id or by a run's. With no id, the latest run's."""
    try:
        return run_named(rt, given).thread
    except NotFound:
        if given is None:
            raise
    name = full_id(rt, "thread", given)
    return _browse(rt, lambda browse: browse.thread(name)).id


def top_of(rt: Runtime, id: str) -> Run:
    """The run at the top of an action's or a subagent's tree."""
    return rt.get(root_of(id))


def last_changed(rt: Runtime, verb: str, thread: str | None = None) -> str:
    if found := _read(rt, lambda db: requests.last_changed(db, verb, thread)):
        return found
    what = {"diff": "changed anything", "redo": "been undone"}.get(verb, "a change left to undo")
    raise NotFound(f"No recent run of this {'conversation' if thread else 'store'} has {what}.")


def diff(rt: Runtime, id: str) -> list[UndoItem]:
    return _browse(rt, lambda browse: browse.diff(id))


def is_behind_a_run(rt: Runtime, run: Run) -> bool:
    """Behind an undo it need only wait: the runtime finishes that, even one that was cut off."""
    return any(each.status in UNFINISHED for each in rt.runs(thread=run.thread, before=run.id))


def approval_named(rt: Runtime, given: str) -> Approval:
    name = full_id(rt, "approval", given)
    return _browse(rt, lambda browse: browse.approvals([name]))[0]


def take_up(
    rt: Runtime, run: Run, budget: Budget | None = None, model: Models | None = None, *, rebind: bool = False
) -> None:
    """`resume` without its wait, so that the run can be followed meanwhile."""

    async def resume() -> None:
        engine = await rt._async._opening.engine()
        record = await engine.store.read(lambda db: find_run(db, run.id, None))
        await operations.resume(engine, record, budget, model, rebind=rebind)

    rt._background.call(resume)


def check(rt: Runtime) -> None:
    _browse(rt, Browsing.check)


def _read(rt: Runtime, work: Callable[[Connection], T]) -> T:
    return _browse(rt, lambda browse: browse.read(work))


def _browse(rt: Runtime, work: Callable[[Browsing], Awaitable[T]]) -> T:
    return rt._background.call(lambda: work(Browsing(rt._async._opening, None)))
