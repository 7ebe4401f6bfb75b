import contextlib
import json

import pytest

from backstay import AsyncRuntime, Caller, CallRequest, NotAllowed, NotFound, Rule, Rules, Runtime, ask_user
from backstay.testing import call
from tests.guard.shop import REFUND, approved, outcomes, results

ANN = Caller("ann", ["customer"], "acme")
BOSS = Caller("boss", ["finance"], "acme")
NOTE = call("note", text="a")
FINANCE_DECIDES = Rules(Rule("allow", tool="refund", approvers="finance"))


def test_a_policy_sees_who_calls_what_and_its_denial_is_told_and_recorded(runtime, shop):
    seen = []
    rt = runtime(policy=lambda request: seen.append(request) or ("deny", "Not today."))
    run = rt.run(shop.agent(call("look")), "Go", caller=ANN)
    assert seen == [CallRequest(ANN, "support", "look", "read", {"order": "7"})]
    (event,) = (each for each in rt.events(run) if each.type == "call_failed")
    assert (event.tool, event.outcome, event.result, shop.done) == ("look", "denied", results(rt, run)[0].text, [])
    assert "Not today." in event.result
    assert "denied" in [json.loads(line).get("outcome") for line in rt.export(run.thread).splitlines()]


async def allows(request):
    return "allow"


@pytest.mark.parametrize("policy", [lambda _: 1 / 0, lambda _: None, lambda _: True, lambda _: "Allow", lambda _: ()])
def test_a_policy_that_raises_or_gives_no_verdict_denies(runtime, shop, policy):
    rt = runtime(policy=policy)
    assert (outcomes(rt, rt.run(shop.agent(NOTE), "Go")), shop.done) == (["denied"], [])


def test_allow_does_not_switch_off_a_tools_own_request(runtime, shop):
    run = runtime(policy=allows).run(shop.agent(NOTE, REFUND), "Go")
    assert (run.status, shop.done) == ("waiting", ["note a"])


def test_rules_go_by_role_tenant_tool_and_arguments(runtime, shop):
    rules = Rules(
        Rule("deny", tenant="blocked"),
        Rule("allow", role="finance"),
        Rule("allow", tool="note", args={"text": "public *"}),
        Rule("ask", tool="note", reason="It may be private."),
    )
    rt, agent = runtime(policy=rules), shop.agent([call("note", text="public a"), NOTE])
    assert outcomes(rt, rt.run(agent, "Go", caller=Caller("x", ["finance"], "blocked"))) == ["denied", "denied"]
    assert outcomes(rt, rt.run(agent, "Go", caller=BOSS)) == ["ok", "ok"]
    (asked,) = rt.run(agent, "Go", caller=ANN).approvals
    assert (asked.arguments, asked.preview) == ({"text": "a"}, "It may be private.")


def test_tools_that_a_caller_can_never_use_are_not_shown(runtime, shop):
    rules = Rules(Rule("allow", tool="look"), Rule("allow", tool="note", args={"text": "a"}), default="deny")
    rt, agent = runtime(policy=rules), shop.agent([REFUND, call("refnud")])
    run = rt.run(agent, "Go")
    assert [each.name for each in agent.model.requests[0].tools] == ["look", "note"]
    assert outcomes(rt, run) == ["denied", "not_started"]
    assert "refund" not in results(rt, run)[1].text


@pytest.mark.parametrize("how", [{}, {"grant": True}, {"args": {"order": "7", "cents": 1}}])
def test_the_policy_has_the_last_word_after_a_wait(runtime, shop, how):
    agent = shop.agent(REFUND)
    with runtime() as rt:
        run = rt.run(agent, "Go")
    rt = runtime(agent, policy=lambda request: "deny")
    assert (outcomes(rt, approved(rt, run, **how)), shop.done) == (["denied"], [])


def test_the_policy_sees_edited_arguments(runtime, shop):
    rt = runtime(policy=Rules(Rule("deny", tool="refund", args={"cents": {"gt": 1000}})))
    run = approved(rt, rt.run(shop.agent(REFUND), "Go"), args={"order": "7", "cents": 5000})
    assert (outcomes(rt, run), shop.done) == (["denied"], [])


