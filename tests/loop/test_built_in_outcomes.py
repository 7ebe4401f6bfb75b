"""The built-in tools fail on an ordinary mistake, and are interrupted when their effect is unknown."""

import contextlib
import sqlite3

import pytest

from backstay import Memory
from backstay.sandbox import Sandbox, execute, file_tools, local
from backstay.sql import Database, Table, Transaction
from backstay.testing import call
from tests.engine.stage import outcomes, results, scripted


@pytest.fixture
def shop(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.executescript("CREATE TABLE orders (id INTEGER PRIMARY KEY); INSERT INTO orders VALUES (1)")
    return Database(
        f"sqlite:///{tmp_path}/shop.db", [Table("orders", allow=["query", "insert"], write=True)], name="shop"
    )


@pytest.fixture
def rt(runtime, tmp_path):
    (tmp_path / "work").mkdir()
    return runtime(resources={Sandbox: lambda run: local(tmp_path / "work")})


def test_ordinary_mistakes_fail_and_may_be_made_again(rt, shop):
    mistakes = [
        call("write_file", path="../outside", content=""),
        call("edit_file", path="missing", old="a", new="b"),
        call("shop_insert", table="orders", rows=[[{"column": "id", "value": 1}]]),
        call("remember", text=" "),
    ]
    run = rt.run(scripted(mistakes, mistakes, "Done", tools=[file_tools, shop], memory=Memory()), "Go")
    assert (run.status, outcomes(rt, run)) == ("completed", ["failed"] * 8)


def test_a_command_that_is_ended_where_it_could_reach_a_network_is_interrupted(rt):
    run = rt.run(scripted(call(execute, command="sleep 60", timeout=0.05), "Done", tools=[execute]), "Go")
    (result,) = results(rt, run)
    assert result.outcome == "interrupted"
    assert "timed_out" in result.text


@pytest.mark.parametrize(("mails", "outcome"), [(False, "failed"), (True, "interrupted")])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_transaction_that_is_rolled_back_has_failed_unless_it_acted_elsewhere(
    rt, shop, tmp_path, mails, outcome, lazy
):
    @shop.tool
    def order(tx: Transaction):
        """Order."""
        tx.insert("orders", {"id": 2})
        if mails:
            (tmp_path / "mail").write_text("Ordered.")
        return (1 // each for each in [0]) if lazy else 1 // 0

    run = rt.run(scripted(call(order), call("shop_query", table="orders"), "Done", tools=[order, shop]), "Go")
    first, rows = results(rt, run)
    assert (first.outcome, rows.text) == (outcome, '{"rows":[{"id":1}]}')
    assert "ZeroDivisionError" in first.text
