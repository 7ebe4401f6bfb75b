"""Serves agents as the tools of an MCP server. No tool here decides an approval: a person must do that elsewhere."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from backstay import events
from backstay.core.agent import Agent
from backstay.core.errors import BackstayError, DefinitionError, NotFound, RunAlreadyEnded
from backstay.core.names import nearest
from backstay.core.redact import excerpt, redact_value
from backstay.core.tool import Tool
from backstay.engine import inputs
from backstay.engine.views import Run
from backstay.engine.wait_views import ResultWait, TimeWait
from backstay.runtime.asynchronous import AsyncRuntime
from backstay.workflows import Workflow

_UNFINISHED = ("queued", "running")
_WAKING_SECONDS = 0.05
_WAITING_MESSAGE = (
    "It waits for a person, and you cannot decide for them. Tell the user what is pending, and that "
    "`backstay approvals` lists it, given this server's store. Do not start it again: once they have decided, "
    "call get_run. To ask about it or to change it, send a prompt with its thread."
)


def server_for(rt: AsyncRuntime, agents: Sequence[Agent], wait: float, **options: Any) -> Server[Any]:
    """Return an MCP server that has a tool for each agent, and `get_run` and `cancel_run`.

    `rt` is one caller's view of a runtime. A call returns within `wait` seconds, even if its run has not ended.
    `options` are passed to each `rt.start`.
    """
    for agent in agents:
        inputs.context(agent, options.get("context"))  # a bad context is refused now, and not at the first call
    tools = _tools(rt, agents, options)

    async def list_tools(*_: object) -> types.ListToolsResult:
        listed = [types.Tool(name=t.name, description=t.description, input_schema=t.schema) for t in tools.values()]
        return types.ListToolsResult(tools=listed)

    async def call_tool(ctx: ServerRequestContext[Any], params: types.CallToolRequestParams) -> types.CallToolResult:
        if (tool := tools.get(params.name)) is None:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name!r:.80}.{nearest(params.name, tools)}")
        try:
            run = await tool(**tool.parameters.parse(json.dumps(params.arguments or {})))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    last_moment = datetime.now(UTC) + timedelta(seconds=wait)
                    await _follow(rt, run, ctx.session.report_progress)
                    while (run := await rt.get(run)).wakes_at and run.wakes_at < last_moment and not run.approvals:
                        await asyncio.sleep((run.wakes_at - datetime.now(UTC)).total_seconds() + _WAKING_SECONDS)
                        await _follow(rt, await rt.get(run), ctx.session.report_progress)
            return _result(await rt.get(run))
        except (BackstayError, ValueError) as error:
            return types.CallToolResult(content=[types.TextContent(text=excerpt(str(error)))], is_error=True)

    return Server("backstay", version=version("backstay"), on_list_tools=list_tools, on_call_tool=call_tool)


def _tools(rt: AsyncRuntime, agents: Sequence[Agent], options: dict[str, Any]) -> dict[str, Tool]:
    async def find_served_run(run_id: str | None) -> Run:
        for run in await rt.runs(limit=1) if run_id is None else [await rt.get(run_id)]:
            if any(agent.name == run.agent for agent in agents) and run.parent is None:
                return run
        raise NotFound("There is no such run of these agents. Give the run_id from an earlier result.")

    async def get_run(run_id: str | None = None) -> Run:
        """Get the answer or the status of a run that was waiting or still working.

        Args:
            run_id: From an earlier result. By default the latest run.
        """
        return await find_served_run(run_id or None)

    async def cancel_run(run_id: str) -> Run:
        """End a run for good. What it has already done stays done."""
        return await rt.cancel(await find_served_run(run_id))

    def tool_for(agent: Agent) -> Tool:
        async def start(
            prompt: str, thread: str | None = None, run_id: str | None = None, restart: bool = False
        ) -> Run:
            """Start a run.

            Args:
                prompt: The task. The agent sees nothing of your conversation, so say all that it needs.
                thread: From an earlier result, to continue that conversation.
                run_id: An id of your choice. The same request with the same id runs only once.
                restart: Go back to this agent, if it has handed the thread to another.
            """
            # Models often fill what is optional with an empty string.
            return await rt.start(
                agent,
                prompt,
                thread=thread or None,
                run_id=run_id or None,
                if_busy="overtake",
                restart=restart,
                **options,
            )

        if isinstance(agent, Workflow) and agent.input_shape:
            start.__annotations__["prompt"] = agent.input
        served = start if agent.handoffs else functools.partial(start, restart=False)
        return Tool(served, name=agent.name, description=agent.description or f"Hand a task to the {agent.name} agent.")

    own = {tool.name: tool for tool in (Tool(get_run), Tool(cancel_run))}
    if taken := [agent.name for agent in agents if agent.name in own]:
        raise DefinitionError(f"The server has its own tool named {taken[0]}. Rename that agent, or leave it out.")
    return {agent.name: tool_for(agent) for agent in agents} | own


async def _follow(rt: AsyncRuntime, run: Run, report: Callable[[float, None, str], Awaitable[None]]) -> None:
    """Wait until the run ends or waits, reporting each of its calls as progress."""

    async def progress() -> None:
        async for event in rt.events(run):
            if isinstance(event, events.CallStarted) and event.id:
                await report(event.id, None, f"Calling {event.tool}")
            elif isinstance(event, events.HandedOff) and event.id:
                await report(event.id, None, f"Handed to {event.agent}")

    can_go_on = run.status in _UNFINISHED or run.reason == "deadline"
    if can_go_on and run.reason != "restored":  # only a person may resume that
        reporting = asyncio.create_task(progress())
        try:  # `resume` also takes up a run that a crash cut off, or that was decided in another process
            with contextlib.suppress(RunAlreadyEnded):
                await rt.resume(run)
            await reporting
        finally:
            reporting.cancel()


def _pending(wait: ResultWait | TimeWait) -> dict[str, Any]:
    pending = {"kind": wait.kind, "tool": wait.tool, "arguments": dict(wait.arguments)}
    note = wait.note if isinstance(wait, ResultWait) else ""
    return pending | {"note": note, "deadline": wait.deadline.isoformat() if wait.deadline else None}


def _result(run: Run) -> types.CallToolResult:
    data: dict[str, Any] = {"run_id": run.id, "thread": run.thread, "status": run.status.value}
    if run.last_agent != run.agent:
        data["agent"] = run.last_agent
    if run.status == "completed":
        data["output"] = run.json_output
    elif run.approvals:
        data["message"] = _WAITING_MESSAGE
        data["pending"] = [{"kind": a.kind, "tool": a.tool, "arguments": dict(a.arguments)} for a in run.approvals]
    elif run.status == "waiting" and run.waits:
        data["message"] = f"{run.message} You cannot end that wait. Do not start it again: call get_run later."
        data["pending"] = [_pending(each) for each in run.waits if isinstance(each, ResultWait | TimeWait)]
    else:
        is_working = run.status in _UNFINISHED and not run.is_held
        data["message"] = "It is still working. Call get_run." if is_working else run.message
    if run.interrupted:
        data["may_have_happened"] = [{"tool": each.tool, "arguments": dict(each.arguments)} for each in run.interrupted]
    data = redact_value(data)
    text = types.TextContent(text=json.dumps(data, ensure_ascii=False))
    return types.CallToolResult(content=[text], structured_content=data, is_error=run.status in ("failed", "stopped"))
