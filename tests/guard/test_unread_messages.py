"""No gated call starts past an unread message, and no message is lost with its run."""

import threading

import pytest

from backstay import Agent, ApprovalClosed, Budget, Hook, Replace, Stop, tool
from backstay.cli.approval_prompt import described
from backstay.testing import ScriptedModel, call
from tests.guard.shop import REFUND, approved, outcomes


def said(messages):
    """Return what the user said, without the runtime's notes."""
    return [each.text for each in messages if each.role == "user" and not each.text.startswith("[The message above")]


def above(child, depth):
    for level in range(depth):
        child = Agent(f"boss{level}", model=ScriptedModel([call(child.name, task="Do it"), "Done"]), tools=[child])
    return child


@pytest.fixture
def pause():
    """A tool that waits until the test lets it go."""
    entered, released = threading.Event(), threading.Event()

    @tool(effect="read")
    def pause() -> None:
        """Wait."""
        entered.set()
        released.wait(30)

    pause.entered, pause.released = entered, released
    yield pause
    released.set()


@pytest.mark.parametrize("depth", [0, 1, 2])
@pytest.mark.parametrize("way", ["send", "steer"])
def test_a_message_to_a_waiting_run_withdraws_its_calls_and_is_read_at_once(rt, shop, depth, way):
    agent = above(shop.agent([REFUND, call("note", text="Refunded")]), depth)
    run = rt.run(agent, "Go")
    if way == "send":
        rt.send(run, "No, stop")
    else:
        rt.start(agent, "No, stop", thread=run.thread, if_busy="steer")
    with pytest.raises(ApprovalClosed):
        rt.approve(run.approvals[0], by="ops")
    assert rt.wait(run, timeout=30).output == "Done"
    assert agent.model.requests[-1].messages[-1].text == "No, stop"
    assert [each.status for each in rt.approvals(run)] == ["withdrawn"]
    assert shop.done == []


def test_the_model_may_ask_again_after_the_message(runtime, shop):
    agent = shop.agent(REFUND, REFUND)
    with runtime() as first:
        run = first.run(agent, "Go")
    rt = runtime(agent, drive="own")
    rt.send(run, "Thanks")
    assert approved(rt, rt.wait(run, timeout=30)).output == "Done"
    assert outcomes(rt, run) == ["not_started", "ok"]


def test_an_approved_call_does_not_start_past_a_later_message(runtime, shop):
    agent = shop.agent(REFUND)
    with runtime() as first:
        run = first.run(agent, "Go")
    idle = runtime(drive="none")
    idle.approve(run.approvals[0], by="ops")
    idle.send(run, "No, stop")
    assert runtime(agent).wait(run, timeout=30).output == "Done"
    assert shop.done == []


@pytest.mark.parametrize("depth", [0, 2])
def test_a_granted_call_does_not_start_past_a_message(rt, shop, pause, depth):
    second = call("refund", order="8", cents=1)
    run = rt.run(above(shop.agent(REFUND, [call(pause), second], tools=[pause]), depth), "Go")
    rt.approve(run.approvals[0], by="ops", grant=True)
    assert pause.entered.wait(30)
    rt.send(run, "No more")
    pause.released.set()
    assert rt.wait(run, timeout=30).output == "Done"
    assert shop.done == ["refund 7 500"]


def test_a_subagent_that_starts_after_the_message_asks_nobody(rt, shop, pause):
    model = ScriptedModel([[call(pause), call("support", task="Refund")], "Done"])
    run = rt.start(Agent("boss", model=model, tools=[pause, shop.agent(REFUND)]), "Go")
    assert pause.entered.wait(30)
    rt.send(run, "No, stop")
    pause.released.set()
    assert rt.wait(run, timeout=30).output == "Done"
    assert rt.approvals(run) == []


@pytest.mark.parametrize("depth", [0, 1])
def test_an_approval_shows_the_messages_queued_behind_it(rt, shop, depth):
    agent = above(shop.agent(REFUND), depth)
    run = rt.run(agent, "Go")
    rt.start(agent, "Wrong order!", thread=run.thread)
    (approval,) = rt.approvals()
    assert approval.queued_messages == ("Wrong order!",)
    assert "    │ Wrong order!" in described(approval)


def test_cancelled_and_replaced_runs_keep_their_unread_messages(runtime):
    agent = Agent("a", model=ScriptedModel(lambda _: "Done"))
    idle = runtime(drive="none")
    first = idle.start(agent, "One")
    idle.send(first, "Two")
    idle.start(agent, "Three", thread=first.thread)
    idle.cancel(idle.start(agent, "Four", thread=first.thread))
    assert said(idle.messages(first.thread)) == ["Four"]
    last = idle.start(agent, "Five", thread=first.thread, if_busy="cancel")
    assert runtime(agent).wait(last, timeout=30).output == "Done"
    assert said(agent.model.requests[-1].messages) == ["One", "Two", "Three", "Four", "Five"]
    assert said(idle.messages(first.thread)) == ["One", "Two", "Three", "Four", "Five"]


def test_kept_messages_pass_the_prompt_hooks(runtime):
    rulings = {"Forbidden": Stop("No."), "Card 4111": Replace("Card ****")}
    agent = Agent("a", model=ScriptedModel(lambda _: "Done"), hooks=[Hook("prompt", lambda text: rulings.get(text))])
    idle = runtime(drive="none")
    run = idle.start(agent, "Forbidden")
    idle.send(run, "Card 4111")
    idle.cancel(run)
    assert runtime().run(agent, "Next", thread=run.thread).output == "Done"
    assert said(agent.model.requests[-1].messages) == ["Card ****", "Next"]


def test_a_resumed_run_reads_its_own_message_once(rt, shop, pause):
    run = rt.start(shop.agent([call(pause), call("note", text="x")], tools=[pause]), "Go", budget=Budget(tool_calls=1))
    assert pause.entered.wait(30)
    rt.send(run, "Also this")
    pause.released.set()
    assert rt.wait(run, timeout=30).status == "stopped"
    assert rt.resume(run, budget=Budget(tool_calls=5)).output == "Done"
    assert said(rt.messages(run.thread)) == ["Go", "Also this"]
