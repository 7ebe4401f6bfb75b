"""Several runtimes on one store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from backstay import Model, WaitTimeout
from backstay.testing import call
from tests.durability.provider import Provider
from tests.engine.stage import Hold, cut_off, parrot, scripted
from tests.waiting import until


def test_opening_a_runtime_continues_the_unfinished_runs_of_its_agents(runtime):
    agent, front = parrot(), runtime(drive="none")
    runs = [front.start(agent, prompt, thread="chat") for prompt in "abc"]
    assert agent.model.requests == []
    runtime(agents=[agent])
    assert [front.wait(run, timeout=60).output for run in runs] == list("abc")


def test_a_run_whose_agent_is_absent_stays_as_it_is_and_says_so(runtime, caplog):
    run = runtime(drive="none").start(parrot(), "Go")
    rt = runtime(agents=[scripted()])
    with pytest.raises(WaitTimeout, match="no agent 'parrot'"):
        rt.wait(run.id, timeout=0.1)
    assert (rt.get(run.id).status, rt.get(run.id).reason) == ("queued", "agent_missing")
    assert rt.status().missing_agents == {"parrot": 1}
    assert "no agent 'parrot'" in caplog.text


def test_drive_own_leaves_other_runs_alone_until_it_is_asked(runtime):
    agent = parrot()
    other = runtime(drive="none").start(agent, "Theirs")
    rt = runtime(agents=[agent], drive="own")
    assert rt.run(agent, "Mine").output == "Mine"
    with pytest.raises(WaitTimeout):
        rt.wait(other, timeout=0.15)
    assert rt.resume(other).output == "Theirs"


def test_a_slow_tool_keeps_its_owner(runtime):
    hold = Hold(effect="read")
    agent = scripted(call("hold"), "Done", tools=[hold.tool])
    run = runtime().start(agent, "Go")
    hold.entered()
    sibling = runtime(agents=[agent])
    with pytest.raises(WaitTimeout):
        sibling.wait(run, timeout=0.2)
    hold.release()
    assert (sibling.wait(run).output, len(hold.keys)) == ("Done", 1)


def test_a_request_that_reaches_several_workers_at_once_runs_once(runtime):
    agent = parrot()
    workers = [runtime(agents=[agent]) for _ in range(3)]
    with ThreadPoolExecutor(9) as pool:
        runs = list(pool.map(lambda rt: rt.run(agent, "Go", run_id="once"), workers * 3))
    assert ({run.output for run in runs}, len(agent.model.requests)) == ({"Go"}, 1)


def test_runs_beyond_one_workers_limit_go_to_a_sibling(runtime):
    hold = Hold()
    agent = scripted(call("hold"), "Done", tools=[hold.tool])
    small = runtime(agents=[agent], max_concurrent_runs=1)
    runtime(agents=[agent])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: small.start(agent, "Go"), range(8)))
    hold.entered(8)
    assert small.status().driving <= 1


def test_a_continued_run_keeps_its_instructions(store, runtime):
    hold = Hold(effect="read")
    run = cut_off(store, scripted(call("hold"), tools=[hold.tool], instructions="Old"), hold)
    agent = scripted(call("hold"), "Done", tools=[hold.tool], instructions="New")
    runtime(agents=[agent]).wait(run, timeout=60)
    assert [request.instructions for request in agent.model.requests] == ["Old"]


def test_a_run_that_no_longer_fits_its_agent_fails_visibly(runtime):
    run = runtime(drive="none").start(parrot(), "Go", context="seven")
    run = runtime(agents=[parrot(context=int)]).wait(run, timeout=60)
    assert (run.status, run.reason) == ("failed", "definition")


def test_a_run_that_a_worker_has_turned_down_is_taken_once_it_has_a_model_that_can_be_stored(runtime):
    front, worker = runtime(drive="none"), runtime(agents=[parrot()])
    with Provider(lambda messages: ("Done", [], 1), pause=0) as provider:
        run = front.start(parrot(), "Go", model=Model("openai-chat:x", base_url=provider.url, api_key="only-mine"))
        until(lambda: worker.get(run.id).reason == "model_missing")
        front.resume(run.id, model=Model("openai-chat:x", base_url=provider.url))
        assert front.wait(run, timeout=60).output == "Done"


def test_on_end_is_called_again_until_it_succeeds(runtime):
    told = []

    async def on_end(run):
        told.append(run.output)
        if len(told) == 1:
            raise OSError

    runtime(on_end=on_end).run(parrot(), "Go")
    until(lambda: told == ["Go", "Go"])


@pytest.mark.parametrize("drive", ["all", "own"])
def test_a_run_is_not_stuck_behind_an_orphan_of_its_own_agent(runtime, drive):
    runtime(drive="none").start(parrot(), "Left behind", thread="chat")
    rt = runtime(drive=drive)
    assert rt.wait(rt.start(parrot(), "Go", thread="chat"), timeout=60).output == "Go"
