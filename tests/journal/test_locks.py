"""Which writes to a PostgreSQL store wait for which, and what a write that named too few locks does."""

import asyncio
import contextlib
import threading
from datetime import UTC, datetime

import pytest

from backstay import Caller, Memory, Runtime, SpendLimit, tool
from backstay.core.messages import Text
from backstay.credentials.vault import Vault
from backstay.erasure import expiry
from backstay.journal import entries as e
from backstay.journal import ledger, runs, threads, waits
from backstay.journal.postgres.batch import WriteBatch
from backstay.journal.postgres.locks import shared
from backstay.journal.postgres.session import PostgresConnection
from backstay.journal.records import Records
from backstay.loop.draft import Draft
from backstay.loop.state import State
from backstay.memory import memories, ranker
from backstay.testing import call
from tests.engine.stage import scripted
from tests.journal.test_conformance import connect
from tests.operations.desk import desk, keeper, sandboxes
from tests.waiting import until

__all__ = ["connect"]
NOTES = Records("note", str)
ANN = Caller("ann")
ALL = ledger.Cap(("all",), "usd", 10)


@pytest.fixture
def store(postgres_server):
    with postgres_server.used_store() as url:
        yield url


@pytest.fixture
async def stores(connect):
    def create(db):
        for thread, root in (("a", None), ("b", None), ("child of a", "a")):
            threads.create(db, thread, ANN, 0, root)
            runs.put(db, runs.RunRecord(f"run of {thread}", thread, "x", ANN, "running", "", 0, 0, 1, 1))

    one, other = await connect(), await connect()
    await one.write(create)
    return one, other


@contextlib.asynccontextmanager
async def paused(store, work, locks):
    """Keep a write open after its work, until the block ends."""
    inside, leave = threading.Event(), threading.Event()

    def stay(db):
        work(db)
        inside.set()
        while not leave.wait(0.05):
            db.execute("SELECT 1")  # or the server would end an idle transaction

    writing = asyncio.create_task(store.write(stay, locks=locks))
    try:
        await asyncio.to_thread(until, lambda: inside.is_set() or writing.done())
        yield writing
    finally:
        leave.set()
        await asyncio.wait([writing])


def charging(tenant, nano, *caps):
    def charge(db):
        payer = ledger.Payer(f"run of {tenant}", tenant, "ann", "x", "x", "")
        ledger.post(db, payer, ledger.Charge(900, "m", "", ledger.Tally(held_nano=nano)))
        for cap in caps:
            ledger.enforce(db, cap, lambda cap, balance: OverflowError(balance))

    return charge


def remembering(caller):
    scope = memories.Scope(caller=caller)
    at = datetime.now(UTC)
    return lambda db: ranker.put(db, memories.Item(f"of {caller} {at}", "tea", scope, "fact", at))


def first(db):
    threads.set_owner(db, threads.find(db, "a").key, "me")
    runs.requested(db, "request")
    NOTES.put(db, "", "of a", "", thread="a")
    remembering("ann")(db)
    waits.lock(db, "", "key")
    charging("acme", 1, ALL)(db)


@pytest.mark.parametrize(
    ("locks", "work", "is_blocked"),
    [
        pytest.param(["b"], lambda db: threads.find(db, "b"), False, id="another thread"),
        pytest.param(["new"], lambda db: threads.create(db, "new", ANN, 0), False, id="a new thread"),
        pytest.param(["b"], charging("other", 1, ALL), False, id="a limit that both share"),
        pytest.param(["b"], remembering("bob"), False, id="another scope's memory"),
        pytest.param(["b"], lambda db: NOTES.put(db, "", "of b", "", thread="b"), False, id="its own record"),
        pytest.param(["b"], lambda db: waits.lock(db, "", "other"), False, id="another wait"),
        pytest.param(["b"], lambda db: waits.lock(db, "", "key"), True, id="the same wait"),
        pytest.param(None, lambda db: None, True, id="no lock named"),
        pytest.param(["a"], lambda db: None, True, id="the same thread"),
        pytest.param(["child of a"], lambda db: None, True, id="its subagent"),
        pytest.param(["b"], lambda db: threads.find(db, "a"), True, id="finds the thread"),
        pytest.param(["b"], lambda db: runs.find(db, "run of child of a"), True, id="finds its subagent's run"),
        pytest.param(["b"], lambda db: runs.requested(db, "request"), True, id="the same request"),
        pytest.param(["b"], remembering("ann"), True, id="the same scope's memory"),
        pytest.param(["b"], lambda db: NOTES.put(db, "", "of a", "", thread="b"), True, id="the same record"),
        pytest.param(["b"], lambda db: NOTES.put(db, "", "shared", ""), True, id="a record of no thread"),
        pytest.param(["b"], lambda db: db.execute("DELETE FROM clock"), True, id="a table of no thread"),
        pytest.param(["b"], lambda db: threads.delete(db, threads.find(db, "b")), False, id="a deletion"),
    ],
)
async def test_a_write_waits_only_for_what_it_touches(stores, postgres_server, locks, work, is_blocked):
    one, other = stores
    blocked = f"""SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid)
                  WHERE NOT granted AND application_name LIKE 'backstay {other.owner} %'"""
    async with paused(one, first, ["a", "request", "note\n\nof a"]) as held:
        second = asyncio.create_task(other.write(work, locks=locks))
        await asyncio.to_thread(until, lambda: second.done() or postgres_server.execute(blocked))
        assert second.done() != is_blocked
    await asyncio.gather(held, second)


