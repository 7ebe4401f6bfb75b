"""Tracks tools' writes that were cut off but could not be stopped.

Their thread's lease is kept until they end, so that no other process overtakes them.
"""

import asyncio
from collections.abc import Awaitable, Callable

from backstay.core.caller import RunInfo
from backstay.engine.tasks import BackgroundTasks
from backstay.engine.transitions import JournalWrite
from backstay.engine.writer import JournalWriter
from backstay.journal import entries as e
from backstay.journal.retry import retry_on_store_error
from backstay.loop.invocation import Invocation
from backstay.loop.protocols import Bodies


class DetachedWrites:
    """The detached writes of one thread and its subagents. `on_idle` is called when the last is recorded."""

    def __init__(self, tasks: BackgroundTasks, writer: JournalWriter, on_idle: Callable[[], object]) -> None:
        self._tasks = tasks
        self._writer = writer
        self._on_idle = on_idle
        self._running: dict[Invocation, asyncio.Task[None]] = {}
        self.were_any = False

    def __bool__(self) -> bool:
        return bool(self._running)

    def add(self, invocation: Invocation, run: RunInfo, outcome: Callable[[], Awaitable[Bodies]]) -> None:
        """Track a write, and add the entries that `outcome` returns to its run once it has ended."""
        self.were_any = True
        self._running[invocation] = self._tasks.spawn(self._record(invocation, run, outcome))

    async def wait(self) -> None:
        """Wait until the writes that are running now have ended and are recorded."""
        if self._running:
            await asyncio.wait(self._running.values())

    def watch(self, invocation: Invocation) -> None:
        """Keep this process from resigning while a write runs on another OS thread."""
        if invocation.in_thread:
            self._tasks.tool_writes.add(invocation.in_thread)
            invocation.in_thread.add_done_callback(self._tasks.tool_writes.discard)

    async def _record(self, invocation: Invocation, run: RunInfo, outcome: Callable[[], Awaitable[Bodies]]) -> None:
        def record(change: JournalWrite) -> None:
            active = run.id in change.state(run.thread).runs
            change.add(run.thread, run.id, [body for body in bodies if active or not isinstance(body, e.Halted)])

        await invocation.finish()
        bodies = await outcome()
        if bodies:
            await retry_on_store_error(lambda: self._writer.change(run.thread, record))
        del self._running[invocation]
        if not self._running:
            self._on_idle()
