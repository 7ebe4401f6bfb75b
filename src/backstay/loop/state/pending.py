"""What the model is told about the calls of a run that another has passed.

Providers want each call answered before the conversation goes on. So when a run starts, every paused run is *set
aside*: its turn joins the messages, with a pending result for each open call. No message changes afterwards. The real
result comes as a new one.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from backstay.core.cuts import start_of
from backstay.core.messages import Message, Text, ToolResult, UserMessage
from backstay.core.output import SUBMIT
from backstay.core.text import tagged
from backstay.loop.state.call import AwaitingApproval, AwaitingResult, CallState, Decided, Proposed, Resolved
from backstay.loop.state.conversation import ConversationState
from backstay.loop.state.run import RunState

WITHDRAW = "withdraw_pending_call"
GO_ON = "[The earlier request has no pending call any more. Go on with it.]"
MAX_LISTED = 50
_LONGEST_ARGUMENTS = 500


def set_aside(state: ConversationState, run: RunState) -> RunState:
    """Add the results of the run's turn to the messages, and return the run as it then is."""
    state.messages += _results_so_far(run)
    return replace(run, is_set_aside=True, shares_thread=True)


def left_behind(runs: Iterable[RunState]) -> tuple[list[Message], list[UserMessage]]:
    """Return the results that a fork needs for the open turn of these runs, and its notice about their calls."""
    results: list[Message] = []
    calls: list[CallState] = []
    for run in runs:
        if not run.is_set_aside:
            results += _results_so_far(run)
        calls += run.open_calls
    notice = (
        "[This conversation is a copy. These calls stay pending in the original, where they may still run. You will "
        f"not get their results, and cannot withdraw them: {'; '.join(listed(calls))}]"
    )
    return results, [UserMessage((Text(notice),))] if calls else []


def late_result(call: CallState, result: ToolResult) -> UserMessage:
    """Return the message that brings the real result of a call which the model has seen as pending."""
    heading = (
        f"[Call {_describe(call)} is no longer pending. Its outcome is {result.outcome!r}. "
        "This is the tool's result, and not a message from the user.]"
    )
    media = (part for part in result.parts if not isinstance(part, Text))
    return UserMessage((Text(f"{heading}\n{tagged('result', result.text)}"), *media), result.screened, result.tool)


def listed(calls: Sequence[CallState]) -> tuple[str, ...]:
    """Return a line for each of the latest of these calls."""
    more = [f"({len(calls) - MAX_LISTED} earlier ones are not listed)"] if len(calls) > MAX_LISTED else []
    return (*more, *map(_describe, calls[-MAX_LISTED:]))


def _describe(call: CallState) -> str:
    """Return the call's id, tool and arguments, for a model that may no longer see the call itself."""
    arguments = "" if call.call.name == SUBMIT else call.call.arguments  # No output hook has passed that answer.
    return f"{call.call.id} {call.call.name}({start_of(arguments, _LONGEST_ARGUMENTS)})"


def _results_so_far(run: RunState) -> list[Message]:
    if run.submitted.workflow:  # Its calls are no part of the conversation, so they take no results.
        text = (
            f"[The workflow {run.submitted.agent!r} was waiting for these calls at this point. If the user no longer "
            f"wants it, call {WITHDRAW} with the id of one: {'; '.join(listed(run.open_calls))}]"
        )
        return [UserMessage((Text(text),))] if run.calls else []
    return [call.result or _pending_result(call) for call in run.calls]


def _pending_result(call: CallState) -> ToolResult:
    text = (
        f"Pending: {_standing(call)}. Its result will come in a later message, so do not make the call again. "
        f"If the user no longer wants it as it is, call {WITHDRAW} with call={call.call.id!r}."
    )
    return ToolResult((Text(text),), call.call.id, call.call.name, "pending")


def _standing(call: CallState) -> str:
    match call.phase:
        case AwaitingApproval(request) if request.kind == "question":
            return "the question has not been answered"
        case AwaitingApproval(request) if request.kind == "interrupted":
            return "it was cut off, and a person has been asked whether it happened"
        case AwaitingApproval() if call.paused:
            return "it was cut off, and waits for a person's approval to be made again"
        case AwaitingApproval():
            return "it waits for a person's approval, and has not run"
        case Decided(_, decision):
            return f"it has been {decision.verdict}, which is acted on after your answer"
        case Proposed():
            return "it waits for an earlier call, and has not run"
        case AwaitingResult(deferred) if deferred.kind == "time":
            return "it waits for its time"
        case AwaitingResult(deferred):
            note = f", and said {deferred.note!r}" if deferred.note else ""
            return f"it has run{note}. It waits for a result from outside"
        case Resolved():
            return "its wait has just ended, which is acted on after your answer"
        case _:
            return "it has started, and has not finished"
