import asyncio
import json

import psutil
import pytest

from backstay import UndoConflict
from backstay.sandbox import Sandbox, SandboxError, ThreadFolders, local, view
from backstay.stores import backup
from backstay.testing import call
from backstay.testing.sandbox import CHECKS, check_sandbox
from backstay.undo.files.locks import locked, locks_for
from tests.portable.world import contents, is_gone, python, results
from tests.undo.file_world import agent, edit, sh, write
from tests.waiting import until


async def test_the_file_operations_conform(root):
    checks = list(CHECKS[: CHECKS.index("commands_run_or_are_refused") + 1])
    assert await check_sandbox(view(local(root), write=["."])) == checks


def test_the_file_tools_are_undone_and_redone_around_a_persons_edit(rt, root):
    (root / "prices.txt").write_bytes("café 1\r\ntea 2\r\n\x1a\r\nmilk 3\r\n".encode("cp1252"))
    script = [edit(str(root / "prices.txt"), "café 1\ntea 2", "café 9\ntea 2"), write("new/deep/ü.txt", "a\nb\n")]
    run = rt.run(agent(*script, call("grep", pattern="b", glob="*.txt")), "Work")
    assert results(rt, run)[-1] == "new/deep/ü.txt:2:b"
    (root / "prices.txt").write_bytes((root / "prices.txt").read_bytes().replace(b"milk 3", b"milk 4"))
    left = contents(root)
    assert left["prices.txt"] == b"caf\xe9 9\r\ntea 2\r\n\x1a\r\nmilk 4\r\n" and left["new/deep/ü.txt"] == b"a\nb\n"
    assert not rt.undo(run).partial
    assert contents(root) == {"prices.txt": b"caf\xe9 1\r\ntea 2\r\n\x1a\r\nmilk 4\r\n"}
    assert not rt.redo(run).partial and contents(root) == left


def test_an_undo_refuses_to_lose_a_persons_edit(rt, root):
    run = rt.run(agent(write("notes", "the agent's")), "Work")
    (root / "notes").write_text("mine")
    with pytest.raises(UndoConflict):
        rt.undo(run)
    assert contents(root) == {"notes": b"mine"}


def test_what_a_command_did_is_undone(rt, root):
    (root / "gone").mkdir()
    for name in ("gone/run.bat", "locked", "case.txt", "swap"):
        (root / name).write_bytes(name.encode())
    (root / "locked").chmod(0o444)
    start = contents(root)
    code = (
        "import os; os.remove('gone/run.bat'); os.rmdir('gone'); os.chmod('locked', 0o644); os.remove('locked'); "
        "os.rename('case.txt', 'x'); os.rename('x', 'CASE.txt'); "  # Wine 8 ignores a rename that changes only case.
        "os.remove('swap'); os.mkdir('swap'); "
        "open('made', 'w').close(); os.chmod('made', 0o444); print('done'); raise SystemExit(3)"
    )
    run = rt.run(agent(sh(python(code))), "Work")
    assert "done" in results(rt, run)[0] and "3" in results(rt, run)[0]
    assert set(contents(root)) == {"CASE.txt", "swap", "made"}
    assert not rt.undo(run, force=True).partial  # On a busy machine, it is not known who made the changes.
    assert contents(root) == start and not (root / "locked").stat().st_mode & 0o222


async def test_a_cancelled_command_leaves_no_process(root):
    code = "import os, time; print(os.getpid(), 'up', flush=True); time.sleep(600)"
    output = asyncio.Queue()
    running = asyncio.create_task(local(root).execute(python(code) + " && echo never", on_output=output.put_nowait))
    seen = ""
    while "up" not in seen:
        seen += await output.get()
    child = psutil.Process(int(seen.split()[0]))
    running.cancel()
    await asyncio.wait([running])
    until(lambda: is_gone(child))


@pytest.mark.parametrize("path", [".git/config", ".GIT/config", "Backstay.TOML", "agents.db", "AGENTS.DB-wal"])
async def test_protected_files_are_protected_in_any_case(runtime, root, path):
    (root / ".git").mkdir()
    await asyncio.to_thread(runtime, store=root / "agents.db")
    with pytest.raises(SandboxError, match=r"^permission_denied"):
        await local(root).write(path, b"")


def test_a_threads_folder_is_deleted_with_its_read_only_files(runtime, tmp_path):
    folders = ThreadFolders(tmp_path / "threads", backend=local)
    rt = runtime(resources={Sandbox: folders})
    run = rt.run(agent(write("a/b", "")), "Work")
    (folders.folder(run.thread) / "a" / "b").chmod(0o444)
    rt.delete(run.thread)
    assert contents(tmp_path / "threads") == {}


def test_a_backup_opens(rt, runtime, store, root, tmp_path):
    run = rt.run(agent(write("made", "")), "Work")
    backup(store, tmp_path / "copy.db")
    assert runtime(store=tmp_path / "copy.db").undo(run.id).reverted and contents(root) == {}


async def test_nested_folders_exclude_each_other_and_siblings_do_not(root, monkeypatch):
    monkeypatch.setattr("backstay.undo.files.locks._NOTIFY_AFTER_SECONDS", 0.001)
    for name in "ab":
        (root / name).mkdir()
    waits = asyncio.Event()

    async def lock_the_root():
        async with locked(locks_for([str(root)]), waits.set):
            pass

    async with locked(locks_for([str(root / "a")])), locked(locks_for([str(root / "b")])):
        outer = asyncio.create_task(lock_the_root())
        await asyncio.wait([outer, asyncio.create_task(waits.wait())], return_when="FIRST_COMPLETED")
        assert not outer.done()
    await outer


def test_a_notebook_is_converted_in_a_child_process(rt, root):
    cell = {"cell_type": "code", "source": ["print('größe')"], "metadata": {}, "outputs": []}
    (root / "n.ipynb").write_text(json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [cell]}))
    (shown,) = results(rt, rt.run(agent(call("read_file", path="n.ipynb")), "Read"))
    assert "print('größe')" in shown and "cell_type" not in shown
