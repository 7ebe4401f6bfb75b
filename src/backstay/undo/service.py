"""The work behind the runtime's methods for actions, undo and the files of a thread."""

import os
from typing import TYPE_CHECKING, Literal, TypeAlias

from backstay.core.budget import check_choice
from backstay.core.caller import Caller
from backstay.core.errors import InvalidInput, NotFound
from backstay.core.names import new_id, scoped
from backstay.engine import inputs
from backstay.engine.access import find_run, find_thread, full_id, require_own
from backstay.engine.engine import Engine
from backstay.engine.service import acting_or_none
from backstay.undo import actions as action_queries
from backstay.undo import diffs, forks, requests
from backstay.undo.files import FileHistory
from backstay.undo.planner import Places
from backstay.undo.report import Action, UndoItem, UndoReport
from backstay.undo.scope import UndoRequest

if TYPE_CHECKING:  # It loads the sandboxes, which `import backstay` must not.
    from backstay.undo.written_files import File, WrittenFiles

ChangeUse: TypeAlias = Literal["diff", "undo", "redo"]


async def actions(
    engine: Engine, viewer: Caller | None, run: str | None, target: str | None, limit: int
) -> list[Action]:
    """Return the actions of a run, or else the latest of all runs."""
    limit = inputs.whole_number("limit", limit, 1)
    place = None if target is None else inputs.text("target", target)
    return await engine.store.read(lambda db: action_queries.list_actions(db, run, place, viewer, limit))


async def undo(
    engine: Engine,
    viewer: Caller | None,
    id: str,
    verb: Literal["undo", "redo", "rewind"],
    *,
    dry_run: bool,
    skip: Places,
    force: Places,
    by: Caller | str | None,
    expect: str | None,
) -> UndoReport:
    """Check a request to undo, redo or rewind, carry it out, and return its report."""
    request = UndoRequest(
        id=id,
        viewer=viewer,
        skip=requests.places("skip", skip),
        force=requests.places("force", force),
        by=acting_or_none(viewer, by),
        dry_run=dry_run,
        redo=verb == "redo",
        rewind=verb == "rewind",
        expect=None if expect is None else inputs.text("expect", expect),
    )
    return await requests.undo(engine, request)


async def diff(engine: Engine, viewer: Caller | None, id: str) -> list[UndoItem]:
    """Return what a run or an action changed."""
    return await diffs.diff(engine, id, viewer)


async def last_changed(engine: Engine, verb: ChangeUse, thread: str | None) -> str | None:
    """Return the id of the latest run that has something to show, to undo or to redo."""
    check_choice("verb", verb, ChangeUse, InvalidInput)
    within = None if thread is None else full_id(thread, None)
    return await engine.store.read(lambda db: action_queries.last_changed(db, verb, within))


async def fork(engine: Engine, viewer: Caller | None, id: str, thread: str | None) -> str:
    """Copy the conversation before a run to a new thread, and return that thread's id."""
    run = await engine.store.read(lambda db: find_run(db, id, viewer))
    require_own(viewer, run.caller, "fork a thread")
    new = scoped("A thread id", new_id("thread") if thread is None else thread, run.caller.tenant)
    await engine.writer.change(None, lambda change: forks.fork(change, id, viewer, new), locks=[run.thread, new])
    return new


async def checkout(engine: Engine, id: str, folder: str | os.PathLike[str]) -> list[str]:
    """Write the snapshot from the start of a run into a folder, and return the paths that were left out."""
    snapshot = await engine.store.read(lambda db: forks.snapshot(db, id, None))
    return await engine.extensions.get(FileHistory).checkout(snapshot, inputs.path(folder))


async def gc(engine: Engine) -> int:
    """Drop the file contents that are past their retention, and return the bytes freed."""
    return await engine.extensions.get(FileHistory).gc()


async def files(engine: Engine, viewer: Caller | None, thread: str, limit: int, after: str | None) -> "list[File]":
    """Return the first of a thread's files whose paths sort after that one."""
    limit = inputs.whole_number("limit", limit, 1)
    after = "" if after is None else inputs.text("after", after)
    written = await _written_files(engine, viewer, thread)
    return await written.page(after, limit)


async def read_file(engine: Engine, viewer: Caller | None, thread: str, path: str) -> bytes:
    """Return the bytes of a file as the thread last left it."""
    from backstay.undo.files.contents import ContentsMissing

    written = await _written_files(engine, viewer, thread)
    file = await written.find(inputs.text("path", path))
    if file is None:
        raise NotFound(f"This thread has written no file {path!r:.200}. List its files to see which it has.")
    try:
        return await engine.extensions.get(FileHistory).contents(file.digest)
    except ContentsMissing as error:
        raise NotFound(f"{path!r} cannot be read. {error}") from None


async def _written_files(engine: Engine, viewer: Caller | None, thread: str) -> "WrittenFiles":
    from backstay.undo.written_files import WrittenFiles

    return WrittenFiles(engine.store, await engine.store.read(lambda db: find_thread(db, thread, viewer)))
