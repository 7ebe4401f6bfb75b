"""What only the PostgreSQL store has to get right: its schema, failures of the network, other machines and clocks."""

import asyncio
import contextlib
import itertools
import logging
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

from backstay import (
    AsyncRuntime,
    Caller,
    DefinitionError,
    InvalidInput,
    ModelError,
    Runtime,
    StoreDamaged,
    StoreError,
    StoreTooNew,
    tool,
)
from backstay.journal import clock, location, runs, threads
from backstay.journal.factory import opened, store_at
from backstay.journal.postgres import store as postgres_store_module
from backstay.journal.records import Records
from backstay.journal.schema import MIGRATIONS
from backstay.testing import call
from tests.components import missing
from tests.engine.stage import outcomes, scripted
from tests.journal.test_conformance import appending, connect, journal, sent
from tests.memory.test_models import remote, vectors
from tests.models.server import Server
from tests.postgres import postgres, server
from tests.waiting import until

__all__ = ["connect", "postgres"]
NOTES = Records("note", str)


@pytest.fixture
def store(postgres_store):
    return postgres_store


def schema_of(url):
    return url.rpartition("schema=")[2]


async def eventually(store, work):
    async with asyncio.timeout(30):
        while not await store.read(work):
            await asyncio.sleep(0.02)


async def test_many_that_start_at_once_make_one_store_in_its_own_schema(connect, store, postgres_server):
    await asyncio.gather(*(connect() for _ in range(12)))
    assert postgres_server.execute(f"SELECT * FROM {schema_of(store)}.backstay_format") == [(len(MIGRATIONS),)]
    assert postgres_server.execute("SELECT * FROM pg_tables WHERE schemaname = 'public'") == []


async def test_an_older_format_is_brought_up_to_date_and_a_newer_one_refused(connect, store, postgres_server):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("backstay.journal.postgres.tables.MIGRATIONS", MIGRATIONS[:1])
        patch.setattr("backstay.journal.clock_floor.agree", lambda _: asyncio.sleep(0))
        await (old := await connect()).write(appending(sent("a")))
    with pytest.raises(StoreError, match="Stop the older processes"):
        await connect()
    old.close()
    old.resign()
    schema = schema_of(store)
    one, other = await asyncio.gather(connect(), connect())
    await one.write(lambda db: NOTES.put(db, "", "n", "kept"))
    assert await other.read(lambda db: (journal(db), NOTES.get(db, "", "n"))) == ([sent("a")], "kept")
    postgres_server.execute(f"UPDATE {schema}.backstay_format SET version = version + 1")
    with pytest.raises(StoreTooNew):
        await connect()


@pytest.mark.long
async def test_a_migration_may_take_longer_than_any_other_statement(connect, monkeypatch):
    (await connect()).resign()
    monkeypatch.setattr("backstay.journal.postgres.session.SILENCE", 2)
    monkeypatch.setattr("backstay.journal.postgres.tables.MIGRATIONS", (*MIGRATIONS, "SELECT pg_sleep(2.5)"))
    store = await connect()
    assert await store.read(lambda db: db.execute("SELECT version FROM backstay_format")) == [(len(MIGRATIONS) + 1,)]


async def test_a_schema_that_holds_something_else_is_left_alone(connect, store, postgres_server):
    schema = schema_of(store)
    postgres_server.execute(f"CREATE SCHEMA {schema}; CREATE TABLE {schema}.orders ()")
    with pytest.raises(StoreDamaged, match="something else"):
        await connect()
    assert postgres_server.execute(f"SELECT tablename FROM pg_tables WHERE schemaname = '{schema}'") == [("orders",)]


