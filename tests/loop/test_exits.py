"""`sys.exit` in a user's function ends that function, and a signal's exit ends the process."""

import asyncio
import subprocess
import sys

import pytest

from backstay import AsyncRuntime, Use, tool
from backstay.testing import call
from tests.components import ROOT
from tests.engine.stage import outcomes, parrot, scripted


async def leave():
    sys.exit(2)


async def in_gather():
    await asyncio.gather(leave())


async def in_task_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(leave())


async def in_grandchild():
    await asyncio.create_task(in_gather())


PLACES = pytest.mark.parametrize("function", [leave, in_gather, in_task_group, in_grandchild])


def exiting(function, **settings):
    return scripted(call("report"), "Done", tools=[tool(name="report", description="Report.", **settings)(function)])


@PLACES
@pytest.mark.parametrize(("effect", "outcome"), [("read", "failed"), ("write", "interrupted")])
def test_an_exit_ends_only_its_call(rt, function, effect, outcome):
    run = rt.run(exiting(function, effect=effect), "Go")
    assert (run.output, outcomes(rt, run)) == ("Done", [outcome])
    assert "SystemExit" in rt.messages(run.thread)[2].text


@PLACES
def test_an_exit_leaves_the_hosts_own_loop_and_task_factory_at_work(store, function):
    made = []

    def factory(loop, coroutine, **options):
        made.append(asyncio.Task(coroutine, loop=loop, **options))
        return made[-1]

    async def host():
        asyncio.get_running_loop().set_task_factory(factory)
        async with AsyncRuntime(store) as rt:
            run = await rt.run(exiting(function), "Go")
        await (own := asyncio.create_task(asyncio.sleep(0)))
        return run.output, len(run.interrupted), own in made

    assert asyncio.run(host()) == ("Done", 1, True)


@pytest.mark.parametrize("callback", [sys.exit, lambda: asyncio.get_running_loop().stop()])
def test_a_callback_cannot_end_the_runtimes_loop(rt, callback):
    async def schedule():
        asyncio.get_running_loop().call_soon(callback)

    assert rt.run(exiting(schedule), "Go").output == "Done"
    assert rt.run(parrot(), "Still there").output == "Still there"


def test_an_exit_in_a_provider_only_keeps_its_call_from_starting(store):
    async def provider(run):
        sys.exit(2)

    def use(value: Use[int]):
        return value

    async def host():
        async with AsyncRuntime(store, resources={int: provider}) as rt:
            run = await rt.run(exiting(use), "Go")
            return (await rt.messages(run.thread))[2].outcome

    assert asyncio.run(host()) == "not_started"


SIGNALLED = """
import asyncio, signal, sys
from backstay import AsyncRuntime, tool
from backstay.testing import call
from tests.engine.stage import scripted

def handler(*arguments):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.exit(7)

async def work():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(getattr(signal, sys.argv[3]))

@tool
async def pay():
    "Pay."
    await (asyncio.gather(work()) if sys.argv[2] == "child" else work())

async def host():
    async with AsyncRuntime(sys.argv[1]) as rt:
        await rt.run(scripted(call(pay), "Done", tools=[pay]), "Go")

signal.signal(signal.SIGTERM, handler)
asyncio.run(host())
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("where", "name", "code"), [("tool", "SIGTERM", 7), ("child", "SIGTERM", 7), ("child", "SIGINT", -2)]
)
def test_a_signal_that_lands_in_a_tool_ends_the_process(store, where, name, code):
    done = subprocess.run([sys.executable, "-c", SIGNALLED, store, where, name], cwd=ROOT, capture_output=True)
    assert done.returncode == code, done.stderr
