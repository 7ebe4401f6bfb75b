"""The features that have work to look for at each heartbeat. Each is loaded only if the runtime uses it."""

import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from backstay.journal import clock, clock_floor
from backstay.journal.records import Records

if TYPE_CHECKING:
    from backstay.engine.engine import Engine

_SCHEDULES = Records("schedule", object)  # unread: their code is loaded once one is due
_SCHEDULES_EVERY = 0.5
_AGREE_EVERY = 1


def scans(engine: "Engine") -> list[Callable[[], Awaitable[None]]]:
    """A scan returns quickly, and gives anything long to `hub.spawn`. It may raise `StoreError`."""
    drive, fired = engine.hub.settings.drive, time.monotonic()  # not at once: the first answer comes first

    async def fire() -> None:
        nonlocal fired
        if time.monotonic() - fired >= _SCHEDULES_EVERY:
            fired = time.monotonic()
            if await engine.store.read(lambda db: _SCHEDULES.due(db, clock.now(), 1)):
                from backstay.schedules import service

                await service.fire(engine)

    agreed = time.monotonic()

    async def keep_time() -> None:
        nonlocal agreed
        if clock_floor.is_ahead() and time.monotonic() - agreed >= _AGREE_EVERY:
            agreed = time.monotonic()
            await clock_floor.agree(engine.store)

    async def learn() -> None:
        if engine.hub.settings.learning or any(agent.scorer for agent in engine.dispatcher.agents.values()):
            from backstay.learning.background import beat

            await beat(engine)

    has_timer = engine.hub.shared is not None  # on many machines, the queue's timer fires the schedules
    return [keep_time, *[fire] * (drive == "all" and not has_timer), *[learn] * (drive != "none")]
