"""The app that the workers of `benchmarks.scaling` load: runs of three quick steps, under the limit that it names."""

import os

from backstay import Agent, Price, Runtime, SpendLimit, tool
from backstay.testing import ScriptedModel, Turn, call

STEPS = 3
LIMITS = {"none": [], "tenant": [SpendLimit(usd=1e6, per="tenant")], "shared": [SpendLimit(usd=1e6)]}


@tool
async def step(i: int) -> str:
    """Do step i."""
    return "x" * 200


turns = [Turn("On it now.", [call(step, i=i)] if i < STEPS - 1 else [], delay=0.01) for i in range(STEPS)]
agent = Agent("scale", model=ScriptedModel(turns, price=Price(input=3, output=15)), tools=[step])
if limit := os.environ.get("BENCHMARK_LIMIT"):
    runtime = Runtime(agents=[agent], limits=LIMITS[limit])
