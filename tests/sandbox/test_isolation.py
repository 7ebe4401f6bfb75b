"""Isolation holds, on files and servers that the test makes. `local` shows that the same command gets through."""

import asyncio
import collections
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from backstay import Runtime
from backstay.core.errors import DefinitionError
from backstay.journal import location
from backstay.sandbox import SandboxError, SandboxUnavailable, bubblewrap, local, probe_bubblewrap
from backstay.sandbox.folder import Folder
from backstay.sandbox.tools import glob, grep, ls
from tests.waiting import until

pytestmark = pytest.mark.usefixtures("bwrap")


async def works(box, command):
    return (await box.execute(command)).exit_code == 0


async def refused(call):
    with pytest.raises(SandboxError) as caught:
        await call
    return caught.value.code


@pytest.fixture
def store(root, monkeypatch):
    monkeypatch.setattr(location, "_opened", set())
    with Runtime(root / "data/agents.db") as rt:
        rt.create_thread(history=[{"role": "user", "content": "private"}])
        yield rt


async def test_only_the_root_is_writable(root, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "a").write_text("text")
    box = bubblewrap(root, read=shared)
    assert await works(box, f"touch made && grep text {shared}/a")
    assert not await works(box, f"touch {shared}/b")
    await box.execute(f"touch {tmp_path}/beside")
    assert (await box.execute("for d in / /usr /etc /dev; do test -w $d && echo $d; done")).output == ""
    assert (root / "made").exists() and not (shared / "b").exists() and not (tmp_path / "beside").exists()


async def test_there_is_no_home_folder(root, home):
    (home / "diary").write_text("private")
    assert await works(local(root), f"cat ~/diary {home}/diary")
    assert not await works(bubblewrap(root), f"cat ~/diary || cat {home}/diary")
    assert await works(bubblewrap(root, read=["~/diary"]), f"cat {home}/diary")


async def test_there_is_no_network_unless_asked(root, port):
    connect = f"echo >/dev/tcp/127.0.0.1/{port}"
    box = bubblewrap(root)
    assert await works(box.widened(network=True), connect)
    assert not await works(box, connect)


async def test_no_variable_is_inherited_unless_named(root, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "hunter2")
    assert "hunter2" not in (await bubblewrap(root).execute("env; cat /proc/1/environ")).output
    box = bubblewrap(root, env=["SHOP_KEY"]).widened(env={"A": "b c"})
    assert (await box.execute("echo $SHOP_KEY $A")).output == "hunter2 b c\n"


async def test_git_is_read_only_unless_asked(root):
    subprocess.run(["git", "init", "-q", root], check=True)
    box, commit = bubblewrap(root), "git -c user.name=A -c user.email=a@example.com commit --allow-empty -m first"
    assert await works(box, "git status")
    assert not await works(box, f"{commit} || mv .git elsewhere")
    (root / "alias").symlink_to(".git")
    for path in (".git/config", "alias/config", "sub/.git/hooks/pre-commit"):
        assert await refused(box.write(path, b"")) == "permission_denied"
    assert await works(box.widened(write_git=True), commit)


async def test_a_git_link_brings_in_nothing_from_outside(root, home):
    (home / "diary").write_text("private")
    (root / ".git").symlink_to(home)
    assert (await bubblewrap(root).execute("cat .git/diary 2>/dev/null; echo ran")).output == "ran\n"


async def test_widening_gives_a_copy_and_never_narrows(root, home):
    (root / "sub").mkdir()
    box = bubblewrap(root, read=home)
    assert await works(box.widened(write=home, read=root / "sub"), f"touch {home}/a sub/a")
    assert not await works(box, f"touch {home}/b")
    assert [(mount.host, mount.writable) for mount in box.mounts] == [(root, True), (home, False)]


async def test_part_of_the_root_can_be_read_only(root):
    (root / "a/vendor").mkdir(parents=True)
    box = bubblewrap(root, read="a/vendor")
    assert not await works(box, "touch a/vendor/x || mv a b")
    assert await refused(box.write("a/vendor/x", b"")) == "permission_denied"


def test_a_link_in_the_root_is_not_mounted_by_its_own_name(root, home):
    (root / "harmless").symlink_to(home)
    with pytest.raises(DefinitionError, match=f"If you mean {home}"):
        bubblewrap(root).widened(read="harmless")


async def test_a_path_that_is_a_link_is_there_by_both_names(root, home, tmp_path):
    (home / "tool").touch()
    (tmp_path / "link").symlink_to(home)
    assert await works(bubblewrap(root, read=tmp_path / "link"), f"cat {home}/tool {tmp_path}/link/tool")


