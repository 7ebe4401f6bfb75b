"""Shows what a run or an action changed, from the journal alone."""

from collections.abc import Sequence

from msgspec.structs import replace

from backstay.core.caller import Caller
from backstay.core.change import Change
from backstay.engine.engine import Engine
from backstay.undo.action_log import ActionRecord
from backstay.undo.actions import find_actions
from backstay.undo.extensions import UndoExtensions, json_diff
from backstay.undo.files import FileHistory
from backstay.undo.report import UndoItem


async def diff(engine: Engine, id: str, viewer: Caller | None = None) -> list[UndoItem]:
    """Return an item for each change under the id of a run or an action, and then one for each caveat."""
    actions = (await engine.store.read(lambda db: find_actions(db, id, viewer))).actions
    changes = _net_changes(actions)
    files = [change for _, change in changes if change.kind == "file"]
    file_diffs = iter(await engine.extensions.get(FileHistory).diffs(files) if files else ())
    kinds = engine.extensions.get(UndoExtensions).kinds
    items = []
    for action, change in changes:
        if change.kind == "file":
            text = next(file_diffs)
        elif change.kind in kinds:
            text = kinds[change.kind].diff(change)
        else:
            text = json_diff(change)
        items.append(UndoItem(action.id, action.started.tool, change.target, reason=change.doubt, diff=text))
    for action in actions:
        tool = action.started.tool
        items += [UndoItem(action.id, tool, target=tool, reason=caveat) for caveat in action.caveats]
    return items


def _net_changes(actions: Sequence[ActionRecord]) -> list[tuple[ActionRecord, Change]]:
    """Return the changes, with consecutive changes of one file joined, and left out if they cancel out."""
    joined: list[tuple[ActionRecord, Change]] = []
    last_index: dict[str, int] = {}
    for action in actions:
        for state in action.changes:
            change = state.original
            place = repr(change.where)
            earlier = joined[last_index[place]][1] if place in last_index else None
            if change.kind == "file" and earlier and earlier.after == change.before:
                both = replace(change, before=earlier.before, doubt=earlier.doubt or change.doubt)
                joined[last_index[place]] = action, both
            else:
                last_index[place] = len(joined)
                joined.append((action, change))
    return [(action, change) for action, change in joined if change.kind != "file" or change.before != change.after]
