"""A call before its intent: all that is checked before it may start, for the first time or again."""

import asyncio
import collections
import contextlib
import functools
import secrets

import msgspec

from backstay.core.budget import check_amount
from backstay.core.log import log
from backstay.core.messages import storable, text_of
from backstay.core.names import CHILD, nearest, new_id
from backstay.core.redact import redact
from backstay.core.results import content_of
from backstay.core.signature import Function, json_arguments
from backstay.core.tool import Tool
from backstay.journal import entries as e
from backstay.loop import repetition, unread
from backstay.loop.decide import ended, unfinished_call
from backstay.loop.execution import CallExecutor
from backstay.loop.feed import Preview
from backstay.loop.invocation import describe
from backstay.loop.protocols import Allowed, Bodies, Denied, RecoveryResult, RunSetup, StepPlan, companion
from backstay.loop.state import CallState, RunState, State

MAX_DEPTH = 5
_TOOL_GONE = "Asked again: this call was approved but cannot run, because the agent no longer has its tool."


class CallAdmission:
    def __init__(self, setup: RunSetup, performing: CallExecutor) -> None:
        self._setup, self._performing = setup, performing
        self._key_prefix = secrets.token_hex(12)

    async def start(self, state: State, run: RunState, call: CallState) -> StepPlan:
        """A call counts against the budget once, whether it starts or is turned away."""
        counted = await self._setup.meter.call(run, count=int(call.started is None), usd=0)
        if isinstance(counted, StepPlan):
            return counted
        tool = self._setup.tools.get(call.call.name)
        if call.decided and tool and (again := await self._setup.gate.recheck_approver(call, tool)):
            return StepPlan([again])
        if call.decided and call.decided[0].kind != "interrupted" and call.decided[1].verdict == "denied":
            return StepPlan([_denial(call, call.decided[1])], counted.caps)
        move = await (self._again if call.started else self._first)(state, run, call)
        return msgspec.structs.replace(move, caps=[*move.caps, *counted.caps]) if move.bodies and counted.caps else move

    async def _first(self, state: State, run: RunState, call: CallState) -> StepPlan:
        tool = self._setup.tools.get(call.call.name)
        if run.reply:
            whole = "was cut off by the output limit" if run.reply.stop == "length" else "was not completed"
            return StepPlan([unfinished_call(call, f"your reply {whole}, so none of its calls ran")])
        if tool is None and call.consent and not call.consent[0].preview.startswith(_TOOL_GONE):
            return await self._withdrawal(run, call) or StepPlan([_tool_gone(call, call.consent[0])])
        if tool is None:
            known = [each.name for each in self._setup.tools.offered(state.notes)]
            text = f"Not started: there is no tool named {call.call.name[:100]!r}.{nearest(call.call.name, known)}"
            return StepPlan([ended(call, "not_started", f"{text} The tools are: {', '.join(known) or 'none'}.")])
        if call.decided and call.decided[0].kind == "question":
            return StepPlan(await self._performing.result(call, "ok", content_of(call.decided[1].answer)))
        return await self._admit(state, run, call, tool)

    async def _again(self, state: State, run: RunState, call: CallState) -> StepPlan:
        """The call was started, and is not in flight. It runs again only if that is known to be safe."""
        assert call.started
        tool = self._setup.tools.get(call.call.name)
        lost = unfinished_call(call, "the process stopped while it ran")
        if call.started.child and tool and tool.subagent:
            return self._delegate(state, call, tool, call.started)
        if call.started.child:
            return StepPlan(await self._setup.subagents.recall(call.started))
        if tool is None or tool.subagent:
            return StepPlan([lost])
        if tool.effect != "read" and self._setup.detached_writes:  # the old attempt may be among them
            await self._setup.detached_writes.wait()
            return StepPlan()
        notes, attached = collections.ChainMap({}, state.notes), list[e.ChangesRecorded]()
        if call.decided:  # if it was asked whether it may run again, it had been found that it can
            found = RecoveryResult(call.decided[1].answer if call.decided[0].kind == "interrupted" else False)
        else:
            found = await self._performing.investigate(call, tool, notes, attached)
            if found.happened is False and call.overtaken and "write" in (call.started.effect, tool.effect):
                found = RecoveryResult(
                    None, "It has not happened so far, but the worker that began it may still do it."
                )
            if found.happened is None and tool.on_interrupt == "ask":
                return StepPlan([*attached, await self._setup.gate.ask("interrupted", call, tool, found.note)])
        if found.happened is None:
            return StepPlan([*attached, ended(call, lost.outcome, f"{text_of(lost.parts)} {found.note}".strip())])
        if found.happened is False:
            move = await self._admit(state, run, call, tool)
            settled = move.bodies and isinstance(move.bodies[0], e.CallIntent | e.CallEnded)
            return msgspec.structs.replace(move, bodies=[*attached, *move.bodies]) if settled else move
        confirmed = "The call was interrupted, but it is confirmed that it took effect."
        parts = content_of(confirmed if found.happened is True else found.happened.result)
        return StepPlan([*attached, *await self._performing.result(call, "ok", parts, notes.maps[0])])

    async def _admit(self, state: State, run: RunState, call: CallState, tool: Tool) -> StepPlan:
        """Validate, check, provide and pay, in that order. Then the intent can be committed."""
        setup = self._setup
        try:
            call = _with_pinned_defaults(state, call, tool)
        except ValueError as error:
            return StepPlan([unfinished_call(call, storable(f"the arguments are invalid ({error})"))])
        if _is_loop(run, call, tool):
            return _break_loop(state, run, call)
        verdict = await self._check(state, call, tool)
        if isinstance(verdict, Denied):
            refusal = f"Denied: {verdict.reason} It did not run."
            lost = unfinished_call(call, f"it was cut off, and may not run again ({verdict.reason})")
            return StepPlan([lost if call.started else ended(call, "denied", refusal)])
        if run.inbox or run.preempted:
            is_gated = isinstance(verdict, e.ApprovalRequested) or verdict.gated or call.decided is not None
            if (is_gated or tool.subagent) and (withdrawal := await self._withdrawal(run, call, is_gated=is_gated)):
                return withdrawal
        if isinstance(verdict, e.ApprovalRequested):
            return StepPlan([verdict, *await self._other_questions(state, run, call)])
        tool = verdict.stand_in or tool
        if tool.effect != "read" and setup.detached_writes:
            await setup.detached_writes.wait()
            return StepPlan()
        if setup.resources.is_held_up(tool.function):
            return StepPlan(
                [unfinished_call(call, "an earlier call timed out and still holds what it needs; try later")]
            )
        if tool.subagent and run.id.count(CHILD) >= MAX_DEPTH:
            return StepPlan([unfinished_call(call, f"subagents go only {MAX_DEPTH} deep, so do this yourself")])
        try:
            async with asyncio.timeout(tool.timeout) if tool.function.needs else contextlib.nullcontext():
                provided = await setup.resources.provide(tool.function)
            if isinstance(usd := tool.cost, Function):
                usd = await companion(usd, tool, call, setup.run, setup.resources)
            check_amount("Its cost", "nothing" if usd is None else usd)
        except Exception as error:
            log.warning("Run %s could not prepare %s: %s", run.id, tool.name, problem := redact(describe(error)))
            return StepPlan([unfinished_call(call, storable(f"what it needs is not available ({problem})"))])
        paid = await setup.meter.call(run, count=0, usd=usd)
        if isinstance(paid, StepPlan):
            return paid
        started = self._intent(run, call, tool, verdict, usd)
        if tool.subagent:
            return self._delegate(state, call, tool, started)
        perform = functools.partial(self._performing.perform, call, started, tool, provided, state.notes)
        return StepPlan([started], paid.caps, started.call, perform)

    async def _withdrawal(self, run: RunState, call: CallState, *, is_gated: bool = True) -> StepPlan | None:
        """Return the move that withdraws the turn's calls if a message is unread, and otherwise None.

        If the message is for a run above, this one stops too, since it cannot read it and the other may wait for it.
        """
        if run.preempted and await self._setup.subagents.is_unread_above(run.id):
            return StepPlan([*unread.withdraw_calls(run, call), unread.PREEMPTED])
        return StepPlan(unread.withdraw_calls(run, call)) if run.inbox and is_gated else None

    def _intent(self, run: RunState, call: CallState, tool: Tool, allowed: Allowed, usd: float) -> e.CallIntent:
        key = call.started.key if call.started else allowed.key or self._key_prefix + call.call.id
        child = f"{run.id}{CHILD}{call.call.id}" if tool.subagent else None
        how = (tool.effect, usd, child, allowed.repeats, self._setup.wrapper.covers(tool))
        return e.CallIntent(call.call.id, tool.name, call.arguments, key, *how, pinned=call.pinned)

    async def _other_questions(self, state: State, run: RunState, asking: CallState) -> list[e.ApprovalRequested]:
        """Ask about the rest of the turn now, so that a person sees it whole and the run waits once."""
        questions = []
        for call in run.calls:
            tool = self._setup.tools.get(call.call.name)
            if (
                tool
                and call.call is not asking.call
                and not (call.started or call.result or call.decided or call.asked)
            ):
                with contextlib.suppress(ValueError):
                    pinned = _with_pinned_defaults(state, call, tool)
                    if _is_loop(run, call, tool):
                        continue
                    if isinstance(verdict := await self._check(state, pinned, tool), e.ApprovalRequested):
                        questions.append(verdict)
        return questions

    async def _check(self, state: State, call: CallState, tool: Tool) -> Allowed | Denied | e.ApprovalRequested:
        reason = self._setup.tools.refusal(tool, call.arguments, state.notes)
        return Denied(reason) if reason else await self._setup.gate.check(state, call, tool)

    def _delegate(self, state: State, call: CallState, tool: Tool, started: e.CallIntent) -> StepPlan:
        async def delegate(_: Preview) -> Bodies:
            assert tool.subagent
            task = text_of(content_of(json_arguments(call.arguments)["task"]))
            bodies = await self._setup.subagents.delegate(started, tool.subagent, task, state)
            if not (bodies and isinstance(end := bodies[0], e.CallEnded)):
                return bodies
            parts, rulings = await self._performing.screened(call, end.parts)
            return [msgspec.structs.replace(end, parts=parts), *rulings, *bodies[1:]]

        return StepPlan([started], (), started.call, delegate)


