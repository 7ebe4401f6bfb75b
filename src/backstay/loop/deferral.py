"""The entries of a call whose result comes from outside, and how they keep the index of waits.

The tool returns a `Deferred`, which is committed as `CallDeferred`. Any process may then add `CallResolved`. The
thread's owner validates that result, passes it through the hooks, and ends the call.
"""

import contextlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from backstay.core.deferred import Deferred
from backstay.core.json_schemas import check_value
from backstay.core.messages import Content, Outcome, storable
from backstay.core.names import is_internal
from backstay.core.results import content_of
from backstay.core.tool import Tool
from backstay.journal import clock, runs, waits
from backstay.journal import entries as e
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.loop.call_endings import ended, unchecked_result, unfinished_call
from backstay.loop.state import CallState, State
from backstay.loop.state.call import AwaitingResult


def deferred_entry(
    call: CallState, tool: Tool, deferred: Deferred[Any], notes: Mapping[str, str], *, screened: bool
) -> e.CallDeferred:
    """Return the entry that makes a started call wait. `notes` are the thread's notes that it has written."""
    assert call.intent
    seconds = deferred.seconds()
    return e.CallDeferred(
        call=call.call.id,
        tool=call.call.name,
        key=deferred.key or call.intent.key,
        kind=deferred.kind,
        effect=call.intent.effect,
        arguments=call.arguments,
        note=storable(deferred.note),
        deadline=None if seconds is None else clock.now() + seconds,
        metadata=deferred.stored_metadata(),
        schema=deferred.schema() or result_schema(tool),
        notes=dict(notes) or None,
        screened=screened,
    )


def result_schema(tool: Tool | None) -> str | None:
    """Return the JSON schema of the tool's deferred result as it is stored, or None if that has no type."""
    return json.dumps(tool.result_shape.schema) if tool and tool.result_shape else None


def validated_result(
    deferred: e.CallDeferred, resolved: e.CallResolved, tool: Tool | None
) -> tuple[Outcome, tuple[Content, ...]]:
    """Return the outcome and the content of a result. Raise `ValueError` if it is not of the type that is awaited."""
    if resolved.error is not None:
        return "failed", content_of(resolved.error)
    if tool and tool.result_shape:
        return "ok", content_of(tool.result_shape.parse(resolved.result))
    _check_stored_schema(deferred, resolved)
    return "ok", content_of(json.loads(resolved.result))


def late_entries(db: Connection, run: str, deferred: e.CallDeferred, resolved: e.CallResolved) -> list[e.EntryBody]:
    """Return the entries for a result whose call no longer waits. It settles whether a write happened."""
    record = runs.find(db, run)
    is_screened = deferred.screened or record is None or "result" in (record.screened or ())
    outcome, parts = unchecked_result(resolved, is_screened=is_screened)
    return [replace(resolved, call=deferred.call), e.LateOutcome(deferred.call, deferred.tool, outcome, parts)]


def claim_key(db: Connection, thread: ThreadRecord, state: State, entry: e.Entry) -> list[e.EntryBody]:
    """Index a `CallDeferred` that `state` has folded. Return the entries that must follow it in the same commit."""
    deferred = entry.body
    assert isinstance(deferred, e.CallDeferred)
    run = state.runs.get(entry.run)
    call = run.call(deferred.call) if run else None
    is_waiting = call is not None and isinstance(call.phase, AwaitingResult)
    enclosure = run.submitted.enclosure if run else None
    if is_internal(enclosure.account if enclosure else entry.run):
        return _end_in_trial(call, deferred) if call and is_waiting else []
    row = waits.lock(db, thread.tenant, deferred.key)
    if row.status == "open":
        return [_key_in_use(call, deferred)] if call and is_waiting else []
    kept = _first_that_fits(deferred, row.kept)
    if kept and is_waiting:
        waits.assign(db, row, "open", thread.id, entry)
        return [replace(kept, call=deferred.call)]
    if kept and deferred.effect != "read":
        waits.assign(db, row, "resolved", thread.id, entry)
        return late_entries(db, entry.run, deferred, kept)
    if not kept:
        waits.assign(db, row, "open" if is_waiting else "closed", thread.id, entry)
    return []


def end_of_sleep(call: CallState, deferred: e.CallDeferred, now: float) -> e.CallEnded:
    """Return the result of a wait for a time, which may have been cut short."""
    shown = f"{datetime.fromtimestamp(now, UTC):%Y-%m-%d %H:%M:%S} UTC"
    if deferred.deadline is not None and now < deferred.deadline:
        return ended(call, "ok", f"Woken early, at {shown}, with {deferred.deadline - now:.0f} seconds to go.")
    return ended(call, "ok", f"The time has come. It is now {shown}.")


def _first_that_fits(deferred: e.CallDeferred, results: list[e.CallResolved]) -> e.CallResolved | None:
    """Return the kept result to deliver. If none fits, it is the first, so that the call says why it was rejected."""
    if len(results) > 1:
        for each in results:
            with contextlib.suppress(ValueError):
                _check_stored_schema(deferred, each)
                return each
    return results[0] if results else None


def _check_stored_schema(deferred: e.CallDeferred, resolved: e.CallResolved) -> None:
    if deferred.schema and resolved.error is None:
        check_value(json.loads(deferred.schema), json.loads(resolved.result))


def _end_in_trial(call: CallState, deferred: e.CallDeferred) -> list[e.EntryBody]:
    """An evaluation's run must not take a real key or its result. It sleeps no time, and can wait for nothing else."""
    if deferred.kind == "time":
        return [end_of_sleep(call, deferred, deferred.deadline or 0)]
    why = f"Its call of {deferred.tool} returned a Deferred. Give it a simulator that returns the result itself."
    return [e.Halted("cancelled", "inconclusive", why, limit_of="")]


def _key_in_use(call: CallState, deferred: e.CallDeferred) -> e.CallEnded:
    return unfinished_call(call, f"it cannot wait for its result, as another call waits under the key {deferred.key!r}")
