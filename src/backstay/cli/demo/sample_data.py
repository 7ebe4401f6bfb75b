"""The shop that `demo --web` serves, and the runs that give each of its pages something to show."""

import random
import time
from pathlib import Path

from backstay import (
    Agent,
    AsyncRuntime,
    Budget,
    Caller,
    Catalog,
    Learning,
    Memory,
    Price,
    Run,
    SpendLimit,
    ToolError,
    tool,
)
from backstay.cli.demo import scripted_model
from backstay.cli.demo.shop import PRICES, PROMPT, SALE
from backstay.context.mentions import mention_files
from backstay.core.model import Models
from backstay.evaluation import Case
from backstay.journal import ledger
from backstay.journal.store import Connection
from backstay.sandbox import Sandbox, file_tools, local
from backstay.skills import Skills
from backstay.testing.scripted import ScriptedModel

YOU = Caller("you", ["admin"])
_ORDERS = {7: ("a teapot", 4200), 9: ("a tray", 1500), 12: ("six cups", 4800), 15: ("two teapots", 8400)}
_SKILL = """\
---
name: order-status
description: Answer a customer who asks where their order is.
metadata:
  version: "{version}"
---

## Procedure

1. Find the order's number in the message.
2. Say where the order is now{more}.

## Pitfalls

- Never show one customer's order to another.

## Verification

- The reply names the order.
"""


def _item(order_id: int) -> tuple[str, int]:
    if order_id not in _ORDERS:
        raise ToolError(f"There is no order {order_id}. The orders are {', '.join(map(str, _ORDERS))}.")
    return _ORDERS[order_id]


@tool(effect="read")
def get_order(order_id: int) -> str:
    """Look up an order."""
    return "{}, paid {} cents".format(*_item(order_id))


@tool(approval=True, same_call=["order_id"])
def refund(order_id: int, cents: int) -> str:
    """Pay an order's money back."""
    if not 0 < cents <= _item(order_id)[1]:
        raise ToolError(f"Order {order_id} cost {_item(order_id)[1]} cents.")
    return f"Refunded ${cents / 100:.2f}."


@refund.preview
def _describe(order_id: int, cents: int) -> str:
    return f"Pay back ${cents / 100:.2f} for order {order_id}."


def _scorer(run: Run, expected: str | None) -> bool | None:
    return None if expected is None else expected in run.output


def open_showroom(folder: Path, model: Models | None = None, delay: float = 0) -> AsyncRuntime:
    """`delay` is the seconds that the scripted models take for each word."""
    large, small = (
        ScriptedModel(lambda request: scripted_model.answer(request, delay), name=f"scripted-{size}", price=price)
        for size, price in (("large", Price(input=3, output=15)), ("small", Price(input=1, output=5)))
    )
    skills, read_file = Skills(stored=True), next(each for each in file_tools if each.name == "read_file")
    analyst = Agent("analyst", model=model or small, description="Answers from sales.csv.", tools=[read_file])
    assistant = Agent(
        "assistant",
        model=model or large,
        description="Helps to run a tea shop. Ask it to refund order 12, or to put the cup on sale.",
        instructions="You help to run a tea shop. Its prices are in prices.txt. Be brief.",
        tools=[get_order, refund, *file_tools, analyst, skills],
        memory=Memory(kinds=["fact"]),
        mentions=[mention_files],
        scorer=_scorer,
    )
    cases = [Case(f"Where is order {n}?", "tracking link", id=f"order-{n}", caller=YOU) for n in (7, 12, 15)]
    cases.append(Case("Where has order 7 got to?", "Order 7", id="names-the-order", caller=YOU))
    proposer = ScriptedModel(scripted_model.propose, name="scripted-large", price=Price(input=3, output=15))
    return AsyncRuntime(
        folder / "store.db",
        agents=[assistant],
        resources={Sandbox: lambda run: local(folder / "shop")},
        limits=[SpendLimit(usd=2, per="caller"), SpendLimit(usd=25, window="month")],
        catalog=Catalog(
            models={"large": model or large, "small": small}, tools=[get_order, refund, *file_tools], skills=skills
        ),
        learning=Learning(model=model or proposer, cases=cases, every=None),
    )


async def furnish(folder: Path) -> None:
    (folder / "shop").mkdir()
    (folder / "shop" / "prices.txt").write_text(PRICES)
    (folder / "shop" / "sales.csv").write_text("product,units,dollars\ncup,64,512\nteapot,31,1302\ntray,12,180\n")
    async with open_showroom(folder) as runtime:
        rt = runtime.as_caller(YOU)
        await rt.skills.save("order-status", _SKILL.format(version="1.0", more=""))
        await rt.skills.save("order-status", _SKILL.format(version="1.1", more=", in two sentences at most"))
        await rt.agents.save(
            "front-desk",
            model="small",
            tools=["get_order"],
            skills=["order-status"],
            budget=Budget(usd=0.5),
            description="Answers customers about their orders.",
            instructions="Be kind, and brief.",
        )
        assistant = await rt.agents.load("assistant")

        for fact in ("refunds go back to the card that paid.", "the shop closes on Mondays."):
            await rt.run(assistant, f"Remember that {fact}")
        guessed = await rt.run(assistant, "Where is order 9?")
        await rt.feedback(guessed, score=0, correction="Never promise a delivery date. It came three days late.")
        await rt.learning.propose("order-status")
        paid = await rt.run(assistant, PROMPT)
        await rt.approve(paid.approvals[0])
        await rt.wait(paid)
        await rt.run(assistant, "What sold best last week?")
        await rt.run(assistant, SALE)
        await rt.run(assistant, "Refund order 15, which never arrived.")
        await rt.schedules.add("assistant", "What sold best last week?", cron="0 9 * * 1", tz="Europe/London")
        await (await runtime._opening.engine()).store.write(_made_up_spend)


def _made_up_spend(db: Connection) -> None:
    """A month of spend for the charts. No run stands behind it, since a run cannot be dated back."""
    chance = random.Random(7)
    for days in range(30):
        for agent, model, most in (("assistant", "scripted-large", 60), ("front-desk", "scripted-small", 25)):
            steps = chance.randint(most // 3, most)
            amount = ledger.Tally(steps, steps // 2, 2400 * steps, 180 * steps, nano=steps * most * 160_000)
            slot = ledger.slot_of(time.time() - days * 86_400)
            ledger.post(
                db, ledger.Payer("made-up", "", YOU.id, agent, agent, ""), ledger.Charge(slot, model, "", amount)
            )
