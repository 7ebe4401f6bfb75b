"""Background commands in real runs: their life, their network, and what undo and recovery say of them."""

import subprocess
import sys
import textwrap

import psutil
import pytest

from backstay import Agent, Runtime
from backstay.sandbox import Sandbox, background_tools, bubblewrap, execute, file_tools, local, start_command
from backstay.testing import ScriptedModel, call
from tests.components import program
from tests.waiting import until


@pytest.fixture(autouse=True)
def no_wait_at_start(monkeypatch):
    monkeypatch.setattr("backstay.sandbox.command_tools.START_SECONDS", 0.01)


@pytest.fixture(params=["local", "bubblewrap"])
def resources(request, root):
    if request.param == "local":
        return {Sandbox: lambda run: local(root)}
    request.getfixturevalue("bwrap")
    return {Sandbox: lambda run: bubblewrap(root)}


def agent(*script, **settings):
    return Agent("coder", model=ScriptedModel(script), tools=[file_tools, execute, background_tools], **settings)


def start(command):
    return call("execute", command=command, background=True)


def output(text, wait=100):
    return call("command_output", id=1, wait=wait, until=text)


def results(rt, run):
    return [message.text for message in rt.messages(run.thread) if message.role == "tool"]


def running_in(root):
    processes = psutil.process_iter(["cwd", "name", "status"])
    return [each.pid for each in processes if each.info["cwd"] == str(root) and each.info["name"] == "sleep"]


def serve_and_fetch(root):
    (root / "page").write_text("hello\n")
    busybox = program("busybox")
    serve = f"exec {busybox} httpd -f -vv -p 127.0.0.1:8123"
    return serve, f"{busybox} wget -q -O - http://127.0.0.1:8123/page"


def test_a_server_is_used_from_later_commands_across_approvals_and_then_stopped(bwrap, root, tmp_path):
    serve, fetch = serve_and_fetch(root)
    coder = agent(
        start(serve + " &"),
        call("execute", command=f"until {fetch} 2>/dev/null; do sleep 0.05; done"),
        output("response:200"),
        call("stop_command", id=1),
        call("execute", command=fetch),
        call("stop_command", id=7),
        "Done.",
        approval="writes",
    )
    with Runtime(tmp_path / "store.db", resources={Sandbox: lambda run: bubblewrap(root)}) as rt:
        run = rt.run(coder, "serve")
        while run.approvals:
            rt.approve(run.approvals[0].id, by="ann")
            run = rt.wait(run)
        started, page, log, stopped, refused, unknown = results(rt, run)
    assert (started, page) == ("[Background command 1 is running]", "hello\n[exit code 0]")
    assert "url:/page" in log and stopped.endswith("[Background command 1 was stopped]")
    assert "refused" in refused and "no background command 7" in unknown


async def test_the_shared_network_reaches_neither_this_machine_nor_another_folder(bwrap, root, tmp_path, port):
    (other := tmp_path / "other").mkdir()
    serve, fetch = serve_and_fetch(root)
    server = await start_command(bubblewrap(root), serve)
    try:
        assert (await bubblewrap(root).execute(f"until {fetch}; do sleep 0.05; done")).exit_code == 0
        assert "refused" in (await bubblewrap(other).execute(fetch)).output
        assert "refused" in (await bubblewrap(root).execute(f"echo >/dev/tcp/127.0.0.1/{port}")).output
    finally:
        await server.stop()


def test_it_ends_with_its_run_and_the_next_run_is_told(resources, root, tmp_path):
    first = agent(start("echo up; sleep 600"), output("up", wait=0.5), "Done.")
    second = agent(
        start("echo up; sleep 600"), output("up", wait=0.5), "Done.", call("execute", command="sleep 9 & echo on"), ""
    )
    with Runtime(tmp_path / "store.db", resources=resources) as rt:
        run = rt.run(first, "go")
        assert running_in(root) == []
        said = results(rt, rt.run(second, "again", thread=run.thread))[-1]
    assert "command 1 is not running any more" in said and "set `background`" in said


@pytest.mark.parametrize("end", ["cancel", "cancel elsewhere", "close"])
def test_it_ends_when_its_waiting_run_does_or_the_runtime_closes(end, root, tmp_path):
    coder = agent(
        start("echo up; sleep 600"), output("up", wait=0.5), call("execute", command="true"), approval="writes"
    )
    resources = {Sandbox: lambda run: local(root)}
    with Runtime(tmp_path / "store.db", resources=resources, drive="own") as rt:
        run = rt.run(coder, "go")
        rt.approve(run.approvals[0].id, by="ann")
        run = rt.resume(run)
        until(lambda: running_in(root))
        if end == "cancel":
            rt.cancel(run)
        elif end == "cancel elsewhere":
            with Runtime(tmp_path / "store.db", resources=resources) as other:
                other.cancel(run.id)
        else:
            rt.close()
        until(lambda: not running_in(root))


@pytest.mark.long
def test_undo_covers_what_it_wrote_after_its_call(resources, root, tmp_path):
    (root / "app.js").write_text("old\n")
    (root / "precious").write_text("kept\n")
    watch = "until grep -q new app.js; do sleep 0.01; done; sleep 1.1; cp app.js bundle.js; rm precious; echo built"
    coder = agent(
        start(f"{watch}; sleep 600"), call("edit_file", path="app.js", old="old", new="new"), output("built"), "Done."
    )
    with Runtime(tmp_path / "store.db", resources=resources) as rt:
        run = rt.run(coder, "go")
        preview = rt.undo(run, dry_run=True)
        doubted = set() if resources[Sandbox](None).walled else {"bundle.js", "precious"}
        assert {each.target for each in preview.skipped} == doubted and not preview.irreversible
        rt.undo(run, force=list(doubted))
    assert {path.name: path.read_text() for path in root.iterdir()} == {"app.js": "old\n", "precious": "kept\n"}


@pytest.mark.long
def test_after_a_kill_it_is_gone_and_both_the_model_and_undo_say_so(bwrap, root, tmp_path):
    script = f"""
        from backstay import Runtime
        from backstay.sandbox import Sandbox, bubblewrap
        from tests.sandbox.test_background import agent, output, start
        rt = Runtime({str(tmp_path / "store.db")!r}, resources={{Sandbox: lambda run: bubblewrap({str(root)!r})}})
        rt.run(agent(start("touch made; sleep 600"), output("never")), "go", run_id="one")
    """
    coder = agent(start("touch made; sleep 600"), output("never"), "Done.")
    with subprocess.Popen([sys.executable, "-c", textwrap.dedent(script)]) as worker:
        try:
            until(lambda: running_in(root))
            with Runtime(tmp_path / "store.db", drive="own") as rt:
                until(lambda: results(rt, rt.get("one")))
        finally:
            worker.kill()
    until(lambda: not running_in(root))
    with Runtime(tmp_path / "store.db", agents=[coder], resources={Sandbox: lambda run: bubblewrap(root)}) as rt:
        run = rt.resume("one")
        assert "is not running any more" in results(rt, run)[-1]
        assert [each.reason for each in rt.undo(run).irreversible] == [
            "It was cut off, and what it changed is not known."
        ]


def test_a_ninth_is_refused(root, tmp_path):
    coder = agent([start(f"sleep 60{n}") for n in range(9)], "Done.")
    with Runtime(tmp_path / "store.db", resources={Sandbox: lambda run: local(root)}) as rt:
        assert "8 background commands are running" in results(rt, rt.run(coder, "go"))[-1]
