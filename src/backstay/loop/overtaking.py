"""What a run may do about the paused runs that share its thread: withdraw their calls, and not repeat them."""

from collections.abc import Iterator

from backstay.core.endpoint import ToolSpec
from backstay.core.signature import json_arguments
from backstay.core.tool import Tool
from backstay.journal import entries as e
from backstay.journal import threads
from backstay.journal.store import Connection
from backstay.loop.call_endings import ended, unfinished_call
from backstay.loop.draft import load
from backstay.loop.feed import Preview
from backstay.loop.protocols import Bodies, OtherRuns, StepPlan
from backstay.loop.state import CallState, RunState, State
from backstay.loop.state.pending import WITHDRAW

WITHDRAW_TOOL = ToolSpec(
    WITHDRAW,
    "Take back an earlier call whose result says that it is pending, because the user no longer wants it or wants it "
    "changed. This ends the earlier request, with all its pending calls. Of no use for any other call.",
    {
        "type": "object",
        "properties": {"call": {"type": "string", "description": "The id that the pending result gives."}},
        "required": ["call"],
        "additionalProperties": False,
    },
)


def with_withdrawal(run: RunState, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
    """Return the tools to offer, with the one that withdraws a call if the run may come to need it.

    Tools are the start of a provider's cached prefix, so a run that may overtake has it before anything is pending.
    """
    is_wanted = run.shares_thread or (run.submitted.overtakes and tools)
    return (*tools, WITHDRAW_TOOL) if is_wanted and all(each.name != WITHDRAW for each in tools) else tools


def plan_withdrawal(run: RunState, call: CallState, others: OtherRuns) -> StepPlan:
    """Plan a call of the withdrawing tool. It needs no permission, as a caller may always cancel their own run."""
    try:
        target = json_arguments(call.arguments)["call"]
    except (ValueError, LookupError, TypeError):
        target = None
    if not isinstance(target, str):
        return StepPlan([unfinished_call(call, "give call=, with the id from the pending result")])

    async def withdraw(_: Preview) -> Bodies:
        if await others.withdraw(target):
            return [ended(call, "ok", "Withdrawn. The next message says how far it had got.")]
        if call.intent:  # The start that was cut off may have done it.
            return [ended(call, "ok", "It is not pending any more. Another message gives its outcome.")]
        return [ended(call, "failed", f"No call {target!r:.80} is pending here, so nothing was withdrawn.")]

    # As a read, it is simply made again after a crash, and is no action to undo.
    intent = e.CallIntent(call.call.id, WITHDRAW, call.arguments, f"{run.id}:{call.call.id}", effect="read")
    return StepPlan([intent], key=intent.call, effect=withdraw)


def pending_like(db: Connection, root_thread: str, known: State, call: CallState, tool: Tool) -> str | None:
    """Return a paused run of the thread that has a call like this one pending, perhaps in a subagent, or None."""
    root = known if known.thread == root_thread else _state_of(db, root_thread)
    if root is None:
        return None
    for run in root.paused:
        for other in _open_calls(db, root.runs[run]):
            if other.call.name in tool.all_names and tool.compare_calls(other.arguments, call.arguments) != "different":
                return run
    return None


def _open_calls(db: Connection, run: RunState) -> Iterator[CallState]:
    for call in run.open_calls:
        yield call
        child = call.intent.child if call.intent else None
        if child and (state := _state_of(db, child)) and child in state.runs:
            yield from _open_calls(db, state.runs[child])


def _state_of(db: Connection, thread: str) -> State | None:
    record = threads.find(db, thread)
    return load(db, record) if record else None
