"""Undo for files, in real runs."""

import contextlib
import marshal
import os
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
from types import SimpleNamespace
from typing import Annotated

import pytest

from backstay import DefinitionError, InvalidInput, NotFound, Runtime, Undo, UndoConflict, Use, tool
from backstay.sandbox import Sandbox, bubblewrap, from_exec, local, podman, view
from backstay.testing import call
from backstay.undo.files import scanner
from backstay.undo.files.places import LocalFiles
from tests.components import program
from tests.sandbox.conftest import IMAGE, _podman, bwrap, ordinary, podman_cli, run_here  # noqa: F401
from tests.undo.file_world import agent, edit, sh, tree, without_privileges, write

LINES = "one\ntwo\nthree\nfour\nfive\n"
MUCH_LATER = SimpleNamespace(time_ns=lambda: 2**62)  # so that a scan trusts the times of every file
UPHEAVAL = (
    "echo more >>a; rm -rf d; mv b moved; chmod 700 .env; ln -s a link; mkdir -p empty/deeper; "
    "printf '\\0\\377' >d; rm old-link; mkdir old-link"
)


def fill(root):
    (root / "d/e").mkdir(parents=True)
    (root / "d/empty").mkdir(0o700)
    for name in ("a", "b", "d/e/f", ".env"):
        (root / name).write_text(LINES)
    (root / "d/binary").write_bytes(bytes(range(256)))
    (root / "old-link").symlink_to("nowhere")
    return root


@pytest.fixture
def root(tmp_path):
    return fill(tmp_path / "root")


@pytest.fixture
def opened(root, store):
    with contextlib.ExitStack() as stack:

        def runtime(backend=local, path=store, **settings):
            resources = {Sandbox: lambda run: backend(root)}
            return stack.enter_context(Runtime(path, resources=resources, undo=Undo(**settings)))

        yield runtime


@pytest.fixture
def rt(opened):
    return opened()


def did(rt, *script, **options):
    return rt.run(agent(*script), "Work", **options)


def results(rt, run):
    return [message for message in rt.messages(run.thread) if message.role == "tool"]


def refused(rt, run, root, **options):
    left = tree(root)
    with pytest.raises(UndoConflict) as caught:
        rt.undo(run, **options)
    assert tree(root) == left
    return {item.target: item.reason for item in caught.value.conflicts}


def caveats(report):
    return "\n".join(item.reason for item in report.irreversible)


def round_trip(rt, root, *script):
    start = tree(root)
    run = did(rt, *script)
    left = tree(root)
    report = rt.undo(run)
    assert left != start == tree(root) and not (report.partial or report.irreversible)
    assert not rt.redo(run).partial and tree(root) == left
    return run, {item.target for item in report.reverted}


def test_all_that_the_tools_did_goes_back_and_comes_again(rt, root):
    _, targets = round_trip(rt, root, write("new/deep/file", "x"), edit("a", "two", "2"), sh(UPHEAVAL))
    assert {"new", "new/deep/file", "a", ".env", "d/empty", "link"} < targets


def test_a_bare_runtime_undoes_with_no_agent_and_no_sandbox(rt, root, store):
    start, run = tree(root), did(rt, sh(UPHEAVAL))
    with Runtime(store, undo=Undo(files=False, max_file_bytes=1)) as bare:
        bare.undo(run.id)
    assert tree(root) == start


@pytest.mark.parametrize("by", ["a person", "another run"])
def test_later_edits_to_other_files_and_other_lines_stay(rt, root, by):
    run, later = did(rt, edit("a", "one", "1")), "sed -i s/five/5/ a; echo mine >b"
    did(rt, sh(later)) if by == "another run" else subprocess.run(later, shell=True, cwd=root)
    (root / "a").chmod(0o600)
    rt.undo(run)
    assert tree(root)["a"] == ("file", 0o600, b"one\ntwo\nthree\nfour\n5\n") and (root / "b").read_text() == "mine\n"


def test_a_later_edit_of_the_same_line_is_a_conflict_and_force_keeps_what_it_overwrites(rt, root):
    run = did(rt, edit("a", "one", "1"), write("new", "x"))
    (root / "a").write_text(mine := LINES.replace("one", "mine"))
    assert refused(rt, run, root) == {"a": "It has been changed since, and the changes overlap near line 1."}
    rt.undo(run, force="a")
    assert (root / "a").read_text() == LINES
    rt.redo(run)
    assert (root / "a").read_text() == mine


