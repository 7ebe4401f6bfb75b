"""Traces a run with OpenTelemetry.

Each period in which the run is driven is an `invoke_agent` span. It has a `chat` span for each model request, and an
`execute_tool` span for each call.
"""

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

_W3C = TraceContextTextMapPropagator()
_HEADERS = ("traceparent", "tracestate")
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
_FINISH_REASONS = {
    "end": "stop",
    "pause": "stop",
    "length": "length",
    "refusal": "content_filter",
    "malformed": "error",
}
_USAGE = {
    "input": "gen_ai.usage.input_tokens",
    "output": "gen_ai.usage.output_tokens",
    "cache_read": "gen_ai.usage.cache_read.input_tokens",
    "cache_write": "gen_ai.usage.cache_creation.input_tokens",
    "usd": "gen_ai.usage.cost",
}


def current_trace() -> str | None:
    """Return the current span's W3C headers as one string, or None if there is no span."""
    headers: dict[str, str] = {}
    _W3C.inject(headers)
    return " ".join(headers[name] for name in _HEADERS if name in headers) or None


def _stored_span(stored: str) -> trace.Span:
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
def _log_errors() -> Iterator[None]:
    """Log and suppress an error of the host's SDK, such as a sampler's, so that it cannot fail the run."""
    try:
        yield
    except Exception as error:
        log.warning("Tracing failed, and the run goes on: %s", redact(describe(error)))


class _Operation:
    """A span and its duration. `labels` are the attributes with few values, which the metrics get too."""

    def __init__(
        self, name: str, subject: str, labels: dict[str, str], attributes: dict[str, Any], **options: Any
    ) -> None:
        self.labels = {"gen_ai.operation.name": name, **labels}
        self._began = time.perf_counter()
        self.span: trace.Span = trace.INVALID_SPAN
        self.is_over = False
        with _log_errors():
            tracer = _tracer(trace.get_tracer_provider())
            self.span = tracer.start_span(f"{name} {subject}", attributes=self.labels | attributes, **options)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return trace.use_span(self.span, record_exception=False, set_status_on_exception=False)

    def end(self, attributes: dict[str, Any], error: str = "", why: str = "", *, timed: bool = True) -> None:
        self.is_over = True
        failure = {"error.type": error} if error else {}
        with _log_errors():
            if timed:
                seconds = time.perf_counter() - self._began
                _histograms(metrics.get_meter_provider())[0].record(seconds, self.labels | failure)
            self.span.set_attributes(attributes | failure)
            if error:
                self.span.set_status(trace.StatusCode.ERROR, why or error)
            self.span.end()


