"""A person saves files while a command runs."""

import os
import subprocess
import sys

import pytest

from backstay import Runtime, UndoConflict, Use, tool
from backstay.sandbox import Sandbox, bubblewrap, local, process
from backstay.sandbox.bwrap import _trial
from backstay.sandbox.write_trace import launcher
from backstay.sandbox.write_trace.log import ENDED, STARTED, WriteLog
from backstay.testing import call
from backstay.undo.files import attribution, scanner
from tests.components import ROOT, program
from tests.sandbox.conftest import bwrap, ordinary  # noqa: F401
from tests.undo.file_world import agent, sh, tree
from tests.undo.test_files import LINES, UPHEAVAL, fill, opened, results, root, round_trip  # noqa: F401
from tests.waiting import until

# ruff: noqa: F811

PAUSE = "touch started; until [ -e go ]; do sleep 0.01; done"
KILLED = """
import sys
from backstay import Runtime
from backstay.sandbox import Sandbox, bubblewrap
from tests.undo.file_world import agent, sh

with Runtime(sys.argv[1], resources={Sandbox: lambda run: bubblewrap(sys.argv[2])}) as rt:
    rt.run(agent(sh(sys.argv[3])), "Work", run_id="killed")
"""


def meanwhile(rt, root, command, person):
    """Run a command, and the person's own one where it says PAUSE."""
    run = rt.start(agent(sh(command.replace("PAUSE", PAUSE))), "Work")
    until((root / "started").exists)
    subprocess.run(f"{person}; touch go", shell=True, cwd=root, check=True)
    return rt.wait(run.id)


def left(report):
    return {item.target for item in report.skipped if "unattributed" in item.reason}


def test_bubblewrap_undoes_exactly_what_the_command_wrote(bwrap, opened, root):
    rt, start = opened(bubblewrap), tree(root)
    run = meanwhile(rt, root, "echo more >>a; mkdir out; PAUSE; echo x >out/x", "echo mine >b; echo mine >new; rm .env")
    assert set(rt.actions(run)[0].targets) == {"a", "out", "out/x", "started"}
    assert not rt.undo(run, force=True).skipped
    now = tree(root)
    assert {path for path in {*start, *now} if start.get(path) != now.get(path)} == {"b", "new", ".env", "go"}


@pytest.mark.parametrize(
    "command",
    [
        UPHEAVAL,
        "mv d e2; echo more >>e2/e/f; mv e2 e3; sed -i s/one/1/ a; sed -i s/two/2/ a; cp -pr e3 e4; mv b a",
        "ln a twin; echo more >>twin; ln -s $PWD /tmp/here; echo x >/tmp/here/b; echo x >/tmp/y; mv /tmp/y .env",
        "tar cf /tmp/t d; mkdir x; tar xf /tmp/t -C x; exec 3>>a; mv a c; echo x >&3; truncate -s 2 b",
        "for n in 1 2 3 4 5 6; do (mkdir -p p/q; echo $n >>p/q/log) & done; wait; echo x | tee /dev/stderr 2>>a",
        "BUSYBOX sh -c 'echo x >a; rm -r d; mv b c; chmod 700 .env'",
    ],
)
def test_the_trace_follows_every_way_of_writing(bwrap, opened, root, monkeypatch, command):
    monkeypatch.setattr(attribution, "QUICK_SECONDS", -1)
    round_trip(opened(bubblewrap), root, sh(command.replace("BUSYBOX", program("busybox"))))


@pytest.mark.parametrize("person", ["echo mine >>a", "sed -i s/two/mine/ a"])
@pytest.mark.parametrize(
    "command",
    ["PAUSE; echo more >>a", "echo more >>a; PAUSE", "exec 3>>a; echo more >&3; PAUSE", "PAUSE; mv a c; mv c a"],
)
def test_a_file_that_both_wrote_is_left_and_listed(bwrap, opened, root, command, person):
    rt = opened(bubblewrap)
    run = meanwhile(rt, root, f"echo x >out; {command}", person)
    assert left(rt.undo(run)) == {"a"} and "mine" in (root / "a").read_text() and not (root / "out").exists()
    rt.undo(run, force="a")
    assert (root / "a").read_text() == LINES


def test_a_save_that_the_command_carries_off_is_not_lost(bwrap, opened, root):
    rt = opened(bubblewrap)
    run = meanwhile(rt, root, "PAUSE; mv d e2; gzip new", "echo mine >d/mine; echo mine >new")
    with pytest.raises(UndoConflict, match="only copy of what was in new"):
        rt.undo(run)
    rt.undo(run, skip=True)
    assert (root / "e2/mine").exists() and (root / "new.gz").exists() and (root / "d/e/f").exists()


def test_a_folder_that_commands_see_under_another_path_is_traced(bwrap, opened, root):
    (real := root.with_name("real")).mkdir()
    (alias := root.with_name("alias")).symlink_to(real)
    rt = opened(lambda root: bubblewrap(root, write=[alias]))
    assert rt.undo(rt.run(agent(sh(f"echo x >{alias}/made")), "Work")).reverted and tree(real) == {}