@pytest.mark.parametrize("damage", ["removed", "garbled"])
def test_missing_contents_are_a_refusal_even_when_forced(rt, root, tmp_path, damage):
    run, folder = did(rt, edit("a", "one", "1")), tmp_path / "agents.db-files"
    shutil.rmtree(folder) if damage == "removed" else (folder / "contents.db").write_bytes(b"garbage" * 999)
    assert {"removed": "are gone", "garbled": "cannot be used"}[damage] in refused(rt, run, root, force=True)["a"]


def test_a_write_does_not_run_if_the_state_before_cannot_be_saved(rt, root, tmp_path):
    start = tree(root)
    (tmp_path / "agents.db-files").touch()
    run = did(rt, write("a", "x"), sh("rm b"))
    assert [result.outcome for result in results(rt, run)] == ["not_started"] * 2 and tree(root) == start


@pytest.mark.parametrize("limit", [{"max_files": 5}, {"max_tree_bytes": 100}])
def test_too_large_a_tree_stops_a_command_but_no_file_tool(opened, root, limit):
    rt = opened(**limit)
    command, written = results(rt, did(rt, sh("rm b"), write("a", "x")))
    assert f"Undo({next(iter(limit))}=)" in command.text and (root / "b").exists() and written.outcome == "ok"


def test_a_command_that_takes_the_tree_over_the_limit_is_listed_as_irreversible(opened):
    rt = opened(max_files=12)
    assert "could not be recorded" in caveats(rt.undo(did(rt, sh("touch 1 2 3 4 5 6"))))


def test_a_file_tool_does_not_scan_and_is_covered_in_a_bulky_folder(rt, root, monkeypatch):
    monkeypatch.delattr(scanner.Scan, "run")
    (root / "node_modules").mkdir()
    (root / "alias").symlink_to("a")
    _, targets = round_trip(rt, root, write("node_modules/x/y.js", "x"), edit("alias", "one", "1"), write("../no", ""))
    assert targets == {"node_modules/x", "node_modules/x/y.js", "a"}


def test_names_that_are_not_text_go_back_and_cannot_pass_for_two_lines(rt, root):
    for name in (b"caf\xe9", b"two\nlines", b"100%25", "é".encode()):
        (root / "d" / os.fsdecode(name)).write_text("x")
    os.symlink(b"\xff", root / "d/odd-link")
    _, targets = round_trip(rt, root, sh("rm -r d"))
    assert {"d/é", "d/100%25", "'d/two\\nlines'", "'d/caf\\udce9'"} < targets


def test_a_new_folder_stays_for_a_persons_file(rt, root):
    start, run = tree(root), did(rt, write("new/deep/theirs", "x"))
    (root / "new/mine").touch()
    rt.undo(run)
    assert tree(root).keys() - start.keys() == {"new", "new/mine"}


def test_a_folder_with_a_persons_file_never_makes_way_for_a_file(rt, root):
    run = did(rt, sh("rm a; mkdir a"))
    (root / "a/mine").touch()
    assert "holds mine" in refused(rt, run, root, force=True)["a"]


def test_a_file_whose_folder_a_person_deleted_comes_back_only_when_forced(rt, root):
    run = did(rt, sh("rm d/e/f"))
    shutil.rmtree(root / "d")
    assert "has been deleted" in refused(rt, run, root)["d/e/f"]
    assert not rt.undo(run, force=True).partial and (root / "d/e/f").read_text() == LINES


def test_a_place_that_is_already_as_it_was_is_left_alone(rt, root):
    run = did(rt, write("a", "x"), write("new", "x"))
    (root / "a").write_text(LINES)
    (root / "new").unlink()
    assert [item.reason for item in rt.undo(run).reverted] == ["It was already so."] * 2


@pytest.mark.parametrize("swapped", ["d", "."])
def test_a_link_that_has_taken_a_folders_place_is_not_followed(rt, root, tmp_path, swapped):
    run = did(rt, edit("d/e/f", "one", "1"))
    (root / swapped).rename(outside := tmp_path / "outside")
    (root / swapped).symlink_to(outside)
    assert refused(rt, run, outside, force=True).keys() == {"d/e/f"}


