"""Makes a Pydantic AI model an endpoint. It replaces the transport, and everything else works as for any model."""

import asyncio
import dataclasses
import re
import sys
from contextlib import suppress
from typing import Any, cast

import msgspec
from pydantic import TypeAdapter
from pydantic_ai import direct, exceptions, messages, models

from backstay.core.endpoint import Ceiling, OnDelta, Reply, Request
from backstay.core.errors import BadKey, ModelError
from backstay.core.output import SUBMIT
from backstay.models import foreign
from backstay.models.attempt_errors import THINKING_TIMEOUTS, Rejected
from backstay.models.error_formatter import ErrorFormatter
from backstay.models.failures import Fault
from backstay.models.keys import may_receive_key
from backstay.models.providers import setting
from backstay.models.remote import HttpEndpoint
from backstay.models.response_reader import ResponseReader, Unfinished
from backstay.models.wire import Kind, NoFinishReason, Reported, TooLarge, check_parts

_SHORTEST_KEY = 8  # Anything shorter is a placeholder, such as "none".
_PARAMETERS = TypeAdapter(models.ModelRequestParameters)
_RESPONSE = TypeAdapter(messages.ModelResponse)
# Pydantic AI knows each provider's errors. These are the words by which `failures` knows the same kinds.
_KINDS = {
    exceptions.ModelContextWindowExceededError: "context_length_exceeded",
    exceptions.ModelAuthenticationError: "authentication_error",
    exceptions.ModelNotFoundError: "model_not_found",
    exceptions.ModelQuotaExceededError: "insufficient_quota",
    exceptions.ModelRateLimitError: "rate_limit",
    exceptions.ModelRequestRejectedError: "invalid_request",
}


class Bridge(HttpEndpoint):
    @property
    def _via(self) -> models.Model:
        return cast(models.Model, self._model.via)

    def ceiling(self, input_tokens: int) -> Ceiling:
        """Return the cost bounds, with room for the thinking that the model's own settings ask for."""
        ceiling = super().ceiling(input_tokens)
        own = str({**self._model.via_settings, **self._model.options})
        if not re.search("thinking|reasoning", own):
            return ceiling
        least = max([2048, *(int(tokens) + 256 for tokens in re.findall(r"budget(?:_tokens)?': (\d+)", own))])
        most = max(ceiling.max_output_tokens, 0 if self._model.max_output_tokens else least)
        return dataclasses.replace(ceiling, min_output_tokens=min(least, most), max_output_tokens=most)

    async def _attempt(self, request: Request, body: bytes, on_delta: OnDelta, key: str) -> Reply | Exception:
        reader = ResponseReader(foreign.decoder(), bool(request.tools) and self._model.tools == "text")
        await self._pause.wait(self._account)
        try:
            async with self._via:
                await self._transport.keep(self._via)
                response = await self._respond(body, reader, on_delta)
            reader.decoder.whole(_RESPONSE.dump_json(response))
            reply = reader.reply(self._target.origin, needs_reason=self._model.stream and bool(self._via.provider))
        except Reported as error:
            return Rejected(Fault.read(error.error), {})
        except Exception as error:  # Each vendor's client has errors of its own.
            return _rejected(error) or error
        return self._accepted(request, reply, len(body), reader, on_delta)

    async def _respond(self, body: bytes, reader: ResponseReader, on_delta: OnDelta) -> messages.ModelResponse:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        history = messages.ModelMessagesTypeAdapter.validate_json(bytes(fields.pop(foreign.HISTORY)))
        parameters = _PARAMETERS.validate_json(bytes(fields.pop("parameters")))
        settings: Any = {name: msgspec.json.decode(value) for name, value in fields.items()}
        now = asyncio.get_running_loop().time
        timeout = self._model.timeout
        answers: set[int] = set()
        # Pydantic AI's instrumentation is off, because the run already has a span for this request.
        async with asyncio.timeout(timeout) as silence:
            if self._model.stream and getattr(self._via, "stream_function", True):
                with suppress(NotImplementedError):  # Some models answer only in one piece.
                    async with direct.model_request_stream(
                        self._via,
                        history,
                        model_settings=settings,
                        model_request_parameters=parameters,
                        instrument=False,
                    ) as stream:
                        try:
                            async for event in stream:
                                kind, text = _piece(event, answers)
                                # Pydantic AI hides the pings, so here only its client can tell thought from silence.
                                silence.reschedule(now() + timeout * (THINKING_TIMEOUTS if kind == "reasoning" else 1))
                                check_parts(getattr(event, "index", 0) + 1)
                                reader.piece(kind, text)
                                for kind, text in reader.deltas():
                                    on_delta(kind, text)
                        except (NotImplementedError, exceptions.UserError) as error:
                            # The request was served, so it is neither free nor sent again in one piece.
                            raise RuntimeError(str(error)) from None
                        self._check_arguments(stream.get(), parameters)
                        return self._require_complete(stream.get())
            return await direct.model_request(
                self._via, history, model_settings=settings, model_request_parameters=parameters, instrument=False
            )

    def _require_complete(self, response: messages.ModelResponse) -> messages.ModelResponse:
        """Return the response, or raise Unfinished if its stream was cut off.

        Pydantic AI treats a stream that just stops as complete, and sometimes invents a finish reason for it.
        """
        said = (response.provider_details or {}).keys() & {"finish_reason", "refusal"}
        if self._via.provider and not (said or (response.finish_reason and response.usage.has_values())):
            raise Unfinished
        return response

    def _check_arguments(self, response: messages.ModelResponse, offered: models.ModelRequestParameters) -> None:
        """Refuse a call whose arguments Pydantic AI lost, as in llama.cpp's streams. It would run with its defaults."""
        openai = sys.modules.get("pydantic_ai.models.openai")
        if not (openai and isinstance(self._via, openai.OpenAIResponsesModel) and response.finish_reason != "length"):
            return
        with_parameters = {
            each.name for each in offered.function_tools if each.parameters_json_schema.get("properties")
        }
        if any(call.args in (None, "") and call.tool_name in with_parameters for call in response.tool_calls):
            message = "A call came without its arguments. Use Model(..., stream=False) with this server"
            raise Reported({"type": "invalid_request", "message": message})

    def _key(self) -> str:
        """Return the client's key, to keep it out of errors. Pydantic AI reads one from the environment for any URL."""
        key = getattr(getattr(self._via, "client", None), "api_key", None)
        if not isinstance(key, str):
            return ""
        provider, url = self._provider, self._target.url
        is_providers = len(key) >= _SHORTEST_KEY and any(key == setting(name) for name in provider.keys)
        if is_providers and url and not may_receive_key(provider, url):
            raise BadKey(
                f"{self.name} would send the key in {provider.keys[0]} to {self._display_url}. Give its Pydantic AI "
                f"provider another api_key=, or name that server in {provider.url_variables[0]}.",
                refused=True,
            )
        return key

    def _formatter(self, key: str) -> ErrorFormatter:
        secrets = [*super()._formatter(key).secrets, *self._model.via_settings.get("extra_headers", {}).values()]
        return ErrorFormatter(self.name, self._display_url, "the credentials of its Pydantic AI provider", secrets)

    def _error(self, cause: Exception, key: str) -> ModelError:
        error = self._last_error(cause, key)
        if not isinstance(cause, exceptions.UserError) and self._client_retries():
            error.refused = False  # An earlier try, of which nothing is known, may have been served.
        return error

    def _client_retries(self) -> bool:
        """Return whether the vendor's client may send one request several times."""
        if "max_retries" in getattr(self._via, "unsupported_settings", ()):
            return True
        settings = {"max_retries": 0, **self._model.via_settings, **self._model.options}
        return bool(settings["max_retries"] != 0)

    def _last_error(self, cause: Exception, key: str) -> ModelError:
        if isinstance(cause, Rejected | TimeoutError | TooLarge | Unfinished | NoFinishReason):
            return super()._error(cause, key)
        why = self._formatter(key).quote(f"{type(cause).__name__}: {cause}")
        if isinstance(cause, exceptions.ModelAPIError | OSError):
            unsent = getattr(cause, "phase", None) in ("pool", "connect")
            remedy = "Check the network and the provider's address, or add a fallback model."
            return ModelError(f"{self.name} gave no usable reply ({why}). {remedy}", retryable=True, refused=unsent)
        remedy = "Check the Pydantic AI model, its settings and its credentials."
        return ModelError(f"{self.name} failed ({why}). {remedy}", refused=isinstance(cause, exceptions.UserError))


