"""A model that follows a script."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias, overload

import msgspec
import pydantic_core

from backstay.core.endpoint import Ceiling, OnDelta, Reply, Request, StopReason, Tokens, ToolSpec
from backstay.core.errors import ContextOverflow, DefinitionError, ModelError
from backstay.core.messages import AssistantMessage, Call, Part, Reasoning, Text, storable
from backstay.core.model import Price
from backstay.core.output import SUBMIT
from backstay.engine.views import Run
from backstay.journal import entries as e
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.runtime.synchronous import Runtime
from backstay.testing import recordings
from backstay.testing.places import ScriptPlaces


def call(tool: str | Callable[..., Any], arguments: dict[str, Any] | str | None = None, /, **named: Any) -> Call:
    """Return a tool call for a script. Give its arguments by name, or as a string to send exactly that text."""
    name = tool if isinstance(tool, str) else getattr(tool, "name", None) or tool.__name__
    raw = arguments if isinstance(arguments, str) else pydantic_core.to_json({**(arguments or {}), **named}).decode()
    return Call(name, storable(raw))


@dataclass(frozen=True)
class Turn:
    """A scripted reply with all its options.

    `delay` is the seconds to wait before each streamed word, or before a reply that has no words.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    _: KW_ONLY
    reasoning: str = ""
    stop: StopReason = "end"
    delay: float = 0


Line: TypeAlias = str | Call | Sequence[Call] | Turn | Exception | dict[str, Any] | Callable[[Request], Any]
Script: TypeAlias = Sequence[Line] | Callable[[Request], Any]


