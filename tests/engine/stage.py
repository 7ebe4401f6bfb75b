"""Scripted agents, and tools that a test can stop in the middle."""

import asyncio
import threading

from backstay import Agent, Image, Runtime, ToolContext, tool
from backstay.testing import ScriptedModel
from tests.waiting import until

PICTURE = Image(b"GIF89a" + bytes(20))


def scripted(*script, name="agent", **settings):
    return Agent(name, model=ScriptedModel(script), **settings)


def parrot(name="parrot", **settings):
    """Answers with the last thing that it heard."""
    return Agent(name, model=ScriptedModel(lambda request: request.messages[-1].text), **settings)


def results(rt, run):
    return [message for message in rt.messages(run.thread) if message.role == "tool"]


def outcomes(rt, run):
    return [result.outcome for result in results(rt, run)]


def said(rt, run):
    return [(message.role, message.text) for message in rt.messages(run.thread)]


def engine_of(rt):
    return rt._async._opener._engine


class Hold:
    """A tool named `hold` that does not return until `release`. `keys` has the idempotency key of each attempt."""

    def __init__(self, kind="async", **settings):
        self.keys, self._released = [], threading.Event()
        self.release = self._released.set

        def blocking(ctx: ToolContext):
            self.keys.append(ctx.idempotency_key)
            self._released.wait(30)
            return "held"

        async def waiting(ctx: ToolContext):
            self.keys.append(ctx.idempotency_key)
            while not self._released.is_set():
                await asyncio.sleep(0.005)
            return "held"

        self.tool = tool(name="hold", description="Wait.", **settings)(blocking if kind == "sync" else waiting)

    def entered(self, times=1):
        until(lambda: len(self.keys) >= times)


def cut_off(store, agent, hold, resources=None, **request):
    """Leave a run in the store whose call of `hold` has an intent and no result."""
    rt = Runtime(store, resources=resources)
    run = rt.start(agent, "Go", **request)
    hold.entered()
    rt.close(grace=0)
    hold.release()
    return run
