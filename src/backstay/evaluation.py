"""Try an agent on cases, or compare two, without any effect on the world.

Each trial has its own copy of the files. An outside tool gives its recorded result or a simulator's, and is not called.
"""

from collections.abc import Coroutine
from typing import Any, Unpack, overload

from backstay.core.agent import Agent
from backstay.core.errors import InvalidInput
from backstay.engine.service import Service, access
from backstay.evals import series
from backstay.evals.cases import Case, Cases, ToolCall, read_cases
from backstay.evals.comparison import Comparison, Evaluation, Pair, Trial, contains, exact
from backstay.evals.series import Options
from backstay.evals.variants import add_skills, variant
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.runtime.synchronous import Runtime

__all__ = [
    "Case",
    "Comparison",
    "Evaluation",
    "Options",
    "Pair",
    "ToolCall",
    "Trial",
    "add_skills",
    "compare",
    "contains",
    "evaluate",
    "exact",
    "read_cases",
    "variant",
]


@overload
def evaluate(rt: Runtime, agent: Agent, cases: Cases, **options: Unpack[Options]) -> Evaluation: ...
@overload
def evaluate(
    rt: AsyncRuntime, agent: Agent, cases: Cases, **options: Unpack[Options]
) -> Coroutine[Any, Any, Evaluation]: ...
def evaluate(rt: Runtime | AsyncRuntime, agent: Agent, cases: Cases, **options: Unpack[Options]) -> Any:
    """Run an agent afresh on each case, and score it. With an `AsyncRuntime`, await the result.

    Args:
        cases: A file's path, or a list of cases.
        scorers: Functions of the finished run. By default the agent's scorer, else `contains`.
        repeats: How often each case is tried.
        simulators: By tool name, a function of the tool's arguments that stands in for it.
        budget: Its `usd` and `tokens` bound the whole evaluation.
        concurrency: How many runs go at once; 4 unless set.
        id: Names the evaluation and is its runs' `group`. Trials already scored under it are not run again.
        skill: Applied from the start, in cases that are not past runs.
        sandbox: Makes a trial's sandbox from its folder, if the agent's own will not do.
        on_trial: Called with each trial as it ends. It must be quick.
    """
    return _service_of(rt).evaluate(agent, cases, options)


@overload
def compare(rt: Runtime, old: Agent, new: Agent, cases: Cases, **options: Unpack[Options]) -> Comparison: ...
@overload
def compare(
    rt: AsyncRuntime, old: Agent, new: Agent, cases: Cases, **options: Unpack[Options]
) -> Coroutine[Any, Any, Comparison]: ...
def compare(rt: Runtime | AsyncRuntime, old: Agent, new: Agent, cases: Cases, **options: Unpack[Options]) -> Any:
    """Run both agents on each case, and judge the pairs. It takes the options of `evaluate`."""
    return _service_of(rt).compare(old, new, cases, options)


class _EvaluationService(Service):
    """An evaluation acts for any caller, so only the host may ask for one."""

    @access("host", "evaluate agents")
    async def evaluate(self, agent: Agent, cases: Cases, options: Options) -> Evaluation:
        return await series.evaluate(await self._engine(), agent, cases, **options)

    @access("host", "evaluate agents")
    async def compare(self, old: Agent, new: Agent, cases: Cases, options: Options) -> Comparison:
        return await series.compare(await self._engine(), old, new, cases, **options)


def _service_of(rt: Runtime | AsyncRuntime) -> Any:
    if not isinstance(rt, Runtime | AsyncRuntime):
        raise InvalidInput(f"An evaluation takes a Runtime first, not {rt!r:.40}.")
    return rt.service(_EvaluationService)
