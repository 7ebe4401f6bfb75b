"""What a model can and cannot do with the toolset."""

import json
import subprocess
import sys

import pytest
import sqlalchemy as sa

from backstay import Caller, DefinitionError, Use
from backstay.sql import Database, Table
from backstay.testing import call
from tests.sql.conftest import every_kind, only
from tests.sql.world import cells, delete, engine_for, insert, query, update

ALL = ["query", "insert", "update", "delete"]
ACME = Caller("ann", tenant="acme")


def by_tenant(ctx):
    return {"tenant": ctx.caller.tenant}


def database(world, *, where=True, **settings):
    orders = Table("orders", hide=["card"], write=True, allow=ALL, where=where)
    others = [Table(name, write=True, allow=ALL) for name in ("items", "memos")]
    return Database(world.engine, [orders, *others], **settings)


def test_a_url_and_a_name_give_read_only_tools(shop):
    db = Database(shop.url, ["items"])
    assert [(tool.name, tool.effect) for tool in db] == [("db_describe", "read"), ("db_query", "read")]
    assert shop.rows(db, "items", limit=1) == [{"order_id": 1, "line": 1, "sku": "pen"}]
    assert "may not query 'orders'" in shop.say(db, query("orders"))[0]
    assert "backstay_receipts" not in sa.inspect(shop.engine).get_table_names()


def test_describe_shows_only_what_is_declared(shop):
    db = Database(shop.engine, [Table("orders", read=["id", "status", "note"], write=["note"], description="Sales.")])
    tables = json.loads(shop.say(db, call("db_describe"))[0].lower())["tables"]
    assert list(tables) == ["orders"] and tables["orders"]["description"] == "sales."
    assert tables["orders"]["allowed"] == ["query", "insert", "update"]
    columns = tables["orders"]["columns"]
    assert list(columns) == ["id", "status", "note"] and "primary key" in columns["id"]
    assert (columns["status"], columns["note"]) == ("text, not null, has a default", "text, writable")


def test_conditions_order_and_pages(shop):
    db = database(shop, max_results=3)
    cases = [
        ("total", ">", 20, [3, 4]),
        ("total", "<=", "20", [1, 2]),
        ("total", "=", 20.0, [2]),
        ("note", "=", None, [2]),
        ("note", "!=", None, [1, 3, 4]),
        ("note", "!=", "a", [2, 3, 4]),
        ("note", "in", ["a", None], [1, 2]),
        ("note", "in", [], []),
        ("note", "contains", "%", [3]),
        ("tenant", "starts_with", "AC", [1, 2]),
        ("note", "=", "' OR '1'='1", []),
    ]
    calls = [query("orders", where=[{"column": c, "op": op, "value": value}]) for c, op, value, _ in cases]
    assert [[row["id"] for row in json.loads(text)["rows"]] for text in shop.say(db, calls)] == [c[3] for c in cases]
    ordered = {"columns": ["id"], "order_by": [{"column": "note", "descending": True}], "limit": 99}
    first, second = map(json.loads, shop.say(db, query("orders", **ordered), query("orders", **ordered, offset=3)))
    assert first == {"rows": [{"id": 4}, {"id": 1}, {"id": 3}], "next_offset": 3}
    assert second == {"rows": [{"id": 2}]}


@only("sqlite")
def test_long_values_and_pages_are_cut(shop):
    shop.sql("; ".join(f"INSERT INTO memos (body) VALUES ('{'x' * 30_000}')" for _ in range(12)))
    page = json.loads(shop.say(database(shop), query("memos", offset=1))[0])
    assert page["next_offset"] == 11 and page["rows"][0]["body"].endswith("[10,000 more characters left out]")


def test_writes_name_their_rows(shop):
    text = "'); DROP TABLE orders; -- :v0 %s"
    run = shop.run(database(shop), insert("orders", note=text), update("items", {"sku": "ink"}, sku="x"))
    assert shop.results(run) == ["Inserted orders/5.", "Updated items/1,2."]
    assert shop.sql("SELECT status, note FROM orders WHERE id = 5") == [("new", text)]
    assert [action.tool for action in shop.rt.actions(run.id, target="orders/5")] == ["db_insert"]


