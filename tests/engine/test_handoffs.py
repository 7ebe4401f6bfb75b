from dataclasses import dataclass

import pytest

from backstay import (
    Agent,
    Budget,
    ClientTool,
    ClientTools,
    Deferred,
    DefinitionError,
    Flow,
    Hook,
    InvalidInput,
    Model,
    Replace,
    Rule,
    Rules,
    ToolContext,
    events,
    tool,
    workflow,
)
from backstay.evaluation import Case, evaluate
from backstay.memory import Memory, Scope
from backstay.testing import ScriptedModel, Turn, call, crash_test, override
from tests.engine.stage import outcomes, results

TO_BILLING, TO_TRIAGE = call("transfer_to_billing"), call("transfer_to_triage")


def member(name, *script, **settings):
    return Agent(name, model=ScriptedModel.for_agents({name: script}), **{"instructions": f"Be {name}.", **settings})


def look(order: str):
    """Look an order up."""
    return "found"


def refunds(made, **settings):
    @tool(**settings)
    def refund(order: str):
        """Refund an order."""
        made.append(order)
        return "refunded"

    refund.undo(lambda order: made.remove(order))
    return refund


def test_the_other_agent_goes_on_in_the_same_run_with_the_conversation(rt):
    billing = member("billing", "Refunded", tools=[look], handoffs=["triage"], description="Handles money.")
    triage = member("triage", TO_BILLING, handoffs=[billing], description="Sorts requests.")
    run = rt.run(triage, "My money!")
    assert (run.output, run.agent, run.last_agent, run.usage.steps) == ("Refunded", "triage", "billing", 2)
    (first,), (second,) = triage.model.requests, billing.model.requests
    assert (second.instructions, second.messages[0].text) == ("Be billing.", "My money!")
    assert [each.name for each in second.tools] == ["look", "transfer_to_triage"]
    assert "Handles money." in first.tools[0].description and "Sorts requests." in second.tools[1].description
    assert [rt.prompt(run, step).instructions for step in (1, 2)] == ["Be triage.", "Be billing."]
    handed = [each for each in rt.events(run) if isinstance(each, events.HandedOff)]
    assert [(each.by, each.agent) for each in handed] == [("triage", "billing")]
    assert [each.kind for each in rt.timeline(run)] == ["message", "model", "call", "handoff", "model", "end"]


def test_the_agent_keeps_the_thread_until_a_restart_or_a_handoff_back(runtime):
    billing = member("billing", "One", "Two", "Four", TO_TRIAGE, handoffs=["triage"])
    triage = member("triage", TO_BILLING, "Three", TO_BILLING, "Five", "Six", handoffs=[billing])
    seen = []
    for restart in (False, False, True, False, False, False):
        rt = runtime(drive="own")
        run = rt.run(triage, "Hello", thread="t", restart=restart)
        seen.append((run.output, run.last_agent))
        assert rt.thread("t").agent == run.last_agent
        rt.close()
    assert seen == [
        ("One", "billing"),
        ("Two", "billing"),
        ("Three", "triage"),
        ("Four", "billing"),
        ("Five", "triage"),
        ("Six", "triage"),
    ]


def test_a_run_of_another_entry_agent_takes_the_thread(rt):
    triage = member("triage", TO_BILLING, "Back", handoffs=[member("billing", "One")])
    rt.run(triage, "Hello", thread="t")
    assert (rt.run(member("other", "Mine"), "Hello", thread="t").output, rt.thread("t").agent) == ("Mine", "other")
    assert rt.run(triage, "Hello", thread="t").output == "Back"


def test_a_queued_run_goes_to_whoever_has_the_thread_when_its_turn_comes(rt):
    triage = member("triage", TO_BILLING, handoffs=[member("billing", "One", "Two")], approval="always")
    first = rt.run(triage, "Hello", thread="t")
    second = rt.start(triage, "And?", thread="t")
    rt.approve(first.approvals[0].id, by="ops")
    assert (rt.wait(second).output, rt.get(second).last_agent) == ("Two", "billing")


def test_a_handoff_comes_last_in_its_turn_and_only_the_first_counts(rt):
    made = []
    turn = [TO_BILLING, call("transfer_to_shipping"), call("look", order="1"), call("refund", order="1")]
    targets = [member("billing", "Done"), member("shipping")]
    run = rt.run(member("triage", turn, tools=[tool(effect="read")(look), refunds(made)], handoffs=targets), "Go")
    assert (run.output, made, outcomes(rt, run)) == ("Done", ["1"], ["ok", "not_started", "ok", "ok"])


