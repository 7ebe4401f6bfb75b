"""With hooks, a caller sees only what the hooks have passed, by whichever way they look and from any process."""

import asyncio
import functools
import threading

import msgspec
import pydantic
import pytest

from backstay import (
    Agent,
    AsyncRuntime,
    Caller,
    Compaction,
    DefinitionError,
    Hook,
    Memory,
    Replace,
    Retry,
    RunNotCompleted,
    Stop,
    ToolContext,
    events,
    tool,
)
from backstay.journal import runs
from backstay.server import Limits, create_app
from backstay.testing import ScriptedModel, Turn, call
from tests.server.conftest import client_of

SECRET = "zanzibar"
ANN = Caller("ann", roles=["admin"], tenant="acme")


class Reply(pydantic.BaseModel):
    text: str


@tool(effect="read", description="Looks.")
def look() -> str:
    return "nothing"


def against_secret(ruling, on="output"):
    def check(value):
        return ruling(value) if SECRET in str(value) else None

    return Hook(on, check)


def raising(value):
    raise ValueError(f"Cannot check {value}")


STOP = against_secret(lambda value: Stop("No."))
RETRY = against_secret(lambda value: Retry(f"Do not say {value}"))
REPLACE = against_secret(lambda value: Replace("Fine."))


def desk(*script, hooks, **more):
    return Agent("desk", model=ScriptedModel(script), hooks=hooks, memory=Memory(), **more)


def helper():
    return Agent("helper", model=ScriptedModel([Turn(SECRET, reasoning=SECRET)]), memory=Memory(), description="Helps.")


# For each case: the agent, the prompt, and the answer that the caller gets, if any.
CASES = {
    "stopped": lambda: (desk(SECRET, hooks=[STOP]), "Go", None),
    "retried": lambda: (desk(SECRET, "Fine.", hooks=[RETRY]), "Go", "Fine."),
    "retried in vain": lambda: (desk(*[SECRET] * 4, hooks=[RETRY]), "Go", None),
    "replaced": lambda: (desk(SECRET, hooks=[REPLACE]), "Go", "Fine."),
    "hook raises": lambda: (desk(SECRET, hooks=[against_secret(raising)]), "Go", None),
    "reasoning": lambda: (desk(Turn("Fine.", reasoning=SECRET), hooks=[STOP]), "Go", "Fine."),
    "beside a call": lambda: (desk(Turn(SECRET, [call(look)]), "Fine.", hooks=[STOP], tools=[look]), "Go", "Fine."),
    "truncated": lambda: (desk(Turn(SECRET, stop="length"), hooks=[STOP]), "Go", None),
    "refusal": lambda: (desk(Turn(SECRET, stop="refusal"), hooks=[STOP]), "Go", None),
    "structured": lambda: (desk({"text": SECRET}, hooks=[STOP], output=Reply), "Go", None),
    "structured call": lambda: (desk(call("submit_answer", text=SECRET), hooks=[STOP], output=Reply), "Go", None),
    "structured call retried": lambda: (
        desk(call("submit_answer", text=SECRET), call("submit_answer", text="Fine."), hooks=[RETRY], output=Reply),
        "Go",
        "Fine.",
    ),
    "invalid": lambda: (desk(*[{SECRET: SECRET}] * 4, hooks=[STOP], output=Reply), "Go", None),
    "invalid replacement": lambda: (
        desk({"text": SECRET}, hooks=[against_secret(lambda value: Replace({"text": [value.text]}))], output=Reply),
        "Go",
        None,
    ),
    "subagent": lambda: (desk(call("helper", task="Help"), SECRET, hooks=[REPLACE], tools=[helper()]), "Go", "Fine."),
    "subagent's result": lambda: (
        desk(
            call("helper", task="Help"),
            "Fine.",
            hooks=[against_secret(lambda value: Replace("Gone."), "result")],
            tools=[helper()],
        ),
        "Go",
        "Fine.",
    ),
    "replaced prompt": lambda: (
        desk("Fine.", hooks=[against_secret(lambda value: Replace("Hello"), "prompt")]),
        SECRET,
        "Fine.",
    ),
    "stopped prompt": lambda: (
        desk("Fine.", hooks=[against_secret(lambda value: Stop("No."), "prompt")]),
        SECRET,
        None,
    ),
}


