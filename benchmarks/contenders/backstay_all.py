"""Backstay with everything on that the peers' set-ups lack: money limits, a policy, a hook on each result, skills,
memory, a scorer, learning, stored agents and a callback. No tracing SDK is set, as none is for the peers."""

import asyncio
from collections import defaultdict
from functools import partial

from backstay import Catalog, Hook, Learning, Memory, Price, Rule, Rules, SpendLimit
from backstay.skills import Skills

from . import workload
from .backstay import contender


async def passes(*_):
    return None


scored, told = defaultdict(asyncio.Event), defaultdict(asyncio.Event)


async def scorer(run):
    scored[run.id].set()
    return run.status == "completed"


async def on_end(run):
    told[run.id].set()


async def afterwards(run_id):
    """Scoring and callbacks come after a run's answer, and their CPU counts too. A cold start ends at the answer."""
    if workload.MODE in ("steps", "many", "stream"):
        await scored[run_id].wait()
        await told[run_id].wait()


(skill := workload.FOLDER / "skills" / "counting").mkdir(parents=True, exist_ok=True)
(skill / "SKILL.md").write_text("---\nname: counting\ndescription: Use when counting steps.\n---\nCount from zero.\n")
workload.main(
    partial(
        contender,
        price=Price(input=1, output=5),
        usd=10_000,
        toolsets=[Skills(skill.parent)],
        agent={"hooks": [Hook("result", passes)], "memory": Memory(), "scorer": scorer},
        limits=[SpendLimit(usd=100_000)],
        policy=Rules(Rule("deny", tool="step", args={"i": -1})),
        learning=Learning(),
        catalog=Catalog(models={}),
        on_end=on_end,
        afterwards=afterwards,
    )
)
