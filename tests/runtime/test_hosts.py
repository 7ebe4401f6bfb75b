"""`Runtime` in processes that are patched by gevent, that fork, or that end without closing it."""

import subprocess
import sys

import pytest

from tests.components import ROOT

PRELUDE = """
import asyncio, os, signal, sys, threading
from backstay import Runtime, tool
from backstay.testing import call
from tests.engine.stage import parrot, scripted
store = sys.argv[1]
"""


def output_of(script, store):
    done = subprocess.run([sys.executable, "-c", script, store], cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.long
def test_runtimes_work_side_by_side_and_in_turn_under_gevent(store):
    script = f"""from gevent import monkey; monkey.patch_all()
{PRELUDE}
def ask():
    "Ask the other runtime."
    return second.run(parrot(), "nested", detached=True).output

with Runtime(store + "2") as second:
    with Runtime(store) as first:
        run = first.run(scripted(call(ask), lambda request: request.messages[-1].text, tools=[ask]), "Go")
    print(run.output, second.run(parrot(), "outlives").output)
print(Runtime(store).run(parrot(), "third").output)
"""
    assert output_of(script, store) == ["nested", "outlives", "third"]


@pytest.mark.long
def test_a_fork_while_another_thread_is_calling_the_runtime_leaves_the_child_able_to_call_it(store):
    script = f"""{PRELUDE}
rt = Runtime(store)
rt.open()
rt._background._lock.acquire()
if (child := os.fork()) == 0:
    signal.alarm(60)
    print(rt.run(parrot(), "child").output, flush=True)
    os._exit(0)
rt._background._lock.release()
sys.exit(os.waitpid(child, 0)[1] != 0)
"""
    assert output_of(script, store) == ["child"]


@pytest.mark.long
def test_a_write_finishes_while_the_interpreter_exits(store, runtime):
    script = f"""{PRELUDE}
began = threading.Event()

@tool
async def pay():
    "Pay."
    began.set()
    while threading.main_thread().is_alive():
        await asyncio.sleep(0.005)
    return await asyncio.to_thread(str, "Paid.")

Runtime(store).start(scripted(call(pay), "Done", tools=[pay]), "Go", thread="t")
began.wait()
"""
    output_of(script, store)
    result = runtime().messages("t")[2]
    assert (result.outcome, result.text) == ("ok", "Paid.")
