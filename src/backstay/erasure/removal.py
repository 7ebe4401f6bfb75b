"""Deletes threads in such a way that what is kept outside the store is freed too, even after a crash."""

from collections.abc import Iterable

from backstay.core.names import new_id
from backstay.engine import conversations, transitions
from backstay.engine.engine import Engine
from backstay.journal import threads
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord

BATCH = 100
# Its own id, and those of deleted threads whose files are still to be freed.
_REMOVED = Records("removed_threads", tuple[str, tuple[str, ...]])


def remove(db: Connection, engine: Engine, batch: Iterable[ThreadRecord]) -> None:
    """Delete these threads, and note that their files are to be freed."""
    hooks = engine.extensions.delete_hooks
    if deleted := tuple(id for thread in batch for id in transitions.delete(db, thread, engine.store, hooks)):
        _REMOVED.put(db, "", id := new_id("removal"), (id, deleted))


async def free_files(engine: Engine) -> None:
    """Free what providers and features keep for the threads that were removed."""

    def read(db: Connection) -> tuple[list[tuple[str, tuple[str, ...]]], list[str]]:
        pending = _REMOVED.newest(db)
        deleted = [thread for _, each in pending for thread in each]
        in_use_again = threads.heads(db, deleted) if deleted else {}
        return pending, [thread for thread in deleted if thread not in in_use_again]

    pending, gone = await engine.store.read(read)
    if not pending:
        return
    await conversations.free(engine, gone)

    def forget(db: Connection) -> None:
        for id, _ in pending:
            _REMOVED.remove(db, "", id)

    await engine.store.write(forget)
