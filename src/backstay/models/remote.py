"""Calls a model over HTTP. One attempt turns a request into a reply or a `ModelError`."""

import asyncio
import re
from contextlib import nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from backstay.core.endpoint import Ceiling, OnDelta, Reply, Request, ToolSpec
from backstay.core.errors import ModelError
from backstay.core.log import log
from backstay.core.model import is_url
from backstay.models import cut_prompts, quirks, schemas, text_protocol
from backstay.models.attempt_errors import (
    BAD_JSON_ERRORS,
    THINKING_TIMEOUTS,
    EndlessThinking,
    Rejected,
    Unreadable,
    explain,
    parse_safely,
)
from backstay.models.concessions import Concessions, KnownConcessions
from backstay.models.credentials import Credentials
from backstay.models.error_formatter import ErrorFormatter
from backstay.models.failures import MAX_ERROR_BYTES, Fault
from backstay.models.history import History
from backstay.models.negotiation import MAX_RESENDS, ConcessionDraft, Negotiation
from backstay.models.prices import Prices, SeenBills
from backstay.models.response_reader import ResponseReader, Unfinished
from backstay.models.transport import RateLimitPause, Transport
from backstay.models.wire import NoFinishReason, Reported, Target, TooLarge

if TYPE_CHECKING:
    import aiohttp

_MAX_DETAIL = 4000
_DEFAULT_HOLD_SECONDS = 1.0
_DRAIN_SECONDS = 0.25
# A timer is too costly to set for each token, so a timeout may come late by this fraction of itself.
_TIMEOUT_SLACK = 0.01