def test_an_edit_between_the_plan_and_the_write_survives_and_the_undo_can_go_on(rt, root, monkeypatch):
    run, put = did(rt, edit("a", "one", "1")), LocalFiles.put
    with monkeypatch.context() as patch:
        patch.setattr(LocalFiles, "put", lambda *given: (root / "a").write_text("1\ntwo\n") and put(*given))
        assert rt.undo(run).partial and (root / "a").read_text() == "1\ntwo\n"
    assert not rt.undo(run).partial and (root / "a").read_text() == "one\ntwo\n"


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(rt, root, monkeypatch):
    monkeypatch.setattr(scanner, "time", MUCH_LATER)
    round_trip(rt, root, sh("touch -r a ../time; echo ONE 1<>a; touch -r ../time a"))


def test_an_edit_within_one_tick_of_the_file_systems_clock_is_seen(rt, root, monkeypatch):
    def frozen(rows, version):
        return marshal.dumps([(*row[:2], 2**63, 0, *row[4:]) if len(row) == 6 else row for row in rows], version)

    monkeypatch.setattr(scanner, "marshal", SimpleNamespace(dumps=frozen, loads=marshal.loads))
    round_trip(rt, root, sh("echo ONE 1<>a"))


def test_a_scan_reads_only_what_changed_also_after_a_restart(opened, root, monkeypatch):
    monkeypatch.setattr(scanner, "time", MUCH_LATER)
    did(opened(), sh("true"))
    names, read = [], LocalFiles.read
    monkeypatch.setattr(LocalFiles, "read", lambda disk, folder, name: names.append(name) or read(disk, folder, name))
    did(opened(), sh("echo more >>a"))
    assert names == ["a"]


def test_hard_links_get_their_contents_back_and_pipes_and_sockets_are_only_named(rt, root, monkeypatch):
    os.link(root / "a", root / "twin")
    os.mkfifo(root / "pipe")
    monkeypatch.chdir(root)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")
        assert round_trip(rt, root, sh("echo more >>a"))[1] == {"a", "twin"}
    report = rt.undo(did(rt, sh("rm pipe socket")))
    assert not report.reverted and caveats(report).count("is a pipe, a socket or a device") == 2


@pytest.mark.long
def test_read_only_and_unreadable_places_as_an_ordinary_user(tmp_path):
    without_privileges("tests.undo.file_modes", tmp_path)


def test_a_file_over_the_cap_is_named_and_never_deleted(opened, root):
    (root / "large").write_bytes(b"x" * 2000)
    rt = opened(max_file_bytes=1000)
    report = rt.undo(did(rt, sh("mv large moved")))
    assert caveats(report).count("over the size cap") == 2 and (root / "moved").exists()
    run = did(rt, sh("mv moved a"))
    assert "size cap" in refused(rt, run, root)["a"]
    rt.undo(run, force=True)
    assert (root / "a").read_text() == LINES
    rt.redo(run)
    assert (root / "a").read_bytes() == b"x" * 2000


def test_git_and_bulky_folders_are_left_alone_and_named_if_they_changed(opened, root):
    subprocess.run([program("git"), "init", "-q"], cwd=root, check=True)
    (root / "d/target/deep").mkdir(parents=True)
    rt = opened(bulky=["target/"])
    assert rt.undo(did(rt, sh("cat .git/HEAD >.gitignore; ls d/target"))).irreversible == ()
    run = did(rt, sh("git add a; touch d/target/deep/built"))
    left, report = tree(root), rt.undo(run)
    assert sorted(item.reason.split()[0] for item in report.irreversible) == [".git", "d/target"] and tree(root) == left


@pytest.mark.parametrize("name", [".git", "venv"])
def test_a_bulky_folder_under_a_new_name_is_never_deleted(rt, root, name):
    (root / name / "inner").mkdir(parents=True)
    (root / name / "work").write_text("years of it")
    report = rt.undo(did(rt, sh(f"touch {name}/inner/x; mkdir old; mv {name} old/copy; mv d moved")))
    assert (root / "old/copy/work").exists() and "old/copy may have changed" in caveats(report)
    assert (root / "d/e/f").exists() and not (root / "moved").exists()


def test_a_new_folder_in_a_deleted_bulky_ones_stead_is_taken_back(rt, root):
    (root / "venv/lib").mkdir(parents=True)
    rt.undo(did(rt, sh("rm -r venv; mkdir -p env/lib")))
    assert not (root / "env").exists()


