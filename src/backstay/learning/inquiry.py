"""Puts learning's questions to the proposer's model. Each is an ordinary run, so it is masked and metered."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from backstay.core.agent import Agent
from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.hooks import Hook
from backstay.core.messages import Text
from backstay.core.model import ModelFunction, Models, is_model_function
from backstay.engine import inputs, operations, run_waiter, transitions
from backstay.engine.access import find_run, find_thread
from backstay.engine.engine import Engine
from backstay.engine.inherited_hooks import request_hooks_of
from backstay.engine.transitions import Submission
from backstay.engine.views import Run, context_of
from backstay.evals.leftovers import TRIAL
from backstay.journal import entries as e
from backstay.journal import runs, threads
from backstay.journal.store import Connection
from backstay.learning.settings import Learning
from backstay.models.local import LocalEndpoint

T = TypeVar("T")
NAME = "backstay-proposer"
GROUP = "learning"
_STEPS = 8
_TOO_HARD = ("invalid_output", "truncated", "context_overflow", "empty_answer")


class Unanswered(Exception):
    """The model gave no usable answer. If `is_final`, asking again later would not help.

    If `is_too_hard`, a shorter and simpler question might.
    """

    def __init__(self, run: Run[Any]) -> None:
        super().__init__(run.message)
        self.is_final = run.reason in (*_TOO_HARD, "guardrail", "refusal")
        self.is_too_hard = run.reason in _TOO_HARD


class Inquiry:
    """The questions about some runs of an agent, which share one budget.

    A question's run has an id that is derived from `id` and its place, so after a crash it is not paid for again.
    """

    def __init__(
        self, engine: Engine, learning: Learning, agent: Agent, id: str, tenant: str | None, sources: Sequence[str]
    ) -> None:
        self._engine, self._learning, self._agent = engine, learning, agent
        self._id, self._tenant, self._sources = id, tenant, sources
        self._runs: list[Run[Any]] = []

    @property
    def tokens(self) -> int:
        """How many tokens the questions have used."""
        return sum(run.usage.input_tokens + run.usage.output_tokens for run in self._runs)

    @property
    def left(self) -> Budget:
        """What remains of the budget."""
        budget, usd = self._learning.budget, sum(run.usage.usd or 0 for run in self._runs)
        return Budget(
            usd=budget.usd and max(0, budget.usd - usd), tokens=budget.tokens and max(0, budget.tokens - self.tokens)
        )

    async def is_local(self) -> bool:
        """Return whether the model is known to be on Ollama, llama.cpp or vLLM."""
        model = self._learning.model or self._agent.model
        if is_model_function(model) or not isinstance(first := self._engine.endpoints.resolve(model)[0], LocalEndpoint):
            return False
        await first.discover()
        return first.has_grammar

    async def ask(self, instructions: str, prompt: str, answer: type[T], check: Callable[[T], Any] | None = None) -> T:
        """Return the model's answer, which `check` may send back as an output hook. Raises `Unanswered`."""
        engine = self._engine
        id = f"{TRIAL}_{self._id}" + (f"_{len(self._runs)}" if self._runs else "")
        masks = request_hooks_of([self._agent], {**engine.dispatcher.agents, **engine.settings.agents})
        hooks = [Hook("output", check), *masks] if check else masks
        model = await engine.store.read(self._model)
        asking = Agent(NAME, model=model, instructions=instructions, output=answer, hooks=hooks)
        engine.checker.check(asking)
        budget = Budget(steps=_STEPS) | self.left
        request = e.Submitted(NAME, Caller("", tenant=self._tenant), budget=budget, group=GROUP)
        new = Submission(id, id, request, (Text(prompt),), fingerprint="")
        await operations.start(engine, asking, None, new, new_thread=False)

        def view(db: Connection) -> Run:
            run = engine.view(db, find_run(db, id, None), asking.output_format)
            if run.status != "failed":
                return run
            # The output hook is ours, so what it found wrong is no secret from the reviewer.
            bodies = (entry.body for entry in threads.read(db, find_thread(db, id, None), of_run=id))
            messages = [body.message for body in bodies if isinstance(body, e.Halted)]
            return dataclasses.replace(run, message=messages[-1])

        run: Run[T] = await run_waiter.wait(engine, id, id, view, None)
        self._runs.append(run)
        if run.status != "completed":
            raise Unanswered(run)
        return run.output

    def forget(self, db: Connection) -> None:
        """Delete the questions' threads. They quote runs, whose own threads may be deleted one day."""
        for run in self._runs:
            if thread := threads.find(db, run.thread):
                transitions.delete(db, thread, self._engine.store, self._engine.extensions.delete_hooks)

    def _model(self, db: Connection) -> Models | ModelFunction:
        """Return the model. A function of the run chooses as it would for the first run that is asked about."""
        model = self._learning.model or self._agent.model
        source = next(filter(None, (runs.find(db, run) for run in self._sources)), None)
        if not is_model_function(model) or source is None:
            return model
        name, context = self._agent.name, inputs.read_context(self._agent, context_of(db, source))
        return lambda run: model(dataclasses.replace(run, agent=name, caller=source.caller, context=context))
