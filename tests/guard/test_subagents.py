import asyncio
import json
import threading
import time

import msgspec
import pydantic
import pytest

from backstay import Agent, Budget, Caller, Price, Rule, Rules, SpendLimit, ToolContext, Use, tool
from backstay.testing import ScriptedModel, call
from tests.guard.shop import REFUND, approved, outcomes, results
from tests.waiting import until

DELEGATE = call("clerk", task="Do it")


def lead(child, *script, **settings):
    return Agent("lead", model=ScriptedModel([*(script or [DELEGATE]), "All done"]), tools=[child], **settings)


def test_a_subagent_is_a_child_run_of_the_same_caller(rt, shop):
    @tool(effect="read")
    def who(ctx: ToolContext):
        """Say who."""
        shop.done.append((ctx.caller, ctx.context))

    ann, clerk = Caller("ann", ["customer"], "acme"), shop.agent(call("who"), name="clerk", tools=who)
    run = rt.run(lead(clerk), "Private words", caller=ann, context={"a": 1})
    (child,) = rt.runs(parent=run.id)
    assert (child.agent, child.parent, child.root, child.output) == ("clerk", run.id, run.id, "Done")
    assert (shop.done, results(rt, run)[0].text, run.usage.steps) == ([(ann, {"a": 1})], "Done", 4)
    assert [each.text for each in clerk.model.requests[0].messages] == ["Do it"]


def test_as_tool_names_it_and_types_its_task(rt, shop):
    class Job(pydantic.BaseModel):
        order: int

    clerk = shop.agent(name="clerk")
    agent = lead(
        clerk.as_tool(name="ask", description="Ask.", input=Job), call("ask", task="?"), call("ask", task={"order": 7})
    )
    assert outcomes(rt, rt.run(agent, "Go")) == ["not_started", "ok"]
    assert agent.model.requests[0].tools[0].description == "Ask."
    assert json.loads(clerk.model.requests[0].messages[0].text) == {"order": 7}


@pytest.mark.parametrize("by", ["the parent's mode", "the run's mode", "a rule on the parent"])
def test_a_subagent_may_do_no_more_than_its_parent(runtime, shop, by):
    rt = runtime(policy=Rules(Rule("deny", agent="lead", tool="note")) if "rule" in by else None)
    clerk = shop.agent([call("look"), call("note", text="a")], name="clerk")
    agent = lead(clerk, approval="read-only" if "parent's" in by else "declared")
    assert rt.run(agent, "Go", approval="read-only" if "run's" in by else None).output == "All done"
    assert shop.done == ["look 7"]
    assert "note" not in [each.name for each in clerk.model.requests[0].tools]


def test_its_approvals_surface_on_the_parent_and_survive_a_restart(runtime, shop):
    middle = Agent("middle", model=ScriptedModel([DELEGATE, "Done"]), tools=[shop.agent(REFUND, name="clerk")])
    agent = lead(middle, call("middle", task="Do it"))
    with runtime() as rt:
        run = rt.run(agent, "Go")
    (asked,) = run.approvals
    assert (run.status, asked.run, asked.agent, asked.tool) == ("waiting", run.id, "clerk", "refund")
    assert (approved(runtime(agent), run).output, shop.done) == ("All done", ["refund 7 500"])


def test_the_parents_deadline_denies_a_childs_approval(rt, shop, clock):
    run = rt.run(lead(shop.agent(REFUND, name="clerk"), approval_timeout=60), "Go")
    clock(time.time() + 120)
    assert (rt.wait(run, timeout=30).output, shop.done) == ("All done", [])


def test_the_parent_is_told_when_an_approver_edits_the_task(rt, shop):
    clerk = shop.agent(name="clerk")
    run = approved(rt, rt.run(lead(clerk, approval="always"), "Go"), args={"task": "Do less"})
    assert clerk.model.requests[0].messages[0].text == "Do less"
    assert "Do less" in results(rt, run)[0].text


def test_a_grant_that_is_revoked_stops_covering_a_later_child_at_once(runtime, shop):
    preparing, revoked = threading.Event(), threading.Event()

    def provide(run):
        if shop.done:
            preparing.set()
            revoked.wait(30)
        return 1

    @tool(approval=True)
    def pay(bank: Use[int]):
        """Pay."""
        shop.done.append("pay")

    rt = runtime(resources={int: provide})
    run = rt.run(lead(shop.agent(call("pay"), name="clerk", tools=pay), DELEGATE, DELEGATE), "Go")
    grant = rt.approve(run.approvals[0].id, by="ops", grant=True)
    assert preparing.wait(30)
    rt.revoke(grant.id, by="ops")
    revoked.set()
    assert (rt.wait(run).status, shop.done) == ("waiting", ["pay"])


@pytest.mark.parametrize(("effect", "most"), [("read", 3), ("write", 1)])
def test_subagents_overlap_only_if_they_only_read(rt, effect, most):
    inside, seen = [], []

    @tool(effect=effect)
    async def work():
        """Work."""
        inside.append(1)
        seen.append(len(inside))
        await asyncio.sleep(0.05)
        while max(seen) < most:
            await asyncio.sleep(0.005)
        inside.pop()

    clerk = Agent("clerk", model=ScriptedModel([call("work"), "Done"]), tools=[work])
    assert rt.wait(rt.start(lead(clerk, [DELEGATE] * 3), "Go"), timeout=30).output == "All done"
    assert (len(seen), max(seen)) == (3, most)


