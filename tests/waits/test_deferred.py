import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from backstay import (
    Agent,
    Caller,
    Deferred,
    Flow,
    Happened,
    Hook,
    InvalidInput,
    NotAllowed,
    Replace,
    ResultWait,
    ToolContext,
    WaitTimeout,
    stores,
    tool,
    workflow,
)
from backstay.journal.postgres.batch import WriteBatch
from backstay.testing import ScriptedModel, call
from tests.waiting import until
from tests.waits.claims import DAY, claim_tool, clerk, echo

PAID = '{"paid":true,"amount":0}'


def test_a_result_from_another_runtime_continues_the_run_after_a_restart(runtime, either_store):
    filed = []
    agent = clerk(claim_tool(filed))
    first = runtime(agent, store=either_store)
    run = first.run(agent, "claim 7")
    (wait,) = run.waits
    assert (run.status, run.reason, run.approvals) == ("waiting", "result", ())
    assert isinstance(wait, ResultWait)
    assert (wait.key, wait.note, wait.metadata) == ("claim-7", "Filed.", {"carrier": "post"})
    assert (wait.tool, wait.arguments, wait.schema["required"]) == ("file_claim", {"order": "7"}, ["paid"])
    until(lambda: first.status().driving == 0)
    first.close()

    webhook = runtime(store=either_store, drive="none")
    assert webhook.resolve("claim-7", {"paid": True}) == "delivered"
    assert webhook.resolve("claim-7", {"paid": False}) == "duplicate"
    done = runtime(agent, store=either_store).wait(run)
    assert (done.output, done.waits, filed) == (PAID, (), ["7"])
    assert webhook.resolve("claim-7", {"paid": False}) == "duplicate"


def test_a_result_that_comes_before_its_wait_is_kept(runtime, either_store):
    said = []
    agent = clerk(claim_tool(during=lambda order: said.append(rt.resolve(f"claim-{order}", {"paid": True}))))
    rt = runtime(agent, store=either_store)
    run = rt.run(agent, "claim 7")
    assert (run.output, said) == (PAID, ["kept"])
    assert "run_waiting" not in [event.type for event in rt.events(run)]


def test_a_kept_result_lasts_seven_days(rt, skip_time):
    assert [rt.resolve(key, {"paid": True}) for key in ("claim-1", "claim-2", "claim-2")] == [
        "kept",
        "kept",
        "duplicate",
    ]
    skip_time(6 * DAY)
    assert rt.run(clerk(), "claim 1").output == PAID
    skip_time(2 * DAY)
    assert rt.run(clerk(), "claim 2").status == "waiting"


@pytest.mark.long
def test_racing_results_are_delivered_once(runtime, either_store):
    starts = {str(order): threading.Barrier(3) for order in range(12)}
    agent = clerk(claim_tool(during=lambda order: starts[order].wait()))
    worker, *webhooks = runtime(agent, store=either_store), *(runtime(store=either_store, drive="none") for _ in "ab")

    def answer(order, amount):
        starts[order].wait()
        return webhooks[amount].resolve(f"claim-{order}", {"paid": True, "amount": amount})

    with ThreadPoolExecutor(2) as pool:
        for order in starts:
            run = worker.start(agent, f"claim {order}")
            said = list(pool.map(answer, [order] * 2, [0, 1]))
            assert said.count("duplicate") == 1 and set(said) <= {"duplicate", "kept", "delivered"}
            assert worker.wait(run, until="end").output == f'{{"paid":true,"amount":{1 - said.index("duplicate")}}}'
            assert worker.export(run.thread).count('"call_resolved"') == 1


@pytest.mark.parametrize("has_agent", [True, False])
def test_a_result_of_the_wrong_type_is_refused_and_the_call_goes_on_waiting(runtime, has_agent):
    agent = clerk()
    rt = runtime(agent)
    run = rt.run(agent, "claim 7")
    other = rt if has_agent else runtime(drive="none")
    with pytest.raises(InvalidInput, match=r"does not fit file_claim \(paid: "):
        other.resolve("claim-7", {"paid": "perhaps"})
    assert other.resolve("claim-7", {"paid": True}) == "delivered"
    assert rt.wait(run).output == PAID


