"""Undoing rows, and the host's own tools."""

import datetime
import decimal
import sqlite3
import subprocess
import sys
import uuid

import pytest
import sqlalchemy as sa

from backstay import Caller, Runtime, ToolContext, ToolError, UndoConflict, Use
from backstay.sql import Database, Table, Transaction
from backstay.testing import call
from tests.sql.conftest import every_kind, only
from tests.sql.test_tools import ACME, ALL, by_tenant, database
from tests.sql.world import SHOP, World, delete, engine_for, insert, update

POSTGRES_VALUES = r'''
CREATE TYPE mood AS ENUM ('up', 'down');
CREATE TABLE "O:dd %" (id int GENERATED ALWAYS AS IDENTITY, day date, n numeric, f float8, r real, b bytea,
    at timestamptz DEFAULT now(), tz timetz, span interval, j json, jb jsonb, u uuid DEFAULT gen_random_uuid(),
    a int[], m mood, ok bool, c char(4), "a :b%""" varchar(3), twice numeric GENERATED ALWAYS AS (n * 2) STORED,
    PRIMARY KEY (id, day));
INSERT INTO "O:dd %" VALUES
    (DEFAULT, '2024-02-29', 1.10, 0.1::float8 + 0.2, 1.1, '\x00ff', '2024-01-01 00:00:00.000001+05:45', '01:02+03',
    '1 mon -2 days 00:00:00.5', '{"b": 1,  "b": 1e400}', 'null', DEFAULT, '[0:1]={1,NULL}', 'up', true, 'x', 'é'),
    (DEFAULT, 'infinity', 'NaN', '-0', 'Infinity', '', '-infinity', NULL, NULL, 'null', NULL, NULL, '{}', NULL, false,
    '', ''),
    (DEFAULT, '0044-03-15 BC', 123456789012345678901234567890.000000001, 5e-324, 'NaN', NULL, NULL, NULL, NULL, NULL,
    '[1.50]', NULL, '{{1},{2}}', NULL, NULL, NULL, NULL)'''
SQLITE_VALUES = r'''
CREATE TABLE "O:dd %" (id, day DATE, n NUMERIC, f REAL, b BLOB, at TIMESTAMP DEFAULT CURRENT_TIMESTAMP, j JSON,
    "a :b%""", twice AS (n * 2), PRIMARY KEY (id, day));
INSERT INTO "O:dd %" VALUES (1, 'some day', 1.10, 0.1 + 0.2, x'00ff', 'not a time', 'null', 1),
    ('1', 5, 'text', 9e999, 'text', NULL, NULL, 1.0), (x'31', 2.5, 9223372036854775807, 5e-324, x'', 7, '{ }', '1'),
    (0.5, x'', NULL, 'a' || char(0) || 'b', '\x41', '', '', x'31')'''


def conflicts(world, run, **options):
    """The refusal, which must have changed nothing."""
    before = world.dump()
    with pytest.raises(UndoConflict) as caught:
        world.rt.undo(run.id, **options)
    assert world.dump() == before
    return {each.target: each.reason for each in caught.value.conflicts}


@pytest.mark.long
def test_undo_and_redo_restore_exact_values(empty):
    empty.sql(POSTGRES_VALUES if empty.postgres else SQLITE_VALUES)
    hostile = {"options": "-c extra_float_digits=-3 -c DateStyle=German -c bytea_output=escape"}
    engine = engine_for(
        empty.url, connect_args=hostile if empty.postgres else {"detect_types": sqlite3.PARSE_DECLTYPES}
    )
    name, dump = "O:dd %", lambda: empty.dump('"O:dd %"')
    db, before = Database(engine, [Table(name, write=True, allow=ALL)]), dump()
    kept = ("id", "day", "twice")
    blank = {column: None for column in empty.rows(db, name)[0] if column not in kept}
    numbers = {"n": "2.50", "f": 1.5, "b": "\\x41", "j": "null", 'a :b%"': 1}
    for calls in (
        [update(name, {}, 9, **blank)],
        [update(name, {}, 9, **numbers)],
        [delete(name, 9)],
        [insert(name, day="2025-01-01", **({} if empty.postgres else {"id": 7})), update(name, {}, 9, n=3)],
    ):
        run = empty.run(db, *calls)
        after = dump()
        assert after != before, empty.results(run)
        for turn, expected in ((empty.rt.undo, before), (empty.rt.redo, after), (empty.rt.undo, before)):
            assert not turn(run.id).partial and dump() == expected
    engine.dispose()


