"""How a workflow's calls differ from a model's.

They form no turns and join no conversation. `run.calls` holds only those that are open, so a step costs the same
however many came before it.

A run that stops or fails closes its open calls, as any run does. For the function that would be a failure which it
never caused. So those results are marked `resumable`. The function is not given them, and a resume opens the calls.
"""

from msgspec.structs import replace

from backstay.journal import entries as e
from backstay.loop.state.call import IN_PROGRESS, CallState, Finished, Resolved, Wait
from backstay.loop.state.run import RunState


def is_deciding(run: RunState) -> bool:
    """Return whether the run's function has its input, and has neither returned nor been halted."""
    return run.status == "running" and bool(run.read_numbers) and not (run.halt or run.answer)


def put_workflow_call(run: RunState, old: CallState, new: CallState) -> None:
    """Replace one open call. If it has finished it leaves them, for `last_turn` if a resume is to open it again."""
    if isinstance(new.phase, Finished):
        run.calls = tuple([each for each in run.calls if each is not old])
        if new.phase.resumable:
            run.last_turn += (new,)
    else:
        run.calls = tuple([new if each is old else each for each in run.calls])
    if run.status == "waiting" and not isinstance(new.phase, Wait):  # It need not wait for the other calls.
        run.status = "queued"


def marked_resumable(run: RunState, body: e.EntryBody) -> e.EntryBody:
    """Return the entry, marked `resumable` if it ends a call that only the run's halt kept from its result."""
    return replace(body, resumable=True) if isinstance(body, e.CallEnded) and _had_no_effect(run, body) else body


def _had_no_effect(run: RunState, end: e.CallEnded) -> bool:
    call = run.call(end.call)
    if call and isinstance(call.phase, Resolved) and call.phase.resolution:
        return False
    is_read = call and call.intent and call.intent.effect == "read" and not call.intent.child
    return end.outcome == "not_started" or bool(is_read and end.outcome == "failed")


def reopen_workflow_calls(run: RunState) -> None:
    """Open the calls that are resumable. A subagent goes on, and any other call is admitted anew."""
    run.calls = tuple(
        replace(each, phase=IN_PROGRESS)
        if each.intent and each.intent.child
        else CallState(each.call, each.call.arguments, first_started_at=each.first_started_at)
        for each in run.last_turn
    )
    run.last_turn = ()
