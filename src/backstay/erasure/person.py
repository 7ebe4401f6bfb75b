"""Erases one person. Its first commit stores the request, and every later step can be repeated after a crash.

1. The person is revoked, their runs are cancelled, and the features erase what they keep.
2. Once nothing runs in their threads, those are deleted, and their files freed.
3. Other threads lose their id.
4. The features erase again, the ledger loses their id, and so does the request itself.
5. The store's file is rewritten, and the request is removed.
"""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.core.errors import BackstayError, InvalidInput, NotAllowed, ThreadBusy
from backstay.core.messages import Value
from backstay.core.names import new_id
from backstay.engine import deletion, revocations, transitions
from backstay.engine.engine import Engine
from backstay.engine.extensions import ErasedCaller
from backstay.engine.transitions import JournalWrite
from backstay.erasure import mentions, traces
from backstay.journal import entries as e
from backstay.journal import leases, runs, threads
from backstay.journal.records import Records
from backstay.journal.runs import RunRecord
from backstay.journal.sqlite import SqliteStore
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord

# How long to wait for the person's running tools.
PATIENCE = 30.0
_POLL = 0.1
_BATCH = 100


@dataclass(frozen=True)
class Erasure:
    """What was erased, or after a `dry_run` what would be.

    `removed` counts by kind, such as "threads" and "memories". `alias` has taken the place of the person's id in the
    ledger and in other people's threads. `shared_threads` are those in which others have runs too.
    """

    alias: str
    removed: Mapping[str, int]
    shared_threads: tuple[str, ...]
    dry_run: bool


class ErasureRequest(Value, frozen=True):
    """An unfinished erasure, under its alias. `caller` is None once only the store's file is left to rewrite.

    `threads` are those that features have added, and `owner` is its lease.
    """

    alias: str
    caller: Caller | None
    threads: tuple[str, ...] = ()
    owner: str = ""


REQUESTS = Records("erasure", ErasureRequest)


class _DryRun(Exception):
    """Rolls back the first commit, and carries what it would have done."""

    def __init__(self, report: Erasure) -> None:
        self.report = report


async def erase(engine: Engine, viewer: Caller | None, caller: Caller, *, dry_run: bool, shared: bool) -> Erasure:
    """Store the request, carry it out, and return what was erased."""
    if engine.dispatcher.calling_thread():
        raise InvalidInput("erase cannot be called inside a run, which it might wait for. Call it from your app.")

    def begin(change: JournalWrite) -> tuple[ErasureRequest, Erasure, list[RunRecord]]:
        request, report = _begin(change, engine, caller, dry_run=dry_run)
        if dry_run:
            raise _DryRun(report)
        if report.shared_threads and (viewer or not shared):
            _refuse_shared(report, viewer)
        return request, report, change.halted

    async def accept() -> Erasure:
        request, report, halted = await engine.writer.change(None, begin)
        engine.dispatcher.wind_down(halted)
        await finish(engine, request)
        return report

    try:
        return await engine.tasks.shielded(accept())
    except _DryRun as rolled_back:
        return rolled_back.report


async def finish(engine: Engine, request: ErasureRequest) -> None:
    """Carry out a stored request. If that fails, it is left for another runtime or a later try."""
    store = engine.store
    try:
        if request.caller:
            erased = ErasedCaller(request.caller, request.alias, list(request.threads))
            while True:
                await _remove_threads(engine, erased)
                await mentions.replace_all(store, erased)
                if await store.write(functools.partial(_forget, engine=engine, erased=erased)):
                    break
        if isinstance(store, SqliteStore):
            await store.purge()
        await store.write(lambda db: REQUESTS.remove(db, "", request.alias))
    except Exception:
        with contextlib.suppress(BackstayError):
            await store.write(lambda db: set_owner(db, request.alias, ""))
        raise


def set_owner(db: Connection, alias: str, owner: str) -> ErasureRequest | None:
    """Give a request's lease to an owner, and return the request, or None if it is finished."""
    if request := REQUESTS.get(db, "", alias):
        REQUESTS.put(db, "", alias, replace(request, owner=owner))
    return request


def _begin(change: JournalWrite, engine: Engine, caller: Caller, *, dry_run: bool) -> tuple[ErasureRequest, Erasure]:
    db = change.db
    earlier = next((each for each in REQUESTS.newest(db) if each.caller == caller), None)
    request = earlier or ErasureRequest(new_id("erased"), caller)
    erased = ErasedCaller(caller, request.alias, list(request.threads))
    removed = _call_hooks(db, engine, erased)
    doomed = _threads_of(db, erased)
    revocations.revoke_user(change, caller)
    _cancel_runs(change, doomed)
    request = replace(request, threads=tuple(erased.threads), owner=engine.store.owner)
    REQUESTS.put(db, "", request.alias, request)
    shared = tuple(each.id for each in doomed if not each.caller and _has_others(db, each, caller))
    return request, Erasure("" if dry_run else request.alias, {"threads": len(doomed), **removed}, shared, dry_run)