class Spans:
    """The `RunObserver` that makes a run's spans.

    An error message may quote a prompt or a result, so it is recorded only if `content` is on.
    """

    def __init__(self, run: RunInfo, model: str, *, content: bool) -> None:
        self._run, self._model, self._content = run, model, content
        self._ids = {"gen_ai.conversation.id": run.thread, "backstay.run.id": run.id}
        self._used: dict[str, float] = {}
        self._executed: set[str] = set()

    @contextlib.contextmanager
    def observe_run(self, run: RunState) -> Iterator[None]:
        """Keep the run's `invoke_agent` span open while the run is driven.

        A subagent is driven inside its parent's call, so the current span is always the right parent for it.
        """
        here = trace.get_current_span()
        parent = _stored_span(run.submitted.trace) if run.submitted.trace and not self._run.parent else here
        trigger = here.get_span_context()  # such as the request that approved a call
        is_other = trigger.is_valid and trigger.span_id != parent.get_span_context().span_id
        overtakes = {"backstay.run.overtakes": True} if run.submitted.overtakes else {}
        self._agent_span = _Operation(
            "invoke_agent",
            self._run.agent,
            {"gen_ai.agent.name": self._run.agent, **_model_labels(self._model)},
            {**self._ids, "backstay.run.resumed": run.instructions is not None, **overtakes},
            context=trace.set_span_in_context(parent),
            links=[trace.Link(trigger)] if is_other else [],
        )
        self._content = self._content and self._agent_span.span.is_recording()
        if self._content and run.inbox:
            said = ", ".join(content.message(UserMessage(parts)) for parts in run.inbox[: content.MAX_MESSAGES])
            self._agent_span.span.set_attribute("gen_ai.input.messages", f"[{said}]")
        try:
            with self._agent_span.current():
                yield
        finally:
            self._end_agent_span("running")

    def planned(self, run: RunState, plan: StepPlan) -> StepPlan:
        first = plan.bodies[0] if plan.bodies else None
        if isinstance(first, e.Started) and not (run.submitted.trace or self._run.parent):
            # The run was not started in a trace, so this trace is stored as its own.
            first = msgspec.structs.replace(first, trace=current_trace())
            return msgspec.structs.replace(plan, bodies=[first, *plan.bodies[1:]])
        if plan.effect and isinstance(first, e.ModelRequested):
            return msgspec.structs.replace(plan, effect=functools.partial(self._chat, first, plan))
        if plan.effect and isinstance(first := next(reversed(plan.bodies), None), e.CallIntent):
            return msgspec.structs.replace(plan, effect=functools.partial(self._execute_tool, first, plan))
        return plan

    def committed(self, entries: Sequence[e.Entry]) -> None:
        for entry in entries:
            match body := entry.body:
                case e.CallEnded() if body.call not in self._executed:  # It was refused, or a crash cut it off.
                    self._end_call(self._begin_call(body.call, body.tool, body.arguments), body, timed=False)
                case e.ApprovalRequested():
                    asked = {"gen_ai.tool.name": body.tool, "gen_ai.tool.call.id": body.call, "kind": body.kind}
                    self._agent_span.span.add_event("backstay.approval_asked", asked)
                case e.GaveWay():
                    self._agent_span.span.add_event("backstay.gave_way")
                case e.Paused() | e.Released():
                    self._end_agent_span("waiting" if isinstance(body, e.Paused) else "queued")
                case e.HandoffMade():
                    self._agent_span.span.set_attribute("backstay.handoff.agent", body.agent)
                    self._end_agent_span("handed_off")
                case e.Ended():
                    self._end_agent_span(body.status, body)

    def _end_agent_span(self, status: str, ended: e.Ended | None = None) -> None:
        """End the run's span. This happens at the last commit, so that whoever waits for the run finds it ended."""
        if self._agent_span.is_over:
            return
        attributes: dict[str, Any] = {"backstay.run.status": status, **self._used}
        if self._content and ended and ended.output is not None:
            output = content.arguments(ended.output) if ended.structured else ended.output
            answer = content.message(AssistantMessage((Text(output),)), finish_reason="stop")
            attributes["gen_ai.output.messages"] = f"[{answer}]"
        if ended and status in ("failed", "stopped"):
            self._agent_span.end(attributes, ended.reason or status, self._error_text(ended.message))
        else:
            self._agent_span.end(attributes)

    async def _chat(self, attempt: e.ModelRequested, plan: StepPlan, preview: Preview) -> Bodies:
        assert plan.effect and plan.request
        labels, limit = _model_labels(attempt.model), plan.request.max_output_tokens
        attributes: dict[str, Any] = {**self._ids, "gen_ai.agent.name": self._run.agent}
        if limit:
            attributes["gen_ai.request.max_tokens"] = limit
        if attempt.auxiliary:
            attributes["backstay.errand"] = attempt.auxiliary
        if self._content:
            attributes |= content.of_request(plan.request)
        chat = _Operation("chat", labels["gen_ai.request.model"], labels, attributes, kind=trace.SpanKind.CLIENT)
        bodies: Bodies = ()
        try:
            with chat.current():
                bodies = await plan.effect(preview)
                return bodies
        finally:
            match bodies[0] if bodies else None:
                case e.ModelReplied() as reply:
                    finish = "tool_call" if reply.message.calls and reply.stop == "end" else _FINISH_REASONS[reply.stop]
                    attributes = {"gen_ai.response.finish_reasons": [finish], **self._record_usage(chat, reply.tokens)}
                    if self._content:
                        attributes["gen_ai.output.messages"] = (
                            f"[{content.message(reply.message, finish_reason=finish)}]"
                        )
                    chat.end(attributes)
                case e.AuxiliaryReplied(tokens):
                    chat.end(self._record_usage(chat, tokens))
                case e.ModelRequestFailed(reason, message):
                    chat.end({}, reason, self._error_text(message))
                case _:
                    chat.end({}, "cut_off")

    def _record_usage(self, chat: _Operation, tokens: Tokens | None) -> dict[str, float]:
        used = {name: value for field, name in _USAGE.items() if (value := getattr(tokens, field, None)) is not None}
        for name, value in used.items():
            self._used[name] = self._used.get(name, 0) + value
        with _log_errors():
            for kind in ("input", "output") if tokens else ():
                labels = chat.labels | {"gen_ai.token.type": kind}
                _histograms(metrics.get_meter_provider())[1].record(getattr(tokens, kind), labels)
        return used

    async def _execute_tool(self, started: e.CallIntent, plan: StepPlan, preview: Preview) -> Bodies:
        assert plan.effect
        call = self._begin_call(started.call, started.tool, started.arguments)
        call.span.set_attribute("backstay.tool.effect", started.effect)
        if started.usd:
            call.span.set_attribute(_USAGE["usd"], started.usd)
            self._used[_USAGE["usd"]] = self._used.get(_USAGE["usd"], 0) + started.usd
        bodies: Bodies = ()
        try:
            with call.current():
                bodies = await plan.effect(preview)
                return bodies
        finally:
            if ended := next((each for each in bodies if isinstance(each, e.CallEnded)), None):
                self._executed.add(started.call)
                self._end_call(call, ended)
            elif deferred := next((each for each in bodies if isinstance(each, e.CallDeferred)), None):
                wait = {"backstay.wait.kind": deferred.kind, "backstay.wait.key": redact(deferred.key)}
                call.end({"backstay.tool.outcome": "deferred", **wait})
            else:  # It waits for a person, or for the process that resumes the run.
                call.end({"backstay.tool.outcome": "open"})

    def _begin_call(self, call: str, tool: str, arguments: str | None) -> _Operation:
        name = redact(tool[:64])  # a model may make one up
        attributes = {**self._ids, "gen_ai.tool.call.id": call, "gen_ai.tool.type": "function"}
        if self._content and arguments is not None:
            attributes["gen_ai.tool.call.arguments"] = content.arguments(arguments)
        return _Operation("execute_tool", name, {"gen_ai.tool.name": name}, attributes)

    def _end_call(self, call: _Operation, ended: e.CallEnded, *, timed: bool = True) -> None:
        result = text_of(ended.parts)
        attributes: dict[str, str] = {"backstay.tool.outcome": ended.outcome}
        if self._content:
            attributes["gen_ai.tool.call.result"] = content.text(result)
        if ended.outcome in ("ok", "denied"):
            return call.end(attributes, timed=timed)
        raised = re.match(r"Failed: (\w{0,60}(Error|Exception))\b", result)
        return call.end(attributes, raised[1] if raised else ended.outcome, self._error_text(result), timed=timed)

    def _error_text(self, error: str) -> str:
        return content.text(error) if self._content else ""


def _model_labels(name: str) -> dict[str, str]:
    provider, _, model = name.partition(":")
    labels = {"gen_ai.provider.name": _PROVIDERS.get(provider, provider), "gen_ai.request.model": model or provider}
    return labels if name else {}
