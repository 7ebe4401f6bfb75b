"""What a caller has said around a call that waits for approval, for the person who must decide it."""

from dataclasses import dataclass

from backstay.core.redact import excerpt
from backstay.engine import visibility
from backstay.engine.access import find_run, find_thread
from backstay.engine.event_stream import event_of
from backstay.engine.transitions import runs_above
from backstay.events import MessageSent
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.hook_coverage import coverage_of
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection

MAX_MESSAGES = 20
# Of a longer run, only so many entries at its start and at its end are searched for messages.
_ENTRIES_SEARCHED = 128


@dataclass(frozen=True)
class ApprovalContext:
    """The caller's words around an approval, redacted and as prompt hooks left them.

    `request` has the prompt of the run at the top, and the messages that steered it. `said_since` has the messages of
    the caller's later runs in that thread, which have overtaken it. Unread ones are in `Approval.queued_messages`.
    """

    request: tuple[str, ...]
    said_since: tuple[str, ...]


def contexts_of(db: Connection, askers: list[str]) -> list[ApprovalContext]:
    """Return the context of the approvals that each of these runs asks for."""
    found = {asker: _context(db, asker) for asker in set(askers)}
    return [found[asker] for asker in askers]


def _context(db: Connection, asker: str) -> ApprovalContext:
    run = find_run(db, asker, None)
    top = [run, *runs_above(db, run)][-1]
    later = [
        each
        for each in reversed(runs.newest(db, limit=MAX_MESSAGES, thread=top.thread, caller=top.caller))
        if each.first > top.first and each.status != "queued"
    ]
    said_since = [text for each in later for text in _messages(db, each)]
    prompt, *steering = _messages(db, top) or [excerpt(top.title)]
    return ApprovalContext((prompt, *steering[-MAX_MESSAGES:]), tuple(said_since[-MAX_MESSAGES:]))


def _messages(db: Connection, run: RunRecord) -> list[str]:
    thread = find_thread(db, run.thread, None)
    coverage = coverage_of(db, run)
    start = run.first - 1
    end = max(start + _ENTRIES_SEARCHED, (run.bound or thread.head) - _ENTRIES_SEARCHED)
    found = []
    for after in (start, end):
        for entry in threads.read(db, thread, after, _ENTRIES_SEARCHED, of_run=run.id):
            if isinstance(entry.body, e.MessageReceived | e.MessageRead):
                event = event_of(visibility.visible(db, thread, coverage, entry))
                if isinstance(event, MessageSent):
                    found.append(excerpt(event.text))
    return found
