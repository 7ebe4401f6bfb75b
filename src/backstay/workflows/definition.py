"""Defines a workflow: an agent whose decisions come from a Python function."""

import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol, overload

from typing_extensions import TypeVar

from backstay.core.agent import Agent, Mode, Tools
from backstay.core.budget import Budget
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.messages import storable
from backstay.core.model import ModelFunction, Models
from backstay.core.signature import Shape, is_async, name_of, read_docstring, resolved_hints
from backstay.core.tool import Tool, check_aliases
from backstay.core.toolset import Toolset
from backstay.workflows.discovery import referenced
from backstay.workflows.flow import Flow
from backstay.workflows.targets import Targets
from backstay.workflows.values import json_of, return_type

T = TypeVar("T", default=Any, covariant=True)
R = TypeVar("R")
_SETTINGS = ("function", "name", "tools", "context", "budget", "approval", "approval_timeout", "description", "scorer")
_discovering = threading.RLock()


class Workflow(Agent[T]):
    """An agent whose decisions come from an async function. Make one with `@workflow`, which documents the settings.

    Its tools are found when they are first needed, so the function may name some that are defined below it.
    """

    is_workflow: ClassVar[bool] = True

    def __init__(
        self,
        function: Callable[..., Awaitable[T]],
        *,
        name: str | None = None,
        tools: Tools = (),
        context: Any = None,
        budget: Budget | None = None,
        approval: Mode = "declared",
        approval_timeout: float | None = None,
        description: str | None = None,
        scorer: Callable[..., Any] | None = None,
    ) -> None:
        name = name_of(function) if name is None else name
        label = f"Workflow {name!r}"
        self.function = function
        self.input = _input_type(function, label)
        self.input_shape = None if self.input is _NO_INPUT else Shape(self.input, f"The input of workflow {name!r}")
        output: Any = return_type(function, label) or type(None)
        self._listed = list(_listed(tools, label))
        self._is_discovering = False
        super().__init__(
            name,
            model=(),
            output=output,
            context=context,
            budget=budget,
            approval=approval,
            approval_timeout=approval_timeout,
            description=read_docstring(function)[0] if description is None else description,
            scorer=scorer,
        )
        del self.tools, self.tools_by_name, self.toolsets

    def __repr__(self) -> str:
        return f"Workflow({self.name!r})"

    @functools.cached_property
    def targets(self) -> Targets:
        """The tools behind all that the function may call.

        :meta private:
        """
        with _discovering:
            if self._is_discovering:
                raise DefinitionError(f"Workflow {self.name!r} runs itself, through another agent. Use a loop instead.")
            self._is_discovering = True
            try:
                found = (
                    each for each in referenced(self.function) if getattr(each, "function", 0) is not self.function
                )
                targets = Targets(self.name, self._listed, found)
                for each in targets.tools:
                    list(each.subagent.with_subagents() if each.subagent else ())
            finally:
                self._is_discovering = False
        check_aliases(targets.tools, f"Workflow {self.name!r}")
        return targets

    @functools.cached_property
    def tools(self) -> tuple[Tool, ...]:  # type: ignore[override]
        """All that the function may call. An agent is among them as the tool that runs it."""
        return tuple(self.targets.tools)

    @functools.cached_property
    def tools_by_name(self) -> dict[str, Tool]:  # type: ignore[override]
        """:meta private:"""
        return {each.name: each for each in self.tools}

    @functools.cached_property
    def toolsets(self) -> list[Toolset]:  # type: ignore[override]
        """:meta private:"""
        return self.targets.toolsets

    def replace(self, **changes: Any) -> "Workflow[Any]":
        """Return a copy with some settings changed. They are those of `@workflow`, and `function`.

        Each of the `tools` takes the place of the tool or agent of the same name.
        """
        if unknown := [name for name in changes if name not in _SETTINGS]:
            raise DefinitionError(f"A workflow has no setting {unknown[0]!r}. It has: {', '.join(_SETTINGS)}.")
        own: dict[str, Any] = {name: self._listed if name == "tools" else getattr(self, name) for name in _SETTINGS}
        return Workflow(**own | changes)

    def as_tool(
        self, *, name: str | None = None, description: str | None = None, input: Any = None, aliases: Sequence[str] = ()
    ) -> Tool:
        """Return a tool through which an agent can run this workflow. Its `task` argument is the workflow's input."""

        def start(task: Any = None) -> None:
            raise DefinitionError(f"{self.name!r} is a workflow. Start it with Runtime.run().")

        task = inspect.Parameter("task", inspect.Parameter.KEYWORD_ONLY, annotation=input or self.input)
        start.__signature__ = inspect.Signature([task] if self.input_shape else [])  # type: ignore[attr-defined]
        starting_tool = Tool(
            start,
            name=name or self.name,
            description=description or self.description or f"Run the {self.name} workflow.",
            effect="read" if self.approval == "read-only" else "idempotent",
            aliases=aliases,
        )
        starting_tool.subagent = self
        return starting_tool

    def prompt_text(self, given: object) -> str:
        """Return the text to store for an input. A string that is not valid as it is may be the input's JSON.

        :meta private:
        """
        if self.input_shape is None:
            return given if isinstance(given, str) and given.strip() else "null"
        try:
            text = json_of(storable(given) if isinstance(given, str) else given)
            try:
                value = self.input_shape.parse(text)
            except ValueError:
                if not (isinstance(given, str) and given.lstrip().startswith(("{", "[", '"', "null"))):
                    raise
                value = self.input_shape.parse(text := given)
            self.input_shape.unions.check(text)
        except ValueError as error:
            raise InvalidInput(f"The input does not fit workflow {self.name!r}: {error}. Give a valid one.") from None
        return value if self.input is str else text

    def task_text(self, task: object) -> str:
        """:meta private:"""
        return task if self.input is str and isinstance(task, str) else json_of(task)

    def models_used(self, main: Models | ModelFunction) -> list[Models]:
        """:meta private:"""
        return []

    async def execute(self, flow: Flow, input: str) -> str:
        """Call the function with a run's stored input, and return the text to store as its output.

        :meta private:
        """
        if self.input_shape is None:
            output = await self.function(flow)
        else:
            output = await self.function(flow, input if self.input is str else self.input_shape.parse(input))
        try:
            if self.output_format:
                return self.output_format.dump(output)
            if not isinstance(output, str):
                raise ValueError(f"it is {type(output).__name__}, and not str")
        except ValueError as error:
            raise DefinitionError(f"What the function returned does not fit its return type: {error}.") from None
        return storable(str.__str__(output))


