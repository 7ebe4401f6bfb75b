"""Pydantic AI, made durable by DBOS on SQLite or PostgreSQL, with the tool as a DBOS step."""

from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from . import workload


async def drain(context, events):
    """With a handler the agent streams, as the other contenders do."""
    async for _ in events:
        pass


database = workload.STORE if "://" in workload.STORE else f"sqlite:///{workload.STORE}"
DBOS(config={"name": "bench", "system_database_url": database, "enable_otlp": False, "log_level": "ERROR"})
agent = Agent(
    OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=workload.BASE_URL)),
    name="bench",
    tools=[DBOS.step()(workload.step)],
    capabilities=[DBOSDurability(event_stream_handler=drain)],
)


@DBOS.workflow()
async def workflow(prompt):
    return (await agent.run(prompt, usage_limits=UsageLimits(request_limit=None))).output


async def run(run_id, prompt):
    with SetWorkflowID(run_id):
        return await workflow(prompt)


async def resume(run_id, prompt):  # launching has already restarted it
    handle = await DBOS.retrieve_workflow_async(run_id)
    return await handle.get_result()


@asynccontextmanager
async def contender():
    DBOS.launch()
    try:
        yield run, resume
    finally:
        DBOS.destroy()


workload.main(contender)
