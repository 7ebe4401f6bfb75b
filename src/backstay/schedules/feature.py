"""Schedules as a feature: it starts the runs that are due."""

from backstay.engine.engine import Engine
from backstay.engine.extensions import ErasedCaller
from backstay.engine.feature import Feature
from backstay.journal import clock
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.schedules.backups import pause_schedules
from backstay.schedules.records import SCHEDULES


def register(engine: Engine) -> None:
    async def start_due_runs() -> None:
        if await engine.store.read(lambda db: SCHEDULES.due(db, clock.now(), 1)):
            from backstay.schedules.service import fire  # The service is loaded only once a schedule is due.

            await fire(engine)

    engine.extensions.timers.append(start_due_runs)
    engine.extensions.erase_hooks.append(_erase)
    engine.extensions.keep_checks.append(_has_schedule)


def _erase(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    return {"schedules": SCHEDULES.remove_under(db, erased.tenant, erased.caller.id)}


def _has_schedule(db: Connection, thread: ThreadRecord) -> bool:
    query = "SELECT 1 FROM records WHERE thread = ? AND kind || '' = ? LIMIT 1"
    return db.execute(query, (thread.id, SCHEDULES.kind)).fetchone() is not None


FEATURE = Feature(register, backup_hooks={SCHEDULES.kind: pause_schedules})