def test_only_a_named_role_of_the_same_tenant_decides(runtime, shop):
    rt = runtime(policy=FINANCE_DECIDES)
    run = rt.run(shop.agent(REFUND), "Go", caller=ANN)
    for outsider in ("ops", ANN, Caller("boss", ["finance"], "other")):
        with pytest.raises(NotAllowed):
            approved(rt, run, by=outsider)
    with pytest.raises(NotAllowed):
        rt.as_caller(ANN).approve(run.approvals[0].id)
    assert rt.as_caller(Caller("boss", ["finance"], "other")).approvals() == []
    (asked,) = rt.as_caller(BOSS).approvals()
    rt.as_caller(BOSS).approve(asked.id)
    assert (rt.wait(run).output, shop.done) == ("Done", ["refund 7 500"])


def test_an_approval_given_where_the_policy_is_unknown_is_checked_before_the_call(runtime, shop):
    rt, desk = runtime(policy=FINANCE_DECIDES), runtime(drive="none")
    run = approved(desk, rt.run(shop.agent(REFUND), "Go", caller=ANN), by=ANN)
    assert (run.status, shop.done) == ("waiting", [])
    assert "not allowed" in run.approvals[0].preview


def test_an_edit_by_someone_who_may_not_decide_is_dropped(runtime, shop):
    rt, desk = runtime(policy=FINANCE_DECIDES), runtime(drive="none")
    run = approved(desk, rt.run(shop.agent(REFUND), "Go", caller=ANN), by=ANN, args={"order": "7", "cents": 9999})
    assert run.approvals[0].arguments["cents"] == 500


def test_a_grant_reaches_no_further_than_its_givers_authority(runtime, shop):
    rt = runtime(policy=Rules(Rule("ask", tool="refund", args={"cents": {"gt": 1000}}, approvers="finance")))
    agent = shop.agent(REFUND, REFUND, call("refund", order="7", cents=5000))
    run = approved(rt, rt.run(agent, "Go", caller=ANN), by=ANN, grant=True)
    assert (run.status, shop.done) == ("waiting", ["refund 7 500"] * 2)


def test_callers_answer_their_own_questions_whoever_the_approvers_are(runtime, shop):
    mine = runtime(policy=Rules(Rule("allow", approvers="finance"))).as_caller(ANN)
    run = mine.run(shop.agent(call(ask_user, question="Which?"), tools=ask_user), "Go")
    mine.answer(run.approvals[0].id, "This")
    assert mine.wait(run).output == "Done"


def test_a_thread_belongs_to_its_caller_even_for_the_host(rt, shop):
    rt.run(shop.agent(), "Go", thread="t", caller="ann")
    with pytest.raises(NotFound):
        rt.run(shop.agent("Done"), "Go", thread="t", caller="bob")


