"""The snapshots of what a run waits for, other than a person's decision."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

from backstay.core.names import CHILD, ancestors
from backstay.core.signature import json_arguments
from backstay.journal import clock, runs, waits
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection


@dataclass(frozen=True, kw_only=True)
class _DeferredCall:
    key: str
    run: str
    asked_by: str
    call: str
    tool: str
    arguments: Mapping[str, Any] = field(hash=False)
    since: datetime
    deadline: datetime | None


@dataclass(frozen=True, kw_only=True)
class ResultWait(_DeferredCall):
    """A call that has returned a `Deferred`, and waits for `Runtime.resolve` with its `key`.

    `run` is the run to wait for, and `asked_by` the one that made the call, which may be a subagent's.
    `schema` is the JSON schema of the result, if it has a type. `rejected` says why an earlier result did not fit.
    """

    note: str
    metadata: Mapping[str, Any] = field(hash=False)
    schema: Mapping[str, Any] | None = field(hash=False)
    rejected: str
    kind: Literal["result"] = "result"


@dataclass(frozen=True, kw_only=True)
class TimeWait(_DeferredCall):
    """A call that sleeps until `deadline`. Resolving its `key` ends it early, and the model reads any result given."""

    kind: Literal["time"] = "time"


@dataclass(frozen=True, kw_only=True)
class ClientWait(_DeferredCall):
    """A call of a client tool. The run's caller carries it out, and gives its result to `Runtime.resolve`."""

    kind: Literal["client"] = "client"


@dataclass(frozen=True, kw_only=True)
class SubagentWait:
    """A call whose subagent waits. `child` is the subagent's run, whose own waits are listed before this one."""

    run: str
    asked_by: str
    call: str
    child: str
    agent: str
    kind: Literal["subagent"] = "subagent"


KeyedWait: TypeAlias = ResultWait | TimeWait | ClientWait


def keyed_waits(db: Connection, run: str) -> list[KeyedWait]:
    """Return the deferred calls of a run and its subagents, without those whose deadline has passed."""
    found = (wait_view(db, row) for row in waits.open_below(db, run))
    return [each for each in found if each.deadline is None or each.deadline.timestamp() > clock.now()]


def wait_view(db: Connection, row: waits.WaitRecord) -> KeyedWait:
    """Return the snapshot of a deferred call."""
    deferred, at = waits.deferral(db, row)
    common: dict[str, Any] = {
        "key": row.key,
        "run": [row.run, *ancestors(row.run)][-1],
        "asked_by": row.run,
        "call": deferred.call,
        "tool": deferred.tool,
        "arguments": json_arguments(deferred.arguments),
        "since": datetime.fromtimestamp(at, UTC),
        "deadline": None if deferred.deadline is None else datetime.fromtimestamp(deferred.deadline, UTC),
    }
    if deferred.kind == "time":
        return TimeWait(**common)
    if deferred.kind == "client":
        return ClientWait(**common)
    schema, metadata = json.loads(deferred.schema or "null"), json.loads(deferred.metadata)
    return ResultWait(**common, note=deferred.note, metadata=metadata, schema=schema, rejected=deferred.rejected)


def listed_waits(db: Connection, tenant: str, *, key: str | None, after: str | None, limit: int) -> list[KeyedWait]:
    """Return a page of a tenant's deferred calls, in the order of their keys."""
    return [wait_view(db, row) for row in waits.open_in(db, tenant, key=key, after=after, limit=limit)]


def subagent_waits(db: Connection, record: RunRecord) -> list[SubagentWait]:
    """Return the calls of a run and its subagents whose subagent waits, deepest first."""
    root = [record.id, *ancestors(record.id)][-1]
    found = []
    for child in runs.unfinished_below(db, record.id):
        if child.status == "waiting":
            parent, _, call = child.id.rpartition(CHILD)
            found.append(SubagentWait(run=root, asked_by=parent, call=call, child=child.id, agent=child.last_agent))
    return found


def describe_wait(wait: KeyedWait) -> str:
    """Return a sentence that says what a run waits for."""
    if isinstance(wait, TimeWait):
        return f"It sleeps until {wait.deadline:%Y-%m-%d %H:%M:%S} UTC."
    whom = "its caller to carry out" if isinstance(wait, ClientWait) else "the result of"
    return f"It waits for {whom} {wait.tool}, under the key {wait.key!r}."
