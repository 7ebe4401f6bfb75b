"""The endpoint of a server that may be Ollama, llama.cpp or vLLM, with what those need beyond Chat Completions."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

import msgspec

from backstay.core.endpoint import OnDelta, Reply, Request, Tokens, ToolSpec
from backstay.core.errors import ContextOverflow, ModelError
from backstay.core.messages import AssistantMessage, Message, Text, UserMessage
from backstay.core.output import MISMATCH
from backstay.models import chat, cut_prompts, grammar, schemas
from backstay.models.prices import SeenBills
from backstay.models.remote import HttpEndpoint
from backstay.models.transport import RateLimitPause, Transport
from backstay.models.wire import Target, WireStruct

T = TypeVar("T")

_LOOKUP_SECONDS = 5
_MAX_LOOKUP_BYTES = 2**20
_OWNERS = ("llamacpp", "vllm")  # How these two sign their lists of models.
_LEAST_USUAL_WINDOW = 2048  # Below it, an unknown server is not asked whether it is Ollama.


class _Listed(WireStruct):
    owned_by: str | None = None


class _Listing(WireStruct):
    data: list[_Listed]


class _Loaded(WireStruct):
    name: str
    context_length: int = 0


class _Running(WireStruct):
    models: list[_Loaded]


def may_be_local(target: Target) -> bool:
    """Return whether a model may be behind one of those servers. `openai-chat:` with an address may be any."""
    return target.provider.local or (target.provider.wire is chat and not target.official)


class LocalEndpoint(HttpEndpoint):
    """Uses the server's JSON-schema mode, and refuses a reply to a prompt that Ollama has cut."""

    def __init__(self, target: Target, transport: Transport, pause: RateLimitPause, bills: SeenBills) -> None:
        super().__init__(target, transport, pause, bills)
        self._server: Literal["ollama", "grammar", "other", None] = "ollama" if target.provider.local else None
        self._has_tried = False
        self._asking = asyncio.Lock()
        self._last_window = 0

    async def discover(self) -> None:
        if self._server is not None:
            return
        try:
            listing = await self._look_up(f"{self._base.path}/models", _Listing)
            if listing and any(each.owned_by in _OWNERS for each in listing.data):
                self._server = "grammar"
            else:
                self._server = "ollama" if listing and await self._running() else "other"
        except ConnectionError:
            pass  # The request that follows reports it, and the next run asks again.

    def takes_schema(self, schema: dict[str, Any], tools: tuple[ToolSpec, ...]) -> bool:
        if self.has_grammar and self._model.output_mode == "auto":
            return not (tools and self._model.tools == "text")
        return super().takes_schema(schema, tools)

    @property
    def has_grammar(self) -> bool:
        """Whether the server is known to be Ollama, llama.cpp or vLLM."""
        return self._server in ("ollama", "grammar")

    async def ask(self, request: Request, on_delta: OnDelta) -> Reply:
        if request.output_schema and self.has_grammar:
            request = _with_grammar(request, request.output_schema)
        # The window is looked up again, as the server may have been given a larger one since.
        is_too_long = self._last_window and cut_prompts.least_tokens(request) > self._last_window
        if is_too_long and (window := self._last_window) == await self._window():
            raise self._overflow(window, refused=True)
        try:
            reply = await super().ask(request, on_delta)
        except ContextOverflow as error:
            # A low count says only what was left. Ollama may have dropped whole messages, and have room for more.
            if not error.refused and await self._is_ollama() and (window := await self._window()):
                raise self._overflow(window) from None
            raise
        if (tokens := reply.tokens) and tokens.input:
            is_known = self._server is not None or self._has_tried
            is_worth_asking = is_known or cut_prompts.most_tokens(request) + tokens.output > _LEAST_USUAL_WINDOW
            if is_worth_asking and await self._is_ollama():
                await self._check_whole(request, tokens)
        return reply

    async def _is_ollama(self) -> bool:
        """Return whether a server that has just replied is Ollama. One that ignores the question is not asked again."""
        if not self._has_tried:
            async with self._asking:  # Runs that reply together share one question.
                if not self._has_tried:
                    await self.discover()
                    self._has_tried = True
        return self._server == "ollama"

    async def _check_whole(self, request: Request, tokens: Tokens) -> None:
        """Raise ContextOverflow if Ollama may have read only part of the prompt."""
        if window := await self._window():
            if cut_prompts.may_have_cut(request, tokens, window):
                raise self._overflow(window)
        # A proxy may hide the window. A count that is a power of two, for a longer prompt, is the window itself.
        elif tokens.input >= cut_prompts.SMALLEST_WINDOW:
            is_round = tokens.input.bit_count() == 1 and cut_prompts.likely_tokens(request) > tokens.input
            if is_round or cut_prompts.is_far_below(request, tokens.input):
                raise self._overflow(tokens.input)

    def _overflow(self, window: int, *, refused: bool = False) -> ContextOverflow:
        return ContextOverflow(
            f"Ollama runs {self._target.name} with a context length of {window:,} tokens, and drops what does not fit. "
            "For a larger window, set OLLAMA_CONTEXT_LENGTH for the server, or num_ctx in the model's Modelfile.",
            refused=refused,
        )

    async def _window(self) -> int:
        """Return the window with which Ollama has loaded the model, or 0 if it does not say."""
        name = self._target.name.lower()
        try:
            running = await self._running()
        except ConnectionError:
            return self._last_window
        for each in running.models if running else ():
            if each.name.lower() in (name, f"{name}:latest"):
                self._last_window = max(each.context_length, 0)
        return self._last_window

    async def _running(self) -> _Running | None:
        return await self._look_up(f"{self._base.path.removesuffix('/v1')}/api/ps", _Running)

    async def _look_up(self, path: str, shape: type[T]) -> T | None:
        """Return what the server has at a path, or None if it has no such thing.

        Raise ConnectionError if it cannot say for now.
        """
        import aiohttp

        url = self._base._replace(netloc=self._base.netloc.rpartition("@")[2], path=path).geturl()
        try:
            session, headers = self._transport.session(self._base.netloc), self._credentials.headers(self._key())
            async with (
                asyncio.timeout(_LOOKUP_SECONDS),
                session.get(url, headers=headers, proxy=self._proxy, allow_redirects=False) as response,
            ):
                if response.status in (429, 502, 503, 504):
                    raise ConnectionError
                body = b""
                while len(body) < _MAX_LOOKUP_BYTES and (data := await response.content.readany()):
                    body += data
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError, ModelError):
            raise ConnectionError from None
        try:
            return msgspec.json.decode(body, type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None


def _with_grammar(request: Request, schema: dict[str, Any]) -> Request:
    """Return the request with its schema in words too, since these servers never show it to the model.

    A grammar rules out every call, and a small model that is shown a schema fills it in without calling anything. So a
    model with tools is first told only what its answer must cover, and gets the schema when that answer has failed.
    """
    told = schemas.in_words(schema)
    bound = replace(request, output_schema=grammar.compilable(schema), answer_only=True)
    if not request.tools:
        return replace(bound, instructions=f"{request.instructions}\n\n{told}".lstrip())
    instructions = f"{request.instructions}\n\nYour final answer must cover: {grammar.outline(schema)}.".lstrip()
    if not _follows_invalid_answer(request.messages):
        return replace(request, instructions=instructions, output_schema=None)
    return replace(bound, instructions=instructions, messages=[*request.messages, UserMessage((Text(told),))])


def _follows_invalid_answer(messages: Sequence[Message]) -> bool:
    if len(messages) < 2 or not isinstance(answer := messages[-2], AssistantMessage):
        return False
    return not answer.calls and messages[-1].text.startswith(MISMATCH)
