"""A stretch of a run as an `invoke_agent` span, with a `chat` for each attempt and an `execute_tool` for each call."""

import contextlib
import functools
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from opentelemetry import metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from backstay.core.caller import RunInfo
from backstay.core.endpoint import Tokens
from backstay.core.log import log
from backstay.core.messages import AssistantMessage, Text, UserMessage, text_of
from backstay.core.redact import redact
from backstay.journal import entries as e
from backstay.loop.feed import Preview
from backstay.loop.invocation import describe
from backstay.loop.protocols import Bodies, StepPlan
from backstay.loop.state import RunState
from backstay.tracing import content

_W3C, _HEADERS = TraceContextTextMapPropagator(), ("traceparent", "tracestate")
_PROVIDERS = {
    "openai-chat": "openai",
    "azure": "azure.ai.openai",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "google-vertex": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FINISHES = {"end": "stop", "pause": "stop", "length": "length", "refusal": "content_filter", "malformed": "error"}
_USAGE = {
    "input": "gen_ai.usage.input_tokens",
    "output": "gen_ai.usage.output_tokens",
    "cache_read": "gen_ai.usage.cache_read.input_tokens",
    "cache_write": "gen_ai.usage.cache_creation.input_tokens",
    "usd": "gen_ai.usage.cost",
}


def written() -> str | None:
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return " ".join(headers[name] for name in _HEADERS if name in headers) or None


def _read(stored: str) -> trace.Span:
    return trace.get_current_span(_W3C.extract(dict(zip(_HEADERS, stored.split(" ", 1), strict=False))))


@functools.lru_cache(maxsize=1)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("backstay")


@functools.lru_cache(maxsize=1)
def _histograms(provider: metrics.MeterProvider) -> tuple[metrics.Histogram, metrics.Histogram]:
    make = provider.get_meter("backstay").create_histogram
    seconds, tokens = [0.01 * 2**n for n in range(14)], [4.0**n for n in range(14)]
    return (
        make("gen_ai.client.operation.duration", "s", explicit_bucket_boundaries_advisory=seconds),
        make("gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=tokens),
    )


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    """A host's SDK that raises, in a sampler say, must not cost a run its result."""
    try:
        yield
    except Exception as error:
        log.warning("Tracing failed, and the run goes on: %s", redact(describe(error)))


class _Operation:
    """A span and its duration. `labels` have few values, so the metrics get them too."""

    def __init__(self, name: str, subject: str, labels: dict[str, str], more: dict[str, Any], **how: Any) -> None:
        self.labels, self._began = {"gen_ai.operation.name": name, **labels}, time.perf_counter()
        self.span: trace.Span = trace.INVALID_SPAN
        self.is_over = False
        with _harmless():
            tracer = _tracer(trace.get_tracer_provider())
            self.span = tracer.start_span(f"{name} {subject}", attributes=self.labels | more, **how)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return trace.use_span(self.span, record_exception=False, set_status_on_exception=False)

    def end(self, more: dict[str, Any], error: str = "", why: str = "", *, timed: bool = True) -> None:
        self.is_over, failure = True, {"error.type": error} if error else {}
        with _harmless():
            if timed:
                seconds = time.perf_counter() - self._began
                _histograms(metrics.get_meter_provider())[0].record(seconds, self.labels | failure)
            self.span.set_attributes(more | failure)
            if error:
                self.span.set_status(trace.StatusCode.ERROR, why or error)
            self.span.end()


class Spans:
    """The loop's `Watcher`. An error's words may quote a prompt or a result, so they too count as content."""

    def __init__(self, run: RunInfo, model: str, *, content: bool) -> None:
        self._run, self._model, self._content = run, model, content
        self._ids = {"gen_ai.conversation.id": run.thread, "backstay.run.id": run.id}
        self._used: dict[str, float] = {}
        self._performed: set[str] = set()

    @contextlib.contextmanager
    def stretch(self, run: RunState) -> Iterator[None]:
        """A subagent is driven inside its parent's call, so the current span is always the right parent for it."""
        here = trace.get_current_span()
        parent = _read(run.submitted.trace) if run.submitted.trace and not self._run.parent else here
        waker = here.get_span_context()  # such as the request that approved a call
        is_other = waker.is_valid and waker.span_id != parent.get_span_context().span_id
        self._stretch = _Operation(
            "invoke_agent",
            self._run.agent,
            {"gen_ai.agent.name": self._run.agent, **_model(self._model)},
            {**self._ids, "backstay.run.resumed": run.instructions is not None},
            context=trace.set_span_in_context(parent),
            links=[trace.Link(waker)] if is_other else [],
        )
        self._content = self._content and self._stretch.span.is_recording()
        if self._content and run.inbox:
            said = ", ".join(content.message(UserMessage(parts)) for parts in run.inbox[: content.MAX_MESSAGES])
            self._stretch.span.set_attribute("gen_ai.input.messages", f"[{said}]")
        try:
            with self._stretch.current():
                yield
        finally:
            self._leave("running")

    def planned(self, run: RunState, move: StepPlan) -> StepPlan:
        first = move.bodies[0] if move.bodies else None
        if isinstance(first, e.Started) and not (run.submitted.trace or self._run.parent):
            # Nobody gave the run a trace, so this one becomes its own for good.
            first = msgspec.structs.replace(first, trace=written())
            return msgspec.structs.replace(move, bodies=[first, *move.bodies[1:]])
        if move.effect and isinstance(first, e.ModelRequested):
            return msgspec.structs.replace(move, effect=functools.partial(self._chat, first, move))
        if move.effect and isinstance(first := next(reversed(move.bodies), None), e.CallIntent):
            return msgspec.structs.replace(move, effect=functools.partial(self._perform, first, move))
        return move

    def committed(self, entries: Sequence[e.Entry]) -> None:
        for entry in entries:
            match body := entry.body:
                case e.CallEnded() if body.call not in self._performed:  # turned away, or cut off by a crash
                    self._end_call(self._begin_call(body.call, body.tool, body.arguments), body, timed=False)
                case e.ApprovalRequested():
                    asked = {"gen_ai.tool.name": body.tool, "gen_ai.tool.call.id": body.call, "kind": body.kind}
                    self._stretch.span.add_event("backstay.approval_asked", asked)
                case e.Paused() | e.Released():
                    self._leave("waiting" if isinstance(body, e.Paused) else "queued")
                case e.Ended():
                    self._leave(body.status, body)

    def _leave(self, status: str, ended: e.Ended | None = None) -> None:
        """With the last commit, so that whoever waits for the run finds its span ended."""
        if self._stretch.is_over:
            return
        more: dict[str, Any] = {"backstay.run.status": status, **self._used}
        if self._content and ended and ended.output is not None:
            output = content.arguments(ended.output) if ended.structured else ended.output
            answer = content.message(AssistantMessage((Text(output),)), finish_reason="stop")
            more["gen_ai.output.messages"] = f"[{answer}]"
        if ended and status in ("failed", "stopped"):
            self._stretch.end(more, ended.reason or status, self._words(ended.message))
        else:
            self._stretch.end(more)

    async def _chat(self, attempt: e.ModelRequested, move: StepPlan, preview: Preview) -> Bodies:
        assert move.effect and move.request
        labels, limit = _model(attempt.model), move.request.max_output_tokens
        more: dict[str, Any] = {**self._ids, "gen_ai.agent.name": self._run.agent}
        more |= {"gen_ai.request.max_tokens": limit} if limit else {}
        more |= {"backstay.errand": attempt.auxiliary} if attempt.auxiliary else {}
        more |= content.of_request(move.request) if self._content else {}
        chat = _Operation("chat", labels["gen_ai.request.model"], labels, more, kind=trace.SpanKind.CLIENT)
        bodies: Bodies = ()
        try:
            with chat.current():
                return (bodies := await move.effect(preview))
        finally:
            match bodies[0] if bodies else None:
                case e.ModelReplied() as reply:
                    finish = "tool_call" if reply.message.calls and reply.stop == "end" else _FINISHES[reply.stop]
                    more = {"gen_ai.response.finish_reasons": [finish], **self._count(chat, reply.tokens)}
                    if self._content:
                        more["gen_ai.output.messages"] = f"[{content.message(reply.message, finish_reason=finish)}]"
                    chat.end(more)
                case e.AuxiliaryReplied(tokens):
                    chat.end(self._count(chat, tokens))
                case e.ModelRequestFailed(reason, message):
                    chat.end({}, reason, self._words(message))
                case _:
                    chat.end({}, "cut_off")

    def _count(self, chat: _Operation, tokens: Tokens | None) -> dict[str, float]:
        used = {name: value for field, name in _USAGE.items() if (value := getattr(tokens, field, None)) is not None}
        for name, value in used.items():
            self._used[name] = self._used.get(name, 0) + value
        with _harmless():
            for kind in ("input", "output") if tokens else ():
                labels = chat.labels | {"gen_ai.token.type": kind}
                _histograms(metrics.get_meter_provider())[1].record(getattr(tokens, kind), labels)
        return used

    async def _perform(self, started: e.CallIntent, move: StepPlan, preview: Preview) -> Bodies:
        assert move.effect
        call = self._begin_call(started.call, started.tool, started.arguments)
        call.span.set_attribute("backstay.tool.effect", started.effect)
        if started.usd:
            call.span.set_attribute(_USAGE["usd"], started.usd)
            self._used[_USAGE["usd"]] = self._used.get(_USAGE["usd"], 0) + started.usd
        bodies: Bodies = ()
        try:
            with call.current():
                return (bodies := await move.effect(preview))
        finally:
            if ended := next((each for each in bodies if isinstance(each, e.CallEnded)), None):
                self._performed.add(started.call)
                self._end_call(call, ended)
            else:  # it waits for a person, or is left to whoever goes on
                call.end({"backstay.tool.outcome": "open"})

    def _begin_call(self, call: str, tool: str, arguments: str | None) -> _Operation:
        name = redact(tool[:64])  # a model may make one up
        more = {**self._ids, "gen_ai.tool.call.id": call, "gen_ai.tool.type": "function"}
        if self._content and arguments is not None:
            more["gen_ai.tool.call.arguments"] = content.arguments(arguments)
        return _Operation("execute_tool", name, {"gen_ai.tool.name": name}, more)

    def _end_call(self, call: _Operation, ended: e.CallEnded, *, timed: bool = True) -> None:
        result, more = text_of(ended.parts), dict[str, str]({"backstay.tool.outcome": ended.outcome})
        if self._content:
            more["gen_ai.tool.call.result"] = content.text(result)
        if ended.outcome in ("ok", "denied"):
            return call.end(more, timed=timed)
        raised = re.match(r"Failed: (\w{0,60}(Error|Exception))\b", result)
        return call.end(more, raised[1] if raised else ended.outcome, self._words(result), timed=timed)

    def _words(self, error: str) -> str:
        return content.text(error) if self._content else ""


def _model(name: str) -> dict[str, str]:
    provider, _, model = name.partition(":")
    labels = {"gen_ai.provider.name": _PROVIDERS.get(provider, provider), "gen_ai.request.model": model or provider}
    return labels if name else {}
