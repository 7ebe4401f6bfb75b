"""A skill that matches the prompt is loaded without the model's help."""

import pytest

from backstay import Agent, DefinitionError, Runtime, tool
from backstay.learning import Learning
from backstay.skills import Skills
from backstay.skills.format import parse, render
from backstay.skills.matching import best_match
from backstay.testing import ScriptedModel, call

DESCRIPTIONS = {
    "refunds": "Use when a customer wants money back for an order.",
    "shipping": "Tell a customer where the parcel of an order is.",
    "urlaub": "Einen Antrag auf Urlaub prüfen.",
    "keihi": "経費を精算する。",
}


def write(folder, name, more=""):
    (folder / name).mkdir(parents=True)
    text = f"---\nname: {name}\ndescription: {DESCRIPTIONS[name]}\n{more}\n---\nSteps of {name}.\n"
    (folder / name / "SKILL.md").write_text(text, encoding="utf-8")


@pytest.mark.parametrize(
    ("prompt", "name"),
    [
        ("Refund order 7", "refunds"),
        ("Where is my parcel?", "shipping"),
        ("Ich möchte Urlaub", "urlaub"),
        ("経費の精算", "keihi"),
        ("Order 7", None),
        ("Where is it?", None),
        ("Write a long poem on spring, rivers, birds, light and money", None),
        ("", None),
    ],
)
def test_only_a_clear_match_counts(prompt, name):
    found = best_match(prompt, [parse(render(key, text, "Steps."), key) for key, text in DESCRIPTIONS.items()])
    assert (found and found.name) == name


@pytest.mark.parametrize(
    ("preload", "learning", "is_loaded"),
    [(None, None, False), (None, Learning(), True), (True, None, True), (False, Learning(), False)],
)
def test_it_is_on_with_learning_unless_it_is_set(store, tmp_path, preload, learning, is_loaded):
    write(tmp_path / "skills", "refunds")
    model = ScriptedModel(["Done."])
    with Runtime(store, learning=learning) as rt:
        run = rt.run(Agent("a", model=model, tools=[Skills(tmp_path / "skills", preload=preload)]), "Refund order 7")
        assert ("refunds" in rt.feedback(run, score=1).skills) == is_loaded
    assert ("Steps of refunds." in model.requests[0].instructions) == is_loaded
    assert bool(model.requests[0].tools) != is_loaded


def test_the_skill_stays_for_later_turns_until_another_matches(store, tmp_path):
    for name in ("refunds", "shipping"):
        write(tmp_path / "skills", name)
    model = ScriptedModel(lambda request: "Done.")
    agent = Agent("a", model=model, tools=[Skills(tmp_path / "skills", preload=True)])
    with Runtime(store) as rt:
        for prompt in ("Hello", "Refund order 7", "In cents, please", "Where is my parcel?"):
            rt.run(agent, prompt, thread="t")
    loaded = [[name for name in DESCRIPTIONS if f"Steps of {name}" in each.instructions] for each in model.requests]
    assert loaded == [[], ["refunds"], ["refunds"], ["shipping"]]
    assert all("load_skill" in [spec.name for spec in each.tools] for each in model.requests)


@pytest.mark.parametrize("field", ["allowed-tools: Read", "disable-model-invocation: true"])
def test_a_guess_never_takes_tools_away_or_starts_a_manual_skill(store, tmp_path, field):
    write(tmp_path / "skills", "refunds", field)
    model = ScriptedModel(["Done."])
    with Runtime(store) as rt:
        rt.run(Agent("a", model=model, tools=[Skills(tmp_path / "skills", preload=True)]), "Refund order 7")
    assert "Steps of" not in model.requests[0].instructions


@pytest.mark.parametrize("has_files", [False, True])
def test_the_offered_tools_are_the_same_after_a_restart(store, tmp_path, has_files):
    write(tmp_path / "skills", "refunds")
    if has_files:
        (tmp_path / "skills/refunds/rates.md").write_text("None.")
    pay = tool(lambda: "paid", name="pay", description="Pay.", approval=True)
    model = ScriptedModel([call(pay), "Done."])
    agent = Agent("a", model=model, tools=[pay, Skills(tmp_path / "skills", preload=True)])
    with Runtime(store) as rt:
        run = rt.run(agent, "Refund order 7")
    with Runtime(store, agents=[agent]) as rt:
        rt.approve(run.approvals[0], by="ops")
        assert rt.wait(run).output == "Done."
    before, after = model.requests
    assert (before.tools, before.instructions) == (after.tools, after.instructions)
    assert ("read_skill_file" in [each.name for each in after.tools]) == has_files


def test_a_bad_setting_is_refused():
    with pytest.raises(DefinitionError, match="True, False or None"):
        Skills("skills", preload="yes")
