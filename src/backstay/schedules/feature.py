"""Schedules as a feature: it starts the runs that are due."""

from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.journal import clock
from backstay.schedules.backups import pause_schedules
from backstay.schedules.records import SCHEDULES


def register(engine: Engine) -> None:
    async def start_due_runs() -> None:
        if await engine.store.read(lambda db: SCHEDULES.due(db, clock.now(), 1)):
            from backstay.schedules.service import fire  # The service is loaded only once a schedule is due.

            await fire(engine)

    engine.extensions.timers.append(start_due_runs)


FEATURE = Feature(register, backup_hooks={SCHEDULES.kind: pause_schedules})
