"""An agent whose every effect and bill is written where the runtime cannot reach, and the workers that drive it.

`python -m tests.guarantees.world FOLDER STORE FAULT` keeps a worker alive: each that dies is followed by a new one.
"""

import asyncio
import importlib
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from backstay import Agent, Budget, Compaction, Learning, Price, Runtime, SpendLimit, ToolContext, tool
from backstay.sandbox import Sandbox, file_tools, local
from backstay.skills import Skills
from backstay.testing import ScriptedModel, Turn, call

WHOLE = "THE END"
LIMIT = 0.6  # dollars for each caller; a reply costs a few tenths of a cent
SKILL = b"---\r\nname: manners\r\ndescription: How to behave.\r\n---\r\n\r\n## Pitfalls\r\n\r\n- Never shout.\r\n"
# Loaded once, and not in each worker.
WARM = ["backstay.runtime.improving.learning", "backstay.undo.files.recording"]
WARM_FOR_POSTGRES = ["backstay.journal.postgres", "backstay.runtime.cluster.queue", "dbos._client"]
WARM_FOR_POSTGRES += ["sqlalchemy.dialects.postgresql.psycopg"]


class World:
    def __init__(self, folder, store):
        self.folder, self.store = Path(folder), store
        self.skill = self.folder / "skills/manners/SKILL.md"

    def note(self, book, *values):
        with open(self.folder / book, "a") as file:
            file.write(json.dumps(values) + "\n")

    def read(self, book):
        lines = (self.folder / book).read_text().splitlines(True) if (self.folder / book).exists() else []
        return [tuple(json.loads(line)) for line in lines if line.endswith("\n")]

    def files(self, thread):
        (folder := self.folder / "files" / thread).mkdir(parents=True, exist_ok=True)
        return folder

    async def effect(self, ctx, name, cents):
        self.note("effects", ctx.run_id, ctx.call_id, name, cents)
        try:
            (self.folder / "trap").unlink()
        except FileNotFoundError:
            await asyncio.sleep(0.02)
            return "Done."
        self.note("crashes", ctx.run_id)
        return os.kill(os.getpid(), signal.SIGKILL)

    def agent(self):
        @tool
        async def pay(ctx: ToolContext, cents: int) -> str:
            """Pay."""
            return await self.effect(ctx, "pay", cents)

        @tool(approval=True)
        async def refund(ctx: ToolContext, cents: int) -> str:
            """Refund."""
            return await self.effect(ctx, "refund", cents)

        @tool(effect="read")
        def look(key: str) -> str:
            """Look up."""
            return f"{key} holds {key[::-1]}. " + "filler " * 150

        model = Billing(self, decide, price=Price(input=1, output=1), max_output_tokens=200, summary="Work went on.")
        clerk = Agent("clerk", model=model, tools=[pay, refund, look, file_tools], instructions="clerk")
        return Agent(
            "chief",
            model=model,
            tools=[pay, refund, look, file_tools, clerk, Skills(self.folder / "skills")],
            budget=Budget(steps=40),
            compaction=Compaction(trigger=3500, keep=400),
        )

    def runtime(self, drive):
        self.chief = self.agent()
        return Runtime(
            self.store,
            agents=[self.chief],
            resources={Sandbox: lambda run: local(self.files(run.root_thread))},
            limits=[SpendLimit(usd=LIMIT, per="caller", window="total")],
            learning=Learning(model=ScriptedModel(propose), every=None, per_day=1000),
            drive=drive,
        )


class Billing(ScriptedModel):
    def __init__(self, world, *args, **settings):
        super().__init__(*args, **settings)
        self._world = world

    async def ask(self, request, on_delta):
        reply = await super().ask(request, on_delta)
        self.requests.clear()
        self._world.note("bills", request.thread, reply.tokens.usd)
        return reply


def decide(request):
    """The same conversation always gets the same reply, so a seed fixes all but the timing."""
    last, place = request.messages[-1], request.summarised + len(request.messages)
    if last.text.startswith("Recall "):
        return call("recall", query=last.text.split()[1])
    if getattr(last, "tool", "") == "recall":
        return f"{last.text} {WHOLE}"
    dice = random.Random(f"{request.thread} {place} {last.text}")
    if dice.random() < (0.25 if last.role == "tool" else 0.05):
        return dice.choice([f"All done. {WHOLE}"] * 4 + [Turn("All d", stop="length"), ""])
    choices = [
        lambda: call("pay", cents=dice.randrange(10**9)),
        lambda: call("refund", cents=dice.randrange(10**9)),
        *[lambda: call("look", key=f"k{dice.randrange(10**8):08}z")] * 2,
        *[lambda: call("write_file", path=f"{dice.randrange(10**9)}.txt", content="by the agent\n")] * 2,
        *[lambda: call("clerk", task=f"Task {dice.random()}")] * (request.instructions != "clerk"),
    ]
    return Turn("Working.", [dice.choice(choices)() for _ in range(dice.choice([1, 1, 2, 3]))], delay=0.005)


def propose(request):
    edit = {"action": "add_pitfall", "text": f"Mind rule {request.messages[0].text.count('Mind rule')}."}
    return {"applicable": True, "diagnosis": "A rule is missing.", "confidence": 0.9, "edits": [edit]}


def supervise(folder, store, fault):
    from tests.guarantees.faults import FAULTS

    world, parent = World(folder, store), os.getppid()
    if fault:
        FAULTS[fault][1](setattr)
    for module in WARM + WARM_FOR_POSTGRES * ("://" in store):
        importlib.import_module(module)
    world.agent()
    while os.getppid() == parent:
        if (worker := os.fork()) == 0:
            with world.runtime("all"):
                world.note("workers", os.getpid())
                signal.pause()
        while os.getppid() == parent and os.waitpid(worker, os.WNOHANG) == (0, 0):
            time.sleep(0.02)
    os.killpg(0, signal.SIGKILL)  # the test is gone, and this group is ours alone


if __name__ == "__main__":
    supervise(*sys.argv[1:])
