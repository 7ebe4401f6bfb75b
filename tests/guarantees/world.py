"""An agent whose every effect and bill is written where the runtime cannot reach, and the workers that drive it.

`python -m tests.guarantees.world FOLDER STORE FAULT` keeps a worker alive: each that dies is followed by a new one.
"""

import asyncio
import contextlib
import importlib
import itertools
import json
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path

import aiohttp

from backstay import (
    Agent,
    Budget,
    CallFailed,
    Compaction,
    Deferred,
    Flow,
    Happened,
    Learning,
    Price,
    Runtime,
    SpendLimit,
    ToolContext,
    sleep,
    tool,
    workflow,
)
from backstay.sandbox import Sandbox, execute, file_tools, local
from backstay.skills import Skills
from backstay.testing import ScriptedModel, Turn, call

WHOLE = "THE END"
WITHDRAW = "withdraw_pending_call"
LIMIT = 0.6  # dollars for each caller; a reply costs a few tenths of a cent
SKILL = b"---\r\nname: manners\r\ndescription: How to behave.\r\n---\r\n\r\n## Pitfalls\r\n\r\n- Never shout.\r\n"
CURRENCIES = ("EUR", "USD", "GBP")
REFUND_NAMES = ("refund", "give_back")
MISHAPS = ("lost reply", "error", "exit in a task", "lazy error", "refused next")
# It writes a file, and goes on until a person has saved theirs. It is too slow to be taken for a quick command.
COMMAND = "echo by the agent > {name}; until [ -e person-new-{name} ]; do sleep 0.02; done; sleep 2.5"
# Loaded once, and not in each worker.
WARM = ["backstay.learning.service", "backstay.undo.files.recorder", "backstay.workflows.program"]
WARM_FOR_POSTGRES = ["backstay.journal.postgres", "backstay.engine.cluster.queue"]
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

    def take(self, name):
        """Whether the tour had left this file for the next write. Only one write gets it."""
        try:
            (self.folder / name).unlink()
        except FileNotFoundError:
            return False
        return True

    def release(self):
        """The number of the latest deployment, and whether it has a policy."""
        return (self.read("releases") or [(0, True)])[-1]

    async def effect(self, ctx, name, cents, currency, release):
        def act():
            self.note("effects", ctx.run_id, ctx.call_id, name, cents, currency, release)

        mishap = next((each for each in MISHAPS if self.take(each)), None)
        if mishap:
            self.note("mishaps", mishap)
            return await suffer(mishap, act)
        act()
        if not self.take("trap"):
            await asyncio.sleep(0.02)
            return "Done."
        self.note("crashes", ctx.run_id)
        return os.kill(os.getpid(), signal.SIGKILL)

    def agents(self, release=0):
        """Each release has another default currency, and another name for its refunds."""
        usual, name = CURRENCIES[release % 3], REFUND_NAMES[release % 2]

        @tool
        async def pay(ctx: ToolContext, cents: int) -> object:
            """Pay."""
            ctx.context["paid"].append(ctx.call_id)
            return await self.effect(ctx, "pay", cents, "", release)

        @tool
        async def claim(ctx: ToolContext, cents: int) -> Deferred[int]:
            """File a claim. Its key is known outside before the call waits, so a result can come first."""
            self.note("claims", ctx.idempotency_key, ctx.run_id, ctx.call_id)
            result = await self.effect(ctx, "claim", cents, "", release)
            return Deferred() if result == "Done." else result

        @claim.reconcile
        def find_claim(ctx: ToolContext):
            is_filed = (ctx.run_id, ctx.call_id) in {each[:2] for each in self.read("effects")}
            return Happened(Deferred()) if is_filed else None

        @tool(name=name, aliases=[each for each in REFUND_NAMES if each != name], approval=True)
        async def refund(ctx: ToolContext, cents: int, currency: str = usual) -> object:
            """Refund."""
            return await self.effect(ctx, "refund", cents, currency, release)

        @tool(effect="read")
        def look(key: str) -> str:
            """Look up."""
            return f"{key} holds {key[::-1]}. " + "filler " * 150

        model = Billing(self, decide, price=Price(input=1, output=1), max_output_tokens=200, summary="Work went on.")
        tools = [pay, refund, claim, sleep, look, file_tools]
        clerk = Agent("clerk", model=model, tools=tools, instructions="clerk")

        @workflow(tools=[file_tools], budget=Budget(steps=40))
        async def batch(flow: Flow, task: str) -> str:
            """Do one of everything, and tell the claim's result."""
            first, second, third, fourth = random.Random(task).sample(range(10**9), 4)
            overlapping = [flow.call(pay, cents=first), flow.call(pay, cents=second), flow.call(refund, cents=third)]
            *_, verdict = await asyncio.gather(*map(attempt, [*overlapping, flow.call(claim, cents=fourth)]))
            await flow.sleep(0.02)
            await attempt(flow.call("write_file", path=f"{first}.txt", content="by the agent\n"))
            if first % 3 == 0:
                await attempt(flow.run(clerk, task))
            return f"Verdict {verdict}. {WHOLE}"

        shared = {"model": model, "compaction": Compaction(trigger=3800, keep=400)}
        shared["tools"] = [*tools, execute, clerk, batch, Skills(self.folder / "skills")]
        deputy = Agent("deputy", handoffs=["chief"], **shared)
        return Agent("chief", handoffs=[deputy], budget=Budget(steps=40), **shared), batch

    def runtime(self, drive):
        release, has_policy = self.release()
        self.chief, self.batch = self.agents(release)

        def policy(request):
            is_payment = request.tool == "pay" and drive == "all"  # the tour may undo what any release allowed
            return "deny" if is_payment and is_forbidden(request.arguments["cents"], release) else "allow"

        return Runtime(
            self.store,
            agents=[self.chief, self.batch],
            policy=policy if has_policy else None,
            resources={Sandbox: lambda run: local(self.files(run.root_thread))},
            limits=[SpendLimit(usd=LIMIT, per="caller", window="total")],
            learning=Learning(model=ScriptedModel(propose), every=None, per_day=1000),
            drive=drive,
        )


