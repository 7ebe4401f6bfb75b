"""The results that the loop itself gives to calls."""

import json

from backstay.core.messages import Content, Outcome, Text
from backstay.core.results import content_of
from backstay.journal import entries as e
from backstay.loop.state import CallState, RunState
from backstay.loop.state.call import Resolved

UNCHECKED = "[The result was withheld: it could not be checked.]"
NO_RESULT = "its result did not come in time"
# How the result of a call ends if all that is known of it is that it happened.
CONFIRMED = "but it is confirmed that it took effect."


def ended(call: CallState, outcome: Outcome, text: str) -> e.CallEnded:
    """Return the entry that ends the call with this outcome, and this text for the model."""
    arguments = call.arguments if outcome == "denied" else None
    return e.CallEnded(call.call.id, call.call.name, (Text(text),), outcome, arguments=arguments)


def unchecked_result(resolved: e.CallResolved, *, is_screened: bool) -> tuple[Outcome, tuple[Content, ...]]:
    """Return a result from outside where no hook can be run. If the run has result hooks, only its outcome is given."""
    outcome: Outcome = "ok" if resolved.error is None else "failed"
    if is_screened:
        return outcome, content_of(UNCHECKED)
    return outcome, content_of(json.loads(resolved.result) if resolved.error is None else resolved.error)


def timed_out(call: CallState) -> e.CallEnded:
    """Return the entry that ends a deferred call whose deadline has passed."""
    return unfinished_call(call, NO_RESULT)


def halted_call(run: RunState, call: CallState, halt: e.Halted) -> e.CallEnded:
    """Return the entry that ends a call because its run must end."""
    if isinstance(call.phase, Resolved) and call.phase.resolution:  # Its outcome is known.
        is_screened = call.phase.deferred.screened or "result" in run.screened
        outcome, parts = unchecked_result(call.phase.resolution, is_screened=is_screened)
        return e.CallEnded(call.call.id, call.call.name, parts, outcome)
    if halt.reason == "withdrawn":
        return unfinished_call(call, "it was withdrawn")
    return unfinished_call(call, "the run failed" if halt.status == "failed" else f"the run was {halt.status}")


def unfinished_call(call: CallState, why: str) -> e.CallEnded:
    """Return the entry that ends a call which will not run to its end. The outcome depends on how far it got."""
    if call.intent is None:
        return ended(call, "not_started", f"Not started: {why}. Nothing was done.")
    if call.intent.effect == "read":
        return ended(call, "failed", f"Failed: {why}.")
    advice = "It may or may not have happened. Check before you rely on it, and do not simply repeat it."
    return ended(call, "interrupted", f"Interrupted: {why}. {advice}")
