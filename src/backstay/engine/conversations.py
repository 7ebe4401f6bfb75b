"""The operations on a thread as a whole: making, reading, compacting, exporting and deleting it."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from typing import Any

from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput
from backstay.core.messages import Message
from backstay.core.names import new_id, scoped
from backstay.engine import deletion, history, inputs
from backstay.engine.access import find_thread, owner_of, require_host, require_own
from backstay.engine.engine import Engine
from backstay.engine.export import exported, save
from backstay.engine.message_pages import MessagePages
from backstay.engine.transitions import JournalWrite
from backstay.journal import clock, threads
from backstay.journal import entries as e


async def create(engine: Engine, who: Caller, id: str | None, earlier: Iterable[Message | Mapping[str, Any]]) -> str:
    """Make a thread that begins with these earlier messages, and return its id."""
    messages = history.imported(earlier)
    thread = scoped("A thread id", new_id("thread") if id is None else id, who.tenant)

    def write(change: JournalWrite) -> None:
        if threads.find(change.db, thread):
            raise InvalidInput(f"The id {thread!r} is taken. Choose another, or leave it out.")
        threads.create(change.db, thread, who, clock.now())
        if messages:
            change.add(thread, "", [e.Imported(messages)])

    await engine.writer.change(None, write, locks=[thread])
    return thread


async def messages(engine: Engine, viewer: Caller | None, thread: str) -> list[Message]:
    """Return a thread's whole conversation, as its caller may see it."""
    found = await engine.store.read(lambda db: find_thread(db, thread, viewer))
    return [each.message for each in await MessagePages(engine.store, found).between()]


async def compact(engine: Engine, viewer: Caller | None, thread: str, focus: str) -> None:
    """Ask for a thread's context to be compacted before its next request to the model."""
    wanted = e.CompactionWanted(inputs.text("focus", focus))
    found = await engine.store.read(lambda db: find_thread(db, thread, viewer))
    require_own(viewer, owner_of(found), "compact a thread")
    await engine.writer.change(found.id, lambda change: change.add(found.id, "", [wanted]))


async def export(
    engine: Engine, viewer: Caller | None, thread: str, to: str | os.PathLike[str] | None, exact: bool
) -> str:
    """Return a thread's entries as JSON Lines, and write them to the file `to` if that is given."""
    if to is not None:
        require_host(viewer, "Exporting to a file")
    found = await engine.store.read(lambda db: find_thread(db, thread, viewer))
    lines = await exported(engine.store, found, redacted=not exact, screened=viewer is not None or not exact)
    if to is not None:
        await asyncio.to_thread(save, lines, inputs.path(to))
    return lines.decode()


async def delete(engine: Engine, viewer: Caller | None, thread: str) -> None:
    """Delete a thread and its subagents' threads, with what providers and features keep for them."""
    locks = await engine.store.read(lambda db: deletion.locks_for(db, find_thread(db, thread, viewer).id))

    async def remove_and_free() -> None:
        removals = await engine.store.write(
            lambda db: deletion.remove(db, engine, [find_thread(db, thread, viewer)]), locks=locks
        )
        await deletion.free(engine, removals)

    await engine.tasks.shielded(remove_and_free())
    await engine.store.shrink()