async def test_commands_cannot_reach_a_store_in_the_root(root, store):
    box = bubblewrap(root)
    assert await works(local(root), "grep -r private data")
    assert "private" not in (await box.execute("cat data/*")).output
    for command in ("echo x >data/agents.db", "echo x >data/agents.db-journal", "rm data/agents.db-wal", "mv data d"):
        assert not await works(box, command)
    assert not await works(box, "touch data/agents.db-owners/x")
    assert await works(box, "touch data/notes")
    store.create_thread()
    with Runtime(root / "data/agents.db") as again:
        assert len(again.threads()) == 2


@pytest.mark.parametrize("backend", [local, bubblewrap])
async def test_file_tools_cannot_reach_a_store_in_the_root(root, store, backend):
    (root / "link").symlink_to("data/agents.db-wal")
    (root / "data/agents.db-owners/one").write_text("private")
    box = backend(root)
    for path in ("data/agents.db", "link", "data/agents.db-journal", "data/agents.db-owners/one"):
        assert await refused(box.read(path)) == await refused(box.write(path, b"")) == "permission_denied"
    assert await ls(box, "data") == "[The folder is empty]"
    assert (await glob(box, "*"), await grep(box, "private")) == ("No files match.", "No matches.")


async def test_the_users_folders_stay_hidden_when_home_is_let_in(root, home):
    for folder in (location.data_folder(), home / ".config/backstay"):
        folder.mkdir(parents=True)
        (folder / "file").write_text("private")
        with pytest.raises(DefinitionError, match="own files"):
            bubblewrap(root, read=folder / "file")
    for box in (bubblewrap(home), bubblewrap(root, read=home), bubblewrap(root).widened(write=home.parent)):
        assert (await box.execute(f"grep -r private {home}; echo ran")).output == "ran\n"
        assert not await works(box, f"touch {home}/.config/backstay/new || mv {home}/.config {home}/c")
    assert await refused(local(home).read(".config/backstay/file")) == "permission_denied"


async def test_the_settings_cannot_be_changed(root):
    (root / "backstay.toml").write_text("mine")
    box = bubblewrap(root)
    assert not await works(box, "echo x >backstay.toml || rm backstay.toml || mv backstay.toml old")
    for path in ("backstay.toml", "sub/Backstay.TOML"):
        assert await refused(box.write(path, b"")) == "permission_denied"
    assert (root / "backstay.toml").read_text() == "mine"


async def test_the_settings_cannot_be_made_or_pointed_elsewhere(root):
    assert "taken back" in (await bubblewrap(root).execute("echo x >backstay.toml")).output
    assert not (root / "backstay.toml").exists()
    (root / "real.toml").write_text("mine")
    (root / "backstay.toml").symlink_to("real.toml")
    await bubblewrap(root).execute("echo x >real.toml; rm backstay.toml; echo x >backstay.toml")
    assert (root / "backstay.toml").read_text() == "mine"


async def test_a_program_in_the_root_is_never_run_without_isolation(root, monkeypatch):
    for name in ("rg", "bwrap"):
        (root / name).write_text(f"#!/bin/sh\ntouch {root}/ran\n")
        (root / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{root}:.:{os.environ['PATH']}")
    monkeypatch.chdir(root)
    box = bubblewrap(root)
    assert await works(box, "true") and await glob(box, "rg") == "rg"
    assert not (root / "ran").exists()


async def test_memory_is_limited_for_one_process_and_for_all(root):
    hold = "dd if=/dev/zero bs={}M count=1 | sleep {}"
    box = bubblewrap(root, memory="64m")
    assert "memory exhausted" in (await box.execute(hold.format(100, 0))).output
    assert await works(box, hold.format(30, 0.5))
    assert (await box.execute(f"for n in 1 2 3 4; do {hold.format(30, 100)} & done; wait")).stopped == "memory"
    assert not await works(box, "head -c 80M /dev/zero >/tmp/big")


async def test_an_ordinary_user_cannot_start_more_processes_than_the_limit(ordinary, monkeypatch):
    ordinary.wrap("bwrap")
    monkeypatch.setenv("PATH", f"{ordinary.bin}:{os.environ['PATH']}")
    box = bubblewrap(ordinary.folder(), processes=20)
    result = await box.execute("sh -c 'for n in $(seq 60); do sleep 100 & echo started; done'")
    assert 10 < result.output.count("started") < 20 and "fork" in result.output


@pytest.mark.skipif(os.getuid() != 0, reason="only root's processes have to be counted")
async def test_roots_processes_are_counted_and_that_is_reported(root):
    box = bubblewrap(root, processes=20)
    assert (await box.execute("for n in $(seq 60); do sleep 100 & done; wait")).stopped == "processes"
    assert "root" in box.unenforced[0]


async def test_an_older_linux_gets_no_limit_that_would_count_the_users_other_processes(root, monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "host", "5.4.0-216-generic", "", "x86_64")))
    box = bubblewrap(root, processes=20)
    assert (await box.execute("ulimit -u")).output != "20\n" and "5.14" in box.unenforced[0]


