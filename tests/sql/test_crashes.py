"""Exactly once, however a write or an undo is cut off."""

import concurrent.futures
import datetime
import subprocess
import sys
import threading

import pytest
import sqlalchemy as sa

from backstay import Agent, Caller, Happened, Runtime, ToolContext
from backstay.journal import clock
from backstay.sql.reverser import RowReverser
from backstay.testing import ScriptedModel, call
from tests.components import ROOT
from tests.sql.conftest import only
from tests.sql.test_tools import database
from tests.sql.world import insert, update
from tests.waiting import until


@pytest.mark.long
def test_a_kill_at_any_boundary_of_a_write_or_an_undo_leaves_no_half_state(empty):
    command = [sys.executable, "-m", "tests.sql.doomed", empty.url]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) >= 8


DIE_AFTER_THE_COMMIT = """
import os, sys
from backstay import Agent, Runtime
from backstay.sql import Database, Table
from backstay.testing import ScriptedModel, call

db = Database(sys.argv[1], [Table("memos", write=True)])
db.create_receipts()
db._engine.dialect.do_commit = lambda connection: os.kill(os.getpid(), 9)  # SQLite has had its COMMIT by then
model = ScriptedModel([call("db_insert", table="memos", rows=[[]])])
Runtime(sys.argv[2]).run(Agent("clerk", model=model, tools=[db]), "Go", run_id="r")
"""


@pytest.mark.long
@only("sqlite")
def test_a_crashed_write_whose_receipt_was_pruned_does_not_run_again(shop, tmp_path):
    store, db = tmp_path / "crashed.db", database(shop)
    assert subprocess.run([sys.executable, "-c", DIE_AFTER_THE_COMMIT, shop.url, store]).returncode == -9
    assert db.prune_receipts(datetime.timedelta(0)) == 1
    # Pruning counts in seconds, and it is the call's time that must matter, not that of the recovery.
    pruned_at = int(clock.now())
    until(lambda: int(clock.now()) > pruned_at)
    agent = Agent("clerk", model=ScriptedModel([insert("memos"), "Done."]), tools=[db])
    with Runtime(store) as rt:
        run = rt.run(agent, "Go", run_id="r")
    assert shop.sql("SELECT count(*) FROM memos") == [(2,)] and len(run.interrupted) == 1


@pytest.mark.parametrize("commits", [True, False])
def test_reconciling_waits_for_an_attempt_that_is_still_open(shop, commits):
    db, inside, asked, go = database(shop), threading.Event(), threading.Event(), threading.Event()
    context = ToolContext("run", "thread", Caller("ann"), None, "call", "key")

    def work(tx):
        tx.insert("memos", {"body": "once"})
        inside.set()
        assert go.wait(60) and commits
        return "Noted."

    def notice(connection, cursor, statement, *_):
        if inside.is_set() and statement.startswith(("INSERT INTO backstay_receipts", "BEGIN IMMEDIATE")):
            asked.set()

    sa.event.listen(shop.engine, "before_cursor_execute", notice)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(db._write, None, context, work)
        assert inside.wait(60)
        answer = pool.submit(db._reconcile, context)
        assert asked.wait(60) and not concurrent.futures.wait([answer], 0.05).done
        go.set()
        assert answer.result() == (Happened("Noted.") if commits else False)
    assert db._write(None, context, lambda tx: tx.insert("memos", {"body": "once"}) and "Noted.") == "Noted."
    assert shop.sql("SELECT count(*) FROM memos WHERE body = 'once'") == [(1,)]


def test_a_write_that_commits_after_its_timeout_can_be_undone(shop):
    db, go, before = database(shop), threading.Event(), shop.dump()

    @db.tool(timeout=0.05)
    def slow(tx) -> None:
        """Take long."""
        assert go.wait(60)
        tx.insert("memos", {})

    run = shop.run(slow, call(slow))
    go.set()
    until(lambda: shop.rt.get(run.id).interrupted[0].late_outcome)
    assert shop.dump() != before
    shop.rt.undo(run.id)
    assert shop.dump() == before


@only("postgres")
def test_a_write_whose_commit_failed_has_nothing_to_undo(shop):
    shop.sql("ALTER TABLE orders ADD UNIQUE (total) DEFERRABLE INITIALLY DEFERRED")
    run = shop.run(database(shop), update("orders", {"id": 1}, total=20))
    assert "same unique value" in shop.results(run)[0]
    shop.sql("DELETE FROM orders WHERE id = 2; UPDATE orders SET total = 20 WHERE id = 1")
    shop.rt.undo(run.id)
    assert shop.sql("SELECT total FROM orders WHERE id = 1") == [(20,)]


@only("postgres")
@pytest.mark.parametrize("committed", [True, False])
def test_a_connection_lost_during_the_commit_is_settled_by_the_receipt(shop, monkeypatch, committed):
    db, commit = database(shop), shop.engine.dialect.do_commit
    db.create_receipts()

    def lose(connection):
        monkeypatch.setattr(shop.engine.dialect, "do_commit", commit)
        if committed:
            commit(connection)
        connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    monkeypatch.setattr(shop.engine.dialect, "do_commit", lose)
    (text,) = shop.say(db, insert("memos"))
    assert text.startswith("Inserted memos/2" if committed else "Nothing was changed")
    assert shop.sql("SELECT count(*) FROM memos") == [(1 + committed,)]


def test_an_edit_between_the_plan_and_its_application_leaves_the_action_whole(shop, monkeypatch):
    run = shop.run(database(shop), update("orders", {"tenant": "acme"}, 2, note="agent"))
    apply = RowReverser.apply

    async def meddling(*arguments):
        shop.sql("UPDATE orders SET note = 'person' WHERE id = 1")
        return await apply(*arguments)

    monkeypatch.setattr(RowReverser, "apply", meddling)
    report = shop.rt.undo(run.id)
    assert report.partial and "orders/1 changed just now" in report.conflicts[0].reason
    assert shop.sql("SELECT note FROM orders WHERE id < 3 ORDER BY id") == [("person",), ("agent",)]
    shop.rt.undo(run.id, skip=True)
    assert shop.sql("SELECT note FROM orders WHERE id < 3 ORDER BY id") == [("person",), (None,)]
