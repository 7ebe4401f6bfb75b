"""Verdicts, budgets and crashes."""

import asyncio
import collections
import json
import os
import random
import re
import subprocess
import sys
import time

import pytest

from backstay import Agent, AsyncRuntime, Budget, Caller, Price, Runtime, SpendLimit, tool
from backstay.core.errors import ModelError, NotFound
from backstay.evals.comparison import judged
from backstay.evals.sequential import MAX_PAIRS, evidence
from backstay.evals.series import gate
from backstay.evals.variants import with_skills
from backstay.evaluation import Case, Pair, Trial, compare, evaluate
from backstay.journal import clock
from backstay.skills import Skills
from backstay.testing import ScriptedModel, call
from tests.components import shared
from tests.postgres import postgres_server, postgres_store

__all__ = ["postgres_server", "postgres_store"]

CASES = [Case(f"Task {n}", "right", id=str(n)) for n in range(30)]


def saying(text, **model):
    return Agent("a", model=ScriptedModel([text], **model))


async def gated(store, old, new, cases=CASES, **options):
    async with AsyncRuntime(store) as rt:
        return await gate(await rt._opener.engine(), "p1", old, new, cases, **options)


def test_the_evidence_is_the_product_of_the_bets():
    assert evidence(7, 1) == pytest.approx(1.5**7 * 0.5)
    assert evidence(5, 0) < 10 < evidence(6, 0) < evidence(10**6, 0)


def accepted_share(gain, tests=1000):
    """Each pair is two different real runs of one task. A true gain turns that share of all new runs into passes."""
    tasks = collections.defaultdict(list)
    for line in shared("trajectories/airline.jsonl").read_text("utf-8").splitlines():
        tasks[(run := json.loads(line))["task_id"]].append(run["reward"])
    rewards = [reward for each in tasks.values() for reward in each]
    rescued, chance, accepted = gain / (1 - sum(rewards) / len(rewards)), random.Random(7), 0
    for _ in range(tests):
        order, result = chance.sample(sorted(tasks), len(tasks)) * 2, judged("", ())
        for task in order[:MAX_PAIRS]:
            old, new = chance.sample(tasks[task], 2)
            new = max(new, chance.random() < rescued)
            if old != new:  # a tie changes nothing, and leaving it out saves time
                result = judged("", [*result.pairs, Pair(task, 1, Trial(task, score=old), Trial(task, score=new))])
            if result.verdict != "unproven":
                break
        accepted += result.verdict == "accepted"
    return accepted / tests


def test_on_real_outcomes_few_edits_that_change_nothing_are_accepted():
    assert accepted_share(0) <= 0.10


def test_on_real_outcomes_most_gains_of_twenty_points_are_accepted():
    assert accepted_share(0.2) >= 0.70


@pytest.mark.long
@pytest.mark.parametrize(
    ("old", "new", "verdict", "pairs"),
    [("wrong", "right", "accepted", 6), ("right", "wrong", "rejected", 6), ("right", "right", "unproven", 60)],
)
async def test_the_gate_stops_as_soon_as_it_knows(store, old, new, verdict, pairs):
    result = await gated(store, saying(old), saying(new))
    assert (result.verdict, len(result.pairs), result.regression) == (verdict, pairs, verdict == "rejected")


async def test_repeats_of_a_few_cases_prove_nothing(store):
    result = await gated(store, saying("wrong"), saying("right"), CASES[:3])
    assert (result.verdict, result.wins) == ("unproven", 9) and "different cases" in result.reason


async def test_with_nothing_to_score_by_the_gate_costs_nothing(store):
    result = await gated(store, saying("a"), saying("b"), [Case("Go")])
    assert (result.verdict, result.pairs) == ("unproven", ()) and "no scorer" in result.reason


async def test_a_deleted_run_is_an_inconclusive_pair(store):
    result = await gated(store, saying("wrong"), saying("right"), [Case(run="gone", expected=1), *CASES])
    assert (result.verdict, result.inconclusive) == ("accepted", 1)


async def test_the_gate_judges_a_skill_by_what_its_text_makes_the_model_do(store, tmp_path):
    for name in ("wrong", "right"):
        (tmp_path / name / "tip").mkdir(parents=True)
        (tmp_path / name / "tip/SKILL.md").write_text(f"---\nname: tip\ndescription: A tip.\n---\nSay {name}")
    script = [call("load_skill", name="tip"), lambda request: request.messages[-1].parts[0].text.split()[-1]]
    old = Agent("a", model=ScriptedModel(script), tools=[Skills(tmp_path / "wrong")])
    assert (await gated(store, old, with_skills(old, lambda _: Skills(tmp_path / "right")))).verdict == "accepted"


def test_a_variant_changes_the_skills_of_its_subagents_and_leaves_the_original(tmp_path):
    before, after = Skills(tmp_path / "before"), Skills(tmp_path / "after")
    helper = Agent("helper", model=ScriptedModel([]), tools=[before], description="Helps.")
    old = Agent("a", model=ScriptedModel([]), tools=[helper])
    new = with_skills(old, lambda _: after)
    assert [toolset for each in new.with_subagents() for toolset in each.toolsets] == [after]
    assert [toolset for each in old.with_subagents() for toolset in each.toolsets] == [before]