def test_a_result_that_only_the_worker_finds_wrong_makes_the_call_wait_again(rt):
    rt.resolve("claim-7", {"paid": True, "amount": 13})
    run = rt.run(clerk(), "claim 7")
    assert "never 13" in run.waits[0].rejected
    assert rt.resolve("claim-7", {"paid": True}) == "delivered"
    assert rt.wait(run).output == PAID


def test_an_error_fails_the_call(rt):
    run = rt.run(clerk(), "claim 7")
    rt.resolve("claim-7", error="No such parcel.")
    assert (rt.wait(run).output, rt.get(run).interrupted) == ("No such parcel.", ())
    assert rt.messages(run.thread)[2].outcome == "failed"


@pytest.mark.parametrize(
    "bad", [{"key": ""}, {"key": 7}, {"result": object()}, {"result": 1, "error": "x"}, {"error": " "}, {"error": 3}]
)
def test_bad_arguments_of_resolve_are_refused(rt, bad):
    with pytest.raises(InvalidInput):
        rt.resolve(**{"key": "k", **bad})
    assert rt.resolve("k") == "kept"


@pytest.mark.parametrize(
    "bad", [{"key": ""}, {"timeout": -1}, {"timeout": "1"}, {"timeout": float("nan")}, {"metadata": [1]}, {"note": 1}]
)
def test_a_bad_deferred_is_refused(bad):
    with pytest.raises(InvalidInput):
        Deferred(**bad)


def test_after_its_timeout_a_write_is_interrupted_and_a_late_result_is_its_outcome(runtime, either_store, skip_time):
    agent = clerk()
    rt = runtime(agent, store=either_store)
    run = rt.run(agent, "claim 7")
    skip_time(5 * DAY + 1)
    assert rt.resume(run).output.startswith("Interrupted: its result did not come in time.")
    assert [rt.resolve("claim-7", {"paid": True}) for _ in "ab"] == ["late", "duplicate"]
    assert [each.late_outcome for each in rt.get(run).interrupted] == ["ok"]
    rt.run(agent, "Any news?", thread=run.thread)
    assert 'it succeeded: {"paid":true}' in str(agent.model.requests[-1].messages)


def test_a_deadline_counts_while_no_worker_runs(runtime, skip_time):
    agent = clerk()
    with runtime(agent) as rt:
        run = rt.run(agent, "claim 7")
    skip_time(5 * DAY + 1)
    assert runtime(drive="none").resolve("claim-7", {"paid": True}) == "late"
    done = runtime(agent).wait(run)
    assert [each.late_outcome for each in done.interrupted] == ["ok"]
    assert "it succeeded" in done.output


def test_after_its_timeout_a_read_has_failed_and_the_next_wait_gets_the_late_result(rt, skip_time):
    agent = clerk(claim_tool(effect="read"))
    run = rt.run(agent, "claim 7")
    skip_time(5 * DAY + 1)
    assert (rt.wait(run).output, rt.get(run).interrupted) == ("Failed: its result did not come in time.", ())
    assert rt.resolve("claim-7", {"paid": True}) == "late"
    assert rt.run(agent, "claim 7").output == PAID


def test_a_late_result_answers_the_question_whether_a_call_happened(rt, skip_time):
    run = rt.run(clerk(claim_tool(on_interrupt="ask")), "claim 7")
    skip_time(5 * DAY + 1)
    (asked,) = rt.wait(run).approvals
    assert rt.resolve("claim-7", {"paid": True}) == "late"
    assert (rt.wait(run).output, rt.approval(asked).status) == ('{"paid":true}', "withdrawn")


