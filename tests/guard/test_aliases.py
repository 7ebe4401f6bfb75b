"""A tool's aliases carry stored calls, grants and rules over a rename."""

import pytest

from backstay import Agent, Caller, DefinitionError, InvalidInput, Rule, Rules, tool
from backstay.testing import ScriptedModel, call
from tests.guard.shop import approved, outcomes


@pytest.fixture
def paid():
    return []


@pytest.fixture
def agent(paid):
    def pay(cents: int = 5) -> None:
        """Pay."""
        paid.append(cents)
        if cents == 0:
            raise TimeoutError

    def make(name, *script, **settings):
        return Agent("a", model=ScriptedModel([*script, "Done"]), tools=[tool(name=name, **settings)(pay)])

    return make


def test_a_waiting_call_and_its_grant_are_carried_over(runtime, agent, paid):
    with runtime() as old:
        run = old.run(agent("pay", call("pay"), approval=True), "Go")
    renamed = agent("send", call("pay"), call("send", cents=6), approval=True, aliases=["pay"])
    assert approved(runtime(renamed), run, grant=True).output == "Done"
    assert paid == [5, 6]


def test_a_repeat_under_the_new_name_waits_for_a_person(rt, agent, paid):
    first = rt.run(agent("pay", call("pay", cents=0)), "Go")
    again = Agent("a", model=ScriptedModel(lambda _: call("send", cents=0)), tools=agent("send", aliases=["pay"]).tools)
    assert [each.kind for each in rt.run(again, "Again", thread=first.thread).approvals] == ["repeat"]
    assert paid == [0]


@pytest.mark.parametrize("called", ["pay", "send"])
@pytest.mark.parametrize("named", ["pay", "send"])
def test_a_rule_applies_under_either_name(runtime, agent, called, named):
    renamed = agent("send", call(called), aliases=["pay"])
    denying = runtime(policy=Rules(Rule("deny", tool=named)))
    assert outcomes(denying, denying.run(renamed, "Go")) == ["denied"]
    allowing = runtime(policy=Rules(Rule("allow", tool=named), default="deny"))
    assert outcomes(allowing, allowing.run(renamed, "Go")) == ["ok"]
    assert [spec.name for spec in renamed.model.requests[-1].tools] == ["send"]


def test_approvers_of_the_new_name_decide_a_call_that_waited_under_the_old(runtime, agent, paid):
    with runtime() as old:
        run = old.run(agent("pay", call("pay"), approval=True), "Go", caller="ann")
    policy = Rules(Rule("ask", tool="send", approvers="finance"))
    rt = runtime(agent("send", call("pay"), aliases=["pay"]), policy=policy)
    rt.as_caller(Caller("bea", ["finance"])).approve(run.approvals[0])
    assert rt.wait(run).output == "Done"
    assert paid == [5]


def test_approving_a_call_whose_tool_is_gone_says_so(runtime, agent):
    with runtime() as old:
        run = old.run(agent("pay", call("pay"), approval=True), "Go")
    rt = runtime(agent("send", call("pay")))
    with pytest.raises(InvalidInput, match=r"no longer has a tool named 'pay'.*aliases"):
        rt.approve(run.approvals[0], by="ops")
    rt.deny(run.approvals[0], by="ops")
    assert rt.wait(run).output == "Done"


def test_an_approver_without_the_agent_is_told_by_a_new_request(runtime, agent, paid):
    with runtime() as old:
        run = old.run(agent("pay", call("pay"), approval=True), "Go")
    blind = runtime()
    runtime(agent("send", call("pay")))
    again = approved(blind, run)
    assert "no longer has its tool" in again.approvals[0].preview
    assert outcomes(blind, approved(blind, again)) == ["not_started"]
    assert paid == []


def test_an_alias_cannot_name_another_tool(agent):
    with pytest.raises(DefinitionError, match="Remove the alias"):
        Agent("a", model="x", tools=[agent("pay").tools, agent("send", aliases=["pay"]).tools])
