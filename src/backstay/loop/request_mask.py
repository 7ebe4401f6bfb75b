"""Puts every text that is on its way to a provider through the request hooks. The journal keeps the originals.

The hooks see each text once while a process drives the run, and a message that was masked before comes back as the same
object. So a step costs only what is new, and the start of the request keeps its bytes.
"""

import contextvars
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
import pydantic_core
from msgspec.structs import replace

from backstay.core.cuts import without_cut_edges
from backstay.core.endpoint import Request, ToolSpec
from backstay.core.errors import NotAllowed
from backstay.core.hooks import Point, Replace, Ruling, Stop
from backstay.core.messages import (
    AssistantMessage,
    Call,
    Document,
    Image,
    Message,
    Reasoning,
    Text,
    storable,
)
from backstay.journal import entries as e

_NO_IMAGE = Text("[An image is left out, because it cannot be checked before it is sent.]")
_NO_PAGES = "[This PDF has no text. Its pages are left out, because they cannot be checked before they are sent.]"
# The keywords of a JSON schema whose strings are syntax.
_SYNTAX = frozenset({"type", "format", "pattern", "required", "$ref", "$schema", "$id", "propertyName"})


class TextWithheld(NotAllowed):
    """A request hook stopped a text or failed on it, so nothing may be sent. `bodies` record that and halt the run."""

    def __init__(self, message: str, bodies: Sequence[e.EntryBody]) -> None:
        super().__init__(f"A request hook withheld a text: {message}")
        self.bodies = bodies


class RequestMask:
    """The request hooks of one run, with what they have made of each text. Every method may raise `TextWithheld`."""

    def __init__(
        self, hooks: Callable[[Point, str], Awaitable[tuple[Ruling, Sequence[e.EntryBody]]]], *, allows_images: bool
    ) -> None:
        self._hooks = hooks
        self._allows_images = allows_images
        self._texts: dict[str, str] = {}
        # The texts from before the latest compaction. Those that are not used again before the next one are dropped.
        self._older_texts: dict[str, str] = {}
        # For each use of `messages`: the messages that were given last, and what became of them.
        self._lists: dict[str, tuple[list[Message], list[Message]]] = {}
        self._tools: tuple[tuple[ToolSpec, ...], tuple[ToolSpec, ...]] = ((), ())
        self._schema: tuple[Any, Any] = (None, None)

    async def request(self, request: Request) -> Request:
        """Return the request as a provider may see it."""
        if request.tools is not self._tools[0]:
            tools = [
                ToolSpec(each.name, await self.text(each.description), await self._in_schema(each.schema))
                for each in request.tools
            ]
            self._tools = (request.tools, tuple(tools))
        if request.output_schema is not self._schema[0]:
            self._schema = (request.output_schema, await self._in_schema(request.output_schema))
        return dataclasses.replace(
            request,
            instructions=await self.text(request.instructions),
            messages=await self.messages(request.messages, use=request.errand or "request"),
            tools=self._tools[1],
            output_schema=self._schema[1],
        )

    async def messages(self, given: Sequence[Message], *, use: str) -> list[Message]:
        """Return the masked messages, one for one. It is quick if they extend those last given for the same `use`."""
        given = list(given)
        known, masked = self._lists.setdefault(use, ([], []))
        if given[: len(known)] != known:  # Lists compare their items by identity first.
            same = next((i for i, (a, b) in enumerate(zip(given, known, strict=False)) if a != b), len(given))
            del known[same:], masked[same:]
            if use == "history":
                self._older_texts, self._texts = self._texts, {}
        # A list of its own is extended, since two calls of a tool may be here at once.
        masked = [*masked, *[await self._message(each) for each in given[len(known) :]]]
        self._lists[use] = (given, masked)
        return list(masked)

    async def text(self, text: str) -> str:
        """Return one text as the hooks leave it."""
        if not text:
            return text
        masked = self._texts.get(text, self._older_texts.get(text))
        if masked is None:
            masked = without_cut_edges(await self._check(text))
        self._texts[text] = masked
        self._texts.setdefault(masked, masked)  # What the hooks have left is not put through them again.
        return masked

    async def _check(self, text: str) -> str:
        token = is_checking.set(True)
        try:
            ruling, bodies = await self._hooks("request", text)
        finally:
            is_checking.reset(token)
        match ruling:
            case Stop(message):
                raise TextWithheld(message, bodies)
            case Replace(value):
                return storable(str(value))
        return text

    async def _message(self, message: Message) -> Message:
        parts = tuple([await self._part(part) for part in message.parts])
        if parts == message.parts:
            return message
        masked = replace(message, parts=parts)
        if isinstance(message, AssistantMessage) and any(
            isinstance(old, Reasoning) and old != new for old, new in zip(message.parts, parts, strict=True)
        ):
            # A provider refuses reasoning that differs from what it signed, so the turn goes as another model's would.
            kept = tuple(replace(part, extra=None) for part in parts if isinstance(part, Text | Call))
            return AssistantMessage(kept, screened=message.screened)
        return masked

    async def _part(self, part: Any) -> Any:
        match part:
            case Text() | Reasoning():
                return replace(part, text=await self.text(part.text))
            case Call():
                return replace(part, arguments=await self._arguments(part.arguments))
            case Document():  # A PDF goes as its text, since the hooks cannot change its pages.
                text = _NO_PAGES if part.pdf and not part.text.strip() else await self.text(part.text)
                return Document(await self.text(part.name), text)
            case Image():
                return replace(part, name=await self.text(part.name)) if self._allows_images else _NO_IMAGE
        return part  # An opaque part goes back only to the provider that wrote it.

    async def _arguments(self, arguments: str) -> str:
        """Mask each value by itself, so that no escape hides it from the hooks and the JSON stays valid."""
        try:
            given = pydantic_core.from_json(arguments, allow_inf_nan=False)
        except ValueError:
            return await self.text(arguments)
        masked = await self._in_json(given)
        return arguments if masked == given else msgspec.json.encode(masked).decode()

    async def _in_json(self, value: Any) -> Any:
        match value:
            case dict():
                return {await self.text(key): await self._in_json(each) for key, each in value.items()}
            case list():
                return [await self._in_json(each) for each in value]
            case bool() | None:
                return value
        masked = await self.text(str(value))
        return value if masked == str(value) else masked

    async def _in_schema(self, value: Any, keyword: str = "") -> Any:
        match value:
            case dict():
                return {key: await self._in_schema(each, key) for key, each in value.items()}
            case list() | tuple():
                return [await self._in_schema(each, keyword) for each in value]
            case str() if keyword not in _SYNTAX:
                return await self.text(value)
        return value


# The mask of the run that is being driven, if it has one, for what its tools and sources cut or send themselves.
current: contextvars.ContextVar[RequestMask | None] = contextvars.ContextVar("backstay_request_mask", default=None)
# True inside a request hook. A run that the hook makes must not inherit the hook, or neither would ever end.
is_checking: contextvars.ContextVar[bool] = contextvars.ContextVar("backstay_is_checking", default=False)