@only("postgres")
def test_what_a_query_shows_can_be_written_back_and_nothing_is_cut_to_fit(empty):
    empty.sql(POSTGRES_VALUES)
    db, before = Database(empty.engine, [Table("O:dd %", write=True)]), empty.dump('"O:dd %"')
    rows = empty.rows(db, "O:dd %")
    assert [rows[0][name] for name in ("n", "f", "b", "jb", "ok")] == ["1.10", 0.1 + 0.2, "\\x00ff", "null", True]
    for row in rows:
        key = {name: row.pop(name) for name in ("id", "day", "twice")}
        run = empty.run(db, update("O:dd %", {"id": key["id"]}, **row))
        assert empty.results(run)[0].startswith("Updated") and not empty.rt.undo(run.id).irreversible
    assert "does not fit" in empty.say(db, update("O:dd %", {"id": 1}, c="too long"))[0]
    assert empty.dump('"O:dd %"') == before


@only("postgres")
def test_a_change_of_time_zone_is_no_conflict(empty):
    empty.sql("CREATE SCHEMA IF NOT EXISTS other; CREATE TABLE other.t (at timestamptz PRIMARY KEY, seen timestamptz)")
    zone, engine = ["Asia/Tokyo"], engine_for(empty.url)
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(f"SET TIME ZONE '{zone[0]}'"))
    run = empty.run(Database(engine, [Table("other.t", write=True)]), insert("other.t", at="now", seen="now"))
    zone[0] = "America/Lima"
    assert len(empty.rt.undo(run.id).reverted) == 1 and empty.sql("SELECT * FROM other.t") == []
    engine.dispose()


def test_only_the_changed_columns_go_back(shop):
    run = shop.run(database(shop), update("orders", {"id": 1}, status="paid", total=10))
    shop.sql("UPDATE orders SET total = 11, note = 'mine' WHERE id = 1")
    before = shop.dump()
    (item,) = shop.rt.undo(run.id, dry_run=True).reverted
    assert item.target == "orders/1" and '-status: "paid"\n+status: "new"' in item.diff and "SECRET" not in item.diff
    assert shop.dump() == before
    shop.rt.undo(run.id)
    assert shop.sql("SELECT status, total, note FROM orders WHERE id = 1") == [("new", 11, "mine")]


@only("sqlite")
def test_the_diff_of_a_run_has_no_hidden_column(shop, store):
    shop.run(database(shop), delete("orders", id=2))
    printed = subprocess.check_output([sys.executable, "-m", "backstay", "diff", "--store", store], text=True)
    assert '-code: "B"' in printed and "SECRET" not in printed


def test_a_conflict_can_be_skipped_or_forced_and_what_is_overwritten_is_kept(shop):
    run = shop.run(database(shop), update("orders", {"tenant": "acme"}, 2, note="agent"))
    shop.sql("UPDATE orders SET note = 'person' WHERE id = 2")
    assert conflicts(shop, run) == {"orders/2": "Someone has changed note since."}
    for turn, options, notes in [
        (shop.rt.undo, {"skip": "orders/2"}, ["a", "person"]),
        (shop.rt.undo, {"force": True}, ["a", None]),
        (shop.rt.redo, {}, ["agent", "person"]),
    ]:
        turn(run.id, **options)
        assert [note for (note,) in shop.sql("SELECT note FROM orders WHERE id < 3 ORDER BY id")] == notes


