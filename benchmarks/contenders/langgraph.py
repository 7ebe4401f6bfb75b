"""LangChain's `create_agent` on LangGraph, with SQLite checkpoints and `durability="sync"`."""

from contextlib import asynccontextmanager

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from . import workload


@asynccontextmanager
async def contender():
    model = ChatOpenAI(model="scripted", base_url=workload.BASE_URL, streaming=True, stream_usage=True)
    async with AsyncSqliteSaver.from_conn_string(workload.STORE) as saver:
        agent = create_agent(model, [workload.step], checkpointer=saver)

        async def invoke(run_id, given):
            config = {"configurable": {"thread_id": run_id}}
            return (await agent.ainvoke(given, config, durability="sync"))["messages"][-1].content

        async def run(run_id, prompt):
            return await invoke(run_id, {"messages": [("user", prompt)]})

        async def resume(run_id, prompt):
            return await invoke(run_id, None)

        async def follow(run_id, prompt):
            given, config = {"messages": [("user", prompt)]}, {"configurable": {"thread_id": run_id}}
            async for message, _ in agent.astream(given, config, stream_mode="messages", durability="sync"):
                yield message.content

        yield run, resume, follow


workload.main(contender)
