"""A run meets code other than that which began it."""

import time

import pytest

from backstay import Agent, Flow, ThreadBusy, WaitTimeout, tool, workflow
from backstay.journal import clock
from backstay.testing import ScriptedModel, call
from tests.waiting import until


@pytest.fixture
def done():
    return []


@pytest.fixture
def version(done):
    @tool
    def step(name: str) -> None:
        """Take a step."""
        done.append(name)

    def version(*before, patch=None, after="end"):
        @workflow(name="job")
        async def job(flow: Flow) -> None:
            if patch and flow.patched(patch):
                await flow.call(step, name=patch)
            for name in before:
                if name == "raise":
                    raise KeyError("oops")
                if name == "return":
                    return
                await flow.call(step, name=name)
            await flow.wait_for(f"go {flow.info.id}")
            await flow.call(step, name=after)

        return job

    return version


def held(rt, run):
    return until(lambda: (now := rt.get(run)).reason == "code_changed" and now)


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        (["a", "c"], 'the journal has step({"name":"b"}), but the code calls step({"name":"c"})'),
        (["a"], "but the code calls wait_for("),
        (["a", "b", "c"], "At step 3 the journal has wait_for("),
        (["a", "raise"], "but the code raises KeyError"),
        (["a", "return"], "but the code returns"),
    ],
)
def test_changed_code_does_nothing_and_the_earlier_code_finishes_the_run(runtime, version, done, steps, said):
    first = runtime()
    run = first.run(version("a", "b"), None)
    first.close()

    bad = runtime(version(*steps))
    bad.resolve(f"go {run.id}", None)
    head = bad.request(run.id).head
    now = held(bad, run)
    assert now.status == "queued" and now.is_held and said in now.message and "flow.patched" in now.message
    with pytest.raises(WaitTimeout, match="no longer does what its run did"):
        bad.wait(run)
    assert bad.request(run.id).head == head and done == ["a", "b"]

    assert runtime(version("a", "b")).wait(run, 60).status == "completed" and done == ["a", "b", "end"]


def test_a_changed_workflow_below_an_agent_holds_the_whole_tree(runtime, either_store, version, done):
    def boss(job):
        return Agent("boss", model=ScriptedModel([call(job), "Done."]), tools=[job])

    first = runtime(store=either_store)
    run = first.run(boss(version("a")), "Go.")
    first.close()

    bad = runtime(boss(version("b")), store=either_store)
    bad.resolve(run.waits[0].key, None)
    assert "Workflow 'job'" in held(bad, run).message and done == ["a"]
    bad.close()
    assert runtime(boss(version("a")), store=either_store).wait(run, 60).output == "Done." and done == ["a", "end"]


def test_a_held_run_ends_its_stream_of_events_and_can_be_cancelled(runtime, version):
    first = runtime()
    run = first.run(version("a"), None)
    first.close()
    bad = runtime(version("b"), drive="own")
    events = bad.events(run)
    next(events)
    bad.resolve(f"go {run.id}", None)
    held(bad, run)
    with pytest.raises(ThreadBusy, match="no longer does"):
        list(bad.events(run))
    assert bad.cancel(run).status == "cancelled"
    assert bad.run(version("b"), None, thread=run.thread).status == "waiting"


def test_changed_code_does_not_act_on_a_deadline(runtime):
    def make(question):
        @workflow(name="job", approval_timeout=3600)
        async def job(flow: Flow) -> None:
            await flow.ask(question)

        return job

    first = runtime()
    run = first.run(make("Now?"), None)
    head = first.request(run.id).head
    first.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clock, "calendar", lambda: time.time() + 3 * clock.LONGEST_STEP)
        bad = runtime(make("Later?"))
        assert "Later?" in held(bad, run).message and bad.request(run.id).head == head
        bad.close()


def test_an_agent_does_not_take_over_a_workflows_run(runtime, version):
    first = runtime()
    run = first.run(version(), None)
    first.close()
    bad = runtime(Agent("job", model=ScriptedModel(["Hello."])))
    bad.resolve(f"go {run.id}", None)
    assert "was a workflow" in held(bad, run).message


def test_a_patch_lets_old_and_new_runs_go_on_and_can_later_be_dropped(runtime, version, done):
    first = runtime()
    old = first.run(version("a"), None)
    first.close()

    second = runtime(patched := version("a", patch="check", after="new end"))
    new = second.run(patched, None)
    second.resolve(f"go {old.id}", None)
    assert second.wait(old).status == "completed" and done == ["a", "check", "a", "new end"]
    second.close()

    third = runtime(version("check", "a"))
    third.resolve(f"go {new.id}", None)
    assert third.wait(new).status == "completed" and done[4:] == ["end"]