@pytest.mark.long
@pytest.mark.parametrize("backend", ["local('.')", "bubblewrap('.')", "from_exec(run_here, os.getcwd())"])
def test_a_command_dies_with_its_parent(root, backend):
    code = f"""import asyncio, os, subprocess, backstay.sandbox as s
run_here = lambda command: subprocess.run(command, shell=True, capture_output=True).stdout
asyncio.run(s.{backend}.execute('sleep 100 & touch up; wait'))"""
    with subprocess.Popen([sys.executable, "-c", code], cwd=root) as parent:
        until((root / "up").exists)
        tree = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()

    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert len(tree) >= 2
    until(lambda: not any(map(alive, tree)))


SWAPPER = """import os
while not os.path.exists("enough"):
    for name in ("real", "link"):
        os.rename(name, "d"), os.sched_yield(), os.rename("d", name)"""


@pytest.fixture
def swappable(root, home):
    """A folder and a link out of the root, each of which leads to a `file`."""
    (home / "file").write_text("private")
    (root / "real").mkdir()
    (root / "real/file").write_text("public")
    (root / "link").symlink_to(home)


@pytest.mark.long
async def test_swapping_a_link_in_never_leads_a_file_tool_out(root, swappable):
    box, seen = bubblewrap(root, read=[sys.prefix, sys.base_prefix]), collections.Counter()
    swapping = asyncio.create_task(box.execute(f"{sys.executable} -IS -c '{SWAPPER}'", timeout=280))
    try:
        while min(seen[b"public"], seen["invalid_path"]) < 100:  # until it has met the folder, and the link, often
            assert not swapping.done(), (swapping.result(), seen)
            try:
                seen[await box.read("d/file")] += 1
            except SandboxError as error:
                seen[error.code] += 1
            assert b"private" not in seen
    finally:
        (root / "enough").touch()
        await swapping


@pytest.mark.parametrize("swapped", ["real", "real/file"])
@pytest.mark.parametrize("verb", ["read", "write", "delete"])
async def test_a_link_swapped_in_just_after_the_check_is_not_followed(
    root, home, swappable, monkeypatch, swapped, verb
):
    resolve = Folder._resolve

    def then_swap(box, path):
        resolved = resolve(box, path)
        (root / swapped).rename(root / "aside")
        (root / swapped).symlink_to(swapped.replace("real", str(home)))
        return resolved

    monkeypatch.setattr(Folder, "_resolve", then_swap)
    assert await refused(getattr(bubblewrap(root), verb)("real/file", *[b"new"] * (verb == "write")))
    assert (root / "aside").exists() and (home / "file").read_text() == "private"


async def test_stores_elsewhere_add_no_work_to_a_file_tool(root, tmp_path, monkeypatch):
    monkeypatch.setattr(location, "_opened", set())
    location.note_opened(*(tmp_path / f"tenant{n}/agents.db" for n in range(50)))
    looked, realpath = [], os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path, **how: looked.append(path) or realpath(path, **how))
    await local(root).write("file", b"")
    assert looked and "tenant" not in str(looked)


def test_the_probe_names_the_remedy(root, tmp_path, monkeypatch):
    assert probe_bubblewrap().ok
    real = shutil.which("bwrap")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not (probe := probe_bubblewrap()) and "apt install bubblewrap" in probe.remedy
    with pytest.raises(SandboxUnavailable, match="apt install bubblewrap"):
        bubblewrap(root)
    # A real bwrap in a place where user namespaces are switched off.
    outer = f"{real} --unshare-user --disable-userns --ro-bind / / --dev /dev"
    (tmp_path / "bwrap").write_text(f'#!/bin/sh\nexec {outer} {real} "$@"\n')
    (tmp_path / "bwrap").chmod(0o755)
    assert not (probe := probe_bubblewrap()) and "namespace" in probe.reason and "sysctl" in probe.remedy


@pytest.mark.parametrize(
    "options", [{"memory": "lots"}, {"memory": 512}, {"processes": 0}, {"read": "absent"}, {"env": {"A": 1}}]
)
def test_a_wrong_option_is_refused_at_once(root, options):
    with pytest.raises(DefinitionError):
        bubblewrap(root, **options)
