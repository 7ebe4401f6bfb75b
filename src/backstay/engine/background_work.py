"""Holds each run's background work across its waits, and stops it when the run ends or the runtime closes."""

import asyncio
import functools

import msgspec

from backstay.engine.engine import Engine
from backstay.engine.feature import Feature
from backstay.engine.transitions import JournalWrite
from backstay.journal import entries as e
from backstay.journal import runs
from backstay.loop import background
from backstay.loop.background import Background
from backstay.loop.protocols import RunSetup


class BackgroundWork:
    """The background work of one engine's runs."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_run: dict[str, Background] = {}
        self._ending: dict[str, asyncio.Task[None]] = {}

    def set_up(self, setup: RunSetup) -> RunSetup:
        background.current.set(functools.partial(self._of, setup.run.id))
        end = functools.partial(self._end, setup.run.id)
        return msgspec.structs.replace(setup, before_end=(*setup.before_end, end))

    async def scan(self) -> None:
        """Stop the work of runs that waited here, and that another process has ended or deleted."""
        if held := [run for run, work in self._by_run.items() if work.started]:
            statuses = await self._engine.store.read(lambda db: {run: runs.status(db, run) for run in held})
            for run, status in statuses.items():
                if status not in runs.UNFINISHED and run in self._by_run:
                    self._begin_ending(run)

    async def close(self) -> None:
        await asyncio.gather(*map(self._stop, list(self._by_run)))

    def _of(self, run: str) -> Background:
        return self._by_run.setdefault(run, Background(save=functools.partial(self._save, run)))

    async def _save(self, run: str, recorded: e.ChangesRecorded) -> None:
        def add(change: JournalWrite) -> None:
            if record := runs.find(change.db, run):
                change.add(record.thread, run, [recorded], wake=False)

        await self._engine.writer.change(None, add, locks=[run])

    async def _end(self, run: str) -> None:
        if run in self._by_run:
            await asyncio.shield(self._begin_ending(run))

    def _begin_ending(self, run: str) -> asyncio.Task[None]:
        if run not in self._ending:
            self._ending[run] = self._engine.tasks.spawn(self._stop(run))
            self._ending[run].add_done_callback(lambda _: self._ending.pop(run))
        return self._ending[run]

    async def _stop(self, run: str) -> None:
        if work := self._by_run.get(run):
            await asyncio.gather(*(each.stop() for each in work.started.values()))
            if self._by_run.get(run) is work:
                del self._by_run[run]


def register(engine: Engine) -> None:
    work = engine.extensions.keep(BackgroundWork, lambda: BackgroundWork(engine))
    engine.extensions.setup_hooks.append(work.set_up)
    engine.extensions.scans.append(work.scan)


FEATURE = Feature(register)
