"""Who changed a stored agent, when, and to what. Each function runs within one transaction."""

from msgspec.structs import replace

from backstay.agents.catalog import CURRENT, Definition
from backstay.core.messages import Value
from backstay.core.names import new_id
from backstay.engine.extensions import ErasedCaller
from backstay.journal import clock
from backstay.journal.records import Records
from backstay.journal.store import Connection


class AgentEdit(Value, frozen=True):
    """A version that was saved, or with `removed` the one that was removed. `at` is None if that is not known."""

    definition: Definition
    by: str = ""
    at: float | None = None
    removed: bool = False


EDITS = Records("agent_edit", AgentEdit)


def edits_of(db: Connection, tenant: str, name: str, limit: int = 2**31) -> list[AgentEdit]:
    """Return an agent's history, newest first. One from before histories were kept has only its current version."""
    if found := EDITS.newest(db, tenant, parent=name, limit=limit):
        return found
    return [AgentEdit(current)] if (current := CURRENT.get(db, tenant, name)) else []


def record(db: Connection, tenant: str, definition: Definition, by: str, *, removed: bool = False) -> None:
    """Add to an agent's history. Call it before the current version is changed."""
    name = definition.name
    undated = [each for each in edits_of(db, tenant, name, limit=1) if each.at is None]
    for edit in (*undated, AgentEdit(definition, by, clock.now(), removed)):
        EDITS.put(db, tenant, new_id("edit"), edit, parent=name)


def removed(db: Connection, tenant: str) -> list[Definition]:
    """Return the last version of each agent that was removed, and not made again."""
    latest = (edits_of(db, tenant, name, limit=1)[0] for name in EDITS.parents(db, tenant))
    return [each.definition for each in latest if each.removed]


def erase_editor(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    """Put a person's alias on the edits that they made."""
    query = "SELECT id FROM records WHERE kind = ? AND tenant = ?"
    for (id,) in list(db.execute(query, (EDITS.kind, erased.tenant))):
        if (edit := EDITS.get(db, erased.tenant, id)) and edit.by == erased.caller.id:
            EDITS.put(db, erased.tenant, id, replace(edit, by=erased.alias), parent=edit.definition.name)
    return {}
