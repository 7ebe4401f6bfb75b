"""An app for the processes that the tests kill."""

import asyncio
import os
from pathlib import Path

from backstay import Agent, Runtime, Use, tool
from backstay.sandbox import Sandbox, local
from backstay.testing import ScriptedModel, call

FOLDER = Path(os.environ.get("BACKSTAY_TEST_FOLDER", "."))


@tool
async def pay(sandbox: Use[Sandbox]) -> str:
    """Note a payment, and wait to be killed."""
    await sandbox.write("paid", (FOLDER / "paid").read_bytes() + b"once")
    await asyncio.Event().wait()


payer = Agent("payer", model=ScriptedModel([call("pay"), lambda request: request.messages[-1].outcome]), tools=[pay])
greeter = Agent("greeter", model=ScriptedModel(["Grüße, 世界"]))
runtime = Runtime(agents=[payer, greeter], resources={Sandbox: lambda run: local(FOLDER)})
