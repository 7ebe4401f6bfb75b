"""The agents of the store of format 1, in `store.zip`, and how the code of commit 675ffdf made it:

git archive 675ffdf src | tar -x -C OLD && PYTHONPATH=OLD/src python -m tests.journal.format1.app
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

from backstay import Agent, Budget, Caller, Compaction, Hook, Memory, ModelError, Price, Runtime, SpendLimit, tool
from backstay.core.hooks import Replace
from backstay.journal import threads
from backstay.sandbox import Sandbox, file_tools, from_exec
from backstay.testing import ScriptedModel, Turn, call
from tests.journal import archives

ANN = Caller("ann", tenant="acme")
refunds, entered, released = [], threading.Event(), threading.Event()


@tool(approval=True)
def refund(order: int) -> str:
    """Refund an order."""
    refunds.append(order)
    return "refunded"


@tool
def pay() -> str:
    """End the process."""
    os._exit(9)


@tool(timeout=0.2)
def slow() -> str:
    """Outlast the timeout."""
    released.wait(30)
    return "late"


def agent(name, *script, summary="They talked.", **settings):
    model = ScriptedModel(script, price=Price(input=1, output=2), summary=summary, retries=1)
    return Agent(name, model=model, **settings)


def dawdle(request):
    entered.set()
    return Turn("Never", delay=60)


clerk = agent("clerk", call(refund, order=7), "Refunded.", tools=[refund])
boss = agent("boss", call("clerk", task="Refund it"), "The clerk did it.", tools=[clerk])
editor = agent("editor", call("write_file", path="notes.txt", content="new\n"), "Edited.", tools=file_tools)
talker = agent("talker", *["Go on. " * 150] * 9, memory=Memory(), compaction=Compaction(keep=100))
payer = agent("payer", call(pay), "Unsure.", tools=[pay])


def runtime(store, folder, **settings):
    """The sandbox's /workspace stands for `folder`, so that the store holds no real path."""

    def run(command):
        done = subprocess.run(command.replace("/workspace", str(folder)), shell=True, capture_output=True)
        return done.stdout

    resources, limits = {Sandbox: lambda _: from_exec(run, "/workspace")}, [SpendLimit(usd=5, window="total")]
    return Runtime(store, agents=[clerk, boss, editor, talker, payer], resources=resources, limits=limits, **settings)


def fill(rt, folder):
    rt.memory.add("Ann keeps a walrus in Zürich", scope="ann")
    for run_id in ("undone", "edited"):
        (folder / "notes.txt").write_text("old\n")
        rt.run(editor, "Edit the notes", run_id=run_id, thread=run_id)
        if run_id == "undone":
            rt.undo(run_id)
    talk = rt.create_thread(history=[{"role": "user", "content": "Long ago. " * 300}], id="talk")
    rt.run(talker, "Hello", thread=talk)
    rt.compact(talk)
    rt.fork(rt.run(talker, "Again", thread=talk).id, thread="forked")
    rt.rewind(rt.run(talker, "Forget this", thread=talk).id)
    rt.compact(rt.create_thread(id="short"))
    hooked = Hook("prompt", lambda text: Replace(text.upper()))
    failing = [ModelError("Busy.", retryable=True)]
    rt.run(agent("flaky", lambda _: failing.pop() if failing else "", "Yes.", hooks=[hooked]), "hi", thread="short")
    granted = rt.run(boss, "Refund", run_id="granted")
    approval = rt.approve(granted.approvals[0].id, by="ops", grant=True)
    rt.wait(granted.id)
    rt.revoke(approval.id, by="ops")
    late = rt.run(agent("waiter", call(slow), "Gave up.", tools=[slow]), "Wait")
    released.set()
    while "late_outcome" not in rt.export(late.thread):
        time.sleep(0.01)
    rt.resume(rt.run(talker, "Stop", budget=Budget(steps=0)).id, budget=Budget(steps=5))
    rt.run(boss, "Refund order 7", run_id="waiting", caller=ANN)
    rt.wait("crashed")
    rt.start(agent("dawdler", dawdle), "Wait", run_id="released")
    entered.wait()


def make(folder):
    from backstay.journal.entries import Body  # as that commit names it

    store = folder / "agents.db"
    subprocess.run([sys.executable, "-m", "tests.journal.format1.app", store])
    with runtime(store, folder) as rt:
        fill(rt, folder)
    with closing(sqlite3.connect(store)) as db:
        ids = db.execute("SELECT id FROM threads").fetchall()
        kinds = {type(entry.body) for (id,) in ids for entry in threads.read(db, threads.find(db, id))}
        assert kinds == set(Body.__subclasses__()), set(Body.__subclasses__()) - kinds
    archives.pack(1, folder)


if __name__ == "__main__":
    if sys.argv[1:]:
        Runtime(sys.argv[1]).run(payer, "Pay", run_id="crashed")
    with tempfile.TemporaryDirectory() as made:
        make(Path(made))