def test_cancelling_interrupts_the_call_unless_its_result_has_come(runtime):
    agent = clerk()
    with runtime(agent) as rt:
        unanswered, answered = rt.run(agent, "claim 1"), rt.run(agent, "claim 2")
    rt = runtime(drive="none")
    rt.resolve("claim-2", {"paid": True})
    assert [len(rt.cancel(run).interrupted) for run in (unanswered, answered)] == [1, 0]
    assert rt.resolve("claim-1", error="Lost.") == "late"
    assert rt.get(unanswered).interrupted[0].late_outcome == "failed"


def test_result_hooks_see_the_note_and_the_result_and_nothing_gets_past_them(rt):
    agent = clerk(hooks=[Hook("result", lambda text: Replace(text.replace("4711", "#").upper()))])
    run, cancelled = rt.run(agent, "claim 1"), rt.run(agent, "claim 2")
    assert run.waits[0].note == "FILED."
    rt.cancel(cancelled)
    for key in ("claim-1", "claim-2"):
        rt.resolve(key, {"paid": True, "amount": 4711})
    assert rt.wait(run).output == '{"PAID":TRUE,"AMOUNT":#}'
    rt.run(agent, "Any news?", thread=cancelled.thread)
    assert 'amount\\":4711' in rt.export(run.thread, exact=True)
    for shown in (rt.export(run.thread), rt.export(cancelled.thread), str(agent.model.requests)):
        assert '":4711' not in shown


def test_a_hook_for_the_model_alone_also_keeps_back_the_result_of_a_cancelled_run(runtime):
    agent = clerk(hooks=[Hook("result", lambda text: Replace(text.replace("4711", "#")), model_only=True)])
    with runtime(agent) as rt:
        early, late = rt.run(agent, "claim 1"), rt.run(agent, "claim 2")
    with runtime(drive="none") as rt:
        rt.resolve("claim-1", {"paid": True, "amount": 4711})
        rt.cancel(early)
        rt.cancel(late)
        rt.resolve("claim-2", {"paid": True, "amount": 4711})
    rt = runtime(agent)
    for run in (early, late):
        rt.run(agent, "Any news?", thread=run.thread)
        sent = str(agent.model.requests[-1].messages)
        assert "could not be checked" in sent and "4711" not in sent


def test_a_key_names_one_open_wait_of_a_tenant(rt):
    agent = clerk()
    ours, theirs = (rt.run(agent, "claim 7", caller=Caller("ann", tenant=tenant)) for tenant in ("a", "b"))
    second = rt.run(agent, "claim 7", caller=Caller("bob", tenant="a"))
    assert "another call waits under the key 'claim-7'" in second.output and second.interrupted
    assert rt.resolve("claim-7", {"paid": True}, tenant="a") == "delivered"
    assert (rt.wait(ours).output, rt.get(theirs).status) == (PAID, "waiting")


@pytest.mark.parametrize(("is_cancelled", "resolution"), [(False, "delivered"), (True, "late")])
def test_a_result_for_a_tenants_key_is_refused_without_the_tenant(runtime, either_store, is_cancelled, resolution):
    agent = clerk()
    rt = runtime(agent, store=either_store)
    rt.run(agent, "claim 1", caller=Caller("ann", tenant="a"))
    run = rt.run(agent, "claim 7", caller=Caller("bob", tenant="b"))
    if is_cancelled:
        rt.cancel(run)
    with pytest.raises(InvalidInput, match=r"tenant 'b'.*again with tenant="):
        rt.resolve("claim-7", {"paid": False})
    assert rt.run(agent, "claim 7").status == "waiting"  # Nothing was kept.
    assert rt.resolve("claim-7", {"paid": False}) == "delivered"  # Now the key is also that of a run with no tenant.
    assert rt.resolve("claim-7", {"paid": True}, tenant="b") == resolution


