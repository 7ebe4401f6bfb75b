import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from backstay import Agent, ApprovalClosed, Caller, InvalidInput, NotFound, ToolContext, ask_user, tool
from backstay.testing import ScriptedModel, call
from tests.guard.shop import REFUND, approved, outcomes, results
from tests.waiting import until

DAY = 86_400


def test_an_approval_says_all_about_its_call_and_records_its_decision(rt, shop):
    shop.tools[2].preview(lambda cents: f"Pay back ${cents / 100:.2f}")
    ann, began = Caller("ann", ["customer"], "acme"), datetime.now(UTC)
    run = rt.run(shop.agent(REFUND, approval_timeout=DAY), "Go", caller=ann)
    (asked,) = run.approvals
    assert (run.status, run.reason, shop.done, rt.approvals()) == ("waiting", "approval", [], [asked])
    assert (asked.run, asked.kind, asked.tool, asked.caller) == (run.id, "call", "refund", ann)
    assert (asked.arguments, asked.preview) == ({"order": "7", "cents": 500}, "Pay back $5.00")
    assert (asked.deadline - asked.asked_at).total_seconds() == pytest.approx(DAY, abs=10)

    assert approved(rt, run).output == "Done"
    (decided,) = rt.approvals(run)
    assert (decided.status, decided.decided_by, shop.done) == ("approved", Caller("ops"), ["refund 7 500"])
    assert began <= decided.decided_at <= datetime.now(UTC)
    assert rt.approvals() == []


def test_an_approver_sees_the_arguments_that_the_model_left_to_their_defaults(rt, shop):
    run = rt.run(shop.agent(call("shell", command="ls")), "Go")
    assert run.approvals[0].arguments == {"command": "ls", "folder": "."}


@pytest.mark.parametrize(("divisor", "status"), [(1000, "completed"), (1, "waiting"), (0, "waiting")])
def test_a_predicate_chooses_which_calls_ask_and_asks_if_it_raises(rt, shop, divisor, status):
    @tool(approval=lambda cents: cents / divisor > 1)
    def pay(cents: int):
        """Pay."""

    assert rt.run(shop.agent(call("pay", cents=500), tools=pay), "Go").status == status


@pytest.mark.parametrize("given_to", ["agent", "run"])
@pytest.mark.parametrize(
    ("mode", "asked"),
    [("declared", ["refund"]), ("writes", ["note", "refund"]), ("always", ["look", "note", "refund"])],
)
def test_a_mode_adds_questions_and_takes_none_away(rt, shop, given_to, mode, asked):
    agent = shop.agent(
        [call("look"), call("note", text="a"), REFUND], approval=mode if given_to == "agent" else "declared"
    )
    run = rt.run(agent, "Go", approval=mode if given_to == "run" else "declared")
    assert [each.tool for each in run.approvals] == asked


@pytest.mark.parametrize(("own", "added"), [("read-only", "declared"), ("always", "read-only")])
def test_read_only_neither_offers_nor_runs_a_write(rt, shop, own, added):
    agent = shop.agent([call("note", text="a"), REFUND], approval=own)
    run = rt.run(agent, "Go", approval=added)
    assert [each.name for each in agent.model.requests[0].tools] == ["look"]
    assert (outcomes(rt, run), shop.done) == (["denied", "denied"], [])


def test_a_runs_mode_holds_in_another_runtime(runtime, shop):
    agent = shop.agent(call("note", text="a"))
    run = runtime(drive="none").start(agent, "Go", approval="writes")
    assert runtime(agent).wait(run).status == "waiting"


def test_each_answer_is_used_once_across_restarts(runtime, shop):
    rounds = [line for n in "123" for line in (call("note", text=n), call("refund", order=n, cents=1))]
    with runtime() as rt:
        run = rt.run(shop.agent(*rounds), "Go")
    for _ in range(3):
        with runtime(shop.agent(*rounds)) as rt:
            run = approved(rt, run)
    assert run.output == "Done"
    assert shop.done == ["note 1", "refund 1 1", "note 2", "refund 2 1", "note 3", "refund 3 1"]


def test_the_stored_call_runs_and_the_model_is_not_asked_for_it_again(runtime, shop):
    with runtime() as rt:
        run = rt.run(shop.agent(call("refund", order="a", cents=1)), "Go")
    runtime(drive="none").approve(run.approvals[0].id, by="ops")
    changed = shop.agent(call("refund", order="b", cents=1))
    assert runtime(changed, drive="own").resume(run).output == "Done"
    assert (shop.done, len(changed.model.requests)) == (["refund a 1"], 1)


def test_gated_calls_start_in_call_order_once_all_are_decided(runtime, shop):
    agent = shop.agent([call("refund", order=order, cents=1) for order in "abc"])
    with runtime(agent) as rt:
        run = rt.run(agent, "Go")
        a, b, c = run.approvals
        rt.approve(c.id, by="ops")
        rt.approve(a.id, by="ops")
    rt = runtime(agent)
    assert (rt.wait(run).approvals, shop.done) == ((b,), [])
    rt.deny(b.id, by="ops", reason="Too old.")
    assert rt.wait(run).output == "Done"
    assert (shop.done, outcomes(rt, run)) == (["refund a 1", "refund c 1"], ["ok", "denied", "ok"])
    assert "Too old." in agent.model.requests[-1].messages[-2].text


