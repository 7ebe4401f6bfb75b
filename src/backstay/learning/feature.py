"""Learning as a feature: it records how runs end, scores them, and proposes changes in the background."""

from collections.abc import Sequence

from backstay.core.agent import Agent
from backstay.engine.engine import Engine
from backstay.engine.extensions import ErasedCaller, with_end_hook
from backstay.engine.feature import Feature
from backstay.journal.runs import RunRecord
from backstay.journal.store import Connection
from backstay.learning.options import learning_of
from backstay.loop.protocols import RunSetup
from backstay.skills.defaults import SkillDefaults
from backstay.undo.extensions import UndoExtensions


def register(engine: Engine) -> None:
    is_on = learning_of(engine.settings) is not None

    def add_end_hook(setup: RunSetup) -> RunSetup:
        if setup.run.parent or not (is_on or setup.agent.scorer):
            return setup
        from backstay.learning.outcomes import record_end

        return with_end_hook(setup, lambda db, run: record_end(db, run.id))

    async def score_and_learn() -> None:
        if is_on or any(agent.scorer for agent in engine.dispatcher.agents.values()):
            from backstay.learning.background import on_heartbeat

            await on_heartbeat(engine)

    extensions = engine.extensions
    if is_on:  # A skill that the model never loads gets no evidence, and no edit of it can pass the gate.
        extensions.keep(SkillDefaults, SkillDefaults).preload = True
    extensions.agent_checks.append(_check_scorer)
    extensions.setup_hooks.append(add_end_hook)
    extensions.erase_hooks.append(_erase)
    extensions.get(UndoExtensions).request_hooks.append(_record_undo)
    if engine.settings.drive != "none":
        extensions.scans.append(score_and_learn)


def _check_scorer(agent: Agent) -> None:
    if agent.scorer:
        from backstay.evals.comparison import check_scorer

        check_scorer(agent.scorer)


def _erase(db: Connection, erased: ErasedCaller) -> dict[str, int]:
    from backstay.learning.erasure import erase_evidence

    return erase_evidence(db, erased)


def _record_undo(db: Connection, undone: Sequence[RunRecord], redo: bool) -> None:
    from backstay.learning.outcomes import record_undo

    record_undo(db, undone, redo=redo)


FEATURE = Feature(register)