async def test_a_user_needs_only_a_schema_of_their_own(postgres_server, postgres):
    name = f"user_{os.urandom(4).hex()}"
    postgres_server.execute(f"CREATE ROLE {name} LOGIN")
    theirs = postgres.replace("postgres@", f"{name}@")
    with pytest.raises(StoreError, match="permission denied"):
        async with opened(theirs):
            pass
    async with opened(f"{postgres}&schema=admin") as admin:
        await admin.write(lambda db: db.execute(f"CREATE SCHEMA backstay AUTHORIZATION {name}"))
    async with opened(theirs) as store:
        await store.write(appending(sent("a")))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://ann:hunter2@/db?host={folder}",
        "postgresql+psycopg://ann:hunter2@/db?host={folder}",
        "postgres://ann@/db?host={folder}&password=hunter2",
        "postgres://ann@/db?host={folder}&password=a:b@hunter2",
        "postgresql://ann:hunter2%zz@/db?host={folder}",
        "postgresql://ann:a@hunter2@/db?host={folder}",
        "postgresql://ann:1/hunter2@/db?host={folder}",
        "postgresql://ann:a?hunter2@/db?host={folder}",
        "postgresql://ann:hunter2@/db?host={folder}&unknown=1",
        "postgresql://ann:hunter2@/db?host={folder}&schema=No-Good",
        "postgresql://ann:hunter2@/db?host={folder}&failure_timeout=nan",
        "mysql://ann:hunter2@/db?host={folder}",
    ],
)
async def test_a_url_that_is_bad_or_leads_nowhere_is_refused_without_its_password(url, tmp_path, caplog):
    url = url.format(folder=tmp_path)
    with pytest.raises((DefinitionError, StoreError)) as raised:
        await (rt := AsyncRuntime(url)).open()
    error = raised.value
    assert error.__cause__ is None and (error.__context__ is None or error.__suppress_context__)
    assert "hunter2" not in f"{error} {caplog.text} {location.shown(url)} {rt._opener.settings!r}"


@pytest.mark.parametrize(
    "given",
    [
        '"postgresql://ann:hunter2@/db"',
        "jdbc:postgresql:///db?password=hunter2",
        "postgresql:/ann:hunter2@/db",
        "user=ann password=hunter2",
        Path("postgresql://ann:hunter2@/db"),
    ],
)
def test_what_was_meant_as_a_url_does_not_become_a_file(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DefinitionError, match="starts with postgresql://") as raised, Runtime(given):
        pass
    assert "hunter2" not in str(raised.value) and not list(tmp_path.iterdir())


@pytest.mark.parametrize("settings", ["", "&sslpassword=hunter2"])
def test_neither_the_status_nor_a_log_shows_a_password(store, caplog, settings):
    caplog.set_level(logging.DEBUG)
    with Runtime(store.replace("postgres@", "postgres:hunter2@") + settings, agents=[scripted("Hi")]) as rt:
        assert rt.status().store == store
    assert "hunter2" not in caplog.text


async def test_any_text_and_number_comes_back_as_it_was(connect):
    store, texts = await connect(), ["\0", "\1\2", "\1\0\1", 'a"\\{,}', "NULL", "?", "é\U0010ffff"]

    def write(db):
        runs.note_targets(db, "r", [os.urandom(4000).hex()])
        return [threads.create(db, text, Caller("ann"), 0.1 + 0.2) for text in texts]

    made = await store.write(write)
    assert await store.read(lambda db: [threads.find(db, text) for text in texts]) == made
    assert await store.read(lambda db: threads.heads(db, texts[3:])) == dict.fromkeys(texts[3:], 0)
    assert await store.read(lambda db: list(db.execute("SELECT id FROM threads ORDER BY id"))) == sorted(zip(texts))


async def test_a_statement_that_the_server_refuses_fails_only_its_own_write(connect):
    store = await connect()
    twice = lambda db: [runs.note_request(db, "same", "r", "") for _ in range(2)]  # noqa: E731
    good, go = appending(sent("a")), threading.Event()
    for works in ([good, twice, good], [good, good, twice]):  # the last one's error comes only with the commit
        go.clear()
        writes = asyncio.gather(*map(store.write, [lambda _: go.wait(), *works]), return_exceptions=True)
        await asyncio.sleep(0)
        go.set()
        assert [isinstance(each, StoreError) for each in (await writes)[1:]] == [work is twice for work in works]
    assert await store.read(journal) == [sent("a")] * 4


