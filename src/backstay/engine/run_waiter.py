"""Waits until a run has ended or waits, whichever process drives it."""

import time
from collections.abc import Callable
from typing import Literal, TypeAlias

from backstay.core.errors import RuntimeUnavailable, ThreadBusy, WaitTimeout
from backstay.core.log import log
from backstay.engine.engine import Engine
from backstay.engine.views import Run, root_of
from backstay.journal import holds, runs, threads
from backstay.journal.store import Connection
from backstay.loop.feed import FeedLevel, pause

# How long `wait` gives a runtime with a policy to take a run that this one had to leave.
_HANDOVER_PATIENCE = 4
# A hold is no entry, so other processes do not announce it. `wait` looks for one, less and less often.
_FIRST_LOOK, _LONGEST_LOOK = 1, 60
# Beside the end, "wait" returns at any wait, and "person" at one that a person or the run's caller must end.
Until: TypeAlias = Literal["wait", "person", "end"]


async def wait(
    engine: Engine,
    id: str,
    thread: str,
    view: Callable[[Connection], Run],
    timeout: float | None,
    until: Until = "wait",
) -> Run:
    """Return the run once it has ended, or waits in a way that `until` names. `view` makes the `Run`.

    Raise `WaitTimeout` after `timeout` seconds, or, with no timeout, if the run is held and will not go on by itself.
    """

    def look(db: Connection) -> Run | None:
        if is_late or runs.status(db, id) not in ("queued", "running"):
            return view(db)
        found = None if thread in engine.dispatcher.driving else threads.find(db, thread)
        return view(db) if found and found.run and holds.find(db, root_of(found.run)) else None

    feed = engine.feeds.get(thread)
    began = time.monotonic()
    deadline = None if timeout is None else began + timeout
    held_since = None
    with feed.listening(FeedLevel.STATUS) as changed:
        while True:
            changed.clear()
            is_late = deadline is not None and time.monotonic() >= deadline
            if run := await engine.store.read(look):
                overdue = run.reason == "deadline" and engine.dispatcher.claims.will_drive(run.root, run.agent)
                if run.has_ended or (run.status == "waiting" and not overdue and _is_awaited(run, until)):
                    return run
            if thread == engine.dispatcher.calling_thread():
                raise RuntimeUnavailable(f"This would wait for thread {thread!r} from inside its own run. Use start().")
            # `ThreadBusy` tells of a held job, which any process may have dropped since.
            if feed.error and ((run and run.reason != "code_changed") or not isinstance(feed.error, ThreadBusy)):
                raise feed.error.with_traceback(None)
            if run and is_late:
                advice = run.message or "Wait again, or cancel it."
                raise WaitTimeout(f"Run {run.id} is still {run.status} after {timeout:g} s. {advice}")
            if run is None or run.reason not in holds.MESSAGES:
                held_since = None
            elif deadline is None:
                if held_since is None:
                    held_since = time.monotonic()
                    log.warning("Waiting for run %s. %s", run.id, run.message)
                if _is_hopeless(engine, run, time.monotonic() - held_since):
                    raise WaitTimeout(f"Run {run.id} is still {run.status}. {run.message}")
            next_look = min(max(_FIRST_LOOK, time.monotonic() - (held_since or began)), _LONGEST_LOOK)
            await pause(changed, next_look if deadline is None else deadline - time.monotonic())


def _is_awaited(run: Run, until: Until) -> bool:
    if until == "person":
        return bool(run.approvals) or any(each.kind == "client" for each in run.waits)
    return until == "wait"


def _is_hopeless(engine: Engine, run: Run, waited: float) -> bool:
    """Return whether a wait with no timeout should give up on a held run."""
    if run.reason == "restored":
        return True
    if (
        run.reason == "policy_missing" and engine.dispatcher.terms.policy
    ):  # its workers may have one too, and only be busy
        return False
    return engine.store.is_alone() or waited >= _HANDOVER_PATIENCE
