"""The state of a whole thread, and the fold of one entry into it."""

from collections.abc import Callable
from typing import Any, assert_never, get_args

import msgspec
from msgspec.structs import replace

from backstay.core.messages import ToolResult
from backstay.journal import entries as e
from backstay.journal.ledger import Charge
from backstay.loop.state.call_fold import fold_call_entry
from backstay.loop.state.conversation import NOT_COUNTED, ConversationState
from backstay.loop.state.run import RunState
from backstay.loop.state.run_fold import fold_run_entry, new_run
from backstay.loop.state.turn_fold import fold_turn_entry


class State(ConversationState):
    """A thread as of the entry at position `head`."""

    thread: str
    key: int
    head: int = 0
    # The unfinished runs, in order. Only the first is driven.
    runs: dict[str, RunState] = msgspec.field(default_factory=dict)
    # The last run to have been first, which may have ended.
    latest: RunState | None = None
    job: e.JobQueued | None = None

    def copy(self) -> "State":
        """Return a state into which entries can be folded without changing this one."""
        return replace(self, messages=[*self.messages], runs={**self.runs})

    def run(self, run: str) -> RunState | None:
        """Return the run with this id if it is unfinished or the latest, and otherwise None."""
        return self.runs.get(run) or (self.latest if self.latest and self.latest.id == run else None)

    def has_unread(self, run: str) -> bool:
        """Return whether a message that was sent to this run, which may have ended, has not reached the model."""
        return bool(run in self.runs and self.runs[run].inbox) or any(each.run == run for each in self.unread)

    def apply(self, entry: e.Entry) -> tuple[RunState | None, Charge | None]:
        """Fold one entry. Return its run as it now is, and what the entry costs."""
        self.head = entry.position
        body = entry.body
        run: RunState | None
        if type(body) is e.Submitted:
            run = new_run(entry, body)
        elif run := self.runs.get(entry.run) or self.run(entry.run):
            run = replace(run)  # Copies of this state share the old value.
        fold = _FOLDS.get(type(body))
        charge = fold(self, run, entry, body) if fold else None
        if run is None:
            return None, None

        is_first = next(iter(self.runs), run.id) == run.id
        if charge:
            run.spent = run.spent.plus(charge.amount)
        if run.ended:
            self.runs.pop(run.id, None)
        else:
            self.runs[run.id] = run
        if is_first or (self.latest and self.latest.id == run.id):
            self.latest = run
        return run, charge


def _fold_thread_entry(state: State, run: RunState | None, entry: e.Entry, body: e.ThreadEntry) -> None:
    match body:
        case e.Imported():
            _import(state, body)
        case e.Rewound():
            _rewind(state, body)
        case e.NoticeAdded():
            state.news += (body.text,)
        case e.CompactionWanted():
            state.shaper_request = body
        case e.Compacted():
            _start_from(state, body)
            state.shaper_request = None
            if run:
                run.setbacks_before_reshaping = len(run.setbacks)
        case e.CompactionFailed():
            state.shaper_request = None
            if run:
                run.setbacks += (body,)
        case e.JobQueued():
            state.job = body
        case e.JobDone():
            state.job = None
        case e.Forked():
            pass  # A reader replaces it with the `Imported` entry that it stands for. See `draft.inherited`.
        case e.GrantRevoked():
            pass  # Grants are read from the index of approvals.
        case _:
            assert_never(body)


def _import(state: State, imported: e.Imported) -> None:
    state.messages += imported.messages
    numbers = (int(message.call[1:]) for message in imported.messages if isinstance(message, ToolResult))
    state.calls_made = max(numbers, default=0)
    state.uncertain = imported.uncertain
    _restore(state, imported)


def _rewind(state: State, rewound: e.Rewound) -> None:
    if rewound.messages is None or state.whole:
        del state.messages[rewound.keep :]
    else:
        state.messages = list(rewound.messages)
        state.offset = rewound.keep - len(rewound.messages)
    state.latest = None
    state.news = ()
    _restore(state, rewound)


def _restore(state: State, snapshot: e.Imported | e.Rewound) -> None:
    state.notes = snapshot.notes or {}
    state.changed = snapshot.changed
    state.unread = snapshot.unread
    state.screened_by = None
    _start_from(state, snapshot.compacted)


def _start_from(state: State, compacted: e.Compacted | None) -> None:
    """Make this compaction the start of the prompt, and drop the messages before it."""
    state.compacted = compacted
    state.counted = NOT_COUNTED
    state.offer = 0  # The next attempt records it again, so that a prompt can be rebuilt from here.
    if compacted and not state.whole:
        del state.messages[: compacted.start - state.offset]
        state.offset = compacted.start


_FOLDS: dict[type[e.EntryBody], Callable[[State, RunState | None, e.Entry, Any], Charge | None]] = {
    **dict.fromkeys(get_args(e.ThreadEntry), _fold_thread_entry),
    **dict.fromkeys(get_args(e.RunEntry), fold_run_entry),
    **dict.fromkeys(get_args(e.TurnEntry), fold_turn_entry),
    **dict.fromkeys(get_args(e.CallEntry), fold_call_entry),
}
