import pytest

from backstay import Agent, InvalidInput, Runtime
from backstay.evaluation import Case, evaluate, read_cases
from backstay.sandbox import Sandbox, local, read_tools
from backstay.skills import Skills
from backstay.testing import ScriptedModel, call

CASES = [Case("Which one?", "right")]


def repeating(instructions="", tools=()):
    model = ScriptedModel(lambda request: "right" if "right" in request.instructions else "no")
    return Agent("a", model=model, instructions=instructions, tools=tools)


def test_an_id_does_not_give_a_changed_agent_the_old_scores(store):
    with Runtime(store) as rt:
        assert evaluate(rt, repeating("Say wrong."), CASES, id="e").score == 0
        changed, same = repeating("Say right."), repeating("Say right.")
        assert evaluate(rt, changed, CASES, id="e").score == 1
        assert evaluate(rt, same, CASES, id="e").score == 1
        assert not same.model.requests


def test_an_id_tells_output_types_apart(store):
    def answering(kind, value):
        return Agent("a", model=ScriptedModel([{"value": value}]), output=kind)

    with Runtime(store) as rt:
        agents = (answering(bool, False), answering(int, 7))
        assert [evaluate(rt, each, [Case("How many?", 7)], id="e").score for each in agents] == [0, 1]


def test_an_id_does_not_hide_an_edit_of_a_skill(store, tmp_path):
    (tmp_path / "skills/answers").mkdir(parents=True)
    agent, scores = repeating(tools=[Skills(tmp_path / "skills")]), []
    with Runtime(store) as rt:
        for word in ("wrong", "right"):
            (tmp_path / "skills/answers/SKILL.md").write_text(f"---\nname: answers\ndescription: d\n---\nSay {word}.\n")
            scores.append(evaluate(rt, agent, CASES, id="e", skill="answers").score)
    assert scores == [0, 1]


def test_the_agent_cannot_read_the_expected_answers(store, tmp_path):
    root = tmp_path / "project"
    (root / "evals").mkdir(parents=True)
    (root / "evals/cases.yaml").write_text("- {prompt: Which city, expected: Oslo}\n")
    (root / "cases.yaml").write_text("Which is another file\n")
    model = ScriptedModel([call("grep", pattern="Which"), lambda request: request.messages[-1].text])
    with Runtime(store, resources={Sandbox: lambda run: local(root)}) as rt:
        (trial,) = evaluate(rt, Agent("a", model=model, tools=read_tools), root / "evals/cases.yaml").trials
    assert (trial.output, trial.score) == ("cases.yaml:1:Which is another file", 0)
    assert (root / "evals/cases.yaml").exists()


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", 'prompt,expected\n"One,1\nTwo,2\n', "quote before 'One,1.* never closed"),
        ("a.csv", "prompt,expected,Expected\nOne,1,2\n", "two columns named expected"),
        ("a.yaml", "- prompt: One\n  expected: 1\n  prompt: Two\n", "line 1 has prompt twice"),
    ],
)
def test_a_slip_that_would_lose_cases_is_an_error(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInput, match=cause):
        read_cases(tmp_path / name)
