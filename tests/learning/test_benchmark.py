"""The learning benchmark's method, with a scripted model whose answers depend on its skill."""

import asyncio

import pytest

from backstay.testing import ScriptedModel
from benchmarks import learning
from benchmarks.learning_tasks import FAMILIES


def test_no_task_is_in_two_parts_and_each_right_answer_keeps_the_rules():
    for family in FAMILIES:
        assert len({prompt for prompt, _ in family.tasks}) == len(family.tasks) and len(family.held_out) >= 15
        assert all(rule.holds(right, right) for _, right in family.tasks for rule in family.rules)


@pytest.mark.long
def test_learning_never_sees_a_held_out_task_and_only_the_edits_gain():
    family = FAMILIES[0]

    def reply(request):
        if request.agent != "clerk":
            return {"rule": "Be careful."}
        name = request.messages[0].text.partition(": ")[2]
        name = name.lower().replace(" ", "-") if "hyphens" in request.instructions else name
        return f"{name}.md" if "end in .md" in request.instructions else name

    model = ScriptedModel(reply)
    rows = asyncio.run(learning.compare(learning.Reusing(model, {}), "stepwise", [family]))
    assert rows == [["files", "0/15 (0%)", "0/15 (0%)", "15/15 (100%)", "15/15 (100%)"]]
    shown = [each.messages[0].text for each in model.requests if each.agent != "clerk"]
    assert shown and not any(prompt in text for text in shown for prompt, _ in family.held_out + family.gate)