def _piece(event: messages.ModelResponseStreamEvent, answers: set[int]) -> tuple[Kind | None, str]:
    """Return the kind and the text that an event adds. The kind is None if the text is not shown.

    `answers` collects the indexes of the parts that submit a structured answer.
    """
    part = getattr(event, "delta", None) or (event.part if isinstance(event, messages.PartStartEvent) else None)
    match part:
        case messages.TextPart(content=text) | messages.TextPartDelta(content_delta=text):
            return "text", text
        case messages.ThinkingPart(content=thought) | messages.ThinkingPartDelta(content_delta=thought):
            return "reasoning", thought or ""
    index = getattr(event, "index", -1)
    if isinstance(part, messages.ToolCallPart) and part.tool_name == SUBMIT:
        answers.add(index)
    arguments = getattr(part, "args_delta", None) or getattr(part, "args", None) or ""
    return "answer" if index in answers and isinstance(arguments, str) else None, str(arguments)


def _rejected(error: Exception) -> Rejected | None:
    """Return the provider's own error, if it gave one."""
    if not isinstance(error, exceptions.ModelAPIError):
        return None
    kind = next((words for each, words in _KINDS.items() if isinstance(error, each)), "")
    status = None if error.in_stream else getattr(error, "status_code", None)
    if not (kind or status or error.body):
        return None
    fault = Fault.read(error.body or error.message, status)
    fault = msgspec.structs.replace(fault, fields={**fault.fields, "status": kind or fault.fields.get("status")})
    headers = dict(getattr(error, "headers", None) or {})
    if error.retry_after is not None:
        headers["retry-after-ms"] = f"{error.retry_after * 1000:.0f}"
    return Rejected(fault, headers)
