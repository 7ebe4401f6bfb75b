"""Runs that a real process starts and dies in: `python -m tests.guard.doomed SCENE FOLDER STORE`.

A scene gives an agent and its runtime's settings. `die` kills the first process, and does nothing in the test's own.
"""

import os
import signal
import sys
import time
from pathlib import Path

from backstay import Agent, Budget, Hook, Price, Runtime, SpendLimit, ToolContext, tool
from backstay.testing import ScriptedModel, call

DOLLAR = {"price": Price(input=0, output=4000), "max_output_tokens": 250}


def die():
    if __name__ == "__main__":
        os.kill(os.getpid(), signal.SIGKILL)


def payer(note, **settings):
    @tool(**settings)
    def pay(ctx: ToolContext):
        """Pay."""
        note(ctx.idempotency_key)
        die()

    return pay


def callback(note, kind):
    def hear(run):
        die()
        note(f"{run.status} {len(run.approvals)}")

    tools = [payer(note, approval=True)]
    return Agent("a", model=ScriptedModel([call("pay") if kind == "on_wait" else "Done"]), tools=tools), {kind: hear}


def on_wait(note):
    return callback(note, "on_wait")


def on_end(note):
    return callback(note, "on_end")


def attempt(note):
    model = ScriptedModel(lambda request: die() or "word " * 1000, **DOLLAR)
    return Agent("a", model=model), {"limits": [SpendLimit(usd=2.5, window="total")]}


def unsure(note):
    return Agent("a", model=ScriptedModel([call("pay"), "Done"]), tools=[payer(note, on_interrupt="ask")]), {}


def repeat(note):
    return Agent("a", model=ScriptedModel([call("pay"), call("pay"), "Done"]), tools=[payer(note)]), {}


def hook(note):
    return Agent("a", model=ScriptedModel(["Done"]), hooks=[Hook("output", lambda text: note(text) or die())]), {}


def child(note):
    @tool
    def write(text: str):
        """Write."""
        note(text)

    script = [call("write", text="first"), lambda request: die() or call("write", text="second"), "Written"]
    clerk = Agent("clerk", model=ScriptedModel(script), tools=[write])
    return Agent("a", model=ScriptedModel([call("clerk", task="Write"), "Done"]), tools=[clerk]), {}


def tree(note):
    agent = Agent("a", model=ScriptedModel(lambda request: note("asked") or die() or "Done"))
    for _ in range(4):
        script = [lambda request: note("asked") or [call("a", task="Go")] * 2, lambda request: note("asked") or "Done"]
        agent = Agent("a", model=ScriptedModel(script), tools=[agent])
    return Agent("a", model=agent.model, tools=agent.tools, budget=Budget(steps=20)), {}


def stage(scene, folder):
    def note(line):
        with (folder / "notes").open("a") as file:
            print(line, file=file)

    return globals()[scene](note)


if __name__ == "__main__":
    agent, settings = stage(sys.argv[1], Path(sys.argv[2]))
    Runtime(sys.argv[3], **settings).start(agent, "Go", run_id="r")
    time.sleep(60)
