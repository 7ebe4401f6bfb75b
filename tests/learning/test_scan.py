"""The search for a better run, on real runs of real models."""

import json

import pytest

from backstay import Agent, Runtime
from backstay.learning import Learning
from backstay.learning.similarity import TaskIndex
from backstay.skills import Skills
from backstay.testing import ScriptedModel, call
from tests.components import shared


@pytest.mark.long
@pytest.mark.parametrize("domain", ["airline", "retail"])
def test_the_scan_finds_a_run_of_the_same_task(shop, domain):
    records = [json.loads(line) for line in shared(f"trajectories/{domain}.jsonl").read_text("utf-8").splitlines()]

    def model(request):
        names = {each["function"]["name"] for message in record["messages"] for each in message.get("tool_calls") or ()}
        return [call(name) for name in sorted(names)] if names and len(request.messages) == 1 else "Done."

    agent, by_run = Agent("desk", model=ScriptedModel(model), tools=[Skills(shop.folder / "skills")]), {}
    with Runtime(shop.folder / "agents.db", learning=Learning(every=None)) as rt:
        for record in records:
            request = next(each["content"] for each in record["messages"] if each["role"] == "user")
            run = rt.run(agent, request, skill="refunds")
            rt.feedback(run, score=record["reward"])
            by_run[run.id] = record
        pairs = [[by_run[id] for id in each.runs] for each in rt.learning.scan().evidence if each.trigger == "better"]
    solved = {each["task_id"] for each in records if each["reward"]}
    findable = [each for each in records if not each["reward"] and each["task_id"] in solved]
    found = sum(worse["task_id"] == better["task_id"] for worse, better in pairs)
    print(
        f"{domain}: the same task for {found} of {len(findable)} failed runs that have one; {len(pairs)} pairs in all"
    )
    assert found >= 0.75 * len(findable) > 0
    assert all(better["reward"] > worse["reward"] for worse, better in pairs)


def test_tools_alone_match_nothing_but_they_break_a_tie():
    tasks = TaskIndex(
        [("cancel my flight", "ab"), ("cancel my flight", "xy"), ("cancel my flight", "ab"), ("add bags", "ab")]
    )
    assert tasks.similar_to(0) == [2, 1]
    assert tasks.similar_to(3) == []
