import asyncio
from typing import Annotated

import pydantic
import pytest

from backstay import Deferred, Flow, Hook, ToolContext, ToolError, tool, workflow
from backstay.testing import call
from tests.engine.stage import outcomes, results, scripted


class Cart(pydantic.BaseModel):
    items: Annotated[list[str], pydantic.Field(max_length=2)] = []


def add(ctx: ToolContext[Cart], item: str):
    """Add an item."""
    ctx.context.items.append(item)
    if item == "bad":
        raise ToolError("Sold out.")
    return ",".join(ctx.context.items)


@tool(approval=True)
def pay(ctx: ToolContext[Cart]):
    """Pay."""
    return ",".join(ctx.context.items)


def test_a_writes_change_reaches_the_next_call_and_outlives_a_wait_and_a_restart(runtime):
    script = [call(add, item="a"), call(add, item="bad"), call(add, item="b")], call(pay), "Done"
    agent = scripted(*script, tools=[add, pay], context=Cart)
    given = Cart()
    first = runtime(agent)
    run = first.run(agent, "Go", context=given)
    first.close()
    assert (run.context, given) == (Cart(items=["a", "b"]), Cart())
    rt = runtime(agent)
    rt.approve(run.approvals[0].id, by="ops")
    assert [each.text for each in results(rt, rt.wait(run))] == ["a", "Sold out.", "a,b", "a,b"]
    assert runtime(drive="none").get(run.id).context == {"items": ["a", "b"]}
    assert rt.request(run).context == {"items": []}


def test_a_reads_change_is_dropped_with_a_warning(rt, caplog):
    agent = scripted(call(add, item="a"), call(add, item="b"), "Done", tools=[tool(effect="read")(add)], context=Cart)
    run = rt.run(agent, "Go", context={})
    assert ([each.text for each in results(rt, run)], run.context) == (["a", "b"], Cart())
    assert "add is a read" in caplog.text


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
@pytest.mark.parametrize("items", [["a", "b", "c"], [object()], [pydantic.SecretStr("key")], ["a" * 1_000_001]])
def test_a_change_that_cannot_be_kept_fails_the_run_and_keeps_the_result(rt, items):
    def fill(ctx: ToolContext[Cart]):
        """Fill the cart."""
        ctx.context.items = items

    run = rt.run(scripted(call(fill), "Done", tools=[fill], context=Cart), "Go", context={})
    assert (run.status, run.reason, outcomes(rt, run), run.context) == ("failed", "context", ["ok"], Cart())
    assert rt.resume(run).output == "Done"


def test_hooks_previews_subagents_and_undo_see_the_context_as_it_is_at_their_time(rt):
    seen = []

    @tool(approval=True)
    def send(ctx: ToolContext[Cart]):
        """Send the cart."""
        ctx.context.items.clear()

    @send.preview
    def preview(ctx: ToolContext[Cart]):
        ctx.context.items.append("only here")
        return ",".join(ctx.context.items)

    @send.undo
    def undo(ctx: ToolContext[Cart]):
        seen.append(ctx.context.items)

    helper = scripted(call(add, item="its own"), "Added", name="helper", tools=[add], context=Cart)
    script = call(add, item="a"), call("helper", task="Go"), call(send), "Done"
    hook = Hook("output", lambda _, ctx: seen.append(ctx.run.context.items))
    run = rt.run(scripted(*script, tools=[add, helper, send], context=Cart, hooks=[hook]), "Go", context={})
    assert (run.approvals[0].preview, run.context.items) == ("a,only here", ["a"])
    assert rt.runs(parent=run.id)[0].context == {"items": ["a", "its own"]}
    rt.approve(run.approvals[0].id, by="ops")
    rt.undo(rt.actions(rt.wait(run))[-1].id)
    assert seen == [[], ["a"]]


def test_a_deferred_writes_change_commits_when_it_begins_to_wait(rt):
    def file_claim(ctx: ToolContext) -> Deferred[str]:
        """File a claim."""
        ctx.context["claim"] = "7"
        return Deferred(key="7")

    run = rt.run(scripted(call(file_claim), "Done", tools=[file_claim]), "Go", context={})
    assert (run.status, run.context) == ("waiting", {"claim": "7"})


def test_the_caller_is_not_shown_a_context_that_hooks_have_not_seen(rt):
    agent = scripted(call(add, item="a"), "Done", tools=[add], context=Cart)
    assert rt.run(agent, "Go", context={}).json_context == {"items": ["a"]}

    def note(ctx: ToolContext):
        """Note a card."""
        ctx.context["card"] = "four-two"

    agent = scripted(call(note), "Done", tools=[note], hooks=[Hook("result", lambda _: None)])
    run = rt.run(agent, "Go", context={}, caller="ann")
    assert (run.context, run.json_context) == ({"card": "four-two"}, None)
    assert "four-two" not in rt.as_caller("ann").export(run.thread)


@pytest.mark.parametrize("counts", [False, True])
def test_a_workflows_overlapping_writes_lose_no_change_and_it_keeps_its_first_context(rt, counts):
    entered = []

    @tool
    async def note(ctx: ToolContext, item: str):
        """Note an item."""
        entered.append(item)
        while len(entered) < 2:
            await asyncio.sleep(0.001)
        ctx.context["items"].append(item)
        ctx.context[item] = True
        ctx.context["count"] += counts

    @workflow
    async def both(flow: Flow) -> int:
        await asyncio.gather(flow.call(note, item="a"), flow.call(note, item="b"))
        await flow.ask(f"Go on with {flow.info.context}?")
        return len(flow.info.context["items"])

    run = rt.run(both, None, context={"items": [], "count": 0})
    if counts:
        assert (run.reason, "context.count" in run.message) == ("context", True)
        return
    rt.answer(run.approvals[0].id, "yes", by="ops")
    context = rt.wait(run).context
    assert (sorted(context.pop("items")), context) == (["a", "b"], {"a": True, "b": True, "count": 0})
    assert rt.get(run).output == 0
