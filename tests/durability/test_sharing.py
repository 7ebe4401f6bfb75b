"""Many processes on one store."""

import logging
import os
import sys

import pytest

from backstay import Agent, Runtime, Use, tool
from backstay.testing import ScriptedModel, call
from tests.durability.workers import PATIENCE, World, finish, processes


@tool
def note(text: str, world: Use[World]) -> None:
    """Note something down."""
    world.add("noted", text)


def reply(request):
    return "Done." if request.messages[-1].role == "tool" else call(note, text=request.messages[-1].text)


agent = Agent("a", model=ScriptedModel(reply), tools=[note])


def runtime(world, store=None):
    return Runtime(store or world.store, agents=[agent], resources={World: lambda _: world})


def crowd(world, barrier, name, stores):
    logging.basicConfig(filename=world.path.with_name("log.txt"))
    for n in range(stores):
        barrier.wait(PATIENCE)
        with runtime(world, world.path.with_name(f"{n}.db")) as rt:
            mine = [rt.start(agent, f"{n}/{name}/{k}", thread=thread) for k, thread in enumerate([None, "shared"])]
            mine.append(rt.start(agent, f"{n}/everyone", run_id="everyone"))
            assert [rt.wait(run, PATIENCE).output for run in mine] == ["Done."] * 3


@pytest.mark.long
def test_many_processes_open_a_new_store_at_once_and_work_on_it(world, workers):
    barrier = processes.Barrier(8)
    crew = [workers.start(crowd, world, barrier, name, 5) for name in range(8)]
    assert [finish(each) for each in crew] == [0] * 8
    noted = [text for _, text in world.lines()]
    assert len(noted) == len(set(noted)) == 5 * (8 * 2 + 1)
    assert world.path.with_name("log.txt").read_text() == ""


def fork_with(world, use):
    rt = runtime(world)
    if use != "built":
        rt.run(agent, "before")
    busy = [rt.start(agent, f"busy{n}") for n in range(20 if use == "busy" else 0)]
    child = os.fork()
    for n in range(3):
        assert rt.run(agent, f"{'parent' if child else 'child'}{n}").output == "Done."
    assert all(rt.wait(run, PATIENCE).output == "Done." for run in busy)
    if not child:
        rt.close()
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    assert rt.run(agent, "after").output == "Done."
    assert all(not run.interrupted for run in rt.runs())
    rt.close()
    sys.exit(status != 0)


@pytest.mark.parametrize(("use", "runs"), [("built", 7), ("used", 8), ("busy", 28)])
def test_a_runtime_from_before_a_fork_works_in_both_processes(world, workers, use, runs):
    assert workers.run(fork_with, world, use) == 0
    noted = [text for _, text in world.lines()]
    assert len(noted) == len(set(noted)) == runs
