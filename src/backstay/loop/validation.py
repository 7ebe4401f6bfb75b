"""Checks whether what the model said is a whole, valid answer, and what to tell it if it is not."""

from backstay.core.hooks import Replace, Retry, Stop
from backstay.core.messages import storable
from backstay.core.output import MISMATCH, SUBMIT
from backstay.core.redact import redact
from backstay.journal import entries as e
from backstay.loop.call_endings import ended
from backstay.loop.protocols import Bodies, RunSetup, StepPlan
from backstay.loop.state import CallState, RunState
from backstay.loop.state.turn_fold import CUT_OFF
from backstay.models.wire import NO_ANSWER

MAX_REMINDERS = 3
INVENTED_RESULT = "The model wrote a result that no tool gave."


class AnswerValidator:
    """Plans what follows from a reply or a call that may be the run's answer."""

    def __init__(self, setup: RunSetup) -> None:
        self._setup = setup
        self._output = setup.agent.output_format

    async def plan_reply(self, run: RunState, *, submits: bool) -> StepPlan:
        """Accept the last reply, remind the model, or halt. `submits` says that it should answer with a call."""
        assert run.reply
        reply, text = run.reply, run.reply.message.text
        if reply.stop == "length" and run.clamp:
            message = "The budget left too little room for a whole reply. To go on, resume with a larger one."
            return StepPlan([e.Reminded(CUT_OFF), e.Halted("stopped", run.clamp, message)])
        if reply.stop == "length":
            message = "The reply was cut off by the model's output limit. Raise max_output_tokens, or ask for less."
            if reply.message.calls:
                return StepPlan(_remind(run, "", "truncated", message))
            return StepPlan([e.Reminded(CUT_OFF), e.Halted("failed", "truncated", message)])
        if reply.stop == "refusal":
            message = f"The model refused: {(reply.detail or text or 'it gave no reason')[:2000]}"
            return StepPlan([e.Reminded("Try the task again."), e.Halted("failed", "refusal", message)])
        if reply.detail == INVENTED_RESULT:  # To ask for the call again could repeat an action.
            return StepPlan(_remind(run, "Give your answer in plain words.", "malformed_call", INVENTED_RESULT))
        if reply.stop == "malformed":
            message = f"The tool call could not be read: {reply.detail[:2000]}"
            return StepPlan(_remind(run, f"{message}\nMake the call again, correctly.", "malformed_call", message))
        if text.strip() in ("", NO_ANSWER):  # A model may copy what stands for its earlier empty reply.
            advice = "Your reply was empty. Go on with the task, or give your answer."
            return StepPlan(
                _remind(run, advice, "empty_answer", "The model's answer was empty. Resume the run to ask again.")
            )
        problem, bodies = await self._accept(run, text)
        if problem is None:
            return StepPlan(bodies)
        advice = f"{problem}\nCall {SUBMIT} with your answer." if submits else f"{problem}\nAnswer again."
        return StepPlan([*bodies, *_remind(run, advice, "invalid_output", problem)])

    async def plan_submission(self, run: RunState, call: CallState) -> StepPlan:
        """Plan an answer that came as a call. It counts only if the other calls of its turn succeeded."""
        others = [each.result for each in run.calls if each.result and each.call.name != SUBMIT]
        if run.answer:
            return StepPlan([ended(call, "not_started", "Ignored: an earlier answer was accepted.")])
        if run.is_set_aside or any(each.outcome != "ok" for each in others):
            return StepPlan(
                [ended(call, "not_started", "Not accepted: read the other calls' results, then answer again.")]
            )
        problem, bodies = await self._accept(run, call.arguments)
        if problem is not None:
            return StepPlan([*bodies, ended(call, "failed", problem), *_remind(run, "", "invalid_output", problem)])
        if any(isinstance(body, e.Answered) for body in bodies):
            return StepPlan([*bodies, ended(call, "ok", "Accepted.")])
        return StepPlan([*bodies, ended(call, "denied", "Not accepted.")])

    async def _accept(self, run: RunState, text: str) -> tuple[str | None, Bodies]:
        """Return what is wrong with this answer, or None, and the entries that follow from it."""
        try:
            output = self._output.accept(text) if self._output else None
        except ValueError as error:
            return storable(f"{MISMATCH}: {error}"), ()
        if not self._setup.hooks.covers("output"):
            return None, [e.Answered(output)]
        ruling, bodies = await self._setup.hooks(
            "output", self._output.shape.parse(output or "") if self._output else text
        )
        match ruling:
            case Stop():
                return None, bodies
            case Retry(message):
                return storable(message), bodies
            case Replace(value):
                try:
                    output = self._output.dump(value) if self._output else storable(str(value))
                except ValueError as error:
                    message = redact(f"A hook replaced the answer with an invalid one: {error}")
                    return None, [*bodies, e.Halted("failed", "hook_error", message)]
        return None, [*bodies, e.Answered(output)]


def _remind(run: RunState, text: str, reason: str, message: str) -> Bodies:
    """Return the entries that send `text` to the model, and that fail the run if it has had too many reminders."""
    if run.reminders >= MAX_REMINDERS:
        return [e.Reminded(text), e.Halted("failed", reason, message)]
    return [e.Reminded(text)]
