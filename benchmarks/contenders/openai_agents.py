"""The OpenAI Agents SDK on Chat Completions, with a `SQLiteSession`."""

from contextlib import asynccontextmanager, closing

from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from . import workload


@asynccontextmanager
async def contender():
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=workload.BASE_URL))
    agent = Agent(name="bench", model=model, tools=[function_tool(workload.step)])

    async def run(run_id, given):
        with closing(SQLiteSession(run_id, workload.STORE)) as session:
            result = Runner.run_streamed(agent, given, session=session, max_turns=10_000)
            async for _ in result.stream_events():
                pass
        return result.final_output

    async def resume(run_id, prompt):  # a session is history, not a checkpoint: the nearest thing is to go on from it
        return await run(run_id, [])

    async def follow(run_id, prompt):
        with closing(SQLiteSession(run_id, workload.STORE)) as session:
            async for event in Runner.run_streamed(agent, prompt, session=session).stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    yield event.data.delta

    yield run, resume, follow


workload.main(contender)
