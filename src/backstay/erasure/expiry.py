"""Deletes the finished threads on which nothing has happened for `Runtime(keep_days=)`."""

import asyncio
import functools

from backstay.core.errors import StoreDamaged, StoreTooNew
from backstay.core.log import log
from backstay.engine import deletion
from backstay.engine.engine import Engine
from backstay.erasure.failures import logged
from backstay.journal import clock, leases, runs, threads
from backstay.journal.store import LISTED, Connection
from backstay.journal.threads import ThreadRecord

_DAY = 86400
_BATCH = 40
_LAST_ENTRY = "SELECT at FROM entries WHERE thread = threads.key ORDER BY position DESC LIMIT 1"
_IS_IDLE = f"""root IS NULL AND run IS NULL AND {LISTED} AND created < ? AND coalesce(({_LAST_ENTRY}), 0) < ?
               AND id NOT IN (SELECT thread FROM notices)"""


async def expire(engine: Engine, keep_days: float) -> None:
    """Delete the expired threads, a few at a time, until there are none or the engine closes."""
    cutoff = clock.now() - keep_days * _DAY
    after = 0
    has_removed = False
    while not engine.is_closing:
        if not (found := await engine.store.read(functools.partial(_idle_threads, cutoff=cutoff, after=after))):
            break
        after = found[-1][0]
        removals = await asyncio.gather(*(_expire_thread(engine, id, cutoff) for _, id in found))
        with logged("The files of an expired thread could not be freed"):
            await deletion.free(engine, [removal for each in removals for removal in each])
        has_removed = True
    if has_removed:
        await engine.store.shrink()


def _idle_threads(db: Connection, cutoff: float, after: int) -> list[tuple[int, str]]:
    query = f"SELECT key, id FROM threads WHERE key > ? AND {_IS_IDLE} ORDER BY key LIMIT ?"
    return list(db.execute(query, (after, cutoff, cutoff, _BATCH)))


async def _expire_thread(engine: Engine, id: str, cutoff: float) -> list[deletion.Removal]:
    """Delete the thread if it is still idle, and nothing needs it."""

    def remove(db: Connection) -> list[deletion.Removal]:
        is_idle = db.execute(f"SELECT 1 FROM threads WHERE id = ? AND {_IS_IDLE}", (id, cutoff, cutoff)).fetchone()
        thread = threads.find(db, id) if is_idle else None
        return deletion.remove(db, engine, [thread]) if thread and not _is_needed(db, engine, thread) else []

    locks = await engine.store.read(lambda db: deletion.locks_for(db, id))
    try:
        return await engine.store.write(remove, locks=locks)
    except (StoreDamaged, StoreTooNew) as error:  # A fork needs a copy of what cannot be read.
        log.warning("Thread %r cannot expire: %s", id, error)
        return []


def _is_needed(db: Connection, engine: Engine, thread: ThreadRecord) -> bool:
    """Return whether a tool still runs in the thread, a feature keeps it, or an unfinished run is tied to it."""
    if leases.is_held(engine.store, thread.owner) or any(keeps(db, thread) for keeps in engine.extensions.keep_checks):
        return True
    for record in runs.newest(db, limit=2**31, thread=thread.id):
        if record.enclosure and runs.status(db, record.enclosure.run) in runs.UNFINISHED:
            return True
        if any(inner.status in runs.UNFINISHED for inner in runs.inside(db, record)):
            return True
    return False
