"""Plans the model's steps: starting a run, reading a message, and sending a request."""

import asyncio
import functools
import random
import zlib
from collections.abc import Collection, Sequence
from typing import Literal, assert_never

import msgspec

from backstay.core.cuts import start_of
from backstay.core.endpoint import Discovering, Endpoint, OnDelta, Reply, Request
from backstay.core.errors import ContextOverflow, ModelError
from backstay.core.hooks import Replace, Stop, points_of
from backstay.core.log import log
from backstay.core.messages import Call, Document, Message, Part, storable, text_of
from backstay.core.output import SUBMIT
from backstay.core.redact import redact
from backstay.journal import clock
from backstay.journal import entries as e
from backstay.loop.decide import MODEL
from backstay.loop.feed import Preview
from backstay.loop.invocation import describe
from backstay.loop.mended_calls import CallMender
from backstay.loop.overtaking import with_withdrawal
from backstay.loop.protocols import AuxiliaryRequest, Bodies, Permit, PromptTooLong, RunSetup, StepPlan
from backstay.loop.request_mask import TextWithheld
from backstay.loop.state import RunState, State
from backstay.loop.state.run import MAX_TITLE

MAX_CALLS = 256
MAX_RETRY_DELAY = 300
_SIGNS_OF_A_CALL = ("<", "{", "[", "to=functions", "Action Input")
_jitter = random.SystemRandom()


