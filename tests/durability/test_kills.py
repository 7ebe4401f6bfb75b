"""Runs whose process really dies, or freezes, at a chosen place."""

import os
import signal

import pytest

from backstay import Agent, Budget, Runtime, Use, WaitTimeout, ask_user, tool
from backstay.testing import ScriptedModel, Turn, call
from tests.durability.workers import PATIENCE, World, finish
from tests.waiting import until

KILLED = -signal.SIGKILL


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@tool
def append(line: str, world: Use[World], then: str = "") -> str:
    """Append a line. The first time, it then dies or stalls if asked to."""
    world.add("line", line)
    if then == "die" and world.count("line", line) == 1:
        die()
    if then == "stall":
        until(lambda: world.count("go"))
    return f"appended {line}"


@tool
def slow_append(line: str, world: Use[World]) -> None:
    """Append a line, once the test lets it."""
    world.add("entered")
    until(lambda: world.count("go"))
    world.add("line", line)


@slow_append.reconcile
def was_appended(line: str, world: Use[World]) -> bool:
    return world.count("line", line) > 0


@tool(effect="read")
def poison(world: Use[World]) -> None:
    """Kill the process, until the cause is fixed."""
    world.add("poisoned")
    if not world.count("fixed"):
        die()


def variant(name, **settings):
    return tool(name=name, **settings)(append.__wrapped__)


TOOLS = [
    *(append, slow_append, poison, ask_user),
    variant("gated", approval=True),
    variant("again", effect="idempotent"),
    variant("asking", on_interrupt="ask"),
]


def opened(world, script, **settings):
    agent = Agent("a", model=ScriptedModel(script), tools=TOOLS)
    return Runtime(world.store, agents=[agent], resources={World: lambda _: world}, **settings), agent


def drive(world, script, then_die=False):
    """Start the run, or go on with it, until it ends or waits."""
    rt, agent = opened(world, script)
    with rt:
        rt.run(agent, "Go", run_id="r", thread="t")
        if then_die:
            die()


def outcomes(rt):
    return [message.outcome for message in rt.messages("t") if message.role == "tool"]


@pytest.mark.parametrize(
    ("name", "said", "lines", "outcome"),
    [
        ("append", None, 1, "interrupted"),
        ("again", None, 2, "ok"),
        ("asking", True, 1, "ok"),
        ("asking", False, 2, "ok"),
    ],
)
def test_a_killed_write_runs_again_only_if_it_is_idempotent_or_a_person_says_so(
    world, workers, name, said, lines, outcome
):
    script = [call(name, line="a", then="die"), "Done."]
    assert workers.run(drive, world, script) == KILLED
    with opened(world, script)[0] as rt:
        for approval in rt.wait("r", PATIENCE).approvals:
            assert (approval.kind, world.count("line")) == ("interrupted", 1)
            rt.answer(approval.id, said, by="ops")
        run = rt.wait("r", PATIENCE)
        assert (run.output, world.count("line"), outcomes(rt)) == ("Done.", lines, [outcome])
        assert [each.tool for each in run.interrupted] == [name] * (outcome == "interrupted")


@pytest.mark.long
@pytest.mark.parametrize("frozen", [False, True], ids=["slow", "frozen"])
def test_a_slow_or_frozen_owner_is_not_overtaken_though_its_write_has_not_happened_yet(world, workers, frozen):
    script = [call(slow_append, line="a"), "Done."]
    owner = workers.start(drive, world, script)
    until(lambda: world.count("entered"))
    if frozen:
        os.kill(owner.pid, signal.SIGSTOP)
    with opened(world, script)[0] as rt:
        with pytest.raises(WaitTimeout):
            rt.wait("r", timeout=0.5)
        assert rt.run(Agent("b", model=ScriptedModel(["Hi."])), "Hello").output == "Hi."
        assert world.count("entered") == 1
        world.add("go")
        os.kill(owner.pid, signal.SIGCONT)
        assert rt.wait("r", PATIENCE).output == "Done."
    assert (finish(owner), world.count("entered"), world.count("line")) == (0, 1, 1)


def test_each_answer_is_used_once_by_its_own_question_across_kills(world, workers):
    script = [each for n in range(3) for each in (call(append, line=f"n{n}"), call(ask_user, question=f"q{n}"))]
    with Runtime(world.store, drive="none") as rt:
        for _ in range(3):
            assert workers.run(drive, world, [*script, "Done."], True) == KILLED
            (approval,) = rt.approvals()
            rt.answer(approval.id, f"to {approval.arguments['question']}", by="ann")
        assert workers.run(drive, world, [*script, "Done."]) == 0
        assert [m.text for m in rt.messages("t") if getattr(m, "tool", "") == "ask_user"] == ["to q0", "to q1", "to q2"]
    assert world.count("line") == 3


def test_an_approval_is_bound_to_the_stored_call_whatever_the_model_would_say_now(world, workers):
    assert workers.run(drive, world, [call("gated", line="a")], True) == KILLED
    rt, agent = opened(world, [call("gated", line="b"), "Done."])
    with rt:
        rt.approve(rt.approvals()[0].id, by="ops")
        assert rt.wait("r", PATIENCE).output == "Done."
    assert (world.lines(), len(agent.model.requests)) == ([["line", "a"]], 1)


