"""Erasure as a feature: in the background, it finishes what a crash cut off, and expires old threads."""

import asyncio
import contextlib
import functools
import math
import time

from backstay.core.errors import ThreadBusy
from backstay.engine import deletion
from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.erasure import expiry, person
from backstay.erasure.failures import logged
from backstay.journal import leases
from backstay.journal.store import Connection

_LOOK_EVERY = 60
_EXPIRE_EVERY = 3600


class Housekeeping:
    """Starts one task at a time for the work, when the engine opens and now and then after that."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._keep_days: float | None = engine.settings.feature_options["keep_days"]
        self._task: asyncio.Task[None] | None = None
        self._looked_at = self._expired_at = -math.inf

    async def scan(self) -> None:
        """Start the work if it is due."""
        is_busy = self._engine.is_closing or (self._task and not self._task.done())
        if not is_busy and time.monotonic() - self._looked_at >= _LOOK_EVERY:
            self._looked_at = time.monotonic()
            self._task = self._engine.tasks.spawn(self._work())

    async def _work(self) -> None:
        engine, store = self._engine, self._engine.store
        for alias in await store.read(self._abandoned):
            if request := await store.write(functools.partial(person.set_owner, alias=alias, owner=store.owner)):
                with logged("An erasure could not be finished"), contextlib.suppress(ThreadBusy):
                    await person.finish(engine, request)
        with logged("The files of a deleted thread could not be freed"):
            await deletion.free_abandoned(engine)
        if self._keep_days is not None and time.monotonic() - self._expired_at >= _EXPIRE_EVERY:
            self._expired_at = time.monotonic()
            await expiry.expire(engine, self._keep_days)

    def _abandoned(self, db: Connection) -> list[str]:
        return [each.alias for each in person.REQUESTS.newest(db) if not leases.is_held(self._engine.store, each.owner)]


def register(engine: Engine) -> None:
    if engine.settings.drive == "all":
        engine.extensions.scans.append(Housekeeping(engine).scan)


FEATURE = Feature(register)
