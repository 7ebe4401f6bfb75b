"""Kills a write, and then an undo, at each of its boundaries in turn, and checks what the next process makes of it.

A boundary follows each commit to the journal, each statement that writes to the database, and each commit there.
Each victim is a fork of this process, which has closed its runtime and its connections by then.
"""

import contextlib
import functools
import gc
import itertools
import os
import signal
import sys
import tempfile
import traceback

import sqlalchemy as sa

from backstay import Agent, Runtime
from backstay.journal.sqlite import SqliteStore
from backstay.sql import Database, Table
from backstay.testing import ScriptedModel, call
from tests.sql.world import World

START = """DROP TABLE IF EXISTS accounts; DROP TABLE IF EXISTS payments;
CREATE TABLE accounts (id integer PRIMARY KEY, balance integer); INSERT INTO accounts VALUES (1, 100);
CREATE TABLE payments (id SERIAL PRIMARY KEY, amount integer)"""


def state(world):
    return world.sql("SELECT balance FROM accounts") + world.sql("SELECT amount FROM payments")


def clerk(world):
    db = Database(world.engine, [Table("accounts"), Table("payments")])

    @db.tool
    def pay(tx) -> str:
        """Done twice, it would show."""
        (account,) = tx.select("accounts", {"id": 1})
        tx.update("accounts", {"id": 1}, {"balance": account["balance"] - 10})
        tx.insert("payments", {"amount": 10})
        return "Paid."

    return Agent("clerk", model=ScriptedModel([call(pay), "Done."]), tools=[pay])


def doom(world, boundary):
    passed, write, commit = itertools.count(), SqliteStore.write, world.engine.dialect.do_commit

    def step():
        if next(passed) == boundary:
            os.kill(os.getpid(), signal.SIGKILL)

    async def writing(self, work, **options):
        result = await write(self, work, **options)
        step()
        return result

    def committing(connection):
        commit(connection)
        step()

    @sa.event.listens_for(world.engine, "after_cursor_execute")
    def executed(connection, cursor, statement, *_):
        if statement.startswith(("CREATE", "INSERT", "UPDATE", "DELETE", "COMMIT")):
            step()

    SqliteStore.write, world.engine.dialect.do_commit = writing, committing


@functools.cache
def app(url):
    world = World(url)
    return world, clerk(world)


def live(url, *works, boundary=None):
    world, agent = app(url)
    with Runtime("agents.db", agents=[agent]) as world.rt:
        if boundary is not None:
            doom(world, boundary)
        for work in works:
            work(world, agent)
    world.engine.dispose()


def is_killed(url, work, boundary):
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL), f"{work.__name__} failed"
        return code != 0
    try:
        live(url, work, boundary=boundary)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def write(world, agent):
    run = world.rt.run(agent, "Pay", run_id="r")
    assert (world.results(run), run.interrupted, state(world)) == (["Paid."], (), [(90,), (10,)])


def undo(world, agent):
    assert not world.rt.undo("r").partial
    assert state(world) == [(100,)]


def redo(world, agent):
    assert not world.rt.redo("r").partial
    assert state(world) == [(90,), (10,)]


def boundaries(url, victim):
    world = World(url, poolclass=sa.NullPool)
    for boundary in itertools.count():
        world.sql(START)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if victim == "undo":
                live(url, write)
            gc.freeze()
            if not is_killed(url, undo if victim == "undo" else write, boundary):
                break
            assert state(world) in ([(100,)], [(90,), (10,)]), f"a half state at boundary {boundary}"
            live(url, *([undo, redo] if victim == "undo" else [write, undo]))
    return boundary


if __name__ == "__main__":
    print(min(boundaries(sys.argv[1], victim) for victim in ("write", "undo")))
