"""Plans a call: all that is checked before it may start, for the first time or again."""

import asyncio
import collections
import contextlib
import functools
import secrets

import msgspec

from backstay.core.budget import check_amount
from backstay.core.log import log
from backstay.core.messages import Text, storable, text_of
from backstay.core.names import CHILD, nearest, new_id
from backstay.core.redact import redact
from backstay.core.results import content_of
from backstay.core.signature import Function, json_arguments
from backstay.core.tool import Tool
from backstay.journal import clock
from backstay.journal import entries as e
from backstay.loop import argument_hooks, deferral, overtaking, repetition, unread
from backstay.loop.call_endings import CONFIRMED, NO_RESULT, ended, timed_out, unfinished_call
from backstay.loop.execution import CallExecutor
from backstay.loop.feed import Preview
from backstay.loop.handoffs import plan_handoff
from backstay.loop.invocation import describe
from backstay.loop.protocols import Allowed, Bodies, Denied, RecoveryResult, RunSetup, StepPlan, companion
from backstay.loop.state import CallState, RunState, State
from backstay.loop.state.call import Decided, Proposed, Resolved
from backstay.loop.state.pending import WITHDRAW

MAX_DEPTH = 5
_TOOL_GONE = "Asked again: this call was approved but cannot run, because the agent no longer has its tool."


