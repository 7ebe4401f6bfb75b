"""Recorded runs of real models, played through the runtime. Each user message of a recording is a run."""

import asyncio
import itertools
import json
import random

import pytest

from backstay import Agent, Budget, Happened, ModelError, ToolContext, ToolError, tool
from backstay.testing import ScriptedModel, Turn, call
from backstay.testing.crash_runtime import CrashableRuntime, RuntimeCrashed
from tests.components import shared

RECORDED = {"airline": 136, "retail": 54, "telecom": 108}
READS = ("get_", "search_", "check_", "find_", "list_")


def calls_of(message):
    return [(each["function"]["name"], each["function"]["arguments"]) for each in message.get("tool_calls") or ()]


class Replay:
    def __init__(self, domain):
        with shared(f"trajectories/{domain}.jsonl").open(encoding="utf-8") as lines:
            self.recordings = {f"t{n}": json.loads(line)["messages"] for n, line in enumerate(lines)}
        (instructions,) = {messages.pop(0)["content"] for messages in self.recordings.values()}
        self.written, self.accepted, self.ended = [], set(), {}
        names = {name for messages in self.recordings.values() for each in messages for name, _ in calls_of(each)}
        self.model = ScriptedModel(self.reply)
        tools = [self.tool(name) for name in sorted(names)]
        self.agent = Agent(domain, model=self.model, instructions=instructions, tools=tools, budget=Budget(steps=999))

    def reply(self, request):
        self.model.requests.clear()
        for message in self.recordings[request.thread][len(request.messages) :][:1]:
            return Turn(message["content"] or "", [call(*each) for each in calls_of(message)])
        return ModelError("The recording ends here.", refused=True)

    def tool(self, name):
        def recorded(ctx, arguments):
            """Our call ids count through the thread, where a recording's may repeat."""
            messages, place = self.recordings[ctx.thread], int(ctx.call_id[1:]) - 1
            made = [each for message in messages for each in calls_of(message)][place]
            assert (name, arguments) == (made[0], json.loads(made[1]))
            return [message["content"] for message in messages if message["role"] == "tool"][place]

        @tool(name=name, description="As recorded.", effect="read" if name.startswith(READS) else "write")
        async def play(ctx: ToolContext, **arguments):
            if play.effect == "write":
                self.written.append((ctx.thread, ctx.call_id))
            if (result := recorded(ctx, arguments)).startswith("Error"):
                raise ToolError(result)
            return result

        @play.reconcile
        async def happened(ctx: ToolContext, **arguments):
            return (ctx.thread, ctx.call_id) in self.written and Happened(recorded(ctx, arguments))

        return play

    async def converse(self, rt, agent, thread):
        messages = self.recordings[thread]
        if messages[0]["role"] == "assistant" and thread not in {each.id for each in self.threads}:
            await rt.create_thread(id=thread, history=messages[:1])
        for n, message in enumerate(messages):
            if message["role"] == "user" and (run_id := f"{thread}-{n}") not in self.ended:
                if run_id not in self.accepted:
                    await rt.start(agent, message["content"], run_id=run_id, thread=thread)
                    self.accepted.add(run_id)
                self.ended[run_id] = await rt.wait(run_id)
        return await rt.messages(thread)

    async def play(self, rt, agent):
        self.threads = await rt.threads()
        return await asyncio.gather(*(self.converse(rt, agent, thread) for thread in self.recordings))


@pytest.mark.long
@pytest.mark.parametrize(("domain", "cuts"), [("retail", False), *((domain, True) for domain in RECORDED)])
def test_every_recording_replays_to_the_same_transcript(domain, cuts, store):
    replay, chance, transcripts, crashes = Replay(domain), random.Random(domain), None, 0
    size = len(replay.recordings)
    while transcripts is None:
        # All conversations go on at once, so each cut catches every one of them at a different place.
        # The number of commits varies with timing, so the first four cuts come early enough to be certain.
        earliest = size if crashes < 4 else 7 * size
        points, cut_at = itertools.count(), chance.randint(earliest, 2 * earliest)
        runtime = CrashableRuntime(store, replay.agent, lambda _: cuts and next(points) == cut_at, timeout=100)  # noqa: B023
        try:
            transcripts = runtime.call(lambda rt: replay.play(rt, runtime.agent))  # noqa: B023
        except RuntimeCrashed:
            crashes += 1
        finally:
            runtime.dispose()

    assert size == RECORDED[domain]
    assert crashes >= 4 or not cuts
    for transcript, recording in zip(transcripts, replay.recordings.values(), strict=True):
        played = [(m.role, m.text, [(c.name, c.arguments) for c in getattr(m, "calls", ())]) for m in transcript]
        assert played == [(each["role"], each["content"] or "", calls_of(each)) for each in recording]
    assert len(replay.written) == len(set(replay.written)) > 0
    unfinished = [run.message for run in replay.ended.values() if run.status != "completed"]
    assert unfinished == ["The recording ends here."] * sum(each[-1].role != "assistant" for each in transcripts)
