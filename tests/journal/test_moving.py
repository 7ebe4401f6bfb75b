"""A store of the first format, backups, and the move to PostgreSQL."""

import json
import signal
import sqlite3
import threading
import time
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from backstay import Agent, NotFound, Runtime
from backstay.journal.postgres.session import Session
from backstay.sandbox import Sandbox, file_tools, local
from backstay.testing import ScriptedModel, call
from tests.cli.conftest import cli
from tests.journal.format1 import app
from tests.runtime.stage import parrot, until

__all__ = ["cli"]


@pytest.fixture
def old(tmp_path):
    with zipfile.ZipFile(Path(app.__file__).with_name("store.zip")) as archive:
        archive.extractall(tmp_path / "old")
    return tmp_path / "old/agents.db"


def is_within(old, new):
    """A newer Backstay may add fields to what it exports."""
    if isinstance(old, dict):
        return all(is_within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(is_within, old, new)) if isinstance(old, list) else old == new


@pytest.mark.parametrize("route", ["opened", "backed up", "migrated", "migrated and backed up"])
def test_a_store_of_the_first_format_is_whole_and_goes_on(cli, old, tmp_path, request, route):
    seen, before, store = json.loads(old.with_name("seen.json").read_text()), old.read_bytes(), old
    if "migrated" in route:
        url = request.getfixturevalue("postgres_store")
        done = cli("migrate", url.replace("postgres@", "postgres:hunter2@"), "--store", store, "--json")
        assert (done.code, done.json["runs"]["waiting"]) == (0, 1) and "hunter2" not in done.out + done.err
        store = url
    if "backed up" in route:
        assert cli("backup", tmp_path / "new/copy.db", "--store", store).code == 0
        store = tmp_path / "new/copy.db"
    assert old.read_bytes() == before
    with Runtime(store, drive="none") as rt:
        assert {run.id: run.status for run in rt.runs()} == seen["runs"] and rt.usage().usd == seen["usd"]
        assert [each.id for each in rt.threads()] == list(seen["exports"])
        for thread, text in seen["exports"].items():
            now = rt.export(thread, exact=True)
            assert is_within(*([json.loads(line) for line in each.splitlines()] for each in (text, now)))
            rt.messages(thread)
    (notes := tmp_path / "notes.txt").write_text("new\n")
    app.refunds.clear()
    with app.runtime(store, tmp_path) as rt:
        (approval,) = rt.approvals()
        rt.approve(approval.id, by="ops")
        assert (rt.wait("acme~waiting").output, app.refunds) == ("The clerk did it.", [7])
        assert rt.run(app.boss, "Refund order 7", run_id="waiting", caller=app.ANN).status == "completed"
        rt.undo("edited")
        assert notes.read_text() == "old\n"
        rt.memory.add("The walrus is called Otto", scope="ann")
        assert len(rt.memory.search("walrus", scope="ann")) == 2 and rt.memory.search("zurich", scope="ann")
        for thread in ("talk", "forked", None):
            assert (run := rt.run(app.talker, "More", thread=thread)).status == "completed"
        assert rt.runs()[0].id == run.id and rt.usage().usd > seen["usd"]


def test_a_thread_that_changed_a_folder_stays_with_this_machine(cli, store, postgres_store, postgres_server, tmp_path):
    (folder := tmp_path / "work").mkdir()
    agent = Agent("a", model=ScriptedModel([call("write_file", path="a", content="x"), "Done"]), tools=file_tools)
    with Runtime(store, resources={Sandbox: lambda _: local(folder)}) as rt:
        run = rt.run(agent, "Go")
    assert cli("migrate", postgres_store, "--store", store).code == 0
    records = f"{postgres_store.rpartition('=')[2]}.records"
    assert postgres_server.execute(f"SELECT thread FROM {records} WHERE kind = 'home'") == [(run.thread,)]
    with Runtime(postgres_store) as rt:
        rt.undo(run.id)
    assert list(folder.iterdir()) == []


def test_migrate_refuses_a_source_in_use_and_a_target_that_is_not_empty(cli, old, postgres_store):
    with Runtime(old, drive="none"):
        assert "in use" in cli("migrate", postgres_store, "--store", old).err
    assert cli("migrate", postgres_store, "--store", old).code == 0
    again = cli("migrate", postgres_store, "--store", old)
    assert again.code == 2 and "not empty" in again.err


