import asyncio
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

from backstay import (
    Agent,
    AsyncRuntime,
    Caller,
    Catalog,
    DefinitionError,
    Flow,
    InvalidInput,
    NotAllowed,
    NotFound,
    Runtime,
    Scope,
    SpendLimit,
    ThreadBusy,
    tool,
    workflow,
)
from backstay.engine import deletion
from backstay.erasure import expiry, person
from backstay.journal import clock
from backstay.testing import ScriptedModel, call
from tests.components import ROOT
from tests.operations.desk import desk, keeper, librarian, sandboxes, stored_bytes
from tests.postgres import sqlite_only
from tests.waiting import until

ID, WORDS = "zelda.quill", "xylophone"
ZELDA = Caller(ID, ["admin"], "acme")
BOB = Caller("bob", tenant="acme")


@workflow
async def pipeline(flow: Flow, text: str) -> str:
    return await flow.run(desk, text)


@pytest.fixture
def open_desk(runtime, tmp_path):
    limits = [SpendLimit(tokens=10**9, per=per) for per in ("caller", "tenant", "group")]
    options = {"resources": sandboxes(tmp_path / "work"), "limits": limits}
    options["catalog"] = Catalog(models={"plain": ScriptedModel(["Hello."])})
    return lambda **more: runtime(desk, keeper, librarian, pipeline, **options | more)


@pytest.fixture
def traces(store, request):
    server = request.getfixturevalue("postgres_server") if isinstance(store, str) else None

    def found(*words):
        data = stored_bytes(store, server)
        return {word: data[max(0, at - 100) : at + 100] for word in words if (at := data.find(word.encode())) >= 0}

    return found


def leave_traces(rt):
    """Zelda uses every feature. Return the run of Bob's that she has approved."""
    rt.users.add(ID, tenant="acme", roles=["admin"])
    rt.users.link(ID, tenant="acme")
    me = rt.as_caller(ZELDA)
    first = me.run(desk, f"delegate stock {WORDS}", run_id=f"{ID}-1", thread=f"chat-{ID}", group=f"import-{ID}")
    assert rt.runs(parent=first.id) and rt.operations.tracebacks(first.id)
    second = me.run(desk, f"hello {WORDS * 400}", thread=first.thread)
    me.rename(first.thread, WORDS)
    me.run(desk, "hello", thread=me.fork(second))
    me.feedback(first, score=0, correction=WORDS)
    me.delete(me.run(desk, "hello", run_id=f"{ID}-deleted").thread)
    assert me.run(pipeline, f"hello {WORDS}").status == "completed"
    assert me.run(desk, f"refund {WORDS}").status == me.run(desk, f"claim {ID}-claim").status == "waiting"
    rt.cancel(me.run(desk, f"claim {ID}-late"))
    assert rt.resolve(f"{ID}-late", WORDS, tenant="acme") == "late"
    assert me.resolve("early", WORDS) == "kept"
    assert rt.actions(me.run(keeper, f"write {WORDS}"))
    me.run(keeper, f"remember {WORDS}")
    me.run(librarian, f"remember {WORDS}")
    me.memory.add(WORDS, scope=Scope(caller=ID, agent="other"))
    rt.memory.add(WORDS, scope=Scope(tenant="acme"), speaker=ID)
    me.agents.save("greeter", model="plain")
    me.agents.remove("greeter")
    me.run(desk, "hello", thread=me.fork(first))
    me.uploads.add("a.txt", WORDS.encode())
    me.schedules.add(desk, WORDS, cron="0 9 29 2 *")
    rt.add_usage(agent="desk", model="m", caller=ZELDA, usd=1)
    rt.add_usage(agent="desk", model="m", caller=BOB, usd=2)
    bobs = rt.run(desk, "refund order-7", caller=BOB)
    me.approve(bobs.approvals[0], grant=True)
    me.cancel(rt.run(desk, "claim order-8", caller=BOB))
    rt.memory.add("Bob likes marzipan", scope=BOB)
    return rt.wait(bobs)