async def test_opening_a_store_waits_for_no_write(stores, connect):
    async with paused(stores[0], lambda db: threads.find(db, "a"), ["a"]):
        await asyncio.wait_for(connect(), 60)


async def test_a_write_that_is_begun_again_happens_once(stores):
    def work(db):
        runs.note_request(db, "once", "r", "")
        return [threads.create(db, f"t{number}", ANN, 0).id for number in range(8)]

    assert len(await stores[0].write(work, locks=["a"])) == 8
    assert await stores[1].read(lambda db: len(threads.newest(db, None, 100, None))) == 10


@pytest.mark.parametrize("cap", [ALL, ledger.Cap(("run", "run of acme"), "usd", 10)], ids=["limit", "budget"])
async def test_of_two_writes_that_fit_only_alone_the_later_commit_is_refused(stores, cap):
    one, other = stores

    def charge(slot):
        def work(db):
            payer = ledger.Payer(f"run of acme~~+{slot}", "acme", "ann", "x", "x", "")
            ledger.post(db, payer, ledger.Charge(900, "m", "", ledger.Tally(held_nano=6)))
            ledger.enforce(db, cap, lambda cap, balance: OverflowError(balance))

        return work

    async with paused(one, charge(1), ["a"]) as later:
        await other.write(charge(2), locks=["b"])
    assert later.exception().args == ((0, 12),)
    assert await one.read(lambda db: ledger.balance_of(db, cap)) == (0, 6)


async def test_an_account_that_is_opened_meanwhile_misses_no_charge(stores):
    one, other = stores
    async with paused(one, charging("acme", 3), ["a"]) as unchecked:
        await other.write(charging("other", 4, ALL), locks=["b"])
    await unchecked
    assert await one.read(lambda db: db.execute("SELECT held_nano FROM accounts")) == [(7,)]


async def together(store, works):
    """Run these writes so that they share a transaction, and return their outcomes."""
    async with paused(store, lambda db: None, ()):
        writes = asyncio.gather(*(store.write(work, locks=["a"]) for work in works), return_exceptions=True)
        await asyncio.sleep(0)
    return await writes


async def test_a_refusal_fails_only_the_writes_that_do_not_fit(stores):
    tight = ledger.Cap(("tenant", "acme"), "usd", 5)
    works = [charging("acme", 3, tight), charging("other", 4), charging("acme", 3, tight), charging("acme", 2, tight)]
    outcomes = await together(stores[0], works)
    assert [each and each.args for each in outcomes] == [None, None, ((0, 6),), None]
    assert await stores[1].read(lambda db: (ledger.balance_of(db, tight), ledger.balance_of(db, ALL))) == (
        (0, 5),
        (0, 9),
    )


async def test_a_write_sees_what_an_earlier_one_in_its_transaction_did_to_the_thread(stores):
    def take(db):
        record = threads.find(db, "a")
        threads.set_owner(db, record.key, f"after {record.owner}")
        return threads.find(db, "a").owner

    assert await together(stores[0], [take, take]) == ["after None", "after after None"]


async def test_many_writers_never_pass_a_limit_that_they_share(connect):
    cap = ledger.Cap(("all",), "usd", 50)
    openings = [await connect() for _ in range(3)]

    async def spend(store, tenant):
        own = ledger.Cap(("tenant", tenant), "usd", 1000)
        count = 0
        with contextlib.suppress(OverflowError):
            while count <= 50:
                await store.write(charging(tenant, 1, own, cap), locks=[tenant])
                count += 1
        return count

    counts = await asyncio.gather(*(spend(store, f"t{number}") for store in openings for number in range(4)))
    assert sum(counts) == 50
    assert await openings[0].read(lambda db: ledger.balance_of(db, cap)) == (0, 50)


def test_nothing_in_a_runs_life_takes_the_store_wide_lock(store, monkeypatch):
    named, lock = [], WriteBatch.lock

    def noted(batch, owner):
        named.extend(task.locks for task in batch._tasks)
        lock(batch, owner)

    told, refund = [], tool(lambda: None, name="refund", description="Refund.", approval=True)
    clerk = scripted(call("refund"), "Refunded", tools=[refund], name="clerk")
    agent = scripted(call("clerk", task="Go"), "Done", tools=[clerk], memory=Memory())
    settings = {"limits": [SpendLimit(tokens=10**9, per="caller")], "on_wait": told.append, "on_end": told.append}
    with Runtime(store, agents=[agent], **settings) as rt, Runtime(store, drive="none", **settings) as front:
        rt.memory.add("tea", scope="bob")
        monkeypatch.setattr(WriteBatch, "lock", noted)
        approved, cancelled = (front.wait(front.start(agent, "Go", caller="ann"), timeout=60) for _ in range(2))
        front.approve(approved.approvals[0].id, by="ops")
        assert front.wait(approved, timeout=60).output == "Done"
        front.cancel(cancelled)
        until(lambda: sum(run.status in ("completed", "cancelled") for run in told) == 2)
    assert named and None not in named