def test_an_answer_beside_a_handoff_is_not_the_runs(rt):
    billing = member("billing", {"amount": 2}, output=dict[str, int])
    probe = member("probe", {"amount": 1}, output=dict[str, int])
    answer = rt.messages(rt.run(probe, "Go").thread)[1].calls[0]
    triage = member("triage", [answer, TO_BILLING], output=dict[str, int], handoffs=[billing])
    assert rt.run(triage, "Go").output == {"amount": 2}


def test_an_unknown_or_denied_handoff_is_told_to_the_model(runtime):
    rt = runtime(policy=Rules(Rule("deny", tool="transfer_to_billing")))
    targets = [member("billing"), member("shipping")]
    run = rt.run(member("triage", call("transfer_to_shiping"), TO_BILLING, "Sorry", handoffs=targets), "Go")
    assert (run.output, run.last_agent, outcomes(rt, run)) == ("Sorry", "triage", ["not_started", "denied"])
    assert "Did you mean 'transfer_to_shipping'" in results(rt, run)[0].text


def test_one_budget_covers_agents_that_pass_the_run_back_and_forth(rt):
    billing = member("billing", *[TO_TRIAGE] * 9, handoffs=["triage"], budget=Budget(steps=100))
    run = rt.run(member("triage", *[TO_BILLING] * 9, handoffs=[billing], budget=Budget(steps=5)), "Go")
    assert (run.status, run.reason, run.usage.steps) == ("stopped", "steps", 5)


def test_the_mode_and_the_policy_follow_the_agent_but_the_runs_own_mode_stays(runtime):
    made = []
    billing = member("billing", call("refund", order="1"), "Done", tools=[refunds(made)])
    triage = member("triage", TO_BILLING, handoffs=[billing], approval="read-only")
    rt = runtime(policy=Rules(Rule("deny", agent="triage", tool="refund")), drive="own")
    assert (rt.run(triage, "Go").output, made) == ("Done", ["1"])
    assert outcomes(rt, rt.run(triage, "Go", approval="read-only")) == ["ok", "denied"]
    rt = runtime(policy=Rules(Rule("deny", agent="billing", tool="refund")), drive="own")
    assert (outcomes(rt, rt.run(triage, "Go")), made) == (["ok", "denied"], ["1"])


def test_approvals_grants_and_undo_belong_to_the_agent_that_made_the_call(runtime):
    made, wrong = [], []
    script = call("refund", order="1"), call("refund", order="2"), TO_TRIAGE
    billing = member("billing", *script, tools=[refunds(made, approval=True)], handoffs=["triage"])
    triage = member(
        "triage",
        TO_BILLING,
        call("refund", order="3"),
        "Done",
        tools=[refunds(wrong, approval=True)],
        handoffs=[billing],
    )
    rt = runtime(triage)
    run = rt.run(triage, "Go")
    rt.close()
    rt = runtime(triage)
    rt.approve(run.approvals[0].id, by="ops", grant=True)
    (again,) = rt.wait(run).approvals
    assert (run.approvals[0].agent, again.agent, made) == ("billing", "triage", ["1", "2"])
    assert [each.agent for each in rt.grants(run.thread)] == ["billing"]
    rt.deny(again.id, by="ops")
    assert [each.agent for each in rt.actions(rt.wait(run))] == ["billing", "billing"]
    rt.undo(run)
    assert (made, wrong) == ([], [])


def test_the_entry_agents_hooks_apply_around_the_active_agents(rt):
    def adding(text):
        return lambda value: Replace(value + text)

    billing = member("billing", "Done", "Again", hooks=[Hook("output", adding(" b")), Hook("prompt", adding(" b"))])
    hooks = [Hook("output", adding(" t")), Hook("prompt", adding(" t"))]
    triage = member("triage", TO_BILLING, hooks=hooks, handoffs=[billing])
    assert rt.run(triage, "Go", thread="t").output == "Done b t"
    rt.run(triage, "More", thread="t")
    assert [each.text for each in rt.messages("t") if each.role == "user"] == ["Go t", "More t b"]


def test_what_an_agents_own_output_hooks_withheld_is_kept_from_the_next_agent(rt):
    billing = member(
        "billing", Turn("The code is 1234", [TO_TRIAGE]), hooks=[Hook("output", lambda _: None)], handoffs=["triage"]
    )
    triage = member("triage", Turn("Let me ask", [TO_BILLING]), "Done", handoffs=[billing])
    run = rt.run(triage, "Go")
    assert run.output == "Done"
    assert "Let me ask" in [each.text for each in billing.model.requests[0].messages]
    assert "1234" not in repr((triage.model.requests, rt.messages(run.thread), list(rt.events(run))))