# What a view must not find, given Ann's waiting `run` and her `grant`.
MISSING = {
    "wait": lambda view, run, **_: view.wait(run),
    "get": lambda view, run, **_: view.get(run.id),
    "events": lambda view, run, **_: list(view.events(run)),
    "send": lambda view, run, **_: view.send(run, "Hello"),
    "cancel": lambda view, run, **_: view.cancel(run),
    "resume": lambda view, run, **_: view.resume(run),
    "approvals": lambda view, run, **_: view.approvals(run),
    "approve": lambda view, run, **_: view.approve(run.approvals[0].id),
    "deny": lambda view, run, **_: view.deny(run.approvals[0].id),
    "answer": lambda view, run, **_: view.answer(run.approvals[0].id, True),
    "grants": lambda view, run, **_: view.grants(run.thread),
    "revoke": lambda view, grant, **_: view.revoke(grant.id),
    "messages": lambda view, run, **_: view.messages(run.thread),
    "export": lambda view, run, **_: view.export(run.thread),
    "delete": lambda view, run, **_: view.delete(run.thread),
    "actions": lambda view, run, **_: view.actions(run),
    "undo": lambda view, run, **_: view.undo(run),
    "redo": lambda view, run, **_: view.redo(run),
    "rewind": lambda view, run, **_: view.rewind(run),
    "fork": lambda view, run, **_: view.fork(run),
    "prompt": lambda view, run, **_: view.prompt(run),
    "compact": lambda view, run, **_: view.compact(run.thread),
    "rename": lambda view, run, **_: view.rename(run.thread, "Mine"),
    "feedback": lambda view, run, **_: view.feedback(run, score=0),
    "approval": lambda view, run, **_: view.approval(run.approvals[0].id),
    "may_approve": lambda view, run, **_: view.may_approve(run.approvals),
    "pending_calls": lambda view, run, **_: view.pending_calls(run),
    "diff": lambda view, run, **_: view.diff(run),
    "files": lambda view, run, **_: view.files(run.thread),
    "read_file": lambda view, run, **_: view.read_file(run.thread, "notes.txt"),
    "message_page": lambda view, run, **_: view.message_page(run.thread),
    "thread": lambda view, run, **_: view.thread(run.thread),
    "timeline": lambda view, run, **_: view.timeline(run),
    "details": lambda view, run, **_: view.details([run]),
    "undo_options": lambda view, run, **_: view.undo_options(run),
    "thread_choices": lambda view, run, **_: view.thread_choices(run.thread),
    "approval_contexts": lambda view, run, **_: view.approval_contexts(run.approvals),
}
EMPTY = {
    "actions": lambda view, run: view.actions(),
    "approvals": lambda view, run: view.approvals(),
    "runs": lambda view, run: view.runs() + view.runs(thread=run.thread) + view.runs(group="g"),
    "threads": lambda view, run: view.threads() + view.threads(search="Go"),
    "usage": lambda view, run: view.usage().steps + view.usage(group="g").steps,
    "status": lambda view, run: view.status().runs,
}
AS_ANN = {
    "run": lambda view, agent: view.run(agent, "Go", caller=ANN),
    "start": lambda view, agent: view.start(agent, "Go", caller=ANN),
    "map": lambda view, agent: view.map(agent, ["Go"], caller=ANN),
    "create_thread": lambda view, agent: view.create_thread(caller=ANN),
    "runs": lambda view, agent: view.runs(caller=ANN),
    "threads": lambda view, agent: view.threads(caller=ANN),
    "usage": lambda view, agent: view.usage(caller=ANN),
    "as_caller": lambda view, agent: view.as_caller(ANN),
}
HOST_ONLY = {
    "checkout": lambda view, run, folder: view.checkout(run, folder / "files"),
    "gc": lambda view, run, folder: view.gc(),
    "export": lambda view, run, folder: view.export(run.thread, folder / "thread.jsonl"),
    "users": lambda view, run, folder: view.users.list(),
    "add_usage": lambda view, run, folder: view.add_usage(agent="a", model="m", steps=1),
    "check_store": lambda view, run, folder: view.check_store(),
    "complete_id": lambda view, run, folder: view.complete_id("run", run.id[:10]),
    "configure": lambda view, run, folder: view.configure(None),
    "options": lambda view, run, folder: view.options,
    "last_changed": lambda view, run, folder: view.last_changed(),
    "reply_calls": lambda view, run, folder: view.reply_calls(run, 1),
    "request": lambda view, run, folder: view.request(run),
    "sent_messages": lambda view, run, folder: view.sent_messages(run),
    "wait_closed": lambda view, run, folder: view.wait_closed(),
}
HARMLESS = {"open", "close", "ping"}
# These take no id of another caller's. They are about the view's own caller, or make a new runtime.
NOT_ABOUT_OTHERS = {"has_role", "require_role", "limits", "service", "from_options"}
ONLY_SYNC = {"asynchronous", "submit"}
TRIED_ELSEWHERE = {"memory", "agents", "schedules", "skills", "learning", "uploads"}  # in tests/server/test_walk.py
TRIED_ELSEWHERE |= {"resolve", "waits"}  # in tests/waits
TRIED_ELSEWHERE |= {"operations", "erase"}  # in tests/operations


@pytest.mark.parametrize("kind", [Runtime, AsyncRuntime])
def test_every_public_method_is_tried_by_a_stranger(kind):
    public = {name for name in dir(kind) if not name.startswith("_")}
    tried = {*MISSING, *EMPTY, *AS_ANN, *HOST_ONLY, *HARMLESS, *NOT_ABOUT_OTHERS, *TRIED_ELSEWHERE}
    assert public == (tried | ONLY_SYNC if kind is Runtime else tried)