def test_an_early_result_is_kept_although_another_tenant_has_its_key(rt):
    run = rt.run(clerk(), "claim 7", caller=Caller("ann", tenant="a"))
    assert rt.resolve("claim-7", {"paid": True}, tenant="b") == "kept"
    assert rt.as_caller(Caller("ops", roles=["admin"])).resolve("claim-7", {"paid": True}) == "kept"
    assert rt.get(run).status == "waiting"


@pytest.mark.parametrize("is_source_deleted", [False, True])
def test_a_fork_does_not_repeat_a_waiting_write_unasked(rt, is_source_deleted):
    filed = []
    agent = clerk(claim_tool(filed))
    first = rt.run(agent, "claim 7")
    fork = rt.fork(rt.run(agent, "Any news?", thread=first.thread, if_busy="overtake"))
    if is_source_deleted:
        rt.cancel(first)
        rt.delete(first.thread)
    again = rt.run(agent, "claim 7", thread=fork)
    assert ([each.kind for each in again.approvals], filed) == (["repeat"], ["7"])


def test_only_the_host_or_an_admin_of_the_tenant_resolves(rt):
    ann = Caller("ann", tenant="a", roles=["approver"])
    run = rt.run(clerk(), "claim 7", caller=ann)
    for key in ("claim-7", "unknown"):
        with pytest.raises(NotAllowed):
            rt.as_caller(ann).resolve(key, {"paid": True})
    stranger = rt.as_caller(Caller("eve", tenant="b", roles=["admin"]))
    with pytest.raises(NotAllowed):
        stranger.resolve("claim-7", {"paid": True}, tenant="a")
    assert (stranger.resolve("claim-7", {"paid": True}), stranger.waits()) == ("kept", [])
    assert rt.waits(tenant="a") == list(run.waits)
    assert rt.as_caller(Caller("ops", tenant="a", roles=["admin"])).resolve("claim-7", {"paid": True}) == "delivered"
    assert rt.wait(run).output == PAID


@pytest.mark.parametrize("how", ["resolved", "kept", "timed out"])
def test_a_subagent_waits(runtime, either_store, skip_time, how):
    boss = Agent("boss", model=ScriptedModel([call("clerk", task="claim 7"), echo]), tools=[clerk()])
    rt = runtime(boss, store=either_store)
    if how == "kept":
        rt.resolve("claim-7", {"paid": True})
        assert rt.run(boss, "Go").output == PAID
        return
    run = rt.run(boss, "Go")
    result, child = run.waits
    assert (run.reason, result.run, result.asked_by) == ("result", run.id, child.child)
    assert (child.kind, child.agent, child.asked_by) == ("subagent", "clerk", run.id)
    if how == "resolved":
        assert rt.resolve("claim-7", {"paid": True}) == "delivered"
        assert rt.wait(run).output == PAID
    else:
        skip_time(5 * DAY + 1)
        assert [each.tool for each in rt.resume(run).interrupted] == ["file_claim"]
        assert rt.resolve("claim-7", {"paid": True}) == "late"
        assert rt.get(run).interrupted[0].late_outcome == "ok"


@pytest.mark.parametrize(("effect", "at_once"), [("write", ["claim-1"]), ("read", ["claim-1", "claim-2"])])
def test_deferred_calls_keep_the_order_of_their_effect(rt, effect, at_once):
    script = [[call("file_claim", order="1"), call("file_claim", order="2")], "Done."]
    run = rt.run(Agent("clerk", model=ScriptedModel(script), tools=[claim_tool(effect=effect)]), "Go")
    assert sorted(wait.key for wait in run.waits) == at_once
    rt.resolve("claim-1", {"paid": True})
    assert [wait.key for wait in rt.wait(run).waits] == ["claim-2"]
    rt.resolve("claim-2", {"paid": True})
    assert rt.wait(run).output == "Done."


