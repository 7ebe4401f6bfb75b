"""Stores that earlier code made stay whole and go on, as they are, backed up, and on PostgreSQL."""

import importlib
import json
import re
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

import backstay
from backstay import Runtime
from backstay.journal import codec, threads
from backstay.journal.records import Records
from backstay.journal.sqlite import SqliteConnection
from tests.cli.conftest import cli
from tests.journal.format1 import app as first
from tests.journal.format2 import app as second
from tests.journal.format3 import app as third
from tests.postgres import ordinary_store
from tests.waiting import until

__all__ = ["cli", "ordinary_store"]
FORMATS = (1, 2, 3)


def unpacked(number, folder):
    with zipfile.ZipFile(Path(__file__).with_name(f"format{number}") / "store.zip") as archive:
        archive.extractall(folder)
    return folder / "agents.db"


def is_within(old, new):
    """A newer Backstay may add fields."""
    if isinstance(old, dict):
        return all(is_within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(is_within, old, new)) if isinstance(old, list) else old == new


def test_every_kind_of_entry_and_record_is_in_a_fixture_and_reads_as_it_was_written(tmp_path):
    source, known, entries, records = Path(backstay.__file__).parent, {}, set(), set()
    for path in source.rglob("*.py"):
        if re.search(r"\bRecords[(\[]|\(Body,", path.read_text()):
            module = importlib.import_module(".".join(path.relative_to(source.parent).with_suffix("").parts))
            known |= {each.kind: each for each in vars(module).values() if isinstance(each, Records)}
    for number in FORMATS:
        store = unpacked(number, tmp_path / str(number))
        with Runtime(store, drive="none"), closing(sqlite3.connect(store, factory=SqliteConnection)) as db:
            for (thread,) in db.execute("SELECT id FROM threads"):
                entries |= {type(entry.body) for entry in threads.read(db, threads.find(db, thread))}
            for kind, tenant, id, value in db.execute("SELECT kind, tenant, id, value FROM records"):
                now = msgspec.json.encode(known[kind].get(db, tenant, id))
                assert is_within(json.loads(value), json.loads(now)), kind
                records.add(kind)
    assert entries == set(codec.entry_types())
    assert records == set(known)


@pytest.mark.parametrize(
    ("number", "route"),
    [(1, "opened"), (1, "backed up"), (1, "migrated"), (2, "opened"), (2, "migrated"), (2, "migrated and backed up")],
)
def test_an_old_store_is_whole_and_goes_on(cli, tmp_path, request, number, route):
    store = old = unpacked(number, tmp_path / "old")
    seen, before = json.loads(old.with_name("seen.json").read_text()), old.read_bytes()
    if "migrated" in route:
        store = request.getfixturevalue("ordinary_store")
        done = cli("migrate", store, "--store", old, "--json")
        assert (done.code, done.json["runs"]["waiting"]) == (0, 1)
    if "backed up" in route:
        assert cli("backup", tmp_path / "new/copy.db", "--store", store).code == 0
        store = tmp_path / "new/copy.db"
    assert old.read_bytes() == before or "migrated" in route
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


@pytest.mark.parametrize("route", ["opened", "migrated"])
def test_a_store_of_format_3_keeps_its_hold_its_policy_and_its_approved_values(cli, tmp_path, request, route):
    store = old = unpacked(3, tmp_path)
    seen = json.loads(old.with_name("seen.json").read_text())
    if route == "migrated":
        store = request.getfixturevalue("ordinary_store")
        assert cli("migrate", store, "--store", old).code == 0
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
