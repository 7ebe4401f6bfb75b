"""Undo and approvals keep to the rows that an action concerned."""

import subprocess
import sys

import pytest
import sqlalchemy as sa

from backstay import UndoConflict
from backstay.sql import Database, Table
from backstay.testing import call
from tests.sql.conftest import only
from tests.sql.test_tools import ALL, database
from tests.sql.world import delete, insert, update

TABLES = """CREATE TABLE t (id SERIAL PRIMARY KEY, who text, status text, a text DEFAULT 'x', b integer DEFAULT 0);
    CREATE TABLE notes (id SERIAL PRIMARY KEY, about integer); INSERT INTO t (who, status) VALUES ('ann', 'new')"""


def refusal(world, run, *tables):
    before = world.dump(*tables)
    with pytest.raises(UndoConflict) as caught:
        world.rt.undo(run.id)
    assert world.dump(*tables) == before
    return caught.value.conflicts[0]


def prepared(world, event=None, statement=None, **options):
    world.sql(TABLES)
    if event and world.postgres:
        world.sql(f"""CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN {statement}; RETURN NULL; END$$;
            CREATE TRIGGER g AFTER {event} ON t FOR EACH ROW EXECUTE FUNCTION f()""")
    elif event:
        world.sql(f"CREATE TRIGGER g AFTER {event} ON t BEGIN {statement}; END")
    return Database(world.engine, [Table("t", write=True, allow=ALL, hide=["a"])], **options)


@pytest.mark.parametrize("action", [update("t", {"id": 1}, status="paid"), delete("t", id=1)])
def test_a_new_row_under_a_reused_key_is_not_taken_for_the_old_one(empty, action):
    run = empty.run(prepared(empty), action)
    empty.sql("DELETE FROM t; INSERT INTO t (id, who, status) VALUES (1, 'bob', 'paid'), (2, 'cy', 'new')")
    conflict = refusal(empty, run, "t")
    assert "taken" in conflict.reason and conflict.now == 'id = 1, who = "bob", status = "paid", b = 0'
    assert 'status = "new"' in conflict.would_be


def test_a_row_is_not_restored_under_a_stranger_that_has_its_parents_key(shop):
    run = shop.run(database(shop), delete("items", sku="pad"))
    shop.sql("DELETE FROM orders WHERE id = 3; INSERT INTO orders (id, tenant, total) VALUES (3, 'initech', 1)")
    assert "row of orders that it would refer to" in refusal(shop, run).reason


@pytest.mark.parametrize(
    ("statement", "words"),
    [("DELETE FROM notes WHERE about = OLD.id", "delete rows of notes"), ("UPDATE t SET b = 1", "update rows of t")],
)
def test_what_a_trigger_would_do_to_other_rows_is_a_conflict(empty, statement, words):
    run = empty.run(prepared(empty, "DELETE", statement), insert("t", who="bob"))
    empty.sql("INSERT INTO notes (about) VALUES (2)")
    assert words in refusal(empty, run, "t", "notes").reason
    (listed,) = empty.rt.undo(run.id, force=True).irreversible
    assert words in listed.reason and empty.sql("SELECT who FROM t") == [("ann",)]


def test_rows_that_a_trigger_adds_are_previewed_and_listed(empty):
    db = prepared(empty, "UPDATE", "INSERT INTO notes (about) VALUES (NEW.id)", approval=True)
    run = empty.run(db, update("t", {"id": 1}, status="paid"))
    assert "would also insert rows of notes" in run.approvals[0].preview
    empty.rt.approve(run.approvals[0].id, by="boss")
    empty.rt.wait(run.id)
    first, second = (each.reason for each in empty.rt.undo(run.id).irreversible)
    assert "inserted rows of notes" in first and "insert rows of notes" in second
    assert empty.sql("SELECT status FROM t") == [("new",)]
    assert empty.postgres or empty.sql("SELECT * FROM sqlite_temp_master") == []


SWAP = "UPDATE t SET status = 'paid'; INSERT INTO t (who, status) VALUES ('bob', 'new')"


@pytest.mark.parametrize("change", [SWAP, "DELETE FROM t; INSERT INTO t (id, who, status) VALUES (1, 'bob', 'new')"])
def test_an_approval_is_asked_again_if_other_rows_match(empty, change):
    run = empty.run(prepared(empty, approval=True), delete("t", status="new"))
    empty.sql(change)
    empty.rt.approve(run.approvals[0].id, by="boss")
    (again,) = empty.rt.wait(run.id).approvals
    assert "bob" in again.preview and empty.sql("SELECT count(*) FROM t WHERE who = 'bob'") == [(1,)]
    empty.rt.approve(again.id, by="boss")
    assert empty.rt.wait(run.id).status == "completed" and empty.sql("SELECT id FROM t WHERE who = 'bob'") == []


def test_rows_that_change_between_the_last_preview_and_the_write_are_left_alone(empty):
    run = empty.run(prepared(empty, approval=True), delete("t", status="new"))
    pending, writing = [SWAP], []

    @sa.event.listens_for(empty.engine, "before_cursor_execute")
    def notice(connection, cursor, statement, *_):
        if "backstay_receipts" in statement:  # Only the write itself needs receipts.
            writing.append(True)

    @sa.event.listens_for(empty.engine, "checkin")
    def meddle(*_):
        if writing and pending:
            empty.sql(pending.pop())

    empty.rt.approve(run.approvals[0].id, by="boss")
    empty.rt.wait(run.id)
    assert "not the ones that were approved" in empty.results(run)[0] and len(empty.sql("SELECT * FROM t")) == 2


def test_a_tool_that_raises_and_is_rolled_back_has_plainly_failed(shop):
    @database(shop).tool
    def slow(tx) -> None:
        """Give up."""
        tx.delete("orders", {"id": 2})
        raise TimeoutError("too slow")

    run = shop.run(slow, call(slow), call(slow))
    assert (run.status, run.interrupted) == ("completed", ())
    assert shop.results(run)[0] == "TimeoutError: too slow" and len(shop.sql("SELECT * FROM orders")) == 4


@only("postgres")
def test_a_forked_child_does_not_share_its_parents_connection(shop):
    script = f"""
import os, sqlalchemy as sa
from backstay.sql import Database
engine = sa.create_engine({shop.engine.url.render_as_string(False)!r})
Database(engine, ["orders"]).check()
def backend():
    with engine.connect() as connection:
        return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()
first = backend()
if os.fork():
    os.wait()
print(backend() == first, flush=True)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
