"""A model that follows a script."""

import asyncio
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import msgspec
import pydantic_core

from backstay.core.endpoint import Ceiling, OnDelta, Reply, Request, StopReason, Tokens, ToolSpec
from backstay.core.errors import ContextOverflow, DefinitionError, ModelError
from backstay.core.messages import AssistantMessage, Call, Part, Reasoning, Text, storable
from backstay.core.model import Price
from backstay.core.output import SUBMIT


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
        self._script: Any = [script] if isinstance(script, str | Call | Turn | Exception | dict) else script
        if isinstance(self._script, Iterator):
            self._script = list(self._script)
        self._price = price or Price(input=0, output=0)
        self._max_output_tokens = max_output_tokens
        self._window = context_tokens
        self._summary = summary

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
        turn = await self._turn(request)
        for kind, text in (("reasoning", turn.reasoning), ("text", turn.text)):
            for word in re.findall(r"\s*\S+|\s+", storable(text)):
                if turn.delay:
                    await asyncio.sleep(turn.delay)
                on_delta("text" if kind == "text" else "reasoning", word)
        await asyncio.sleep(0 if turn.text or turn.reasoning else turn.delay)
        said: list[Part] = [Reasoning(storable(turn.reasoning)), Text(storable(turn.text))]
        message = AssistantMessage((*(part for part in said if getattr(part, "text", "")), *turn.calls), self.name)
        return Reply(message, turn.stop, self._tokens(request, message))

    async def _turn(self, request: Request) -> Turn:
        line: Any = self._script
        if request.errand and self._summary is not None:
            line = self._summary
        elif not callable(line):
            index = request.summarised + sum(isinstance(message, AssistantMessage) for message in request.messages)
            if index >= len(line):
                raise ModelError(
                    f"The script has {len(line)} replies, and the run wants one more. Add it.", refused=True
                )
            line = line[index]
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


def _count_tokens(request: Request) -> int:
    """Estimate a request's tokens, at four characters each."""
    texts = (getattr(part, "text", getattr(part, "arguments", "")) for m in request.messages for part in m.parts)
    return 1 + (len(request.instructions) + sum(map(len, texts))) // 4
