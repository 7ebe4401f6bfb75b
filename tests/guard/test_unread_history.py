"""Forks and rewinds keep the messages that earlier runs left unread."""

import pytest

from backstay import Agent, Hook, Replace
from backstay.testing import ScriptedModel
from tests.guard.test_unread_messages import said


@pytest.mark.parametrize("way", ["fork", "fork of a fork", "fork of a deleted thread", "rewind"])
def test_going_back_keeps_them_for_the_next_run_and_its_hooks(runtime, way):
    hook = Hook("prompt", lambda text: Replace(text.replace("4111", "****")))
    agent, idle = Agent("a", model=ScriptedModel(lambda _: "Done"), hooks=[hook]), runtime(drive="none")
    first = idle.start(agent, "Card 4111")
    idle.cancel(first)
    rt, thread = runtime(), first.thread
    second = rt.run(agent, "Two", thread=thread)
    if way == "rewind":
        rt.rewind(second)
    else:
        thread = rt.fork(second)
    if way == "fork of a fork":
        thread = rt.fork(rt.run(agent, "Other", thread=thread))
    if way == "fork of a deleted thread":
        rt.delete(first.thread)
    (withheld,) = rt.messages(thread)
    assert "4111" not in withheld.text
    rt.run(agent, "Three", thread=thread)
    assert said(agent.model.requests[-1].messages) == said(rt.messages(thread)) == ["Card ****", "Three"]


def test_a_fork_does_not_take_the_prompt_of_its_own_run(runtime):
    agent, idle = Agent("a", model=ScriptedModel(["Done"])), runtime(drive="none")
    first = idle.start(agent, "One")
    second = idle.start(agent, "Two", thread=first.thread)
    idle.cancel(second)
    idle.cancel(first)
    assert said(idle.messages(idle.fork(second))) == ["One"]
