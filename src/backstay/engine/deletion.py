"""Deletes threads in such a way that what is kept outside the store is freed too, even after a crash."""

import functools
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from backstay.core.names import new_id
from backstay.engine import transitions
from backstay.engine.engine import Engine
from backstay.journal import leases, threads
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.loop.invocation import Invocation

# Its own id, and those of deleted threads whose files are still to be freed. Its `parent` is its lease.
Removal: TypeAlias = tuple[str, tuple[str, ...]]
_REMOVALS = Records("removed_threads", tuple[str, tuple[str, ...]], lock=lambda tenant, id: threads.DELETION)
# PostgreSQL has room for a few thousand locks in all, and expiry deletes many threads in one transaction.
_MAX_LOCKED_FORKS = 32


def locks_for(db: Connection, thread: str) -> list[str] | None:
    """Return the locks that the deletion of a thread is known to need, or None if it must run alone."""
    forks = [fork.id for fork in threads.forks(db, thread)]
    return [threads.DELETION, thread, *forks] if len(forks) <= _MAX_LOCKED_FORKS else None


def remove(db: Connection, engine: Engine, batch: Iterable[ThreadRecord]) -> list[Removal]:
    """Delete these threads, and note that this process is to free their files. Return that note, if there is one."""
    hooks = engine.extensions.delete_hooks
    deleted = tuple(id for thread in batch for id in transitions.delete(db, thread, engine.store, hooks))
    if not deleted:
        return []
    removal = (new_id("removal"), deleted)
    _REMOVALS.put(db, "", removal[0], removal, parent=engine.store.owner)
    return [removal]


async def free_pending(engine: Engine) -> None:
    """Do as `free` does for every removal that is not finished, whichever process made it."""
    await free(engine, await engine.store.read(_REMOVALS.newest))


async def free_abandoned(engine: Engine) -> None:
    """Do as `free` does for the removals that have failed, or whose process has died.

    One that is under way is left alone. Once its `delete` has returned, a new thread may have the same id.
    """

    def read(db: Connection) -> list[Removal]:
        owners = (owner for owner in _REMOVALS.parents(db, "") if not leases.is_held(engine.store, owner))
        return [removal for owner in owners for removal in _REMOVALS.newest(db, "", parent=owner)]

    await free(engine, await engine.store.read(read))


async def free(engine: Engine, removals: Sequence[Removal]) -> None:
    """Free what providers and features keep outside the store for the threads that were removed.

    A failure holds up no other thread. What is left is noted for a later try, and the first error is raised.
    """
    if not removals:
        return
    deleted = [thread for _, each in removals for thread in each]
    errors: dict[str, Exception] = {}
    for thread in deleted:
        try:
            await _tell_providers(engine, thread)
        except Exception as error:
            errors[thread] = error
    for clean_up in engine.extensions.cleanup_hooks:
        try:
            await clean_up(deleted)
        except Exception as error:
            errors = dict.fromkeys(deleted, error) | errors

    def settle(db: Connection) -> None:
        for id, its_threads in removals:
            left = tuple(thread for thread in its_threads if thread in errors)
            if not left:
                _REMOVALS.remove(db, "", id)
            elif _REMOVALS.get(db, "", id):
                _REMOVALS.put(db, "", id, (id, left))

    await engine.store.write(settle, locks=[threads.DELETION])
    if errors:
        raise next(iter(errors.values()))


async def _tell_providers(engine: Engine, thread: str) -> None:
    if await engine.store.read(functools.partial(threads.find, thread=thread)):
        return  # Its id is in use again, and a provider cannot tell the new thread from the old.
    engine.feeds.drop(thread)
    for provider in engine.settings.resources.values():
        if hasattr(provider, "delete_thread"):
            await Invocation(functools.partial(provider.delete_thread, thread), is_async=False).result()