class ScriptedModel:
    """Gives an agent its replies from a script, with no network.

    A line of the script is text, a `call`, a list of calls, a `Turn`, a dict (a structured answer), an exception to
    raise, or a function of the request that returns one of these. The line is chosen by how many replies the thread
    already has, so the script keeps its place across crashes and processes. A function in place of the whole list
    answers every request. `requests` holds what this object was asked.

    With `context_tokens` it refuses a longer request, as a provider does. `summary` is the line for every request to
    summarise the conversation; without it, such a request is answered like the first of a thread.
    """

    def __init__(
        self,
        script: Sequence[Line] | Callable[[Request], Any],
        *,
        name: str = "scripted",
        price: Price | None = None,
        max_output_tokens: int = 4096,
        retries: int = 3,
        context_tokens: int | None = None,
        summary: Line | None = None,
    ) -> None:
        self.name, self.retries = name, retries
        self.requests: list[Request] = []
        self._script = _listed(script)
        # Set if there are several scripts. It returns the name of the one that answers a request, and that script.
        self._choose: Callable[[Request], tuple[str, Script]] | None = None
        self._places = ScriptPlaces(name)
        self._price = price or Price(input=0, output=0)
        self._max_output_tokens = max_output_tokens
        self._window = context_tokens
        self._summary = summary

    @classmethod
    def for_agents(cls, scripts: Mapping[str, Script], **options: Any) -> "ScriptedModel":
        """Return a model with a script for each agent, by its name. `options` are those of `ScriptedModel`.

        Each script counts only its own replies, so it keeps its place when several agents share a thread.
        """
        if not (isinstance(scripts, Mapping) and all(isinstance(name, str) for name in scripts)):
            raise DefinitionError("for_agents takes scripts by the agents' names, as in {'triage': ['Hello.']}.")
        listed = {name: _listed(script) for name, script in scripts.items()}

        def choose(request: Request) -> tuple[str, Script]:
            if request.agent not in listed:
                message = f"There is no script for agent {request.agent!r}, only for {list(listed)}. Add one."
                raise ModelError(message, refused=True)
            return request.agent, listed[request.agent]

        model = cls([], **options)
        model._choose = choose
        return model

    @overload
    @classmethod
    def from_run(cls, rt: Runtime, id: str | Run, **options: Any) -> "ScriptedModel": ...
    @overload
    @classmethod
    def from_run(cls, rt: AsyncRuntime, id: str | Run, **options: Any) -> Awaitable["ScriptedModel"]: ...
    @classmethod
    def from_run(
        cls, rt: Runtime | AsyncRuntime, id: str | Run, **options: Any
    ) -> "ScriptedModel | Awaitable[ScriptedModel]":
        """Return a model that gives the replies of a stored run, of its subagents and of the runs that its tools made.

        With an `AsyncRuntime`, await it. `options` are those of `ScriptedModel`.
        """
        if not isinstance(rt, Runtime | AsyncRuntime) or not isinstance(id, str | Run):
            raise DefinitionError("from_run takes a runtime and a run or its id, as in from_run(rt, run.id).")
        id = id if isinstance(id, str) else id.id
        if isinstance(rt, Runtime):
            return cls._playing(rt.service(recordings.RecordingReader).recordings(id), options)

        async def read() -> ScriptedModel:
            return cls._playing(await rt.service(recordings.RecordingReader).recordings(id), options)

        return read()

    @classmethod
    def _playing(cls, recorded: Sequence[recordings.RecordedRun], options: dict[str, Any]) -> "ScriptedModel":
        scripts = [[_as_turn(reply) for reply in each.replies] for each in recorded]

        def choose(request: Request) -> tuple[str, Script]:
            index = recordings.closest(recorded, request)
            return f"{recorded[index].agent}{recorded[index].path}", scripts[index]

        model = cls([], **{"summary": next((each.summary for each in recorded if each.summary), None), **options})
        model._choose = choose
        return model

    def ceiling(self, input_tokens: int) -> Ceiling:
        """Return the model's prices and limits.

        :meta private:
        """
        return Ceiling(self._price.input, self._price.output, self._max_output_tokens, context_tokens=self._window)

    def takes_schema(self, schema: dict[str, Any], tools: tuple[ToolSpec, ...]) -> bool:
        """Return False, so that a structured answer is given by a tool call.

        :meta private:
        """
        return False

    async def ask(self, request: Request, on_delta: OnDelta) -> Reply:
        """Stream and return the script's reply to a request.

        :meta private:
        """
        self.requests.append(request)
        if self._window and (read := _count_tokens(request)) > self._window:
            raise ContextOverflow(f"The prompt is too long: {read} tokens > {self._window} maximum.", refused=True)
        line, origin = self._line(request)
        turn = await self._turn(line, request)
        for kind, text in (("reasoning", turn.reasoning), ("text", turn.text)):
            for word in re.findall(r"\s*\S+|\s+", storable(text)):
                if turn.delay:
                    await asyncio.sleep(turn.delay)
                on_delta("text" if kind == "text" else "reasoning", word)
        await asyncio.sleep(0 if turn.text or turn.reasoning else turn.delay)
        for answer in (each for each in turn.calls if each.name == SUBMIT):
            on_delta("answer", answer.arguments)
        said: list[Part] = [Reasoning(storable(turn.reasoning)), Text(storable(turn.text))]
        message = AssistantMessage((*(part for part in said if getattr(part, "text", "")), *turn.calls), origin)
        return Reply(message, turn.stop, self._tokens(request, message))

    def _line(self, request: Request) -> tuple[Any, str]:
        """Return the line that answers a request, and the origin of its reply."""
        if request.errand and self._summary is not None:
            return self._summary, self.name
        if request.errand and self._choose:
            raise ModelError("The model was asked for a summary, and has none. Give it summary=.", refused=True)
        name, script = self._choose(request) if self._choose else ("", self._script)
        if callable(script):
            return script, self.name
        if self._choose:
            index, origin = self._places.take(name, request)
        else:
            index = request.summarised + sum(isinstance(message, AssistantMessage) for message in request.messages)
            origin = self.name
        if index >= len(script):
            whose = f"script of {name!r}" if name else "script"
            raise ModelError(
                f"The {whose} has {len(script)} replies, and the run wants one more. Add it.", refused=True
            )
        return script[index], origin

    async def _turn(self, line: Any, request: Request) -> Turn:
        line = line(request) if callable(line) else line
        match await line if inspect.isawaitable(line) else line:
            case Exception() as error:
                raise error
            case Turn() as turn:
                return turn
            case str(text):
                return Turn(text)
            case Call() as one:
                return Turn(calls=[one])
            case dict(answer):
                return Turn(calls=[call(SUBMIT, answer)])
            case [*calls] if all(isinstance(each, Call) for each in calls):
                return Turn(calls=calls)
        raise DefinitionError(f"{line!r:.80} is no line of a script. Use text, call(...), a list of calls or a Turn.")

    def _tokens(self, request: Request, message: AssistantMessage) -> Tokens:
        read = _count_tokens(request)
        written = min(
            1 + len(msgspec.json.encode(message.parts)) // 8, request.max_output_tokens or self._max_output_tokens
        )
        return Tokens(read, written, usd=(read * self._price.input + written * self._price.output) / 10**6)


def _listed(script: Any) -> Script:
    """Return a script as a list or a function. One line may be given by itself."""
    if isinstance(script, str | Call | Turn | Exception | dict):
        return [script]
    listed: Script = list(script) if isinstance(script, Iterator) else script
    return listed


def _as_turn(reply: e.ModelReplied) -> Turn:
    message = reply.message
    calls = [Call(each.name, each.arguments) for each in message.calls]
    return Turn(message.text, calls, reasoning=message.reasoning, stop=reply.stop)


def _count_tokens(request: Request) -> int:
    """Estimate a request's tokens, at four characters each."""
    texts = (getattr(part, "text", getattr(part, "arguments", "")) for m in request.messages for part in m.parts)
    return 1 + (len(request.instructions) + sum(map(len, texts))) // 4
