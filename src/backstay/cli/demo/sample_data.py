"""The shop that `demo --web` serves, and the runs that give each of its pages something to show."""

import random
from datetime import UTC, datetime, timedelta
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
    mention_files,
    tool,
)
from backstay.cli.demo import scripted_model
from backstay.cli.demo.shop import PRICES, REFUND_PROMPT, SALE_PROMPT
from backstay.evaluation import Case
from backstay.models import Models
from backstay.sandbox import Sandbox, file_tools, local
from backstay.skills import Skills
from backstay.testing import ScriptedModel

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
    item, cents = _item(order_id)
    return f"{item}, paid {cents} cents"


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


def build_runtime(folder: Path, model: Models | None = None, delay: float = 0) -> AsyncRuntime:
    """Return the shop's runtime. `delay` is the seconds that the scripted models take for each word."""
    large, small = (
        ScriptedModel(lambda request: scripted_model.answer(request, delay), name=f"scripted-{size}", price=price)
        for size, price in (("large", Price(input=3, output=15)), ("small", Price(input=1, output=5)))
    )
    skills = Skills(stored=True, preload=False)  # The scripted model loads a skill by a call.
    read_file = next(each for each in file_tools if each.name == "read_file")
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


async def populate(folder: Path) -> None:
    """Create the shop's files, and fill its store with runs, skills, memories and a schedule."""
    (folder / "shop").mkdir()
    (folder / "shop" / "prices.txt").write_text(PRICES)
    (folder / "shop" / "sales.csv").write_text("product,units,dollars\ncup,64,512\nteapot,31,1302\ntray,12,180\n")
    async with build_runtime(folder) as runtime:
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
        paid = await rt.run(assistant, REFUND_PROMPT)
        await rt.approve(paid.approvals[0])
        await rt.wait(paid)
        await rt.run(assistant, "What sold best last week?")
        await rt.run(assistant, SALE_PROMPT)
        await rt.run(assistant, "Refund order 15, which never arrived.")
        await rt.schedules.add("assistant", "What sold best last week?", cron="0 9 * * 1", tz="Europe/London")
        await _add_made_up_usage(runtime)


async def _add_made_up_usage(rt: AsyncRuntime) -> None:
    """Add a month of usage for the charts. It belongs to no run, since a run cannot be dated back."""
    generator = random.Random(7)
    for days in range(30):
        for agent, model, max_steps in (("assistant", "scripted-large", 60), ("front-desk", "scripted-small", 25)):
            steps = generator.randint(max_steps // 3, max_steps)
            await rt.add_usage(
                agent=agent,
                model=model,
                at=datetime.now(UTC) - timedelta(days=days),
                caller=YOU.id,
                steps=steps,
                tool_calls=steps // 2,
                input_tokens=2400 * steps,
                output_tokens=180 * steps,
                usd=steps * max_steps * 0.00016,
            )
