"""A run that is made inside a tool belongs to the enclosing run."""

import asyncio
import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from backstay import Agent, AsyncRuntime, Budget, Caller, Hook, Price, Rule, Rules, RunAlreadyEnded, SpendLimit, tool
from backstay.evaluation import Case, evaluate
from backstay.testing import ScriptedModel, call
from tests.waiting import PATIENCE, until

ANN = Caller("ann", roles=["member"], tenant="acme")


def dear():
    model = ScriptedModel(lambda request: "x " * 50, price=Price(input=100, output=100), max_output_tokens=300)
    return Agent("inner", model=model)


def scripted(*turns, name="inner", **settings):
    return Agent(name, model=ScriptedModel([*turns, "Done."]), **settings)


def enclosing(work, effect="write", **settings):
    """Return an agent whose one tool does this work."""

    @tool(effect=effect)
    def delegate() -> str:
        """Have the work done."""
        return str(work())

    return scripted(call(delegate), name="outer", tools=[delegate], **settings)


def test_an_async_map_shares_the_caller_budget_and_usage(store):
    rt, made = AsyncRuntime(store), []

    async def fan_out() -> str:
        """Ask twenty times."""
        made.extend(await rt.map(dear(), [str(number) for number in range(20)]))
        return "Asked."

    async def main():
        outer = scripted(call("fan_out"), name="outer", tools=[fan_out], budget=Budget(usd=0.05))
        async with rt:
            return await rt.run(outer, "Go", caller=ANN), await rt.usage()

    run, usage = asyncio.run(main())
    assert 0 < usage.usd == run.usage.usd <= 0.05
    assert sum(each.usage.usd for each in made) == pytest.approx(usage.usd)
    assert {(each.caller, each.enclosing) for each in made} == {(ANN, run.id)}
    assert {each.reason for each in made} == {None, "usd"}


@pytest.mark.parametrize("through", ["the runtime", "a view", "a second runtime"])
def test_the_enclosing_run_is_charged_and_stops_at_its_budget(runtime, through):
    rt, made = runtime(), []
    inner = runtime() if through == "a second runtime" else rt.as_caller(ANN) if through == "a view" else rt
    outer = enclosing(lambda: made.append(inner.run(scripted(), "Go")), budget=Budget(steps=2))
    run = rt.run(outer, "Go", caller=ANN)
    assert (made[0].output, made[0].caller, made[0].usage.steps) == ("Done.", ANN, 1)
    assert (run.reason, run.usage.steps) == ("steps", 2)


def test_a_detached_run_is_on_its_own(rt):
    made = []
    outer = enclosing(lambda: made.extend(rt.map(scripted(), ["Go"], caller="bob", detached=True)))
    assert rt.run(outer, "Go", caller=ANN).usage.steps == 2
    assert (made[0].caller.id, made[0].enclosing) == ("bob", None)


@pytest.mark.parametrize("other", ["bob", Caller("ann", roles=["admin"], tenant="acme"), "store"])
def test_another_caller_or_store_must_be_detached(runtime, tmp_path, other):
    rt = runtime()
    inner, caller = (runtime(store=tmp_path / "other.db"), None) if other == "store" else (rt, other)
    run = rt.run(enclosing(lambda: inner.run(scripted(), "Go", caller=caller), "read"), "Go", caller=ANN)
    assert "detached=True" in rt.messages(run.thread)[2].text
    assert [each.agent for each in inner.runs() if each.id != run.id] == []


def test_the_subagent_of_an_inner_run_is_bound_and_goes_on_under_a_larger_budget(rt):
    made, inner = [], scripted(call("helper", task="Go"), tools=[scripted(name="helper")])
    run = rt.run(enclosing(lambda: made.append(rt.run(inner, "Go")), budget=Budget(steps=2)), "Go")
    assert (made[0].reason, rt.resume(made[0], budget=Budget(steps=99)).reason) == ("steps", "steps")
    rt.resume(run, budget=Budget(steps=5))
    assert (rt.resume(made[0]).output, rt.get(made[0]).usage.steps, rt.get(run).usage.steps) == ("Done.", 3, 5)


