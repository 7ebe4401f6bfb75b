"""An open store whose files are tampered with, whose clock steps back, or that a newer Backstay writes to."""

import asyncio
import shutil
import sqlite3
import subprocess
import sys
import time
import zlib
from contextlib import closing
from datetime import UTC, datetime

import pytest

from backstay import Budget, ModelError, Runtime, SpendLimit, StoreError, StoreTooNew, ToolContext, tool
from backstay.journal import clock, schema
from backstay.journal.factory import opened
from backstay.journal.records import Records
from backstay.journal.sqlite import SqliteStore
from backstay.testing import call
from tests.engine.stage import parrot, scripted
from tests.journal.test_files import one_run, sql
from tests.postgres import postgres_server, sqlite_only, store
from tests.waiting import until

__all__ = ["postgres_server", "store"]
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


def from_another_process(*command):
    """To close a descriptor of the store in this process would drop SQLite's locks."""
    subprocess.run([str(each) for each in command], check=True)


def write(store, work):
    async def run():
        async with opened(store) as other:
            return await other.write(work)

    return asyncio.run(run())


@sqlite_only
@pytest.mark.parametrize("noticed_by", ["a write", "closing", "a new runtime"])
@pytest.mark.parametrize("source", ["backup", "copy", "another store", "nothing"])
def test_an_overwritten_store_accepts_nothing_more_and_keeps_what_was_copied_in(store, runtime, source, noticed_by):
    first, copy = one_run(store), store.with_name("copy.db")
    kept = [first.id]
    if source == "backup":
        sql(store, f"VACUUM INTO '{copy}'")
    elif source == "copy":
        shutil.copy(store, copy)
    elif source == "another store":
        kept = [one_run(copy).id]
    else:
        copy.touch()
        kept = []
    rt, other = runtime(drive="none"), runtime(drive="none")
    rt.start(parrot(), "Later")
    from_another_process("cp", copy, store)
    if noticed_by == "a new runtime":
        with pytest.raises(StoreError, match="overwritten"):
            runtime()
    if noticed_by != "closing":
        for each in (other, rt, rt):
            with pytest.raises(StoreError, match="overwritten"):
                each.start(parrot(), "Lost")
    rt.close()
    other.close()
    assert [run.id for run in runtime().runs()] == kept
    assert sql(store, "PRAGMA integrity_check") == [("ok",)]


@sqlite_only
def test_checkpoints_by_anyone_and_a_touch_are_no_overwrite(store, runtime):
    one, other = runtime(), runtime()
    for mode in ("PASSIVE", "TRUNCATE", "PASSIVE", "RESTART"):
        for each in (one, other, one):
            assert each.run(parrot(), mode * 500).status == "completed"
            store.touch()
        with closing(sqlite3.connect(store)) as db:
            db.execute(f"PRAGMA wal_checkpoint({mode})")
    assert len(other.runs()) == 12


@sqlite_only
def test_a_backup_is_not_mixed_with_the_log_of_a_crashed_store(store, runtime):
    runtime().run(parrot(), "Go")
    restored = store.with_name("restored.db")
    sql(store, f"VACUUM INTO '{restored}'")
    shutil.copy(f"{store}-wal", f"{restored}-wal")
    before = restored.read_bytes()
    with pytest.raises(StoreError, match="Move the -wal"):
        runtime(store=restored)
    assert restored.read_bytes() == before


@sqlite_only
@pytest.mark.parametrize("removed", ["-owners", "-owners/*", "-wal", "-shm"])
def test_a_store_that_loses_one_of_its_files_accepts_nothing_more(store, runtime, removed):
    rt = runtime()
    run = rt.run(parrot(), "Go")
    from_another_process("rm", "-r", *store.parent.glob(store.name + removed))
    with pytest.raises(StoreError, match="was removed"):
        rt.start(parrot(), "Lost")
    rt.close()
    assert [each.id for each in runtime().runs()] == [run.id]


@sqlite_only
@pytest.mark.parametrize("noticed_by", ["a write", "closing"])
def test_the_commits_of_a_removed_log_reach_the_file_while_others_are_connected(store, runtime, noticed_by):
    rt = runtime()
    run = rt.run(parrot(), "Go")
    with closing(sqlite3.connect(store)) as bystander:  # It keeps SQLite from making its checkpoint on closing.
        bystander.execute("SELECT count(*) FROM runs").fetchall()
        from_another_process("rm", f"{store}-wal")
        if noticed_by == "a write":
            with pytest.raises(StoreError, match="was removed"):
                rt.start(parrot(), "Lost")
        rt.close()
        from_another_process("cp", store, store.with_name("copy.db"))
    assert [each.id for each in runtime(store=store.with_name("copy.db")).runs()] == [run.id]