def _refuse_shared(report: Erasure, viewer: Caller | None) -> None:
    if viewer:
        raise NotAllowed("Nothing was erased: this person has runs in threads that others share. Ask the host.")
    raise InvalidInput(
        f"Nothing was erased: other callers have runs in {', '.join(report.shared_threads[:5])}, which can only be "
        "deleted whole. To delete those too, give shared=True, or --shared on the command line."
    )


def _call_hooks(db: Connection, engine: Engine, erased: ErasedCaller) -> dict[str, int]:
    removed = collections.Counter[str]()
    for hook in engine.extensions.erase_hooks:
        removed.update(hook(db, erased))
    return dict(removed)


def _threads_of(db: Connection, erased: ErasedCaller) -> list[ThreadRecord]:
    """Return the threads that the person owns or has runs in, and their forks. A fork comes before its source."""
    query = """SELECT id FROM threads WHERE tenant = ? AND caller = ? AND root IS NULL
               UNION SELECT coalesce(root, threads.id) FROM runs JOIN threads ON threads.id = runs.thread
               WHERE runs.tenant = ? AND runs.caller = ?"""
    ids = [id for (id,) in db.execute(query, (erased.tenant, erased.caller.id) * 2)]
    pending = [thread for id in (*ids, *erased.threads) if (thread := threads.find(db, id))]
    found: dict[int, ThreadRecord] = {}
    while pending:
        if (thread := pending.pop()).key not in found:
            found[thread.key] = thread
            pending += threads.forks(db, thread.id)
    return [found[key] for key in sorted(found, reverse=True)]


def _has_others(db: Connection, thread: ThreadRecord, caller: Caller) -> bool:
    query = "SELECT DISTINCT tenant, caller FROM runs WHERE thread = ? AND caller != ''"
    return any(tuple(row) != (caller.tenant or "", caller.id) for row in db.execute(query, (thread.id,)))


def _cancel_runs(change: JournalWrite, doomed: list[ThreadRecord]) -> None:
    for thread in doomed:
        for id in reversed(list(change.state(thread.id).runs) if thread.run else []):
            if record := runs.find(change.db, id):
                transitions.halt(change, record, e.Halted("cancelled", "revoked", "Its thread is being erased."))


async def _remove_threads(engine: Engine, erased: ErasedCaller) -> None:
    store = engine.store

    def with_busy(db: Connection) -> tuple[list[ThreadRecord], list[str]]:
        found = _threads_of(db, erased) if _is_open(db, erased) else []
        return found, [each.id for each in found if each.run or leases.is_held(store, each.owner)]

    def remove(db: Connection, batch: list[ThreadRecord]) -> None:
        current = [thread for each in batch if (thread := threads.find(db, each.id)) and thread.key == each.key]
        traces.forget_threads(db, current)
        deletion.remove(db, engine, current)

    deadline = time.monotonic() + PATIENCE
    doomed, busy = await store.read(with_busy)
    while busy:
        if engine.is_closing or time.monotonic() > deadline:
            raise ThreadBusy(
                f"The erasure has begun, but a tool or an undo is still at work in thread {busy[0]!r}. A worker "
                "finishes it once that ends. To be sure that it has, erase the person again."
            )
        await asyncio.sleep(_POLL)
        doomed, busy = await store.read(with_busy)
    for start in range(0, len(doomed), _BATCH):
        await store.write(functools.partial(remove, batch=doomed[start : start + _BATCH]))
    await deletion.free_pending(engine)


def _forget(db: Connection, engine: Engine, erased: ErasedCaller) -> bool:
    """Erase all that is left, and return True. Return False if a thread has been added meanwhile."""
    if not _is_open(db, erased):
        return True
    _call_hooks(db, engine, erased)
    if _threads_of(db, erased):
        return False
    traces.drop_results(db, erased.caller)
    traces.anonymize_spend(db, erased)
    revocations.forget(db, erased.caller)
    REQUESTS.put(db, "", erased.alias, ErasureRequest(erased.alias, None, owner=engine.store.owner))
    return True


def _is_open(db: Connection, erased: ErasedCaller) -> bool:
    """Return False if another process has finished the erasure, after which the id may be in use again."""
    request = REQUESTS.get(db, "", erased.alias)
    return request is not None and request.caller is not None