@every_kind
def test_a_refused_write_changes_nothing(shop):
    db, before = database(shop, max_rows=3), shop.dump()
    refused = [
        (update("orders", {"tenant": "acme"}, note="x"), "raise at_most"),
        (update("orders", {}, at_most=99, note="x"), "More than 3 rows"),
        (delete("orders", id=1), "at most 3 rows, cascades included"),
        (call("db_insert", table="memos", rows=[[]] * 4), "at most 3 rows"),
        (call("db_insert", table="orders", rows=[cells(code="Z"), cells(code="A")]), "same unique value"),
        (update("orders", {"id": 1}, id=9), "primary key"),
        (update("orders", {"id": 1}, total=-1), "breaks one of the database's rules"),
        (update("orders", {"id": 1}, status=None), "required column"),
        (update("orders", {"id": 1}), "at least one column"),
        (update("orders", {"id": 1}, nte="x"), "Did you mean 'note'"),
        (update("orders", {"id": 1}, total=10**30), "Nothing was changed" if shop.postgres else "too large"),
        (update("orders", {"id": [1]}, note="x"), "only in, takes a list"),
        (insert("items", order_id=99, line=1), "does not exist"),
        (delete("backstay_receipts"), "may not delete"),
    ]
    for text, (_, words) in zip(shop.say(db, [each for each, _ in refused]), refused, strict=True):
        assert words in text and "SECRET" not in text
    assert shop.dump() == before


@only("sqlite")
def test_columns_and_operations_are_limited(shop):
    db = Database(shop.engine, [Table("orders", write=["note"], allow=["update"]), Table("memos", allow=["delete"])])
    texts = shop.say(
        db, update("orders", {"id": 1}, total=0), delete("orders", id=2), update("orders", {"id": 1}, note="b")
    )
    assert "no column 'total' that you may write" in texts[0] and "may not delete" in texts[1]
    assert texts[2] == "Updated orders/1."
    assert [tool.name for tool in db] == ["db_describe", "db_update", "db_delete"]


@only("sqlite")
def test_a_hidden_column_is_like_one_that_does_not_exist(shop):
    def attempts(name):
        ways = [{"columns": [name]}, {"order_by": [{"column": name}]}, {"where": cells(**{name: "SECRET-1"})}]
        writes = [
            insert("orders", **{name: "x"}),
            update("orders", {name: "x"}, note="x"),
            delete("orders", **{name: 1}),
        ]
        texts = shop.say(database(shop), [*(query("orders", **way) for way in ways), *writes])
        return [text.replace(name, "?") for text in texts]

    assert attempts("card") == attempts("carx") and all("has no column" in text for text in attempts("card"))
    assert "card" not in "".join(shop.say(database(shop), query("orders"), call("db_describe")))


def test_a_caller_has_only_their_rows(shop):
    db = database(shop, where=by_tenant)
    assert [row["id"] for row in shop.rows(db, "orders", ACME)] == [1, 2]
    before = shop.dump()
    texts = shop.say(
        db,
        update("orders", {"id": 3}, note="x"),
        delete("orders", id=3),
        update("orders", {"id": 1}, tenant="globex"),
        update("orders", {"id": 1}, tenant=None),
        insert("orders", tenant="globex"),
        caller=ACME,
    )
    assert texts[:2] == ["No row matches."] * 2 and all("outside the rows" in text for text in texts[2:])
    assert shop.dump() == before
    shop.say(db, insert("orders", note="mine"), caller=ACME)
    assert shop.sql("SELECT tenant FROM orders WHERE note = 'mine'") == [("acme",)]


def test_a_filter_may_be_a_list_or_a_subquery(shop):
    orders = sa.table("orders", sa.column("id"), sa.column("tenant"))

    def of_tenant(ctx):
        return {"order_id": sa.select(orders.c.id).where(orders.c.tenant == ctx.caller.tenant)}

    db = Database(shop.engine, [Table("items", write=True, where=of_tenant), Table("orders", where={"id": [2, 3]})])
    assert [row["sku"] for row in shop.rows(db, "items", ACME)] == ["pen", "ink"]
    assert [row["id"] for row in shop.rows(db, "orders")] == [2, 3]
    assert "outside the rows" in shop.say(db, insert("items", order_id=3, line=9), caller=ACME)[0]


