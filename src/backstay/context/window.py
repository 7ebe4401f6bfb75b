"""Fits the conversation into the model's window.

It previews large results, then masks old ones, then summarises, and at last says what does not fit.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable

from msgspec.structs import replace

from backstay.context import setbacks, tokens
from backstay.context.recall import recall_tool
from backstay.context.reduction import ENOUGH, WORTHWHILE, Reduction, TokenLimits
from backstay.context.summary import Batch, UnusableSummary, next_batch
from backstay.context.view import PromptView, RenderedPrompt, entry_for, is_large, result_of, shown, written
from backstay.core.agent import Agent
from backstay.core.endpoint import Endpoint, Reply, Request, ToolSpec
from backstay.core.errors import ContextOverflow, ModelError
from backstay.core.messages import Call, Reasoning, Text, storable
from backstay.core.model import Models, is_model_function
from backstay.core.redact import redact
from backstay.core.tool import Tool
from backstay.journal import entries as e
from backstay.loop.protocols import AuxiliaryRequest, Bodies, PromptTooLong, StepPlan
from backstay.loop.state import RunState, State

# How often each summariser is tried, and how often a prompt is shrunk for one model, before the next reply.
TRIES = 3
MAX_OVERFLOWS = 3
_SIZE = r"(\d[\d,]{2,11})"
_STATED_WINDOW = (
    rf"> {_SIZE} maximum|{_SIZE} maximum context length"
    rf"|(?:maximum (?:context|prompt|model) length|context (?:size|length)"
    rf"|tokens allowed|token limit|configured limit|input length(?= of)|context window)"
    rf"(?: is only| is| of only| of|:)? \(?{_SIZE}|input length should be \[1, {_SIZE}"
)


class ContextWindow:
    """The loop's `PromptShaper` for one run. What it remembers outside the journal only saves work."""

    def __init__(
        self,
        agent: Agent,
        resolve: Callable[[Models], tuple[Endpoint, ...]],
        offers: Callable[[Tool], bool],
    ) -> None:
        self._settings = agent.compaction
        self._resolve = resolve
        self._offers = offers
        self._count = self._settings.count or tokens.estimate
        name = "recall_history" if "recall" in agent.tools_by_name else "recall"
        self.tools: tuple[Tool, ...] = (recall_tool(name),) if self._settings.recall else ()
        self._rendering: RenderedPrompt | None = None
        self._endpoint: Endpoint | None = None
        self._limits = TokenLimits(0, 0, 0, 0, 0)
        self._offered: tuple[ToolSpec, ...] = ()
        # The tokens of the instructions and the tools, or -1 until they have been estimated.
        self._preamble = 0
        # How many messages are known to hold no large result.
        self._checked = 0
        # For each model: the window that it was given, and the one that its provider named.
        self._learned: dict[str, tuple[int, int]] = {}
        # For each summariser that has refused a batch, the room to assume from then on.
        self._refused: dict[str, int] = {}
        self._gave_up = False

    def may_shrink(self, run: RunState) -> bool:
        """Return whether to try the same model again, now that it has found a prompt too long."""
        return setbacks.count_overflows(run) < MAX_OVERFLOWS

    async def shape(
        self, state: State, run: RunState, endpoint: Endpoint, request: Request
    ) -> Request | AuxiliaryRequest | StepPlan | PromptTooLong:
        """Return the request to send, or else the compaction step that must come first."""
        overflow = setbacks.overflow(run) if run.setbacks else ""
        rendering = self._rendering
        has_ample_room = False
        if rendering is None or endpoint is not self._endpoint or overflow or not rendering.follows(state):
            rendering = self._start_rendering(state, run, endpoint, request)
        elif (has_ample_room := self._has_ample_room(state, endpoint, request)) and not state.compacted:
            return request
        rendering.extend(state)
        view = rendering.view
        limits = self._limits
        auto = self._settings.auto
        if state.compacted:
            unsent = enumerate(request.messages[len(state.messages) :], state.length)
            messages = [*rendering.messages, *(shown(view, number, each) for number, each in unsent)]
            request = Request(
                request.instructions,
                messages,
                tools=self._offered,
                output_schema=request.output_schema,
                thread=request.thread,
                cache=request.cache,
                summarised=view.replies,
                agent=request.agent,
            )
        if has_ample_room and not view.job:
            return request
        if auto and not (view.preview or state.shaper_request or overflow) and self._has_large_result(state, run):
            view = replace(self._base(view, endpoint, request), preview=limits.preview, unsigned=state.length)
            return StepPlan([entry_for(view, state.offset, "Large results are shown as previews from here on.")])
        used = 0 if limits.trigger == math.inf else self._used(state, run, endpoint, request, rendering)
        is_due = used > limits.trigger or overflow
        if (state.shaper_request or view.job or (auto and is_due)) and (
            step := self._shrink(state, run, request, used)
        ):
            return step
        if overflow:
            return PromptTooLong(f"{overflow} Compaction(auto=False) keeps the prompt from being compacted.")
        return _leaving_room(request, used, limits)

    def _has_ample_room(self, state: State, endpoint: Endpoint, request: Request) -> bool:
        """Return whether the lengths of the new texts alone show that nothing is due, as on most steps."""
        model, used, covered = state.counted
        limits = self._limits
        most = 0
        if model != endpoint.name or state.shaper_request or self._settings.count:
            return False
        for message in request.messages[covered - state.offset :]:
            for part in message.parts:
                if isinstance(part, Call):
                    most += tokens.MOST * len(part.arguments) + 100
                elif isinstance(part, (Text, Reasoning)):
                    most += tokens.MOST * len(part.text) + 10
                else:
                    return False
        return most <= limits.preview and used + most <= min(limits.trigger, limits.room - limits.answer)

    def _start_rendering(self, state: State, run: RunState, endpoint: Endpoint, request: Request) -> RenderedPrompt:
        """Start the prompt anew, because the view or the model has changed, or more is known of its window."""
        self._rendering = rendering = RenderedPrompt(state, self._count)
        self._endpoint = endpoint
        self._gave_up = False
        self._preamble = -1
        self._checked = 0
        self._learn(endpoint, setbacks.overflow(run))
        self._limits = self._limits_of(endpoint, rendering.view)
        offered = (*request.tools, *self._recall(endpoint, request)) if rendering.view.recall else request.tools
        if offered != self._offered:  # Endpoints cache by the identity of this tuple.
            self._offered = offered
        return rendering

    def _recall(self, endpoint: Endpoint, request: Request) -> tuple[ToolSpec, ...]:
        """Return the recall tool if it can be offered. Some providers cannot combine tools with an output schema."""
        specs = tuple(each.spec for each in self.tools if self._offers(each))
        schema = request.output_schema
        return specs if schema is None or endpoint.takes_schema(schema, request.tools + specs) else ()

    def _base(self, view: PromptView, endpoint: Endpoint, request: Request) -> PromptView:
        """Return the view with today's settings, as the start for a new compaction."""
        recall = "".join(spec.name for spec in self._recall(endpoint, request))
        settings = self._settings
        windows = view.windows | self._learned
        return replace(view, recall=recall, exempt=settings.keep_results, notice=settings.notice, windows=windows)

    def _learn(self, endpoint: Endpoint, complaint: str) -> None:
        if stated := stated_window(complaint):
            self._learned[endpoint.name] = (endpoint.ceiling(0).context_tokens or 0, stated)

    def _limits_of(self, endpoint: Endpoint, view: PromptView) -> TokenLimits:
        """Return a model's limits. A window that was learned holds only until the model is given another size."""
        ceiling = endpoint.ceiling(0)
        given = ceiling.context_tokens or 0
        given_then, stated = self._learned.get(endpoint.name) or view.windows.get(endpoint.name, (0, 0))
        window = min(given or math.inf, stated if stated and given_then == given else math.inf)
        return TokenLimits.of(window, ceiling.max_output_tokens, ceiling.overhead_tokens, self._settings)

    def _has_large_result(self, state: State, run: RunState) -> bool:
        new = [*state.messages[self._checked :], *state.unsent(run)]
        self._checked = len(state.messages)
        for each in new:
            is_shortened = result_of(each) not in (None, *self._settings.keep_results)
            if is_shortened and is_large(written(each), self._limits.preview):
                self._checked = 0  # The draft may be dropped.
                return True
        return False

    def _used(
        self, state: State, run: RunState, endpoint: Endpoint, request: Request, rendering: RenderedPrompt
    ) -> int:
        """Return the prompt's tokens: the provider's last count plus an estimate of what is new, or an estimate."""
        if self._preamble < 0:
            self._preamble = sum(tokens.of_preamble(request, self._count).values())
        model, used, covered = state.counted
        known = len(rendering.messages)
        new = 0
        if model == endpoint.name:
            for each in request.messages[known - (state.length - covered) :]:
                new += tokens.of_message(each, self._count)
            # An earlier run may have had other instructions and tools.
            if (run.read_numbers and covered > run.read_numbers[0]) or used + new + self._preamble <= self._limits.room:
                return used + new
        whole = rendering.size() + sum(tokens.of_message(each, self._count) for each in request.messages[known:])
        return max(self._preamble + whole, used + new if model == endpoint.name else 0)

    def _shrink(
        self, state: State, run: RunState, request: Request, used: int
    ) -> AuxiliaryRequest | StepPlan | PromptTooLong | None:
        """Return the next step towards a smaller prompt, or None to send it as it is."""
        assert self._rendering and self._endpoint
        old = self._rendering.view
        endpoint = self._endpoint
        limits = self._limits
        base = self._base(old, endpoint, request)
        overflow = setbacks.overflow(run)
        failures = setbacks.count_failed_compactions(run)
        urgent = bool(overflow) or used > limits.room
        if self._gave_up and not (urgent or state.shaper_request):
            return None
        models = self._settings.model
        assert not is_model_function(models)  # The engine has asked it for this run's model.
        chain = (endpoint,) if models is None else self._resolve(models)
        # By default the summariser is the run's own model, so a fallback brings another.
        tries = TRIES * (len(chain) if models else run.fallbacks + 1) - failures
        summariser = chain[min(failures // TRIES, len(chain) - 1)]
        if old.job and tries > 0 and not state.shaper_request:
            return self._summarise(state, run, base, summariser, tries)

        plan = Reduction(state, run, request, base, limits, self._settings, used)
        is_hopeless = plan.is_hopeless
        if not (state.shaper_request or is_hopeless) and (view := plan.masked(ENOUGH)):
            return _masking(state, view)
        focus = state.shaper_request.focus if state.shaper_request else None
        if tries > 0 and not is_hopeless and (view := plan.summarised(urgent=urgent, focus=focus)):
            return self._summarise(state, run, view, summariser, tries)
        if state.shaper_request:
            return StepPlan([e.CompactionFailed("Nothing was summarised: no older turns could be left out.")])
        if view := plan.masked(WORTHWHILE):
            return _masking(state, view)
        self._gave_up = tries <= 0
        if not urgent:
            return None
        if not is_hopeless and (view := plan.stripped()):
            return _masking(state, view)
        if base.windows != old.windows and used <= limits.room:  # Only the answer's allowance did not fit.
            message = f"{endpoint.name} has a window of {limits.window:,} tokens."
            return StepPlan([entry_for(replace(old, windows=base.windows), state.offset, message)])
        is_given = limits.window == endpoint.ceiling(0).context_tokens  # A learned window may have grown since.
        if not (overflow or (is_given and plan.cannot_fit(base, state.offset))):
            return None
        return _too_long(endpoint, limits, plan.describe_sizes(), run, tried=tries <= 0)

    def _summarise(
        self, state: State, run: RunState, view: PromptView, summariser: Endpoint, tries: int
    ) -> AuxiliaryRequest | StepPlan:
        limits = self._limits_of(summariser, view)
        room = min(limits.room, self._refused.get(summariser.name, math.inf))
        retry_request = [state.shaper_request] if state.shaper_request and tries > 1 else []
        try:
            batch = next_batch(state, run, view, room, self._settings)
        except UnusableSummary as why:
            return StepPlan([_failed(why), *retry_request])
        size = self._count(batch.request.instructions + batch.request.messages[0].text)
        then = functools.partial(self._answered, batch, summariser, size, retry_request)
        request = _leaving_room(batch.request, size + 40, limits)
        return AuxiliaryRequest(
            "summary", summariser, request, then, earlier_failures=setbacks.count_failed_compactions(run)
        )

    def _answered(
        self, batch: Batch, by: Endpoint, size: int, retry_request: Bodies, reply: Reply | ModelError
    ) -> Bodies:
        """Return the entries for the summariser's reply to a batch of `size` tokens, or for its error."""
        if isinstance(reply, ContextOverflow):
            self._learn(by, str(reply))
            self._refused[by.name] = size * 2 // 3
        try:
            return (
                [_failed(reply), *retry_request] if isinstance(reply, ModelError) else [batch.entry(reply, self._count)]
            )
        except UnusableSummary as why:
            return [_failed(why), *retry_request]


def stated_window(complaint: str) -> int | None:
    """Return the size of the window if a provider's overflow error names it, and otherwise None."""
    found = re.search(_STATED_WINDOW, complaint, re.I) if complaint else None
    return int("".join(filter(None, found.groups())).replace(",", "")) if found else None


def _leaving_room(request: Request, used: int, limits: TokenLimits) -> Request:
    """Return the request, with its output limit lowered if need be.

    Some providers refuse a request whose prompt and output limit together exceed the window.
    """
    spare = max(limits.room - used, 0) + min(limits.answer, limits.window / 4)
    return request if spare >= limits.answer else dataclasses.replace(request, max_output_tokens=int(spare))


def _masking(state: State, view: PromptView) -> StepPlan:
    message = f"Left out the results before message {view.masked:,}, and shortened large ones."
    return StepPlan([entry_for(view, state.offset, message)])


def _failed(why: Exception) -> e.CompactionFailed:
    return e.CompactionFailed(redact(storable(f"The summary failed, and nothing was changed: {why}")))


def _too_long(endpoint: Endpoint, limits: TokenLimits, parts: str, run: RunState, *, tried: bool) -> PromptTooLong:
    room = f", which has room for {limits.room:,.0f} tokens beside the answer" if limits.room < math.inf else ""
    remedy = "Fix the summariser, whose failures are among the run's events," if tried else "Shorten the largest part,"
    return PromptTooLong(
        f"The prompt does not fit {endpoint.name}{room}. It takes about {parts}. The history is kept. "
        f"{remedy} or resume the run with a larger model. {setbacks.overflow(run)}".strip()
    )
