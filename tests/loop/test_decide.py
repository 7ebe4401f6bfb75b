"""`decide` on states that are folded from entries written by hand."""

import pytest

from backstay.core.messages import AssistantMessage, Call, Text
from backstay.journal import entries as e
from backstay.loop import decide as d
from backstay.loop.state import State

QUEUED = [e.Submitted("agent"), e.MessageReceived((Text("Go"),))]
READY = [*QUEUED, e.Started(), e.MessageRead()]
ASKING = [*READY, e.ModelRequested("m")]
SAID = [*ASKING, e.ModelReplied(AssistantMessage((Text("Done"),)))]
CANCEL = e.Halted("cancelled", "cancelled", "")


def step(bodies, in_flight=(), *, now=100, phase="open", seconds=None):
    state = State("thread", 1)
    for position, body in enumerate(bodies, 1):
        state.apply(e.Entry(position, 100, "run", body))
    return d.decide(state.runs["run"], d.RunFacts(frozenset(["read"]), seconds, False), in_flight, now, phase)


def turn(*tools):
    """The calls have the ids "a", "b" and so on."""
    return [
        *ASKING,
        e.ModelReplied(AssistantMessage(tuple(Call(name, "{}", id) for name, id in zip(tools, "abc", strict=False)))),
    ]


def started(call, effect):
    return e.CallIntent(call, effect, "{}", "key", effect)


def finished(call):
    return e.CallEnded(call, "tool", ())


def starts(step):
    return step.call.call.id if isinstance(step, d.StartCall) else step


@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        (QUEUED, d.BeginRun()),
        (READY[:-1], d.ReadMessage()),
        (READY, d.CallModel()),
        (SAID, d.ValidateReply()),
        ([*SAID, e.Answered()], d.ReleaseThread(e.Ended("completed", output="Done"))),
        ([*SAID, e.Answered(), e.MessageReceived((Text("Wait"),))], d.ReadMessage()),
        ([*SAID, e.Reminded("Again")], d.CallModel()),
        ([*ASKING, e.ModelRequestFailed("model_error", "", retry_at=101)], d.Idle(101)),
        ([*ASKING, e.ModelRequestFailed("model_error", "", retry_at=100)], d.CallModel()),
        ([*turn("write"), started("a", "write"), finished("a")], d.CallModel()),
        ([*READY, CANCEL], d.ReleaseThread(e.Ended("cancelled", "cancelled"))),
    ],
)
def test_a_run_takes_its_steps_in_order(bodies, expected):
    assert step(bodies) == expected


def test_an_attempt_that_nobody_is_making_was_lost():
    assert step(ASKING, [d.MODEL]) == d.Idle()
    assert step(ASKING).body.reason == "lost"


@pytest.mark.parametrize(
    ("tools", "expected"),
    [(("read", "read"), "b"), (("read", "write"), d.Idle()), (("write", "read"), d.Idle())],
)
def test_only_a_read_starts_beside_a_read(tools, expected):
    assert starts(step([*turn(*tools), started("a", tools[0])], ["a"])) == expected


def test_an_answer_is_looked_at_after_the_other_calls_of_its_turn():
    assert starts(step(turn("submit_answer", "write"))) == "b"


def test_a_message_is_not_read_between_a_call_and_its_result():
    assert starts(step([*turn("write"), e.MessageReceived((Text("Wait"),))])) == "a"


def test_a_halt_stops_what_is_in_flight_and_then_closes_every_call():
    bodies = [*turn("write", "write"), started("a", "write"), CANCEL]
    assert step(bodies, ["a"]) == d.Idle(abort=frozenset("a"))
    for outcome in ("interrupted", "not_started"):
        bodies.append(step(bodies).body)
        assert bodies[-1].outcome == outcome
    assert step(bodies).body.status == "cancelled"


def test_closing_starts_nothing_and_stops_tools_only_after_the_grace():
    bodies = [*turn("write", "write"), started("a", "write")]
    assert step(bodies, ["a"], phase="closing").abort == {d.MODEL}
    assert step(bodies, ["a"], phase="closed").abort == {d.MODEL, "a"}
    assert step([*bodies, finished("a")], phase="closing") == d.ReleaseThread(e.Released())
    assert step(QUEUED, phase="closing") == d.ReleaseThread(None)


def test_five_crashes_without_progress_fail_the_run():
    crash = [e.Crashed(), e.Started()]
    assert step(READY + crash * 4) == d.CallModel()
    assert step(READY + crash * 5).body.reason == "crash_loop"
    assert step([*READY, *crash * 4, *SAID[-2:], *crash]) == d.ValidateReply()


def test_time_is_checked_before_work_and_bounds_each_wait():
    assert step(ASKING, [d.MODEL], now=105, seconds=10) == d.Idle(110)
    assert step(READY, now=110, seconds=10).body.reason == "seconds"
    assert step(SAID, now=110, seconds=10) == d.ValidateReply()