@pytest.mark.parametrize("fault", ["differs", "in use", "Ctrl-C"])
def test_a_migration_that_goes_wrong_leaves_nothing_and_can_be_made_again(cli, old, postgres_store, monkeypatch, fault):
    real = Session.executemany

    def executemany(db, sql, rows):
        if "INTO ledger" in sql and fault == "differs":
            rows = rows[1:]
        elif "INTO ledger" in sql and fault == "Ctrl-C":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(1)
        elif "INTO ledger" in sql:
            with closing(sqlite3.connect(old)) as other, other:
                other.execute("INSERT INTO requests VALUES ('late', '', '')")
        return real(db, sql, rows)

    with monkeypatch.context() as patch:
        patch.setattr(Session, "executemany", executemany)
        done = cli("migrate", postgres_store, "--store", old)
    assert done.code == 130 if fault == "Ctrl-C" else (done.code == 1 and fault in done.err)
    assert cli("migrate", postgres_store, "--store", old).code == 0


def test_a_damaged_store_is_neither_backed_up_nor_migrated(cli, old, postgres_store, tmp_path):
    with closing(sqlite3.connect(old)) as db, db:
        db.execute("UPDATE entries SET crc = 0 WHERE position = 3")
    for words in (["backup", tmp_path / "copies/a.db"], ["migrate", postgres_store]):
        assert "checksum" in cli(*words, "--store", old).err
    assert list((tmp_path / "copies").iterdir()) == []


def test_mistakes_are_refused_and_make_nothing(cli, old, postgres_store, tmp_path):
    (text := tmp_path / "notes.txt").write_text("Not a store. " * 100)
    for words, problem in [
        (["backup", text, "--store", old], "overwrites nothing"),
        (["backup", postgres_store, "--store", old], "is a file"),
        (["backup", tmp_path / "a.db", "--store", tmp_path / "typo.db"], "no store"),
        (["backup", tmp_path / "a.db", "--store", postgres_store], "no store"),
        (["backup", tmp_path / "a.db", "--store", text], "is a store"),
        (["migrate", tmp_path / "a.db", "--store", old], "to a URL"),
        (["migrate", postgres_store, "--store", postgres_store], "from a file"),
        (["migrate", postgres_store, "--store", tmp_path / "typo.db"], "no store"),
        (["runs", "--store", postgres_store], "no store"),
    ]:
        done = cli(*words)
        assert done.code and problem in done.err, words
    assert not list(tmp_path.glob("*.db*")) and text.read_text().startswith("Not")


@pytest.mark.parametrize("kind", ["store", "postgres_store"])
def test_a_backup_of_a_busy_store_is_one_instant_of_it(cli, request, tmp_path, kind):
    store, stop, ended = request.getfixturevalue(kind), threading.Event(), []

    def work():
        while not stop.is_set():
            ended.append(rt.run(parrot(), f"{len(ended)} " * 2000).id)

    with Runtime(store) as rt:
        (worker := threading.Thread(target=work)).start()
        try:
            before = until(lambda: len(ended) >= 20 and list(ended))
            assert cli("backup", tmp_path / "copy.db", "--store", store).code == 0
        finally:
            stop.set()
            worker.join()
        later = rt.run(parrot(), "Later")
    assert (tmp_path / "copy.db").stat().st_mode & 0o777 == 0o600
    with Runtime(tmp_path / "copy.db", agents=[parrot()]) as copy:
        assert [copy.get(run).output for run in before] == [f"{n} " * 2000 for n in range(len(before))]
        assert {copy.wait(run.id).status for run in copy.runs()} == {"completed"}
        assert len(copy.threads()) == len(copy.runs())
        with pytest.raises(NotFound):
            copy.get(later.id)


def test_the_commands_take_a_url_and_never_print_its_password(cli, old, postgres_store):
    url = postgres_store.replace("postgres@", "postgres:hunter2@")
    cli("migrate", url, "--store", old)
    for words, shown in [(["runs"], "waiting"), (["approvals"], "refund"), (["doctor"], "is sound")]:
        done = cli(*words, "--store", url)
        assert shown in done.out + done.err and "hunter2" not in done.out + done.err
