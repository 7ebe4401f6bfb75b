"""The SQLite store as files: where they are, what is refused, and how much is written."""

import json
import os
import random
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from backstay import (
    Agent,
    Budget,
    DefinitionError,
    Image,
    Runtime,
    StoreDamaged,
    StoreError,
    StoreFull,
    StoreTooNew,
    tool,
)
from backstay.testing import ScriptedModel, call
from tests.engine.stage import parrot, scripted
from tests.waiting import until

POSIX = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")
PHOTO = Image(b"GIF8" + random.Random(0).randbytes(2**20))


def sql(store, statement):
    with closing(sqlite3.connect(store, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def size(store):
    return sum(path.stat().st_size for path in (store, Path(f"{store}-wal")) if path.exists())


def one_run(store, prompt="Go"):
    with Runtime(store) as rt:
        return rt.run(parrot(), prompt)


def reader(steps):
    """An agent that reads a new 2 KB page at each step."""
    pages = random.Random(1)

    @tool(effect="read")
    async def page():
        """Read."""
        return pages.randbytes(1024).hex()

    class Uncounted(ScriptedModel):
        def _tokens(self, request, message):
            return None  # Counting the whole history at each step would take most of the test's time.

    model = Uncounted(lambda request: call(page) if len(request.messages) < 2 * steps else "Done")
    return Agent("reader", model=model, tools=[page], budget=Budget(steps=steps + 1))


def test_the_default_store_is_one_for_each_project_and_outside_it(tmp_path, monkeypatch):
    def default(folder):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        with Runtime() as rt:
            return Path(rt.status().store)

    for marker in ("one/.git", "two/.git"):
        (tmp_path / marker).mkdir(parents=True)
    assert default("one") == default("one/src") != default("two")
    assert not default("one").is_relative_to(tmp_path)
    monkeypatch.setenv("BACKSTAY_STORE", str(tmp_path / "new folder" / "é?#.db"))
    assert default("one") == tmp_path / "new folder" / "é?#.db"


@POSIX
def test_a_new_store_is_private_to_its_user(rt, store):
    assert [path.stat().st_mode & 0o077 for path in (store, Path(f"{store}-wal"))] == [0, 0]


@pytest.mark.parametrize("where", ["", ":memory:", "sqlite:///agents.db", 5])
def test_what_is_no_path_is_refused(where):
    with pytest.raises(DefinitionError, match="path"), Runtime(where):
        pass


def test_a_folder_is_no_store(tmp_path):
    with pytest.raises(StoreError, match="that it is a file"), Runtime(tmp_path):
        pass


@pytest.mark.parametrize(
    "content", [b"\n", b"notes", b"id,name\n" * 1000, None], ids=["byte", "short", "csv", "sqlite"]
)
def test_a_foreign_file_is_refused_and_left_alone(store, content):
    store.write_bytes(content) if content else sql(store, "CREATE TABLE customers (name)")
    before = store.read_bytes()
    with pytest.raises(StoreDamaged, match="not a Backstay store"), Runtime(store):
        pass
    assert (store.read_bytes(), list(store.parent.iterdir())) == (before, [store])


def test_an_empty_file_becomes_a_store(store):
    store.touch()
    assert one_run(store).output == "Go"


def test_a_newer_format_is_refused_and_left_alone(store):
    one_run(store)
    sql(store, "PRAGMA user_version=999")
    before = store.read_bytes()
    with pytest.raises(StoreTooNew, match="Upgrade"), Runtime(store):
        pass
    assert store.read_bytes() == before


DAMAGE = {
    "truncated": lambda store: store.write_bytes(store.read_bytes()[:8192]),
    "altered": lambda store: store.write_bytes(store.read_bytes().replace(b'"attempted"', b'"attemptex"')),
    "entry": lambda store: sql(store, "DELETE FROM entries WHERE position = 2"),
    "tail": lambda store: sql(store, "DELETE FROM entries WHERE position > 2"),
    "blob": lambda store: sql(store, "UPDATE blobs SET data = x'00'"),
    "run": lambda store: sql(store, "UPDATE runs SET record = x'7b7b'"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_reported_as_damage(store, damage):
    run = one_run(store, "Go " * 1000)
    DAMAGE[damage](store)
    with pytest.raises(StoreDamaged, match="backup"), Runtime(store) as rt:
        rt.get(run), rt.messages(run.thread)


def test_a_damaged_thread_does_not_hold_up_the_others(store, runtime):
    with Runtime(store, drive="none") as front:
        bad, good = front.start(parrot(), "Bad"), front.start(parrot(), "Good")
    sql(store, "UPDATE entries SET crc = 0 WHERE thread = 1")
    rt = runtime(agents=[parrot()])
    assert rt.wait(good, timeout=15).output == "Good"
    with pytest.raises(StoreDamaged, match=bad.thread):
        rt.wait(bad, timeout=15)


@POSIX
def test_a_store_that_is_removed_while_open_accepts_nothing_more(rt, store):
    store.unlink()
    with pytest.raises(StoreError):
        rt.start(parrot(), "Go")


def test_a_backup_of_an_open_store_is_a_store(rt, store, tmp_path):
    run = rt.run(parrot(), "Go")
    with closing(sqlite3.connect(store)) as db:
        db.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    with Runtime(tmp_path / "copy.db") as copy:
        assert copy.get(run) == run
        assert copy.run(parrot(), "More", thread=run.thread).output == "More"


def test_no_tool_starts_before_its_intent_is_on_disk(rt, store):
    def peek():
        """Peek."""
        with Runtime(store, drive="none") as other:
            return json.loads(other.export(other.threads()[0].id).splitlines()[-1])["type"]

    assert (
        rt.run(scripted(call(peek), lambda request: request.messages[-1].text, tools=[peek]), "Go").output
        == "call_started"
    )


def test_on_a_full_disk_no_tool_starts_and_the_run_goes_on_once_there_is_room(runtime, monkeypatch):
    connect, full, saved = sqlite3.connect, [True], []

    def limited(*args, **settings):
        db = connect(*args, **settings)
        if full:  # SQLite reports this limit as it does a full disk.
            db.executescript("PRAGMA busy_timeout=9000; PRAGMA max_page_count=100; PRAGMA busy_timeout=0")
        return db

    def save(text: str):
        """Save."""
        saved.append(len(text))

    monkeypatch.setattr(sqlite3, "connect", limited)
    rt, agent = runtime(on_end=saved.append), scripted(call(save, text=PHOTO.data.hex()), "Done", tools=[save])
    with pytest.raises(StoreFull, match="Free some space"):
        rt.start(agent, "Go", attachments=[PHOTO])
    with pytest.raises(StoreFull):
        rt.run(agent, "Go")
    assert (saved, len(rt.runs())) == ([], 1)
    full.clear()
    until(lambda: len(saved) == 2)
    assert (saved[0], saved[1].output, len(agent.model.requests)) == (2 * len(PHOTO.data), "Done", 2)


@POSIX
def test_a_runtime_that_was_open_before_a_fork_works_on_both_sides(store):
    script = f"""
import os
from backstay import Agent, Runtime
from backstay.testing import ScriptedModel
rt, agent = Runtime({str(store)!r}), Agent("a", model=ScriptedModel(["Hi"]))
rt.run(agent, "Before")
if os.fork():
    os.wait()
    print(rt.run(agent, "Parent").output, len(rt.runs()))
else:
    rt.run(agent, "Child")
"""
    done = subprocess.run([sys.executable, "-Wignore", "-c", script], capture_output=True, text=True, timeout=50)
    assert (done.stdout, done.stderr) == ("Hi 3\n", "")


@POSIX
def test_no_write_starts_during_anothers_turn_which_covers_its_checkpoint(store, monkeypatch):
    import fcntl

    monkeypatch.setattr("backstay.journal.sqlite.LOCK_PATIENCE", 0.2)
    with Runtime(store) as rt:
        first = rt.create_thread()
        other = os.open(f"{store}-owners", os.O_RDONLY)
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(StoreError, match="has been writing"):
            rt.create_thread()
        assert rt.messages(first) == []
        os.close(other)
        rt.create_thread()
        assert len(rt.threads()) == 2


def test_a_step_costs_two_commits(tmp_path):
    def commits(steps):
        with Runtime(tmp_path / f"{steps}.db") as rt:
            assert rt.run(reader(steps), "Go").output == "Done"
            log = (tmp_path / f"{steps}.db-wal").read_bytes()
        frame = 24 + struct.unpack_from(">I", log, 8)[0]
        return sum(log[at + 4 : at + 8] != bytes(4) for at in range(32, len(log), frame))

    assert round((commits(30) - commits(10)) / 20) == 2


@pytest.mark.long
def test_the_store_grows_in_step_with_the_transcript(tmp_path):
    def grown(steps):
        with Runtime(tmp_path / f"{steps}.db") as rt:
            assert rt.run(reader(steps), "Go", attachments=[PHOTO]).usage.tool_calls == steps
        return size(tmp_path / f"{steps}.db") - len(PHOTO.data)

    half, whole = grown(250), grown(500)
    assert 1.7 < whole / half < 2.2
    assert whole < 2 * 500 * 2048


def test_large_content_is_stored_once_and_freed_with_its_last_thread(store, runtime):
    with Runtime(store) as rt:
        *others, last = (rt.run(parrot(), "A private matter", attachments=[PHOTO]) for _ in range(3))
    assert 2**20 < size(store) < 1.3 * 2**20
    rt = runtime()
    for run in others:
        rt.delete(run.thread)
    assert rt.messages(last.thread)[0].parts[1] == PHOTO
    rt.delete(last.thread)
    assert size(store) < 0.2 * 2**20
    assert b"private matter" not in store.read_bytes() + Path(f"{store}-wal").read_bytes()
