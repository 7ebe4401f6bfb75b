"""Background learning: it scores runs at each heartbeat, and starts a round of proposals at intervals."""

import asyncio
import itertools
import math
import time
from datetime import timedelta

from backstay.core.errors import RuntimeUnavailable
from backstay.core.log import log
from backstay.core.redact import redact
from backstay.engine.engine import Engine
from backstay.evals.leftovers import leftover_trials
from backstay.journal.store import Connection, Store
from backstay.learning import evidence, examiner, proposals
from backstay.learning.options import learning_of
from backstay.learning.settings import Learning
from backstay.loop.invocation import describe


class BackgroundLearner:
    """The state of one engine's background learning.

    Closing waits for scorers, but cancels a round, which continues when a runtime next opens the store.
    """

    def __init__(self) -> None:
        self.turn = asyncio.Lock()  # Only one round runs at a time.
        self.scoring: asyncio.Task[None] | None = None
        self.rounds: asyncio.Task[None] | None = None
        self.next_check = -math.inf

    async def close(self) -> None:
        if self.rounds:
            self.rounds.cancel()
            await asyncio.wait([self.rounds])


def learner_of(engine: Engine) -> BackgroundLearner:
    """Return the engine's background learner, creating it on first use."""
    found: BackgroundLearner = engine.extensions.keep(BackgroundLearner, BackgroundLearner)
    return found


async def on_heartbeat(engine: Engine) -> None:
    """Start the periodic rounds if they are wanted, and start scoring any runs that have ended."""

    def has_pending(db: Connection) -> bool:
        """Return whether there are outcomes to examine, and put off the next check by 50 times this one's cost.

        Outcomes that this process cannot examine may pile up, which makes the check slow.
        """
        # This is CPU time. Measured in elapsed time, a busy process would keep putting its scoring off.
        began = time.thread_time()
        is_due = bool(examiner.pending(engine, db))
        learner.next_check = time.monotonic() + min(2, 50 * (time.thread_time() - began))
        return is_due

    learner, learning = learner_of(engine), learning_of(engine.settings)
    if learning and learning.every and engine.settings.drive == "all" and not learner.rounds:
        learner.rounds = asyncio.create_task(_run_rounds(engine, learning, learning.every))
    is_too_soon = time.monotonic() < learner.next_check and not engine.is_closing
    if not is_too_soon and (learner.scoring is None or learner.scoring.done()) and await engine.store.read(has_pending):
        learner.scoring = engine.tasks.spawn(examiner.examine_pending(engine))


async def _run_rounds(engine: Engine, learning: Learning, every: float) -> None:
    """Finish any leftover work, and then run a round every `every` seconds.

    New proposals begin only after a full wait, so a short script spends nothing that it did not ask for.
    """
    for number in itertools.count():
        try:
            if number or await engine.store.read(lambda db: _has_leftovers(db, engine.store)):
                await _run_round(engine, learning, only_leftovers=not number)
        except RuntimeUnavailable:
            return
        except Exception as error:
            log.error("A round of learning failed, and will be tried again: %s", redact(describe(error)))
        await asyncio.sleep(every)


def _has_leftovers(db: Connection, store: Store) -> bool:
    """Return whether an earlier process left proposals, evidence or trials for a round to deal with."""
    return bool(
        proposals.to_adopt(db)
        or proposals.unfinished(db, None)
        or evidence.queued(db, None)
        or leftover_trials(db, store)
    )


async def _run_round(engine: Engine, learning: Learning, *, only_leftovers: bool) -> None:
    from backstay.learning.proposal_round import ProposalRound  # It loads the gate and the sandboxes.

    async with learner_of(engine).turn:
        proposal_round = ProposalRound(engine, learning, None)
        if only_leftovers:
            await proposal_round.resume()
        else:
            await examiner.scan(engine, None)
            await proposal_round.propose()
        await proposal_round.report(keep=timedelta(days=7))