def test_a_subagent_may_hand_off_and_wait(rt):
    made = []
    billing = member("billing", call("refund", order="1"), "Refunded", tools=[refunds(made, approval=True)])
    triage = member("triage", TO_BILLING, handoffs=[billing])
    boss = member("boss", call("triage", task="Go"), "Done", tools=[triage])
    assert boss.tools[0].effect == "idempotent"
    run = rt.run(boss, "Go")
    rt.approve(run.approvals[0].id, by="ops", args={"order": "2"})
    assert (rt.wait(run).last_agent, made, results(rt, run)[0].text) == ("boss", ["2"], "Refunded")
    assert [each.last_agent for each in rt.runs(parent=run.id)] == ["billing"]


def test_a_fork_and_a_rewind_have_the_agent_that_the_thread_had_then(rt):
    triage = member("triage", TO_BILLING, handoffs=[member("billing", "One", "Two")])
    first, second = (rt.run(triage, "Go", thread="t") for _ in range(2))
    late, early = rt.fork(second), rt.fork(first)
    assert (rt.thread(late).agent, rt.thread(early).agent) == ("billing", "triage")
    assert rt.run(triage, "Go", thread=late).output == "Two"
    rt.rewind(second)
    assert rt.thread("t").agent == "billing"
    rt.rewind(first)
    assert rt.thread("t").agent == "triage"
    assert rt.run(triage, "Go", thread="t").usage.steps == 2


def test_a_run_whose_agent_has_left_the_team_fails_and_can_be_resumed(runtime):
    billing = member("billing", call("look", order="1"), "Done", tools=[look], approval="writes")
    triage = member("triage", TO_BILLING, handoffs=[billing])
    first = runtime()
    run = first.run(triage, "Go")
    first.close()
    rt = runtime(triage.replace(handoffs=[]))
    rt.approve(run.approvals[0].id, by="ops")
    assert (rt.wait(run).reason, "'billing'" in rt.get(run).message) == ("definition", True)
    rt.close()
    assert runtime(triage).resume(run).output == "Done"


def test_a_name_may_mean_an_agent_of_the_runtime(runtime):
    billing = member("billing", TO_TRIAGE, handoffs=["triage"])
    triage = member("triage", "Hello", handoffs=[billing])
    with pytest.raises(DefinitionError, match="hands off to 'triage', and there is no such agent"):
        runtime(drive="own").run(billing, "Go")
    assert runtime(triage, billing).run(billing, "Go").last_agent == "triage"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"handoffs": "billing"}, "must be a list"),
        ({"handoffs": ["triage"]}, "other agents"),
        ({"handoffs": ["billing", member("billing")]}, "each once"),
        ({"handoffs": ["b" * 53]}, "at most 52"),
        ({"handoffs": [member("billing", output=int)]}, "same output="),
        ({"handoffs": [member("a", context=dict, handoffs=["b"])]}, "same context="),
        ({"handoffs": [member("a", handoffs=[member("b")]), member("b")]}, "two agents named 'b'"),
        ({"handoffs": ["a"], "tools": [tool(name="transfer_to_a")(look)]}, "two tools named"),
    ],
)
def test_handoffs_that_cannot_work_are_refused_at_once(settings, problem):
    with pytest.raises(DefinitionError, match=problem):
        member("triage", **settings)


def test_a_run_is_refused_if_an_agent_that_it_may_reach_cannot_be_run(rt):
    unpriced = Agent("billing", model=Model("openai:made-up", base_url="http://127.0.0.1:1"))
    with pytest.raises(DefinitionError, match="price"):
        rt.run(member("triage", handoffs=[unpriced]), "Go", budget=Budget(usd=1))
    with pytest.raises(InvalidInput, match="restart"):
        rt.run(member("triage"), "Go", restart="yes")
    assert not rt.runs()


@dataclass
class Ticket:
    order: str = ""
    note: str = ""


def desk(made):
    def identify(ctx: ToolContext[Ticket], order: str):
        """Note the order."""
        ctx.context.order = order

    def bill(request):
        return request.instructions if request.messages[-1].text == "refunded" else call("refund", order="1")

    billing = member("billing", tools=[refunds(made)], context=Ticket, instructions=lambda run: repr(run.context))
    billing = billing.replace(model=ScriptedModel(bill))
    tools = [tool(effect="idempotent")(identify)]
    return member("triage", call("identify", order="7"), TO_BILLING, tools=tools, context=Ticket, handoffs=[billing])


