"""What a command brought out of a place that undo does not keep."""

import subprocess

import pytest

from backstay import UndoConflict
from backstay.sandbox import bubblewrap, local
from backstay.undo.files import attribution, sources
from tests.sandbox.conftest import bwrap  # noqa: F401
from tests.undo.file_world import agent, sh, tree
from tests.undo.test_files import opened, refused, root  # noqa: F401
from tests.waiting import until

# ruff: noqa: F811

GIT = "git init -q; git config user.email a@b; git config user.name a; git add .; git commit -qm1"
STASH = f"{GIT}; echo mine >>a; git stash -q"
BIG = "yes | head -c 9000 >big.csv"
VENV = "mkdir -p venv/lib; echo mine >venv/lib/conf"


@pytest.fixture
def ran(opened, root, monkeypatch):
    monkeypatch.setattr(attribution, "QUICK_SECONDS", 60)

    def run(setup, *commands, backend=local):
        subprocess.run(setup, shell=True, cwd=root, check=True)
        made = sources.file_clock()
        until(lambda: sources.file_clock() > made + 10**7)
        rt = opened(backend, max_file_bytes=4000)
        return rt, rt.run(agent(*map(sh, commands)), "Work")

    return run


@pytest.mark.parametrize(
    ("setup", "commands", "place"),
    [
        (BIG, ["gzip big.csv"], "big.csv.gz"),
        (f"{BIG}; echo 'gzip *.csv' >pack", ["sh pack"], "big.csv.gz"),
        (BIG, ["gzip -c big.csv >z; : >big.csv"], "z"),
        (BIG, ["gzip -k big.csv", "rm big.csv"], "big.csv.gz"),
        (VENV, ["mv venv/lib/conf ."], "conf"),
        (VENV, ["cd venv/lib; cat conf >>../../a; rm conf"], "a"),
        (VENV, ["tar czf v.tgz venv; rm -r venv"], "v.tgz"),
        ("echo mine >../report; echo 'mv ../report a' >fetch", ["sh fetch"], "a"),
        ("echo mine >'../my report'", ["cp '../my report' r; rm ../my*"], "r"),
        (STASH, ["git stash pop"], "a"),
        (STASH, ["git stash apply", "git stash drop"], "a"),
        (
            f"{GIT}; git switch -qc w; echo mine >>a; git commit -qam2; git switch -q -",
            ["git restore -s w a; git branch -D w"],
            "a",
        ),
    ],
)
def test_what_may_be_the_only_copy_goes_only_when_forced(ran, root, setup, commands, place):
    rt, run = ran(setup, *commands)
    copy = tree(root)[place]
    assert "only copy" in refused(rt, run, root)[place]
    assert not rt.undo(run, force=True).partial and tree(root).get(place) != copy
    rt.redo(run)
    assert tree(root)[place] == copy


def test_bubblewrap_keeps_an_only_copy_too(bwrap, ran, root):
    rt, run = ran(f"{BIG}; {VENV}", "gzip big.csv", "mv venv/lib/conf .", backend=bubblewrap)
    assert refused(rt, run, root).keys() == {"big.csv.gz", "conf"}


@pytest.mark.parametrize(
    ("setup", "command"),
    [
        (BIG, "gzip -c big.csv >out"),
        (BIG, "yes n | head -c 8000 >new; mv new big.csv; echo built >out"),
        (
            f"{VENV}; mkdir __pycache__; touch __pycache__/x",
            "rm -r __pycache__ venv; mkdir -p venv/lib/new; echo x >out",
        ),
        (STASH, "echo x >out; git add out; git commit -qm2; git branch other"),
        ("echo mine >../x; touch -d 2001-01-01 ../x; tar cf ../t -C .. x", "tar xf ../t; cp -p ../x out"),
        ("true", "mv a out; echo more >>out"),
    ],
)
def test_ordinary_work_is_undone(ran, root, setup, command):
    rt, run = ran(setup, command)
    assert not rt.undo(run).skipped and not (root / "out").exists()


def test_a_moved_file_stays_when_its_old_place_is_skipped(ran, root):
    rt, run = ran("true", "mv a moved")
    (root / "a").write_text("mine")
    assert [item.target for item in rt.undo(run, skip=True).skipped] in (["a", "moved"], ["moved", "a"])
    assert (root / "moved").exists()
    with pytest.raises(UndoConflict):
        rt.undo(run)
