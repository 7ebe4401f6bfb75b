"""A run keeps the policy and the spend limits that it was accepted under, whichever runtime drives it."""

from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from backstay import Agent, NotAllowed, Price, Rule, Rules, SpendLimit, WaitTimeout
from backstay.engine import run_waiter
from backstay.testing import ScriptedModel, call
from tests.waiting import until

NO_PAYING = Rules(Rule("deny", tool="pay"), Rule("allow"))
TINY = [SpendLimit(usd=0.0001)]


def scripted(*turns, name="clerk", **settings):
    return Agent(name, model=ScriptedModel([*turns, "Done."], price=Price(input=100, output=100)), **settings)


@pytest.mark.parametrize("tz", ["UTC", ZoneInfo("Europe/Paris"), timezone(timedelta(hours=-3))])
def test_limits_bind_a_worker_that_has_none(runtime, tz):
    agent, front = scripted(), runtime(drive="none", limits=[SpendLimit(usd=0.0001, tz=tz)])
    runtime(agent)
    run = front.wait(front.start(agent, "Go"))
    assert (run.status, run.reason, front.usage().usd) == ("stopped", "spend_limit", 0)


def test_limits_bind_subagents(runtime):
    lead = Agent("lead", model=ScriptedModel([call("clerk", task="Go"), "Done."]), tools=[scripted()])
    front = runtime(drive="none", limits=TINY)
    runtime(lead)
    run = front.wait(front.start(lead, "Go"))
    assert (run.reason, run.usage.steps, run.usage.usd) == ("spend_limit", 1, 0)


def test_only_a_higher_limit_or_rebinding_lets_a_stopped_run_go_on(runtime):
    agent = scripted()
    strict = runtime(agent, drive="own", limits=TINY)
    first, second = strict.run(agent, "Go", caller="ann"), strict.run(agent, "Go")
    bare = runtime(agent, drive="own")
    assert bare.resume(first).reason == "spend_limit"
    with pytest.raises(NotAllowed, match="host"):
        bare.as_caller("ann").resume(first.id, rebind=True)
    assert bare.resume(first, rebind=True).output == "Done."
    assert runtime(agent, drive="own", limits=[SpendLimit(usd=100)]).resume(second).output == "Done."


def test_a_worker_with_no_policy_leaves_the_run_for_one_that_has_it(runtime, pay, paid, monkeypatch):
    monkeypatch.setattr(run_waiter, "_HANDOVER_PATIENCE", 0)
    agent, front = scripted(call(pay), tools=[pay]), runtime(drive="none", policy=NO_PAYING)
    bare = runtime(agent)
    run = front.start(agent, "Go")
    until(lambda: front.get(run).reason == "policy_missing")
    assert front.get(run).status == "queued"
    with pytest.raises(WaitTimeout, match="accepted under a policy"):
        bare.wait(run)
    with pytest.raises(WaitTimeout, match="accepted under a policy"):
        front.wait(run, timeout=0)
    runtime(agent, policy=NO_PAYING)
    assert (front.wait(run).output, paid) == ("Done.", [])


@pytest.mark.parametrize("accepted_by", ["its driver", "a front with no policy"])
def test_a_decision_from_a_runtime_with_no_policy_does_not_drive_the_run(runtime, pay, refund, paid, accepted_by):
    clerk = scripted(call(refund), call(pay), tools=[pay, refund])
    lead = scripted(call("clerk", task="Go"), name="lead", tools=[clerk])
    guarded = runtime(lead, policy=NO_PAYING)
    starter = guarded if accepted_by == "its driver" else runtime(drive="none")
    run = guarded.wait(starter.start(lead, "Go"))
    guarded.close()
    bare = runtime(lead, drive="own")
    bare.approve(run.approvals[0], by="ops")
    assert (bare.get(run).status, bare.get(run).reason, paid) == ("queued", "policy_missing", [])
    assert (bare.resume(run, rebind=True).output, paid) == ("Done.", ["refund", "pay"])


def test_a_run_that_lacks_its_policy_can_be_cancelled_from_anywhere(runtime):
    agent = scripted()
    run = runtime(drive="none", policy=NO_PAYING).start(agent, "Go")
    bare = runtime(agent)
    until(lambda: bare.get(run).reason == "policy_missing")
    assert bare.cancel(run).status == "cancelled"


@pytest.mark.long
def test_a_schedule_keeps_its_terms_though_a_runtime_without_them_adds_it_again(runtime):
    agent, now = scripted(), datetime.now(UTC)
    schedule = runtime(drive="none", policy=NO_PAYING, limits=TINY).schedules.add(agent, "Go", at=now, id="once")
    runtime(drive="none").schedules.add(agent, "Go", at=now, id="once")
    bare = runtime(agent)
    (run,) = until(lambda: [each for each in bare.runs(group=schedule.group) if each.reason == "policy_missing"])
    assert runtime(agent, policy=NO_PAYING).wait(run).reason == "spend_limit"
