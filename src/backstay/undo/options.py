"""Says what there is to undo, redo or rewind, without looking at the places themselves."""

from dataclasses import dataclass

import msgspec

from backstay.core.caller import Caller
from backstay.core.errors import NotAllowed, ThreadBusy
from backstay.engine.access import has_role
from backstay.engine.engine import Engine
from backstay.undo.context import UndoContext, undo_context
from backstay.undo.permission import check_permission
from backstay.undo.planner import select
from backstay.undo.scope import UndoRequest, UndoScope, can_rewind, read_scope


@dataclass(frozen=True)
class UndoOptions:
    """The ids of a run's actions that the caller can `undo` and `redo`, and whether they can `rewind` to the run."""

    undo: tuple[str, ...] = ()
    redo: tuple[str, ...] = ()
    rewind: bool = False


async def undo_options(engine: Engine, viewer: Caller | None, run: str) -> UndoOptions:
    """Return what the viewer can take back of a run. That is nothing while the run is unfinished."""
    undo = UndoRequest(run, viewer, by=viewer, dry_run=True, skip=(), force=())
    try:
        scope = await engine.store.read(lambda db: read_scope(db, undo))
    except ThreadBusy:
        return UndoOptions()
    if not has_role(viewer, "member"):
        return UndoOptions()
    async with undo_context(engine, scope.roots) as context:
        undoable = await _reversible(engine, undo, scope, context)
        redoable = await _reversible(engine, msgspec.structs.replace(undo, redo=True), scope, context)
        may_rewind = await _is_permitted(engine, msgspec.structs.replace(undo, rewind=True), scope, context)
    return UndoOptions(undoable, redoable, may_rewind and await engine.store.read(lambda db: can_rewind(db, undo)))


async def _reversible(engine: Engine, request: UndoRequest, scope: UndoScope, context: UndoContext) -> tuple[str, ...]:
    found = []
    for action in scope.actions:
        changes, _ = select([action], context, redo=request.redo, force=())
        if changes and await _is_permitted(engine, request, msgspec.structs.replace(scope, actions=[action]), context):
            found.append(action.id)
    return tuple(found)


async def _is_permitted(engine: Engine, request: UndoRequest, scope: UndoScope, context: UndoContext) -> bool:
    try:
        await check_permission(engine, request, scope, context)
    except NotAllowed:
        return False
    return True
