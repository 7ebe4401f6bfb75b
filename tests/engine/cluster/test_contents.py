"""What undo keeps of files is in the database, so that machines which share no folder all have it."""

import asyncio
import random
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from backstay import Agent, NotFound, Runtime, Undo, stores
from backstay.journal.postgres import file_contents
from backstay.sandbox import Sandbox, execute, file_tools, from_exec, local
from backstay.testing import ScriptedModel, call
from backstay.undo.files import shared_contents
from tests.waiting import until


def reply(request):
    last = request.messages[-1]
    if last.role == "tool":
        return "Done"
    if last.text.startswith("$"):
        return call("execute", command=last.text[1:])
    return call("write_file", path="note", content=last.text)


editor = Agent("editor", model=ScriptedModel(reply), tools=[*{*file_tools, execute}])
EVERYTHING = {"undo": Undo(snapshots=True)}


@pytest.fixture
def root(tmp_path):
    (folder := tmp_path / "work/deep/er").mkdir(parents=True)
    for number in range(12):
        (folder / str(number)).write_text(f"file {number}")
    (tmp_path / "work/note").write_text("old")
    return tmp_path / "work"


@pytest.fixture
def machine(runtime, root):
    return lambda name, **more: runtime(
        name, agents=[editor], **{"resources": {Sandbox: lambda run: local(root)}} | EVERYTHING | more
    )


@pytest.fixture
def rows(postgres_server, store):
    def count():
        tables = (f"{store.rpartition('=')[2]}.file_{name}" for name in ("contents", "parts", "pins"))
        return [postgres_server.execute(f"SELECT count(*) FROM {table}")[0][0] for table in tables]

    return count


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def on_disk(folder, table):
    with closing(sqlite3.connect(folder / "contents.db", timeout=60)) as db:
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_a_remote_sandboxs_write_is_undone_from_another_machine(machine, root, tmp_path):
    remote = from_exec(lambda command: subprocess.run(["sh", "-c", command], stdout=subprocess.PIPE).stdout, str(root))
    (root / "note").unlink()
    with machine("a", resources={Sandbox: lambda run: remote}, undo=Undo()) as first:
        first.run(editor, "one", thread="chat")
        run = first.run(editor, "two", thread="chat")
    assert (root / "note").read_text() == "two"
    shutil.rmtree(tmp_path / "a")
    machine("b", resources={Sandbox: lambda run: remote}).undo(run)
    assert (root / "note").read_text() == "one"


def test_any_machine_reads_files_and_snapshots_that_took_many_writes(machine, root, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_contents, "_BATCH_ITEMS", 3)
    monkeypatch.setattr(file_contents, "_FIND", file_contents._FIND.replace(str(file_contents._PIECE), "1000"))
    (root / "large").write_bytes(random.Random(1).randbytes(2500))
    before = tree(root)
    run = machine("a").run(editor, "$rm -r deep; echo new > note")
    assert on_disk(tmp_path / "a", "contents") == 0
    other = machine("b")
    other.gc()
    assert other.read_file(run.thread, "note") == b"new\n"
    assert (other.checkout(run, tmp_path / "out"), tree(tmp_path / "out")) == ([], before)


def test_a_deletion_on_any_machine_removes_what_no_other_thread_needs(machine, root, tmp_path, rows):
    home, other, before = machine("a"), machine("b"), tree(root)
    gone = home.run(editor, "$echo secret > note")
    (root / "note").write_text("old")
    kept = home.run(editor, "$rm -r deep")
    count = rows()[0]
    other.delete(gone.thread)
    assert 0 < rows()[0] < count
    home.undo(kept)
    assert tree(root) == before
    other.delete(kept.thread)
    assert rows() == [0, 0, 0]
    machine("a").status()
    until(lambda: on_disk(tmp_path / "a", "seen") == 0)


def test_a_scan_does_not_count_on_contents_that_another_machine_released(machine, root):
    home, before = machine("a"), tree(root)
    for _ in range(2):  # A file is taken from the cache only if it was not brand new when it was scanned.
        machine("b").delete(home.run(editor, "$sleep 0.06").thread)
    home.undo(home.run(editor, "$rm -r deep"))
    assert tree(root) == before


def test_a_release_during_a_scan_takes_nothing_from_it(machine, root, monkeypatch):
    home, other, before = machine("a"), machine("b"), tree(root)
    earlier, send = [home.run(editor, "$true").thread], shared_contents.SharedContents._send

    def release_and_send(self, *, is_last):
        if earlier:
            other.delete(earlier.pop())
        send(self, is_last=is_last)

    monkeypatch.setattr(shared_contents.SharedContents, "_send", release_and_send)
    home.undo(home.run(editor, "$rm -r deep"))
    assert tree(root) == before


def test_contents_expire(machine, rows):
    run = machine("a").run(editor, "$echo new > note")
    other = machine("b", undo=Undo(keep_days=1e-9))
    assert other.gc() > 0 and rows() == [0, 0, 0]
    with pytest.raises(NotFound, match="contents are gone"):
        other.read_file(run.thread, "note")


@pytest.mark.parametrize("moved_by", ["the migration", "the next runtime"])
def test_contents_in_a_folder_are_moved_to_the_database(machine, store, root, tmp_path, monkeypatch, moved_by):
    before = tree(root)
    with Runtime(tmp_path / "old.db", resources={Sandbox: lambda run: local(root)}, **EVERYTHING) as old:
        run = old.run(editor, "$rm -r deep; echo new > note")
    with monkeypatch.context() as patch:
        if moved_by == "the next runtime":  # as a store of format 3 has them
            patch.setattr("backstay.undo.migration.move_contents", lambda url: asyncio.sleep(0))
        stores.migrate(tmp_path / "old.db", f"{store}&machine=a&files={tmp_path}/a")
    if moved_by == "the next runtime":
        assert on_disk(tmp_path / "a", "contents")
        machine("a").status()
    until(lambda: on_disk(tmp_path / "a", "contents") == 0)
    other = machine("b")
    other.gc()
    assert other.read_file(run.thread, "note") == b"new\n"
    machine("a").undo(run)
    assert tree(root) == before


def test_a_backup_from_any_machine_has_the_contents(machine, store, root, tmp_path):
    before = tree(root)
    run = machine("a").run(editor, "$rm -r deep")
    stores.backup(f"{store}&files={tmp_path}/b", tmp_path / "copy.db")
    with Runtime(tmp_path / "copy.db") as copy:
        copy.gc()
        copy.undo(run)
    assert tree(root) == before
