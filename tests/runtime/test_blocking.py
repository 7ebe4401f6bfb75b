"""`Runtime` beside `AsyncRuntime`."""

import asyncio
import contextvars
import inspect
import subprocess
import sys

import pytest

from backstay import AsyncRuntime, Runtime, RuntimeUnavailable, ToolContext, Use
from backstay.testing import call
from tests.engine.stage import parrot, results, scripted
from tests.postgres import sqlite_only

request_id = contextvars.ContextVar("request_id", default="none")


def test_both_runtimes_have_the_same_methods():
    def methods(kind):
        public = [name for name in vars(kind) if not name.startswith("_") or name == "__init__"]
        found = {name: getattr(kind, name) for name in public}
        return {name: inspect.signature(getattr(each, "fget", each)).parameters for name, each in found.items()}

    blocking, asynchronous = methods(Runtime), methods(AsyncRuntime)
    del blocking["asynchronous"], blocking["submit"]  # they lead to the event loop, which an AsyncRuntime is on
    assert blocking.pop("service").keys() == asynchronous.pop("service").keys()
    assert blocking == asynchronous


@sqlite_only
def test_nothing_is_opened_before_first_use(store):
    Runtime(store), AsyncRuntime(store)
    assert list(store.parent.iterdir()) == []


@sqlite_only
def test_what_only_many_machines_need_is_not_loaded_on_one(store):
    script = "import sys, backstay; backstay.Runtime(sys.argv[1]).open(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script, store], text=True).split())
    assert "backstay.engine.engine" in loaded
    assert not loaded & {"backstay.engine.cluster.queue", "backstay.engine.cluster.affinity", "psycopg", "pgqueuer"}


@sqlite_only
def test_a_plain_run_loads_neither_workflows_nor_operations_nor_the_tools_that_it_lacks(store):
    script = """import sys
from backstay import Agent, Runtime
from backstay.testing import ScriptedModel
with Runtime(sys.argv[1]) as rt:
    rt.run(Agent("a", model=ScriptedModel(["Hi"])), "Go")
print(*sys.modules)"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script, store], text=True).split())
    assert "backstay.workflows.feature" in loaded
    unneeded = ("workflows.definition", "operations.health", "guard.questions", "guard.sleep")
    assert not loaded & {f"backstay.{name}" for name in unneeded}


@sqlite_only
def test_skills_and_learning_load_neither_the_gate_nor_the_sandboxes_until_they_are_needed(store, tmp_path):
    script = """import sys
from backstay import Agent, Learning, Runtime
from backstay.skills import Skills
from backstay.testing import ScriptedModel
agent = Agent("a", model=ScriptedModel(["Hi"]), tools=[Skills(sys.argv[2])], scorer=lambda run: 1)
with Runtime(sys.argv[1], agents=[agent], learning=Learning()) as rt:
    rt.run(agent, "Go")
print(*sys.modules)"""
    (skills := tmp_path / "skills").mkdir()
    loaded = set(subprocess.check_output([sys.executable, "-c", script, store, skills], text=True).split())
    assert "backstay.learning.background" in loaded
    assert not loaded & {"backstay.learning.proposal_round", "backstay.sandbox"}


def test_context_variables_reach_tools_and_providers_even_from_the_queue(runtime):
    def blocking(provided: Use[str]):
        """Tell."""
        return f"{provided} {request_id.get()}"

    async def waiting():
        """Tell."""
        return request_id.get()

    def start(name):
        request_id.set(name)
        return rt.start(scripted([call(blocking), call(waiting)], "Done", tools=[blocking, waiting]), "Go")

    rt = runtime(resources={str: lambda run: request_id.get()}, max_concurrent_runs=1)
    runs = [contextvars.copy_context().run(start, name) for name in "abc"]
    assert [[each.text for each in results(rt, rt.wait(run))] for run in runs] == [[f"{n} {n}", n] for n in "abc"]


def result_of(rt, function):
    return results(rt, rt.wait(rt.start(scripted(call(function), "Done", tools=[function]), "Go"), timeout=60))[0]


def test_a_call_from_the_runtimes_own_loop_is_refused(rt):
    async def peek():
        """Peek."""
        return rt.runs()

    assert "would wait for itself" in result_of(rt, peek).text


def test_a_tool_that_waits_for_its_own_thread_is_refused(rt):
    def ask(ctx: ToolContext):
        """Ask."""
        return rt.wait(ctx.run_id)

    assert "RuntimeUnavailable" in result_of(rt, ask).text


def test_a_tool_may_run_another_agent_even_with_no_slot_free(runtime):
    def ask():
        """Ask."""
        return rt.run(parrot(), "Inner").output

    rt = runtime(max_concurrent_runs=1)
    assert result_of(rt, ask).text == "Inner"


async def test_runtime_works_inside_a_running_loop_as_in_a_notebook(rt):
    assert rt.run(parrot(), "Go").output == "Go"


async def test_an_async_runtime_refuses_a_second_loop(store):
    async with AsyncRuntime(store) as rt:
        with pytest.raises(RuntimeUnavailable, match="another event loop"):
            await asyncio.to_thread(asyncio.run, rt.runs())
