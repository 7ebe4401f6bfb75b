"""What a request reads does not grow with other people's runs. The work is counted in SQLite's own instructions."""

import contextlib
import sqlite3

import pytest

from backstay import Caller, Runtime
from backstay.journal import ledger, runs
from backstay.journal.sqlite import SqliteConnection

ANN = Caller("ann", tenant="acme")
READS = {
    "own usage": lambda db: list(ledger.rows(db, None, None, ANN, None, None)),
    "own usage since a day": lambda db: list(ledger.rows(db, ledger.SLOT, None, ANN, None, None)),
    "everyone's runs of a rare agent": lambda db: runs.newest(db, limit=50, agent="rare", caller=ANN, everyone=True),
}


def add_run(db, id, agent, who):
    runs.put(db, runs.RunRecord(id, id, agent, who, "completed", "", 0, 0, 1, 1))
    payer = ledger.Payer(id, who.tenant, who.id, agent, agent, "")
    ledger.post(db, payer, ledger.Charge(ledger.SLOT, "model", "", ledger.Tally(steps=1)))


def work_of(db, read):
    instructions = []
    db.set_progress_handler(lambda: instructions.append(1), 1)
    assert len(read(db)) == 1
    db.set_progress_handler(None, 1)
    return len(instructions)


@pytest.mark.parametrize("name", READS)
def test_other_peoples_runs_add_no_work(store, name):
    with Runtime(store):
        pass
    with contextlib.closing(sqlite3.connect(store, factory=SqliteConnection)) as db:
        add_run(db, "hers", "rare", ANN)
        alone = work_of(db, READS[name])
        for n in range(300):
            add_run(db, f"run{n}", "desk", Caller(f"user{n}", tenant="acme"))
        assert work_of(db, READS[name]) < 2 * alone