@every_kind
def test_a_cascade_is_restored(shop):
    before = shop.dump()
    run = shop.run(database(shop), delete("orders", id=1))
    assert shop.sql("SELECT order_id FROM items UNION ALL SELECT order_id FROM memos") == [(3,), (None,)]
    assert {each.target for each in shop.rt.undo(run.id).reverted} == {"orders/1", "items/1,1", "items/1,2", "memos/1"}
    assert shop.dump() == before


@every_kind
@pytest.mark.parametrize("action", ["CASCADE", "SET NULL", "NO ACTION"])
def test_self_references(empty, action):
    empty.sql(f"""CREATE TABLE t (id integer PRIMARY KEY, up integer REFERENCES t ON DELETE {action});
        INSERT INTO t VALUES (2, 2), (1, 2), (3, 1), (4, 3), (8, NULL), (9, 8); UPDATE t SET up = 9 WHERE id = 8""")
    db, before = Database(empty.engine, [Table("t", write=True, allow=ALL)]), empty.dump("t")
    run = empty.run(db, call("db_delete", table="t", where=[{"column": "id", "op": "<", "value": 5}], at_most=4))
    assert empty.sql("SELECT id FROM t ORDER BY id") == [(8,), (9,)]
    cycle = empty.run(db, delete("t", 2))
    assert ("cycle" in empty.results(cycle)[0]) == (action != "SET NULL")
    empty.rt.undo(cycle.id)
    empty.rt.undo(run.id)
    assert empty.dump("t") == before


@every_kind
def test_an_insert_that_others_refer_to_or_have_changed_is_a_conflict(shop):
    run = shop.run(database(shop), insert("orders"))
    shop.sql("INSERT INTO items VALUES (5, 1, 'theirs')")
    assert "Rows of items now refer to it" in conflicts(shop, run, force=True)["orders/5"]
    shop.sql("DELETE FROM items WHERE order_id = 5; UPDATE orders SET card = 'SECRET-5' WHERE id = 5")
    assert conflicts(shop, run) == {"orders/5": "Someone has changed a hidden column since."}
    shop.rt.undo(run.id, force=True)
    assert shop.sql("SELECT count(*) FROM orders") == [(4,)]
    shop.rt.redo(run.id)
    assert shop.sql("SELECT card FROM orders WHERE id = 5") == [("SECRET-5",)]


@every_kind
def test_a_row_whose_place_is_taken_or_whose_parent_is_gone_is_a_conflict(shop):
    db = database(shop)
    runs = [shop.run(db, each) for each in (delete("orders", id=2), delete("orders", id=4), delete("items", sku="pad"))]
    runs.append(shop.run(db, update("memos", {"id": 1}, body="x")))
    shop.sql("""INSERT INTO orders (id, code) VALUES (2, 'Z'), (9, 'D'); DELETE FROM orders WHERE id = 3;
        DELETE FROM memos""")
    reasons = [reason for run in runs for reason in conflicts(shop, run).values()]
    for reason, words in zip(reasons, ["taken its key", "same unique value", "refer to", "been deleted"], strict=True):
        assert words in reason


@only("sqlite")
def test_a_row_that_has_passed_to_another_tenant_is_left_alone(shop):
    run = shop.run(database(shop, where=by_tenant), update("orders", {"id": 1}, note="x"), caller=ACME)
    shop.sql("UPDATE orders SET tenant = 'globex'")
    assert "no longer among" in conflicts(shop, run, force=True)["orders/1"]


def test_a_column_that_a_trigger_keeps_is_declared_volatile(shop):
    shop.sql(
        """CREATE FUNCTION bump() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN NEW.total = OLD.total + 1; RETURN NEW; END';
        CREATE TRIGGER bump BEFORE UPDATE ON orders FOR EACH ROW EXECUTE FUNCTION bump()"""
        if shop.postgres
        else """CREATE TRIGGER bump AFTER UPDATE OF note ON orders
        BEGIN UPDATE orders SET total = total + 1 WHERE id = NEW.id; END"""
    )
    db = Database(shop.engine, [Table("orders", write=True, volatile=["total"])])
    run = shop.run(db, insert("orders", total=0), *(update("orders", {"id": 5}, note=note) for note in "ab"))
    assert len(shop.rt.undo(run.id).reverted) == 3 and shop.sql("SELECT count(*) FROM orders") == [(4,)]
    run = shop.run(database(shop), insert("orders", id=9, total=0), update("orders", {"id": 9}, note="a"))
    assert conflicts(shop, run) == {"orders/9": "Someone has changed total since."}


