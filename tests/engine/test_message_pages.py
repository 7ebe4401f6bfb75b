"""A page of messages and a prompt, folded from the middle of a thread, are those of a fold from its first entry."""

import asyncio
import contextlib
import random

import pytest

from backstay import Agent, AsyncRuntime, BackstayError, Hook, NotFound, Replace, Retry, tool
from backstay.engine.message_pages import MessagePages
from backstay.journal import threads
from backstay.loop.draft import load
from backstay.loop.state import State
from backstay.loop.withheld_replies import for_caller
from backstay.testing import ScriptedModel, call


@tool(effect="read", description="Looks.")
def look(number: int) -> str:
    return "result " * 40


@tool(approval=True, description="Pays.")
def pay(number: int) -> str:
    return "paid"


async def wander(rt, seed):
    """Return the threads that a seeded walk makes, and the requests that its model got."""
    rng = random.Random(seed)

    def reply(request):
        number = rng.randrange(10**6)
        return rng.choice([f"a{number} " * 30, f"a{number}", "", call(look, number=number), call(pay, number=number)])

    def check(answer):
        return rng.choice([None, None, Replace("Other."), Retry("Again.")])

    model = ScriptedModel(reply, context_tokens=3000, max_output_tokens=200, summary="Summary.")
    agents = [
        Agent("plain", model=model, tools=[look, pay]),
        Agent("guarded", model=model, tools=[look, pay], hooks=[Hook("output", check), Hook("prompt", lambda _: None)]),
    ]
    ids = ["first"]
    for turn in range(30):
        thread = ids[-1]
        queued = [await rt.start(rng.choice(agents), f"q{turn}", thread=thread) for _ in range(rng.choice([1, 1, 4]))]
        for run in queued:
            while (run := await rt.wait(run)).status == "waiting":
                match rng.choice(["approve", "approve", "send", "cancel", "cancel last"]):
                    case "approve":
                        await rt.approve(run.approvals[0], by="ops")
                    case "send":
                        await rt.send(run, "And this")
                    case "cancel":
                        await rt.cancel(run)
                    case _:
                        await rt.cancel(queued[-1])
        recent = rng.choice(await rt.runs(thread=thread, limit=4))
        with contextlib.suppress(BackstayError):
            match rng.randrange(12):
                case 0 | 1:
                    await rt.rewind(recent)
                case 2:
                    ids.append(await rt.fork(recent))
                case 3:
                    await rt.compact(thread)
    return ids, [request for request in model.requests if not request.errand]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
async def test_every_range_and_every_prompt_is_as_in_the_whole_fold(store, seed):
    async with AsyncRuntime(store) as rt, asyncio.timeout(120):
        ids, requests = await wander(rt, seed)
        journal = (await rt._opener.engine()).store
        sent = [tuple(request.messages) for request in requests]
        for id in ids:
            thread = await journal.read(lambda db, id=id: threads.find(db, id))
            state = await journal.read(lambda db, t=thread: load(db, t, State(t.id, t.key, whole=True)))
            expected = [for_caller(message) for message in state.conversation()]
            conversation = MessagePages(journal, thread)
            whole = await conversation.between()
            assert [each.message for each in whole] == expected
            assert await conversation.length() == len(expected)
            for low in range(0, len(expected), 5):
                assert await conversation.between(low, low + 5) == whole[low : low + 5]
            for run in await rt.runs(thread=id):
                if run.usage.steps:
                    with contextlib.suppress(NotFound):
                        prompt = await rt.prompt(run)
                        assert prompt.messages in sent
                        assert {"look", "pay"} <= {each.name for each in prompt.tools}
