"""A thread's state, which is folded from its entries one at a time. Nothing here does I/O or reads a clock.

The values, from the smallest up:

    call.py           `CallState`: one tool call, and the phase that it is in
    run.py            `RunState`: one run, with the calls of its current turn
    conversation.py   `ConversationState`: the messages, and what else passes from one run to the next
    pending.py        What the model is told when one run passes another that is paused
    thread.py         `State`: a conversation with its runs. `State.apply` folds one entry.

`journal/entries.py` sorts the entry types into four groups. Each group is folded by one exhaustive `match`, in
`call_fold.py`, `turn_fold.py`, `run_fold.py` and `thread.py`. So the type checker points at an entry type that was
added to a group and is not handled. An entry of a feature's own changes nothing here: the feature reads it itself.
"""

from backstay.loop.state.call import CallState
from backstay.loop.state.run import RunState
from backstay.loop.state.thread import State

__all__ = ["CallState", "RunState", "State"]
