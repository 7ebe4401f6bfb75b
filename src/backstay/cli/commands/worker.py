"""The command that starts a process which only drives runs."""

import asyncio
import json
import signal
from typing import Annotated

from backstay import AsyncRuntime, DefinitionError, InvalidInput
from backstay.cli import apps
from backstay.cli.console import note, say
from backstay.cli.options import Common, option
from backstay.inputs import check_amount


def worker(
    common: Common,
    concurrency: Annotated[int | None, option("N", "How many runs to drive at once. By default the app's.")] = None,
    grace: Annotated[float, option("SECONDS", "How long running tools get after SIGTERM; 30 unless set.")] = 30,
) -> None:
    """Drive the runs of an app's agents, and fire its schedules, until SIGTERM or Ctrl-C."""
    check_amount("--concurrency", concurrency, whole=True, positive=True, error=InvalidInput)
    check_amount("--grace", grace, error=InvalidInput)
    settings = apps.load(common)
    if not (settings.agents or settings.catalog):
        raise DefinitionError("A worker needs agents. Give --app MODULE:NAME, naming a Runtime(agents=[...]).")
    settings = settings.replace(drive="all", max_concurrent_runs=concurrency or settings.max_concurrent_runs)
    asyncio.run(_drive_until_signal(AsyncRuntime.from_options(settings), grace=grace, as_json=common.json))


async def _drive_until_signal(rt: AsyncRuntime, *, grace: float, as_json: bool) -> None:
    loop = asyncio.get_running_loop()
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(signalled.set))
    status = await rt.status()
    agents = list(rt.options.agents)
    if as_json:
        say(json.dumps({"worker": status.worker, "store": status.store, "agents": agents}))
    else:
        note(f"Driving {', '.join(agents) or 'stored agents'} on {status.store}.")
    tasks: list[asyncio.Task[None]] = []

    async def close_on_signals() -> None:
        """Close with the grace period at the first signal, and at once at the second."""
        for seconds in (grace, 0):
            await signalled.wait()
            signalled.clear()
            tasks.append(asyncio.create_task(rt.close(seconds)))
            if seconds:
                note(f"Stopping. Running tools have {seconds:g} s to finish; signal again to cut them off.")

    tasks.append(asyncio.create_task(close_on_signals()))
    try:
        await rt.wait_closed()
    finally:
        for task in tasks:
            task.cancel()