@pytest.mark.long
def test_nothing_of_an_erased_person_is_left_in_the_bytes_of_the_store(open_desk, traces):
    rt = open_desk()
    bobs = leave_traces(rt)
    before, said, bobs_spend = rt.usage(), rt.messages(bobs.thread), rt.usage(caller=BOB)
    limits = rt.as_caller(BOB).limits()
    assert set(traces(ID, WORDS)) == {ID, WORDS}

    planned = rt.erase(ZELDA, dry_run=True)
    assert len(rt.threads(caller=ZELDA)) == planned.removed["threads"] and len(rt.runs(status="waiting")) == 2
    erased = rt.erase(ZELDA)

    assert traces(ID, WORDS) == {}
    assert erased.removed == planned.removed
    assert {kind: erased.removed[kind] for kind in ("users", "uploads", "schedules")} == dict.fromkeys(
        ("users", "uploads", "schedules"), 1
    )
    after = rt.usage()
    assert (after.usd, after.input_tokens, after.by_model) == (before.usd, before.input_tokens, before.by_model)
    assert rt.usage(caller=Caller(erased.alias, tenant="acme")).usd >= 1 and rt.usage(caller=BOB) == bobs_spend
    assert rt.as_caller(BOB).limits() == limits
    assert rt.messages(bobs.thread) == said and rt.approvals(bobs)[0].decided_by.id == erased.alias
    assert rt.grants(bobs.thread) == []
    assert [hit.text for hit in rt.memory.search("marzipan", scope=BOB)] == ["Bob likes marzipan"]
    rt.check_store()
    for run_id in (f"{ID}-1", f"{ID}-deleted"):
        with pytest.raises(NotFound, match="already done"):
            rt.run(desk, "ship again", run_id=run_id, caller=ZELDA)
    assert rt.run(desk, "hello", caller=ZELDA).status == "completed"


@sqlite_only
def test_the_search_index_keeps_no_hash_of_their_words(open_desk, store):
    rt = open_desk()
    rt.memory.add(WORDS, scope=ZELDA)
    query = (
        f"import sqlite3; print(sqlite3.connect({str(store)!r}).execute('SELECT terms FROM memories').fetchone()[0])"
    )
    hashes = subprocess.run([sys.executable, "-c", query], capture_output=True, check=True).stdout.split()
    assert hashes and all(each in stored_bytes(store) for each in hashes)
    rt.erase(ZELDA)
    assert not any(each in stored_bytes(store) for each in hashes)


def test_erasure_keeps_to_the_tenant_and_takes_an_admin(open_desk):
    rt = open_desk()
    namesakes = [
        Caller("ann"),
        Caller("ann", tenant="acme"),
        Caller("ann", tenant="other"),
        Caller("anna", tenant="acme"),
    ]
    for each in namesakes:
        rt.run(keeper, "remember tea", caller=each)
    with pytest.raises(NotAllowed):
        rt.as_caller(namesakes[1]).erase("ann")
    with pytest.raises(NotAllowed):
        rt.as_caller(ZELDA).erase(namesakes[2])
    with pytest.raises(InvalidInput):
        rt.erase("")
    rt.as_caller(ZELDA).erase("ann")
    kept = [(bool(rt.threads(caller=e)), bool(rt.memory.scopes(e)), bool(rt.usage(caller=e).steps)) for e in namesakes]
    assert kept == [(True,) * 3, (False,) * 3, (True,) * 3, (True,) * 3]


def test_a_thread_that_others_share_is_deleted_only_when_the_host_says_so(open_desk, traces):
    rt = open_desk()
    alone, lobby = rt.create_thread(), rt.create_thread()
    for thread, caller in ((alone, ID), (lobby, ID), (lobby, "bob")):
        last = rt.run(desk, f"hello {WORDS}", thread=thread, caller=caller)
    rt.fork(last)
    with pytest.raises(InvalidInput, match=lobby):
        rt.erase(ID)
    assert len(rt.threads()) == 3 and rt.run(desk, "hello", caller=ID).status == "completed"
    assert rt.erase(ID, shared=True).shared_threads == (lobby,)
    assert (rt.threads(), traces(ID, WORDS)) == ([], {})


