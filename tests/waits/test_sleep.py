from datetime import UTC, datetime, timedelta

import pytest

from backstay import Agent, TimeWait, sleep, tool
from backstay.testing import ScriptedModel, call
from tests.waits.claims import DAY, echo


def sleeper(*turn, tools=()):
    return Agent("sleeper", model=ScriptedModel([list(turn), echo]), tools=[sleep, *tools])


def test_a_sleep_ends_by_itself_in_another_runtime(runtime, either_store):
    agent = sleeper(call("sleep", seconds=0.2))
    with runtime(agent, store=either_store, drive="own") as first:
        run = first.wait(first.start(agent, "Go"))
    assert runtime(agent, store=either_store).wait(run, until="end").output.startswith("The time has come.")


def test_no_later_call_passes_a_sleep(rt, skip_time):
    looked = []
    look = tool(lambda: looked.append(1) or "Seen.", name="look", description="Look.", effect="read")
    moment = datetime.now(UTC) + timedelta(days=3)
    run = rt.run(sleeper(call("sleep", until=moment), call("look"), tools=[look]), "Go")
    (wait,) = run.waits
    assert isinstance(wait, TimeWait) and abs(wait.deadline - moment) < timedelta(minutes=5)
    assert (run.reason, looked) == ("time", [])
    skip_time(4 * DAY)
    assert (rt.wait(run).status, looked) == ("completed", [1])
    assert rt.resolve(wait.key) == "late"


def test_a_message_ends_a_sleep_and_withdraws_what_was_to_follow(rt):
    sent = []
    remind = tool(lambda: sent.append(1), name="remind", description="Send a reminder.")
    run = rt.run(sleeper(call("sleep", seconds=DAY), call("remind"), tools=[remind]), "Go")
    rt.send(run, "I have paid.")
    assert (rt.wait(run).output, sent) == ("I have paid.", [])
    assert rt.messages(run.thread)[2].parts[0].text.startswith("Woken early")


def test_the_host_can_end_a_sleep(rt):
    run = rt.run(sleeper(call("sleep", seconds=DAY)), "Go")
    assert rt.resolve(run.waits[0].key) == "delivered"
    assert rt.wait(run).output.startswith("Woken early")


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({}, "either seconds or until"),
        ({"seconds": 1, "until": "2100-01-01T00:00:00Z"}, "either seconds or until"),
        ({"seconds": -1}, "arguments are invalid"),
        ({"until": "2100-01-01T00:00:00"}, "timezone"),
        ({"until": "2001-01-01T00:00:00Z"}, "has passed: it is now"),
        ({"until": "9999-01-01T00:00:00Z"}, "100 years"),
    ],
)
def test_the_model_is_told_of_a_bad_time(rt, arguments, told):
    assert told in rt.run(sleeper(call("sleep", arguments)), "Go").output
