"""Schedules as a feature: it starts the runs that are due."""

from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.journal import clock
from backstay.journal.records import Records

# Only their times are read here, so that the code of schedules is not loaded until one is due.
_SCHEDULES = Records("schedule", object)


def register(engine: Engine) -> None:
    async def start_due_runs() -> None:
        if await engine.store.read(lambda db: _SCHEDULES.due(db, clock.now(), 1)):
            from backstay.schedules.service import fire

            await fire(engine)

    engine.extensions.timers.append(start_due_runs)


FEATURE = Feature(register)
