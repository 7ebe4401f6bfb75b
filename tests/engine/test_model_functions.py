import asyncio

import pytest

from backstay import Agent, Budget, Caller, Compaction, DefinitionError, Model
from backstay.engine import model_functions
from backstay.evaluation import evaluate
from backstay.testing import ScriptedModel, call, override
from tests.engine.stage import scripted


def by_tenant(run):
    return ScriptedModel(lambda request: f"{run.agent} for {run.caller.tenant}")


def test_each_run_and_subagent_has_the_model_of_its_tenant(rt):
    async def for_boss(run):
        return [ScriptedModel([call("helper", task="Go"), lambda request: request.messages[-1].text])]

    boss = Agent("boss", model=for_boss, tools=[Agent("helper", model=by_tenant)])
    answers = [rt.run(boss, "Go", caller=Caller("ann", tenant=tenant)).output for tenant in ("acme", "bolt")]
    assert answers == ["helper for acme", "helper for bolt"]
    assert (
        evaluate(rt, Agent("alone", model=by_tenant), ["Go"], scorers=lambda run: 1).trials[0].output
        == "alone for None"
    )


def test_an_agent_that_is_handed_the_run_chooses_its_own_model(rt):
    triage = scripted(call("transfer_to_billing"), handoffs=[Agent("billing", model=by_tenant)])
    assert rt.run(triage, "Go", caller=Caller("ann", tenant="acme")).output == "billing for acme"


@pytest.mark.parametrize("has_own_summariser", [False, True])
def test_summaries_are_written_by_a_model_of_the_run(rt, has_own_summariser):
    main, cheap = (ScriptedModel(lambda request: "Word " * 300, summary="A summary") for _ in range(2))
    compaction = Compaction(keep=100, model=(lambda run: cheap) if has_own_summariser else None)
    agent = Agent("talker", model=lambda run: main, compaction=compaction)
    for _ in range(3):
        rt.run(agent, "Talk", thread="t")
    rt.compact("t")
    assert rt.run(agent, "Talk", thread="t").status == "completed"
    summarised = [any(request.errand for request in each.requests) for each in (main, cheap)]
    assert summarised == [not has_own_summariser, has_own_summariser]


def test_a_function_that_fails_ends_the_run_until_it_is_resumed(rt):
    models = {}
    run = rt.run(Agent("clerk", model=lambda run: models[run.context]), "Go", context="acme")
    assert (run.status, run.reason, "KeyError: 'acme'" in run.message) == ("failed", "model_function", True)
    models["acme"] = None
    assert "model= takes" in rt.resume(run).message
    models["acme"] = ScriptedModel(["Done"])
    assert rt.resume(run).output == "Done"


def test_a_function_that_hangs_is_given_up(rt, monkeypatch):
    monkeypatch.setattr(model_functions, "MAX_SECONDS", 0.01)

    async def stuck(run):
        await asyncio.Event().wait()

    assert "took more than" in rt.run(Agent("clerk", model=stuck), "Go").message


def test_it_is_not_asked_if_the_run_or_a_test_names_a_model(rt):
    agent = Agent("clerk", model=lambda run: 1 / 0)
    assert rt.run(agent, "Go", model=ScriptedModel(["Own"])).output == "Own"
    with override(model=ScriptedModel(["Stand-in"])):
        assert rt.run(agent, "Go").output == "Stand-in"


def test_a_limit_in_dollars_stops_a_chosen_model_that_has_no_price(rt):
    agent = Agent("clerk", model=lambda run: Model("openai:made-up", base_url="http://127.0.0.1:1"))
    run = rt.run(agent, "Go", budget=Budget(usd=1))
    assert (run.reason, run.usage.steps) == ("no_price", 0)


def test_a_function_must_take_the_run():
    with pytest.raises(DefinitionError, match="takes the run"):
        Agent("clerk", model=lambda: "openai:a")