def test_nor_do_schedules_grants_forks_uploads_secrets_deletion_and_expiry(store, monkeypatch, tmp_path):
    alone, lock = [], WriteBatch.lock

    def noted(batch, owner):
        alone.extend(task.work for task in batch._tasks if task.locks is None)
        lock(batch, owner)

    with Runtime(store, agents=[desk, keeper], resources=sandboxes(tmp_path)) as rt:
        rt.run(keeper, "write first", thread="old", caller="bob")
        monkeypatch.setattr(WriteBatch, "lock", noted)
        ann = rt.as_caller("ann")
        for thread in (None, "reminded"):
            schedule = ann.schedules.add(desk, "hello", at=datetime.now(UTC), thread=thread)
            rt.wait(until(lambda id=schedule.id: rt.schedules.get(id).last_run), timeout=60)
            ann.schedules.remove(schedule)
        asked = rt.run(desk, "refund 7")
        rt.approve(asked.approvals[0], by="ops", grant=True)
        rt.wait(asked)
        rt.revoke(asked.approvals[0].id, by="ops")
        ann.uploads.add("a.txt", b"text")
        rt.memory.forget(rt.memory.add("tea", scope="bob", replaces=rt.memory.add("milk", scope="ann")))
        written = ann.run(keeper, f"write {'long ' * 5000}")
        waited = ann.run(desk, "claim 1", thread=written.thread)
        ann.rename(written.thread, "A title")
        rt.resolve("1", "paid")
        rt.fork(rt.wait(waited))
        until(lambda: not rt.status().driving)
        ann.delete(written.thread)
        engine = rt.submit(rt.asynchronous._engine).result()
        assert rt.submit(lambda: Vault(engine.store).swap(Caller("ann"), "a", expected=None, value="b")).result()
        rt.submit(lambda: expiry.expire(engine, 1e-9)).result()
        assert rt.threads() == [] and rt.resolve("1", "paid") == "kept"
    assert alone == []


def attach(thread):
    large = e.Entry(1, 0, "", e.MessageReceived((Text("large " * 20_000),)))
    return lambda db: threads.append(db, threads.find(db, thread).key, [large])


def delete(thread):
    return lambda db: threads.delete(db, threads.find(db, thread))


@pytest.mark.parametrize("first", ["use", "deletion"])
async def test_a_deletion_never_takes_a_blob_that_another_thread_begins_to_use(stores, postgres_server, first):
    one, other = stores
    await one.write(attach("a"))
    writes = [(attach("b"), ["b"]), (delete("a"), ["a", threads.DELETION])]
    (earlier, its_locks), (later, locks) = writes if first == "use" else writes[::-1]
    async with paused(one, earlier, its_locks) as held:
        second = asyncio.create_task(other.write(later, locks=locks))
        blocked = "SELECT 1 FROM pg_locks WHERE NOT granted"
        await asyncio.to_thread(until, lambda: second.done() or postgres_server.execute(blocked))
    await asyncio.gather(held, second)
    await one.read(threads.verify)
    await one.write(delete("b"), locks=["b"])
    assert await one.read(lambda db: db.execute("SELECT count(*) FROM blobs")) == [(0,)]


@pytest.mark.parametrize(("name", "is_blocked"), [(shared("x"), False), ("x", True)])
async def test_a_shared_lock_keeps_out_only_those_who_do_not_share_it(stores, postgres_server, name, is_blocked):
    async with paused(stores[0], lambda db: db.execute("SELECT 1"), [shared("x")]):
        second = asyncio.create_task(stores[1].write(lambda db: None, locks=[name]))
        blocked = "SELECT 1 FROM pg_locks WHERE NOT granted"
        await asyncio.to_thread(until, lambda: second.done() or postgres_server.execute(blocked))
        assert second.done() != is_blocked
    await second


async def test_a_commit_with_a_charge_and_a_limit_takes_two_round_trips(stores, monkeypatch):
    trips, run_queued = [], PostgresConnection._run

    def commit(db):
        draft = Draft(State("a", key))
        draft.add("", e.GrantRevoked("approval", ANN))
        draft.save(db)
        charging("acme", 1, ALL)(db)

    key = await stores[0].read(lambda db: threads.find(db, "a").key)
    monkeypatch.setattr(PostgresConnection, "_run", lambda db: trips.append(db) or run_queued(db))
    await stores[0].write(commit, locks=["a"])
    assert len([db for db in trips if db.deferred.checks]) == 2
