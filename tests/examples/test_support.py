"""The support example in real processes, each of which is killed a little further into the conversation."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest

from tests.components import ROOT

# It runs the example, and dies once it has printed or executed the text that is its first argument.
MORTAL = """
import builtins, os, runpy, sqlite3, sys

point, say, connect = sys.argv[1], print, sqlite3.connect
del sys.argv[:2]

def die_after(text):
    if point in text:
        os.kill(os.getpid(), 9)

def saying(*words):
    say(*words, flush=True)
    die_after(" ".join(map(str, words)))

class Carrier(sqlite3.Connection):
    def __exit__(self, *error):
        super().__exit__(*error)
        die_after("the claim is filed" if self.total_changes else "")

builtins.print = saying
sqlite3.connect = lambda at, **how: connect(at, **how | ({"factory": Carrier} if "carrier" in str(at) else {}))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.long
def test_the_conversation_survives_kills_and_each_action_happens_once(tmp_path):
    def run(*arguments, dies_after=None):
        example = [ROOT / "examples/support.py", "--folder", ".", *arguments]
        command = [sys.executable, "-c", MORTAL, dies_after or "nothing", *example]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == (-9 if dies_after else 0), done.stdout + done.stderr
        assert "4242" not in done.stdout and "desk" not in done.stdout
        return done.stdout

    def rows(database, query):
        with contextlib.closing(sqlite3.connect(tmp_path / database)) as db:
            return db.execute(query).fetchall()

    assert "Billing: A manager is looking at your refund." in run(dies_after="The manager approves")
    assert rows("shop.db", "SELECT DISTINCT status FROM orders") == [("paid",)]
    assert '+status: "refunded"\nBilling: Order 7 is refunded.' in run(dies_after="the claim is filed")
    said = run(dies_after="The carrier pays")
    assert "claim-1: delivered" in said and "The manager approves" not in said
    said = run()
    assert "Shipping: The carrier has paid for your rug." in said and "The carrier pays" not in said
    assert "Shipping: This is your reminder" in said
    assert rows("carrier.db", "SELECT order_id FROM claims") == [(9,)]
    assert rows("shop.db", "SELECT id FROM orders WHERE status = 'refunded'") == [(7,)]
    assert "'lamp', 'status': 'paid'" in run("--undo")
