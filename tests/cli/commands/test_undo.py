import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.conftest import call, ended, lines


@pytest.fixture
def act(cli, model):
    """The built-in agent makes these calls, in a new thread."""

    def run(*calls):
        model.script = [*calls, "Done."]
        return cli("run", *model.options, "Change it", "--json").json["id"]

    return run


def write(path, content):
    return call("write_file", path=path, content=content)


def edit(old, new):
    return call("edit_file", path="a", old=old, new=new)


@pytest.fixture
def edited(act):
    Path("a").write_text("one\n2\n3\n")
    return act(edit("one", "uno"), edit("uno", "ONE"), write("b", "\x1b[2J sk-ant-api03-" + "a1B2" * 10))


def test_diff_shows_the_net_change_even_when_it_is_undone_or_in_conflict(cli, act, edited):
    act()
    shown = cli("diff").out
    assert "-one\n  +ONE" in shown and "uno" not in shown and r"+\x1b[2J" in shown and "a1B2a1B2" not in shown
    Path("a").write_text("mine\n")
    assert cli("diff", edited[4:10]).out == shown
    cli("undo", "--skip", "--yes")
    assert cli("diff").out == shown and [each["target"] for each in cli("diff", "--json").json] == ["a", "b"]


def test_undo_needs_no_model_keeps_a_later_edit_and_does_not_guess(cli, model, edited, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    Path("a").write_text("ONE\n2\nthree\n")
    for words in ([], ["--json"]):
        refused = cli("undo", *words)
        assert refused.code == 2 and "--yes" in refused.err
    assert "-ONE\n  +uno" in cli("undo", "--dry-run").out and lines("a")[0] == "ONE"
    assert cli("undo", "--yes").out == "Undid 3 changes in 2 places.\n"
    assert lines("a") == ["one", "2", "three"] and not Path("b").exists()
    assert "nothing that can be undone" in cli("undo", edited, "--yes").err and cli("undo", "--yes").code == 2


def test_undo_and_redo_go_back_and_forth_through_the_runs_that_changed_something(cli, act):
    act(write("x", "x")), act(write("y", "y")), act(call("ls"))
    for verb, left in [("undo", "x"), ("undo", ""), ("redo", "x"), ("redo", "xy")]:
        assert cli(verb, "--yes").code == 0 and "".join(lines("x") + lines("y")) == left
    assert cli("redo", "--yes").code == 2


def test_a_conflict_changes_nothing_until_it_is_skipped_or_forced(cli, edited):
    Path("a").write_text("mine\n2\n3\n")
    refused = cli("undo", "--yes")
    assert refused.code == 1 and "Conflict in a" in refused.err and "--skip" in refused.err and Path("b").exists()
    assert cli("undo", "--json", "--yes").json["conflicts"][0]["target"] == "a"
    assert cli("undo", "--yes", "--force", "--skip-place", "bb").code == 2 and lines("a")[0] == "mine"
    assert cli("undo", "--yes", "--force", "--skip-place", "./b").code == 0
    assert lines("a")[0] == "one" and Path("b").exists()
    assert cli("redo", "--yes").code == 0 and lines("a")[0] == "mine"


@pytest.mark.long
def test_in_a_terminal_it_previews_and_asks_and_a_conflict_is_a_question(terminal, edited):
    Path("a").write_text("mine\n")
    for last, code in [("n", 1), ("y", 0)]:
        child = terminal("undo")
        child.expect(r"Undo b.*Conflict in a.*either: ")
        child.sendline("s")
        child.expect(r"Skip a.*Undo this.*o: ")
        child.sendline(last)
        assert ended(child) == code and Path("b").exists() == (last == "n") and lines("a") == ["mine"]


def test_a_widened_command_is_undone_in_the_other_folder_too(cli, model, wall, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "kept").write_text("kept")
    Path(".git").mkdir()
    command = f"rm {other}/kept; touch {other}/new here .git/commit"
    model.script = [call("execute", command=command, write=[str(other), ".git"]), "Done."]
    assert cli("approve", cli("run", *model.options, "Go").id("approval")).code == 0
    assert [path.name for path in other.iterdir()] == ["new"] and Path("here").exists()
    done = cli("undo", "--yes")
    assert [path.name for path in other.iterdir()] == ["kept"] and not Path("here").exists()
    assert Path(".git/commit").exists() and ".git may have changed" in done.err


def test_an_apps_undo_functions_and_its_policy_apply(cli, model):
    model.script = [call("refund", cents=5), "Done."]
    app, boss = ["--app", "shop:ruled"], ["--role", "boss"]
    asked = cli("run", *app, "Go").id("approval")
    cli("approve", asked, *app, *boss)
    assert "agent is not loaded" in cli("undo", "--store", "ruled.db", "--yes").err
    assert "does not let" in cli("undo", *app, "--yes").err and lines("refunds") == ["5 till"]
    assert cli("undo", *app, *boss, "--yes").code == 0 and lines("refunds") == ["5 till", "-5 till"]


def test_a_run_that_still_waits_is_refused_with_the_way_out(cli, model):
    model.script = [write("x", "x"), call("ask_user", question="And?")]
    run = cli("run", *model.options, "Go").id("run")
    refused = cli("undo", "--yes")
    assert refused.code == 1 and f"backstay cancel {run}" in refused.err and lines("x")


@pytest.mark.long
def test_the_next_run_of_a_thread_finishes_an_undo_that_was_killed(cli, model):
    model.script = [write("x", "x"), write("y", "y"), "Done."]
    cli("run", *model.options, "--thread", "t", "Go")
    die = "import os; from backstay import cli; from backstay.undo import executor; "
    die += "executor.apply_outcome = lambda *_: os.kill(os.getpid(), 9); cli.main()"
    assert subprocess.run([sys.executable, "-c", die, "undo", "--yes"]).returncode == -signal.SIGKILL
    assert lines("x") and not lines("y")
    assert cli("run", *model.options, "--thread", "t", "Next").code == 0
    assert not lines("x") and "undid these changes" in model.said("user")[-1]


@pytest.mark.long
def test_rewind_fork_and_delete(cli, model, tmp_path):
    Path("backstay.toml").write_text("[undo]\nsnapshots = true")
    model.script = [write("x", "x"), "Done.", write("y", "y"), "Done.", "Third."]
    _, second = (cli("run", *model.options, "--thread", "t", word).id("run") for word in ("first", "second"))
    assert cli("fork", second, "--thread", "f", "--files", ".").code == 2
    assert cli("fork", second, "--thread", "f", "--files", tmp_path / "then").out == "f\n"
    assert (tmp_path / "then/x").exists() and not (tmp_path / "then/y").exists()
    assert cli("rewind", second).code == 2 and cli("rewind", second, "--yes").code == 0
    assert lines("x") and not lines("y")
    assert cli("delete", "t").code == cli("delete", "nope", "--yes").code == 2
    assert cli("delete", "t", "--yes").code == 0 and cli("runs", "--json").json == []
    cli("run", *model.options, "--thread", "f", "other")
    assert model.said("user") == ["first", "other"]


def test_a_projects_file_weakens_undo_only_once_it_is_trusted(cli, act):
    Path("backstay.toml").write_text("[undo]\nfiles = false\nkeep_days = 0\nbulky = 'src'\nmax_file_bytes = 1")
    Path("a").write_text("one\n" + random.Random(1).randbytes(50_000).hex())
    first = act(edit("one", "two"))
    collected = cli("gc", "--json")
    assert collected.json == {"freed_bytes": 0} and "undo.files, undo.keep_days, undo.bulky, undo.max" in collected.err
    assert cli("undo", "--dry-run").code == 0
    cli("trust")
    assert cli("gc", "--json").json["freed_bytes"] > 0
    assert cli("undo", "--yes", "--force").code == 1 and lines("a")[0] == "two" and cli("diff", first).code == 0
    act(write("b", "b"))
    assert "Cannot undo write_file" in cli("undo", "--yes").err


@pytest.mark.parametrize(("setting", "code", "said"), [("inf", 0, "for ever"), ("-1", 2, "keep_days")])
def test_the_retention_is_checked(cli, setting, code, said):
    Path("backstay.toml").write_text(f"[undo]\nkeep_days = {setting}")
    cli("trust")
    done = cli("gc")
    assert done.code == code and said in done.out + done.err