def test_missing_receipts_are_a_refusal(shop):
    db = database(shop)
    first, second = (shop.run(db, update("orders", {"id": n}, note="x")) for n in (1, 2))
    assert db.prune_receipts(datetime.timedelta(days=1)) == 0
    assert db.prune_receipts(datetime.timedelta(0)) == 2
    assert "pruned" in conflicts(shop, first)["orders/1"]
    shop.rt.undo(first.id, force=True)
    assert shop.sql("SELECT note FROM orders WHERE id = 1") == [("a",)]
    shop.sql("DROP TABLE backstay_receipts")
    db.create_receipts()
    assert "not the one that was changed" in conflicts(shop, second, force=True)["orders/2"]


def test_a_dropped_column_is_a_refusal(shop):
    run = shop.run(database(shop), delete("orders", id=2))
    shop.sql("ALTER TABLE orders DROP COLUMN note")
    assert "lost a column" in conflicts(shop, run, force=True)["orders/2"]


@only("sqlite")
def test_a_process_without_the_app_is_told_to_load_it(shop, store):
    run = shop.run(database(shop), insert("orders"))
    shop.rt.close()
    with Runtime(store) as shop.rt:
        assert "Load the app" in conflicts(shop, run, force=True)["orders/5"]


def test_each_tenant_may_have_a_database(shop, tmp_path):
    other = World(f"sqlite:///{tmp_path}/globex.db")
    other.sql(SHOP)
    engines, before = {"acme": shop.engine, "globex": other.engine}, (shop.dump(), other.dump())
    db = Database(Use[sa.Engine], [Table("orders", write=True)], approval=True)
    with Runtime(tmp_path / "second.db", resources={sa.Engine: lambda run: engines[run.caller.tenant]}) as shop.rt:
        runs = [shop.run(db, update("orders", {"id": 1}, note=t), caller=Caller("ann", tenant=t)) for t in engines]
        for run in runs:
            assert '-note: "a"' in run.approvals[0].preview
            shop.rt.approve(run.approvals[0].id, by="boss")
            shop.rt.wait(run.id)
        shop.rt.undo(runs[0].id)
        assert shop.dump() == before[0] and other.sql("SELECT note FROM orders WHERE id = 1") == [("globex",)]
        shop.rt.undo(runs[1].id)
    assert other.dump() == before[1]


def test_a_tool_of_the_host_gets_a_transaction_and_undo(shop):
    db = Database(shop.engine, [Table("orders", hide=["card"], where=by_tenant), Table("memos", allow=[])])

    @db.tool(timeout=60)
    def refund(tx: Transaction, ctx: ToolContext, order: int, fail: bool = False) -> dict:
        """Refund an order."""
        (row,) = tx.select("orders", {"id": order})
        with pytest.raises(ToolError, match="outside the rows"):
            tx.update("orders", {"id": order}, {"tenant": "globex"})
        tx.update("orders", {"id": order}, {"status": "refunded", "card": None})
        memo = tx.insert("memos", {"order_id": order, "body": f"{ctx.caller.id} {row['total']}"})
        if fail:
            raise ToolError("The bank said no.")
        return memo

    before = shop.dump()
    assert list(refund.schema["properties"]) == ["order", "fail"] and refund.description == "Refund an order."
    run = shop.run(refund, call(refund, order=1), call(refund, order=2, fail=True), caller=ACME)
    assert shop.results(run) == ['{"id":2,"order_id":1,"body":"ann 10"}', "The bank said no."]
    assert shop.sql("SELECT id FROM orders WHERE status = 'refunded'") == [(1,)]
    report = shop.rt.undo(run.id)
    assert [each.target for each in report.reverted] == ["memos/2", "orders/1"] and not report.irreversible
    assert shop.dump() == before


