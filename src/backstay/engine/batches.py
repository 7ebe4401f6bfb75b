"""Implements `map`, which makes one run for each prompt, under ids that let the batch be continued."""

import collections
import contextlib
from collections.abc import Iterable
from typing import Any, Protocol

from backstay.core.agent import Agent
from backstay.core.budget import Budget
from backstay.core.caller import Caller
from backstay.core.concurrency import gather_limited
from backstay.core.errors import InvalidInput, NotFound, RunAlreadyEnded
from backstay.core.messages import text_of
from backstay.core.names import new_id
from backstay.engine import inputs, submission
from backstay.engine.views import Run
from backstay.journal import holds
from backstay.journal.store import Store


class RunStarter(Protocol):
    """The methods of a runtime that a batch uses, so that each of its runs passes the same checks as any other."""

    async def start(
        self,
        agent: Agent,
        prompt: str,
        *,
        run_id: str,
        group: str,
        caller: Caller | str | None,
        context: Any,
        budget: Budget | None,
        detached: bool,
    ) -> Run: ...

    async def resume(self, id: Run, *, budget: Budget | None) -> Run: ...

    async def wait(self, id: Run) -> Run: ...


async def run_batch(
    starter: RunStarter,
    store: Store,
    agent: Agent,
    prompts: Iterable[str],
    *,
    viewer: Caller | None,
    group: str | None,
    concurrency: int,
    caller: Caller | str | None,
    context: Any,
    budget: Budget | None,
    detached: bool,
) -> list[Run]:
    """Start or continue a run for each prompt, and return the runs in order once each has ended or waits."""
    label = new_id("batch") if group is None else group
    width = inputs.whole_number("concurrency", concurrency, 1)
    wanted = _run_ids(agent, prompts, label, submission.caller_for(viewer, caller, detached=detached), context)

    async def run_one(index: int) -> Run:
        run_id, prompt = wanted[index]
        try:
            run = await starter.start(
                agent,
                prompt,
                run_id=run_id,
                group=label,
                caller=caller,
                context=context,
                budget=budget,
                detached=detached,
            )
        except NotFound:
            raise NotFound(
                f"Input {index} was done, and its thread deleted. Leave it out, or use a new group."
            ) from None
        if run.status in ("stopped", "failed") and await store.read(lambda db: holds.find(db, run.id)) != "restored":
            with contextlib.suppress(RunAlreadyEnded):  # its thread has moved on, or another process resumed it first
                await starter.resume(run, budget=budget)
        return await starter.wait(run)

    return await gather_limited(map(run_one, range(len(wanted))), min(width, len(wanted)))


def _run_ids(agent: Agent, prompts: Iterable[str], group: str, who: Caller, context: Any) -> list[tuple[str, str]]:
    """Return each prompt's run id, with the prompt.

    An id comes from the prompt and not from its position, so a batch may be reordered or extended.
    """
    if isinstance(prompts, str) or not isinstance(prompts, Iterable) or not isinstance(agent, Agent):
        raise InvalidInput("map takes an Agent and a list of prompts, as in map(agent, ['first', 'second']).")
    stored = inputs.context(agent, context)
    seen = collections.Counter[str]()
    found = []
    for prompt in prompts:
        parts = inputs.prompt_for(agent, prompt)
        text = text_of(parts)
        seen[text] += 1
        digest = inputs.fingerprint(agent.name, parts, stored, who, group, seen[text])
        found.append((f"run_{digest[:24]}", prompt))
    return found
