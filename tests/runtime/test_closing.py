import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from backstay import AsyncRuntime, Runtime, RuntimeUnavailable, WaitTimeout, tool
from backstay.testing import Turn, call
from tests.engine.stage import Hold, engine_of, outcomes, parrot, said, scripted
from tests.waiting import until


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_close_lets_a_running_tool_finish_and_starts_nothing_new(rt, runtime, kind):
    hold, log = Hold(kind), []
    later = tool(name="later", description="Write.")(lambda: log.append("later"))
    agent = scripted([call("hold"), call(later)], "Done", tools=[hold.tool, later])
    run = rt.start(agent, "Go")
    hold.entered()
    dispatcher = engine_of(rt).dispatcher
    threading.Thread(target=lambda: (until(lambda: not dispatcher.is_open), hold.release())).start()
    rt.close()
    assert (log, runtime().get(run).status) == ([], "queued")
    after = runtime(agents=[agent])
    assert (after.wait(run).output, outcomes(after, run), len(hold.keys)) == ("Done", ["ok", "ok"], 1)


def test_an_async_write_that_outlasts_the_grace_is_interrupted(rt, runtime):
    hold = Hold()
    agent = scripted(call("hold"), "Done", tools=[hold.tool])
    run = rt.start(agent, "Go")
    hold.entered()
    rt.close(grace=0.05)
    run = runtime(agents=[agent]).wait(run, timeout=60)
    assert (run.output, len(run.interrupted), len(hold.keys)) == ("Done", 1, 1)


def test_a_sync_write_that_outlasts_the_grace_is_not_overtaken(rt, runtime):
    hold, asked = Hold("sync"), []
    hold.tool.reconcile(lambda: asked.append(1))
    agent = scripted(call("hold"), "Done", tools=[hold.tool])
    run = rt.start(agent, "Go")
    hold.entered()
    rt.close(grace=0)
    after = runtime(agents=[agent])
    with pytest.raises(WaitTimeout):
        after.wait(run, timeout=0.2)
    assert asked == []
    hold.release()
    assert (after.wait(run, timeout=60).output, len(hold.keys)) == ("Done", 1)


def test_a_reply_that_close_cut_short_is_asked_for_again(rt, runtime):
    run = rt.start(scripted(Turn("slow " * 3000, delay=0.01)), "Go")
    next(event for event in rt.events(run) if event.type == "text_delta")
    rt.close()
    after = runtime(agents=[scripted("Whole")])
    assert said(after, after.wait(run)) == [("user", "Go"), ("assistant", "Whole")]


def test_a_closed_runtime_says_so_to_waiters_and_to_later_callers(runtime):
    rt = runtime(drive="none")
    run = rt.start(parrot(), "Go")
    with ThreadPoolExecutor() as pool:
        waiters = [pool.submit(rt.wait, run), pool.submit(list, rt.events(run))]
        until(lambda: all(waiter.running() for waiter in waiters))
        rt.close()
        assert [type(waiter.exception(60)) for waiter in waiters] == [RuntimeUnavailable] * 2
    rt.close()
    with pytest.raises(RuntimeUnavailable, match="closed"):
        rt.runs()


async def test_close_with_no_limit_on_its_grace_returns(store):
    rt = AsyncRuntime(store)
    await rt.open()
    await asyncio.wait_for(rt.close(grace=None), 60)
    with pytest.raises(RuntimeUnavailable):
        await rt.runs()


def test_close_leaves_no_thread_behind(store):
    before, hold = set(threading.enumerate()), Hold("sync")
    hold.release()
    with Runtime(store) as rt:
        rt.run(scripted(call("hold"), "Done", tools=[hold.tool]), "Go")
    until(lambda: set(threading.enumerate()) <= before)


async def test_a_run_goes_on_when_its_caller_is_cancelled(store):
    hold = Hold()
    async with AsyncRuntime(store) as rt:
        request = asyncio.create_task(rt.run(scripted(call("hold"), "Done", tools=[hold.tool]), "Go", run_id="r"))
        await asyncio.to_thread(hold.entered)
        request.cancel()
        hold.release()
        assert (await rt.wait("r")).output == "Done"


def abruptly(work):
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(work)
    finally:
        loop.close()


def test_an_async_runtime_outlives_a_loop_that_ended_without_close(store):
    hold = Hold()
    agent = scripted(call("hold"), "Done", tools=[hold.tool])
    rt = AsyncRuntime(store, agents=[agent])

    async def begin():
        run = await rt.start(agent, "Go")
        await asyncio.to_thread(hold.entered)
        return run

    run = asyncio.run(rt.wait(asyncio.run(begin()), timeout=60))
    assert (run.output, len(run.interrupted), len(hold.keys)) == ("Done", 1, 1)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_async_runtime_outlives_a_loop_that_was_closed_abruptly(store):
    rt = AsyncRuntime(store)
    run = abruptly(rt.run(parrot(), "Go"))
    assert asyncio.run(rt.get(run)).output == "Go"


@pytest.mark.long
def test_a_script_that_never_closes_exits_quietly_and_loses_nothing(store, runtime):
    script = f"""
from backstay import Agent, Runtime
from backstay.testing import ScriptedModel, Turn
Runtime({str(store)!r}).start(Agent("parrot", model=ScriptedModel([Turn("Never", delay=600)])), "Go", run_id="r")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert runtime(agents=[parrot()]).wait("r", timeout=60).output == "Go"