def test_two_gated_calls_wait_for_both_decisions_across_kills_and_run_once_each(world, workers):
    script = [[call("gated", line="a"), call("gated", line="b")], "Done."]
    with Runtime(world.store, drive="none") as rt:
        for pending in (2, 1):
            assert workers.run(drive, world, script, True) == KILLED
            assert (rt.get("r").status, len(rt.approvals()), world.lines()) == ("waiting", pending, [])
            rt.approve(rt.approvals()[0].id, by="ops")
        assert workers.run(drive, world, script) == 0
        assert (rt.get("r").output, world.lines()) == ("Done.", [["line", "a"], ["line", "b"]])


def test_after_a_kill_in_the_second_call_every_call_has_its_result_before_a_new_message(world, workers):
    script = [[call(append, line="a"), call(append, line="b", then="die"), call(append, line="c")], "Done."]
    assert workers.run(drive, world, script) == KILLED
    with Runtime(world.store, drive="none") as rt:
        rt.send("r", "And then?")
    rt, agent = opened(world, script)
    with rt:
        assert rt.wait("r", PATIENCE).output == "Done."
    (request,) = agent.model.requests
    assert [getattr(each, "outcome", each.role) for each in request.messages[2:]] == ["ok", "interrupted", "ok", "user"]
    assert [line for _, line in world.lines()] == ["a", "b", "c"]


def delegate_for_ever(world):
    def twice(request):
        world.add("asked")
        if world.count("asked") == 6:
            die()
        return [call("next", task="Go"), call("next", task="Go")]

    agent = Agent("a8", model=ScriptedModel(twice))
    for depth in reversed(range(8)):
        agent = Agent(f"a{depth}", model=ScriptedModel(twice), tools=[agent.as_tool(name="next")])
    with Runtime(world.store, agents=[agent]) as rt:
        rt.run(agent, "Go", run_id="r", thread="t", budget=Budget(steps=12))


def test_one_budget_holds_for_a_whole_tree_across_a_kill(world, workers):
    assert [workers.run(delegate_for_ever, world) for _ in range(2)] == [KILLED, 0]
    with Runtime(world.store, drive="none") as rt:
        run = rt.get("r")
    assert (run.status, run.reason, run.usage.steps) == ("stopped", "steps", 12)
    assert 6 < world.count("asked") <= 12


def test_a_run_that_keeps_crashing_without_progress_fails_visibly_and_can_be_resumed(world, workers):
    script = [call(poison), "Done."]
    assert [workers.run(drive, world, script) for _ in range(6)] == [KILLED] * 5 + [0]
    world.add("fixed")
    with opened(world, script)[0] as rt:
        run = rt.get("r")
        assert (run.status, run.reason, world.count("poisoned")) == ("failed", "crash_loop", 5)
        assert "died 5 times" in run.message
        assert rt.resume("r").output == "Done."


def test_a_run_that_crashes_often_but_makes_progress_completes(world, workers):
    script = [*(call(append, line=f"n{n}", then="die") for n in range(7)), "Done."]
    assert [workers.run(drive, world, script) for _ in range(8)] == [KILLED] * 7 + [0]
    with Runtime(world.store, drive="none") as rt:
        assert (rt.get("r").output, len(rt.get("r").interrupted), world.count("line")) == ("Done.", 7, 7)


def drive_beside_poison(world):
    good = Agent("good", model=ScriptedModel([Turn("Fine.", delay=0.5)]))
    bad = Agent("bad", model=ScriptedModel([call(poison)]), tools=[poison])
    with Runtime(world.store, agents=[good, bad], resources={World: lambda _: world}) as rt:
        for run in [rt.start(agent, "Go", run_id=agent.name) for agent in (good, bad)]:
            rt.wait(run)


def test_a_run_that_keeps_killing_its_process_does_not_fail_its_neighbour(world, workers):
    assert any(workers.run(drive_beside_poison, world) == 0 for _ in range(12))
    with Runtime(world.store, drive="none") as rt:
        assert (rt.get("good").output, rt.get("bad").reason) == ("Fine.", "crash_loop")


def fork_and_die(world, script):
    rt, agent = opened(world, script)
    rt.start(agent, "Go", run_id="r", thread="t")
    until(lambda: world.count("line"))
    if os.fork() == 0:
        world.add("child", os.getpid())
        try:
            until(lambda: world.count("go"))
        finally:
            os._exit(0)
    until(lambda: world.count("child"))
    die()


def test_a_forked_child_does_not_keep_a_dead_owner_alive(world, workers):
    script = [call(append, line="a", then="stall"), "Done."]
    owner = workers.start(fork_and_die, world, script)
    try:
        assert until(lambda: owner.exitcode) == KILLED
        with opened(world, script)[0] as rt:
            assert [each.tool for each in rt.wait("r", PATIENCE / 2).interrupted] == ["append"]
        os.kill(int(world.lines("child")[0][1]), 0)  # it is still there
    finally:
        world.add("go")
    assert world.count("line") == 1