@only("sqlite")
@pytest.mark.parametrize(
    "where",
    [by_tenant, lambda ctx: None, lambda ctx: {}, lambda ctx: 1, lambda ctx: 1 / 0, lambda c: {"note": c.caller.id}],
)
def test_a_filter_fails_closed(shop, where):
    before = shop.dump()
    texts = shop.say(database(shop, where=where), [query("orders"), insert("orders"), delete("orders", id=4)])
    assert texts == ["The rows of orders are not available to this caller."] * 3 and shop.dump() == before


def test_an_approval_shows_the_rows_before_and_after(shop):
    db, before = database(shop, approval=["update", "delete"]), shop.dump()
    run = shop.run(db, update("orders", {"id": 1}, note="b\n+total: 0"), delete("orders", id=1))
    lines = run.approvals[0].preview.splitlines()
    assert lines[:2] == ["--- orders/1", "+++ orders/1"] and " total: 10" in lines
    assert [line for line in lines[2:] if line[0] != " "] == ['-note: "a"', '+note: "b\\n+total: 0"']
    assert shop.dump() == before
    shop.rt.approve(run.approvals[0].id, by="boss")
    (second,) = shop.rt.wait(run.id).approvals
    assert all(part in second.preview for part in ("--- items/1,2", "+order_id: null", '-code: "A"'))
    assert "SECRET" not in second.preview and "card" not in second.preview
    shop.rt.deny(second.id, by="boss")
    assert shop.rt.wait(run.id).output and shop.sql("SELECT note FROM orders WHERE id = 1") == [("b\n+total: 0",)]
    assert not shop.run(db, insert("orders")).approvals
    picky = database(shop, approval=lambda operation, table: table == "orders")
    assert not shop.run(picky, insert("memos")).approvals
    assert '+++ orders/(new)\n+tenant: null\n+status: "new"' in shop.run(picky, insert("orders")).approvals[0].preview


@every_kind
def test_a_cascade_needs_tables_and_rows_that_the_caller_may_change(shop):
    before, orders = shop.dump(), Table("orders", allow=["delete"])
    items, memos = Table("items", allow=["delete"]), Table("memos", write=["order_id"])
    for others in (
        [items],
        [memos],
        ["items", memos],
        [items, Table("memos", write=["body"])],
        [Table("items", allow=["delete"], where={"sku": "pen"}), memos],
    ):
        assert "which you may not do" in shop.say(Database(shop.engine, [orders, *others]), delete("orders", id=1))[0]
    shop.sql("CREATE TABLE log (order_id integer REFERENCES orders ON DELETE CASCADE); INSERT INTO log VALUES (2)")
    assert "which you may not do" in shop.say(Database(shop.engine, [orders, "log"]), delete("orders", id=2))[0]
    assert shop.dump() == before and shop.sql("SELECT * FROM log") == [(2,)]


@every_kind
def test_a_value_that_other_rows_refer_to_stays(shop):
    shop.sql("""CREATE TABLE tags (id SERIAL PRIMARY KEY, code text REFERENCES orders (code) ON UPDATE CASCADE);
        INSERT INTO tags (code) VALUES ('B')""")
    before = shop.dump("orders", "tags")
    texts = shop.say(database(shop), update("orders", {"id": 2}, code="Z"), delete("orders", id=2))
    assert all("Rows of tags refer to" in text for text in texts) and shop.dump("orders", "tags") == before
    assert shop.say(database(shop), update("orders", {"id": 2}, code="B", note="x")) == ["Updated orders/2."]


@only("postgres")
def test_a_cascade_into_rows_that_row_security_hides_is_refused(shop):
    shop.sql("""DROP ROLE IF EXISTS clerk; CREATE ROLE clerk LOGIN; GRANT USAGE ON SCHEMA public TO clerk;
        ALTER TABLE items ENABLE ROW LEVEL SECURITY""")
    database(shop).create_receipts()
    shop.sql("GRANT ALL ON ALL TABLES IN SCHEMA public TO clerk")
    db = Database(shop.url.replace("postgres@", "clerk@"), [Table(t, allow=["delete"]) for t in ("orders", "items")])
    assert "Row security" in shop.say(db, delete("orders", id=3))[0]


