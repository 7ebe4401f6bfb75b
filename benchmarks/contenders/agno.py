"""Agno with a `SqliteDb` and `checkpoint="tool-batch"`, which saves the run after each turn of the model."""

from contextlib import asynccontextmanager

from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat

from . import workload


async def pieces_of(events):
    async for event in events:
        if event.event == "RunContent" and event.content:
            yield event.content


@asynccontextmanager
async def contender():
    agent = Agent(
        id="bench",
        model=OpenAIChat(id="scripted", base_url=workload.BASE_URL),
        tools=[workload.step],
        db=SqliteDb(db_file=workload.STORE),
        checkpoint="tool-batch",
        telemetry=False,
    )

    def follow(run_id, prompt):
        return pieces_of(agent.arun(prompt, session_id=run_id, run_id=run_id, stream=True))

    async def run(run_id, prompt):
        return "".join([piece async for piece in follow(run_id, prompt)])

    async def resume(run_id, prompt):
        events = agent.acontinue_run(session_id=run_id, run_id=run_id, stream=True)
        return "".join([piece async for piece in pieces_of(events)])

    yield run, resume, follow


workload.main(contender)
