"""`backstay worker`: a process that only drives runs."""

import asyncio
import dataclasses
import json
import signal
from typing import Annotated

from backstay.cli import apps
from backstay.cli.console import note, say
from backstay.cli.options import Common, option
from backstay.core.budget import check_amount
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.engine.opener import EngineOpener
from backstay.runtime.features import FEATURES
from backstay.runtime.options import RuntimeOptions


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
    width = concurrency or settings.max_concurrent_runs
    asyncio.run(_work(dataclasses.replace(settings, drive="all", max_concurrent_runs=width), grace, common.json))


async def _work(settings: RuntimeOptions, grace: float, as_json: bool) -> None:
    loop, signalled = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(signalled.set))
    engine = await EngineOpener(settings, FEATURES).engine()
    if as_json:
        say(json.dumps({"worker": engine.store.owner, "store": engine.store.name, "agents": list(settings.agents)}))
    else:
        note(f"Driving {', '.join(settings.agents) or 'stored agents'} on {engine.store.name}.")

    async def stop() -> None:
        for seconds in (grace, 0):
            await signalled.wait()
            signalled.clear()
            engine.stop(seconds)
            if seconds:
                note(f"Stopping. Running tools have {seconds:g} s to finish; signal again to cut them off.")

    stopping = asyncio.create_task(stop())
    try:
        await engine.life
    finally:
        stopping.cancel()
