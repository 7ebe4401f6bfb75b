import asyncio
import threading

import pytest

from backstay import Agent, Budget, DefinitionError, RunAlreadyEnded, RunNotCompleted, WaitTimeout
from backstay.testing import ScriptedModel, Turn, call
from tests.engine.stage import Hold, parrot, said, scripted
from tests.waiting import until

ESSAY = " ".join(f"word{n}" for n in range(3000))


def test_a_message_from_any_runtime_is_read_at_the_next_step(rt, runtime):
    hold = Hold()
    run = rt.start(scripted(call("hold"), "Done", tools=[hold.tool]), "Go")
    hold.entered()
    rt.send(run, "One")
    runtime().send(run.id, "Two")
    hold.release()
    assert said(rt, rt.wait(run))[2:] == [("tool", "held"), ("user", "One"), ("user", "Two"), ("assistant", "Done")]
    with pytest.raises(RunAlreadyEnded, match="Start a new run"):
        rt.send(run, "Too late")


def test_a_message_that_arrives_during_the_last_reply_is_still_answered(rt):
    sent = threading.Event()
    agent = scripted(lambda request: asyncio.to_thread(lambda: sent.wait(60) and "Blue"), "Red")
    run = rt.start(agent, "Pick a colour")
    until(lambda: agent.model.requests)
    rt.send(run, "Not blue")
    sent.set()
    assert rt.wait(run).output == "Red"


def test_cancel_from_another_runtime_keeps_the_streamed_text(rt, runtime):
    agent, other, seen = scripted(Turn(ESSAY, delay=0.01), "Fresh"), runtime(drive="none"), ""
    run = rt.start(agent, "Write")
    for event in other.events(run.id):
        if "word3" in (seen := seen + (event.text if event.type == "text_delta" else "")):
            break
    cancelled = other.cancel(run.id)
    assert (cancelled.status, cancelled.reason) == ("cancelled", "cancelled")
    kept = rt.messages(run.thread)[-1].text
    assert kept.startswith(seen) and ESSAY.startswith(kept) and kept != ESSAY
    assert rt.run(agent, "Something else", thread=run.thread).output == "Fresh"


def test_a_run_that_nobody_drives_can_be_cancelled_without_its_agent(runtime):
    agent = parrot()
    run = runtime(drive="none").start(agent, "Go")
    assert runtime(drive="none").cancel(run.id).status == "cancelled"
    assert (runtime(agents=[agent]).wait(run).status, agent.model.requests) == ("cancelled", [])


def test_cancelling_an_ended_run_changes_nothing(rt):
    run = rt.run(parrot(), "Go")
    assert rt.cancel(run) == run


def test_a_wait_that_times_out_leaves_the_run_going(rt):
    hold = Hold()
    run = rt.start(scripted(call("hold"), "Done", tools=[hold.tool]), "Go")
    with pytest.raises(WaitTimeout, match=run.id):
        rt.wait(run, timeout=0)
    with pytest.raises(RunNotCompleted, match="Wait for it"):
        _ = run.output
    hold.release()
    assert rt.wait(run).output == "Done"


def test_resume_goes_on_under_a_budget_that_counts_what_was_used(rt, runtime):
    agent = scripted(call("a"), call("b"), "Done", budget=Budget(steps=1))
    run = rt.run(agent, "Go")
    assert rt.resume(run).usage.steps == 1
    assert (rt.resume(run, budget=Budget(steps=2)).reason, len(agent.model.requests)) == ("steps", 2)
    with pytest.raises(DefinitionError, match="needs agent 'agent'"):
        runtime().resume(run.id, budget=Budget(steps=3))
    assert runtime(agents=[agent]).resume(run.id, budget=Budget(steps=3)).output == "Done"


def test_a_failed_run_can_be_resumed_on_another_model(rt):
    run = rt.run(scripted(OSError("down")), "Go")
    assert rt.resume(run, model=ScriptedModel(["Spare"])).output == "Spare"


def test_only_the_latest_run_of_a_thread_that_stopped_or_failed_resumes(rt, runtime):
    stopped = rt.run(parrot(), "One", budget=Budget(steps=0))
    completed = rt.run(parrot(), "Two", thread=stopped.thread)
    cancelled = rt.cancel(runtime(drive="none").start(scripted(), "Three"))
    for run, why in [(stopped, "a later run"), (completed, "it is completed"), (cancelled, "it is cancelled")]:
        with pytest.raises(RunAlreadyEnded, match=why):
            rt.resume(run)


def test_a_run_that_was_cancelled_in_the_queue_does_not_block_a_resume(rt):
    hold = Hold()
    agent = scripted(call("hold"), "Done", tools=[hold.tool], budget=Budget(steps=1))
    run = rt.start(agent, "Go")
    rt.cancel(rt.start(agent, "Never mind", thread=run.thread))
    hold.release()
    assert rt.resume(rt.wait(run), budget=Budget(steps=2)).output == "Done"


def test_a_batch_that_is_run_again_skips_what_completed_and_resumes_the_rest(runtime):
    asked, broken = [], {"b"}

    def answer(request):
        asked.append(prompt := request.messages[0].text)
        return OSError() if prompt in broken else prompt.upper()

    agent = Agent("agent", model=ScriptedModel(answer))
    first = runtime().map(agent, ["a", "b", "a"], group="nightly")
    assert [run.status for run in first] == ["completed", "failed", "completed"]
    asked.clear()
    broken.clear()
    again = runtime().map(agent, iter("cbaa"), group="nightly")
    assert ([run.output for run in again], sorted(asked)) == (list("CBAA"), ["b", "c"])
    assert [run.id for run in again[1:]] == [first[n].id for n in (1, 0, 2)]


@pytest.mark.parametrize(("slots", "concurrency"), [(3, 16), (256, 3)])
def test_a_batch_keeps_to_the_limits_on_concurrent_runs(runtime, slots, concurrency):
    inside, together = [], asyncio.Barrier(3)

    async def answer(request):
        inside.append(1)
        await together.wait()
        await asyncio.sleep(0.02)
        count = len(inside)
        await together.wait()
        inside.pop()
        return str(count)

    rt = runtime(max_concurrent_runs=slots)
    runs = rt.map(Agent("agent", model=ScriptedModel(answer)), ["Go"] * 9, concurrency=concurrency)
    assert [run.output for run in runs] == ["3"] * 9
