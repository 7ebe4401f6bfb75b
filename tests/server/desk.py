"""A help desk to serve. Its model does what the prompt's first word says."""

import asyncio
import os
from datetime import UTC, datetime
from pathlib import Path

from backstay import Agent, AsyncRuntime, Budget, Catalog, Memory, Price, SpendLimit, ask_user, tool
from backstay.learning import Learning
from backstay.sandbox import Sandbox, file_tools, local
from backstay.testing import ScriptedModel, Turn, call

KEY = "sk-live-A1b2C3d4E5f6G7h8I9j0K1"
SKILL = "---\nname: refunds\ndescription: How to refund.\n---\n{}\n"
EDIT = {"applicable": True, "diagnosis": "No unit.", "confidence": 0.8}
EDIT["edits"] = [{"action": "add_pitfall", "text": "Give the amount in cents."}]
WORDS = " ".join(f"word{n}" for n in range(40))
# Where it is about noon, so that no test sees the day change.
ZONE = f"Etc/GMT{datetime.now(UTC).hour - 12:+d}"


@tool(approval=True)
def refund(order: str, cents: int) -> str:
    """Refund an order."""
    return f"Refunded {cents}."


@tool(effect="read")
async def wait_for(path: str) -> str:
    """Wait until a file exists."""
    while not os.path.exists(path):
        await asyncio.sleep(0.02)
    return "It is there."


def reply(request):
    last = request.messages[-1]
    if last.role == "tool" and request.messages[0].text.startswith("flood"):
        return Turn("Done.", reasoning="x" * 5_000_000)
    if last.role == "tool":
        return Turn(f"Done: {last.text}")
    verb, _, rest = last.text.partition(" ")
    path, _, content = rest.partition(" ")
    attached = [part.name for part in last.parts if hasattr(part, "name")]
    return {
        "refund": call(refund, order="7", cents=500),
        "ask": call("ask_user", question="Which order?"),
        "write": call("write_file", path=path, content=content),
        "hold": call(wait_for, path=rest),
        "delegate": call("clerk", task="hello"),
        "slowly": WORDS,
        "flood": call(wait_for, path=rest),
    }.get(verb, Turn(" ".join([f"You said {last.text}", *attached, request.instructions]).strip(), reasoning="Easy."))


class Halting(ScriptedModel):
    """Told "slowly PATH", it stops in the middle of its answer until that file exists."""

    async def ask(self, request, on_delta):
        verb, _, path = request.messages[-1].text.partition(" ")
        if verb != "slowly":
            return await super().ask(request, on_delta)
        on_delta("text", WORDS[:100])
        await wait_for(path)
        on_delta("text", WORDS[100:])
        return await super().ask(request, lambda kind, text: None)


def settings(folder):
    model = Halting(reply, price=Price(input=1, output=2))
    tools = [refund, wait_for, ask_user, *file_tools]
    shared = Memory(kinds=["fact"], per=["caller"], tools=[])
    agents = [
        Agent("desk", model=model, tools=[tools, Agent("clerk", model=model)]),
        Agent("thrifty", model=model, tools=[wait_for], budget=Budget(steps=1), memory=shared),
    ]
    Path(folder).mkdir(exist_ok=True)
    return {
        "agents": agents,
        "learning": Learning(model=ScriptedModel(lambda _: EDIT), every=None),
        "resources": {Sandbox: lambda run: local(folder)},
        "limits": [SpendLimit(usd=5, per="caller", tz=ZONE), SpendLimit(tokens=10**9, window="total")],
        "catalog": Catalog(models={"usual": model, "terse": ScriptedModel(lambda _: "Yes.")}, tools=tools),
    }


def __getattr__(name):
    """For `--app tests.server.desk:runtime`, which works in the folder that DESK names."""
    if name != "runtime":
        raise AttributeError(name)
    return AsyncRuntime(**settings(os.environ["DESK"]))
