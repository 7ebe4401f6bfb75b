"""Deletes threads in such a way that what is kept outside the store is freed too, even after a crash."""

import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from backstay.core.names import new_id
from backstay.engine import transitions
from backstay.engine.engine import Engine
from backstay.journal import threads
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.loop.invocation import Invocation

# Its own id, and those of deleted threads whose files are still to be freed.
Removal: TypeAlias = tuple[str, tuple[str, ...]]
_REMOVALS: Records[Removal] = Records("removed_threads", Removal, lock=lambda tenant, id: threads.DELETION)


def locks_for(db: Connection, thread: str) -> list[str]:
    """Return the locks that the deletion of a thread is known to need."""
    return [threads.DELETION, thread, *(fork.id for fork in threads.forks(db, thread))]


def remove(db: Connection, engine: Engine, batch: Iterable[ThreadRecord]) -> list[Removal]:
    """Delete these threads, and note that their files are to be freed. Return that note, if there is one."""
    hooks = engine.extensions.delete_hooks
    deleted = tuple(id for thread in batch for id in transitions.delete(db, thread, engine.store, hooks))
    if not deleted:
        return []
    removal = (new_id("removal"), deleted)
    _REMOVALS.put(db, "", removal[0], removal)
    return [removal]


async def free_pending(engine: Engine) -> None:
    """Do as `free` does for every removal that is not finished, whichever process made it."""
    await free(engine, await engine.store.read(_REMOVALS.newest))


async def free(engine: Engine, removals: Sequence[Removal]) -> None:
    """Free what providers and features keep outside the store for the threads that were removed."""
    if not removals:
        return
    deleted = [thread for _, each in removals for thread in each]
    providers = [each for each in engine.settings.resources.values() if hasattr(each, "delete_thread")]
    for thread in deleted:
        if await engine.store.read(functools.partial(threads.find, thread=thread)):
            continue  # Its id is in use again, and a provider cannot tell the new thread from the old.
        engine.feeds.drop(thread)
        for provider in providers:
            await Invocation(functools.partial(provider.delete_thread, thread), is_async=False).result()
    for clean_up in engine.extensions.cleanup_hooks:
        await clean_up(deleted)

    def forget(db: Connection) -> None:
        for id, _ in removals:
            _REMOVALS.remove(db, "", id)

    await engine.store.write(forget, locks=[threads.DELETION])
