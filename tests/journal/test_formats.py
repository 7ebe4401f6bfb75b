"""Stores that earlier code made stay whole and go on, as they are, backed up, and on PostgreSQL."""

import importlib
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

import backstay
from backstay import Runtime
from backstay.journal import codec, threads
from backstay.journal.records import Records
from backstay.journal.schema import MIGRATIONS
from backstay.journal.sqlite import SqliteConnection
from tests.cli.conftest import cli
from tests.journal import archives
from tests.journal.format1 import app as first
from tests.journal.format2 import app as second
from tests.journal.format3 import app as third
from tests.journal.format4 import app as fourth
from tests.postgres import ordinary_store
from tests.waiting import until

__all__ = ["cli", "ordinary_store"]
FORMATS = range(1, len(MIGRATIONS) + 1)


@pytest.fixture
def old_store(cli, tmp_path, request):
    """Give a function that returns a format's store after a route, and what was seen in it when it was made."""

    def prepare(number, route):
        store = old = archives.unpacked(number, tmp_path / "old")
        seen, before = json.loads(old.with_name("seen.json").read_text()), old.read_bytes()
        if "kept in PostgreSQL" in route:
            store = archives.restored(number, request.getfixturevalue("ordinary_store"), old.parent)
        if "migrated" in route:
            store = request.getfixturevalue("ordinary_store")
            done = cli("migrate", store, "--store", old, "--json")
            assert (done.code, done.json["runs"]["waiting"]) == (0, list(seen["runs"].values()).count("waiting"))
        if "backed up" in route:
            assert cli("backup", tmp_path / "new/copy.db", "--store", store).code == 0
            store = tmp_path / "new/copy.db"
        assert old.read_bytes() == before or "migrated" in route
        return store, seen

    return prepare


def is_within(old, new):
    """A newer Backstay may add fields."""
    if isinstance(old, dict):
        return all(is_within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(is_within, old, new)) if isinstance(old, list) else old == new


@pytest.mark.parametrize("number", FORMATS)
def test_the_migrations_of_a_format_still_make_the_tables_of_its_fixture(tmp_path, number):
    """An edit of a migration would never reach the stores that have already had it."""

    def tables(db):
        return {name: (sql or "").split() for name, sql in db.execute("SELECT name, sql FROM sqlite_schema")}

    with closing(sqlite3.connect(archives.unpacked(number, tmp_path))) as old, closing(sqlite3.connect("")) as new:
        new.executescript(";".join(MIGRATIONS[:number]))
        assert tables(old) == tables(new)


def test_every_kind_of_entry_and_record_is_in_a_fixture_and_reads_as_it_was_written(tmp_path):
    source, known, entries, records = Path(backstay.__file__).parent, {}, set(), set()
    for path in source.rglob("*.py"):
        if re.search(r"\bRecords[(\[]|\(Body,", path.read_text()):
            module = importlib.import_module(".".join(path.relative_to(source.parent).with_suffix("").parts))
            known |= {each.kind: each for each in vars(module).values() if isinstance(each, Records)}
    for number in FORMATS:
        store = archives.unpacked(number, tmp_path / str(number))
        with Runtime(store, drive="none"), closing(sqlite3.connect(store, factory=SqliteConnection)) as db:
            for (thread,) in db.execute("SELECT id FROM threads"):
                entries |= {type(entry.body) for entry in threads.read(db, threads.find(db, thread))}
            for kind, tenant, id, value in db.execute("SELECT kind, tenant, id, value FROM records"):
                now = msgspec.json.encode(known[kind].get(db, tenant, id))
                assert is_within(json.loads(value), json.loads(now)), kind
                records.add(kind)
    assert entries == set(codec.entry_types())
    assert records == set(known)


@pytest.mark.long
@pytest.mark.parametrize(
    ("number", "route"),
    [
        *((1, route) for route in ("opened", "backed up", "migrated")),
        *((2, route) for route in ("opened", "migrated", "migrated and backed up", "kept in PostgreSQL")),
        (2, "kept in PostgreSQL and backed up"),
    ],
)
def test_an_old_store_is_whole_and_goes_on(old_store, tmp_path, number, route):
    store, seen = old_store(number, route)
    with Runtime(store, drive="none") as rt:
        check_whole(rt, seen)
        held = [run for run in rt.runs() if run.reason == "restored"]
        assert bool(held) == ("backed up" in route)
        for run in held:
            rt.resume(run)
        if held and number > 1:
            rt.schedules.resume("acme~opening")
    go_on_with_runs(store, tmp_path, seen)
    if number > 1:
        go_on_with_records(store, tmp_path, seen)


@pytest.mark.parametrize("number", [2, 3])
def test_a_backup_before_an_upgrade_leaves_the_way_back_open(old_store, ordinary_store, number):
    import psycopg

    copy, _ = old_store(number, "kept in PostgreSQL and backed up")
    with psycopg.connect(ordinary_store) as original, closing(sqlite3.connect(copy)) as db:
        assert original.execute("SELECT version FROM backstay.backstay_format").fetchone() == (number,)
        assert db.execute("PRAGMA user_version").fetchone() == (number,)


@pytest.mark.parametrize("route", ["opened", "migrated", "kept in PostgreSQL"])
def test_a_store_of_format_3_keeps_its_hold_its_policy_and_its_approved_values(old_store, route):
    store, seen = old_store(3, route)
    third.shipped.clear()
    with Runtime(store, drive="none") as rt:
        check_whole(rt, seen)
        assert (rt.get("inner").enclosing, rt.get("acme~waiting").reason) == ("outer", "restored")
        rt.resume("acme~waiting")
        rt.approve(*rt.approvals(), by="ops")
    with third.runtime(store) as rt:
        until(lambda: rt.get("acme~waiting").reason == "policy_missing")
    with third.runtime(store, policy=third.POLICY) as rt:
        assert (rt.wait("acme~waiting").output, third.shipped) == ("Shipped.", [seen["label"]])