class ModelStep:
    """Plans and sends the model requests of one run, and retries or falls back when they fail."""

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self._output = setup.agent.output_format
        self._answer_keys = self._output.submit.schema.get("properties", {}) if self._output else {}
        # For each model of the chain: the tools that were offered, and a request with them but with no messages.
        self._requests: dict[int, tuple[object, Request]] = {}
        # The tools of the latest request, with the JSON of its offer and the checksum of that.
        self._offer: tuple[object, str, int] = (None, "", 0)
        self._mender = CallMender(setup.tools)
        self.closing = False

    async def open_tools(self) -> StepPlan:
        """Open the agent's toolsets. Return a plan that fails the run if that fails, and otherwise an empty one."""
        try:
            await self._setup.tools.open()
        except Exception as error:
            message = f"A toolset could not be opened: {describe(error)} Fix it, then resume the run."
            return StepPlan([e.Halted("failed", "toolset", redact(storable(message)))])
        return StepPlan()

    async def plan_start(self, state: State, run: RunState) -> StepPlan:
        """Plan taking the run from the queue. Its instructions are made the first time, and then kept."""
        setup = self._setup
        if setup.unusable:
            return StepPlan([setup.unusable])
        screened = setup.started.screened or points_of(setup.agent.hooks)
        started = msgspec.structs.replace(setup.started, notify=setup.notify, screened=screened)
        if run.instructions is not None:
            return StepPlan([started])
        try:
            instructions = await setup.instructions()
            for toolset in setup.tools.toolsets:
                await toolset.start(text_of(run.inbox[0]) if run.inbox else run.title or "", state.notes)
        except Exception as error:
            message = f"The instructions could not be made: {describe(error)}. Fix them, then resume the run."
            return StepPlan([e.Halted("failed", "instructions", redact(storable(message)))])
        memo = await setup.wrapper.begin(setup.run, setup.agent.tools, setup.resources.get)
        text = "\n\n".join(
            filter(None, (instructions.text, *(toolset.instructions for toolset in setup.tools.toolsets)))
        )
        notes = {name: note for toolset in setup.tools.toolsets for name, note in toolset.notes.items()}
        started = msgspec.structs.replace(
            started,
            instructions=storable(text),
            memo=memo,
            templates=instructions.templates,
            notes=notes or None,
        )
        return StepPlan([started, *await self._recalled_on_takeover(state, run)])

    async def _recalled_on_takeover(self, state: State, run: RunState) -> Bodies:
        """Return what an agent remembers about a prompt that was read before it was handed the run."""
        sources = self._setup.takeover_sources if run.read_numbers else ()
        found = [each for source in sources for each in await source(_prompt_of(state, run), first=True)]
        return [e.NoticeAdded(each.quoted()) for each in found if isinstance(each, Document)]

    async def plan_reading(self, run: RunState) -> StepPlan:
        """Plan reading the oldest message of the inbox, with the hooks' rulings and what the sources add to it."""
        text = text_of(run.inbox[0])
        ruling, bodies = await self._setup.hooks("prompt", text)
        if isinstance(ruling, Stop):
            return StepPlan(bodies)
        if ruling:
            text = storable(str(ruling.value if isinstance(ruling, Replace) else ruling.message))
        found = [each for source in self._setup.sources for each in await source(text, first=not run.read_numbers)]
        added = tuple(each for each in found if not isinstance(each, e.HookRan | e.Halted))
        rulings = [each for each in found if isinstance(each, e.HookRan | e.Halted)]
        # Where there are prompt hooks, the caller is shown this entry's text in place of what was sent.
        return StepPlan([*bodies, e.MessageRead(text if ruling or "prompt" in run.screened else None, added), *rulings])

    async def plan_request(self, state: State, run: RunState) -> StepPlan:
        """Plan the next request to the model, or whatever the shaper or the budget says must come first."""
        if (mask := self._setup.mask) is None:
            return await self._plan_request(state, run)
        try:
            # The shaper cuts long texts, and a hook may not know a value that is cut in two. So it gets them masked.
            messages = await mask.messages(state.messages, use="history")
            return await self._plan_request(msgspec.structs.replace(state, messages=messages), run)
        except TextWithheld as withheld:
            return StepPlan(withheld.bodies)

    async def _plan_request(self, state: State, run: RunState) -> StepPlan:
        index = min(run.fallbacks, len(self._setup.endpoints) - 1)
        endpoint = self._setup.endpoints[index]
        if self._output and index not in self._requests and isinstance(endpoint, Discovering):
            await endpoint.discover()
        empty = self._empty_request(index, state, run)
        whole = _with_messages(empty, [*state.messages, *state.unsent(run)], max_output_tokens=None)
        match await self._setup.shaper.shape(state, run, endpoint, whole):
            case Request() as request:
                return await self._plan_within_budget(state, run, endpoint, request, auxiliary=None)
            case AuxiliaryRequest() as auxiliary:
                return await self._plan_within_budget(None, run, auxiliary.endpoint, auxiliary.request, auxiliary)
            case StepPlan() as plan:
                return plan
            case PromptTooLong(message):
                failed = e.ModelRequestFailed(ContextOverflow.reason, message)
                return StepPlan(self._give_up(failed, run, endpoint, attempted=False))
            case other:
                assert_never(other)

    def answers_by_tool(self) -> bool:
        """Return whether the model gives its answer through a tool."""
        return any(each.name == SUBMIT for _, request in self._requests.values() for each in request.tools)

    async def _plan_within_budget(
        self,
        state: State | None,
        run: RunState,
        endpoint: Endpoint,
        request: Request,
        auxiliary: AuxiliaryRequest | None,
    ) -> StepPlan:
        if self._setup.mask:  # Every request of a run passes here, a summary's too.
            request = await self._setup.mask.request(request)
        permit = await self._setup.meter.attempt(state, run, endpoint, request)
        if isinstance(permit, StepPlan):
            return _explain_summary_stop(permit) if auxiliary else permit
        if permit.hold:
            request = _with_messages(request, request.messages, permit.hold.output)
        if state is None:
            assert auxiliary
            attempted = e.ModelRequested(endpoint.name, permit.hold, auxiliary=auxiliary.purpose)
            return StepPlan(
                [attempted],
                permit.caps,
                key=MODEL,
                effect=lambda _: self._run_auxiliary(auxiliary, request, permit),
                request=request,
            )
        offer = self._new_offer(state, request)
        length = 0 if state.unread else state.length + len(state.unsent(run))
        attempted = e.ModelRequested(
            endpoint.name, permit.hold, permit.clamp, offer=offer, length=length, paused=state.paused
        )
        attempt = functools.partial(self._attempt, run, endpoint, request, permit, state.calls_made)
        return StepPlan([attempted], permit.caps, key=MODEL, effect=attempt, request=request)

    def _new_offer(self, state: State, request: Request) -> str | None:
        """Return the JSON of the request's tools and output schema, or None if the journal has it already."""
        if self._offer[0] is not request.tools:
            text = msgspec.json.encode({"tools": request.tools, "output_schema": request.output_schema})
            self._offer = (request.tools, text.decode(), zlib.crc32(text))
        return None if self._offer[2] == state.offer else self._offer[1]

    async def _run_auxiliary(self, auxiliary: AuxiliaryRequest, request: Request, permit: Permit) -> Bodies:
        try:
            reply = await _send(auxiliary.endpoint, request, lambda kind, text: None)
        except asyncio.CancelledError:
            return [e.ModelRequestFailed("cut_off", "The attempt was stopped.")]
        except ModelError as error:
            retry_at = clock.now() + min(_retry_delay(error, auxiliary.earlier_failures), MAX_RETRY_DELAY)
            failed = e.ModelRequestFailed(
                error.reason,
                redact(storable(str(error))),
                free=error.refused,
                retry_at=retry_at if error.retryable else None,
            )
            return [failed, *auxiliary.then(error)]
        reply = _with_written_calls(reply, request)
        return [
            e.AuxiliaryReplied(reply.tokens),
            *auxiliary.then(reply),
            *self._setup.meter.audit(permit, reply.tokens),
        ]

    def _empty_request(self, index: int, state: State, run: RunState) -> Request:
        """Return a request with no messages. It is kept, so that the start of each request stays the same."""
        tools = offered = self._setup.tools.offered(state.notes)
        if index not in self._requests or self._requests[index][0] is not offered:
            tools = with_withdrawal(run, tools)
            schema = None
            if self._output and self._setup.endpoints[index].takes_schema(self._output.submit.schema, tools):
                schema = self._output.submit.schema
            elif self._output:
                tools += (self._output.submit,)
            blank = Request(
                run.instructions or "", (), tools, schema, thread=self._setup.run.thread, agent=self._setup.agent.name
            )
            self._requests[index] = (offered, blank)
        return self._requests[index][1]

    async def _attempt(
        self, run: RunState, endpoint: Endpoint, request: Request, permit: Permit, earlier_calls: int, preview: Preview
    ) -> Bodies:
        try:
            reply = await _send(endpoint, request, functools.partial(self._show, preview, request))
        except asyncio.CancelledError:
            kept = "" if self.closing else "".join(text for kind, text in preview.chunks if kind == "text")
            return [e.ModelRequestFailed("cut_off", "The attempt was stopped.", kept=kept)]
        except ModelError as error:
            return self._after_error(error, run, endpoint)
        reply = self._mender.mend(_with_written_calls(reply, request, self._answer_keys), request)
        return [_numbered(reply, earlier_calls), *self._setup.meter.audit(permit, reply.tokens)]

    def _show(
        self, preview: Preview, request: Request, kind: Literal["text", "reasoning", "answer"], text: str
    ) -> None:
        """Add a streamed piece to the preview. In a provider's JSON-schema mode, the text is the answer as well."""
        if kind != "answer":
            self._setup.feed.show(preview, (kind, text))
        if self._output and kind == ("answer" if request.output_schema is None else "text"):
            self._setup.feed.show(preview, ("wrapped_answer" if self._output.is_wrapped else "answer", text))

    def _after_error(self, error: ModelError, run: RunState, endpoint: Endpoint) -> Bodies:
        """Return the entries that retry the same model, or else fall back to the next, or else fail the run."""
        failed = e.ModelRequestFailed(error.reason, redact(storable(str(error))), free=error.refused)
        if isinstance(error, ContextOverflow) and self._setup.shaper.may_shrink(run):
            return [failed]  # The shaper will shrink the prompt, or say that it cannot.
        delay = _retry_delay(error, run.failures)
        if error.retryable and run.failures < endpoint.retries and delay <= MAX_RETRY_DELAY:
            return [msgspec.structs.replace(failed, retry_at=clock.now() + delay)]
        return self._give_up(failed, run, endpoint, attempted=True)

    def _give_up(self, failed: e.ModelRequestFailed, run: RunState, endpoint: Endpoint, *, attempted: bool) -> Bodies:
        if run.fallbacks + 1 < len(self._setup.endpoints):
            log.warning("Run %s falls back from %s: %s", run.id, endpoint.name, failed.message)
            return [msgspec.structs.replace(failed, fallback=True)]
        halted = e.Halted("failed", failed.reason, failed.message)
        return [failed, halted] if attempted else [halted]


