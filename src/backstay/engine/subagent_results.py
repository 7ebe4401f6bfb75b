"""Turns how a subagent ended into the result of its parent's call."""

from backstay.core.messages import Outcome, Text
from backstay.journal import entries as e
from backstay.loop.draft import payer_of
from backstay.loop.state import RunState, State


def outer_limit(run: RunState) -> e.Halted | None:
    """Return the limit that stopped a subagent if it binds its parent too, otherwise None."""
    return run.halt if run.halt and run.halt.limit_of not in (None, payer_of(run).run) else None


def result_for_parent(started: e.CallIntent, state: State, run: RunState, ended: e.Ended) -> e.CallEnded:
    """Return the entry that ends the call behind which this subagent ran."""
    outcome: Outcome = "ok" if ended.status == "completed" else "failed"
    text = (
        ended.output or f"The agent did not finish ({ended.status}): {ended.message} It may have done part of the task."
    )
    if ended.status == "cancelled" and started.effect != "read":
        outcome = "interrupted"
    for each in run.interrupted:
        text += f"\n[Its call {each.tool}({each.arguments[:500]}) was interrupted, and may or may not have happened.]"
    inherited = {(each.run, each.call) for each in run.submitted.uncertain}
    uncertain = tuple(each for each in state.uncertain if (each.run, each.call) not in inherited)
    return e.CallEnded(
        started.call, started.tool, (Text(text),), outcome, None, run.interrupted, uncertain, bool(outer_limit(run))
    )