def test_an_erasure_waits_for_a_running_tool_and_admits_no_run_meanwhile(runtime, traces, monkeypatch):
    began, go_on = threading.Event(), threading.Event()

    @tool
    def slow() -> str:
        """Take long."""
        began.set()
        go_on.wait()
        return WORDS

    agent = Agent("slow", model=ScriptedModel([call(slow), "Done."]), tools=[slow])
    rt = runtime(agent)
    rt.start(agent, WORDS, caller=ID)
    began.wait()
    try:
        with monkeypatch.context() as patch, pytest.raises(ThreadBusy, match="has begun"):
            patch.setattr(person, "PATIENCE", 0)
            rt.erase(ID)
        with pytest.raises(NotAllowed):
            rt.start(agent, "more", caller=ID)
    finally:
        go_on.set()
    rt.erase(ID)
    assert traces(ID, WORDS) == {}


DIE_AT = """
import os, pkgutil, signal, sys
from backstay import Caller, Runtime
owner, name = sys.argv[2].rsplit(".", 1)
setattr(pkgutil.resolve_name(owner), name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
Runtime(sys.argv[1], drive="none").erase(Caller(sys.argv[3], tenant="acme"))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("store", "step"),
    [
        ("sqlite", "backstay.engine.deletion.remove"),
        ("sqlite", "backstay.engine.deletion.free"),
        ("sqlite", "backstay.journal.sqlite.SqliteStore.purge"),
        ("postgres", "backstay.engine.deletion.free"),
        ("postgres", "backstay.erasure.traces.anonymize_spend"),
    ],
    indirect=["store"],
)
def test_the_next_runtime_finishes_an_erasure_whose_process_was_killed(open_desk, traces, store, step):
    with open_desk() as rt:
        rt.run(keeper, f"write {WORDS}", caller=ZELDA)
        rt.run(desk, f"refund {WORDS}", caller=ZELDA)
        steps = rt.usage().steps
    assert subprocess.run([sys.executable, "-c", DIE_AT, str(store), step, ID], cwd=ROOT).returncode == -9
    assert traces("erased_")
    rt = open_desk()
    engine = rt.submit(rt.asynchronous._engine).result()
    until(lambda: not rt.submit(lambda: engine.store.read(person.REQUESTS.newest)).result())
    assert (traces(ID, WORDS), rt.usage().steps) == ({}, steps)


DIE_DELETING = """
import os, signal, sys
from backstay import Runtime
from backstay.engine import deletion
deletion.free = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
Runtime(sys.argv[1], drive="none").delete("chat")
"""


@pytest.mark.long
def test_a_deletion_that_was_cut_off_frees_the_old_contents_and_not_those_of_a_new_thread_of_that_id(
    open_desk, traces, store, tmp_path
):
    rt = open_desk(drive="own")
    old = rt.run(keeper, f"write {WORDS}", thread="chat", caller=ID)
    rt.undo(old)
    assert subprocess.run([sys.executable, "-c", DIE_DELETING, str(store)], cwd=ROOT).returncode == -9
    (tmp_path / "work/chat/note.txt").write_text("Bob's own")
    new = rt.run(keeper, "write marzipan", run_id="bob 1", thread="chat", caller="bob")
    assert traces(WORDS)
    rt.erase(ID)
    assert traces(WORDS) == {}
    rt.undo(new)
    assert (tmp_path / "work/chat/note.txt").read_text() == "Bob's own"


class Stubborn:
    """A provider that notes each thread that it is told to delete, and fails for some."""

    def __init__(self, *stuck):
        self.stuck, self.deleted = set(stuck), []

    def __call__(self, run):
        return self

    def delete_thread(self, thread):
        if thread in self.stuck:
            raise OSError(f"{thread} is in use")
        self.deleted.append(thread)


async def test_files_that_cannot_be_freed_hold_up_no_others_and_are_tried_again(store, caplog, monkeypatch):
    monkeypatch.setattr(expiry, "_BATCH", 2)
    provider = Stubborn("a", "b")
    async with AsyncRuntime(store, resources={Stubborn: provider}, drive="own") as rt:
        for thread in "abcd":
            await rt.create_thread(id=thread)
        with pytest.raises(OSError, match="a is in use"):
            await rt.delete("a")
    async with AsyncRuntime(store, resources={Stubborn: provider}, keep_days=1e-9) as rt:
        await asyncio.to_thread(until, lambda: len(provider.deleted) == 2)
        await asyncio.gather(*(await rt._engine()).tasks.running)
        assert (await rt.threads(), sorted(provider.deleted)) == ([], ["c", "d"])
        assert "a is in use" in caplog.text and "b is in use" in caplog.text
        provider.stuck.clear()
        for _ in range(2):
            await deletion.free_abandoned(await rt._engine())
        assert sorted(provider.deleted) == ["a", "b", "c", "d"]


async def test_a_deletion_under_way_is_finished_once_by_its_own_process_though_its_caller_leaves(store):
    entered, release = threading.Event(), threading.Event()

    class Slow(Stubborn):
        def delete_thread(self, thread):
            entered.set()
            release.wait()
            super().delete_thread(thread)

    ours, theirs = Slow(), Stubborn()
    async with (
        AsyncRuntime(store, resources={Stubborn: ours}, drive="own") as rt,
        AsyncRuntime(store, resources={Stubborn: theirs}, drive="own") as other,
    ):
        deleting = asyncio.create_task(rt.delete(await rt.create_thread(id="chat")))
        await asyncio.to_thread(entered.wait)
        deleting.cancel()
        await deletion.free_abandoned(await other._engine())
        release.set()
        await asyncio.gather(*(await rt._engine()).tasks.running)
        await deletion.free_pending(await other._engine())
    assert (ours.deleted, theirs.deleted) == (["chat"], [])


async def test_a_damaged_thread_keeps_no_other_from_expiring(store, caplog, monkeypatch):
    monkeypatch.setattr(expiry, "_BATCH", 1)
    async with AsyncRuntime(store, agents=[desk], drive="own") as rt:
        await rt.run(desk, "hello", thread="damaged")
        await rt.fork(await rt.run(desk, "hello", thread="damaged"))
        engine = await rt._engine()
        await engine.store.write(lambda db: db.execute("UPDATE entries SET crc = 0 WHERE position = 2"))
        await rt.create_thread(id="sound")
        await expiry.expire(engine, 1e-9)
        assert await engine.store.read(lambda db: list(db.execute("SELECT id FROM threads"))) == [("damaged",)]
    assert "'damaged' cannot expire" in caplog.text


async def test_only_finished_threads_that_nothing_needs_expire(store, monkeypatch):
    async with AsyncRuntime(store, agents=[desk]) as rt:
        done = await rt.run(desk, "delegate hello")
        again = await rt.run(desk, "hello", thread=done.thread)
        fork = await rt.fork(again)
        waiting, scheduled, revived = [await rt.run(desk, prompt) for prompt in ("refund 7", "hello", "hello")]
        await rt.schedules.add(desk, "hello", at=datetime.now(UTC) + timedelta(days=400), thread=scheduled.thread)
        now, engine = clock.now, await rt._engine()
        monkeypatch.setattr(clock, "now", lambda: now() + 31 * 86400)
        for thread in (revived.thread, fork):
            await rt.run(desk, "hello", thread=thread)
        spent, said = await rt.usage(), await rt.messages(fork)
        await expiry.expire(engine, 32)
        assert len(await rt.threads()) == 5
        await expiry.expire(engine, 30)
        assert {each.id for each in await rt.threads()} == {waiting.thread, scheduled.thread, revived.thread, fork}
        assert (await rt.usage(), await rt.messages(fork)) == (spent, said)


async def test_a_runtime_expires_threads_only_if_it_is_given_keep_days(store):
    async with AsyncRuntime(store, agents=[desk]) as rt:
        await rt.run(desk, "hello")
    for options in ({}, {"keep_days": 1e-9, "drive": "none"}):
        async with AsyncRuntime(store, **options) as rt:
            await asyncio.gather(*(await rt._engine()).tasks.running)
            assert len(await rt.threads()) == 1
    with Runtime(store, keep_days=1e-9) as blocking:
        until(lambda: not blocking.threads())


@pytest.mark.parametrize("days", [0, -1, "30", True, float("nan")])
def test_keep_days_is_checked(days):
    with pytest.raises(DefinitionError, match="keep_days"):
        Runtime(keep_days=days)
