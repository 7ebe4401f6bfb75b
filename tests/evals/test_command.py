"""`backstay eval`."""

from pathlib import Path

import pytest

from tests.cli import conftest
from tests.cli.conftest import call, ended

cli, model, project, terminal, wall = (
    getattr(conftest, each) for each in ("cli", "model", "project", "terminal", "wall")
)

APP = """
from backstay import Agent, tool
from backstay.testing import ScriptedModel, call

@tool
def pay() -> str:
    "Pay."
    with open("paid", "a") as file:
        file.write("x")
    return "receipt"

def answer(request):
    return "Bonjour" if "French" in request.instructions else "Hello"

agent = Agent("greeter", model=ScriptedModel([answer]))
payer = Agent("payer", model=ScriptedModel([call("pay"), lambda r: r.messages[-1].parts[0].text]), tools=[pay])
simulators = {"pay": lambda: "Hello"}

def half(run):
    return 0.5
"""


@pytest.fixture(autouse=True)
def _files(project):
    Path("app.py").write_text(APP)
    Path("cases.csv").write_text("prompt,expected\nGreet,hello\nGreet again,hello\n")
    Path("french.md").write_text("Speak French.", "utf-16")


def test_it_scores_a_file_and_fails_below_the_least_score(cli):
    words = ("eval", "cases.csv", "--app", "app:agent")
    done = cli(*words, "--repeats", 2)
    assert done.code == 0 and "Score 1.00 over 4 trials" in done.out and "Cost: $0.0000" in done.out
    assert "[4/4]" in done.err
    mixed = cli(*words, "--scorer", "app:half", "--scorer", "exact", "--json")
    assert (mixed.code, mixed.json["score"], mixed.json["passed"]) == (1, 0.75, False)
    assert cli(*words, "--scorer", "app:half", "--min-score", 0.5).code == 0
    assert cli(*words, "--max-tokens", 1).code == 4


def test_a_worse_prompt_or_skill_is_a_regression(cli, caplog):
    words = ("eval", "cases.csv", "--app", "app:agent")
    worse = cli(*words, "--vs-instructions", "french.md", "--json")
    assert (worse.code, worse.json["losses"], worse.json["verdict"]) == (1, 6, "rejected")
    Path("skills/french").mkdir(parents=True)
    Path("skills/french/SKILL.md").write_text("---\nname: french\ndescription: Speak French.\n---\nDo.")
    rejected = cli(*words, "--vs-skills", "skills")
    assert rejected.code == 1 and "Old 1.00, new 0.00: rejected" in rejected.out
    Path("drafts").mkdir()
    Path("drafts/SKILL.md").write_text("---\nname: french\ndescription: Be plain.\n---\nDo.")
    over = cli(*words, "--skills", "skills", "--vs-skills", "drafts")
    assert "Old 0.00, new 1.00" in over.out and not caplog.records


@pytest.mark.parametrize(("flags", "code"), [((), 0), (("--tolerance", 0), 1)])
def test_a_drop_by_chance_fails_only_past_a_tolerance(cli, flags, code):
    Path("lapse.py").write_text(
        "lapses = [0]\nscore = lambda run: lapses.pop() if lapses and run.output != 'Hello' else 1"
    )
    done = cli(
        "eval", "cases.csv", "--app", "app:agent", "--vs-instructions", "french.md", "--scorer", "lapse:score", *flags
    )
    assert done.code == code and "lost 1 of 7 pairs" in done.out


def test_past_runs_are_done_again_without_their_effects(cli):
    cli("run", "Pay", "--app", "app:payer")
    again = cli("eval", "--recent", 5, "--app", "app:payer", "--json")
    assert (again.code, [each["output"] for each in again.json["trials"]]) == (0, ["receipt"])
    assert "receipt" in cli("show", again.json["trials"][0]["run"]).out
    unknown = cli("eval", "cases.csv", "--app", "app:payer")
    assert unknown.code == 1 and "No trial was conclusive" in unknown.err
    assert cli("eval", "cases.csv", "--app", "app:payer", "--simulators", "app:simulators").code == 0
    assert Path("paid").read_text() == "x"


def test_two_models_are_compared_on_the_built_in_agent(cli, model, wall):
    model.script = [call("execute", command="touch made && ls"), "Hello."]
    done = cli("eval", "cases.csv", *model.options, "--vs-model", "openai-chat:other", "--json")
    assert (done.code, done.json["ties"], done.json["usd"]) == (0, 2, pytest.approx(8 * 120e-6))
    assert {each["model"] for each in model.requests} == {"test", "other"}
    assert "app.py" in model.said("tool")[0] and not Path("made").exists()


def test_a_command_that_asks_for_the_network_does_not_run(cli, model, wall):
    model.script = [call("execute", command="true", network=True), "Hello."]
    assert cli("eval", "cases.csv", *model.options, "--json").json["inconclusive"] == 2


def test_a_terminal_gets_a_progress_bar(terminal):
    child = terminal("eval", "cases.csv", "--app", "app:agent")
    child.expect("━")
    child.expect("2/2")
    assert ended(child) == 0


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "Give a file"),
        (("gone.csv",), "gone.csv"),
        (("cases.csv", "--scorer", "fuzzy"), "--scorer takes"),
        (("cases.csv", "--min-score", 80), "from 0 to 1"),
        (("cases.csv", "--vs-skills", "."), "has no skill"),
        (("cases.csv", "--vs-instructions", "Be brief"), "Name a file"),
    ],
)
def test_misuse_says_what_to_do(cli, words, said):
    done = cli("eval", "--app", "app:agent", *words)
    assert done.code == 2 and said in done.err