@sqlite_only
async def test_an_owner_whose_file_has_vanished_is_not_dead_until_it_ends(store):
    async with opened(store) as first:
        shutil.rmtree(f"{store}-owners")
        async with opened(store) as second:
            assert not second.is_dead(first.owner)
            assert second.is_alive(first.owner) or sys.platform != "linux"
            first.resign()
            assert not second.is_alive(first.owner)


@sqlite_only
def test_a_store_is_not_migrated_under_an_older_runtime(store, runtime, monkeypatch):
    rt = runtime()
    monkeypatch.setattr("backstay.journal.sqlite.MIGRATIONS", (*schema.MIGRATIONS, "SELECT 1"))
    with pytest.raises(StoreError, match="Stop the older processes"):
        runtime()
    assert rt.run(parrot(), "Go").output == "Go"
    rt.close()
    runtime()
    assert sql(store, "PRAGMA user_version") == [(len(schema.MIGRATIONS) + 1,)]


def append_raw(store, thread, body):
    insert = """INSERT INTO entries SELECT thread, max(position) + 1, max(at), '', ?, NULL, ? FROM entries
                WHERE thread = (SELECT key FROM threads WHERE id = ?) GROUP BY thread"""
    write(store, lambda db: db.execute(insert, (body, zlib.crc32(body), thread)) and None)


NEWER = [
    b'{"type":"teleported"}',
    b'{"type":"sent","parts":[{"type":"hologram"}]}',
    b'{"type":"ended","status":"archived"}',
]


def test_threads_from_a_newer_version_say_so_and_hold_up_no_others(store, runtime):
    with Runtime(store, drive="none") as front:
        newer = [front.start(parrot(), "Newer") for _ in NEWER]
        good = front.start(parrot(), "Good")
    for run, body in zip(newer, NEWER, strict=True):
        append_raw(store, run.thread, body)
    rt = runtime(parrot(), max_concurrent_runs=1)
    assert rt.wait(good, timeout=60).output == "Good"
    for run in newer:
        with pytest.raises(StoreTooNew, match="Upgrade") as caught:
            rt.messages(run.thread)
        assert "backup" not in str(caught.value)
    with pytest.raises(StoreTooNew):
        rt.wait(newer[0], timeout=60)


def test_a_worker_gives_up_a_thread_that_becomes_too_new_for_it(store, runtime):
    def upgrade():
        """Upgrade."""
        append_raw(store, "moving", NEWER[0])

    rt = runtime(max_concurrent_runs=1)
    with pytest.raises(StoreTooNew):
        rt.run(scripted(call(upgrade), "Done", tools=[upgrade]), "Go", thread="moving")
    assert rt.run(parrot(), "Next").output == "Next"
    owner = "SELECT owner FROM threads WHERE id = 'moving'"
    until(lambda: write(store, lambda db: db.execute(owner).fetchone()) == (None,))


def test_a_record_from_a_newer_version_says_so_and_hides_no_others(store):
    newer, older = Records("note", object), Records("note", int)
    write(store, lambda db: (newer.put(db, "", "a", ["new"], due=1.0), newer.put(db, "", "b", 7, due=2.0)))
    assert write(store, lambda db: older.due(db, 3.0, 1)) == [7]
    with pytest.raises(StoreTooNew, match="Upgrade"):
        write(store, lambda db: older.get(db, "", "a"))


@pytest.fixture
def step_back(monkeypatch):
    def by(seconds):
        before = time.time
        monkeypatch.setattr(time, "time", lambda: before() - seconds)

    return by


@sqlite_only
@pytest.mark.parametrize("seconds", [3600, 400 * 86400])
def test_queued_runs_and_notices_go_on_after_the_clock_steps_back(store, runtime, step_back, seconds):
    with Runtime(store, drive="none") as front:
        run = front.start(parrot(), "Go")
    step_back(seconds)
    ended = []
    assert runtime(parrot(), on_end=ended.append).wait(run, timeout=60).output == "Go"
    assert until(lambda: ended)[0].id == run.id


@pytest.mark.long
@sqlite_only
@pytest.mark.parametrize("restarted", [False, True])
def test_a_deadline_passes_though_the_clock_steps_back(store, runtime, step_back, restarted):
    @tool(approval=True)
    def pay():
        """Pay."""

    agent = scripted(call(pay), "Denied", tools=[pay], approval_timeout=1)
    rt = runtime(agent)
    run = rt.run(agent, "Go")
    if restarted:
        rt.close()
    step_back(3600)
    if restarted:
        rt = runtime(agent)
    until(lambda: rt.get(run).status == "completed")


@sqlite_only
def test_a_schedule_for_a_set_time_goes_by_the_calendar_after_a_step_back(runtime, step_back):
    rt = runtime(parrot())
    step_back(3600)
    once = rt.schedules.add(parrot().name, "Once", at=datetime.fromtimestamp(time.time() + 1800, UTC))
    soon = rt.schedules.add(parrot().name, "Soon", at=datetime.fromtimestamp(time.time() + 0.2, UTC))
    until(lambda: rt.schedules.get(soon).last_run)
    assert rt.schedules.get(once).last_run is None


