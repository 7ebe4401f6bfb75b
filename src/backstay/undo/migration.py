"""Keeps undo working when a store moves from one machine to a database that many share."""

import os
from typing import cast

from backstay.engine.cluster.affinity import ThreadAffinity
from backstay.journal import entries as e
from backstay.journal import factory, threads
from backstay.journal.store import Connection
from backstay.undo.files.nodes import unescaped

_ACTED = """SELECT DISTINCT coalesce(threads.root, threads.id) FROM targets
            JOIN runs ON runs.id = targets.run JOIN threads ON threads.id = runs.thread"""


def pin_threads_with_files(affinity: ThreadAffinity, db: Connection) -> None:
    """Tie each thread that has changed files to this machine, which has the files."""
    for (thread,) in db.execute(_ACTED):
        if folders := _changed_folders(db, thread):
            affinity.pin(db, thread, folders)


async def move_contents(url: str) -> None:
    """Move the contents of files from this machine's folder into the store, so that every machine finds them."""
    from backstay.journal.postgres import PostgresStore
    from backstay.undo.files.shared_contents import SharedContentStore

    async with factory.opened(url) as store:
        await SharedContentStore(cast(PostgresStore, store)).tidy()


def _changed_folders(db: Connection, thread: str) -> frozenset[bytes]:
    record = threads.find(db, thread)
    assert record
    bodies = (entry.body for each in (record, *threads.below(db, thread)) for entry in threads.read(db, each))
    changes = (change for body in bodies if isinstance(body, e.ChangesRecorded) for change in body.changes)
    places = (change.where for change in changes if change.kind == "file")
    return frozenset(os.fsencode(unescaped(each["root"])) for each in places if each.get("sandbox") is None)