def test_limits_for_the_enclosing_agent_and_group_cover_it(runtime):
    for per in ("agent", "group"):
        rt, made = runtime(limits=[SpendLimit(usd=0.04, per=per)]), []
        outer = enclosing(lambda: [made.extend(rt.map(dear(), ["Go"])) for _ in range(12)])  # noqa: B023
        assert 0 < rt.run(outer, "Go", group=per).usage.usd <= 0.04
        assert made[-1].reason == "spend_limit"
        assert "inner" in rt.usage(agent="outer", group=per).by_agent
        rt.close()


def test_cancelling_reaches_runs_that_outlived_the_tool_and_the_run(runtime, refund):
    rt, made = runtime(), []
    deepest = scripted(call(refund), tools=[refund])
    middle = enclosing(lambda: made.append(rt.run(deepest, "Go")))
    run = rt.run(enclosing(lambda: rt.run(middle, "Go").status), "Go")
    assert (run.status, made[0].status) == ("completed", "waiting")
    runtime(drive="none").cancel(run)
    assert rt.wait(made[0]).status == "cancelled"


def test_a_tool_that_outlives_its_cancelled_run_starts_nothing(rt):
    entered, cancelled, refusals = threading.Event(), threading.Event(), []

    def late():
        entered.set()
        cancelled.wait(PATIENCE)
        try:
            rt.start(scripted(), "Go")
        except RunAlreadyEnded as error:
            refusals.append(error)

    run = rt.start(enclosing(late), "Go")
    entered.wait(PATIENCE)
    rt.cancel(run)
    cancelled.set()
    until(lambda: refusals)
    assert len(rt.runs()) == 1


@pytest.mark.parametrize("bound_by", ["read-only", "writes", "the run's mode", "a rule for the agent"])
def test_what_the_enclosing_run_may_not_do_an_inner_run_may_not(runtime, pay, paid, bound_by):
    rules = Rules(Rule("deny", tool="pay", agent="outer"), Rule("allow"))
    rt, made = runtime(policy=rules if bound_by == "a rule for the agent" else None), []
    mode = bound_by if bound_by in ("read-only", "writes") else "declared"
    outer = enclosing(lambda: made.append(rt.run(scripted(call(pay), tools=[pay]), "Go")), "read", approval=mode)
    rt.run(outer, "Go", approval="read-only" if bound_by == "the run's mode" else None)
    assert (made[0].status, paid) == ("waiting" if bound_by == "writes" else "completed", [])


def test_runs_inside_runs_go_five_deep(rt):
    agent = enclosing(lambda: rt.run(agent, "Go").status, "read")
    rt.run(agent, "Go")
    assert len(rt.runs()) == 6
    assert "only 5 deep" in rt.messages(rt.runs()[0].thread)[2].text


@pytest.mark.long
def test_an_inner_run_has_only_the_seconds_that_are_left(rt):
    made, forever = [], threading.Event()

    @tool(effect="read", timeout=None)
    def hang() -> str:
        """Hang."""
        return str(forever.wait(PATIENCE))

    outer = enclosing(lambda: made.append(rt.start(scripted(call(hang), tools=[hang]), "Go")), budget=Budget(seconds=1))
    with contextlib.ExitStack() as stack:
        stack.callback(forever.set)
        until(lambda: rt.run(outer, "Go") and made)
        assert rt.wait(made[0]).reason == "seconds"


DOOMED = """
import os, sys
from backstay import Agent, Budget, Price, Runtime
from backstay.evaluation import Case, evaluate
from backstay.testing import ScriptedModel, call

def die(request):
    os._exit(9)

def delegate() -> str:
    "Have the work done."
    model = ScriptedModel(die, price=Price(input=100, output=100), max_output_tokens=300)
    return rt.run(Agent("inner", model=model), "Go", run_id="inner").status

rt = Runtime(sys.argv[1])
outer = Agent("outer", model=ScriptedModel([call("delegate")]), tools=[delegate], budget=Budget(usd=0.05))
rt.run(outer, "Go", run_id="outer", caller="ann")
"""


