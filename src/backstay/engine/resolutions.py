"""Giving a deferred call its result. The store decides: everything is checked within the write that records it."""

import json
from collections.abc import Callable
from typing import Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotAllowed
from backstay.core.json_schemas import check_value
from backstay.core.messages import stored_json
from backstay.core.signature import Shape
from backstay.engine import inputs, revocations
from backstay.engine.access import find_run, has_role
from backstay.engine.transitions import JournalWrite
from backstay.journal import clock, waits
from backstay.journal import entries as e
from backstay.journal.store import Connection, Store
from backstay.journal.waits import WaitRecord
from backstay.loop import deferral
from backstay.loop.call_endings import timed_out
from backstay.loop.state.call import AwaitingResult, Resolved

Resolution: TypeAlias = Literal["delivered", "kept", "duplicate", "late"]
MAX_RESULT = 4_000_000


class Delivery(msgspec.Struct, frozen=True):
    """A result on its way to the call that waits under `key`. It is `by` the viewer, or by nobody for the host."""

    tenant: str
    key: str
    resolved: e.CallResolved


def resolved_entry(result: object, error: object, by: Caller | None) -> e.CallResolved:
    """Check the arguments of `resolve`, and return the entry for them. It names no call yet."""
    if error is None:
        return e.CallResolved("", stored_json("The result", result, MAX_RESULT), by=by)
    if result is not None:
        raise InvalidInput("Give resolve a result or error=, not both.")
    if not (text := inputs.text("error", error)).strip():
        raise InvalidInput("error is empty. Say what went wrong, since the model reads it.")
    return e.CallResolved("", error=text, by=by)


def resolve(
    change: JournalWrite, delivery: Delivery, shape_of: Callable[[str, str], Shape | None]
) -> tuple[Resolution, str | None]:
    """Record a result. Return what became of it, and the run that can go on, if any.

    `shape_of` gives the type of the result by its run and tool, if this process has the tool.
    """
    db, resolved = change.db, delivery.resolved
    row = waits.lock(db, delivery.tenant, delivery.key)
    deferred = waits.deferral(db, row)[0] if row.run else None
    _check_resolver(db, row, deferred, resolved.by)
    if row.status == "resolved":
        return "duplicate", None
    if deferred is None:
        waits.keep(db, row, resolved)
        return "duplicate" if row.kept else "kept", None
    if resolved.error is None and deferred.kind == "result":
        _check_type(delivery, deferred, shape_of(row.run, deferred.tool))

    run = change.state(row.thread).runs.get(row.run)
    call = run.call(deferred.call) if run else None
    is_overdue = deferred.deadline is not None and deferred.deadline <= clock.now()
    if row.status == "open" and not is_overdue:
        change.add(row.thread, row.run, [replace(resolved, call=deferred.call)])
        return "delivered", row.run
    if deferred.kind == "time":
        return "late", None
    # The deadline counts even if no worker has been there to act on it.
    bodies: list[e.EntryBody] = [timed_out(call)] if call and isinstance(call.phase, AwaitingResult | Resolved) else []
    if deferred.effect != "read":
        bodies += deferral.late_entries(db, row.run, deferred, resolved)
    if bodies:
        change.add(row.thread, row.run, bodies)
    if deferred.effect == "read":  # Nobody has had the result, so a call that waits again gets it.
        waits.keep(db, row, resolved)
    else:
        waits.settle(db, row.tenant, row.key, "resolved", row.thread, row.position)
    return "late", row.run if call else None


async def drop_expired(store: Store) -> None:
    """Delete the kept results that no call has waited for in time."""
    if await store.read(waits.has_expired):
        await store.write(waits.drop_expired, durable=False, locks=())


def _check_resolver(db: Connection, row: WaitRecord, deferred: e.CallDeferred | None, viewer: Caller | None) -> None:
    """Raise `NotAllowed` unless the viewer may resolve the key. The refusal does not say whether it is in use."""
    if viewer is None:
        return
    revocations.check(db, viewer)
    if deferred and deferred.kind == "client":
        is_allowed = viewer.is_same(find_run(db, row.run, None).caller)
    else:
        is_allowed = has_role(viewer, "admin")
    if not is_allowed:
        raise NotAllowed(
            f"{viewer.id} may not resolve {row.key!r}. A client tool's call is resolved by its run's caller, and any "
            "other key by an admin."
        )


def _check_type(delivery: Delivery, deferred: e.CallDeferred, shape: Shape | None) -> None:
    try:
        if shape:
            shape.parse(delivery.resolved.result)
        elif deferred.schema:
            check_value(json.loads(deferred.schema), json.loads(delivery.resolved.result))
    except ValueError as error:
        raise InvalidInput(
            f"The result does not fit {deferred.tool} ({error}). Nothing was changed: resolve {delivery.key!r} again."
        ) from None