@pytest.mark.parametrize("route", ["opened", "migrated", "kept in PostgreSQL"])
def test_a_store_of_format_4_goes_on_from_each_kind_of_wait(old_store, route):
    store, seen = old_store(4, route)
    fourth.done.clear()
    with Runtime(store, drive="none") as rt:
        check_whole(rt, seen)
        assert "flow.now()" in rt.get("changed").message
    with fourth.runtime(store) as rt:
        assert rt.resolve("key-claim", {"paid": True}) == "delivered"
        assert rt.resolve("key-resolved", {"paid": True}) == "duplicate"
        rt.as_caller(first.ANN).resolve(rt.get("acme~client").waits[0].key, "It is open.")
        rt.resolve("paid:collecting", 4200)
        for approval in rt.approvals():
            rt.approve(approval, by="ops")
        outputs = {
            "claim": "Paid.",
            "resolved": "Paid.",
            "acme~client": "Opened.",
            "masked": "SENT.",
            "handed": "DONE.",
            "overtaken": "Mailed.",
            "collecting": f"Hello. 17 4200 {seen['clocks']['collecting']}",
            "changed": f"Hello. 17 100 {seen['clocks']['changed']}",
        }
        assert {id: rt.wait(id, 60, until="end").output for id in outputs} == outputs
        assert sorted(fourth.done) == ["credited 7", f"mailed {fourth.ADDRESS}", "mailed bob"]
        assert (rt.get("handed").context, rt.thread("desk").agent) == (fourth.Ticket("7"), "billing")
        assert rt.get("asleep").waits[0].deadline.year > 2100
        assert rt.cancel("asleep").status == "cancelled"


@pytest.mark.parametrize("route", ["opened", "migrated", "kept in PostgreSQL"])
def test_a_store_of_format_4_keeps_its_records_and_finishes_its_erasure(old_store, route):
    store, _ = old_store(4, route)
    with fourth.runtime(store) as rt:
        assert [each.error for each in rt.operations.tracebacks("raised")] == ["KeyError: 'shelf'"]
        assert [each.name for each in rt.agents.list(removed=True)] == ["shop"]
        assert len(rt.agents.history("shop")) == 3
        assert fourth.replace_token(rt, "first", "second")
        assert (rt.thread("retried").agent, rt.schedules.get("reminder").thread) == ("finder", "retried")
        until(lambda: "zed" not in rt.usage().by_caller)
        assert [each for each in rt.usage().by_caller if each.startswith("erased")]


def check_whole(rt, seen):
    assert {run.id: run.status for run in rt.runs()} == seen["runs"] and rt.usage().usd == seen["usd"]
    assert [each.id for each in rt.threads()] == list(seen["exports"])
    for thread, text in seen["exports"].items():
        now = rt.export(thread, exact=True)
        assert is_within(*([json.loads(line) for line in each.splitlines()] for each in (text, now)))
        rt.messages(thread)


def go_on_with_runs(store, folder, seen):
    (notes := folder / "notes.txt").write_text("new\n")
    first.refunds.clear()
    with first.runtime(store, folder) as rt:
        (approval,) = rt.approvals()
        rt.approve(approval.id, by="ops")
        assert (rt.wait("acme~waiting").output, first.refunds) == ("The clerk did it.", [7])
        assert rt.run(first.boss, "Refund order 7", run_id="waiting", caller=first.ANN).status == "completed"
        rt.undo("edited")
        assert notes.read_text() == "old\n"
        rt.memory.add("The walrus is called Otto", scope="ann")
        assert len(rt.memory.search("walrus", scope="ann")) == 2 and rt.memory.search("zurich", scope="ann")
        for thread in ("talk", "forked", None):
            assert (run := rt.run(first.talker, "More", thread=thread)).status == "completed"
        assert rt.runs()[0].id == run.id and rt.usage().usd > seen["usd"]


def go_on_with_records(store, folder, seen):
    (upload,) = second.as_server(store, lambda uploads, _: uploads.get([seen["upload"]]))
    user, _ = second.as_server(store, lambda _, users: users.sign_in(seen["token"], ["token"]))
    assert (upload.text, user.id, user.tenant) == ("lamp", "ann", "acme")
    with second.runtime(store, folder) as rt:
        assert "Small talk" in [each.title for each in rt.threads()]
        assert rt.schedules.get("acme~opening").next_at.year == 2999
        assert f"{rt.schedules.resume('weekly').next_at:%a %H %z}" in ("Mon 09 +0100", "Mon 09 +0200")
        assert rt.learning.outcome("acme~quoted").correction == "Quote prices with tax."
        assert (rt.agents.get("shop", tenant="acme").instructions, second.sell(rt).output) == ("Sell lamps.", "$10")
        rt.learning.accept(*rt.learning.proposals(status="waiting"), by="ops")
        assert second.sell(rt).output == "$12 with tax"
        rt.learning.rollback("prices", tenant="acme")
        assert rt.skills.get("prices", tenant="acme").text == second.SKILL
        spent = rt.usage().usd
        assert (second.evaluated(rt).score, rt.usage().usd) == (1, spent)
        if isinstance(store, str):
            run = rt.start(first.talker, "Hi", thread="elsewhere")
            until(lambda: rt.get(run).reason == "files_elsewhere")