async def test_names_too_long_for_an_index_are_refused_as_input(connect):
    with pytest.raises(InvalidInput, match="Shorten"):
        await (await connect()).write(lambda db: NOTES.put(db, "", os.urandom(2000).hex(), "kept"))


async def test_the_users_own_timeouts_do_not_cut_the_wait_for_the_lock_short(store):
    url, inside = f"{store}&options=-cstatement_timeout%3D300%20-clock_timeout%3D50", threading.Event()
    async with opened(store) as one, opened(url) as other:
        holding = asyncio.create_task(one.write(lambda _: (inside.set(), time.sleep(0.5))))
        await asyncio.to_thread(inside.wait)
        await other.write(appending(sent("a")))
        await holding
        assert await one.read(journal) == [sent("a")]


async def test_another_openings_write_is_told_also_after_a_cut(connect, postgres_server):
    one, other, told = await connect(), await connect(), asyncio.Event()
    one.watch(told.set)
    for _ in range(2):
        await asyncio.sleep(0.3)
        told.clear()
        await other.write(appending(sent("a")))
        await asyncio.wait_for(told.wait(), 15)
        postgres_server.cut()


class Relay:
    """Stands between a store and the server, and cuts the connection at a commit, in the way that `cuts` says next."""

    def __init__(self, server, folder):
        self.cuts, self.made, self._server = iter(()), 0, server
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"{folder}/.s.PGSQL.5432")
        self.listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._pass, args=[self.listener.accept()[0]], daemon=True).start()

    def _pass(self, client):
        with client, socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
            server.connect(f"{self._server.folder}/.s.PGSQL.5432")
            commit, record = None, b"never"
            while data := (source := select.select([client, server], [], [])[0][0]).recv(2**16):
                if prepared := re.search(rb"(s\d+\0)COMMIT\0", data):
                    commit = b"\0" + prepared[1]
                if prepared := re.search(rb"(s\d+\0)INSERT INTO commits", data):
                    record = b"\0" + prepared[1]
                if source is client and commit and commit in data and record in data and (how := next(self.cuts, None)):
                    self.made += 1
                    client.close()
                    time.sleep(0.2 if how == "late" else 0)
                    if how == "unnoticed":  # the server has part of it, and waits for the rest
                        server.sendall(data[: data.index(commit)])
                        while server.recv(2**16):
                            pass
                    elif how != "lost":
                        server.sendall(data)
                        server.recv(2**16)
                    return
                (server if source is client else client).sendall(data)


@pytest.fixture
def relay(store, postgres_server):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        relay = Relay(postgres_server, folder)
        relay.url = store.replace(postgres_server.folder, folder)
        with relay.listener:
            yield relay
            relay.listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("how", ["lost", "unanswered", "late", "unnoticed"])
async def test_a_commit_that_gets_no_answer_takes_place_exactly_once(relay, how):
    async with opened(relay.url) as store:
        relay.cuts = iter([how])
        await asyncio.wait_for(store.write(appending(sent("a"))), 20)
        await store.write(appending(sent("b")))
        assert (await store.read(journal), relay.made) == ([sent("a"), sent("b")], 1)


@pytest.mark.long
@pytest.mark.parametrize("patient", [True, False])
def test_a_run_whose_commits_get_no_answer_repeats_no_action_and_is_not_lost(relay, monkeypatch, patient):
    paid = []

    @tool
    def pay(number: int) -> None:
        """Pay."""
        paid.append(number)

    agent = scripted(*(call(pay, number=number) for number in range(3)), "Done", tools=[pay])
    with Runtime(relay.url, agents=[agent]) as rt:
        if patient:
            relay.cuts = itertools.cycle(["unanswered", "lost", "late"])
        else:  # the outcome is never found out, so the driver has only the journal to go by
            kind, real = postgres_store_module.PostgresStore, postgres_store_module.PostgresStore.write
            failures = itertools.cycle([False, False, True])

            async def write(self, work, **how):
                result = await real(self, work, **how)
                if work.__name__ == "commit" and next(failures):
                    relay.made += 1
                    raise StoreError("The connection was lost.")
                return result

            monkeypatch.setattr(kind, "write", write)
        run = rt.start(agent, "Go")
        until(lambda: rt.get(run.id).status == "completed")
        told = outcomes(rt, run)
        assert paid == [number for number in range(3) if told[number] == "ok"] and relay.made >= 2
        assert set(told) <= ({"ok"} if patient else {"ok", "interrupted"})


