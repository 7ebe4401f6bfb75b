"""Pauses the schedules in a backup, since the original store may fire them before the backup is restored."""

import math
from typing import Any

from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.schedules.records import SCHEDULES

_MESSAGE = "This store is a backup, and the schedule may have fired after that was made. Resume it."
# They are read as plain dicts, so that the copy keeps exactly the fields that the original has.
_RAW_SCHEDULES = Records(SCHEDULES.kind, dict[str, Any])


def pause_schedules(db: Connection) -> None:
    """Pause every schedule that would fire again."""
    for schedule in _RAW_SCHEDULES.due(db, math.inf, limit=2**31):
        caller = schedule["asked"].get("caller", {})
        paused = {**schedule, "paused": True, "message": _MESSAGE}
        tenant = caller.get("tenant") or ""
        owner, thread = caller.get("id", ""), schedule.get("thread")
        _RAW_SCHEDULES.put(db, tenant, schedule["id"], paused, parent=owner, state="restored", thread=thread)
