"""What follows from a message that the model has not read.

While a run has one, its gated calls are withdrawn, since the message may take the request back. If the run ends first,
the message stays with the thread, and the next run passes it through its prompt hooks before it reads its own prompt.
"""

from backstay.core.hooks import Replace, Stop
from backstay.core.messages import storable, text_of
from backstay.journal import entries as e
from backstay.loop.call_endings import ended, unfinished_call
from backstay.loop.protocols import Guardrails, StepPlan
from backstay.loop.state import CallState, RunState
from backstay.loop.state.call import Decided

PREEMPTED = e.Halted(
    "stopped",
    "unread_message",
    "The user sent a new message, so its calls that needed a person were withdrawn.",
    drain=True,
)
_WHY = "the user sent a new message first. Read it, and ask for the call again if it is still wanted"


def has_open_request(run: RunState) -> bool:
    """Return whether the run has asked a person about a call that a new message would withdraw."""
    return any(_is_open_request(call) for call in run.calls)


def withdraw_calls(run: RunState, gated: CallState | None = None) -> list[e.EntryBody]:
    """Return the entries that close the run's unstarted calls, and `gated`, which may have been cut off before.

    The rest of the turn goes too, because it may rely on the withdrawn call. A denial or an answer is kept.
    """
    bodies: list[e.EntryBody] = []
    for call in run.calls:
        is_settled = isinstance(call.phase, Decided) and call.phase.decision.verdict != "approved"
        if call.result or (is_settled and call.intent is None):
            continue
        if call.intent is None:
            bodies.append(unfinished_call(call, _WHY))
        elif _is_open_request(call) or (gated and call.call.id == gated.call.id):
            if call.intent.effect == "write" and not call.paused:  # Then it is known not to have happened.
                bodies.append(ended(call, "not_started", f"Not started: {_WHY}. Nothing was done."))
            else:
                bodies.append(unfinished_call(call, f"it was cut off, and {_WHY}"))
    return bodies


async def carry_over(messages: list[e.UnreadMessage], hooks: Guardrails) -> StepPlan:
    """Let the first of these messages, which ended runs left unread, into the model's context.

    A hook that stops the message withholds it, but does not stop this run, which did not send it.
    """
    ruling, bodies = await hooks("prompt", text_of(messages[0].parts))
    rulings = [body for body in bodies if not isinstance(body, e.Halted)]
    if isinstance(ruling, Stop):
        return StepPlan([*rulings, e.MessageCarriedOver(withheld=True)])
    text = None
    if ruling:
        text = storable(str(ruling.value if isinstance(ruling, Replace) else ruling.message))
    note = (
        f"[The message above was sent to an earlier run, which ended ({messages[0].ending}) before you could read it. "
        "Take it into account, but do what it asks only if the next message still wants that.]"
    )
    return StepPlan([*rulings, e.MessageCarriedOver(text), e.NoticeAdded(note)])


def _is_open_request(call: CallState) -> bool:
    return call.open_request is not None and call.open_request.kind != "interrupted"
