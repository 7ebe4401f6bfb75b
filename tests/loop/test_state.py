"""The fold, on entries that are written by hand."""

from typing import get_args

import msgspec
import pytest

from backstay.context import setbacks
from backstay.core.errors import ContextOverflow
from backstay.core.messages import AssistantMessage, Call, Text
from backstay.journal import entries as e
from backstay.loop.state import State
from backstay.loop.state import call as phases

READY = [e.Submitted("agent"), e.MessageReceived((Text("Go"),)), e.Started(), e.MessageRead()]
REQUEST = e.ModelRequested("m")
TURN = [*READY, REQUEST, e.ModelReplied(AssistantMessage((Call("pay", "{}", "a"), Call("pay", "{}", "b"))))]
ASKED = e.ApprovalRequested("approval", "a", "call", "pay", "write", "{}", deadline=500)
APPROVED = e.ApprovalResolved("approval", "a", "approved")
INTENT = e.CallIntent("a", "pay", "{}", "key", child="child")
ENDED = e.CallEnded("a", "pay", ())
PHASES = [
    ([], phases.Proposed),
    ([ASKED], phases.AwaitingApproval),
    ([ASKED, APPROVED], phases.Decided),
    ([ASKED, APPROVED, INTENT], phases.InProgress),
    ([INTENT, e.CallSuspended("a", 600)], phases.AwaitingSubagent),
    ([INTENT, e.CallSuspended("a"), e.CallWoken("a")], phases.Woken),
    ([INTENT, e.CallWoken("a"), e.CallSuspended("a")], phases.Woken),
    ([INTENT, e.CallDeferred("a", "pay", "key")], phases.AwaitingResult),
    ([INTENT, e.CallDeferred("a", "pay", "key"), e.CallResolved("a", "1")], phases.Resolved),
    ([INTENT, e.CallDeferred("a", "pay", "key"), e.CallWoken("a")], phases.Resolved),
    ([INTENT, ENDED], phases.Finished),
    ([ASKED, ENDED], phases.Finished),
]
TOO_LONG = [REQUEST, e.ModelRequestFailed(ContextOverflow.reason, "Too long.")]


def folded(bodies):
    state = State("thread", 1)
    for position, body in enumerate(bodies, 1):
        state.apply(e.Entry(position, 100, "run", body))
    return state


@pytest.mark.parametrize(("bodies", "phase"), PHASES)
def test_a_calls_entries_set_its_phase_which_a_checkpoint_keeps(bodies, phase):
    state = folded([*TURN, *bodies])
    assert [type(call.phase) for call in state.runs["run"].calls] == [phase, phases.Proposed]
    assert msgspec.json.decode(msgspec.json.encode(state), type=State) == state


def test_every_phase_is_among_the_examples():
    assert {phase for _, phase in PHASES} == set(get_args(phases.Phase))


@pytest.mark.parametrize(
    ("bodies", "due"), [([ASKED], 500), ([ASKED, APPROVED], None), ([INTENT, e.CallSuspended("a", 600)], 600)]
)
def test_a_run_is_due_at_the_deadline_of_an_open_wait(bodies, due):
    assert folded([*TURN, *bodies]).runs["run"].due == due


def test_every_entry_type_of_the_journal_is_in_exactly_one_group():
    defined = [kind for kind in e.EntryBody.__subclasses__() if kind.__module__ == e.__name__]
    grouped = [kind for group in (e.ThreadEntry, e.RunEntry, e.TurnEntry, e.CallEntry) for kind in get_args(group)]
    assert sorted(grouped, key=str) == sorted(defined, key=str)


@pytest.mark.parametrize(
    ("bodies", "counters"),
    [
        (TOO_LONG, ("Too long.", 1, 0)),
        ([*TOO_LONG, e.CompactionFailed("No.")], ("Too long.", 1, 1)),
        ([*TOO_LONG, e.Compacted(0)], ("", 1, 0)),
        ([*TOO_LONG, e.Compacted(0), *TOO_LONG], ("Too long.", 2, 0)),
        ([*TOO_LONG, e.CompactionFailed("No."), e.ModelRequestFailed("model_error", "", fallback=True)], ("", 0, 1)),
        ([*TOO_LONG, e.CompactionFailed("No."), e.Resumed()], ("", 0, 0)),
        ([*TOO_LONG, REQUEST, e.ModelReplied(AssistantMessage((Text("Done"),)))], ("", 0, 0)),
    ],
)
def test_compaction_reads_its_counters_from_what_went_wrong_since_the_last_reply(bodies, counters):
    state = folded([*READY, *bodies])
    for each in (state, msgspec.json.decode(msgspec.json.encode(state), type=State)):
        run = each.runs["run"]
        assert (
            setbacks.overflow(run),
            setbacks.count_overflows(run),
            setbacks.count_failed_compactions(run),
        ) == counters
