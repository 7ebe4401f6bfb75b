"""The command that offers an app's agents to an MCP client."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from backstay import AsyncRuntime, InvalidInput
from backstay.cli import apps
from backstay.cli.config import mcp_servers
from backstay.cli.options import BudgetOptions, Common, StartOptions, option, parse_json
from backstay.inputs import check_amount
from backstay.integrations import otel


def mcp(
    common: Common,
    budget: BudgetOptions,
    agent: Annotated[list[str] | None, option("NAME", "Offer only this agent. Repeatable.")] = None,
    caller: Annotated[str, option("ID", "Who the runs act for; mcp unless set. Only their runs are seen.")] = "mcp",
    context: Annotated[str | None, option("JSON", "The context of every run.")] = None,
    approval: Annotated[str | None, option("MODE", "An approval mode that applies beside the agents' own.")] = None,
    wait: Annotated[float, option("SECONDS", "When a call returns the run's id instead; 50 unless set.")] = 50,
) -> None:
    """Offer the agents of --app as the tools of an MCP server, on standard input and output.

    The client can start runs, ask about them and cancel them. It cannot decide their approvals.
    """
    mcp_servers.require_extra()
    from backstay.integrations.mcp import server_for

    if common.app is None:
        raise InvalidInput("Name the agents to offer, as in: backstay mcp --app shop:runtime")
    check_amount("--wait", wait, error=InvalidInput)
    with _stdout_to_stderr():
        settings = apps.load(common)
    run_context = parse_json("--context", context)
    if names := agent or list(settings.agents):
        agents = [apps.choose_agent(settings, name) for name in names]
    else:
        agents = [apps.choose_agent(settings, None)]
    rt = AsyncRuntime.from_options(settings.replace(drive="own"))
    mode = StartOptions(approval=approval).mode()
    server = server_for(
        rt.as_caller(caller), agents, wait=wait, context=run_context, budget=budget.budget(), approval=mode
    )
    asyncio.run(_serve(rt, server))


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect the file descriptor of standard output while the app loads.

    What its subprocesses or C libraries print there would break the client's first read.
    """
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


async def _serve(rt: AsyncRuntime, server: Any) -> None:
    from mcp.server.stdio import stdio_server

    async def stop() -> None:
        await rt.close()
        otel.flush()
        os._exit(0)  # A thread is blocked on standard input, and nothing can wake it.

    loop = asyncio.get_running_loop()
    for each in (signal.SIGINT, signal.SIGTERM):
        if sys.platform == "win32":  # Its event loop takes no signal handlers.
            signal.signal(each, lambda *_: asyncio.run_coroutine_threadsafe(stop(), loop))
        else:
            loop.add_signal_handler(each, lambda: asyncio.create_task(stop()))
    # The transport takes the real standard output for itself, and sends whatever else is printed to standard error.
    with contextlib.redirect_stdout(sys.__stdout__):
        async with stdio_server() as (reading, writing), rt:
            with contextlib.redirect_stdout(sys.stderr):
                await server.run(reading, writing, server.create_initialization_options())
