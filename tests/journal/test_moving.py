"""Backups, and the move to PostgreSQL."""

import signal
import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from backstay import Agent, NotFound, Runtime, StoreError
from backstay.journal.postgres.session import PostgresConnection
from backstay.sandbox import Sandbox, file_tools, local
from backstay.testing import ScriptedModel, call
from tests.cli.conftest import cli
from tests.engine.stage import parrot
from tests.journal.archives import unpacked
from tests.journal.format1 import app
from tests.waiting import PATIENCE, until

__all__ = ["cli"]


@pytest.fixture
def old(tmp_path):
    return unpacked(1, tmp_path / "old")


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


def test_a_migrated_file_cannot_act_again_but_a_backup_of_it_can(cli, old, postgres_server, postgres_store, tmp_path):
    assert cli("migrate", postgres_store.replace("postgres@", "postgres:hunter2@"), "--store", old).code == 0
    with pytest.raises(StoreError, match="was migrated to postgresql://postgres@"):
        app.runtime(old, tmp_path).open()
    assert b"hunter2" not in old.read_bytes()
    assert "was migrated" in cli("migrate", f"{postgres_store}_other", "--store", old).err
    assert cli("backup", tmp_path / "back.db", "--store", old).code == 0
    assert "waiting" in cli("runs", "--store", tmp_path / "back.db").out
    postgres_server.execute(f"DROP SCHEMA {postgres_store.rpartition('=')[2]} CASCADE")  # as if it had been killed
    assert cli("migrate", f"{postgres_store}&files={tmp_path}/files", "--store", old).code == 0


@pytest.mark.parametrize("fault", ["differs", "Ctrl-C"])
def test_a_migration_that_goes_wrong_leaves_nothing_and_can_be_made_again(cli, old, postgres_store, monkeypatch, fault):
    real, events = PostgresConnection.executemany, []

    def new_event():
        events.append(threading.Event())
        return events[-1]

    def executemany(db, sql, rows):
        if "INTO ledger" in sql and fault == "differs":
            rows = rows[1:]
        elif "INTO ledger" in sql:
            with pytest.raises(StoreError, match="was migrated"), Runtime(old):
                pass
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert events[-1].wait(PATIENCE)  # The copy's own event says that it has been cancelled.
        return real(db, sql, rows)

    with monkeypatch.context() as patch:
        patch.setattr(PostgresConnection, "executemany", executemany)
        patch.setattr("backstay.journal.backup.threading", SimpleNamespace(Event=new_event))
        done = cli("migrate", postgres_store, "--store", old)
    assert done.code == 130 if fault == "Ctrl-C" else (done.code == 1 and fault in done.err)
    assert "waiting" in cli("runs", "--store", old).out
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
        assert {(copy.resume(run) if run.reason else run).status for run in copy.runs()} == {"completed"}
        assert len(copy.threads()) == len(copy.runs())
        with pytest.raises(NotFound):
            copy.get(later.id)


def test_the_commands_take_a_url_and_never_print_its_password(cli, old, postgres_store):
    url = postgres_store.replace("postgres@", "postgres:hunter2@")
    assert "hunter2" not in cli("migrate", url, "--store", old).out
    for words in (["runs"], ["backup", old.with_name("a.db")], ["migrate", url]):
        done = cli(*words, "--store", f"'{url}'")
        assert done.code and "hunter2" not in done.err
    for words, shown in [(["runs"], "waiting"), (["approvals"], "refund"), (["doctor"], "is sound")]:
        done = cli(*words, "--store", url)
        assert shown in done.out + done.err and "hunter2" not in done.out + done.err
