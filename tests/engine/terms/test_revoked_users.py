"""Nothing starts for a user who was revoked, or with a role that they have lost."""

import threading

import pytest

from backstay import Agent, Budget, Caller, NotAllowed, tool
from backstay.testing import ScriptedModel, call
from tests.waiting import PATIENCE

ANN = Caller("ann", roles=["member"], tenant="acme")


def scripted(*turns, name="clerk", **settings):
    return Agent(name, model=ScriptedModel([*turns, "Done."]), **settings)


def test_a_subagent_in_another_runtime_starts_no_further_write(runtime, pay, paid):
    entered, revoked = threading.Event(), threading.Event()

    @tool(effect="read")
    def look() -> str:
        """Look."""
        entered.set()
        return str(revoked.wait(PATIENCE))

    lead = scripted(call("clerk", task="Go"), name="lead", tools=[scripted(call(look), call(pay), tools=[look, pay])])
    worker, admin = runtime(lead), runtime(drive="none")
    admin.users.add("ann", tenant="acme")
    run = worker.start(lead, "Go", caller=ANN)
    entered.wait(PATIENCE)
    admin.users.revoke("ann", tenant="acme")
    revoked.set()
    run = worker.wait(run)
    assert (run.status, run.reason, paid) == ("cancelled", "revoked", [])


def test_an_approved_call_and_the_runs_behind_it_do_not_start_but_a_namesake_goes_on(runtime, refund, paid):
    agent = scripted(call(refund), tools=[refund])
    first, admin = runtime(agent), runtime(drive="none")
    admin.users.add("ann", tenant="acme")
    run, namesake = first.run(agent, "Go", caller=ANN), first.run(agent, "Go", caller="ann")
    first.close()
    behind = admin.start(agent, "Again", caller=ANN, thread=run.thread)
    for each in (run, namesake):
        admin.approve(each.approvals[0], by=Caller("ops", tenant=each.caller.tenant))
    admin.users.revoke("ann", tenant="acme")
    worker = runtime(agent)
    assert [worker.wait(each).reason for each in (run, behind, namesake)] == ["revoked", "revoked", None]
    assert paid == ["refund"]


def test_nothing_is_started_resumed_or_scheduled_until_they_are_added_again(rt):
    agent = scripted()
    rt.users.add("ann", tenant="acme")
    stopped = rt.run(agent, "Go", caller=ANN, budget=Budget(steps=0))
    schedule = rt.schedules.add(agent, "Go", cron="@yearly", id="yearly", caller=ANN)
    rt.users.revoke("ann", tenant="acme")
    for refused in (
        lambda: rt.as_caller(ANN).start(agent, "Go"),
        lambda: rt.resume(stopped, budget=Budget(steps=5)),
        lambda: rt.schedules.resume(schedule),
    ):
        with pytest.raises(NotAllowed, match="was revoked"):
            refused()
    assert rt.schedules.add(agent, "Go", cron="@yearly", id="yearly", caller=ANN).paused
    rt.users.add("ann", tenant="acme")
    assert rt.resume(stopped, budget=Budget(steps=5)).output == "Done."


def test_losing_a_role_cancels_only_the_runs_that_hold_it(rt, refund):
    agent, admin = scripted(call(refund), tools=[refund]), Caller("ann", roles=["member", "admin"], tenant="acme")
    rt.users.add("ann", tenant="acme", roles=admin.roles)
    runs = [rt.run(agent, "Go", caller=who) for who in (admin, ANN)]
    rt.users.add("ann", tenant="acme", roles=["member"])
    assert [rt.wait(each).status for each in runs] == ["cancelled", "waiting"]
    with pytest.raises(NotAllowed, match="lost the role 'admin'"):
        rt.start(agent, "Go", caller=admin)


def test_a_user_who_is_added_again_with_fewer_roles_cannot_resume_a_run_with_the_old_ones(rt):
    rt.users.add("ann", tenant="acme", roles=["admin"])
    run = rt.run(scripted(), "Go", caller=Caller("ann", roles=["admin"], tenant="acme"), budget=Budget(steps=0))
    rt.users.revoke("ann", tenant="acme")
    rt.users.add("ann", tenant="acme")
    with pytest.raises(NotAllowed, match="lost the role 'admin'"):
        rt.as_caller(ANN).resume(run.id)


@pytest.mark.parametrize("loss", ["revoked", "demoted"])
def test_the_grants_of_an_approver_end_with_their_right_to_approve(rt, refund, paid, loss):
    bob = Caller("bob", roles=["approver"], tenant="acme")
    rt.users.add("bob", tenant="acme", roles=bob.roles)
    runs = [rt.run(scripted(call(refund), tools=[refund]), "Go", caller=ANN) for _ in range(2)]
    for run, giver in zip(runs, (bob, Caller("eve", tenant="acme")), strict=True):
        rt.approve(run.approvals[0], by=giver, grant=True)
        rt.wait(run)
    if loss == "revoked":
        rt.users.revoke("bob", tenant="acme")
    else:
        rt.users.add("bob", tenant="acme", roles=["member"])
    assert [len(rt.grants(run.thread)) for run in runs] == [0, 1]
    again = Agent("clerk", model=ScriptedModel(lambda request: call(refund)), tools=[refund])
    waiting = rt.run(again, "Again", caller=ANN, thread=runs[0].thread)
    with pytest.raises(NotAllowed, match="bob"):
        rt.as_caller(bob).approve(waiting.approvals[0].id)
    assert paid == ["refund", "refund"]
