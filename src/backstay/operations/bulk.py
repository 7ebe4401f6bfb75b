"""Resumes or cancels the runs that match some filters. Each run is changed as it would be alone, in its own commit."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import msgspec

from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.errors import DefinitionError, InvalidInput, NotAllowed, NotFound, RunAlreadyEnded, ThreadBusy
from backstay.engine import operations, revocations, transitions
from backstay.engine.engine import Engine
from backstay.engine.run_filters import RunFilter
from backstay.engine.transitions import JournalWrite
from backstay.journal import holds, runs
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection

Verb: TypeAlias = Literal["resume", "cancel"]
# A run that is queued or running can be resumed only out of a hold.
STATUSES: dict[Verb, tuple[str, ...]] = {"resume": ("failed", "stopped", *runs.UNFINISHED), "cancel": runs.UNFINISHED}
_REFUSALS = (DefinitionError, InvalidInput, NotAllowed, NotFound, RunAlreadyEnded, ThreadBusy)
_AT_ONCE = 32


@dataclass(frozen=True)
class BulkResult:
    """The ids of the runs that were changed, oldest first, and why each of the `skipped` was not.

    After a `dry_run` they are those that would be. With `more`, further runs match than the limit let through.
    """

    runs: tuple[str, ...]
    skipped: Mapping[str, str]
    dry_run: bool
    more: bool


class RunSelection(msgspec.Struct, frozen=True):
    """The runs that a change is for. `where` has the filters of `runs.newest`."""

    statuses: tuple[str, ...]
    filter: RunFilter
    where: Mapping[str, Any]
    limit: int


async def resume(engine: Engine, selection: RunSelection, budget: Budget | None, *, dry_run: bool) -> BulkResult:
    """Resume the selected runs, without waiting for them."""
    change = functools.partial(operations.resume, engine, budget=budget, model=None)
    return await _apply(engine, "resume", selection, change, dry_run=dry_run)


async def cancel(engine: Engine, selection: RunSelection, by: Caller | None, *, dry_run: bool) -> BulkResult:
    """Cancel the selected runs, without waiting for their calls to end."""
    change = functools.partial(operations.halt, engine, by=by)
    return await _apply(engine, "cancel", selection, change, dry_run=dry_run)


async def _apply(
    engine: Engine,
    verb: Verb,
    selection: RunSelection,
    change: Callable[[RunRecord], Awaitable[None]],
    *,
    dry_run: bool,
) -> BulkResult:
    chosen, skipped, more = await engine.store.read(lambda db: _choose(db, engine, verb, selection))

    async def change_in_order(records: list[RunRecord]) -> None:
        for record in records:
            try:
                async with slots:
                    await change(record)
            except _REFUSALS as error:
                skipped[record.id] = str(error)

    if not dry_run:
        slots = asyncio.Semaphore(_AT_ONCE)
        by_thread: dict[str, list[RunRecord]] = {}
        for record in reversed(chosen):  # Newest first, or cancelling one run would let the next in its thread start.
            by_thread.setdefault(record.thread, []).append(record)
        await asyncio.gather(*map(change_in_order, by_thread.values()))
    return BulkResult(tuple(each.id for each in chosen if each.id not in skipped), skipped, dry_run, more)


def _choose(
    db: Connection, engine: Engine, verb: Verb, selection: RunSelection
) -> tuple[list[RunRecord], dict[str, str], bool]:
    """Return the runs to change, oldest first, why others cannot be, and whether the limit left any out."""
    chosen: list[RunRecord] = []
    skipped: dict[str, str] = {}
    more = False
    matches = (
        record
        for status in selection.statuses
        for record in selection.filter.sift(db, engine, status=status, **selection.where)
    )
    for record in matches:
        if verb == "resume" and record.status in runs.UNFINISHED and holds.find(db, record.id) != "restored":
            continue
        if verb == "resume" and (why := _why_not_resumable(db, record)):
            if len(skipped) < selection.limit:
                skipped[record.id] = why
        elif more := len(chosen) == selection.limit:
            break
        else:
            chosen.append(record)
    return sorted(chosen, key=lambda record: (record.created, record.first)), skipped, more


def _why_not_resumable(db: Connection, record: RunRecord) -> str | None:
    if record.status not in runs.UNFINISHED:
        try:
            transitions.check_resumable(JournalWrite(db, {}), record)
        except _REFUSALS as error:
            return str(error)
    return revocations.refusal(db, record.caller)