def tree(depth, width, **settings):
    """Each agent delegates this many times, to the one below."""
    agent = Agent("clerk", model=ScriptedModel(["Done"], **settings))
    for _ in range(depth):
        agent = Agent("clerk", model=ScriptedModel([[DELEGATE] * width, "Done"], **settings), tools=[agent])
    return agent


@pytest.mark.parametrize(("inherits", "answer"), [(False, "Its own."), (True, "The run's.")])
def test_a_subagent_uses_the_model_of_the_run_only_if_it_inherits_it(rt, inherits, answer):
    child = Agent("child", model=ScriptedModel(["Its own."]), inherits_model=inherits).replace(description="Helps.")
    parent = Agent("parent", model=ScriptedModel(["Unused."]), tools=[child])
    chosen = ScriptedModel.for_agents({"parent": [call("child", task="Help"), "Done."], "child": ["The run's."]})
    run = rt.run(parent, "Go", model=chosen)
    assert [each.output for each in rt.runs(parent=run.id)] == [answer]


def test_subagents_go_five_deep(rt):
    chain = [rt.run(tree(8, 1), "Go")]
    while children := rt.runs(parent=chain[-1].id):
        chain += children
    assert (len(chain), chain[0].output) == (6, "Done")
    assert "5 deep" in results(rt, chain[-1])[0].text


@pytest.mark.parametrize("limit", ["steps", "usd", "spend_limit"])
def test_one_budget_holds_for_the_whole_tree(runtime, limit):
    rt = runtime(limits=[SpendLimit(usd=1.5, per="agent", window="total")] if limit == "spend_limit" else [])
    budget = {"steps": Budget(steps=9), "usd": Budget(usd=1.5)}.get(limit)
    run = rt.run(tree(4, 2, price=Price(input=0, output=4000), max_output_tokens=250), "Go", budget=budget)
    assert (run.status, run.reason) == ("stopped", limit)
    assert run.usage.steps == 9 if limit == "steps" else 0.5 < run.usage.usd <= 1.5


def test_resuming_a_stopped_tree_continues_the_child(rt, shop):
    clerk = shop.agent(*(call("note", text=n) for n in "123"), name="clerk")
    run = rt.run(lead(clerk), "Go", budget=Budget(steps=3))
    assert (run.reason, shop.done) == ("steps", ["note 1", "note 2"])
    assert rt.resume(run, budget=Budget(steps=10)).output == "All done"
    assert shop.done == ["note 1", "note 2", "note 3"]


def test_a_stopped_trees_thread_takes_a_new_prompt_with_every_call_answered(rt, shop):
    agent = lead(shop.agent(*(call("note", text=n) for n in "123"), name="clerk"))
    rt.run(agent, "Go", thread="t", budget=Budget(steps=3))
    assert rt.run(agent, "Leave it", thread="t").output == "All done"
    assert [each.role for each in agent.model.requests[-1].messages] == ["user", "assistant", "tool", "user"]
    assert shop.done == ["note 1", "note 2"]


def test_a_child_that_uses_up_its_own_budget_fails_only_its_call(rt, shop):
    run = rt.run(lead(shop.agent(call("look"), name="clerk", budget=Budget(steps=1))), "Go")
    assert (run.output, outcomes(rt, run)) == ("All done", ["failed"])


def test_a_child_that_is_billed_past_its_bound_stops_the_tree(rt):
    class Dear(ScriptedModel):
        async def ask(self, request, on_delta):
            reply = await super().ask(request, on_delta)
            return msgspec.structs.replace(reply, tokens=msgspec.structs.replace(reply.tokens, usd=0.9))

    run = rt.run(lead(Agent("clerk", model=Dear(["Done"])), DELEGATE, DELEGATE), "Go", budget=Budget(usd=1))
    assert (run.status, run.reason, run.usage.usd) == ("stopped", "overbilled", 0.9)


@pytest.mark.parametrize("child_is", ["working", "waiting"])
def test_cancelling_reaches_children_first(runtime, shop, child_is):
    @tool(approval=child_is == "waiting")
    async def work():
        """Work."""
        shop.done.append("work")
        await asyncio.Event().wait()

    rt = runtime()
    run = rt.start(lead(shop.agent(call("work"), name="clerk", tools=work)), "Go")
    until(lambda: shop.done or rt.get(run).status == "waiting")
    runtime(drive="none").cancel(run.id)
    run, (child,) = rt.wait(run), rt.runs(parent=run.id)
    assert (run.status, child.status, rt.approvals()) == ("cancelled", "cancelled", [])
    assert child.updated_at <= run.updated_at
    assert [each.tool for each in run.interrupted] == shop.done


def test_a_second_child_cannot_quietly_repeat_the_firsts_interrupted_call(rt, shop):
    @tool(timeout=0.05)
    async def pay():
        """Pay."""
        await asyncio.Event().wait()

    run = rt.run(lead(shop.agent(call("pay"), name="clerk", tools=pay), DELEGATE, DELEGATE), "Go")
    assert ([each.kind for each in run.approvals], len(run.interrupted)) == (["repeat"], 1)