def test_edited_arguments_are_validated_and_the_model_is_told(rt, shop):
    run = rt.run(shop.agent(REFUND), "Go")
    with pytest.raises(InvalidInput, match=r"cents.*still pending"):
        approved(rt, run, args={"order": "7", "cents": "plenty"})
    approved(rt, run, args={"order": "7", "cents": 250})
    assert shop.done == ["refund 7 250"]
    assert "approver changed" in (told := results(rt, run)[0].text)
    assert "250" in told


def test_a_bad_edit_from_a_runtime_without_the_tool_runs_nothing(runtime, shop):
    rt = runtime()
    run = rt.run(shop.agent(REFUND), "Go")
    runtime(drive="none").approve(run.approvals[0].id, by="ops", args={"cents": "plenty"})
    assert (outcomes(rt, rt.wait(run)), shop.done) == (["not_started"], [])
    assert "approver changed" in results(rt, run)[0].text


def test_a_deadline_denies_though_nothing_was_running(runtime, shop, clock):
    agent = shop.agent(REFUND, approval_timeout=DAY)
    with runtime() as rt:
        run = rt.run(agent, "Go")
    clock(time.time() + 2 * DAY)
    desk = runtime(drive="none")
    assert desk.approvals() == []
    with pytest.raises(ApprovalClosed, match="deadline"):
        approved(desk, run)
    assert runtime(agent).wait(run).output == "Done"
    assert (outcomes(desk, run), desk.approvals(run)[0].status, shop.done) == (["denied"], "expired", [])


def test_of_racing_decisions_one_counts(runtime, shop):
    rt, desks, line = runtime(), [runtime(drive="none") for _ in range(4)], threading.Barrier(4)
    run = rt.run(shop.agent(REFUND), "Go")

    def decide(n):
        line.wait()
        try:
            return (desks[n].approve if n % 2 else desks[n].deny)(run.approvals[0].id, by=f"p{n}")
        except ApprovalClosed as error:
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(decide, range(4)))
    (won,) = (each for each in answers if not isinstance(each, str))
    assert all(f"{won.decided_by.id} already {won.status}" in each for each in answers if each is not won)
    assert rt.wait(run).output == "Done"
    assert len(shop.done) == (won.status == "approved")


def test_a_decision_on_a_cancelled_run_runs_nothing_and_says_why(rt, shop):
    run = rt.run(shop.agent(REFUND), "Go")
    assert rt.cancel(run).status == "cancelled"
    with pytest.raises(ApprovalClosed, match="cancelled"):
        approved(rt, run)
    assert (outcomes(rt, run), rt.approvals(), shop.done) == (["not_started"], [], [])


def test_a_decision_that_makes_no_sense_leaves_the_approval_pending(rt, shop):
    (asked,) = rt.run(shop.agent(REFUND), "Go").approvals
    with pytest.raises(NotFound):
        rt.approve("approval_0", by="ops")
    with pytest.raises(InvalidInput, match="by="):
        rt.approve(asked.id)
    with pytest.raises(InvalidInput, match="approve"):
        rt.answer(asked.id, True, by="ops")
    with pytest.raises(InvalidInput, match="command"):
        rt.approve(asked.id, by="ops", grant="git")
    assert rt.approvals() == [asked]


def test_a_grant_covers_its_tool_in_its_thread_until_revoked(runtime, shop):
    agent = shop.agent(REFUND, REFUND, "Done", REFUND, "Done", REFUND)
    with runtime() as rt:
        assert approved(rt, rt.run(agent, "Go", thread="t"), grant=True).output == "Done"
    rt = runtime()
    assert rt.run(agent, "Again", thread="t").output == "Done"
    assert rt.run(agent, "Elsewhere").status == "waiting"
    (grant,) = rt.grants("t")
    assert (grant.tool, grant.prefix, grant.by.id) == ("refund", None, "ops")
    rt.revoke(grant.id, by="ops")
    assert (rt.run(agent, "Once more", thread="t").status, rt.grants("t"), len(shop.done)) == ("waiting", [], 3)


def test_a_prefix_grant_covers_only_simple_commands_that_start_so(rt, shop):
    others = ["git push", "git statuses", "git status; ls", "git status && ls", "git status $(ls)", "git status > a"]
    asking = [*(call("shell", command=each) for each in others), call("shell", command="git status", folder="/")]
    agent = shop.agent(call("shell", command="git status"), [call("shell", command="git status -s"), *asking])
    run = approved(rt, rt.run(agent, "Go"), grant="git status")
    assert shop.done == ["git status", "git status -s"]
    assert [each.arguments["command"] for each in run.approvals] == [*others, "git status"]


