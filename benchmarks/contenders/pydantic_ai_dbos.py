"""Pydantic AI, made durable by DBOS on SQLite or PostgreSQL, with the tool as a DBOS step."""

from contextlib import asynccontextmanager

from dbos import DBOS, SetWorkflowID
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from . import workload
from .pydantic_ai import text_of

followers = {}


async def drain(context, events):
    """With a handler the agent streams, as the other contenders do."""
    show = followers.get(DBOS.workflow_id)
    async for event in events:
        if show:
            show(text_of(event))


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


def follow(run_id, prompt):  # the text goes straight to the follower, and not through a stored DBOS stream
    def start(show):
        followers[run_id] = show
        return run(run_id, prompt)

    return workload.shown_by(start)


@asynccontextmanager
async def contender():
    DBOS.launch()
    try:
        yield run, resume, follow
    finally:
        DBOS.destroy()


workload.main(contender)