class HttpEndpoint:
    """The `Endpoint` of a `Model`."""

    def __init__(
        self, target: Target, transport: Transport, pause: RateLimitPause, bills: SeenBills | None = None
    ) -> None:
        self.name = target.model.name if target.model.via else target.origin
        self.retries = target.model.retries
        self._target = target
        self._model = target.model
        self._provider = target.provider
        self._transport, self._pause = transport, pause
        self._credentials = Credentials(target, self.name)
        self._account = self._credentials.account()
        limit = self._model.max_concurrent_requests
        self._slots = pause.slots(limit) if limit else nullcontext()
        self._prices = Prices(target, bills)
        self._concessions = KnownConcessions()
        self._thinks = quirks.thinks(target)
        self._base = base = urlsplit(target.url)
        path, _, query = self._provider.wire.path(target).partition("?")
        self._display_url = f"{base.scheme}://{base.netloc.rpartition('@')[2]}{base.path}{path}"
        self._url = f"{self._display_url}?{'&'.join(filter(None, (query, base.query)))}".removesuffix("?")

    def __repr__(self) -> str:
        return f"<Endpoint {self.name}>"

    def ceiling(self, input_tokens: int) -> Ceiling:
        overhead = self._provider.overhead + (len(text_protocol.RULES) if self._model.tools == "text" else 0)
        least = 256 if self._model.reasoning in (None, "off") else 2048
        most = self._target.max_output
        input_rate, output_rate = self._prices.highest_rates(input_tokens + overhead)
        return Ceiling(
            input_rate=input_rate,
            output_rate=output_rate,
            max_output_tokens=most,
            min_output_tokens=min(least, most),
            overhead_tokens=overhead,
            context_tokens=self._prices.window,
        )

    def takes_schema(self, schema: dict[str, Any], tools: tuple[ToolSpec, ...]) -> bool:
        if self._model.output_mode == "tool" or (tools and self._model.tools == "text"):
            return False
        if self._model.output_mode == "native":
            return True
        models = self._provider.schema_models_with_tools if tools else self._provider.schema_models
        return bool(self._target.official and re.match(models, self._target.name) and schemas.strict(schema))

    async def ask(self, request: Request, on_delta: OnDelta) -> Reply:
        key = self._key()
        async with self._slots:
            known = self._concessions.of(request.thread)
            outcome = await self._send(request, on_delta, key, known)
            if isinstance(outcome, Rejected):
                outcome = await self._negotiate(request, on_delta, key, outcome, known)
            if isinstance(outcome, Reply):
                return self._finished(outcome, key)
            # This is raised outside any handler, so that it carries no other exception, which might hold the key.
            raise self._error(outcome, key)

    async def _negotiate(
        self, request: Request, on_delta: OnDelta, key: str, refusal: Rejected, known: Concessions
    ) -> Reply | Exception:
        """Send a request again without what was refused, for as long as the refusals are free.

        Concessions are remembered only if they lead to a reply, since a refusal may have been misread.
        """
        draft = ConcessionDraft(self._target, request, known)
        negotiation = Negotiation(draft)
        outcome: Reply | Exception = refusal
        distrusts = False
        for _ in range(MAX_RESENDS):
            if not isinstance(outcome, Rejected):
                break
            fault, history = outcome.fault, request.cache[self]
            if fault.is_stale_reasoning and not distrusts:
                distrusts = True  # Later requests leave out the same reasoning.
                distrusted = {id(message): message for message in request.messages}
                request.cache[self] = History(self._target, request.tools, distrusted, draft.concessions)
            elif fault.is_stale_reasoning:
                break
            elif not fault.is_unserved:  # Only the loop may try again, since it records what that costs.
                outcome.is_conceded = negotiation.concede_once(fault, history.settings)
                break
            elif not await asyncio.to_thread(negotiation.concede, fault, history.settings):
                break
            outcome = await self._send(request, on_delta, key, draft.concessions)
        has_helped = isinstance(outcome, Reply) or (isinstance(outcome, Rejected) and outcome.is_conceded)
        if draft.notes and has_helped:
            self._concessions.keep(request.thread, draft.concessions)
            words = self._formatter(key).quote(refusal.fault.message)
            log.warning('%s answered "%s", so %s.', self.name, words, ", and ".join(draft.notes.values()))
        return outcome

    async def _send(self, request: Request, on_delta: OnDelta, key: str, made: Concessions) -> Reply | Exception:
        history, body = await self._encode(request, made)
        outcome = await self._attempt(request, body, on_delta, key)
        if isinstance(outcome, Reply) and (message := history.restore(outcome.message)) is not outcome.message:
            return msgspec.structs.replace(outcome, message=message)
        return outcome

    async def _attempt(self, request: Request, body: bytes, on_delta: OnDelta, key: str) -> Reply | Exception:
        import aiohttp

        reader = ResponseReader(self._provider.wire.decoder(), bool(request.tools) and self._model.tools == "text")
        await self._pause.wait(self._account)
        session = self._transport.session(self._base.netloc)
        try:
            try:
                await self._exchange(session, body, key, reader, on_delta)
                parse_safely(reader.end)
            except (Reported, Rejected) as error:
                rejected = Rejected(parse_safely(Fault.read, error.error), {}) if isinstance(error, Reported) else error
                if not (detail := rejected.fault.malformed_call):
                    return rejected
                reader.decoder.stop, reader.decoder.detail = "malformed", detail
            reply = parse_safely(lambda: reader.reply(self.name, needs_reason=self._model.stream))
        except (NoFinishReason, EndlessThinking, Unreadable, TooLarge) as error:
            return error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            return error
        except Unfinished as error:
            return error if reader.start[:1] != b"<" else Unreadable("it is a web page")
        return self._accepted(request, reply, len(body), reader, on_delta)

    async def _exchange(
        self, session: "aiohttp.ClientSession", body: bytes, key: str, reader: ResponseReader, on_delta: OnDelta
    ) -> None:
        import aiohttp

        now = asyncio.get_running_loop().time
        timeout = self._model.timeout
        headers = self._credentials.headers(key)
        async with asyncio.timeout(timeout) as silence:
            try:
                response = await session.post(
                    self._url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
                )
            except ValueError as error:  # Such as a host name that cannot be encoded.
                if isinstance(error, aiohttp.ClientError):
                    raise
                raise aiohttp.InvalidURL(self._display_url) from None
            async with response:
                self._transport.note_server(self._base.netloc, response.headers.get("server", ""))
                if response.status >= 300:
                    start = b""
                    with suppress(aiohttp.ClientError):
                        while len(start) < MAX_ERROR_BYTES and (data := await response.content.readany()):
                            start += data
                    raise Rejected(parse_safely(Fault.read, start, response.status), response.headers)
                reader.decoder.bill.note_cost(response.headers.get("x-litellm-response-cost"))
                progressed_at = now()
                while not reader.decoder.closed and (data := await response.content.readany()):
                    if parse_safely(reader.feed, data) and not reader.decoder.closed:
                        _extend(silence, progressed_at := now(), timeout)
                    elif not reader.decoder.closed and reader.decoder.may_be_thinking(self._thinks):
                        if now() > progressed_at + THINKING_TIMEOUTS * timeout:
                            raise EndlessThinking
                        _extend(silence, now(), timeout)
                    for kind, text in reader.deltas():
                        on_delta(kind, text)
                if not response.content.is_eof():  # Only a connection that was read to its end is used again.
                    silence.reschedule(None)
                    with suppress(aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
                        async with asyncio.timeout(_DRAIN_SECONDS):
                            await response.content.wait_eof()

    async def _encode(self, request: Request, made: Concessions) -> tuple[History, bytes]:
        try:
            history = request.cache.get(self)
            if history is None or (history.tools, history.concessions) != (request.tools, made):
                distrusted = history.distrusted if history else {}
                history = request.cache[self] = History(self._target, request.tools, distrusted, made)
            await history.prepare(request.messages)
            return history, history.body(request)
        except BAD_JSON_ERRORS as error:
            cause = type(error).__name__
        request.cache.pop(self, None)
        remedy = "Check the model's options, and that the instructions and the tools' schemas are valid JSON text."
        raise ModelError(f"The request to {self.name} cannot be encoded ({cause}). {remedy}", refused=True)

    def _key(self) -> str:
        return self._credentials.key()

    @cached_property
    def _proxy(self) -> str | None:
        proxy = self._transport.proxy(self._url)
        if proxy and not is_url(proxy):
            remedy = "Set HTTPS_PROXY to an http:// or https:// URL, or add the host to NO_PROXY."
            raise ModelError(f"The proxy for {self._display_url} cannot be used. {remedy}", refused=True)
        return proxy

    def _formatter(self, key: str) -> ErrorFormatter:
        return self._credentials.formatter(key, self._display_url, self._proxy)

    def _finished(self, reply: Reply, key: str) -> Reply:
        if reply.detail:
            reply = msgspec.structs.replace(reply, detail=self._formatter(key).quote(reply.detail, _MAX_DETAIL))
        return reply

    def _accepted(
        self, request: Request, reply: Reply, body_size: int, reader: ResponseReader, on_delta: OnDelta
    ) -> Reply:
        """Show the last pieces of a reply, and return it with its cost. Raise ContextOverflow if the prompt was cut."""
        cut_prompts.check_count(self._target, request, reply, body_size)
        for kind, text in reader.deltas():
            on_delta(kind, text)
        if reply.tokens and (usd := self._prices.usd(reply.tokens, reader.decoder.bill)) is not None:
            reply = msgspec.structs.replace(reply, tokens=msgspec.structs.replace(reply.tokens, usd=usd))
        return reply

    def _error(self, cause: Exception, key: str) -> ModelError:
        formatter = self._formatter(key)
        if isinstance(cause, Rejected):
            error = formatter.error(cause.fault, cause.headers)
            error.retryable |= cause.is_conceded
            if cause.fault.code == 429 and error.retryable:
                delay = _DEFAULT_HOLD_SECONDS if error.retry_after is None else error.retry_after
                self._pause.hold(self._account, delay)
            return error
        return explain(cause, formatter, self._model.timeout, is_proxied=bool(self._proxy))


def _extend(silence: asyncio.Timeout, now: float, timeout: float) -> None:
    """Make sure that the timer runs for at least `timeout` more seconds."""
    if (silence.when() or 0) < now + timeout:
        silence.reschedule(now + timeout * (1 + _TIMEOUT_SLACK))