def test_a_prefix_that_ends_with_a_dollar_covers_no_further_words(rt, shop):
    agent = shop.agent(*(call("shell", command=each) for each in ("git push", "git  push", "git push --force")))
    run = approved(rt, rt.run(agent, "Go"), grant="git push $")
    assert shop.done == ["git push", "git  push"]
    assert run.approvals[0].arguments["command"] == "git push --force"


def test_a_prefix_grant_does_not_cover_a_default_that_has_changed(rt, shop):
    @tool(approval=True)
    def shell(command: str, folder: str = "/") -> None:
        """Note a command."""

    listing = call("shell", command="ls")
    first = approved(rt, rt.run(shop.agent(listing), "Go"), grant="ls")
    shop.tools = [shell]
    run = rt.run(shop.agent(listing, listing, listing), "Again", thread=first.thread)
    assert run.approvals[0].arguments == {"command": "ls", "folder": "/"}


def flaky_payment(keys, **settings):
    """Its first call times out."""

    @tool(timeout=0.3, **settings)
    async def pay(ctx: ToolContext, order: str, memo: str = ""):
        """Pay."""
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            await asyncio.Event().wait()

    return pay


@pytest.mark.parametrize(
    ("same_call", "second", "asks", "same_key"),
    [
        (None, {"memo": "a", "order": "7"}, True, True),
        (["order"], {"order": "7", "memo": "reworded"}, True, False),
        (None, {"order": "7", "memo": "reworded"}, False, False),
        (["order"], {"order": "8", "memo": "a"}, False, False),
    ],
)
def test_a_repeat_of_an_interrupted_call_asks(rt, shop, same_call, second, asks, same_key):
    keys = []
    script = call("pay", order="7", memo="a"), "Done", call("pay", second)
    agent = shop.agent(*script, tools=flaky_payment(keys, same_call=same_call))
    assert [each.tool for each in rt.run(agent, "Go", thread="t").interrupted] == ["pay"]
    run = rt.run(agent, "Again", thread="t")
    assert [each.kind for each in run.approvals] == ["repeat"] * asks
    assert (approved(rt, run) if asks else run).output == "Done"
    assert (len(keys), keys[0] == keys[1]) == (2, same_key)


def test_an_identical_idempotent_call_is_repeated_under_its_key_without_asking(rt, shop):
    keys = []
    run = rt.run(shop.agent(*[call("pay", order="7")] * 2, tools=flaky_payment(keys, effect="idempotent")), "Go")
    assert (outcomes(rt, run), keys) == (["interrupted", "ok"], [keys[0]] * 2)


def test_a_repeat_asks_in_a_fork_too(rt, shop):
    agent = shop.agent(call("pay", order="7"), "Done", call("pay", order="7"), tools=flaky_payment([]))
    rt.run(agent, "Go", thread="t")
    fork = rt.fork(rt.cancel(rt.run(agent, "Again", thread="t")))
    assert [each.kind for each in rt.run(agent, "Again", thread=fork).approvals] == ["repeat"]


def test_a_grant_does_not_cover_a_repeat(rt, shop):
    agent = shop.agent(*[call("pay", order="7")] * 2, tools=flaky_payment([], approval=True))
    assert approved(rt, rt.run(agent, "Go"), grant=True).approvals[0].kind == "repeat"


def test_the_model_is_told_of_an_edit_to_a_call_that_is_then_interrupted(rt, shop):
    agent = shop.agent(call("pay", order="7"), tools=flaky_payment([], approval=True))
    (result,) = results(rt, approved(rt, rt.run(agent, "Go"), args={"order": "eight"}))
    assert (result.outcome, "eight" in result.text) == ("interrupted", True)


def test_ask_user_waits_for_an_answer_across_a_restart(runtime):
    agent = Agent("a", model=ScriptedModel([call(ask_user, question="Which?"), "Done"]), tools=[ask_user])
    with runtime() as rt:
        run = rt.run(agent, "Go")
    rt, (asked,) = runtime(agent), run.approvals
    assert (asked.kind, asked.arguments["question"]) == ("question", "Which?")
    with pytest.raises(InvalidInput, match="answer"):
        rt.approve(asked.id, by="ann")
    rt.answer(asked.id, "The blue one", by="ann")
    assert (rt.wait(run).output, results(rt, run)[0].text) == ("Done", "The blue one")


def test_the_host_hears_of_each_wait_and_of_the_end_and_may_decide_from_there(runtime, shop):
    heard = []

    def on_wait(run):
        heard.append(run.approvals[0].arguments["order"])
        rt.approve(run.approvals[0].id, by="bot")

    rt = runtime(on_wait=on_wait, on_end=lambda run: heard.append(run.output))
    rt.start(shop.agent(REFUND, call("refund", order="8", cents=1)), "Go")
    until(lambda: len(heard) == 3)
    assert heard == ["7", "8", "Done"]


def test_a_callback_that_raises_is_called_again(runtime, shop):
    heard = []

    def on_wait(run):
        heard.append(run.approvals)
        if len(heard) == 1:
            raise ConnectionError

    run = runtime(on_wait=on_wait).run(shop.agent(REFUND), "Go")
    until(lambda: len(heard) == 2)
    assert heard == [run.approvals] * 2
