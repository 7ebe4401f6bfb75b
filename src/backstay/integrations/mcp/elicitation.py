"""Carries a tool call through the server's questions, each of which pauses the run.

A server asks in one of two ways. A newer one ends the request with its questions and its own state, and expects a new
request with the answers, which any process can send. An older one asks while the request stays open, so only the
connection that holds it can answer. If either has lost its place, the call has to be made again from the start, with
the answers that were given. A write then needs a person's approval.
"""

import asyncio
import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

import msgspec
from mcp import types

from backstay.core.caller import ToolContext
from backstay.core.errors import ToolError
from backstay.core.forms import Pause, PauseState
from backstay.core.json_schemas import check_schema
from backstay.core.messages import storable
from backstay.core.tool import Effect
from backstay.integrations.mcp.connection import CallRefused, McpConnection
from backstay.integrations.mcp.exchange import Exchange
from backstay.integrations.mcp.tools import MAX_DESCRIPTION
from backstay.loop.failures import NotStarted, UnknownOutcome

MAX_QUESTIONS = 10
MAX_ROUNDS = 20
MAX_FIELDS = 50
MAX_MEMO = 200_000
_POLL_SECONDS = 0.25
# What the protocol allows in a field. References and the like are left out, so a check costs no more than its size.
_FIELD_KEYS = {
    *("type", "title", "description", "default", "format", "pattern", "enum", "enumNames", "const"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"),
}
_LOST = (
    "The server lost this call while it waited for an answer, and may have done part of it. "
    "If you approve, it is made again from the start, with the answers that were given."
)
_UNANSWERED = "[The server stopped waiting for the person's answer, and finished without it.]"


class _Progress(msgspec.Struct, omit_defaults=True):
    """How far a call has come. It is stored with each question."""

    questions: int = 0
    # The digest of the question that a person has now.
    asking: str = ""
    # Answers by the digest of their question: those that this attempt has used, and those that it still may.
    used: list[tuple[str, dict[str, Any]]] = []
    spare: list[tuple[str, dict[str, Any]]] = []
    # An older server's open request, by its id in the connection.
    held: str = ""
    # A newer server's latest questions, the answers so far, and its state.
    requests: dict[str, dict[str, Any]] = {}
    responses: dict[str, dict[str, Any]] = {}
    state: str | None = None


class AskingCall:
    """One start of a call, up to its result or its next question."""

    def __init__(
        self, connection: McpConnection, tool: types.Tool, effect: Effect, timeout: float, ctx: ToolContext
    ) -> None:
        self._connection = connection
        self._tool = tool
        self._effect = effect
        self._timeout = timeout
        self._report: Callable[[str], None] = ctx.progress
        self._progress = _restored(ctx.resumed) if ctx.resumed else _Progress()
        self._has_begun = ctx.resumed is not None

    async def run(self, arguments: dict[str, Any]) -> object:
        """Return the call's result, or a `Pause`."""
        exchange = None
        if held := self._progress.held:
            self._progress.held = ""
            exchange = self._connection.take_held(held, self._report)
            if exchange is None and (pause := self._start_over()):
                return pause
            if exchange and exchange.task.done():
                return self._connection.value(exchange.task.result(), note=_UNANSWERED)
        try:
            return await self._rounds(arguments, exchange)
        except _Unanswerable as problem:
            raise UnknownOutcome(f"{self._connection.label} gave no result. {problem}") from None

    async def _rounds(self, arguments: dict[str, Any], exchange: Exchange | None) -> object:
        for _ in range(MAX_ROUNDS):
            progress = self._progress
            if exchange is None and (pause := self._answer_requests()):
                return pause
            try:
                responses = {key: types.ElicitResult(**each) for key, each in progress.responses.items()}
                exchange = exchange or await self._connection.start(
                    self._tool, arguments, self._report, responses, progress.state
                )
                reply = await self._connection.next_reply(exchange, self._timeout)
            except ToolError as error:
                if not self._has_begun:
                    raise
                if not (isinstance(error, CallRefused | NotStarted) and (progress.requests or progress.state)):
                    raise UnknownOutcome(f"It had begun, and could not go on. {error}".rstrip(".")) from None
                if pause := self._start_over():
                    return pause
                exchange = None
                continue
            self._has_begun = True
            if isinstance(reply, types.CallToolResult):
                return self._connection.value(reply)
            if isinstance(reply, types.InputRequiredResult):
                await self._begin_round(reply)
                exchange = None
            elif pause := self._answer_in_call(exchange, reply):
                return pause
        if exchange:
            exchange.task.cancel()
        raise _Unanswerable(f"It asked for more {MAX_ROUNDS} times in a row")

    def _answer_requests(self) -> Pause | None:
        """Answer a newer server's questions as far as possible. Return a pause for the first that needs a person."""
        progress = self._progress
        for key, question in progress.requests.items():
            if key not in progress.responses:
                if (answer := self._known_answer(question)) is None:
                    return self._ask(question)
                progress.responses[key] = answer
        return None

    async def _begin_round(self, reply: types.InputRequiredResult) -> None:
        requests = {}
        for key, request in (reply.input_requests or {}).items():
            if not (isinstance(request, types.ElicitRequest) and self._connection.takes_questions):
                raise _Unanswerable(f"It wants more input ({request.method}), which it was not offered")
            requests[key] = _plain(request.params)
        self._progress.requests, self._progress.responses, self._progress.state = requests, {}, reply.request_state
        if not requests:
            await asyncio.sleep(_POLL_SECONDS)

    def _answer_in_call(self, exchange: Exchange, params: types.ElicitRequestParams) -> Pause | None:
        """Answer an older server's question, or else leave its request open and return a pause."""
        if answer := self._known_answer(question := _plain(params)):
            exchange.answer(types.ElicitResult(**answer))
            return None
        self._progress.held = self._connection.hold(exchange)
        try:
            return self._ask(question)
        except _Unanswerable:
            exchange.task.cancel()
            raise

    def _known_answer(self, question: dict[str, Any]) -> dict[str, Any] | None:
        """Return the answer to this very question. Each is used once, so asking again reaches a person."""
        digest = _digest(question)
        for pair in self._progress.spare:
            if pair[0] == digest:
                self._progress.spare.remove(pair)
                self._progress.used.append(pair)
                return pair[1] if question.get("mode") != "url" else {"action": pair[1]["action"]}
        return None

    def _ask(self, question: dict[str, Any]) -> Pause:
        self._progress.questions += 1
        if self._progress.questions > MAX_QUESTIONS:
            raise _Unanswerable(f"It asked more than {MAX_QUESTIONS} questions")
        self._progress.asking = _digest(question)
        text = f"{self._connection.label} asks: {question['message'][:MAX_DESCRIPTION]}"
        if question.get("mode") == "url":
            if not re.fullmatch(rf"(?i)https?://[!-~]{{1,{MAX_DESCRIPTION}}}", question["url"]):
                raise _Unanswerable("It asked for something to be opened that is not a web address")
            text += f"\nIf you trust this address, open it, and answer yes when you are done: {question['url']}"
        return Pause(storable(text), self._memo(), _form(question.get("requestedSchema", {})))

    def _start_over(self) -> Pause | None:
        """Forget the server's place. Return the pause that asks for approval, if the call is not safe to repeat."""
        old = self._progress
        if self._effect == "write" and any(answer["action"] != "accept" for _, answer in old.used + old.spare):
            raise UnknownOutcome(
                f"{self._connection.label} lost the call while it waited, and its question was declined"
            )
        self._progress = _Progress(questions=old.questions, spare=old.used + old.spare)
        return Pause(_LOST, self._memo()) if self._effect == "write" else None

    def _memo(self) -> str:
        if len(memo := json.dumps(msgspec.to_builtins(self._progress))) > MAX_MEMO:
            raise _Unanswerable(f"Its questions and its state have over {MAX_MEMO:,} characters")
        return memo


class _Unanswerable(Exception):
    """The server wants something that cannot be put to a person."""


def _restored(paused: PauseState) -> _Progress:
    """Return a call's progress, with the person's answer among the spare ones."""
    progress = msgspec.convert(json.loads(paused.memo), _Progress)
    if progress.asking:
        answer: dict[str, Any] = {"action": "accept", "content": paused.answer}
        if paused.answer is None:
            answer = {"action": "cancel" if paused.expired else "decline"}
        progress.spare.insert(0, (progress.asking, answer))
        progress.asking = ""
    return progress


def _plain(params: types.ElicitRequestParams) -> dict[str, Any]:
    whole = params.model_dump(mode="json", by_alias=True)
    return {key: whole[key] for key in ("mode", "message", "requestedSchema", "url") if whole.get(key) is not None}


def _digest(question: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()


def _form(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema that an answer is checked against."""
    try:
        if len(json.dumps(schema)) > MAX_MEMO or len(fields := schema.get("properties", {})) > MAX_FIELDS:
            raise _Unanswerable(f"Its question has over {MAX_FIELDS} fields, or over {MAX_MEMO:,} characters")
        form = {
            "type": "object",
            "properties": {name: _field(each) for name, each in fields.items()},
            "required": [name for name in schema.get("required", ()) if name in fields],
        }
        check_schema(form)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise _Unanswerable("The schema of its question is not valid") from None
    return form


def _field(schema: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in schema.items() if key in _FIELD_KEYS}
    kept |= {key: [_field(each) for each in schema[key]] for key in ("oneOf", "anyOf") if key in schema}
    if "items" in schema:
        kept["items"] = _field(schema["items"])
    return kept