@functools.cache
def shared_app():
    return create_app(AsyncRuntime("unused.db"), authenticate=lambda request: ANN, limits=Limits(rate=10**6))


def http_client(rt):
    """Making an app takes longer than a test, so one serves each runtime in turn."""
    shared_app().state.backstay.runtime = rt
    return client_of(shared_app())


async def all_events(rt, run, after=0):
    return [event async for event in rt.events(run, after)]


async def everything_shown(rt, thread):
    """Return what each way of looking at a thread gives, with its subagents."""
    view, shown = rt.as_caller(ANN), {}
    tops = await view.runs(thread=thread)
    async with http_client(rt) as http:
        for run in [*tops, *[child for top in tops for child in await view.runs(parent=top.id)]]:
            shown[f"run {run.id}"] = [vars(run), vars(await view.get(run.id))]
            shown[f"wait {run.id}"] = vars(await view.wait(run.id))
            shown[f"events {run.id}"] = [await all_events(view, run.id), await all_events(rt, run.id)]
            shown[f"messages {run.id}"] = [await view.messages(run.thread), await rt.messages(run.thread)]
            shown[f"export {run.id}"] = [await view.export(run.thread, exact=True), await rt.export(run.thread)]
            for route in ("", "/events", "/timeline", "/prompt", "/actions"):
                shown[f"{run.id}{route}"] = (await http.get(f"/runs/{run.id}{route}")).text
            for route in ("", "/messages", "/export"):
                answer = await http.get(f"/threads/{run.thread}{route}")
                shown[f"thread {run.thread}{route}"] = answer.raise_for_status().text
        for route in ("/runs", "/threads", f"/threads?q={SECRET}", "/memory", f"/memory?q={SECRET}"):
            shown[route] = await http.ok(f"GET {route}")
    assert not await view.threads(search=SECRET)
    return shown


def leaks(shown):
    return [name for name, value in shown.items() if SECRET in repr(value)]


@pytest.mark.parametrize("case", CASES)
async def test_nothing_that_the_hooks_kept_back_is_shown_by_a_process_without_the_agent(store, case):
    agent, prompt, answer = CASES[case]()
    async with AsyncRuntime(store, agents=[agent]) as rt:
        run = await rt.as_caller(ANN).start(agent, prompt)
        live = await all_events(rt, run)
        request = {"threadId": run.thread, "runId": "again", "messages": [], "tools": [], "context": []}
        async with http_client(rt) as http:
            agui = (await http.post("/agui/desk", json={**request, "state": {}, "forwardedProps": {}})).text
    assert "RUN_STARTED" in agui
    async with AsyncRuntime(store) as rt:
        shown = await everything_shown(rt, run.thread)
        assert leaks({**shown, "live": live, "agui": agui}) == []
        assert SECRET in await rt.export(run.thread, exact=True)
        assert ((await rt.get(run.id)).status == "completed") == (answer is not None)
        if answer:
            assert answer in repr(await rt.messages(run.thread))
            assert answer in agui


