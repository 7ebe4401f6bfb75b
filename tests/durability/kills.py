"""Workers that are sent SIGKILL at seeded random instants, and an audit of what they did to the world meanwhile.

Each round has a new store and three runs, on one worker or on two. A run makes parallel reads, writes of every kind,
a call that needs approval and a subagent's run, on a model that streams over HTTP.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import tempfile
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field

from backstay import Agent, ApprovalClosed, AsyncRuntime, Budget, RunAlreadyEnded, Runtime, ToolContext, Use, tool
from tests.durability.provider import Provider, model
from tests.durability.workers import Workers, World, finish, kill
from tests.waiting import until

RUNS = ("r0", "r1", "r2")
KILLS_A_ROUND = 8
# On a machine so slow that workers are killed before they ask the model anything, lives grow until they do.
LONGEST_LIFE, GROWTH = 0.12, 1.5
PAUSE = 0.004
PLANS = {
    "boss": [["look", "peek", "look"], ["mail", "stamp"], ["charge", "ship"], ["clerk"], ["mail"]],
    "clerk": [["peek", "look"], ["charge", "mail"]],
}


@tool(effect="read")
def look(item: str) -> str:
    """Read, on a thread."""
    time.sleep(2 * PAUSE)
    return item


@tool(effect="read")
async def peek(item: str) -> str:
    """Read, on the loop."""
    await asyncio.sleep(2 * PAUSE)
    return item


@tool
async def mail(item: str, world: Use[World]) -> None:
    """A write that nothing can ask about."""
    await asyncio.sleep(PAUSE)
    world.add("did", item)
    await asyncio.sleep(PAUSE)


def _write(world, *words):
    time.sleep(PAUSE)
    world.add(*words)
    time.sleep(PAUSE)


@tool(approval=True)
def charge(item: str, world: Use[World]) -> None:
    """A write that needs approval, and can be reconciled."""
    _write(world, "did", item)


@charge.reconcile
def was_charged(item: str, world: Use[World]) -> bool:
    world.add("reconciled", happened := world.count("did", item) > 0)
    return happened


@tool(on_interrupt="ask")
def ship(item: str, world: Use[World]) -> None:
    """A write that a person is asked about."""
    _write(world, "did", item)


@tool(effect="idempotent")
def stamp(ctx: ToolContext, item: str, world: Use[World]) -> None:
    """A write that may be repeated under its key."""
    _write(world, "stamped", item, ctx.idempotency_key)


def _boss(url):
    tools = [look, peek, mail, charge, ship, stamp]
    clerk = Agent("clerk", model=model(url), tools=tools)
    return Agent("boss", model=model(url), tools=[*tools, clerk], budget=Budget(steps=1000))


def _items(task):
    """The calls of a task, turn by turn. Each has an item of its own."""
    turns = enumerate(PLANS[task.rpartition("/")[2]])
    return [[(name, f"{task}/{turn}.{n}/{name}") for n, name in enumerate(names)] for turn, names in turns]


def _insists(item):
    return zlib.crc32(item.encode()) % 3 > 0


def _script(messages):
    """Follows the plan, but asks again for two in three of the calls that it is told were interrupted."""
    task = next(message["content"] for message in messages if message["role"] == "user")
    replies = [message for message in messages if message["role"] == "assistant"]
    made = [call["function"] for call in replies[-1]["tool_calls"]] if replies else []
    again = [
        (call["name"], arguments)
        for call, result in zip(made, messages[len(messages) - len(made) :], strict=True)
        if "Interrupted:" in result["content"] and _insists((arguments := json.loads(call["arguments"]))["item"])
    ]
    if again:
        return "Again.", again, 20
    left = _items(task)[sum(reply["content"] == "Next." for reply in replies) :]
    if not left:
        return f"Finished {task}.", [], 20
    return "Next.", [(name, {"task" if name == "clerk" else "item": item}) for name, item in left[0]], 20


def _work(world, url):
    async def decide(rt, approval):
        """As a person would who looks at the world first."""
        item = approval.arguments["item"]
        happened = world.count("did", item) > 0
        if approval.kind == "interrupted":
            await rt.answer(approval.id, happened, by="ops")
        elif approval.kind == "repeat" and happened:
            await rt.deny(approval.id, by="ops", reason="It did happen.")
        else:
            world.add("approving", item)
            await rt.approve(approval.id, by="ops")
        world.add("decided", approval.id, approval.kind)

    async def see_through(rt, run_id):
        if not world.count("accepted", run_id):  # what was acknowledged is never asked for again
            await rt.start(boss, f"{run_id}/boss", run_id=run_id, thread=run_id)
            world.add("accepted", run_id)
        run = await rt.wait(run_id)
        while run.status == "waiting" or run.reason == "crash_loop":
            for approval in run.approvals:
                with contextlib.suppress(ApprovalClosed):
                    await decide(rt, approval)
            if run.reason == "crash_loop":
                with contextlib.suppress(RunAlreadyEnded):  # the other worker has resumed it, and seen it through
                    await rt.resume(run_id)
            run = await rt.wait(run_id)

    async def main():
        world.add("opening", os.getpid())
        async with AsyncRuntime(world.store, agents=[boss], resources={World: lambda _: world}) as rt:
            world.add("opened", os.getpid())
            await asyncio.gather(*(see_through(rt, run_id) for run_id in RUNS))

    boss = _boss(url)
    asyncio.run(main())


@dataclass
class Outcome:
    kills: int = 0
    runs: int = 0
    writes: int = 0
    longest_life: float = LONGEST_LIFE
    repeated: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    other: list[str] = field(default_factory=list)
    landed: Counter = field(default_factory=Counter)
    recovered: Counter = field(default_factory=Counter)


def storm(kills, seed, enough=lambda outcome: True):
    """It goes on past `kills` until the outcome is `enough`."""
    outcome, chance = Outcome(), random.Random(seed)
    with Provider(_script, pause=PAUSE / 2) as provider:
        while (outcome.kills < kills or not enough(outcome)) and not outcome.other:
            with tempfile.TemporaryDirectory() as folder:
                world = World(folder)
                left = kills - outcome.kills
                _round(world, provider, chance, left if 0 < left < KILLS_A_ROUND else KILLS_A_ROUND, outcome)
                _audit(world, outcome)
    outcome.other += [f"a request had a call without exactly one result: {each}" for each in provider.malformed]
    outcome.landed["streams that the server saw break"] = provider.cut_streams
    return outcome


def _round(world, provider, chance, kills, outcome):
    url = provider.url
    with Workers() as workers:
        crew = [workers.start(_work, world, url) for _ in range(chance.choice([1, 1, 2]))]
        for _ in range(kills):
            victim = crew.pop(0)
            until(lambda: world.count("opening", victim.pid) or not victim.is_alive())  # noqa: B023
            asked = provider.requests
            time.sleep(chance.uniform(0, outcome.longest_life))
            kill(victim)
            change = GROWTH if provider.requests == asked else 1 / GROWTH
            outcome.longest_life = max(LONGEST_LIFE, outcome.longest_life * change)
            if victim.exitcode != -signal.SIGKILL:  # it had finished
                crew.append(victim)
                break
            outcome.kills += 1
            outcome.landed["kills while the store was being opened"] += not world.count("opened", victim.pid)
            crew.append(workers.start(_work, world, url))
        outcome.other += [f"a worker's exit code was {code}" for code in map(finish, crew) if code != 0]


def _audit(world, outcome):
    lines = [tuple(words) for words in world.lines()]
    done = Counter(words[1] for words in lines if words[0] == "did")
    outcome.writes += done.total()
    outcome.repeated += [f"{item} happened {count} times" for item, count in done.items() if count > 1]
    decisions = Counter(words[1:] for words in lines if words[0] == "decided")
    outcome.other += [f"{each} was decided {count} times" for each, count in decisions.items() if count > 1]
    outcome.recovered.update(f"{kind} decisions" for _, kind in decisions if kind != "call")
    outcome.recovered.update(f"reconciled as {words[1]}" for words in lines if words[0] == "reconciled")
    with Runtime(world.store, drive="none") as rt:
        found = {run.id: run for run in rt.runs()}
        for run_id in RUNS:
            outcome.runs += 1
            run = found.get(run_id)
            if not (run and run.status == "completed" and run.output == f"Finished {run_id}/boss."):
                outcome.lost.append(f"{run_id}: {run}")
                continue
            listed = {each.arguments["item"] for each in run.interrupted}
            outcome.recovered["calls reported as interrupted"] += len(run.interrupted)
            entries = [json.loads(line) for line in rt.export(run.thread, exact=True).splitlines()]
            # Five kills with no progress between them fail a run or its subagent, which drops the calls that were due.
            gave_up = any(entry.get("reason") == "crash_loop" for entry in entries)
            outcome.recovered["runs that failed in a crash loop, and went on"] += gave_up
            outcome.other += _misdeeds(f"{run_id}/boss", lines, done, listed, gave_up)
            outcome.landed.update(_landings(entries))


def _misdeeds(task, lines, done, listed, gave_up):
    for name, item in (each for turn in _items(task) for each in turn):
        excused = gave_up or (name == "mail" and item in listed and not _insists(item))
        keys = {words for words in lines if words[:2] == ("stamped", item)}
        if name == "clerk":
            yield from _misdeeds(item, lines, done, listed, gave_up)
        elif name in ("mail", "charge", "ship", "stamp") and not (done[item] or keys or excused):
            yield f"{item} never happened"
        elif name == "charge" and done[item] and ("approving", item) not in lines[: lines.index(("did", item))]:
            yield f"{item} happened before its approval"
        elif len(keys) > 1:
            yield f"{item} had several idempotency keys"


def _landings(entries):
    """What each run had under way when its owner died."""
    flying = {}
    for entry in entries:
        key, kind = (entry["run"], entry.get("call")), entry["type"]
        if kind == "attempted":
            flying[key] = "a model attempt"
        elif kind == "call_started":
            flying[key] = "a subagent" if "child" in entry else f"one {entry.get('effect', 'write')} call"
        elif kind in ("replied", "attempt_failed", "call_ended", "call_suspended", "asked"):
            flying.pop(key, None)
        elif kind == "crashed":
            doing = [what for (run, _), what in flying.items() if run == entry["run"]]
            yield "runs cut " + ("in parallel calls" if doing[1:] else f"in {doing[0]}" if doing else "between steps")