@pytest.mark.long
def test_after_a_crash_a_worker_that_lacks_the_enclosing_agent_is_bound_by_its_budget(runtime, store):
    assert subprocess.run([sys.executable, "-c", DOOMED, str(store)]).returncode == 9
    rt = runtime(dear())
    inner = rt.wait("inner")
    assert (inner.reason, inner.caller.id) == ("usd", "ann")
    assert 0 < rt.get("outer").usage.usd <= 0.05


@pytest.mark.long
def test_the_enclosing_run_does_not_wait_for_the_reservation_of_a_dead_inner_run(runtime, store):
    assert subprocess.run([sys.executable, "-c", DOOMED, str(store)]).returncode == 9
    rt = runtime(Agent("outer", model=dear().model, budget=Budget(usd=0.05)))
    assert rt.wait("outer", timeout=PATIENCE).reason == "usd"


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("moment", ["before it is made", "while it works", "while it waits"])
def test_a_message_to_the_enclosing_run_holds_back_its_gated_calls(rt, refund, paid, moment, depth):
    made = []

    def send(now):
        if now == moment:
            rt.send("outer", "No, stop")

    @tool(effect="read")
    def look() -> None:
        """Look."""
        send("while it works")

    inner = scripted(call(look), call(refund), tools=[look, refund], name="clerk")
    inner = scripted(call("clerk", task="Go"), tools=[inner]) if depth else inner

    def work():
        send("before it is made")
        made.append(rt.run(inner, "Go"))
        send("while it waits")

    assert rt.run(enclosing(work), "Go", run_id="outer").output == "Done."
    rt.wait(made[0], timeout=PATIENCE)
    assert (rt.approvals(), paid) == ([], [])
    assert "unread_message" in [each.reason for each in (rt.get(made[0]), *rt.runs(parent=made[0].id))]


def test_it_may_ask_once_the_enclosing_run_has_read_the_message(rt, refund):
    made, is_read = [], threading.Event()

    @tool(effect="read")
    def look() -> None:
        """Look."""
        is_read.wait(PATIENCE)

    def work():
        made.append(rt.start(scripted(call(look), call(refund), tools=[look, refund]), "Go"))
        rt.send("outer", "Thanks")

    rt.run(enclosing(work), "Go", run_id="outer")
    is_read.set()
    assert rt.wait(made[0], timeout=PATIENCE).status == "waiting"


def test_inside_a_trial_it_only_reads_and_calls_nobody_back(runtime, pay, paid):
    ended, made = [], []
    rt = runtime(on_end=lambda run: ended.append(run.id))

    def review(text):
        made.append(rt.run(scripted(call(pay), tools=[pay]), "Go"))

    agent = scripted(name="outer", hooks=[Hook("prompt", review)])
    (trial,) = evaluate(rt, agent, [Case("Go", "Done.", caller=ANN)]).trials
    assert (trial.score, made[0].output, made[0].caller.id, paid) == (1, "Done.", "", [])
    real = rt.run(scripted(), "Go")
    until(lambda: ended)
    assert ended == [real.id]


def test_a_thread_pool_passes_the_enclosing_run_on_to_that_work_alone(rt):
    def ask(prompt):
        return rt.run(scripted(), prompt)

    made = []
    with ThreadPoolExecutor(1) as pool:
        run = rt.run(enclosing(lambda: made.extend(pool.map(ask, ["One", "Two"]))), "Go", caller=ANN)
        unrelated = pool.submit(ask, prompt="Three").result()
    assert ({(each.caller, each.enclosing) for each in made}, run.usage.steps) == ({(ANN, run.id)}, 4)
    assert (unrelated.caller.id, unrelated.enclosing) == ("", None)


def test_its_approval_shows_the_messages_queued_behind_the_enclosing_run(rt, refund):
    shown = []

    def work():
        rt.run(scripted(call(refund), tools=[refund]), "Go")
        rt.start(scripted(name="next"), "Wrong order!", thread="chat", detached=True)
        shown.extend(rt.approvals()[0].queued_messages)

    rt.run(enclosing(work), "Go", thread="chat")
    assert shown == ["Wrong order!"]
