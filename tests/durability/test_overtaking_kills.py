"""A customer talks while a refund waits, and the process is sent SIGKILL at one commit after another.

BACKSTAY_TEST_EVERY_COMMIT=1 leaves none out.
"""

import itertools
import os
import signal

import pytest

from backstay import Agent, Runtime, tool
from backstay.loop.draft import Draft
from backstay.testing import ScriptedModel, call
from tests.durability.workers import World
from tests.engine.test_overtaking import FIRST, WITHDRAW, check_valid
from tests.postgres import postgres_server, store

__all__ = ["postgres_server", "store"]
SAID = ("Refund me", "Any news?", "Make it $30", "And now?")
SCRIPT = [
    call("refund", dollars=80),
    "Not yet",
    [call(WITHDRAW, call=FIRST), call("refund", dollars=30)],
    "Still not",
    "Refunded",
]


def talk_until_killed(store, world, thread, dies_at):
    saves, save = itertools.count(1), Draft.save

    def save_or_die(*arguments, **named):
        if next(saves) == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return save(*arguments, **named)

    Draft.save = save_or_die
    talk(store, world, thread)


def talk(store, world, thread):
    @tool(approval=True)
    def refund(dollars: int):
        """Refund."""
        world.add("paid", dollars)

    def reply(request):
        check_valid(request.messages)
        return SCRIPT[sum(each.role == "assistant" for each in request.messages)]

    agent = Agent("support", model=ScriptedModel(reply), tools=[refund])
    with Runtime(store, agents=[agent]) as rt:
        runs = [
            rt.run(agent, text, run_id=f"{thread}-{n}", thread=thread, if_busy="overtake")
            for n, text in enumerate(SAID)
        ]
        for approval in runs[2].approvals:
            rt.approve(approval, by="boss")
        rt.wait(runs[2])


@pytest.mark.long
def test_only_the_last_amount_is_paid_and_only_once(store, tmp_path, workers, runtime):
    stride = 11 if isinstance(store, str) else 4  # A process takes far longer to open a PostgreSQL store.
    if os.environ.get("BACKSTAY_TEST_EVERY_COMMIT"):
        stride = 1
    for dies_at in itertools.count(stride, stride):
        thread = f"t{dies_at}"
        (tmp_path / thread).mkdir()
        world = World(tmp_path / thread)
        if (code := workers.run(talk_until_killed, store, world, thread, dies_at)) == 0:
            break
        assert code == -signal.SIGKILL
        talk(store, world, thread)
        assert world.lines("paid") == [["paid", "30"]]

    rt = runtime(drive="none")
    assert dies_at > 15 and rt.approvals() == []
    for thread in rt.threads():
        endings = [(run.reason or run.output) for run in reversed(rt.runs(thread=thread.id))]
        assert endings == ["withdrawn", "Not yet", "Refunded", "Still not"]
        assert sum("no longer pending" in each.text for each in rt.messages(thread.id)) == 2