def test_a_replay_makes_the_handoff_and_the_recorded_changes_to_the_context(rt):
    made = []
    triage = desk(made)
    run = rt.run(triage, "Go", context={"note": "n"})
    assert run.output == "Ticket(order='7', note='n')"
    (trial,) = evaluate(rt, triage, [Case(run=run.id, expected=run.output)]).trials
    assert (trial.output, made) == (run.output, ["1"])


@pytest.mark.long
def test_crash_test_cuts_the_tools_of_an_agent_that_is_handed_the_run():
    made = []
    runs = crash_test(desk(made), "Go", context={}, reset=made.clear, check=lambda run: len(made) <= 1)
    assert any("in refund" in point for point in runs)
    assert {(run.last_agent, run.context.order) for run in runs.values() if not run.interrupted} == {("billing", "7")}


def test_a_run_that_overtakes_goes_to_the_agent_that_keeps_the_thread(rt):
    made = []
    script = call("refund", order="1"), TO_TRIAGE, "Refunded"
    billing = member("billing", *script, tools=[refunds(made, approval=True)], handoffs=["triage"])
    triage = member("triage", TO_BILLING, "Hello", handoffs=[billing])
    waiting = rt.run(triage, "Refund", thread="t")
    assert rt.run(triage, "Something else", thread="t", if_busy="overtake").output == "Hello"
    rt.approve(waiting.approvals[0].id, by="ops")
    assert (rt.wait(waiting).output, made, rt.thread("t").agent) == ("Refunded", ["1"], "triage")


def test_the_entry_agents_request_hooks_cover_a_run_that_the_next_agent_makes(rt):
    inner = member("inner", "Seen")

    def ask():
        """Ask."""
        return rt.run(inner, "About Ann").output

    billing = member("billing", call("ask"), "Done", tools=[ask])
    mask = Hook("request", lambda text: Replace(text.replace("Ann", "X")))
    assert rt.run(member("triage", TO_BILLING, hooks=[mask], handoffs=[billing]), "I am Ann").output == "Done"
    assert [each.model.requests[0].messages[0].text for each in (billing, inner)] == ["I am X", "About X"]


def test_the_agent_that_is_handed_the_run_may_wait_for_a_result_or_for_the_client(rt):
    def file_claim() -> Deferred[int]:
        """File a claim."""
        return Deferred(key="claim")

    billing = member("billing", call(file_claim), call("paint"), "Done", tools=[file_claim, ClientTools()])
    triage = member("triage", TO_BILLING, handoffs=[billing])
    with pytest.raises(InvalidInput, match="'billing' already has"):
        rt.run(triage, "Go", client_tools=[ClientTool("file_claim", "File.")])
    run = rt.run(triage, "Go", client_tools=[ClientTool("paint", "Paint.")])
    with pytest.raises(InvalidInput, match="integer"):
        rt.resolve("claim", "many")
    rt.resolve("claim", 3)
    rt.resolve(rt.wait(run).waits[0].key, "red")
    assert rt.wait(run).output == "Done"


def test_a_run_with_a_handoff_can_be_played_again_as_a_script(rt):
    helper = member("helper", TO_BILLING, handoffs=[member("billing", "Helped")])
    boss = member(
        "boss", call("helper", task="Go"), call("transfer_to_back"), tools=[helper], handoffs=[member("back", "Done")]
    )
    recorded = ScriptedModel.from_run(rt, rt.run(boss, "Go"))
    with override(model=recorded):
        run = rt.run(boss, "Go")
    assert (run.output, results(rt, run)[0].text, len(recorded.requests)) == ("Done", "Helped", 5)


def test_a_workflow_may_run_agents_that_hand_off_but_takes_no_handoff(rt):
    triage = member("triage", TO_BILLING, handoffs=[member("billing", "Done")])

    @workflow
    async def serve(flow: Flow, prompt: str) -> str:
        return await flow.run(triage, prompt)

    assert rt.run(serve, "Go").output == "Done"
    with pytest.raises(DefinitionError, match="is a workflow"):
        member("triage", handoffs=[serve])


def test_the_agent_that_is_handed_the_run_recalls_its_own_memory(rt):
    billing = member("billing", "Done", memory=Memory())
    rt.memory.add("Ann pays by invoice.", scope=Scope(caller="ann", agent="billing"))
    triage = member("triage", TO_BILLING, handoffs=[billing])
    rt.run(triage, "Where is my invoice?", caller="ann")
    assert ["pays by invoice" in repr(each.model.requests) for each in (triage, billing)] == [False, True]
