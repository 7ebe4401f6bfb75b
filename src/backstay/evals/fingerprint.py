"""Describes what a trial's result depends on, as data that is the same in every process."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from backstay.context.templates import Template
from backstay.core.agent import Agent
from backstay.core.model import is_model_function
from backstay.core.signature import name_of
from backstay.models.descriptions import describe
from backstay.workflows import Workflow


def fingerprint(agent: Agent, functions: Iterable[Callable[..., Any]]) -> list[object]:
    """Return a description of an agent, its subagents, and the functions that score it or simulate its tools.

    It reads source files, so it blocks. The description is hashed into the keys of stored trials.
    """
    return [*map(_described, agent.with_subagents()), *map(_source, functions)]


def _described(agent: Agent) -> list[object]:
    return [
        agent.name,
        _decider(agent),
        _source(agent.instructions),
        [(tool.name, tool.description, tool.schema, _source(tool.function.call)) for tool in agent.tools],
        [(hook.on, _source(hook.check)) for hook in agent.hooks],
        agent.output_format.shape.schema if agent.output_format else None,
        agent.budget,
        agent.approval,
    ]


def _decider(agent: Agent) -> object:
    if isinstance(agent, Workflow):
        return _source(agent.function)
    return _source(agent.model) if is_model_function(agent.model) else describe(agent.model)


def _source(value: str | Callable[..., Any]) -> object:
    if isinstance(value, str):
        return value
    if isinstance(value, Template):
        return value.sources()
    try:
        return inspect.getsource(value)
    except (OSError, TypeError):  # It was typed at a prompt, or is a callable object.
        return name_of(value)