async def test_an_answer_comes_as_deltas_and_a_reply_once_its_hook_has_passed_it(store):
    checking, go_on = asyncio.Event(), asyncio.Event()

    async def slowly(answer):
        checking.set()
        await go_on.wait()
        return Replace("Fine.")

    agent = desk(Turn(f"It is {SECRET}", delay=0.01), hooks=[Hook("output", slowly)])
    async with AsyncRuntime(store, agents=[agent]) as rt, AsyncRuntime(store) as other:
        run = await rt.as_caller(ANN).start(agent, "Go")
        followers = [asyncio.create_task(all_events(each, run.id)) for each in (rt, other)]
        await checking.wait()
        while '"replied"' not in await other.export(run.thread, exact=True):
            await asyncio.sleep(0.01)
        assert SECRET not in repr([await other.messages(run.thread), await other.export(run.thread)])
        go_on.set()
        for seen in await asyncio.gather(*followers):
            assert "".join(event.text for event in seen if isinstance(event, events.TextDelta)) == "Fine."
            assert [event.text for event in seen if isinstance(event, events.Replied)] == ["Fine."]
            stored = [event for event in seen if event.id]
            for index, event in enumerate(stored):
                assert [each for each in await all_events(other, run.id, event.id) if each.id] == stored[index + 1 :]


async def test_the_text_that_a_cancelled_reply_keeps_is_withheld(store):
    agent = desk(Turn(f"{SECRET} " * 5000, delay=0.005), hooks=[STOP])
    async with AsyncRuntime(store, agents=[agent]) as rt:
        run = await rt.as_caller(ANN).start(agent, "Go")
        follower = asyncio.create_task(all_events(rt, run))
        feed = (await rt._opener.engine()).feeds.get(run.thread)
        while not any(preview.chunks for preview in feed.previews.values()):
            await asyncio.sleep(0.01)
        await rt.cancel(run)
        assert SECRET in await rt.export(run.thread, exact=True)
        assert leaks({**await everything_shown(rt, run.thread), "live": await follower}) == []


def test_only_a_result_hook_can_be_for_the_model_alone():
    with pytest.raises(DefinitionError, match="model_only"):  # It would show the caller the drafts that it refuses.
        Hook("output", lambda answer: None, model_only=True)


@pytest.mark.parametrize("model_only", [False, True])
async def test_a_tools_progress_is_withheld_where_a_result_hook_guards_the_caller(store, model_only):
    followed = threading.Event()

    @tool(effect="read", description="Digs.")
    def dig(ctx: ToolContext) -> str:
        ctx.progress(SECRET)
        followed.wait(30)
        return SECRET

    hook = Hook("result", lambda text: Replace("Gone."), model_only=model_only)
    agent = desk(call(dig), "Fine.", tools=[dig], hooks=[hook])
    async with AsyncRuntime(store, agents=[agent]) as rt:
        run, seen = await rt.as_caller(ANN).start(agent, "Go"), []
        feed = (await rt._opener.engine()).feeds.get(run.thread)
        async for event in rt.events(run):
            seen.append(event)
            if isinstance(event, events.CallStarted):
                while not feed.previews[event.id].chunks:
                    await asyncio.sleep(0.01)
                if not model_only:
                    followed.set()
            elif isinstance(event, events.Progress):
                followed.set()
        assert [type(event) for event in seen if SECRET in repr(event)] == ([events.Progress] if model_only else [])


@pytest.mark.parametrize("way", ["the same thread", "a fork", "a fork of a deleted thread"])
async def test_an_agent_without_the_hook_cannot_repeat_what_was_withheld(store, way):
    guarded = desk(SECRET, "Fine.", hooks=[REPLACE])
    parrot = Agent("parrot", model=ScriptedModel(lambda request: " ".join(each.text for each in request.messages)))
    async with AsyncRuntime(store) as rt:
        ann = rt.as_caller(ANN)
        thread = (await ann.run(guarded, "Go")).thread
        second = await ann.run(guarded, "Again", thread=thread)
        assert SECRET in repr(guarded.model.requests[-1].messages)
        if way != "the same thread":
            thread = await ann.fork(second)
        if way == "a fork of a deleted thread":
            await ann.delete(second.thread)
        assert (await ann.run(parrot, "Repeat", thread=thread)).output.startswith("Go Fine. ")
        assert leaks(await everything_shown(rt, thread)) == []