@pytest.mark.parametrize("compacted", [False, True])
def test_a_skill_that_was_loaded_in_an_earlier_turn_is_each_sides_own(store, tmp_path, compacted):
    def model(request):
        said = " ".join(each.text for each in request.messages)
        if not request.tools:
            return "They talked."
        return " ".join(re.findall(r"Say (\w+)", said)) or call("load_skill", name="tip")

    def having(word):
        (tmp_path / word).mkdir()
        (tmp_path / word / "SKILL.md").write_text(f"---\nname: tip\ndescription: A tip.\n---\nSay {word}")
        return Agent("a", model=ScriptedModel(model), tools=[Skills(tmp_path / word)])

    old, new = having("wrong"), having("right")
    with Runtime(store) as rt:
        thread = rt.run(old, "Hello " * 500).thread
        if compacted:
            rt.compact(thread)
            rt.run(old, "More", thread=thread)
        (pair,) = compare(rt, old, new, [Case(run=rt.run(old, "Go", thread=thread).id, expected="right")]).pairs
        assert (pair.old.output, pair.new.output) == ("wrong", "right")
        assert ("They talked." in new.model.requests[-1].messages[0].text) == compacted
        rt.delete(thread)
        with pytest.raises(NotFound):
            rt.get(pair.new.run)


async def test_a_change_is_not_accepted_on_the_few_cases_where_it_stays_in_sight(store):
    def model(request):
        return "right" if int(request.messages[0].text[5:]) % 2 else call("wire")

    wire = tool(lambda: 1, name="wire", description="Wire money.")
    old = Agent("a", model=ScriptedModel(lambda request: "x" if model(request) == "right" else "right"))
    result = await gated(store, old, Agent("a", model=ScriptedModel(model), tools=[wire]), CASES[:12])
    assert (result.verdict, result.losses, result.inconclusive) == ("unproven", 0, 18)


def test_a_drop_is_a_regression_only_if_it_repeats(store):
    with Runtime(store) as rt:
        lapses = iter(["x"])
        once = saying(lambda request: next(lapses, "right") if "Task 0" in request.messages[0].text else "right")
        always = saying(lambda request: "x" if "Task 0" in request.messages[0].text else "right")
        chance, real = (compare(rt, saying("right"), new, CASES[:4]) for new in (once, always))
    assert (chance.regression, chance.losses, len(chance.pairs)) == (False, 1, 9)
    assert (real.regression, real.losses, real.old, real.new) == (True, 6, 1, 0.75)


def test_trials_are_deleted_after_a_week_and_their_spend_is_not(store, monkeypatch):
    with Runtime(store) as rt:
        run = rt.run(saying("right"), "Go")
        for id in ("old", "fresh"):
            evaluate(rt, saying("right"), [Case(run=run.id, expected="right")], id=id)
        assert len(rt.runs(group="old")) == 1
        monkeypatch.setattr(clock, "now", lambda: time.time() + 8 * 86400)
        evaluate(rt, saying("right"), CASES[:1], id="next")
        assert (rt.runs(group="old"), rt.usage(group="old").steps, len(rt.runs(group="next"))) == ([], 1, 1)
        assert rt.get(run.id).output == "right"


def test_many_small_wins_do_not_outweigh_a_large_loss():
    scores = [(0.5, 0.51)] * 12 + [(1, 0)]
    pairs = [Pair(str(n), 1, Trial("", score=old), Trial("", score=new)) for n, (old, new) in enumerate(scores)]
    assert judged("", pairs).verdict == "unproven"


def test_a_comparison_is_judged_on_all_its_pairs_and_not_on_the_first(store):
    new = Agent("a", model=ScriptedModel(lambda request: "right" if int(request.messages[0].text[5:]) < 6 else "x"))
    old = Agent("a", model=ScriptedModel(lambda request: "x" if int(request.messages[0].text[5:]) < 6 else "right"))
    with Runtime(store) as rt:
        result = compare(rt, old, new, CASES)
    assert (result.verdict, result.wins, result.losses, result.old, result.new) == ("rejected", 6, 24, 0.8, 0.2)


def test_a_providers_error_or_a_broken_scorer_is_inconclusive_and_is_tried_again(store):
    with Runtime(store) as rt:
        down = evaluate(rt, saying(ModelError("Overloaded", refused=True)), CASES[:1], id="e")
        assert down.score is None and "Overloaded" in down.trials[0].note
        assert evaluate(rt, saying("right"), CASES[:1], id="e").score == 1
        for scorer, said in ((lambda run: 7, "from 0 to 1"), (lambda run: 1 / 0, "ZeroDivision")):
            assert said in evaluate(rt, saying("right"), CASES[:1], scorers=scorer).trials[0].note


def test_an_inconclusive_trial_is_paid_for_again_only_with_a_new_simulator(store):
    agent = Agent(
        "a", model=ScriptedModel([call("pay"), "right"]), tools=[tool(lambda: 1, name="pay", description="Pay.")]
    )
    with Runtime(store) as rt:
        assert [evaluate(rt, agent, CASES[:1], id="e").score for _ in range(2)] == [None, None]
        assert len(agent.model.requests) == 1
        assert evaluate(rt, agent, CASES[:1], id="e", simulators={"pay": lambda: ""}).score == 1


