"""Real kills, and real processes that share a folder."""

import subprocess
import sys

import pytest

from backstay import Runtime, UndoConflict
from backstay.sandbox import Sandbox, local
from tests.components import ROOT
from tests.undo.file_world import agent, edit, sh, tree, without_privileges
from tests.waiting import until

OTHER = """
import sys
from backstay import Runtime
from backstay.sandbox import Sandbox, local
from backstay.undo.files import attribution
from tests.undo.file_world import agent, sh

attribution.QUICK_SECONDS = 600
store, root, command = sys.argv[1:]
with Runtime(store, resources={Sandbox: lambda run: local(root)}) as rt:
    rt.run(agent(sh(command)), "Work", run_id="other")
"""


@pytest.fixture
def other(tmp_path, monkeypatch):
    """Starts a process with a store of its own, whose command has made `theirs` and waits for ../go."""
    (tmp_path / "root/inner").mkdir(parents=True)
    monkeypatch.setattr("backstay.undo.files.locks._NOTIFY_AFTER_SECONDS", 0.01)
    # Here and in the other process, only the lock keeps changes apart, however slow the machine is.
    monkeypatch.setattr("backstay.undo.files.attribution.QUICK_SECONDS", 600)
    started = []

    def start(root):
        command = f"echo 1 >theirs; until [ -e {tmp_path}/go ]; do sleep 0.01; done"
        started.append(subprocess.Popen([sys.executable, "-c", OTHER, tmp_path / "other.db", root, command], cwd=ROOT))
        until(lambda: (root / "theirs").exists() and (root / "theirs").read_text())
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def wait_for_the_lock(rt, run):
    assert any("Waiting for another write" in getattr(event, "text", "") for event in rt.events(run.id))


@pytest.mark.long
@pytest.mark.parametrize(
    ("scenario", "ends"),
    [
        ("write", {"whole", "reconciled"}),
        ("edit", {"whole", "reconciled"}),
        ("command", {"whole", "nothing", "unattributed"}),
        ("undo", {"whole"}),
    ],
)
def test_a_kill_at_any_boundary_leaves_no_half_state(tmp_path, scenario, ends):
    counts = dict(pair.split("=") for pair in without_privileges("tests.undo.file_kills", scenario, tmp_path).split())
    assert counts.keys() == ends and sum(map(int, counts.values())) >= (20 if scenario == "undo" else 6)


@pytest.mark.long
@pytest.mark.parametrize(("theirs", "ours"), [("root", "root"), ("root", "root/inner"), ("root/inner", "root")])
def test_processes_that_share_a_folder_do_not_take_each_others_changes(tmp_path, store, other, theirs, ours):
    process = other(tmp_path / theirs)
    with Runtime(store, resources={Sandbox: lambda run: local(tmp_path / ours)}) as rt:
        run = rt.start(agent(sh("echo 2 >ours")), "Work")
        wait_for_the_lock(rt, run)
        (tmp_path / "go").touch()
        assert process.wait() == 0
        assert [action.targets for action in rt.actions(rt.wait(run.id))] == [("ours",)]
    with Runtime(tmp_path / "other.db") as rt:
        assert [item.target for item in rt.undo("other").reverted] == ["theirs"]
    assert tree(tmp_path / "root").keys() == {"inner", f"{ours}/ours".removeprefix("root/")}


def test_the_wait_for_a_folder_can_be_cancelled_spares_its_siblings_and_ends_with_the_holder(tmp_path, store, other):
    process = other(root := tmp_path / "root")
    (tmp_path / "sibling").mkdir()
    with Runtime(store, resources={Sandbox: lambda run: local(tmp_path / run.thread)}) as rt:
        run = rt.start(agent(sh("touch never")), "Work", thread="root")
        wait_for_the_lock(rt, run)
        rt.cancel(run.id)
        assert rt.wait(run.id).status == "cancelled" and rt.actions(run.id) == []
        assert rt.run(agent(sh("touch made")), "Work", thread="sibling").output == "Done."
        process.kill()
        rt.run(agent("Stopped.", edit("theirs", "1", "2")), "Work", thread="root")
    assert {path: state[2] for path, state in tree(root).items()} == {"inner": None, "theirs": b"2\n"}


def test_a_persons_edit_after_a_crash_inside_a_command_is_unattributed(tmp_path, other):
    process = other(root := tmp_path / "root")
    process.kill()
    process.wait()
    (root / "mine").write_text("mine")
    with Runtime(tmp_path / "other.db", resources={Sandbox: lambda run: local(root)}) as rt:
        run = rt.run(agent(sh("unused")), "Work", run_id="other")
        assert "mine, theirs" in rt.messages(run.thread)[2].text
        with pytest.raises(UndoConflict, match="unattributed"):
            rt.undo(run.id)
        rt.undo(run.id, force="theirs", skip="mine")
    assert tree(root).keys() == {"inner", "mine"}