def test_reconcile_may_say_that_the_call_waits(rt):
    @tool
    def export(ctx: ToolContext) -> "Deferred[int] | str":
        """Start an export."""
        raise ConnectionResetError

    export.reconcile(lambda: Happened(Deferred()))
    run = rt.run(Agent("a", model=ScriptedModel([call("export"), echo]), tools=[export]), "Go")
    with pytest.raises(InvalidInput):
        rt.resolve(run.waits[0].key, "many")
    rt.resolve(run.waits[0].key, 3)
    assert rt.wait(run).output == "3"


def test_a_write_that_defers_after_its_own_timeout_still_gets_its_outcome(rt):
    release = threading.Event()
    run = rt.run(clerk(claim_tool(during=lambda _: release.wait(), timeout=0.05)), "claim 7")
    release.set()
    assert rt.resolve("claim-7", {"paid": True}) in ("kept", "late")
    until(lambda: rt.get(run).interrupted[0].late_outcome == "ok")


def test_on_wait_is_only_for_a_person_and_on_any_wait_for_every_wait(runtime):
    for_person, for_any, ended = [], [], []
    rt = runtime(on_wait=for_person.append, on_any_wait=for_any.append, on_end=ended.append)
    run = rt.run(clerk(claim_tool(approval=True)), "claim 7")
    assert run.waits == run.approvals
    until(lambda: for_person and for_any)
    rt.approve(run.approvals[0], by="ops")
    until(lambda: len(for_any) == 2)
    with pytest.raises(WaitTimeout):
        rt.wait(run, timeout=0.01, until="person")
    rt.resolve(for_any[1].waits[0].key, {"paid": True})
    until(lambda: ended)
    assert [each.reason for each in for_person] == ["approval"]


def test_deleting_a_thread_frees_its_keys(rt):
    run = rt.cancel(rt.run(clerk(), "claim 7"))
    rt.delete(run.thread)
    assert rt.resolve("claim-7", {"paid": True}) == "kept"


def test_an_early_result_of_the_wrong_type_does_not_cost_the_right_one(rt):
    early = ["working on it", {"paid": True}, {"paid": False}]
    assert [rt.resolve("claim-7", each) for each in early] == ["kept", "duplicate", "duplicate"]
    assert rt.run(clerk(), "claim 7").output == PAID


def test_waits_and_kept_results_move_with_their_store(runtime, store, postgres_store):
    agent = clerk()
    with runtime(agent) as rt:
        run = rt.run(agent, "claim 7")
        rt.resolve("claim-8", {"paid": True})
    stores.migrate(store, postgres_store)
    rt = runtime(agent, store=postgres_store)
    assert rt.resolve("claim-7", {"paid": True}) == "delivered"
    assert (rt.wait(run).output, rt.run(agent, "claim 8").output) == (PAID, PAID)


def test_a_workflow_goes_on_waiting_after_an_early_result_of_the_wrong_type(rt):
    @workflow
    async def count(flow: Flow, key: str) -> int:
        return await flow.wait_for(key, type=int)

    rt.resolve("parcels", "many")
    run = rt.run(count, "parcels")
    assert "integer" in run.waits[0].rejected
    assert (rt.resolve("parcels", 3), rt.wait(run).output) == ("delivered", 3)


def test_no_wait_takes_the_store_wide_lock(runtime, postgres_store, monkeypatch):
    named, lock = [], WriteBatch.lock

    def noted(batch, owner):
        named.extend(task.locks for task in batch._tasks)
        lock(batch, owner)

    agent = clerk()
    rt = runtime(agent, store=postgres_store)
    monkeypatch.setattr(WriteBatch, "lock", noted)
    rt.resolve("claim-1", {"paid": True})
    kept, delivered, late = (rt.run(agent, f"claim {order}") for order in (1, 2, 3))
    rt.cancel(late)
    assert [rt.resolve(key, {"paid": True}) for key in ("claim-2", "claim-3")] == ["delivered", "late"]
    assert (kept.output, rt.wait(delivered).output) == (PAID, PAID)
    assert named and None not in named
