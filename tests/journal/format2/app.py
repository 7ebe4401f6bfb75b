"""The first release's store, in `store.zip`: all that format 1's holds, and every kind of record.

The code of commit a0323d8 made it. `postgres.zip` is the same store as that release keeps it in PostgreSQL.
"""

import asyncio
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from backstay import AsyncRuntime, Budget, Catalog
from backstay.engine.cluster.affinity import AFFINITIES, Affinity
from backstay.evaluation import Case, evaluate
from backstay.learning import Learning
from backstay.skills import Skills
from backstay.testing import ScriptedModel
from tests.journal import archives
from tests.journal.format1 import app as first

SKILL = "---\nname: prices\ndescription: How to quote a price.\n---\nState the price.\n"
EDIT = {"action": "add_pitfall", "text": "Include the tax."}
seller = ScriptedModel(lambda request: "$12 with tax" if "tax" in request.instructions else "$10")
proposer = ScriptedModel([{"applicable": True, "diagnosis": "Tax is left out.", "confidence": 0.9, "edits": [EDIT]}])


def runtime(store, folder):
    catalog = Catalog(models={"usual": seller}, skills=Skills(stored=True))
    return first.runtime(store, folder, catalog=catalog, learning=Learning(model=proposer, every=None))


def sell(rt, **how):
    return rt.run(rt.agents.load("shop", tenant="acme"), "What is a lamp?", skill="prices", caller=first.ANN, **how)


def evaluated(rt):
    return evaluate(rt, first.talker, [Case("Speak", expected="Go on")], id="speaking")


def as_server(store, work):
    """Only the server takes uploads and tokens."""

    async def main():
        async with AsyncRuntime(store, drive="none") as rt:
            return await work(rt.as_caller(first.ANN).uploads, rt.users)

    return asyncio.run(main())


def fill(rt):
    rt.skills.save("prices", SKILL, by="ops", tenant="acme")
    for instructions in ("Sell.", "Sell lamps."):
        rt.agents.save("shop", instructions=instructions, skills=["prices"], budget=Budget(steps=9), tenant="acme")
    rt.feedback(sell(rt, run_id="quoted"), score=0, correction="Quote prices with tax.", by="ops")
    (_,) = rt.learning.propose().proposals
    rt.schedules.add("shop", "Open", at="2999-01-31 09:00", id="opening", caller=first.ANN)
    rt.schedules.pause(rt.schedules.add(first.talker, "Sum up", cron="0 9 * * MON", tz="Europe/Paris", id="weekly"))
    rt.create_thread(id="elsewhere")
    assert evaluated(rt).score == 1
    return rt.users.add("ann", tenant="acme", roles=["admin"])


def make(folder):
    store = folder / "agents.db"
    subprocess.run([sys.executable, "-m", first.__name__, store])
    with runtime(store, folder) as rt:
        seen = {"token": fill(rt)}
        first.fill(rt, folder)
        rt.rename("talk", "Small talk")
    seen["upload"], _ = as_server(store, lambda uploads, _: uploads.add("list.txt", b"lamp"))
    with closing(sqlite3.connect(store)) as db, db:  # as in a backup of PostgreSQL
        home = Affinity("0123456789abcdef", "other", frozenset([b"/workspace"]))
        AFFINITIES.put(db, "", "elsewhere", home, parent=home.site, thread="elsewhere")
    archives.pack(2, folder, **seen)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as made:
        make(Path(made))
