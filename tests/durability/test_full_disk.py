"""A store whose disk really fills up: a small tmpfs where one can be mounted, and a limit on file size anywhere."""

import contextlib
import resource
import shutil
import sqlite3
import subprocess
import threading

import pytest

from backstay import Agent, Runtime, StoreError, StoreFull, tool
from backstay.testing import ScriptedModel, call
from tests.durability.workers import PATIENCE
from tests.waiting import until


class Tmpfs:
    error, words = StoreFull, "is full. Free some space"

    def __init__(self, folder):
        self.folder = folder

    def fill(self):
        with contextlib.suppress(OSError), (self.folder / "filler").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def free(self):
        (self.folder / "filler").unlink()


class FileSizeLimit(Tmpfs):
    error, words = StoreError, "full or over a quota"

    def fill(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    def free(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.getrlimit(resource.RLIMIT_FSIZE)[1],) * 2)


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]
    if shutil.which("mount") and subprocess.run(mount, capture_output=True).returncode == 0:
        yield Tmpfs(folder)
        subprocess.run(["umount", "--lazy", folder], check=True)
    else:
        yield FileSizeLimit(folder)


def patiently(work):
    def attempt():
        with contextlib.suppress(StoreError):
            return work()

    return until(attempt)


def fill_up(disk, when):
    """In a process of its own, since a limit on file size holds for a whole process."""
    done, full = [], threading.Event()

    def fill_once(now):
        if now == when and not full.is_set():
            with contextlib.closing(sqlite3.connect(disk.folder / "agents.db")) as db:
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # or the next writes could reuse the log's space
            disk.fill()
            full.set()

    @tool
    def write(item: str) -> str:
        """Write."""
        done.append(item)
        fill_once(f"in call {item}")
        return f"wrote {item}"

    def first(request):
        fill_once("in the model")
        return [call(write, item="a"), call(write, item="b")]

    agent = top = Agent("a", model=ScriptedModel([first, "Done."]), tools=[write])
    if when.endswith("of a subagent"):
        when = when.removesuffix(" of a subagent")
        top = Agent("top", model=ScriptedModel([call("a", task="Go"), "Done."]), tools=[agent])
    with Runtime(disk.folder / "agents.db", agents=[top]) as rt:
        fill_once("before the start")
        with pytest.raises(disk.error, match=disk.words):
            rt.wait(rt.start(top, "Go", run_id="r"), timeout=PATIENCE / 2)
        assert done == ["a"] * (when == "in call a")
        disk.free()
        run = patiently(lambda: rt.run(top, "Go", run_id="r"))
        assert (run.output, run.interrupted, done) == ("Done.", (), ["a", "b"])
        assert len(agent.model.requests) == 2


@pytest.mark.parametrize("when", ["before the start", "in the model", "in call a", "in call a of a subagent"])
def test_a_full_disk_is_a_clear_error_that_starts_no_tool_and_loses_nothing(disk, workers, when):
    assert workers.run(fill_up, disk, when) == 0


def open_when_full(disk):
    agent = Agent("a", model=ScriptedModel(["Hi."]))
    rt = Runtime(disk.folder / "agents.db")
    disk.fill()
    with pytest.raises(disk.error, match=disk.words):
        rt.run(agent, "Hello")
    disk.free()
    with rt:
        assert rt.run(agent, "Hello").output == "Hi."


def test_a_store_that_could_not_be_made_on_a_full_disk_is_made_once_there_is_room(disk, workers):
    assert workers.run(open_when_full, disk) == 0
