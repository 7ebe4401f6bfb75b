"""The app that the workers of these tests load. The environment names its model, its world and its spend limit."""

import os
import time

from backstay import Agent, CallFailed, Deferred, Flow, Happened, Runtime, SpendLimit, ToolContext, Use, tool, workflow
from tests.durability.provider import model
from tests.durability.workers import World

PAUSE = 0.01


def trap(world, pid):
    return world.path.with_name(f"trap-{pid}")


@tool(effect="read")
async def look(item: str) -> str:
    """Read."""
    return item


@tool
async def mail(item: str, world: Use[World]) -> None:
    """A write that nothing can ask about."""
    world.add("did", item, os.getpid())


@tool
def charge(item: str, world: Use[World]) -> None:
    """A write that can be reconciled. While this process has a trap, it stops between its intent and its effect."""
    if trap(world, os.getpid()).exists():
        world.add("trapped", os.getpid(), item)
    while trap(world, os.getpid()).exists():
        time.sleep(PAUSE)
    time.sleep(PAUSE)
    world.add("did", item, os.getpid())
    time.sleep(PAUSE)


@charge.reconcile
def was_charged(item: str, world: Use[World]) -> bool:
    world.add("reconciled", happened := world.count("did", item) > 0, item)
    return happened


@tool(effect="idempotent")
async def stamp(ctx: ToolContext, item: str, world: Use[World]) -> None:
    """A write that may be repeated under its key."""
    world.add("stamped", item, ctx.idempotency_key)


@tool
def claim(item: str, world: Use[World]) -> Deferred[str]:
    """A write whose result comes from outside, perhaps before the call has returned."""
    world.add("did", item, os.getpid())
    time.sleep(PAUSE)
    return Deferred(item)


@claim.reconcile
def was_claimed(item: str, world: Use[World]):
    return Happened(Deferred(item)) if world.count("did", item) else False


@tool(approval=True)
def refund(item: str, world: Use[World]) -> None:
    """A write that needs approval."""
    world.add("did", item, os.getpid())


def script(messages):
    """The prompt is a name and then tools, which are called in turn, whatever comes of them."""
    name, *plan = next(message["content"] for message in messages if message["role"] == "user").split()
    if left := plan[sum(message["role"] == "assistant" for message in messages) :]:
        return "Next.", [(left[0], {"item": f"{name}/{left[0]}"})], 200
    results = [message["content"] for message in messages if message["role"] == "tool"]
    return " ".join([f"Finished {name}.", *(each for each in results if each.startswith("paid:"))]), [], 200


def clerk(url):
    return Agent("clerk", model=model(url), tools=[look, mail, charge, stamp, claim, refund])


def pipeline(helper):
    @workflow(name="pipeline")
    async def follow(flow: Flow, prompt: str) -> str:
        """Does what the clerk does with the same prompt, but leaves the reading to a child run."""
        name, *plan = prompt.split()
        results = []
        for step in plan:
            if step == "look":
                await flow.run(helper, f"{name} look")
                continue
            try:
                results.append(await flow.call(WRITES[step], item=f"{name}/{step}"))
            except CallFailed as failure:
                if failure.outcome != "interrupted":
                    raise
        return " ".join([f"Finished {name}.", *filter(None, results)])

    return follow


WRITES = {"mail": mail, "charge": charge, "stamp": stamp, "claim": claim}


if os.environ.get("CLUSTER_MODEL"):
    _world, _usd = World(os.environ["CLUSTER_WORLD"]), os.environ.get("CLUSTER_LIMIT")
    _clerk = clerk(os.environ["CLUSTER_MODEL"])
    runtime = Runtime(
        agents=[_clerk, pipeline(_clerk)],
        resources={World: lambda run: _world},
        limits=[SpendLimit(usd=float(_usd), per="group", window="total")] if _usd else [],
        drive="none",  # which a server keeps to, and a worker does not
    )
