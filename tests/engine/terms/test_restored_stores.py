"""A backup does nothing by itself that its original may have done since."""

import asyncio
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from backstay import Agent, Budget, ThreadBusy, WaitTimeout, tool
from backstay.journal import backup
from backstay.testing import ScriptedModel, call
from tests.postgres import sqlite_only
from tests.waiting import until


def scripted(*turns, name="clerk", **settings):
    return Agent(name, model=ScriptedModel([*turns, "Done."]), **settings)


@pytest.fixture
def restore(store, tmp_path, request):
    """Back the store up, and return a copy of the same kind."""
    url = request.getfixturevalue("postgres_store") if isinstance(store, str) else None

    def restore():
        backup.backup(store, copy := tmp_path / "copy.db")
        if url is None:
            return copy
        asyncio.run(backup.migrate(copy, url, lambda *_: None))
        return url

    return restore


@pytest.mark.long
def test_unfinished_runs_are_held_until_each_is_resumed_or_cancelled(restore, runtime, pay, paid):
    agent, front = scripted(call(pay), tools=[pay]), runtime(drive="none")
    first, second = front.start(agent, "Go"), front.start(agent, "Go")
    rt = runtime(agent, store=restore())
    behind = rt.start(scripted(name="other"), "Next", thread=second.thread)
    assert rt.run(scripted(name="other"), "New").output == "Done."
    for run in (first, behind):
        assert (rt.get(run).status, rt.get(run).reason) == ("queued", "restored")
        with pytest.raises(WaitTimeout, match="This store is a backup"):
            rt.wait(run)
    assert paid == []
    assert (rt.cancel(second).status, rt.wait(behind).output) == ("cancelled", "Done.")
    runtime(store=rt._async._opener.settings.store, drive="none").resume(first)
    assert (rt.wait(first).output, paid) == ("Done.", ["pay"])


def test_a_decision_does_not_release_a_waiting_subagent(restore, runtime, refund, paid):
    lead = scripted(call("clerk", task="Go"), name="lead", tools=[scripted(call(refund), tools=[refund])])
    run = runtime(lead).run(lead, "Go")
    rt = runtime(lead, store=restore())
    assert (rt.get(run).status, rt.get(run).reason) == ("waiting", "restored")
    rt.approve(run.approvals[0], by="ops")
    with pytest.raises(WaitTimeout, match="backup"):
        rt.wait(run)
    assert (rt.runs(parent=run.id)[0].reason, paid) == ("restored", [])
    assert (rt.resume(run).output, paid) == ("Done.", ["refund"])


def test_map_does_not_resume_what_had_stopped(restore, runtime, pay, paid):
    agent = scripted(call(pay), tools=[pay])
    runtime().map(agent, ["Go"], group="batch", budget=Budget(steps=0))
    rt = runtime(agent, store=restore())
    (run,) = rt.map(agent, ["Go"], group="batch", budget=Budget(steps=9))
    assert (run.status, "backup" in run.message, paid) == ("stopped", True, [])
    assert rt.resume(run, budget=Budget(steps=9)).output == "Done."


@pytest.mark.long
def test_schedules_are_paused_though_the_program_adds_them_again(restore, runtime):
    agent, now = scripted(), datetime.now(UTC)
    runtime(drive="none").schedules.add(agent, "Go", at=now, id="once")
    rt = runtime(agent, store=restore())
    schedule = rt.schedules.add(agent, "Go", at=now, id="once")
    assert (schedule.paused, "backup" in schedule.message, rt.runs()) == (True, True, [])
    rt.schedules.resume(schedule)
    assert rt.wait(until(rt.runs)[0]).output == "Done."


def test_a_pending_on_end_is_held(restore, runtime):
    agent, told = scripted(), []
    original = runtime(agent, on_end=lambda run: 1 / 0)
    run = original.run(agent, "Go")
    original.close()
    rt = runtime(agent, store=restore(), on_end=lambda run: told.append(run.id))
    later = rt.run(agent, "Go")
    assert (until(lambda: told), rt.get(run).reason) == ([later.id], "restored")
    assert rt.resume(run).reason is None
    until(lambda: run.id in told)


@pytest.mark.parametrize("verb", ["resume", "cancel"])
def test_an_unfinished_undo_is_held(restore, runtime, verb):
    undone, copies = [], []

    @tool
    def book(room: int) -> str:
        """Book a room."""
        return "Booked."

    @book.undo
    def unbook(room: int) -> None:
        if not copies:
            copies.append(restore())
        undone.append(room)

    agent = scripted(call(book, room=1), call(book, room=2), tools=[book])
    original = runtime(agent)
    original.undo(run := original.run(agent, "Go"))
    rt = runtime(agent, store=copies[0])
    with pytest.raises(ThreadBusy, match="backup"):
        rt.undo(run, dry_run=True)
    assert (rt.get(run).reason, undone) == ("restored", [2, 1])
    assert getattr(rt, verb)(run).reason is None
    assert undone == ([2, 1, 1] if verb == "resume" else [2, 1])
    other = Agent("other", model=ScriptedModel(lambda request: "Done."))
    assert rt.run(other, "Next", thread=run.thread).output == "Done."


@sqlite_only
def test_moving_to_postgresql_holds_nothing(runtime, store, postgres_store):
    agent, front = scripted(), runtime(drive="none")
    run = front.start(agent, "Go")
    front.close()
    asyncio.run(backup.migrate(store, postgres_store, lambda *_: None))
    assert runtime(agent, store=postgres_store).wait(run).output == "Done."


APP = """
from backstay import Agent, Runtime, tool
from backstay.testing import ScriptedModel, call

@tool(approval=True)
def refund() -> str:
    "Refund the order."
    open("refunded", "a").write("x")

clerk = Agent("clerk", model=ScriptedModel([call(refund), "Done."]), tools=[refund])
"""


@pytest.mark.long
@sqlite_only
def test_the_command_line_says_why_a_run_is_held_and_releases_it(runtime, store, restore, refund, tmp_path):
    def backstay(*arguments):
        command = [sys.executable, "-m", "backstay", *arguments, "--app", "app:clerk", "--store", str(copy)]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    (tmp_path / "app.py").write_text(APP)
    agent = scripted(call(refund), tools=[refund])
    run = runtime(agent, policy=lambda request: "allow").run(agent, "Go")
    copy = restore()
    assert "backup" in backstay("approve", run.approvals[0].id).stderr
    assert "--rebind" in backstay("resume", run.id).stderr
    assert not (tmp_path / "refunded").exists()
    assert backstay("resume", run.id, "--rebind").stdout == "Done.\n"
