"""Asks an agent's functions for the models of one run. What they return may hold a key, and is never stored."""

import asyncio
import copy
import dataclasses
import functools

from backstay.core.agent import Agent
from backstay.core.caller import RunInfo
from backstay.core.model import ModelFunction, Models, is_model_function
from backstay.core.signature import is_async
from backstay.loop.invocation import Invocation
from backstay.models import Endpoints, stand_ins

MAX_SECONDS = 30


def has_any(agent: Agent, override: Models | None) -> bool:
    """Return whether a run of the agent, with this model of its own if any, needs a function to be asked."""
    return (override is None and is_model_function(agent.model)) or is_model_function(agent.compaction.model)


async def with_models(agent: Agent, override: Models | None, run: RunInfo, endpoints: Endpoints) -> Agent:
    """Return a copy of the agent with this run's models in place of functions. Raise whatever goes wrong."""
    chosen = copy.copy(agent)
    if override is None and is_model_function(agent.model):
        chosen.model = await _ask(agent.model, run, endpoints)
    if is_model_function(summariser := agent.compaction.model):
        chosen.compaction = dataclasses.replace(agent.compaction, model=await _ask(summariser, run, endpoints))
    return chosen


async def _ask(function: ModelFunction, run: RunInfo, endpoints: Endpoints) -> Models:
    if stand_ins.active:  # A test has replaced every model, and need not have the keys.
        return next(reversed(stand_ins.active.values()))
    invocation = Invocation(functools.partial(function, run), is_async=is_async(function))
    try:
        async with asyncio.timeout(MAX_SECONDS) as limit:
            models: Models = await invocation.result()
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(f"It took more than {MAX_SECONDS} s") from None
        raise
    endpoints.resolve(models)
    return models