class CallAdmission:
    """Decides whether each call of a run may start. `CallExecutor` runs those that may."""

    def __init__(self, setup: RunSetup, executor: CallExecutor) -> None:
        self._setup = setup
        self._executor = executor
        self._key_prefix = secrets.token_hex(12)

    async def plan_call(self, state: State, run: RunState, call: CallState) -> StepPlan:
        """Return the plan that starts the call, ends it, or asks a person about it.

        A call counts against the budget once, whether it starts or is turned away.
        """
        if isinstance(call.phase, Resolved):
            return StepPlan(await self._end_wait(run, call, call.phase))
        permit = await self._setup.meter.call(run, count=int(call.intent is None), usd=0)
        if isinstance(permit, StepPlan):
            return permit
        tool = self._setup.tools.get(call.call.name)
        if isinstance(call.phase, Decided):
            if tool and (new_request := await self._setup.gate.recheck_approver(call, tool)):
                return StepPlan([new_request])
            asked = call.phase.request
            if asked.kind != "interrupted" and not asked.form and call.phase.decision.verdict == "denied":
                return StepPlan([_denial(call, call.phase.decision)], permit.caps)
        if tool is None and call.call.name == WITHDRAW and not run.reply:
            plan = overtaking.plan_withdrawal(run, call, self._setup.others)
        elif call.intent:
            plan = await self._plan_restart(state, run, call, tool)
        else:
            plan = await self._plan_first_start(state, run, call, tool)
        if plan.bodies and permit.caps:
            return msgspec.structs.replace(plan, caps=[*plan.caps, *permit.caps])
        return plan

    async def _end_wait(self, run: RunState, call: CallState, wait: Resolved) -> Bodies:
        """Return the entries for a deferred call whose wait is over. A result that does not fit makes it wait again."""
        tool = self._setup.tools.get(call.call.name)
        has_result = wait.resolution and (wait.resolution.result, wait.resolution.error) != ("null", None)
        if wait.deferred.kind == "time" and not has_result:
            # The rest of the turn may count on the time having passed.
            withdrawn = unread.withdraw_calls(run) if run.inbox else []
            return [deferral.end_of_sleep(call, wait.deferred, clock.now()), *withdrawn]
        if wait.resolution is None:
            return await self._executor.uncertain(call, tool, NO_RESULT) if tool else [timed_out(call)]
        try:
            outcome, parts = deferral.validated_result(wait.deferred, wait.resolution, tool)
        except ValueError as error:
            problem = redact(storable(str(error)))
            log.warning("Run %s goes on waiting, as the result of %s does not fit: %s", run.id, call.call.name, problem)
            schema = deferral.result_schema(tool) or wait.deferred.schema  # The type may have changed meanwhile.
            return [msgspec.structs.replace(wait.deferred, schema=schema, notes=None, rejected=problem)]
        return await self._executor.result(call, outcome, parts)

    async def _plan_first_start(self, state: State, run: RunState, call: CallState, tool: Tool | None) -> StepPlan:
        if run.reply:
            fault = "was cut off by the output limit" if run.reply.stop == "length" else "was not completed"
            return StepPlan([unfinished_call(call, f"your reply {fault}, so none of its calls ran")])
        if tool is None and call.consent and not call.consent.request.preview.startswith(_TOOL_GONE):
            return await self._withdrawal(state, run, call) or StepPlan([_tool_gone(call, call.consent.request)])
        if tool is None:
            known = [each.name for each in self._setup.tools.offered(state.notes)]
            text = f"Not started: there is no tool named {call.call.name[:100]!r}.{nearest(call.call.name, known)}"
            return StepPlan([ended(call, "not_started", f"{text} The tools are: {', '.join(known) or 'none'}.")])
        if isinstance(call.phase, Decided) and call.phase.request.kind == "question":
            return StepPlan(await self._executor.result(call, "ok", content_of(call.phase.decision.answer)))
        if argument_hooks.are_due(self._setup, call):
            return StepPlan(await argument_hooks.check_turn(self._setup, run, call))
        return await self._admit(state, run, call, tool)

    async def _plan_restart(self, state: State, run: RunState, call: CallState, tool: Tool | None) -> StepPlan:
        """Plan a call that was started and is not in flight. It runs again only if that is known to be safe."""
        assert call.intent
        lost = unfinished_call(call, "the process stopped while it ran")
        if call.intent.child and tool and tool.subagent:
            return self._delegate(state, call, tool, call.intent)
        if call.intent.child:
            return StepPlan(await self._setup.subagents.recall(call.intent))
        if tool is None or tool.subagent:
            return StepPlan([lost])
        if tool.effect != "read" and self._setup.detached_writes:  # The earlier start may be among them.
            await self._setup.detached_writes.wait()
            return StepPlan()
        notes = collections.ChainMap({}, state.notes)
        attached: list[e.ChangesRecorded] = []
        if isinstance(call.phase, Decided):
            # A person is asked whether a call may run again only if it has paused, or is known not to have happened.
            was_asked_if_it_happened = call.phase.request.kind == "interrupted"
            found = RecoveryResult(call.phase.decision.answer if was_asked_if_it_happened else False)
        else:
            found = await self._executor.investigate(call, tool, notes, attached)
            if found.happened is False and call.overtaken and "write" in (call.intent.effect, tool.effect):
                found = RecoveryResult(
                    None, "It has not happened so far, but the worker that began it may still do it."
                )
            if found.happened is None and tool.on_interrupt == "ask":
                return StepPlan([*attached, await self._setup.gate.ask("interrupted", call, tool, found.note)])
        if found.happened is None:
            return StepPlan([*attached, ended(call, lost.outcome, f"{text_of(lost.parts)} {found.note}".strip())])
        if found.happened is False:
            plan = await self._admit(state, run, call, tool)
            settled = plan.bodies and isinstance(plan.bodies[0], e.CallIntent | e.CallEnded)
            return msgspec.structs.replace(plan, bodies=[*attached, *plan.bodies]) if settled else plan
        confirmed = Text(f"The call was interrupted, {CONFIRMED}")
        result = confirmed if found.happened is True else found.happened.result
        return StepPlan([*attached, *await self._executor.confirm(call, tool, result, notes.maps[0]), *found.changes])

    async def _admit(self, state: State, run: RunState, call: CallState, tool: Tool) -> StepPlan:
        """Validate the arguments, check permission, provide resources and reserve the cost, in that order.

        Return the plan that commits the intent, or else the plan for the first of these that fails.
        """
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
            return StepPlan([lost if call.intent else ended(call, "denied", refusal)])
        if run.inbox or run.preempted or state.is_unanswered:
            is_gated = isinstance(verdict, e.ApprovalRequested) or verdict.gated or isinstance(call.phase, Decided)
            if (is_gated or tool.subagent) and (plan := await self._withdrawal(state, run, call, is_gated=is_gated)):
                return plan
        if isinstance(verdict, e.ApprovalRequested):
            return StepPlan([verdict, *await self._other_questions(state, run, call)])
        if verdict.gated and await self._is_overtaken(state, run):
            return StepPlan([e.GaveWay()])
        if tool.handoff:
            return plan_handoff(run, call, tool.handoff, by=setup.run.agent)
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
            if isinstance(usd := 0 if call.paused else tool.cost, Function):
                usd = await companion(usd, tool, call, setup.run, setup.resources)
            check_amount("Its cost", "nothing" if usd is None else usd)
        except Exception as error:
            problem = redact(describe(error))
            log.warning("Run %s could not prepare %s: %s", run.id, tool.name, problem)
            return StepPlan([unfinished_call(call, storable(f"what it needs is not available ({problem})"))])
        paid = await setup.meter.call(run, count=0, usd=usd)
        if isinstance(paid, StepPlan):
            return paid
        intent = self._intent(run, call, tool, verdict, usd)
        if tool.subagent:
            return self._delegate(state, call, tool, intent)
        perform = functools.partial(self._executor.perform, call, intent, tool, provided, state.notes)
        return StepPlan([intent], paid.caps, key=intent.call, effect=perform)

    async def _is_overtaken(self, state: State, run: RunState) -> bool:
        """Return whether the caller has sent a message that another run must read before a gated call starts."""
        return state.overtaker_of(run) is not None or (run.preempted and await self._setup.others.is_overtaken_above())

    async def _withdrawal(
        self, state: State, run: RunState, call: CallState, *, is_gated: bool = True
    ) -> StepPlan | None:
        """Return the plan that withdraws the turn's calls if a message is unread, and otherwise None.

        If the message is for a run above, this one stops too, since it cannot read it and the other may wait for it.
        """
        if run.preempted and await self._setup.subagents.is_unread_above(run.id):
            return StepPlan([*unread.withdraw_calls(run, call), unread.PREEMPTED])
        return StepPlan(unread.withdraw_calls(run, call)) if is_gated and (run.inbox or state.is_unanswered) else None

    def _intent(self, run: RunState, call: CallState, tool: Tool, allowed: Allowed, usd: float) -> e.CallIntent:
        key = call.intent.key if call.intent else allowed.key or self._key_prefix + call.call.id
        child = f"{run.id}{CHILD}{call.call.id}" if tool.subagent else None
        return e.CallIntent(
            call.call.id,
            tool.name,
            call.arguments,
            key,
            effect=tool.effect,
            usd=usd,
            child=child,
            repeats=allowed.repeats,
            wrapped=self._setup.wrapper.covers(tool),
            pinned=call.pinned,
        )

    async def _other_questions(self, state: State, run: RunState, asking: CallState) -> list[e.ApprovalRequested]:
        """Return the requests for the rest of the turn, so that a person sees it whole and the run waits once."""
        questions = []
        for call in run.calls:
            tool = self._setup.tools.get(call.call.name)
            if tool and call.call is not asking.call and isinstance(call.phase, Proposed):
                with contextlib.suppress(ValueError):
                    pinned = _with_pinned_defaults(state, call, tool)
                    if _is_loop(run, call, tool) or argument_hooks.are_due(self._setup, call):
                        continue
                    if isinstance(verdict := await self._check(state, pinned, tool), e.ApprovalRequested):
                        questions.append(verdict)
        return questions

    async def _check(self, state: State, call: CallState, tool: Tool) -> Allowed | Denied | e.ApprovalRequested:
        reason = self._setup.tools.refusal(tool, call.arguments, state.notes)
        return Denied(reason) if reason else await self._setup.gate.check(state, call, tool)

    def _delegate(self, state: State, call: CallState, tool: Tool, intent: e.CallIntent) -> StepPlan:
        async def delegate(_: Preview) -> Bodies:
            assert tool.subagent
            task = tool.subagent.task_text(json_arguments(call.arguments).get("task"))
            bodies = await self._setup.subagents.delegate(intent, tool.subagent, task, state)
            if not (bodies and isinstance(end := bodies[0], e.CallEnded)):
                return bodies
            parts, rulings = await self._executor.apply_result_hooks(call, end.parts)
            return [msgspec.structs.replace(end, parts=parts), *rulings, *bodies[1:]]

        return StepPlan([intent], key=intent.call, effect=delegate)


