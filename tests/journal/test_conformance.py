"""What every `Store` must do."""

import asyncio
import threading

import pytest

from backstay import Caller, Runtime, RuntimeUnavailable, StoreDamaged
from backstay.core.messages import Text
from backstay.core.names import CHILD
from backstay.journal import entries as e
from backstay.journal import leases, ledger, runs, threads
from backstay.journal.factory import store_at
from tests.engine.stage import PICTURE
from tests.postgres import store
from tests.waiting import until

__all__ = ["store"]


@pytest.fixture
async def connect(store):
    """Each call is a new opening of the same store."""
    made = []

    async def connect():
        made.append(opening := store_at(store))
        await opening.open()
        return opening

    yield connect
    for opening in made:
        opening.close()
        opening.resign()


def appending(*bodies, thread="t"):
    def append(db):
        record = threads.find(db, thread) or threads.create(db, thread, Caller("ann"), 0)
        threads.append(db, record.key, [e.Entry(record.head + n, 1.5, "r", body) for n, body in enumerate(bodies, 1)])

    return append


def journal(db):
    record = threads.find(db, "t")
    return [entry.body for entry in threads.read(db, record)] if record else []


def sent(text):
    return e.MessageReceived((Text(text),))


@pytest.mark.parametrize("durable", [True, False])
async def test_entries_come_back_as_written_in_any_opening(connect, durable):
    bodies = [
        e.Submitted("a", Caller("ann", ["x"], "acme")),
        sent("\0é"),
        e.MessageReceived((Text("\0é" * 5000), PICTURE)),
    ]
    one, other = await asyncio.gather(connect(), connect())
    await one.write(appending(*bodies), durable=durable)
    assert await one.read(journal) == await other.read(journal) == bodies


async def test_a_write_that_raises_changes_nothing_and_spares_its_neighbours(connect):
    def fail(db):
        appending(sent("lost"))(db)
        raise LookupError

    store = await connect()
    works = [appending(sent("a")), fail, appending(sent("b"))] * 5
    done = await asyncio.gather(*map(store.write, works), return_exceptions=True)
    assert [isinstance(each, LookupError) for each in done] == [False, True, False] * 5
    assert sorted(body.parts[0].text for body in await store.read(journal)) == list("aaaaabbbbb")


async def test_writes_from_many_openings_take_turns(connect):
    stores = await asyncio.gather(*(connect() for _ in range(4)))

    async def write(store):
        for _ in range(15):
            await store.write(appending(sent(store.owner)))

    await asyncio.gather(*map(write, stores))
    assert len(await stores[0].read(journal)) == 60


async def test_a_read_sees_one_state_and_holds_up_neither_the_loop_nor_a_write(connect):
    store, begun, written = await connect(), threading.Event(), threading.Event()

    def twice(db):
        first = journal(db)
        begun.set()
        return first, written.wait(15), journal(db)

    reading = asyncio.create_task(store.read(twice))
    await asyncio.to_thread(begun.wait)
    await store.write(appending(sent("a")))
    written.set()
    assert await reading == ([], True, [])


async def test_an_owner_is_alive_until_it_resigns(connect):
    one, other = await connect(), await connect()
    assert one.owner != other.owner
    one.close()
    assert await other.read(lambda db: (other.is_alive(one.owner), other.is_alive(other.owner))) == (True, True)
    one.resign()
    assert not await other.read(lambda db: other.is_alive(one.owner))


async def test_a_lease_is_free_if_it_has_no_owner_is_ours_or_its_owner_is_gone(connect):
    ours, living, gone = await connect(), await connect(), await connect()
    gone.resign()
    owners = [None, "", ours.owner, living.owner, gone.owner]
    assert await ours.read(lambda _: [leases.is_free(ours, each) for each in owners]) == [True, True, True, False, True]
    assert await ours.read(lambda _: [each for each in owners if leases.is_held(ours, each)]) == [
        ours.owner,
        living.owner,
    ]
    assert [each for each in owners if leases.is_ours(ours, each)] == [ours.owner]


async def test_close_finishes_what_was_given_and_takes_no_more(connect):
    store = await connect()
    writing = asyncio.create_task(store.write(appending(sent("a"))))
    await asyncio.sleep(0)
    store.close()
    await writing
    with pytest.raises(RuntimeUnavailable):
        await store.read(journal)
    assert await (await connect()).read(journal) == [sent("a")]


async def test_deleting_a_thread_keeps_the_blobs_that_another_uses(connect):
    store, large = await connect(), sent("x" * 5000)
    for thread in ("t", "gone"):
        await store.write(appending(large, thread=thread))
    await store.write(lambda db: threads.delete(db, threads.find(db, "gone")))
    await store.shrink()
    assert await store.read(journal) == [large]


async def test_check_finds_an_altered_entry(connect):
    store = await connect()
    await store.write(appending(sent("a")))
    await store.check()
    await store.write(lambda db: db.execute("UPDATE entries SET crc = crc + 1").fetchone())
    with pytest.raises(StoreDamaged):
        await store.check()


async def test_a_store_is_alone_only_while_nobody_else_has_it_open(connect):
    one = await connect()
    assert [one.is_alone(), one.is_alone()][-1]
    await asyncio.sleep(0.02)  # a folder's time of change is no finer than the kernel's tick
    await connect()
    await asyncio.to_thread(until, lambda: not one.is_alone())
    assert not one.is_alone() and not one.is_alone()


async def test_accounts_follow_the_ledger_and_what_a_dead_owner_holds_is_known(connect):
    one, other = await connect(), await connect()
    payer, cap = ledger.Payer(f"r{CHILD}c", "acme", "ann", "a", "a", ""), ledger.Cap(("tenant", "acme"), "usd", 2**40)

    def charge(db):
        ledger.post(db, payer, ledger.Charge(0, "m", "", ledger.Tally(steps=1, nano=2**39, held_nano=3)))
        ledger.open_account(db, cap)
        return ledger.balance_of(db, cap)

    def own(db):
        key = threads.create(db, "t", Caller("ann"), 0).key
        runs.put(db, runs.RunRecord("r", "t", "a", Caller("ann"), "running", "", created=0, updated=0, first=1, last=1))
        threads.schedule(db, key, "r", "a", 0.5)
        threads.set_owner(db, key, one.owner)

    await one.write(own)
    assert [await each.write(charge) for each in (one, other)] == [(2**39, 3), (2**40, 6)]
    with pytest.raises(OverflowError):
        await one.write(lambda db: ledger.enforce(db, cap, OverflowError), locks=())
    assert await other.read(lambda db: ledger.abandoned(db, cap, other.is_alive)) == 0
    one.resign()
    assert await other.read(lambda db: (ledger.abandoned(db, cap, other.is_alive), other.is_dead(one.owner))) == (6, 1)
    assert await other.read(lambda db: [tally.steps for *_, tally in ledger.of_run(db, "r")]) == [2]


def test_memory_is_found_by_words_within_its_scope_listed_in_order_and_forgotten(store):
    with Runtime(store, drive="none") as rt:
        ids = [rt.memory.add(text, scope="ann") for text in ("Green tea\0", "东京 tea", "Coffee", "?")]
        rt.memory.add("tea", scope="bob")
        assert {hit.id for hit in rt.memory.search("teas", scope="ann")} == set(ids[:2])
        assert [item.id for item in rt.memory.list(scope="ann", before=ids[2])] == ids[1::-1]
        rt.memory.forget(ids[1])
        assert [hit.text for hit in rt.memory.search("tea 东京", scope="ann")] == ["Green tea\0"]
