"""The learning that goes on by itself: scoring at each heartbeat, and a round of proposals now and then."""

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


class _Learner:
    """The background work of one opening. Closing waits for scorers, but not for a round: that goes on next time."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.settling: asyncio.Task[None] | None = None
        self.rounds: asyncio.Task[None] | None = None
        self.rest_until = -math.inf

    async def close(self) -> None:
        if self.rounds:
            self.rounds.cancel()
            await asyncio.wait([self.rounds])


def learner_of(engine: Engine) -> _Learner:
    found: _Learner = engine.extensions.keep(_Learner, _Learner)
    return found


async def beat(engine: Engine) -> None:
    def look(db: Connection) -> bool:
        """Notes that this process cannot examine may pile up, so a look is followed by a rest of 50 times its cost."""
        began = time.thread_time()  # by the clock, a busy process would keep putting its scoring off
        is_due = bool(examiner.pending(engine, db))
        learner.rest_until = time.monotonic() + min(2, 50 * (time.thread_time() - began))
        return is_due

    learner, learning = learner_of(engine), learning_of(engine.settings)
    if learning and learning.every and engine.settings.drive == "all" and not learner.rounds:
        learner.rounds = asyncio.create_task(_rounds(engine, learning, learning.every))
    is_resting = time.monotonic() < learner.rest_until and not engine.is_closing
    if not is_resting and (learner.settling is None or learner.settling.done()) and await engine.store.read(look):
        learner.settling = engine.tasks.spawn(examiner.settle(engine))


async def _rounds(engine: Engine, learning: Learning, every: float) -> None:
    """A round begins only after a full wait, so a short script spends nothing that it did not ask for."""
    for number in itertools.count():
        try:
            if number or await engine.store.read(lambda db: _has_leftovers(db, engine.store)):
                await _round(engine, learning, only_leftovers=not number)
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


async def _round(engine: Engine, learning: Learning, *, only_leftovers: bool) -> None:
    from backstay.learning.proposal_round import ProposalRound  # which loads the gate and the sandboxes

    async with learner_of(engine).turn:
        turn = ProposalRound(engine, learning, None)
        if only_leftovers:
            await turn.resume()
        else:
            await examiner.scan(engine, None)
            await turn.propose()
        await turn.report(keep=timedelta(days=7))