@pytest.mark.long
async def test_a_crash_of_the_server_is_waited_out_and_costs_nobody_their_threads(monkeypatch):
    with server(durable=True) as own:
        url = f"{own.url()}&failure_timeout=2"
        async with opened(url) as one, opened(url) as other:
            await one.write(appending(sent("a")), durable=False)
            own.stop()
            with monkeypatch.context() as patch, pytest.raises(StoreError, match="cannot be used"):
                patch.setattr(postgres_store_module, "PATIENCE", 0.1)
                await one.write(appending(sent("refused")))
            writing = asyncio.create_task(one.write(appending(sent("b"))))
            looking = asyncio.create_task(other.read(lambda db: other.is_alive(one.owner)))
            await asyncio.sleep(2.1)
            await asyncio.to_thread(own.start)
            await writing
            assert await looking and await other.read(journal) == [sent("a"), sent("b")]


HOLDER = """
import asyncio, signal, sys
from backstay.journal.factory import opened

def freeze(db):
    if not frozen:
        frozen.append(db.execute("INSERT INTO requests VALUES ('frozen', '', '') RETURNING id"))
        if sys.argv[2] == "sending":  # so much that part of it leaves at once
            db.execute("INSERT INTO blobs VALUES ('large', ?)", (bytes(100_000),))
        print(store.owner, flush=True)
        signal.raise_signal(signal.SIGSTOP)

async def main():
    global store
    async with opened(sys.argv[1]) as store:
        await store.write(freeze)
        await asyncio.sleep(60)

frozen = []
asyncio.run(main())
"""