async def _send(endpoint: Endpoint, request: Request, on_delta: OnDelta) -> Reply:
    try:
        return await endpoint.ask(request, on_delta)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{endpoint.name} failed: {describe(error)}") from None


def _with_written_calls(reply: Reply, request: Request, answer_keys: Collection[str] = ()) -> Reply:
    """Resolve any call that the reply holds as text. Plain prose never loads the patterns for that."""
    message = reply.message
    if message.calls or not (reply.announces_call or _may_hold_call(message.text) or _may_hold_call(message.reasoning)):
        return reply
    from backstay.loop import written_calls

    return written_calls.resolve(reply, request, answer_keys)


def _may_hold_call(text: str) -> bool:
    return any(sign in text for sign in _SIGNS_OF_A_CALL) or text.rstrip("` \t\r\n").endswith(")")


def _explain_summary_stop(stop: StepPlan) -> StepPlan:
    """Add to a budget's stop that the run was summarising, since the model may not have replied even once."""
    why = " It was summarising the thread's history, one batch a step, and the batches so far are kept."
    bodies = [
        msgspec.structs.replace(body, message=body.message + why) if isinstance(body, e.Halted) else body
        for body in stop.bodies
    ]
    return StepPlan(bodies)


def _retry_delay(error: ModelError, failures: int) -> float:
    backoff = min(0.5 * 2.0 ** min(failures, 4), 8) * _jitter.uniform(0.75, 1)
    return backoff if error.retry_after is None else error.retry_after