@pytest.mark.parametrize(
    "stranger",
    [Caller("bob", ["customer"], "acme"), Caller("ann", ["finance"], "other"), Caller("ann", ["finance"])],
    ids=["same tenant", "other tenant", "no tenant"],
)
def test_a_stranger_sees_and_changes_nothing(runtime, shop, stranger):
    rt, agent = runtime(policy=FINANCE_DECIDES), shop.agent(call("shell", command="ls"), REFUND)
    run = approved(rt, rt.as_caller(ANN).run(agent, "Go", thread="t", group="g"), grant=True)
    view, (grant,), before = rt.as_caller(stranger), rt.grants(run.thread), rt.export(run.thread)
    for name in HARMLESS:
        getattr(view, name)()
    for attempt in MISSING.values():
        with pytest.raises(NotFound):
            attempt(view, run=run, grant=grant)
    for name, look in EMPTY.items():
        assert not look(view, run), name
        assert look(rt.as_caller(ANN), run), name
    for attempt in AS_ANN.values():
        with pytest.raises(NotAllowed):
            attempt(view, agent)
    for if_busy in ("queue", "steer", "cancel"):
        with pytest.raises(NotFound if stranger.tenant == "acme" else ValueError):
            view.start(agent, "Go", thread=run.thread, if_busy=if_busy)
    assert rt.export(run.thread) == before


@pytest.mark.parametrize("method", HOST_ONLY)
def test_no_view_reaches_what_is_only_for_the_host(rt, shop, tmp_path, method):
    mine = rt.as_caller(ANN)
    with pytest.raises(NotAllowed):
        HOST_ONLY[method](mine, mine.run(shop.agent(), "Go"), tmp_path)


def test_a_view_cannot_take_other_roles_or_decide_in_anothers_name(rt, shop):
    mine = rt.as_caller(ANN)
    with pytest.raises(NotAllowed):
        mine.run(shop.agent(), "Go", caller=Caller("ann", ["finance"], "acme"))
    with pytest.raises(NotAllowed):
        approved(mine, mine.run(shop.agent(REFUND), "Go"), by=BOSS)


def test_tenants_may_choose_the_same_ids(rt, shop):
    views = [rt.as_caller(Caller("ann", tenant=tenant)) for tenant in ("acme", "other")]
    for n, view in enumerate(views):
        view.run(shop.agent(), f"Prompt {n}", run_id="r", thread="t")
    assert [(view.get("r").title, len(view.messages("t"))) for view in views] == [("Prompt 0", 2), ("Prompt 1", 2)]


def of_acme(rt, name, *roles):
    return rt.as_caller(Caller(name, roles, "acme"))


@pytest.mark.parametrize(
    ("policy", "roles", "own", "anothers"),
    [
        (None, [], "sees", "blind"),
        (None, ["viewer"], "sees", "blind"),
        (None, ["member"], "sees", "blind"),
        (None, ["viewer", "approver"], "approves", "approves"),
        (None, ["admin"], "approves", "approves"),
        (FINANCE_DECIDES, ["viewer", "finance"], "sees", "blind"),
        (FINANCE_DECIDES, ["member", "finance"], "approves", "approves"),
        (FINANCE_DECIDES, ["approver"], "sees", "blind"),
        (FINANCE_DECIDES, ["admin"], "sees", "sees"),
    ],
)
def test_roles_say_who_approves_unless_a_rule_names_approvers(runtime, shop, policy, roles, own, anothers):
    rt = runtime(policy=policy)
    view, agent = of_acme(rt, "bea", *roles), shop.agent(REFUND)
    for owner, expected in (("bea", own), ("ann", anothers)):
        (approval,) = rt.run(agent, "Go", caller=Caller(owner, tenant="acme")).approvals
        found = "sees" if approval in view.approvals() else "blind"
        with contextlib.suppress(NotAllowed, NotFound):
            found = view.approve(approval).status and "approves"
        assert found == expected


def test_an_admin_oversees_their_tenant_but_speaks_in_no_thread_of_another(rt, shop):
    agent, admin = shop.agent(REFUND), of_acme(rt, "root", "admin")
    run = rt.run(agent, "Go", caller=ANN)
    rt.run(agent, "Go", caller=Caller("ann", tenant="other"))
    assert admin.runs() == admin.threads() == []
    assert admin.runs(everyone=True) == admin.runs(thread=run.thread) == [admin.get(run.id)]
    assert [each.id for each in admin.threads(everyone=True, search="go")] == [run.thread]
    for speak in (lambda: admin.send(run, "Refund more"), lambda: admin.fork(run), lambda: admin.compact(run.thread)):
        with pytest.raises(NotAllowed):
            speak()
    with pytest.raises(NotFound):
        admin.start(agent, "More", thread=run.thread)
    with pytest.raises(NotFound):
        of_acme(rt, "bea", "approver").get(run.id)
    with pytest.raises(NotAllowed):
        of_acme(rt, "bea", "approver").runs(everyone=True)
    assert admin.cancel(run).status == "cancelled"
    admin.delete(run.thread)
    assert len(rt.threads()) == 1
