"""The state of a whole thread, and the fold of one entry into it."""

import math
from collections.abc import Callable
from typing import Any, assert_never, get_args

import msgspec
from msgspec.structs import replace

from backstay.core.messages import Message, ToolResult
from backstay.journal import entries as e
from backstay.journal.ledger import Charge
from backstay.loop.state.call_fold import fold_call_entry
from backstay.loop.state.conversation import NOT_COUNTED, ConversationState
from backstay.loop.state.pending import left_behind, set_aside
from backstay.loop.state.run import RunState
from backstay.loop.state.run_fold import fold_run_entry, new_run
from backstay.loop.state.turn_fold import fold_turn_entry


class State(ConversationState):
    """A thread as of the entry at position `head`."""

    thread: str
    key: int
    head: int = 0
    # The unfinished runs, in order. One is driven at a time: see `next_run`.
    runs: dict[str, RunState] = msgspec.field(default_factory=dict)
    # Those of them that another run may pass. They have one caller.
    paused: tuple[str, ...] = ()
    # The last run to have had its turn, which may have ended.
    latest: RunState | None = None
    job: e.JobQueued | None = None

    def copy(self) -> "State":
        """Return a state into which entries can be folded without changing this one."""
        return replace(self, messages=[*self.messages], runs={**self.runs})

    def run(self, run: str) -> RunState | None:
        """Return the run with this id if it is unfinished or the latest, and otherwise None."""
        return self.runs.get(run) or (self.latest if self.latest and self.latest.id == run else None)

    def next_run(self) -> RunState | None:
        """Return the run whose turn it is, or None if all have ended.

        Runs go in order, and one that has begun goes on until it ends or pauses. While any is paused, the queue stands
        still. Then the runs that overtake go first, so that no decision is acted on before what was said about it.
        """
        if self.latest and self.latest.is_active:
            return self.latest
        if not self.paused:
            return next(iter(self.runs.values()), None)
        paused = [run for run in self.runs.values() if run.is_paused]
        return (
            next((run for run in self.runs.values() if run.halt), None)
            or self.overtaker_of(paused[0])
            or next((run for run in paused if run.status == "queued"), None)
            or min(paused, key=lambda run: run.due or math.inf)
        )

    def overtaker_of(self, run: RunState) -> RunState | None:
        """Return the first run that has not started, and that goes before this one whenever this one is paused."""
        for each in self.runs.values():
            is_due = each.submitted.overtakes and not (each.has_started or each.halt)
            if is_due and each.submitted.caller.is_same(run.submitted.caller):
                return each
        return None

    def for_fork(self, fork: e.Forked) -> list[Message]:
        """Return the messages with which a fork begins. It has none of the runs, so it needs a result for each call."""
        results, notice = left_behind(self.runs.values())
        return [*self.messages, *results, *self.unsent(), *(() if fork.replay else notice)]

    def has_unread(self, run: str) -> bool:
        """Return whether a message that was sent to this run, which may have ended, has not reached the model."""
        if run in self.runs and (self.runs[run].inbox or self.is_unanswered):
            return True
        return any(each.run == run for each in self.unread)

    def apply(self, entry: e.Entry) -> tuple[RunState | None, Charge | None]:
        """Fold one entry. Return its run as it now is, and what the entry costs."""
        self.head = entry.position
        body = entry.body
        run: RunState | None
        if type(body) is e.Submitted:
            run = new_run(entry, body)
        elif run := self.runs.get(entry.run) or self.run(entry.run):
            run = replace(run)  # Copies of this state share the old value.
        is_latest = run is not None and self._has_turn(run, body)
        if run and self.paused:
            self._fold_passing(run, body)
        fold = _FOLDS.get(type(body))
        charge = fold(self, run, entry, body) if fold else None
        if run is None:
            return None, None

        if charge:
            run.spent = run.spent.plus(charge.amount)
        if run.ended:
            self.runs.pop(run.id, None)
            self.is_unanswered &= bool(self.runs)
        else:
            self.runs[run.id] = run
        if run.is_paused != (run.id in self.paused):
            self.paused = tuple(each.id for each in self.runs.values() if each.is_paused)
        if is_latest:
            self.latest = run
        return run, charge

    def _has_turn(self, run: RunState, body: e.EntryBody) -> bool:
        """Return whether this entry, which is yet to be folded, leaves its run as the latest."""
        if (self.latest and self.latest.id == run.id) or type(body) is e.Started:
            return True
        if self.paused and type(body) is not e.Ended:  # A decision or a result may come for any of them.
            return False
        return (self.next_run() or run).id == run.id

    def _fold_passing(self, run: RunState, body: e.EntryBody) -> None:
        """Fold what the start or the end of one run means for others that are paused."""
        if isinstance(body, e.Started):
            for other in self.paused:
                if other != run.id:
                    run.shares_thread = True
                    if not self.runs[other].is_set_aside:
                        self.runs[other] = set_aside(self, self.runs[other])
        elif isinstance(body, e.Ended) and body.status in ("failed", "stopped"):
            self.is_unanswered |= run.submitted.overtakes and not (run.has_reply or run.refused)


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
    state.news = state.late_results = ()
    _restore(state, rewound)


def _restore(state: State, snapshot: e.Imported | e.Rewound) -> None:
    state.notes = snapshot.notes or {}
    state.changed = snapshot.changed
    state.unread = snapshot.unread
    state.screened_by = None
    state.handover = snapshot.handover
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