def test_a_traced_write_deep_in_a_bulky_folder_is_listed(bwrap, opened, root, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_STAMPED", 1)
    (root / "venv/a/b/c").mkdir(parents=True)
    rt = opened(bubblewrap)
    (item,) = rt.undo(rt.run(agent(sh("true"), sh("cd v*/a/b/c; touch d")), "Work")).irreversible
    assert item.reason.startswith("venv may have changed")


def test_a_refused_settings_file_is_undone(bwrap, opened, root):
    round_trip(opened(bubblewrap), root, sh("echo x >backstay.toml"))


def test_a_command_that_times_out_is_undone(bwrap, opened, root):
    round_trip(opened(bubblewrap), root, call("execute", command="while :; do echo x; sleep 0.01; done >a", timeout=1))


def test_after_a_kill_the_commands_writes_are_still_told_from_a_persons(bwrap, store, root):
    killed = subprocess.Popen([sys.executable, "-c", KILLED, store, root, f"echo x >>a; echo x >>b; {PAUSE}"], cwd=ROOT)
    try:
        until((root / "started").exists)
    finally:
        killed.kill()
        killed.wait()
    for name in ("b", "new"):
        (root / name).write_text("mine")
    with Runtime(store, resources={Sandbox: lambda run: bubblewrap(root)}) as rt:
        assert left(rt.undo(rt.run(agent(sh("unused")), "Work", run_id="killed"))) == {"b"}
    assert [(root / name).read_text() for name in ("a", "b", "new")] == [LINES, "mine", "mine"]


def test_the_trace_needs_no_privileges(bwrap, ordinary, monkeypatch):
    folder, entry = str(ordinary.folder()), ordinary.entry
    # Only root may be able to read this Python, so the tracer becomes the user once it has loaded what it needs.
    switch = f"import ctypes, os, select, signal; os.setgid({entry.pw_gid}); os.setuid({entry.pw_uid})"
    monkeypatch.setattr(launcher, "_BOOT", switch + launcher._BOOT)
    first, *rest, _ = _trial(program("bwrap"))
    argv = [first, "--bind", folder, folder, "--chdir", folder, *rest, "echo x >made; mv made moved"]
    with open(os.memfd_create("log"), "w+b") as file, launcher.traced(argv, file.fileno(), [folder], [], 0) as traced:
        subprocess.run(traced[0], pass_fds=traced[1], check=True)
        file.seek(0)
        log = WriteLog(file.read())
    assert log.marks == [STARTED, ENDED] and not log.shared
    assert log.stamps.keys() == {f"{folder}/made", f"{folder}/moved"}


@pytest.mark.long
@pytest.mark.parametrize("backend", [local, bubblewrap])
def test_with_no_trace_what_changes_during_a_slow_command_is_left_until_forced(
    bwrap, opened, root, monkeypatch, backend
):
    monkeypatch.setattr(launcher, "can_trace", lambda trial, mounts: False)
    monkeypatch.setattr(attribution, "QUICK_SECONDS", 0.1)
    rt = opened(backend)
    run = meanwhile(rt, root, "echo x >out; PAUSE; sleep 1", "echo mine >b")
    report = rt.undo(run)
    assert left(report) == {"out", "started", "b", "go"} and not report.reverted
    rt.undo(run, force="out")
    assert not (root / "out").exists() and (root / "b").read_text() == "mine\n"


@pytest.mark.long
def test_time_that_a_command_spends_waiting_for_a_processor_does_not_make_it_slow(opened, root, monkeypatch):
    class Starved:
        def status(self):
            return "running"

        def cpu_times(self):
            return 0.01, 0.0, 0.0, 0.0

    sample = process.Stopwatch.sample
    monkeypatch.setattr(process.Stopwatch, "sample", lambda self, members, seconds: sample(self, {Starved()}, seconds))
    round_trip(opened(), root, sh("sleep 1.5; echo x >out"))


def test_a_slow_tool_owns_what_it_wrote_through_its_sandbox(opened, root, monkeypatch):
    @tool
    async def export(sandbox: Use[Sandbox]) -> None:
        """Write a report."""
        await sandbox.write("out/report", b"x")
        (root / "b").write_text("mine")

    monkeypatch.setattr(attribution, "QUICK_SECONDS", -1)
    rt = opened()
    assert left(rt.undo(rt.run(agent(call(export), tools=[export]), "Work"))) == {"b"} and not (root / "out").exists()


def test_the_tracer_changes_nothing_that_a_command_sees(bwrap, opened):
    look = "env | sort; ls /proc/self/fd; grep -E 'Sig(Ign|Blk)|CapEff' /proc/self/status; echo /proc/[0-9]*; exit 7"
    runtimes = [opened(bubblewrap, files=files) for files in (True, False)]
    traced, plain = (results(rt, rt.run(agent(sh(look)), "Work"))[0].text for rt in runtimes)
    assert traced == plain and "[exit code 7]" in traced
