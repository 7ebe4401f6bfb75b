"""The tracebacks of tools. They are records and not entries, so no prompt, event or export can hold one."""

from dataclasses import dataclass
from datetime import datetime

from backstay.core.caller import RunInfo
from backstay.core.names import CHILD, is_internal
from backstay.engine.engine import Engine
from backstay.engine.views import moment, root_of
from backstay.journal import clock, threads
from backstay.journal.records import Records
from backstay.journal.store import Connection
from backstay.loop.protocols import RaisedError


@dataclass(frozen=True)
class ToolTraceback:
    """An exception that a tool did not expect. `error` and `traceback` are redacted. `run` may be a subagent's."""

    id: str
    run: str
    agent: str
    tool: str
    at: datetime
    error: str
    traceback: str


# Each is filed under the run at the top of its tree, and deleted with its thread.
TRACEBACKS = Records("traceback", ToolTraceback)


def keep(engine: Engine, run: RunInfo, raised: RaisedError) -> None:
    """Begin to store a traceback. The call's result does not wait for it."""
    if is_internal(run.id):
        return
    id = run.id + CHILD + raised.call
    kept = ToolTraceback(id, run.id, run.agent, raised.tool, moment(clock.now()), raised.error, raised.traceback)

    def write(db: Connection) -> None:
        if threads.find(db, run.thread):
            TRACEBACKS.put(db, run.caller.tenant or "", id, kept, parent=root_of(run.id), thread=run.thread)

    engine.tasks.spawn(engine.store.write(write, durable=False, locks=[run.thread]))