@sqlite_only
def test_a_later_runtime_goes_on_from_the_time_that_an_earlier_one_kept(store, runtime, step_back):
    rt, before = runtime(), time.time()
    step_back(3600)
    until(lambda: sql(store, "SELECT * FROM clock"))
    rt.close()
    assert clock.now() < before
    runtime()
    assert clock.now() >= before - 1


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_a_dead_owner_is_noticed_though_the_databases_clock_has_stepped_back(store):
    async def watch():
        async with opened(store) as ours:
            dead = "INSERT INTO owners VALUES ('gone', date_part('epoch', now()) + 3600, 0.1, '', 0)"
            await ours.write(lambda db: db.execute(dead))
            async with asyncio.timeout(60):
                while await ours.read(lambda _: ours.is_alive("gone")):
                    await asyncio.sleep(0.02)
            return await ours.read(lambda _: ours.is_dead("gone"))

    assert asyncio.run(watch()) is False


@sqlite_only
def test_a_retry_comes_though_the_clock_steps_back(store, runtime, step_back):
    rt, lines = runtime(), [ModelError("Busy.", retryable=True, retry_after=1), "Done"]
    run = rt.start(scripted(lambda _: lines.pop(0)), "Go")
    until(lambda: sql(store, "SELECT 1 FROM entries WHERE instr(body, 'retry_at')"))
    step_back(3600)
    assert rt.wait(run, timeout=60).output == "Done"


@sqlite_only
def test_a_budget_of_seconds_runs_out_though_the_clock_steps_back(runtime, step_back):
    @tool(effect="read")
    async def linger():
        """Linger."""
        step_back(3600)
        await asyncio.Event().wait()

    rt = runtime()
    run = rt.start(scripted(call(linger), "Done", tools=[linger]), "Go", budget=Budget(seconds=1))
    assert rt.wait(run, timeout=60).status == "stopped"


@pytest.mark.long
@sqlite_only
def test_a_cron_schedule_goes_on_after_the_clock_steps_back(runtime, step_back):
    rt = runtime(parrot())
    schedule = rt.schedules.add(parrot().name, "Tick", cron="* * * * * *")
    until(rt.runs)
    step_back(3600)
    before = len(rt.runs())
    until(lambda: len(rt.runs()) >= before + 2)
    assert rt.schedules.get(schedule).next_at > datetime.fromtimestamp(time.time() + 3000, UTC)


@sqlite_only
@pytest.mark.parametrize("restarted", [False, True])
def test_a_spend_window_does_not_open_again_when_the_clock_steps_back(runtime, step_back, restarted):
    step_back(time.time() % 86400 - 600)  # It is ten minutes past midnight.
    agent, prompt = scripted("Done"), "word " * 8000
    first = runtime()
    limits = [SpendLimit(tokens=first.run(agent, prompt).usage.input_tokens)]
    first.close()
    rt = runtime(limits=limits)
    if restarted:
        rt.close()
    step_back(3600)
    if restarted:
        rt = runtime(limits=limits)
    assert rt.run(agent, "Go").status == "stopped"
    step_back(-2 * 86400)
    assert rt.run(agent, "Go").status == "completed"


@sqlite_only
def test_runtimes_that_open_together_after_an_overwrite_all_work(store, runtime, monkeypatch):
    one_run(copy := store.with_name("copy.db"))
    rt = runtime()
    rt.run(parrot(), "Go")
    from_another_process("cp", copy, store)
    rt.close()
    others, begin_watching = [], SqliteStore._begin_watching

    def open_another_first(self, db):
        monkeypatch.setattr(SqliteStore, "_begin_watching", begin_watching)
        with monkeypatch.context() as patch:  # This thread has the writers' turn.
            patch.setattr("backstay.journal.sqlite._Worker._take_turn", lambda _: None)
            others.append(runtime(drive="none"))
        begin_watching(self, db)

    monkeypatch.setattr(SqliteStore, "_begin_watching", open_another_first)
    rt = runtime(parrot())
    assert rt.wait(others[0].start(parrot(), "Again"), timeout=60).output == "Again"


def test_a_subagent_that_is_too_new_frees_its_parents_slot(store, runtime):
    def upgrade(ctx: ToolContext):
        """Upgrade."""
        append_raw(store, ctx.thread, NEWER[0])

    helper = scripted(call(upgrade), "Done", name="helper", description="Help.", tools=[upgrade])
    rt = runtime(max_concurrent_runs=1)
    with pytest.raises(StoreTooNew):
        rt.wait(rt.start(scripted(call("helper", task="Go"), "Done", tools=[helper]), "Go"), timeout=20)
    assert rt.wait(rt.start(parrot(), "Next"), timeout=20).output == "Next"
    owners = "SELECT count(owner) FROM threads"
    until(lambda: write(store, lambda db: db.execute(owners).fetchone()) == (0,))