def _with_messages(old: Request, messages: Sequence[Message], max_output_tokens: int | None) -> Request:
    """Return a copy of the request. It is made for every step, for which `dataclasses.replace` is too slow."""
    return Request(
        old.instructions,
        messages,
        old.tools,
        old.output_schema,
        max_output_tokens,
        old.thread,
        old.cache,
        old.errand,
        old.summarised,
        agent=old.agent,
    )


def _numbered(reply: Reply, earlier_calls: int) -> e.ModelReplied:
    """Return the reply's entry, with ids of our own for its calls. A provider's may be empty or repeated."""
    message, count = reply.message, len(reply.message.calls)
    if count > MAX_CALLS:
        message = msgspec.structs.replace(message, parts=tuple(p for p in message.parts if not isinstance(p, Call)))
        return e.ModelReplied(
            message, "malformed", reply.tokens, f"{count} calls in one turn; the limit is {MAX_CALLS}."
        )
    if count:
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, Call):
                parts.append(msgspec.structs.replace(part, id=call_id(earlier_calls)))
                earlier_calls += 1
            else:
                parts.append(part)
        message = msgspec.structs.replace(message, parts=tuple(parts))
    return e.ModelReplied(message, "end" if count and reply.stop == "pause" else reply.stop, reply.tokens, reply.detail)


def call_id(earlier_calls: int) -> str:
    """Return the id of the call that follows this many calls of its thread."""
    return f"c{earlier_calls + 1:08d}"


def _prompt_of(state: State, run: RunState) -> str:
    """Return the prompt that a run has read. After a compaction only its title is left, which may have been cut."""
    if (index := run.read_numbers[0] - state.offset) >= 0:
        return state.messages[index].text
    return start_of(run.title or "", MAX_TITLE - 1)
