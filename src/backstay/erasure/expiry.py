"""Deletes the finished threads on which nothing has happened for `Runtime(keep_days=)`."""

import functools

from backstay.engine.engine import Engine
from backstay.erasure import removal
from backstay.journal import clock, leases, runs, threads
from backstay.journal.store import LISTED, Connection
from backstay.journal.threads import ThreadRecord

_DAY = 86400
_LAST_ENTRY = "SELECT at FROM entries WHERE thread = threads.key ORDER BY position DESC LIMIT 1"
_IS_IDLE = f"""root IS NULL AND run IS NULL AND {LISTED} AND created < ? AND coalesce(({_LAST_ENTRY}), 0) < ?
               AND id NOT IN (SELECT thread FROM notices)"""


async def expire(engine: Engine, keep_days: float) -> None:
    """Delete the expired threads, a few in each write, until there are none or the engine closes."""
    cutoff = clock.now() - keep_days * _DAY
    after = 0
    has_removed = False
    while not engine.is_closing:
        if not (found := await engine.store.read(functools.partial(_idle_threads, cutoff=cutoff, after=after))):
            break
        after = found[-1][0]
        ids = [id for _, id in found]
        await engine.store.write(functools.partial(_remove_expired, engine=engine, ids=ids, cutoff=cutoff))
        has_removed = True
    if has_removed:
        await removal.free_files(engine)
        await engine.store.shrink()


def _idle_threads(db: Connection, cutoff: float, after: int) -> list[tuple[int, str]]:
    query = f"SELECT key, id FROM threads WHERE key > ? AND {_IS_IDLE} ORDER BY key LIMIT ?"
    return list(db.execute(query, (after, cutoff, cutoff, removal.BATCH)))


def _remove_expired(db: Connection, engine: Engine, ids: list[str], cutoff: float) -> None:
    """Delete those of the threads that are still idle, and that nothing needs."""
    still_idle = f"SELECT 1 FROM threads WHERE id = ? AND {_IS_IDLE}"
    found = (threads.find(db, id) for id in ids if db.execute(still_idle, (id, cutoff, cutoff)).fetchone())
    removal.remove(db, engine, (thread for thread in found if thread and not _is_needed(db, engine, thread)))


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
