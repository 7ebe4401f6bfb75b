"""The results that the loop itself gives to calls."""

from backstay.core.messages import Outcome, Text
from backstay.journal import entries as e
from backstay.loop.state import CallState


def ended(call: CallState, outcome: Outcome, text: str) -> e.CallEnded:
    """Return the entry that ends the call with this outcome, and this text for the model."""
    arguments = call.arguments if outcome == "denied" else None
    return e.CallEnded(call.call.id, call.call.name, (Text(text),), outcome, arguments=arguments)


def unfinished_call(call: CallState, why: str) -> e.CallEnded:
    """Return the entry that ends a call which will not run to its end. The outcome depends on how far it got."""
    if call.intent is None:
        return ended(call, "not_started", f"Not started: {why}. Nothing was done.")
    if call.intent.effect == "read":
        return ended(call, "failed", f"Failed: {why}.")
    advice = "It may or may not have happened. Check before you rely on it, and do not simply repeat it."
    return ended(call, "interrupted", f"Interrupted: {why}. {advice}")
