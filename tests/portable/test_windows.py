"""What only Windows does. These run nowhere else."""

import _winapi
import os
import stat
import sys

import psutil
import pytest
import win32api

from backstay import Agent
from backstay.guard.commands import is_simple
from backstay.integrations.mcp import McpServer
from backstay.sandbox import SandboxError, local
from backstay.sandbox.windows import files
from backstay.testing import ScriptedModel, call
from tests.components import ROOT
from tests.portable.world import contents, is_gone, results
from tests.undo.file_world import agent, edit, write
from tests.waiting import until


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(files, "BUSY_SECONDS", 0)


async def test_a_path_is_understood_however_it_is_written(root):
    box = local(root)
    await box.write("src\\Main.py", b"1")
    whole = str(root / "src" / "Main.py")
    for path in (whole, whole.lower(), whole.replace("\\", "/"), ".\\SRC\\main.PY", "src\\..\\src/Main.py"):
        assert await box.resolve(path) == "src/Main.py"
    await box.write("SRC/MAIN.PY", b"2")
    assert contents(root) == {"src": False, "src/Main.py": b"2"}


@pytest.mark.parametrize(
    "path",
    [
        *("..\\out", "a\\..\\..\\out", "{root}\\..\\out", "{root}-out", "{drive}out", "\\out", "\\\\?\\{parent}\\out"),
        *("NUL", "a/con.txt", "Aux .tar.gz", "COM¹", "conout$", "a:stream", "a::$DATA", ".git::$INDEX_ALLOCATION/a"),
        *("a.", "a ", ".git./config", ".. /out", "backstay.toml ", "what?", "a|b"),
    ],
)
async def test_a_name_that_would_mean_something_else_is_refused(root, path):
    with pytest.raises(SandboxError, match=r"^invalid_path"):
        await local(root).write(path.format(root=root, drive=root.drive, parent=root.parent), b"")
    assert contents(root.parent) == {root.name: False}


async def test_a_short_name_is_no_way_around_a_protection(root):
    (root / ".git").mkdir()
    short = os.path.basename(win32api.GetShortPathName(str(root / ".git")))
    with pytest.raises(SandboxError, match=r"^permission_denied"):
        await local(root).write(f"{short}/config", b"")


async def test_a_junction_does_not_lead_out_of_the_root(root, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").touch()
    try:
        _winapi.CreateJunction(str(outside), str(root / "door"))
    except OSError as error:
        pytest.skip(f"no junction can be made here, as under Wine 8: {error}")
    box = local(root)
    assert [entry.kind for entry in await box.entries()] == ["link"]
    with pytest.raises(SandboxError, match=r"^invalid_path"):
        await box.read("door/secret")
    files.remove_tree(str(root))
    assert contents(outside) == {"secret": b""}


def test_a_long_path_is_written_and_undone(rt, root):
    run = rt.run(agent(write("/".join(["a" * 100] * 4), "deep")), "Work")
    assert results(rt, run)[0].startswith("Made")
    assert not rt.undo(run).partial and contents(root) == {}


def test_a_file_that_is_open_elsewhere_is_left_whole_until_it_is_closed(rt, root, impatient):
    (root / "sheet").write_bytes(b"one")
    with (root / "sheet").open("rb"):
        refused = rt.run(agent(edit("sheet", "one", "two")), "Work")
    assert "Another program has it open" in results(rt, refused)[0] and contents(root) == {"sheet": b"one"}
    run = rt.run(agent(edit("sheet", "one", "two")), "Work")
    with (root / "sheet").open("rb"):
        report = rt.undo(run)
    assert report.partial and "Another program has it open" in str(report) and contents(root) == {"sheet": b"two"}
    assert not rt.undo(run).partial and contents(root) == {"sheet": b"one"}


async def test_a_write_waits_for_a_reader_that_soon_lets_go(root, monkeypatch):
    (root / "sheet").write_bytes(b"one")
    with (root / "sheet").open("rb") as reader:
        succeeds = files._succeeds
        monkeypatch.setattr(files, "BUSY_SECONDS", 120)
        monkeypatch.setattr(files, "_succeeds", lambda operation: succeeds(operation) or reader.close())
        await local(root).write("sheet", b"two")
        assert reader.closed and contents(root) == {"sheet": b"two"}


async def test_a_read_only_file_is_refused_and_a_hidden_one_stays_hidden(root):
    for name in ("locked", "hidden"):
        (root / name).touch()
    (root / "locked").chmod(0o444)
    win32api.SetFileAttributes(str(root / "hidden"), stat.FILE_ATTRIBUTE_HIDDEN)
    with pytest.raises(SandboxError, match=r"^permission_denied"):
        await local(root).write("locked", b"new")
    await local(root).write("hidden", b"new")
    assert (root / "hidden").stat().st_file_attributes & stat.FILE_ATTRIBUTE_HIDDEN


async def test_commands_run_in_cmd_one_line_at_a_time(root):
    result = await local(root, env={"Greeting": "hello"}).execute('echo %GREETING% "a b"& exit 4')
    assert (result.exit_code, result.output.strip()) == (4, 'hello "a b"')
    with pytest.raises(SandboxError, match="one line"):
        await local(root).execute("echo a\necho b")


@pytest.mark.parametrize("command", ["git log '& echo x'", "git log \\| more", "git log %MORE%", "gi^t log"])
def test_what_cmd_would_split_or_expand_is_no_simple_command(command):
    assert is_simple("git log -n 3") and not is_simple(command)


def test_a_stdio_server_is_found_as_a_batch_file_and_ends_with_the_runtime(rt, tmp_path):
    script = ROOT / "tests" / "portable" / "mcp_server.py"
    (tmp_path / "npx.cmd").write_text(f'@"{sys.executable}" "{script}"\n')
    server = McpServer("family", command="npx", env={"PATH": f"{tmp_path};{os.environ['PATH']}"}, connect_timeout=250)
    model = ScriptedModel([call("family__echo", text="pids"), lambda request: request.messages[-1].text])
    pids = rt.run(Agent("host", model=model, tools=[server]), "Go").output.split()[1:]
    family = [psutil.Process(int(pid)) for pid in pids]
    rt.close()
    assert len(family) == 2 and until(lambda: all(map(is_gone, family)))