def test_several_scorers_are_averaged_and_may_be_async(store):
    async def brief(run, calls, files):
        return 0.5 if (calls, files, run.agent) == ([], None, "a") else 0

    with Runtime(store) as rt:
        (trial,) = evaluate(rt, saying("right"), CASES[:1], scorers=[brief, lambda run: True, lambda run: None]).trials
    assert (trial.score, trial.scores) == (0.75, {"brief": 0.5, "<lambda>": 1})


@pytest.mark.parametrize("tenants", [1, 3])
def test_the_budget_bounds_the_whole_evaluation_and_a_larger_one_goes_on(store, tenants):
    agent = saying("right", price=Price(input=1000, output=1000), max_output_tokens=10)
    cases = [Case("Go", "right", caller=Caller("ann", tenant=f"t{n % tenants}")) for n in range(30)]
    with Runtime(store) as rt:
        first = evaluate(rt, agent, cases, budget=Budget(usd=0.15), id="e")
        assert first.stopped and 0 < first.usd <= 0.15 and 0 < first.inconclusive < 30
        second = evaluate(rt, agent, cases, budget=Budget(usd=10), id="e")
        assert (second.stopped, second.inconclusive, second.usd) == ("", 0, pytest.approx(rt.usage().usd))
    assert len(agent.model.requests) == 30


async def test_a_spend_limit_leaves_the_gate_unproven(store):
    async with AsyncRuntime(store, limits=[SpendLimit(tokens=1, per="agent")]) as rt:
        result = await gate(await rt._opener.engine(), "p1", saying("wrong"), saying("right"), CASES)
    assert (result.verdict, result.tokens) == ("unproven", 0) and "spend limit" in result.reason


def test_forks_budgets_and_lists_work_on_postgresql(postgres_store):
    with Runtime(postgres_store) as rt:
        run = rt.run(saying("wrong"), "Go")
        cases, budget = [Case(run=run.id, expected="right")], Budget(usd=1)
        first, again = (compare(rt, saying("wrong"), saying("right"), cases, id="e", budget=budget) for _ in range(2))
        assert (first, first.wins, rt.usage().steps, len(rt.runs())) == (again, 1, 3, 1)


async def test_cancelling_an_evaluation_ends_its_runs(store):
    asked = asyncio.Event()

    async def never(request):
        asked.set()
        await asyncio.Event().wait()

    async with AsyncRuntime(store) as rt:
        task = asyncio.create_task(evaluate(rt, saying(never), CASES, id="e"))
        await asked.wait()
        task.cancel()
        await asyncio.wait([task])
        assert {run.status for run in await rt.runs(group="e")} == {"cancelled"}
        assert (await evaluate(rt, saying("right"), CASES[:4], id="e")).score == 1


PROGRAM = """
import os, sys
from backstay import Agent, Runtime, tool
from backstay.evaluation import Case, compare
from backstay.testing import ScriptedModel, call

def first(request):
    print(request.messages[0].text, flush=True)
    return call("pay")

def simulate():
    simulated.append(1)
    if len(simulated) == 5 and sys.argv[2] == "die":
        os.kill(os.getpid(), 9)

simulated, pay = [], tool(lambda: print("paid"), name="pay", description="Pay.")
old, new = (Agent("a", model=ScriptedModel([first, text]), tools=[pay]) for text in ("wrong", "right"))
with Runtime(sys.argv[1], agents=[old]) as rt:
    cases = [Case(str(n), "right") for n in range(6)]
    print(compare(rt, old, new, cases, id="e", concurrency=1, simulators={"pay": simulate}).verdict)
"""


@pytest.mark.long
def test_after_a_kill_a_trial_is_ended_not_adopted_and_no_pair_is_paid_for_twice(
    store, tmp_path, monkeypatch, caplog, capsys
):
    (temporary := tmp_path / "temporary").mkdir()
    env = {**os.environ, "TMPDIR": str(temporary)}
    killed = subprocess.run([sys.executable, "-c", PROGRAM, store, "die"], capture_output=True, text=True, env=env)
    assert killed.stdout.split() == ["0", "0", "1", "1", "2"]
    agent = saying("Hi")
    with Runtime(store, agents=[agent]) as rt:
        rt.run(agent, "Go")
        assert (rt.runs(group="e")[0].status, rt.status().missing_agents) == ("running", {})
        assert len(agent.model.requests) == 1 and not caplog.records and list(temporary.iterdir())
        monkeypatch.setattr("tempfile.tempdir", str(temporary))
        evaluate(rt, agent, CASES[:1])
        assert rt.runs(group="e")[0].status == "cancelled" and not list(temporary.iterdir())
    monkeypatch.setattr(sys, "argv", ["", store, "live"])
    exec(PROGRAM, {})
    assert capsys.readouterr().out.split() == ["2", "2", "3", "3", "4", "4", "5", "5", "accepted"]