def test_other_sql_commits_with_the_receipt_and_is_reported_as_irreversible(shop):
    db = database(shop)

    @db.tool
    def by_hand(tx, commit: bool) -> None:
        """Use SQL."""
        tx.connection.execute(sa.text("UPDATE orders SET total = total + 1"))
        tx.insert("memos", {})
        if commit:
            tx.connection.commit()

    before = shop.dump()
    assert "must not commit" in shop.say(by_hand, call(by_hand, commit=True))[0] and shop.dump() == before
    report = shop.rt.undo(shop.run(by_hand, call(by_hand, commit=False)).id)
    assert len(report.reverted) == 1 and [each.target for each in report.irreversible] == ["db: other SQL"]
    assert shop.sql("SELECT sum(total) FROM orders") == [(104,)]


def test_python_values_are_stored_as_sqlalchemy_reads_them(empty):
    values = {
        sa.Uuid(): uuid.UUID(int=7),
        sa.DateTime(): datetime.datetime(2024, 1, 2, 3, 4, 5),
        sa.Date(): datetime.date(2024, 1, 2),
        sa.Numeric(8, 2): decimal.Decimal("1.10"),
        sa.JSON(): [{"a": None}],
        sa.LargeBinary(): b"\0",
        sa.Boolean(): True,
        **({sa.ARRAY(sa.Integer): [1, 2]} if empty.postgres else {}),
    }
    table = sa.Table("t", sa.MetaData(), *(sa.Column(f"c{n}", t, primary_key=not n) for n, t in enumerate(values)))
    table.create(empty.engine)
    db = Database(empty.engine, ["t"])
    row = {f"c{n}": value for n, value in enumerate(values.values())}
    empty.run(db.tool(name="add", description="Add.")(lambda tx: tx.insert("t", row)), call("add"))
    with empty.engine.connect() as connection:
        assert connection.execute(table.select().where(table.c.c1 == row["c1"])).one()._asdict() == row


@only("postgres")
def test_partitions_and_a_set_null_of_some_columns(empty):
    empty.sql("""CREATE TABLE teams (org int, id int, PRIMARY KEY (org, id)) PARTITION BY LIST (org);
        CREATE TABLE teams_1 PARTITION OF teams DEFAULT;
        CREATE TABLE staff (org int, id int, team int, PRIMARY KEY (org, id),
            FOREIGN KEY (org, team) REFERENCES teams ON DELETE SET NULL (team)) PARTITION BY LIST (org);
        CREATE TABLE staff_1 PARTITION OF staff DEFAULT;
        INSERT INTO teams VALUES (1, 2); INSERT INTO staff VALUES (1, 3, 2)""")
    before = empty.dump("teams", "staff")
    for name in ("teams", "teams_1"):
        db = Database(empty.engine, [Table(name, allow=["delete"]), Table("staff", write=["team"])])
        run = empty.run(db, delete(name))
        assert empty.results(run) == [f"Updated staff/1,3. Deleted {name}/1,2."]
        empty.rt.undo(run.id)
        assert empty.dump("teams", "staff") == before


def test_an_undo_builds_no_more_queries_and_reads_no_more_receipts_for_more_rows(shop):
    shop.sql("INSERT INTO orders (tenant) VALUES " + ", ".join(["('few')"] * 2 + ["('many')"] * 20))
    db, sent = Database(shop.engine, [Table("orders", write=True, where={"status": "new"})]), []
    sa.event.listen(shop.engine, "before_execute", lambda connection, statement, *_: sent.append(statement))

    def work(tenant):
        run = shop.run(db, update("orders", {"tenant": tenant}, 20, note="new"))
        sent.clear()
        rows = len(shop.rt.undo(run.id).reverted)
        queries = {id(each) for each in sent if "orders" in str(each)}
        return rows, len(queries), sum("backstay_receipts" in str(each) for each in sent)

    few = work("few")
    assert few[0] == 2 and work("many") == (20, *few[1:])