def _with_pinned_defaults(state: State, call: CallState, tool: Tool) -> CallState:
    """Validate the call, and return it with its defaults pinned. A repeat takes those of the interrupted call."""
    pinned = call.pinned
    if not pinned:
        for earlier in state.uncertain:
            may_match = earlier.pinned and earlier.late != "failed" and earlier.tool in tool.all_names
            if may_match and tool.compare_calls(earlier.arguments, call.arguments) == "identical":
                pinned = earlier.pinned
    pinned = tool.parameters.pin(call.arguments, pinned)
    return call if pinned == call.pinned else msgspec.structs.replace(call, pinned=pinned)


def _is_loop(run: RunState, call: CallState, tool: Tool) -> bool:
    """Return whether the call repeats a write too often. A read may be polled, and an approved call is meant."""
    if tool.effect == "read" or call.intent or call.consent:
        return False
    return repetition.is_loop(run.recent_calls, call.call.name, call.arguments)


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
    if call.consent and call.consent.decision.arguments:
        fingerprint = call.consent.decision.fingerprint
        return msgspec.structs.replace(again, arguments=call.arguments, pinned=call.pinned, fingerprint=fingerprint)
    return again


def _denial(call: CallState, decided: e.ApprovalResolved) -> e.CallEnded:
    why = "Denied by a person." if decided.by else "Denied."
    if call.paused or (call.intent and call.intent.effect == "idempotent"):
        return unfinished_call(call, f"it was cut off, and may not run again ({why} {decided.reason})")
    return ended(call, "denied", f"{why} It did not run. {decided.reason}".strip())
