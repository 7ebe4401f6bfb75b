"""A thread that uses a host folder stays with the machines that have it."""

import shutil

import pytest
from typer.testing import CliRunner

from backstay import Agent, InvalidInput, Runtime, WaitTimeout
from backstay.cli.program import program
from backstay.sandbox import Sandbox, ThreadFolders, file_tools, local
from backstay.testing import ScriptedModel, call
from tests.engine.stage import parrot
from tests.waiting import until


def reply(request):
    last = request.messages[-1]
    if last.role == "tool":
        return last.text
    return call("read_file", path="note") if last.text == "Read" else call("write_file", path="note", content="mine")


writer = Agent("writer", model=ScriptedModel(reply), tools=file_tools)


@pytest.fixture
def machine(runtime, tmp_path):
    """A worker whose threads' folders are under `disk`."""

    def open_one(name, *, disk=None, files=None, agent=writer):
        folders = ThreadFolders(tmp_path / f"disk-{disk or name}", local)
        return runtime(name, files, agents=[agent], resources={Sandbox: folders})

    return open_one


def stays(rt, run):
    until(lambda: rt.get(run).reason == "files_elsewhere")
    with pytest.raises(WaitTimeout, match="has files on machine 'a'"):
        rt.wait(run, timeout=0.4)
    return rt.get(run).reason == "files_elsewhere"


def test_a_thread_waits_for_its_machine_and_no_other_makes_its_folder(machine, tmp_path):
    with machine("a") as home:
        home.run(writer, "Write", thread="chat")
    other = machine("b")
    assert stays(other, run := other.start(writer, "Read", thread="chat"))
    assert not (tmp_path / "disk-b").exists()
    assert other.run(writer, "Write").status == "completed"
    machine("a")
    assert "mine" in other.wait(run, timeout=60).output


def test_a_folder_of_the_same_name_on_another_machine_is_not_enough(machine):
    with machine("a") as home:
        home.run(writer, "Write", thread="chat")
    other = machine("b", disk="a")
    assert stays(other, other.start(writer, "Read", thread="chat"))


def test_machines_that_share_their_folders_share_threads_and_their_undo(machine, tmp_path):
    with machine("a", files="shared") as home:
        first = home.run(writer, "Write", thread="chat")
    other = machine("b", disk="a", files="shared")
    assert "mine" in other.run(writer, "Read", thread="chat").output
    other.undo(first.id)
    assert not list(tmp_path.glob("disk-a/*/note"))


def test_a_machine_whose_shared_folder_is_not_mounted_waits_until_it_is(machine, tmp_path):
    with machine("a", files="shared") as home:
        home.run(writer, "Write", thread="chat")
    shutil.move(tmp_path / "disk-a", tmp_path / "unmounted")
    other = machine("b", disk="a", files="shared")
    assert stays(other, run := other.start(writer, "Read", thread="chat"))
    assert not (tmp_path / "disk-a").exists()
    shutil.move(tmp_path / "unmounted", tmp_path / "disk-a")
    assert "mine" in other.wait(run, timeout=60).output


def test_a_subagents_folder_ties_the_whole_thread(machine):
    boss = Agent("boss", model=ScriptedModel([call("writer", task="Write"), "Done"]), tools=[writer])
    with machine("a", agent=boss) as home:
        assert home.run(boss, "Go", thread="chat").output == "Done"
    other = machine("b", agent=boss)
    assert stays(other, other.start(boss, "Again", thread="chat"))


def test_files_are_undone_only_where_they_are(machine, tmp_path):
    run = (home := machine("a")).run(writer, "Write")
    with pytest.raises(InvalidInput, match="Undo it from that machine"):
        machine("b").undo(run.id)
    assert list(tmp_path.glob("disk-a/*/note"))
    home.undo(run.id)
    assert not list(tmp_path.glob("disk-a/*/note"))


def test_a_run_whose_machine_is_gone_can_be_cancelled_from_another(machine):
    with machine("a") as home:
        home.run(writer, "Write", thread="chat")
    other = machine("b")
    assert other.cancel(other.start(writer, "Read", thread="chat")).status == "cancelled"


def test_a_thread_that_has_used_no_folder_goes_anywhere(machine):
    agent = parrot(tools=file_tools)
    with machine("a", agent=agent) as first:
        first.run(agent, "One", thread="chat")
    assert machine("b", agent=agent).run(agent, "Two", thread="chat").output == "Two"


def test_a_thread_that_changed_files_on_sqlite_stays_with_the_machine_that_moved_it(machine, store, tmp_path):
    with Runtime(tmp_path / "old.db", resources={Sandbox: ThreadFolders(tmp_path / "disk-a", local)}) as old:
        old.run(writer, "Write", thread="chat")
    to = f"{store}&machine=a&files={tmp_path}/a"
    assert CliRunner().invoke(program(), ["migrate", "--store", str(tmp_path / "old.db"), to]).exit_code == 0
    other = machine("b")
    assert stays(other, run := other.start(writer, "Read", thread="chat"))
    machine("a")
    assert "mine" in other.wait(run, timeout=60).output