async def attempt(awaited):
    with contextlib.suppress(CallFailed):
        return await awaited


def is_forbidden(cents, release):
    """Every release's policy forbids some payments, and others beside."""
    return cents % 8 in (0, 1 + release % 2)


async def suffer(mishap, act):
    """Have the effect, and then go wrong."""

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        act()
        writer.close()

    async def leave():
        sys.exit(2)

    if mishap == "lost reply":
        async with await asyncio.start_server(serve, "127.0.0.1") as bank, aiohttp.ClientSession() as session:
            await session.post(f"http://127.0.0.1:{bank.sockets[0].getsockname()[1]}")
    act()
    if mishap == "exit in a task":
        await asyncio.gather(leave())
    if mishap == "lazy error":
        return (1 // each for each in [0])
    if mishap == "refused next":
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            await asyncio.open_connection(*unused.getsockname())
    raise KeyError("receipt")


class Billing(ScriptedModel):
    def __init__(self, world, *args, **settings):
        super().__init__(*args, **settings)
        self._world = world

    async def ask(self, request, on_delta):
        if not is_well_formed(request.messages):
            self._world.note("malformed", request.thread, [str(each)[:150] for each in request.messages])
        reply = await super().ask(request, on_delta)
        self.requests.clear()
        self._world.note("bills", request.thread, reply.tokens.usd)
        return reply


def is_well_formed(messages):
    """Whether each call is followed by its result and no result stands alone, as every provider demands."""
    unanswered = set()
    for message in messages:
        if message.role == "tool" and message.call in unanswered:
            unanswered.remove(message.call)
        elif message.role == "tool" or unanswered:
            return False
        else:
            unanswered = {each.id for each in getattr(message, "calls", ())}
    return not unanswered


def decide(request):
    """The same conversation always gets the same reply, so a seed fixes all but the timing."""
    last, place = request.messages[-1], request.summarised + len(request.messages)
    if last.text.startswith("Recall "):
        return call("recall", query=last.text.split()[1])
    if getattr(last, "tool", "") == "recall":
        return f"{last.text} {WHOLE}"
    if last.text.startswith("Command "):
        return call("execute", command=last.text.removeprefix("Command "))
    if last.text.startswith("Pay "):
        return call("pay", cents=int(last.text.split()[1]))
    if last.text.startswith("Claim "):
        return call("claim", cents=int(last.text.split()[1]))
    if last.text.startswith("Withdraw "):
        return call(WITHDRAW, call=last.text.split()[1])
    transfer = call("transfer_to_deputy" if request.agent == "chief" else "transfer_to_chief")
    if last.text.startswith("Transfer "):
        return transfer
    if last.text.startswith("Answer ") or getattr(last, "tool", "") == "execute":
        return WHOLE
    refund = next(each.name for each in request.tools if each.name in REFUND_NAMES)
    if last.text.startswith("Refund "):
        return call(refund, cents=int(last.text.split()[1]))
    if again := retry(request, refund):
        return again
    dice = random.Random(f"{request.thread} {place} {last.text}")
    if dice.random() < (0.25 if last.role == "tool" else 0.05):
        return dice.choice([f"All done. {WHOLE}"] * 4 + [Turn("All d", stop="length"), ""])
    choices = [
        lambda: call("pay", cents=dice.randrange(10**9)),
        lambda: call(refund, cents=dice.randrange(10**9)),
        *[lambda: call("look", key=f"k{dice.randrange(10**8):08}z")] * 2,
        *[lambda: call("write_file", path=f"{dice.randrange(10**9)}.txt", content="by the agent\n")] * 2,
        lambda: dice.choice([call("claim", cents=dice.randrange(10**9)), call("sleep", seconds=0.05)]),
    ]
    if request.agent != "clerk":
        # Each call draws its own task: a batch that is given the same one twice rightly pays the same amounts twice.
        subagents = ("clerk", "clerk", "batch")
        choices.append(lambda: dice.choice([*(call(to, task=f"Task {dice.random()}") for to in subagents), transfer]))
    if pending := [each.call for each in request.messages if getattr(each, "outcome", "") == "pending"]:
        choices.append(lambda: call(WITHDRAW, call=pending[-1]))
    return Turn("Working.", [dice.choice(choices)() for _ in range(dice.choice([1, 1, 2, 3]))], delay=0.005)


def retry(request, refund):
    """The last turn's payment or refund once more, if it did not succeed, under the name that its tool has today."""
    calls = {each.id: each for message in request.messages for each in getattr(message, "calls", ())}
    for message in itertools.takewhile(lambda each: each.role == "tool", reversed(request.messages)):
        made = calls.get(message.call)
        if message.outcome in ("failed", "interrupted") and made and made.name in ("pay", *REFUND_NAMES):
            return call("pay" if made.name == "pay" else refund, made.arguments)
    return None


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
    world.agents()
    while os.getppid() == parent:
        if (worker := os.fork()) == 0:
            release = world.release()
            with world.runtime("all"):
                world.note("workers", os.getpid())
                while world.release() == release:
                    time.sleep(0.02)
            os._exit(0)
        while os.getppid() == parent and os.waitpid(worker, os.WNOHANG) == (0, 0):
            time.sleep(0.02)
    os.killpg(0, signal.SIGKILL)  # the test is gone, and this group is ours alone


if __name__ == "__main__":
    supervise(*sys.argv[1:])
