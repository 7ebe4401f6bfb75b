"""The pipeline example in real processes, which are killed in the fan-out and on each side of the write."""

import contextlib
import sqlite3
import subprocess
import sys

import pytest

from tests.components import ROOT

# It runs the example, and dies at the point that its first argument names.
MORTAL = """
import os, runpy, sqlite3, sys
from backstay.testing import ScriptedModel

point, ask, connect = sys.argv[1], ScriptedModel.ask, sqlite3.connect
del sys.argv[:2]

def die_at(here):
    if here == point:
        os.kill(os.getpid(), 9)

def asking(model, *given):
    die_at(f"request {len(model.requests) + 1}")
    return ask(model, *given)

class Catalogue(sqlite3.Connection):
    def __exit__(self, *error):
        die_at("before the write")
        super().__exit__(*error)
        die_at("after the write")

ScriptedModel.ask = asking
sqlite3.connect = lambda at, **how: connect(at, **how | ({"factory": Catalogue} if "catalogue" in str(at) else {}))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.long
def test_the_pipeline_survives_kills_writes_once_and_is_undone(tmp_path):
    def run(*arguments, dies=""):
        command = [sys.executable, "-c", MORTAL, dies, ROOT / "examples/pipeline.py", "--folder", ".", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == (-9 if dies else 0), done.stdout + done.stderr
        return done.stdout

    def products():
        with contextlib.closing(sqlite3.connect(tmp_path / "catalogue.db")) as db:
            return db.execute("SELECT name, department FROM products").fetchall()

    run(dies="request 6")
    assert "Import these 6 products?\n  oak table: 420.00 (furniture)" in run()
    run("--answer", "yes", dies="before the write")
    assert products() == []
    run("--answer", "yes", dies="after the write")
    said = run("--answer", "yes")
    assert said.startswith("Imported 6 products, in ")
    assert 8 <= int(said.split()[4]) <= 11  # Only the requests that were in flight at the kill are made again.
    assert len(products()) == 6 and products()[1] == ("linen napkins", "textiles")
    run("--undo")
    assert products() == []
