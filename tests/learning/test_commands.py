"""`feedback`, `learn` and `skills`, as they are typed."""

from pathlib import Path

import pytest

from tests.cli.conftest import call, cli, ended, model, project, terminal  # noqa: F401
from tests.components import ROOT
from tests.learning.shop import LESSON, SKILL, Shop, pitfall

# ruff: noqa: F811
APP = ("--app", "desk.py:runtime")


@pytest.fixture
def shop(project):
    opening = "runtime = Shop('.', skill=None).open(unreviewed=())"
    Path("desk.py").write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\nfrom tests.learning.shop import Shop\n{opening}\n"
    )
    return Shop(project)


def test_from_feedback_to_a_rollback(cli, shop):
    run = cli("run", "Refund order 1", *APP, "--json").json["id"]
    assert cli("feedback", "--score", "Bad", "--correction", "Use cents.", *APP).out == f"Noted for {run}.\n"
    assert "Use cents." in cli("learn", "--dry-run", *APP).out
    learned = cli("learn", *APP)
    assert "refunds: waiting. The new one won 6" in learned.out and "1 proposal to review" in learned.err
    listed = cli("skills", "review", *APP)
    assert all(each in listed.out for each in (f"│ +- {LESSON}", "Use cents.", "Gate: accepted", "a person wrote"))
    assert f"+- {LESSON}" in cli("skills", "diff", listed.id("proposal"), *APP).out
    assert cli("skills", "review", "--accept", *APP).code == 2
    assert cli("skills", "review", listed.id("proposal"), "--accept", "--by", "ann", *APP).code == 0
    assert "1.1" in cli("skills", "list", *APP).out and LESSON in cli("skills", "show", "refunds", *APP).out
    assert cli("skills", "show", "refunds", "1.0", *APP).out == SKILL
    assert cli("skills", "diff", "refunds", *APP).out == cli("skills", "diff", "refunds", "@1", "1.1", *APP).out
    _, new, old = cli("skills", "log", "refunds", *APP).out.splitlines()
    assert all(each in new for each in ("2*", "correction", "accepted", "ann", run)) and "0/1" in old
    assert cli("skills", "rollback", "refunds", *APP).out == "refunds is at 1.0 again.\n"
    assert shop.path.read_text() == SKILL
    assert "no new evidence" in cli("learn", *APP).err


def test_review_in_a_terminal_takes_one_key_a_proposal(shop, terminal):
    with shop.open(cases=()) as rt:
        rt.run(shop.desk, "Refund order 1 \x1b[2J")
        rt.learning.propose()
        draft = {
            "name": "greeting",
            "description": "Greet.",
            "procedure": ["Wave."],
            "pitfalls": [],
            "verification": ["Ok."],
        }
        shop.answer = pitfall(edits=[], draft=draft)
        rt.learning.propose(request="Write down how to greet.")
    child = terminal("skills", "review", *APP)
    for shown, typed in ((LESSON, "e"), ("order 1 \\x1b[2J", "y"), ("Wave.", "n"), ("", "Too short.")):
        child.expect_exact(shown)
        child.expect(r"\[q\]uit: |\(optional\): ")
        child.sendline(typed)
    assert ended(child) == 0 and LESSON in shop.path.read_text()
    with shop.open() as rt:
        assert rt.learning.proposals(status="rejected")[0].reason.endswith("Too short.")


def test_the_built_in_agent_learns_once_the_settings_say_so(cli, model, project, monkeypatch):
    assert "no skills" in cli("skills", "list").err  # with no model and no store
    (path := project / ".agents/skills/refunds/SKILL.md").parent.mkdir(parents=True)
    path.write_text(SKILL)
    monkeypatch.setenv("BACKSTAY_MODEL", "openai-chat:test")
    model.script = [call("load_skill", name="refunds"), "Done."]
    assert cli("run", "Refund order 1").code == 0
    assert cli("feedback", "--correction", "Use cents.").code == 0
    assert "Learning is off" in cli("learn").err
    Path("backstay.toml").write_text("[learning]\nper_day = 3\n")
    assert cli("trust").code == 0
    model.script = [call("submit_answer", **pitfall())]
    learned = cli("learn", "--json")
    assert learned.code == 0, learned.err
    assert learned.json["proposals"][0]["verdict"] == "unproven"
    assert cli("skills", "review", "refunds", "--accept").code == 0 and LESSON in path.read_text()


def test_check_names_each_file_and_its_fault(cli, shop):
    assert cli("skills", "check", *APP).out == "1 skill read, 0 errors, 0 warnings.\n"
    for name, text in {"open": "---\nname: open\n", "Loud": "---\nname: Loud\ndescription: x\n---\n"}.items():
        Path("skills", name).mkdir()
        Path("skills", name, "SKILL.md").write_text(text)
    done = cli("skills", "check", "skills")
    assert done.code == 1 and "open/SKILL.md: error" in done.out and "Loud/SKILL.md: warning" in done.out


def test_misuse_is_refused(cli, shop):
    cli("run", "Hello", *APP)
    for words in (
        *("feedback", "feedback --score 7", "feedback --score nan", "feedback --score so-so"),
        *("learn refund --request x", "learn --from nobody", "learn --dry-run --request x"),
        *("skills show ../x", "skills diff refunds 9", "skills rollback refunds"),
        *("skills review proposal_0", "skills review refunds --accept --reject"),
    ):
        assert cli(*words.split(), *APP).code == 2, words