@contextlib.contextmanager
def process(code, *arguments):
    with subprocess.Popen([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


@pytest.mark.long
@pytest.mark.parametrize(("machine", "when"), [("", "idle"), ("elsewhere", "sending")])
async def test_a_silent_owner_may_be_overtaken_but_only_one_that_vanished_here_is_dead(connect, store, machine, when):
    ours = await connect()
    with process(HOLDER, f"{store}&failure_timeout=1&machine={machine}", when) as child:
        owner = child.stdout.readline().strip()
        await asyncio.wait_for(ours.write(appending(sent("a"))), 30)  # though the frozen process held the lock
        await eventually(ours, lambda db: not ours.is_alive(owner))
        assert not await ours.read(lambda db: ours.is_dead(owner))
        child.send_signal(signal.SIGCONT)
        await eventually(ours, lambda db: ours.is_alive(owner))
        assert await ours.read(lambda db: runs.requested(db, "frozen")) is None
        child.kill()
        child.wait()
    assert await ours.read(lambda db: ours.is_dead(owner)) == (not machine)
    await eventually(ours, lambda db: not ours.is_alive(owner))


PAYER = """
import signal, sys
from backstay import Agent, Runtime, tool
from backstay.testing import ScriptedModel, call

@tool
def pay() -> None:
    "Pay."
    print("frozen", flush=True)
    signal.raise_signal(signal.SIGSTOP)
    print("paid", flush=True)

with Runtime(sys.argv[1]) as rt:
    print(rt.run(Agent("agent", model=ScriptedModel([call(pay), "Theirs"]), tools=[pay]), "Go", run_id="r").output)
"""


@pytest.mark.long
@pytest.mark.parametrize("killed", [False, True])
def test_did_not_happen_permits_a_rerun_only_if_the_old_owner_is_provably_dead(store, runtime, killed):
    paid = []

    @tool
    def pay() -> None:
        """Pay."""
        paid.append("again")

    pay.reconcile(lambda: False)
    with process(PAYER, f"{store}&failure_timeout=1") as child:
        assert child.stdout.readline() == "frozen\n"
        if killed:
            child.kill()
            child.wait()
        rt = runtime(agents=[scripted(call(pay), "Ours", tools=[pay])])
        run = rt.wait("r", timeout=60)
        assert (paid, outcomes(rt, run)) == ((["again"], ["ok"]) if killed else ([], ["interrupted"]))
        if not killed:
            before = rt.export(run.thread)
            child.send_signal(signal.SIGCONT)
            assert child.communicate(timeout=60)[0].split() == ["paid", "Ours"]
            assert rt.export(run.thread) == before


@pytest.mark.long
@pytest.mark.parametrize("wrong", [-86400, 86400])
def test_a_wrong_clock_neither_expires_nor_extends_an_approval(runtime, monkeypatch, wrong):
    @tool(approval=True)
    def pay() -> None:
        """Pay."""

    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + wrong)
    agents = [scripted(call(pay), "Done", name=f"in{n}", tools=[pay], approval_timeout=n) for n in (1, 3600)]
    rt = runtime(agents=agents)
    soon, later = (rt.run(agent, "Go") for agent in agents)
    assert abs(later.approvals[0].deadline.timestamp() - real() - 3600) < 60
    monkeypatch.setattr(time, "time", lambda: real() - wrong)
    until(lambda: rt.get(soon.id).status == "completed")
    assert outcomes(rt, soon) == ["denied"] and [each.run for each in rt.approvals()] == [later.id]
    rt.approve(later.approvals[0].id, by="ops")
    assert outcomes(rt, rt.wait(later.id)) == ["ok"]
    rt.close()
    assert abs(clock.now() - time.time()) < 60


async def test_undos_contents_are_in_the_data_folder_or_where_the_url_says(store, tmp_path):
    assert store_at(store).files.is_relative_to(location.data_folder().resolve())
    assert store_at(store).files != store_at(f"{store}x").files
    async with opened(f"{store}&files={tmp_path}/kept%20here") as shared:
        assert shared.files == tmp_path / "kept here" and shared.files in location.store_paths()


@pytest.mark.long
async def test_pgvector_ranks_as_the_process_does_also_what_was_stored_before_it():
    binaries = os.environ.get("BACKSTAY_TEST_PGVECTOR") or missing(
        "BACKSTAY_TEST_PGVECTOR is not set: see .ci/pgvector"
    )
    rows = [[1, 0, 0], [0.6, -0.8, 1e-6], [0.7, 0.7, 0.1], [-1, 0.2, 0], [0.5, 0.1, -0.9]]
    answers = vectors(*rows), *[vectors([1, 0.3, -0.2])] * 2, vectors([1, 0])
    with server(binaries=Path(binaries)) as own:
        async with Server(*answers) as model:
            async with AsyncRuntime(own.url(), search=remote(model), drive="none") as rt:
                for text in "abcde":
                    await rt.memory.add(text * 3, scope="ann")
                plain = await rt.memory.search("query", scope="ann")
            own.execute("CREATE EXTENSION vector")
            async with AsyncRuntime(own.url(), search=remote(model), drive="none") as rt:
                with pytest.MonkeyPatch.context() as patch:
                    patch.delattr("backstay.memory.memories.vectors")
                    hits = await rt.memory.search("query", scope="ann")
                    with pytest.raises(ModelError, match="another size"):
                        await rt.memory.search("query", scope="ann")
        assert len(hits) == 3 and [hit.text for hit in hits] == [hit.text for hit in plain]
        assert [hit.score for hit in hits] == pytest.approx([hit.score for hit in plain], rel=1e-3)
        assert own.execute("SELECT embedding::text FROM backstay.memories WHERE text = 'eee'") == [("[1,0,0]",)]
