"""`Flow`, through which a workflow's function does everything that is not pure computation."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, overload

from typing_extensions import TypeForm, TypeVar

from backstay.core.agent import Agent
from backstay.core.caller import RunInfo
from backstay.core.deferred import LONGEST_WAIT, Deferred
from backstay.core.errors import CallFailed, DefinitionError, InvalidInput
from backstay.core.messages import Content, text_of
from backstay.core.names import check_label
from backstay.core.signature import Shape
from backstay.core.tool import Tool
from backstay.engine import inputs
from backstay.guard.questions import ask_user
from backstay.workflows.execution import FlowExecution
from backstay.workflows.targets import Targets
from backstay.workflows.values import json_of, value_of
from backstay.workflows.waiting import sleep, wait_for

C = TypeVar("C", default=Any)
T = TypeVar("T")
Item = TypeVar("Item")
# Further calls wait their turn, in the order in which they were asked for.
MAX_OPEN_CALLS = 256
_MAX_MISFITS = 100


class Flow(Generic[C]):
    """The first argument of a workflow's function. Each result is journalled, and given again when it is replayed.

    A call that does not succeed raises `CallFailed`. Calls that are awaited together, as by `asyncio.gather`, overlap.
    """

    def __init__(self, execution: FlowExecution, targets: Targets, info: RunInfo[C]) -> None:
        self._execution = execution
        self._targets = targets
        self._info = info

    @property
    def info(self) -> RunInfo[C]:
        """The run's id, thread and caller, and the context that it was started with."""
        return self._info

    @overload
    async def call(self, tool: Callable[..., Deferred[T]], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: Callable[..., Awaitable[Deferred[T]]], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: Callable[..., Awaitable[T]], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: Callable[..., T], /, **arguments: Any) -> T: ...
    @overload
    async def call(self, tool: str, /, **arguments: Any) -> Any: ...
    async def call(self, tool: Callable[..., Any] | str, /, **arguments: Any) -> Any:
        """Call a tool, with its effect, approval, reconcile and undo, and return its result as its return type.

        A toolset's tool, such as an MCP server's, is given by its name.
        """
        if isinstance(tool, Agent):
            raise DefinitionError(f"{tool.name!r} is an agent. Start it with flow.run().")
        targets = self._targets
        called = targets.named(tool) if isinstance(tool, str) and targets.toolsets else targets.find(tool)
        name = called.name if called else str(tool)
        if called and called.subagent:
            return _output_of(called, await self._request(name, called, arguments))
        shape = targets.shape_of(called)
        parts = await self._request(name, called, arguments)
        try:
            return value_of(parts, shape)
        except ValueError as error:
            raise DefinitionError(
                f"{name} has run, but its result does not fit its return type ({error}). Correct the annotation."
            ) from None

    async def run(self, agent: Agent[T], input: Any = None, /) -> T:
        """Run an agent or another workflow as a child run, and return its output.

        An agent gets `input` as its prompt: a string as it is, and anything else as JSON.
        """
        if not isinstance(agent, Agent):
            raise DefinitionError(
                f"flow.run takes an agent or a workflow, not {agent!r:.80}. For a tool use flow.call."
            )
        called = self._targets.find(agent)
        if not agent.is_workflow:
            inputs.prompt(input if isinstance(input, str) else "" if input is None else "JSON")
        arguments = {"task": input} if called.function.arguments else {}
        output: T = _output_of(called, await self._request(called.name, called, arguments))
        return output

    @overload
    async def map(self, target: Agent[T], items: Iterable[Any], /, *, concurrency: int = 8) -> list[T]: ...
    @overload
    async def map(
        self, target: Callable[[Item], Awaitable[T]], items: Iterable[Item], /, *, concurrency: int = 8
    ) -> list[T]: ...
    @overload
    async def map(self, target: Tool[..., T], items: Iterable[Any], /, *, concurrency: int = 8) -> list[T]: ...
    async def map(self, target: Any, items: Iterable[Any], /, *, concurrency: int = 8) -> list[Any]:
        """Apply `target` to each item, so many at a time, and return the results in the order of the items.

        It is an agent or a workflow to run, a tool whose first argument is the item, or an async function that uses
        this flow. Once one item raises, no more begin, and its error is raised when those under way have ended.
        """
        width = inputs.whole_number("concurrency", concurrency, 1, MAX_OPEN_CALLS)
        if isinstance(items, str | bytes | set | frozenset) or not isinstance(items, Iterable):
            raise InvalidInput(f"flow.map takes items in a fixed order, as in a list, not a {type(items).__name__}.")
        apply = self._applier(target)
        listed = list(items)
        remaining = enumerate(listed)
        results: list[Any] = [None] * len(listed)
        errors: list[Exception] = []

        async def work() -> None:
            for index, item in remaining:
                if errors:
                    return
                try:
                    results[index] = await apply(item)
                except Exception as error:
                    errors.append(error)

        await asyncio.gather(*(work() for _ in range(min(width, len(listed)))))
        if errors:
            raise errors[0]
        return results

    def _applier(self, target: Any) -> Callable[[Any], Awaitable[Any]]:
        if isinstance(target, Agent):
            return lambda item: self.run(target, item)
        if isinstance(target, Tool) and (first := next(iter(target.function.arguments), None)):
            return lambda item: self.call(target, **{first: item})
        if isinstance(target, Tool) or not callable(target):
            raise DefinitionError(f"flow.map cannot give items to {target!r:.80}. Give an agent, a tool or a function.")
        function: Callable[[Any], Awaitable[Any]] = target
        return function

    async def ask(self, question: str, /, *, choices: Sequence[str] | None = None) -> str:
        """Ask a person, and return the answer, which is one of any `choices`. The run waits for `Runtime.answer`."""
        arguments = {"question": question} if choices is None else {"question": question, "choices": choices}
        return text_of(await self._request_own(ask_user, arguments))

    async def sleep(self, until: timedelta | float | datetime, /) -> None:
        """Wait for a `timedelta` or seconds, or until a moment that has a time zone. The run holds no task."""
        await self._request_own(
            sleep, {"until": until} if isinstance(until, datetime) else {"seconds": _seconds(until)}
        )

    @overload
    async def wait_for(self, key: str, /, *, type: TypeForm[T], timeout: timedelta | float | None = None) -> T: ...
    @overload
    async def wait_for(self, key: str, /, *, timeout: timedelta | float | None = None) -> Any: ...
    async def wait_for(self, key: str, /, *, type: Any = Any, timeout: timedelta | float | None = None) -> Any:
        """Wait until `Runtime.resolve` gives a result under this key, and return it as `type`.

        Raises `CallFailed` after `timeout`, or if the host resolves the key with an error. It goes on waiting if a
        result is not of the type.
        """
        shape = Shape(type, "The type of flow.wait_for")
        arguments: dict[str, Any] = {"key": check_label("The key of flow.wait_for", key)}
        if timeout is not None:
            arguments["timeout"] = _seconds(timeout)
        if shape.schema:
            arguments["schema"] = shape.schema
        for _ in range(_MAX_MISFITS):
            parts = await self._request_own(wait_for, arguments)
            # `resolve` checks the schema, but not the type's own validators, nor a result that came before its wait.
            with contextlib.suppress(ValueError):
                return value_of(parts, shape)
        raise CallFailed(wait_for.name, "failed", f"{_MAX_MISFITS} results for {key!r} were not of the type.")

    def now(self) -> datetime:
        """Return the time, in UTC, at which the run first reached this point."""
        return datetime.fromtimestamp(self._execution.now(), UTC)

    def patched(self, name: str, /) -> bool:
        """Guard a change of code. Return False in a run that passed this point before the change, else True."""
        return self._execution.patched(check_label("The name of a patch", name))

    async def _request_own(self, tool: Tool, arguments: dict[str, Any]) -> tuple[Content, ...]:
        called = self._targets.find(tool)
        return await self._request(called.name, called, arguments)

    async def _request(self, name: str, tool: Tool | None, arguments: dict[str, Any]) -> tuple[Content, ...]:
        """Return the result of a call. Invalid arguments raise before they are journalled, so the code can be fixed."""
        try:
            text = json_of(arguments)
            if tool:
                tool.parameters.parse(text)
        except ValueError as error:
            raise InvalidInput(f"The arguments of {name} are invalid: {error}.") from None
        end = await self._execution.call(name, text, tool)
        if end.outcome != "ok":
            raise CallFailed(name, end.outcome, text_of(end.parts))
        return end.parts


def _output_of(called: Tool, parts: tuple[Content, ...]) -> Any:
    agent: Agent = called.subagent
    try:
        return agent.output_format.shape.parse(text_of(parts)) if agent.output_format else text_of(parts)
    except ValueError as error:
        raise DefinitionError(f"The answer of {agent.name!r} no longer fits its output type ({error}).") from None


def _seconds(length: timedelta | float) -> float:
    """Return a length of time in seconds. One that is negative, as the time left to a past deadline is, counts as 0."""
    seconds = length.total_seconds() if isinstance(length, timedelta) else length
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds <= LONGEST_WAIT.total_seconds():
        raise InvalidInput(f"A wait must be a timedelta or seconds, of at most 100 years, not {length!r:.40}.")
    return max(0.0, float(seconds))