def _with_pinned_defaults(state: State, call: CallState, tool: Tool) -> CallState:
    """Validate the call, and pin its defaults. An identical repeat takes those of the interrupted call."""
    pinned = call.pinned
    for earlier in () if pinned else state.uncertain:
        may_match = earlier.pinned and earlier.late != "failed" and earlier.tool in tool.all_names
        if may_match and tool.compare_calls(earlier.arguments, call.arguments) == "identical":
            pinned = earlier.pinned
    pinned = tool.parameters.pin(call.arguments, pinned)
    return call if pinned == call.pinned else msgspec.structs.replace(call, pinned=pinned)


def _is_loop(run: RunState, call: CallState, tool: Tool) -> bool:
    """A read may be polled, and a call that a person has approved is meant."""
    if tool.effect == "read" or call.started or call.consent:
        return False
    return repetition.is_loop(run.history, call.call.name, call.arguments)


def _break_loop(state: State, run: RunState, call: CallState) -> StepPlan:
    """Turn a repeated write away. If the model has already read that in an earlier turn, stop the run as well."""
    repeated = f"{repetition.MAX_REPEATS} times in a row with the same result"
    refusal = ended(
        call,
        "not_started",
        f"Not started: you have already made this same call {repeated}. Do something else, or give your answer. "
        "If you ask for it again, the run is stopped.",
    )
    if run.warned_at in (0, state.calls_made):
        return StepPlan([refusal])
    message = (
        f"The model called {call.call.name} {repeated}, and went on after it was told. Start a run to redirect it."
    )
    return StepPlan([refusal, e.Halted("stopped", "loop", message)])


def _tool_gone(call: CallState, asked: e.ApprovalRequested) -> e.ApprovalRequested:
    """Return the request that tells an approver that the call's tool is gone."""
    advice = f"Deny it, or give the renamed tool aliases=[{asked.tool!r}] and approve it again."
    preview = f"{_TOOL_GONE} {advice}\n{asked.preview}".strip("\n")
    again = msgspec.structs.replace(asked, approval=new_id("approval"), preview=preview)
    if call.consent and call.consent[1].arguments:
        fingerprint = call.consent[1].fingerprint
        return msgspec.structs.replace(again, arguments=call.arguments, pinned=call.pinned, fingerprint=fingerprint)
    return again


def _denial(call: CallState, decided: e.ApprovalResolved) -> e.CallEnded:
    why = f"Denied{' by a person' if decided.by else ''}."
    if call.started and call.started.effect == "idempotent":
        return unfinished_call(call, f"it was cut off, and may not run again ({why} {decided.reason})")
    return ended(call, "denied", f"{why} It did not run. {decided.reason}".strip())
