"""Schedules as a feature: it starts the runs that are due."""

import asyncio

from backstay.engine.engine import Engine
from backstay.engine.extensions import ErasedCaller
from backstay.engine.feature import Feature
from backstay.journal import clock
from backstay.journal.store import Connection
from backstay.journal.threads import ThreadRecord
from backstay.schedules.backups import pause_schedules
from backstay.schedules.records import SCHEDULES

_TICKS_AT_ONCE = 48


def register(engine: Engine) -> None:
    async def start_due_runs() -> None:
        while due := await engine.store.read(lambda db: SCHEDULES.due(db, clock.now(), _TICKS_AT_ONCE)):
            from backstay.schedules.service import fire  # The service is loaded only once a schedule is due.

            await asyncio.gather(*(fire(engine, record) for record in due))
            engine.tasks.wakeup.set()

    engine.extensions.timers.append(start_due_runs)
    engine.extensions.erase_hooks.append(_erase)
    engine.extensions.keep_checks.append(_has_schedule)


def _erase(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    return {"schedules": SCHEDULES.remove_under(db, erased.tenant, erased.caller.id)}


def _has_schedule(db: Connection, thread: ThreadRecord) -> bool:
    query = "SELECT 1 FROM records WHERE thread = ? AND kind || '' = ? LIMIT 1"
    return db.execute(query, (thread.id, SCHEDULES.kind)).fetchone() is not None


FEATURE = Feature(register, backup_hooks={SCHEDULES.kind: pause_schedules})
