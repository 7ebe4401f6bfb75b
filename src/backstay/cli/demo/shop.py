"""The demo's agents: a shop whose payments are the lines of a file, and whose prices are in a folder."""

import os
import time
from pathlib import Path

from backstay import Agent, Budget, Happened, Runtime, ToolContext, ToolError, tool
from backstay.cli.follower import Follower
from backstay.cli.stored import stored, take_up
from backstay.core.model import Models
from backstay.sandbox import Sandbox, file_tools, local
from backstay.testing.scripted import Line, ScriptedModel, call

PROMPT = "Order 7 arrived broken. Refund it."
RUN = "demo"
SALE = "Put the teapot on sale."
PRICES = "teapot 42\ncup 8\ntray 15\n"
_INSTRUCTIONS = "You work for a shop. Look the order up, refund its whole price with the tool, then answer in a line."
_SCRIPT: list[Line] = [
    call("get_order", order_id=7),
    call("refund", order_id=7, cents=4200),
    "I refunded $42.00 for order 7.",
]


def payments(folder: Path) -> list[str]:
    path = folder / "payments.txt"
    return path.read_text().splitlines() if path.exists() else []


def open_shop(folder: Path, model: Models | None, *, slow: bool = False) -> tuple[Runtime, Agent]:
    """With `slow`, the bank takes its time to confirm a payment that it has made."""

    @tool(effect="read")
    def get_order(order_id: int) -> str:
        """Look up an order."""
        return "a teapot, 4200 cents" if order_id == 7 else "There is no such order."

    @tool(approval=True, same_call=["order_id"])
    def refund(ctx: ToolContext, order_id: int, cents: int) -> str:
        """Pay an order's money back."""
        if order_id != 7 or not 0 < cents <= 4200:
            raise ToolError("Only order 7 exists, and it cost 4200 cents.")
        with (folder / "payments.txt").open("a") as file:  # it would pay twice, if it were called twice
            file.write(f"order {order_id}: {cents} cents, reference {ctx.idempotency_key}\n")
            file.flush()
            os.fsync(file.fileno())
        time.sleep(60 if slow else 0)
        return "Refunded."

    @refund.reconcile
    def find_payment(ctx: ToolContext) -> Happened | bool:
        paid = any(line.endswith(ctx.idempotency_key) for line in payments(folder))
        return paid and Happened("The bank already has this refund, so it is not sent again.")

    agent = Agent(
        "support",
        model=model or ScriptedModel(_SCRIPT),
        instructions=_INSTRUCTIONS,
        tools=[get_order, refund],
        budget=Budget(steps=10),
    )
    return Runtime(folder / "store.db", agents=[agent], drive="own"), agent


def open_office(folder: Path) -> tuple[Runtime, Agent, Path]:
    (prices := folder / "office" / "prices.txt").parent.mkdir()
    prices.write_text(PRICES)
    script: list[Line] = [
        call("edit_file", path=prices.name, old="teapot 42", new="teapot 21"),
        call("write_file", path="banner.txt", content="Teapots at half price\n"),
        "The teapot is on sale.",
    ]
    runtime = Runtime(folder / "store.db", resources={Sandbox: lambda run: local(prices.parent)}, drive="own")
    return runtime, Agent("pricing", model=ScriptedModel(script), tools=file_tools), prices


def work(folder: Path, model: Models | None) -> None:
    """The process that is to be killed. It shows plain lines, as it could not put the cursor back."""
    rt, _ = open_shop(folder, model, slow=True)
    with rt:
        run = rt.get(RUN)
        follower = Follower(rt, run, stored(rt, run).head)
        take_up(rt, run)
        for event in rt.events(run, follower.after):
            follower.display.show(event)
