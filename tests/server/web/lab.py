"""An app for the browser tests, which works in the current folder. The prompt's first word picks the script."""

import asyncio
from pathlib import Path

from backstay import (
    Agent,
    AsyncRuntime,
    Budget,
    Catalog,
    ClientTools,
    Deferred,
    Document,
    Flow,
    Price,
    ask_user,
    mention_files,
    sleep,
    tool,
    workflow,
)
from backstay.core.errors import ModelError
from backstay.sandbox import Sandbox, file_tools, local
from backstay.skills import Skills
from backstay.testing import ScriptedModel, Turn, call

FIRST, SECOND = "The first half is here, ", "and so is the second."


@tool(approval=lambda cents: cents > 100)
def pay(cents: int, memo: str = "") -> str:
    """Pay someone."""
    with Path("paid.txt").open("a") as file:
        file.write(f"{cents}\n")
    return f"Paid {cents}."


@tool(on_interrupt="ask")
async def ship() -> str:
    """Send a parcel, which takes for ever."""
    Path("shipping").touch()
    return await asyncio.Future()


@tool
def claim(key: str) -> Deferred[int]:
    """File a claim, whose result comes later."""
    return Deferred(key=key, note="The carrier answers within days.")


@workflow
async def payroll(flow: Flow, text: str) -> dict[str, str]:
    return {"result": await flow.call(pay, cents=int(text))}


def script(request):
    last = request.messages[-1]
    word, _, rest = next(each for each in reversed(request.messages) if each.role == "user").text.partition(" ")
    if last.role == "tool" or last.result_of:
        return FIRST + SECOND if rest.endswith("slowly") else f"The tool said: {last.text}"
    return {
        "slow": lambda: FIRST + SECOND,
        "think": lambda: Turn("Decided.", reasoning="Weighing it up."),
        "pay": lambda: call(pay, cents=int(rest.split()[0]), memo=rest),
        "claim": lambda: call(claim, key=rest),
        "paint": lambda: call("paint", colour=rest),
        "nap": lambda: call(sleep, seconds=3600),
        "delegate": lambda: call("clerk", task=rest),
        "transfer": lambda: call("transfer_to_billing"),
        "who": lambda: f"I am {request.agent}.",
        "ship": lambda: call(ship),
        "ask": lambda: call(ask_user, question="Which size?", choices=["S", "M"]),
        "write": lambda: call("write_file", path=rest.split()[0], content=rest.split()[1] + "\n"),
        "read": lambda: " ".join(f"{p.name} holds {p.text}" for p in last.parts if isinstance(p, Document)),
        "count": lambda: f"I have {len(request.messages)} messages.",
        "fail": lambda: "Recovered." if Path("go").exists() else ModelError("The model is down.", refused=True),
    }.get(word, lambda: rest or "Seen.")()


class Halting(ScriptedModel):
    """It stops in the middle of a slow answer until the file `go` exists, so that a test need not race it."""

    async def ask(self, request, on_delta):
        reply = await super().ask(request, lambda kind, text: None)
        on_delta("reasoning", reply.message.reasoning)
        if reply.message.text == FIRST + SECOND:
            on_delta("text", FIRST)
            while not Path("go").exists():
                await asyncio.sleep(0.02)
            on_delta("text", SECOND)
        return reply


model = Halting(script, price=Price(input=3, output=15), retries=0)
clerk = Agent("clerk", model=model, tools=[pay])
agent = Agent(
    "lab",
    model=model,
    tools=[pay, ship, claim, sleep, ask_user, clerk, ClientTools(), *file_tools],
    mentions=[mention_files],
    handoffs=[Agent("billing", model=model)],
)
wary = Agent("wary", model=model, tools=file_tools, approval="writes")
thrifty = Agent("thrifty", model=model, tools=[pay], budget=Budget(steps=1))
rt = AsyncRuntime(
    "store.db",
    agents=[agent, wary, thrifty, payroll],
    resources={Sandbox: lambda run: local("files")},
    catalog=Catalog(
        models={"usual": model, "terse": ScriptedModel(lambda request: "Yes.")}, skills=Skills(stored=True)
    ),
)
