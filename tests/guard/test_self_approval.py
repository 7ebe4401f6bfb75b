"""Through `as_caller`, callers approve their own calls only by role, or where the tool or a rule says so."""

import pytest

from backstay import Agent, Caller, NotAllowed, Rule, Rules, ask_user, tool
from backstay.testing import ScriptedModel, call
from tests.guard.shop import REFUND

SMALL = Rule("ask", tool="refund", args={"cents": {"le": 500}}, caller_may_approve=True)


@pytest.mark.parametrize("roles", [[], ["support"], ["member"]])
@pytest.mark.parametrize("how", [{}, {"grant": True}, {"args": {"order": "7", "cents": 1}}])
def test_a_caller_may_deny_their_call_but_not_approve_it(rt, shop, roles, how):
    ann = rt.as_caller(Caller("ann", roles))
    run = ann.run(shop.agent(REFUND), "Go")
    with pytest.raises(NotAllowed):
        ann.approve(run.approvals[0], **how)
    ann.deny(run.approvals[0])
    assert ann.wait(run).output == "Done"
    assert shop.done == []


def test_a_caller_answers_their_question_but_not_whether_a_call_happened(rt):
    @tool(on_interrupt="ask")
    def pay() -> None:
        """Pay."""
        raise TimeoutError

    model = ScriptedModel([call(ask_user, question="Sure?"), call(pay), "Done"])
    ann = rt.as_caller("ann")
    run = ann.run(Agent("a", model=model, tools=[ask_user, pay]), "Go")
    ann.answer(run.approvals[0], "Yes")
    with pytest.raises(NotAllowed):
        ann.answer(ann.wait(run).approvals[0], False)


@pytest.mark.parametrize("way", ["approver", "admin", "tool", "rule"])
def test_a_role_a_tool_or_a_rule_lets_the_caller_approve(runtime, shop, way):
    shop.tools[2] = tool(caller_may_approve=way == "tool")(shop.tools[2])
    rt = runtime(policy=Rules(SMALL) if way == "rule" else None)
    ann = rt.as_caller(Caller("ann", [way]))
    run = ann.run(shop.agent(REFUND), "Go")
    assert rt.as_caller("bob").approvals() == []
    ann.approve(run.approvals[0])
    assert ann.wait(run).output == "Done"
    assert shop.done == ["refund 7 500"]


def test_a_callers_edit_or_grant_reaches_no_further_than_the_rule(runtime, shop):
    ann = runtime(policy=Rules(SMALL)).as_caller("ann")
    later = [call("refund", order="8", cents=cents) for cents in (400, 9000)]
    run = ann.run(shop.agent(REFUND, *later), "Go")
    with pytest.raises(NotAllowed):
        ann.approve(run.approvals[0], args={"order": "7", "cents": 9000})
    ann.approve(run.approvals[0], grant=True)
    assert ann.wait(run).approvals[0].arguments["cents"] == 9000
    assert shop.done == ["refund 7 500", "refund 8 400"]


def test_an_earlier_rule_that_asks_comes_before_one_that_lets_the_caller_approve(runtime, shop):
    ann = runtime(policy=Rules(Rule("ask", tool="refund", args={"order": "7"}), SMALL)).as_caller("ann")
    with pytest.raises(NotAllowed):
        ann.approve(ann.run(shop.agent(REFUND), "Go").approvals[0])