def test_git_does_not_pick_up_the_kept_contents(opened, root):
    did(opened(path=root / "agents.db"), sh("true"))
    listed = run_here(f"cd {root}; {program('git')} init -q; git status --short")
    assert b".env" in listed and b"agents.db-files" not in listed


def test_a_command_that_a_view_refuses_keeps_nothing(opened, tmp_path):
    rt = opened(lambda root: view(local(root)))
    assert not rt.undo(did(rt, sh("rm a"))).irreversible and not (tmp_path / "agents.db-files").exists()


def test_a_bulky_folder_too_large_to_check_is_named_if_the_command_names_it(rt, root, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_STAMPED", 1)
    (root / "venv/a/b/c").mkdir(parents=True)
    assert caveats(rt.undo(did(rt, sh("true"), sh("touch venv/a/b/c/d")))).count("venv may have changed") == 1


def test_a_preview_has_bounded_diffs_and_changes_nothing(rt, root):
    run = did(rt, sh("seq 200000 >long; sed -i s/two/2/ a; chmod 600 b; printf '\\0' >d/binary; ln -sf b old-link"))
    left, mode = tree(root), tree(root)["a"][1]
    diffs = {item.target: item.diff for item in rt.undo(run, dry_run=True).reverted}
    assert tree(root) == left and "-2\n+two" in diffs["a"] and "-1\n-2" in diffs["long"] and len(diffs["long"]) < 21_000
    assert diffs["b"] == f"[file, mode 600 -> file, mode {mode:o}]" and diffs["d/binary"] == "[1 bytes -> 256 bytes]"
    assert diffs["old-link"] == "[link to b -> link to nowhere]"


def test_a_users_own_tool_is_covered_in_each_of_its_sandboxes(root, store, tmp_path):
    @tool
    async def copy(source: Use[Annotated[Sandbox, "source"]], target: Use[Annotated[Sandbox, "target"]]) -> None:
        """Move a file."""
        await target.write("g", await source.read("a"))
        await source.delete("a")

    start = tree(root)
    resources = {Annotated[Sandbox, "source"]: lambda run: local(root), Sandbox: lambda run: local(root)}
    with Runtime(store, resources=resources | {Annotated[Sandbox, "target"]: lambda run: local(root / "d/e")}) as rt:
        report = rt.undo(rt.run(agent(call(copy), tools=[copy]), "Work"))
    assert sorted(item.target for item in report.reverted) == ["a", "d/e/g"] and tree(root) == start


def test_stores_in_the_root_are_never_scanned(opened, root):
    script = "import backstay; backstay.Runtime('theirs.db').runs()"
    rt = opened(path=root / "agents.db")
    run = did(rt, write("b", "x"), sh(f'{sys.executable} -c "{script}"; echo more >>a'))
    assert (root / "theirs.db").exists() and [action.targets for action in rt.actions(run)] == [("b",), ("a",)]


def test_a_database_that_the_host_has_open_keeps_its_locks(rt, root):
    probe = "import sqlite3; sqlite3.connect('app.db', timeout=0).execute('BEGIN IMMEDIATE')"
    with contextlib.closing(sqlite3.connect(root / "app.db")) as db:
        db.executescript("CREATE TABLE t (x); BEGIN IMMEDIATE")
        run = did(rt, sh(f'{sys.executable} -c "{probe}"; touch app.db'))
    assert "database is locked" in results(rt, run)[0].text and "held open" in caveats(rt.undo(run))


def test_in_bubblewrap_every_writable_folder_is_covered_and_the_contents_are_out_of_reach(bwrap, opened, root):  # noqa: F811
    (extra := root.with_name("extra")).mkdir()
    box = bubblewrap(root, write=[extra])
    did(opened(lambda root: box, root / "agents.db", files=False), sh("mkdir agents.db-files/planted"))
    rt, start = opened(lambda root: box, root / "agents.db"), tree(root / "d")
    run = did(rt, sh(f"rm -r d; touch {extra}/made; ls agents.db-files"))
    assert results(rt, run)[0].text == "[exit code 0]" and not (root / "agents.db-files/planted").exists()
    assert f"{extra}/made" in [item.target for item in rt.undo(run).reverted]
    assert tree(root / "d") == start and tree(extra) == {}


@pytest.mark.long
def test_a_podman_mount_is_covered_with_its_owners(podman_cli, ordinary, store):  # noqa: F811
    root = fill(ordinary.folder())
    for path in root.rglob("*"):
        os.chown(path, ordinary.entry.pw_uid, ordinary.entry.pw_gid, follow_symlinks=False)
    box = podman(name="undo", image=IMAGE, mounts={root: "/work"})
    with Runtime(store, resources={Sandbox: lambda run: box}) as rt:
        run, targets = round_trip(rt, root, write("new/file", "x"), sh(UPHEAVAL))
        rt.undo(run)
    assert "new/file" in targets and {path.lstat().st_uid for path in root.rglob("*")} == {ordinary.entry.pw_uid}


def test_with_no_host_folder_the_file_tools_are_covered_through_the_sandbox(opened, root, store):
    rt = opened(lambda root: from_exec(run_here, str(root)))
    run = did(rt, edit("a", "one", "1"), write("new/file", "x"), write("./~x", "x"), sh("rm b"))
    (root / "a").write_text("1\ntwo\n")
    with Runtime(store) as bare:
        assert "not available" in refused(bare, run.id, root)["a"]
    report = rt.undo(run)
    assert (root / "a").read_text() == "one\ntwo\n" and tree(root / "new") == {} and not (root / "~x").exists()
    assert "not a folder of this machine" in caveats(report) and "new folder new stays" in caveats(report)


def test_a_starting_snapshot_is_written_out_with_what_it_lacks(opened, root, tmp_path):
    start = tree(root)
    (root / "node_modules").mkdir()
    (root / "large").write_bytes(b"x" * 2000)
    rt = opened(snapshots=True, max_file_bytes=1000)
    run = did(rt, sh(UPHEAVAL), thread="t")
    assert rt.checkout(run, tmp_path / "then") == ["large is over the size cap", "node_modules is a bulky folder"]
    assert tree(tmp_path / "then") == start
    with pytest.raises(InvalidInput, match="new or an empty folder"):
        rt.checkout(run, root)
    opened(keep_days=0).gc()
    with pytest.raises(NotFound, match="keep_days"):
        rt.checkout(run, tmp_path / "late")
    assert not (tmp_path / "late").exists()


def test_contents_are_stored_once_and_go_with_the_last_thread_that_needs_them(rt, root, tmp_path):
    for name in "xyz":
        (root / name).write_bytes(random.Random(0).randbytes(1_000_000))
    start, file = tree(root), tmp_path / "agents.db-files/contents.db"
    did(rt, sh("true"), thread="first")
    run = did(rt, sh("rm x y z"), thread="second")
    rt.delete("first")
    assert rt.gc() == 0 and 1_000_000 < file.stat().st_size < 1_200_000
    rt.undo(run)
    rt.delete("second")
    assert tree(root) == start and file.stat().st_size < 100_000


def test_gc_applies_the_retention_but_spares_a_call_that_is_running(opened, root):
    rt, eager = opened(), opened(keep_days=0)
    (root / "old").write_bytes(random.Random(0).randbytes(100_000))
    old, freed = did(rt, sh("rm old")), []

    @tool
    def tidy(sandbox: Use[Sandbox]) -> None:
        """Delete a file while another runtime collects."""
        (root / "a").unlink()
        freed.append(eager.gc())

    rt.undo(rt.run(agent(call(tidy), tools=[tidy]), "Work"))
    assert (root / "a").read_text() == LINES and freed[0] > 90_000
    assert "keep_days" in refused(rt, old, root)["old"]


def test_with_files_off_nothing_is_kept(opened, tmp_path):
    rt = opened(files=False)
    report = rt.undo(did(rt, write("a", "x")))
    assert report.irreversible and not report.reverted and rt.gc() == 0 and not (tmp_path / "agents.db-files").exists()


@pytest.mark.parametrize(
    "settings",
    [
        *({"files": "no"}, {"files": False, "snapshots": True}, {"keep_days": -1}, {"max_files": 0}),
        *({"bulky": ["a/b"]}, {"bulky": ["*.egg"]}, {"bulky": None}, {"max_file_bytes": 2**40}),
    ],
    ids=str,
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(DefinitionError, match=next(iter(settings))):
        Undo(**settings)
