"""The demo's agents: a shop whose payments are the lines of a file, and whose prices are in a folder."""

import os
import time
from pathlib import Path

from backstay import Agent, Budget, Happened, Runtime, ToolContext, ToolError, tool
from backstay.cli.console import prepare_streams
from backstay.cli.follower import Follower
from backstay.models import Call, Models
from backstay.sandbox import Sandbox, file_tools, local
from backstay.testing import ScriptedModel, call

REFUND_PROMPT = "Order 7 arrived broken. Refund it."
RUN_ID = "demo"
SALE_PROMPT = "Put the teapot on sale."
PRICES = "teapot 42\ncup 8\ntray 15\n"
_INSTRUCTIONS = "You work for a shop. Look the order up, refund its whole price with the tool, then answer in a line."
_SCRIPT: list[Call | str] = [
    call("get_order", order_id=7),
    call("refund", order_id=7, cents=4200),
    "I refunded $42.00 for order 7.",
]


def payments(folder: Path) -> list[str]:
    """Return the payments that the bank has made."""
    path = folder / "payments.txt"
    return path.read_text().splitlines() if path.exists() else []


def refund_runtime(folder: Path, model: Models | None, *, slow: bool = False) -> tuple[Runtime, Agent]:
    """Return a runtime and the agent that refunds orders. With `slow`, the bank is slow to confirm a payment."""

    @tool(effect="read")
    def get_order(order_id: int) -> str:
        """Look up an order."""
        return "a teapot, 4200 cents" if order_id == 7 else "There is no such order."

    @tool(approval=True, same_call=["order_id"])
    def refund(ctx: ToolContext, order_id: int, cents: int) -> str:
        """Pay an order's money back."""
        if order_id != 7 or not 0 < cents <= 4200:
            raise ToolError("Only order 7 exists, and it cost 4200 cents.")
        with (folder / "payments.txt").open("a") as file:  # Like a real bank, it pays twice if it is called twice.
            file.write(f"order {order_id}: {cents} cents, reference {ctx.idempotency_key}\n")
            file.flush()
            os.fsync(file.fileno())
        if slow:
            time.sleep(60)
        return "Refunded."

    @refund.reconcile
    def find_payment(ctx: ToolContext) -> Happened | bool:
        if any(line.endswith(ctx.idempotency_key) for line in payments(folder)):
            return Happened("The bank already has this refund, so it is not sent again.")
        return False

    agent = Agent(
        "support",
        model=model or ScriptedModel(_SCRIPT),
        instructions=_INSTRUCTIONS,
        tools=[get_order, refund],
        budget=Budget(steps=10),
    )
    return Runtime(folder / "store.db", agents=[agent], drive="own"), agent


def pricing_runtime(folder: Path) -> tuple[Runtime, Agent, Path]:
    """Create the price list. Return a runtime, the agent that edits prices, and the path of the list."""
    prices = folder / "office" / "prices.txt"
    prices.parent.mkdir()
    prices.write_text(PRICES)
    script: list[Call | str] = [
        call("edit_file", path=prices.name, old="teapot 42", new="teapot 21"),
        call("write_file", path="banner.txt", content="Teapots at half price\n"),
        "The teapot is on sale.",
    ]
    runtime = Runtime(folder / "store.db", resources={Sandbox: lambda run: local(prices.parent)}, drive="own")
    return runtime, Agent("pricing", model=ScriptedModel(script), tools=file_tools), prices


def run_worker(folder: Path, model: Models | None) -> None:
    """Continue the run in the process that will be killed. It prints plain lines, as it cannot restore the cursor."""
    prepare_streams()
    rt, _ = refund_runtime(folder, model, slow=True)
    with rt:
        run = rt.get(RUN_ID)
        follower = Follower(rt, run, after=rt.request(run.id).head)
        rt.resume(run, wait=False)
        for event in rt.events(run, follower.after):
            follower.display.show(event)
