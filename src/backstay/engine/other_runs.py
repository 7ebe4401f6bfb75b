"""A run's dealings with the other runs of its thread, when one overtakes another."""

import msgspec

from backstay.core.names import ancestors
from backstay.engine import transitions
from backstay.engine.placement import Launcher
from backstay.engine.transitions import JournalWrite
from backstay.engine.writer import JournalWriter
from backstay.journal import entries as e
from backstay.journal import runs
from backstay.journal.retry import retry_on_store_error
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection, Store


class OtherRunsOfThread(msgspec.Struct, frozen=True):
    """The loop's `OtherRuns` for one run. `thread` is the one at the top of its tree."""

    store: Store
    writer: JournalWriter
    launcher: Launcher
    thread: str
    run: str

    async def is_overtaken_above(self) -> bool:
        """Return whether this is a subagent, and a run waits to overtake the one at the top of its tree."""

        def read(db: Connection) -> bool:
            state = JournalWrite(db, {}).state(self.thread)
            top = state.runs.get(above[-1])
            return top is not None and state.overtaker_of(top) is not None

        above = ancestors(self.run)
        return bool(above) and await self.store.read(read)

    async def withdraw(self, call: str) -> bool:
        """Cancel the paused run that has this call pending, and return whether there was one."""

        def write(change: JournalWrite) -> tuple[bool, list[RunRecord]]:
            state = change.state(self.thread)
            own = state.runs.get(self.run)
            target = next((run for run in state.paused if run != self.run and state.runs[run].call(call)), None)
            record = runs.find(change.db, target) if target else None
            if record is None or own is None or own.halt:
                return False, []
            why = e.Halted("cancelled", "withdrawn", f"Run {self.run} withdrew its pending call.", own.submitted.caller)
            transitions.halt(change, record, why)
            return True, [each for each in change.halted if each.id != record.id]

        was_pending, inner_runs = await retry_on_store_error(lambda: self.writer.change(self.thread, write))
        self.launcher.wind_down(inner_runs)
        return was_pending