async def test_neither_a_summary_nor_the_recall_tool_shows_what_was_withheld(store):
    def reply(request):
        if request.messages[-1].text == "Look back":
            return call("recall", message=1)
        return SECRET

    model = ScriptedModel(reply, summary=f"The agent said {SECRET}.")
    agent = Agent("desk", model=model, hooks=[REPLACE], compaction=Compaction())
    async with AsyncRuntime(store) as rt:
        ann = rt.as_caller(ANN)
        for _ in range(3):
            await ann.run(agent, "Go " * 300, thread="t")
        await ann.compact("t")
        run = await ann.run(agent, "Look back", thread="t")
        exact = (await rt.prompt(run)).messages
        assert f"The agent said {SECRET}" in exact[0].text
        assert SECRET in exact[-1].text
        assert leaks(await everything_shown(rt, run.thread)) == []


async def test_a_hook_that_is_deployed_while_the_run_is_queued_counts(store):
    async with AsyncRuntime(store, drive="none") as rt:
        run = await rt.as_caller(ANN).start(desk(SECRET, hooks=[]), "Go")
    async with AsyncRuntime(store, agents=[desk(SECRET, hooks=[STOP])]) as rt:
        live = await all_events(rt, run)
        assert leaks({**await everything_shown(rt, run.thread), "live": live}) == []


@pytest.mark.parametrize("case", ["stopped", "retried", "replaced"])
async def test_a_run_that_did_not_record_its_hooks_is_judged_by_their_rulings(store, case, monkeypatch):
    agent, prompt, _ = CASES[case]()
    put = runs.put
    with monkeypatch.context() as older:
        older.setattr("backstay.engine.handoffs.points_of", lambda hooks: ())
        older.setattr("backstay.loop.model_step.points_of", lambda hooks: ())
        older.setattr(runs, "put", lambda db, run: put(db, msgspec.structs.replace(run, screened=None)))
        async with AsyncRuntime(store) as rt:
            run = await rt.as_caller(ANN).run(agent, prompt)
    async with AsyncRuntime(store) as rt:
        shown = [await all_events(rt, run), await rt.messages(run.thread), await rt.export(run.thread)]
        assert SECRET not in repr(shown)


async def test_the_answer_of_a_run_made_inside_a_tool_is_for_the_tool_alone(store):
    async with AsyncRuntime(store) as rt:

        @tool(effect="read")
        async def consult() -> str:
            """Asks another agent."""
            return str(len((await rt.as_caller(ANN).run(helper(), "Help", thread="inner")).output))

        run = await rt.as_caller(ANN).run(desk(call(consult), "Fine.", hooks=[STOP], tools=[consult]), "Go")
        assert (await rt.messages(run.thread))[2].text == str(len(SECRET))
        (inner,) = await rt.as_caller(ANN).runs(thread="inner")
        # Only `wait` gives the answer, which is how the tool got it. No route returns what `wait` does.
        assert leaks(await everything_shown(rt, inner.thread)) == [f"wait {inner.id}"]


async def test_the_host_keeps_a_subagents_answer_and_the_caller_is_told_why_they_lack_it(store):
    agent, prompt, _ = CASES["subagent"]()
    async with AsyncRuntime(store) as rt:
        run = await rt.as_caller(ANN).run(agent, prompt)
        (child,) = await rt.runs(parent=run.id)
        assert child.output == SECRET
        with pytest.raises(RunNotCompleted, match="withheld"):
            _ = (await rt.as_caller(ANN).get(child.id)).output


async def test_a_replaced_prompt_is_shown_as_the_hook_left_it(store):
    agent, prompt, _ = CASES["replaced prompt"]()
    async with AsyncRuntime(store) as rt:
        run = await rt.run(agent, prompt)
        sent = [event.text for event in await all_events(rt, run) if isinstance(event, events.MessageSent)]
        assert (run.title, sent) == ("Hello", ["Hello"])
