"""Backstay with its defaults. The tool has the default effect, a write, so its intent is on disk before it starts."""

from contextlib import asynccontextmanager

from backstay import Agent, AsyncRuntime, Budget, Model, tool
from backstay.events import TextDelta

from . import workload


@asynccontextmanager
async def contender(*, price=None, usd=None, toolsets=(), agent=None, afterwards=None, **settings):
    model = Model("openai-chat:scripted", base_url=workload.BASE_URL, price=price)
    tools, budget = [tool(workload.step), toolsets], Budget(steps=10_000, usd=usd)
    agent = Agent("bench", model=model, tools=tools, budget=budget, **agent or {})
    async with AsyncRuntime(workload.STORE, agents=[agent], **settings) as runtime:

        async def run(run_id, prompt):
            ended = await runtime.run(agent, prompt, run_id=run_id)
            if afterwards:
                await afterwards(run_id)
            return ended.output

        async def resume(run_id, prompt):  # opening the runtime has already continued it
            return (await runtime.wait(run_id)).output

        async def follow(run_id, prompt):
            async for event in runtime.events(await runtime.start(agent, prompt, run_id=run_id)):
                if isinstance(event, TextDelta):
                    yield event.text
            if afterwards:
                await afterwards(run_id)

        yield run, resume, follow


if __name__ == "__main__":
    workload.main(contender)
