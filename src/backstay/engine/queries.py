"""Reads of one run or one thread, as a viewer may see it."""

import json
import re
from collections.abc import Callable
from typing import Literal, TypeAlias

from backstay.core.budget import check_choice
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput
from backstay.core.messages import Call, text_of
from backstay.core.output import SUBMIT
from backstay.engine import visibility
from backstay.engine.access import find_run, find_thread, full_id
from backstay.engine.engine import Engine
from backstay.engine.event_stream import event_of
from backstay.engine.message_pages import MessagePages
from backstay.engine.views import Approval, Run, RunRequest, ThreadMessage, approval_view
from backstay.events import Event
from backstay.journal import approvals, entries, threads
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store
from backstay.journal.threads import ThreadRecord
from backstay.loop.draft import load

IdKind: TypeAlias = Literal["run", "thread", "approval", "memory"]
# The prefix and the table of each kind of id.
_ID_SOURCES: dict[IdKind, tuple[str, str]] = {
    "run": ("run", "runs"),
    "thread": ("thread", "threads"),
    "approval": ("approval", "approvals"),
    "memory": ("mem", "memories"),
}


def run_reader(
    engine: Engine, viewer: Caller | None, given: str | Run, *, waited: bool = False
) -> Callable[[Connection], Run]:
    """Return a function that reads a run afresh. Given a `Run`, the new one keeps its output type."""
    id = given.id if isinstance(given, Run) else given
    output_format = given._shape if isinstance(given, Run) else None

    def read(db: Connection) -> Run:
        record = find_run(db, id, viewer)
        run = engine.view(db, record, output_format)
        # A tool that has started a run waits for it, and needs its answer.
        if viewer is None or (waited and record.parent is None):
            return run
        return visibility.run_for_caller(db, record, run)

    return read


def request_of(db: Connection, run: RunRecord) -> RunRequest:
    """Return what a run was started with. Its model and budget are the current ones, if a resume changed them."""
    thread = find_thread(db, run.thread, None)
    submitted = threads.entry_at(db, run.thread, run.first).body
    assert isinstance(submitted, entries.Submitted)
    current = load(db, thread).run(run.id) or submitted
    return RunRequest(
        context=json.loads(submitted.context),
        definition=submitted.definition,
        model=current.model,
        budget=current.budget,
        head=thread.head,
        client_tools=tuple(each.name for each in submitted.client_tools),
    )


def events_so_far(db: Connection, run: RunRecord, after: int) -> list[Event]:
    """Return the run's stored events after that event id."""
    visible = visibility.visible_entries(db, find_thread(db, run.thread, None), run)
    return [event_of(entry) for entry in visible if entry.position > after]


def sent_messages(db: Connection, run: RunRecord) -> list[str]:
    """Return the text of each message that was sent to a run, before any hook changed it."""
    found = threads.read(db, find_thread(db, run.thread, None), of_run=run.id)
    return [text_of(entry.body.parts) for entry in found if isinstance(entry.body, entries.MessageReceived)]


def reply_calls(db: Connection, run: RunRecord, position: int) -> list[Call]:
    """Return the tool calls of the run's reply at that position, or the call that its workflow proposed there."""
    for entry in threads.read(db, find_thread(db, run.thread, None), position - 1, 1):
        if entry.run == run.id and isinstance(entry.body, entries.ModelReplied):
            return [call for call in entry.body.message.calls if call.name != SUBMIT]
        if entry.run == run.id and isinstance(body := entry.body, entries.CallProposed):
            return [Call(body.tool, body.arguments, body.call)]
    return []


def approval_page(db: Connection, run: RunRecord, start: int, limit: int) -> list[Approval]:
    """Return a page of the approvals that a run and its subagents have asked for."""
    return [approval_view(db, each) for each in approvals.of_run(db, run.id)[start : start + limit]]


def pending_calls(db: Connection, run: RunRecord) -> dict[str, str]:
    """Return the id of the call behind each of the run's own pending approvals."""
    pending = (each for each in approvals.of_run(db, run.id) if each.run == run.id and each.status == "pending")
    return {each.id: approvals.question(db, each)[0].call for each in pending}


async def message_page(store: Store, thread: ThreadRecord, limit: int, before: int | None) -> list[ThreadMessage]:
    """Return the last messages before that index, newest first."""
    conversation = MessagePages(store, thread)
    end = await conversation.length()
    if before is not None:
        end = min(end, before)
    return [
        ThreadMessage(
            index=each.number,
            message=each.message,
            as_written=each.as_written,
            run=each.run,
            is_notice=each.is_notice,
            edits=each.edits,
        )
        for each in reversed(await conversation.between(max(0, end - limit), end))
    ]


def complete_id(db: Connection, kind: IdKind, given: str) -> str:
    """Return the one id that starts with `given`, or else `given` itself."""
    check_choice("kind", kind, IdKind, InvalidInput)
    prefix, table = _ID_SOURCES[kind]
    short = re.fullmatch(rf"(?:{prefix}_)?([0-9a-f]{{4,24}})", full_id(given, None))
    if short is None:
        return given
    start = f"{prefix}_{short[1]}"
    # "g" sorts after every hexadecimal digit, and an id with "~" is a subagent's.
    query = f"SELECT id FROM {table} WHERE (id = ? OR id BETWEEN ? AND ?) AND id NOT LIKE '%~%' LIMIT 5"
    found: list[str] = [row[0] for row in db.execute(query, (given, start, start + "g"))]
    if len(found) > 1 and given not in found:
        raise InvalidInput(f"{given} could be {' or '.join(found)}. Give more of the id.")
    return found[0] if len(found) == 1 else given


def ping(db: Connection) -> None:
    """Make the cheapest query that there is."""
    db.execute("SELECT 1").fetchone()
