"""The tools in real runs."""

import subprocess
import sys
import threading

import pytest

from backstay import Agent, Runtime
from backstay.sandbox import Sandbox, ThreadFolders, bubblewrap, execute, file_tools, local, view
from backstay.testing import ScriptedModel, call
from tests.waiting import until


def agent(*script, **settings):
    return Agent("coder", model=ScriptedModel(script), tools=[*file_tools, execute], **settings)


def results(rt, run):
    return [message for message in rt.messages(run.thread) if message.role == "tool"]


def test_a_failing_test_is_fixed_inside_bubblewrap_with_the_store_in_the_root(bwrap, root):
    (root / "shop.py").write_bytes(b"def total(prices):\r\n    return max(prices)\r\n")
    (root / "test_shop.py").write_text("from shop import total\n\ndef test_total():\n    assert total([1, 2]) == 3\n")
    test = call("execute", command=f"{sys.executable} -B -m pytest -q --disable-plugin-autoload test_shop.py")
    coder = agent(
        test,
        [call("grep", pattern="def total"), call("read_file", path="agents.db")],
        call("edit_file", path="shop.py", old="):\n    return max", new="):\n    return sum"),
        test,
        call("execute", command="cat agents.db agents.db-wal"),
        "Fixed.",
    )
    resources = {Sandbox: lambda run: bubblewrap(root, read=[sys.prefix, sys.base_prefix])}
    with Runtime(root / "agents.db", resources=resources) as rt:
        run = rt.run(coder, "Fix the failing test")
        failing, found, store, _, passing, cat = results(rt, run)
    assert run.output == "Fixed."
    assert "1 failed" in failing.text and "1 passed" in passing.text
    assert found.text == "shop.py:1:def total(prices):"
    assert store.outcome == "failed" and store.text.startswith("permission_denied: ")
    assert cat.text.count("Permission denied") == 2
    assert (root / "shop.py").read_bytes() == b"def total(prices):\r\n    return sum(prices)\r\n"


def test_a_stale_overwrite_is_refused_after_a_restart(root, tmp_path):
    coder = agent(call("read_file", path="f"), "Read.", call("write_file", path="f", content="mine"), "Done.")
    for text in ("first", "a person's edit"):
        (root / "f").write_text(text)
        with Runtime(tmp_path / "agents.db", resources={Sandbox: lambda run: local(root)}) as rt:
            last = results(rt, rt.run(coder, "Go on", thread="one"))[-1]
    assert last.text.startswith("file_changed: ") and (root / "f").read_text() == "a person's edit"


def test_an_image_reaches_the_model_and_a_view_runs_no_command(root, tmp_path):
    (root / "a.png").write_bytes(png := b"\x89PNG\r\n\x1a\n\0\0")
    coder = agent(call("read_file", path="a.png"), call("execute", command="touch ran"), "Done.")
    with Runtime(tmp_path / "agents.db", resources={Sandbox: lambda run: view(local(root))}) as rt:
        image, command = results(rt, rt.run(coder, "Look"))
    assert image.parts[0].data == png
    assert command.outcome == "failed" and not (root / "ran").exists()


def test_an_approval_shows_the_diff(root, tmp_path):
    (root / "f").write_text("a\nb\n")
    tools = [tool for tool in file_tools if tool.name == "edit_file"]
    model = ScriptedModel([call("edit_file", path="f", old="b", new="c"), "Done."])
    with Runtime(tmp_path / "agents.db", resources={Sandbox: lambda run: local(root)}) as rt:
        (approval,) = rt.run(Agent("coder", model=model, tools=tools, approval="writes"), "Edit").approvals
    assert approval.preview.endswith(" a\n-b\n+c") and (root / "f").read_text() == "a\nb\n"


def test_cancelling_a_run_ends_its_command(bwrap, root, tmp_path):
    coder = agent(call("execute", command="flock lock sh -c 'touch up; sleep 100' & wait"), "Done.")
    earlier = set(threading.enumerate())
    with Runtime(tmp_path / "agents.db", resources={Sandbox: lambda run: bubblewrap(root)}) as rt:
        run = rt.start(coder, "Wait")
        until((root / "up").exists)
        rt.cancel(run.id)
        assert rt.wait(run.id).status == "cancelled"
        assert subprocess.run(["flock", "--nonblock", root / "lock", "true"]).returncode == 0
        assert results(rt, run)[0].outcome == "interrupted"
    until(lambda: "backstay-sandbox" not in [thread.name for thread in set(threading.enumerate()) - earlier])


@pytest.mark.parametrize("threads", [("../a", "../A"), ("é" * 150 + "1", "é" * 150 + "2")], ids=["dots", "long"])
def test_each_thread_has_a_folder_that_is_deleted_with_it(bwrap, home, tmp_path, threads):
    (home / "diary").touch()
    folders = ThreadFolders(tmp_path / "folders")
    command = f"ls ..; mkdir -p a/b && ln -s {home} a/link && chmod 0 a/b a"
    with Runtime(tmp_path / "agents.db", resources={Sandbox: folders}) as rt:
        for thread in threads:
            run = rt.run(agent(call("execute", command=command), "Done."), "Work", thread=thread)
            assert results(rt, run)[0].text == f"{folders.folder(thread).name}\n[exit code 0]"
        rt.delete(threads[0])
    assert list((tmp_path / "folders").iterdir()) == [folders.folder(threads[1])]
    assert (home / "diary").exists()
