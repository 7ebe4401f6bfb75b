"""Plans a handoff. It does nothing in the world, so it needs no intent, and is whole in one commit."""

from backstay.journal import entries as e
from backstay.loop.call_endings import ended, unfinished_call
from backstay.loop.protocols import StepPlan
from backstay.loop.state import CallState, RunState


def plan_handoff(run: RunState, call: CallState, target: str, *, by: str) -> StepPlan:
    """Return the plan that ends the turn, and gives the run to the target. The call must have been allowed.

    Ordinary calls have finished by now. What may be left of the turn is another handoff, or an answer.
    """
    left = (each for each in run.calls if not each.result and each.call.id != call.call.id)
    closed = [unfinished_call(each, f"the conversation was handed to {target} first") for each in left]
    result = ended(call, "ok", f"Transferred. You are now the {target} agent: go on with the user's request.")
    return StepPlan([*closed, result, e.HandoffMade(target, by)])