_NO_INPUT = object()


def _input_type(function: Callable[..., Any], label: str) -> Any:
    """Return the type of the function's input, or `_NO_INPUT`. Raise `DefinitionError` if it cannot be a workflow."""
    example = "Write it as `async def name(flow: Flow, input: T) -> U`."
    if not callable(function) or not is_async(function):
        raise DefinitionError(f"{label} must be an async function. {example}")
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    if not positional or any(each.default is each.empty for each in parameters if each not in positional[:2]):
        raise DefinitionError(f"{label} must take the flow and at most one input, which may be a model. {example}")
    if len(positional) == 1:
        return _NO_INPUT
    hint = positional[1].annotation
    return Any if hint is inspect.Parameter.empty else resolved_hints(function, {"input": hint}, label)["input"]


def _listed(tools: object, label: str) -> Iterator[Tool | Agent | Toolset]:
    if isinstance(tools, Tool | Agent | Toolset):
        yield tools
    elif isinstance(tools, Iterable) and not isinstance(tools, str | bytes):
        for each in tools:
            yield from _listed(each, label)
    elif callable(tools):
        yield Tool(tools)
    else:
        raise DefinitionError(f"{label}: {tools!r:.80} is no tool. Give functions, agents, or collections of them.")


class _Decorator(Protocol):
    def __call__(self, function: Callable[..., Awaitable[R]], /) -> Workflow[R]: ...


@overload
def workflow(function: Callable[..., Awaitable[R]], /) -> Workflow[R]: ...
@overload
def workflow(
    *,
    name: str | None = None,
    tools: Tools = (),
    context: Any = None,
    budget: Budget | None = None,
    approval: Mode = "declared",
    approval_timeout: float | None = None,
    description: str | None = None,
    scorer: Callable[..., Any] | None = None,
) -> _Decorator: ...
def workflow(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Make an async function a workflow. It takes a `Flow` and perhaps an input, and its annotations give the types.

    After a wait or a crash the function starts again, and is given the recorded results. So it must do the same
    whenever it is given the same results: whatever reads or changes the world belongs in a tool.

    Args:
        name: Runs are stored under it. The default is the function's name.
        tools: Tools, agents and toolsets that the function uses, beyond those that it names, which are found.
        context: The type that each run's JSON context must have.
        budget: The limits on each run, together with all its agents.
        approval: Which calls wait for a person, here and in its agents, beyond those that ask for it themselves.
        approval_timeout: Seconds after which an undecided approval or question is denied. The default is never.
        description: What an agent is told when it has the workflow as a tool, if not the docstring.
        scorer: A function that gives each finished run a score from 0 to 1, for evaluation.
    """
    return functools.partial(workflow, **settings) if function is None else Workflow(function, **settings)
