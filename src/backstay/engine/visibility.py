"""What the caller of a run may see of its entries, given the hooks that the journal records for it.

Events, timelines, messages and exports all pass through here, in whichever process. Only the host's `prompt` and exact
`export` do not. See `loop/withheld_replies.py` for the rule.
"""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from backstay.core.messages import AssistantMessage, Text
from backstay.core.names import CHILD
from backstay.core.output import SUBMIT
from backstay.engine.views import Run
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.hook_coverage import HookCoverage, coverage_of, is_internal
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.loop.withheld_replies import WITHHELD, failure_message, for_caller, marked, may_quote_replies

_LOOK_AHEAD = 8
# After one of these, a reply that has not been accepted will not be, unless its run is resumed.
_ENDS_VALIDATION = (e.Reminded, e.MessageRead, e.ModelRequested, e.Paused, e.Ended)


def run_for_caller(db: Connection, record: RunRecord, run: Run) -> Run:
    """Return a run as `as_caller` gives it, which is without the answer if the run is internal."""
    if run._ended is None or not is_internal(db, record):
        return run
    if run._ended.output is None:
        return dataclasses.replace(run, message=failure_message(run.reason, run.message))
    message = "Its answer is for the run that it works for, whose hooks decide what the caller sees."
    return dataclasses.replace(run, reason="withheld", message=message, _ended=replace(run._ended, output=None))


def visible_entries(db: Connection, thread: ThreadRecord, record: RunRecord) -> Iterator[e.Entry]:
    """Yield a run's entries so far as its caller may see them. A reply that awaits its hooks is empty."""
    coverage = coverage_of(db, record)
    for entry in threads.read(db, thread, of_run=record.id):
        yield visible(db, thread, coverage, entry)


def awaits_hooks(db: Connection, thread: ThreadRecord, coverage: HookCoverage, entry: e.Entry) -> bool:
    """Return whether the entry is a reply of which it is not yet known what the caller will see."""
    if coverage.is_internal or "output" not in coverage.points or not _may_be_answer(entry.body):
        return False
    return _verdict(db, thread, entry) is None


def visible(db: Connection, thread: ThreadRecord, coverage: HookCoverage, entry: e.Entry) -> e.Entry:
    """Return an entry of a run as its caller may see it."""
    body = entry.body
    if isinstance(body, e.MessageReceived) and "prompt" in coverage.points:
        body = e.MessageReceived(())  # `MessageRead` has the text that the hooks left
    elif isinstance(body, e.CallResolved) and "result" in coverage.points:
        body = e.CallResolved(body.call, by=body.by)  # `CallEnded` has the result that the hooks left
    elif isinstance(body, e.HookRan) and (body.ruling == "raised" or (body.on, body.ruling) == ("output", "retry")):
        body = replace(body, message="")
    elif isinstance(body, e.ContextChanged) and (coverage.points or coverage.is_internal):
        body = replace(body, context="null")  # No hook has seen what the tool put there.
    elif coverage.withholds_replies:
        body = _without_replies(db, thread, coverage, entry)
    return entry if body is entry.body else replace(entry, body=body)


def as_internal(entry: e.Entry) -> e.Entry:
    """Return an entry of an internal run, changed so that folding it marks every reply as withheld."""
    if isinstance(entry.body, e.Started):
        return replace(entry, body=replace(entry.body, screened=(*entry.body.screened, "output")))
    if isinstance(entry.body, e.Answered):
        return replace(entry, body=e.Answered(""))
    return entry


def _without_replies(db: Connection, thread: ThreadRecord, coverage: HookCoverage, entry: e.Entry) -> e.EntryBody:
    match body := entry.body:
        case e.ModelReplied():
            answer = ""
            if not coverage.is_internal and _may_be_answer(body):
                verdict = _verdict(db, thread, entry)
                if isinstance(verdict, e.Answered):
                    answer = body.message.text if verdict.output is None else verdict.output
            message = for_caller(marked(body.message, agent="", shown=answer))
            assert isinstance(message, AssistantMessage)
            return replace(body, message=message, detail="")
        case e.ModelRequestFailed():
            return replace(body, kept="", message=failure_message(body.reason, body.message))
        case e.Reminded() if body.text:
            return replace(body, text=WITHHELD)
        case e.CallEnded() | e.LateOutcome():
            is_subagent = runs.status(db, f"{entry.run}{CHILD}{body.call}") is not None
            if may_quote_replies(body.tool, body.outcome, is_subagent=is_subagent):
                body = replace(body, parts=(Text(WITHHELD),))
            if isinstance(body, e.CallEnded) and body.tool == SUBMIT:
                body = replace(body, arguments=None)
        case e.Halted():
            return replace(body, message=failure_message(body.reason, body.message))
        case e.Answered() if coverage.is_internal:
            return e.Answered()
        case e.Ended():
            output = None if coverage.is_internal else body.output
            return replace(body, message=failure_message(body.reason, body.message), output=output)
    return body


def _may_be_answer(body: e.EntryBody) -> bool:
    if not isinstance(body, e.ModelReplied):
        return False
    calls = body.message.calls
    return not calls or any(call.name == SUBMIT for call in calls)


def _verdict(db: Connection, thread: ThreadRecord, reply: e.Entry) -> e.EntryBody | None:
    """Return the entry that settles whether a reply is the answer, or None if there is none yet."""
    for after in range(reply.position, thread.head, _LOOK_AHEAD):
        for entry in threads.read(db, thread, after, _LOOK_AHEAD):
            if entry.run == reply.run and isinstance(entry.body, (e.Answered, *_ENDS_VALIDATION)):
                return entry.body
    return None