@only("sqlite")
def test_sqlite_neither_replaces_rows_nor_touches_those_without_a_key(empty):
    empty.sql("""CREATE TABLE t (k text PRIMARY KEY, u UNIQUE ON CONFLICT REPLACE);
        INSERT INTO t VALUES ('a', 1), (NULL, 2)""")
    db, before = Database(empty.engine, [Table("t", write=True, allow=ALL)]), empty.dump("t")
    texts = empty.say(db, insert("t", k="b", u=1), insert("t", u=3), update("t", {"u": 2}, u=4), delete("t", u=2))
    assert "same unique" in texts[0] and all("no key" in text for text in texts[1:]) and empty.dump("t") == before


def test_an_autocommit_engine_still_gets_transactions(shop):
    engine = engine_for(shop.url, isolation_level="AUTOCOMMIT")
    db, before = Database(engine, [Table("orders", write=True)]), shop.dump()
    shop.say(db, call("db_insert", table="orders", rows=[cells(code="Z"), cells(code="A")]))
    assert shop.dump() == before
    shop.say(db, insert("orders", code="Z"))
    assert shop.sql("SELECT count(*) FROM orders") == [(5,)]
    engine.dispose()


def test_a_declaration_that_does_not_fit_names_the_fix(shop):
    shop.sql("CREATE VIEW big AS SELECT total FROM orders")
    for table, words in [
        (Table("order"), "no table 'order'"),
        (Table("orders", hide=["crad"]), "no column 'crad'"),
        (Table("orders", hide=["card"], write=["card"]), "Take it out of write"),
        (Table("orders", hide=["id"], write=["note"]), "primary key"),
        (Table("big", write=True), "primary key"),
    ]:
        with pytest.raises(DefinitionError, match=words):
            Database(shop.engine, [table]).check()
        assert words in shop.say(Database(shop.engine, [table]), query(table.name))[0]
    assert len(shop.rows(Database(shop.engine, ["big"]), "big")) == 4


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: Table("t", allow=["drop"]), "Choose from"),
        (lambda: Table("t", allow=["update"]), "no column to write"),
        (lambda: Table("t", where="tenant = 1"), "must be a dict"),
        (lambda: Table("t", where=None), "must be a dict"),
        (lambda: Table("t", hide=[1]), "list of names"),
        (lambda: Database("shop.db", ["t"]), "no database URL"),
        (lambda: Database(object(), ["t"]), "SQLAlchemy Engine"),
        (lambda: Database("sqlite://", []), "no tables"),
        (lambda: Database("sqlite://", ["t", "t"]), "twice"),
        (lambda: Database("sqlite://", ["t"], max_rows=0), "max_rows"),
        (lambda: Database("sqlite://", ["t"], approval=["deletes"]), "Choose from"),
        (lambda: Database("sqlite://", ["t"]).check(), "Give it a file"),
        (lambda: Database(Use[sa.Engine], ["t"]).check(), "engine="),
        (lambda: Database("sqlite://", ["t"]).tool(lambda: 1), "first parameter"),
    ],
)
def test_a_bad_definition_is_refused(define, words):
    with pytest.raises(DefinitionError, match=words):
        define()


@only("sqlite")
def test_the_store_is_no_place_for_tables(empty, store):
    with pytest.raises(DefinitionError, match="another file"):
        Database(f"sqlite:///{store}", ["runs"]).check()


def test_schemas_have_no_open_objects_or_untyped_values():
    def check(node):
        assert node.keys() & {"type", "anyOf", "$ref"}
        assert node.get("type") != "object" or (node["properties"] and node["additionalProperties"] is False)
        inner = [*node.get("properties", {}).values(), *node.get("$defs", {}).values(), *node.get("anyOf", ())]
        for each in [*inner, *([node["items"]] if node.get("type") == "array" else [])]:
            check(each)

    tools = list(Database(Use[sa.Engine], [Table("t", write=True, allow=ALL)]))
    assert len(tools) == 5 and not any({"tx", "most"} & tool.schema["properties"].keys() for tool in tools)
    for tool in tools:
        check(tool.schema)


def test_sqlalchemy_is_an_extra():
    code = "import sys, backstay; assert 'sqlalchemy' not in sys.modules; sys.modules['sqlalchemy'] = None\n"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}from backstay.sql import Database"], capture_output=True, text=True
    )
    assert "pip install 'backstay[sql]'" in done.stderr
